apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # For its labels, and the annotation that tells the scheduler of its cards.
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  # To lower the node's allocatable before the plugin stops or withdraws a card.
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .Release.Name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .Release.Name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}, namespace: {{ .Release.Namespace }}}
---
# RBAC cannot keep each pod to its own node, or to some of its fields. This does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status], operations: [UPDATE]}
  matchConditions:
    - name: ours
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ .Release.Name }}"
  variables:
    {{- range $name, $object := dict "now" "object" "before" "oldObject" }}
    - name: {{ $name }}
      expression: {{ $object }}.metadata.?labels.orValue({})
    {{- end }}
  validations:
    - message: gpu-shared-kubelet may change only its own node
      expression: object.metadata.name in request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
    - message: gpu-shared-kubelet may change only its own labels, and what the node offers
      expression: >-
        object.spec == oldObject.spec &&
        [object, oldObject].all(node, node.metadata.?annotations.orValue({}).all(name,
          name == "node.gpu-shared.io/offer" || object.metadata.?annotations[?name] == oldObject.metadata.?annotations[?name])) &&
        {{- range list "ownerReferences" "finalizers" }}
        object.metadata.?{{ . }} == oldObject.metadata.?{{ . }} &&
        {{- end }}
        [dyn(object.status), dyn(oldObject.status)].all(status, status.all(field,
          field == "allocatable" || dyn(object.status)[?field] == dyn(oldObject.status)[?field])) &&
        [object, oldObject].all(node, node.status.?allocatable.orValue({}).all(name,
          name.contains("/") || object.status.?allocatable[?name] == oldObject.status.?allocatable[?name])) &&
        [variables.now, variables.before].all(labels, labels.all(name,
          name.startsWith("gpu-shared.io/") || name == "k8s.amazonaws.com/accelerator" ||
          variables.now[?name] == variables.before[?name]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}-events
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [events], operations: [CREATE]}
  matchConditions:
    - name: ours
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ .Release.Name }}"
  validations:
    - message: gpu-shared-kubelet may record events only in its own name
      expression: >-
        object.source.component == "gpu-shared" &&
        object.source.host in request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
{{- range list .Release.Name (print .Release.Name "-events") }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
spec:
  policyName: {{ . }}
  validationActions: [Deny]
{{- end }}
