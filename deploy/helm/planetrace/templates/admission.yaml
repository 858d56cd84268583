{{- /* Writes any value in CEL, where the items of a list or map must all have one type: dyn. */}}
{{- define "planetrace.cel" -}}
{{- $items := list }}
{{- if kindIs "map" . }}
{{- range $key, $value := . }}{{ $items = append $items (printf "%q: %s" $key (include "planetrace.cel" $value)) }}{{ end -}}
dyn({ {{- join ", " $items -}} })
{{- else if kindIs "slice" . }}
{{- range . }}{{ $items = append $items (include "planetrace.cel" .) }}{{ end -}}
dyn([{{ join ", " $items }}])
{{- else -}}
dyn({{ toJson . }})
{{- end }}
{{- end }}

{{- define "planetrace.initContainerPatches" -}}
[{{ range include "planetrace.initContainers" . | fromYamlArray -}}
JSONPatch{op: "add", path: "/spec/initContainers/-", value: {{ include "planetrace.cel" . }}},
{{- end }}]
{{- end }}

{{- if .Values.admission.enabled }}
{{- if and .Values.daemon.readProcesses (eq .Values.mode "sidecar") }}
{{- fail "daemon.readProcesses would make the API server refuse labelled pods under the Baseline and Restricted levels: use it without admission.enabled, or with mode=daemonSet, whose policy spares namespaces of those levels" }}
{{- end }}
{{- $chart := dict "Values" .Values "Chart" .Chart "isTokenOptional" true }}
{{- $chartForHostNetwork := dict "Values" .Values "Chart" .Chart }}
{{- $group := "admissionregistration.k8s.io" }}
{{- $version := .Capabilities.APIVersions.Has (printf "%s/v1/MutatingAdmissionPolicy" $group) | ternary "v1" "v1beta1" }}
{{- $mounts := include "planetrace.volumeMounts" $chart | fromYamlArray }}
{{- $takenPaths := list "/etc" "/etc/ld.so.preload" }}
{{- range $mounts }}{{ $takenPaths = append $takenPaths .mountPath }}{{ end }}
{{- $ours := include "planetrace.container" (list $chart .Values.daemon.uid) | fromYaml -}}
apiVersion: {{ $group }}/{{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ quote .Release.Name }}
spec:
  # A pod that cannot be changed starts as it is.
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    {{- if eq .Values.mode "daemonSet" }}
    # These levels would refuse the pod for the hostPath.
    namespaceSelector:
      matchExpressions:
        - {key: pod-security.kubernetes.io/enforce, operator: NotIn, values: [baseline, restricted]}
    {{- end }}
  matchConditions:
    - name: runs-linux
      expression: object.spec.?os.?name.orValue("linux") == "linux"
    # A pod is refused if its containers together ask for more than it does itself.
    - name: lacks-pod-level-resources
      expression: >-
        size(object.spec.?resources.?requests.orValue({})) + size(object.spec.?resources.?limits.orValue({})) == 0
    - name: lacks-planetrace
      expression: >-
        !object.spec.containers.exists(c, c.name == "planetrace")
        && !object.spec.?initContainers.orValue([]).exists(c, c.name == "planetrace" || c.name == "planetrace-agent")
        && !object.spec.?volumes.orValue([]).exists(v, v.name in ["planetrace", "planetrace-spool", "planetrace-token", "planetrace-tls", "planetrace-node"])
  variables:
    # The indexes of the containers that get the agent: all whose own mounts, and those of their
    # device plugins, are not in the way.
    - name: jobs
      expression: >-
        object.spec.containers.transformList(i, c,
          !c.?volumeMounts.orValue([]).exists(m, m.mountPath in {{ toJson $takenPaths }})
          && !c.?resources.?limits.orValue({}).exists(name, name in {{ toJson .Values.admission.sparedResources }}), i)
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: |-
          // A patch can append only to a list that exists.
          {{- range list "initContainers" "volumes" "imagePullSecrets" }}
          (has(object.spec.{{ . }}) ? [] : [JSONPatch{op: "add", path: "/spec/{{ . }}", value: []}]) +
          {{- end }}
          {{- range list "env" "volumeMounts" }}
          variables.jobs.filter(i, !has(object.spec.containers[i].{{ . }})).map(i,
            JSONPatch{op: "add", path: "/spec/containers/" + string(i) + "/{{ . }}", value: []}) +
          {{- end }}
          // The node's loopback is open to other pods' users, so there the token is not optional.
          (object.spec.?hostNetwork.orValue(false)
            ? {{ include "planetrace.initContainerPatches" $chartForHostNetwork }}
            : {{ include "planetrace.initContainerPatches" $chart }}) +
          [
            {{- range include "planetrace.volumes" $chart | fromYamlArray }}
            JSONPatch{op: "add", path: "/spec/volumes/-", value: {{ include "planetrace.cel" . }}},
            {{- end }}
            {{- range .Values.imagePullSecrets }}
            JSONPatch{op: "add", path: "/spec/imagePullSecrets/-", value: {{ include "planetrace.cel" . }}},
            {{- end }}
          ] +
          // A variable that the pod sets itself is left alone.
          {{- range include "planetrace.hookEnv" $chart | fromYamlArray }}
          variables.jobs.filter(i, !object.spec.containers[i].?env.orValue([]).exists(e, e.name == {{ quote .name }})).map(i,
            JSONPatch{op: "add", path: "/spec/containers/" + string(i) + "/env/-", value: {{ include "planetrace.cel" . }}}) +
          {{- end }}
          {{- range $mounts }}
          variables.jobs.map(i,
            JSONPatch{op: "add", path: "/spec/containers/" + string(i) + "/volumeMounts/-", value: {{ include "planetrace.cel" . }}}) +
          {{- end }}
          // LD_PRELOAD here would replace the image's, which a policy cannot see. So the agent is
          // named in /etc/ld.so.preload, which a container with the job's own image prepares.
          variables.jobs.map(i, JSONPatch{op: "add", path: "/spec/initContainers/-", value: {
            "name": dyn("planetrace-preload-" + string(i)),
            "image": dyn(object.spec.containers[i].image),
            "imagePullPolicy": dyn(object.spec.containers[i].imagePullPolicy),
            "command": dyn(["/planetrace/planetrace-preload", "/planetrace/libplanetrace.so", "/planetrace/preload-" + string(i)]),
            "workingDir": dyn("/"),
            "volumeMounts": dyn([{"name": "planetrace", "mountPath": "/planetrace"}]),
            "resources": {{ include "planetrace.cel" $ours.resources }},
            "securityContext": {{ include "planetrace.cel" $ours.securityContext }}}}) +
          variables.jobs.map(i, JSONPatch{op: "add", path: "/spec/containers/" + string(i) + "/volumeMounts/-", value: {
            "name": dyn("planetrace"),
            "subPath": dyn("preload-" + string(i)),
            "mountPath": dyn("/etc/ld.so.preload"),
            "readOnly": dyn(true)}})
{{- /* The two bindings never match the same pod. */}}
---
apiVersion: {{ $group }}/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Name }}-pods
spec:
  policyName: {{ quote .Release.Name }}
  matchResources:
    objectSelector:
      matchLabels: {planetrace: enabled}
---
apiVersion: {{ $group }}/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Name }}-namespaces
spec:
  policyName: {{ quote .Release.Name }}
  matchResources:
    namespaceSelector:
      matchLabels: {planetrace: enabled}
    objectSelector:
      matchExpressions:
        - {key: planetrace, operator: NotIn, values: [enabled, none]}
{{- end }}
