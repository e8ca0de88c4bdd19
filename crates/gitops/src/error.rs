//! The errors of an Application as a whole, and of an operation on one of its resources.

use keymount_api::application_status::{GuardFinding, ResourceKey, Severity};

use crate::cluster::DestinationError;
use crate::cluster::api_error::ApiError;
use crate::cluster::api_resource::format_api_version;
use crate::cluster::discovery::DiscoveryError;
use crate::model::desired_resource::DesiredResource;
use crate::model::manifest::ManifestError;
use crate::model::permissions::PermissionError;
use crate::model::spec::SpecError;
use crate::model::sync_annotations::AnnotationError;
use crate::util::join_messages;

/// Why an Application cannot be rendered, previewed or synced.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The spec is invalid.
    #[error(transparent)]
    Spec(#[from] SpecError),
    /// A project or the tenancy denies the spec.
    #[error(transparent)]
    Permission(#[from] PermissionError),
    /// A project denies one source.
    #[error("source {number}: {error}")]
    SourceNotPermitted {
        /// The position of the source, starting at 1.
        number: usize,
        /// The denial.
        error: PermissionError,
    },
    /// The destination selects no usable cluster.
    #[error(transparent)]
    Destination(#[from] DestinationError),
    /// A tenant's destination selects no cluster that tenants may use.
    #[error("{error}; an Application of the tenant {tenant} deploys only to this cluster")]
    TenantDestination {
        /// The tenant's namespace.
        tenant: String,
        /// Why no cluster was selected.
        error: DestinationError,
    },
    /// A user's command resolves the destination to another server than the controller does.
    #[error(
        "the controller deploys it to {server}, and a cluster Secret of {namespace} names another"
    )]
    DestinationMismatch {
        /// The server that the controller accepted.
        server: String,
        /// The namespace of the Application.
        namespace: String,
    },
    /// A user's command cannot list the cluster Secrets.
    #[error(transparent)]
    ListClusterSecrets(ApiError),
    /// A user's command needs a spec that the controller has accepted.
    #[error("{action}: {reason}")]
    SpecNotAccepted {
        /// What the command would have done with the user's permissions.
        action: PrivilegedAction,
        /// Why the spec does not count as accepted.
        reason: NotAcceptedReason,
    },
    /// A source cannot be fetched or rendered.
    #[error(transparent)]
    Source(#[from] keymount_source::Error),
    /// The destination's API resources are unknown.
    #[error(transparent)]
    Discovery(#[from] DiscoveryError),
    /// A rendered manifest is invalid.
    #[error("{location}: {error}")]
    Manifest {
        /// The file, line, kind and name of the manifest.
        location: String,
        /// What is wrong with it.
        error: ManifestError,
    },
    /// The render has more resources than the inventory can store.
    #[error("it has {count} objects, and the limit is {limit}; split it")]
    TooManyResources {
        /// The number of manifests.
        count: usize,
        /// The maximum.
        limit: usize,
    },
    /// The spec takes Helm values from too many objects.
    #[error("its values come from more than {limit} objects")]
    TooManyValuesSources {
        /// The maximum.
        limit: usize,
    },
    /// An object that supplies Helm values cannot be used.
    #[error("cannot take values from {key}: {error}")]
    ValuesSource {
        /// The object.
        key: Box<ResourceKey>,
        /// Why it cannot be used.
        error: ValuesSourceError,
    },
    /// The render failed with a message that contains a Secret's value.
    #[error("the render failed, and the reason would show a value from {origin}")]
    RedactedRenderFailure {
        /// The Secret and key that hold the value.
        origin: String,
    },
    /// The guard rejects the revision for these findings.
    #[error("the revision is rejected: {}", format_findings(.0, Severity::Error).unwrap_or_default())]
    Guard(Vec<GuardFinding>),
    /// An operation on one resource failed.
    #[error("{key}: {error}")]
    Resource {
        /// The resource.
        key: Box<ResourceKey>,
        /// Why it failed.
        error: ResourceError,
    },
}

/// Why reading, applying or deleting one resource failed.
#[derive(Debug, thiserror::Error)]
pub enum ResourceError {
    /// A request failed.
    #[error(transparent)]
    Api(#[from] ApiError),
    /// The destination's API resources are unknown.
    #[error(transparent)]
    Discovery(#[from] DiscoveryError),
    /// The manifest is invalid.
    #[error(transparent)]
    Manifest(#[from] ManifestError),
    /// The live object has an invalid annotation.
    #[error(transparent)]
    Annotation(#[from] AnnotationError),
    /// A project or the tenancy denies the operation.
    #[error(transparent)]
    Permission(#[from] PermissionError),
    /// The cluster does not serve the manifest's version of its kind.
    #[error("the cluster serves no {kind} in {api_version}; is its CRD installed?")]
    VersionNotServed {
        /// The manifest's `kind`.
        kind: String,
        /// The manifest's `apiVersion`.
        api_version: String,
    },
    /// The cluster serves no version of the kind.
    #[error("its kind is not served")]
    KindNotServed,
    /// The API server of this group does not respond, so its kinds are unknown.
    #[error("the API group {0} does not respond")]
    GroupUnavailable(String),
    /// The live object has not been read.
    #[error("it has not been read yet")]
    NotFetched,
    /// The diff failed to read the live object, with this error.
    #[error("{0}")]
    FetchFailed(std::sync::Arc<ResourceError>),
    /// The object was deleted right after it was applied.
    #[error("it was deleted at once")]
    DeletedAfterApply,
    /// Another Application has applied the object since the diff.
    #[error("another Application has just taken it")]
    OwnerChanged,
    /// The object changed between being read and being deleted.
    #[error("it keeps changing")]
    ModifiedConcurrently,
    /// The object cannot be shown as YAML.
    #[error("{0}")]
    Yaml(Box<dyn std::error::Error + Send + Sync>),
}

/// Why an object cannot supply Helm values.
#[derive(Debug, thiserror::Error)]
pub enum ValuesSourceError {
    /// The name or namespace is not a valid URL path segment or selector value.
    #[error("its name or namespace is not a valid one")]
    InvalidName,
    /// The cluster does not serve the kind in this API version.
    #[error("the cluster serves no such kind in {0}")]
    VersionNotServed(String),
    /// A project or the tenancy denies reading it.
    #[error(transparent)]
    Permission(PermissionError),
    /// The request failed.
    #[error(transparent)]
    Api(ApiError),
    /// It does not exist, and is not optional.
    #[error("it does not exist; create it, or set optional: true")]
    NotFound,
    /// It is one of Argo CD's credential Secrets, and the Application is restricted.
    #[error("it holds the credentials of a repository or cluster")]
    HoldsCredentials,
}

/// What a user's command does only for a spec that the controller has accepted.
#[derive(Debug, thiserror::Error)]
pub enum PrivilegedAction {
    /// Sending the render to another cluster.
    #[error("the controller has not accepted its destination, so nothing is sent there")]
    UseRemoteDestination,
    /// Reading the objects that supply Helm values.
    #[error(
        "the controller has not accepted its Helm values, so they are not read with your permissions"
    )]
    ReadHelmValues,
    /// Reading a repository on the user's machine.
    #[error(
        "the controller has not accepted its local path, so that is not opened on your machine"
    )]
    OpenLocalPath,
}

/// Why an Application's status does not show that the controller accepted its current spec.
#[derive(Debug, thiserror::Error)]
pub enum NotAcceptedReason {
    /// The Application is being deleted, and a cascading deletion reports on a spec without rendering it.
    #[error("it is being deleted")]
    Deleting,
    /// The status is for an earlier generation.
    #[error("the controller has not reconciled its current spec")]
    NotObserved,
    /// The controller failed to validate or render the spec, with this condition message.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    pub(crate) fn for_resource(key: &ResourceKey, error: impl Into<ResourceError>) -> Self {
        Self::Resource {
            key: Box::new(key.clone()),
            error: error.into(),
        }
    }

    /// Returns whether the cause is in the spec, rather than in a source or the cluster.
    pub(crate) fn is_invalid_spec(&self) -> bool {
        match self {
            Self::Spec(_)
            | Self::Permission(_)
            | Self::SourceNotPermitted { .. }
            | Self::Destination(_)
            | Self::TenantDestination { .. }
            | Self::DestinationMismatch { .. }
            | Self::SpecNotAccepted { .. }
            | Self::TooManyValuesSources { .. } => true,
            Self::Source(error) => matches!(error, keymount_source::Error::Spec(_)),
            Self::ListClusterSecrets(_)
            | Self::Discovery(_)
            | Self::Manifest { .. }
            | Self::TooManyResources { .. }
            | Self::ValuesSource { .. }
            | Self::RedactedRenderFailure { .. }
            | Self::Guard(_)
            | Self::Resource { .. } => false,
        }
    }
}

impl ResourceError {
    pub(crate) fn for_unserved_version(resource: &DesiredResource) -> Self {
        Self::VersionNotServed {
            kind: resource.key.kind.clone(),
            api_version: format_api_version(&resource.key.group, &resource.version),
        }
    }

    /// Returns whether reading the object again and retrying may succeed.
    pub(crate) fn is_conflict(&self) -> bool {
        match self {
            Self::Api(error) => error.is_conflict(),
            other => matches!(other, Self::ModifiedConcurrently),
        }
    }

    pub(crate) fn is_forbidden(&self) -> bool {
        matches!(self, Self::Api(error) if error.is_forbidden())
    }
}

/// Joins the first `findings` of `severity` into one message.
pub(crate) fn format_findings(findings: &[GuardFinding], severity: Severity) -> Option<String> {
    join_messages(
        findings
            .iter()
            .filter(|finding| finding.severity == severity),
    )
}
