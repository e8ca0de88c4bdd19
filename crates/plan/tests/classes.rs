//! Parsing of SecretProviderClasses into Plans, without a cluster.

use std::collections::BTreeMap;
use std::time::Duration;

use clap::Parser;
use keymount_api::ClassSpec;
use keymount_plan::{
    Error, OutputPresence, OutputSource, Plan, PlanOutput, PodInfo, VaultConfig, from_class,
};
use keymount_vault::{PemSource, VaultRequest};

#[derive(Parser)]
struct ServerFlags {
    #[command(flatten)]
    config: VaultConfig,
}

type KeyValuePairs<'a> = &'a [(&'a str, &'a str)];

struct ParseResult {
    plan: Result<Plan, Error>,
    warnings: Vec<String>,
}

const VALID_ENTRY: &str = "- {objectName: a, secretPath: kv/a}";

fn build_map(pairs: KeyValuePairs) -> BTreeMap<String, String> {
    pairs
        .iter()
        .map(|(key, value)| (key.to_string(), value.to_string()))
        .collect()
}

/// Parses a valid class with additional admin `flags`, `parameters` and volume `attributes`.
fn parse_class(
    flags: &[&str],
    parameters: KeyValuePairs,
    attributes: KeyValuePairs,
) -> ParseResult {
    let arguments = [&["keymount", "--vault-address=https://vault.test"], flags].concat();
    let config = ServerFlags::parse_from(arguments).config;
    let parameters =
        build_map(&[&[("roleName", "app"), ("objects", VALID_ENTRY)], parameters].concat());
    let spec = ClassSpec {
        provider: "vault".into(),
        parameters,
        ..Default::default()
    };
    let pod = PodInfo {
        namespace: "shop".into(),
        name: Some("db-2".into()),
        service_account: "app".into(),
        host_ip: None,
    };
    let mut warnings = Vec::new();
    let plan = from_class(&spec, &build_map(attributes), &pod, &config, &mut warnings);
    ParseResult { plan, warnings }
}

fn parse_objects(objects: &str) -> Result<Plan, Error> {
    parse_class(&[], &[("objects", objects)], &[]).plan
}

fn parse_requests(objects: &str) -> Vec<VaultRequest> {
    let extract_request = |output: PlanOutput| match output.source {
        OutputSource::Response { request, .. } => request,
        _ => panic!("the entry has no secretPath"),
    };
    parse_objects(objects)
        .unwrap()
        .outputs
        .into_iter()
        .map(extract_request)
        .collect()
}

#[track_caller]
fn assert_error_contains(result: Result<Plan, Error>, expected: &str) {
    let Err(error) = result else {
        panic!("expected an error that contains {expected:?}")
    };
    assert!(
        error.to_string().contains(expected),
        "{expected:?} is not in: {error}"
    );
}

#[test]
fn equivalent_yaml_gives_same_plan() {
    let canonical = "- objectName: a\n  secretPath: kv/a\n  secretKey: k\n  filePermission: 0600\n";
    let expected = parse_objects(canonical).unwrap();
    for variant in [
        canonical.replace('\n', "\r\n"),
        format!("\u{feff}{canonical}"),
        format!("\u{feff}# note\r\n---\r\n{canonical}\n\n"),
        format!("  {}", canonical.replace('\n', " \t\n  ")),
        canonical.replace("0600", "'0600'"),
        canonical.replace("0600", "0o600"),
        canonical.replace("0600", "384"),
        canonical.replace("kv/a", "' /v1/kv//a/ '"),
        canonical.replace("kv/a", "kv/a\u{a0}"),
        format!("{canonical}  method: get\n  encoding: UTF-8\n  secretArgs:\n-\n"),
        r#"[{"objectName": "a", "secretPath": "kv/a", "secretKey": "k", "filePermission": 384}]"#
            .into(),
        "- <<: {secretPath: kv/a, filePermission: 0600}\n  objectName: a\n  secretKey: k".into(),
    ] {
        assert_eq!(
            parse_objects(&variant).as_ref(),
            Ok(&expected),
            "{variant:?}"
        );
    }
}

#[test]
fn scalars_keep_their_source_text() {
    for scalar in ["007", "no", "1e3", "1.10", "true", "2024-01-01"] {
        let unquoted = format!("- {{objectName: {scalar}, secretPath: p, secretKey: {scalar}}}");
        let quoted = format!("- {{objectName: '{scalar}', secretPath: p, secretKey: '{scalar}'}}");
        assert_eq!(parse_objects(&unquoted), parse_objects(&quoted));

        let plan = parse_objects(&format!("- {{objectName: {scalar}, secretPath: p}}")).unwrap();
        assert_eq!(plan.outputs[0].display_name(), scalar);
    }

    let requests = parse_requests(
        "- {objectName: a, secretPath: p, \
         secretArgs: {n: 1, country: no, on: true, cn: '{pod.name}.{pod.namespace}'}}",
    );
    assert_eq!(requests.len(), 1);
    assert_eq!(
        requests[0].body.as_deref(),
        Some(r#"{"cn":"db-2.shop","country":"no","n":1,"on":true}"#)
    );
}

#[test]
fn file_mode_without_leading_zero_warns() {
    for (value, expected_mode, expects_warning) in [
        ("644", 0o644, true),
        ("440", 0o670, true),
        ("420", 0o644, false),
        ("0", 0o644, false),
    ] {
        let objects = VALID_ENTRY.replace('}', &format!(", filePermission: {value}}}"));
        let result = parse_class(&[], &[("objects", &objects)], &[]);
        assert_eq!(
            result.plan.unwrap().outputs[0].mode,
            expected_mode,
            "{value}"
        );
        assert_eq!(!result.warnings.is_empty(), expects_warning, "{value}");
    }
}

#[test]
fn entry_without_arguments_reuses_previous_request_body() {
    let requests = parse_requests(
        "
- {objectName: a, secretPath: pki/issue/r, method: POST, secretArgs: {cn: one}}
- {objectName: b, secretPath: /v1/pki/issue/r, method: PUT}
- {objectName: c, secretPath: pki/issue/r, method: POST, secretArgs: {cn: two}}
- {objectName: d, secretPath: pki/issue/r, method: POST}
- {objectName: e, secretPath: pki/issue/r}",
    );
    assert_eq!(requests.len(), 5);
    assert_eq!(requests[0], requests[1]);
    assert_eq!(requests[2], requests[3]);
    assert_ne!(requests[0], requests[2]);
    assert_eq!(requests[4].body, None);
}

#[test]
fn invalid_entry_error_names_index_and_field() {
    for (objects, expected) in [
        ("# nothing", "objects: must have from 1"),
        ("objectName: a", "not a YAML list"),
        ("- {secretPath: p}", "objects[0].objectName: is required"),
        (
            "- {objectName: a}",
            "objects[0].secretPath (a): is required",
        ),
        (
            "- {objectName: a, secretPath: kv/../sys}",
            "no `..` segment",
        ),
        (
            "- {objectName: a, secretPath: 'p/{pod.nmae}'}",
            "{pod.nmae} is unknown",
        ),
        (
            "- {objectName: a, secretPath: p, method: FETCH}",
            "objects[0].method (a)",
        ),
        (
            "- {objectName: a, secretPath: p, secretKey: k, encoding: rot13}",
            "must be utf-8, base64 or hex",
        ),
        (
            "- {objectName: a, secretPath: p, secretKey: k, format: json}",
            "with no secretKey",
        ),
        (
            "- {objectName: a, secretPath: p, filePermission: 04755}",
            "not a mode",
        ),
        (
            "- {objectName: a, secretPath: p, template: x}",
            "cannot be set with template",
        ),
        (
            "- {objectName: a, template: '{{ plugin \"sh\" }}'}",
            "plugin",
        ),
        (
            "- {objectName: a, secretPath: p}\n- {objectName: a/b, secretPath: p}",
            "both file and directory",
        ),
    ] {
        assert_error_contains(parse_objects(objects), expected);
    }
}

#[test]
fn oversized_objects_are_rejected() {
    let nested_aliases: String = (1..10)
        .map(|level| {
            let aliases = format!("*l{},", level - 1).repeat(9);
            format!("    l{level}: &l{level} [{aliases}]\n")
        })
        .collect();
    let nested_lists = format!("{}{}", "[".repeat(5000), "]".repeat(5000));
    for objects in [
        format!("- objectName: a\n  secretPath: p\n  secretArgs:\n    l0: &l0 x\n{nested_aliases}"),
        format!("- {{objectName: a, secretPath: p, secretArgs: {{a: {nested_lists}}}}}"),
        format!("{VALID_ENTRY}\n#{}", "x".repeat(600_000)),
    ] {
        assert_eq!(parse_objects(&objects).unwrap_err().field, "objects");
    }
}

#[test]
fn random_input_does_not_panic() {
    let mut rng = fastrand::Rng::with_seed(5);
    let tokens = [
        "- ",
        "objectName: ",
        "secretPath: ",
        "filePermission: ",
        "secretArgs: ",
        "\n",
        "\n  ",
        "{",
        "}",
        "{pod.",
        "é",
        "0",
        "?",
        "'",
        "&a ",
        "*a",
        "a",
    ];
    let mut valid_count = 0;
    for _ in 0..3000 {
        let suffix: String = (0..rng.usize(..8))
            .map(|_| tokens[rng.usize(..tokens.len())])
            .collect();
        if parse_objects(&format!("- objectName: a\n  secretPath: p{suffix}")).is_ok() {
            valid_count += 1;
        }
    }
    assert!((100..2900).contains(&valid_count));
}

#[test]
fn class_parameters_override_admin_defaults() {
    let flags = [
        "--vault-auth-mount=east",
        "--vault-namespace=ops",
        "--vault-tls-dir=/tls",
        "--refresh-interval=9s",
    ];
    let defaults = parse_class(&flags, &[], &[]).plan.unwrap();
    assert_eq!(defaults.login.mount, "east");
    assert_eq!(defaults.login.endpoint.namespace.as_deref(), Some("ops"));
    assert_eq!(defaults.login.audiences, ["vault", ""]);
    assert_eq!(
        defaults.refresh_policy.poll_interval,
        Duration::from_secs(9)
    );

    let overrides = [
        ("vaultKubernetesMountPath", "/west/"),
        ("vaultNamespace", "a/b"),
        ("vaultCACertPath", "/tls/ca.crt"),
        ("vaultCADirectory", "/ignored"),
    ];
    let login = parse_class(&flags, &overrides, &[]).plan.unwrap().login;
    assert_eq!(login.mount, "west");
    assert_eq!(
        login.endpoint.tls.ca,
        Some(PemSource::File("/tls/ca.crt".into()))
    );

    for (parameters, expected) in [
        (
            &[
                ("vaultAuthMountPath", "a"),
                ("vaultKubernetesMountPath", "b"),
            ][..],
            "keep one",
        ),
        (&[("vaultAuthMountPath", "../sys")], "no `..` segment"),
        (&[("vaultNamespace", "a\r\nX: y")], "must be ASCII"),
        (
            &[("vaultCACertPath", "/tls2/ca.crt")],
            "vault.tlsMounts[0].mountPath=/tls2",
        ),
        (&[("vaultTLSServerName", "0x7f.1")], "must be a DNS name"),
        (
            &[("vaultAddress", "http://vault.test")],
            "vault.addressAliases={http://vault.test}",
        ),
        (
            &[("vaultAddress", "unix:///var/run/vault/agent.sock")],
            "vault.addressAliases={unix:///var/run/vault/agent.sock}",
        ),
        (
            &[("vaultAddress", "https://vault.test/other")],
            "not an address that the admin allows",
        ),
        (&[("refreshInterval", "0s")], "from 1s to 365d"),
        (&[("roleName", " ")], "roleName: is required"),
    ] {
        assert_error_contains(parse_class(&flags, parameters, &[]).plan, expected);
    }
}

#[test]
fn volume_attributes_override_objects_but_not_login() {
    let attributes = [
        ("objects", "- {objectName: b, secretPath: p}"),
        ("roleName", "app"),
    ];
    let plan = parse_class(&[], &[], &attributes).plan.unwrap();
    assert_eq!(plan.outputs[0].display_name(), "b");

    let plan = parse_class(&[], &[("roleName", "")], &[("roleName", "own")])
        .plan
        .unwrap();
    assert_eq!(plan.login.role, "own");

    for attribute in [("roleName", "admin"), ("vaultNamespace", "root")] {
        assert_error_contains(parse_class(&[], &[], &[attribute]).plan, "cannot override");
    }
}

#[test]
fn unknown_parameter_warning_suggests_closest_name() {
    for (misspelled, expected) in [
        ("rolename", "roleName"),
        ("vaultAddr", "vaultAddress"),
        ("vaultSkipVerify", "vaultSkipTLSVerify"),
        ("namespace", "vaultNamespace"),
    ] {
        let warnings = parse_class(&[], &[(misspelled, "x")], &[]).warnings;
        assert!(
            warnings[0].ends_with(&format!("did you mean {expected:?}?")),
            "{warnings:?}"
        );
    }
}

#[test]
fn updated_plan_retains_removed_outputs() {
    use OutputPresence::{Removed, Required};

    let previous =
        parse_objects("- {objectName: a, secretPath: old}\n- {objectName: b, secretPath: old}")
            .unwrap();
    let mut plan = parse_objects("- {objectName: a, secretPath: new}").unwrap();
    plan.retain_removed_outputs(&previous);
    let outputs: Vec<_> = plan
        .outputs
        .iter()
        .map(|output| (output.display_name(), output.presence))
        .collect();
    assert_eq!(outputs, [("a", Required), ("b", Removed)]);

    let parse_directories = |paths: &[&str]| {
        let objects: String = paths
            .iter()
            .map(|path| format!("- {{format: files, secretPath: {path}}}\n"))
            .collect();
        parse_objects(&objects).unwrap()
    };
    for (paths, expected) in [
        (&["a"][..], [Required, Removed]),
        (&["a", "c"], [Required, Required]),
    ] {
        let mut plan = parse_directories(paths);
        plan.retain_removed_outputs(&parse_directories(&["a", "b"]));
        let presences: Vec<_> = plan.outputs.iter().map(|output| output.presence).collect();
        assert_eq!(presences, expected);
    }
}

#[test]
fn repeated_entries_cannot_exceed_size_limit() {
    let long_value = "x".repeat(60_000);
    for (first_entry, repeated_entry, expected) in [
        (
            format!("secretPath: a, secretArgs: {{b: {long_value}}}"),
            "secretPath: a",
            "more than 8 MiB",
        ),
        (
            format!("template: &t {long_value}"),
            "template: *t",
            "budget",
        ),
        (
            format!("secretPath: a, secretKey: &k {long_value}"),
            "secretPath: a, secretKey: *k",
            "budget",
        ),
    ] {
        let repetitions: String = (0..200)
            .map(|index| format!("- {{objectName: f{index}, {repeated_entry}}}\n"))
            .collect();
        let objects = format!("- {{objectName: a, {first_entry}}}\n{repetitions}");
        assert_error_contains(parse_objects(&objects), expected);
    }
}
