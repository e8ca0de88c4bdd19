resource "vault_auth_backend" "this" {
  type        = "kubernetes"
  path        = var.vault.auth_mount
  description = "Pods, through keymount"
}

resource "vault_kubernetes_auth_backend_config" "this" {
  backend              = vault_auth_backend.this.path
  kubernetes_host      = coalesce(var.cluster.host, "https://kubernetes.default.svc")
  kubernetes_ca_cert   = var.cluster.ca_cert
  disable_local_ca_jwt = !var.cluster.runs_vault
  token_reviewer_jwt   = one(kubernetes_secret_v1.reviewer[*].data.token)
}

# Vault asks the API server whether a pod's token is good. In the cluster it asks as its own pod.
# Outside it needs an account, since the API server does not accept a token whose audience is `vault`.
locals {
  reviewers = var.cluster.runs_vault ? 0 : 1
}

resource "kubernetes_service_account_v1" "reviewer" {
  count = local.reviewers

  metadata {
    name      = "keymount-vault-reviewer"
    namespace = "kube-system"
  }
}

resource "kubernetes_cluster_role_binding_v1" "reviewer" {
  count = local.reviewers

  metadata {
    name = "keymount-vault-reviewer"
  }

  role_ref {
    api_group = "rbac.authorization.k8s.io"
    kind      = "ClusterRole"
    name      = "system:auth-delegator"
  }

  subject {
    kind      = "ServiceAccount"
    name      = kubernetes_service_account_v1.reviewer[0].metadata[0].name
    namespace = kubernetes_service_account_v1.reviewer[0].metadata[0].namespace
  }
}

# A requested token would stay out of the state, but it expires, and every login would then fail.
resource "kubernetes_secret_v1" "reviewer" {
  count = local.reviewers

  metadata {
    name        = "keymount-vault-reviewer"
    namespace   = kubernetes_service_account_v1.reviewer[0].metadata[0].namespace
    annotations = { "kubernetes.io/service-account.name" = kubernetes_service_account_v1.reviewer[0].metadata[0].name }
  }

  type                           = "kubernetes.io/service-account-token"
  wait_for_service_account_token = true
}
