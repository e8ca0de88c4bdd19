//! Renders the same templates with a real `vault agent` and with keymount, and compares the bytes.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Seek, Write};
use std::path::Path;
use std::process::{Command, Output};
use std::sync::{Arc, LazyLock};
use std::time::UNIX_EPOCH;

use keymount_common::json::Json;
use keymount_template::{
    RenderOutcome, RenderedOutput, Template, TemplateOptions, VaultCall, VaultResponses,
};
use serde_json::{Value, json};

/// The secrets in both KV mounts. A repeated path becomes a later version.
const SECRETS: &[(&str, &str)] = &[
    ("db", r#"{"username": "old", "password": "retired"}"#),
    (
        "db",
        r#"{"username": "app", "password": "p@ss w/<&>\"'$+é", "host": "db.internal", "port": 5432,
            "ssl-mode": "require"}"#,
    ),
    (
        "typed",
        r#"{"int": 42, "zero": 0, "negative": -7, "float": 1.5, "big": 12345678901234567, "yes": true,
            "no": false, "null": null, "empty": "", "list": ["b", "a", "c", "a"], "none": [], "blank": {},
            "nested": {"a": {"b": [1, {"c": "deep"}, [2, 3], null]}, "z": "last"}}"#,
    ),
    (
        "text",
        r#"{"unicode": "größe 日本語 🔑 ñ\u00a0\u2028", "lines": "first\n\n  second\nthird\n",
            "padded": "  a, b ,c \n", "control": "tab\there\u0001\u007f\\", "binary": "AP/+gAECCg==",
            "wrapped": "aGVsbG8g\nd29ybGQ=\n", "pairs": "a=1,b=2=3,c", "count": "12",
            "json": "{\"n\": 1000000, \"f\": 0.25, \"tiny\": 1e-7, \"huge\": 1e21, \"l\": [1, \"x\"]}"}"#,
    ),
    (
        "flat",
        r#"{"log/level": "info", "log/file/path": "/dev/stdout", "name": "shop", "a10": 1, "a2": 2}"#,
    ),
    ("team/alpha", r#"{"owner": "ana"}"#),
    ("team/beta", r#"{"owner": "bo"}"#),
    ("team/sub/gamma", r#"{"owner": "cy"}"#),
];

/// Returns the prefix of the mounts that the cases use: `<prefix>-v1`, `-v2`, `-transit` and
/// `-pki`. The first call creates them.
pub(crate) fn get_mount_prefix() -> &'static str {
    static PREFIX: LazyLock<String> = LazyLock::new(|| {
        let prefix = format!("templates-{:x}", UNIX_EPOCH.elapsed().unwrap().as_micros());
        for (name, kind) in [
            ("v2", "kv-v2"),
            ("v1", "kv"),
            ("transit", "transit"),
            ("pki", "pki"),
        ] {
            write_to_vault(
                &format!("sys/mounts/{prefix}-{name}"),
                &format!(r#"{{"type": "{kind}"}}"#),
            );
        }
        write_to_vault(&format!("{prefix}-transit/keys/app"), "{}");
        write_to_vault(
            &format!("{prefix}-pki/root/generate/internal"),
            r#"{"common_name": "ca", "key_type": "ec"}"#,
        );
        write_to_vault(
            &format!("{prefix}-pki/roles/web"),
            r#"{"allow_any_name": true, "key_type": "ec", "ttl": "1h"}"#,
        );
        for (path, data) in SECRETS {
            write_to_vault(&format!("{prefix}-v1/{path}"), data);
            write_to_vault(
                &format!("{prefix}-v2/data/{path}"),
                &format!(r#"{{"data": {data}}}"#),
            );
        }
        prefix
    });
    &PREFIX
}

/// Returns the name and source of each template. Each renders deterministically, and reads only the
/// mounts of `get_mount_prefix`.
pub(crate) fn load_template_cases() -> Vec<(String, String)> {
    let text = include_str!("agent_templates.txt").replace("MOUNT", get_mount_prefix());
    let cases = text
        .split("\n=== ")
        .skip(1)
        .map(|case| case.split_once('\n').unwrap());
    cases
        .map(|(name, source)| (name.to_owned(), source.to_owned()))
        .collect()
}

/// Returns the agent's output for each of `load_template_cases`, by name.
pub(crate) fn get_agent_output() -> BTreeMap<String, Vec<u8>> {
    static OUTPUT: LazyLock<BTreeMap<String, Vec<u8>>> =
        LazyLock::new(|| run_agent(&load_template_cases()));
    OUTPUT.clone()
}

fn run_agent(cases: &[(String, String)]) -> BTreeMap<String, Vec<u8>> {
    let directory = tempfile::tempdir().unwrap();
    let get_path = |name: &str| directory.path().join(name);
    let stanzas = cases
        .iter()
        .map(|(name, source)| json!({"contents": source, "destination": get_path(name)}));
    render_with_agent(stanzas.collect());
    let read_output =
        |name: &str| fs::read(get_path(name)).unwrap_or_else(|error| panic!("{name}: {error}"));
    cases
        .iter()
        .map(|(name, _)| (name.clone(), read_output(name)))
        .collect()
}

/// Runs the agent once with these `template` stanzas.
pub(crate) fn render_with_agent(stanzas: Vec<Value>) {
    let directory = tempfile::tempdir().unwrap();
    let get_path = |name: &str| directory.path().join(name);
    fs::write(get_path("token"), std::env::var("VAULT_TOKEN").unwrap()).unwrap();
    let config = json!({
        "exit_after_auth": true,
        "template_config": {"exit_on_retry_failure": true},
        "auto_auth": {
            "method": [{"type": "token_file", "config": {"token_file_path": get_path("token")}}],
        },
        "template": stanzas,
    });
    fs::write(get_path("agent.json"), config.to_string()).unwrap();
    let mut agent = Command::new("timeout");
    expect_success(
        agent
            .args(["60", "vault", "agent", "-log-level=error", "-config"])
            .arg(get_path("agent.json"))
            .output(),
    );
}

fn expect_success(output: std::io::Result<Output>) -> Vec<u8> {
    let output = output.unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat())
    );
    output.stdout
}

fn build_vault_command(verb: &str) -> Command {
    let mut command = Command::new("vault");
    command.args([verb, "-format=json"]);
    command
}

fn write_to_vault(path: &str, body: &str) -> Vec<u8> {
    let mut input = tempfile::tempfile().unwrap();
    input.write_all(body.as_bytes()).unwrap();
    input.rewind().unwrap();
    expect_success(
        build_vault_command("write")
            .args([path, "-"])
            .stdin(input)
            .output(),
    )
}

/// Inserts the `data` or `metadata` segment into a KV v2 path, if the template omitted it.
fn insert_kv_v2_segment(path: &str, segment: &str) -> String {
    match path.split_once("-v2/") {
        Some((mount, rest)) if !rest.starts_with("data/") && !rest.starts_with("metadata/") => {
            format!("{mount}-v2/{segment}/{rest}")
        }
        _ => path.to_owned(),
    }
}

fn execute_vault_call(call: &VaultCall) -> Json {
    let body = match call {
        VaultCall::Read { path } => expect_success(
            build_vault_command("read")
                .args(insert_kv_v2_segment(path, "data").split('?'))
                .output(),
        ),
        VaultCall::List { path } => {
            let output = build_vault_command("read")
                .args([&insert_kv_v2_segment(path, "metadata"), "list=true"])
                .output()
                .unwrap();
            if output.stderr.starts_with(b"No value found") {
                return Json::Null;
            }
            expect_success(Ok(output))
        }
        VaultCall::Write { path, args } | VaultCall::Certificate { path, args } => {
            let fields = args
                .iter()
                .map(|(key, value)| (key.clone(), value.as_str().into()));
            write_to_vault(path, &Json::Object(fields.collect()).encode())
        }
    };
    Json::parse(&body).unwrap()
}

fn render_template(
    source: &str,
    responses: &mut VaultResponses,
) -> Result<RenderedOutput, keymount_template::Error> {
    let template = Template::parse(source, TemplateOptions::default())?;
    loop {
        match template.render(&BTreeMap::new(), responses)? {
            RenderOutcome::NeedsResponse(call) => {
                responses.insert(call.clone(), Arc::new(execute_vault_call(&call)))
            }
            RenderOutcome::Done(rendered) => return Ok(rendered),
        };
    }
}

#[test]
fn template_output_matches_vault_agent() {
    let cases = load_template_cases();
    let expected = get_agent_output();
    let mut responses = VaultResponses::new();
    assert!(cases.len() >= 80, "cases are missing");
    assert_eq!(cases.len(), expected.len(), "two cases have the same name");
    let mut differences = Vec::new();
    for (name, source) in &cases {
        let actual = match render_template(source, &mut responses) {
            Ok(rendered) if rendered.content == expected[name] => continue,
            Ok(rendered) => rendered.content.escape_ascii().to_string(),
            Err(error) => error.to_string(),
        };
        differences.push(format!(
            "{name}\n  agent: {}\n  actual: {actual}",
            expected[name].escape_ascii()
        ));
    }
    assert!(differences.is_empty(), "\n{}", differences.join("\n"));
}

/// This is not one of the shared cases, because the agent of Vault 1.19 lacks the function.
#[test]
fn sha512sum_matches_coreutils() {
    let actual = render_template(
        r#"{{ sprig_sha512sum "größe" }}  -{{ "\n" }}"#,
        &mut VaultResponses::new(),
    )
    .unwrap();
    assert_eq!(
        actual.content,
        keymount_harness::try_run_command(&["sha512sum"], "größe").unwrap()
    );
}

#[test]
fn write_to_file_and_token_fields_match_vault_agent() {
    let directory = tempfile::tempdir().unwrap();
    let source = r#"
        {{- "lost" | writeToFile "DIRECTORY/one" "" "" "0600" }}
        {{- "kept" | writeToFile "DIRECTORY/one" "" "" "0600" }}
        {{- "a" | writeToFile "DIRECTORY/two" "" "" "0644" "newline" }}
        {{- "b" | writeToFile "DIRECTORY/two" "" "" "0644" "append,newline" }}
        {{- with secret "auth/token/create" "policies=default" "ttl=1m" }}
        {{- .Auth.Policies }} {{ .Auth.LeaseDuration }} {{ .Auth.Renewable }} [{{ .Auth.Metadata.absent }}]
        {{- gt (len .Auth.ClientToken) 0 }} {{ .Data }}{{ end }}"#
        .replace("DIRECTORY", directory.path().to_str().unwrap());

    let actual = render_template(&source, &mut VaultResponses::new()).unwrap();
    let expected = run_agent(&[("out".to_owned(), source)]);
    assert_eq!(
        actual.content.escape_ascii().to_string(),
        expected["out"].escape_ascii().to_string()
    );
    assert_eq!(actual.written_files.len(), 2);
    for file in &actual.written_files {
        assert_eq!(
            file.content,
            fs::read(Path::new(&file.path)).unwrap(),
            "{}",
            file.path
        );
    }
}
