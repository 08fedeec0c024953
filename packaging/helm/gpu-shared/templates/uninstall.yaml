{{- define "gpu-shared.aroundUninstall" -}}
metadata:
  name: {{ .Release.Name }}-uninstall
  annotations:
    helm.sh/hook: pre-delete,post-delete
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end -}}
# These exist only during `helm uninstall`.
apiVersion: v1
kind: ServiceAccount
{{ include "gpu-shared.aroundUninstall" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpu-shared.aroundUninstall" . }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "gpu-shared.aroundUninstall" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .Release.Name }}-uninstall}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-uninstall, namespace: {{ .Release.Namespace }}}
{{- range $hook, $args := dict "pre-delete" (list "drained" (print "--name=" .Release.Name)) "post-delete" (list "unlabel") }}
{{- with $ }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-{{ first $args }}
  annotations:
    helm.sh/hook: {{ $hook }}
    # One that fails stays, for an older Helm does not show its log.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  activeDeadlineSeconds: 120
  backoffLimit: {{ eq $hook "pre-delete" | ternary 0 6 }}
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      annotations:
        {{ include "gpu-shared.optional" . }}
    spec:
      serviceAccountName: {{ .Release.Name }}-uninstall
      restartPolicy: Never
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      tolerations: {{ toJson .Values.tolerations }}
      # Those nodes have the image.
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - {weight: 100, preference: {matchExpressions: [{key: gpu-shared.io/present, operator: Exists}]}}
      containers:
        - name: {{ first $args }}
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args: {{ toJson $args }}
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            {{- include "gpu-shared.unprivileged" . | nindent 12 }}
{{- end }}
{{- end }}
