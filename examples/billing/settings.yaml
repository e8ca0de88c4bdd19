# The demo adds DB_PASSWORD here, and then moves it to Vault with `keymount extract`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: billing
data:
  DB_HOST: db
