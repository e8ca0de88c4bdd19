//! Renders one Application, chart or kustomization from the working tree.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use keymount_api::source::{ApplicationSource, TemplateResourceRef};
use keymount_guard::{
    LocatedManifest, ManifestOrigin, OwningApplication, RenderMethod, Rule, Severity,
};
use keymount_source::{Error, Manifest, PreparedRender, RenderTarget, SourceAccess, SourceCache};

use super::ManifestResult;
use super::finding::LocatedFinding;

/// Renders from working trees, and downloads nothing.
pub(super) struct OfflineRenderer {
    source_cache: SourceCache,
    /// A synthetic `repoURL` for the root of each working tree.
    repo_urls: HashMap<PathBuf, String>,
}

/// An Application, a chart or a kustomization to render.
pub(super) struct RenderRequest {
    /// The directory that the paths in `sources` are relative to.
    pub(super) root: PathBuf,
    pub(super) sources: Vec<ApplicationSource>,
    pub(super) target: RenderTarget,
    /// `None` for a chart or a kustomization that is rendered standalone.
    pub(super) application: Option<OwningApplication>,
    pub(super) resource_refs: Vec<TemplateResourceRef>,
    /// The file of the Application, the `Chart.yaml` or the kustomization. A failure that names no
    /// file is reported here.
    pub(super) file: PathBuf,
    /// The line in `file`, or 0 for the whole file.
    pub(super) line: usize,
}

/// A request whose input files have been listed.
pub(super) struct ResolvedRequest {
    pub(super) request: RenderRequest,
    input_files: Vec<PathBuf>,
    prepared: Result<PreparedRender, Error>,
}

impl OfflineRenderer {
    pub(super) fn new() -> Result<Self, Error> {
        let source_cache = SourceCache::new(&std::env::temp_dir())?.into_offline();
        Ok(Self {
            source_cache,
            repo_urls: HashMap::new(),
        })
    }

    /// Returns the `repoURL` with which a source refers to the working tree at `root`.
    pub(super) fn register_checkout(&mut self, root: &Path) -> String {
        if let Some(url) = self.repo_urls.get(root) {
            return url.clone();
        }
        let url = format!("https://local.invalid/{}", self.repo_urls.len());
        self.source_cache.use_checkout(&url, root);
        self.repo_urls.insert(root.into(), url.clone());
        url
    }

    pub(super) async fn resolve_request(&self, request: RenderRequest) -> ResolvedRequest {
        let access = SourceAccess::for_local_user();
        let prepared = self
            .source_cache
            .resolve_sources(
                &request.sources,
                request.target.clone(),
                &access,
                Instant::now(),
            )
            .await;
        let input_files = match &prepared {
            Ok(prepared) => prepared
                .input_files()
                .map(|file| request.root.join(file))
                .collect(),
            Err(_) => Vec::new(),
        };
        ResolvedRequest {
            request,
            input_files,
            prepared,
        }
    }
}

impl ResolvedRequest {
    /// Returns the files that a kustomization refers to, which may be incomplete manifests.
    pub(super) fn list_kustomize_fragments(&self) -> Vec<PathBuf> {
        match &self.prepared {
            Ok(prepared) if prepared.uses_kustomize() => self
                .request
                .resolve_other_files(prepared.iter_named_files()),
            _ => Vec::new(),
        }
    }

    /// Returns the kustomizations and `Chart.yaml` files that need no standalone render because
    /// this render includes them. The dependency of a standalone chart still needs one.
    pub(super) fn list_included_roots(&self) -> Vec<PathBuf> {
        match &self.prepared {
            Ok(prepared) if self.request.application.is_some() || prepared.uses_kustomize() => self
                .request
                .resolve_other_files(prepared.iter_rendered_root_files()),
            _ => Vec::new(),
        }
    }

    pub(super) async fn render_manifests(self) -> ManifestResult {
        let Self {
            request,
            input_files,
            prepared,
        } = self;
        let uses_helm = prepared.as_ref().is_ok_and(PreparedRender::uses_helm);
        let is_tool_missing = prepared
            .as_ref()
            .is_ok_and(|prepared| prepared.check_tools_installed().is_err());
        let error = match render_with_placeholders(prepared, &request.resource_refs).await {
            Ok(manifests) => return Ok(request.locate_manifests(manifests, input_files)),
            Err(error) => error,
        };

        let (rule, severity) = if is_tool_missing {
            // A machine without a renderer must not pass every check.
            (Rule::Unchecked, Severity::Error)
        } else if !request.is_conclusive_failure(&error, uses_helm) {
            (Rule::Unchecked, Severity::Warning)
        } else if matches!(error, Error::Unsupported(_) | Error::Spec(_)) {
            (Rule::Refused, Severity::Error)
        } else {
            (Rule::Unreadable, Severity::Error)
        };
        Err(Box::new(request.locate_error(&error, rule, severity)))
    }
}

async fn render_with_placeholders(
    prepared: Result<PreparedRender, Error>,
    resource_refs: &[TemplateResourceRef],
) -> Result<Vec<Manifest>, Error> {
    let mut prepared = prepared?;
    prepared.load_placeholder_values(resource_refs)?;
    prepared.render_manifests().await
}

impl RenderRequest {
    /// Returns the absolute paths of `files`, without the file of this request.
    fn resolve_other_files<'a>(&self, files: impl Iterator<Item = &'a String>) -> Vec<PathBuf> {
        files
            .map(|file| self.root.join(file))
            .filter(|file| *file != self.file)
            .collect()
    }

    /// Returns whether a deployment would fail with `error` too.
    fn is_conclusive_failure(&self, error: &Error, uses_helm: bool) -> bool {
        let needs_cluster_values = !self.resource_refs.is_empty()
            || self
                .sources
                .iter()
                .any(|source| !source.helm.values_from.is_empty());
        if needs_cluster_values {
            return false;
        }
        match error {
            Error::Remote { .. } => false,
            // Without an Application, the directory may be meant for another tool.
            Error::Unsupported(_) => self.application.is_some(),
            // A standalone chart may need values that only its user has.
            _ => self.application.is_some() || !uses_helm,
        }
    }

    fn locate_error(&self, error: &Error, rule: Rule, severity: Severity) -> LocatedFinding {
        if let Error::File { file, line, reason } = error {
            let path = self.root.join(file);
            if path.is_file() {
                return LocatedFinding::from_location(
                    rule,
                    severity,
                    &path,
                    *line,
                    reason.to_string(),
                );
            }
        }
        let message = format!("does not render, so it is not checked: {error}");
        LocatedFinding::from_location(rule, severity, &self.file, self.line, message)
    }

    fn locate_manifests(
        self,
        manifests: Vec<Manifest>,
        input_files: Vec<PathBuf>,
    ) -> Vec<LocatedManifest> {
        // Only the output of Helm and Kustomize has no line numbers.
        let is_plain = manifests.iter().all(|manifest| manifest.line > 0);
        let method = if is_plain {
            RenderMethod::Plain
        } else {
            RenderMethod::Rendered
        };
        let origin = Arc::new(ManifestOrigin {
            method,
            application: self.application,
            input_files,
        });
        manifests
            .into_iter()
            .map(|manifest| LocatedManifest {
                file: self.root.join(&*manifest.file).into(),
                object: manifest.object,
                line: manifest.line,
                origin: origin.clone(),
            })
            .collect()
    }
}
