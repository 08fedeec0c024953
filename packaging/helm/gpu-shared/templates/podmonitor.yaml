{{- if .Values.metrics.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.metrics.podMonitor.labels }}
spec:
  # The alerts expect the job gpu-shared.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
      app.kubernetes.io/component: kubelet
  podMetricsEndpoints:
    - port: metrics
      # namespace, pod and container are to be the tenant's, and not this pod's.
      honorLabels: true
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        - {action: labeldrop, regex: namespace|pod|container}
{{- end }}
