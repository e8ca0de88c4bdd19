# Uses the account, the role and the secret of ../quickstart.
apiVersion: batch/v1
kind: Job
metadata:
  name: environment
spec:
  template:
    metadata:
      annotations:
        keymount.dev/inject: "true"
        keymount.dev/role: quickstart
    spec:
      serviceAccountName: quickstart
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          image: busybox:1.37
          command: [sh, -c, 'echo "$PASSWORD"']
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          env:
            - name: PASSWORD
              value: vault:secret/data/quickstart#password
