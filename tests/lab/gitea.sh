# shellcheck shell=bash
# Configures the lab's Gitea when it is first started. Sourced by `lab`.

# Gitea does not run as root.
GITEA=(setpriv --reuid nobody --regid nogroup --clear-groups
  env -C "$DIR/gitea" "HOME=$DIR/gitea" USER=nobody gitea --work-path "$DIR/gitea" --config "$DIR/gitea/app.ini")

set_up_gitea() {
  local home=$DIR/gitea
  mkdir "$home"
  cp "$DIR"/pki/server.{crt,key} "$home"
  ssh-keygen -q -t ed25519 -N '' -C '' -f "$home/host_key"
  echo "[$NODE_IP]:2222 $(cut -d' ' -f1,2 "$home/host_key.pub")" >"$home/known_hosts"
  openssl rand -hex 16 >"$home/password"
  cat >"$home/app.ini" <<INI
RUN_USER = nobody
[server]
PROTOCOL = https
HTTP_ADDR = $NODE_IP
DOMAIN = $NODE_IP
CERT_FILE = $home/server.crt
KEY_FILE = $home/server.key
START_SSH_SERVER = true
BUILTIN_SSH_SERVER_USER = git
SSH_USER = git
SSH_PORT = 2222
SSH_SERVER_HOST_KEYS = $home/host_key
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 30000
[security]
INSTALL_LOCK = true
; One round: every request with a password would otherwise cost a tenth of a second.
PASSWORD_HASH_ALGO = pbkdf2\$1\$32
[oauth2]
ENABLED = false
[webhook]
ALLOWED_HOST_LIST = private
SKIP_TLS_VERIFY = true
[queue]
TYPE = channel
[indexer]
ISSUE_INDEXER_TYPE = db
[actions]
ENABLED = false
[cron]
ENABLED = false
[cron.update_checker]
ENABLED = false
[log]
MODE = console
INI
  chown -R nobody:nogroup "$home"
  {
    "${GITEA[@]}" migrate
    "${GITEA[@]}" admin user create --admin --username lab --email lab@lab.test \
      --password "$(<"$home/password")" --must-change-password=false
  } >>"$DIR/log/gitea.log"
}
