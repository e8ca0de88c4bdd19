apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ .Values.driverName }}
  labels:
    {{- include "keymount.labels" . | nindent 4 }}
spec:
  attachRequired: false
  podInfoOnMount: true
  volumeLifecycleModes: [Ephemeral]
  # Each republish brings fresh tokens.
  requiresRepublish: true
  tokenRequests:
    {{- range concat (list "vault" "") .Values.vault.audiences | uniq }}
    - audience: {{ quote . }}
    {{- end }}
  {{- if semverCompare ">=1.35.0-0" .Capabilities.KubeVersion.Version }}
  serviceAccountTokenInSecrets: true
  {{- end }}
