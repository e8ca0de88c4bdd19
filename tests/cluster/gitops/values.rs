//! Helm values from ConfigMaps and Secrets.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::*;

const LOGIN_SECRET_TEMPLATE: &str = "apiVersion: v1\nkind: Secret\nmetadata: {name: login}\nstringData:\n  word: {{ .Values.word | quote }}\n";

#[test]
fn value_from_secret_is_rendered_only_into_secrets() {
    let fixture = GitOpsFixture::new("values-from");
    let secret_values =
        [(); 2].map(|()| format!("w{}/{}", generate_random_hex(), generate_random_hex()));
    let write_input_secret = |secret_value: &str| {
        fixture.apply_manifest(build_secret(
            "input",
            json!({"values.yaml": format!("word: {secret_value}\nreplicas: 3\n")}),
        ))
    };
    let commit_chart = |expression: &str| {
        let summary = build_config_map_template(
            "summary",
            "print .Values.size .Values.replicas (sha256sum .Values.word)",
        );
        fixture
            .write_chart(
                "app",
                "1.0.0",
                &[
                    LOGIN_SECRET_TEMPLATE,
                    &summary,
                    &build_config_map_template("extra", expression),
                ]
                .join("---\n"),
            )
            .commit()
    };
    commit_chart("1");
    fixture.apply_manifest(build_object(
        "v1",
        "ConfigMap",
        "input",
        json!({"data": {"a": "size: small", "b": "size: large"}}),
    ));
    let build_reference = |kind, name, optional| {
        json!({
            "kind": kind,
            "name": name,
            "namespace": fixture.name,
            "optional": optional,
        })
    };
    let references = [
        build_reference("ConfigMap", "input", false),
        build_reference("Secret", "input", false),
        build_reference("Secret", "none", true),
    ];
    let app = fixture.create_application(
        "app",
        json!({"source": {"helm": {"values": "size: inline", "valuesFrom": references}}}),
    );
    app.wait_for_condition("ComparisonError", &["input", "does not exist"]);
    for secret_value in &secret_values {
        write_input_secret(secret_value);
        wait_until("the rendered Secret has the new value", || {
            fixture.get_secret_value("login", "word").as_ref() == Some(secret_value)
        });
    }
    assert!(
        fixture
            .get_config_map_value("summary")
            .starts_with("large3")
    );

    let mut all_output = String::new();
    let mut collect_output = || {
        all_output += &app.get_object().to_string();
        for command in ["render", "diff"] {
            all_output += &fixture.run_keymount(&[command, &app.name]).output;
        }
    };
    collect_output();
    for expression in [
        "print \"db://u:\" (urlquery .Values.word)",
        "print \"u:\" .Values.word | b64enc",
    ] {
        commit_chart(expression);
        app.refresh()
            .wait_for_condition("GuardError", &["extra", "values.yaml", "secretKeyRef"]);
        collect_output();
    }
    commit_chart("fail .Values.word");
    app.refresh()
        .wait_for_condition("ComparisonError", &["helm"]);
    collect_output();
    assert_eq!(fixture.get_config_map_value("extra"), "1");
    assert_contains_all(&all_output, &["word: (hidden)"]);
    all_output += &chart::read_controller_logs();
    for needle in secret_values.iter().flat_map(|secret_value| {
        [
            secret_value[..secret_value.find('/').unwrap()].to_owned(),
            BASE64_STANDARD.encode(secret_value),
        ]
    }) {
        assert_eq!(all_output.lines().find(|line| line.contains(&needle)), None);
    }
}

#[test]
fn get_resource_is_limited_to_application_permissions_and_leaks_cannot_be_waived() {
    let fixture = GitOpsFixture::new("get-resource");
    let secret_value = format!("w{}{}", generate_random_hex(), generate_random_hex());
    fixture.create_deployer_account();
    fixture.apply_manifest(build_secret(
        "input",
        json!({"word": secret_value, "unused": fixture.name}),
    ));
    let build_spec = |namespace: &str| {
        let resource =
            json!({"apiVersion": "v1", "kind": "Secret", "name": "input", "namespace": namespace});
        let helm = json!({"values": "word: {{ (getResource \"db\").data.word | b64dec | quote }}"});
        json!({
            "source": {"helm": helm},
            "templateResourceRefs": [{"identifier": "db", "resource": resource}],
        })
    };
    let templates = [
        LOGIN_SECRET_TEMPLATE,
        &build_config_map_template("place", ".Release.Namespace"),
    ]
    .join("---\n");
    fixture.write_chart(
        "leaky",
        "1.0.0",
        &build_config_map_template("leak", ".Values.word"),
    );
    fixture
        .write_chart("app", "1.0.0", &templates)
        .write_file("app.yaml", fixture.build_application("app", build_spec("")))
        .commit();
    assert_contains_all(
        &fixture.run_keymount(&["render", "app.yaml"]).output,
        &["word: stand-in"],
    );
    let tenant = ApplicationHandle::create(
        fixture
            .build_application("app", build_spec(""))
            .with_namespace(&fixture.name),
    )
    .wait_until_ready();
    assert_eq!(
        fixture.get_secret_value("login", "word"),
        Some(secret_value)
    );
    tenant
        .patch_spec(build_spec(SYSTEM_NAMESPACE))
        .wait_for_condition("ComparisonError", &["only its own namespace"]);

    let destinations = json!([{"server": "*", "namespace": "*"}]);
    apply_manifest(&build_project(
        &fixture.name,
        json!({"sourceRepos": ["*"], "destinations": destinations, "guard": "warn"}),
    ));
    let leaky = fixture.create_application(
        "leaky",
        build_spec(SYSTEM_NAMESPACE).with_patch(json!({"project": fixture.name})),
    );
    leaky.wait_for_condition("ComparisonError", &["trusted namespace"]);
    leaky.patch(json!({
        "metadata": {"annotations": {"keymount.dev/waive": "ConfigMap/leak/value: please"}},
    }));
    leaky
        .patch_spec(build_spec(&fixture.name))
        .wait_for_condition("GuardError", &["leak", "the key word"]);
    assert_eq!(fixture.list_config_maps(), ["place"]);
}
