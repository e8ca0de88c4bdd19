//! Tests of planning and rewriting, without Vault. `tests/cluster/extract.rs` uses Vault and
//! kubelet.

mod properties;

use std::assert_matches;
use std::fs;
use std::path::PathBuf;

use super::{ExtractOptions, ExtractionPlan};

const CONFIG_MAP: &str = "kind: ConfigMap\nmetadata: {name: db}\ndata:\n  PASSWORD: hunter22\n";
const ENV_FROM: &str = "envFrom: [{configMapRef: {name: db}}]";

/// A temporary directory of manifests.
struct ManifestDirectory(tempfile::TempDir);

impl ManifestDirectory {
    fn new(files: &[(&str, &str)]) -> Self {
        let directory = Self(tempfile::tempdir().unwrap());
        for (name, content) in files {
            let file = directory.resolve_path(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, content).unwrap();
        }
        directory
    }

    fn resolve_path(&self, relative_path: &str) -> PathBuf {
        self.0.path().join(relative_path)
    }

    async fn plan_extraction(&self, relative_path: &str) -> ExtractionPlan {
        let options = ExtractOptions {
            prefix: "kv".into(),
            namespace: "ns".into(),
        };
        ExtractionPlan::from_paths(&[self.resolve_path(relative_path)], &options)
            .await
            .unwrap()
    }

    /// Plans an extraction of the whole directory, and rewrites its files.
    async fn rewrite_files(&self) -> ExtractionPlan {
        let plan = self.plan_extraction("").await;
        for rewrite in &plan.rewrites {
            rewrite.write_atomically().unwrap();
        }
        plan
    }

    fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.resolve_path(name)).unwrap()
    }
}

/// Formats a Pod with additional fields in its `metadata`, its only `container` and its `spec`.
fn format_pod(metadata: &str, container: &str, spec: &str) -> String {
    format!(
        "kind: Pod\nmetadata: {{name: web, {metadata}}}\n\
         spec: {{containers: [{{name: main, {container}}}], {spec}}}\n"
    )
}

/// Plans an extraction from `config_map` and a pod that imports it.
async fn plan_with_consumer(config_map: &str) -> ExtractionPlan {
    let pod = format_pod("", ENV_FROM, "");
    ManifestDirectory::new(&[("map.yaml", config_map), ("pod.yaml", &pod)])
        .plan_extraction("")
        .await
}

fn list_manual_steps(plan: &ExtractionPlan) -> Vec<&str> {
    plan.report
        .manual
        .iter()
        .map(|manual| manual.step.as_str())
        .collect()
}

/// Asserts that extraction changes a file exactly as the unified `diff` shows, with no manual step.
async fn assert_rewrites_as(diff: &str) {
    let omit_lines = |marker: char| -> String {
        diff.lines()
            .skip(1)
            .filter(|line| !line.starts_with(marker))
            .map(|line| format!("{}\n", &line[1..]))
            .collect()
    };
    let directory = ManifestDirectory::new(&[("a.yaml", &omit_lines('+'))]);
    let plan = directory.rewrite_files().await;
    assert_eq!(list_manual_steps(&plan), [""; 0]);
    assert_eq!(directory.read_file("a.yaml"), omit_lines('-'));
}

#[tokio::test]
async fn block_style_edit_preserves_comments_and_indentation() {
    assert_rewrites_as(
        r#"
 kind: ConfigMap
 metadata: {name: db}
-data: # all of it
+data: {} # all of it
     # above
-    PASSWORD: hunter22 # beside
+    # beside
 ---
 kind: Job
 metadata: {name: web}
 spec:
     template:
+        metadata:
+            annotations:
+                keymount.dev/inject: "true"
         spec:
             initContainers:
             - envFrom:
               - {prefix: DB_, configMapRef: {name: db}}
+              env:
+              - name: DB_PASSWORD
+                value: "${vault:kv/ns/db#PASSWORD}"
               name: first
             containers:
             - name: main
               readinessProbe:
-                exec: {command: [mysql, -phunter24]}
+                exec: {command: [mysql, "-p${vault:kv/ns/web#main.readinessProbe.exec.command.1}"]}
               args:
-              - '--password=it''s-s3cret'
+              - '--password=${vault:kv/ns/web#main.args.0}'
               env:
               - name: ONE
-                valueFrom: # why
-                    configMapKeyRef: {name: db, key: PASSWORD} # shared
+                # why
+                value: "${vault:kv/ns/db#PASSWORD}" # shared
               - name: API_TOKEN
-                value: |  # pasted
-                  f00dfeed1234
+                value: "${vault:kv/ns/web#API_TOKEN}"  # pasted
               - name: URL
-                value: postgres://app:hunter23@$(ONE)/db
+                value: postgres://app:${vault:kv/ns/web#URL}@$(ONE)/db"#,
    )
    .await;
}

#[tokio::test]
async fn edits_json_lists_and_consistent_anchors() {
    assert_rewrites_as(
        r#"
 {"kind": "List", "items": [
   {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "db"}, "data": {
-    "HOST": "db",
-    "PASSWORD": "hunter22"
+    "HOST": "db"
   }},
   {"apiVersion": "v1", "kind": "Pod", "metadata": {
+    "annotations": {
+      "keymount.dev/inject": "true"
+    },
     "name": "web"
   }, "spec": {"containers": [
-    {"name": "main", "env": [], "envFrom": [{"configMapRef": {"name": "db"}}]}
+    {"name": "main", "env": [{"name":"PASSWORD","value":"${vault:kv/ns/db#PASSWORD}"}], "envFrom": [{"configMapRef": {"name": "db"}}]}
   ]}}
 ]}"#,
    )
    .await;
    assert_rewrites_as(
        r#"
 kind: Pod
 metadata:
   name: web
   annotations:
+    keymount.dev/inject: "true"
 spec:
   containers:
     - name: one
       env: &env
-        - {name: PASSWORD, value: hunter22}
+        - {name: PASSWORD, value: "${vault:kv/ns/web#PASSWORD}"}
     - {name: two, env: *env}"#,
    )
    .await;
}

#[tokio::test]
async fn unsafe_extraction_becomes_manual_step() {
    let consumer = format_pod("", ENV_FROM, "");
    let with_container_field = |field: &str| format_pod("", &format!("{ENV_FROM}, {field}"), "");
    let with_annotation =
        |annotation: &str| format_pod(&format!("annotations: {{{annotation}}}"), ENV_FROM, "");
    let custom_resource = "kind: Thing\nmetadata: {name: t}\nspec: {configMapName: db}";
    let unsafe_consumers = [
        (String::new(), "no workload here uses it"),
        (
            format_pod("", ENV_FROM, "volumes: [{name: v, configMap: {name: db}}]"),
            "mounts it as a file",
        ),
        (
            with_annotation("keymount.dev/inject: 'false'"),
            "has opted out",
        ),
        (
            with_annotation("vault.hashicorp.com/agent-inject: 'true'"),
            "Vault Agent",
        ),
        (
            format_pod(
                "",
                "envFrom: [{configMapRef: {name: db}}, {secretRef: {name: s}}]",
                "",
            ),
            "also imports Secret s",
        ),
        (
            with_container_field("env: [{name: PASSWORD, value: $(PASSWORD)}]"),
            "may see both values",
        ),
        (
            with_container_field("env: [{name: A, value: 'vault:kv/a#b'}]"),
            "does not resolve yet",
        ),
        (
            with_container_field(
                "volumeMounts: [{name: v, mountPath: /v, subPathExpr: $(PASSWORD)}]",
            ),
            "subPathExpr",
        ),
        (format!("{consumer}---\n{custom_resource}"), "Thing t"),
    ];
    for (consumer, expected_step) in unsafe_consumers {
        assert_only_manual_step(CONFIG_MAP, &consumer, expected_step).await;
    }

    let with_password = |password| CONFIG_MAP.replace("hunter22", password);
    let unsafe_config_maps = [
        (
            format!("{CONFIG_MAP}---\n{}", with_password("")),
            "may mean",
        ),
        (format!("{CONFIG_MAP}immutable: true"), "immutable"),
        (
            format!("{}  COPY: *shared", with_password("&shared hunter22")),
            "anchor",
        ),
        (
            CONFIG_MAP.replace(
                "PASSWORD: hunter22",
                "a.ini: \"user=me\\npassword=hunter22\"",
            ),
            "inside a file",
        ),
        (with_password("73019462"), "Quote it"),
    ];
    for (config_map, expected_step) in unsafe_config_maps {
        assert_only_manual_step(&config_map, &consumer, expected_step).await;
    }
}

async fn assert_only_manual_step(config_map: &str, consumer: &str, expected_step: &str) {
    let directory = ManifestDirectory::new(&[("map.yaml", config_map), ("other.yaml", consumer)]);
    let plan = directory.plan_extraction("").await;
    assert_matches!(list_manual_steps(&plan)[..], [step] if step.contains(expected_step), "{expected_step}");
    assert!(plan.is_empty(), "{expected_step}");
    assert!(plan.rewrites.is_empty(), "{expected_step}");
}

#[tokio::test]
async fn comment_containing_value_is_reported() {
    let plan = plan_with_consumer(&format!("{CONFIG_MAP}  # Log in with hunter22.\n")).await;
    let comments = Vec::from_iter(&plan.report.comments);
    assert_matches!(comments[..], [location] if location.ends_with("map.yaml:4"));
}

#[tokio::test]
async fn waived_key_is_not_extracted() {
    let metadata = "name: db, annotations: {keymount.dev/waive: 'PASSWORD: a sample'}";
    let plan = plan_with_consumer(&CONFIG_MAP.replace("name: db", metadata)).await;
    assert!(plan.is_empty());
    assert!(plan.report.manual.is_empty());
}

#[tokio::test]
async fn consumer_outside_given_paths_blocks_extraction() {
    let inside = format_pod("", ENV_FROM, "");
    let outside = inside.replace("web", "other");
    let directory = ManifestDirectory::new(&[
        (".git/HEAD", ""),
        ("a/map.yaml", CONFIG_MAP),
        ("a/pod.yaml", &inside),
        ("b/pod.yaml", &outside),
    ]);
    let plan = directory.plan_extraction("a").await;
    assert!(plan.is_empty());
    assert!(list_manual_steps(&plan)[0].contains("outside the paths given"));
    assert_eq!(directory.plan_extraction("").await.report.files.len(), 3);
}

#[tokio::test]
async fn different_values_never_share_vault_key() {
    let dev = format_pod("", "env: [{name: PASSWORD, value: hunter22}]", "");
    let prod = format_pod("", "env: [{name: PASSWORD, value: hunter23}]", "");
    let directory = ManifestDirectory::new(&[("dev/pod.yaml", &dev), ("prod/pod.yaml", &prod)]);
    let plan = directory.plan_extraction("").await;
    assert!(plan.is_empty());
    assert_matches!(list_manual_steps(&plan)[..], [step, _] if step.contains("--prefix"));

    let prod_plan = directory.plan_extraction("prod").await;
    assert_eq!(prod_plan.secrets["kv/ns/web"]["PASSWORD"], "hunter23");
}

#[cfg(unix)]
#[tokio::test]
async fn rewrite_preserves_mode_symlink_and_concurrent_edit() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let pod = format_pod("", "args: [--password=hunter22]", "");
    let directory = ManifestDirectory::new(&[("target.txt", &pod)]);
    let target = directory.resolve_path("target.txt");
    let link = directory.resolve_path("pod.yaml");
    fs::set_permissions(&target, fs::Permissions::from_mode(0o640)).unwrap();
    symlink(&target, &link).unwrap();

    let plan = directory.rewrite_files().await;
    assert!(link.is_symlink());
    assert!(!directory.read_file("target.txt").contains("hunter22"));
    assert_eq!(
        target.metadata().unwrap().permissions().mode() & 0o777,
        0o640
    );

    fs::write(&target, "edited").unwrap();
    assert!(plan.rewrites[0].write_atomically().is_err());
    assert_eq!(directory.read_file("target.txt"), "edited");
}
