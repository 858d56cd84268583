{{/*
The four lists that a job's pod needs. A chart that depends on this one includes them with
.Subcharts.planetrace as their argument.
*/}}

{{- define "planetrace.env" -}}
- {name: LD_PRELOAD, value: /planetrace/libplanetrace.so}
- {name: ASAN_OPTIONS, value: verify_asan_link_order=0}
{{ include "planetrace.hookEnv" . }}
{{- end }}

{{/* The variables that are needed however the agent is loaded. */}}
{{- define "planetrace.hookEnv" -}}
- {name: NVTX_INJECTION64_PATH, value: /planetrace/libplanetrace.so}
- {name: CUDA_INJECTION64_PATH, value: /planetrace/libplanetrace.so}
- {name: NCCL_PROFILER_PLUGIN, value: libplanetrace.so}
{{- if eq .Values.mode "sidecar" }}
- {name: PLANETRACE_RUNTIME_DIR, value: /planetrace}
- {name: PLANETRACE_DAEMON_UID, value: {{ int64 .Values.daemon.uid | quote }}}
{{- else }}
- {name: PLANETRACE_RUNTIME_DIR, value: /run/planetrace}
{{- end }}
{{- end }}

{{- define "planetrace.volumeMounts" -}}
- {name: planetrace, mountPath: /planetrace, readOnly: true}
{{- if eq .Values.mode "daemonSet" }}
- {name: planetrace-node, mountPath: /run/planetrace, readOnly: true}
{{- end }}
{{- end }}

{{- define "planetrace.initContainers" -}}
- name: planetrace-agent
  {{- include "planetrace.container" (list . .Values.daemon.uid) | nindent 2 }}
  command: [planetrace-copy-agent, /planetrace]
  volumeMounts:
    - {name: planetrace, mountPath: /planetrace}
{{- if eq .Values.mode "sidecar" }}
{{- /* No probes: a failing one would hold up the job. */}}
- {{ include "planetrace.daemon" . | indent 2 | trim }}
  restartPolicy: Always
{{- end }}
{{- end }}

{{- define "planetrace.volumes" -}}
- {name: planetrace, emptyDir: {}}
{{ include (eq .Values.mode "sidecar" | ternary "planetrace.daemonVolumes" "planetrace.nodeVolume") . }}
{{- end }}
