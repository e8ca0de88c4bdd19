apiVersion: v1
kind: Namespace
metadata:
  name: mainnet
  labels:
    pod-security.kubernetes.io/enforce: restricted
