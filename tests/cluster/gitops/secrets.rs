//! Secrets that come from git.

use base64::Engine;

use super::*;

#[test]
fn key_removed_from_string_data_is_removed_from_secret() {
    let fixture = GitOpsFixture::new("string-data");
    let app = fixture.deploy_manifests(
        "app",
        &[build_secret("login", json!({"user": "app", "old": "x"}))],
    );
    fixture
        .write_manifests("app", &[build_secret("login", json!({"user": "app"}))])
        .commit();
    app.refresh_and_wait_until_ready();
    assert_eq!(
        fixture.get_secret_value("login", "user"),
        Some("app".into())
    );
    assert_eq!(fixture.get_secret_value("login", "old"), None);
    fixture.patch_object("secrets/login", json!({"stringData": {"user": "edited"}}));
    wait_until("self-heal restores the Secret", || {
        fixture.get_secret_value("login", "user").unwrap() == "app"
    });
}

#[test]
fn malformed_secret_error_names_key_and_redacts_value() {
    let fixture = GitOpsFixture::new("bad-secret");
    let canary = format!("canary{}", generate_random_hex());
    let number = fastrand::u64(1 << 50..1 << 51);
    let valid_secret = build_secret("login", json!({"sound": canary}));
    let app = fixture.deploy_manifests("app", std::slice::from_ref(&valid_secret));
    let mut all_output = String::new();
    for (key, malformed) in [
        (
            "unencoded",
            json!({"data": {"unencoded": format!("{canary}!")}}),
        ),
        ("numeric", json!({"stringData": {"numeric": number}})),
        (
            "nested",
            json!({"stringData": {"nested": {"inner": canary}}}),
        ),
        ("spaced", json!({"stringData": {"spaced key": canary}})),
        (
            ".dockerconfigjson",
            json!({
                "metadata": {"name": "pull"},
                "type": "kubernetes.io/dockerconfigjson",
                "stringData": {".dockerconfigjson": canary},
            }),
        ),
    ] {
        fixture
            .write_manifests("app", &[valid_secret.clone().with_patch(malformed)])
            .commit();
        app.refresh();
        app.wait_for_any_condition(&["ComparisonError", "SyncError"], &[key]);
        all_output += &app.get_object().to_string();
        all_output += &fixture
            .run_keymount(&["diff", "app", "-n", &fixture.name])
            .output;
    }
    fixture
        .repo
        .write_file(
            "app/objects.yaml",
            format!(
                "apiVersion: v1\nkind: Secret\nmetadata: {{name: login}}\nstringData:\n  key: \"{canary}\n"
            ),
        )
        .commit();
    all_output += &app
        .refresh()
        .wait_for_condition("ComparisonError", &["objects.yaml"]);
    all_output += &fixture
        .run_keymount(&["diff", "app", "-n", &fixture.name])
        .output;
    all_output += &call_api(
        "GET",
        &format!("/api/v1/namespaces/{SYSTEM_NAMESPACE}/events"),
        Value::Null,
    )
    .to_string();
    all_output += &chart::read_controller_logs();

    assert_contains_all(&all_output, &["unencoded", "DEBUG"]);
    for needle in [
        base64::engine::general_purpose::STANDARD.encode(&canary),
        canary,
        number.to_string(),
    ] {
        assert_eq!(all_output.lines().find(|line| line.contains(&needle)), None);
    }
}
