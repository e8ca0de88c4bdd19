# All that a team writes for one service.
apiVersion: keymount.dev/v1alpha1
kind: Application
metadata:
  name: shop
  namespace: keymount-system
  finalizers: [keymount.dev/cascade]
spec:
  source:
    repoURL: https://git.example.com/team/deploy.git
    path: chart
    helm:
      valuesObject:
        image: busybox:1.37
        command: [httpd, -f, -p, "8080", -h, /tmp]
        env:
          LOG_LEVEL: info
          PAYMENTS_API_KEY: vault:secret/shop/payments#api_key
        files:
          session.key: {path: secret/shop/session, key: key}
  destination:
    server: https://kubernetes.default.svc
    namespace: shop
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
    managedNamespaceMetadata:
      labels:
        pod-security.kubernetes.io/enforce: restricted
