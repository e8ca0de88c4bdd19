//! Resource limits for small pods that expand to a large amount of work. Anyone who can create a
//! pod can send one to the webhook.

use std::fmt::Display;

use k8s_openapi::api::core::v1::{Pod, Volume};
use keymount_api::DEFAULT_DRIVER_NAME;
use serde_json::{Value, json};

use super::references::{SourceKind, SourceObjects, scan_container};
use super::{InjectionRequest, InstalledInjectors, PodMutation, build_pod_info};
use crate::{Error, PodInfo, VaultConfig};

fn build_array(length: usize, build_item: impl Fn(usize) -> Value) -> Value {
    (0..length).map(build_item).collect()
}

fn build_agent_annotation(name: impl Display, value: impl ToString) -> (String, String) {
    (format!("vault.hashicorp.com/{name}"), value.to_string())
}

/// Returns one ConfigMap `name`, which has `value` under the key `A`.
fn build_sources(name: &str, value: String) -> SourceObjects {
    SourceObjects::from([(
        (SourceKind::ConfigMap, name.into()),
        [("A".into(), value)].into(),
    )])
}

/// Returns the volumes that the webhook adds to `pod`.
fn mutate_pod(
    pod: &Pod,
    sources: &SourceObjects,
    warnings: &mut Vec<String>,
) -> Result<Vec<Volume>, Error> {
    let request = InjectionRequest::from_pod(
        pod,
        DEFAULT_DRIVER_NAME,
        InstalledInjectors::default(),
        true,
    )
    .unwrap();
    let config = VaultConfig::default().or_unrestricted();
    let mutation = PodMutation::from_request(
        pod,
        &request,
        sources,
        DEFAULT_DRIVER_NAME,
        &config,
        warnings,
    )?;
    Ok(mutation.added_volumes)
}

/// Returns the warnings for an opted-in pod. The ConfigMap `big` has a 60 kB template in key `A`.
fn admit_pod(
    annotations: impl IntoIterator<Item = (String, String)>,
    spec: Value,
) -> Result<Vec<String>, Error> {
    let mut pod: Pod =
        serde_json::from_value(json!({"metadata": {"name": "a"}, "spec": spec})).unwrap();
    let opt_in = ("keymount.dev/inject".into(), "true".into());
    pod.metadata.annotations = Some(annotations.into_iter().chain([opt_in]).collect());
    let template = format!("{{{{ secret \"a\" }}}}{}", "x".repeat(60_000));
    let mut warnings = Vec::new();
    mutate_pod(&pod, &build_sources("big", template), &mut warnings)?;
    Ok(warnings)
}

#[test]
fn variable_expansion_size_is_limited() {
    let build_env_from = |count| {
        build_array(
            count,
            |index| json!({"prefix": format!("P{index}"), "configMapRef": {"name": "big"}}),
        )
    };
    let build_variable = |index| {
        let selector = json!({"name": "big", "key": "A"});
        json!({"name": format!("V{index}"), "valueFrom": {"configMapKeyRef": selector}})
    };
    let build_container =
        |index| json!({"name": format!("c{index}"), "envFrom": build_env_from(130)});
    for (containers, expected_limit) in [
        (
            json!([{"name": "a", "envFrom": build_env_from(200)}]),
            "8 MiB",
        ),
        (
            json!([{"name": "a", "env": build_array(200, build_variable)}]),
            "8 MiB",
        ),
        (
            json!([{"name": "a", "envFrom": build_env_from(1), "args": ["$(P0A)".repeat(200)]}]),
            "8 MiB",
        ),
        (build_array(5, build_container), "32 MiB"),
    ] {
        let message = admit_pod([], json!({"containers": containers}))
            .unwrap_err()
            .to_string();
        assert!(
            message.ends_with(&format!("expand to more than {expected_limit}")),
            "{message}"
        );
    }
}

#[test]
fn expansion_stops_at_last_closing_parenthesis() {
    let container = json!({
        "name": "a",
        "env": [{"name": "P", "value": "p"}],
        "args": ["${vault:$(P)#k}$($($(", "${vault:$()#$(P)}"],
    });
    let container = serde_json::from_value(container).unwrap();
    let scan = scan_container(&container, &SourceObjects::new(), &PodInfo::default()).unwrap();
    assert_eq!(
        Vec::from_iter(scan.container_references.references),
        ["vault:$()#p", "vault:p#k"]
    );
}

#[test]
fn patch_size_is_limited() {
    let build_secret =
        |index| build_agent_annotation(format!("agent-inject-secret-{index}"), "kv/a");
    let build_spec = |count| json!({"containers": build_array(count, |index| json!({"name": format!("c{index}")}))});
    let long_value = "a".repeat(100_000);

    let directories = (0..50).flat_map(|index| {
        let path =
            build_agent_annotation(format!("secret-volume-path-{index}"), format!("/{index}"));
        [build_secret(index), path]
    });
    let many_volumes = admit_pod(
        directories.chain([build_agent_annotation("log-level", &long_value)]),
        build_spec(1),
    );

    let many_mounts = admit_pod(
        [
            build_secret(0),
            build_agent_annotation("secret-volume-path", &long_value),
        ],
        build_spec(50),
    );

    let template_files = (0..100)
        .map(|index| build_agent_annotation(format!("agent-inject-template-file-{index}"), "/t/A"));
    let many_templates = admit_pod(
        template_files.chain([build_agent_annotation("agent-copy-volume-mounts", "a")]),
        json!({
            "containers": [{"name": "a", "volumeMounts": [{"name": "t", "mountPath": "/t"}]}],
            "volumes": [{"name": "t", "configMap": {"name": "big"}}],
        }),
    );

    for result in [many_volumes, many_mounts, many_templates] {
        assert!(result.unwrap_err().to_string().contains("more than 4 MiB"));
    }

    let paths = format!("{},", &long_value[..2000]).repeat(100);
    let error = admit_pod([("keymount.dev/env-from".into(), paths)], build_spec(50)).unwrap_err();
    assert!(error.to_string().contains("too many env-from paths"));
}

#[test]
fn warnings_and_long_names_are_truncated() {
    let annotations = (0..150)
        .map(|index| build_agent_annotation(index, "x"))
        .chain([build_agent_annotation("agent-inject", "true")]);
    let warnings = admit_pod(annotations, json!({"containers": []})).unwrap();
    assert_eq!(warnings.len(), 100);

    let long_name = "a".repeat(1000);
    let pod = json!({
        "metadata": {"name": long_name},
        "spec": {"serviceAccountName": long_name, "containers": []},
    });
    let pod_info = build_pod_info(&serde_json::from_value(pod).unwrap());
    assert_eq!(pod_info.name.unwrap().len(), 253);
    assert_eq!(pod_info.service_account.len(), 253);
}

#[test]
fn delimited_variable_is_declared_on_first_invocation() {
    let annotations = json!({"keymount.dev/inject": "true", "keymount.dev/env-from": "kv/a"});
    let container =
        json!({"name": "a", "args": ["$(A)"], "envFrom": [{"configMapRef": {"name": "a"}}]});
    let pod =
        json!({"metadata": {"annotations": annotations}, "spec": {"containers": [container]}});
    let pod: Pod = serde_json::from_value(pod).unwrap();
    let sources = build_sources("a", "vault:kv/b#c".into());
    let volumes = mutate_pod(&pod, &sources, &mut Vec::new()).unwrap();
    assert!(json!(volumes).to_string().contains(r#"\"own\":[\"A\"]"#));
}
