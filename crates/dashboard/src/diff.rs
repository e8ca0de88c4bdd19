//! Computes the changes that a sync would make.
//!
//! The user's own credentials fetch and render sources that the Application's author chose. A diff
//! therefore runs only on request, and restricts those sources more than `keymount diff` does.

use std::sync::Arc;
use std::time::Duration;

use keymount_api::application::Application;
use keymount_api::application_status::{GuardFinding, ResourceKey};
use keymount_gitops::{ApplicationContext, ApplicationOrigin, ChangeAction, Cluster, preview_sync};
use keymount_source::{SourceAccess, SourceCache};

const DIFF_TIMEOUT: Duration = Duration::from_secs(120);

/// The result of comparing an Application's source with the cluster.
pub(crate) struct ApplicationDiff {
    pub(crate) resources: Vec<ResourceDiff>,
    pub(crate) findings: Vec<GuardFinding>,
}

/// The change to one resource.
pub(crate) struct ResourceDiff {
    pub(crate) action: ChangeAction,
    pub(crate) key: ResourceKey,
    pub(crate) unified_diff: String,
}

/// The reason that there is no diff.
#[derive(Debug, thiserror::Error)]
pub(crate) enum DiffError {
    #[error("the controller rejects this Application, so nothing is fetched for it: {message}")]
    InvalidSpec { message: String },
    #[error(
        "it took longer than {DIFF_TIMEOUT:?}; is git or ssh prompting for input in the terminal?"
    )]
    TimedOut,
    #[error(transparent)]
    Preview(#[from] keymount_gitops::Error),
}

pub(crate) async fn compute_diff(
    application: &Application,
    client: &kube::Client,
) -> Result<ApplicationDiff, DiffError> {
    let mut conditions = application.status.iter_problem_conditions();
    if let Some(condition) = conditions.find(|condition| condition.r#type == "InvalidSpecError") {
        return Err(DiffError::InvalidSpec {
            message: condition.message.clone(),
        });
    }
    match tokio::time::timeout(DIFF_TIMEOUT, render_and_compare(application, client)).await {
        Ok(result) => Ok(result?),
        Err(_) => Err(DiffError::TimedOut),
    }
}

async fn render_and_compare(
    application: &Application,
    client: &kube::Client,
) -> Result<ApplicationDiff, keymount_gitops::Error> {
    let sources = Arc::new(SourceCache::new(&std::env::temp_dir())?);
    // A local URL would be a path on the user's machine, and a chart without a sandbox could read
    // any file.
    let access = SourceAccess {
        allow_local_urls: false,
        require_sandbox: true,
        ..SourceAccess::for_local_user()
    };
    let local_cluster = Arc::new(Cluster::local(client.clone()));
    let (context, _) = ApplicationContext::for_user(
        application,
        ApplicationOrigin::Cluster,
        sources,
        access,
        &local_cluster,
    )
    .await?;

    let (changes, findings) = preview_sync(&context, &application.status).await?;
    let mut resources = Vec::with_capacity(changes.len());
    for change in changes {
        let unified_diff = change.format_unified_diff()?;
        resources.push(ResourceDiff {
            action: change.action(),
            key: change.key,
            unified_diff,
        });
    }
    Ok(ApplicationDiff {
        resources,
        findings,
    })
}
