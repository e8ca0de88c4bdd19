//! Deploys each directory of `examples/` with the commands in its README, and with only the grants
//! that `policy apply` creates.

mod example_fixture;
mod least_privilege;

use std::fs;

use example_fixture::ExampleFixture;

use keymount_harness::postgres::PostgresServer;
use keymount_harness::*;

#[test]
fn examples_pass_check() {
    let output = run_keymount(REPOSITORY_ROOT.as_ref(), &["check", "examples"]).assert_exit_code(0);
    assert!(output.starts_with("0 errors, 0 warnings"), "{output}");
}

/// These examples run sequentially, because they share a namespace and a role.
#[test]
fn introductory_examples_deliver_passwords() {
    let example = ExampleFixture::new("first", &["demo"]);
    for directory in ["quickstart", "environment", "billing"] {
        example.copy_example(directory, directory);
    }
    let readme_output =
        ["quickstart", "environment"].map(|directory| example.run_readme_commands(directory));
    let password = example.read_kv_value("quickstart", "password");
    assert!(
        readme_output
            .iter()
            .all(|output| output.contains(&password)),
        "{readme_output:?}"
    );
    example.assert_each_grant_is_required("quickstart", &["secret/data/quickstart"]);
    let readme_output = example.run_readme_commands("billing");
    assert_contains_all(
        &readme_output,
        &[
            "error[sensitive-value]",
            &example.read_kv_value("demo/billing", "DB_PASSWORD"),
        ],
    );
    example.assert_each_grant_is_required("billing", &["secret/data/demo/billing"]);
    drop(example);

    let example = ExampleFixture::new("gitops", &["demo"]);
    example
        .copy_example("quickstart", "quickstart")
        .copy_example("gitops", ".")
        .repo
        .commit();
    example.run_readme_commands(".");
    let mounted_password = exec_shell("demo", "deployment/quickstart", "cat /mnt/secrets/password");
    assert_eq!(
        mounted_password,
        example.read_kv_value("quickstart", "password")
    );
    example.assert_each_grant_is_required(".", &["secret/data/quickstart"]);
}

#[test]
fn service_example_provides_variables_and_files() {
    let example = ExampleFixture::deploy("service", &["shop"]);
    let run_script = |script| exec_shell("shop", "deployment/shop", script);
    assert_eq!(
        run_script("cat /vault/secrets/session.key"),
        example.read_kv_value("shop/session", "key")
    );
    assert_eq!(
        read_process_variable("shop", "shop", "PAYMENTS_API_KEY"),
        example.read_kv_value("shop/payments", "api_key")
    );
    assert_eq!(read_process_variable("shop", "shop", "LOG_LEVEL"), "info");
    example.assert_each_grant_is_required(
        ".",
        &["secret/data/shop/payments", "secret/data/shop/session"],
    );
}

#[test]
fn network_example_gives_each_replica_its_own_key() {
    let example = ExampleFixture::deploy("network", &["testnet", "mainnet"]);
    let mut paths = Vec::new();
    for pod in example.wait_for_started_pods(6) {
        let [namespace, name] =
            ["namespace", "name"].map(|field| get_string(&pod["metadata"][field]));
        let key = example.read_kv_value(&format!("{namespace}/{name}"), "key");
        assert_eq!(
            exec_shell(&namespace, &name, "cat /vault/secrets/node.key"),
            key
        );
        paths.push(format!("secret/data/{namespace}/{name}"));
    }
    example.assert_each_grant_is_required(".", &paths);
}

#[test]
fn app_of_apps_example_updates_prod_only_on_promotion() {
    let example = ExampleFixture::new("app-of-apps", &["dev", "prod"]);
    let repo = &example.copy_example("app-of-apps", ".").repo;
    repo.commit();
    repo.push_tag("v1.0.0");
    example.run_readme_commands(".");
    let mut paths = Vec::new();
    for environment in ["dev", "prod"] {
        for (service, key) in [("web", "session_key"), ("worker", "queue_token")] {
            let path = format!("{environment}/{service}");
            assert_eq!(
                read_process_variable(environment, service, &key.to_uppercase()),
                example.read_kv_value(&path, key)
            );
            paths.push(format!("secret/data/{path}"));
        }
    }
    example.assert_each_grant_is_required(".", &paths);

    let get_application = |name: &str| ApplicationHandle {
        namespace: SYSTEM_NAMESPACE.into(),
        name: name.into(),
    };
    let commit_edit = |file, old, new| {
        example.replace_in_file(file, old, new);
        repo.commit();
        for name in ["environments", "dev", "prod", "dev-web", "prod-web"] {
            get_application(name).refresh();
        }
    };
    let get_replicas = |environment| {
        let web = format!("/apis/apps/v1/namespaces/{environment}/deployments/web");
        call_api("GET", &web, Value::Null)["spec"]["replicas"].clone()
    };
    commit_edit(
        "services/web/deployment.yaml",
        "\nspec:\n",
        "\nspec:\n  replicas: 2\n",
    );
    wait_until("dev has the change", || get_replicas("dev") == 2);
    get_application("prod-web").refresh_and_wait_until_ready();
    assert_eq!(get_replicas("prod"), 1);

    repo.push_tag("v1.1.0");
    commit_edit("environments/prod.yaml", "v1.0.0", "v1.1.0");
    wait_until("prod has the change", || get_replicas("prod") == 2);
    commit_edit("environments/prod.yaml", "v1.1.0", "v1.0.0");
    wait_until("prod is rolled back", || get_replicas("prod") == 1);
    assert_eq!(get_replicas("dev"), 2);
}

#[test]
fn postgres_example_issues_one_user_per_pod() {
    let example = ExampleFixture::new("postgres", &["orders"]);
    let postgres = PostgresServer::start(&example, "1h", "1h");
    let create_admin_sql = format!(
        "create role vault login createrole password '{}'",
        example.stdin
    );
    for sql in ["create database orders", &create_admin_sql] {
        postgres.run_query("postgres", "", sql).unwrap();
    }
    // The lab's busybox and the host's psql replace the PostgreSQL image.
    let build_image_script = r#"root=$(mktemp -d) && cp -a "$LAB_DIR"/busybox/. "$root" && psql=$(command -v psql) && cp "$psql" "$root/bin" &&
        cp --parents $(ldd "$psql" | grep -o '/[^ ]*') "$root" && lab image docker.io/library/postgres:17-alpine "$root" && rm -r "$root""#;
    run_command(&["bash", "-c", build_image_script]);
    example.copy_example("postgres", ".");
    // The lab has no DNS.
    example.replace_in_file(
        "README.md",
        "postgres.databases.svc",
        &format!("{HOST}:{}", postgres.port),
    );
    let server = format!(
        "{HOST}\n            - {{name: PGPORT, value: '{}'}}",
        postgres.port
    );
    example.replace_in_file("deployment.yaml", "postgres.databases.svc", &server);
    example.run_readme_commands(".");

    let read_user = |pod: &Value| {
        let read_logs = || {
            run_command(&[
                "kubectl",
                "-n",
                "orders",
                "logs",
                &get_string(&pod["metadata"]["name"]),
            ])
        };
        wait_for_value("psql has printed the user", || {
            read_logs().lines().next().map(String::from)
        })
    };
    let users: Vec<_> = example
        .wait_for_started_pods(2)
        .iter()
        .map(read_user)
        .collect();
    assert_ne!(users[0], users[1]);
    assert!(
        users.iter().all(|user| postgres.has_user(user)),
        "{users:?}"
    );
    example.assert_each_grant_is_required(".", &["database/creds/orders"]);
    wait_until("the old pods' users are dropped", || {
        !users.iter().any(|user| postgres.has_user(user))
    });
}

#[test]
fn pki_example_certificate_verifies_and_matches_key() {
    let example = ExampleFixture::deploy("pki", &["edge"]);
    let read_file = |name| {
        exec_shell(
            "edge",
            "deployment/gateway",
            &format!("cat /etc/tls/{name}"),
        )
    };
    let run_openssl = |arguments: &[&str], name| {
        try_run_command(&[&["openssl"], arguments].concat(), &read_file(name)).unwrap()
    };
    let ca = get_string(&example.vault.read("pki/cert/ca")["data"]["certificate"]);
    assert_eq!(read_file("ca.crt"), ca.trim());

    let file = example
        .repo
        .write_file("ca.crt", ca)
        .directory()
        .join("ca.crt");
    let verify_arguments = ["verify", "-CAfile", file.to_str().unwrap()];
    run_openssl(
        &[
            &verify_arguments[..],
            &[
                "-purpose",
                "sslserver",
                "-verify_hostname",
                "gateway.edge.svc",
            ],
        ]
        .concat(),
        "tls.crt",
    );
    assert_eq!(
        run_openssl(&["x509", "-noout", "-pubkey"], "tls.crt"),
        run_openssl(&["pkey", "-pubout"], "tls.key")
    );
    example.assert_each_grant_is_required(".", &["pki/issue/gateway"]);
}

fn exec_shell(namespace: &str, target: &str, script: &str) -> String {
    run_command(&[
        "kubectl", "-n", namespace, "exec", target, "--", "sh", "-c", script,
    ])
    .trim()
    .into()
}

/// Reads a variable from the environment of the Deployment's main process.
fn read_process_variable(namespace: &str, deployment: &str, name: &str) -> String {
    let script = format!("tr '\\0' '\\n' </proc/1/environ | sed -n 's/^{name}=//p'");
    exec_shell(namespace, &format!("deployment/{deployment}"), &script)
}
