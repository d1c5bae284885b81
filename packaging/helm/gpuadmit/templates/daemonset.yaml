{{- $image := required "set image to the one that you built from packaging/Containerfile" .Values.image }}
{{- $daemon := .Values.daemon }}
{{- $plugin := .Values.plugin }}
{{- if $daemon.inPod }}
apiVersion: v1
kind: ConfigMap
metadata: {name: gpuadmit, namespace: {{ .Release.Namespace | quote }}}
data:
  config.toml: {{ toJson $daemon.config }}
---
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: gpuadmit, namespace: {{ .Release.Namespace | quote }}}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpuadmit}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpuadmit}
      annotations:
        kubectl.kubernetes.io/default-container: plugin
        # The daemon reads its config only when it starts.
        gpuadmit/config: {{ sha256sum $daemon.config | quote }}
    spec:
      serviceAccountName: gpuadmit
      # The driver names processes by the host's pids, and only a caller among those is an admin.
      hostPID: true
      hostNetwork: {{ .Values.hostNetwork }}
      priorityClassName: {{ toJson .Values.priorityClassName }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      {{- if and $daemon.inPod $daemon.runtimeClassName }}
      runtimeClassName: {{ toJson $daemon.runtimeClassName }}
      {{- end }}
      containers:
        {{- if $daemon.inPod }}
        - name: daemon
          image: {{ toJson $image }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [gpuadmitd, --config, /etc/gpuadmit/config.toml]
          args: {{ toJson $daemon.extraArgs }}
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
          # Beside a hung GPU it takes up to a minute to start.
          livenessProbe:
            exec: {command: [gpuadmit, grants]}
            initialDelaySeconds: 90
            periodSeconds: 30
            timeoutSeconds: 20
          securityContext: {{ toJson .Values.securityContext }}
          resources: {{ toJson $daemon.resources }}
          volumeMounts:
            - {name: socket, mountPath: /run/gpuadmit}
            - {name: state, mountPath: /var/lib/gpuadmit}
            - {name: config, mountPath: /etc/gpuadmit, readOnly: true}
        {{- end }}
        - name: plugin
          image: {{ toJson $image }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command:
            - gpuadmit-kubelet-plugin
            - --node=$(NODE)
            - {{ print "--kubelet-dir=" $plugin.kubeletDir | toJson }}
            - {{ print "--gpu-kind=" $plugin.gpuKind | toJson }}
            - {{ print "--rise-delay=" $plugin.riseDelay | toJson }}
          args: {{ toJson $plugin.extraArgs }}
          env:
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          securityContext: {{ toJson .Values.securityContext }}
          resources: {{ toJson $plugin.resources }}
          volumeMounts:
            - {name: socket, mountPath: /run/gpuadmit}
            - {name: cdi, mountPath: /var/run/cdi}
            - {name: own, mountPath: {{ print $plugin.kubeletDir "/plugins/gpuadmit" | toJson }}}
            - {name: registry, mountPath: {{ print $plugin.kubeletDir "/plugins_registry" | toJson }}}
      volumes:
        - name: socket
          hostPath: {type: DirectoryOrCreate, path: {{ toJson $daemon.socketDir }}}
        - name: cdi
          hostPath: {type: DirectoryOrCreate, path: {{ toJson $plugin.cdiDir }}}
        - name: own
          hostPath: {type: DirectoryOrCreate, path: {{ print $plugin.kubeletDir "/plugins/gpuadmit" | toJson }}}
        - name: registry
          hostPath: {type: Directory, path: {{ print $plugin.kubeletDir "/plugins_registry" | toJson }}}
        {{- if $daemon.inPod }}
        - name: state
          hostPath: {type: DirectoryOrCreate, path: {{ toJson $daemon.stateDir }}}
        - name: config
          configMap: {name: gpuadmit}
        {{- end }}
