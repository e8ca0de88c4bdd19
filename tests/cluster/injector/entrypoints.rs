//! Containers with no `command`.

use std::sync::Arc;

use axum::response::IntoResponse;
use http::{HeaderMap, StatusCode, Uri};
use parking_lot::Mutex;

use super::*;
use keymount_harness::chart::MIRROR_PORT;

fn create_pull_secret(fixture: &TestFixture, name: &str, registry: &str, password: &str) {
    let config = json!({"auths": {registry: {"username": "user", "password": password}}});
    fixture.create_object(
        "secrets",
        json!({
            "metadata": {"name": name},
            "type": "kubernetes.io/dockerconfigjson",
            "stringData": {".dockerconfigjson": config.to_string()},
        }),
    );
}

fn build_pod_without_command(
    fixture: &TestFixture,
    image: &str,
    secret: &str,
    args: Value,
) -> Value {
    let reference = format!(
        "vault:{}#value",
        fixture.write_kv_secret("app", json!({"value": "read"}))
    );
    let pod = fixture.build_annotated_pod(
        "app",
        build_keymount_annotations(fixture),
        json!({
            "image": image,
            "command": null,
            "args": args,
            "env": build_env([("V", &reference)]),
        }),
    );
    merge_json(
        disable_restart(pod),
        json!({"spec": {"imagePullSecrets": [{"name": secret}]}}),
    )
}

#[test]
fn entrypoint_is_read_from_private_registry_or_mirror_and_cached() {
    let fixture = TestFixture::new("registry");
    let directory = tempfile::tempdir().unwrap();
    let address = format!("{HOST}:{MIRROR_PORT}");
    let password = generate_random_hex();
    let registry = start_private_registry(directory.path(), &address, "user", &password);
    let image = format!("{address}/team/app:1");
    run_command(&[
        "lab",
        "image",
        &image,
        get_lab_path("busybox").to_str().unwrap(),
        "sh",
        "-c",
        "echo $V $(echo $$) $0",
    ]);
    run_command(&[
        "ctr",
        "images",
        "push",
        "--tlscacert",
        get_lab_path("pki/ca.crt").to_str().unwrap(),
        "--user",
        &format!("user:{password}"),
        &image,
    ]);
    create_pull_secret(&fixture, "right", &address, &password);
    create_pull_secret(&fixture, "elsewhere", "mirrored.test", &password);

    assert_eq!(
        fixture
            .create_pod_from(build_pod_without_command(
                &fixture,
                &image,
                "right",
                json!(["$(V)"])
            ))
            .wait_for_output(),
        "read 1 read\n"
    );
    fixture.delete_object("pods/app");
    fixture.wait_until_deleted("pods/app");
    let mirrored = fixture
        .dry_run_pod(&build_pod_without_command(
            &fixture,
            "mirrored.test/app:1",
            "right",
            json!([]),
        ))
        .unwrap()
        .pod;
    assert_eq!(mirrored["spec"]["containers"][0]["command"][1], "sh");
    let get_rejection = |image: &str, secret| {
        fixture
            .dry_run_pod(&build_pod_without_command(
                &fixture,
                image,
                secret,
                json!([]),
            ))
            .unwrap_err()
            .message
    };
    assert_contains_all(
        &get_rejection(&image, "elsewhere"),
        &[
            "container \"main\": it has no command",
            "401 Unauthorized",
            "Set its command",
        ],
    );
    assert_contains_all(
        &get_rejection(&format!("{address}/team/absent:1"), "right"),
        &["404 Not Found"],
    );

    // Each controller replica has its own cache, so the requests repeat until both have the entry.
    let cached = build_pod_without_command(&fixture, &image, "right", json!([]));
    for _ in 0..20 {
        fixture.dry_run_pod(&cached).unwrap();
    }
    drop(registry);
    fixture.dry_run_pod(&cached).unwrap();
    assert_contains_all(
        &get_rejection(&format!("{address}/team/app:2"), "right"),
        &["refused"],
    );
}

/// A mock of a hosted registry, with a token service and an image for two architectures.
#[test]
fn registry_lookup_supports_token_auth_and_image_index_and_times_out() {
    let fixture = TestFixture::new("tokens");
    let address = format!("{HOST}:{}", MIRROR_PORT - 1);
    let logins = Arc::new(Mutex::new(Vec::new()));
    let handle = {
        let address = address.clone();
        let logins = logins.clone();
        move |uri: Uri, headers: HeaderMap| async move {
            let authorization = headers
                .get("Authorization")
                .map(|value| value.to_str().unwrap().to_owned());
            let build_platform = |name| {
                json!({
                    "digest": format!("sha256:{name}"),
                    "platform": {"os": "linux", "architecture": name},
                })
            };
            let body = match uri.path().rsplit('/').next().unwrap() {
                "silent" => std::future::pending().await,
                "token" => {
                    logins.lock().push(authorization);
                    json!({"token": "granted"})
                }
                _ if authorization.as_deref() != Some("Bearer granted") => {
                    return (
                        StatusCode::UNAUTHORIZED,
                        [(
                            "WWW-Authenticate",
                            format!("Bearer realm=\"http://{address}/token\",service=\"lab\""),
                        )],
                    )
                        .into_response();
                }
                "1" => json!({"manifests": [build_platform("amd64"), build_platform("s390x")]}),
                digest if uri.path().contains("/manifests/") => {
                    json!({"config": {"digest": digest}})
                }
                digest => json!({"config": {"Entrypoint": [digest], "Cmd": ["serve"]}}),
            };
            body.to_string().into_response()
        }
    };
    let listener = RUNTIME
        .block_on(tokio::net::TcpListener::bind(&address))
        .unwrap();
    RUNTIME.spawn(axum::serve(listener, axum::Router::new().fallback(handle)).into_future());
    create_pull_secret(&fixture, "mirror", &address, "p");
    create_pull_secret(&fixture, "origin", "tokens.test", "p");

    let get_admitted_command = |secret, args| {
        let pod = merge_json(
            build_pod_without_command(&fixture, "tokens.test/app:1", secret, args),
            json!({"spec": {"nodeSelector": {"kubernetes.io/arch": "s390x"}}}),
        );
        json!(
            get_array(&fixture.dry_run_pod(&pod).unwrap().pod["spec"]["containers"][0]["command"])
                [1..]
        )
    };
    assert_eq!(
        get_admitted_command("mirror", json!([])),
        json!(["sha256:s390x", "serve"])
    );
    assert_eq!(
        get_admitted_command("origin", json!(["own"])),
        json!(["sha256:s390x"])
    );
    assert_eq!(
        *logins.lock(),
        [Some("Basic dXNlcjpw".into()), None],
        "the origin's credentials are never sent to its mirror"
    );
    assert_contains_all(
        &fixture
            .dry_run_pod(&build_pod_without_command(
                &fixture,
                "tokens.test/app:silent",
                "origin",
                json!([]),
            ))
            .unwrap_err()
            .message,
        &["did not respond in time"],
    );
}
