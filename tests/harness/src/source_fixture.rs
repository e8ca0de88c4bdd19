//! Calls `keymount_source` as the reconciler does.

use std::fs;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use keymount_api::source::ApplicationSource;
use keymount_source::{
    Capabilities, Error, Manifest, PreparedRender, RenderTarget, RepositoryCredentials,
    SourceAccess, SourceCache,
};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// A source cache with the access of one Application.
///
/// An `application` argument is the JSON of one source, or of a list of sources.
pub struct SourceFixture {
    /// The cache under test.
    pub sources: SourceCache,
    /// The permissions and credentials of the Application.
    pub access: SourceAccess,
    /// The directory that holds the cache's files.
    pub work_directory: TempDir,
}

impl Default for SourceFixture {
    fn default() -> Self {
        Self::new()
    }
}
impl SourceFixture {
    /// Returns an empty cache that allows every repository and has no credentials.
    pub fn new() -> Self {
        let work_directory = TempDir::new().unwrap();
        let access = SourceAccess {
            credentials: Arc::default(),
            require_sandbox: true,
            allow_local_urls: true,
            is_repository_allowed: Arc::new(|_| true),
        };
        Self {
            sources: SourceCache::new(work_directory.path()).unwrap(),
            access,
            work_directory,
        }
    }

    /// Each of `secrets` is the `stringData` of a Secret, with its type label in `secret-type`.
    /// Each of `trust_entries` is the name, key and value of a ConfigMap.
    pub fn set_credentials(&mut self, secrets: &[Value], trust_entries: &[[&str; 3]]) {
        let secrets: Vec<_> = secrets
            .iter()
            .enumerate()
            .map(|(index, fields)| build_repository_secret(&format!("s{index}"), fields))
            .collect();
        let config_maps = trust_entries
            .iter()
            .map(|[name, key, value]| json!({"metadata": {"name": name}, "data": {*key: value}}));
        let config_maps: Vec<ConfigMap> = serde_json::from_value(config_maps.collect()).unwrap();
        self.access.credentials = Arc::new(RepositoryCredentials::new(&secrets, &config_maps));
    }

    /// Resolves all `applications` concurrently.
    pub fn resolve_applications(
        &self,
        applications: &[Value],
        not_before: Instant,
    ) -> Vec<Result<PreparedRender, Error>> {
        let capabilities = Capabilities {
            version: "v1.33.7".into(),
            apis: vec!["lab.test/v1/Thing".into()],
        };
        let target = RenderTarget {
            name: "shop".into(),
            namespace: "store".into(),
            project: "default".into(),
            capabilities: Some(Arc::new(capabilities)),
        };
        let resolve_application = async |application: &Value| {
            let sources = if application.is_array() {
                application.clone()
            } else {
                json!([application])
            };
            let sources: Vec<ApplicationSource> = serde_json::from_value(sources).unwrap();
            self.sources
                .resolve_sources(&sources, target.clone(), &self.access, not_before)
                .await
        };
        RUNTIME.block_on(futures::future::join_all(
            applications.iter().map(resolve_application),
        ))
    }

    /// Resolves `application` without reusing a response from a remote.
    pub fn resolve_application(&self, application: &Value) -> Result<PreparedRender, Error> {
        self.resolve_applications(std::slice::from_ref(application), Instant::now())
            .remove(0)
    }

    /// Returns the digest of everything that a render of `application` reads.
    #[track_caller]
    pub fn get_fingerprint(&self, application: &Value) -> String {
        self.resolve_application(application)
            .unwrap()
            .fingerprint()
            .to_owned()
    }

    /// Resolves and renders one Application.
    pub fn render_application(&self, application: &Value) -> Result<Vec<Manifest>, Error> {
        render_prepared(&self.resolve_application(application)?)
    }

    /// Returns the names of the objects that `application` renders.
    #[track_caller]
    pub fn render_names(&self, application: &Value) -> Vec<String> {
        list_names(&self.render_application(application).unwrap())
    }

    /// Asserts that rendering fails with a message that contains all `expected_parts`, and does not
    /// contain "canary", which marks the values that must not be disclosed.
    #[track_caller]
    pub fn assert_rejected(&self, application: &Value, expected_parts: &[&str]) {
        let message = self
            .render_application(application)
            .unwrap_err()
            .to_string();
        for part in expected_parts {
            assert!(message.contains(part), "{part:?} is not in: {message}");
        }
        assert!(!message.contains("canary"), "{message}");
    }
}

fn build_repository_secret(name: &str, fields: &Value) -> Secret {
    let secret_type = fields["secret-type"].as_str().unwrap_or("repository");
    let metadata = json!({"name": name, "labels": {"argocd.argoproj.io/secret-type": secret_type}});
    let data = fields
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, value)| (key.clone(), ByteString(value.as_str().unwrap().into())));
    Secret {
        metadata: serde_json::from_value(metadata).unwrap(),
        data: Some(data.collect()),
        ..Secret::default()
    }
}

/// Renders sources whose revisions are already resolved.
pub fn render_prepared(prepared: &PreparedRender) -> Result<Vec<Manifest>, Error> {
    RUNTIME.block_on(prepared.render_manifests())
}

/// Returns the `metadata.name` of each manifest.
pub fn list_names(manifests: &[Manifest]) -> Vec<String> {
    manifests
        .iter()
        .map(|manifest| {
            manifest.object["metadata"]["name"]
                .as_str()
                .unwrap()
                .to_owned()
        })
        .collect()
}

/// Returns the YAML of an empty ConfigMap.
pub fn format_config_map(name: &str) -> String {
    format!("apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {name}\n")
}

/// Writes each path and content below `root`. The content `-> target` creates a symbolic link.
pub fn write_files(root: &Path, files: &[(&str, &str)]) {
    for (relative_path, content) in files {
        let path = root.join(relative_path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let _ = fs::remove_file(&path);
        match content.strip_prefix("-> ") {
            Some(target) => std::os::unix::fs::symlink(target, path).unwrap(),
            None => fs::write(path, content).unwrap(),
        }
    }
}
