//! Push webhooks. An authenticated push event makes the controller fetch immediately.

use std::io::{Read, Write};

use super::*;

/// Posts `body` to the controller's webhook, and returns the response.
fn send_webhook(headers: &[(&str, &str)], body: &Value) -> HttpResponse {
    let mut request = HTTP_CLIENT
        .post(chart::get_webhook_url())
        .header("Content-Type", "application/json")
        .body(body.to_string());
    for (name, value) in headers {
        request = request.header(*name, *value);
    }
    send_request(request)
}

#[test]
fn gitea_push_is_synced_through_any_controller_replica() {
    let fixture = GitOpsFixture::new("gitea-hook");
    fixture.deploy_manifests("app", &[build_config_map("pushed", "0")]);
    fixture
        .repo
        .add_webhook(&chart::get_webhook_url(), chart::get_webhook_secret());
    for value in ["1", "2", "3", "4", "5", "6"] {
        fixture
            .write_manifests("app", &[build_config_map("pushed", value)])
            .commit();
        fixture.wait_for_config_map_value("pushed", value);
    }
}

#[test]
fn github_and_gitlab_webhooks_require_authentication() {
    let fixture = GitOpsFixture::new("forge-hooks");
    fixture.deploy_manifests("app", &[build_config_map("pushed", "old")]);
    let secret = chart::get_webhook_secret();
    let web_url = fixture.repo.get_url().replace(".git", "");
    let github = json!({
        "ref": "refs/heads/main",
        "repository": {"html_url": web_url, "default_branch": "main"},
    });
    let gitlab = json!({
        "ref": "refs/heads/main",
        "project": {"web_url": web_url, "default_branch": "main"},
    });
    let send_github_event = |event, secret: &str| {
        let signature = format!(
            "sha256={}",
            git_server::sign_webhook(secret, &github.to_string())
        );
        send_webhook(
            &[
                ("X-GitHub-Event", event),
                ("X-Hub-Signature-256", &signature),
            ],
            &github,
        )
    };
    let send_gitlab_event = |token| {
        send_webhook(
            &[("X-Gitlab-Event", "Push Hook"), ("X-Gitlab-Token", token)],
            &gitlab,
        )
    };

    let fetch_count = fixture.repo.count_fetches();
    fixture
        .write_manifests("app", &[build_config_map("pushed", "github")])
        .commit();
    assert_eq!(send_github_event("push", "wrong").status, 401);
    assert_eq!(send_gitlab_event("wrong").status, 401);
    assert_eq!(
        send_webhook(&[("X-GitHub-Event", "push")], &github).status,
        401
    );
    assert!(send_github_event("ping", secret).is_success());
    assert_eq!(fixture.get_config_map_value("pushed"), "old");
    assert_eq!(fixture.repo.count_fetches(), fetch_count);

    assert!(send_github_event("push", secret).is_success());
    fixture.wait_for_config_map_value("pushed", "github");
    fixture
        .write_manifests("app", &[build_config_map("pushed", "gitlab")])
        .commit();
    assert!(send_gitlab_event(secret).is_success());
    fixture.wait_for_config_map_value("pushed", "gitlab");
}

#[test]
fn oversized_webhook_is_rejected_before_body_is_sent() {
    let _fixture = TestFixture::new("large-hook");
    let token = chart::get_webhook_secret();
    let url = url::Url::parse(&chart::get_webhook_url()).unwrap();
    let mut stream = std::net::TcpStream::connect((url.host_str().unwrap(), 80)).unwrap();
    stream
        .set_read_timeout(Some(std::time::Duration::from_secs(60)))
        .unwrap();
    let headers = format!(
        "Host: x\r\nX-Gitlab-Event: Push Hook\r\nX-Gitlab-Token: {token}\r\nContent-Length: {}",
        1 << 30
    );
    write!(stream, "POST /api/webhook HTTP/1.1\r\n{headers}\r\n\r\n").unwrap();
    let mut status_line = [0; 12];
    stream.read_exact(&mut status_line).unwrap();
    assert_eq!(&status_line, b"HTTP/1.1 413");
}

#[test]
fn ingress_routes_only_to_webhook() {
    let _fixture = TestFixture::new("ingress");
    let values = "gitops.webhook.ingress.enabled=true,gitops.webhook.ingress.host=hooks.test,gitops.webhook.ingress.tlsSecretName=hooks";
    let manifests = run_command(&[
        "helm",
        "template",
        "keymount",
        "charts/keymount",
        "-n",
        SYSTEM_NAMESPACE,
        "--set",
        values,
    ]);
    let ingress = manifests
        .split("\n---")
        .find(|document| document.contains("\nkind: Ingress\n"))
        .unwrap();
    let accepted = try_run_command(
        &[
            "kubectl",
            "create",
            "--dry-run=server",
            "-o",
            "json",
            "-f",
            "-",
        ],
        ingress,
    )
    .unwrap();
    let rule = serde_json::from_slice::<Value>(&accepted).unwrap()["spec"]["rules"][0].take();
    let [route] = get_array(&rule["http"]["paths"]) else {
        panic!("{rule}")
    };
    assert_eq!(&rule["host"], "hooks.test");
    assert_eq!(&route["path"], "/api/webhook");
    assert_eq!(&route["backend"]["service"]["name"], "keymount-controller");
}
