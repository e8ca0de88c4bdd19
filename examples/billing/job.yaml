apiVersion: batch/v1
kind: Job
metadata:
  name: billing
spec:
  template:
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          image: busybox:1.37
          command: [sh, -c, 'echo "$DB_PASSWORD"']
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          envFrom:
            - configMapRef: {name: billing}
