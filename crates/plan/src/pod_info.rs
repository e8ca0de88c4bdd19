//! The fields of a pod that a Plan can depend on, and the `{pod.…}` placeholders for them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The placeholders and template variables whose values differ between replicas.
const PER_POD_NAMES: [&str; 5] = [
    "{pod.name}",
    "{pod.index}",
    "POD_NAME",
    "POD_INDEX",
    "HOST_IP",
];

/// The fields of a pod that a Plan can depend on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PodInfo {
    /// The pod's namespace.
    #[serde(rename = "namespace")]
    pub namespace: String,
    /// The pod's name, or `None` for a Secret that is synced for a ServiceAccount without a pod.
    #[serde(rename = "name")]
    pub name: Option<String>,
    /// The name of the pod's ServiceAccount.
    #[serde(rename = "account")]
    pub service_account: String,
    /// The IP address of the pod's node, if it is known.
    #[serde(rename = "host_ip")]
    pub host_ip: Option<String>,
}

/// A `{pod.…}` placeholder that cannot be expanded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlaceholderError {
    #[error("`{{pod.` has no closing brace")]
    Unterminated,
    #[error("{{pod.{field}}} needs a pod")]
    RequiresPod { field: String },
    #[error("{{pod.index}} needs a StatefulSet's pod, and {pod_name} ends in no index")]
    MissingOrdinal { pod_name: String },
    #[error(
        "{{pod.{field}}} is unknown; use {{pod.name}}, {{pod.index}}, {{pod.namespace}} or \
         {{pod.serviceAccount}}"
    )]
    UnknownField { field: String },
}

impl PodInfo {
    /// Returns `namespace.serviceAccount`, the Vault role of a pod that names none.
    pub fn format_default_role(&self) -> String {
        format!("{}.{}", self.namespace, self.service_account)
    }

    /// Returns the numeric suffix of the name, which is the ordinal of a StatefulSet's pod.
    fn get_ordinal(&self) -> Option<&str> {
        let (_, suffix) = self.name.as_deref()?.rsplit_once('-')?;
        suffix.parse::<u32>().is_ok().then_some(suffix)
    }

    /// Replaces each `{pod.…}` placeholder in `text` with its value.
    pub(crate) fn expand_placeholders(&self, text: &str) -> Result<String, PlaceholderError> {
        let mut parts = text.split("{pod.");
        let mut expanded = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let (field, rest) = part.split_once('}').ok_or(PlaceholderError::Unterminated)?;
            expanded += self.resolve_placeholder(field)?;
            expanded += rest;
        }
        Ok(expanded)
    }

    fn resolve_placeholder(&self, field: &str) -> Result<&str, PlaceholderError> {
        match (field, &self.name) {
            ("namespace", _) => Ok(&self.namespace),
            ("serviceAccount", _) => Ok(&self.service_account),
            ("name" | "index", None) => Err(PlaceholderError::RequiresPod {
                field: field.to_owned(),
            }),
            ("name", Some(name)) => Ok(name),
            ("index", Some(name)) => {
                self.get_ordinal()
                    .ok_or_else(|| PlaceholderError::MissingOrdinal {
                        pod_name: name.clone(),
                    })
            }
            _ => Err(PlaceholderError::UnknownField {
                field: field.to_owned(),
            }),
        }
    }

    /// Returns whether the path or template `text` expands differently for each replica.
    pub(crate) fn is_per_pod(text: &str) -> bool {
        PER_POD_NAMES.iter().any(|name| text.contains(name))
    }

    /// Returns all variables that a template's `env` function can read.
    pub fn build_template_environment(&self) -> BTreeMap<String, String> {
        [
            ("NAMESPACE", Some(self.namespace.as_str())),
            ("SERVICE_ACCOUNT", Some(&self.service_account)),
            ("POD_NAME", self.name.as_deref()),
            ("POD_INDEX", self.get_ordinal()),
            ("HOST_IP", self.host_ip.as_deref()),
        ]
        .into_iter()
        .filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())))
        .collect()
    }
}
