//! Maps the CA and client certificates of the installed components to chart values.

use std::collections::BTreeSet;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use keymount_api::is_valid_name;
use keymount_plan::VaultConfig;
use keymount_plan::inject::references::SourceKind;
use keymount_vault::{PemSource, TlsConfig};

use super::{KeySelection, TlsSource, ValuesProposal};
use crate::migrate::cluster_inventory::ClusterInventory;
use crate::migrate::consumers::SecretConsumer;
use crate::migrate::installed_components::{DeliveryMechanism, InstalledComponents};
use crate::migrate::values::{SecretKeyRef, TlsMount};
use crate::migrate::workload::{MountedFile, Workload};

impl ValuesProposal {
    /// Takes the default CA from the first component that has one: the Agent Injector, the CSI
    /// provider, then bank-vaults.
    pub(super) fn copy_default_tls_settings(
        &mut self,
        inventory: &ClusterInventory,
        components: &InstalledComponents,
        consumers: &[SecretConsumer],
    ) {
        if let Some(injector) = components.agent_injector
            && let Some(ca_cert) = injector.get_variable("AGENT_INJECT_VAULT_CACERT_BYTES")
        {
            let pem = BASE64_STANDARD
                .decode(ca_cert)
                .unwrap_or_else(|_| ca_cert.into());
            self.values.vault.ca_cert = extract_certificates(&pem);
        }
        if let Some(provider) = components.csi_provider {
            let defaults = components.read_vault_defaults(DeliveryMechanism::CsiProvider);
            self.copy_provider_tls_settings(provider, defaults, inventory);
        }
        // bank-vaults expects a Secret of this name in the namespace of each pod.
        if let Some(bank_vaults) = components.bank_vaults
            && let Some(secret_name) = bank_vaults.get_variable("VAULT_TLS_SECRET")
            && is_valid_name(secret_name)
            && let Some(consumer) = consumers
                .iter()
                .find(|consumer| consumer.mechanism == DeliveryMechanism::BankVaults)
        {
            let file = MountedFile {
                kind: SourceKind::Secret,
                object_name: secret_name.into(),
                key: "ca.crt".into(),
                directory: None,
            };
            self.try_use_as_default_ca(&consumer.object.namespace, &file, inventory);
        }
    }

    fn copy_provider_tls_settings(
        &mut self,
        provider: &Workload,
        defaults: VaultConfig,
        inventory: &ClusterInventory,
    ) {
        let namespace = &provider.object.namespace;
        if let Some(path) = &defaults.ca_cert {
            let is_default_ca = match find_mounted_path(provider, path) {
                Some(file) => self.try_use_as_default_ca(namespace, &file, inventory),
                None => false,
            };
            if !is_default_ca {
                self.notes.insert(format!(
                    "Put the provider's CA, {}, in vault.caCert",
                    path.display()
                ));
            }
        }
        if let Some(path) = &defaults.client_cert {
            if let Some(file) = find_mounted_path(provider, path)
                && file.kind == SourceKind::Secret
                && file.key == "tls.crt"
            {
                self.tls_copies
                    .insert(build_tls_source(namespace, &file), KeySelection::All);
                self.values.vault.client_cert_secret = file.object_name;
            } else {
                let note = "Put the provider's client certificate in a TLS Secret, and name it in \
                            vault.clientCertSecret";
                self.notes.insert(note.into());
            }
        }
        if let Some(server_name) = defaults.server_name {
            self.values.vault.tls_server_name = server_name;
        }
    }

    /// Makes the files in `tls`, which are paths in the provider's pod, available to keymount.
    pub(super) fn provide_tls_files(
        &mut self,
        tls: &TlsConfig,
        uses_default_server: bool,
        provider: &Workload,
        inventory: &ClusterInventory,
    ) {
        let namespace = &provider.object.namespace;
        if let Some(PemSource::File(path)) = &tls.ca
            && let Some(file) = find_mounted_path(provider, path)
        {
            if uses_default_server && self.try_use_as_default_ca(namespace, &file, inventory) {
                self.values
                    .vault
                    .ca_cert_aliases
                    .insert(path.display().to_string());
            } else {
                self.add_tls_mount(namespace, file);
            }
        }
        let Some((certificate, key)) = &tls.client_identity else {
            return;
        };
        for source in [certificate, key] {
            if let PemSource::File(path) = source
                && let Some(file) = find_mounted_path(provider, path)
            {
                self.add_tls_mount(namespace, file);
            }
        }
    }

    /// Makes `file` the default CA unless there is one. Returns whether it is the default CA now.
    fn try_use_as_default_ca(
        &mut self,
        namespace: &str,
        file: &MountedFile,
        inventory: &ClusterInventory,
    ) -> bool {
        let vault = &mut self.values.vault;
        match file.kind {
            SourceKind::ConfigMap => {
                let pem = inventory
                    .get_config_map(namespace, &file.object_name)
                    .and_then(|data| data.get(&file.key));
                let certificates = pem.map_or_default(|pem| extract_certificates(pem.as_bytes()));
                if !vault.has_ca_cert() {
                    vault.ca_cert.clone_from(&certificates);
                }
                !certificates.is_empty() && vault.ca_cert == certificates
            }
            SourceKind::Secret => {
                let key_ref = SecretKeyRef {
                    name: file.object_name.clone(),
                    key: file.key.clone(),
                };
                if vault.has_ca_cert() || file.key.is_empty() {
                    return vault.ca_cert_secret == key_ref;
                }
                vault.ca_cert_secret = key_ref;
                self.add_tls_copy(namespace, file);
                true
            }
        }
    }

    /// Mounts the object of `file` in the same directory in keymount's pods, if that is possible.
    fn add_tls_mount(&mut self, namespace: &str, file: MountedFile) {
        let Some(mount_path) = file.directory.clone() else {
            return;
        };
        self.add_tls_copy(namespace, &file);
        let mut mount = TlsMount {
            mount_path,
            ..TlsMount::default()
        };
        match file.kind {
            SourceKind::Secret => mount.secret_name = file.object_name,
            SourceKind::ConfigMap => mount.config_map_name = file.object_name,
        }
        self.values.vault.tls_mounts.insert(mount);
    }

    fn add_tls_copy(&mut self, namespace: &str, file: &MountedFile) {
        let source = build_tls_source(namespace, file);
        let selection = self
            .tls_copies
            .entry(source)
            .or_insert(KeySelection::Only(BTreeSet::new()));
        if file.key.is_empty() {
            *selection = KeySelection::All;
        } else if let KeySelection::Only(keys) = selection {
            keys.insert(file.key.clone());
        }
    }
}

fn find_mounted_path(workload: &Workload, path: &Path) -> Option<MountedFile> {
    workload.find_mounted_file(path.to_str()?)
}

fn build_tls_source(namespace: &str, file: &MountedFile) -> TlsSource {
    TlsSource {
        kind: file.kind,
        namespace: namespace.into(),
        name: file.object_name.clone(),
    }
}

/// Returns only the certificates in `pem`, so that a private key beside them is never printed.
fn extract_certificates(pem: &[u8]) -> String {
    let mut blocks = pem::parse_many(pem).unwrap_or_default();
    blocks.retain(|block| block.tag() == "CERTIFICATE");
    pem::encode_many(&blocks).replace("\r\n", "\n")
}
