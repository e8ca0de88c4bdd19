apiVersion: v2
name: keymount
description: Vault secrets for pods, in place of the Secrets Store CSI Driver and its Vault provider
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [vault, openbao, csi, secrets]
