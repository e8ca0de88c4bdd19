# shellcheck shell=bash
# Installs what the lab and the tests need. Sourced by `lab`.

install_tools() {
  local packages=(busybox-static ca-certificates curl git iproute2 iptables openssh-client openssl procps
    chromium chromium-driver docker-registry postgresql skopeo strace)
  # Debian's containerd would displace Docker's own, and Docker with it.
  command -v containerd >/dev/null || packages+=(containerd)
  "$SCRIPTS/apt-install" "${packages[@]}"

  local package required=(kubernetes-{server,node,client}"=${LAB_KUBERNETES:-1.34.3}" "vault=${LAB_VAULT:-2.0}"
    etcd runc cni-plugins kubernetes-helm kustomize grpcurl jq)
  for package in "${required[@]}"; do
    is_installed "$package" || install_from_conda_forge "${required[@]}"
  done
  # Without the git, curl and openssl that it would bring, which would hide Debian's.
  [[ -x $TOOLS/bin/gitea ]] || install_from_conda_forge --no-deps gitea
}

is_installed() { # is_installed NAME[=VERSION], where 1.30 stands for any 1.30.x, as it does for conda
  compgen -G "$TOOLS/conda-meta/${1/=/-}[.-]*.json" >/dev/null
}

install_renderers() { # All that the controller's image needs.
  "$SCRIPTS/apt-install" ca-certificates curl
  install_from_conda_forge kubernetes-helm kustomize
}

install_from_conda_forge() { # install_from_conda_forge ARGUMENT...
  local client verb=create
  if ! client=$(type -P micromamba || type -P mamba || type -P conda); then
    client=$(dirname "$TOOLS")/micromamba
    [[ -x $client ]] || download_micromamba "$client"
  fi
  [[ ! -d $TOOLS/conda-meta ]] || verb=install
  echo "Installing from conda-forge into $TOOLS: $*" >&2
  "$client" "$verb" -y -q -p "$TOOLS" --override-channels -c conda-forge "$@" >&2
  copy_licences
}

# The controller's image carries these, and conda leaves them in a cache that only root can read.
copy_licences() {
  local name unpacked
  for name in helm kustomize; do
    unpacked=$(grep -ohP '"extracted_package_dir": *"\K[^"]+' "$TOOLS"/conda-meta/*"$name"-[0-9]*.json)
    mkdir -p "$TOOLS/share/licenses"
    [[ ! -d $unpacked/info/licenses ]] || cp -rT "$unpacked/info/licenses" "$TOOLS/share/licenses/$name"
  done
}

download_micromamba() { # download_micromamba FILE
  local arch
  arch=$(uname -m)
  echo "Found no conda client; downloading micromamba to $1" >&2
  curl -fsSL --create-dirs -o "$1.part" \
    "https://github.com/mamba-org/micromamba-releases/releases/latest/download/micromamba-linux-${arch/x86_64/64}"
  chmod +x "$1.part"
  mv "$1.part" "$1"
}
