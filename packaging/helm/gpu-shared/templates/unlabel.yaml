{{- define "gpu-shared.afterUninstall" -}}
metadata:
  name: {{ .Release.Name }}-unlabel
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end -}}
# These exist only during `helm uninstall`.
apiVersion: v1
kind: ServiceAccount
{{ include "gpu-shared.afterUninstall" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpu-shared.afterUninstall" . }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "gpu-shared.afterUninstall" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .Release.Name }}-unlabel}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-unlabel, namespace: {{ .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
{{ include "gpu-shared.afterUninstall" . }}
spec:
  activeDeadlineSeconds: 120
  template:
    metadata:
      annotations:
        {{ include "gpu-shared.optional" . }}
    spec:
      serviceAccountName: {{ .Release.Name }}-unlabel
      restartPolicy: Never
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      tolerations: {{ toJson .Values.tolerations }}
      # Those nodes have the image.
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - {weight: 100, preference: {matchExpressions: [{key: gpu-shared.io/present, operator: Exists}]}}
      containers:
        - name: unlabel
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args: [unlabel]
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            {{- include "gpu-shared.unprivileged" . | nindent 12 }}
