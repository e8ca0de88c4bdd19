//! Builds the values file that `keymount-env` reads.

use std::collections::BTreeMap;

use keymount_common::json::Json;
use keymount_common::text;
use keymount_env::ResolvedValues;
use keymount_plan::ContainerVariables;
use keymount_vault::{ServerAddress, VaultRequest};

use super::file_mapping::{self, MAX_QUOTED_KEY_BYTES};
use super::{ResponseMap, document};
use crate::content_error::{ContentError, ResponseError};
use crate::error::Error;

/// Linux's limit on one variable or argument, including `=` and the terminating NUL byte.
const MAX_VARIABLE_BYTES: usize = 128 << 10;
const ADDRESS_VARIABLE: &str = "VAULT_ADDR";

/// Encodes the values of `container`. A request without a response is a path that may be missing.
pub(super) fn encode_values_file(
    container: &ContainerVariables,
    vault_address: &ServerAddress,
    responses: &ResponseMap<'_>,
) -> Result<Vec<u8>, Error> {
    let references = resolve_references(container, responses)?;
    let variables = collect_variables(container, vault_address, responses)?;
    let values = ResolvedValues {
        references: references
            .iter()
            .map(|(text, value)| (text.as_bytes(), value.as_deref().map(str::as_bytes)))
            .collect(),
        variables: variables
            .iter()
            .map(|(name, value)| (name.as_bytes(), value.as_bytes()))
            .collect(),
    };
    Ok(values.encode())
}

/// Returns the value of each reference, keyed by its text.
fn resolve_references<'a>(
    container: &'a ContainerVariables,
    responses: &ResponseMap<'_>,
) -> Result<BTreeMap<&'a str, Option<String>>, Error> {
    let mut references = BTreeMap::new();
    for reference in &container.references {
        let request = &reference.request;
        let value = match responses.get_response(request) {
            Some(response) => {
                let value = file_mapping::get_value(request, response, &reference.key)?;
                Some(format_variable_value(request, &reference.key, value)?)
            }
            None => None,
        };
        references.insert(reference.text.as_str(), value);
    }
    Ok(references)
}

/// Returns the variables to add to the environment, except those that the container declares.
fn collect_variables<'a>(
    container: &ContainerVariables,
    vault_address: &ServerAddress,
    responses: &'a ResponseMap<'_>,
) -> Result<BTreeMap<&'a str, String>, ContentError> {
    let mut variables = BTreeMap::new();
    // A program that receives a Vault token also needs the server's address.
    if responses
        .get_response(&VaultRequest::for_pod_token())
        .is_some()
        && !container.declared_names.contains(ADDRESS_VARIABLE)
    {
        variables.insert(ADDRESS_VARIABLE, vault_address.to_string());
    }
    for request in &container.env_from_requests {
        let Some(response) = responses.get_response(request) else {
            continue;
        };
        for (key, value) in file_mapping::get_values(request, response)? {
            if container.declared_names.contains(key) {
                continue;
            }
            if key.is_empty() || key.contains(['=', '\0']) {
                let key = text::truncate_bytes(key, MAX_QUOTED_KEY_BYTES).to_owned();
                return Err(ResponseError::InvalidVariableName { key }.with_path(&request.path));
            }
            variables.insert(key.as_str(), format_variable_value(request, key, value)?);
        }
    }
    Ok(variables)
}

fn format_variable_value(
    request: &VaultRequest,
    key: &str,
    value: &Json,
) -> Result<String, ContentError> {
    let value = document::format_value(value);
    if value.contains('\0') || key.len() + value.len() + 2 > MAX_VARIABLE_BYTES {
        let key = text::truncate_bytes(key, MAX_QUOTED_KEY_BYTES).to_owned();
        return Err(ResponseError::InvalidVariableValue { key }.with_path(&request.path));
    }
    Ok(value)
}
