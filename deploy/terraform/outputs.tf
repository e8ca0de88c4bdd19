output "namespace" {
  description = "The namespace of keymount and of the root Application."
  value       = helm_release.keymount.namespace
}

output "auth_mount" {
  description = "The auth mount that pods log in at, for roles."
  value       = vault_kubernetes_auth_backend_config.this.backend
}
