//! Detects the upstream CSI driver, its Vault provider and the two injectors, as their charts
//! install them, and reads their Vault defaults.

use std::sync::LazyLock;

use keymount_api::DEFAULT_DRIVER_NAME;
use keymount_plan::VaultConfig;
use keymount_plan::inject::BANK_VAULTS_WEBHOOK_SUFFIX;
use keymount_vault::ServerAddress;
use regex::Regex;

use super::cluster_inventory::ClusterInventory;
use super::object::ObjectMessage;
use super::workload::Workload;

const BANK_VAULTS_DEFAULT_ADDRESS: &str = "https://vault:8200";

/// Matches `name = "value"` in the HCL configuration of the provider's Agent sidecar.
static HCL_STRING_SETTING: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?m)^\s*"?(\w+)"?\s*=\s*"([^"]*)""#).expect("the pattern is valid")
});

/// A component that currently delivers secrets to pods.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum DeliveryMechanism {
    CsiProvider,
    AgentInjector,
    BankVaults,
}

/// The workload of each component that is installed.
pub(super) struct InstalledComponents<'a> {
    /// keymount's own node DaemonSet, if the migration has begun.
    pub(super) keymount_node: Option<&'a Workload>,
    pub(super) csi_driver: Option<&'a Workload>,
    pub(super) csi_provider: Option<&'a Workload>,
    pub(super) agent_injector: Option<&'a Workload>,
    pub(super) bank_vaults: Option<&'a Workload>,
    inventory: &'a ClusterInventory,
}

impl<'a> InstalledComponents<'a> {
    pub(super) fn from_inventory(inventory: &'a ClusterInventory) -> Self {
        let find_workload = |predicate: fn(&Workload) -> bool| {
            inventory
                .workloads
                .iter()
                .find(|workload| predicate(workload))
        };
        Self {
            keymount_node: find_workload(is_keymount_node),
            csi_driver: find_workload(is_csi_driver),
            csi_provider: find_workload(Workload::is_vault_provider),
            agent_injector: find_workload(is_agent_injector),
            bank_vaults: find_workload(is_bank_vaults_webhook),
            inventory,
        }
    }

    /// Returns the workloads that keymount replaces, each with the name of its product.
    pub(super) fn describe_workloads(&self) -> impl Iterator<Item = ObjectMessage> {
        let products = [
            (self.csi_driver, "the Secrets Store CSI Driver"),
            (self.csi_provider, "the Vault CSI provider"),
            (self.agent_injector, "the Vault Agent Injector"),
            (self.bank_vaults, "bank-vaults' webhook"),
        ];
        products
            .into_iter()
            .filter_map(|(workload, product)| Some(workload?.object.with_message(product)))
    }

    pub(super) fn get_driver_name(&self) -> &'a str {
        self.csi_driver
            .and_then(|driver| driver.get_flag("drivername"))
            .unwrap_or(DEFAULT_DRIVER_NAME)
    }

    pub(super) fn get_workload(&self, mechanism: DeliveryMechanism) -> Option<&'a Workload> {
        match mechanism {
            DeliveryMechanism::CsiProvider => self.csi_provider,
            DeliveryMechanism::AgentInjector => self.agent_injector,
            DeliveryMechanism::BankVaults => self.bank_vaults,
        }
    }

    /// Returns whether bank-vaults also resolves references inside Secrets or ConfigMaps.
    pub(super) fn has_bank_vaults_object_webhook(&self) -> bool {
        let configurations = &self.inventory.webhook_configurations;
        configurations
            .iter()
            .flat_map(|configuration| configuration.webhooks.iter().flatten())
            .any(|webhook| {
                webhook.name.ends_with(BANK_VAULTS_WEBHOOK_SUFFIX)
                    && !webhook.name.starts_with("pods.")
            })
    }

    /// Returns the settings that `mechanism` applies to a manifest that specifies none. Like the
    /// component itself, the result lets a manifest override any of them.
    pub(super) fn read_vault_defaults(&self, mechanism: DeliveryMechanism) -> VaultConfig {
        let Some(workload) = self.get_workload(mechanism) else {
            return VaultConfig::default().or_unrestricted();
        };
        let config = match mechanism {
            DeliveryMechanism::CsiProvider => self.read_provider_defaults(workload),
            DeliveryMechanism::AgentInjector => build_vault_config(
                workload.get_variable("AGENT_INJECT_VAULT_ADDR"),
                workload
                    .get_variable("AGENT_INJECT_VAULT_AUTH_PATH")
                    .map(|path| path.trim_start_matches("auth/")),
                workload.get_variable("AGENT_INJECT_VAULT_NAMESPACE"),
            ),
            DeliveryMechanism::BankVaults => build_vault_config(
                workload
                    .get_variable("VAULT_ADDR")
                    .or(Some(BANK_VAULTS_DEFAULT_ADDRESS)),
                workload.get_variable("VAULT_PATH"),
                workload.get_variable("VAULT_NAMESPACE"),
            ),
        };
        VaultConfig {
            is_unrestricted: true,
            ..config.or_unrestricted()
        }
    }

    fn read_provider_defaults(&self, provider: &Workload) -> VaultConfig {
        let get_setting = |flag, variable| provider.get_flag_or_variable(flag, variable);
        let get_sidecar_setting = |flag, name| {
            provider
                .get_flag(flag)
                .or_else(|| self.read_sidecar_config(provider, name))
        };

        // A socket leads to the Agent sidecar, which has the address of Vault.
        let provider_address = get_setting("vault-addr", "VAULT_ADDR");
        let sidecar_socket = provider_address
            .and_then(|address| address.parse().ok())
            .filter(ServerAddress::is_socket);
        let address = if sidecar_socket.is_some() {
            get_sidecar_setting("address", "address")
        } else {
            provider_address
        };

        let namespace = get_setting("vault-namespace", "VAULT_NAMESPACE");
        let mut config = build_vault_config(address, provider.get_flag("vault-mount"), namespace);
        config.address_aliases.extend(sidecar_socket);
        config.ca_cert = get_setting("vault-tls-ca-cert", "VAULT_CACERT")
            .or_else(|| get_sidecar_setting("ca-cert", "ca_cert"))
            .map(Into::into);
        config.client_cert =
            get_setting("vault-tls-client-cert", "VAULT_CLIENT_CERT").map(Into::into);
        config.client_key = get_setting("vault-tls-client-key", "VAULT_CLIENT_KEY").map(Into::into);
        config.server_name =
            get_setting("vault-tls-server-name", "VAULT_TLS_SERVER_NAME").map(Into::into);
        config
    }

    /// Returns a setting from the `vault` block of the configuration of the provider's Agent.
    fn read_sidecar_config(&self, provider: &Workload, name: &str) -> Option<&'a str> {
        let file = provider.find_mounted_file(provider.get_flag("config")?)?;
        let data = self
            .inventory
            .get_config_map(&provider.object.namespace, &file.object_name)?;
        let (_, vault_block) = data.get(&file.key)?.split_once("vault {")?;
        let setting = HCL_STRING_SETTING
            .captures_iter(vault_block)
            .find(|captures| &captures[1] == name)?;
        Some(setting.get(2)?.as_str())
    }
}

fn build_vault_config(
    address: Option<&str>,
    auth_mount: Option<&str>,
    namespace: Option<&str>,
) -> VaultConfig {
    let mut config = VaultConfig {
        address: address.and_then(|address| address.parse().ok()),
        namespace: namespace.map(Into::into),
        ..VaultConfig::default()
    };
    if let Some(auth_mount) = auth_mount {
        config.auth_mount = auth_mount.trim_matches('/').into();
    }
    config
}

fn is_keymount_node(workload: &Workload) -> bool {
    workload.get_label("app.kubernetes.io/name") == "keymount"
        && workload.parse_node_config().is_some()
}

fn is_csi_driver(workload: &Workload) -> bool {
    workload
        .get_flag("provider-volume")
        .is_some_and(|directory| directory.starts_with('/'))
}

fn is_agent_injector(workload: &Workload) -> bool {
    workload.get_variable("AGENT_INJECT_LISTEN").is_some()
}

fn is_bank_vaults_webhook(workload: &Workload) -> bool {
    ["VAULT_ENV_IMAGE", "SECRET_INIT_IMAGE"]
        .iter()
        .any(|name| workload.get_variable(name).is_some())
}
