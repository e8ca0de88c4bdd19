//! The target of `render`, `diff` and `sync`: a directory, a file with one Application, or an
//! Application in the cluster.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use keymount_api::application::{Application, IN_CLUSTER_SERVER};
use keymount_api::{
    create_scoped_api, describe_error, has_status_code, is_valid_name,
    query_with_namespace_fallback,
};
use keymount_common::text;
use keymount_gitops::{
    ApplicationContext, ApplicationId, ApplicationOrigin, Cluster, StatusStore,
    convert_argo_resource,
};
use keymount_source::{
    Checkout, SourceAccess, SourceCache, compute_repository_key, parse_manifests,
};
use kube::api::ListParams;
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::Notify;
use tower::BoxError;

use super::cluster::ClusterArgs;

/// The `repoURL` that represents a local directory. It is an input of stored digests.
const LOCAL_REPOSITORY_URL: &str = "https://local.invalid/folder";
/// The name for a directory whose own name has no usable characters. It is part of the inventory's
/// name.
const FALLBACK_NAME: &str = "folder";
const MAX_DERIVED_NAME_BYTES: usize = 40;

#[derive(clap::Args)]
pub(super) struct TargetArgs {
    /// A directory, a file with an Application, or app/NAME
    #[arg(value_name = "TARGET")]
    target: PathBuf,
    /// Include the subdirectories of a directory of manifests
    #[arg(short = 'R', long)]
    recurse: bool,
    /// A file of values for a chart
    #[arg(short = 'f', long = "values", value_name = "FILE")]
    value_files: Vec<PathBuf>,
    /// A value for a chart
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// A directory's Helm release name, and the name of its inventory [default: from the directory]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    pub(super) cluster: ClusterArgs,
}

/// The reason that a target or an Application cannot be resolved.
#[derive(Debug, thiserror::Error)]
pub(super) enum TargetError {
    #[error("there is no directory, file or Application {target:?}")]
    NotFound { target: String },
    #[error("there are {}; choose one with -n", ids.join(" and "))]
    AmbiguousName { ids: Vec<String> },
    #[error("this cluster has no keymount Applications; install the chart first")]
    CrdNotInstalled,
    #[error("{} is not a directory, and -R, -f, --set and --name are for directories", path.display())]
    NotADirectory { path: PathBuf },
    #[error("--set takes KEY=VALUE")]
    InvalidSetFlag,
    #[error("--name may contain only letters, digits, - and .")]
    InvalidName,
    #[error("{} has {count} Applications; specify a file with one, or a directory", path.display())]
    UnexpectedApplicationCount { path: PathBuf, count: usize },
    #[error("{}: {error}", path.display())]
    MalformedApplication {
        path: PathBuf,
        error: serde_json::Error,
    },
    #[error("{}: {error}", path.display())]
    Io { path: PathBuf, error: io::Error },
    #[error("{}", describe_error(.0))]
    Api(Box<kube::Error>),
}

/// A target, expressed as an Application.
pub(super) struct ResolvedTarget {
    pub(super) application: Application,
    pub(super) origin: TargetOrigin,
    pub(super) sources: Arc<SourceCache>,
}

/// Where the Application of a target came from.
pub(super) enum TargetOrigin {
    /// The Application is generated, and its inventory is stored in a ConfigMap.
    Directory {
        inventory_name: String,
    },
    /// `object` is the manifest in the file, converted to keymount's API group.
    File {
        object: Value,
    },
    Cluster,
}

/// Returns the only Application named `name`, in `namespace` if that is given.
pub(super) async fn find_application(
    client: &Client,
    namespace: Option<&str>,
    name: &str,
) -> Result<Option<Application>, TargetError> {
    let mut applications = list_applications(client, namespace, Some(name)).await?;
    if applications.len() > 1 {
        let ids = applications
            .iter()
            .map(|application| ApplicationId::from_application(application).to_string());
        return Err(TargetError::AmbiguousName { ids: ids.collect() });
    }
    Ok(applications.pop())
}

/// Lists Applications. Without `namespace`, it lists all namespaces, or the context's namespace if
/// the user may not list them all.
pub(super) async fn list_applications(
    client: &Client,
    namespace: Option<&str>,
    name: Option<&str>,
) -> Result<Vec<Application>, TargetError> {
    if name.is_some_and(|name| !is_valid_name(name)) {
        return Ok(Vec::new());
    }
    let params = &ListParams {
        field_selector: name.map(|name| format!("metadata.name={name}")),
        ..ListParams::default()
    };
    let list_objects =
        |namespace| async move { create_scoped_api(client, namespace).list(params).await };
    let (_, result) = query_with_namespace_fallback(client, namespace, list_objects).await;
    match result {
        Ok(list) => Ok(list.items),
        Err(error) if has_status_code(&error, 404) => Err(TargetError::CrdNotInstalled),
        Err(error) => Err(TargetError::Api(Box::new(error))),
    }
}

impl TargetArgs {
    pub(super) async fn resolve_target(&self) -> Result<ResolvedTarget, BoxError> {
        let sources = SourceCache::new(&std::env::temp_dir())?;
        if self.target.is_dir() {
            self.resolve_directory(sources).await
        } else if self.has_directory_flags() {
            Err(TargetError::NotADirectory {
                path: self.target.clone(),
            }
            .into())
        } else if self.target.exists() {
            self.resolve_file(sources)
        } else {
            self.resolve_cluster_application(sources).await
        }
    }

    fn has_directory_flags(&self) -> bool {
        self.recurse || self.name.is_some() || !self.value_files.is_empty() || !self.set.is_empty()
    }

    async fn resolve_directory(
        &self,
        mut sources: SourceCache,
    ) -> Result<ResolvedTarget, BoxError> {
        let directory = canonicalize_path(&self.target)?;
        let value_files = self
            .value_files
            .iter()
            .map(|path| canonicalize_path(path))
            .collect::<Result<Vec<_>, _>>()?;
        let checkout = Checkout::from_path(&directory);
        let root = if value_files
            .iter()
            .all(|path| path.starts_with(&checkout.root))
        {
            &checkout.root
        } else {
            Path::new("/")
        };
        sources.use_checkout(LOCAL_REPOSITORY_URL, root);

        let value_files: Vec<_> = value_files
            .iter()
            .map(|path| format!("/{}", format_relative_path(path, root)))
            .collect();
        let source = json!({
            "repoURL": LOCAL_REPOSITORY_URL,
            "path": format!("./{}", format_relative_path(&directory, root)),
            "directory": {"recurse": self.recurse},
            "helm": {"valueFiles": value_files, "parameters": self.parse_helm_parameters()?},
        });
        let name = self.select_name(&directory)?;
        let inventory_name = if self.name.is_some() {
            format!("keymount-sync-{name}")
        } else {
            // Two directories with the same name must not prune each other's resources.
            format!(
                "keymount-sync-{name}-{}",
                &compute_location_digest(&checkout, &directory)[..8]
            )
        };

        let namespace = match self.cluster.load_config().await {
            Ok(config) => config.default_namespace,
            Err(_) => self
                .cluster
                .namespace
                .clone()
                .unwrap_or_else(|| "default".into()),
        };
        let application = serde_json::from_value(json!({
            "metadata": {"name": name, "namespace": namespace},
            "spec": {
                "source": source,
                "destination": {"server": IN_CLUSTER_SERVER, "namespace": namespace},
            },
        }))?;
        Ok(ResolvedTarget {
            application,
            origin: TargetOrigin::Directory { inventory_name },
            sources: Arc::new(sources),
        })
    }

    fn parse_helm_parameters(&self) -> Result<Vec<Value>, TargetError> {
        let mut parameters = Vec::new();
        for assignment in &self.set {
            let (name, value) = assignment
                .split_once('=')
                .ok_or(TargetError::InvalidSetFlag)?;
            parameters.push(json!({"name": name, "value": value}));
        }
        Ok(parameters)
    }

    /// Returns `--name`, or else a name that is derived from `directory`.
    fn select_name(&self, directory: &Path) -> Result<String, TargetError> {
        let file_name = directory
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .to_lowercase();
        let slug = file_name.replace(|character: char| !character.is_ascii_alphanumeric(), "-");
        let derived_name = text::truncate_bytes(&slug, MAX_DERIVED_NAME_BYTES).trim_matches('-');
        match self.name.as_deref().unwrap_or(derived_name) {
            "" => Ok(FALLBACK_NAME.into()),
            name if is_valid_name(name) => Ok(name.into()),
            _ => Err(TargetError::InvalidName),
        }
    }

    fn resolve_file(&self, mut sources: SourceCache) -> Result<ResolvedTarget, BoxError> {
        let path = &self.target;
        let content = std::fs::read(path).map_err(|error| TargetError::Io {
            path: path.clone(),
            error,
        })?;
        let mut objects = Vec::new();
        for mut manifest in parse_manifests(&path.display().to_string(), &content)? {
            if convert_argo_resource(&mut manifest.object)
                && manifest.object["kind"] == "Application"
            {
                objects.push(manifest.object);
            }
        }
        let [mut object] = <[Value; 1]>::try_from(objects).map_err(|objects| {
            TargetError::UnexpectedApplicationCount {
                path: path.clone(),
                count: objects.len(),
            }
        })?;
        if let Some(namespace) = &self.cluster.namespace {
            object["metadata"]["namespace"] = json!(namespace);
        }

        // A source in the file's own repository is read from the working tree.
        if let Ok(path) = path.canonicalize() {
            let checkout = Checkout::from_path(&path);
            for url in checkout.list_remote_urls() {
                sources.use_checkout(&url, &checkout.root);
            }
        }
        let application = serde_json::from_value(object.clone()).map_err(|error| {
            TargetError::MalformedApplication {
                path: path.clone(),
                error,
            }
        })?;
        Ok(ResolvedTarget {
            application,
            origin: TargetOrigin::File { object },
            sources: Arc::new(sources),
        })
    }

    async fn resolve_cluster_application(
        &self,
        sources: SourceCache,
    ) -> Result<ResolvedTarget, BoxError> {
        let target = self.target.to_string_lossy();
        let name = target
            .strip_prefix("app/")
            .or(target.strip_prefix("application/"))
            .unwrap_or(&target);
        let not_found_error = || TargetError::NotFound {
            target: target.to_string(),
        };
        if !is_valid_name(name) {
            return Err(not_found_error().into());
        }
        let client = self.cluster.create_client().await?;
        let application = find_application(&client, self.cluster.namespace.as_deref(), name)
            .await?
            .ok_or_else(not_found_error)?;
        Ok(ResolvedTarget {
            application,
            origin: TargetOrigin::Cluster,
            sources: Arc::new(sources),
        })
    }
}

fn canonicalize_path(path: &Path) -> Result<PathBuf, TargetError> {
    path.canonicalize().map_err(|error| TargetError::Io {
        path: path.to_owned(),
        error,
    })
}

fn format_relative_path(path: &Path, root: &Path) -> String {
    path.trim_prefix(root).to_string_lossy().into_owned()
}

/// Returns a digest of the repository and of the path of `directory` in it. The digest is the same
/// in every clone, and is stored in the inventory's name.
fn compute_location_digest(checkout: &Checkout, directory: &Path) -> String {
    let repository = match checkout.list_remote_urls().first() {
        Some(url) => compute_repository_key(url),
        None => checkout.root.display().to_string(),
    };
    text::compute_stable_digest(&format!(
        "{repository} {}",
        format_relative_path(directory, &checkout.root)
    ))
}

impl ResolvedTarget {
    /// Returns the store of a directory's inventory, or `None` if the target is not a directory.
    pub(super) fn create_directory_status_store(
        &self,
        local_cluster: &Arc<Cluster>,
    ) -> Option<StatusStore> {
        let TargetOrigin::Directory { inventory_name } = &self.origin else {
            return None;
        };
        Some(StatusStore::ConfigMap {
            client: local_cluster.create_client(None),
            namespace: self.application.namespace()?,
            name: inventory_name.clone(),
        })
    }

    /// Returns a context with the user's own credentials, and the notifier that requests a
    /// reconciliation.
    pub(super) async fn build_context(
        &self,
        local_cluster: &Arc<Cluster>,
    ) -> Result<(Arc<ApplicationContext>, Arc<Notify>), keymount_gitops::Error> {
        let origin = match &self.origin {
            TargetOrigin::Directory { inventory_name } => {
                ApplicationOrigin::Directory(inventory_name)
            }
            TargetOrigin::File { .. } => ApplicationOrigin::File,
            TargetOrigin::Cluster => ApplicationOrigin::Cluster,
        };
        let access = SourceAccess::for_local_user();
        ApplicationContext::for_user(
            &self.application,
            origin,
            self.sources.clone(),
            access,
            local_cluster,
        )
        .await
    }
}
