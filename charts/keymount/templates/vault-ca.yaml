{{- with .Values.vault.caCert }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "keymount.metadata" (list $ "vault-ca") | nindent 2 }}
data:
  ca.crt: {{ toJson . }}
{{- end }}
