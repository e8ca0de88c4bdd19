//! Formats the findings of `keymount check` for a terminal, and for tools that annotate pull
//! requests.

use std::collections::BTreeSet;

use keymount_guard::Severity;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::cli::color::{TextStyle, sanitize_line};
use crate::cli::output::format_count;
use crate::repo::{LocatedFinding, WorkingTree};

/// The characters that are percent-encoded in the path of a SARIF URI.
const URI_PATH_ENCODE_SET: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'.')
    .remove(b'-')
    .remove(b'_');

/// The output of `--format json`.
#[derive(serde::Serialize)]
pub(super) struct JsonReport<'a> {
    pub(super) findings: &'a [LocatedFinding],
}

/// Returns the object, key and message of `finding`, omitting those that are empty.
fn describe_finding(finding: &LocatedFinding) -> String {
    let separator = if finding.namespace.is_empty() {
        ""
    } else {
        "/"
    };
    let object = format!(
        "{} {}{separator}{}",
        finding.kind, finding.namespace, finding.name
    );
    let mut parts = vec![object.trim(), &finding.key, &finding.message];
    parts.retain(|part| !part.is_empty());
    parts.join(": ")
}

/// Returns one line for each finding, and a summary line.
pub(super) fn format_text(findings: &[LocatedFinding], tree: &WorkingTree) -> String {
    let mut text: String = findings.iter().map(format_text_line).collect();
    let error_count = findings
        .iter()
        .filter(|finding| finding.severity == Severity::Error)
        .count();
    let object_count = tree
        .entries
        .iter()
        .filter(|manifest| manifest.is_complete())
        .count();
    text += &format!(
        "{}, {} in {}",
        format_count(error_count, "error"),
        format_count(findings.len() - error_count, "warning"),
        format_count(object_count, "object"),
    );
    if tree.external_application_count > 0 {
        text += "; not followed, as the source is elsewhere: ";
        text += &format_count(tree.external_application_count, "Application");
    }
    text + "\n"
}

fn format_text_line(finding: &LocatedFinding) -> String {
    let style = if finding.severity == Severity::Error {
        TextStyle::Red
    } else {
        TextStyle::Yellow
    };
    let location = TextStyle::Bold.apply_to(format!("{}:{}", finding.file, finding.line));
    let label = style.apply_to(format!("{}[{}]", finding.severity, finding.rule));
    format!(
        "{location}: {label} {}\n",
        sanitize_line(describe_finding(finding))
    )
}

/// Returns a SARIF 2.1.0 log with one run.
pub(super) fn build_sarif(findings: &[LocatedFinding]) -> Value {
    let rule_ids: BTreeSet<_> = findings.iter().map(|finding| finding.rule).collect();
    let rules: Vec<_> = rule_ids.into_iter().map(|id| json!({"id": id})).collect();
    let driver = json!({"name": "keymount", "version": env!("CARGO_PKG_VERSION"), "rules": rules});
    let results: Vec<_> = findings.iter().map(build_sarif_result).collect();
    json!({"version": "2.1.0", "runs": [{"tool": {"driver": driver}, "results": results}]})
}

fn build_sarif_result(finding: &LocatedFinding) -> Value {
    let scheme = if finding.file.starts_with('/') {
        "file://"
    } else {
        ""
    };
    let uri = format!(
        "{scheme}{}",
        utf8_percent_encode(&finding.file, URI_PATH_ENCODE_SET)
    );
    let location = json!({"artifactLocation": {"uri": uri}, "region": {"startLine": finding.line}});
    json!({
        "ruleId": finding.rule,
        "level": finding.severity,
        "message": {"text": describe_finding(finding)},
        "locations": [{"physicalLocation": location}],
    })
}

/// Returns one GitHub Actions workflow command for each finding.
pub(super) fn format_github_annotations(findings: &[LocatedFinding]) -> String {
    findings.iter().map(format_github_annotation).collect()
}

fn format_github_annotation(finding: &LocatedFinding) -> String {
    let LocatedFinding {
        severity,
        line,
        rule,
        ..
    } = finding;
    let file = escape_github_data(&finding.file)
        .replace(':', "%3A")
        .replace(',', "%2C");
    let message = escape_github_data(&describe_finding(finding));
    format!("::{severity} file={file},line={line},title={rule}::{message}\n")
}

fn escape_github_data(text: &str) -> String {
    text.replace('%', "%25")
        .replace('\r', "%0D")
        .replace('\n', "%0A")
}
