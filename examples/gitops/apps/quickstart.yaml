# Deploys the repository's folder `quickstart`.
apiVersion: keymount.dev/v1alpha1
kind: Application
metadata:
  name: quickstart
  finalizers: [keymount.dev/cascade] # Removing this file removes what it deployed.
spec:
  source:
    repoURL: https://git.example.com/team/deploy.git
    path: quickstart
  destination:
    server: https://kubernetes.default.svc
    namespace: demo
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
