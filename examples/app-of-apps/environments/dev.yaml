apiVersion: keymount.dev/v1alpha1
kind: Application
metadata:
  name: dev
  namespace: keymount-system
spec:
  pinChildren: true # Every service is deployed from this same commit.
  source:
    repoURL: https://git.example.com/team/deploy.git
    targetRevision: main
    path: catalog
    helm:
      valuesObject:
        environment: dev
  destination:
    server: https://kubernetes.default.svc
    namespace: keymount-system
  syncPolicy:
    automated: {prune: true, selfHeal: true}
