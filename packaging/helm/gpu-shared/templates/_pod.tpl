{{- define "gpu-shared.config" -}}
{{- if and .Values.config .Values.settings }}{{ fail "give the nodes' config as either config or settings, not both" }}{{ end }}
{{- $offer := ternary "dra" "memory-gib" .Values.dra.enabled }}
{{- if dig "schedulers" "enforce" "" .Values.settings }}{{ $offer = "none" }}{{ end }}
{{- .Values.config | default (mergeOverwrite (dict "kubernetes" (dict "offer" $offer)) (deepCopy .Values.settings) | toToml) }}
{{- end }}

{{/* The engine that the privileged pod sets up, if any. */}}
{{- define "gpu-shared.engine" -}}
{{- if .Values.install.enabled }}{{ ternary (ternary "" "containerd" .Values.nri.enabled) .Values.install.engine (eq .Values.install.engine "auto") }}{{ end }}
{{- end }}

{{/* Each pod carries its own copy of the config, so a bad one never reaches the pods that run. */}}
{{- define "gpu-shared.configVolume" -}}
downwardAPI:
  items:
    - {path: config.toml, fieldRef: {fieldPath: "metadata.annotations['chart.gpu-shared/config']"}}
{{- end }}

{{/* Lets a pod start on a runtime that requires our NRI plugin, while that is away. */}}
{{- define "gpu-shared.optional" -}}
gpu-shared-optional.noderesource.dev: "true"
{{- end }}

{{- define "gpu-shared.unprivileged" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* What both DaemonSets have in their spec. It takes the root context, and the component's name. */}}
{{- define "gpu-shared.daemonset" -}}
{{- $component := index . 1 }}
{{- with index . 0 -}}
{{- $selector := deepCopy .Values.nodeSelector }}
{{- $terms := list list }}
{{- if not $selector }}
  {{- $terms = list }}
  {{- range list "gpu-shared.io/deploy" "nvidia.com/gpu.present" "feature.node.kubernetes.io/pci-10de.present" }}
    {{- $terms = append $terms (list (dict "key" . "operator" "In" "values" (list "true"))) }}
  {{- end }}
  {{- range list "cloud.google.com/gke-accelerator" "k8s.amazonaws.com/accelerator" }}
    {{- $terms = append $terms (list (dict "key" . "operator" "Exists")) }}
  {{- end }}
{{- end }}
{{- $always := list (dict "key" "gpu-shared.io/deploy" "operator" "NotIn" "values" (list "false")) }}
{{- /* The daemon holds the driver open, so it leaves while the GPU Operator replaces that. */}}
{{- if eq $component "host" }}
  {{- range list "client" "operator-validator" }}
    {{- $always = append $always (dict "key" (print "nvidia.com/gpu.deploy." .) "operator" "NotIn" "values" (list "paused-for-driver-upgrade")) }}
  {{- end }}
  {{- if .Values.install.gpuOperator }}{{ $_ := set $selector "nvidia.com/gpu.deploy.client" "true" }}{{ end }}
{{- end -}}
updateStrategy: {{ toJson .Values.updateStrategy }}
selector:
  matchLabels: &labels
    app.kubernetes.io/name: gpu-shared
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
    app.kubernetes.io/component: {{ $component }}
template:
  metadata:
    labels: *labels
    annotations:
      {{ include "gpu-shared.optional" . }}
      {{- if .Values.install.enabled }}
      chart.gpu-shared/config: {{ include "gpu-shared.config" . | toJson }}
      {{- end }}
  spec:
    priorityClassName: {{ .Values.priorityClassName | quote }}
    imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
    tolerations: {{ toJson .Values.tolerations }}
    enableServiceLinks: false
    nodeSelector: {{ toJson $selector }}
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
            {{- range $terms }}
            - matchExpressions: {{ concat . $always | toJson }}
            {{- end }}
{{- end }}
{{- end }}
