apiVersion: keymount.dev/v1alpha1
kind: Application
metadata:
  name: prod
  namespace: keymount-system
spec:
  pinChildren: true # Every service is deployed from this same commit.
  source:
    repoURL: https://git.example.com/team/deploy.git
    targetRevision: v1.0.0 # To promote, change this line in a pull request.
    path: catalog
    helm:
      valuesObject:
        environment: prod
  destination:
    server: https://kubernetes.default.svc
    namespace: keymount-system
  syncPolicy:
    automated: {prune: true, selfHeal: true}
