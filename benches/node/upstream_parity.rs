//! Mounts the same SecretProviderClasses with keymount and with upstream, and asserts that the
//! files are identical.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use regex::bytes::Regex;

use super::*;

/// The secret is raw text, because parsing would change some numbers and escapes.
const VALUES: &str = r#"{
    "plain": "hunter two", "empty": "", "spaces": "  a b \t", "lines": "one\r\ntwo\n\n", "bom": "\ufeffx",
    "control": "\u0000\u0001\b\f\u001f\u007f", "markup": "<a href=\"x\">&'\\/", "separators": "\u2028\u2029\u0085",
    "grüße": "naïve 密码 🔑", "dotted.key": "1", "a key": "2", "a/b": "3", "1": "4", "true": "5", "json": "{\"b\": 1, \"a\": 2}",
    "integer": 42, "negative": -0, "float": 1.50, "exponent": 1e3, "huge": 123456789012345678901234567890, "tiny": 1E-9,
    "yes": true, "no": false, "nothing": null, "none": [], "bare": {},
    "list": [1, "two", null, [3.0], {"k": "<é>"}],
    "map": {"z": 1, "a": {"Z": "\u2028&", "é": "\u0000\b\f\u007f", "🔑": "\n", "\uffee": 0}, "": ""},
    "base64": "AP8KgMOp", "padded": "YQ==", "wrapped": "YWJj\r\nZGVm\n", "spare-bits": "YR==", "hex": "00ff0A80", "digits": 1234
}"#;

pub(crate) fn compare_files(bench: &NodeBenchmark) {
    let Some(peer_result) =
        bench.start_upstream(UpstreamSetup::Plain, PodPopulation::Replicas, &[])
    else {
        return;
    };
    let drivers = [bench.start_keymount(PodPopulation::Replicas), peer_result];
    let (classes, mut files, mut differences) = (build_classes(bench.fixture), 0, Vec::new());
    for (index, (name, objects)) in classes.iter().enumerate() {
        bench.fixture.apply_class(name, objects);
        let [keymount_result, peer_result] = drivers.each_ref().map(|driver| {
            let call = [clone_with_class(&driver.calls[index], name)];
            driver.mount(&call);
            let found = read_entries(call[0].target_path());
            driver.unmount(&call);
            found
        });
        files += peer_result
            .values()
            .filter(|entry| entry.content.is_some())
            .count();
        for path in keymount_result.keys().chain(
            peer_result
                .keys()
                .filter(|path| !keymount_result.contains_key(*path)),
        ) {
            let (keymount_result, peer_result) = (keymount_result.get(path), peer_result.get(path));
            if keymount_result != peer_result {
                differences.push(format!(
                    "{name}/{}: {keymount_result:?}, but upstream has {peer_result:?}",
                    path.display()
                ));
            }
        }
    }
    print_result(
        "Classes and files compared with upstream's, and differences",
        format!("{}, {files}, {}", classes.len(), differences.len()),
    );
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[derive(Debug, PartialEq)]
struct FileEntry {
    mode: String,
    owner: (u32, u32),
    link: Option<PathBuf>,
    content: Option<bstr::BString>,
}

/// Reads every file and directory under `root`, as a pod sees them. Only Vault's `request_id` is
/// blanked.
fn read_entries(root: &Path) -> BTreeMap<PathBuf, FileEntry> {
    let request_id = Regex::new(r#"^\{"request_id":"[0-9a-f-]{36}""#).unwrap();
    let (mut found, mut pending_directories) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(directory) = pending_directories.pop() {
        for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
            if entry.file_name().as_encoded_bytes().starts_with(b"..") {
                continue;
            }
            let (path, meta) = (entry.path(), fs::metadata(entry.path()).unwrap());
            let read = || {
                request_id
                    .replace(&fs::read(&path).unwrap(), b"{\"request_id\":\"\"")
                    .to_vec()
                    .into()
            };
            let entry = FileEntry {
                mode: format!("{:o}", meta.mode()),
                owner: (meta.uid(), meta.gid()),
                link: fs::read_link(&path).ok(),
                content: meta.is_file().then(read),
            };
            found.insert(path.strip_prefix(root).unwrap().to_owned(), entry);
            pending_directories.extend(meta.is_dir().then_some(path));
        }
    }
    found
}

/// Returns the name and `objects` of each SecretProviderClass.
fn build_classes(fixture: &TestFixture) -> Vec<(&'static str, String)> {
    let (vault, v2) = (&fixture.vault, fixture.write_kv_secret("values", VALUES));
    let v1 = fixture.enable_engine("kv", json!({"type": "kv"}));
    vault.write(&format!("{v1}/values"), VALUES);
    vault.write(
        &format!("{v1}/nested"),
        json!({"data": {"key": "inner"}, "key": "outer"}),
    );
    vault.write(
        &format!("{v1}/flat"),
        json!({"data": "text", "key": "outer", "ttl": "1h"}),
    );
    vault.write(
        &format!("{v1}/dossier/clé secrète"),
        json!({"key": "accents"}),
    );
    let versions =
        ["first", "second"].map(|value| fixture.write_kv_secret("versions", json!({"key": value})));
    let (versions, large) = (
        &versions[1],
        fixture.write_kv_secret(
            "large",
            json!({"key": generate_random_hex().repeat(30_000)}),
        ),
    );
    let (transit, pki) = (
        fixture.enable_engine("transit", json!({"type": "transit"})),
        fixture.enable_pki(),
    );
    vault.write(&format!("{transit}/keys/k"), json!({}));
    let metadata = v2.replacen("/data/", "/metadata/", 1);
    let directory = metadata.rsplit_once('/').unwrap().0;

    let keys: BTreeMap<String, serde::de::IgnoredAny> = serde_json::from_str(VALUES).unwrap();
    let each_key = |path: &str| {
        Value::from_iter(
            keys.keys()
                .map(|key| json!({"objectName": key, "secretPath": path, "secretKey": key})),
        )
        .to_string()
    };
    // Builds one entry for each line of fields, named by its index.
    let numbered = |shared: &str, lines: &[&str]| -> String {
        lines
            .iter()
            .enumerate()
            .map(|(index, line)| format!("- {{objectName: f{index}, {shared}{line}}}\n"))
            .collect()
    };
    let plain = format!("secretPath: {v2}, secretKey: plain");
    vec![
        ("kv2-keys", each_key(&v2)),
        ("kv1-keys", each_key(&format!("{v1}/values"))),
        (
            "whole",
            numbered(
                "secretPath: ",
                &[
                    &v2,
                    &metadata,
                    &format!("{v1}/values"),
                    &format!("{v1}/flat"),
                    &format!("{v1}/nested, secretKey: ''"),
                    &format!("{versions}, encoding: base64"),
                ],
            ),
        ),
        (
            "encodings",
            numbered(
                &format!("secretPath: {v2}, secretKey: "),
                &[
                    "base64, encoding: base64",
                    "padded, encoding: Base64",
                    "wrapped, encoding: base64",
                    "spare-bits, encoding: base64",
                    "empty, encoding: base64",
                    "digits, encoding: base64",
                    "hex, encoding: hex",
                    "digits, encoding: HEX",
                    "empty, encoding: hex",
                    "grüße, encoding: utf-8",
                    "map, encoding: UTF-8",
                    "base64, encoding: ''",
                ],
            ),
        ),
        (
            "modes",
            numbered(
                &format!("{plain}, filePermission: "),
                &[
                    "0400", "0600", "0o640", "0755", "0777", "0001", "384", "400", "0x1a4", "0",
                    "null",
                ],
            ),
        ),
        (
            "names",
            [
                "a/b/c/d",
                "a/b/e",
                "a/f",
                ".hidden",
                "x/.y",
                "two words",
                "dossier/clé 🔑",
                "1",
                "-dash",
                "a..b",
                "'007'",
                "1.10",
                "true",
            ]
            .map(|name| format!("- {{objectName: {name}, {plain}}}\n"))
            .concat(),
        ),
        (
            "paths",
            numbered(
                "secretKey: key, secretPath: ",
                &[
                    versions,
                    &format!("/{versions}"),
                    &format!("v1/{versions}"),
                    &format!("/v1/{versions}"),
                    &format!("'{versions}?version=1'"),
                    &format!("{v1}/nested"),
                    &format!("{v1}/flat"),
                    &format!("{v1}/dossier/clé secrète"),
                    &large,
                ],
            ),
        ),
        (
            "methods",
            numbered(
                "secretPath: ",
                &[
                    &format!("{v2}, method: GET, secretKey: plain"),
                    &format!("{directory}, method: LIST, secretKey: keys"),
                    &format!("{v1}/, method: LIST"),
                    &format!("'{v1}/dossier?list=true', secretKey: keys"),
                    &format!("{metadata}, secretKey: current_version"),
                    &format!("{pki}/cert/ca, secretKey: certificate"),
                ],
            ),
        ),
        (
            "arguments",
            numbered(
                "secretPath: ",
                &[
                    &format!(
                        "{transit}/hash, method: POST, secretKey: sum, secretArgs: {{input: YQ==, format: base64}}"
                    ),
                    &format!("{transit}/hash, method: POST"),
                    &format!(
                        "{transit}/hash/sha2-512, method: PUT, secretKey: sum, secretArgs: {{input: '1234'}}"
                    ),
                    &format!(
                        "{transit}/hmac/k, method: POST, secretKey: batch_results, secretArgs: {{key_version: 1, batch_input: [{{input: YQ==, reference: é<}}, {{input: Yg==}}]}}"
                    ),
                    &format!(
                        "{transit}/hmac/k/sha2-384, method: POST, secretArgs: {{input: YQ==, unknown: true}}"
                    ),
                    &format!("{versions}, secretKey: key, secretArgs: {{version: 1}}"),
                ],
            ),
        ),
        (
            "yaml",
            format!(
                "# A comment\r\n---\r\n- &first\r\n  objectName: \"one\"\r\n  secretPath: >-\r\n    {v2}\r\n  secretKey: 1 # A number\r\n  unknown: field\r\n\
             - <<: *first\r\n  objectName: two\r\n  secretKey: true\r\n"
            ),
        ),
    ]
}
