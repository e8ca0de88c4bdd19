//! Builds the Plan of the volume that contains the values file of each container.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use keymount_env::VALUES_FILE;
use keymount_vault::VaultRequest;
use serde::{Deserialize, Serialize};

use crate::annotations::AnnotationDialect::{BankVaults, Keymount};
use crate::annotations::PodAnnotations;
use crate::context::VolumeContext;
use crate::error::{AnnotationError, Error, FieldContext};
use crate::file_name::FileName;
use crate::model::{
    ContainerVariables, LoginConfig, MAX_REQUEST_BYTES, OutputPresence, OutputSource, Plan,
    PlanOutput, RefreshPolicy, VolumeLayout,
};
use crate::pod_info::PodInfo;
use crate::reference::{VaultReference, build_read_request};

/// A volume attribute: a JSON object that maps container names to [`ContainerReferences`].
pub const VARIABLES_ATTRIBUTE: &str = "keymount.dev/variables";

/// Readable by any user that a container runs as. Each container mounts only its own directory.
const VALUES_FILE_MODE: u32 = 0o444;

/// What the webhook found in one container. It is stored in pod specs, so its format must not change.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ContainerReferences {
    /// The source text of each reference.
    #[serde(rename = "references")]
    pub references: BTreeSet<String>,
    /// The names in the container's `env`, which the keys of env-from paths do not override.
    #[serde(rename = "own", skip_serializing_if = "BTreeSet::is_empty")]
    pub declared_names: BTreeSet<String>,
}

/// Returns the requests for the env-from paths, whose keys become variables in every container.
pub fn parse_env_from_paths(
    annotations: PodAnnotations,
    pod: &PodInfo,
) -> Result<Vec<VaultRequest>, Error> {
    let mut requests = Vec::new();
    for (dialect, name) in [
        (BankVaults, "vault-env-from-path"),
        (BankVaults, "vault-from-path"),
        (Keymount, "env-from"),
    ] {
        let Some(annotation) = annotations.get(dialect, name) else {
            continue;
        };
        let entries = annotation.value().split([',', '\n']).map(str::trim);
        for entry in entries.filter(|entry| !entry.is_empty()) {
            let request = match entry.split_once('#') {
                Some((path, version)) => build_read_request(path, Some(version), pod),
                None => build_read_request(entry, None, pod),
            };
            requests.push(request.in_field(annotation.key)?);
        }
    }
    Ok(requests)
}

pub(crate) fn build_plan(context: VolumeContext, login: Arc<LoginConfig>) -> Result<Plan, Error> {
    let containers = parse_variables_attribute(context.annotations)?;
    let env_from_requests = parse_env_from_paths(context.annotations, context.pod)?;
    let ignore_missing = context
        .annotations
        .is_enabled(BankVaults, "vault-ignore-missing-secrets")?;
    let bytes_per_container: usize = env_from_requests
        .iter()
        .map(VaultRequest::estimate_size_bytes)
        .sum();
    if containers.len() * bytes_per_container > MAX_REQUEST_BYTES {
        return Err(Error::new(
            "annotations",
            AnnotationError::TooManyEnvFromPaths,
        ));
    }

    let mut outputs = Vec::with_capacity(containers.len());
    for (container_name, container) in containers {
        let references = container
            .references
            .iter()
            .map(|text| VaultReference::parse(text, context.pod))
            .collect::<Result<_, _>>()
            .in_field(VARIABLES_ATTRIBUTE)?;
        let name = FileName::new(&format!("{container_name}/{VALUES_FILE}"))
            .in_field(VARIABLES_ATTRIBUTE)?;
        outputs.push(PlanOutput {
            name: Some(name),
            mode: VALUES_FILE_MODE,
            source: OutputSource::Variables(ContainerVariables {
                references,
                env_from_requests: env_from_requests.clone(),
                declared_names: container.declared_names,
                ignore_missing,
            }),
            presence: OutputPresence::Required,
            per_pod: true,
        });
    }
    Ok(Plan {
        login,
        outputs,
        refresh_policy: RefreshPolicy::from_poll_interval(context.config.refresh_interval),
        layout: VolumeLayout::Variables,
        blocking: true,
    })
}

fn parse_variables_attribute(
    attributes: PodAnnotations,
) -> Result<BTreeMap<String, ContainerReferences>, Error> {
    let json = attributes
        .0
        .get(VARIABLES_ATTRIBUTE)
        .map_or("{}", String::as_str);
    serde_json::from_str(json)
        .map_err(|_| Error::new(VARIABLES_ATTRIBUTE, AnnotationError::MalformedVariables))
}
