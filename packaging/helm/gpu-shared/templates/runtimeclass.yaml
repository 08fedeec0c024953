{{- $handler := .Values.runtimeClassHandler | default (ternary "runc" "gpu-shared" (and .Values.nri.enabled (not (include "gpu-shared.engine" .)))) }}
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: gpu-shared
handler: {{ quote $handler }}
scheduling:
  nodeSelector:
    gpu-shared.io/present: "true"
{{- with lookup "node.k8s.io/v1" "RuntimeClass" "" "gpu-shared" }}
{{- if ne .handler $handler }}
---
# A class's handler cannot change. Helm deletes the class to make way for this hook, and then deletes the hook.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: gpu-shared
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
handler: {{ quote $handler }}
{{- end }}
{{- end }}
