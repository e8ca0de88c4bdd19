//! The guard's scan of rendered manifests, before they are applied.

use super::*;

fn build_settings_config_map(value: &str, data: Value) -> Value {
    build_config_map("settings", value).with_patch(json!({"data": data}))
}

fn generate_password() -> String {
    format!("Xq7{}{}", generate_random_hex(), generate_random_hex())
}

#[test]
fn revision_with_password_is_blocked_until_waived() {
    let fixture = GitOpsFixture::new("guard");
    let password = generate_password();
    let app = fixture.deploy_manifests(
        "app",
        &[
            build_config_map("settings", "one"),
            build_config_map("old", "x"),
        ],
    );
    let leaky = build_settings_config_map("two", json!({"DB_PASSWORD": password}));
    fixture
        .write_manifests("app", &[leaky.clone(), build_config_map("new", "x")])
        .commit();
    app.refresh().wait_for_condition(
        "GuardError",
        &["ConfigMap", "settings", "DB_PASSWORD", "keymount extract"],
    );
    let finding = app.get_status()["findings"][0].take();
    assert_eq!(
        ["severity", "kind", "namespace", "name", "key"].map(|field| get_string(&finding[field])),
        [
            "error",
            "ConfigMap",
            &fixture.name,
            "settings",
            "DB_PASSWORD"
        ]
    );
    fixture.set_config_map_value("settings", "drift");
    fixture.wait_for_config_map_value("settings", "one");

    let mut all_output = format!("{}{}", app.get_object(), app.wait_for_event("GuardError"));
    for arguments in [
        ["diff", &app.name, "-n", SYSTEM_NAMESPACE],
        ["sync", &app.name, "-n", SYSTEM_NAMESPACE],
        ["diff", "app", "-n", &fixture.name],
        ["sync", "app", "-n", &fixture.name],
    ] {
        let CommandResult { exit_code, output } = fixture.run_keymount(&arguments);
        assert_eq!(exit_code, 1, "{arguments:?}: {output}");
        assert!(output.contains("DB_PASSWORD"), "{arguments:?}: {output}");
        all_output += &output;
    }
    assert!(!(all_output + &chart::read_controller_logs()).contains(&password));
    assert_eq!(fixture.get_config_map_value("old"), "x");
    assert!(fixture.get_config_map_value("new").is_empty());

    let build_waiver =
        |text: Value| json!({"metadata": {"annotations": {"keymount.dev/waive": text}}});
    app.patch(build_waiver(json!(
        "ConfigMap/settings/DB_PASSWORD: a sample"
    )));
    fixture.wait_for_config_map_value("settings", "two");
    let self_waived = leaky
        .with_patch(json!({"data": {"API_TOKEN": password}}))
        .with_patch(build_waiver(json!("API_TOKEN: a sample")));
    fixture.write_manifests("app", &[self_waived]).commit();
    app.refresh_and_wait_until_ready();
    assert_eq!(app.get_condition_message("GuardWarning"), None);
    assert_eq!(app.get_status()["findings"].take(), Value::Null);
}

#[test]
fn live_values_and_literal_variables_only_warn_unless_project_overrides() {
    let fixture = GitOpsFixture::new("guard-live");
    let old = generate_password();
    let new = generate_password();
    let build_config_file = |port: u16, password: &str| {
        build_settings_config_map(
            "x",
            json!({"app.ini": format!("port = {port}\npassword = {password}\n")}),
        )
    };
    let get_live_file =
        || get_string(&fixture.get_object("configmaps/settings")["data"]["app.ini"]);
    let mut web = build_deployment("web", 0);
    web["spec"]["template"]["spec"]["containers"][0]["env"] =
        json!([{"name": "DB_PASSWORD", "value": new}]);
    fixture.apply_manifest(build_config_file(1, &old));
    let destinations = json!([{"server": "*", "namespace": "*"}]);
    let set_guard_mode = |guard: Value| {
        apply_manifest(&build_project(
            &fixture.name,
            json!({"sourceRepos": ["*"], "destinations": destinations, "guard": guard}),
        ))
    };
    set_guard_mode(Value::Null);
    fixture
        .write_manifests("app", &[build_config_file(2, &old), web.clone()])
        .commit();
    let app = fixture
        .create_application("app", json!({"project": fixture.name}))
        .wait_until_ready();
    app.wait_for_condition("GuardWarning", &["app.ini", "DB_PASSWORD"]);
    assert_contains_all(&get_live_file(), &["port = 2"]);

    fixture
        .write_manifests("app", &[build_config_file(3, &new), web])
        .commit();
    app.refresh().wait_for_condition("GuardError", &["app.ini"]);
    let diff = fixture.run_keymount(&["diff", &app.name]).output;
    assert!(diff.contains("port = 3"), "{diff}");
    assert!(!diff.contains(&old), "{diff}");
    assert!(!diff.contains(&new), "{diff}");
    set_guard_mode(json!("warn"));
    wait_until("the revision is applied", || get_live_file().contains(&new));
    set_guard_mode(json!("strict"));
    app.wait_for_condition("GuardError", &["app.ini", "DB_PASSWORD"]);
}
