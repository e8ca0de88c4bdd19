//! Detects the Vault Agent and bank-vaults injectors. While one is installed, keymount leaves its
//! pods unchanged, so that a migration can be gradual.

use std::sync::Arc;

use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use keymount_plan::inject::{BANK_VAULTS_WEBHOOK_SUFFIX, InstalledInjectors};
use kube::runtime::watcher;
use kube::{Api, Client};
use tokio::sync::watch;

use crate::object_cache::ReflectorSet;

const VAULT_AGENT_WEBHOOK: &str = "vault.hashicorp.com";

/// The legacy injectors that the cluster's MutatingWebhookConfigurations currently name.
pub(super) struct LegacyInjectorWatch(watch::Receiver<Option<InstalledInjectors>>);

impl LegacyInjectorWatch {
    pub(super) fn start(client: Client) -> Self {
        let (sender, receiver) = watch::channel(None);
        let mut reflectors = ReflectorSet::default();
        let configurations =
            reflectors.spawn_reflector(Api::all(client), watcher::Config::default());
        tokio::spawn(async move {
            loop {
                reflectors.wait_for_change().await;
                sender.send_replace(Some(detect_injectors(&configurations.state())));
            }
        });
        Self(receiver)
    }

    /// Returns `None` until the first list has completed.
    pub(super) fn get_installed(&self) -> Option<InstalledInjectors> {
        *self.0.borrow()
    }
}

fn detect_injectors(configurations: &[Arc<MutatingWebhookConfiguration>]) -> InstalledInjectors {
    let webhooks = configurations
        .iter()
        .flat_map(|configuration| configuration.webhooks.iter().flatten());
    let mut names = webhooks.map(|webhook| webhook.name.as_str());
    InstalledInjectors {
        vault_agent: names.clone().any(|name| name == VAULT_AGENT_WEBHOOK),
        bank_vaults: names
            .any(|name| name.starts_with("pods.") && name.ends_with(BANK_VAULTS_WEBHOOK_SUFFIX)),
    }
}
