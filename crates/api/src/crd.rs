//! Generates the CustomResourceDefinitions from the Rust types.

use k8s_openapi::Resource;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::{Value, json};

use crate::application::Application;
use crate::pod_status::PodStatus;
use crate::project::AppProject;
use crate::secret_provider_class::SecretProviderClass;

/// Generates the CRDs of the Secrets Store CSI Driver, which are installed only where absent.
pub fn generate_upstream_crds() -> [Value; 2] {
    [
        generate_upstream_crd::<SecretProviderClass>(),
        generate_upstream_crd::<PodStatus>(),
    ]
}

/// Generates the CRDs of the `keymount.dev` group.
pub fn generate_keymount_crds() -> [Value; 2] {
    [
        generate_application_crd(),
        generate_single_version_crd::<AppProject>(),
    ]
}

fn generate_upstream_crd<K: Resource + JsonSchema>() -> Value {
    let mut schema = generate_schema::<K>();
    // Exported classes often have an empty `status`, which kubectl would report as unknown.
    if schema["properties"]["status"].is_null() {
        schema["properties"]["status"] = json!({"type": "object"});
    }
    let schema = json!({"openAPIV3Schema": schema});
    build_crd::<K>(json!([
        {"name": "v1", "served": true, "storage": true, "schema": schema},
        {"name": "v1alpha1", "served": true, "storage": false, "deprecated": true, "schema": schema},
    ]))
}

fn generate_single_version_crd<K: Resource + JsonSchema>() -> Value {
    let schema = json!({"openAPIV3Schema": generate_schema::<K>()});
    build_crd::<K>(json!([{"name": K::VERSION, "served": true, "storage": true, "schema": schema}]))
}

fn generate_application_crd() -> Value {
    let mut crd = generate_single_version_crd::<Application>();
    crd["spec"]["names"]["shortNames"] = json!(["app", "apps"]);
    let version = &mut crd["spec"]["versions"][0];
    version["subresources"] = json!({"status": {}});
    // The status has one writer, so the API server need not track the owner of each of its fields.
    let status_schema = &mut version["schema"]["openAPIV3Schema"]["properties"]["status"];
    status_schema["x-kubernetes-map-type"] = "atomic".into();
    version["additionalPrinterColumns"] = json!([
        {"name": "Sync Status", "type": "string", "jsonPath": ".status.sync.status"},
        {"name": "Health Status", "type": "string", "jsonPath": ".status.health.status"},
        {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
        {"name": "Revision", "type": "string", "jsonPath": ".status.sync.revision", "priority": 1},
        {"name": "Project", "type": "string", "jsonPath": ".spec.project", "priority": 1},
        {
            "name": "Message",
            "type": "string",
            "jsonPath": ".status.conditions[?(@.type==\"Ready\")].message",
            "priority": 1,
        },
    ]);
    crd
}

fn generate_schema<K: JsonSchema>() -> Value {
    let mut settings =
        SchemaSettings::openapi3().with_transform(RecursiveTransform(adapt_schema_to_kubernetes));
    settings.inline_subschemas = true;
    settings.meta_schema = None;
    settings
        .into_generator()
        .into_root_schema_for::<K>()
        .to_value()
}

fn adapt_schema_to_kubernetes(schema: &mut Schema) {
    // The API server would add defaults to users' objects, which GitOps tools report as drift.
    schema.remove("default");
    schema.remove("title");
    // The API server warns about unknown formats.
    let format = schema.get("format").and_then(Value::as_str);
    if format.is_some_and(|format| format.starts_with("uint")) {
        schema.remove("format");
    }
    // The API server must not prune an unknown field, so that the controller can reject it by name.
    if schema.get("additionalProperties") == Some(&Value::Bool(false)) {
        schema.remove("additionalProperties");
        schema.insert("x-kubernetes-preserve-unknown-fields".into(), true.into());
    }
}

fn build_crd<K: Resource>(versions: Value) -> Value {
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": format!("{}.{}", K::URL_PATH_SEGMENT, K::GROUP),
            "annotations": {
                "helm.sh/resource-policy": "keep",
                "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
            },
        },
        "spec": {
            "group": K::GROUP,
            "scope": "Namespaced",
            "names": {"kind": K::KIND, "plural": K::URL_PATH_SEGMENT},
            "versions": versions,
        },
    })
}
