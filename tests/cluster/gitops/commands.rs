//! `keymount render`, `diff`, `sync` and `status`.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;

use super::*;

#[test]
fn render_prints_directory_chart_or_application_from_working_tree() {
    let fixture = GitOpsFixture::new("render");
    fixture
        .write_manifests("plain", &[build_config_map("plain", "committed")])
        .commit();
    fixture.write_manifests("plain", &[build_config_map("plain", "edited")]);
    fixture
        .write_chart(
            "chart",
            "1.0.0",
            &build_config_map_template("chart", "print .Release.Name .Values.a .Values.b"),
        )
        .write_file("prod.yaml", "a: -file");
    fixture.repo.write_file(
        "app.yaml",
        fixture
            .build_application("plain", json!({}))
            .with_patch(json!({"apiVersion": "argoproj.io/v1alpha1"})),
    );
    let render_value = |arguments: &[&str]| {
        let output = fixture
            .run_keymount(&[&["render", "--format", "json"], arguments].concat())
            .assert_exit_code(0);
        get_string(&serde_json::from_str::<Value>(&output).unwrap()["items"][0]["data"]["value"])
    };
    assert_eq!(
        [render_value(&["plain"]), render_value(&["app.yaml"])],
        ["edited"; 2]
    );
    assert_eq!(
        render_value(&[
            "chart",
            "-f",
            "prod.yaml",
            "--set",
            "b=-set",
            "--name",
            "shop"
        ]),
        "shop-file-set"
    );
    assert_contains_all(
        &fixture
            .run_keymount(&["render", "plain"])
            .assert_exit_code(0),
        &["kind: ConfigMap", "value: edited"],
    );

    fixture
        .repo
        .write_file("plain/broken.yaml", "apiVersion: v1\nkind: [");
    assert_contains_all(
        &fixture
            .run_keymount(&["render", "plain"])
            .assert_exit_code(2),
        &["broken.yaml"],
    );
    let outside = tempfile::tempdir().unwrap();
    let file = outside.path().canonicalize().unwrap().join("broken.yaml");
    std::fs::write(&file, "kind: [").unwrap();
    assert_contains_all(
        &run_keymount(outside.path(), &["render", "."]).assert_exit_code(2),
        &[&file.display().to_string()],
    );
}

#[test]
fn cli_diffs_syncs_and_prunes_directory() {
    let fixture = GitOpsFixture::new("local");
    let run_on_directory = |arguments: &[&str]| {
        fixture.run_keymount(&[arguments, &["app", "-n", &fixture.name]].concat())
    };
    let old = generate_random_hex();
    let new = generate_random_hex();
    let unchanged = generate_random_hex();
    let login = build_secret(
        "login",
        json!({"rotated": old, "dropped": old, "steady": unchanged}),
    );
    fixture.write_manifests(
        "app",
        &[
            build_config_map("settings", "one"),
            build_config_map("extra", "x"),
            build_deployment("web", 1),
            login,
            build_pvc("data"),
        ],
    );
    assert_contains_all(
        &run_on_directory(&["diff"]).assert_exit_code(1),
        &["+  value: one"],
    );
    assert_eq!(fixture.list_config_maps(), NO_NAMES);
    assert_contains_all(
        &run_on_directory(&["sync"]).assert_exit_code(0),
        &["settings", "web"],
    );
    assert_eq!(
        fixture.get_object("deployments/web")["status"]["availableReplicas"],
        1
    );
    run_on_directory(&["diff"]).assert_exit_code(0);

    let login = build_secret(
        "login",
        json!({"rotated": new, "added": new, "steady": unchanged}),
    );
    fixture.write_manifests(
        "app",
        &[
            build_config_map("settings", "two"),
            build_deployment("web", 1),
            login,
        ],
    );
    let diff = run_on_directory(&["diff"]).assert_exit_code(1);
    assert_contains_all(
        &diff,
        &[
            "-  value: one",
            "+  value: two",
            "extra",
            "rotated",
            "dropped",
            "added",
        ],
    );
    let live = fixture.get_object("secrets/login")["data"].take();
    for hidden in [
        old,
        new,
        unchanged,
        get_string(&live["rotated"]),
        get_string(&live["steady"]),
        "\x1b[".into(),
        "Deployment".into(),
    ] {
        assert!(!diff.contains(&hidden), "{hidden:?} is in: {diff}");
    }
    let changes: Value =
        serde_json::from_str(&run_on_directory(&["diff", "--format", "json"]).assert_exit_code(1))
            .unwrap();
    assert_eq!(get_array(&changes["changes"]).len(), 4, "{changes}");
    let command = format!(
        "{} diff {} -n {}",
        *KEYMOUNT_BINARY,
        fixture.repo.directory().join("app").display(),
        fixture.name
    );
    let terminal_result = try_run_command(
        &[
            "env",
            "-u",
            "NO_COLOR",
            "TERM=xterm",
            "script",
            "-qec",
            &command,
            "/dev/null",
        ],
        "",
    );
    assert_contains_all(&terminal_result.unwrap_err().output, &["\x1b[3"]);

    run_on_directory(&["sync"]);
    assert_eq!(fixture.get_config_map_value("settings"), "two");
    assert_eq!(fixture.get_config_map_value("extra"), "x");
    assert_contains_all(
        &run_on_directory(&["sync", "--prune"]).assert_exit_code(1),
        &["data", "--confirm"],
    );
    assert!(fixture.get_config_map_value("extra").is_empty());
    assert!(fixture.has_object("persistentvolumeclaims/data"));
    run_on_directory(&["sync", "--confirm"]).assert_exit_code(0);
    fixture.wait_until_deleted("persistentvolumeclaims/data");
}

#[test]
fn cli_sync_enforces_limits_and_application_ownership() {
    let fixture = GitOpsFixture::new("local-limits");
    fixture.write_manifests("slow", &[build_pending_service("never")]);
    assert_contains_all(
        &fixture
            .run_keymount(&["sync", "slow", "-n", &fixture.name, "--timeout", "2s"])
            .assert_exit_code(1),
        &["never"],
    );

    fixture.write_manifests(
        "large",
        &Vec::from_iter((0..3001).map(|index| build_config_map(&format!("m{index}"), "x"))),
    );
    assert_contains_all(
        &fixture
            .run_keymount(&["sync", "large", "-n", &fixture.name])
            .output,
        &["3001 objects", "limit is 3000"],
    );
    assert_eq!(fixture.get_config_map_value("m0"), "");

    fixture.write_manifests("app", &[build_config_map("settings", "local")]);
    fixture
        .run_keymount(&["sync", "app", "-n", &fixture.name])
        .assert_exit_code(0);
    let app = fixture.deploy_manifests("app", &[build_config_map("settings", "git")]);
    fixture.write_manifests("app", &[build_config_map("settings", "local")]);
    assert_contains_all(
        &fixture
            .run_keymount(&["sync", "app", "-n", &fixture.name])
            .assert_exit_code(1),
        &[&app.name],
    );
    assert_eq!(fixture.get_config_map_value("settings"), "git");
}

#[test]
fn cli_creates_diffs_and_syncs_application() {
    let fixture = GitOpsFixture::new("by-hand");
    fixture
        .write_manifests("app", &[build_config_map("settings", "one")])
        .write_file(
            "app.yaml",
            fixture.build_application("app", build_manual_sync_spec()),
        )
        .commit();
    fixture
        .run_keymount(&["sync", "app.yaml"])
        .assert_exit_code(0);
    let app = fixture.get_application("app");
    assert_eq!(fixture.get_config_map_value("settings"), "one");
    fixture
        .run_keymount(&["diff", "app.yaml"])
        .assert_exit_code(0);

    fixture.write_manifests("app", &[build_config_map("settings", "two")]);
    assert_contains_all(
        &fixture
            .run_keymount(&["diff", "app.yaml"])
            .assert_exit_code(1),
        &["+  value: two"],
    );
    fixture.repo.commit();
    assert_contains_all(
        &fixture
            .run_keymount(&["diff", &app.name])
            .assert_exit_code(1),
        &["+  value: two"],
    );
    assert_contains_all(
        &fixture
            .run_keymount(&["sync", &app.name])
            .assert_exit_code(0),
        &["settings"],
    );
    assert_eq!(fixture.get_config_map_value("settings"), "two");

    fixture
        .write_manifests("app", &[build_config_map("Not_A_Name", "x")])
        .commit();
    assert_contains_all(&app.run_sync(&[]).assert_exit_code(1), &["Not_A_Name"]);
    assert_contains_all(
        &fixture
            .run_keymount(&["sync", "app/nonesuch"])
            .assert_exit_code(2),
        &["nonesuch"],
    );
}

#[test]
fn status_prints_application_tree_and_errors() {
    let fixture = GitOpsFixture::new("status");
    fixture.write_manifests("leaf", &[build_config_map("settings", "x")]);
    let root = fixture.deploy_manifests("root", &[fixture.build_application("leaf", json!({}))]);
    let leaf = fixture.get_application("leaf");
    let tree = fixture
        .run_keymount(&["status", &root.name])
        .assert_exit_code(0);
    let get_indent = |name: &str| tree.lines().find_map(|line| line.find(name)).unwrap();
    assert!(get_indent(&leaf.name) > get_indent(&root.name), "{tree}");
    assert_contains_all(
        &fixture
            .run_keymount(&["status", &leaf.name])
            .assert_exit_code(0),
        &["Synced", "Healthy", "settings"],
    );

    fixture
        .repo
        .write_file("leaf/broken.yaml", "apiVersion: v1\nkind: [")
        .commit();
    leaf.refresh();
    assert_contains_all(
        &fixture
            .run_keymount(&["status", "-n", SYSTEM_NAMESPACE])
            .assert_exit_code(1),
        &[&root.name, "broken.yaml"],
    );
    let report: Value = serde_json::from_str(
        &fixture
            .run_keymount(&["status", "--format", "json"])
            .assert_exit_code(1),
    )
    .unwrap();
    let entry = get_array(&report["applications"])
        .iter()
        .find(|entry| entry["name"] == leaf.name)
        .unwrap();
    assert_contains_all(&entry["parent"].to_string(), &[&root.name]);
}

/// Starts an HTTP proxy that tunnels only to the API server. Returns its URL, and a channel that
/// receives the first line of each request.
fn start_connect_proxy() -> (String, mpsc::Receiver<String>) {
    let listener = TcpListener::bind((HOST, 0)).unwrap();
    let (sender, lines) = mpsc::channel();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let head = BufReader::new(&client).lines().map(Result::unwrap);
            let mut header_lines = Vec::from_iter(head.take_while(|line| !line.is_empty()));
            sender.send(header_lines.remove(0)).unwrap();
            let server = TcpStream::connect((HOST, 6443)).unwrap();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            for (from, to) in [(&client, &server), (&server, &client)] {
                let mut from = from.try_clone().unwrap();
                let mut to = to.try_clone().unwrap();
                thread::spawn(move || {
                    io::copy(&mut from, &mut to).and(to.shutdown(Shutdown::Write))
                });
            }
        }
    });
    (url, lines)
}

#[test]
fn cli_uses_https_proxy_unless_no_proxy_matches() {
    let fixture = GitOpsFixture::new("proxied");
    let (proxy, requests) = start_connect_proxy();
    let app = fixture.deploy_manifests("app", &[build_config_map("settings", "x")]);
    let get_proxied_request = |no_proxy| {
        let variables = [("HTTPS_PROXY", &*proxy), ("NO_PROXY", no_proxy)];
        assert_contains_all(
            &run_keymount_with_env(&["status", &app.name], &variables).assert_exit_code(0),
            &["settings"],
        );
        requests.try_iter().next()
    };
    assert_eq!(
        get_proxied_request("localhost,.example.test,10.0.0.0/8"),
        None
    );
    assert_eq!(
        get_proxied_request("localhost"),
        Some(format!("CONNECT {HOST}:6443 HTTP/1.1"))
    );
}
