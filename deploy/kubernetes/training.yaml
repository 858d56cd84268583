# PyTorch training on 4 nodes of 8 GPUs, with the sidecar. Set the three images and the script.
# For a workload of your own, copy the parts between "planetrace" and "end".
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  template:
    metadata:
      labels: {app: train}
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: train
          image: trainer
          command:
            - torchrun
            - --nnodes=4
            - --nproc-per-node=8
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.train
            - train.py
          resources:
            limits: {nvidia.com/gpu: 8}
          securityContext:
            runAsUser: 1000
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          env:
            # planetrace
            - {name: LD_PRELOAD, value: /planetrace/libplanetrace.so}
            - {name: ASAN_OPTIONS, value: verify_asan_link_order=0}
            - {name: NVTX_INJECTION64_PATH, value: /planetrace/libplanetrace.so}
            - {name: CUDA_INJECTION64_PATH, value: /planetrace/libplanetrace.so}
            - {name: NCCL_PROFILER_PLUGIN, value: libplanetrace.so}
            - {name: PLANETRACE_RUNTIME_DIR, value: /planetrace}
            - {name: PLANETRACE_DAEMON_UID, value: "65532"}
            # end
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            # planetrace
            - {name: planetrace, mountPath: /planetrace, readOnly: true}
            # end
      # planetrace
      initContainers:
        - name: planetrace-agent
          image: planetrace:0.1.0
          command: [planetrace-copy-agent, /planetrace]
          volumeMounts:
            - {name: planetrace, mountPath: /planetrace}
          # Equal, so that a Guaranteed pod stays one.
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {cpu: "1", memory: 1Gi}
          securityContext:
            runAsUser: 65532
            runAsGroup: 65532
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
        # No probes: a failing one would hold up the job. No ports: with hostNetwork, they would
        # keep a second pod off the node.
        - name: planetrace
          image: planetrace:0.1.0
          restartPolicy: Always
          command: [planetrace-sidecar]
          args:
            - --sidecar
            - --name=$(POD_NAME)
            - --pod=$(POD_NAMESPACE)/$(POD_NAME)
            - --listen=127.0.0.1:7431
            - --peer-listen=$(POD_IP)
            - --token-file=/etc/planetrace/token
            - --spool-dir=/var/spool/planetrace
            - --max-spool-size=2GiB
            - --buffer-budget=256MiB
            - --history=5min
            - --history-size=256MiB
          env:
            - {name: PLANETRACE_RUNTIME_DIR, value: /planetrace}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          volumeMounts:
            - {name: planetrace, mountPath: /planetrace}
            - {name: planetrace-spool, mountPath: /var/spool/planetrace}
            - {name: planetrace-token, mountPath: /etc/planetrace, readOnly: true}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {cpu: "1", memory: 1Gi}
          securityContext:
            runAsUser: 65532
            runAsGroup: 65532
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: planetrace, emptyDir: {}}
        # No sizeLimit, which evicts the whole pod: --max-spool-size is the limit.
        - {name: planetrace-spool, emptyDir: {}}
        # Optional, so that the job starts without it. The daemon does not.
        - {name: planetrace-token, secret: {secretName: planetrace, optional: true}}
        # end
        - {name: shm, emptyDir: {medium: Memory}}
