//! `keymount dashboard`, in Chromium.

use std::sync::mpsc;

use base64::Engine;
use tokio_util::task::AbortOnDropHandle;

use keymount_harness::browser::{Browser, DashboardProcess, build_anonymous_request};
use keymount_harness::manifests::*;
use keymount_harness::*;

const MARKUP: &str = r#""'></title><img id=planted src=x onerror=alert(1)><script>alert(2)"#;

fn start_dashboard_as_admin(arguments: &[&str]) -> DashboardProcess {
    DashboardProcess::start(
        &KEYMOUNT_BINARY,
        &get_lab_path("admin.kubeconfig"),
        arguments,
    )
}

/// Starts a dashboard with the permissions of the account `app`, and the fixture's namespace as the
/// context's namespace.
fn start_dashboard_as_viewer(fixture: &TestFixture) -> DashboardProcess {
    let directory = tempfile::tempdir().unwrap();
    let token = fixture.run_kubectl(&["create", "token", "app"]);
    let file = write_kubeconfig(
        directory.path(),
        &format!("https://{HOST}:6443"),
        token.trim(),
    );
    run_command(&[
        "kubectl",
        "--kubeconfig",
        &file,
        "config",
        "set-context",
        "lab",
        "--namespace",
        &fixture.name,
    ]);
    DashboardProcess::start(&KEYMOUNT_BINARY, file.as_ref(), &["--context", "lab"])
}

/// Creates an Application in the fixture's namespace that the controller does not reconcile.
fn create_paused_application(
    fixture: &GitOpsFixture,
    directory: &str,
    spec: Value,
) -> ApplicationHandle {
    ApplicationHandle::create(
        fixture
            .build_application(directory, spec)
            .with_namespace(&fixture.name)
            .with_argo_annotation("skip-reconcile", "true"),
    )
}

fn set_status(app: &ApplicationHandle, status: Value) {
    let url = format!(
        "{}/namespaces/{}/applications/{}/status",
        KEYMOUNT_API_PATH, app.namespace, app.name
    );
    call_api("PATCH", &url, json!({"status": status}));
}

fn get_application_url(base_url: &str, app: &ApplicationHandle) -> String {
    format!("{base_url}apps/{}/{}", app.namespace, app.name)
}

/// An HTTP server on another loopback port, which stops on drop.
struct LoopbackServer {
    port: u16,
    /// Receives, for each request, whether it had a cookie.
    had_cookie: mpsc::Receiver<bool>,
    _task: AbortOnDropHandle<()>,
}

/// Starts a server that responds to every request with the HTML `page`.
fn start_loopback_server(page: String) -> LoopbackServer {
    let (sender, had_cookie) = mpsc::channel();
    let listener = RUNTIME
        .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
        .unwrap();
    let port = listener.local_addr().unwrap().port();
    let handler = move |headers: http::HeaderMap| async move {
        let _ = sender.send(headers.contains_key("cookie"));
        axum::response::Html(page)
    };
    let server = async {
        axum::serve(listener, axum::Router::new().fallback(handler))
            .await
            .unwrap()
    };
    LoopbackServer {
        port,
        had_cookie,
        _task: AbortOnDropHandle::new(RUNTIME.spawn(server)),
    }
}

#[test]
fn dashboard_requires_session_cookie_and_same_origin() {
    let fixture = GitOpsFixture::new("dash-gate");
    let app = create_paused_application(&fixture, "app", json!({}));
    let dashboard = start_dashboard_as_admin(&["-n", &fixture.name]);
    let browser = Browser::start();
    let origin = dashboard.login_url.split("/open/").next().unwrap();
    assert!(origin.starts_with("http://127.0.0.1:"));
    browser.open_url(origin);
    browser.wait_for_text("body", &["Open the link"]);
    let base_url = browser.log_in(&dashboard);
    browser.wait_for_text("main", &[&app.name]);
    let cookie = browser.get_cookie("keymount");
    assert_eq!(cookie["httpOnly"], true);
    assert_eq!(cookie["sameSite"], "Strict");
    assert_eq!(
        browser
            .evaluate_script("fetch('./').then(it => it.headers.has('content-security-policy'))"),
        true
    );
    browser.open_url(&dashboard.login_url);
    browser.wait_for_text("body", &["This link has been used"]);

    let sync_url = format!("{}/sync", get_application_url(&base_url, &app));
    let build_request_with_cookie = |method, url| {
        build_anonymous_request(method, url).header(
            "Cookie",
            format!("keymount={}", get_string(&cookie["value"])),
        )
    };
    for page in ["", "volumes", "access", "changes/apps"] {
        assert_eq!(
            send_request(build_anonymous_request("GET", &format!("{base_url}{page}"))).status,
            403,
            "{page}"
        );
    }
    assert_eq!(
        send_request(build_request_with_cookie("GET", &base_url)).status,
        200
    );
    assert_eq!(
        send_request(
            build_request_with_cookie("GET", &base_url)
                .header("Host", origin.replace("http://127.0.0.1", "other.test"))
        )
        .status,
        403
    );
    assert_eq!(
        send_request(build_request_with_cookie("GET", &sync_url)).status,
        405
    );
    assert_eq!(
        send_request(build_request_with_cookie("POST", &sync_url)).status,
        403
    );

    // A browser treats 127.0.0.1 on another port as the same site, so it submits that form with the
    // cookie.
    let other_site = start_loopback_server(format!(
        "<form method=post action={sync_url}><button>Go</button></form>"
    ));
    for host in ["127.0.0.1", "localhost"] {
        browser.open_url(&format!("http://{host}:{}/", other_site.port));
        browser.click_label("Go");
        browser.wait_for_text("body", &["did not come from the dashboard"]);
    }
    assert_eq!(other_site.had_cookie.try_iter().max(), Some(false));
    assert_eq!(app.get_object()["operation"], Value::Null);
}

#[test]
fn dashboard_is_limited_to_viewer_permissions() {
    let fixture = GitOpsFixture::new("dash-rights");
    let visible = create_paused_application(&fixture, "own", json!({}));
    let hidden = ApplicationHandle::create(
        fixture
            .build_application("other", json!({}))
            .with_argo_annotation("skip-reconcile", "true"),
    );
    let dashboard = start_dashboard_as_viewer(&fixture);
    let browser = Browser::start();
    let base_url = browser.log_in(&dashboard);
    for (tab, resource_type) in [
        ("Volumes", "secret volumes"),
        ("Access", "workloads"),
        ("Applications", "Applications"),
    ] {
        browser.click_label(tab);
        browser.wait_for_text(
            "main",
            &[
                &format!("You may not see {resource_type}"),
                &format!("serviceaccount:{}:app", fixture.name),
            ],
        );
    }

    fixture.run_kubectl(&[
        "create",
        "role",
        "viewer",
        "--verb=list,watch",
        "--resource=applications.keymount.dev",
    ]);
    let subject = format!("--serviceaccount={}:app", fixture.name);
    fixture.run_kubectl(&["create", "rolebinding", "viewer", "--role=viewer", &subject]);
    let page_text = browser.wait_for_text(
        "main",
        &[
            &visible.name,
            &format!("1 Application in the namespace {}", fixture.name),
        ],
    );
    assert!(!page_text.contains(&hidden.name));
    browser.click_label(&visible.name);
    browser.click_label("Sync");
    browser.wait_for_text("main", &["Nothing was done", "cannot patch"]);
    assert_eq!(visible.get_object()["operation"], Value::Null);
    browser.open_url(&get_application_url(&base_url, &hidden));
    browser.wait_for_text("main", &["There is no Application"]);
}

#[test]
fn manifest_text_is_html_escaped() {
    let fixture = GitOpsFixture::new("dash-text");
    let password = generate_random_hex();
    let source = json!({
        "repoURL": format!("https://me:{password}@lab.test/app"),
        "path": MARKUP,
        "targetRevision": MARKUP,
        "helm": {"values": password},
    });
    let spec = json!({"project": MARKUP, "source": source, "destination": {"namespace": MARKUP}});
    let app = create_paused_application(&fixture, "app", spec);
    let revision = json!({"revision": MARKUP});
    // An Application's own name cannot contain markup, but the name of a child in its inventory
    // can.
    let child = json!({
        "group": "keymount.dev",
        "kind": "Application",
        "namespace": MARKUP,
        "name": MARKUP,
        "message": MARKUP,
    });
    let status = json!({
        "sync": revision,
        "history": [revision],
        "resources": [child],
        "operationState": {"phase": "Failed", "message": MARKUP, "startedAt": MARKUP},
        "conditions": [{
            "type": "SyncError",
            "status": "True",
            "reason": MARKUP,
            "message": MARKUP,
        }],
        "findings": [{"kind": MARKUP, "name": MARKUP, "key": MARKUP, "message": MARKUP}],
    });
    set_status(&app, status);
    let volume = json!({
        "metadata": {"annotations": {"keymount.dev/problem": MARKUP}},
        "status": {"podName": MARKUP, "secretProviderClassName": MARKUP},
    });
    fixture.apply_manifest(build_object(
        "secrets-store.csi.x-k8s.io/v1",
        "SecretProviderClassPodStatus",
        "odd",
        volume,
    ));
    fixture.apply_class(
        "odd",
        &json!([{"objectName": "a", "secretPath": MARKUP, "secretKey": "a"}]).to_string(),
    );
    fixture.apply_workload("Deployment", "odd", "odd", 0, |_| {});

    let dashboard = start_dashboard_as_admin(&["-n", &fixture.name]);
    let browser = Browser::start();
    let base_url = browser.log_in(&dashboard);
    browser.take_console_log();
    let query = String::from_iter(url::form_urlencoded::byte_serialize(MARKUP.as_bytes()));
    for page in [
        format!("{base_url}?q={query}"),
        get_application_url(&base_url, &app),
        format!("{base_url}volumes"),
        format!("{base_url}access"),
    ] {
        browser.open_url(&page);
        assert_contains_all(
            &get_string(&browser.evaluate_script("document.querySelector('main').textContent")),
            &[MARKUP],
        );
        assert_eq!(
            browser.evaluate_script(
                "document.querySelectorAll('main img, main script, [onerror]').length"
            ),
            0
        );
        assert!(!browser.get_page_source().contains(&password));
    }
    assert_eq!(browser.take_console_log(), json!([]));
    fixture.delete_object("secretproviderclasspodstatuses/odd");
}

#[test]
fn diff_renders_chart_but_rejects_unauthorized_sources_and_destinations() {
    let fixture = GitOpsFixture::new("dash-diff");
    let password = format!("Xq7{}", generate_random_hex());
    let child = fixture.build_application(
        "child",
        json!({"source": {"helm": {"valuesObject": {"password": password}}}}),
    );
    fixture
        .write_chart("parent", "1.0.0", &child.to_string())
        .commit();
    let untrusted_server = start_loopback_server(String::new());
    let port = untrusted_server.port;
    let server = format!("https://127.0.0.1:{port}");
    fixture.apply_manifest(
        build_argo_secret("cluster", "mine", json!({"server": server, "config": "{}"}))
            .with_namespace(&fixture.name),
    );
    let rejected = create_paused_application(
        &fixture,
        "refused",
        json!({"source": {"repoURL": format!("http://127.0.0.1:{port}/a.git")}}),
    );
    set_status(
        &rejected,
        json!({"conditions": [{"type": "InvalidSpecError", "status": "True"}]}),
    );
    let cases = [
        (
            create_paused_application(&fixture, "parent", json!({})),
            "password: (hidden)",
        ),
        (
            create_paused_application(
                &fixture,
                "local",
                json!({"source": {"repoURL": fixture.repo.directory()}}),
            ),
            "is a local path",
        ),
        (
            create_paused_application(
                &fixture,
                "remote",
                json!({"destination": {"server": server}}),
            ),
            "has not accepted its destination",
        ),
        (rejected, "nothing is fetched"),
    ];

    let dashboard = start_dashboard_as_admin(&["-n", &fixture.name]);
    let browser = Browser::start();
    let base_url = browser.log_in(&dashboard);
    for (app, expected) in cases {
        browser.open_url(&get_application_url(&base_url, &app));
        browser.click_label("Diff");
        browser.wait_for_text("#diff", &[]);
        assert_contains_all(&browser.get_page_source(), &[expected]);
        assert!(!browser.get_page_source().contains(&password));
    }
    let request_count = untrusted_server.had_cookie.try_iter().count();
    assert_eq!(request_count, 0);
}

#[test]
fn buttons_diff_and_sync_application_without_showing_secret_values() {
    let fixture = GitOpsFixture::new("dash-sync");
    let canaries =
        [(); 4].map(|()| format!("Xq7{}{}", generate_random_hex(), generate_random_hex()));
    let [old, new, in_vault, leaked] = &canaries;
    let build_shop_objects = |value, password| {
        [
            build_config_map("settings", value),
            build_secret("login", json!({"password": password})),
        ]
    };
    fixture.write_manifests(
        "shop",
        &[
            &build_shop_objects("one", old)[..],
            &[build_config_map("spare", "x")],
        ]
        .concat(),
    );
    let root = fixture.deploy_manifests(
        "root",
        &[fixture
            .build_application("shop", json!({"syncPolicy": null}))
            .with_argo_annotation("ignore-healthcheck", "true")],
    );
    let app = fixture.get_application("shop");
    fixture.apply_class("db", &fixture.write_secret_entry("password", in_vault));
    let pod = fixture.create_pod("web", "db");

    let dashboard = start_dashboard_as_admin(&[]);
    let browser = Browser::start();
    let base_url = browser.log_in(&dashboard);
    browser.take_console_log();
    browser.type_search_query(&app.name);
    browser.wait_for_text("tr.ancestor", &[&root.name]);
    browser.wait_for_text(
        "tbody tr:nth-child(2):last-child",
        &[&app.name, "OutOfSync"],
    );
    browser.click_label(&app.name);
    browser.click_label("Sync");
    fixture.wait_for_config_map_value("settings", "one");
    browser.wait_for_text("#details", &["Deployed"]);

    fixture
        .write_manifests("shop", &build_shop_objects(MARKUP, new))
        .commit();
    browser.click_label("Refresh");
    browser.wait_for_text("#details", &["requires pruning"]);
    browser.click_label("Diff");
    browser.wait_for_text(
        "#diff",
        &[
            "-  value: one",
            "<img id=planted",
            "(hidden, changed)",
            "prune ConfigMap",
        ],
    );
    let mut page_text = browser.get_page_source();
    browser.click_label("Sync and prune");
    fixture.wait_until_deleted("configmaps/spare");
    browser.wait_for_text(".facts", &["Synced"]);

    // The page must update without a click or a reload.
    browser.evaluate_script("window.isSamePage = true");
    fixture
        .write_manifests(
            "shop",
            &[build_config_map("settings", "x")
                .with_patch(json!({"data": {"DB_PASSWORD": leaked}}))],
        )
        .commit();
    app.refresh();
    browser.wait_for_text("#overview", &["Guard findings", "DB_PASSWORD"]);
    assert_eq!(browser.evaluate_script("window.isSamePage"), true);
    browser.click_label("Diff");
    browser.wait_for_text("#diff", &["Rejected", "DB_PASSWORD"]);
    page_text += &browser.get_page_source();

    pod.wait_until_running();
    browser.open_url(&format!("{base_url}volumes?q={}", fixture.name));
    browser.wait_for_text("tbody", &["web", "db", "Fresh"]);
    page_text += &browser.get_page_source();
    browser.click_label("Access");
    browser.wait_for_text("h1", &["Access"]);
    browser.click_label(&fixture.name);
    wait_until("the namespace filter is applied", || {
        browser.evaluate_script(
            "location.pathname.endsWith('access') && location.search.includes('namespace')",
        ) == true
    });
    let graph_labels_script =
        "[...document.querySelectorAll('.band text')].map(it => it.textContent)";
    let expected = json!([
        format!("{} / web", fixture.name),
        fixture.name,
        format!("secret/data/{}/password", fixture.name)
    ]);
    wait_until("the graph has one workload, role and path", || {
        browser.evaluate_script(graph_labels_script) == expected
    });
    page_text += &browser.get_page_source();

    for canary in &canaries {
        assert!(!page_text.contains(canary));
        assert!(!page_text.contains(&base64::prelude::BASE64_STANDARD.encode(canary)));
    }
    assert_eq!(browser.take_console_log(), json!([]));
    drop(dashboard.process);
    browser.wait_for_text("header", &["Not updating"]);
}
