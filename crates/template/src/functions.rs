//! The registry of template functions: which exist, and which are forbidden.

mod builtins;
mod collections;
mod definition;
mod encodings;
mod numbers;
mod regexp;
mod scratch;
mod strings;
mod vault;

use std::collections::HashMap;
use std::sync::LazyLock;

pub(crate) use self::definition::{
    FunctionBody, NativeFunction, TemplateFunction, define_function,
};
#[cfg(test)]
pub(crate) use self::scratch::SCRATCH_METHODS;
pub(crate) use self::scratch::find_scratch_method;
use crate::error::ErrorKind;

/// The length to which an unknown name is truncated. Comparing names takes quadratic time, and a
/// longer name is not a misspelling.
const MAX_SUGGESTION_INPUT_CHARS: usize = 64;

static FUNCTIONS_BY_NAME: LazyLock<HashMap<&str, &TemplateFunction>> = LazyLock::new(|| {
    iter_functions()
        .map(|function| (function.name, function))
        .collect()
});

/// Functions of consul-template and Sprig that are forbidden for the same reason.
struct ForbiddenFunctions {
    /// Space-separated names. A trailing `*` matches any suffix.
    patterns: &'static str,
    reason: &'static str,
}

const FORBIDDEN_FUNCTIONS: &[ForbiddenFunctions] = &[
    ForbiddenFunctions {
        patterns: "file",
        reason: "it would read the node's files; keep the content in Vault and use secret",
    },
    ForbiddenFunctions {
        patterns: "plugin call",
        reason: "it would run code on the node",
    },
    ForbiddenFunctions {
        patterns: "sockaddr sprig_getHostByName",
        reason: "it would use the node's network; for its address, use env \"HOST_IP\"",
    },
    ForbiddenFunctions {
        patterns: "sprig_env sprig_expandenv",
        reason: "it would read the node's environment; use env",
    },
    ForbiddenFunctions {
        patterns: "spew_*",
        reason: "it is for debugging, and may log secrets; use toJSONPretty",
    },
    ForbiddenFunctions {
        patterns: "key keyExists keyOrDefault ls safeLs tree safeTree node nodes service services \
                   connect datacenters partitions peerings exportedServices importedServices \
                   caRoots caLeaf byKey byTag byPort byMeta explode nomad*",
        reason: "it needs Consul or Nomad; use secret or secrets",
    },
    ForbiddenFunctions {
        patterns: "timestamp sprig_now sprig_ago sprig_date* sprig_htmlDate* sprig_durationRound",
        reason: "it depends on the time, so the file would change at each render",
    },
    ForbiddenFunctions {
        patterns: "sprig_rand* sprig_uuidv4 sprig_shuffle sprig_gen* sprig_bcrypt sprig_htpasswd \
                   sprig_encryptAES",
        reason: "it is random, so the file would change at each render; have Vault make the value",
    },
];

impl ForbiddenFunctions {
    fn contains_name(&self, name: &str) -> bool {
        self.patterns
            .split(' ')
            .any(|pattern| match pattern.strip_suffix('*') {
                Some(prefix) => name.starts_with(prefix),
                None => name == pattern,
            })
    }
}

/// Iterates over all available functions.
pub(crate) fn iter_functions() -> impl Iterator<Item = &'static TemplateFunction> {
    [
        builtins::FUNCTIONS,
        vault::FUNCTIONS,
        strings::FUNCTIONS,
        regexp::FUNCTIONS,
        numbers::FUNCTIONS,
        collections::FUNCTIONS,
        scratch::FUNCTIONS,
        encodings::FUNCTIONS,
    ]
    .into_iter()
    .flatten()
}

/// Returns whether the function `name` accesses Vault, the pod's variables or its files.
pub(crate) fn is_vault_function(name: &str) -> bool {
    vault::FUNCTIONS
        .iter()
        .any(|function| function.name == name)
}

/// Returns the function `name`. The error says why it is forbidden, or suggests a similar name.
pub(crate) fn find_function(name: &str) -> Result<&'static TemplateFunction, ErrorKind> {
    if let Some(function) = FUNCTIONS_BY_NAME.get(name) {
        return Ok(function);
    }
    if let Some(plain_name) = strip_must_prefix(name)
        && let Some(function) = FUNCTIONS_BY_NAME.get(plain_name.as_str())
    {
        return Ok(function);
    }

    let name: String = name.chars().take(MAX_SUGGESTION_INPUT_CHARS).collect();
    if let Some(forbidden) = FORBIDDEN_FUNCTIONS
        .iter()
        .find(|forbidden| forbidden.contains_name(&name))
    {
        return Err(ErrorKind::ForbiddenFunction {
            name,
            reason: forbidden.reason,
        });
    }
    Err(ErrorKind::UnknownFunction {
        suggestion: find_closest_name(&name),
        name,
    })
}

/// Maps `sprig_mustFirst` to `sprig_first`. In Sprig, only the `must` variant returns an error for
/// invalid input, whereas every function here does.
fn strip_must_prefix(name: &str) -> Option<String> {
    let (initial, rest) = name.strip_prefix("sprig_must")?.split_at_checked(1)?;
    Some(format!("sprig_{}{rest}", initial.to_lowercase()))
}

fn find_closest_name(name: &str) -> &'static str {
    // Helm users omit the prefix, so it does not count as a difference.
    let normalize = |name: &str| name.trim_start_matches("sprig_").to_lowercase();
    let normalized = normalize(name);
    iter_functions()
        .map(|function| function.name)
        .min_by_key(|candidate| strsim::damerau_levenshtein(&normalized, &normalize(candidate)))
        .unwrap_or_default()
}
