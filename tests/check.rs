//! End-to-end tests of `keymount check` on plain manifests.
//!
//! The tests of Helm charts and kustomizations are in `tests/cluster/sources`.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

struct CheckResult {
    exit_code: i32,
    /// The standard output, followed by the standard error.
    output: String,
}

/// Creates a directory with a file for each `(path, content)`.
fn create_repository(files: &[(&str, &str)]) -> TempDir {
    let repository = TempDir::new().unwrap();
    for (relative_path, content) in files {
        let path = repository.path().join(relative_path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    repository
}

fn run_check(directory: &Path, arguments: &[&str]) -> CheckResult {
    let result = Command::new(env!("CARGO_BIN_EXE_keymount"))
        .arg("check")
        .args(arguments)
        .current_dir(directory)
        .output()
        .unwrap();
    CheckResult {
        exit_code: result.status.code().unwrap(),
        output: String::from_utf8([result.stdout, result.stderr].concat()).unwrap(),
    }
}

/// Checks `files`, and returns each finding as `file:line severity rule key`.
///
/// Asserts that the exit code is 1 if there is an error, and 0 otherwise.
fn list_findings(files: &[(&str, &str)], flags: &[&str]) -> Vec<String> {
    let repository = create_repository(files);
    let CheckResult { exit_code, output } = run_check(
        repository.path(),
        &[&[".", "--format=json"], flags].concat(),
    );
    let report: Value = serde_json::from_str(&output).expect(&output);
    let findings = report["findings"].as_array().unwrap();
    let has_error = findings
        .iter()
        .any(|finding| finding["severity"] == "error");
    assert_eq!(exit_code, if has_error { 1 } else { 0 });
    findings.iter().map(format_finding).collect()
}

fn format_finding(finding: &Value) -> String {
    let [file, line, severity, rule, key] =
        ["file", "line", "severity", "rule", "key"].map(|field| &finding[field]);
    format!("{file}:{line} {severity} {rule} {key}")
        .replace('"', "")
        .trim()
        .to_owned()
}

/// Checks one file with `objects`, and returns each finding as `severity rule key`.
fn check_objects(objects: &[&Value]) -> Vec<String> {
    let text: String = objects
        .iter()
        .map(|object| format!("---\n{}", serde_saphyr::to_string(object).unwrap()))
        .collect();
    list_findings(&[("all.yaml", &text)], &[])
        .iter()
        .map(|line| line.split_once(' ').unwrap().1.to_owned())
        .collect()
}

/// Builds a Deployment with one replica and no volumes.
fn build_deployment(annotations: Value, mut container: Value) -> Value {
    container["name"] = "main".into();
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "web"},
        "spec": {
            "replicas": 1,
            "template": {
                "metadata": {"annotations": annotations},
                "spec": {"containers": [container], "volumes": []},
            },
        },
    })
}

/// Builds the SecretProviderClass `db`.
fn build_class(objects: &str, secret_objects: Value) -> Value {
    json!({
        "apiVersion": "secrets-store.csi.x-k8s.io/v1",
        "kind": "SecretProviderClass",
        "metadata": {"name": "db"},
        "spec": {
            "provider": "vault",
            "parameters": {"roleName": "web", "objects": objects},
            "secretObjects": secret_objects,
        },
    })
}

/// Builds a class with the leased file `password`, which syncs `file_name` to the Secret `db`.
fn build_leased_class(file_name: &str) -> Value {
    build_class(
        "- {objectName: password, secretPath: database/creds/web, secretKey: password}",
        json!([{"secretName": "db", "data": [{"objectName": file_name, "key": "password"}]}]),
    )
}

/// A Deployment that mounts a class as the volume `secrets`, and reads a Secret into the variable
/// `A`. The default is valid for [`build_leased_class`].
struct ClassConsumer {
    replicas: u32,
    class_name: &'static str,
    read_only: bool,
    sub_path: Option<&'static str>,
    secret_name: &'static str,
    secret_key: &'static str,
}

impl Default for ClassConsumer {
    fn default() -> Self {
        Self {
            replicas: 1,
            class_name: "db",
            read_only: true,
            sub_path: None,
            secret_name: "db",
            secret_key: "password",
        }
    }
}

impl ClassConsumer {
    fn to_manifest(&self) -> Value {
        let key_reference = json!({"name": self.secret_name, "key": self.secret_key});
        let container = json!({
            "env": [{"name": "A", "valueFrom": {"secretKeyRef": key_reference}}],
            "volumeMounts": [{"name": "secrets", "mountPath": "/s", "subPath": self.sub_path}],
        });
        let mut deployment = build_deployment(json!({}), container);
        deployment["spec"]["replicas"] = self.replicas.into();
        deployment["spec"]["template"]["spec"]["volumes"] = json!([{
            "name": "secrets",
            "csi": {
                "driver": "secrets-store.csi.k8s.io",
                "readOnly": self.read_only,
                "volumeAttributes": {"secretProviderClass": self.class_name},
            },
        }]);
        deployment
    }
}

fn build_application(name: &str, path: &str, namespace: &str, waivers: &str) -> String {
    let application = json!({
        "apiVersion": "argoproj.io/v1alpha1",
        "kind": "Application",
        "metadata": {"name": name, "annotations": {"keymount.dev/waive": waivers}},
        "spec": {
            "source": {"repoURL": "https://git.test/deploy.git", "path": path},
            "destination": {"name": "in-cluster", "namespace": namespace},
        },
    });
    application.to_string()
}

const NO_FINDINGS: [&str; 0] = [];

/// Each `§` stands for a secret.
const MANIFESTS_WITH_SECRETS: &str = "# Größe:\tsmall
apiVersion: v1
kind: List
items:
- apiVersion: v1
  kind: ConfigMap
  metadata: {name: db, namespace: shop}
  data:
    GREETING: grüß dich
    DB_PASSWORD: §
    app.ini: |
      [db]
      user = app
      password = §
---
apiVersion: v1
kind: Pod
metadata: {name: web}
spec:
  containers:
  - name: main
    env:
    - name: URI
      value: postgres://app:§@db
    args:
    - --verbose
    - --api-key=§
---
apiVersion: v1
kind: Secret
metadata: {name: login}
stringData:
  password: §
  later: ${PASSWORD}
";

#[test]
fn line_numbers_are_correct_with_crlf_or_bom() {
    let text = MANIFESTS_WITH_SECRETS.replace('§', "hunter2");
    for content in [
        text.clone(),
        text.replace('\n', "\r\n"),
        format!("\u{feff}{}", text.trim_end()),
    ] {
        assert_eq!(
            list_findings(&[("a.yml", &content)], &[]),
            [
                "a.yml:10 error sensitive-value DB_PASSWORD",
                "a.yml:14 error sensitive-value app.ini",
                "a.yml:24 error sensitive-value URI",
                "a.yml:27 error sensitive-value args",
                "a.yml:33 error secret-in-git password",
            ]
        );
    }
}

#[test]
fn no_output_format_prints_secret_from_corrupted_file() {
    let mut rng = fastrand::Rng::with_seed(6);
    let repository = TempDir::new().unwrap();
    let canary: String = (0..24).map(|_| rng.alphanumeric()).collect();
    for index in 0..300 {
        let mut text = MANIFESTS_WITH_SECRETS.to_owned();
        for _ in 0..index % 4 {
            let offset = text.floor_char_boundary(rng.usize(..text.len()));
            let insertion = rng
                .choice(["", "\n", " ", ":", "[", "{", "\"", "*", "&", "!", "- "])
                .unwrap();
            if insertion.is_empty() {
                text.remove(offset);
            } else {
                text.insert_str(offset, insertion);
            }
        }
        let path = repository.path().join(format!("{index}.yaml"));
        fs::write(path, text.replace('§', &canary)).unwrap();
    }
    for format in ["text", "json", "sarif", "github"] {
        let CheckResult { exit_code, output } =
            run_check(repository.path(), &[".", "--format", format]);
        assert_eq!(exit_code, 1, "{output}");
        assert!(output.contains("DB_PASSWORD"), "{output}");
        assert!(output.contains("unreadable"), "{output}");
        assert_eq!(output.lines().find(|line| line.contains(&canary)), None);
    }
}

#[test]
fn github_and_sarif_output_escape_special_characters() {
    let config_map =
        "kind: ConfigMap\nmetadata: {name: \"a\\n::error::b\"}\ndata: {PASSWORD: hunter2}";
    let repository = create_repository(&[("a, b.yaml", config_map)]);

    let github = run_check(repository.path(), &[".", "--format=github"]).output;
    assert!(
        github.starts_with("::error file=a%2C b.yaml,line=3,title=sensitive-value::"),
        "{github}"
    );
    assert_eq!(github.lines().count(), 1, "{github}");

    let sarif = run_check(repository.path(), &[".", "--format=sarif"]).output;
    let sarif: Value = serde_json::from_str(&sarif).unwrap();
    assert_eq!(
        sarif["runs"][0]["results"][0]["locations"][0]["physicalLocation"],
        json!({"artifactLocation": {"uri": "a%2C%20b.yaml"}, "region": {"startLine": 3}})
    );
}

#[test]
fn unreadable_file_does_not_stop_other_checks() {
    let config_map =
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\ndata:\n  PORT: 80\n  DEBUG: yes\n";
    let files = [
        ("a.yaml", "apiVersion: v1\nkind: [\n"),
        ("b.yaml", config_map),
        ("tsconfig.json", "{ // a\n,,}"),
        ("values.yaml", "a: 1"),
    ];
    assert_eq!(
        list_findings(&files, &[]),
        [
            "a.yaml:2 error unreadable",
            "b.yaml:5 error non-string-value PORT",
            "b.yaml:6 error non-string-value DEBUG"
        ]
    );
    assert_eq!(
        run_check(create_repository(&[]).path(), &["absent"]).exit_code,
        2
    );
}

#[test]
fn detects_secret_despite_invalid_list_item_or_exponential_merges() {
    let list = "kind: List\nitems:\n- 7\n\
        - {kind: ConfigMap, metadata: {name: a}, data: {PASSWORD: hunter2}}\n";
    let merges = String::from_iter(
        (0..60).map(|level| format!("x{}: &a{0} {{<<: [*a{level}, *a{level}]}}\n", level + 1)),
    );
    let config_map =
        format!("kind: ConfigMap\ndata: {{PASSWORD: hunter2}}\nx0: &a0 {{}}\n{merges}<<: *a60\n");
    assert_eq!(
        list_findings(&[("list.yaml", list), ("map.yaml", &config_map)], &[]),
        [
            "list.yaml:4 error sensitive-value PASSWORD",
            "map.yaml:2 error sensitive-value PASSWORD"
        ]
    );
}

#[test]
fn waiver_covers_one_key_and_unused_waiver_is_reported() {
    let waivers = "A_PASSWORD: a public demo login\nGONE: it was here once\nB_PASSWORD";
    let config_map = json!({
        "kind": "ConfigMap",
        "metadata": {"name": "a", "annotations": {"keymount.dev/waive": waivers}},
        "data": {"A_PASSWORD": "hunter2", "B_PASSWORD": "hunter2"},
    });
    assert_eq!(
        check_objects(&[&config_map]),
        [
            "error sensitive-value B_PASSWORD",
            "error refused keymount.dev/waive",
            "warning unused-waiver GONE"
        ]
    );
}

#[test]
fn pod_is_validated_against_its_class_and_synced_secret() {
    let class = build_leased_class("password");
    let check_consumer =
        |consumer: ClassConsumer| check_objects(&[&class, &consumer.to_manifest()]);
    let valid = ClassConsumer::default;

    assert_eq!(check_consumer(valid()), NO_FINDINGS);
    assert_eq!(
        check_consumer(ClassConsumer {
            replicas: 3,
            ..valid()
        }),
        ["warning shared-lease db"]
    );
    assert_eq!(
        check_consumer(ClassConsumer {
            sub_path: Some("password"),
            ..valid()
        }),
        ["warning sub-path secrets"]
    );
    assert_eq!(
        check_consumer(ClassConsumer {
            read_only: false,
            ..valid()
        }),
        ["error refused secrets"]
    );
    assert_eq!(
        check_consumer(ClassConsumer {
            class_name: "bd",
            ..valid()
        }),
        ["error unmounted-class A", "warning missing-class secrets"]
    );
    assert_eq!(
        check_consumer(ClassConsumer {
            secret_key: "pass",
            ..valid()
        }),
        ["error missing-secret A"]
    );
    assert_eq!(
        check_consumer(ClassConsumer {
            secret_name: "other",
            secret_key: "a",
            ..valid()
        }),
        ["warning missing-secret A"]
    );
}

#[test]
fn synced_file_must_be_among_class_objects() {
    let class = build_leased_class("pass");
    let deployment = ClassConsumer::default().to_manifest();
    assert_eq!(
        check_objects(&[&class, &deployment]),
        ["error missing-file pass"]
    );
}

#[test]
fn plan_error_is_reported_at_class_or_pod_that_causes_it() {
    let class = build_class("- {objectName: ../a, secretPath: a/b}", json!([]));
    let deployment = build_deployment(json!({}), json!({}));
    assert_eq!(
        check_objects(&[&class, &deployment]),
        ["error refused objects"]
    );

    let class = build_class("- {objectName: a, secretPath: 'a/{pod.index}'}", json!([]));
    let deployment = build_deployment(json!({"keymount.dev/class": "db"}), json!({}));
    assert_eq!(
        check_objects(&[&class, &deployment]),
        ["error refused keymount.dev/class"]
    );
}

#[test]
fn vault_address_is_validated_only_when_configured() {
    let mut class = build_class("- {objectName: a, secretPath: a/b}", json!([]));
    class["spec"]["parameters"]["vaultAddress"] = "https://other.test".into();
    let files = [("class.json", &*class.to_string())];
    assert_eq!(list_findings(&files, &[]), NO_FINDINGS);
    assert_eq!(
        list_findings(&files, &["--vault-address=https://vault.test"]),
        ["class.json:1 error refused vaultAddress"]
    );
}

#[test]
fn pods_are_validated_against_injector_and_kubelet_behavior() {
    let build_container = |value: &str| json!({"env": [{"name": "A", "value": value}]});
    let plain = json!({});
    let opted_in = json!({"keymount.dev/inject": "true"});
    let agent_cache = json!({
        "vault.hashicorp.com/agent-inject": "true",
        "vault.hashicorp.com/role": "a",
        "vault.hashicorp.com/agent-cache-enable": "true",
    });
    let config_map = json!({
        "kind": "ConfigMap",
        "metadata": {"name": "settings"},
        "data": {"STORED": "vault:secret/a#b"},
    });
    for (annotations, container, expected) in [
        (&opted_in, build_container("vault:secret/a#b"), &[][..]),
        (
            &opted_in,
            build_container("vault:secret/a"),
            &["error refused A"],
        ),
        (
            &plain,
            build_container("x${vault:secret/a#b}"),
            &["error not-opted-in A"],
        ),
        (
            &plain,
            json!({"envFrom": [{"configMapRef": {"name": "settings"}}]}),
            &["error not-opted-in STORED"],
        ),
        (
            &json!({"keymount.dev/inject": "true", "keymount.dev/rol": "a"}),
            json!({}),
            &["error refused keymount.dev/rol"],
        ),
        (
            &agent_cache,
            json!({}),
            &["error needs-agent vault.hashicorp.com/agent-cache-enable"],
        ),
        (
            &plain,
            json!({"image": "hashicorp/vault:1", "args": ["agent"]}),
            &["warning needs-agent main"],
        ),
        (
            &plain,
            json!({"args": ["$(KEY)", "$$(ESCAPED)", "$(DB_SERVICE_HOST)"]}),
            &["error undefined-variable KEY"],
        ),
        (
            &opted_in,
            json!({"args": ["$(STORED)"], "envFrom": [{"configMapRef": {"name": "settings"}}]}),
            &[],
        ),
        (
            &plain,
            json!({"args": ["$(KEY)"], "envFrom": [{"configMapRef": {"name": "elsewhere"}}]}),
            &["warning undefined-variable KEY"],
        ),
        (
            &plain,
            json!({"env": [{"name": "A", "value": "$(B)"}, {"name": "B", "value": "b"}]}),
            &["error undefined-variable B"],
        ),
        (
            &plain,
            json!({"command": ["sh", "-c", "echo ${HOME} $(hostname)"]}),
            &[],
        ),
        (
            &plain,
            json!({"env": [{"name": "PASSWORD", "value": "x${PIECE}y"}]}),
            &["warning unexpanded-variable PASSWORD"],
        ),
        (
            &opted_in,
            json!({"lifecycle": {"preStop": {"exec": {"command": ["${vault:../a#b}"]}}}}),
            &["error refused lifecycle/preStop"],
        ),
        (
            &plain,
            json!({"image": "web:${TAG}"}),
            &["error unexpanded-variable TAG"],
        ),
        (
            &plain,
            json!({"command": ["web", "${A}"], "env": [{"name": "A", "value": "a"}]}),
            &["error unexpanded-variable A"],
        ),
    ] {
        let deployment = build_deployment(annotations.clone(), container.clone());
        assert_eq!(
            check_objects(&[&config_map, &deployment]),
            expected,
            "{container}"
        );
    }
}

#[test]
fn applications_are_rendered_with_their_namespaces_and_waivers() {
    let config_map =
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: db}\ndata:\n  PASSWORD: hunter2\n";
    let waiver = "ConfigMap/db/PASSWORD: a sample";
    let root = build_application("root", "apps", "system", "");
    let first_child = build_application("one", "db", "shop", waiver);
    let check_second_child = |second_child: String| {
        let files = [
            ("root.json", &*root),
            ("apps/one.json", &first_child),
            ("apps/other.json", &second_child),
            ("db/map.yaml", config_map),
        ];
        list_findings(&files, &[])
    };

    assert_eq!(
        check_second_child(build_application("other", "db", "other", waiver)),
        NO_FINDINGS
    );
    assert_eq!(
        check_second_child(build_application("other", "db", "other", "")),
        ["db/map.yaml:5 error sensitive-value PASSWORD"]
    );
    assert_eq!(
        check_second_child(build_application("other", "db", "shop", waiver)),
        ["db/map.yaml:3 error duplicate-object db"]
    );
    let misspelled = build_application("other", "db", "other", "").replace("\"path\"", "\"pth\"");
    assert_eq!(
        check_second_child(misspelled),
        ["apps/other.json:1 error refused"]
    );
}

#[test]
fn inline_values_of_remote_sources_are_scanned() {
    let application = "\
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: db}
spec:
  source:
    repoURL: https://charts.test
    chart: db
    helm:
      valuesObject: {auth: {user: app, password: hunter2}}
      parameters: [{name: api.token, value: hunter3}]
      values: |
        a: b
        rootPassword: hunter4
";
    let kustomization = "\
resources: [https://git.test/base]
configMapGenerator:
- name: a
  literals:
  - DB_PASSWORD=hunter2
";
    let files = [
        ("app.yaml", application),
        ("base/kustomization.yaml", kustomization),
    ];
    assert_eq!(
        list_findings(&files, &[]),
        [
            "app.yaml:9 error secret-in-git password",
            "app.yaml:10 error secret-in-git api.token",
            "app.yaml:13 error secret-in-git values",
            "base/kustomization.yaml:1 warning unchecked",
            "base/kustomization.yaml:5 error sensitive-value",
        ]
    );
}

#[test]
fn gitignored_file_is_scanned_only_if_tracked() {
    let config_map = "kind: ConfigMap\ndata: {PASSWORD: hunter2}";
    let repository = create_repository(&[
        (".gitignore", "*.yaml"),
        ("added.yaml", config_map),
        ("local.yaml", config_map),
    ]);
    for arguments in [&["init", "-q"][..], &["add", "--force", "added.yaml"]] {
        let status = Command::new("git")
            .args(arguments)
            .current_dir(repository.path())
            .status();
        assert!(status.unwrap().success());
    }
    let output = run_check(repository.path(), &["."]).output;
    assert!(output.contains("added.yaml:2"), "{output}");
    assert!(!output.contains("local.yaml"), "{output}");
}

#[test]
fn chart_fails_check_if_helm_is_not_installed() {
    let repository =
        create_repository(&[("Chart.yaml", "{apiVersion: v2, name: a, version: 1.0.0}")]);
    let result = Command::new(env!("CARGO_BIN_EXE_keymount"))
        .args(["check", "."])
        .env("PATH", "/absent")
        .current_dir(repository.path())
        .output();
    assert_eq!(result.unwrap().status.code(), Some(1));
}

#[test]
fn examples_have_no_findings() {
    let CheckResult { exit_code, output } = run_check(
        Path::new(env!("CARGO_MANIFEST_DIR")),
        &["examples/quickstart", "examples/environment", "deploy"],
    );
    assert_eq!(exit_code, 0, "{output}");
    assert!(output.starts_with("0 errors, 0 warnings"), "{output}");
}

#[test]
fn sync_annotation_accepts_any_whitespace_separator() {
    let service_account = json!({
        "apiVersion": "v1",
        "kind": "ServiceAccount",
        "metadata": {"name": "web", "annotations": {"keymount.dev/mirror": "db,\tother\r\n"}},
    });
    let class = build_class(
        "- {objectName: a, secretPath: a/b}",
        json!([{"secretName": "db"}]),
    );
    assert_eq!(
        check_objects(&[&service_account, &class]),
        ["warning missing-class other"]
    );
}
