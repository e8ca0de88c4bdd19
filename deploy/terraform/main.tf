resource "helm_release" "keymount" {
  name      = "keymount"
  chart     = "${path.module}/../../charts/keymount"
  namespace = var.namespace
  # Not a resource of its own, whose destruction would take the child Applications with it.
  create_namespace = true

  values = concat(var.values, [yamlencode({
    node       = { image = var.images.node }
    controller = { image = var.images.controller }
    vault = {
      address   = var.vault.address
      caCert    = var.vault.ca_cert
      authMount = vault_kubernetes_auth_backend_config.this.backend
    }
    # The chart makes the root Application: a kubernetes_manifest cannot be planned before its CRD exists.
    gitops = { root = { spec = { source = {
      repoURL        = var.repository.url
      path           = var.repository.path
      targetRevision = var.repository.revision
    } } } }
  })])
}

resource "kubernetes_secret_v1" "repository" {
  metadata {
    name      = "keymount-root-repository"
    namespace = helm_release.keymount.namespace
    labels    = { "argocd.argoproj.io/secret-type" = "repository" }
  }

  data_wo          = merge(var.credential, { url = var.repository.url })
  data_wo_revision = var.credential_version

  lifecycle {
    replace_triggered_by = [terraform_data.repository]
  }
}

# A change to a write-only argument is not seen, so this notices a new URL.
resource "terraform_data" "repository" {
  input = [var.repository.url, var.credential_version]
}

resource "kubernetes_config_map_v1" "git_ca" {
  count = var.repository.ca_cert == null ? 0 : 1

  metadata {
    name      = "argocd-tls-certs-cm"
    namespace = helm_release.keymount.namespace
  }

  data = { (regex("^https://([^/:]+)", var.repository.url)[0]) = var.repository.ca_cert }
}

resource "kubernetes_config_map_v1" "known_hosts" {
  count = var.repository.known_hosts == null ? 0 : 1

  metadata {
    name      = "argocd-ssh-known-hosts-cm"
    namespace = helm_release.keymount.namespace
  }

  data = { ssh_known_hosts = var.repository.known_hosts }
}
