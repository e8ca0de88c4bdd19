{{- with .Values.files }}
apiVersion: secrets-store.csi.x-k8s.io/v1
kind: SecretProviderClass
metadata:
  name: {{ $.Release.Name }}
spec:
  provider: vault
  parameters:
    roleName: {{ $.Release.Namespace }}.{{ $.Release.Name }}
    objects: |
      {{- range $name, $secret := . }}
      - objectName: {{ quote $name }}
        secretPath: {{ required "each of files needs a path" $secret.path | quote }}
        secretKey: {{ required "each of files needs a key" $secret.key | quote }}
      {{- end }}
{{- end }}
