apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: node
spec:
  serviceName: node
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app: node
  template:
    metadata:
      labels:
        app: node
      annotations:
        keymount.dev/class: node-key
    spec:
      serviceAccountName: node
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        fsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: node # Finds its key in /vault/secrets/node.key.
          image: busybox:1.37
          command: [sleep, infinity]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
