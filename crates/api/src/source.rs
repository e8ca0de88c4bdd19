//! The source of an Application's manifests, with the field names of Argo CD's `spec.source`.
//!
//! Doc comments become descriptions in the CRD.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

/// Defines structs that reject unknown fields, and treat absent, null and empty fields as equal.
macro_rules! define_source_structs {
    ($($(#[$struct_attribute:meta])* $name:ident {
        $($(#[$field_attribute:meta])* $field:ident: $type:ty,)*
    })*) => {$(
        $(#[$struct_attribute])*
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(default, deny_unknown_fields, rename_all = "camelCase")]
        pub struct $name {$(
            $(#[$field_attribute])*
            #[serde(deserialize_with = "deserialize_null_as_default", skip_serializing_if = "is_default")]
            pub $field: $type,
        )*}
    )*};
}

define_source_structs! {
    /// A directory in a git repository, or a chart in a chart repository.
    ApplicationSource {
        /// The URL of the git repository, chart repository or OCI registry.
        #[serde(rename = "repoURL")]
        repo_url: String,
        /// The directory in the git repository.
        path: String,
        /// A branch, tag, commit, chart version or version range. Defaults to HEAD.
        target_revision: String,
        /// The name of the chart in a chart repository or registry.
        chart: String,
        /// Lets other sources refer to this source's files as `$<ref>/<file>`.
        r#ref: String,
        /// A display name. It has no effect.
        name: String,
        /// Options for a directory of plain manifests.
        directory: DirectoryOptions,
        /// Options for `helm template`.
        helm: HelmOptions,
        /// Edits to the kustomization, applied before it is built.
        kustomize: KustomizeOptions,
        /// Not supported: rejected unless empty.
        #[schemars(schema_with = "build_free_form_object_schema")]
        plugin: Map<String, Value>,
    }

    /// Options for a directory of plain manifests.
    DirectoryOptions {
        /// Reads subdirectories too.
        recurse: bool,
        /// A glob of the files to read, in which `*` also matches `/`.
        include: String,
        /// A glob of the files to skip.
        exclude: String,
        /// Not supported: rejected unless empty.
        #[schemars(schema_with = "build_free_form_object_schema")]
        jsonnet: Map<String, Value>,
    }

    /// Options for `helm template`.
    HelmOptions {
        /// The name of the release. Defaults to the Application's name.
        release_name: String,
        /// Values files, relative to the chart. Later files take precedence.
        value_files: Vec<String>,
        /// Skips values files that do not exist.
        ignore_missing_value_files: bool,
        /// Values as YAML text. They take precedence over `valueFiles`.
        values: String,
        /// Values as an object. Overrides `values`.
        #[schemars(schema_with = "build_free_form_object_schema")]
        values_object: Map<String, Value>,
        /// ConfigMaps and Secrets with a values document in each key. They take precedence over `values`.
        values_from: Vec<ValuesFrom>,
        /// Individual values. They take precedence over all others.
        parameters: Vec<HelmParameter>,
        /// Individual values, each read from a file.
        file_parameters: Vec<HelmFileParameter>,
        /// The namespace of the release. Defaults to the destination namespace.
        namespace: String,
        /// Overrides the cluster's Kubernetes version.
        kube_version: String,
        /// Overrides the cluster's API versions.
        api_versions: Vec<String>,
        /// Omits the chart's `crds` directory.
        skip_crds: bool,
        /// Omits the chart's tests.
        skip_tests: bool,
        /// Skips validating the values against the chart's schema.
        skip_schema_validation: bool,
        /// Not supported: rejected if true.
        pass_credentials: bool,
        /// Has no effect.
        version: String,
    }

    /// A ConfigMap or Secret in the cluster that contains the Application.
    ValuesFrom {
        /// ConfigMap or Secret.
        kind: String,
        /// The name of the object.
        name: String,
        /// The namespace of the object. Defaults to the Application's namespace.
        namespace: String,
        /// Allows the object to be absent.
        optional: bool,
    }

    /// An object that `getResource` returns to the template in `helm.values`.
    TemplateResourceRef {
        /// The argument of `getResource`.
        identifier: String,
        /// The object to read, in the cluster that contains the Application.
        resource: ResourceReference,
        /// Allows the object to be absent.
        optional: bool,
    }

    /// An object in the cluster that contains the Application.
    ResourceReference {
        /// The API version of the object. Defaults to v1.
        api_version: String,
        /// The kind of the object.
        kind: String,
        /// The name of the object.
        name: String,
        /// The namespace of the object. Defaults to the Application's namespace.
        namespace: String,
    }

    /// One `--set` argument of Helm.
    HelmParameter {
        /// The path of the value, such as `image.tag`.
        name: String,
        /// The value, or a list as `{a,b}`.
        value: String,
        /// Treats a value such as `true` or `12` as a string.
        force_string: bool,
    }

    /// One `--set-file` argument of Helm.
    HelmFileParameter {
        /// The path of the value.
        name: String,
        /// The path of the file, in the same form as in `valueFiles`.
        path: String,
    }

    /// Edits to the kustomization, applied before it is built.
    KustomizeOptions {
        /// Images to replace, as `name:tag`, `name@digest` or `old=new:tag`.
        images: Vec<String>,
        /// A prefix for every resource name.
        name_prefix: String,
        /// A suffix for every resource name.
        name_suffix: String,
        /// The namespace of every resource.
        namespace: String,
        /// Labels for every resource, selector and pod template.
        common_labels: BTreeMap<String, String>,
        /// Omits `commonLabels` from selectors and pod templates.
        label_without_selector: bool,
        /// Adds `commonLabels` to pod templates even if `labelWithoutSelector` is set.
        label_include_templates: bool,
        /// Lets `commonLabels` replace the kustomization's own labels.
        force_common_labels: bool,
        /// Annotations for every resource.
        common_annotations: BTreeMap<String, String>,
        /// Lets `commonAnnotations` replace the kustomization's own annotations.
        force_common_annotations: bool,
        /// Expands variables such as `$ARGOCD_APP_NAME` in `commonAnnotations`.
        common_annotations_envsubst: bool,
        /// Replica counts by workload.
        replicas: Vec<KustomizeReplicas>,
        /// Additional patches, in the syntax of a kustomization.
        #[schemars(schema_with = "build_free_form_array_schema")]
        patches: Vec<Map<String, Value>>,
        /// Additional components, relative to `path`.
        components: Vec<String>,
        /// Skips components that do not exist.
        ignore_missing_components: bool,
    }

    /// The replica count of one workload.
    KustomizeReplicas {
        /// The name of the workload.
        name: String,
        /// The number of replicas.
        count: IntOrString,
    }
}

/// Returns whether `value` equals its type's default, which is how an unset field deserializes.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn deserialize_null_as_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Default + Deserialize<'de>,
{
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

fn build_free_form_object_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

fn build_free_form_array_schema(generator: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "array", "items": build_free_form_object_schema(generator)})
}
