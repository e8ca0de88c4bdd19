//! Loads the workloads that a `policy` command analyzes, from files or from a cluster.

use std::collections::BTreeSet;
use std::path::PathBuf;

use keymount_common::text;
use keymount_guard::{LocatedManifest, Severity};
use keymount_plan::VaultConfig;
use keymount_policy::finding::{Finding, FindingKind};
use keymount_policy::mount_table::MountTable;
use keymount_policy::path_allowlist::PathAllowlist;
use keymount_policy::requirements::{AccessRequirements, list_cluster_manifests};
use keymount_policy::role_usage::TargetVault;
use keymount_policy::snapshot::VaultSnapshot;
use keymount_source::{Checkout, compute_repository_key};
use keymount_vault::{CliClient, ServerAddress};
use tower::BoxError;

use crate::cli::cluster::ClusterArgs;
use crate::cli::color::sanitize_text;
use crate::repo::{self, LocatedFinding, WorkingTree};

const DEFAULT_AUTH_MOUNT: &str = "kubernetes";

#[derive(clap::Args)]
pub(super) struct InputArgs {
    /// Files, directories, charts, kustomizations and Applications
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Read the cluster's workloads instead
    #[arg(long, conflicts_with = "paths")]
    from_cluster: bool,
    /// For files, the namespace of objects that specify none. For a cluster, the only one to read
    #[arg(short, long)]
    namespace: Option<String>,
    /// The kubeconfig context [default: the current one]
    #[arg(long, conflicts_with = "paths")]
    context: Option<String>,
    /// If Applications deploy to several clusters, the name or server of the one to use
    #[arg(long, value_name = "CLUSTER", requires = "paths")]
    destination: Option<String>,
    /// The path prefixes that each namespace may request
    #[arg(long, value_name = "FILE", env = "KEYMOUNT_LIMITS")]
    limits: Option<PathBuf>,
    /// This Vault's address in the manifests, if they use several Vaults. May be repeated
    #[arg(long, value_name = "URL")]
    vault_address: Vec<ServerAddress>,
    /// The Vault namespace of manifests that specify none
    #[arg(long, value_name = "NAME")]
    vault_namespace: Option<String>,
    /// The auth mount of manifests that specify none
    #[arg(long, value_name = "PATH", default_value = DEFAULT_AUTH_MOUNT)]
    vault_auth_mount: String,
}

/// The reason that the flags do not select a set of workloads.
#[derive(Debug, thiserror::Error)]
pub(super) enum InputError {
    #[error("specify the files or directories to read, or pass --from-cluster")]
    MissingInput,
    #[error(
        "pass --destination with one of the clusters that Applications deploy to: {}",
        sanitize_text(text::format_quoted_list(clusters.iter().map(String::as_str)))
    )]
    UnknownDestination { clusters: BTreeSet<String> },
}

/// The access that the selected workloads require, and the findings so far.
pub(super) struct PolicyInput {
    manifests: Vec<LocatedManifest>,
    default_auth_mount: String,
    pub(super) requirements: AccessRequirements,
    pub(super) findings: Vec<Finding>,
    pub(super) allowlist: Option<PathAllowlist>,
    /// The namespaces that were read, or `None` for a whole cluster.
    pub(super) namespace_scope: Option<BTreeSet<String>>,
}

impl InputArgs {
    /// Fails unless paths or `--from-cluster` are given.
    pub(super) fn require_explicit_input(&self) -> Result<(), InputError> {
        if !self.from_cluster && self.paths.is_empty() {
            return Err(InputError::MissingInput);
        }
        Ok(())
    }

    fn to_cluster_args(&self) -> ClusterArgs {
        ClusterArgs {
            namespace: None,
            context: self.context.clone(),
        }
    }

    /// Returns the default of `--source`, which is stored in Vault. It is the same in every clone
    /// of a repository, and differs for any flags that would derive other roles.
    pub(super) async fn derive_source_name(&self) -> Result<String, BoxError> {
        let mut locations = BTreeSet::new();
        for path in &self.paths {
            let path = path.canonicalize()?;
            let checkout = Checkout::from_path(&path);
            let location = if let Some(url) = checkout.list_remote_urls().first()
                && let Ok(relative_path) = path.strip_prefix(&checkout.root)
            {
                format!(
                    "{}//{}",
                    compute_repository_key(url),
                    relative_path.display()
                )
            } else {
                path.display().to_string()
            };
            locations.insert(location);
        }
        if locations.is_empty() {
            locations.insert(
                self.to_cluster_args()
                    .load_config()
                    .await?
                    .cluster_url
                    .to_string(),
            );
        }

        let mut parts: Vec<_> = locations.into_iter().collect();
        if let Some(namespace) = &self.namespace {
            parts.push(format!("-n {namespace}"));
        }
        if let Some(destination) = &self.destination {
            parts.push(format!("--destination {destination}"));
        }
        let auth_mount = self.vault_auth_mount.trim_matches('/');
        if auth_mount != DEFAULT_AUTH_MOUNT {
            parts.push(format!("--vault-auth-mount {auth_mount}"));
        }
        Ok(parts.join(" "))
    }

    /// Reads the workloads, and keeps the requirements that are addressed to `vault`.
    pub(super) async fn load_input(
        &self,
        vault: Option<&CliClient>,
    ) -> Result<PolicyInput, BoxError> {
        let allowlist = self
            .limits
            .as_deref()
            .map(PathAllowlist::from_file)
            .transpose()?;
        let namespace = self.namespace.as_deref();
        let mut findings = Vec::new();
        let manifests = if self.paths.is_empty() {
            list_cluster_manifests(&self.to_cluster_args().create_client().await?, namespace)
                .await?
        } else {
            let WorkingTree {
                mut entries,
                problems,
                ..
            } = WorkingTree::open(&self.paths).await?;
            self.retain_destination(&mut entries)?;
            findings.extend(problems.into_iter().map(convert_read_finding));
            entries
        };

        let config = VaultConfig::new_unrestricted(
            self.vault_address.clone(),
            self.vault_namespace.clone(),
            &self.vault_auth_mount,
        );
        let mut requirements = AccessRequirements::from_manifests(&manifests, &config, namespace);
        let target_vault = TargetVault {
            address: vault.map(CliClient::address),
            namespace: &std::env::var("VAULT_NAMESPACE").unwrap_or_default(),
            config: &config,
        };
        findings.extend(target_vault.filter_requirements(&mut requirements));
        findings.extend(requirements.unresolved.iter().map(Finding::from_unresolved));

        let is_whole_cluster = self.paths.is_empty() && namespace.is_none();
        let namespace_scope = if is_whole_cluster {
            None
        } else {
            let workload_namespaces = requirements
                .workloads
                .iter()
                .map(|workload| workload.namespace.clone());
            Some(workload_namespaces.chain(self.namespace.clone()).collect())
        };
        Ok(PolicyInput {
            manifests,
            default_auth_mount: config.auth_mount,
            requirements,
            findings,
            allowlist,
            namespace_scope,
        })
    }

    /// Removes the manifests that are deployed to a cluster other than `--destination`. An auth
    /// mount trusts one cluster, and must not bind a ServiceAccount for another cluster's workload.
    fn retain_destination(&self, manifests: &mut Vec<LocatedManifest>) -> Result<(), InputError> {
        let clusters: BTreeSet<_> = manifests
            .iter()
            .filter_map(get_destination_cluster)
            .cloned()
            .collect();
        match &self.destination {
            None if clusters.len() < 2 => Ok(()),
            Some(destination) if clusters.contains(destination) => {
                manifests.retain(|manifest| {
                    get_destination_cluster(manifest).is_none_or(|cluster| cluster == destination)
                });
                Ok(())
            }
            _ => Err(InputError::UnknownDestination { clusters }),
        }
    }
}

/// Returns the cluster to which an Application deploys `manifest`. Child Applications have none.
fn get_destination_cluster(manifest: &LocatedManifest) -> Option<&String> {
    if manifest.is_application() {
        return None;
    }
    Some(&manifest.origin.application.as_ref()?.cluster)
}

/// Converts a failure to read or render a file.
fn convert_read_finding(finding: LocatedFinding) -> Finding {
    let kind = if finding.severity == Severity::Error {
        FindingKind::Unreadable
    } else {
        FindingKind::Unchecked
    };
    Finding {
        file: Some(finding.file),
        line: Some(finding.line),
        ..Finding::new(kind, finding.message)
    }
}

impl PolicyInput {
    /// Adds a finding for each requirement that `--limits` does not allow.
    pub(super) fn check_allowlist(&mut self, mount_table: &MountTable) {
        if let Some(allowlist) = &self.allowlist {
            self.findings
                .extend(allowlist.check_requirements(&self.requirements, mount_table));
        }
    }

    /// Reads every role of the default auth mount, and of each auth mount that a workload uses.
    pub(super) async fn read_used_auth_mounts(
        &self,
        vault: &CliClient,
    ) -> Result<VaultSnapshot, BoxError> {
        let mut mounts: BTreeSet<_> = self
            .requirements
            .iter_logins()
            .map(|usage| usage.login.mount.as_str())
            .collect();
        mounts.insert(&self.default_auth_mount);
        let mut snapshot = VaultSnapshot::read_auth_mounts(vault).await?;
        snapshot.read_all_roles(vault, mounts).await?;
        Ok(snapshot)
    }

    /// Returns the findings with their source locations, sorted by severity and without duplicates.
    pub(super) fn into_findings(mut self) -> Vec<Finding> {
        for finding in &mut self.findings {
            let Some(index) = finding.manifest_index.take() else {
                continue;
            };
            let manifest = &self.manifests[index];
            if !manifest.file.is_empty() {
                finding.file = Some(repo::format_path(&manifest.file));
                finding.line = Some(manifest.line.max(1));
            }
        }
        self.findings.sort();
        self.findings.dedup();
        self.findings
    }
}
