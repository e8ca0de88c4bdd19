# Keeps the cluster's Applications equal to the folder `apps` of a repository.
# Apply it once, or have the chart make one like it with `gitops.root`.
apiVersion: keymount.dev/v1alpha1
kind: Application
metadata:
  name: root
  namespace: keymount-system
  finalizers: [keymount.dev/cascade] # Deleting it deletes its children.
spec:
  source:
    repoURL: https://git.example.com/team/deploy.git
    path: apps
  destination:
    server: https://kubernetes.default.svc
    namespace: keymount-system
  syncPolicy:
    automated: {prune: true, selfHeal: true}
