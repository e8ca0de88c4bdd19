# Gives each replica a name in DNS.
apiVersion: v1
kind: Service
metadata:
  name: node
spec:
  clusterIP: None
  selector:
    app: node
  ports:
    - {name: peers, port: 7000}
