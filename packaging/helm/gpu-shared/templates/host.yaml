{{- if .Values.install.enabled }}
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
            {{- $engine := include "gpu-shared.engine" $ }}
            - {{ printf "--driver-root=%s" .driverRoot | quote }}
            {{- if $engine }}
            - --
            - {{ $engine }}
            - --restart={{ .restartEngine }}
            - --default-runtime={{ .defaultRuntime }}
            {{- with .engineConfig }}
            - {{ printf "--engine-config=%s" . | quote }}
            {{- end }}
            {{- end }}
            {{- end }}
          env:
            - {name: NODE_PREFIX, value: {{ quote .Values.install.prefix }}}
            # Once the daemon runs, probes and `kubectl exec` see the node's files in place of the image's.
            - {name: PATH, value: {{ printf "/usr/bin:%s/bin:/opt/gpu-shared/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/sbin:/bin" .Values.install.prefix | quote }}}
          readinessProbe:
            exec: {command: [gpu-shared-kubelet, host, --is-ready]}
            periodSeconds: 5
            timeoutSeconds: 20
          livenessProbe:
            exec: {command: [gpu-shared-kubelet, host, --is-alive]}
            periodSeconds: 30
            timeoutSeconds: 30
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: config, mountPath: /etc/gpu-shared, readOnly: true}
      volumes:
        - name: config
          {{- include "gpu-shared.configVolume" . | nindent 10 }}
{{- else if or .Values.config .Values.settings }}
{{- fail "config or settings takes effect only with install.enabled=true; on a node that has the package, edit its /etc/gpu-shared/config.toml" }}
{{- end }}
