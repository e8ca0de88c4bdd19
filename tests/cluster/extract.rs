//! `keymount extract`, with the real Vault, kubelet and kustomize.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use keymount_harness::*;

/// A temporary directory of manifests for `keymount extract` to rewrite.
struct ManifestDirectory {
    directory: tempfile::TempDir,
    file_names: Vec<&'static str>,
}

impl ManifestDirectory {
    fn new(files: &[(&'static str, &str)]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let file = directory.path().join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        let file_names = files.iter().map(|(name, _)| *name).collect();
        Self {
            directory,
            file_names,
        }
    }

    fn read_files(&self) -> Vec<String> {
        self.file_names
            .iter()
            .map(|name| fs::read_to_string(self.directory.path().join(name)).unwrap())
            .collect()
    }

    /// Runs `keymount extract`, and asserts that its output contains no secret value.
    fn run_extract(&self, fixture: &TestFixture, token: &str, flags: &[&str]) -> CommandResult {
        let mut command = Command::new(&*KEYMOUNT_BINARY);
        command
            .args(["extract", ".", "-n", &fixture.name])
            .args(flags)
            .current_dir(&self.directory);
        CommandResult::capture(command.env("VAULT_TOKEN", token)).assert_redacted("Zq7x")
    }
}

const CONFIG_MAP_YAML: &str = "apiVersion: v1
kind: ConfigMap
metadata: {name: db}
data:
  HOST: db.test
  PASSWORD: mysql://me:Zq7x1@$(HOST)/$$é
";

const POD_YAML: &str = r#"apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  serviceAccountName: app
  restartPolicy: Never
  initContainers:
    - name: first
      image: lab.test/busybox:1
      command: [env]
      envFrom:
        - {prefix: DB_, configMapRef: {name: db}}
  containers:
    - name: main
      image: lab.test/busybox:1
      command: [sh, -c, 'env; echo "$0 $1"']
      args: [--password=Zq7x$$2, $(PASSWORD)]
      envFrom:
        - configMapRef: {name: db}
      env:
        - name: JOINED
          value: <$(PASSWORD)>
        - name: COPY
          valueFrom:
            configMapKeyRef: {name: db, key: PASSWORD}
        - {name: API_TOKEN, value: Zq7x$$3$}
        - name: URL
          value: postgres://app:Zq7x$$4@$(HOST)/db
"#;

#[test]
fn extract_preserves_pod_environment_and_arguments() {
    let fixture = TestFixture::new("extract");
    fixture.write_role(&format!("{}.app", fixture.name), json!({}));
    let path = fixture.write_kv_secret("db", json!({"other": {"kept": 1}}));
    let directory =
        ManifestDirectory::new(&[("map.yaml", CONFIG_MAP_YAML), ("pod.yaml", POD_YAML)]);
    let run_pod_and_read_logs = || {
        for manifest in directory.read_files() {
            fixture.apply_manifest(manifest);
        }
        let pod = PodHandle::from_object(&fixture, &fixture.get_object("pods/web"));
        wait_until("the pod succeeds", || pod.get_phase() == "Succeeded");
        let logs = ["first", "main"].map(|name| fixture.run_kubectl(&["logs", "web", "-c", name]));
        fixture.run_kubectl(&["delete", "pod/web", "configmap/db"]);
        logs.map(|log| {
            log.lines()
                .map(str::to_owned)
                .collect::<std::collections::BTreeSet<_>>()
        })
    };
    let before = run_pod_and_read_logs();
    assert!(
        before[1].contains("--password=Zq7x$2 mysql://me:Zq7x1@$(HOST)/$$é"),
        "{before:?}"
    );

    directory
        .run_extract(&fixture, "root", &[])
        .assert_exit_code(1);
    assert_eq!(directory.read_files(), [CONFIG_MAP_YAML, POD_YAML]);
    let output = directory
        .run_extract(&fixture, "root", &["--write"])
        .assert_exit_code(0);
    assert_contains_all(
        &output,
        &[
            &format!("role {}.app", fixture.name),
            &format!("path \"{path}\""),
            "rotate",
        ],
    );
    assert!(!directory.read_files().concat().contains("Zq7x"));
    assert_eq!(
        fixture.vault.read(&path)["data"]["data"]["other"],
        json!({"kept": 1})
    );
    assert_eq!(run_pod_and_read_logs(), before);
    assert_eq!(
        directory
            .run_extract(&fixture, "root", &["--write"])
            .assert_exit_code(0),
        "Nothing to extract.\n"
    );
}

#[test]
fn conflict_or_vault_error_changes_no_file() {
    let fixture = TestFixture::new("extract-refused");
    let directory =
        ManifestDirectory::new(&[("map.yaml", CONFIG_MAP_YAML), ("pod.yaml", POD_YAML)]);
    let assert_extract_fails = |token: &str, flags: &[&str], expected: &str| {
        let CommandResult { exit_code, output } =
            directory.run_extract(&fixture, token, &[&["--write"], flags].concat());
        assert_contains_all(&output, &[expected]);
        assert_eq!(exit_code, 2);
        assert_eq!(directory.read_files(), [CONFIG_MAP_YAML, POD_YAML]);
    };
    // The fixture's policy grants read and update, but not create.
    let reader = fixture
        .vault
        .write("auth/token/create", json!({"policies": [fixture.name]}));
    assert_extract_fails(
        &get_string(&reader["auth"]["client_token"]),
        &[],
        "permission denied",
    );
    assert_extract_fails("root", &["--prefix", "nowhere"], "no KV engine");
    let path = fixture.write_kv_secret("web", json!({"API_TOKEN": "Zq7x-other"}));
    assert_extract_fails("root", &[], "/web#API_TOKEN");
    assert_eq!(
        fixture
            .vault
            .list(&format!("secret/metadata/{}", fixture.name)),
        ["web"]
    );

    fixture.vault.delete(&path);
    directory
        .run_extract(&fixture, "root", &["--write"])
        .assert_exit_code(0);
    assert_eq!(
        fixture.vault.read(&path)["data"]["data"]["API_TOKEN"],
        "Zq7x$3$"
    );
}

#[test]
fn base_is_edited_only_if_overlays_agree() {
    let fixture = TestFixture::new("extract-base");
    let mount = fixture.enable_engine("kv", json!({"type": "kv", "options": {"version": "1"}}));
    let create_overlays = |patch: &str| {
        ManifestDirectory::new(&[
            ("base/map.yaml", CONFIG_MAP_YAML),
            ("base/pod.yaml", POD_YAML),
            ("base/kustomization.yaml", "resources: [map.yaml, pod.yaml]"),
            (
                "dev/kustomization.yaml",
                "{resources: [../base], namespace: dev, namePrefix: dev-}",
            ),
            (
                "prod/kustomization.yaml",
                "{resources: [../base], namespace: prod, patches: [{path: patch.yaml}]}",
            ),
            (
                "prod/patch.yaml",
                &CONFIG_MAP_YAML.replace(
                    "  HOST: db.test\n  PASSWORD: mysql://me:Zq7x1@$(HOST)/$$é",
                    patch,
                ),
            ),
        ])
    };
    let consistent = create_overlays("  HOST: prod.test");
    let output = consistent
        .run_extract(&fixture, "root", &["--write", "--prefix", &mount])
        .assert_exit_code(0);
    assert_contains_all(
        &output,
        &[
            "role dev.app",
            "role prod.app",
            &format!("path \"{mount}/shared/db\""),
        ],
    );
    let stored = BTreeMap::from([("PASSWORD", "mysql://me:Zq7x1@$(HOST)/$$é")]);
    assert_eq!(
        fixture.vault.read(&format!("{mount}/shared/db"))["data"],
        json!(stored)
    );
    run_keymount(consistent.directory.path(), &["check", "."]).assert_exit_code(0);

    let conflicting = create_overlays("  PASSWORD: Zq7x-prod");
    let CommandResult { exit_code, output } =
        conflicting.run_extract(&fixture, "root", &["--write", "--prefix", &mount]);
    assert_contains_all(&output, &["a base and an overlay both set it"]);
    assert_eq!(exit_code, 1);
    assert_eq!(conflicting.read_files()[0], CONFIG_MAP_YAML);
}

#[test]
fn generated_or_positionally_patched_values_are_skipped() {
    let fixture = TestFixture::new("extract-left");
    let patch = "resources: [map.yaml, pod.yaml]\npatches:\n- target: {kind: Pod}\n  patch: |\n    \
                 - {op: add, path: /spec/initContainers/0/env, value: []}";
    let directory = ManifestDirectory::new(&[
        (
            "chart/Chart.yaml",
            "{apiVersion: v2, name: chart, version: 1.0.0}",
        ),
        ("chart/templates/map.yaml", CONFIG_MAP_YAML),
        (
            "made/kustomization.yaml",
            "configMapGenerator: [{name: made, literals: [API_TOKEN=Zq7x5k2]}]",
        ),
        ("patched/kustomization.yaml", patch),
        ("patched/map.yaml", CONFIG_MAP_YAML),
        ("patched/pod.yaml", POD_YAML),
    ]);
    let before = directory.read_files();
    let CommandResult { exit_code, output } = directory.run_extract(&fixture, "root", &["--write"]);
    assert_contains_all(
        &output,
        &[
            "a chart renders it",
            "a kustomization generates",
            "by position",
        ],
    );
    assert_eq!(exit_code, 1);
    assert_eq!(directory.read_files(), before);
}
