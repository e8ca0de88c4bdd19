//! Derives the chart values under which the existing manifests keep their behaviour.

mod tls;

use std::collections::{BTreeMap, BTreeSet};

use keymount_api::DEFAULT_DRIVER_NAME;
use keymount_common::text::parse_bool;
use keymount_plan::inject::references::SourceKind;
use keymount_plan::{LoginConfig, VaultConfig};
use keymount_vault::{AddressPattern, ServerAddress};
use url::{Host, Url};

use super::cluster_inventory::ClusterInventory;
use super::consumers::SecretConsumer;
use super::installed_components::{DeliveryMechanism, InstalledComponents};
use super::values::ChartValues;
use super::workload::Workload;

const DEFAULT_KUBELET_DIRECTORY: &str = "/var/lib/kubelet";
const DEFAULT_PROVIDER_DIRECTORIES: [&str; 2] = [
    "/etc/kubernetes/secrets-store-csi-providers",
    "/var/run/secrets-store-csi-providers",
];
const DEFAULT_REFRESH_SECONDS: u64 = 120;
const DEFAULT_AUDIENCE: &str = "vault";

/// Chart values, with what the admin must do and review for them.
#[derive(Default)]
pub(super) struct ValuesProposal {
    pub(super) values: ChartValues,
    pub(super) tls_copies: TlsCopies,
    pub(super) notes: BTreeSet<String>,
}

/// The objects to copy to keymount's namespace, each with the keys that are needed.
pub(super) type TlsCopies = BTreeMap<TlsSource, KeySelection>;

/// A Secret or a ConfigMap that contains TLS files.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TlsSource {
    pub(super) kind: SourceKind,
    pub(super) namespace: String,
    pub(super) name: String,
}

pub(super) enum KeySelection {
    All,
    Only(BTreeSet<String>),
}

pub(super) fn propose_values(
    inventory: &ClusterInventory,
    components: &InstalledComponents,
    consumers: &[SecretConsumer],
) -> ValuesProposal {
    let mut proposal = ValuesProposal::default();
    if let Some(driver) = components.csi_driver {
        proposal.copy_driver_settings(driver, components.get_driver_name(), inventory);
    }
    let default_address = proposal.select_vault_defaults(components, consumers);
    proposal.copy_default_tls_settings(inventory, components, consumers);

    for consumer in consumers {
        for login in iter_logins(consumer) {
            let uses_default_server =
                is_default_server(&login.endpoint.address, default_address.as_ref());
            proposal.allow_login(login, default_address.as_ref(), uses_default_server);
            if consumer.mechanism == DeliveryMechanism::CsiProvider
                && let Some(provider) = components.csi_provider
            {
                proposal.provide_tls_files(
                    &login.endpoint.tls,
                    uses_default_server,
                    provider,
                    inventory,
                );
            }
        }
    }
    if default_address.is_some() {
        let sidecar_sockets = components
            .read_vault_defaults(DeliveryMechanism::CsiProvider)
            .address_aliases;
        proposal
            .values
            .vault
            .address_aliases
            .extend(sidecar_sockets.iter().map(ServerAddress::to_string));
    }
    proposal.add_review_notes(components);
    proposal
}

impl ValuesProposal {
    fn copy_driver_settings(
        &mut self,
        driver: &Workload,
        driver_name: &str,
        inventory: &ClusterInventory,
    ) {
        if driver_name != DEFAULT_DRIVER_NAME {
            self.values.driver_name = driver_name.into();
        }
        if let Some(registration_path) = driver.get_flag("kubelet-registration-path")
            && let Some((kubelet_directory, _)) = registration_path.rsplit_once("/plugins/")
            && kubelet_directory != DEFAULT_KUBELET_DIRECTORY
        {
            self.values.node.kubelet_dir = kubelet_directory.into();
        }

        let provider_directories: BTreeSet<_> =
            ["provider-volume", "additional-provider-volume-paths"]
                .into_iter()
                .filter_map(|flag| driver.get_flag(flag))
                .flat_map(|list| list.split(','))
                .filter(|directory| !directory.is_empty())
                .collect();
        if !provider_directories.is_subset(&DEFAULT_PROVIDER_DIRECTORIES.into()) {
            self.values.node.provider_dirs =
                provider_directories.into_iter().map(Into::into).collect();
        }

        if let Some(Ok(interval)) = driver
            .get_flag("rotation-poll-interval")
            .map(humantime::parse_duration)
        {
            let seconds = interval.as_secs().max(1);
            if seconds != DEFAULT_REFRESH_SECONDS {
                self.values.vault.refresh_interval = format!("{seconds}s");
            }
        }

        for csi_driver in &inventory.csi_drivers {
            if csi_driver.metadata.name.as_deref() == Some(driver_name) {
                for request in csi_driver.spec.token_requests.iter().flatten() {
                    self.add_audience(&request.audience);
                }
            }
        }
    }

    fn add_audience(&mut self, audience: &str) {
        if !audience.is_empty() && audience != DEFAULT_AUDIENCE {
            self.values.vault.audiences.insert(audience.into());
        }
    }

    /// Sets the default Vault namespace, auth mount and address, and returns the address.
    fn select_vault_defaults(
        &mut self,
        components: &InstalledComponents,
        consumers: &[SecretConsumer],
    ) -> Option<ServerAddress> {
        // The most used component supplies the defaults, so that the fewest manifests must change.
        let most_used = find_most_used_mechanism(components, consumers);
        let defaults = components
            .keymount_node
            .and_then(Workload::parse_node_config)
            .or_else(|| most_used.map(|mechanism| components.read_vault_defaults(mechanism)))
            .unwrap_or_default();
        self.values.vault.namespace = defaults.namespace.unwrap_or_default();
        if defaults.auth_mount != VaultConfig::default().auth_mount {
            self.values.vault.auth_mount = defaults.auth_mount;
        }

        let is_keymount_installed = components.keymount_node.is_some();
        let address = select_default_address(defaults.address, is_keymount_installed, consumers)?;
        let mut url = address.url().clone();
        if !is_keymount_installed
            && let Some(component) =
                most_used.and_then(|mechanism| components.get_workload(mechanism))
        {
            self.qualify_service_name(&mut url, &address, &component.object.namespace);
        }
        let address = url.as_str().parse().unwrap_or(address);
        self.values.vault.address = address.to_string();
        Some(address)
    }

    /// Adds `namespace` to a bare Service name, which would otherwise resolve in keymount's own.
    /// `url` is a copy of the URL of `address`.
    fn qualify_service_name(&mut self, url: &mut Url, address: &ServerAddress, namespace: &str) {
        let Some(Host::Domain(service_name)) = address.url().host() else {
            return;
        };
        if service_name.contains('.')
            || url
                .set_host(Some(&format!("{service_name}.{namespace}.svc")))
                .is_err()
        {
            return;
        }
        if url.scheme() == "https" {
            self.values.vault.tls_server_name = service_name.into();
        }
        self.notes.insert(format!(
            "{address} names no namespace. Check the one in vault.address"
        ));
    }

    /// Allows the audiences, the address and the proxy of `login`. Skipping TLS verification is
    /// never allowed here, since that needs the admin's consent.
    fn allow_login(
        &mut self,
        login: &LoginConfig,
        default_address: Option<&ServerAddress>,
        uses_default_server: bool,
    ) {
        for audience in &login.audiences {
            self.add_audience(audience);
        }
        let vault = &mut self.values.vault;
        let address = &login.endpoint.address;
        if !uses_default_server {
            vault
                .allowed_addresses
                .extend(format_origin_pattern(address));
        } else if !address.is_placeholder()
            && default_address.is_some_and(|default| default != address)
        {
            vault.address_aliases.insert(address.to_string());
        }
        if let Some(proxy) = &login.endpoint.tls.proxy {
            vault.allowed_proxies.extend(format_origin_pattern(proxy));
        }
    }

    fn add_review_notes(&mut self, components: &InstalledComponents) {
        let vault = &self.values.vault;
        if !vault.allowed_addresses.is_empty() || !vault.allowed_proxies.is_empty() {
            let note = "The allowed addresses and proxies come from users' manifests. Remove any that \
                        you do not trust with pods' tokens";
            self.notes.insert(note.into());
        }
        if components.keymount_node.is_none()
            && vault.address.starts_with("https:")
            && !vault.has_ca_cert()
        {
            let note = "No default CA was found. Unless Vault's certificate is a public one, set \
                        vault.caCert";
            self.notes.insert(note.into());
        }
        if [components.csi_provider, components.bank_vaults]
            .into_iter()
            .flatten()
            .any(skips_tls_verification)
        {
            let note = "Vault's certificate is not checked today, and keymount will check it";
            self.notes.insert(note.into());
        }
        if components.has_bank_vaults_object_webhook() {
            let note = "bank-vaults also resolves references inside objects such as Secrets. keymount \
                        resolves them only in a pod's variables: give any other reader a synced Secret";
            self.notes.insert(note.into());
        }
    }
}

fn iter_logins<'a>(consumer: &'a SecretConsumer) -> impl Iterator<Item = &'a LoginConfig> {
    consumer.current_plans.iter().map(|plan| &*plan.login)
}

/// Returns the installed component with the most logins. A tie goes to the later one in the list.
fn find_most_used_mechanism(
    components: &InstalledComponents,
    consumers: &[SecretConsumer],
) -> Option<DeliveryMechanism> {
    let count_logins = |mechanism: &DeliveryMechanism| {
        consumers
            .iter()
            .filter(|consumer| consumer.mechanism == *mechanism)
            .flat_map(iter_logins)
            .count()
    };
    [
        DeliveryMechanism::BankVaults,
        DeliveryMechanism::AgentInjector,
        DeliveryMechanism::CsiProvider,
    ]
    .into_iter()
    .filter(|mechanism| components.get_workload(*mechanism).is_some())
    .max_by_key(count_logins)
}

/// Returns `configured_address`, or else the address with the most logins.
fn select_default_address(
    configured_address: Option<ServerAddress>,
    is_keymount_installed: bool,
    consumers: &[SecretConsumer],
) -> Option<ServerAddress> {
    let mut login_counts = BTreeMap::<&Url, usize>::new();
    for login in consumers.iter().flat_map(iter_logins) {
        let address = &login.endpoint.address;
        if !address.is_socket() && !address.is_placeholder() {
            *login_counts.entry(address.url()).or_default() += 1;
        }
    }
    // A component's default that no login uses has often never been configured.
    if let Some(address) = configured_address
        && !address.is_placeholder()
        && (is_keymount_installed
            || login_counts.is_empty()
            || login_counts.contains_key(address.url()))
    {
        return Some(address);
    }
    let (most_used_url, _) = login_counts.into_iter().max_by_key(|(_, count)| *count)?;
    most_used_url.as_str().parse().ok()
}

fn is_default_server(address: &ServerAddress, default_address: Option<&ServerAddress>) -> bool {
    address.is_placeholder()
        || address.is_socket()
        || default_address.is_some_and(|default| is_same_server(address, default))
}

/// Returns whether `address` is a spelling of `reference`, as `vault.vault` and `vault` are of
/// `vault.vault.svc`.
pub(super) fn is_same_server(address: &ServerAddress, reference: &ServerAddress) -> bool {
    let host = strip_cluster_domain(address);
    let reference_host = strip_cluster_domain(reference);
    let is_bare_service_name =
        reference.is_in_cluster() && reference_host.split('.').next() == Some(host);

    let url = address.url();
    let reference_url = reference.url();
    (host == reference_host || is_bare_service_name)
        && url.scheme() == reference_url.scheme()
        && url.port_or_known_default() == reference_url.port_or_known_default()
        && url.path() == reference_url.path()
}

/// Returns `<service>.<namespace>` for a Service, and otherwise the whole host.
fn strip_cluster_domain(address: &ServerAddress) -> &str {
    address
        .url()
        .host_str()
        .unwrap_or_default()
        .trim_end_matches(".cluster.local")
        .trim_end_matches(".svc")
}

/// Returns the origin of `address` as an allowlist pattern, unless that would match other origins.
fn format_origin_pattern(address: &ServerAddress) -> Option<String> {
    let origin = address.url().origin().ascii_serialization();
    let is_exact_pattern = !origin.contains('*') && origin.parse::<AddressPattern>().is_ok();
    is_exact_pattern.then_some(origin)
}

fn skips_tls_verification(component: &Workload) -> bool {
    component
        .get_flag_or_variable("vault-tls-skip-verify", "VAULT_SKIP_VERIFY")
        .and_then(parse_bool)
        == Some(true)
}
