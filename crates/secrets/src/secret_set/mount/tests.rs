//! Tests of the mount loop. The identity has no ServiceAccount token, so each fetch fails before it
//! sends a request, and only cached responses can be rendered.

use keymount_common::json::Json;
use keymount_plan::{FileMapping, FileName, RefreshPolicy, ValueEncoding, VolumeLayout};
use keymount_template::{Template, TemplateOptions};
use keymount_vault::VaultRequest;

use super::*;
use crate::test_support::{create_login, create_vault_config};

const VOLUME_ID: &str = "volume";
const POLL_INTERVAL: std::time::Duration = std::time::Duration::from_secs(60);

/// Creates a set in which the volume has a static secret for each pair of a path and its JSON data.
fn create_secret_set(secrets: &[(&str, &str)]) -> SecretSet {
    let mut set = SecretSet::default();
    for (path, data) in secrets {
        let body = Json::parse(format!(r#"{{"data":{data}}}"#).as_bytes()).unwrap();
        let mut secret = CachedSecret::new(create_login(), create_request(path), false);
        secret.set_consumer(VOLUME_ID, RefreshPolicy::from_poll_interval(POLL_INTERVAL));
        secret.strategy = RefreshStrategy::new_polled(None, clock::now(), false);
        secret.record_response(clock::now(), VaultResponse(body.into()).to_serialized());
        set.secrets.push(secret);
    }
    set
}

fn create_request(path: &str) -> VaultRequest {
    VaultRequest::new("GET", path, None).unwrap()
}

fn create_output(name: &str, source: OutputSource) -> PlanOutput {
    PlanOutput {
        name: Some(FileName::new(name).unwrap()),
        mode: 0o644,
        source,
        presence: OutputPresence::Required,
        per_pod: false,
    }
}

/// Creates an output that writes the value of `key` to a file with the same name.
fn create_key_output(path: &str, key: &str) -> PlanOutput {
    let mapping = FileMapping::Key {
        key: key.into(),
        encoding: ValueEncoding::Utf8,
    };
    create_output(
        key,
        OutputSource::Response {
            request: create_request(path),
            mapping,
        },
    )
}

async fn render_outputs(set: &mut SecretSet, outputs: Vec<PlanOutput>) -> RenderResult {
    let plan = Plan {
        login: create_login(),
        outputs,
        refresh_policy: RefreshPolicy::from_poll_interval(POLL_INTERVAL),
        layout: VolumeLayout::Atomic,
        blocking: true,
    };
    let request = RenderRequest {
        volume_id: VOLUME_ID,
        plan: &plan,
        env: &BTreeMap::new(),
        is_initial: false,
        is_synced_file: None,
    };
    set.render_plan(
        &SecretManager::new(create_vault_config(), None, None),
        request,
    )
    .await
}

/// Returns `name=content` for each file.
fn format_files(result: &RenderResult) -> Vec<String> {
    let format_file = |file: &SecretFile| {
        format!(
            "{}={}",
            file.name.as_str(),
            String::from_utf8_lossy(&file.content)
        )
    };
    result.files.iter().map(format_file).collect()
}

fn list_cached_paths(set: &SecretSet) -> Vec<&str> {
    set.secrets
        .iter()
        .map(|secret| secret.request.path.as_str())
        .collect()
}

#[tokio::test]
async fn successful_render_releases_unused_secrets() {
    let mut set = create_secret_set(&[("kv/unused", "{}"), ("kv/db", r#"{"user":"u"}"#)]);
    let optional_output = PlanOutput {
        presence: OutputPresence::Optional,
        ..create_key_output("kv/db", "absent")
    };

    let result = render_outputs(
        &mut set,
        vec![create_key_output("kv/db", "user"), optional_output],
    )
    .await;

    assert!(result.failure.is_none());
    assert_eq!(format_files(&result), ["user=u"]);
    assert_eq!(list_cached_paths(&set), ["kv/db"]);
}

#[tokio::test]
async fn failed_fetch_keeps_other_files_and_all_secrets() {
    let mut set = create_secret_set(&[("kv/unused", "{}"), ("kv/db", r#"{"user":"u"}"#)]);
    let outputs = vec![
        create_key_output("kv/new", "token"),
        create_key_output("kv/db", "user"),
    ];

    let result = render_outputs(&mut set, outputs).await;

    assert_eq!(format_files(&result), ["user=u"]);
    assert_eq!(list_cached_paths(&set), ["kv/unused", "kv/db", "kv/new"]);
    let failure = result.failure.unwrap();
    assert_eq!(failure.kind, ErrorKind::WrongAudience);
    assert!(
        failure
            .message
            .starts_with(r#"file "token": cannot log in"#),
        "{failure}"
    );
}

#[tokio::test]
async fn template_request_built_from_secret_is_redacted() {
    let mut set = create_secret_set(&[("kv/index", r#"{"path":"kv/canary"}"#)]);
    let source = r#"{{ with secret "kv/index" }}{{ with secret .Data.path }}{{ .Data.key }}{{ end }}{{ end }}"#;
    let template = Template::parse(source, TemplateOptions::default()).unwrap();

    let result = render_outputs(
        &mut set,
        vec![create_output("file", OutputSource::Template(template))],
    )
    .await;

    assert!(result.failure.is_some());
    assert_eq!(list_cached_paths(&set), ["kv/index", "kv/canary"]);
    assert!(!set.secrets[0].redact_request);
    assert!(set.secrets[1].redact_request);
}
