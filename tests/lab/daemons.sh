# shellcheck shell=bash
# Starts and stops the lab's daemons, from inside its namespaces. Sourced by `lab`.

DAEMONS=(etcd containerd apiserver controller-manager scheduler kubelet proxy vault gitea remote-apiserver)

validate_daemon_names() {
  local name
  for name; do
    [[ " ${DAEMONS[*]} " == *" $name "* ]] || die "no daemon '$name'; there are: ${DAEMONS[*]}"
  done
}

launch_daemon() { # launch_daemon NAME
  local command
  local tls=(--tls-cert-file "$DIR/pki/server.crt" --tls-private-key-file "$DIR/pki/server.key")
  local client=(--kubeconfig "$KUBECONFIG" --leader-elect=false --kube-api-qps 200 --kube-api-burst 400)
  local apiserver=(kube-apiserver "${tls[@]}" --client-ca-file "$DIR/pki/ca.crt"
    --etcd-servers http://127.0.0.1:2379 --advertise-address "$NODE_IP"
    --service-cluster-ip-range 10.96.0.0/16 --authorization-mode "Node,RBAC"
    --service-account-key-file "$DIR/pki/sa.key" --service-account-signing-key-file "$DIR/pki/sa.key")
  case $1 in
    etcd) command=(etcd --data-dir "$DIR/etcd" --unsafe-no-fsync) ;;
    containerd) command=(containerd --config "$DIR/containerd.toml") ;;
    apiserver) command=("${apiserver[@]}" --allow-privileged
      --enable-admission-plugins "NodeRestriction,OwnerReferencesPermissionEnforcement" --enable-aggregator-routing
      --kubelet-client-certificate "$DIR/pki/admin.crt" --kubelet-client-key "$DIR/pki/admin.key"
      --kubelet-preferred-address-types InternalIP
      --service-account-issuer https://kubernetes.default.svc
      --audit-policy-file "$DIR/audit.yaml" --audit-log-path "$DIR/log/kube-audit.log" --audit-log-maxsize 10000) ;;
    remote-apiserver) command=("${apiserver[@]}" --secure-port 6444 --etcd-prefix /remote
      --service-account-issuer "https://$NODE_IP:6444") ;;
    controller-manager) command=(kube-controller-manager "${tls[@]}" "${client[@]}"
      --root-ca-file "$DIR/pki/ca.crt" --service-account-private-key-file "$DIR/pki/sa.key"
      --flex-volume-plugin-dir "$DIR/flex") ;;
    scheduler) command=(kube-scheduler "${tls[@]}" "${client[@]}") ;;
    kubelet) command=(kubelet --config "$DIR/kubelet.yaml" --kubeconfig "$DIR/kubelet.kubeconfig"
      --hostname-override lab --node-ip "$NODE_IP" --volume-plugin-dir "$DIR/flex") ;;
    proxy) command=(kube-proxy --kubeconfig "$KUBECONFIG" --hostname-override lab
      --conntrack-max-per-core 0 --oom-score-adj 0) ;;
    vault) command=(env -u VAULT_TOKEN vault server -dev -dev-root-token-id root -dev-no-store-token
      -config "$DIR/vault.hcl") ;;
    gitea) [[ -d $DIR/gitea ]] || set_up_gitea; command=("${GITEA[@]}" web) ;;
  esac
  setsid env -C "$DIR" "${command[@]}" >>"$DIR/log/$1.log" 2>&1 </dev/null &
  echo $! >"$DIR/pids/$1"
}

is_healthy() { # is_healthy NAME
  local get=(curl -fs --max-time 5 --cacert "$DIR/pki/ca.crt")
  case $1 in
    etcd) "${get[@]}" http://127.0.0.1:2379/health ;;
    containerd) ctr version ;;
    apiserver) kubectl get --raw /readyz ;;
    controller-manager) "${get[@]}" https://127.0.0.1:10257/healthz ;;
    scheduler) "${get[@]}" https://127.0.0.1:10259/healthz ;;
    kubelet) "${get[@]}" http://127.0.0.1:10248/healthz ;;
    proxy) "${get[@]}" http://127.0.0.1:10256/livez ;;
    vault) vault read secret/config ;;
    gitea) "${get[@]}" "https://$NODE_IP:3000/api/healthz" ;;
    remote-apiserver) kubectl --server "https://$NODE_IP:6444" get --raw /readyz ;;
  esac
}

get_daemon_pid() { # get_daemon_pid NAME: fails unless the recorded process is still that daemon
  local pid
  pid=$(cat "$DIR/pids/$1" 2>/dev/null) && [[ /proc/$pid/fd/1 -ef $DIR/log/$1.log ]] && echo "$pid"
}

is_healthy_or_exited() { [[ ! -e /proc/$(<"$DIR/pids/$1") ]] || is_healthy "$1"; }

# A dev Vault starts empty every time.
configure_vault_auth() {
  kubectl -n kube-system create serviceaccount vault-reviewer --dry-run=client -o yaml | kubectl apply -f -
  kubectl create clusterrolebinding vault-reviewer --clusterrole system:auth-delegator \
    --serviceaccount kube-system:vault-reviewer --dry-run=client -o yaml | kubectl apply -f -
  vault auth enable kubernetes
  vault write auth/kubernetes/config kubernetes_host="https://$NODE_IP:6443" \
    kubernetes_ca_cert="@$DIR/pki/ca.crt" \
    token_reviewer_jwt="$(kubectl -n kube-system create token vault-reviewer --duration 720h)"
  vault audit enable file file_path="$DIR/log/vault-audit.log"
}

start() { # start NAME...: returns once all of them are healthy
  local name launched=()
  for name; do
    get_daemon_pid "$name" >/dev/null || { launch_daemon "$name"; launched+=("$name"); }
  done
  for name; do
    wait_until "$name" is_healthy_or_exited "$name"
    get_daemon_pid "$name" >/dev/null || { tail -n 20 "$DIR/log/$name.log" >&2; die "$name exited"; }
  done
  [[ " ${launched[*]} " != *" vault "* ]] || configure_vault_auth >/dev/null
}

stop() { # stop NAME...
  local name pid
  for name; do
    pid=$(get_daemon_pid "$name") || continue
    kill -TERM "$pid"
    # The API server would wait a minute for its watchers to leave.
    timeout 3 tail --pid "$pid" -s 0.1 -f /dev/null || kill -KILL "$pid" 2>/dev/null || true
    wait_until "$name to end" test ! -e "/proc/$pid"
  done
}

restart() { stop "$@"; start "$@"; }
