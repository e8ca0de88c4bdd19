# shellcheck shell=bash
# Writes the certificates and configuration files of a new lab. Sourced by `lab`.

issue_cert() { # issue_cert NAME SUBJECT [SANS]
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj "$2" \
    -CA "$DIR/pki/ca.crt" -CAkey "$DIR/pki/ca.key" -keyout "$DIR/pki/$1.key" -out "$DIR/pki/$1.crt" \
    -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth \
    ${3:+-addext "subjectAltName=$3"} 2>/dev/null
}

write_kubeconfig() { # write_kubeconfig NAME SUBJECT
  issue_cert "$1" "$2"
  cat >"$DIR/$1.kubeconfig" <<YAML
apiVersion: v1
kind: Config
current-context: lab
contexts: [{name: lab, context: {cluster: lab, user: $1}}]
clusters: [{name: lab, cluster: {server: "https://$NODE_IP:6443", certificate-authority: $DIR/pki/ca.crt}}]
users: [{name: $1, user: {client-certificate: $DIR/pki/$1.crt, client-key: $DIR/pki/$1.key}}]
YAML
}

write_config() {
  mkdir -p "$DIR"/{pki,log,cni,pids,tunables}
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj /CN=lab-ca \
    -keyout "$DIR/pki/ca.key" -out "$DIR/pki/ca.crt" 2>/dev/null
  openssl genrsa -out "$DIR/pki/sa.key" 2048 2>/dev/null
  issue_cert server /CN=lab \
    "IP:127.0.0.1,IP:$NODE_IP,IP:10.96.0.1,DNS:localhost,DNS:kubernetes.default.svc,DNS:vault"
  write_kubeconfig admin /O=system:masters/CN=admin
  write_kubeconfig kubelet /O=system:nodes/CN=system:node:lab

  cat >"$DIR/cni/10-lab.conflist" <<JSON
{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "bridge", "bridge": "cni0",
  "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "10.244.0.0/22", "dataDir": "$DIR/cni/ipam"}}]}
JSON
  cat >"$DIR/containerd.toml" <<TOML
version = 2
root = "$DIR/containerd"
grpc.address = "$CONTAINERD_ADDRESS"
plugins."io.containerd.internal.v1.opt".path = "$DIR/containerd/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "lab.test/pause:1"
restrict_oom_score_adj = true
disable_cgroup = true
disable_apparmor = true
cni.bin_dir = "$TOOLS/lib/cni"
cni.conf_dir = "$DIR/cni"
TOML
  cat >"$DIR/kubelet.yaml" <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://$CONTAINERD_ADDRESS
authentication: {x509: {clientCAFile: $DIR/pki/ca.crt}}
cgroupsPerQOS: false
# With no pod cgroups, kubelet panics when it takes a force-deleted pod with requests for a resize.
featureGates: {InPlacePodVerticalScaling: false}
enforceNodeAllocatable: []
failSwapOn: false
failCgroupV1: false
oomScoreAdj: 0
maxPods: 250
kubeAPIQPS: 500
kubeAPIBurst: 1000
eventRecordQPS: 500
eventBurst: 1000
resolvConf: ""
podLogsDir: $DIR/log/pods
evictionHard: {nodefs.available: 100Mi, imagefs.available: 100Mi}
imageGCHighThresholdPercent: 100
YAML
  cat >"$DIR/audit.yaml" <<YAML
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules: [{level: Metadata, userGroups: ["system:serviceaccounts"]}]
YAML
  cat >"$DIR/vault.hcl" <<HCL
listener "tcp" {
  address = "$NODE_IP:8200"
  tls_cert_file = "$DIR/pki/server.crt"
  tls_key_file = "$DIR/pki/server.key"
}
HCL
}
