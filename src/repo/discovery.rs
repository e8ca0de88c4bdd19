//! Decides what to render: each Application whose sources are in the working tree, and each chart
//! or kustomization that no other render includes.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::join_all;
use keymount_api::application::IN_CLUSTER_SERVER;
use keymount_api::source::ApplicationSource;
use keymount_gitops::{ValidatedSpec, build_render_target};
use keymount_guard::{
    LocatedManifest, ManifestOrigin, OwningApplication, RenderMethod, Rule, Severity,
    WAIVE_ANNOTATION, Waivers,
};
use keymount_source::{Checkout, KUSTOMIZATION_FILE_NAMES, RenderTarget, compute_repository_key};
use serde_json::Value;

use super::finding::LocatedFinding;
use super::render::{OfflineRenderer, RenderRequest, ResolvedRequest};
use super::source_location::scan_kustomization;
use super::{Error, WorkingTree};

/// An Application that deploys a different copy of itself in each render has unbounded descendants.
/// So only [`MAX_DEEP_APPLICATIONS`] may have more ancestors than this.
const MAX_UNCOUNTED_DEPTH: usize = 6;
const MAX_DEEP_APPLICATIONS: usize = 50;

/// Adds the rendered manifests to `tree`, which has the manifests of plain files.
/// `render_directories` are the directories of its charts and kustomizations.
pub(super) async fn add_rendered_manifests(
    tree: &mut WorkingTree,
    render_directories: &[PathBuf],
) -> Result<(), Error> {
    let mut discovery = RenderDiscovery::new()?;

    // Resolving comes first, because a file that a kustomization includes is not a complete
    // Application, and must not be rendered as one.
    let mut requests = Vec::new();
    for root_file in render_directories
        .iter()
        .flat_map(|directory| find_root_files(directory))
    {
        requests.extend(discovery.build_standalone_request(root_file));
    }
    let standalone_requests = discovery.resolve_requests(requests).await;
    mark_fragments(&mut tree.entries, &discovery.fragment_files);

    discovery.render_applications(&tree.entries).await;
    discovery.render_standalone(standalone_requests).await;

    let RenderDiscovery {
        fragment_files,
        rendered,
        ..
    } = discovery;
    mark_fragments(&mut tree.entries, &fragment_files);
    // The render of a file replaces its plain manifests.
    let rendered_files: HashSet<_> = rendered
        .entries
        .iter()
        .map(|manifest| &manifest.file)
        .collect();
    tree.entries
        .retain(|manifest| !rendered_files.contains(&manifest.file));
    tree.entries.extend(rendered.entries);
    tree.problems.extend(rendered.problems);
    tree.external_application_count = rendered.external_application_count;
    Ok(())
}

/// Returns the kustomization and the `Chart.yaml` in `directory`, as far as they exist.
fn find_root_files(directory: &Path) -> Vec<PathBuf> {
    let find_first = |names: &[&str]| {
        names
            .iter()
            .map(|name| directory.join(name))
            .find(|file| file.is_file())
    };
    [
        find_first(&KUSTOMIZATION_FILE_NAMES),
        find_first(&["Chart.yaml"]),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn mark_fragments(manifests: &mut [LocatedManifest], fragment_files: &HashSet<PathBuf>) {
    let origin = Arc::new(ManifestOrigin {
        method: RenderMethod::Fragment,
        ..ManifestOrigin::default()
    });
    for manifest in manifests {
        if fragment_files.contains(&*manifest.file) {
            manifest.origin = origin.clone();
        }
    }
}

/// The state of rendering one working tree.
struct RenderDiscovery {
    renderer: OfflineRenderer,
    /// The repository keys of the remotes, by the root of the working tree.
    remote_keys: HashMap<PathBuf, Vec<String>>,
    /// The name and spec of each visited Application, since one may deploy itself.
    visited_applications: HashSet<String>,
    /// The `Chart.yaml` files and kustomizations that another render includes.
    included_roots: HashSet<PathBuf>,
    /// The files that kustomizations refer to.
    fragment_files: HashSet<PathBuf>,
    /// The results of the renders so far.
    rendered: WorkingTree,
}

impl RenderDiscovery {
    fn new() -> Result<Self, Error> {
        Ok(Self {
            renderer: OfflineRenderer::new()?,
            remote_keys: HashMap::new(),
            visited_applications: HashSet::new(),
            included_roots: HashSet::new(),
            fragment_files: HashSet::new(),
            rendered: WorkingTree::default(),
        })
    }

    async fn resolve_requests(&mut self, requests: Vec<RenderRequest>) -> Vec<ResolvedRequest> {
        let resolutions = requests
            .into_iter()
            .map(|request| self.renderer.resolve_request(request));
        let resolved_requests = join_all(resolutions).await;
        for resolved in &resolved_requests {
            self.included_roots.extend(resolved.list_included_roots());
            self.fragment_files
                .extend(resolved.list_kustomize_fragments());
        }
        resolved_requests
    }

    /// Renders the charts and kustomizations that nothing includes, and the Applications in them.
    async fn render_standalone(&mut self, mut requests: Vec<ResolvedRequest>) {
        requests.retain(|resolved| !self.included_roots.contains(&resolved.request.file));
        let root_files: Vec<_> = requests
            .iter()
            .map(|resolved| resolved.request.file.clone())
            .collect();
        let results = join_all(requests.into_iter().map(ResolvedRequest::render_manifests)).await;
        for manifests in results.iter().flatten() {
            self.render_applications(manifests).await;
        }

        for (root_file, result) in root_files.into_iter().zip(results) {
            // An Application from one of these renders may deploy another of them, with the values
            // that it needs. That render replaces the standalone one.
            if self.included_roots.contains(&root_file) {
                continue;
            }
            if result.is_err() && !root_file.ends_with("Chart.yaml") {
                self.rendered
                    .problems
                    .extend(scan_kustomization(&root_file));
            }
            self.rendered.add_result(result);
        }
    }

    /// Renders the Applications among `manifests`, and their descendants, breadth first.
    async fn render_applications(&mut self, manifests: &[LocatedManifest]) {
        let mut requests = self.build_application_requests(manifests);
        let mut depth = 0;
        let mut deep_application_count = 0;
        while let Some(first_request) = requests.first() {
            if depth > MAX_UNCOUNTED_DEPTH {
                deep_application_count += requests.len();
            }
            if deep_application_count > MAX_DEEP_APPLICATIONS {
                self.rendered
                    .problems
                    .push(build_depth_limit_finding(first_request));
                return;
            }
            let resolved_requests = self.resolve_requests(std::mem::take(&mut requests)).await;
            for result in join_all(
                resolved_requests
                    .into_iter()
                    .map(ResolvedRequest::render_manifests),
            )
            .await
            {
                if let Ok(manifests) = &result {
                    requests.extend(self.build_application_requests(manifests));
                }
                self.rendered.add_result(result);
            }
            depth += 1;
        }
    }

    /// Returns a request for a kustomization, or for a chart with its default values. Returns
    /// `None` for a component or a library chart, which cannot be rendered standalone.
    fn build_standalone_request(&mut self, root_file: PathBuf) -> Option<RenderRequest> {
        let directory = root_file.parent()?;
        let config = read_config(&root_file).unwrap_or_default();
        if config["kind"] == "Component" || config["type"] == "library" {
            return None;
        }
        let root = Checkout::from_path(directory).root;
        let mut source = ApplicationSource {
            repo_url: self.renderer.register_checkout(&root),
            path: format!("./{}", directory.trim_prefix(&root).display()),
            ..ApplicationSource::default()
        };
        let name = config["name"]
            .as_str()
            .unwrap_or("release")
            .to_lowercase()
            .replace('_', "-");
        if root_file.ends_with("Chart.yaml") {
            // A Helm option selects the chart, even if a kustomization is in the same directory.
            source.helm.release_name.clone_from(&name);
        }
        Some(RenderRequest {
            root,
            sources: vec![source],
            target: RenderTarget {
                name,
                ..RenderTarget::default()
            },
            application: None,
            resource_refs: Vec::new(),
            file: root_file,
            line: 0,
        })
    }

    fn build_application_requests(&mut self, manifests: &[LocatedManifest]) -> Vec<RenderRequest> {
        let mut requests = Vec::new();
        for manifest in manifests {
            if manifest.is_application() && manifest.is_complete() {
                requests.extend(self.build_application_request(manifest));
            }
        }
        requests
    }

    /// Returns `None` for an Application that is already visited, invalid or external.
    fn build_application_request(
        &mut self,
        application: &LocatedManifest,
    ) -> Option<RenderRequest> {
        let raw_spec = &application.object["spec"];
        if !self
            .visited_applications
            .insert(format!("{} {raw_spec}", application.name()))
        {
            return None;
        }
        let mut spec = match ValidatedSpec::parse(raw_spec) {
            Ok(spec) => spec,
            Err(error) => {
                let LocatedManifest { file, line, .. } = application;
                let finding = LocatedFinding::from_location(
                    Rule::Refused,
                    Severity::Error,
                    file,
                    *line,
                    error.to_string(),
                );
                self.rendered
                    .problems
                    .push(finding.with_manifest(application));
                return None;
            }
        };
        let Some(root) = self.find_local_root(&spec.sources, &application.file) else {
            self.rendered.external_application_count += 1;
            return None;
        };
        let repo_url = self.renderer.register_checkout(&root);
        for source in &mut spec.sources {
            source.repo_url.clone_from(&repo_url);
        }
        Some(RenderRequest {
            root,
            application: Some(describe_application(application, &spec)?),
            target: build_render_target(application.name(), &spec, None),
            sources: spec.sources,
            resource_refs: spec.raw.template_resource_refs,
            file: application.file.to_path_buf(),
            line: application.line,
        })
    }

    /// Returns the root of the first source, if all `sources` are in the working tree of `file`.
    fn find_local_root(&mut self, sources: &[ApplicationSource], file: &Path) -> Option<PathBuf> {
        let mut first_root = None;
        for source in sources {
            let root = self.find_source_root(source, file)?;
            first_root.get_or_insert(root);
        }
        first_root
    }

    /// Returns the repository root of `source`, if that is the working tree of `file`.
    fn find_source_root(&mut self, source: &ApplicationSource, file: &Path) -> Option<PathBuf> {
        if !source.chart.is_empty() {
            return None;
        }
        let checkout = Checkout::from_path(file);
        let remote_keys = self
            .remote_keys
            .entry(checkout.root.clone())
            .or_insert_with(|| {
                checkout
                    .list_remote_urls()
                    .iter()
                    .map(|url| compute_repository_key(url))
                    .collect()
            });
        if remote_keys.is_empty() {
            return infer_root_from_path(source, file, checkout.root);
        }

        let source_key = compute_repository_key(&source.repo_url);
        // A fork or a mirror has another URL, but the same repository name and the same paths.
        let has_same_name = remote_keys
            .iter()
            .any(|key| key.rsplit('/').next() == source_key.rsplit('/').next());
        let is_local = remote_keys.contains(&source_key)
            || (has_same_name && checkout.root.join(&source.path).is_dir());
        is_local.then_some(checkout.root)
    }
}

/// For a working tree without remotes, returns the nearest ancestor of `file` that contains the
/// path of `source`.
fn infer_root_from_path(
    source: &ApplicationSource,
    file: &Path,
    checkout_root: PathBuf,
) -> Option<PathBuf> {
    let has_specific_path =
        !source.path.trim_matches(['.', '/']).is_empty() && Path::new(&source.path).is_relative();
    if !has_specific_path {
        // A source that only supplies value files has no path to compare.
        return if source.r#ref.is_empty() {
            None
        } else {
            Some(checkout_root)
        };
    }
    file.ancestors()
        .filter(|ancestor| ancestor.starts_with(&checkout_root) && ancestor.parent().is_some())
        .find(|ancestor| ancestor.join(&source.path).is_dir())
        .map(Path::to_owned)
}

fn describe_application(
    application: &LocatedManifest,
    spec: &ValidatedSpec,
) -> Option<OwningApplication> {
    let destination = &spec.raw.destination;
    let cluster = format!(
        "{}{}",
        destination.server.trim_end_matches('/'),
        destination.name
    );
    let own_directory = application.file.parent()?;
    let root_directory = match &application.origin.application {
        Some(parent) => &parent.root_directory,
        None => own_directory,
    };
    Some(OwningApplication {
        name: application.name().into(),
        file: application.file.clone(),
        root_directory: root_directory.into(),
        cluster: if cluster == "in-cluster" {
            IN_CLUSTER_SERVER.into()
        } else {
            cluster
        },
        namespace: destination.namespace.clone(),
        priority: spec.raw.priority,
        waivers: Waivers::from_application_annotation(application.get_annotation(WAIVE_ANNOTATION)),
    })
}

fn read_config(path: &Path) -> Option<Value> {
    let bytes = keymount_source::read_file(path).ok()?;
    keymount_source::parse_first_document(&bytes).ok()
}

fn build_depth_limit_finding(request: &RenderRequest) -> LocatedFinding {
    let message = format!(
        "is not followed: over {MAX_DEEP_APPLICATIONS} Applications have more than {MAX_UNCOUNTED_DEPTH} ancestors. \
         Does one deploy itself, and differ in each render?"
    );
    LocatedFinding::from_location(
        Rule::Unchecked,
        Severity::Error,
        &request.file,
        request.line,
        message,
    )
}
