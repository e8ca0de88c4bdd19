//! The release artifacts: the chart, the manifests generated from it, and the images.

use std::collections::BTreeSet;
use std::fs;

use keymount_harness::*;

#[test]
fn generated_files_are_current() {
    let read_committed =
        |file: &str| fs::read_to_string(format!("{REPOSITORY_ROOT}/{file}")).unwrap();
    for (flags, file) in [
        (&[][..], "crds/keymount.yaml"),
        (&["--upstream"], "files/crds.yaml"),
    ] {
        let generated = run_command(&[&[KEYMOUNT_BINARY.as_str(), "crds"], flags].concat());
        assert!(
            generated == read_committed(&format!("charts/keymount/{file}")),
            "run `make generate`"
        );
    }
    assert!(
        run_command(&["scripts/manifests"]) == read_committed("deploy/keymount.yaml"),
        "run `make generate`"
    );
}

#[test]
fn api_server_accepts_plain_manifests() {
    let _fixture = TestFixture::new("plain");
    run_command(&[
        "kubectl",
        "apply",
        "--dry-run=server",
        "--validate=strict",
        "-f",
        "deploy/keymount.yaml",
    ]);
}

#[test]
fn chart_values_are_validated_and_rendered() {
    let render_chart = |values: &str| {
        try_run_command(
            &[
                "helm",
                "template",
                "secrets",
                "charts/keymount",
                "-n",
                "infra",
                "--set",
                values,
            ],
            "",
        )
        .map(|yaml| String::from_utf8(yaml).unwrap())
    };
    assert_contains_all(
        &render_chart("vault.adress=https://vault.test")
            .unwrap_err()
            .output,
        &["adress"],
    );
    assert_contains_all(
        &render_chart("vault.address=vault.test").unwrap_err().output,
        &["address"],
    );

    let customized = render_chart(
        "node.kubeletDir=/data/kubelet/,driverName=vault.example.com,vault.authMount=east",
    )
    .unwrap();
    assert_contains_all(
        &customized,
        &[
            "path: /data/kubelet/plugins/vault.example.com,",
            "--kubelet-dir=/data/kubelet\n",
            "name: vault.example.com",
            "--vault-auth-mount=east",
        ],
    );
    assert!(!customized.contains("/var/lib/kubelet"));
    assert!(!customized.contains("monitoring.coreos.com"));
    assert!(
        !render_chart("controller.enabled=false")
            .unwrap()
            .contains("[secrets]")
    );
    let with_monitoring =
        render_chart("monitoring.podMonitor=true,monitoring.prometheusRule=true,controller.tls.issuerRef.name=ca")
            .unwrap();
    assert_contains_all(
        &with_monitoring,
        &[
            "kind: PodMonitor",
            "alert: KeymountSecretsStale",
            "kind: Certificate",
            "--tls-secret=secrets-keymount-controller-tls",
        ],
    );
}

#[test]
fn edit_role_writes_classes_and_view_role_only_reads() {
    let fixture = TestFixture::new("roles");
    for (role, expected) in [("edit", [true, true]), ("view", [true, false])] {
        fixture.run_kubectl(&[
            "create",
            "rolebinding",
            role,
            "--clusterrole",
            role,
            "--user",
            role,
        ]);
        let is_allowed = |verb| {
            try_run_command(
                &[
                    "kubectl",
                    "auth",
                    "can-i",
                    verb,
                    "secretproviderclasses",
                    "-n",
                    &fixture.name,
                    "--as",
                    role,
                ],
                "",
            )
            .is_ok()
        };
        wait_until("the roles are aggregated", || {
            [is_allowed("list"), is_allowed("create")] == expected
        });
    }
}

#[test]
fn node_image_has_no_shell_and_both_images_can_be_pushed() {
    let _fixture = TestFixture::new("images");
    let root = format!("/proc/{}/root", chart::get_node_pid());
    let files = run_command(&[
        "find",
        &format!("{root}/"),
        "-xdev",
        "-type",
        "f",
        "-perm",
        "/111",
        "-printf",
        "%P\n",
    ]);
    assert_eq!(
        BTreeSet::from_iter(files.lines()),
        ["usr/local/bin/keymount", "usr/local/bin/keymount-env"].into()
    );
    assert!(
        fs::read_to_string(format!("{root}/etc/ssl/certs/ca-certificates.crt"))
            .unwrap()
            .contains("BEGIN CERTIFICATE")
    );

    let directory = tempfile::tempdir().unwrap();
    let address = format!("127.0.0.1:{}", find_free_port());
    let _registry = start_registry(directory.path(), json!({"http": {"addr": address}}));
    run_command(&[
        "scripts/push",
        "--plain-http",
        &format!("{address}/team"),
        "1.2",
    ]);
    for image in ["keymount-node", "keymount-controller"] {
        run_command(&[
            "ctr",
            "images",
            "pull",
            "--plain-http",
            &format!("{address}/team/{image}:1.2"),
        ]);
    }
}
