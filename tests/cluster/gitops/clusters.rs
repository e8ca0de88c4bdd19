//! Other clusters as destinations.

use base64::Engine;

use super::*;

fn read_pki_file_as_base64(file: &str) -> String {
    base64::engine::general_purpose::STANDARD.encode(read_pki_file(file))
}

/// Registers the second API server as `name`.
fn register_remote_cluster(name: &str, config: Value, secret_fields: Value) {
    let config = json!({"tlsClientConfig": {"caData": read_pki_file_as_base64("ca.crt")}})
        .with_patch(config)
        .to_string();
    apply_manifest(&build_argo_secret(
        "cluster",
        name,
        json!({"name": name, "server": remote_cluster::get_server_url(), "config": config})
            .with_patch(secret_fields),
    ));
}

fn build_named_destination(name: &str) -> Value {
    json!({"destination": {"server": null, "name": name}})
}

fn get_remote_config_map_value(fixture: &GitOpsFixture, name: &str) -> String {
    get_string(
        &remote_cluster::call_api(
            "GET",
            &fixture.get_api_path(&format!("configmaps/{name}")),
            Value::Null,
        )["data"]["value"],
    )
}

#[test]
fn remote_cluster_is_synced_healed_and_pruned_with_client_certificate() {
    let fixture = GitOpsFixture::new("remote");
    let identity = json!({
        "certData": read_pki_file_as_base64("admin.crt"),
        "keyData": read_pki_file_as_base64("admin.key"),
    });
    register_remote_cluster(
        &fixture.name,
        json!({"tlsClientConfig": identity}),
        json!({}),
    );
    fixture
        .write_manifests(
            "app",
            &[
                build_config_map("kept", "x"),
                build_config_map("dropped", "x"),
            ],
        )
        .commit();
    let options = json!({"syncPolicy": {"syncOptions": ["CreateNamespace=true"]}});
    let app = fixture
        .create_application(
            "app",
            build_named_destination(&fixture.name).with_patch(options),
        )
        .wait_until_ready();
    assert_eq!(get_remote_config_map_value(&fixture, "kept"), "x");
    assert_eq!(fixture.list_config_maps(), [""; 0]);
    app.run_sync(&[]).assert_exit_code(0);
    assert_eq!(
        fixture
            .run_keymount(&["diff", &app.name])
            .assert_exit_code(0),
        ""
    );

    remote_cluster::call_api(
        "PATCH",
        &fixture.get_api_path("configmaps/kept"),
        json!({"data": {"value": "drift"}}),
    );
    wait_until("self-heal restores the ConfigMap", || {
        get_remote_config_map_value(&fixture, "kept") == "x"
    });
    // An object of the same name in the local cluster is a different object.
    fixture.deploy_manifests("local", &[build_config_map("dropped", "local")]);
    fixture
        .write_manifests("app", &[build_config_map("kept", "x")])
        .commit();
    app.refresh_and_wait_until_ready();
    assert_eq!(get_remote_config_map_value(&fixture, "dropped"), "");
    assert_eq!(fixture.get_config_map_value("dropped"), "local");
    app.delete().wait_until_deleted();
    assert_eq!(get_remote_config_map_value(&fixture, "kept"), "");
}

#[test]
fn namespace_scoped_token_is_sufficient_and_can_be_rotated() {
    let fixture = GitOpsFixture::new("remote-token");
    let kubectl_create = |arguments: &[&str]| {
        run_command(
            &[
                &[
                    "kubectl",
                    "--server",
                    remote_cluster::get_server_url(),
                    "-n",
                    &fixture.name,
                    "create",
                ],
                arguments,
            ]
            .concat(),
        )
    };
    kubectl_create(&["namespace", &fixture.name]);
    kubectl_create(&["serviceaccount", "deployer"]);
    kubectl_create(&[
        "rolebinding",
        "deployer",
        "--clusterrole=cluster-admin",
        &format!("--serviceaccount={}:deployer", fixture.name),
    ]);
    // The server's address on the pod bridge is one that no other test's cluster Secret has.
    let server = remote_cluster::get_server_url().replace(HOST, "10.244.0.1");
    let namespace_scope = json!({"namespaces": fixture.name, "server": server});
    let register_with_token = |token: &str| {
        register_remote_cluster(
            &fixture.name,
            json!({"bearerToken": token, "tlsClientConfig": {"serverName": "localhost"}}),
            namespace_scope.clone(),
        );
    };
    let invalid_token = generate_random_hex();
    register_with_token(&invalid_token);
    fixture
        .write_manifests("app", &[build_config_map("settings", "x")])
        .commit();
    let app = fixture.create_application("app", json!({"destination": {"server": server}}));
    assert!(!app.wait_for_rejection(&[]).contains(&invalid_token));

    register_with_token(kubectl_create(&["token", "deployer"]).trim());
    let app = app.wait_until_ready();
    remote_cluster::call_api(
        "DELETE",
        &fixture.get_api_path("configmaps/settings"),
        Value::Null,
    );
    wait_until("self-heal restores the ConfigMap", || {
        get_remote_config_map_value(&fixture, "settings") == "x"
    });
    fixture
        .write_manifests(
            "app",
            &[build_config_map("settings", "x").with_namespace("default")],
        )
        .commit();
    app.refresh().wait_for_rejection(&["default"]);
}

#[test]
fn unknown_cluster_and_exec_plugin_are_rejected() {
    let fixture = GitOpsFixture::new("remote-exec");
    fixture
        .write_manifests("app", &[build_config_map("never", "x")])
        .commit();
    let app = fixture.create_application("app", build_named_destination(&fixture.name));
    app.wait_for_condition("InvalidSpecError", &[&fixture.name]);
    let unreachable_server = json!({"server": format!("https://{HOST}:{}", find_free_port())});
    register_remote_cluster(
        &fixture.name,
        json!({"execProviderConfig": {"command": "true"}}),
        unreachable_server,
    );
    app.wait_for_rejection(&["execProviderConfig"]);
}
