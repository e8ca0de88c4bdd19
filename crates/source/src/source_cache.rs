//! Resolves the sources of an Application to pinned revisions, through shared caches.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use keymount_api::source::ApplicationSource;
use keymount_common::text;

use crate::access::SourceAccess;
use crate::cache::IdleCache;
use crate::charts::{ChartReference, ChartRepository, ResolvedChart};
use crate::credentials::RemoteRepository;
use crate::error::{Error, RemoteError, SpecError};
use crate::git::GitRepository;
use crate::helm::ReferencedTrees;
use crate::prepared_render::{PreparedRender, PreparedSource};
use crate::renderer::RenderContext;
use crate::repository_url::{RepositoryUrl, compute_repository_key, is_local_source};
use crate::resources::{RenderResources, run_blocking};
use crate::source_plan::{SourcePlan, validate_source};
use crate::target::RenderTarget;
use crate::tree::FileTree;

/// The revision that is reported for a working tree.
const LOCAL_REVISION: &str = "local";

/// The repository and chart caches of all Applications.
///
/// The cached files are removed once this value and every [`PreparedRender`] are dropped.
pub struct SourceCache {
    resources: Arc<RenderResources>,
    git_repositories: IdleCache<RemoteRepository, GitRepository>,
    chart_repositories: IdleCache<RemoteRepository, ChartRepository>,
    /// The roots of working trees, by repository key.
    checkouts: HashMap<String, Arc<Path>>,
    is_offline: bool,
}

/// A source whose `targetRevision` has been resolved.
struct PinnedSource {
    source: ApplicationSource,
    /// `None` for a packaged chart.
    tree: Option<FileTree>,
    /// A commit SHA, a chart version or [`LOCAL_REVISION`].
    revision: String,
}

impl SourceCache {
    /// Creates empty caches below `work_directory`, which several processes may share.
    pub fn new(work_directory: &Path) -> Result<Self, Error> {
        Ok(Self {
            resources: Arc::new(RenderResources::new(work_directory)?),
            git_repositories: IdleCache::default(),
            chart_repositories: IdleCache::default(),
            checkouts: HashMap::new(),
            is_offline: false,
        })
    }

    /// Disables chart downloads.
    pub fn into_offline(self) -> Self {
        Self {
            is_offline: true,
            ..self
        }
    }

    /// Serves every revision of `repo_url` from the working tree at `root`, as it is on disk.
    pub fn use_checkout(&mut self, repo_url: &str, root: &Path) {
        self.checkouts
            .insert(compute_repository_key(repo_url), root.into());
    }

    /// Pins the revision of each source and lists its input files.
    ///
    /// A cached response from a remote is reused if its request started at or after `not_before`.
    pub async fn resolve_sources(
        &self,
        sources: &[ApplicationSource],
        target: RenderTarget,
        access: &SourceAccess,
        not_before: Instant,
    ) -> Result<PreparedRender, Error> {
        if sources.is_empty() {
            return Err(SpecError::NoSource.into());
        }
        let mut pinned_sources = Vec::new();
        let mut referenced_trees = ReferencedTrees::new();
        for source in sources {
            let pinned = self.resolve_revision(source, access, not_before).await?;
            if !source.r#ref.is_empty()
                && let Some(tree) = &pinned.tree
            {
                let previous = referenced_trees.insert(source.r#ref.clone(), tree.clone());
                if previous.is_some() {
                    return Err(SpecError::DuplicateRef(source.r#ref.clone()).into());
                }
            }
            pinned_sources.push(pinned);
        }
        let revisions = pinned_sources
            .iter()
            .map(|pinned| pinned.revision.clone())
            .collect();

        let target = Arc::new(target);
        let plans = self
            .plan_sources(pinned_sources, target.clone(), referenced_trees)
            .await?;

        let mut prepared_sources = Vec::new();
        for plan in plans {
            let mut charts = Vec::new();
            for download in &plan.chart_downloads {
                charts.push(
                    self.resolve_chart(&download.chart, access, not_before)
                        .await?,
                );
            }
            prepared_sources.push(PreparedSource {
                plan: Arc::new(plan),
                charts,
            });
        }
        let context = RenderContext {
            resources: self.resources.clone(),
            target,
            require_sandbox: access.require_sandbox,
        };
        Ok(PreparedRender::new(revisions, prepared_sources, context))
    }

    async fn plan_sources(
        &self,
        pinned_sources: Vec<PinnedSource>,
        target: Arc<RenderTarget>,
        referenced_trees: ReferencedTrees,
    ) -> Result<Vec<SourcePlan>, Error> {
        let _permit = self.resources.parser_permits.acquire().await;
        run_blocking(move || {
            let mut plans = Vec::new();
            for PinnedSource {
                source,
                tree,
                revision,
            } in pinned_sources
            {
                let has_absolute_paths = tree.as_ref().is_some_and(FileTree::is_file_system_root);
                match SourcePlan::new(source, tree, &revision, &target, &referenced_trees) {
                    Ok(plan) => plans.push(plan),
                    Err(error) if has_absolute_paths => return Err(error.with_absolute_path()),
                    Err(error) => return Err(error),
                }
            }
            Ok(plans)
        })
        .await
    }

    async fn resolve_revision(
        &self,
        source: &ApplicationSource,
        access: &SourceAccess,
        not_before: Instant,
    ) -> Result<PinnedSource, Error> {
        validate_source(source)?;
        let repo_url = source.repo_url.trim();
        let target_revision = source.target_revision.trim();
        // A working tree can stand for a URL that does not parse, so the error is returned later.
        let parsed_url = RepositoryUrl::from_source(source);
        if !(access.is_repository_allowed)(repo_url) {
            return Err(parsed_url?.build_error(RemoteError::NotInSourceRepos));
        }

        let (tree, revision) = if !source.chart.is_empty() {
            let reference = ChartReference {
                repository: parsed_url?.original,
                name: source.chart.clone(),
                version: target_revision.to_owned(),
            };
            let chart = self.resolve_chart(&reference, access, not_before).await?;
            (None, chart.version)
        } else if let Some(root) = self.find_checkout(repo_url) {
            (
                Some(FileTree::Disk(root.clone())),
                LOCAL_REVISION.to_owned(),
            )
        } else {
            let url = parsed_url?;
            if !access.allow_local_urls && is_local_source(source) {
                return Err(SpecError::LocalRepository.into());
            }
            let remote = access.credentials.authenticate_remote(url)?;
            let repository = self.git_repositories.get_or_try_insert(&remote, || {
                GitRepository::new(remote.clone(), self.resources.clone())
            })?;
            let commit = repository
                .resolve_commit(target_revision, not_before)
                .await?;
            let sha = commit.sha.clone();
            (Some(FileTree::Git(commit)), sha)
        };
        Ok(PinnedSource {
            source: source.clone(),
            tree,
            revision,
        })
    }

    fn find_checkout(&self, repo_url: &str) -> Option<&Arc<Path>> {
        // The controller has no checkouts, and skips computing the key.
        if self.checkouts.is_empty() {
            return None;
        }
        self.checkouts.get(&compute_repository_key(repo_url))
    }

    async fn resolve_chart(
        &self,
        reference: &ChartReference,
        access: &SourceAccess,
        not_before: Instant,
    ) -> Result<ResolvedChart, Error> {
        let name = &reference.name;
        let is_valid_name = name
            .split('/')
            .all(|segment| keymount_api::is_valid_name(&segment.replace('_', "-")));
        if !is_valid_name {
            return Err(SpecError::InvalidChartName(text::truncate_bytes(name, 100).into()).into());
        }
        if self.is_offline {
            return Err(Error::Remote {
                url: format!("the chart {name}"),
                reason: RemoteError::Offline,
            });
        }
        let remote = select_chart_remote(reference, access)?;
        let repository = self.chart_repositories.get_or_insert(&remote, || {
            ChartRepository::new(remote.clone(), self.resources.clone())
        });
        repository.resolve_chart(reference, not_before).await
    }
}

/// Returns the repository of a chart, with the credentials that may be sent to it.
fn select_chart_remote(
    reference: &ChartReference,
    access: &SourceAccess,
) -> Result<RemoteRepository, Error> {
    let ChartReference {
        repository, name, ..
    } = reference;
    let alias = repository
        .strip_prefix('@')
        .or(repository.strip_prefix("alias:"));
    let repo_url = match alias {
        Some(alias) => access.credentials.find_url_by_alias(alias).ok_or_else(|| {
            SpecError::UnknownRepositoryAlias {
                alias: alias.into(),
                dependency: name.clone(),
            }
        })?,
        None => repository,
    };

    let mut url = RepositoryUrl::parse_chart_repository(repo_url)?;
    let is_registry = url.is_oci();
    if is_registry {
        // In a registry, each chart is a repository of its own.
        let chart_url = format!("{}/{name}", repo_url.trim_end_matches('/'));
        url = RepositoryUrl::parse_chart_repository(&chart_url)?;
    }

    // As in Argo CD, a dependency may come from a repository that the project does not allow, but
    // it is downloaded without credentials.
    let is_allowed = &access.is_repository_allowed;
    if is_allowed(repo_url) || (is_registry && is_allowed(repo_url.trim_start_matches("oci://"))) {
        access.credentials.authenticate_remote(url)
    } else {
        Ok(access.credentials.build_anonymous_remote(url))
    }
}
