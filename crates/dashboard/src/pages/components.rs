//! HTML components that several pages use.

use std::time::{Duration, SystemTime};

use keymount_api::application_status::{HealthStatus, SourceRevisions, SyncStatus};
use keymount_common::clock;
use maud::{Markup, html};

/// The colour and shape of a badge, from the most severe to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum BadgeStyle {
    Error,
    Warning,
    InProgress,
    Neutral,
    Success,
}

impl BadgeStyle {
    pub(super) fn as_css_class(self) -> &'static str {
        match self {
            Self::Error => "bad",
            Self::Warning => "warn",
            Self::InProgress => "busy",
            Self::Neutral => "idle",
            Self::Success => "good",
        }
    }
}

/// A label with an icon. The icon's shape conveys the same information as its colour.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct StatusBadge {
    style: BadgeStyle,
    pub(super) label: &'static str,
}

impl StatusBadge {
    pub(super) fn new(style: BadgeStyle, label: &'static str) -> Self {
        Self { style, label }
    }

    pub(super) fn is_success(self) -> bool {
        self.style == BadgeStyle::Success
    }
}

impl maud::Render for StatusBadge {
    fn render(&self) -> Markup {
        html! { span.state.(self.style.as_css_class()) { (self.label) } }
    }
}

impl From<SyncStatus> for StatusBadge {
    fn from(status: SyncStatus) -> Self {
        let style = match status {
            SyncStatus::Synced => BadgeStyle::Success,
            SyncStatus::OutOfSync => BadgeStyle::Warning,
            SyncStatus::Unknown => BadgeStyle::Neutral,
        };
        Self::new(style, status.as_str())
    }
}

impl From<HealthStatus> for StatusBadge {
    fn from(status: HealthStatus) -> Self {
        let style = match status {
            HealthStatus::Healthy => BadgeStyle::Success,
            HealthStatus::Suspended | HealthStatus::Unknown => BadgeStyle::Neutral,
            HealthStatus::Progressing => BadgeStyle::InProgress,
            HealthStatus::Missing => BadgeStyle::Warning,
            HealthStatus::Degraded => BadgeStyle::Error,
        };
        Self::new(style, status.as_str())
    }
}

/// Renders `message`, with the text between backticks as code.
pub(super) fn render_message(message: &str) -> Markup {
    html! {
        @for (index, part) in message.split('`').enumerate() {
            @if index % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}

pub(super) fn render_empty_state(message: &str) -> Markup {
    html! { .empty { p { (message) } } }
}

/// Renders a table cell with the abbreviated revision, and all full revisions in its tooltip.
pub(super) fn render_revision_cell(revisions: &SourceRevisions) -> Markup {
    html! { td.code title=(revisions.as_slice().join(", ")) { (revisions.abbreviate_revision()) } }
}

/// Renders the number of objects, their namespace, and the count of each badge other than a
/// success.
pub(super) fn render_summary(
    count: usize,
    noun: &str,
    namespace: Option<&str>,
    mut badges: Vec<StatusBadge>,
) -> Markup {
    badges.retain(|badge| !badge.is_success());
    badges.sort();
    html! {
        p.summary {
            span {
                (count) " " (noun) @if count != 1 { "s" }
                @if let Some(namespace) = namespace { " in the namespace " b { (namespace) } }
            }
            @for group in badges.chunk_by(StatusBadge::eq) {
                span { (group[0]) " " b { (group.len()) } }
            }
        }
    }
}

/// Renders an RFC 3339 `timestamp` relative to `now`. An invalid timestamp renders nothing.
pub(super) fn render_relative_time(timestamp: &str, now: SystemTime) -> Markup {
    let Some(time) = clock::parse_rfc3339(timestamp) else {
        return html! {};
    };
    html! {
        time datetime=(timestamp) title=(timestamp) {
            @match time.duration_since(now) {
                Ok(remaining) => { "in " (format_duration(remaining)) }
                Err(elapsed) if elapsed.duration().as_secs() < 60 => "just now",
                Err(elapsed) => { (format_duration(elapsed.duration())) " ago" }
            }
        }
    }
}

/// Formats `duration` in the largest unit of which it has at least two.
fn format_duration(duration: Duration) -> String {
    let minutes = duration.as_secs() / 60;
    let hours = minutes / 60;
    if minutes == 0 {
        "under a minute".into()
    } else if hours < 2 {
        format!("{minutes} min")
    } else if hours < 48 {
        format!("{hours} h")
    } else {
        format!("{} days", hours / 24)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timestamp_is_rendered_relative_to_now() {
        let now = clock::parse_rfc3339("2030-01-10T12:00:00Z").unwrap();
        for (timestamp, expected) in [
            ("2030-01-10T11:59:30.500Z", ">just now<"),
            ("2030-01-10T10:01:00Z", ">119 min ago<"),
            ("2030-01-10T12:00:59Z", ">in under a minute<"),
            ("2030-01-12T11:00:00Z", ">in 47 h<"),
            ("2030-01-12T12:00:00Z", ">in 2 days<"),
        ] {
            assert!(
                render_relative_time(timestamp, now)
                    .into_string()
                    .contains(expected),
                "{timestamp}"
            );
        }
        assert_eq!(render_relative_time("soon", now).into_string(), "");
    }
}
