//! Tests of static analysis.

use super::StaticAnalysis;
use crate::{Template, TemplateOptions, VaultCall};

/// Formats each call as its path, and each dynamic call as `lineN`.
///
/// `>a` is a write, `a/` is a list, `a#x` prints the key `x`, and `a?` is conditional.
fn format_analysis(analysis: &StaticAnalysis) -> String {
    let mut entries = Vec::new();
    for (call, usage) in &analysis.calls {
        let mut entry = match call {
            VaultCall::Read { path } => path.clone(),
            VaultCall::List { path } => format!("{path}/"),
            VaultCall::Write { path, .. } | VaultCall::Certificate { path, .. } => {
                format!(">{path}")
            }
        };
        entry.extend(usage.printed_keys.iter().map(|key| format!("#{key}")));
        if !usage.is_unconditional {
            entry.push('?');
        }
        entries.push(entry);
    }
    entries.extend(
        analysis
            .dynamic_call_lines
            .iter()
            .map(|line| format!("line{line}")),
    );
    entries.join(" ")
}

#[test]
fn finds_all_reachable_paths_and_reports_unknown_paths_as_dynamic() {
    let env = [("NAMESPACE".to_owned(), "dev".to_owned())].into();
    for (source, expected) in [
        (
            r#"{{ with secret "a" }}{{ .Data.data.x }}{{ index .Data.data "y-z" }}{{ end }}"#,
            "a#x#y-z",
        ),
        (
            r#"{{ secret (printf "a/%s" (env "NAMESPACE" | toUpper)) }}"#,
            "a/DEV",
        ),
        (
            r#"{{ if (secret "a").Data.on }}{{ secret "b" }}{{ else }}{{ secret "c" }}{{ end }}"#,
            "a b? c?",
        ),
        (
            r#"{{ if eq (env "NAMESPACE") "prod" }}{{ secret "a" }}{{ else }}{{ secret "b" }}{{ end }}"#,
            "b",
        ),
        (
            r#"{{ range sprig_list "a" "b" }}{{ secret . }}{{ end }}"#,
            "a b",
        ),
        (
            r#"{{ define "t" }}{{ secret . }}{{ end }}{{ template "t" "a" }}"#,
            "a",
        ),
        (
            r#"{{ secret "b" (print "x=" (secret "a").Data.x) }}"#,
            "a >b",
        ),
        (
            "{{ range secrets \"a\" }}\n{{ secret (print \"a/\" .) }}{{ end }}",
            "a/ line2",
        ),
        (r#"{{ secret (env "POD_NAME") }}"#, "line1"),
        (r#"{{ secret (sprig_repeat 5000 "a") }}"#, "line1"),
        (
            r#"{{ $p := "b" }}{{ if (secret "a").Data.on }}{{ $p = "c" }}{{ end }}{{ secret $p }}"#,
            "a line1",
        ),
        (
            r#"{{ $p := "b" }}{{ range secrets "a" }}{{ secret $p }}{{ $p = . }}{{ end }}"#,
            "b? a/ line1",
        ),
        (
            r#"{{ scratch.Set "p" (secret "a").Data.p }}{{ secret (scratch.Get "p") }}"#,
            "a line1",
        ),
        (
            r#"{{ define "t" }}{{ template "t" }}{{ end }}{{ template "t" }}"#,
            "line1",
        ),
    ] {
        let template = Template::parse(source, TemplateOptions::default()).unwrap();
        let analysis = template.analyze_calls(&env, &["POD_NAME"]);
        assert_eq!(format_analysis(&analysis), expected, "{source}");
    }
}
