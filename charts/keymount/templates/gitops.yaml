{{- if and .Values.controller.enabled .Values.gitops.enabled }}
{{- $name := include "keymount.name" . }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-gitops
  labels:
    {{- include "keymount.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-controller, namespace: {{ quote .Release.Namespace }}}
{{- with .Values.gitops.root.spec }}
{{- $spec := deepCopy . }}
{{- if not (hasKey $spec "syncPolicy") }}
{{- $_ := set $spec "syncPolicy" (dict "automated" (dict "prune" true "selfHeal" true)) }}
{{- end }}
{{- $destination := merge (default (dict) $spec.destination) (dict "namespace" $.Release.Namespace) }}
{{- if not (or $destination.server $destination.name) }}
{{- $_ := set $destination "server" "https://kubernetes.default.svc" }}
{{- end }}
{{- $_ := set $spec "destination" $destination }}
---
# It has no finalizer, so uninstalling deletes nothing that it deployed.
apiVersion: keymount.dev/v1alpha1
kind: Application
metadata:
  name: {{ quote $.Values.gitops.root.name }}
  namespace: {{ quote $.Release.Namespace }}
  labels:
    {{- include "keymount.labels" $ | nindent 4 }}
spec:
  {{- toYaml $spec | nindent 2 }}
{{- end }}
{{- with .Values.gitops.webhook.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "keymount.metadata" (list $ "webhook") | nindent 2 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecretName }}
  tls:
    - {hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecretName }}}
  {{- end }}
  rules:
    - host: {{ required "set gitops.webhook.ingress.host" .host | quote }}
      http:
        paths:
          - path: /api/webhook
            pathType: Exact
            backend:
              service: {name: {{ $name }}-controller, port: {name: push}}
{{- end }}
{{- end }}
{{- end }}
