{{- $name := include "keymount.name" . }}
{{- $kubelet := clean .Values.node.kubeletDir }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "keymount.metadata" (list . "node") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "keymount.selector" . | nindent 6 }}
      app.kubernetes.io/component: node
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ .Values.node.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- include "keymount.labels" . | nindent 8 }}
        app.kubernetes.io/component: node
      {{- with .Values.node.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}-node
      {{- include "keymount.placement" (list . .Values.node) | nindent 6 }}
      containers:
        - name: node
          image: {{ quote .Values.node.image }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args:
            - node
            - --kubelet-dir={{ $kubelet }}
            {{- range $index, $_ := .Values.node.providerDirs }}
            - --provider-dir=/providers/{{ $index }}
            {{- end }}
            {{- with .Values.vault.outageMaxAge }}
            - --outage-max-age={{ . }}
            {{- end }}
            {{- if .Values.controller.enabled }}
            - --controller-service={{ $name }}-controller
            - --controller-token=/etc/keymount/controller/token
            {{- end }}
            {{- include "keymount.args" . | nindent 12 }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            {{- with .Values.node.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 8095}
          {{- include "keymount.probes" . | nindent 10 }}
          resources:
            {{- toYaml .Values.node.resources | nindent 12 }}
          securityContext:
            # Kubernetes allows Bidirectional propagation only to a privileged container.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: pods, mountPath: {{ $kubelet }}/pods, mountPropagation: Bidirectional}
            - {name: plugin, mountPath: {{ $kubelet }}/plugins/{{ .Values.driverName }}, mountPropagation: Bidirectional}
            - {name: registry, mountPath: {{ $kubelet }}/plugins_registry}
            {{- range $index, $_ := .Values.node.providerDirs }}
            - {name: providers-{{ $index }}, mountPath: /providers/{{ $index }}, readOnly: true}
            {{- end }}
            {{- if .Values.controller.enabled }}
            - {name: controller-token, mountPath: /etc/keymount/controller, readOnly: true}
            {{- end }}
            {{- with include "keymount.vaultMounts" . | trim }}{{ nindent 12 . }}{{ end }}
      volumes:
        - name: pods
          hostPath: {path: {{ $kubelet }}/pods, type: Directory}
        - name: plugin
          hostPath: {path: {{ $kubelet }}/plugins/{{ .Values.driverName }}, type: DirectoryOrCreate}
        - name: registry
          hostPath: {path: {{ $kubelet }}/plugins_registry, type: Directory}
        {{- range $index, $path := .Values.node.providerDirs }}
        - name: providers-{{ $index }}
          hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}
        {{- end }}
        {{- if .Values.controller.enabled }}
        - name: controller-token
          projected:
            sources:
              - serviceAccountToken: {audience: keymount-controller, path: token}
        {{- end }}
        {{- with include "keymount.vaultVolumes" . | trim }}{{ nindent 8 . }}{{ end }}
