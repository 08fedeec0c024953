{{- if .Values.dra.enabled }}
{{- range $name, $types := dict "gpu-shared.io" (list "gpu" "mig") "soft.gpu-shared.io" (list "gpu") "mig.gpu-shared.io" (list "mig") }}
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $name }}
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "gpu-shared.io" &&
          device.attributes["gpu-shared.io"].type in {{ toJson $types }} &&
          device.attributes["gpu-shared.io"].healthy
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-dra
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .Release.Name }}-dra
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ .Release.Name }}-dra
subjects:
  - kind: ServiceAccount
    name: {{ .Release.Name }}
    namespace: {{ .Release.Namespace }}
---
# RBAC cannot keep each node to its own slices. This does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}-dra
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        resources: [resourceslices]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: ours
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ .Release.Name }}"
  variables:
    - name: slice
      expression: 'request.operation == "DELETE" ? oldObject.spec : object.spec'
  validations:
    - message: gpu-shared-kubelet may change only the slices of gpu-shared.io on its own node
      expression: >-
        variables.slice.driver == "gpu-shared.io" &&
        variables.slice.?nodeName.orValue("") in request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Name }}-dra
spec:
  policyName: {{ .Release.Name }}-dra
  validationActions: [Deny]
{{- end }}
