//! Expands templated paths, such as
//! `kv/{{identity.entity.aliases.ACCESSOR.metadata.service_account_name}}`.

use std::collections::BTreeMap;

const ALIAS_PREFIX: &str = "identity.entity.aliases.";

/// The known properties of a token's entity. The default has none.
#[derive(Clone, Debug, Default)]
pub struct EntityIdentity {
    /// The accessor of the auth mount. A pod's entity has an alias on that mount only.
    accessor: Option<String>,
    /// The values of template parameters by full name, such as `identity.entity.name`.
    parameters: BTreeMap<String, String>,
}

/// The result of expanding the templates in a rule's path.
pub(super) enum ExpandedPath {
    Resolved(String),
    /// The value of a parameter is unknown.
    Unresolved(PathBounds),
    /// The entity lacks a parameter, so Vault ignores the rule.
    Inapplicable,
}

/// The literal prefix and suffix of every path that an unresolved rule can match.
pub(super) struct PathBounds {
    prefix: String,
    suffix: String,
}

impl PathBounds {
    /// Takes the text before the first unknown parameter and after the last, and cuts each at a
    /// wildcard.
    fn new(before: &str, after: &str) -> Self {
        let prefix = before
            .trim_start_matches('/')
            .split('+')
            .next()
            .unwrap_or_default();
        let suffix = if after.ends_with('*') {
            ""
        } else {
            after.rsplit('+').next().unwrap_or_default()
        };
        Self {
            prefix: prefix.into(),
            suffix: suffix.into(),
        }
    }

    pub(super) fn may_match(&self, path: &str) -> bool {
        path.starts_with(&self.prefix)
            && (path.ends_with(&self.suffix) || path.trim_suffix('/').ends_with(&self.suffix))
    }
}

impl EntityIdentity {
    /// Returns the identity after a Kubernetes auth login at the mount with `accessor`.
    ///
    /// `uses_name_as_alias` is whether the role has `alias_name_source=serviceaccount_name`.
    pub fn for_service_account(
        accessor: &str,
        namespace: &str,
        name: &str,
        uses_name_as_alias: bool,
    ) -> Self {
        let alias = format!("{ALIAS_PREFIX}{accessor}");
        let mut parameters = BTreeMap::from([
            (
                format!("{alias}.metadata.service_account_namespace"),
                namespace.to_owned(),
            ),
            (
                format!("{alias}.metadata.service_account_name"),
                name.to_owned(),
            ),
        ]);
        if uses_name_as_alias {
            parameters.insert(format!("{alias}.name"), format!("{namespace}/{name}"));
        }
        Self {
            accessor: Some(accessor.into()),
            parameters,
        }
    }

    /// Returns an identity of which only the auth mount is known.
    pub(crate) fn from_accessor(accessor: &str) -> Self {
        Self {
            accessor: Some(accessor.into()),
            parameters: BTreeMap::new(),
        }
    }

    pub(super) fn expand_path(&self, path: &str) -> ExpandedPath {
        let mut parts = path.split("{{");
        // The text since the last unknown parameter, or since the start.
        let mut expanded = parts.next().unwrap_or_default().to_owned();
        let mut before_first_unknown = None;
        for part in parts {
            let Some((parameter, literal)) = part.split_once("}}") else {
                return ExpandedPath::Inapplicable;
            };
            let parameter = parameter.trim();
            if let Some(value) = self.parameters.get(parameter) {
                expanded += value;
            } else if self.is_alias_on_other_mount(parameter) {
                return ExpandedPath::Inapplicable;
            } else {
                let preceding = std::mem::take(&mut expanded);
                before_first_unknown.get_or_insert(preceding);
            }
            expanded += literal;
        }
        match before_first_unknown {
            Some(before) => ExpandedPath::Unresolved(PathBounds::new(&before, &expanded)),
            None => ExpandedPath::Resolved(expanded),
        }
    }

    fn is_alias_on_other_mount(&self, parameter: &str) -> bool {
        match (&self.accessor, parameter.strip_prefix(ALIAS_PREFIX)) {
            (Some(accessor), Some(alias_field)) => alias_field.split('.').next() != Some(accessor),
            _ => false,
        }
    }
}
