//! Each source type, rendered by the controller's image. The module `sources` tests the details.

use super::*;

#[test]
fn directory_source_supports_recursion_globs_and_lists() {
    let fixture = GitOpsFixture::new("folder");
    let list = json!({
        "apiVersion": "v1",
        "kind": "ConfigMapList",
        "items": [build_config_map("listed", "x")],
    });
    fixture.write_manifests("app/deep/er", &[build_config_map("deep", "x"), list]);
    fixture.write_manifests("app/drafts", &[build_config_map("excluded", "x")]);
    fixture
        .repo
        .write_file("app/other.json", build_config_map("not-included", "x"))
        .commit();
    let directory = json!({"recurse": true, "include": "*.{yaml,yml}", "exclude": "drafts/*"});
    fixture
        .create_application("app", json!({"source": {"directory": directory}}))
        .wait_until_ready();
    assert_eq!(fixture.list_config_maps(), ["deep", "listed"]);
}

#[test]
fn file_encodings_and_yaml_variants_match_kubectl() {
    let fixture = GitOpsFixture::new("as-saved");
    let format_config_map = |name: &str, data: &str| {
        format!("apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {name}\ndata:\n{data}")
    };
    fixture
        .repo
        .write_file(
            "app/crlf.yaml",
            [
                format_config_map("crlf", "  text: |\n    one\n    two\n"),
                format_config_map("second", "  a: b\n"),
            ]
            .join("---\n")
            .replace('\n', "\r\n"),
        )
        .write_file(
            "app/bom.yml",
            format!("\u{feff}{}", format_config_map("bom", "  word: été\n")),
        )
        .write_file(
            "app/sparse.yaml",
            format!(
                "# A comment\n---\n---\n# Another\n--- # and\n{}---\n",
                format_config_map("sparse", "  date: 2024-01-01\n")
            ),
        )
        .write_file("app/empty.yaml", "")
        .write_file(
            "app/anchors.yaml",
            format_config_map("anchors", "  <<: &base {a: &word one}\n  b: *word\n"),
        )
        .write_file(
            "app/tabs.json",
            format!("{:#}", build_config_map("json", "a/b")).replace("  ", "\t"),
        )
        .commit();
    fixture
        .create_application("app", json!({}))
        .wait_until_ready();

    let kubectl_namespace = fixture.prefix_name("kubectl");
    apply_manifest(&build_namespace(&kubectl_namespace));
    run_command(&[
        "kubectl",
        "-n",
        &kubectl_namespace,
        "apply",
        "-f",
        fixture.repo.directory().join("app").to_str().unwrap(),
    ]);
    let read_config_maps = |namespace: &str| {
        let columns = r#"jsonpath={range .items[*]}{.metadata.name} {.data}{"\n"}{end}"#;
        run_command(&[
            "kubectl",
            "-n",
            namespace,
            "get",
            "configmaps",
            "--field-selector=metadata.name!=kube-root-ca.crt",
            "-o",
            columns,
        ])
    };
    assert_eq!(
        read_config_maps(&fixture.name),
        read_config_maps(&kubectl_namespace)
    );
    assert_eq!(fixture.list_config_maps().len(), 6);
}

#[test]
fn overlay_supports_base_chart_and_image_overrides() {
    let fixture = GitOpsFixture::new("overlay");
    fixture
        .write_manifests("base", &[build_deployment("web", 0)])
        .write_file("base/kustomization.yaml", "resources: [objects.yaml]");
    fixture
        .write_chart(
            "app/charts/extra",
            "1.0.0",
            &build_config_map_template("inflated", ".Values.word"),
        )
        .write_file("app/charts/extra/values.yaml", "word: default");
    let charts =
        json!([{"name": "extra", "releaseName": "extra", "valuesInline": {"word": "inline"}}]);
    fixture
        .repo
        .write_file(
            "app/kustomization.yaml",
            json!({"resources": ["../base"], "helmCharts": charts}),
        )
        .commit();
    let app = fixture
        .create_application(
            "app",
            json!({"source": {"kustomize": {"images": ["lab.test/busybox:2"]}}}),
        )
        .wait_until_ready();
    let get_image = || {
        fixture.get_object("deployments/web")["spec"]["template"]["spec"]["containers"][0]["image"]
            .clone()
    };
    assert_eq!(get_image(), "lab.test/busybox:2");
    assert_eq!(fixture.get_config_map_value("inflated"), "inline");

    fixture
        .write_manifests(
            "base",
            &[
                build_deployment("web", 0),
                build_config_map("from-base", "x"),
            ],
        )
        .commit();
    app.refresh_and_wait_until_ready();
    assert_eq!(fixture.get_config_map_value("from-base"), "x");

    let function = json!({
        "metadata": {"annotations": {"config.kubernetes.io/function": "exec:\n  path: ksops\n"}},
    });
    fixture.repo.write_file(
        "app/secrets.yaml",
        build_object("viaduct.ai/v1", "ksops", "secrets", function),
    );
    fixture
        .repo
        .write_file("app/kustomization.yaml", "generators: [secrets.yaml]")
        .commit();
    app.refresh()
        .wait_for_condition("ComparisonError", &["ksops"]);
}

#[test]
fn git_chart_receives_dependencies_value_files_and_capabilities() {
    let fixture = GitOpsFixture::new("helm");
    let templates = [
        build_config_map_template("values", r#"print .Values.a " " .Values.b " " .Values.c"#),
        build_config_map_template(
            "cluster",
            r#"print .Capabilities.KubeVersion.Minor " " (.Capabilities.APIVersions.Has "keymount.dev/v1alpha1/Application")"#,
        ),
    ];
    fixture.write_chart(
        "library",
        "1.0.0",
        &build_config_map_template("dependency", ".Release.Name"),
    );
    let dependencies =
        json!([{"name": "library", "version": "1.0.0", "repository": "file://../library"}]);
    fixture
        .write_chart("app", "1.0.0", &templates.join("---\n"))
        .write_file(
            "app/Chart.yaml",
            json!({
                "apiVersion": "v2",
                "name": "app",
                "version": "1.0.0",
                "dependencies": dependencies,
            }),
        )
        .write_file("app/values.yaml", "{a: chart, b: chart, c: chart}")
        .write_file("clusters/east.yaml", "{b: east, c: east}")
        .commit();
    let helm = json!({
        "releaseName": "shop",
        "valueFiles": ["../clusters/east.yaml"],
        "parameters": [{"name": "c", "value": "set"}],
    });
    fixture
        .create_application("app", json!({"source": {"helm": helm}}))
        .wait_until_ready();
    let minor = get_string(&call_api("GET", "/version", Value::Null)["minor"]);
    assert_eq!(
        ["values", "cluster", "dependency"].map(|name| fixture.get_config_map_value(name)),
        ["chart east set", &format!("{minor} true"), "shop"]
    );
}

#[test]
fn chart_is_resolved_by_range_from_repository_or_registry_with_git_values() {
    let fixture = GitOpsFixture::new("published");
    let directory = tempfile::tempdir().unwrap();
    let address = format!("{HOST}:{}", find_free_port());
    let tls = json!({
        "certificate": get_lab_path("pki/server.crt"),
        "key": get_lab_path("pki/server.key"),
    });
    let _registry = start_registry(
        directory.path(),
        json!({"http": {"addr": address, "tls": tls}}),
    );
    let owner = &fixture.repo.owner;
    let ca = get_lab_path("pki/ca.crt");
    let repository = format!("https://{HOST}:3000/api/packages/{}/helm", owner.name);
    for version in ["1.0.0", "1.1.0", "2.0.0"] {
        fixture.write_chart(
            "web",
            version,
            &build_config_map_template(
                "{{ .Release.Name }}",
                r#"print .Chart.Version " " .Values.word"#,
            ),
        );
        run_command(&[
            "helm",
            "package",
            fixture.repo.directory().join("web").to_str().unwrap(),
            "-d",
            directory.path().to_str().unwrap(),
        ]);
        let archive = directory.path().join(format!("web-{version}.tgz"));
        run_command(&[
            "helm",
            "push",
            archive.to_str().unwrap(),
            &format!("oci://{address}/charts"),
            "--ca-file",
            ca.to_str().unwrap(),
        ]);
        let upload = HTTP_CLIENT
            .post(format!("{repository}/api/charts"))
            .basic_auth(&owner.name, Some(&owner.password));
        assert_eq!(
            send_request(upload.body(std::fs::read(archive).unwrap())).status,
            201
        );
    }
    fixture
        .repo
        .write_file("values/prod.yaml", "word: one")
        .commit();

    let apps = [
        ("repository", repository),
        ("registry", format!("{address}/charts")),
    ]
    .map(|(name, url)| {
        let helm = json!({"releaseName": name, "valueFiles": ["$values/values/prod.yaml"]});
        let sources = json!([
            {"repoURL": url, "chart": "web", "targetRevision": "1.*", "helm": helm},
            {"repoURL": fixture.repo.get_url(), "ref": "values"},
        ]);
        fixture
            .create_application(name, json!({"source": null, "sources": sources}))
            .wait_until_ready()
    });
    assert_eq!(
        [
            fixture.get_config_map_value("repository"),
            fixture.get_config_map_value("registry")
        ],
        ["1.1.0 one"; 2]
    );
    fixture
        .repo
        .write_file("values/prod.yaml", "word: two")
        .commit();
    for app in &apps {
        app.refresh_and_wait_until_ready();
    }
    assert_eq!(
        [
            fixture.get_config_map_value("repository"),
            fixture.get_config_map_value("registry")
        ],
        ["1.1.0 two"; 2]
    );
}

#[test]
fn revision_accepts_branch_tag_commit_or_range() {
    let fixture = GitOpsFixture::new("revisions");
    let commits = ["v1.0.0", "v1.1.0", "v2.0.0"].map(|tag| {
        let commit = fixture
            .write_manifests("app", &[build_config_map("version", tag)])
            .commit();
        fixture.repo.push_tag(tag);
        commit
    });
    fixture
        .write_manifests("app", &[build_config_map("version", "head")])
        .commit();
    let app = fixture.create_application("app", json!({}));
    for (revision, version) in [
        ("v1.0.0", "v1.0.0"),
        ("HEAD", "head"),
        (&commits[2], "v2.0.0"),
        ("1.*", "v1.1.0"),
    ] {
        app.patch_spec(json!({"source": {"targetRevision": revision}}));
        fixture.wait_for_config_map_value("version", version);
    }
    app.wait_for_status_field("/sync/revision", &commits[1]);
}

#[test]
fn private_repository_is_fetched_over_https_and_ssh_with_known_host() {
    let fixture = GitOpsFixture::new("private");
    let repo = GitRepository::new_private();
    repo.write_file("https/map.yaml", build_config_map("https", "x"))
        .write_file("ssh/map.yaml", build_config_map("ssh", "x"))
        .commit();
    let https = fixture.create_application("https", json!({"source": {"repoURL": repo.get_url()}}));
    https.wait_for_condition("ComparisonError", &[]);
    apply_manifest(&build_argo_secret(
        "repository",
        &fixture.prefix_name("bare"),
        json!({"url": repo.get_url()}),
    ));
    let account = json!({
        "url": repo.owner.get_url(),
        "username": repo.owner.name,
        "password": repo.owner.password,
    });
    apply_manifest(
        &build_argo_secret("repo-creds", &fixture.prefix_name("account"), account)
            .with_namespace("argocd"),
    );
    fixture.wait_for_config_map_value("https", "x");

    let key = json!({"url": repo.get_ssh_url(), "sshPrivateKey": repo.create_deploy_key()});
    apply_manifest(&build_argo_secret(
        "repository",
        &fixture.prefix_name("key"),
        key,
    ));
    let ssh = fixture.create_application("ssh", json!({"source": {"repoURL": repo.get_ssh_url()}}));
    ssh.wait_for_condition("ComparisonError", &["argocd-ssh-known-hosts-cm"]);
    let hosts = json!({"data": {"ssh_known_hosts": git_server::read_known_hosts()}});
    apply_manifest(
        &build_object("v1", "ConfigMap", "argocd-ssh-known-hosts-cm", hosts)
            .with_namespace(SYSTEM_NAMESPACE),
    );
    fixture.wait_for_config_map_value("ssh", "x");
    let logs = chart::read_controller_logs();
    assert!(!logs.contains(&repo.owner.password));
    assert!(!logs.contains("PRIVATE KEY"));
}

#[test]
fn renderer_cannot_read_outside_checkout() {
    let fixture = GitOpsFixture::new("confined");
    // The target is the lab's CA in the controller's pod, which is harmless and outside every
    // checkout.
    let outside = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt";
    fixture.write_chart(
        "link",
        "1.0.0",
        &build_config_map_template("link", r#".Files.Get "file""#),
    );
    std::os::unix::fs::symlink(outside, fixture.repo.directory().join("link/file")).unwrap();
    let generator = json!({"configMapGenerator": [{"name": "generated", "files": [outside]}]});
    fixture
        .repo
        .write_file("generator/kustomization.yaml", generator);
    fixture
        .write_chart(
            "values",
            "1.0.0",
            &build_config_map_template("values", "toJson .Values"),
        )
        .commit();

    let path_traversal =
        json!({"source": {"helm": {"valueFiles": [format!("{}{outside}", "/..".repeat(12))]}}});
    for app in [
        fixture.create_application("link", json!({})),
        fixture.create_application("generator", json!({})),
        fixture.create_application("values", path_traversal),
    ] {
        assert!(!app.wait_for_rejection(&[]).contains("CERTIFICATE"));
    }
    assert_eq!(fixture.list_config_maps(), NO_NAMES);
}
