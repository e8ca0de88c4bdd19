//! The page of secret volumes, as their nodes report them. Rows are sorted by severity, and then by
//! the next expiry.

use std::time::SystemTime;

use keymount_api::{PodStatus, VolumeReport, VolumeStatus};
use keymount_common::clock;
use maud::{Markup, html};

use super::components::{
    BadgeStyle, StatusBadge, render_empty_state, render_message, render_relative_time,
    render_summary,
};
use super::{ListFilter, NavigationTab, Page, render_if_listed};
use crate::watch_cache::WatchState;

struct VolumeRow {
    badge: StatusBadge,
    report: VolumeReport,
}

pub(crate) fn render_page(
    state: &WatchState<PodStatus>,
    filter: &ListFilter,
    now: SystemTime,
) -> Page {
    let (status, content) =
        render_if_listed(state, "secret volumes", || render_table(state, filter, now));
    NavigationTab::Volumes.build_list_page(
        status,
        filter.render_controls("Pod, namespace, class…"),
        content,
    )
}

fn render_table(state: &WatchState<PodStatus>, filter: &ListFilter, now: SystemTime) -> Markup {
    let mut rows = Vec::new();
    for status in state.list_objects() {
        let report = status.to_report();
        rows.push(VolumeRow {
            badge: select_badge(&report.status, now),
            report,
        });
    }
    rows.sort_by_cached_key(|row| {
        let expires_at = row.report.status.expires_at.clone();
        (row.badge, expires_at.is_none(), expires_at)
    });

    let volume_count = rows.len();
    let badges = rows.iter().map(|row| row.badge).collect();
    rows.retain(|VolumeRow { badge, report }| {
        filter.matches_row(
            !badge.is_success(),
            &[&report.pod.to_string(), &report.class, badge.label],
        )
    });
    html! {
        (render_summary(volume_count, "volume", state.namespace.as_deref(), badges))
        @if volume_count == 0 {
            (render_empty_state("No pod mounts a secret volume."))
        } @else if rows.is_empty() {
            (render_empty_state("No volume matches the filter."))
        } @else {
            table.volumes {
                thead { tr {
                    th { "Pod" } th { "Class" } th { "State" } th { "Stale since" }
                    th { "Next expiry" } th { "Changed" }
                } }
                tbody { @for row in &rows { (render_row(row, now)) } }
            }
        }
    }
}

fn get_error_message(status: &VolumeStatus) -> Option<&str> {
    status.error.as_deref().or(status.login_error.as_deref())
}

fn select_badge(status: &VolumeStatus, now: SystemTime) -> StatusBadge {
    let expires_at = status.expires_at.as_deref().and_then(clock::parse_rfc3339);
    if expires_at.is_some_and(|expires_at| expires_at <= now) {
        StatusBadge::new(BadgeStyle::Error, "Expired")
    } else if status.stale_since.is_some() {
        StatusBadge::new(BadgeStyle::Warning, "Stale")
    } else if get_error_message(status).is_some() {
        StatusBadge::new(BadgeStyle::Warning, "Problem")
    } else {
        StatusBadge::new(BadgeStyle::Success, "Fresh")
    }
}

fn render_row(row: &VolumeRow, now: SystemTime) -> Markup {
    let VolumeReport {
        pod, class, status, ..
    } = &row.report;
    let render_time =
        |time: &Option<String>| render_relative_time(time.as_deref().unwrap_or_default(), now);
    html! {
        tr {
            td title=(pod) { (pod.name) " " small { (pod.namespace) } }
            td title=(class) { (class) }
            td { (row.badge) }
            td { (render_time(&status.stale_since)) }
            td { (render_time(&status.expires_at)) }
            td.dim { (render_time(&status.changed_at)) }
        }
        @if let Some(message) = get_error_message(status) {
            tr.more { td.dim.prose colspan="6" { (render_message(message)) } }
        }
    }
}
