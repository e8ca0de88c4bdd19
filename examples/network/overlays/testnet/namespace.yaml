apiVersion: v1
kind: Namespace
metadata:
  name: testnet
  labels:
    pod-security.kubernetes.io/enforce: restricted
