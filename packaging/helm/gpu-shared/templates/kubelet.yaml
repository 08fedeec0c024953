{{- $mounts := dict
  "state" "/run/gpu-shared" "cdi" .Values.cdiDir "device-plugins" "/var/lib/kubelet/device-plugins"
  "pod-resources" (printf "%s/pod-resources" .Values.kubeletDir) }}
{{- if .Values.dra.enabled }}
{{- $_ := set $mounts "plugin" (printf "%s/plugins/gpu-shared.io" .Values.kubeletDir) }}
{{- $_ := set $mounts "registry" (printf "%s/plugins_registry" .Values.kubeletDir) }}
{{- end }}
{{- if .Values.nri.enabled }}
{{- $_ := set $mounts "nri" (dir .Values.nri.socket) }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
spec:
  {{- include "gpu-shared.daemonset" (list . "kubelet") | nindent 2 }}
      serviceAccountName: {{ .Release.Name }}
      containers:
        - name: kubelet
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args:
            - {{ printf "--kubelet-dir=%s" .Values.kubeletDir | quote }}
            - {{ printf "--cdi-dir=%s" .Values.cdiDir | quote }}
            - --http-address=:{{ .Values.metrics.port }}
            {{- if .Values.nri.enabled }}
            - {{ printf "--nri-socket=%s" .Values.nri.socket | quote }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          # It runs as root because root owns the sockets and folders below, but needs no capability.
          securityContext:
            runAsUser: 0
            {{- include "gpu-shared.unprivileged" . | nindent 12 }}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: config, mountPath: /etc/gpu-shared, readOnly: true}
            {{- range $name, $path := $mounts }}
            - {name: {{ $name }}, mountPath: {{ quote $path }}}
            {{- end }}
      volumes:
        - name: config
          {{- if .Values.install.enabled }}
          {{- include "gpu-shared.configVolume" . | nindent 10 }}
          {{- else }}
          hostPath: {path: /etc/gpu-shared, type: DirectoryOrCreate}
          {{- end }}
        {{- range $name, $path := $mounts }}
        - name: {{ $name }}
          hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}
        {{- end }}
