//! Templates in a class, through a real pod.

use std::fs;

use crate::agent_templates::{get_agent_output, get_mount_prefix, load_template_cases};
use crate::mounting::is_key_pair;
use keymount_harness::*;

fn build_template_entries<'a>(templates: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    Value::from_iter(
        templates
            .into_iter()
            .map(|(name, template)| json!({"objectName": name, "template": template})),
    )
    .to_string()
}

#[test]
fn mounted_template_output_matches_vault_agent() {
    let fixture = TestFixture::new("agent");
    fixture.set_granted_paths(&[&format!("{}-*", get_mount_prefix())]);
    let cases = load_template_cases();
    fixture.apply_class(
        "app",
        &build_template_entries(
            cases
                .iter()
                .map(|(name, source)| (name.as_str(), source.as_str())),
        ),
    );
    let pod = fixture.create_pod("app", "app").wait_until_running();
    let expected = get_agent_output();
    assert!(cases.len() >= 60);
    for (name, _) in &cases {
        assert_eq!(
            fs::read(pod.get_volume_directory().join(name))
                .unwrap()
                .escape_ascii()
                .to_string(),
            expected[name].escape_ascii().to_string(),
            "{name}"
        );
    }
}

#[test]
fn template_writes_only_inside_volume_and_refreshes() {
    let fixture = TestFixture::new("write");
    let source = format!(
        r#"{{{{ with pkiCert "{}/issue/web" "common_name=web.test" }}}}{{{{ .Cert }}}}{{{{ .Key | writeToFile "/vault/secrets/tls/key" "" "" "0600" }}}}{{{{ end }}}}"#,
        fixture.enable_pki()
    );
    let list =
        r#"{{ $ns := env "NAMESPACE" }}{{ range secrets (print "secret/" $ns) }}{{ . }};{{ end }}"#;
    fixture.apply_class_with(
        "app",
        &build_template_entries([("cert", source.as_str()), ("list", list)]),
        json!({"parameters": {"refreshInterval": "1s"}}),
    );
    fixture.apply_class(
        "escape",
        &build_template_entries([(
            "x",
            r#"{{ "x" | writeToFile "/vault/secrets/../../etc/x" "" "" "0600" }}"#,
        )]),
    );
    let pod = fixture.create_pod("app", "app");
    let escape = fixture.create_pod("escape", "escape");

    let pod = pod.wait_until_running();
    let certificate = pod.read_file("cert");
    assert!(is_key_pair(&certificate, &pod.read_file("tls/key")));
    assert_eq!(
        pod.exec_shell("stat -Lc %a /secrets/tls/key; cat /secrets/list"),
        "600\n"
    );
    fixture.write_kv_secret("added", json!({}));
    pod.wait_for_file_content("list", "added;");
    assert_eq!(pod.read_file("cert"), certificate);
    assert_contains_all(
        &escape.wait_for_mount_error(),
        &["writeToFile takes a path in the volume"],
    );
}

#[test]
fn unbounded_templates_are_rejected_while_other_pods_mount() {
    let fixture = TestFixture::new("runaway");
    let unbounded_pods = RUNAWAY_TEMPLATES.map(|(name, source)| {
        fixture.apply_class(name, &build_template_entries([("out", source)]));
        fixture.create_pod(name, name)
    });
    fixture.apply_class("app", &build_template_entries([("out", "{{ add 1 2 }}")]));
    assert_eq!(
        fixture
            .create_pod("app", "app")
            .wait_until_running()
            .read_file("out"),
        "3"
    );
    for pod in unbounded_pods {
        assert_contains_all(
            &pod.wait_for_mount_error(),
            &["file \"out\": template: ", "line 1"],
        );
    }
}
