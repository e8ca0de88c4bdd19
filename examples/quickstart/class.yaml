# Which Vault role to log in with, and which secrets become which files.
apiVersion: secrets-store.csi.x-k8s.io/v1
kind: SecretProviderClass
metadata:
  name: quickstart
spec:
  provider: vault
  parameters:
    roleName: quickstart
    objects: |
      - objectName: password
        secretPath: secret/data/quickstart
        secretKey: password
