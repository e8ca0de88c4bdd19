//! Implements the traits of a namespaced Kubernetes resource.

/// Implements `Resource` and `Metadata` for a struct with a `metadata` field.
///
/// kube's `CustomResource` derive requires a `spec`, which a pod status does not have.
macro_rules! impl_resource {
    ($type:ty, $group:literal, $version:literal, $kind:literal, $plural:literal) => {
        impl k8s_openapi::Resource for $type {
            const API_VERSION: &str = concat!($group, "/", $version);
            const GROUP: &str = $group;
            const VERSION: &str = $version;
            const KIND: &str = $kind;
            const URL_PATH_SEGMENT: &str = $plural;
            type Scope = k8s_openapi::NamespaceResourceScope;
        }

        impl k8s_openapi::Metadata for $type {
            type Ty = kube::api::ObjectMeta;

            fn metadata(&self) -> &Self::Ty {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut Self::Ty {
                &mut self.metadata
            }
        }
    };
}

pub(crate) use impl_resource;
