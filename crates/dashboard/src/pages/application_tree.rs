//! The page that lists Applications as a tree.

use std::sync::Arc;
use std::time::SystemTime;

use keymount_api::application::Application;
use keymount_api::application_status::ApplicationCondition;
use keymount_gitops::{ApplicationId, TreeNode, build_application_tree};
use kube::ResourceExt;
use maud::{Markup, html};

use super::application::{format_destination, format_url};
use super::components::{
    BadgeStyle, StatusBadge, render_empty_state, render_relative_time, render_revision_cell,
    render_summary,
};
use super::{ListFilter, NavigationTab, Page, render_if_listed};
use crate::watch_cache::WatchState;

/// Nodes below this depth are indented no further.
const MAX_INDENT: usize = 8;

struct TreeRow<'a> {
    node: &'a TreeNode<'a>,
    /// False for a node that is shown only as the ancestor of a match.
    is_match: bool,
}

pub(crate) fn render_page(
    state: &WatchState<Application>,
    filter: &ListFilter,
    now: SystemTime,
) -> Page {
    let (status, content) =
        render_if_listed(state, "Applications", || render_table(state, filter, now));
    NavigationTab::Applications.build_list_page(
        status,
        filter.render_controls("Name, state, revision…"),
        content,
    )
}

fn render_table(state: &WatchState<Application>, filter: &ListFilter, now: SystemTime) -> Markup {
    let applications = state.list_objects();
    let tree = build_application_tree(applications.iter().map(Arc::as_ref), None);
    let rows = filter_tree(&tree, filter);
    let badges = collect_badges(&applications);
    html! {
        (render_summary(tree.len(), "Application", state.namespace.as_deref(), badges))
        @if tree.is_empty() {
            (render_empty_state("There are no Applications yet."))
        } @else if rows.is_empty() {
            (render_empty_state("No Application matches the filter."))
        } @else {
            table.apps {
                thead { tr {
                    th { "Application" } th { "Sync" } th { "Health" } th { "Revision" }
                    th { "Destination" } th { "Deployed" } th { "Message" }
                } }
                tbody { @for row in &rows { (render_row(row, now)) } }
            }
        }
    }
}

/// Returns the badges that the summary line counts.
fn collect_badges(applications: &[Arc<Application>]) -> Vec<StatusBadge> {
    let mut badges = Vec::new();
    for status in applications.iter().map(|application| &application.status) {
        let sync_badge = StatusBadge::from(status.sync.status);
        let health_badge = StatusBadge::from(status.health.status);
        badges.push(sync_badge);
        // An Application whose sync status and health are both Unknown is counted once.
        if health_badge != sync_badge {
            badges.push(health_badge);
        }
        if status
            .iter_problem_conditions()
            .any(ApplicationCondition::is_error)
        {
            badges.push(StatusBadge::new(BadgeStyle::Error, "Error"));
        }
    }
    badges
}

/// Returns the nodes that match `filter`, and their ancestors, in tree order.
fn filter_tree<'a>(tree: &'a [TreeNode<'a>], filter: &ListFilter) -> Vec<TreeRow<'a>> {
    let mut rows = Vec::new();
    // In reverse order, the next node that is shallower than the last row is that row's ancestor.
    let mut last_row_depth = 0;
    for node in tree.iter().rev() {
        let is_match = matches_filter(node.application, filter);
        if is_match || node.depth < last_row_depth {
            rows.push(TreeRow { node, is_match });
            last_row_depth = node.depth;
        }
    }
    rows.reverse();
    rows
}

fn matches_filter(application: &Application, filter: &ListFilter) -> bool {
    let status = &application.status;
    let needs_attention = !StatusBadge::from(status.sync.status).is_success()
        || !status.health.is_healthy_or_suspended()
        || status.iter_reportable_conditions().next().is_some();
    let id = ApplicationId::from_application(application);
    let reasons: String = status
        .iter_problem_conditions()
        .map(|condition| condition.reason.as_str())
        .collect();
    let fields = [
        id.as_str(),
        status.sync.status.as_str(),
        status.health.status.as_str(),
        &reasons,
        &status.sync.revisions.revision,
        &format_destination(application),
    ];
    filter.matches_row(needs_attention, &fields)
}

fn render_row(row: &TreeRow, now: SystemTime) -> Markup {
    let TreeNode {
        application,
        parent,
        depth,
    } = row.node;
    let status = &application.status;
    let name = application.name_any();
    let namespace = application.namespace().unwrap_or_default();
    let parent_key = parent.as_ref().and_then(ApplicationId::to_resource_key);
    let has_parent_in_namespace =
        *depth > 0 && parent_key.is_some_and(|key| key.namespace == namespace);
    let error_condition = status
        .iter_problem_conditions()
        .find(|condition| condition.is_error());
    let condition = error_condition.or_else(|| status.iter_reportable_conditions().next());
    html! {
        tr.ancestor[!row.is_match] {
            td.name title={ (namespace) "/" (name) } {
                @for _ in 0..MAX_INDENT.min(*depth) { span.indent {} }
                a href=(format_url(&namespace, &name)) { (name) }
                @if !has_parent_in_namespace { " " small { (namespace) } }
            }
            td { (StatusBadge::from(status.sync.status)) }
            td { (StatusBadge::from(status.health.status)) }
            (render_revision_cell(&status.sync.revisions))
            td { (format_destination(application)) }
            td.dim {
                @if let Some(entry) = status.history.last() {
                    (render_relative_time(&entry.deployed_at, now))
                }
            }
            td.dim title=[condition.map(|condition| &condition.message)] {
                @if let Some(condition) = condition {
                    @if condition.is_error() { span.state.bad { (condition.reason) } " " }
                    (condition.message)
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn filter_keeps_ancestors_of_matches() {
        let names_and_depths = [
            ("root", 0),
            ("dev", 1),
            ("dev-web", 2),
            ("prod", 1),
            ("db", 2),
            ("prod-web", 2),
            ("other", 0),
        ];
        let applications = names_and_depths
            .map(|(name, _)| serde_json::from_value(json!({"metadata": {"name": name}})).unwrap());
        let tree: Vec<_> = applications
            .iter()
            .zip(names_and_depths)
            .map(|(application, (_, depth))| TreeNode {
                application,
                parent: None,
                depth,
            })
            .collect();

        let rows = filter_tree(&tree, &ListFilter::from_query(Some("q=WEB+prod")));

        let actual: Vec<_> = rows
            .iter()
            .map(|row| (row.node.application.name_any(), row.is_match))
            .collect();
        assert_eq!(
            actual,
            [
                ("root".into(), false),
                ("prod".into(), false),
                ("prod-web".into(), true)
            ]
        );
    }
}
