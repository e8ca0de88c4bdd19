//! One version of a kind that an API server serves, and the endpoints of its objects.

use keymount_api::application_status::ResourceKey;
use keymount_common::object::{array_or_empty, str_or_empty};
use kube::Resource;
use kube::api::DynamicObject;
use kube::core::Request;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

/// One version of a kind, as API discovery or a CustomResourceDefinition describes it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ApiResource {
    pub(crate) group: String,
    pub(crate) version: String,
    pub(crate) kind: String,
    pub(crate) plural: String,
    pub(crate) is_namespaced: bool,
    /// Whether the API server stores its objects, which it does not for metrics or reviews.
    pub(crate) is_persisted: bool,
}

/// The API endpoint of one object.
pub struct ObjectEndpoint<'a> {
    pub(super) collection: Request,
    pub(super) name: &'a str,
}

impl<'a> ObjectEndpoint<'a> {
    /// Creates the endpoint of the `K` called `name`. `namespace` is `None` for cluster scope.
    pub fn new<K: Resource<DynamicType = ()>>(namespace: Option<&str>, name: &'a str) -> Self {
        let collection = build_collection_request::<K>(namespace.unwrap_or_default());
        Self { collection, name }
    }
}

impl ApiResource {
    /// Returns the versions that `crd` will serve.
    ///
    /// A built-in group yields none, so that a definition cannot alias a built-in kind.
    pub(crate) fn from_crd(crd: &Value) -> Vec<Self> {
        let spec = &crd["spec"];
        let group = str_or_empty(&spec["group"]);
        if !is_custom_group(group) && !group.ends_with(".k8s.io") {
            return Vec::new();
        }
        array_or_empty(&spec["versions"])
            .iter()
            .map(|version| Self {
                group: group.into(),
                version: str_or_empty(&version["name"]).into(),
                kind: str_or_empty(&spec["names"]["kind"]).into(),
                plural: str_or_empty(&spec["names"]["plural"]).into(),
                is_namespaced: spec["scope"] == "Namespaced",
                is_persisted: true,
            })
            .collect()
    }

    /// Converts to kube's type, with escaped path segments: kube puts them in URLs as they are, and
    /// they may come from a rendered CustomResourceDefinition that nothing has validated.
    pub(super) fn to_kube_resource(&self) -> kube::api::ApiResource {
        let group = escape_path_segment(&self.group);
        let version = escape_path_segment(&self.version);
        kube::api::ApiResource {
            api_version: format_api_version(&group, &version),
            group,
            version,
            kind: self.kind.clone(),
            plural: escape_path_segment(&self.plural),
        }
    }

    /// Builds requests for the objects of `namespace`, or of all namespaces if it is empty.
    pub(crate) fn build_collection_request(&self, namespace: &str) -> Request {
        Request::new(DynamicObject::url_path(
            &self.to_kube_resource(),
            to_namespace_scope(namespace),
        ))
    }

    /// Returns the endpoint of the object with the namespace and name of `key`.
    pub(crate) fn to_endpoint<'a>(&self, key: &'a ResourceKey) -> ObjectEndpoint<'a> {
        ObjectEndpoint {
            collection: self.build_collection_request(&key.namespace),
            name: &key.name,
        }
    }
}

/// Builds requests for the `K`s of `namespace`, or of all namespaces if it is empty.
pub(crate) fn build_collection_request<K: Resource<DynamicType = ()>>(namespace: &str) -> Request {
    Request::new(K::url_path(&(), to_namespace_scope(namespace)))
}

/// Returns whether `group` is neither the core group nor one of Kubernetes' own.
pub(crate) fn is_custom_group(group: &str) -> bool {
    group.contains('.') && !group.ends_with(".k8s.io")
}

/// Formats the `apiVersion` of `version` in `group`.
pub(crate) fn format_api_version(group: &str, version: &str) -> String {
    if group.is_empty() {
        version.into()
    } else {
        format!("{group}/{version}")
    }
}

/// Splits an `apiVersion` into its group and version.
pub(crate) fn split_api_version(api_version: &str) -> (&str, &str) {
    api_version.split_once('/').unwrap_or(("", api_version))
}

fn to_namespace_scope(namespace: &str) -> Option<&str> {
    if namespace.is_empty() {
        None
    } else {
        Some(namespace)
    }
}

fn escape_path_segment(segment: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');
    utf8_percent_encode(segment, ESCAPED).to_string()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn collection_path_escapes_names_from_rendered_crd() {
        let crd = json!({"spec": {
            "group": "a.test",
            "names": {"kind": "Thing", "plural": "../things?"},
            "versions": [{"name": "v1"}],
        }});
        let request = ApiResource::from_crd(&crd)[0].build_collection_request("shop");
        assert_eq!(
            request.url_path,
            "/apis/a.test/v1/namespaces/shop/..%2Fthings%3F"
        );
    }
}
