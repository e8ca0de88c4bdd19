//! Charts in git.

use super::*;

fn create_chart_checkout(extra_files: &[(&str, &str)]) -> (tempfile::TempDir, SourceFixture) {
    let chart = build_chart_yaml("app", "1.0.0", json!([]));
    create_checkout(
        &[
            &[
                ("app/Chart.yaml", chart.as_str()),
                ("app/templates/a.yaml", CHART_INFO_TEMPLATE),
            ],
            extra_files,
        ]
        .concat(),
    )
}

#[test]
fn values_are_layered_as_in_argo_cd() {
    let (_directory, fixture) = create_chart_checkout(&[
        (
            "app/values.yaml",
            "{a: chart, b: chart, c: chart, d: chart, e: chart, gone: 1}",
        ),
        ("app/store.yaml", "{b: first, c: first}"),
        ("app/text.txt", "from a file"),
        ("clusters/prod.yaml", "{c: second, d: second}"),
    ]);
    let helm = json!({
        "valueFiles": ["$ARGOCD_APP_NAMESPACE.yaml", "absent.yaml", "$settings/clusters/prod.yaml"],
        "ignoreMissingValueFiles": true,
        "values": "replaced: true",
        "valuesObject": {"d": "inline", "e": "inline"},
        "parameters": [
            {"name": "e", "value": "${ARGOCD_APP_NAME} $$1"},
            {"name": "gone", "value": "null"},
        ],
        "fileParameters": [{"name": "f", "path": "text.txt"}],
    });
    let mut app = build_local_source("app", json!({}));
    app["helm"] = helm;
    let manifests = fixture
        .render_application(&json!([app, {"repoURL": "here", "ref": "settings"}]))
        .unwrap_or_else(|error| panic!("{error}"));
    let expected = json!({
        "a": "chart",
        "b": "first",
        "c": "second",
        "d": "inline",
        "e": "shop $1",
        "f": "from a file",
    });
    assert_eq!(manifests.len(), 1);
    assert_eq!(&*manifests[0].file, "app/templates/a.yaml");
    assert_eq!(parse_rendered_values(&manifests[0]), expected);
}

#[test]
fn parameters_match_helm_set_flag() {
    let kinds = "  kinds: {{ range .Values }}{{ kindOf . }}.{{ end }}\n";
    let (directory, fixture) = create_chart_checkout(&[(
        "app/templates/a.yaml",
        &format!("{CHART_INFO_TEMPLATE}{kinds}"),
    )]);
    let pairs = [
        ("a", "12345678"),
        ("b", "007"),
        ("c", "True"),
        ("d", "1.5"),
        ("e", ""),
        ("f", "{1,x,,y\\,z,false}"),
        ("g[1].h", "--set=x"),
        ("i\\.j", "k=l"),
        ("m", "-3"),
        ("n", "first"),
        ("n", "2"),
        ("o", "a\\,b"),
    ];
    let mut parameters = pairs
        .map(|(name, value)| json!({"name": name, "value": value}))
        .to_vec();
    parameters.extend([
        json!({"name": "p", "value": "1", "forceString": true}),
        json!({"name": "q", "value": "a,b"}),
    ]);
    let actual = fixture
        .render_application(&build_local_source(
            "app",
            json!({"helm": {"parameters": parameters}}),
        ))
        .unwrap();

    let chart = directory.path().join("app");
    let flags = pairs.map(|(name, value)| format!("--set={name}={value}"));
    let command = [
        "helm",
        "template",
        chart.to_str().unwrap(),
        "--set-string=p=1",
        "--set=q=a\\,b",
    ];
    let helm_output = run_command(&[&command[..], &flags.each_ref().map(String::as_str)].concat());
    assert_eq!(
        actual[0].object,
        keymount_source::parse_manifests("f", helm_output.as_bytes()).unwrap()[0].object
    );
    fixture.assert_rejected(
        &build_local_source("app", json!({"helm": {"parameters": [{"name": "a=1,b"}]}})),
        &["no unescaped , or ="],
    );
}

#[test]
fn chart_receives_release_capabilities_and_local_dependencies() {
    let name_template = "{{ .Release.Name }}.{{ .Release.Namespace }}.{{ .Capabilities.KubeVersion.Minor }}.\
                 {{ .Capabilities.APIVersions.Has \"lab.test/v1/Thing\" }}";
    let build_local_dependency =
        |name| json!([{"name": name, "version": "1.x", "repository": format!("file://../{name}")}]);
    let (_directory, fixture) = create_chart_checkout(&[
        (
            "app/Chart.yaml",
            &build_chart_yaml("app", "1.0.0", build_local_dependency("middle")),
        ),
        ("app/templates/a.yaml", "-> ../../shared.yaml"),
        ("shared.yaml", &format_config_map(name_template)),
        (
            "app/crds/a.yaml",
            &format!(
                "{}---\n{}",
                format_config_map("crd-1"),
                format_config_map("crd-2")
            ),
        ),
        (
            "middle/Chart.yaml",
            &build_chart_yaml("middle", "1.1.0", build_local_dependency("inner")),
        ),
        (
            "inner/Chart.yaml",
            &build_chart_yaml("inner", "1.2.0", json!([])),
        ),
        ("inner/templates/a.yaml", CHART_INFO_TEMPLATE),
    ]);
    assert!(
        fixture
            .resolve_application(&build_local_source("app", json!({})))
            .unwrap()
            .uses_helm()
    );
    assert_eq!(
        fixture.render_names(&build_local_source("app", json!({}))),
        ["crd-1", "crd-2", "inner-1.2.0", "shop.store.33.true"]
    );
    let helm = json!({
        "releaseName": "own",
        "namespace": "other",
        "kubeVersion": "1.30.0",
        "apiVersions": ["a/v1"],
        "skipCrds": true,
    });
    assert_eq!(
        fixture.render_names(&build_local_source("app", json!({"helm": helm}))),
        ["inner-1.2.0", "own.other.30.false"]
    );
    fixture.assert_rejected(
        &build_local_source("app", json!({"helm": {"releaseName": "--help"}})),
        &["invalid release name"],
    );
}

#[test]
fn chart_error_names_location_and_cause_and_redacts_values() {
    let app = build_local_source("app", json!({"helm": {"values": "password: canary"}}));
    for (file, content, expected) in [
        (
            "templates/b.yaml",
            "\n{{ .Values.a.b }}",
            &["app/templates/b.yaml:2", "<.Values.a.b>", "nil pointer"][..],
        ),
        (
            "templates/b.yaml",
            "{{ required \"set a host\" .Values.host }}",
            &["b.yaml:1", "set a host"],
        ),
        (
            "templates/b.yaml",
            "{{ fail .Values.password }}",
            &["b.yaml:1", "execution error"],
        ),
        (
            "templates/b.yaml",
            "a: *{{ .Values.password }}",
            &["app/templates/b.yaml", "unknown anchor"],
        ),
        (
            "templates/b.yaml",
            "a: {{ .Values.password }}",
            &["app/templates/b.yaml", "no valid apiVersion"],
        ),
        (
            "templates/b.yaml",
            "{{ absent }}",
            &["function \"absent\" not defined"],
        ),
        (
            "templates/b.yaml",
            "{{ repeat 4000000000 \"x\" }}",
            &["out of memory"],
        ),
        (
            "values.schema.json",
            r#"{"properties": {"password": {"pattern": "^x"}}}"#,
            &["schema", "'/password'"],
        ),
    ] {
        let (_directory, fixture) = create_chart_checkout(&[(&format!("app/{file}"), content)]);
        fixture.assert_rejected(&app, expected);
    }
    let (_directory, fixture) = create_chart_checkout(&[]);
    fixture.assert_rejected(
        &build_local_source("app", json!({"helm": {"values": "a: \"canary"}})),
        &["helm.values:1"],
    );
}

#[test]
fn values_schema_cannot_reference_file_or_server() {
    let (directory, fixture) = create_chart_checkout(&[("outside.json", "{}")]);
    let server = charts::start_http_server(axum::Router::new().fallback(async || "{}"));
    for reference in [
        format!("file://{}/outside.json", directory.path().display()),
        format!("{server}/schema.json"),
    ] {
        write_files(
            directory.path(),
            &[(
                "app/values.schema.json",
                &json!({"$ref": reference}).to_string(),
            )],
        );
        run_command(&[
            "helm",
            "template",
            directory.path().join("app").to_str().unwrap(),
        ]);
        fixture.assert_rejected(
            &build_local_source("app", json!({})),
            &["permission denied"],
        );
    }
}

#[test]
fn helm_process_exposes_no_value_and_is_killed_on_cancellation() {
    let endless = "{{ $all := until 9000 }}{{ range $all }}{{ range $all }}{{ range $all }}{{ end }}{{ end }}{{ end }}";
    let (_directory, fixture) = create_chart_checkout(&[("app/templates/a.yaml", endless)]);
    let release = format!("r{}", generate_random_hex());
    let value = generate_random_hex();
    let helm = json!({
        "releaseName": release,
        "values": format!("a: x{value}"),
        "parameters": [{"name": "b", "value": format!("x{value}")}],
    });
    let job = fixture
        .resolve_application(&build_local_source("app", json!({"helm": helm})))
        .unwrap();
    let render = RUNTIME.spawn(async move { job.render_manifests().await });
    let find_helm_pid = || try_run_command(&["pgrep", "-f", &release], "").ok();
    let process = format!(
        "/proc/{}",
        String::from_utf8(wait_for_value("the helm process runs", find_helm_pid))
            .unwrap()
            .trim()
    );
    let command = format!("{process}/cmdline");
    let environment = format!("{process}/environ");
    let search = [
        "grep",
        "-rlF",
        &value,
        &command,
        &environment,
        fixture.work_directory.path().to_str().unwrap(),
    ];
    assert_eq!(
        try_run_command(&search, ""),
        Err(CommandError {
            output: String::new()
        })
    );
    assert!(!fs::read_to_string(environment).unwrap().contains("LAB_DIR"));
    render.abort();
    wait_until("the helm process exits", || find_helm_pid().is_none());
}

#[test]
fn sandboxed_chart_is_rejected_without_landlock() {
    let test_binary = std::env::current_exe().unwrap();
    let strace = [
        "strace",
        "-fo/dev/null",
        "--trace=landlock_create_ruleset",
        "--inject=landlock_create_ruleset:error=ENOSYS",
    ];
    let test_command = [
        test_binary.to_str().unwrap(),
        "--exact",
        "sources::helm::values_are_layered_as_in_argo_cd",
    ];
    assert_contains_all(
        &try_run_command(&[&strace[..], &test_command].concat(), "")
            .unwrap_err()
            .output,
        &["this kernel has no Landlock"],
    );
}

#[test]
fn repeated_file_parameter_counts_toward_size_limit_each_time() {
    let (_directory, fixture) = create_chart_checkout(&[("app/large", &"x".repeat(8 << 20))]);
    let parameters = vec![json!({"name": "a", "path": "large"}); 17];
    fixture.assert_rejected(
        &build_local_source("app", json!({"helm": {"fileParameters": parameters}})),
        &["larger than 128 MiB"],
    );
}
