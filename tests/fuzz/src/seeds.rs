//! Seed inputs, extracted from the project's own code, docs and examples.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use regex::Regex;
use serde_json::json;

/// Reads the files at the space-separated `paths`, which are relative to the repository root.
fn read_files(paths: &str) -> Vec<String> {
    let walk = |path| {
        ignore::Walk::new(
            Path::new(env!("CARGO_MANIFEST_DIR"))
                .join("../..")
                .join(path),
        )
    };
    let items = paths.split(' ').flat_map(walk).map(Result::unwrap);
    items
        .filter_map(|file| std::fs::read_to_string(file.path()).ok())
        .collect()
}

/// Returns the participating capture group of each match of `pattern`.
fn find_captures(pattern: &str, paths: &str) -> Vec<String> {
    let (pattern, text) = (Regex::new(pattern).unwrap(), read_files(paths).concat());
    pattern
        .captures_iter(&text)
        .map(|groups| groups.extract::<1>().1[0].into())
        .collect()
}

/// Extracts the Rust string literals in `source_paths`.
pub(crate) fn extract_string_literals(source_paths: &str) -> Vec<String> {
    let unescape = |text: String| serde_json::from_str(&format!("\"{text}\"")).unwrap_or(text);
    find_captures(
        r##"(?s)r#"(.*?)"#|('"')|"((?:[^"\\]|\\.)*)""##,
        source_paths,
    )
    .into_iter()
    .map(unescape)
    .collect()
}

pub(crate) fn build_dictionary(source_paths: &str) -> String {
    let extract_string_literals = extract_string_literals(source_paths);
    let words = extract_string_literals
        .iter()
        .flat_map(|text| text.split_whitespace())
        .filter(|word| word.len() <= 60);
    let line = |word: &str| {
        format!(
            "\"{}\"\n",
            String::from_iter(word.bytes().map(|byte| format!("\\x{byte:02x}")))
        )
    };
    BTreeSet::from_iter(words).into_iter().map(line).collect()
}

/// Returns inputs in the format that `plans::build_pod` reads.
pub(crate) fn list_pod_seeds() -> Vec<String> {
    let sets: BTreeMap<String, BTreeMap<String, String>> =
        serde_saphyr::from_str(&read_files("tests/cluster/injector/annotation_sets.yaml")[0])
            .unwrap();
    let line = |(name, value): (String, String)| format!("A{name}={}\n", value.replace('\n', " "));
    let agents = sets
        .into_values()
        .map(|set| String::from_iter(set.into_iter().map(line)) + "Aagent-inject=true\nArole=a");
    let others = [
        "Kinject=true\nKclass=a\nKmount-path=/a\nEA=vault:kv/a#b\nEB=$(A)/$$\nW=--b=$(B)\nP=${vault:kv/{pod.name}#c#2}",
        "Bvault-role=a\nBvault-env-from-path=kv/a,kv/b#1\nMA=vault:kv/a#b\nSB=${vault:kv/a#c}\nEC=${vault:kv/$(A)#d}$(B)",
        "Kinject=true\nSA=\nEB=>>vault:pki/issue/a#key#{\"a\":\"b\"}\nEC=vault:login\nW=$(A)$(B)",
        "Kinject=true\nAagent-copy-volume-mounts=main\nAagent-inject-template-file-a=/map/T\nMT={{ secret \"a\" }}",
    ];
    agents.chain(others.map(String::from)).collect()
}

pub(crate) fn list_object_seeds() -> Vec<String> {
    find_captures(r"objects: \|\n((?: {6,}.*\n)+)", "docs examples")
}

pub(crate) fn list_push_seeds() -> Vec<String> {
    let repository = json!({"web_url": "https://git.test/a", "ssh_url": "git@git.test:a.git", "default_branch": "main"});
    let push = json!({"ref": "refs/heads/main", "repository": repository, "project": repository})
        .to_string();
    vec![
        format!(
            "payload={}",
            url::form_urlencoded::byte_serialize(push.as_bytes()).collect::<String>()
        ),
        push,
    ]
}

/// Returns inputs of a path to evaluate, followed by a policy.
pub(crate) fn list_policy_seeds() -> Vec<String> {
    let wild = r#"path "a/+/c*" { policy = "read" } path "a/{{identity.entity.name}}/*" { policy = "deny" } path "a/*" {}"#;
    extract_string_literals("crates/policy/src/acl.rs crates/policy/src/acl")
        .iter()
        .map(|text| format!("a\n{text}"))
        .chain([format!("a/b/c\n{wild}")])
        .collect()
}

pub(crate) fn list_template_seeds() -> Vec<String> {
    let items = read_files("tests/cluster/agent_templates.txt").concat();
    items
        .split("\n=== ")
        .filter_map(|case| Some(case.split_once('\n')?.1.into()))
        .collect()
}

pub(crate) fn list_manifest_seeds() -> Vec<String> {
    let map = |text| {
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {}, "data": {"a.conf": text}})
            .to_string()
    };
    let examples = read_files("examples")
        .into_iter()
        .filter(|text| text.contains("apiVersion"));
    examples
        .chain(
            extract_string_literals("crates/guard/src/detect/tests.rs")
                .into_iter()
                .map(map),
        )
        .collect()
}
