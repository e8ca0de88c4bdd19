//! The page of one Application. It shows the spec's sources and destination, but not its Helm
//! values, which can be secret.

use std::time::SystemTime;

use http::StatusCode;
use keymount_api::application::{Application, GROUP, IN_CLUSTER_SERVER, REFRESH_ANNOTATION};
use keymount_api::application_status::{
    ApplicationStatus, GuardFinding, OperationPhase, OperationState, ResourceKey, ResourceStatus,
    Severity, SourceRevisions,
};
use keymount_api::source::ApplicationSource;
use keymount_gitops::{ApplicationId, ChangeAction, ValidatedSpec, find_parent_id};
use keymount_source::format_source_url;
use kube::ResourceExt;
use maud::{Markup, Render, html};

use super::components::{
    BadgeStyle, StatusBadge, render_empty_state, render_message, render_relative_time,
    render_revision_cell,
};
use super::{NavigationTab, Page, render_if_listed};
use crate::diff::{ApplicationDiff, DiffError};
use crate::watch_cache::WatchState;

/// The result of a button. It stays visible while the rest of the page is redrawn.
pub(crate) enum ActionResult {
    Failed { message: String },
    Diff(Result<ApplicationDiff, DiffError>),
}

/// Returns the relative URL of an Application's page. The arguments are percent-encoded, because
/// they can come from annotations and statuses with arbitrary content.
pub(crate) fn format_url(namespace: &str, name: &str) -> String {
    let encode_segment =
        |text: &str| url::form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
    format!(
        "apps/{}/{}",
        encode_segment(namespace),
        encode_segment(name)
    )
}

/// Returns the destination namespace, and the destination cluster unless that is the local one.
pub(super) fn format_destination(application: &Application) -> String {
    let get_field = |name| {
        application.spec["destination"][name]
            .as_str()
            .unwrap_or_default()
    };
    let namespace = get_field("namespace");
    let server_url = match get_field("server") {
        server if server.trim_end_matches('/') == IN_CLUSTER_SERVER => None,
        server => url::Url::parse(server).ok(),
    };
    match server_url
        .as_ref()
        .and_then(url::Url::host_str)
        .unwrap_or(get_field("name"))
    {
        "" | "in-cluster" => namespace.into(),
        cluster => format!("{namespace} on {cluster}").trim_start().into(),
    }
}

pub(crate) fn render_page(
    state: &WatchState<Application>,
    namespace: &str,
    name: &str,
    result: Option<&ActionResult>,
    now: SystemTime,
) -> Page {
    let url = format_url(namespace, name);
    let application = state.get_object(namespace, name);
    let (mut status, overview) = render_if_listed(state, "Applications", || match &application {
        Some(application) => render_overview(application, now),
        None => render_empty_state(&format!(
            "There is no Application {namespace}/{name} that you can see."
        )),
    });
    if status.is_success() && application.is_none() {
        status = StatusCode::NOT_FOUND;
    }
    let body = html! {
        #heading.heading.live {
            h1 { (name) " " small { (namespace) } }
            @if let Some(application) = &application { (render_buttons(application, &url)) }
        }
        @if let Some(ActionResult::Failed { message }) = result {
            p.notice.bad role="alert" { b { "Nothing was done: " } (message) }
        }
        #overview.live { (overview) }
        @if let Some(ActionResult::Diff(diff)) = result {
            section #diff { h2 { "Diff" } (render_diff(diff)) }
        }
        #details.live {
            @if let Some(application) = &application { (render_details(&application.status, now)) }
        }
    };
    Page {
        status,
        tab: NavigationTab::Applications,
        title: name.into(),
        url,
        body,
    }
}

fn render_buttons(application: &Application, page_url: &str) -> Markup {
    let requires_pruning = application
        .status
        .resources
        .iter()
        .any(|resource| resource.requires_pruning);
    html! {
        form.actions method="post" {
            @if application.metadata.deletion_timestamp.is_some() {
                (StatusBadge::new(BadgeStyle::Warning, "Deleting"))
            }
            @if !application.operation.is_null() {
                (StatusBadge::new(BadgeStyle::InProgress, "Syncing"))
            }
            @if application.annotations().contains_key(REFRESH_ANNOTATION) {
                (StatusBadge::new(BadgeStyle::InProgress, "Refreshing"))
            }
            // This button is first, so that it never appears where the user is about to click
            // another.
            @if requires_pruning {
                button.danger formaction={ (page_url) "/prune" }
                    title="Also delete the resources that require pruning" { "Sync and prune" }
            }
            button formaction={ (page_url) "/diff" }
                title="Fetch the source with your own git credentials, and compare" { "Diff" }
            button formaction={ (page_url) "/refresh" }
                title="Make the controller fetch from git now" { "Refresh" }
            button.primary formaction={ (page_url) "/sync" }
                title="Apply the source, and prune nothing" { "Sync" }
        }
    }
}

fn render_overview(application: &Application, now: SystemTime) -> Markup {
    let status = &application.status;
    html! {
        (render_properties(application))
        (render_conditions(status, now))
        @if !status.findings.is_empty() {
            section { h2 { "Guard findings" } (render_findings(&status.findings)) }
        }
    }
}

fn render_properties(application: &Application) -> Markup {
    let status = &application.status;
    let revisions = &status.sync.revisions;
    let spec = ValidatedSpec::parse(&application.spec).ok();
    html! {
        dl.facts {
            (render_property("Sync", StatusBadge::from(status.sync.status)))
            (render_property("Health", StatusBadge::from(status.health.status)))
            (render_property("Revision", html! {
                span.code title=(revisions.as_slice().join(", ")) {
                    (revisions.abbreviate_revision())
                }
            }))
            (render_property("Destination", format_destination(application)))
            @if let Some(spec) = &spec {
                (render_property("Project", &spec.raw.project))
                (render_property("Sync policy", render_sync_policy(spec)))
            }
            @if let Some(parent) = find_parent_id(application) {
                (render_property("Parent", render_parent_link(&parent)))
            }
            @for source in spec.iter().flat_map(|spec| &spec.sources) { (render_source(source)) }
        }
    }
}

fn render_property(name: &str, value: impl Render) -> Markup {
    html! { div { dt { (name) } dd { (value) } } }
}

fn render_sync_policy(spec: &ValidatedSpec) -> Markup {
    html! {
        @if let Some(automated) = &spec.automated {
            "Automated"
            @if automated.prune { ", prune" }
            @if automated.self_heal { ", self-heal" }
        } @else {
            "Manual"
        }
    }
}

fn render_parent_link(parent: &ApplicationId) -> Markup {
    let (namespace, name) = parent.as_str().split_once('/').unwrap_or_default();
    html! { a href=(format_url(namespace, name)) { (parent.as_str()) } }
}

fn render_source(source: &ApplicationSource) -> Markup {
    html! {
        .wide {
            dt { "Source" }
            dd.code {
                (format_source_url(source).as_deref().unwrap_or("(not a valid URL)"))
                " " b { (source.path) (source.chart) }
                @if !source.target_revision.is_empty() {
                    span.dim { " at " } (source.target_revision)
                }
            }
        }
    }
}

fn render_conditions(status: &ApplicationStatus, now: SystemTime) -> Markup {
    let mut conditions: Vec<_> = status.iter_reportable_conditions().collect();
    if !status.findings.is_empty() {
        // The table of findings repeats the guard's conditions.
        conditions.retain(|condition| !condition.r#type.starts_with("Guard"));
    }
    if conditions.is_empty() {
        return html! {};
    }
    html! {
        section {
            h2 { "Conditions" }
            table.conditions { tbody {
                @for condition in conditions {
                    @let style = if condition.is_error() {
                        BadgeStyle::Error
                    } else {
                        BadgeStyle::Warning
                    };
                    tr {
                        td { span.state.(style.as_css_class()) { (condition.reason) } }
                        td.prose { (render_message(&condition.message)) }
                        td.dim { (render_relative_time(&condition.last_transition_time, now)) }
                    }
                }
            } }
        }
    }
}

fn render_findings(findings: &[GuardFinding]) -> Markup {
    html! {
        table.findings { tbody { @for finding in findings { (render_finding_row(finding)) } } }
    }
}

fn render_finding_row(finding: &GuardFinding) -> Markup {
    let badge = match finding.severity {
        Severity::Error => StatusBadge::new(BadgeStyle::Error, "Rejected"),
        Severity::Warning => StatusBadge::new(BadgeStyle::Warning, "Warning"),
    };
    let resource = ResourceKey::new("", &finding.kind, &finding.namespace, &finding.name);
    html! {
        tr {
            td { (badge) }
            td.prose {
                (resource) ": " code { (finding.key) } " " (render_message(&finding.message))
            }
        }
    }
}

fn render_diff(result: &Result<ApplicationDiff, DiffError>) -> Markup {
    let diff = match result {
        Ok(diff) => diff,
        Err(error) => return html! { p.notice.bad { b { "There is no diff: " } (error) } },
    };
    if diff.resources.is_empty() && diff.findings.is_empty() {
        return render_empty_state("A sync would change nothing.");
    }
    html! {
        @if !diff.findings.is_empty() { (render_findings(&diff.findings)) }
        @for resource in &diff.resources {
            details.patch open[matches!(resource.action, ChangeAction::Update)] {
                summary { b { (resource.action.as_str()) } " " (resource.key) }
                pre {
                    @for line in resource.unified_diff.lines() {
                        span class=[select_line_class(line)] { (line) "\n" }
                    }
                }
            }
        }
    }
}

/// Returns the CSS class for one line of a unified diff.
fn select_line_class(line: &str) -> Option<&'static str> {
    match line.as_bytes().first()? {
        b'+' => Some("added"),
        b'-' => Some("removed"),
        b'@' => Some("dim"),
        _ => None,
    }
}

fn render_details(status: &ApplicationStatus, now: SystemTime) -> Markup {
    html! {
        .columns {
            section {
                h2 { "Objects " small { (status.resources.len()) } }
                (render_resources(&status.resources))
            }
            section { h2 { "History" } (render_history(status, now)) }
        }
    }
}

fn render_resources(resources: &[ResourceStatus]) -> Markup {
    if resources.is_empty() {
        return render_empty_state("None yet.");
    }
    html! {
        table.objects {
            thead { tr {
                th { "Kind" } th { "Name" } th { "Sync" } th { "Health" } th { "Notes" }
            } }
            tbody { @for resource in resources { (render_resource_row(resource)) } }
        }
    }
}

fn render_resource_row(resource: &ResourceStatus) -> Markup {
    let key = &resource.key;
    html! {
        tr {
            td.dim title=(key.group) { (key.kind) }
            td.prose {
                @if key.group_kind() == (GROUP, "Application") {
                    a href=(format_url(&key.namespace, &key.name)) { (key.name) }
                } @else {
                    (key.name)
                }
                " " small { (key.namespace) }
            }
            td { (StatusBadge::from(resource.status)) }
            td { @if let Some(health) = &resource.health { (StatusBadge::from(health.status)) } }
            td.dim.prose { (resource.format_details()) }
        }
    }
}

fn render_history(status: &ApplicationStatus, now: SystemTime) -> Markup {
    if status.history.is_empty() && status.operation_state.is_none() {
        return render_empty_state("Never synced.");
    }
    let deployed_badge = StatusBadge::new(BadgeStyle::Success, "Deployed");
    html! {
        table.history {
            thead { tr { th { "Revision" } th { "Result" } th { "When" } } }
            tbody {
                @if let Some(operation) = &status.operation_state {
                    (render_operation_rows(operation, now))
                }
                @for entry in status.history.iter().rev() {
                    (render_history_row(deployed_badge, &entry.revisions, &entry.deployed_at, now))
                }
            }
        }
    }
}

/// Renders a running or failed operation. A successful one is already in the history.
fn render_operation_rows(operation: &OperationState, now: SystemTime) -> Markup {
    let badge = match operation.phase {
        OperationPhase::Running => StatusBadge::new(BadgeStyle::InProgress, "Running"),
        OperationPhase::Failed => StatusBadge::new(BadgeStyle::Error, "Failed"),
        OperationPhase::Succeeded => return html! {},
    };
    html! {
        (render_history_row(badge, &operation.sync_result, &operation.started_at, now))
        @if !operation.message.is_empty() {
            tr.more { td.dim.prose colspan="3" { (operation.message) } }
        }
    }
}

fn render_history_row(
    badge: StatusBadge,
    revisions: &SourceRevisions,
    timestamp: &str,
    now: SystemTime,
) -> Markup {
    html! {
        tr {
            (render_revision_cell(revisions))
            td { (badge) }
            td.dim { (render_relative_time(timestamp, now)) }
        }
    }
}
