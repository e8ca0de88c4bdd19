//! Measures the controller's endpoints, called directly instead of through the API server.

use futures::future::join_all;

use super::*;
use keymount_harness::kubelet::CsiCall;
use keymount_harness::manifests::*;
use keymount_harness::*;

/// `count` is the number of a ConfigMap's keys or lines, of a pod's variables, and of a push's
/// commits.
pub(crate) fn measure_webhooks(count: usize) {
    let fixture = create_fixture("webhooks");
    let (client, url) = chart::create_controller_client();
    let review = |label: &str, path: &str, object: Value| {
        let body = json!({"request": {"uid": "1", "namespace": fixture.name, "object": object}})
            .to_string();
        print_median(label, || {
            assert_contains_all(
                &send_request(client.post(format!("{url}{path}")).body(body.clone())).body,
                &["\"allowed\":true"],
            )
        });
    };
    let settings = || {
        (0..count).map(|n| {
            (
                format!("SERVICE_{n}_TOKEN_URL"),
                format!("https://auth-{n}.shop.svc/token"),
            )
        })
    };
    let file = String::from_iter(settings().map(|(key, value)| format!("{key}={value}\n")));
    for (label, data) in [
        ("keys", Value::from_iter(settings())),
        ("lines", json!({"app.properties": file})),
    ] {
        let map = build_object("v1", "ConfigMap", "app", json!({"data": data}));
        review(
            &format!("ConfigMap admission, {count} {label}"),
            "/v1/guard/enforce",
            map,
        );
    }
    let references = count.min(1000);
    let env = Value::from_iter(
        (0..references)
            .map(|n| json!({"name": format!("V{n}"), "value": format!("vault:secret/s{n}#key")})),
    );
    let pod = fixture.build_annotated_pod(
        "app",
        json!({"keymount.dev/inject": "true"}),
        json!({"env": env}),
    );
    review(
        &format!("Pod admission, {references} references"),
        "/v1/inject",
        pod,
    );

    let commits = vec![
        json!({"id": generate_random_hex(), "message": "word ".repeat(50), "modified": vec!["apps/shop/web.yaml"; 10]});
        count
    ];
    let push = json!({"ref": "refs/heads/main", "commits": commits, "repository": {"html_url": "https://git.test/a"}}).to_string();
    let signature = git_server::sign_webhook(chart::get_webhook_secret(), &push);
    for replica in chart::list_pods("controller") {
        let address = get_string(&replica["status"]["podIP"]);
        let request = || {
            HTTP_CLIENT
                .post(format!("http://{address}:8080/api/webhook"))
                .header("X-Gitea-Event", "push")
        };
        let post = || {
            send_request(
                request()
                    .header("X-Gitea-Signature", &signature)
                    .body(push.clone()),
            )
            .status
        };
        wait_until("a replica leads", || post() == 200);
        let is_leader = send_request(HTTP_CLIENT.get(format!("http://{address}:8095/metrics")))
            .body
            .contains("keymount_leader 1");
        let route = if is_leader {
            "to the leader"
        } else {
            "relayed"
        };
        print_median(
            &format!(
                "Push webhook, {count} commits ({} kB), {route}",
                push.len() / 1000
            ),
            || assert_eq!(post(), 200),
        );
    }
}

/// Each pod is its own owner, so each mount writes the Secret.
pub(crate) fn measure_secret_sync(pods: usize) {
    let fixture = create_fixture("mirror");
    let secret = json!({"secretName": "app", "type": "Opaque", "data": [{"objectName": "key", "key": "key"}]});
    fixture.apply_class_with(
        "app",
        &fixture.write_secret_entry("key", "value"),
        json!({"secretObjects": [secret]}),
    );
    let calls = Vec::from_iter(
        (0..2 * pods).map(|index| CsiCall::new(&fixture, &format!("app-{index}"), "app", "app")),
    );
    fixture.with_pods_bound(|| measure_mounts(&fixture, &calls));
}

fn measure_mounts(fixture: &TestFixture, calls: &[CsiCall]) {
    let pods = calls.len() / 2;
    let owners =
        || get_array(&fixture.get_object("secrets/app")["metadata"]["ownerReferences"]).len();

    let (mut failed, (first, rest)) = (0, calls.split_at(pods));
    let time = measure_duration(|| {
        failed = RUNTIME
            .block_on(join_all(first.iter().map(CsiCall::publish)))
            .iter()
            .filter(|item| item.is_err())
            .count()
    });
    print_result(
        &format!("Mounts that sync one Secret, {pods} at once"),
        format!("{time:.2?}, {failed} failed, {} owners", owners()),
    );
    let times = Vec::from_iter(
        rest.iter()
            .map(|call| measure_duration(|| RUNTIME.block_on(call.publish()).unwrap())),
    );
    print_result(
        &format!("  {pods} more, one by one: median"),
        format!("{:.2?}", compute_quantile(&times, 0.5)),
    );
    wait_until("the pods have statuses", || {
        get_array(&fixture.get_object("secretproviderclasspodstatuses")["items"]).len()
            == calls.len() - failed
    });
    fixture.write_kv_secret("key", json!({"value": "new"}));
    let rotate = || {
        run_release_binary(".", &format!("refresh class/app -n {}", fixture.name), 0);
        wait_until("the Secret is new", || {
            fixture.get_secret_value("app", "key").as_deref() == Some("new")
        });
    };
    print_result(
        &format!("  refresh of all {}, until the Secret is new", calls.len()),
        format!("{:.2?}", measure_duration(rotate)),
    );
    measure_metrics("node");
    RUNTIME.block_on(join_all(calls.iter().map(CsiCall::unpublish)));
}

pub(crate) fn measure_metrics(component: &str) {
    let url = format!(
        "http://{}:8095/metrics",
        get_string(&chart::list_pods(component)[0]["status"]["podIP"])
    );
    print_median(&format!("  the {component}'s /metrics"), || {
        assert_eq!(send_request(HTTP_CLIENT.get(&url)).status, 200)
    });
}
