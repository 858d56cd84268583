{{/* What all of our containers share. Takes the chart's context, a user id and any capabilities. */}}
{{- define "planetrace.container" -}}
{{- $chart := first . }}
{{- $uid := index . 1 | int64 }}
{{- $image := $chart.Values.image }}
{{- $repository := required "set image.repository to where you pushed the planetrace image" $image.repository -}}
image: {{ printf "%s:%v" $repository ($image.tag | default $chart.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
resources: {{ toJson $chart.Values.daemon.resources }}
securityContext:
  {{- include "planetrace.privileges" (rest .) | nindent 2 }}
  runAsGroup: {{ $uid }}
  readOnlyRootFilesystem: true
{{- end }}

{{/* Takes a list of a user id and any capabilities. */}}
{{- define "planetrace.privileges" -}}
runAsUser: {{ first . | int64 }}
runAsNonRoot: {{ ne (first . | int) 0 }}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]{{ with rest . }}, add: {{ toJson . }}{{ end }}}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* The daemon's container. On a node it is root, who owns the hostPath and whom all agents obey. */}}
{{- define "planetrace.daemon" -}}
{{- $sidecar := eq .Values.mode "sidecar" }}
{{- $daemon := .Values.daemon }}
{{- $runtime := ternary "/planetrace" "/run/planetrace" $sidecar }}
{{- $tls := $daemon.tls.secretName }}
{{- if not (or $tls (regexMatch `^(127\.|localhost$|\[::1\]$)` $daemon.listen)) }}
{{- fail "daemon.listen is beyond loopback, which needs TLS: set daemon.tls.secretName" }}
{{- end }}
{{- /* A label alone makes no Secret. Without a token, loopback serves each user their own jobs. */}}
{{- $optionalToken := and .isTokenOptional (not $tls) }}
{{- $rights := list (ternary $daemon.uid 0 $sidecar) }}
{{- /* Kubernetes gives added capabilities to root alone. */}}
{{- if $daemon.readProcesses }}{{ $rights = list 0 "SYS_PTRACE" "DAC_OVERRIDE" }}{{ end -}}
name: planetrace
{{ include "planetrace.container" (prepend $rights .) }}
command: [{{ ternary "planetrace-sidecar" "planetraced" $sidecar }}]
args:
  - {{ ternary "--sidecar" "--all-users" $sidecar }}
  - --name=$(POD_NAME)
  - --pod=$(POD_NAMESPACE)/$(POD_NAME)
  - {{ printf "--listen=%s:%v" $daemon.listen $daemon.port | quote }}
  - --peer-listen=$(POD_IP)
  {{- if not $optionalToken }}
  - --token-file=/etc/planetrace/token
  {{- end }}
  {{- if $tls }}
  - --tls-cert=/etc/planetrace-tls/tls.crt
  - --tls-key=/etc/planetrace-tls/tls.key
  {{- end }}
  - --spool-dir=/var/spool/planetrace
  - --max-spool-size={{ $daemon.maxSpoolSize }}
  - --buffer-budget={{ $daemon.bufferBudget }}
  - --history={{ $daemon.history }}
  - --history-size={{ $daemon.historySize }}
  {{- if and $daemon.readProcesses (not $sidecar) }}
  - --read-any-process
  {{- end }}
  {{- range $daemon.extraArgs }}
  - {{ quote . }}
  {{- end }}
env:
  - {name: PLANETRACE_RUNTIME_DIR, value: {{ $runtime }}}
  - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
  - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  {{- if $optionalToken }}
  - name: PLANETRACE_TOKEN
    valueFrom: {secretKeyRef: {name: {{ quote .Values.token.secretName }}, key: token, optional: true}}
  {{- end }}
  {{- range $daemon.env }}
  - {{ toJson . }}
  {{- end }}
{{- /* No ports: on the node's network, they would keep a second pod off the node. */}}
volumeMounts:
  - {name: {{ ternary "planetrace" "planetrace-node" $sidecar }}, mountPath: {{ $runtime }}}
  - {name: planetrace-spool, mountPath: /var/spool/planetrace}
  - {name: planetrace-token, mountPath: /etc/planetrace, readOnly: true}
  {{- if $tls }}
  - {name: planetrace-tls, mountPath: /etc/planetrace-tls, readOnly: true}
  {{- end }}
{{- end }}

{{/*
The spool has no sizeLimit, which evicts the whole pod: --max-spool-size is the limit.
The Secret is optional so that the job starts without it. The daemon does not.
*/}}
{{- define "planetrace.daemonVolumes" -}}
- {name: planetrace-spool, emptyDir: {}}
- {name: planetrace-token, secret: {secretName: {{ quote .Values.token.secretName }}, optional: true}}
{{- with .Values.daemon.tls.secretName }}
- {name: planetrace-tls, secret: {secretName: {{ quote . }}, optional: true}}
{{- end }}
{{- end }}

{{- define "planetrace.nodeVolume" -}}
- name: planetrace-node
  hostPath: {path: {{ quote .Values.daemonSet.hostPath }}, type: DirectoryOrCreate}
{{- end }}
