//! Identifies the Vault Agent Injector and bank-vaults, which can run beside keymount.

use k8s_openapi::api::core::v1::Pod;

use super::pod::iter_containers;

/// The names of the containers that the legacy injectors add to a pod.
pub const LEGACY_INJECTOR_CONTAINERS: [&str; 4] = [
    "vault-agent",
    "vault-agent-init",
    "copy-vault-env",
    "copy-secret-init",
];

/// The suffix of the names of bank-vaults' webhooks.
pub const BANK_VAULTS_WEBHOOK_SUFFIX: &str = ".admission.banzaicloud.com";

/// Which legacy injectors have a webhook in the cluster.
#[derive(Clone, Copy, Default)]
pub struct InstalledInjectors {
    /// Whether the Vault Agent Injector is installed.
    pub vault_agent: bool,
    /// Whether bank-vaults is installed.
    pub bank_vaults: bool,
}

/// Returns the name of the first container in `pod` that a legacy injector added.
pub fn find_legacy_injector_container(pod: &Pod) -> Option<&str> {
    iter_containers(pod.spec.as_ref()?)
        .map(|entry| entry.container.name.as_str())
        .find(|name| LEGACY_INJECTOR_CONTAINERS.contains(name))
}
