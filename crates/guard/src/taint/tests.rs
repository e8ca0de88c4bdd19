//! Tests of taint tracking.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;

use super::*;

fn taint_content(content: SecretContent) -> TaintedValues {
    TaintedValues::new(&[SecretInput {
        secret: "shop/db".into(),
        key: "password".into(),
        content,
    }])
}

fn list_finding_keys(tainted: &TaintedValues, object: &Value) -> Vec<String> {
    tainted
        .scan_object(object)
        .into_iter()
        .map(|finding| finding.key)
        .collect()
}

#[test]
fn value_is_found_and_redacted_in_every_encoding() {
    let mut rng = fastrand::Rng::with_seed(6);
    for _ in 0..200 {
        let mut generate_text =
            |length| String::from_iter((0..rng.usize(length)).map(|_| rng.char('!'..='~')));
        let value = generate_text(8..30);
        let prefix = generate_text(0..5);
        let suffix = generate_text(0..5);
        let tainted = taint_content(SecretContent::HelmValues(json!({"db": {"word": value}})));
        let embedded = format!("{prefix}{value}{suffix}");
        for encoded in [
            BASE64_STANDARD.encode(&embedded),
            BASE64_STANDARD.encode(BASE64_STANDARD.encode(&value)),
            BASE64_URL_SAFE_NO_PAD.encode(&embedded),
            utf8_percent_encode(&embedded, NON_ALPHANUMERIC).to_string(),
            json!({"a": embedded}).to_string(),
            embedded,
        ] {
            let mut config_map = json!({
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "data": {"a": encoded, "b": "other"},
            });
            assert_eq!(
                list_finding_keys(&tainted, &config_map),
                ["a"],
                "{value} in {encoded}"
            );
            tainted.redact_object(&mut config_map);
            assert_eq!(config_map["data"], json!({"a": REDACTED, "b": "other"}));
        }
    }
}

#[test]
fn value_is_found_after_yaml_and_helm_transformations() {
    for (stored, rendered) in [
        ("pw: hunter-two", "hunter-two"),
        ("hunter-two #tail", "hunter-two"),
        ("db://a:hunter-two@db", "hunter-two"),
    ] {
        let tainted = taint_content(SecretContent::TemplateInput(
            stored.into(),
            json!({"a": rendered}).into(),
        ));
        assert!(tainted.find_origin(rendered).is_some(), "{stored}");
    }
    for (value, rendered) in [
        (json!("one two three"), "a: one two\n  three"),
        (json!(84629173550_u64), "8.462917355e+10"),
        (json!("a&hunter<1"), "a&amp;hunter&lt;1"),
    ] {
        let tainted = taint_content(SecretContent::HelmValues(json!({"word": value})));
        assert!(tainted.find_origin(rendered).is_some(), "{rendered}");
    }
}

#[test]
fn value_is_allowed_only_in_secret_data_and_redacted_in_findings() {
    let value = fastrand::u64(1 << 40..).to_string();
    let tainted = taint_content(SecretContent::HelmValues(json!({"word": value})));
    let build_secret = |name: &str| {
        json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": name},
            "stringData": {"a": value},
        })
    };
    assert_eq!(tainted.scan_object(&build_secret("db")), []);

    let findings = tainted.scan_object(&build_secret(&format!("db-{value}")));
    assert_eq!(findings[0].name, REDACTED);
    assert_eq!(findings[0].key, "name");
    assert_eq!(
        list_finding_keys(&tainted, &json!({"data": {&value: "x"}})),
        [REDACTED]
    );
}

#[test]
fn short_value_is_tracked_only_under_secret_name() {
    let tainted = taint_content(SecretContent::HelmValues(
        json!({"replicas": 3, "user": "shop", "password": "pw1"}),
    ));
    let env = json!([
        {"name": "URL", "value": "db://shop:pw1@db"},
        {"name": "SUM", "value": "apw1b"},
    ]);
    let object = json!({"spec": {"replicas": 3, "user": "shop", "env": env}});
    assert_eq!(list_finding_keys(&tainted, &object), ["URL"]);
}

#[test]
fn value_not_passed_to_helm_is_not_tracked() {
    let is_tracked = |helm_values: Value| {
        let content = SecretContent::TemplateInput(b"shop-database".into(), helm_values.into());
        taint_content(content)
            .find_origin("shop-database")
            .is_some()
    };
    assert!(is_tracked(
        json!({"a": BASE64_STANDARD.encode("shop-database")})
    ));
    assert!(!is_tracked(json!({"a": "other"})));
}
