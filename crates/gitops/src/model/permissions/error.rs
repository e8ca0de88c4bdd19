//! The reasons for which an Application is denied.

use keymount_api::application::FieldError;

/// Why an Application's permissions cannot be resolved, or do not allow an action.
#[derive(Clone, Debug, thiserror::Error)]
pub enum PermissionError {
    /// The annotation of this name, which holds the inherited restrictions, is not valid JSON.
    #[error("the annotation {0} is malformed")]
    MalformedAnnotation(&'static str),
    /// A field of an AppProject is unknown or has the wrong type.
    #[error(transparent)]
    ProjectField(#[from] FieldError),
    /// An AppProject that applies to the Application is invalid.
    #[error("AppProject {namespace}/{name}: {error}")]
    InvalidProject {
        /// The namespace of the project.
        namespace: String,
        /// The name of the project.
        name: String,
        /// What is wrong with it.
        error: Box<PermissionError>,
    },
    /// An AppProject that applies to the Application does not exist.
    #[error("there is no AppProject {name:?} in {}", .namespaces.join(" or "))]
    ProjectNotFound {
        /// The name of the project.
        name: String,
        /// The namespaces that were searched.
        namespaces: Vec<String>,
    },
    /// The Application would belong to two tenants.
    #[error("it descends from the tenant {inherited}, and cannot act as the tenant {requested}")]
    TenantMismatch {
        /// The tenant of an ancestor.
        inherited: String,
        /// The tenant that its namespace or project implies.
        requested: String,
    },
    /// The project's `sourceNamespaces` lack the Application's namespace.
    #[error(
        "project {project} does not permit Applications in {namespace}; add it to sourceNamespaces, \
         or to the chart's gitops.trustedNamespaces"
    )]
    SourceNamespaceDenied {
        /// The name of the project.
        project: String,
        /// The namespace of the Application.
        namespace: String,
    },
    /// A project's `sourceRepos` deny a repository.
    #[error("project {project} does not permit this repository; see its sourceRepos")]
    RepositoryDenied {
        /// The name of the project.
        project: String,
    },
    /// A project's `destinations` deny a cluster or namespace.
    #[error(
        "project {project} does not permit the namespace {namespace:?} of {server}; see its destinations"
    )]
    DestinationDenied {
        /// The name of the project.
        project: String,
        /// The destination namespace.
        namespace: String,
        /// The destination's API server.
        server: String,
    },
    /// A project's resource lists deny a resource.
    #[error("project {project} does not permit the kind {kind}; see its resource lists")]
    KindDenied {
        /// The name of the project.
        project: String,
        /// The kind of the resource.
        kind: String,
    },
    /// A resource is outside these namespaces, to which the cluster's Secret limits access.
    #[error("the cluster's Secret permits only the namespaces {}", .0.join(", "))]
    OutsideClusterNamespaces(Vec<String>),
    /// A restricted Application declares an AppProject that it must not change.
    #[error(
        "a restricted Application cannot change its own project, or one that it did not make; \
         leave it out with spec.skipChildren"
    )]
    ProtectedProject,
    /// An Application of this tenant takes Helm values from another namespace.
    #[error("the tenant {0} reads only its own namespace")]
    OutsideTenantNamespace(String),
    /// A restricted Application takes Helm values from a trusted namespace.
    #[error(
        "a restricted project reads nothing in a trusted namespace; \
         put it in the destination namespace, and name that"
    )]
    TrustedNamespaceRead,
    /// An Application takes Helm values from a Secret that none of its workloads could mount.
    #[error("its project permits no workload there, and so no reading of Secrets")]
    SecretReadWithoutWorkload,
}
