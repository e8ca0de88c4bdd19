//! The Application and the cluster that a render is for.

use std::sync::Arc;

/// The version and APIs of a cluster, as Helm's `.Capabilities` reports them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Capabilities {
    /// The Kubernetes version, such as `v1.34.3`.
    pub version: String,
    /// The served APIs, such as `apps/v1` and `apps/v1/Deployment`.
    pub apis: Vec<String>,
}

/// The Application that a render is for.
#[derive(Clone, Debug, Default)]
pub struct RenderTarget {
    /// The name of the Application, which is the default Helm release name.
    pub name: String,
    /// The destination namespace.
    pub namespace: String,
    /// The name of the Application's AppProject.
    pub project: String,
    /// The capabilities of the destination cluster, or `None` to use Helm's defaults.
    pub capabilities: Option<Arc<Capabilities>>,
}

impl RenderTarget {
    /// Returns Helm's capability flags, each starting with `prefix`. A non-empty `version_override`
    /// or `api_overrides` replaces the cluster's value.
    pub(crate) fn build_capability_flags(
        &self,
        prefix: &str,
        version_override: &str,
        api_overrides: &[String],
    ) -> Vec<String> {
        let cluster = self.capabilities.clone().unwrap_or_default();
        let version = if version_override.is_empty() {
            &cluster.version
        } else {
            version_override
        };
        let apis = if api_overrides.is_empty() {
            &cluster.apis
        } else {
            api_overrides
        };

        let mut flags: Vec<_> = apis
            .iter()
            .map(|api| format!("{prefix}api-versions={api}"))
            .collect();
        if !version.is_empty() {
            flags.push(format!("{prefix}kube-version={version}"));
        }
        flags
    }
}
