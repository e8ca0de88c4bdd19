{{- range .Values.services }}
---
apiVersion: keymount.dev/v1alpha1
kind: Application
metadata:
  name: {{ $.Values.environment }}-{{ . }}
  finalizers: [keymount.dev/cascade]
spec:
  source:
    repoURL: {{ $.Values.repoURL }}
    path: services/{{ . }}
  destination:
    server: https://kubernetes.default.svc
    namespace: {{ $.Values.environment }}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
    managedNamespaceMetadata:
      labels:
        pod-security.kubernetes.io/enforce: restricted
{{- end }}
