{{- if .Values.install.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
data:
  config.toml: {{ include "gpu-shared.config" . | toJson }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-host
spec:
  {{- include "gpu-shared.daemonset" (list . "host") | nindent 2 }}
      # The one privileged pod holds no credentials.
      automountServiceAccountToken: false
      hostPID: true
      hostNetwork: true
      containers:
        - name: daemon
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args:
            - host
            {{- with .Values.install }}
            - {{ printf "--prefix=%s" .prefix | quote }}
            - {{ printf "--driver-root=%s" .driverRoot | quote }}
            {{- if .engine }}
            - --
            - {{ .engine }}
            - --restart={{ .restartEngine }}
            - --default-runtime={{ .defaultRuntime }}
            {{- with .engineConfig }}
            - {{ printf "--engine-config=%s" . | quote }}
            {{- end }}
            {{- end }}
            {{- end }}
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: config, mountPath: /etc/gpu-shared, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ .Release.Name }}}
{{- else if .Values.config }}
{{- fail "config takes effect only with install.enabled=true; on a node that has the package, edit its /etc/gpu-shared/config.toml" }}
{{- end }}
