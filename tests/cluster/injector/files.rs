//! Pods written for the Vault Agent Injector.

use std::collections::BTreeMap;
use std::fs;

use super::*;
use crate::agent_templates::{get_mount_prefix, render_with_agent};
use crate::mounting::is_key_pair;
use keymount_harness::postgres::PostgresServer;

/// Builds the `template` stanzas that HashiCorp's injector gives the agent, with destinations under
/// `root`.
fn build_agent_stanzas(annotations: &BTreeMap<String, String>, root: &str) -> Vec<Value> {
    let declared = annotations.iter().filter(|(_, value)| !value.is_empty());
    let names = declared.filter_map(|(key, _)| {
        key.strip_prefix("agent-inject-secret-")
            .or(key.strip_prefix("agent-inject-template-"))
    });
    let build_stanza = |name: &str| {
        let get_for_name = |prefix: &str| annotations.get(&format!("{prefix}-{name}")).cloned();
        let get_or_global =
            |prefix: &str| get_for_name(prefix).or(annotations.get(prefix).cloned());
        let body = match annotations.get("agent-inject-default-template") {
            Some(_) => "{{ .Data | toJSON }}\n",
            None => "{{ range $k, $v := .Data }}{{ $k }}: {{ $v }}\n{{ end }}",
        };
        let build_default_template = || {
            format!(
                "{{{{ with secret {:?} }}}}{body}{{{{ end }}}}",
                get_for_name("agent-inject-secret").unwrap()
            )
        };
        let file = get_for_name("agent-inject-file").unwrap_or(
            if get_or_global("preserve-secret-case").is_some() {
                name.into()
            } else {
                name.to_lowercase()
            },
        );
        let volume_path = get_or_global("secret-volume-path").unwrap_or("/vault/secrets".into());
        let contents = get_for_name("agent-inject-template").unwrap_or_else(build_default_template);
        // Merging into an empty object removes the null fields.
        merge_json(
            json!({}),
            json!({
                "destination": format!("{root}{volume_path}/{file}"),
                "contents": contents,
                "perms": get_for_name("agent-inject-perms").map(|mode| format!("{mode:0>4}")),
                "left_delimiter": get_for_name("agent-template-left-delim"),
                "right_delimiter": get_for_name("agent-template-right-delim"),
            }),
        )
    };
    names
        .collect::<std::collections::BTreeSet<_>>()
        .into_iter()
        .map(build_stanza)
        .collect()
}

#[test]
fn annotations_produce_same_files_as_vault_agent() {
    let fixture = TestFixture::new("charts");
    fixture.set_granted_paths(&[&format!("{}-*", get_mount_prefix())]);
    let sets: BTreeMap<String, BTreeMap<String, String>> = serde_saphyr::from_str(
        &include_str!("annotation_sets.yaml").replace("MOUNT", get_mount_prefix()),
    )
    .unwrap();
    assert!(sets.len() >= 10);
    let pods: Vec<_> = sets
        .iter()
        .map(|(name, annotations)| {
            fixture.create_pod_from(fixture.build_annotated_pod(
                name,
                build_agent_annotations(&fixture, json!(annotations)),
                json!({}),
            ))
        })
        .collect();
    let expected = tempfile::tempdir().unwrap();
    let get_root = |name: &str| format!("{}/{name}", expected.path().display());
    render_with_agent(
        sets.iter()
            .flat_map(|(name, annotations)| build_agent_stanzas(annotations, &get_root(name)))
            .collect(),
    );

    let files = "find vault run/secrets opt config -type f 2>/dev/null | sort";
    let listing = format!("for f in $({files}); do stat -c '%n %a' $f; od -c $f; done");
    for ((name, annotations), pod) in sets.iter().zip(pods) {
        let pod = pod.wait_until_running();
        let agent_listing = run_command(&[
            "busybox",
            "sh",
            "-c",
            &format!("cd {}; {listing}", get_root(name)),
        ]);
        assert!(!agent_listing.is_empty());
        assert_eq!(
            pod.exec_shell(&format!("cd /; {listing}")),
            agent_listing,
            "{name}"
        );
        let owner = if annotations.contains_key("agent-run-as-user") {
            "1001:0\n"
        } else {
            "100:1000\n"
        };
        assert_eq!(
            pod.exec_shell(&format!("cd /; {files} | xargs stat -c %u:%g | uniq")),
            owner,
            "{name}"
        );
        assert_eq!(get_array(&pod.get_object()["spec"]["containers"]).len(), 1);
    }
}

#[test]
fn injected_volume_is_writable_and_symlinks_are_not_followed() {
    let fixture = TestFixture::new("writable");
    let template = build_field_template(
        &format!(
            "{:?}",
            fixture.write_kv_secret("app", json!({"value": "one"}))
        ),
        "data.value",
    );
    let annotations = json!({
        "agent-inject-template-top": template,
        "agent-inject-template-deep": template,
        "agent-inject-file-deep": "sub/deep",
        "agent-inject-template-run": "#!/bin/sh\necho ran",
        "agent-inject-perms-run": "755",
        "agent-inject-token": "true",
        "agent-inject-containers": "main",
        "template-static-secret-render-interval": "1s",
    });
    let mounts = json!({
        "volumeMounts": [{"name": "vault-secrets", "mountPath": "/etc/app.conf", "subPath": "top"}],
    });
    let mut manifest = fixture.build_annotated_pod(
        "app",
        build_agent_annotations(&fixture, annotations),
        mounts,
    );
    let other = merge_json(
        manifest["spec"]["containers"][0].clone(),
        json!({"name": "other", "volumeMounts": null}),
    );
    manifest["spec"]["initContainers"] = json!([merge_json(
        other.clone(),
        json!({"name": "init", "command": ["cp", "/vault/secrets/top", "/vault/secrets/copy"]})
    )]);
    manifest["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .push(other);
    manifest["spec"]["securityContext"] = json!({"fsGroup": 2000});
    let pod = fixture.create_pod_from(manifest).wait_until_running();
    assert_eq!(
        pod.exec_shell(
            "cd /vault/secrets; cat /etc/app.conf copy; ./run; stat -c '%a %u:%g %F' . token sub"
        ),
        "oneoneran\n3777 0:2000 directory\n640 100:2000 regular file\n755 100:2000 directory\n"
    );
    assert!(pod.get_object()["spec"]["containers"][1]["volumeMounts"].is_null());
    let token = fixture.vault.write(
        "auth/token/lookup",
        json!({"token": pod.exec_shell("cat /vault/secrets/token")}),
    );
    assert_eq!(token["data"]["meta"]["role"], fixture.name);

    pod.exec_bytes("rm /vault/secrets/run");
    wait_until("the deleted file is restored", || {
        pod.exec_shell("/vault/secrets/run; true") == "ran\n"
    });

    // Kubelet's directory has the same path in the node's container, so a symlink into it would
    // resolve there.
    let link_target = format!("/var/lib/kubelet/pods/{}/bait", pod.uid);
    fs::create_dir(&link_target).unwrap();
    fs::write(format!("{link_target}/top"), "untouched").unwrap();
    pod.exec_bytes(&format!(
        "cd /vault/secrets; rm -r top sub; ln -s {link_target}/top top; ln -s {link_target} sub; touch ..pending"
    ));
    fixture.write_kv_secret("app", json!({"value": "two"}));
    fixture.wait_for_event(
        "app",
        "SecretsStale",
        "a link or a file in place of its directory",
    );
    pod.exec_bytes("rm /vault/secrets/sub");
    wait_until("both files are replaced", || {
        pod.exec_shell("cat /vault/secrets/top /vault/secrets/sub/deep; true") == "twotwo"
    });
    assert_eq!(
        run_command(&[
            "sh",
            "-c",
            &format!("ls {link_target}; cat {link_target}/top")
        ]),
        "top\nuntouched"
    );
}

#[test]
fn template_is_read_from_config_map_and_ca_from_secret() {
    let fixture = TestFixture::new("sources");
    let template = build_field_template(
        &format!(
            "{:?}",
            fixture.write_kv_secret("app", json!({"value": "read"}))
        ),
        "data.value",
    );
    fixture.create_object(
        "configmaps",
        json!({"metadata": {"name": "templates"}, "data": {"key": template}}),
    );
    let unrelated_ca = rcgen::generate_simple_self_signed(["other".into()])
        .unwrap()
        .cert
        .pem();
    fixture.create_object(
        "secrets",
        json!({
            "metadata": {"name": "tls"},
            "stringData": {"ca.pem": read_pki_file("ca.crt"), "other.pem": unrelated_ca},
        }),
    );
    fixture.write_role(&fixture.name, json!({"audience": "extra"}));
    let create_pod = |name, ca| {
        let annotations = json!({
            "agent-inject-template-file-app": "/templates/app.ctmpl",
            "agent-copy-volume-mounts": "main",
            "tls-secret": "tls",
            "ca-cert": ca,
            "agent-service-account-token-volume-name": "token",
        });
        let mut pod = fixture.build_annotated_pod(
            name,
            build_agent_annotations(&fixture, annotations),
            json!({"volumeMounts": [{"name": "templates", "mountPath": "/templates"}]}),
        );
        pod["spec"]["volumes"] = json!([
            {
                "name": "templates",
                "configMap": {"name": "templates", "items": [{"key": "key", "path": "app.ctmpl"}]},
            },
            {
                "name": "token",
                "projected": {
                    "sources": [{"serviceAccountToken": {"audience": "extra", "path": "token"}}],
                },
            },
        ]);
        fixture.create_pod_from(pod)
    };
    let secret_ca = create_pod("own", "/vault/tls/ca.pem");
    let cluster_ca = create_pod(
        "cluster",
        "/run/secrets/kubernetes.io/serviceaccount/ca.crt",
    );
    let wrong_ca = create_pod("wrong", "/vault/tls/other.pem");
    assert_eq!(
        [secret_ca, cluster_ca].map(|pod| pod
            .wait_until_running()
            .exec_shell("cat /vault/secrets/app")),
        ["read", "read"]
    );
    assert_contains_all(
        &wrong_ca.wait_for_mount_error(),
        &[
            "injected volume \"vault-secrets\"",
            "certificate check failed",
        ],
    );
}

#[test]
fn certificate_and_key_match_across_directories() {
    let fixture = TestFixture::new("pair");
    let issue = format!(
        "\"{}/issue/web\" \"common_name=web.test\"",
        fixture.enable_pki()
    );
    let annotations = json!({
        "agent-inject-template-tls.crt": build_field_template(&issue, "certificate"),
        "agent-inject-template-tls.key": build_field_template(&issue, "private_key"),
        "secret-volume-path-tls.key": "/keys",
        "agent-pre-populate-only": "true",
    });
    let pod = fixture
        .create_pod_from(fixture.build_annotated_pod(
            "app",
            build_agent_annotations(&fixture, annotations),
            json!({}),
        ))
        .wait_until_running();
    assert!(is_key_pair(
        &pod.exec_shell("cat /vault/secrets/tls.crt"),
        &pod.exec_shell("cat /keys/tls.key")
    ));
}

#[test]
fn job_completes_and_lease_is_revoked_according_to_annotations() {
    let fixture = TestFixture::new("jobs");
    let postgres = PostgresServer::start(&fixture, "1h", "2h");
    let user_template = json!({
        "agent-inject-template-user": build_field_template(&format!("\"{}/creds/app\"", postgres.mount), "username"),
    });
    let build_annotations = |extra_annotations| {
        build_agent_annotations(
            &fixture,
            merge_json(user_template.clone(), extra_annotations),
        )
    };
    let jobs = [
        ("agent", build_annotations(json!({}))),
        (
            "revoking",
            build_annotations(
                json!({"agent-revoke-on-shutdown": "true", "agent-revoke-grace": "1"}),
            ),
        ),
        (
            "ours",
            merge_json(
                build_annotations(json!({"agent-inject": null})),
                build_keymount_annotations(&fixture),
            ),
        ),
    ];
    let [agent_user, revoking_user, keymount_user] = jobs.map(|(name, annotations)| {
        let pod = disable_restart(fixture.build_annotated_pod(
            name,
            annotations.clone(),
            json!({"command": ["cat", "/vault/secrets/user"]}),
        ));
        let template = json!({"metadata": {"annotations": annotations}, "spec": pod["spec"]});
        fixture.apply_manifest(json!({
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": name},
            "spec": {"template": template},
        }));
        wait_until("the Job completes", || {
            fixture.get_object(&format!("jobs/{name}"))["status"]["succeeded"] == 1
        });
        let pod =
            fixture.get_object(&format!("pods?labelSelector=job-name={name}"))["items"][0].take();
        assert_eq!(get_array(&pod["spec"]["containers"]).len(), 1);
        assert!(pod["spec"]["initContainers"].is_null());
        PodHandle::from_object(&fixture, &pod).read_log()
    });
    wait_until("both users are revoked", || {
        !postgres.has_user(&revoking_user) && !postgres.has_user(&keymount_user)
    });
    assert!(
        postgres.has_user(&agent_user),
        "the agent does not revoke by default"
    );
}

#[test]
fn pre_populate_annotations_control_first_render_and_refresh() {
    let fixture = TestFixture::new("populate");
    let template = build_field_template(&format!("\"secret/{}/app\"", fixture.name), "data.value");
    let create_pod = |name, mode: &str, value| {
        let annotations = json!({
            "agent-inject-template-app": template,
            "template-static-secret-render-interval": "1s",
            mode: value,
        });
        fixture
            .create_pod_from(fixture.build_annotated_pod(
                name,
                build_agent_annotations(&fixture, annotations),
                json!({}),
            ))
            .wait_until_running()
    };
    let refreshing = create_pod("eager", "agent-pre-populate", "false");
    assert_eq!(refreshing.exec_shell("ls /vault/secrets"), "");
    fixture.write_kv_secret("app", json!({"value": "one"}));
    let fixed = create_pod("fixed", "agent-pre-populate-only", "true");
    let entry = format!(
        "- {{objectName: app, secretPath: secret/{}/app, secretKey: value}}",
        fixture.name
    );
    fixture.apply_class_with(
        "app",
        &entry,
        json!({"parameters": {"refreshInterval": "1s"}}),
    );
    let mixed = fixture.create_pod_with("mixed", "app", |pod| {
        let annotations =
            json!({"agent-inject-template-app": template, "agent-pre-populate-only": "true"});
        pod["metadata"]["annotations"] = build_agent_annotations(&fixture, annotations);
    });
    let mixed = mixed.wait_until_running();
    for value in ["two", "three"] {
        fixture.write_kv_secret("app", json!({"value": value}));
        wait_until("the refreshing pod has the new value", || {
            refreshing.exec_shell("cat /vault/secrets/app; true") == value
        });
    }
    fixture.run_refresh("pod/fixed").unwrap();
    assert_eq!(fixed.exec_shell("cat /vault/secrets/app"), "one");
    wait_until("the class volume has the new value", || {
        mixed.exec_shell("cat /secrets/app") == "three"
    });
    assert_eq!(mixed.exec_shell("cat /vault/secrets/app"), "one");
}

#[test]
fn class_annotation_mounts_class_with_default_role() {
    let fixture = TestFixture::new("short");
    fixture.write_role(&format!("{}.app", fixture.name), json!({}));
    fixture.apply_class_with(
        "app",
        &fixture.write_secret_entry("value", "read"),
        json!({"parameters": {"roleName": null}}),
    );
    let reference = format!("vault:secret/{}/value#value", fixture.name);
    let container = json!({
        "command": ["sh", "-c", "cat /vault/secrets/value; echo $VALUE"],
        "env": build_env([("VALUE", &reference)]),
    });
    let pod = fixture.create_pod_from(disable_restart(fixture.build_annotated_pod(
        "app",
        json!({"keymount.dev/inject": "true", "keymount.dev/class": "app"}),
        container,
    )));
    assert_eq!(pod.wait_for_output(), "readread\n");
}
