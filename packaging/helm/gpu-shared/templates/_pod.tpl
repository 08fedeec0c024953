{{- define "gpu-shared.config" -}}
{{ .Values.config | default (printf "[kubernetes]\noffer = %q\n" (ternary "dra" "memory-gib" .Values.dra.enabled)) }}
{{- end }}

{{/* What both DaemonSets have in their spec. It takes the root context, and the component's name. */}}
{{- define "gpu-shared.daemonset" -}}
{{- $component := index . 1 }}
{{- with index . 0 -}}
selector:
  matchLabels: &labels
    app.kubernetes.io/name: gpu-shared
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
    app.kubernetes.io/component: {{ $component }}
template:
  metadata:
    labels: *labels
    annotations:
      checksum/config: {{ include "gpu-shared.config" . | sha256sum | quote }}
  spec:
    priorityClassName: {{ .Values.priorityClassName | quote }}
    imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
    tolerations: {{ toJson .Values.tolerations }}
    enableServiceLinks: false
    {{- if .Values.nodeSelector }}
    nodeSelector: {{ toJson .Values.nodeSelector }}
    {{- else }}
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
            {{- range list "gpu-shared.io/deploy" "nvidia.com/gpu.present" "feature.node.kubernetes.io/pci-10de.present" }}
            - matchExpressions: [{key: {{ . }}, operator: In, values: ["true"]}]
            {{- end }}
            {{- range list "cloud.google.com/gke-accelerator" "k8s.amazonaws.com/accelerator" }}
            - matchExpressions: [{key: {{ . }}, operator: Exists}]
            {{- end }}
    {{- end }}
{{- end }}
{{- end }}
