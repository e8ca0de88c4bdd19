apiVersion: secrets-store.csi.x-k8s.io/v1
kind: SecretProviderClass
metadata:
  name: gateway-tls
spec:
  provider: vault
  parameters:
    # An entry without secretArgs shares the request before it, so this is one certificate.
    objects: |
      - objectName: tls.crt
        secretPath: pki/issue/gateway
        method: POST
        secretArgs:
          common_name: "gateway.{pod.namespace}.svc"
          ttl: 24h
        secretKey: certificate
      - objectName: tls.key
        secretPath: pki/issue/gateway
        method: POST
        secretKey: private_key
        filePermission: 0440
      - objectName: ca.crt
        secretPath: pki/issue/gateway
        method: POST
        secretKey: ca_chain
        format: pem
