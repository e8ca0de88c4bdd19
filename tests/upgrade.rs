//! Upgrades the chart from an earlier commit's images and rolls it back, while pods and Applications
//! are running. `make test-upgrade FROM=commit` runs it.

use keymount_harness::manifests::*;
use keymount_harness::postgres::PostgresServer;
use keymount_harness::*;

const IMAGE_NAMES: [&str; 2] = ["keymount-node", "keymount-controller"];

/// Imports the images that `make image` wrote in `checkout`, and gives them `tag`.
fn import_images(checkout: &str, tag: &str) {
    for name in IMAGE_NAMES {
        run_command(&[
            "ctr",
            "images",
            "import",
            &format!("{checkout}/target/image/{name}.tar"),
        ]);
        let repository = format!("docker.io/library/{name}");
        run_command(&[
            "ctr",
            "images",
            "tag",
            &format!("{repository}:dev"),
            &format!("{repository}:{tag}"),
        ]);
    }
}

/// Runs `helm upgrade` with the chart in `checkout` and the images that have `tag`.
fn upgrade_release(checkout: &str, tag: &str) {
    let chart_directory = format!("{checkout}/charts/keymount");
    let images =
        format!("node.image=keymount-node:{tag},controller.image=keymount-controller:{tag}");
    run_helm(&[
        "upgrade",
        "keymount",
        &chart_directory,
        "--reset-then-reuse-values",
        "--set",
        &images,
    ]);
    wait_for_images(tag);
}

fn run_helm(arguments: &[&str]) {
    run_command(&[&["helm", "-n", SYSTEM_NAMESPACE], arguments].concat());
}

/// Waits until every pod of the chart runs an image with `tag`, and one of them is the leader.
fn wait_for_images(tag: &str) {
    chart::wait_until_ready();
    wait_until("only pods with the new images remain", || {
        let images =
            chart::run_kubectl(&["get", "pods", "-o", "jsonpath={..spec.containers[*].image}"]);
        images
            .split(' ')
            .all(|image| image.ends_with(&format!(":{tag}")))
    });
    chart::get_leader_pid();
}

/// Everything that an upgrade or a rollback must leave unchanged.
#[derive(Debug, PartialEq)]
struct UpgradeSnapshot {
    /// The name, UID and restart count of each pod.
    pods: String,
    /// The database username and password of each pod.
    credentials: Vec<(String, String)>,
    issued_lease_count: usize,
    /// The `status.history` and `status.inputs` of each Application.
    sync_records: Vec<Value>,
    /// keymount's writes to the objects that the Applications deploy.
    resource_writes: Vec<String>,
}

/// Running pods of each kind, and an app of apps.
struct UpgradeFixture<'a> {
    fixture: &'a GitOpsFixture,
    database: PostgresServer,
    /// Mounts a SecretProviderClass with a lease, a template and a synced Secret.
    class_pod: PodHandle<'a>,
    /// Has Vault Agent annotations with a lease and a template.
    agent_pod: PodHandle<'a>,
    /// Has a lease in environment variables.
    env_pod: PodHandle<'a>,
    applications: [ApplicationHandle; 2],
}

impl<'a> UpgradeFixture<'a> {
    fn start(fixture: &'a GitOpsFixture) -> Self {
        let database = PostgresServer::start(fixture, "15s", "1h");
        let lease_path = format!("{}/creds/app", database.mount);
        let static_path = fixture.write_kv_secret("static", json!({"value": "initial"}));
        let build_template = |path: &str, field: &str| {
            format!("{{{{ with secret \"{path}\" }}}}{{{{ .Data.{field} }}}}{{{{ end }}}}")
        };
        let static_template = build_template(&static_path, "data.value");

        let template_entry = json!({"objectName": "static", "template": static_template});
        let entries = format!(
            "{}- {template_entry}\n",
            database.build_class_entries("creds/app")
        );
        let synced_secret =
            json!({"secretName": "synced", "data": [{"objectName": "static", "key": "static"}]});
        fixture.apply_class_with("app", &entries, json!({"secretObjects": [synced_secret]}));
        let class_pod = fixture.create_pod("class", "app");

        let agent_annotations = json!({
            "vault.hashicorp.com/agent-inject": "true",
            "vault.hashicorp.com/role": fixture.name,
            "vault.hashicorp.com/agent-inject-template-username": build_template(&lease_path, "username"),
            "vault.hashicorp.com/agent-inject-template-password": build_template(&lease_path, "password"),
            "vault.hashicorp.com/agent-inject-template-static": static_template,
        });
        let agent_pod = fixture.create_pod_from(fixture.build_annotated_pod(
            "agent",
            agent_annotations,
            json!({}),
        ));

        let env_annotations =
            json!({"keymount.dev/inject": "true", "keymount.dev/role": fixture.name});
        let env = json!({"env": [
            {"name": "USERNAME", "value": format!("vault:{lease_path}#username")},
            {"name": "PASSWORD", "value": format!("vault:{lease_path}#password")},
        ]});
        let env_pod =
            fixture.create_pod_from(fixture.build_annotated_pod("env", env_annotations, env));

        let hook = build_job("deployed-hook", "true").with_argo_annotation("hook", "PreSync");
        let child_objects = [
            hook,
            build_config_map("deployed-settings", "x"),
            build_deployment("deployed-web", 1),
        ];
        fixture.write_manifests("child", &child_objects);
        let root =
            fixture.deploy_manifests("root", &[fixture.build_application("child", json!({}))]);

        Self {
            fixture,
            database,
            class_pod: class_pod.wait_until_running(),
            agent_pod: agent_pod.wait_until_running(),
            env_pod: env_pod.wait_until_running(),
            applications: [root, fixture.get_application("child").wait_until_ready()],
        }
    }

    fn read_credentials(&self) -> Vec<(String, String)> {
        let read_agent_file = |name| {
            self.agent_pod
                .exec_shell(&format!("cat /vault/secrets/{name}"))
        };
        let read_variable = |name| {
            self.env_pod.exec_shell(&format!(
                "/.keymount/bin/keymount-env sh -c 'printf %s \"${name}\"'"
            ))
        };
        vec![
            (
                self.class_pod.read_file("username"),
                self.class_pod.read_file("password"),
            ),
            (read_agent_file("username"), read_agent_file("password")),
            (read_variable("USERNAME"), read_variable("PASSWORD")),
        ]
    }

    fn take_snapshot(&self) -> UpgradeSnapshot {
        let columns = "custom-columns=:.metadata.name,:.metadata.uid,:.status.containerStatuses[*].restartCount";
        let mut sync_records = Vec::new();
        for application in &self.applications {
            let status = application.get_status();
            sync_records.push(json!([status["history"], status["inputs"]]));
        }
        let mut resource_writes = self.fixture.list_api_writes();
        resource_writes.retain(|write| {
            write.contains("deployed-") || write.contains("fieldManager=keymount-sync")
        });
        assert!(
            !resource_writes.is_empty(),
            "the audit log has the first sync"
        );
        UpgradeSnapshot {
            pods: self.fixture.run_kubectl(&["get", "pods", "-o", columns]),
            credentials: self.read_credentials(),
            issued_lease_count: self
                .fixture
                .vault
                .count_requests(&format!("{}/creds/app", self.database.mount)),
            sync_records,
            resource_writes,
        }
    }

    /// Returns the expiry time of each database lease.
    fn list_lease_expiries(&self) -> Vec<String> {
        let prefix = format!("{}/creds/app", self.database.mount);
        let mut expiries = Vec::new();
        for id in self
            .fixture
            .vault
            .list(&format!("sys/leases/lookup/{prefix}"))
        {
            let lease = self.fixture.vault.write(
                "sys/leases/lookup",
                json!({"lease_id": format!("{prefix}/{id}")}),
            );
            expiries.push(get_string(&lease["data"]["expire_time"]));
        }
        expiries
    }

    /// Asserts that the running version renews the leases, refreshes the files and reconciles.
    fn assert_renews_refreshes_and_reconciles(&self, new_value: &str) {
        let previous_expiries = self.list_lease_expiries();
        assert_eq!(previous_expiries.len(), 3, "each pod has one lease");
        wait_until("every lease is renewed", || {
            let expiries = self.list_lease_expiries();
            expiries.len() == 3
                && expiries
                    .iter()
                    .all(|expiry| !previous_expiries.contains(expiry))
        });
        for (username, password) in self.read_credentials() {
            assert!(
                self.database.accepts_login(&username, &password),
                "{username}"
            );
        }

        self.fixture
            .write_kv_secret("static", json!({"value": new_value}));
        self.fixture.run_refresh("pod/class").unwrap();
        self.fixture.run_refresh("pod/agent").unwrap();
        assert_eq!(self.class_pod.read_file("static"), new_value);
        assert_eq!(
            self.agent_pod.exec_shell("cat /vault/secrets/static"),
            new_value
        );
        wait_until("the synced Secret has the new value", || {
            self.fixture.get_secret_value("synced", "static").as_deref() == Some(new_value)
        });

        for application in &self.applications {
            application.refresh_and_wait_until_ready();
        }
    }
}

#[test]
fn upgrade_and_rollback_keep_pods_leases_and_applications() {
    let previous_checkout =
        std::env::var("KEYMOUNT_PREVIOUS_CHECKOUT").expect("run `make test-upgrade`");
    import_images(&previous_checkout, "previous");
    let fixture = GitOpsFixture::new_exclusive("upgrade");
    upgrade_release(&previous_checkout, "previous");
    import_images(REPOSITORY_ROOT, "current");

    let workloads = UpgradeFixture::start(&fixture);
    workloads.assert_renews_refreshes_and_reconciles("before-upgrade");
    let expected = workloads.take_snapshot();

    upgrade_release(REPOSITORY_ROOT, "current");
    workloads.assert_renews_refreshes_and_reconciles("after-upgrade");
    assert_eq!(workloads.take_snapshot(), expected, "after the upgrade");

    run_helm(&["rollback", "keymount"]);
    wait_for_images("previous");
    workloads.assert_renews_refreshes_and_reconciles("after-rollback");
    assert_eq!(workloads.take_snapshot(), expected, "after the rollback");

    let (username, _) = &expected.credentials[0];
    workloads.class_pod.delete_and_wait();
    wait_until("the deleted pod's lease is revoked", || {
        !workloads.database.has_user(username)
    });
}
