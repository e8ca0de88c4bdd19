# One class for all networks and nodes. With no roleName, a pod logs in as <namespace>.<account>.
apiVersion: secrets-store.csi.x-k8s.io/v1
kind: SecretProviderClass
metadata:
  name: node-key
spec:
  provider: vault
  parameters:
    objects: |
      - objectName: node.key
        secretPath: secret/{pod.namespace}/{pod.name}
        secretKey: key
        filePermission: 0440
