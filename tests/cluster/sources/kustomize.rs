//! Kustomizations.

use super::*;

const DEPLOYMENT: &str = "{apiVersion: apps/v1, kind: Deployment, metadata: {name: web}, spec: {template: {spec: \
                          {containers: [{name: a, image: 'web:1'}, {name: b, image: 'r.test:5000/side'}]}}}}";

fn into_objects(manifests: Vec<keymount_source::Manifest>) -> Vec<Value> {
    manifests
        .into_iter()
        .map(|manifest| manifest.object)
        .collect()
}

#[test]
fn discovered_input_files_render_same_output_as_full_repository() {
    let overlay = json!({
        "resources": ["../linked", "own.yaml"],
        "components": ["../component"],
        "patches": [{"path": "patches/replicas.yaml"}],
        "patchesStrategicMerge": [format!("{}data: {{inline: patch}}", format_config_map("own"))],
        "replacements": [{"path": "replacement.yaml"}],
        "secretGenerator": [{"name": "s", "files": ["key=data/file.txt"], "envs": ["data/.env"]}],
    });
    let replacement =
        "{source: {kind: Deployment}, targets: [{select: {name: own}, fieldPaths: [data.inline]}]}";
    let (directory, fixture) = create_checkout(&[
        ("overlay/kustomization.yaml", &overlay.to_string()),
        ("overlay/own.yaml", &format_config_map("own")),
        (
            "overlay/patches/replicas.yaml",
            "{apiVersion: apps/v1, kind: Deployment, metadata: {name: web}, spec: {replicas: 2}}",
        ),
        ("overlay/replacement.yaml", replacement),
        ("overlay/data/file.txt", "text"),
        ("overlay/data/.env", "A=1"),
        ("linked", "-> deep/middle"),
        (
            "deep/middle/Kustomization",
            "{resources: [../base], transformers: [patcher.yaml]}",
        ),
        (
            "deep/middle/patcher.yaml",
            "{apiVersion: builtin, kind: PatchTransformer, metadata: {name: p}, path: p.yaml}",
        ),
        (
            "deep/middle/p.yaml",
            "{apiVersion: apps/v1, kind: Deployment, metadata: {name: web}, spec: {paused: true}}",
        ),
        ("deep/base/kustomization.yml", "resources: [web.yaml]"),
        ("deep/base/web.yaml", DEPLOYMENT),
        (
            "component/kustomization.yaml",
            "{apiVersion: kustomize.config.k8s.io/v1alpha1, kind: Component, namespace: set}",
        ),
    ]);
    let kustomize_output = try_run_command(
        &[
            "kustomize",
            "build",
            directory.path().join("overlay").to_str().unwrap(),
        ],
        "",
    )
    .unwrap();
    let actual = into_objects(
        fixture
            .render_application(&build_local_source("overlay", json!({})))
            .unwrap(),
    );
    assert_eq!(actual.len(), 3);
    assert_eq!(
        actual,
        into_objects(keymount_source::parse_manifests("f", &kustomize_output).unwrap())
    );
}

#[test]
fn overrides_are_applied_to_copy_of_kustomization() {
    let kustomization = "{resources: [web.yaml], images: [{name: web, newName: r.test/web, newTag: '2'}], commonAnnotations: {team: a}}";
    let (directory, fixture) = create_checkout(&[
        ("kustomization.yaml", kustomization),
        ("web.yaml", DEPLOYMENT),
        (".argocd-source-shop.yaml", "kustomize: {nameSuffix: -b}"),
    ]);
    let patch = json!({
        "target": {"kind": "Deployment"},
        "patch": "- {op: add, path: /spec/paused, value: true}",
    });
    let kustomize = json!({
        "images": ["web=*:3", "r.test:5000/side=other@sha256:ab"],
        "namePrefix": "a-",
        "namespace": "set",
        "replicas": [{"name": "web", "count": "4"}],
        "commonLabels": {"app": "$ARGOCD_APP_NAME"},
        "patches": [patch],
        "components": ["absent"],
        "ignoreMissingComponents": true,
    });
    let web = into_objects(
        fixture
            .render_application(&build_local_source(".", json!({"kustomize": kustomize})))
            .unwrap(),
    )
    .remove(0);
    let metadata = json!({
        "name": "a-web-b",
        "namespace": "set",
        "labels": {"app": "shop"},
        "annotations": {"team": "a"},
    });
    let containers =
        json!([{"name": "a", "image": "r.test/web:3"}, {"name": "b", "image": "other@sha256:ab"}]);
    assert_eq!(web["metadata"], metadata);
    assert_eq!(web["spec"]["template"]["spec"]["containers"], containers);
    assert_eq!(web["spec"]["replicas"], 4);
    assert_eq!(web["spec"]["paused"], true);
    assert_eq!(
        fs::read_to_string(directory.path().join("kustomization.yaml")).unwrap(),
        kustomization
    );
    fixture.assert_rejected(
        &build_local_source(
            ".",
            json!({"kustomize": {"commonAnnotations": {"team": "b"}}}),
        ),
        &["forceCommonAnnotations"],
    );
}

#[test]
fn kustomize_error_names_location_and_cause_and_redacts_values() {
    let secret = "apiVersion: v1\nkind: Secret\nstringData: {key: canary}\n";
    let named = format!("{secret}metadata: {{name: s}}\n");
    for (kustomization, file, expected) in [
        (
            "resources: [a.yaml]",
            secret,
            &["app/a.yaml", "missing metadata.name"][..],
        ),
        (
            "resources: [a.yaml]",
            &format!("{named}data: \"canary"),
            &["app/a.yaml", "line 5"],
        ),
        (
            "resources: [a.yaml]",
            &format!("{named}---\n{named}"),
            &["already registered id", "Secret.v1.[noGrp]/s"],
        ),
        (
            "patches: [{path: a.yaml}]",
            &named,
            &["Secret.v1.[noGrp]/s"],
        ),
        (
            "secretGenerator: [{name: s, literals: [canary]}]",
            "",
            &["kustomize failed"],
        ),
        ("resource: [a.yaml]", "", &["unknown field \"resource\""]),
        ("resources: [../app]", "", &["among its own bases"]),
        ("resources: [b.yaml]", "", &["app/b.yaml: does not exist"]),
    ] {
        let (_directory, fixture) = create_checkout(&[
            ("app/kustomization.yaml", kustomization),
            ("app/a.yaml", file),
        ]);
        fixture.assert_rejected(&build_local_source("app", json!({})), expected);
    }
}
