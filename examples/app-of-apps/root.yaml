# Apply it once. It follows main, so merging a change to an environment deploys it.
apiVersion: keymount.dev/v1alpha1
kind: Application
metadata:
  name: environments
  namespace: keymount-system
spec:
  source:
    repoURL: https://git.example.com/team/deploy.git
    targetRevision: main
    path: environments
  destination:
    server: https://kubernetes.default.svc
    namespace: keymount-system
  syncPolicy:
    automated: {prune: true, selfHeal: true}
