//! Summarizes the stderr of a failed renderer without disclosing a value.
//!
//! Helm and Kustomize quote values and whole objects in their errors. The summary therefore has
//! only file names, and phrases that are known to contain no value.

use std::collections::HashSet;
use std::path::Path;
use std::process::Output;
use std::sync::LazyLock;

use keymount_common::text;
use regex::Regex;

use crate::ascii_regex::compile_ascii_regex;
use crate::files::resolve_relative_path;

const MAX_MATCHES: usize = 20;
const MAX_SUMMARY_BYTES: usize = 800;

/// A renderer writes one of these before a file name, and not before a value.
const FILE_NAME_PREFIXES: [&str; 5] = ["File: ", "from '", " on ", "template: ", "("];

const SAFE_PHRASE_PATTERNS: &[&str] = &[
    // YAML
    r"\bline \d{1,6}\b",
    r"did not find expected (?:key|node content|'-' indicator|',' or '[\]}]')",
    r"could not find expected ':'|mapping values are not allowed|found character that cannot start any token",
    r"found unexpected end of stream|unknown anchor|YAML parse error|invalid map key",
    r#"mapping key "[\w./-]+" already defined|unknown field "\w+"|cannot unmarshal (?:string|number|bool|array|object)"#,
    // Helm
    r"at <[$.][\w.]*>|nil pointer evaluating|can't evaluate field \w+|wrong type for value|error calling \w+",
    r#"function "\w+" not defined|no template "[\w./-]+"|parse error|unclosed action|unexpected EOF|execution error"#,
    r"incompatible types for comparison|range can't iterate|wrong number of args|nested reference name",
    r"values don't meet the specifications of the schema|at '(?:/[\w.-]+)+'|missing propert(?:y|ies) '[\w.-]+'",
    r"additional properties '[\w.-]+'|got [a-z]+, want [a-z]+|failing loading|invalid kube version",
    r"chart requires kubeVersion: [\w .<>=~^|,*-]+|missing in charts/ directory: [\w, -]+",
    r"chart\.metadata\.\w+|invalid release name|library charts are not installable|failed parsing --set[a-z-]* data",
    // Kustomize
    r"\b[A-Z]\w*\.v\d\w*\.[\w.\[\]-]+/[\w.:\[\]-]+",
    r"already registered id|no matches for Id|failed to find unique target for patch|no resource matches",
    r"missing (?:metadata\.name|kind|Resource metadata)|cycle detected|is not in or below|must be a directory",
    r"(?:add|remove|replace|test|move|copy) operation does not apply|unable to parse SM or JSON patch",
    r"does not exist; cannot merge or replace|behavior must be merge or replace|external plugins disabled",
    r"kustomization\.yaml is empty|illegal base64 data|unable to find field|not a valid key name",
    // The sandbox
    r"no such file or directory|permission denied|out of memory|too many levels of symbolic links",
];

static SAFE_PHRASE: LazyLock<Regex> =
    LazyLock::new(|| compile_ascii_regex(&SAFE_PHRASE_PATTERNS.join("|")));
static FILE_LOCATION: LazyLock<Regex> =
    LazyLock::new(|| compile_ascii_regex(r"([\w./-]+\.(?:ya?ml|json|tpl|txt))(:\d{1,6})?"));
static TEMPLATE_MESSAGE: LazyLock<Regex> =
    LazyLock::new(|| compile_ascii_regex(r"execution error at \([^)]*\): (.+)"));

/// Returns the parts of `output.stderr` that are safe to show, or else the exit status.
///
/// `source_directory` is the path of the chart or the kustomization in `input_directory`.
pub(crate) fn summarize_failure(
    output: &Output,
    input_directory: &Path,
    source_directory: &str,
) -> String {
    let stderr = String::from_utf8_lossy(&output.stderr)
        .replace(&format!("{}/", input_directory.display()), "");
    let stderr = &stderr[stderr.find("Error: ").unwrap_or_default()..];

    let mut parts = Vec::new();
    let mut template_sources = String::new();
    for captures in FILE_LOCATION.captures_iter(stderr).take(MAX_MATCHES) {
        let reported_path = &captures[1];
        let line_suffix = captures.get(2).map_or_default(|suffix| suffix.as_str());
        if let Some(path) = find_input_file(reported_path, input_directory, source_directory) {
            template_sources +=
                &std::fs::read_to_string(input_directory.join(&path)).unwrap_or_default();
            parts.push(format!("{path}{line_suffix}"));
        } else if FILE_NAME_PREFIXES
            .iter()
            .any(|prefix| stderr.contains(&format!("{prefix}{reported_path}")))
        {
            parts.push(format!("{reported_path}{line_suffix}"));
        }
    }
    for phrase in SAFE_PHRASE.find_iter(stderr).take(MAX_MATCHES) {
        parts.push(phrase.as_str().to_owned());
    }
    // The message of `required` or `fail` contains no value if it is a literal in the template.
    if let Some(captures) = TEMPLATE_MESSAGE.captures(stderr) {
        let literal = format!("\"{}\"", &captures[1]);
        if template_sources.contains(&literal) {
            parts.push(literal);
        }
    }

    let mut seen_parts = HashSet::new();
    parts.retain(|part| seen_parts.insert(part.clone()));
    if parts.is_empty() {
        return output.status.to_string();
    }
    text::truncate_bytes(&parts.join(": "), MAX_SUMMARY_BYTES).to_owned()
}

/// Returns the repository path of the input file that a renderer calls `reported_path`.
fn find_input_file(
    reported_path: &str,
    input_directory: &Path,
    source_directory: &str,
) -> Option<String> {
    // Helm starts a path with the name of the chart.
    let path_in_chart = reported_path
        .split_once('/')
        .map_or(reported_path, |(_, path)| path);
    let candidates = [
        resolve_relative_path("", reported_path),
        resolve_relative_path(source_directory, reported_path),
        resolve_relative_path(source_directory, path_in_chart),
    ];
    candidates
        .into_iter()
        .flatten()
        .find(|path| input_directory.join(path).is_file())
}
