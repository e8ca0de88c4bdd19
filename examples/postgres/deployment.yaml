apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders
spec:
  replicas: 2
  selector:
    matchLabels:
      app: orders
  template:
    metadata:
      labels:
        app: orders
      annotations:
        keymount.dev/inject: "true"
    spec:
      serviceAccountName: orders
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: client
          image: postgres:17-alpine
          command: [sh, -c, "while psql -Atc 'select current_user'; do sleep 60; done"]
          env:
            - name: PGHOST
              value: postgres.databases.svc
            - name: PGDATABASE
              value: orders
            # One path, so one request: the user and the password belong together.
            - name: PGUSER
              value: vault:database/creds/orders#username
            - name: PGPASSWORD
              value: vault:database/creds/orders#password
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
