# What a pod needs besides the job's own variables and mount, as a strategic merge patch.
apiVersion: batch/v1
kind: Job
metadata:
  name: any
  labels: {planetrace: sidecar}
spec:
  template:
    spec:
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
