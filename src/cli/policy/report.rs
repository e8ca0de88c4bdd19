//! The text output of the `policy` commands.

use std::fmt::Display;

use keymount_policy::acl::Capabilities;
use keymount_policy::diff::{ChangeAction, PathChange, RoleChange, ValueDiff};
use keymount_policy::finding::{Finding, Severity};
use keymount_policy::path_access::PathAccess;

use crate::cli::color::{TextStyle, sanitize_line};
use crate::cli::output::{compute_column_width, format_count};

const MAX_LISTED_WORKLOADS: usize = 3;
const ACCESS_TABLE_HEADINGS: [&str; 6] = [
    "WORKLOAD",
    "ACCOUNT",
    "ROLE",
    "ALLOWED",
    "REQUESTED",
    "RULES",
];

fn format_list(items: impl IntoIterator<Item = impl Display>) -> String {
    items
        .into_iter()
        .map(sanitize_line)
        .collect::<Vec<_>>()
        .join(", ")
}

/// Returns one line for each finding.
pub(super) fn format_findings(findings: &[Finding]) -> String {
    findings.iter().map(format_finding).collect()
}

fn format_finding(finding: &Finding) -> String {
    let location = match (&finding.file, finding.line) {
        (Some(file), Some(line)) => TextStyle::Bold.apply_to(format!("{file}:{line}")) + ": ",
        _ => String::new(),
    };
    let style = match finding.severity {
        Severity::Error => TextStyle::Red,
        Severity::Warning => TextStyle::Yellow,
        Severity::Note => TextStyle::Dim,
    };
    let label = style.apply_to(format!("{}[{}]", finding.severity, finding.kind));
    let message = match (&finding.workload, &finding.role) {
        (Some(workload), _) => format!("{workload}: {}", finding.message),
        (None, Some(role)) => format!("role {role}: {}", finding.message),
        (None, None) => finding.message.clone(),
    };
    format!("{location}{label} {}\n", sanitize_line(message))
}

/// Returns the findings of an audit, and a summary line.
pub(super) fn format_audit(findings: &[Finding], role_count: usize) -> String {
    let count_findings = |severity| {
        findings
            .iter()
            .filter(|finding| finding.severity == severity)
            .count()
    };
    format!(
        "{}{}, {} in {}\n",
        format_findings(findings),
        format_count(count_findings(Severity::Error), "error"),
        format_count(count_findings(Severity::Warning), "warning"),
        format_count(role_count, "role"),
    )
}

/// The marker of one line of a diff.
#[derive(Clone, Copy)]
enum DiffMarker {
    Added,
    Removed,
    Unchanged,
}

impl DiffMarker {
    fn format_line(self, text: String) -> String {
        let text = sanitize_line(text);
        match self {
            Self::Added => TextStyle::Green.apply_to(format!("+ {text}")),
            Self::Removed => TextStyle::Red.apply_to(format!("- {text}")),
            Self::Unchanged => format!("  {text}"),
        }
    }
}

/// Returns a diff for each role. Without an allowlist nobody has approved a new path, so each new
/// path is highlighted.
pub(super) fn format_changes(changes: &[RoleChange], has_allowlist: bool) -> String {
    changes
        .iter()
        .map(|change| format_change(change, has_allowlist))
        .collect()
}

fn format_change(change: &RoleChange, has_allowlist: bool) -> String {
    let mut lines = vec![TextStyle::Bold.apply_to(sanitize_line(format_change_title(change)))];
    append_binding_lines(&mut lines, change);

    let has_new_account = !change
        .service_accounts
        .after
        .is_subset(&change.service_accounts.before);
    for (path, path_change) in &change.paths {
        let PathChange {
            granted, effective, ..
        } = path_change;
        let ValueDiff { before, after } = granted;
        if granted.is_changed() && !before.is_empty() {
            lines.push(DiffMarker::Removed.format_line(format!("{path} [{before}]")));
        }
        if !after.is_empty() {
            let marker = if granted.is_changed() {
                DiffMarker::Added
            } else {
                DiffMarker::Unchanged
            };
            let mut line = marker.format_line(format!("{path} [{after}]"));
            if has_new_account || !before.contains(*after) {
                line += &format_new_access_note(path_change, has_allowlist);
            }
            if path_change.sensitive {
                line += &TextStyle::Red.apply_to("  !! controls Vault itself");
            }
            lines.push(line);
        }
        if effective != after && *effective != Capabilities::NONE {
            lines.push(format_context_line(format!(
                "{path} [{effective}] in effect, with the role's other policies"
            )));
        }
    }
    lines.extend(change.other_rules.iter().map(format_context_line));
    lines.join("\n  ") + "\n\n"
}

fn format_change_title(change: &RoleChange) -> String {
    let role = change.role_path();
    let policy = &change.policy;
    match change.action {
        ChangeAction::Create => format!("Create {role} and the policy {policy}"),
        ChangeAction::Update => format!("Update {role} and the policy {policy}"),
        ChangeAction::Adopt => format!("Adopt {role}, with the policy {policy}"),
        ChangeAction::Release => {
            format!("Delete the policy {policy}, and keep {role} with its other policies")
        }
        ChangeAction::Delete => format!("Delete {role} and the policy {policy}"),
    }
}

/// Appends every bound ServiceAccount, and each audience that is added or removed.
fn append_binding_lines(lines: &mut Vec<String>, change: &RoleChange) {
    let accounts = &change.service_accounts;
    for account in accounts.before.union(&accounts.after) {
        let marker = if !accounts.before.contains(account) {
            DiffMarker::Added
        } else if !accounts.after.contains(account) {
            DiffMarker::Removed
        } else {
            DiffMarker::Unchanged
        };
        lines.push(marker.format_line(format!("account {account}")));
    }

    let ValueDiff { before, after } = &change.audiences;
    for audience in before.iter().filter(|audience| !after.contains(audience)) {
        lines.push(DiffMarker::Removed.format_line(format!("audience {audience}")));
    }
    for audience in after.iter().filter(|audience| !before.contains(audience)) {
        lines.push(DiffMarker::Added.format_line(format!("audience {audience}")));
    }
}

/// Names the workloads that gain access to a path.
fn format_new_access_note(change: &PathChange, has_allowlist: bool) -> String {
    let mut workloads = format_list(change.workloads.iter().take(MAX_LISTED_WORKLOADS));
    if change.workloads.len() > MAX_LISTED_WORKLOADS {
        workloads += &format!(
            " and {} more",
            change.workloads.len() - MAX_LISTED_WORKLOADS
        );
    }
    if has_allowlist {
        TextStyle::Dim.apply_to(format!("  for {workloads}"))
    } else {
        TextStyle::Yellow.apply_to(format!("  ! new, for {workloads}"))
    }
}

/// Formats a rule that applies to the role but is not changed.
fn format_context_line(rule: impl Display) -> String {
    TextStyle::Dim.apply_to(sanitize_line(format!("= {rule}")))
}

/// Returns the table of `keymount policy who`.
pub(super) fn format_access_table(path: &str, readers: &[PathAccess]) -> String {
    let path = sanitize_line(path);
    if readers.is_empty() {
        return format!("No workload can read {path}, and none requests it.\n");
    }
    let mut rows = vec![ACCESS_TABLE_HEADINGS.map(String::from)];
    rows.extend(readers.iter().map(format_access_row));
    let widths: Vec<_> = (0..ACCESS_TABLE_HEADINGS.len())
        .map(|column| compute_column_width(rows.iter().map(|row| &row[column])))
        .collect();

    let mut table = TextStyle::Bold.apply_to(path) + "\n";
    for row in &rows {
        let cells: Vec<_> = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| pad_cell(cell, *width))
            .collect();
        table += cells.join("  ").trim_end();
        table += "\n";
    }
    table
}

/// Pads without `format!`, which panics on a width above `u16::MAX`.
fn pad_cell(cell: &str, width: usize) -> String {
    cell.to_owned() + &" ".repeat(width - cell.chars().count())
}

fn format_access_row(access: &PathAccess) -> [String; 6] {
    let workload = access.workload.as_ref();
    let allowed = match access.has_access {
        Some(true) => "yes",
        Some(false) => "no",
        None => "unknown",
    };
    let requested = if access.is_requested { "yes" } else { "no" };
    [
        workload.map_or("(none here)".into(), sanitize_line),
        workload.map_or("-".into(), |workload| {
            sanitize_line(&workload.service_account)
        }),
        sanitize_line(&access.role),
        allowed.into(),
        requested.into(),
        format_list(&access.rules),
    ]
}
