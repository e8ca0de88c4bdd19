image: busybox:1.37
# Empty: the image's own, which keymount then reads from the registry.
command: []
port: 8080
replicas: 1
resources:
  requests: {cpu: 10m, memory: 32Mi}

# Variables. A secret one is a reference: {API_KEY: "vault:secret/shop/api#key"}.
env: {}

# Files in /vault/secrets: {signing.key: {path: secret/shop/signing, key: private}}.
files: {}
