//! The `Plan` and its parts.
//!
//! The node persists Plans, so their serialized names must not change.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use keymount_template::Template;
use keymount_vault::{VaultEndpoint, VaultRequest};
use serde::{Deserialize, Serialize};

use crate::file_name::FileName;
use crate::reference::VaultReference;

/// The limit on the total size of a Plan's requests. A small manifest can repeat a large request.
pub(crate) const MAX_REQUEST_BYTES: usize = 8 << 20;

/// The mode of a file whose manifest specifies none, or 0.
pub(crate) const DEFAULT_FILE_MODE: u32 = 0o644;

/// The login, requests and files of one volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// The Vault login that all outputs use.
    #[serde(rename = "login")]
    pub login: Arc<LoginConfig>,
    /// The files to write, in manifest order.
    #[serde(rename = "outputs")]
    pub outputs: Vec<PlanOutput>,
    /// How the secrets are refreshed and revoked.
    #[serde(rename = "policy")]
    pub refresh_policy: RefreshPolicy,
    /// How the files are arranged in the volume.
    #[serde(rename = "layout")]
    pub layout: VolumeLayout,
    /// Whether the pod waits for its files before it starts.
    #[serde(rename = "blocking")]
    pub blocking: bool,
}

/// How secrets are refreshed and revoked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RefreshPolicy {
    /// The interval between reads of a static secret.
    #[serde(rename = "refresh")]
    pub poll_interval: Duration,
    /// The percentage of its TTL after which a non-renewable secret is reissued.
    #[serde(rename = "reissue_percent")]
    pub reissue_percent: u8,
    /// The initial and maximum retry delay. `None` selects the default backoff.
    #[serde(rename = "backoff")]
    pub backoff: Option<(Duration, Duration)>,
    /// The delay between the pod's termination and revoking its leases. `None` lets them expire.
    #[serde(rename = "revoke_after")]
    pub revoke_after: Option<Duration>,
    /// Whether secrets are fetched once and never refreshed.
    #[serde(rename = "once")]
    pub fetch_once: bool,
}

impl RefreshPolicy {
    /// Returns the default policy, which reads static secrets every `poll_interval`.
    pub fn from_poll_interval(poll_interval: Duration) -> Self {
        Self {
            poll_interval,
            reissue_percent: 90,
            backoff: None,
            revoke_after: Some(Duration::ZERO),
            fetch_once: false,
        }
    }
}

/// How files are arranged in a volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum VolumeLayout {
    /// Read-only files that are replaced atomically through a `..data` symlink, as kubelet does.
    #[serde(rename = "Atomic")]
    Atomic,
    /// Regular files in a writable volume, as the Vault Agent writes them.
    #[serde(rename = "Writable")]
    Writable {
        /// The UID that owns the files.
        #[serde(rename = "user")]
        user: u32,
        /// The GID that owns the files.
        #[serde(rename = "group")]
        group: u32,
        /// The path at which the pod mounts the volume.
        #[serde(rename = "folder")]
        mount_path: String,
        /// Whether the next refresh rewrites a file that the pod has deleted.
        #[serde(rename = "restore")]
        restore_deleted: bool,
    },
    /// Read-only values files, from which `keymount-env` sets a process's environment.
    #[serde(rename = "Variables")]
    Variables,
}

/// The parameters of a Vault login.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LoginConfig {
    /// The Vault server.
    #[serde(rename = "endpoint")]
    pub endpoint: VaultEndpoint,
    /// The auth mount, without `auth/`.
    #[serde(rename = "mount")]
    pub mount: String,
    /// The auth role.
    #[serde(rename = "role")]
    pub role: String,
    /// The audiences of the pod's ServiceAccount tokens to try, in order.
    #[serde(rename = "audiences")]
    pub audiences: Vec<String>,
}

/// One file or directory of files, and the source of its content.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlanOutput {
    /// The file, or the directory for [`FileMapping::FilePerKey`]. `None` is the volume's root.
    #[serde(rename = "name")]
    pub name: Option<FileName>,
    /// The permission bits.
    #[serde(rename = "mode")]
    pub mode: u32,
    /// The source of the content.
    #[serde(rename = "source")]
    pub source: OutputSource,
    /// Whether the output may be absent.
    #[serde(rename = "need")]
    pub presence: OutputPresence,
    /// Whether the request depends on the pod's identity, so that replicas get different values.
    #[serde(rename = "personal")]
    pub per_pod: bool,
}

/// Whether an output may be absent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OutputPresence {
    /// A missing path or key is an error.
    #[serde(rename = "Required")]
    Required,
    /// A missing path or key produces no file.
    #[serde(rename = "Optional")]
    Optional,
    /// The class no longer has the output, but a running pod has its file. It is refreshed on a
    /// best-effort basis.
    #[serde(rename = "Retired")]
    Removed,
}

/// The source of an output's content.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OutputSource {
    /// The response to one request.
    #[serde(rename = "Response")]
    Response {
        /// The request to send.
        #[serde(rename = "request")]
        request: VaultRequest,
        /// How the response becomes files.
        #[serde(rename = "shape")]
        mapping: FileMapping,
    },
    /// A template, which makes its own requests.
    #[serde(rename = "Template")]
    Template(Template),
    /// The values file of one container.
    #[serde(rename = "Variables")]
    Variables(ContainerVariables),
}

/// The sources of one container's values file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ContainerVariables {
    /// The references in the container's variables and arguments.
    #[serde(rename = "references")]
    pub references: Vec<VaultReference>,
    /// Each key in these responses becomes a variable. Later requests take precedence.
    #[serde(rename = "paths")]
    pub env_from_requests: Vec<VaultRequest>,
    /// The variables that the container declares, which `env_from_requests` do not override.
    #[serde(rename = "own")]
    pub declared_names: BTreeSet<String>,
    /// Whether a missing path leaves its variables unset instead of failing.
    #[serde(rename = "lenient")]
    pub ignore_missing: bool,
}

/// How a response becomes files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileMapping {
    /// One file with the whole response as JSON.
    #[serde(rename = "Whole")]
    WholeResponse,
    /// One file with the value of one key.
    #[serde(rename = "Key")]
    Key {
        /// The key in the response's data.
        #[serde(rename = "key")]
        key: String,
        /// The encoding of the value.
        #[serde(rename = "encoding")]
        encoding: ValueEncoding,
    },
    /// One file with the PEM blocks of one key, whose value is a string or a list.
    #[serde(rename = "Pem")]
    Pem {
        /// The key in the response's data.
        #[serde(rename = "key")]
        key: String,
    },
    /// One file for each key.
    #[serde(rename = "Files")]
    FilePerKey {
        /// The encoding of the values.
        #[serde(rename = "encoding")]
        encoding: ValueEncoding,
    },
    /// One file with all keys.
    #[serde(rename = "Document")]
    Document(DocumentFormat),
}

/// The syntax of a file that contains all keys of a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DocumentFormat {
    /// `KEY=value` lines.
    #[serde(rename = "Dotenv")]
    Dotenv,
    /// A JSON object.
    #[serde(rename = "Json")]
    Json,
    /// A YAML mapping.
    #[serde(rename = "Yaml")]
    Yaml,
    /// Java properties.
    #[serde(rename = "Properties")]
    Properties,
}

/// The encoding of a value in Vault. The file contains the decoded bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ValueEncoding {
    /// Plain text.
    #[serde(rename = "Utf8")]
    Utf8,
    /// Base64.
    #[serde(rename = "Base64")]
    Base64,
    /// Hexadecimal.
    #[serde(rename = "Hex")]
    Hex,
}

/// A rendered file. It does not implement `Debug`, because the content is secret.
pub struct SecretFile {
    /// The path within the volume.
    pub name: FileName,
    /// The permission bits.
    pub mode: u32,
    /// The secret content.
    pub content: Vec<u8>,
    /// A UID that overrides the volume's owner.
    pub user: Option<u32>,
    /// A GID that overrides the volume's group.
    pub group: Option<u32>,
    /// The version at the source, if it has one that reveals nothing about the content.
    pub version: Option<String>,
    /// Whether another replica would have different content.
    pub per_pod: bool,
}

impl SecretFile {
    /// The maximum number of files in one volume.
    pub const MAX_COUNT: usize = 4096;
    /// The maximum total size of the files in one volume.
    pub const MAX_TOTAL_BYTES: usize = 16 << 20;

    /// Creates an unversioned file with the volume's owner.
    pub fn new(name: FileName, mode: u32, content: Vec<u8>) -> Self {
        Self {
            name,
            mode,
            content,
            user: None,
            group: None,
            version: None,
            per_pod: false,
        }
    }
}

impl Plan {
    /// Returns the names of the outputs that may be absent.
    pub fn list_optional_files(&self) -> Vec<String> {
        self.outputs
            .iter()
            .filter(|output| output.presence == OutputPresence::Optional)
            .map(|output| output.display_name().to_owned())
            .collect()
    }

    /// Appends the outputs of `previous` that this Plan does not replace, as
    /// [`OutputPresence::Removed`], because a running pod has their files.
    pub fn retain_removed_outputs(&mut self, previous: &Plan) {
        // Several directory outputs can share a name, so an unchanged output replaces only itself.
        // An added output replaces every previous output with its name.
        let added: Vec<_> = self
            .outputs
            .iter()
            .filter(|output| !previous.contains_output(output))
            .collect();
        let removed: Vec<_> = previous
            .outputs
            .iter()
            .filter(|output| !self.contains_output(output))
            .filter(|output| added.iter().all(|added| added.name != output.name))
            .map(|output| PlanOutput {
                presence: OutputPresence::Removed,
                ..output.clone()
            })
            .collect();
        self.outputs.extend(removed);
    }

    fn contains_output(&self, expected: &PlanOutput) -> bool {
        self.outputs
            .iter()
            .any(|output| output.name == expected.name && output.source == expected.source)
    }
}

impl PlanOutput {
    /// Guesses from the conventional paths of Vault's engines whether the output has a lease.
    pub fn is_likely_leased(&self) -> bool {
        match &self.source {
            OutputSource::Response { request, .. } => is_dynamic_secret_path(&request.path),
            OutputSource::Template(template) => {
                template.source().split('"').any(is_dynamic_secret_path)
            }
            OutputSource::Variables(_) => false,
        }
    }

    /// Returns the file or directory name, or `.` for the volume's root.
    pub fn display_name(&self) -> &str {
        self.name.as_ref().map_or(".", FileName::as_str)
    }
}

fn is_dynamic_secret_path(path: &str) -> bool {
    !path.contains("/data/") && (path.contains("/creds/") || path.contains("/sts/"))
}
