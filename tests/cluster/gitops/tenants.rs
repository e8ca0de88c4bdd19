//! Tenant Applications. Outside the trusted namespaces, an Application has only the permissions and
//! Secrets of its own namespace.

use super::*;

fn create_tenant_application(
    fixture: &GitOpsFixture,
    directory: &str,
    spec: Value,
) -> ApplicationHandle {
    ApplicationHandle::create(
        fixture
            .build_application(directory, spec)
            .with_namespace(&fixture.name),
    )
}

/// Waits for an error condition of any type whose message contains `fragment`.
#[track_caller]
fn wait_for_error(app: &ApplicationHandle, fragment: &str) {
    app.wait_for_any_condition(
        &["InvalidSpecError", "ComparisonError", "SyncError"],
        &[fragment],
    );
}

#[test]
fn tenant_and_children_are_limited_to_service_account_permissions() {
    let fixture = GitOpsFixture::new("tenant");
    fixture.write_manifests("own", &[build_config_map("own", "x")]);
    fixture.write_manifests("role", &[build_cluster_role(&fixture.name)]);
    fixture.write_manifests(
        "stray",
        &[build_config_map(&fixture.name, "x").with_namespace("default")],
    );
    fixture.write_manifests(
        "promoted",
        &[fixture.build_application("trusted", json!({"source": {"path": "role"}}))],
    );
    fixture
        .write_manifests(
            "parent",
            &[fixture
                .build_application("child", json!({"source": {"path": "role"}}))
                .with_namespace(&fixture.name)],
        )
        .commit();
    let own = create_tenant_application(&fixture, "own", json!({}));
    wait_for_error(&own, "keymount-deployer");
    fixture.create_deployer_account();
    own.refresh_and_wait_until_ready();
    fixture.set_config_map_value("own", "drift");
    fixture.wait_for_config_map_value("own", "x");

    let forbidden_commit = fixture
        .write_manifests(
            "own",
            &[
                build_config_map("own", "x"),
                build_config_map(&fixture.name, "x").with_namespace("default"),
            ],
        )
        .commit();
    wait_for_error(own.refresh(), "keymount-deployer");
    fixture.repo.revert_commit(&forbidden_commit);
    own.refresh_and_wait_until_ready();
    own.delete().wait_until_deleted();

    for directory in ["role", "stray", "promoted"] {
        wait_for_error(
            &create_tenant_application(&fixture, directory, json!({})),
            "keymount-deployer",
        );
    }
    create_tenant_application(&fixture, "parent", json!({}));
    wait_for_error(
        &ApplicationHandle {
            namespace: fixture.name.clone(),
            name: fixture.prefix_name("child"),
        },
        "keymount-deployer",
    );
    for path in [
        format!(
            "/apis/rbac.authorization.k8s.io/v1/clusterroles/{}",
            fixture.name
        ),
        format!("/api/v1/namespaces/default/configmaps/{}", fixture.name),
    ] {
        assert!(
            call_api("GET", &path, Value::Null).is_null(),
            "{path} exists"
        );
    }
    assert!(fixture.get_application("trusted").get_object().is_null());
}

#[test]
fn tenant_cannot_use_credentials_or_cache_of_another_namespace() {
    let fixture = GitOpsFixture::new("tenant-git");
    let private = GitRepository::new_private();
    fixture.create_deployer_account();
    let commit = private
        .write_file("app/map.yaml", build_config_map("private", "x"))
        .commit();
    apply_manifest(&build_repository_secret(&fixture.name, &private));
    let build_spec = |revision: &str| {
        json!({
            "source": {"repoURL": private.get_url(), "path": "app", "targetRevision": revision},
        })
    };
    fixture
        .create_application(
            "trusted",
            build_manual_sync_spec().with_patch(build_spec("main")),
        )
        .wait_for_status_field("/sync/revision", &commit);

    let apps = [("branch", "main"), ("commit", &commit)]
        .map(|(name, revision)| create_tenant_application(&fixture, name, build_spec(revision)));
    for app in &apps {
        app.wait_for_condition("ComparisonError", &[]);
        assert!(app.get_resource_status("private").is_null());
    }
    let wrong_password = json!({"stringData": {"password": generate_random_hex()}});
    apply_manifest(
        &build_repository_secret("own", &private)
            .with_namespace(&fixture.name)
            .with_patch(wrong_password),
    );
    apps[1].refresh().wait_for_condition("ComparisonError", &[]);
    assert_eq!(fixture.list_config_maps(), NO_NAMES);

    apps[1].delete_without_cascade();
    apply_manifest(&build_repository_secret("own", &private).with_namespace(&fixture.name));
    fixture.wait_for_config_map_value("private", "x");
}

#[test]
fn tenant_cannot_use_local_urls_remote_clusters_projects_or_trusted_resources() {
    let fixture = GitOpsFixture::new("tenant-reach");
    fixture.create_deployer_account();
    fixture.write_manifests("rival", &[build_config_map("held", "tenant")]);
    let trusted = fixture.deploy_manifests("trusted", &[build_config_map("held", "trusted")]);
    create_tenant_application(&fixture, "rival", json!({"priority": 100}))
        .wait_for_condition("SharedResourceWarning", &[&trusted.name]);
    assert_eq!(fixture.get_config_map_value("held"), "trusted");

    create_tenant_application(
        &fixture,
        "local",
        json!({"source": {"repoURL": "file:///tmp/none"}}),
    )
    .wait_for_rejection(&["local path"]);
    let config = json!({"bearerToken": generate_random_hex()}).to_string();
    let cluster = json!({
        "name": fixture.name,
        "server": format!("https://{HOST}:{}", find_free_port()),
        "config": config,
    });
    apply_manifest(&build_argo_secret("cluster", "cluster", cluster).with_namespace(&fixture.name));
    let remote =
        json!({"source": {"path": "rival"}, "destination": {"server": null, "name": fixture.name}});
    create_tenant_application(&fixture, "remote", remote)
        .wait_for_condition("InvalidSpecError", &["cluster"]);

    apply_manifest(&build_project(
        &fixture.name,
        json!({"sourceRepos": ["*"], "destinations": [{"server": "*", "namespace": "*"}]}),
    ));
    create_tenant_application(
        &fixture,
        "project",
        json!({"project": fixture.name, "source": {"path": "rival"}}),
    )
    .wait_for_condition("InvalidSpecError", &["sourceNamespaces"]);
}

#[test]
fn cli_does_not_apply_admin_permissions_to_tenant_application() {
    let fixture = GitOpsFixture::new("tenant-diff");
    let secret_value = generate_random_hex();
    fixture.create_deployer_account();
    apply_manifest(
        &build_secret(&fixture.name, json!({"word": secret_value})).with_namespace("default"),
    );
    // The guard does not track a value through hex encoding.
    fixture
        .write_chart(
            "app",
            "1.0.0",
            &build_config_map_template("copy", "printf \"%x\" .Values.word"),
        )
        .commit();
    let resource =
        json!({"apiVersion": "v1", "kind": "Secret", "name": fixture.name, "namespace": "default"});
    let cross_namespace_spec = json!({
        "source": {
            "path": "app",
            "helm": {"values": "word: {{ (getResource \"it\").data.word | b64dec | quote }}"},
        },
        "templateResourceRefs": [{"identifier": "it", "resource": resource}],
    });
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let server = format!("https://{}", listener.local_addr().unwrap());
    fixture.apply_manifest(
        build_argo_secret("cluster", "mine", json!({"server": server, "config": "{}"}))
            .with_namespace(&fixture.name),
    );
    let cases = [
        ("reads", cross_namespace_spec, "only its own namespace"),
        (
            "sends",
            json!({"source": {"path": "app"}, "destination": {"server": server}}),
            "nothing is sent there",
        ),
        (
            "opens",
            json!({"source": {"repoURL": fixture.repo.directory(), "path": "app"}}),
            "local path",
        ),
    ];
    for (name, spec, expected) in cases {
        let app = create_tenant_application(&fixture, name, spec);
        app.wait_for_rejection(&[]);
        for command in ["render", "diff"] {
            let CommandResult { exit_code, output } = fixture.run_keymount(&[command, &app.name]);
            assert_eq!(exit_code, 2, "{command} {name}: {output}");
            assert_contains_all(&output, &[expected]);
        }
    }
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}
