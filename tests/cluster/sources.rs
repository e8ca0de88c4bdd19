//! `keymount_source` against the real Helm, Kustomize, kubectl, Gitea and registry.

mod charts;
mod helm;
mod kustomize;
mod private_repositories;

use std::fs;

use keymount_harness::source_fixture::*;

use keymount_harness::*;

/// Creates a working tree with `files`, and a fixture that serves it as the repository `here`.
fn create_checkout(files: &[(&str, &str)]) -> (tempfile::TempDir, SourceFixture) {
    let directory = tempfile::tempdir().unwrap();
    let mut fixture = SourceFixture::new();
    write_files(directory.path(), files);
    fixture.sources.use_checkout("here", directory.path());
    (directory, fixture)
}

/// Builds an Application source for `path` in the repository of `create_checkout`.
fn build_local_source(path: &str, settings: Value) -> Value {
    merge_json(json!({"repoURL": "here", "path": path}), settings)
}

fn build_chart_yaml(name: &str, version: &str, dependencies: Value) -> String {
    json!({"apiVersion": "v2", "name": name, "version": version, "dependencies": dependencies})
        .to_string()
}

/// A template whose ConfigMap records the chart's name, version and values.
const CHART_INFO_TEMPLATE: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {{ .Chart.Name }}-{{ .Chart.Version }}\n\
                        data:\n  values: {{ toJson .Values | quote }}\n";

fn parse_rendered_values(manifest: &keymount_source::Manifest) -> Value {
    serde_json::from_str(manifest.object["data"]["values"].as_str().unwrap()).unwrap()
}

/// Replaces the repository Secrets, and trusts the lab's CA.
fn set_repository_secrets(fixture: &mut SourceFixture, secrets: &[Value]) {
    let ca_certificate = read_pki_file("ca.crt");
    fixture.set_credentials(secrets, &[["argocd-tls-certs-cm", HOST, &ca_certificate]]);
}

#[test]
fn yaml_parsing_matches_kubectl() {
    let text = "apiVersion: lab.test/v1\nkind: Thing\nmetadata: {name: a}\n\
        booleans: [y, N, yes, yEs, On, off, TRUE, tRUE, 'no', !!str yes, !!bool 'yes']\n\
        numbers: [0644, 089, 0o17, 0x1F, -0b11, +1, 1_000, 1.0, 1.50, 1e3, .5, 1., -0, 12:30, 1.2.3, 0x, +-1, 9007199254740993]\n\
        others: [~, Null, nULL, 2001-02-03, 2001-02-03T04:05:06Z, inf, -inf, nan, =, !!binary aGk=, !custom 1, \"\\x41\\u00e9\"]\n\
        keys: {on: 1, 1: 2, 0x10: 3, 1.5: 4, twice: 5, twice: 6}\n\
        base: &base {a: 1, b: 2}\nmore: &more {b: 3, c: 4}\n\
        merged: {a: 0, <<: [*base, *more], c: 5}\n\
        flow: [\na, b\n]\nquoted: \"a\nb\"\nfolded: >-\n  a\n  b\n\n  c\nlast: |\n  no line feed";
    let kubectl_output = try_run_command(
        &[
            "kubectl",
            "patch",
            "--local",
            "--type=merge",
            "-p={}",
            "-o=json",
            "-f=-",
        ],
        text,
    )
    .unwrap();
    let actual = keymount_source::parse_manifests("f", text.as_bytes()).unwrap();
    assert_eq!(
        actual[0].object,
        serde_json::from_slice::<Value>(&kubectl_output).unwrap()
    );
}
