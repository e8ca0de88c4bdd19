//! Parsing the content of one file to manifests.

use keymount_source::parse_manifests;
use serde_json::{Value, json};

use keymount_harness::source_fixture::format_config_map;

#[track_caller]
fn parse_objects(bytes: &[u8]) -> Vec<Value> {
    let manifests = parse_manifests("f", bytes).unwrap();
    manifests
        .into_iter()
        .map(|manifest| manifest.object)
        .collect()
}

#[test]
fn encoding_and_document_framing_do_not_change_objects() {
    let plain_yaml = format!(
        "{}data:\n  text: |\n    é\n    two\n---\n{}",
        format_config_map("a"),
        format_config_map("b")
    );
    let expected = parse_objects(plain_yaml.as_bytes());
    assert_eq!(expected[0]["data"]["text"], "é\ntwo\n");
    for variant in [
        plain_yaml.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{plain_yaml}").into_bytes(),
        format!("\u{feff}{plain_yaml}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect(),
        format!("# Only a comment\n---\n---\n{plain_yaml}...\n--- # The end\n").into_bytes(),
        format!("{}\n{:#}", expected[0], expected[1]).into_bytes(),
        json!({"apiVersion": "v1", "kind": "List", "items": expected})
            .to_string()
            .into_bytes(),
    ] {
        assert_eq!(
            parse_objects(&variant),
            expected,
            "{}",
            String::from_utf8_lossy(&variant)
        );
    }
}

#[test]
fn json_float_without_fraction_becomes_integer() {
    let text = r#"{"apiVersion": "v1", "kind": "Thing", "metadata": {}, "sizes": [2.0, 1e2, 2.5]}"#;
    assert_eq!(
        parse_objects(text.as_bytes())[0]["sizes"],
        json!([2, 100, 2.5])
    );
}

#[test]
fn manifest_records_its_start_line() {
    let text = format!(
        "# About\n{}---\n\n{}",
        format_config_map("a"),
        format_config_map("b")
    );
    let lines: Vec<_> = parse_manifests("f", text.as_bytes())
        .unwrap()
        .iter()
        .map(|manifest| manifest.line)
        .collect();
    assert_eq!(lines, [2, 8]);
}

#[test]
fn only_list_kinds_with_items_are_flattened() {
    let text = "{apiVersion: v1, kind: ConfigMapList, items: [{metadata: {name: a}}]}\n---\n\
                {apiVersion: v1, kind: List, items: null}\n---\n\
                {apiVersion: lab.test/v1, kind: AccessList, metadata: {name: b}}";
    let kinds: Vec<_> = parse_manifests("f", text.as_bytes())
        .unwrap()
        .iter()
        .map(|manifest| manifest.object["kind"].clone())
        .collect();
    assert_eq!(kinds, ["ConfigMap", "AccessList"]);
}

#[test]
fn non_manifest_data_is_skipped() {
    for content in [
        "",
        "# Nothing\n",
        "replicas: 2\n",
        r#"{"name": "package"}"#,
        "- op: remove\n  path: /a\n",
    ] {
        assert!(
            parse_manifests("f", content.as_bytes()).unwrap().is_empty(),
            "{content}"
        );
    }
}

#[test]
fn truncated_manifest_is_rejected() {
    let manifest = format_config_map("a");
    for length in 1..manifest.find("name:").unwrap() + "name".len() {
        assert!(
            parse_manifests("f", &manifest.as_bytes()[..length]).is_err(),
            "{}",
            &manifest[..length]
        );
    }
}

#[test]
fn malformed_manifest_is_rejected_without_being_quoted() {
    let manifest = format_config_map("a");
    let nested_aliases: String = (1..40)
        .map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1))
        .collect();
    for (suffix, expected_message) in [
        ("data: {key: \"canary", "f:5: invalid YAML"),
        ("data:\n  key: *canary\n", "f:6: invalid YAML"),
        ("data:\n  key: @canary\n", "f:6: invalid YAML"),
        ("data:\n  key: {{ canary }}\n", "f:6: invalid YAML"),
        (
            "---\nkey: canary\n",
            "f:6: the document has no valid apiVersion",
        ),
        ("\0\0\0", "is not text"),
        (
            &format!("a: [{}]", "{},".repeat(400_000)),
            "too many values",
        ),
        (
            &format!("a0: &a0 canary\n{nested_aliases}"),
            "aliases expand too far",
        ),
        (
            &format!("a: {}{}", "[".repeat(200), "]".repeat(200)),
            "nested deeper",
        ),
    ] {
        let message = parse_manifests("f", format!("{manifest}{suffix}").as_bytes())
            .unwrap_err()
            .to_string();
        assert!(message.contains(expected_message), "{message}");
        assert!(!message.contains("canary"), "{message}");
    }
}
