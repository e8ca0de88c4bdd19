//! Errors in the spec of an Application, and features that are rejected by name.

/// An invalid or disallowed setting of a source or of its repository Secret.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SpecError {
    /// Neither `source` nor `sources` is set.
    #[error("the Application has no source")]
    NoSource,
    /// Two sources have this `ref`.
    #[error("two sources have the ref {0:?}")]
    DuplicateRef(String),
    /// A values file uses this `ref`, which no source has.
    #[error("helm.valueFiles names ${0}, but no source has that ref")]
    UnknownRef(String),
    /// A source has both `chart` and `ref`.
    #[error("a source with a chart cannot have a ref")]
    ChartWithRef,
    /// A source has the options of more than one source type.
    #[error("a source may have only one of helm (or chart), kustomize and directory")]
    ConflictingSourceTypes,
    /// The repository is a local path, and the caller does not allow those.
    #[error("repoURL is a local path, which is not allowed here; use https:// or ssh://")]
    LocalRepository,
    /// The repository URL does not parse.
    #[error("the repository's URL is not valid: {0}")]
    InvalidUrl(url::ParseError),
    /// The repository URL contains a password.
    #[error("the repository's URL contains a password; move it to a repository Secret")]
    PasswordInUrl,
    /// Another program could read a different host or path from the repository URL.
    #[error("the repository's URL must be a plain host and path, with no query, space or .. in it")]
    AmbiguousUrl,
    /// This `targetRevision` is malformed.
    #[error("targetRevision {0:?} is not a branch, tag, commit or version range")]
    InvalidRevision(String),
    /// This chart name is malformed.
    #[error("{0:?} is not a valid chart name")]
    InvalidChartName(String),
    /// The version of a chart is malformed.
    #[error("{version:?} is not a valid version or range for the chart {chart}")]
    InvalidChartVersion {
        /// The name of the chart.
        chart: String,
        /// The requested version.
        version: String,
    },
    /// A chart dependency uses a repository alias that no Secret defines.
    #[error("no repository Secret has the name {alias:?}, which the dependency {dependency} uses")]
    UnknownRepositoryAlias {
        /// The alias, without its `@` or `alias:` prefix.
        alias: String,
        /// The name of the dependency.
        dependency: String,
    },
    /// A value in a repository Secret is not UTF-8, or contains a NUL byte.
    #[error("{key} in Secret {secret} is not text")]
    SecretValueNotText {
        /// The `namespace/name` of the Secret.
        secret: String,
        /// The key of the value.
        key: &'static str,
    },
    /// The `bearerToken` of this Secret contains a control character.
    #[error("bearerToken in Secret {0} is more than one line")]
    MultilineBearerToken(String),
    /// Helm would split the parameter with this name.
    #[error("the Helm parameter {0:?} needs a name with no unescaped , or =")]
    InvalidHelmParameterName(String),
    /// `helm.valuesFrom` refers to an unsupported kind.
    #[error("the kind in helm.valuesFrom must be ConfigMap or Secret")]
    InvalidValuesFromKind,
    /// The replica count for the workload with this name is not an unsigned integer.
    #[error("kustomize.replicas: the count of {0} is not a number")]
    InvalidReplicaCount(String),
    /// A label or annotation override would replace a key of the kustomization.
    #[error("the kustomization already has {key} in {field}; set kustomize.{force_option}")]
    KustomizeKeyConflict {
        /// The key of the label or annotation.
        key: String,
        /// The field of the kustomization.
        field: &'static str,
        /// The option that allows the replacement.
        force_option: &'static str,
    },
    /// A glob of a directory source does not parse.
    #[error("directory.{field} is not a valid glob: {reason}")]
    InvalidGlob {
        /// `include` or `exclude`.
        field: &'static str,
        /// The syntax error.
        reason: globset::ErrorKind,
    },
    /// The glob in this field of a directory source is too large to compile.
    #[error("directory.{0} is not a valid glob: it is too long")]
    GlobTooLong(&'static str),
}

/// A feature that keymount does not implement. Its text is the subject of "… is not supported".
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum UnsupportedFeature {
    /// The field at this path of a source or a kustomization.
    #[error("{0}")]
    Field(&'static str),
    /// A field of a repository Secret, such as one for a cloud login.
    #[error("{key} in Secret {secret}")]
    SecretField {
        /// The `namespace/name` of the Secret.
        secret: String,
        /// The key in the Secret.
        key: &'static str,
    },
    /// A repository URL with this scheme.
    #[error("a repository URL that starts with {0}://")]
    UrlScheme(String),
    /// An OCI artifact that is not a Helm chart.
    #[error("an oci:// repoURL without a chart")]
    OciArtifact,
    /// A `proxy` in the Secret of an SSH repository.
    #[error("a proxy for an SSH repository")]
    SshProxy,
    /// The git submodule at this path.
    #[error("a git submodule, as at {0},")]
    Submodule(String),
    /// The Git LFS pointer file at this path.
    #[error("Git LFS, which stores {0},")]
    GitLfs(String),
    /// The Jsonnet file at this path.
    #[error("Jsonnet, as in {0},")]
    Jsonnet(String),
    /// A values file that is not a single file of a repository.
    #[error("a URL or a glob in helm.valueFiles")]
    ValueFileUrlOrGlob,
    /// A URL in the kustomization at this path.
    #[error("a remote base or file, as in {0},")]
    RemoteKustomizeResource(String),
    /// A field of a kustomization.
    #[error("{field}, as in {file},")]
    KustomizationField {
        /// The path of the kustomization.
        file: String,
        /// The name of the field, as it is spelled there.
        field: String,
    },
    /// An external Kustomize plug-in, or the built-in one that runs Helm.
    #[error("the Kustomize plug-in {kind:?}, as in {file},")]
    KustomizePlugin {
        /// The path of the kustomization.
        file: String,
        /// The `kind` of the plug-in.
        kind: String,
    },
}
