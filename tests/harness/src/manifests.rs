//! Builders for minimal Kubernetes manifests.

use serde_json::{Value, json};

use crate::git_server::GitRepository;
use crate::json_value::merge_json;
use crate::lab::SYSTEM_NAMESPACE;

/// The `destination.server` of the cluster that the controller runs in.
pub const IN_CLUSTER_SERVER: &str = "https://kubernetes.default.svc";
/// The API path of CustomResourceDefinitions.
pub const CRD_API_PATH: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

/// Chainable edits of a manifest.
pub trait ManifestExt {
    /// Merges `patch` in, with [`merge_json`].
    fn with_patch(self, patch: Value) -> Value;
    /// Sets the annotation `argocd.argoproj.io/<key>`.
    fn with_argo_annotation(self, key: &str, value: &str) -> Value;
    /// Sets `metadata.namespace`.
    fn with_namespace(self, namespace: &str) -> Value;
}

impl ManifestExt for Value {
    fn with_patch(self, patch: Value) -> Value {
        merge_json(self, patch)
    }

    fn with_argo_annotation(self, key: &str, value: &str) -> Value {
        self.with_patch(
            json!({"metadata": {"annotations": {format!("argocd.argoproj.io/{key}"): value}}}),
        )
    }

    fn with_namespace(self, namespace: &str) -> Value {
        self.with_patch(json!({"metadata": {"namespace": namespace}}))
    }
}

/// Formats `objects` as one multi-document YAML file.
pub fn join_documents(objects: &[Value]) -> String {
    objects
        .iter()
        .map(|object| format!("---\n{object}\n"))
        .collect()
}

/// Builds an object of any kind, and merges `fields` into it.
pub fn build_object(api_version: &str, kind: &str, name: &str, fields: Value) -> Value {
    merge_json(
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}}),
        fields,
    )
}

/// Builds a ConfigMap with the single key `value`.
pub fn build_config_map(name: &str, value: &str) -> Value {
    build_object("v1", "ConfigMap", name, json!({"data": {"value": value}}))
}

/// Builds an opaque Secret.
pub fn build_secret(name: &str, string_data: Value) -> Value {
    build_object("v1", "Secret", name, json!({"stringData": string_data}))
}

/// Builds a Namespace.
pub fn build_namespace(name: &str) -> Value {
    build_object("v1", "Namespace", name, json!({}))
}

fn build_pod_template(name: &str, script: &str) -> Value {
    let container =
        json!({"name": "main", "image": "lab.test/busybox:1", "command": ["sh", "-c", script]});
    json!({
        "metadata": {"labels": {"app": name}},
        "spec": {"terminationGracePeriodSeconds": 0, "containers": [container]},
    })
}

/// Builds a Deployment, StatefulSet or DaemonSet whose pods sleep.
pub fn build_workload(kind: &str, name: &str) -> Value {
    let spec = json!({
        "selector": {"matchLabels": {"app": name}},
        "template": build_pod_template(name, "sleep 9999"),
    });
    build_object("apps/v1", kind, name, json!({"spec": spec}))
}

/// Builds a Deployment whose pods sleep.
pub fn build_deployment(name: &str, replicas: usize) -> Value {
    build_workload("Deployment", name).with_patch(json!({"spec": {"replicas": replicas}}))
}

/// Builds a Job that runs the shell `script` once, without retries.
pub fn build_job(name: &str, script: &str) -> Value {
    let template =
        build_pod_template(name, script).with_patch(json!({"spec": {"restartPolicy": "Never"}}));
    build_object(
        "batch/v1",
        "Job",
        name,
        json!({"spec": {"backoffLimit": 0, "template": template}}),
    )
}

/// Builds a PersistentVolumeClaim. It never binds, so it is excluded from health checks.
pub fn build_pvc(name: &str) -> Value {
    let spec = json!({
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": "none",
        "resources": {"requests": {"storage": "1Mi"}},
    });
    build_object("v1", "PersistentVolumeClaim", name, json!({"spec": spec}))
        .with_argo_annotation("ignore-healthcheck", "true")
}

/// Builds a LoadBalancer Service that is Progressing, and so blocks its sync wave, until
/// `GitOpsFixture::mark_service_healthy` assigns it an address.
pub fn build_pending_service(name: &str) -> Value {
    let spec = json!({
        "type": "LoadBalancer",
        "allocateLoadBalancerNodePorts": false,
        "ports": [{"port": 80}],
    });
    build_object("v1", "Service", name, json!({"spec": spec}))
}

/// Builds a ClusterRole with no rules.
pub fn build_cluster_role(name: &str) -> Value {
    build_object(
        "rbac.authorization.k8s.io/v1",
        "ClusterRole",
        name,
        json!({}),
    )
}

/// Builds the CRD of a namespaced kind whose schema accepts any field.
pub fn build_crd(group: &str, kind: &str, version: &str) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let spec = json!({
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
    });
    let name = format!("{plural}.{group}");
    build_object(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        &name,
        json!({"spec": spec}),
    )
}

/// Builds an AppProject in the chart's namespace.
pub fn build_project(name: &str, spec: Value) -> Value {
    build_object(
        "keymount.dev/v1alpha1",
        "AppProject",
        name,
        json!({"spec": spec}),
    )
    .with_namespace(SYSTEM_NAMESPACE)
}

/// Builds an Argo CD Secret in the chart's namespace. `secret_type` is `repository`, `repo-creds` or
/// `cluster`.
pub fn build_argo_secret(secret_type: &str, name: &str, string_data: Value) -> Value {
    let labels = json!({"argocd.argoproj.io/secret-type": secret_type});
    build_secret(name, string_data)
        .with_namespace(SYSTEM_NAMESPACE)
        .with_patch(json!({"metadata": {"labels": labels}}))
}

/// Builds the Secret with the HTTPS credentials of a private `repository`.
pub fn build_repository_secret(name: &str, repository: &GitRepository) -> Value {
    let credentials = json!({
        "url": repository.get_url(),
        "username": repository.owner.name,
        "password": repository.owner.password,
    });
    build_argo_secret("repository", name, credentials)
}
