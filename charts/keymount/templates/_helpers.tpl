{{- define "keymount.name" -}}
{{ ternary .Release.Name (printf "%s-keymount" .Release.Name) (contains "keymount" .Release.Name) | trunc 48 | trimSuffix "-" }}
{{- end }}

{{- define "keymount.selector" -}}
app.kubernetes.io/name: keymount
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "keymount.labels" -}}
{{ include "keymount.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* Metadata of a namespaced object. Takes a list: the root, and the end of the name. */}}
{{- define "keymount.metadata" -}}
{{- $root := first . -}}
name: {{ include "keymount.name" $root }}-{{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "keymount.labels" $root | nindent 2 }}
{{- end }}

{{/* A ServiceAccount's bindings to the ClusterRole and the Role of the same name. */}}
{{- define "keymount.bindings" -}}
{{- $root := first . -}}
{{- $name := printf "%s-%s" (include "keymount.name" $root) (last .) -}}
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- if eq $kind "Role" }}
  namespace: {{ $root.Release.Namespace | quote }}
  {{- end }}
  labels:
    {{- include "keymount.labels" $root | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $root.Release.Namespace | quote }}}
{{- end }}
{{- end }}

{{/* Where a pod may run. Takes a list: the root, and .Values.node or .Values.controller. */}}
{{- define "keymount.placement" -}}
{{- $root := first . -}}
{{- with last . -}}
nodeSelector:
  {{- merge (dict "kubernetes.io/os" "linux") .nodeSelector | toYaml | nindent 2 }}
{{- range $key, $value := dict "priorityClassName" .priorityClassName "tolerations" .tolerations "affinity" .affinity "imagePullSecrets" $root.Values.imagePullSecrets }}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- define "keymount.probes" -}}
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 2
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 20
  timeoutSeconds: 10
{{- end }}

{{/* The flags, volumes and mounts that tell both processes how to reach Vault. */}}
{{- define "keymount.args" -}}
- --log-level={{ .Values.log.level }}
- --log-format={{ .Values.log.format }}
- --driver-name={{ .Values.driverName }}
{{- with .Values.vault }}
- --refresh-interval={{ .refreshInterval }}
{{- range $flag, $values := dict
  "address" (list .address) "address-alias" .addressAliases "allowed-address" .allowedAddresses
  "allowed-proxy" .allowedProxies "namespace" (list .namespace) "auth-mount" (list .authMount)
  "ca-cert-alias" .caCertAliases "tls-server-name" (list .tlsServerName) }}
{{- range compact $values }}
- {{ printf "--vault-%s=%s" $flag . | quote }}
{{- end }}
{{- end }}
{{- if or .caCert .caCertSecret.name }}
- --vault-ca-cert=/etc/keymount/ca/ca.crt
{{- end }}
{{- if .clientCertSecret }}
- --vault-client-cert=/etc/keymount/client/tls.crt
- --vault-client-key=/etc/keymount/client/tls.key
{{- end }}
{{- range .tlsMounts }}
- {{ printf "--vault-tls-dir=%s" .mountPath | quote }}
{{- end }}
{{- if .allowSkipVerify }}
- --vault-allow-skip-verify
{{- end }}
{{- end }}
{{- end }}

{{/* Secrets are optional, so that the chart can be installed before Vault and its certificates exist. */}}
{{- define "keymount.vaultVolumes" -}}
{{- with .Values.vault }}
{{- if and .caCert .caCertSecret.name }}{{ fail "set only one of vault.caCert and vault.caCertSecret.name" }}{{ end }}
{{- if .caCert }}
- name: vault-ca
  configMap: {name: {{ include "keymount.name" $ }}-vault-ca}
{{- else if .caCertSecret.name }}
- name: vault-ca
  secret:
    secretName: {{ .caCertSecret.name | quote }}
    items: [{key: {{ .caCertSecret.key | quote }}, path: ca.crt}]
    optional: true
{{- end }}
{{- with .clientCertSecret }}
- name: vault-client
  secret: {secretName: {{ quote . }}, optional: true}
{{- end }}
{{- range $index, $mount := .tlsMounts }}
- name: vault-tls-{{ $index }}
  {{- if $mount.secretName }}
  secret: {secretName: {{ quote $mount.secretName }}, optional: true}
  {{- else }}
  configMap: {name: {{ quote $mount.configMapName }}, optional: true}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- define "keymount.vaultMounts" -}}
{{- with .Values.vault }}
{{- if or .caCert .caCertSecret.name }}
- {name: vault-ca, mountPath: /etc/keymount/ca, readOnly: true}
{{- end }}
{{- if .clientCertSecret }}
- {name: vault-client, mountPath: /etc/keymount/client, readOnly: true}
{{- end }}
{{- range $index, $mount := .tlsMounts }}
- {name: vault-tls-{{ $index }}, mountPath: {{ quote $mount.mountPath }}, readOnly: true}
{{- end }}
{{- end }}
{{- end }}
