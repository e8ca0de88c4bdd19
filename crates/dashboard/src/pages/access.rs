//! The page with a diagram from workloads through roles to Vault paths. Each role has its own
//! horizontal section, so no edges cross.

use std::collections::{BTreeMap, BTreeSet};

use http::StatusCode;
use keymount_plan::LoginConfig;
use keymount_policy::requirements::{
    AccessRequirements, UnresolvedKind, UnresolvedRequirement, WorkloadRef,
};
use maud::{Markup, html};

use super::components::{BadgeStyle, StatusBadge, render_empty_state, render_summary};
use super::{ListFilter, NavigationTab, Page, render_list_error};
use crate::access_report::AccessReport;

// Dimensions, in SVG user units.
const DIAGRAM_WIDTH: usize = 1200;
const ROW_HEIGHT: usize = 24;
const SECTION_PADDING: usize = 8;
const LABEL_MARGIN: usize = 10;
const WORKLOAD_RIGHT: usize = 370;
const ROLE_LEFT: usize = 450;
const ROLE_RIGHT: usize = 650;
const ROLE_CENTER: usize = ROLE_LEFT.midpoint(ROLE_RIGHT);
const PATH_LEFT: usize = 730;

/// Identifies a role. A name is unique only within one Vault, Vault namespace and auth mount.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RoleKey<'a> {
    name: &'a str,
    auth_location: String,
}

impl<'a> RoleKey<'a> {
    fn from_login(
        LoginConfig {
            endpoint,
            mount,
            role,
            ..
        }: &'a LoginConfig,
    ) -> Self {
        let mut segments = Vec::new();
        if !endpoint.address.is_placeholder() {
            segments.push(endpoint.address.url().authority());
        }
        segments.extend(endpoint.namespace.as_deref());
        segments.extend(["auth", mount]);
        Self {
            name: role,
            auth_location: segments.join("/"),
        }
    }
}

/// The workloads that log in as one role, and the paths that they request.
#[derive(Default)]
struct RoleSection<'a> {
    workloads: BTreeSet<&'a WorkloadRef>,
    /// The capabilities that each path requires.
    paths: BTreeMap<&'a str, BTreeSet<&'static str>>,
}

pub(crate) fn render_page(report: &AccessReport, filter: &ListFilter) -> Page {
    let requirements = match &report.requirements {
        Ok(requirements) => requirements,
        Err(error) => {
            let (status, content) = render_list_error(error, "workloads");
            return NavigationTab::Access.build_list_page(status, html! {}, content);
        }
    };
    let workloads: BTreeSet<_> = requirements
        .iter_logins()
        .map(|usage| usage.workload)
        .collect();
    let sections = group_by_role(requirements, filter);
    let unresolved: Vec<_> = requirements
        .unresolved
        .iter()
        .filter(|requirement| {
            matches_filter(
                filter,
                &requirement.workload,
                requirement.login.as_deref(),
                "",
            )
        })
        .collect();

    let content = html! {
        (render_summary(workloads.len(), "workload", report.namespace.as_deref(), Vec::new()))
        @if workloads.is_empty() {
            (render_empty_state("No workload requests anything from Vault."))
        } @else if sections.is_empty() {
            (render_empty_state("Nothing matches the filter."))
        } @else {
            .picture {
                (render_column_headings())
                @for (role, section) in &sections { (render_section(role, section)) }
            }
        }
        @if !unresolved.is_empty() {
            h2 { "Not in the diagram" }
            table.findings { tbody {
                @for requirement in unresolved { (render_unresolved_row(requirement)) }
            } }
        }
    };
    NavigationTab::Access.build_list_page(
        StatusCode::OK,
        render_controls(requirements, filter),
        content,
    )
}

fn render_controls(requirements: &AccessRequirements, filter: &ListFilter) -> Markup {
    let mut namespaces = BTreeSet::new();
    namespaces.extend(
        requirements
            .resolved
            .iter()
            .map(|requirement| &requirement.workload.namespace),
    );
    namespaces.extend(
        requirements
            .unresolved
            .iter()
            .map(|requirement| &requirement.workload.namespace),
    );
    namespaces.extend(&filter.namespace);
    html! {
        select name="namespace" aria-label="Namespace" {
            option value="" { "All namespaces" }
            @for name in namespaces {
                option selected[filter.namespace.as_ref() == Some(name)] { (name) }
            }
        }
        (filter.render_search_box("Workload, role, path…"))
    }
}

fn matches_filter(
    filter: &ListFilter,
    workload: &WorkloadRef,
    login: Option<&LoginConfig>,
    path: &str,
) -> bool {
    let role = login.map_or("", |login| &login.role);
    filter
        .namespace
        .as_ref()
        .is_none_or(|namespace| workload.namespace == *namespace)
        && filter.matches_search(&[&workload.to_string(), role, path])
}

fn group_by_role<'a>(
    requirements: &'a AccessRequirements,
    filter: &ListFilter,
) -> BTreeMap<RoleKey<'a>, RoleSection<'a>> {
    let resolved = requirements.resolved.iter().map(|requirement| {
        // A request for the pod's own token reads no path.
        let request = if requirement.is_token_request() {
            None
        } else {
            Some(&requirement.request)
        };
        (&requirement.workload, &requirement.login, request)
    });
    let unresolved = requirements
        .unresolved
        .iter()
        .filter_map(|requirement| Some((&requirement.workload, requirement.login.as_ref()?, None)));

    let mut sections = BTreeMap::<_, RoleSection>::new();
    for (workload, login, request) in resolved.chain(unresolved) {
        let path = request.map_or("", |request| &request.path);
        if !matches_filter(filter, workload, Some(login), path) {
            continue;
        }
        let section = sections.entry(RoleKey::from_login(login)).or_default();
        section.workloads.insert(workload);
        if let Some(request) = request {
            section
                .paths
                .entry(path)
                .or_default()
                .insert(request.determine_required_capability());
        }
    }
    sections
}

fn render_column_headings() -> Markup {
    let y = ROW_HEIGHT / 2;
    html! {
        svg viewBox={ "0 0 " (DIAGRAM_WIDTH) " " (ROW_HEIGHT) } {
            text.dim x=(WORKLOAD_RIGHT - LABEL_MARGIN) y=(y) text-anchor="end" { "Workload" }
            text.dim x=(ROLE_CENTER) y=(y) text-anchor="middle" { "logs in as the role" }
            text.dim x=(PATH_LEFT + LABEL_MARGIN) y=(y) { "and requests the Vault path" }
        }
    }
}

fn render_section(role: &RoleKey, RoleSection { workloads, paths }: &RoleSection) -> Markup {
    let height = workloads.len().max(paths.len()) * ROW_HEIGHT + 2 * SECTION_PADDING;
    let role_y = height / 2;
    // The rows of each column are centered on the role.
    let compute_row_y = |index: usize, row_count: usize| {
        role_y + index * ROW_HEIGHT - (row_count - 1) * ROW_HEIGHT / 2
    };
    html! {
        svg.band viewBox={ "0 0 " (DIAGRAM_WIDTH) " " (height) } {
            @for (index, workload) in workloads.iter().enumerate() {
                (render_workload(workload, compute_row_y(index, workloads.len()), role_y))
            }
            (render_role(role, role_y))
            @for (index, (path, capabilities)) in paths.iter().enumerate() {
                (render_path(path, capabilities, compute_row_y(index, paths.len()), role_y))
            }
        }
    }
}

fn render_workload(workload: &WorkloadRef, y: usize, role_y: usize) -> Markup {
    html! {
        g {
            title { (workload) ", with the service account " (workload.service_account) }
            text x=(WORKLOAD_RIGHT - LABEL_MARGIN) y=(y) text-anchor="end" {
                tspan.dim { (truncate_middle(&workload.namespace, 20)) " / " }
                (truncate_middle(&workload.name, 30))
            }
            (render_edge(WORKLOAD_RIGHT, y, ROLE_LEFT, role_y))
        }
    }
}

fn render_role(role: &RoleKey, y: usize) -> Markup {
    html! {
        g {
            title { (role.name) " at " (role.auth_location) }
            rect x=(ROLE_LEFT) y=(y - ROW_HEIGHT / 2) width=(ROLE_RIGHT - ROLE_LEFT)
                height=(ROW_HEIGHT) rx="6" {}
            text x=(ROLE_CENTER) y=(y) text-anchor="middle" { (truncate_middle(role.name, 26)) }
        }
    }
}

fn render_path(path: &str, capabilities: &BTreeSet<&str>, y: usize, role_y: usize) -> Markup {
    html! {
        g {
            title { (path) }
            (render_edge(PATH_LEFT, y, ROLE_RIGHT, role_y))
            text x=(PATH_LEFT + LABEL_MARGIN) y=(y) {
                tspan.code { (truncate_middle(path, 54)) }
                @for capability in capabilities {
                    @if *capability != "read" { tspan.dim dx="8" { (capability) } }
                }
            }
        }
    }
}

/// Renders a Bézier curve from a dot at (`x`, `y`) to the side of a role's box.
fn render_edge(x: usize, y: usize, role_x: usize, role_y: usize) -> Markup {
    let control_x = x.midpoint(role_x);
    html! {
        path d=(format!("M{x} {y}C{control_x} {y} {control_x} {role_y} {role_x} {role_y}")) {}
        circle cx=(x) cy=(y) r="2.5" {}
    }
}

/// Shortens `text` to `max_chars`, because SVG does not clip text. Both ends are kept, because that
/// is where names and paths differ.
fn truncate_middle(text: &str, max_chars: usize) -> String {
    let char_count = text.chars().count();
    if char_count <= max_chars {
        return text.into();
    }
    let prefix = text.chars().take(max_chars / 2);
    let suffix = text.chars().skip(char_count + 1 - max_chars / 2);
    prefix.chain(['…']).chain(suffix).collect()
}

fn render_unresolved_row(requirement: &UnresolvedRequirement) -> Markup {
    let badge = match requirement.kind {
        UnresolvedKind::ComputedPath => StatusBadge::new(BadgeStyle::Neutral, "Computed path"),
        UnresolvedKind::UnusedClass => StatusBadge::new(BadgeStyle::Neutral, "Unused class"),
        UnresolvedKind::MissingClass => StatusBadge::new(BadgeStyle::Error, "Missing class"),
        UnresolvedKind::Rejected | UnresolvedKind::MissingNamespace => {
            StatusBadge::new(BadgeStyle::Error, "Rejected")
        }
    };
    html! {
        tr {
            td { (badge) }
            td.prose { (requirement.workload) ": " span.dim { (requirement.message) } }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn truncate_middle_keeps_both_ends() {
        assert_eq!(truncate_middle("secret/é", 8), "secret/é");
        assert_eq!(truncate_middle("sécret/data/shop/dé", 8), "sécr…/dé");
    }
}
