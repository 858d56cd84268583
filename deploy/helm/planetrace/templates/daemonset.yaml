{{- if eq .Values.mode "daemonSet" }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ quote .Release.Name }}
spec:
  selector:
    matchLabels: {app: planetrace, release: {{ quote .Release.Name }}}
  template:
    metadata:
      labels: {app: planetrace, release: {{ quote .Release.Name }}}
    spec:
      automountServiceAccountToken: false
      # Without it the daemon knows no job's pid, and so has no counters of its CPU, memory or cgroup.
      hostPID: true
      {{- with .Values.daemonSet.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.daemonSet.nodeSelector }}
      tolerations: {{ toJson .Values.daemonSet.tolerations }}
      containers:
        - {{ include "planetrace.daemon" . | indent 10 | trim }}
      volumes:
        {{- include "planetrace.nodeVolume" . | nindent 8 }}
        {{- include "planetrace.daemonVolumes" . | nindent 8 }}
{{- end }}
