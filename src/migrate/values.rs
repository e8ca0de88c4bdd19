//! The values of keymount's Helm chart that a migration may set.

use std::collections::BTreeSet;

use keymount_api::source::is_default;
use keymount_plan::VaultConfig;
use serde::Serialize;

/// Defines structs whose empty fields are not serialized, so that the chart's default applies.
macro_rules! define_values {
    ($($(#[$attribute:meta])* $visibility:vis struct $name:ident { $($field:ident: $type:ty,)* })*) => {$(
        $(#[$attribute])*
        #[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
        #[serde(rename_all = "camelCase")]
        $visibility struct $name {$(
            #[serde(skip_serializing_if = "is_default")]
            pub(super) $field: $type,
        )*}
    )*};
}

define_values! {
    /// The chart values that differ from the defaults. `charts/keymount/values.yaml` describes
    /// each.
    pub(crate) struct ChartValues {
        driver_name: String,
        vault: VaultValues,
        node: NodeValues,
        gitops: GitOpsValues,
    }

    pub(super) struct VaultValues {
        address: String,
        address_aliases: BTreeSet<String>,
        allowed_addresses: BTreeSet<String>,
        allowed_proxies: BTreeSet<String>,
        namespace: String,
        auth_mount: String,
        audiences: BTreeSet<String>,
        ca_cert: String,
        ca_cert_secret: SecretKeyRef,
        ca_cert_aliases: BTreeSet<String>,
        client_cert_secret: String,
        tls_server_name: String,
        tls_mounts: BTreeSet<TlsMount>,
        refresh_interval: String,
    }

    pub(super) struct NodeValues {
        kubelet_dir: String,
        provider_dirs: Vec<String>,
    }

    pub(super) struct GitOpsValues {
        trusted_namespaces: BTreeSet<String>,
    }

    pub(super) struct SecretKeyRef {
        name: String,
        key: String,
    }

    pub(super) struct TlsMount {
        mount_path: String,
        secret_name: String,
        config_map_name: String,
    }
}

impl VaultValues {
    pub(super) fn has_ca_cert(&self) -> bool {
        !self.ca_cert.is_empty() || !is_default(&self.ca_cert_secret)
    }

    /// Parses the flags that the chart would give a node, as far as they affect what it rejects.
    pub(super) fn to_vault_config(&self) -> Result<VaultConfig, clap::Error> {
        let mut arguments = Vec::new();
        arguments.extend(format_flags("address", [&self.address]));
        arguments.extend(format_flags("address-alias", &self.address_aliases));
        arguments.extend(format_flags("allowed-address", &self.allowed_addresses));
        arguments.extend(format_flags("allowed-proxy", &self.allowed_proxies));
        arguments.extend(format_flags("namespace", [&self.namespace]));
        arguments.extend(format_flags("auth-mount", [&self.auth_mount]));
        arguments.extend(format_flags("ca-cert-alias", &self.ca_cert_aliases));
        arguments.extend(format_flags("tls-server-name", [&self.tls_server_name]));
        let tls_directories: BTreeSet<_> = self
            .tls_mounts
            .iter()
            .map(|mount| &mount.mount_path)
            .collect();
        arguments.extend(format_flags("tls-dir", tls_directories));
        VaultConfig::from_arguments(&arguments)
    }
}

/// Returns `--vault-<name>=<value>` for each of `values` that is not empty.
fn format_flags<'a>(
    name: &str,
    values: impl IntoIterator<Item = &'a String>,
) -> impl Iterator<Item = String> {
    values
        .into_iter()
        .filter(|value| !value.is_empty())
        .map(move |value| format!("--vault-{name}={value}"))
}
