vault:
  # The default Vault address, such as https://vault.vault.svc:8200.
  address: ""
  # Aliases of that address in SecretProviderClasses. They resolve to `address`, and are never contacted.
  addressAliases: []
  # Additional addresses that SecretProviderClasses may name and that Vault may redirect to. `*`
  # matches within one label of the host, or any port: https://*.vault-internal:8200.
  allowedAddresses: []
  # Proxies that injected pods may name in vault.hashicorp.com/proxy-address, in the same pattern syntax.
  allowedProxies: []
  # The default Vault namespace.
  namespace: ""
  # The default Kubernetes or JWT auth mount.
  authMount: kubernetes
  # Audiences for which kubelet requests pod tokens, besides "vault" and the API server's own.
  # Other providers need theirs, such as sts.amazonaws.com.
  audiences: []

  # The CA of Vault's certificate, as PEM or from a Secret in this namespace. A change needs no
  # restart, and the Secret may be created later. With neither, the public roots are trusted.
  caCert: ""
  caCertSecret:
    name: ""
    key: ca.crt
  # Values of vaultCACertPath or vaultCADirectory that resolve to that CA.
  caCertAliases: []
  # A kubernetes.io/tls Secret with the client certificate to present by default.
  clientCertSecret: ""
  # The name to check the certificate of `address` against, if it is not the host's.
  tlsServerName: ""
  # Files that any SecretProviderClass may name in its TLS parameters:
  #   - {mountPath: /vault/tls, secretName: vault-tls}
  #   - {mountPath: /vault/ca, configMapName: vault-ca}
  tlsMounts: []
  # Allows SecretProviderClasses to set vaultSkipTLSVerify.
  allowSkipVerify: false

  # The default poll interval for static secrets.
  refreshInterval: 2m
  # While Vault is unreachable, a new pod may start from the static values of a running pod with
  # the same identity on its node, if they are no older than this (such as 1h). Empty: never.
  outageMaxAge: ""

# The name by which volumes choose this driver.
driverName: secrets-store.csi.k8s.io

crds:
  # Creates upstream's CRDs where they are absent. A tool that runs `helm template`, such as Argo CD,
  # cannot see whether they are: turn this off there to keep existing ones as they are.
  install: true

node:
  image: keymount-node:dev
  kubeletDir: /var/lib/kubelet
  # Host directories in which other providers put their sockets.
  providerDirs:
    - /etc/kubernetes/secrets-store-csi-providers
    - /var/run/secrets-store-csi-providers
  priorityClassName: system-node-critical
  tolerations:
    - operator: Exists
  nodeSelector: {}
  affinity: {}
  # How many nodes are upgraded at once. Running pods keep their files; new ones there wait.
  maxUnavailable: 10%
  podAnnotations: {}
  # No memory limit: the files of all the node's volumes count against this container.
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  # Additional environment variables, such as HTTPS_PROXY.
  env: []

controller:
  # Needed for secretObjects, restarts, the injector and Applications.
  # It can read and write Secrets in every namespace.
  enabled: true
  image: keymount-controller:dev
  replicas: 2
  # Syncs Secrets without a pod (keymount.dev/mirror). Allows the controller to request any
  # ServiceAccount's token.
  accountMirrors: true
  # The minimum interval between restarts of one workload, and between restarts of different workloads.
  restartInterval: 5m
  restartPace: 5s
  tls:
    # The lifetime of the certificate that the controller issues itself.
    lifetime: 30d
    # Or have cert-manager issue it: {name: my-ca, kind: ClusterIssuer}. The issuer must supply ca.crt.
    issuerRef: {}
    # Or name a Secret with tls.crt, tls.key and ca.crt, for <release>-controller.<namespace>.svc.
    secretName: ""
  priorityClassName: system-cluster-critical
  tolerations: []
  nodeSelector: {}
  affinity: {}
  podAnnotations: {}
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  env: []

injector:
  # The webhook that serves annotated pods. Lets the controller read ConfigMaps.
  enabled: true
  # For reading the entrypoint of a container that has no `command`.
  registry:
    # Mirrors to try first, by registry: {docker.io: https://mirror.example.com/hub}. Also the way to
    # reach one that has no TLS: {"registry.local:5000": http://registry.local:5000}.
    mirrors: {}
    # CAs to trust besides the public ones, as PEM.
    caCert: ""

guard:
  # Warns of sensitive values in ConfigMaps, and denies them in namespaces labelled keymount.dev/guard=enforce.
  admission: true

gitops:
  # Reconciles Applications. Makes the controller a cluster admin.
  enabled: true
  # Namespaces, besides the release's, whose Applications have the controller's permissions, such as argocd.
  trustedNamespaces: []
  # How often each repository is polled for new commits.
  pollInterval: 1m
  # An Application to create with the release: {source: {repoURL: …, path: …}}. By default it syncs,
  # prunes and self-heals, in the release's namespace.
  root:
    name: root
    spec: {}
  webhook:
    # Exposes only /api/webhook, for a Git provider's push events.
    ingress:
      enabled: false
      host: ""
      className: ""
      annotations: {}
      tlsSecretName: ""

imagePullPolicy: IfNotPresent
imagePullSecrets: []

log:
  # error, warn, info, debug or trace. No level shows a secret.
  level: info
  # text or json.
  format: text

# Both need the Prometheus Operator's CRDs.
monitoring:
  podMonitor: false
  prometheusRule: false
  # Labels by which Prometheus selects them.
  labels: {}
