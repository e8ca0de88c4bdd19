{{- if .Values.controller.enabled }}
{{- $name := include "keymount.name" . }}
{{- $tls := .Values.controller.tls }}
{{- $tlsSecret := $tls.secretName | default (ternary "" (printf "%s-controller-tls" $name) (empty $tls.issuerRef)) }}
{{- $registryCa := and .Values.injector.enabled .Values.injector.registry.caCert }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "keymount.metadata" (list . "controller") | nindent 2 }}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels:
      {{- include "keymount.selector" . | nindent 6 }}
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        {{- include "keymount.labels" . | nindent 8 }}
        app.kubernetes.io/component: controller
      {{- with .Values.controller.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}-controller
      {{- include "keymount.placement" (list . .Values.controller) | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "keymount.selector" . | nindent 14 }}
              app.kubernetes.io/component: controller
      containers:
        - name: controller
          image: {{ quote .Values.controller.image }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args:
            - controller
            - --service={{ $name }}-controller
            - --node-account={{ $name }}-node
            - --restart-interval={{ .Values.controller.restartInterval }}
            - --restart-pace={{ .Values.controller.restartPace }}
            {{- if $tlsSecret }}
            - --tls-secret={{ $tlsSecret }}
            {{- else }}
            - --certificate-lifetime={{ $tls.lifetime }}
            {{- end }}
            {{- if .Values.injector.enabled }}
            - --webhook=0-{{ $name }}
            {{- end }}
            {{- if .Values.guard.admission }}
            - --guard-webhook={{ $name }}-guard
            {{- end }}
            {{- range $registry, $url := .Values.injector.registry.mirrors }}
            - {{ printf "--registry-mirror=%s=%s" $registry $url | quote }}
            {{- end }}
            {{- if $registryCa }}
            # The name holds a digest, so that a new CA rolls the pods.
            - --registry-ca-cert=/etc/keymount/registry/{{ sha256sum $registryCa | trunc 8 }}.crt
            {{- end }}
            {{- if .Values.gitops.enabled }}
            - --gitops-dir=/var/cache/keymount
            - --poll-interval={{ .Values.gitops.pollInterval }}
            {{- range .Values.gitops.trustedNamespaces }}
            - --trusted-namespace={{ . }}
            {{- end }}
            {{- end }}
            {{- include "keymount.args" . | nindent 12 }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- with .Values.controller.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: https, containerPort: 8443}
            - {name: metrics, containerPort: 8095}
            - {name: push, containerPort: 8080}
          {{- include "keymount.probes" . | nindent 10 }}
          resources:
            {{- toYaml .Values.controller.resources | nindent 12 }}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/keymount}
            {{- with include "keymount.vaultMounts" . | trim }}{{ nindent 12 . }}{{ end }}
            {{- if $registryCa }}
            - {name: registry-ca, mountPath: /etc/keymount/registry, readOnly: true}
            {{- end }}
      volumes:
        - {name: cache, emptyDir: {}}
        {{- with include "keymount.vaultVolumes" . | trim }}{{ nindent 8 . }}{{ end }}
        {{- if $registryCa }}
        - name: registry-ca
          configMap: {name: {{ $name }}-registry-ca}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "keymount.metadata" (list . "controller") | nindent 2 }}
spec:
  selector:
    {{- include "keymount.selector" . | nindent 4 }}
    app.kubernetes.io/component: controller
  ports:
    - {name: https, port: 443, targetPort: https}
    {{- if .Values.gitops.enabled }}
    - {name: push, port: 80, targetPort: push}
    {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "keymount.metadata" (list . "controller") | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "keymount.selector" . | nindent 6 }}
      app.kubernetes.io/component: controller
{{- with $tls.issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "keymount.metadata" (list $ "controller") | nindent 2 }}
spec:
  secretName: {{ $tlsSecret }}
  dnsNames: [{{ $name }}-controller.{{ $.Release.Namespace }}.svc]
  issuerRef:
    {{- toYaml . | nindent 4 }}
{{- end }}
{{- end }}
