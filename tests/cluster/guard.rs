//! The guard at admission, and `keymount check` with the real Helm and Kustomize.

use std::fs;

use keymount_harness::manifests::*;
use keymount_harness::*;

#[test]
fn admission_warns_and_rejects_only_new_values_when_enforced() {
    let fixture = TestFixture::new("admission");
    let canary = generate_random_hex();
    let apply_config_map = |name: &str, extra_fields: Value| {
        let manifest = build_object("v1", "ConfigMap", name, extra_fields)
            .with_namespace(&fixture.name)
            .to_string();
        let result = try_run_command(
            &["sh", "-c", "kubectl apply --server-side -f - 2>&1"],
            &manifest,
        )
        .map(|stdout| String::from_utf8(stdout).unwrap());
        let output = result.as_ref().unwrap_or_else(|error| &error.output);
        assert!(!output.contains(&canary));
        result
    };
    let leaky = json!({"data": {"DB_PASSWORD": canary}});
    // The API server may skip the warning webhook when the machine is busy, so this retries.
    let has_warning =
        |output: &String| output.contains("Warning: keymount: DB_PASSWORD holds a password");
    let existing_name = wait_for_value("the webhook warns", || {
        let name = generate_random_hex();
        let output = apply_config_map(&name, leaky.clone()).unwrap();
        has_warning(&output).then_some(name)
    });
    assert!(
        !apply_config_map("plain", json!({"data": {"PORT": "80"}}))
            .unwrap()
            .contains("Warning")
    );

    run_command(&[
        "kubectl",
        "label",
        "namespace",
        &fixture.name,
        "keymount.dev/guard=enforce",
    ]);
    assert_contains_all(
        &wait_for_value("the webhook rejects the ConfigMap", || {
            apply_config_map(&generate_random_hex(), leaky.clone()).err()
        })
        .output,
        &["DB_PASSWORD holds a password", "keymount.dev/waive"],
    );
    assert!(has_warning(
        &apply_config_map(
            &existing_name,
            leaky.clone().with_patch(json!({"data": {"PORT": "80"}}))
        )
        .unwrap()
    ));
    apply_config_map(
        &existing_name,
        json!({"data": {"DB_PASSWORD": generate_random_hex()}}),
    )
    .unwrap_err();
    let waived = json!({
        "metadata": {"annotations": {"keymount.dev/waive": "DB_PASSWORD: a public demo login"}},
    });
    assert!(
        !apply_config_map("waived", leaky.with_patch(waived))
            .unwrap()
            .contains("Warning")
    );
}

/// Runs `keymount check` on `path` among `files`, and returns each finding as `file:line rule key`.
fn run_check(files: &[(&str, &str)], path: &str) -> Vec<String> {
    let directory = tempfile::tempdir().unwrap();
    for (name, text) in files {
        fs::create_dir_all(directory.path().join(name).parent().unwrap()).unwrap();
        fs::write(directory.path().join(name), text).unwrap();
    }
    let report = run_keymount(directory.path(), &["check", path, "--format=json"]).parse_json();
    let format_finding = |finding: &Value| {
        format!(
            "{}:{} {} {}",
            finding["file"], finding["line"], finding["rule"], finding["key"]
        )
        .replace('"', "")
        .trim()
        .to_owned()
    };
    get_array(&report["findings"])
        .iter()
        .map(format_finding)
        .collect()
}

#[test]
fn kustomize_finding_is_reported_once_at_source_location() {
    let base = "apiVersion: v1\nkind: Pod\nmetadata: {name: web}\nspec:\n  containers:\n  - name: main\n    args: [$(MODE)]\n    env:\n    \
                - {name: API_KEY, value: hunter2}\n    - {name: OLD_PASSWORD, value: hunter3}\n";
    let patch = "apiVersion: v1\nkind: Pod\nmetadata: {name: web}\nspec:\n  containers:\n  - name: main\n    env:\n    \
                 - {name: MODE, value: fast}\n    - {name: OLD_PASSWORD, value: ''}\n";
    let build_overlay = |name: &str, extra_fields: &str| {
        format!(
            "namespace: {name}\nresources: [../base]\npatches: [{{path: patch.yaml}}]\n{extra_fields}"
        )
    };
    let generators = "configMapGenerator: [{name: a, envs: [app.env]}]\nsecretGenerator:\n- name: b\n  literals:\n  - password=hunter5\n";
    let dev = build_overlay("dev", generators);
    let prod = build_overlay("prod", "");
    let files = [
        ("base/kustomization.yaml", "resources: [pod.yaml]"),
        ("base/pod.yaml", base),
        ("dev/kustomization.yaml", &dev),
        ("dev/patch.yaml", patch),
        ("dev/app.env", "PORT=80\nDB_PASSWORD=hunter4\n"),
        ("prod/kustomization.yaml", &prod),
        ("prod/patch.yaml", patch),
    ];
    assert_eq!(
        run_check(&files, "."),
        [
            "base/pod.yaml:9 sensitive-value API_KEY",
            "base/pod.yaml:10 sensitive-value OLD_PASSWORD",
            "dev/app.env:2 sensitive-value DB_PASSWORD",
            "dev/kustomization.yaml:8 secret-in-git password",
        ]
    );
    assert_eq!(
        run_check(&files, "prod/patch.yaml"),
        ["base/pod.yaml:9 sensitive-value API_KEY"]
    );
}

#[test]
fn chart_is_checked_with_application_values_without_downloads() {
    let template = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\ndata: {DB_PASSWORD: {{ required \"set it\" .Values.db.password | quote }}}\n---\n\
                    apiVersion: v1\nkind: Secret\nmetadata: {name: b}\nstringData: {password: {{ randAlphaNum 20 | quote }}}\n\
                    data:\n  plain: aHVudGVyMw==\n  url: {{ printf \"db://a:%s@db\" .Values.db.password | b64enc }}\n";
    let source = json!({
        "repoURL": "https://git.test/deploy",
        "path": "web",
        "helm": {"valueFiles": ["/prod.yaml"]},
    });
    let app = build_object(
        "argoproj.io/v1alpha1",
        "Application",
        "web",
        json!({"spec": {"source": source}}),
    )
    .to_string();
    let chart_with_remote_dependency = format!(
        "{{apiVersion: v2, name: needy, version: 1.0.0, dependencies: [{{name: db, version: 1.0.0, repository: 'https://{HOST}:1'}}]}}"
    );
    let files = [
        (
            "web/Chart.yaml",
            "{apiVersion: v2, name: web, version: 1.0.0}",
        ),
        ("web/values.yaml", "db: {}"),
        ("web/templates/all.yaml", template),
        ("prod.yaml", "db:\n  user: app\n  password: hunter2\n"),
        ("app.json", &app),
        ("needy/Chart.yaml", &chart_with_remote_dependency),
    ];
    assert_eq!(
        run_check(&files, "."),
        [
            "needy/Chart.yaml:1 unchecked",
            "prod.yaml:3 sensitive-value DB_PASSWORD",
            "prod.yaml:3 secret-in-git url",
            "web/templates/all.yaml:11 secret-in-git plain"
        ]
    );
    assert_eq!(
        run_check(&files, "web/templates/all.yaml"),
        ["web/Chart.yaml:1 unchecked"]
    );
}

#[test]
fn nested_charts_and_kustomizations_are_all_checked() {
    let chart = "{apiVersion: v2, name: web, version: 1.0.0}";
    let config_map =
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}, data: {PASSWORD: hunter2}}";
    let labels = "{apiVersion: builtin, kind: LabelTransformer, metadata: {name: l}}";
    let expected = ["web/templates/map.yaml:1 sensitive-value PASSWORD"];
    for other in [
        &[
            ("kustomization.yaml", "transformers: [labels.yaml]"),
            ("labels.yaml", labels),
        ][..],
        &[("web/kustomization.yaml", "{namespace: a, resources: []}")],
    ] {
        let files = [
            &[
                ("web/Chart.yaml", chart),
                ("web/templates/map.yaml", config_map),
            ],
            other,
        ]
        .concat();
        assert_eq!(run_check(&files, "."), expected);
    }
    let source = json!({
        "repoURL": "https://git.test/deploy",
        "path": "web",
        "helm": {"valueFiles": ["prod.yaml"]},
    });
    let files = [
        ("kustomization.yaml", "transformers: [labels.yaml]"),
        ("labels.yaml", labels),
        (
            "app.json",
            &build_object(
                "argoproj.io/v1alpha1",
                "Application",
                "web",
                json!({"spec": {"source": source}}),
            )
            .to_string(),
        ),
        ("web/Chart.yaml", chart),
        ("web/prod.yaml", "word: hunter2"),
        (
            "web/templates/map.yaml",
            &config_map.replace("hunter2", "{{ .Values.word | quote }}"),
        ),
    ];
    assert_eq!(run_check(&files, "."), expected);
    assert_eq!(
        run_check(
            &[
                ("a/kustomization.yaml", "resources: [../b]"),
                ("b/kustomization.yaml", "resources: [../a]")
            ],
            "."
        ),
        [
            "a/kustomization.yaml:1 unreadable",
            "b/kustomization.yaml:1 unreadable"
        ]
    );
}

#[test]
fn nondeterministic_self_referencing_application_terminates() {
    let source = json!({"repoURL": "https://git.test/deploy", "path": "web"});
    let spec = json!({"source": source, "info": [{"name": "id", "value": "{{ uuidv4 }}"}]});
    let app = build_object(
        "argoproj.io/v1alpha1",
        "Application",
        "web",
        json!({"spec": spec}),
    )
    .to_string();
    let files = [
        (
            "web/Chart.yaml",
            "{apiVersion: v2, name: web, version: 1.0.0}",
        ),
        ("web/templates/app.yaml", &app),
    ];
    assert!(run_check(&files, ".").contains(&"web/templates/app.yaml:1 unchecked".into()));
}
