{{- $job := .Values.job }}
{{- if $job.image }}
{{- $name := quote .Release.Name }}
{{- $resources := deepCopy $job.resources }}
{{- if $job.gpusPerNode }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" $job.gpusPerNode)) }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: {{ $name }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
spec:
  completionMode: Indexed
  completions: {{ $job.nodes }}
  parallelism: {{ $job.nodes }}
  template:
    metadata:
      labels: {app: {{ $name }}}
    spec:
      subdomain: {{ $name }}
      restartPolicy: Never
      {{- if and .Values.daemon.readProcesses (eq .Values.mode "sidecar") }}
      shareProcessNamespace: true
      {{- end }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson $job.nodeSelector }}
      tolerations: {{ toJson $job.tolerations }}
      initContainers:
        {{- include "planetrace.initContainers" . | nindent 8 }}
      containers:
        - name: train
          image: {{ quote $job.image }}
          command: {{ toJson $job.command }}
          resources: {{ toJson $resources }}
          securityContext:
            {{- include "planetrace.privileges" (list $job.uid) | nindent 12 }}
          env:
            - {name: PET_NNODES, value: {{ quote $job.nodes }}}
            - {name: PET_NPROC_PER_NODE, value: {{ max 1 $job.gpusPerNode | quote }}}
            - {name: PET_MASTER_ADDR, value: {{ printf "%s-0.%s" .Release.Name .Release.Name }}}
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            {{- include "planetrace.env" . | nindent 12 }}
            {{- range $job.env }}
            - {{ toJson . }}
            {{- end }}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            {{- include "planetrace.volumeMounts" . | nindent 12 }}
            {{- range $job.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
        {{- include "planetrace.volumes" . | nindent 8 }}
        {{- range $job.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
