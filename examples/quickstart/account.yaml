# The pod's identity: Vault's role `quickstart` is bound to this account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: quickstart
