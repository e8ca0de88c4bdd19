//! Packaged charts, from an `index.yaml` repository and from a registry.

use std::path::Path;
use std::sync::Arc;

use axum::Router;
use axum::response::{IntoResponse, Redirect};
use base64::Engine;
use http::{HeaderMap, StatusCode, Uri};

use super::*;

/// Serves `router` until the test process exits, and returns its URL.
pub(crate) fn start_http_server(router: Router) -> String {
    let listener = RUNTIME
        .block_on(tokio::net::TcpListener::bind((HOST, 0)))
        .unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    RUNTIME.spawn(axum::serve(listener, router).into_future());
    url
}

fn package_chart(directory: &Path, version: &str) -> String {
    let chart = build_chart_yaml("web", version, json!([]));
    write_files(
        directory,
        &[
            ("web/Chart.yaml", &chart),
            ("web/templates/a.yaml", CHART_INFO_TEMPLATE),
            ("web/values.yaml", "{}"),
            ("web/big.yaml", "size: big"),
        ],
    );
    run_command(&[
        "helm",
        "package",
        directory.join("web").to_str().unwrap(),
        "-d",
        directory.to_str().unwrap(),
    ]);
    format!("{}/web-{version}.tgz", directory.display())
}

/// Starts a chart repository that requires credentials, and redirects downloads to a server that
/// rejects them. Returns the data of its repository Secret.
fn start_chart_repository(directory: &Path) -> Value {
    let root = directory.to_owned();
    let password = generate_random_hex();
    let read_file = move |uri: Uri| {
        fs::read(root.join(uri.path().rsplit('/').next().unwrap()))
            .map_err(|_| StatusCode::NOT_FOUND)
    };
    let read_stored_file = read_file.clone();
    let storage = start_http_server(Router::new().fallback(
        async move |uri: Uri, headers: HeaderMap| {
            if headers.contains_key("authorization") {
                Err(StatusCode::BAD_REQUEST)
            } else {
                read_stored_file(uri)
            }
        },
    ));
    let authorization = format!(
        "Basic {}",
        base64::engine::general_purpose::STANDARD.encode(format!("user:{password}"))
    );
    let url =
        start_http_server(
            Router::new().fallback(async move |uri: Uri, headers: HeaderMap| match uri.path() {
                _ if headers
                    .get("authorization")
                    .is_none_or(|header| *header != authorization) =>
                {
                    StatusCode::UNAUTHORIZED.into_response()
                }
                "/stable/index.yaml" => read_file(uri).into_response(),
                path => Redirect::temporary(&format!("{storage}{path}")).into_response(),
            }),
        );
    json!({
        "url": format!("{url}/stable"),
        "type": "helm",
        "name": "ours",
        "username": "user",
        "password": password,
    })
}

fn publish_charts(directory: &Path, versions: &[&str]) {
    for version in versions {
        package_chart(directory, version);
    }
    run_command(&["helm", "repo", "index", directory.to_str().unwrap()]);
}

#[test]
fn chart_is_fetched_from_private_repository_by_version_or_range() {
    let (directory, mut fixture) = create_checkout(&[("prod.yaml", "cluster: prod")]);
    publish_charts(directory.path(), &["1.0.0", "1.1.0", "2.0.0-rc.1"]);
    let secret = start_chart_repository(directory.path());
    let build_source =
        |version| json!({"repoURL": secret["url"], "chart": "web", "targetRevision": version});
    set_repository_secrets(&mut fixture, std::slice::from_ref(&secret));
    assert_eq!(fixture.render_names(&build_source("1.0.0")), ["web-1.0.0"]);
    assert_eq!(
        fixture
            .resolve_application(&build_source("*"))
            .unwrap()
            .revisions(),
        ["1.1.0"]
    );
    let before = fixture.get_fingerprint(&build_source("1.x"));
    publish_charts(directory.path(), &["1.2.0", "1.3.0"]);
    assert_eq!(fixture.render_names(&build_source("1.2.0")), ["web-1.2.0"]);
    assert_ne!(fixture.get_fingerprint(&build_source("1.x")), before);
    fixture.assert_rejected(
        &build_source("3.0.0"),
        &["no version of the chart web matches \"3.0.0\""],
    );
    fs::write(directory.path().join("web-1.3.0.tgz"), "damaged").unwrap();
    fixture.assert_rejected(&build_source("1.3.0"), &["does not match its digest"]);

    let with_value_files = merge_json(
        build_source("1.0.0"),
        json!({"helm": {"valueFiles": ["big.yaml", "$values/prod.yaml"]}}),
    );
    let manifests = fixture
        .render_application(&json!([with_value_files, {"repoURL": "here", "ref": "values"}]))
        .unwrap();
    assert_eq!(
        parse_rendered_values(&manifests[0]),
        json!({"size": "big", "cluster": "prod"})
    );
    set_repository_secrets(&mut fixture, &[]);
    fixture.assert_rejected(&build_source("1.0.0"), &["401 Unauthorized"]);
}

#[test]
fn chart_dependencies_and_kustomize_charts_are_downloaded() {
    let (directory, mut fixture) = create_checkout(&[]);
    publish_charts(directory.path(), &["1.0.0", "1.1.0"]);
    let secret = start_chart_repository(directory.path());
    let build_parent_chart = |repository: &Value| {
        build_chart_yaml(
            "app",
            "1.0.0",
            json!([{"name": "web", "version": "^1", "repository": repository}]),
        )
    };
    let inflate = json!({
        "helmCharts": [
            {
                "name": "web",
                "repo": secret["url"],
                "version": "1.0.0",
                "releaseName": "a",
                "valuesFile": "values.yaml",
            },
            {"name": "web", "repo": secret["url"], "releaseName": "b"},
        ],
    });
    write_files(
        directory.path(),
        &[
            ("loose/Chart.yaml", &build_parent_chart(&json!("@ours"))),
            ("locked/Chart.yaml", &build_parent_chart(&secret["url"])),
            (
                "locked/Chart.lock",
                "dependencies: [{name: web, version: 1.0.0}]",
            ),
            ("vendored/Chart.yaml", &build_parent_chart(&secret["url"])),
            ("vendored/charts/web-1.0.0.tgz", "-> ../../web-1.0.0.tgz"),
            ("inflated/kustomization.yaml", &inflate.to_string()),
            ("inflated/values.yaml", "size: small"),
        ],
    );
    set_repository_secrets(&mut fixture, &[secret]);
    assert_eq!(
        fixture.render_names(&build_local_source("loose", json!({}))),
        ["web-1.1.0"]
    );
    assert_eq!(
        fixture.render_names(&build_local_source("locked", json!({}))),
        ["web-1.0.0"]
    );
    let inflated = fixture
        .render_application(&build_local_source("inflated", json!({})))
        .unwrap();
    assert_eq!(list_names(&inflated).join(" "), "web-1.0.0 web-1.1.0");
    assert_eq!(
        parse_rendered_values(&inflated[0]),
        json!({"size": "small"})
    );

    fixture.access.is_repository_allowed = Arc::new(|url| url == "here");
    fixture.assert_rejected(
        &build_local_source("locked", json!({})),
        &["401 Unauthorized"],
    );
    assert_eq!(
        fixture.render_names(&build_local_source("vendored", json!({}))),
        ["web-1.0.0"]
    );
}

#[test]
fn chart_is_fetched_from_registry_with_password_or_token_auth() {
    let (directory, mut fixture) = create_checkout(&[]);
    let owner = git_server::GiteaUser::create();
    let address = format!("{HOST}:{}", find_free_port());
    let _registry =
        start_private_registry(directory.path(), &address, &owner.name, &owner.password);
    let archives = ["1.0.0", "1.1.0+build"].map(|version| package_chart(directory.path(), version));
    // Gitea's registry uses token authentication, and the other uses basic authentication.
    for url in [
        format!("{address}/charts"),
        format!("{HOST}:3000/{}", owner.name),
    ] {
        for archive in &archives {
            let ca_flag = format!("--ca-file={}", get_lab_path("pki/ca.crt").display());
            run_command(&[
                "helm",
                "push",
                archive,
                &format!("oci://{url}"),
                &ca_flag,
                "--username",
                &owner.name,
                "--password",
                &owner.password,
            ]);
        }
        let dependency =
            json!([{"name": "web", "version": "1.0.0", "repository": format!("oci://{url}")}]);
        write_files(
            directory.path(),
            &[(
                "app/Chart.yaml",
                &build_chart_yaml("app", "1.0.0", dependency),
            )],
        );
        let build_credentials = |password| {
            json!({
                "url": url,
                "type": "helm",
                "enableOCI": "true",
                "username": owner.name,
                "password": password,
            })
        };
        let build_source =
            |version| json!({"repoURL": url, "chart": "web", "targetRevision": version});
        set_repository_secrets(&mut fixture, &[build_credentials(owner.password.as_str())]);
        assert_eq!(
            fixture.render_names(&build_source("1.x")),
            ["web-1.1.0+build"]
        );
        let (host, directory) = url.split_once('/').unwrap();
        let spellings = [
            build_source("1.x"),
            json!({"repoURL": host, "chart": format!("{directory}/web"), "targetRevision": "1.x"}),
        ];
        for job in fixture.resolve_applications(&spellings, std::time::Instant::now()) {
            assert_eq!(job.unwrap().revisions(), ["1.1.0+build"]);
        }
        assert_eq!(
            fixture.render_names(&build_local_source("app", json!({}))),
            ["web-1.0.0"]
        );
        fixture.assert_rejected(&build_source("9.0.0"), &["404 Not Found", "9.0.0"]);
        set_repository_secrets(&mut fixture, &[build_credentials("canary")]);
        fixture.assert_rejected(&build_source("1.0.0"), &["401 Unauthorized"]);
    }
}
