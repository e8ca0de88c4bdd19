//! The requirements of workloads, as plain data.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use keymount_plan::LoginConfig;
use keymount_vault::VaultRequest;
use serde::Serialize;

use crate::ids::ServiceAccountId;

/// Everything that a set of manifests requires of Vault.
#[derive(Default)]
pub struct AccessRequirements {
    /// The known requests, in manifest order. Those that replicas or volumes share appear once.
    pub resolved: Vec<AccessRequirement>,
    /// The requirements whose path or workload is unknown.
    pub unresolved: Vec<UnresolvedRequirement>,
    /// The lowercase role names of the classes that no workload mounts.
    pub unused_class_roles: Vec<String>,
    /// All workloads, including those that make no request, because a role may still be bound to
    /// them.
    pub workloads: BTreeSet<Arc<WorkloadRef>>,
}

/// A workload, or a ServiceAccount whose classes are synced to Secrets.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct WorkloadRef {
    /// The namespace. It is empty if the manifest has none and there is no default.
    pub namespace: String,
    /// The Kubernetes kind.
    pub kind: String,
    /// The object's name.
    pub name: String,
    /// The name of the ServiceAccount with which it logs in.
    #[serde(rename = "account")]
    pub service_account: String,
}

/// One request that a workload makes.
#[derive(Clone, Debug)]
pub struct AccessRequirement {
    /// The workload that makes the request.
    pub workload: Arc<WorkloadRef>,
    /// The Vault and the role as which it logs in.
    pub login: Arc<LoginConfig>,
    /// The request as the manifest states it, before it is rewritten for KV v2.
    pub request: VaultRequest,
    /// The key that is read from the response, or `None` for the whole response.
    pub key: Option<String>,
    /// Whether a pod may start if the path or key does not exist.
    pub is_optional: bool,
    /// The name of the SecretProviderClass that declares the request.
    pub class: Option<String>,
    /// The index of the manifest that declares the request: the class, or else the workload.
    pub manifest_index: usize,
}

/// A possible requirement that cannot be determined from the manifests.
#[derive(Clone, Debug)]
pub struct UnresolvedRequirement {
    /// Why it cannot be determined.
    pub kind: UnresolvedKind,
    /// The affected workload.
    pub workload: Arc<WorkloadRef>,
    /// The login, if that is known.
    pub login: Option<Arc<LoginConfig>>,
    /// The index of the responsible manifest.
    pub manifest_index: usize,
    /// The description for the user.
    pub message: String,
}

/// Why a requirement cannot be determined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnresolvedKind {
    /// The path is known only when the pod runs.
    ComputedPath,
    /// The injector or the node would reject the pod.
    Rejected,
    /// The workload names a class that is not among the manifests.
    MissingClass,
    /// The workload has no namespace.
    MissingNamespace,
    /// No workload mounts the class, so no ServiceAccount is known for its role. `workload` is the
    /// class.
    UnusedClass,
}

/// One login of a workload.
pub struct WorkloadLogin<'a> {
    /// The workload that logs in.
    pub workload: &'a Arc<WorkloadRef>,
    /// The Vault and the role.
    pub login: &'a LoginConfig,
    /// The index of a manifest that declares the login.
    pub manifest_index: usize,
}

impl AccessRequirements {
    /// Iterates over the login of each requirement. A login repeats for each of its requests.
    pub fn iter_logins(&self) -> impl Iterator<Item = WorkloadLogin<'_>> {
        let resolved = self.resolved.iter().map(|requirement| WorkloadLogin {
            workload: &requirement.workload,
            login: &requirement.login,
            manifest_index: requirement.manifest_index,
        });
        let unresolved = self.unresolved.iter().filter_map(|requirement| {
            Some(WorkloadLogin {
                workload: &requirement.workload,
                login: requirement.login.as_deref()?,
                manifest_index: requirement.manifest_index,
            })
        });
        resolved.chain(unresolved)
    }

    /// Adds an unresolved requirement whose login is unknown.
    pub(super) fn add_unresolved(
        &mut self,
        kind: UnresolvedKind,
        workload: &Arc<WorkloadRef>,
        manifest_index: usize,
        message: String,
    ) {
        self.unresolved.push(UnresolvedRequirement {
            kind,
            workload: workload.clone(),
            login: None,
            manifest_index,
            message,
        });
    }
}

impl AccessRequirement {
    /// Returns whether the request is for the pod's own token, which needs a role but no path.
    pub fn is_token_request(&self) -> bool {
        self.request == VaultRequest::for_pod_token()
    }
}

impl WorkloadRef {
    pub(crate) fn to_service_account_id(&self) -> ServiceAccountId {
        ServiceAccountId::new(&self.namespace, &self.service_account)
    }
}

impl fmt::Display for WorkloadRef {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let separator = if self.namespace.is_empty() { "" } else { "/" };
        write!(
            formatter,
            "{} {}{separator}{}",
            self.kind, self.namespace, self.name
        )
    }
}
