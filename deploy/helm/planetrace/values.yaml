image:
  # Where you pushed the image of deploy/container/Containerfile. Required.
  repository: ""
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
# Each must exist in every namespace whose pods get the image.
imagePullSecrets: []

# sidecar: a daemon in each of the job's pods. daemonSet: one on each node, through a hostPath.
mode: sidecar

admission:
  # Adds the sidecar and the agent to each pod that is labelled planetrace=enabled, or whose namespace
  # is. It needs MutatingAdmissionPolicy, and covers the whole cluster.
  enabled: false
  # A container with one of these limits gets no agent: HAMi's and Volcano's vGPU plugins mount their
  # own /etc/ld.so.preload. Add nvidia.com/gpu where HAMi serves that too.
  sparedResources:
    - nvidia.com/gpumem
    - nvidia.com/gpumem-percentage
    - nvidia.com/gpucores
    - volcano.sh/vgpu-number

daemon:
  # The sidecar's user. It need not be the job's.
  uid: 65532
  # kubectl needs only loopback. For clients in the cluster, give 0.0.0.0 and a certificate.
  listen: 127.0.0.1
  port: 7431
  tls:
    # A Secret of the type kubernetes.io/tls.
    secretName: ""
  maxSpoolSize: 2GiB
  bufferBudget: 256MiB
  # How much of every process's past is kept. 0 keeps none.
  history: 5min
  historySize: 256MiB
  # Lets it read processes that have no agent. It then runs as root with SYS_PTRACE and DAC_OVERRIDE,
  # and a sidecar shares the pod's pid namespace. That needs the Privileged level.
  readProcesses: false
  extraArgs: []
  env: []
  # Memory: bufferBudget, historySize, and about 30 MiB for each busy process.
  # Equal, so that a Guaranteed pod stays one.
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {cpu: "1", memory: 1Gi}

token:
  # A Secret with the key `token`.
  secretName: planetrace
  # Make it, with a random token that upgrades keep. Turn this off under `helm template`.
  create: true

rbac:
  create: true
  # Who may capture, like [{kind: Group, name: ml}].
  subjects: []

daemonSet:
  hostPath: /run/planetrace
  runtimeClassName: ""
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}

# A multi-node job, made if it has an image. Its variables suit torchrun.
job:
  image: ""
  command: [torchrun, train.py]
  nodes: 2
  gpusPerNode: 8
  uid: 1000
  env: []
  resources: {}
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  tolerations: []
