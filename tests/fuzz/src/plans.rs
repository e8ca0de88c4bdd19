//! Properties of the three ways to declare a Plan.

use std::collections::BTreeMap;
use std::path::{Component, Path};
use std::sync::LazyLock;

use k8s_openapi::api::core::v1::Pod;
use keymount_api::{ClassSpec, DEFAULT_DRIVER_NAME};
use keymount_env as environment;
use keymount_env::{ResolvedValues, TextSegment};
use keymount_plan as plan;
use keymount_plan::inject;
use keymount_plan::inject::references::{SourceKind, SourceObjects};
use keymount_plan::inject::{InjectionRequest, InstalledInjectors, PodMutation};
use keymount_plan::{OutputSource, Plan, PodInfo, VaultConfig, VaultReference, injected_volume};
use keymount_vault::{AddressAllowlist, VaultRequest};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::CANARY;

pub(crate) static VAULT_CONFIG: LazyLock<VaultConfig> = LazyLock::new(|| {
    VaultConfig::from_arguments(&["--vault-address=https://vault.test".into()]).unwrap()
});

pub(crate) fn build_pod_info() -> PodInfo {
    PodInfo {
        namespace: "shop".into(),
        name: Some("db-0".into()),
        service_account: "app".into(),
        host_ip: None,
    }
}

fn assert_no_path_traversal(request: &VaultRequest) {
    let is_plain =
        |element: &str| !matches!(element, "" | "." | "..") && !element.contains(char::is_control);
    assert!(request.path.split('/').all(is_plain), "{request:?}");
    assert!(
        request
            .body
            .iter()
            .all(|body| keymount_common::json::Json::parse(body.as_bytes()).is_ok()),
        "{request:?}"
    );
}

/// Asserts that `plan` uses only the allowed Vault, writes only inside its volume, and round-trips
/// through the node's state.
fn assert_plan_invariants(plan: &Plan) {
    let endpoint = &plan.login.endpoint;
    assert!(
        VAULT_CONFIG.allows_url(endpoint.address.url())
            && !endpoint.tls.skip_verify
            && endpoint.tls.proxy.is_none()
    );
    for output in &plan.outputs {
        let name = output.name.as_ref().map_or_default(|name| name.as_str());
        let is_inside = Path::new(name)
            .components()
            .all(|part| matches!(part, Component::Normal(_)));
        assert!(
            is_inside && !name.starts_with("..") && output.mode <= 0o777,
            "{output:?}"
        );
        if let OutputSource::Response { request, .. } = &output.source {
            assert_no_path_traversal(request);
        }
    }
    assert_eq!(
        &serde_json::from_str::<Plan>(&json!(plan).to_string()).unwrap(),
        plan
    );
}

/// `keymount-env` resolves each accepted reference, and preserves the text around it.
pub(crate) fn check_references(value: &str) {
    let (segments, mut values, mut expected) = (
        environment::split_variable_value(value.as_bytes()),
        ResolvedValues::default(),
        vec![],
    );
    for segment in &segments {
        match *segment {
            TextSegment::Literal(text) => expected.extend(text),
            TextSegment::Reference(text) => {
                let Ok(reference) =
                    VaultReference::parse(str::from_utf8(text).unwrap(), &build_pod_info())
                else {
                    return;
                };
                assert_no_path_traversal(&reference.request);
                values.references.insert(text, Some(b"${vault:a#b}"));
                expected.extend(b"${vault:a#b}");
            }
        }
    }
    assert_eq!(
        ResolvedValues::decode(&values.encode())
            .unwrap()
            .substitute_references(&segments),
        Ok(Some(expected))
    );
}

/// Builds a pod from lines of a letter, which selects the field, and `NAME=VALUE`. Most random
/// inputs then produce a valid pod.
fn build_pod(lines: &str) -> (Value, SourceObjects) {
    let (mut annotations, mut map) = (BTreeMap::new(), BTreeMap::new());
    let mut secret = BTreeMap::from([("PASSWORD".to_owned(), CANARY.clone())]);
    let (mut env, mut args, mut probe) = (Vec::new(), Vec::new(), Vec::new());
    for (name, value) in lines.lines().filter_map(|line| line.split_once('=')) {
        match name.split_at_checked(1).unwrap_or_default() {
            ("K", name) => {
                annotations.insert(format!("keymount.dev/{name}"), value);
            }
            ("A", name) => {
                annotations.insert(format!("vault.hashicorp.com/{name}"), value);
            }
            ("B", name) => {
                annotations.insert(format!("vault.security.banzaicloud.io/{name}"), value);
            }
            ("M", name) => {
                map.insert(name.to_owned(), value.to_owned());
            }
            ("S", name) => {
                secret.insert(
                    name.to_owned(),
                    if value.is_empty() { &CANARY } else { value }.to_owned(),
                );
            }
            ("E", name) => env.push(json!({"name": name, "value": value})),
            ("W", _) => args.push(value),
            _ => probe.push(value),
        }
    }
    let container = json!({
        "name": "main", "command": ["run"], "args": args, "env": env, "livenessProbe": {"exec": {"command": probe}},
        "envFrom": [{"configMapRef": {"name": "a"}}, {"secretRef": {"name": "a"}}],
        "volumeMounts": [{"name": "map", "mountPath": "/map"}],
    });
    let spec = json!({"containers": [container], "volumes": [{"name": "map", "configMap": {"name": "a"}}]});
    let pod = json!({"metadata": {"name": "db-0", "namespace": "shop", "annotations": annotations}, "spec": spec});
    (
        pod,
        [
            ((SourceKind::ConfigMap, "a".into()), map),
            ((SourceKind::Secret, "a".into()), secret),
        ]
        .into(),
    )
}

fn admit_pod(object: &Value, sources: &SourceObjects) -> Result<Value, plan::Error> {
    let (pod, mut warnings) = (Pod::deserialize(object).unwrap(), Vec::new());
    let request = InjectionRequest::from_pod(
        &pod,
        DEFAULT_DRIVER_NAME,
        InstalledInjectors::default(),
        false,
    )?;
    let mutation = PodMutation::from_request(
        &pod,
        &request,
        sources,
        DEFAULT_DRIVER_NAME,
        &VAULT_CONFIG,
        &mut warnings,
    )?;
    assert!(!warnings.concat().contains(&*CANARY));
    for csi in mutation.added_volumes.iter().flat_map(|volume| &volume.csi) {
        let attributes = csi.volume_attributes.as_ref().unwrap();
        if injected_volume::parse_volume_kind(attributes, csi.read_only == Some(true)).unwrap()
            == injected_volume::VolumeKind::Injected
        {
            assert_plan_invariants(
                &plan::from_injected(
                    attributes,
                    None,
                    &inject::build_pod_info(&pod),
                    &VAULT_CONFIG,
                    &mut warnings,
                )
                .unwrap(),
            );
        }
    }
    let (patch, mut patched) = (
        json!(mutation.into_patch(&BTreeMap::new())?),
        object.clone(),
    );
    json_patch::patch(
        &mut patched,
        &json_patch::Patch::deserialize(patch).unwrap(),
    )
    .unwrap();
    Ok(patched)
}

/// The patch applies, reveals no secret, produces volumes that the node accepts, and is idempotent.
pub(crate) fn check_annotations(lines: &str) {
    let (pod, sources) = build_pod(lines);
    let admitted = admit_pod(&pod, &sources);
    assert!(!format!("{admitted:?}").contains(&*CANARY), "{admitted:?}");
    if let Ok(admitted) = admitted {
        assert_eq!(admit_pod(&admitted, &sources), Ok(admitted));
    }
}

pub(crate) fn check_objects(yaml: &str) {
    let parameters = [
        ("roleName".into(), "app".into()),
        ("objects".into(), yaml.into()),
    ]
    .into();
    let class = ClassSpec {
        provider: "vault".into(),
        parameters,
        ..Default::default()
    };
    if let Ok(plan) = plan::from_class(
        &class,
        &BTreeMap::new(),
        &build_pod_info(),
        &VAULT_CONFIG,
        &mut Vec::new(),
    ) {
        assert_plan_invariants(&plan);
    }
}
