//! The files that a source reads, which determine its fingerprint.

use std::time::Instant;

use serde_json::json;

use crate::repository::TestRepository;
use keymount_harness::source_fixture::{
    SourceFixture, format_config_map, render_prepared, write_files,
};

#[test]
fn directory_options_filter_files_as_in_argo_cd() {
    let json_manifest =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "j"}}).to_string();
    let repository = TestRepository::new(&[
        ("app/a.yaml", &format_config_map("a")),
        ("app/deep/er/b.yml", &format_config_map("b")),
        ("app/j.json", &json_manifest),
        ("app/link.yaml", "-> ../shared/c.yaml"),
        ("app/notes.txt", &format_config_map("d")),
        (
            "app/skipped.yaml",
            "# +argocd:skip-file-rendering\n{{ a template",
        ),
        ("app/values.yaml", "replicas: 2"),
        ("shared/c.yaml", &format_config_map("c")),
    ]);
    let mut fixture = SourceFixture::new();
    for is_checkout in [false, true] {
        if is_checkout {
            fixture
                .sources
                .use_checkout(repository.path().to_str().unwrap(), repository.path());
        }
        let render_names = |directory| {
            fixture.render_names(
                &repository.build_source(json!({"path": "./app/", "directory": directory})),
            )
        };
        assert_eq!(
            render_names(json!({"recurse": false, "jsonnet": {}})),
            ["a", "j", "c"]
        );
        assert_eq!(render_names(json!({"recurse": true})), ["a", "b", "j", "c"]);
        assert_eq!(
            render_names(json!({"recurse": true, "include": "{*.yml,a.*}"})),
            ["a", "b"]
        );
        assert_eq!(
            render_names(json!({"recurse": true, "include": "*.y*ml", "exclude": "deep/*"})),
            ["a", "c"]
        );
    }

    // A checkout serves uncommitted files, whatever the revision.
    write_files(
        repository.path(),
        &[("shared/d.yaml", &format_config_map("d"))],
    );
    let prepared = fixture
        .resolve_application(
            &repository.build_source(json!({"path": "shared", "targetRevision": "any"})),
        )
        .unwrap();
    let manifests = render_prepared(&prepared).unwrap();
    assert_eq!(prepared.revisions(), ["local"]);
    assert_eq!(&*manifests[1].file, "shared/d.yaml");
}

#[test]
fn unreadable_or_unsupported_input_is_rejected_by_name() {
    let repository = TestRepository::new(&[
        ("up/a.yaml", "-> ../../outside.yaml"),
        ("absolute/a.yaml", "-> /outside.yaml"),
        ("dangling/a.yaml", "-> b.txt"),
        ("loop/a.yaml", "-> a.yaml"),
        ("jsonnet/a.jsonnet", "{}"),
        (
            "lfs/a.yaml",
            "version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
        ),
        (
            "remote/kustomization.yaml",
            "resources: ['https://git.test/base?ref=1']",
        ),
        ("escape/kustomization.yaml", "resources: [../../base]"),
        ("ksops/kustomization.yaml", "generators: [secrets.yaml]"),
        (
            "ksops/secrets.yaml",
            "{apiVersion: viaduct.ai/v1, kind: ksops}",
        ),
        (
            "chart/Chart.yaml",
            "dependencies: [{name: a, repository: 'file://../../a'}]",
        ),
        ("plain/Chart.yaml", "name: plain"),
        (
            "override/.argocd-source.yaml",
            "helm: {postRenderer: canary}",
        ),
    ]);
    repository.run_git(&[
        "update-index",
        "--add",
        "--cacheinfo",
        &format!("160000,{},modules/sub", "1".repeat(40)),
    ]);
    repository.run_git(&["commit", "-qm", "Add a submodule"]);
    let fixture = SourceFixture::new();
    for (source, expected_message) in [
        (json!({"path": "absent"}), "absent: does not exist"),
        (json!({"path": "../other"}), "leads outside"),
        (json!({"path": "up"}), "up/a.yaml: leads outside"),
        (
            json!({"path": "absolute"}),
            "absolute/a.yaml: leads outside",
        ),
        (json!({"path": "dangling"}), "dangling symbolic link"),
        (json!({"path": "loop"}), "loop of symbolic links"),
        (
            json!({"path": "jsonnet"}),
            "Jsonnet, as in jsonnet/a.jsonnet",
        ),
        (json!({"path": "lfs"}), "Git LFS"),
        (
            json!({"path": "modules", "directory": {"recurse": true}}),
            "submodule, as at modules/sub",
        ),
        (json!({"path": "modules/sub/app"}), "submodule"),
        (json!({"path": "remote"}), "a remote base"),
        (json!({"path": "escape"}), "leads outside"),
        (json!({"path": "ksops"}), "plug-in \"ksops\""),
        (json!({"path": "chart"}), "leads outside"),
        (
            json!({"path": "plain", "helm": {"valueFiles": ["../../values.yaml"]}}),
            "leads outside",
        ),
        (
            json!({"path": "plain", "helm": {"valueFiles": ["$values/a.yaml"]}}),
            "no source has that ref",
        ),
        (json!({"path": "override"}), "unknown field `postRenderer`"),
        (
            json!({"plugin": {"name": "cdk8s"}}),
            "source.plugin is not supported",
        ),
        (
            json!({"helm": {"skipCrds": true}, "directory": {"recurse": true}}),
            "only one of",
        ),
    ] {
        fixture.assert_rejected(&repository.build_source(source), &[expected_message]);
    }

    let directory = json!({"recurse": true, "exclude": "sub/*"});
    let without_submodule =
        repository.build_source(json!({"path": "modules", "directory": directory}));
    assert!(fixture.render_names(&without_submodule).is_empty());
}

#[test]
fn commit_changes_fingerprints_of_exactly_the_sources_that_read_it() {
    let kustomization = "resources: [../base]\npatches: [{path: patch.yaml}]\nconfigMapGenerator: [{files: [key=file.txt]}]";
    // Each file, with the path of the source that reads it.
    let changes = [
        ("README.md", ""),
        ("plain/notes.txt", ""),
        ("plain/a.yaml", "plain"),
        ("plain/new.yaml", "plain"),
        ("linked.yaml", "plain"),
        ("overlay/patch.yaml", "overlay"),
        ("overlay/file.txt", "overlay"),
        ("overlay/unused.yaml", ""),
        ("base/a.yaml", "overlay"),
        ("chart/templates/new.yaml", "chart"),
        ("library/values.yaml", "chart"),
        ("values/prod.yaml", "chart"),
        ("values/optional.yaml", "chart"),
        ("values/test.yaml", ""),
    ];
    let repository = TestRepository::new(&[
        ("plain/link.yaml", "-> ../linked.yaml"),
        ("overlay/kustomization.yaml", kustomization),
        ("base/kustomization.yml", "resources: [a.yaml]"),
        (
            "chart/Chart.yaml",
            "dependencies: [{name: library, repository: 'file://../library'}]",
        ),
        ("library/Chart.yaml", "name: library"),
    ]);
    let initial_files = changes
        .iter()
        .filter(|(file, _)| !file.contains("new") && !file.contains("optional"));
    repository.commit_files(
        &initial_files
            .map(|(file, _)| (*file, "a: 1"))
            .collect::<Vec<_>>(),
    );
    let helm = json!({
        "valueFiles": ["/values/prod.yaml", "../values/optional.yaml"],
        "ignoreMissingValueFiles": true,
    });
    let sources = [
        json!({"path": "plain"}),
        json!({"path": "overlay"}),
        json!({"path": "chart", "helm": helm}),
        json!({"path": "base", "kustomize": {"images": ["app:$ARGOCD_APP_REVISION"]}}),
    ];
    let get_fingerprints = |fixture: &SourceFixture| -> Vec<_> {
        let results = fixture.resolve_applications(
            &sources
                .clone()
                .map(|source| repository.build_source(source)),
            Instant::now(),
        );
        results
            .into_iter()
            .map(|result| result.unwrap().fingerprint().to_owned())
            .collect()
    };
    let fixture = SourceFixture::new();
    let mut before = get_fingerprints(&fixture);
    for (file, affected_path) in changes {
        repository.commit_files(&[(file, "a: 2")]);
        let after = get_fingerprints(&fixture);
        for (index, source) in sources.iter().enumerate() {
            // The source "base" uses the revision in an image tag, so every commit affects it.
            let should_change = source["path"] == affected_path || source["path"] == "base";
            assert_eq!(
                before[index] != after[index],
                should_change,
                "{file}, {source}"
            );
        }
        before = after;
    }
    assert_eq!(get_fingerprints(&SourceFixture::new()), before);
    let pinned = json!({"path": "plain", "targetRevision": repository.commit_files(&[])});
    assert_eq!(
        fixture.get_fingerprint(&repository.build_source(pinned)),
        before[0]
    );
}
