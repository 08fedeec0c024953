{{- define "gpu-shared.schedulerConfig" -}}
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection: {leaderElect: true, resourceName: {{ .Release.Name }}-scheduler, resourceNamespace: {{ .Release.Namespace }}}
# With less, the extender might be shown only nodes that have no room.
percentageOfNodesToScore: 100
profiles:
  - schedulerName: {{ .Release.Name }}
    # These would spread the pods that the extender packs.
    plugins:
      score:
        disabled: [{name: NodeResourcesFit}, {name: NodeResourcesBalancedAllocation}, {name: ImageLocality}]
    pluginConfig:
      - {name: PodTopologySpread, args: {defaultingType: List}}
      {{- if .Values.evict.enabled }}
      # The extender then counts these too, so that kube-scheduler does not choose victims by a node's total.
      - name: NodeResourcesFit
        args:
          ignoredResources: {{ list "gpu-shared.io/memory-gib" "nvidia.com/gpu" (dig "kubernetes" "slice-resource" "nvidia.com/gpu" .Values.settings) | uniq | toJson }}
      {{- end }}
extenders:
  - urlPrefix: http://127.0.0.1:9836
    filterVerb: filter
    prioritizeVerb: prioritize
    preemptVerb: preempt
    bindVerb: bind
    weight: 1
    nodeCacheCapable: true
    httpTimeout: 30s
{{- end }}

{{- if .Values.scheduler.enabled }}
{{- $name := print .Release.Name "-scheduler" }}
{{- $image := .Values.scheduler.image }}
{{- if not (regexMatch "[:@][^/]*$" $image) }}
{{- $image = print $image ":" (regexFind "^v[0-9]+\\.[0-9]+\\.[0-9]+" .Capabilities.KubeVersion.Version) }}
{{- end }}
{{- /* The certificate is its own authority, and is kept across upgrades. */}}
{{- $tls := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $tls }}
{{- $made := genSelfSignedCert $name nil (list (printf "%s.%s.svc" $name .Release.Namespace)) 36500 }}
{{- $tls = dict "tls.crt" (b64enc $made.Cert) "tls.key" (b64enc $made.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
type: kubernetes.io/tls
data: {{ toJson $tls }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  replicas: {{ .Values.scheduler.replicas }}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: gpu-shared
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
      app.kubernetes.io/component: scheduler
  template:
    metadata:
      labels: *labels
      annotations:
        {{ include "gpu-shared.optional" . }}
        chart.gpu-shared/config: {{ include "gpu-shared.schedulerConfig" . | toJson }}
        chart.gpu-shared/certificate: {{ get $tls "tls.crt" | sha256sum }}
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.scheduler.nodeSelector }}
      tolerations: {{ toJson .Values.scheduler.tolerations }}
      enableServiceLinks: false
      securityContext: {runAsUser: 65534, runAsNonRoot: true}
      containers:
        - name: extender
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args: [scheduler, --name={{ .Release.Name }}, --cert-dir=/tls, --evict={{ .Values.evict.enabled }}]
          readinessProbe:
            httpGet: {path: /readyz, port: 9443, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{ toJson .Values.scheduler.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            {{- include "gpu-shared.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
        - name: kube-scheduler
          image: {{ quote $image }}
          command: [kube-scheduler, --config=/config/scheduler.yaml, --authentication-skip-lookup]
          # While either container is not ready, the webhook is away, and new pods go to the usual scheduler.
          readinessProbe:
            httpGet: {path: /readyz, port: 10259, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{ toJson .Values.scheduler.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            {{- include "gpu-shared.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
      volumes:
        - {name: tls, secret: {secretName: {{ $name }}}}
        - name: config
          downwardAPI:
            items:
              - {path: scheduler.yaml, fieldRef: {fieldPath: "metadata.annotations['chart.gpu-shared/config']"}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  selector:
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
    app.kubernetes.io/component: scheduler
  ports:
    - {port: 443, targetPort: 9443}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ $name }}
webhooks:
  - name: scheduler.gpu-shared.io
    admissionReviewVersions: [v1]
    sideEffects: None
    # The node caps a pod whoever has placed it.
    failurePolicy: Ignore
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 5
    clientConfig:
      service: {namespace: {{ .Release.Namespace }}, name: {{ $name }}, path: /admit}
      caBundle: {{ get $tls "tls.crt" }}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
      - {operations: [CREATE, UPDATE], apiGroups: [apps, batch], apiVersions: [v1], resources: [deployments, statefulsets, daemonsets, jobs, cronjobs]}
    matchConditions:
      {{- $template := "(has(OBJECT.spec.jobTemplate) ? OBJECT.spec.jobTemplate.spec.template : has(OBJECT.spec.template) ? OBJECT.spec.template : OBJECT)" }}
      - name: new-pod-or-template
        expression: >-
          request.operation == "CREATE" || {{ replace "OBJECT" "object" $template }} != {{ replace "OBJECT" "oldObject" $template }}
      - name: has-a-device-or-our-annotations
        expression: >-
          [{{ replace "OBJECT" "object" $template }}].exists(pod,
            pod.?metadata.?annotations.orValue({}).exists(name, name.matches("(?i)^gpu[-_.]?shared?(\\.io)?[/.]")) ||
            (pod.spec.?initContainers.orValue([]) + pod.spec.containers).exists(c, c.?resources.?limits.orValue({}).exists(name, name.contains("/"))))
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}], verbs: [get, update]}
{{- $bindings := list (list "Role" $name "lease") (list "ClusterRole" "system:kube-scheduler" "pods") (list "ClusterRole" "system:volume-scheduler" "volumes") }}
{{- if .Values.evict.enabled }}
{{- $bindings = append $bindings (list "ClusterRole" (print $name "-evict") "evict") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-evict
rules:
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
{{- end }}
{{- range $bindings }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ index . 0 }}Binding
metadata:
  name: {{ $name }}-{{ index . 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ index . 0 }}, name: {{ index . 1 | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
{{- else if .Values.evict.enabled }}
{{- fail "evict.enabled takes the scheduler; set scheduler.enabled=true, or evict.enabled=false" }}
{{- end }}
