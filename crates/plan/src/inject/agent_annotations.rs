//! Resolves the Vault Agent annotations that refer to other parts of the pod, so that the node
//! needs only the volume's attributes.

use std::collections::BTreeMap;
use std::path::Path;

use k8s_openapi::api::core::v1::{KeyToPath, PodSpec, Volume};
use keymount_template::Template;

use super::env_sources::{SourceKind, SourceObjects};
use super::patch::check_patch_size;
use super::pod::find_volume;
use crate::agent::{AgentSecret, DEFAULT_GROUP, DEFAULT_USER, list_secret_names_checked};
use crate::annotations::AnnotationDialect::{Keymount, VaultAgent};
use crate::annotations::{Annotation, PodAnnotations};
use crate::error::{Error, FieldContext, InjectionError};

const USER_ANNOTATION: &str = "vault.hashicorp.com/agent-run-as-user";
const GROUP_ANNOTATION: &str = "vault.hashicorp.com/agent-run-as-group";
const DEFAULT_TOKEN_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

/// A template that `agent-inject-template-file-NAME` locates in a ConfigMap volume.
pub(super) struct TemplateFile<'a> {
    secret: AgentSecret<'a>,
    path: Annotation<'a>,
    /// The keys that may be mounted at `path`. There is at least one.
    pub(super) candidates: Vec<ConfigMapKey<'a>>,
}

pub(super) struct ConfigMapKey<'a> {
    pub(super) config_map: &'a str,
    key: String,
}

/// A file that the agent's container would have mounted.
struct MountedFile<'a> {
    volume: &'a Volume,
    /// The path within `volume`.
    relative_path: String,
}

pub(super) fn find_template_files<'a>(
    annotations: PodAnnotations<'a>,
    spec: &'a PodSpec,
) -> Result<Vec<TemplateFile<'a>>, Error> {
    let mut files = Vec::new();
    for name in list_secret_names_checked(annotations)? {
        let secret = AgentSecret { annotations, name };
        // An inline template takes precedence.
        if secret.get_annotation("agent-inject-template").is_some() {
            continue;
        }
        let Some(path) = secret.get_annotation("agent-inject-template-file") else {
            continue;
        };
        let candidates = find_mounted_file(annotations, spec, path.value())
            .map_or_default(|file| file.list_config_map_keys());
        if candidates.is_empty() {
            return Err(Error::new(path.key, InjectionError::TemplateFileNotMounted));
        }
        files.push(TemplateFile {
            secret,
            path,
            candidates,
        });
    }
    Ok(files)
}

/// Locates `path` among the mounts of the container that `agent-copy-volume-mounts` names.
fn find_mounted_file<'a>(
    annotations: PodAnnotations,
    spec: &'a PodSpec,
    path: &str,
) -> Option<MountedFile<'a>> {
    let container_name = annotations
        .get(VaultAgent, "agent-copy-volume-mounts")?
        .value();
    let container = spec
        .containers
        .iter()
        .find(|container| container.name == container_name)?;
    let (mount, path_in_mount) = container
        .volume_mounts
        .iter()
        .flatten()
        .filter_map(|mount| Some((mount, Path::new(path).strip_prefix(&mount.mount_path).ok()?)))
        .max_by_key(|(mount, _)| mount.mount_path.len())?;
    let sub_path = mount.sub_path.as_deref().unwrap_or_default();
    let relative_path = format!("{sub_path}/{}", path_in_mount.display());
    Some(MountedFile {
        volume: find_volume(spec, &mount.name)?,
        relative_path: relative_path.trim_matches('/').to_owned(),
    })
}

impl<'a> MountedFile<'a> {
    fn list_config_map_keys(&self) -> Vec<ConfigMapKey<'a>> {
        let mut keys = Vec::new();
        if let Some(source) = &self.volume.config_map {
            keys.extend(self.find_key(&source.name, source.items.as_deref()));
        }
        let projections = self
            .volume
            .projected
            .iter()
            .flat_map(|projected| projected.sources.iter().flatten());
        for source in projections.filter_map(|projection| projection.config_map.as_ref()) {
            keys.extend(self.find_key(&source.name, source.items.as_deref()));
        }
        keys
    }

    /// Returns the key of `config_map` that `items` maps to this file.
    fn find_key(
        &self,
        config_map: &'a str,
        items: Option<&[KeyToPath]>,
    ) -> Option<ConfigMapKey<'a>> {
        let key = match items {
            Some(items) => {
                &items
                    .iter()
                    .find(|item| item.path == self.relative_path)?
                    .key
            }
            None => &self.relative_path,
        };
        Some(ConfigMapKey {
            config_map,
            key: key.clone(),
        })
    }
}

impl TemplateFile<'_> {
    fn read_source<'s>(&self, sources: &'s SourceObjects) -> Result<&'s String, Error> {
        let source = self.candidates.iter().find_map(|candidate| {
            sources
                .get(&(SourceKind::ConfigMap, candidate.config_map.to_owned()))?
                .get(&candidate.key)
        });
        source.ok_or_else(|| {
            let first = &self.candidates[0];
            let reason = InjectionError::TemplateFileNotFound {
                config_map: first.config_map.to_owned(),
                key: first.key.clone(),
            };
            Error::new(self.path.key, reason)
        })
    }
}

/// Adds to `attributes` the templates, file owner and token audience that the agent would have
/// taken from the pod.
pub(super) fn resolve_agent_annotations(
    attributes: &mut BTreeMap<String, String>,
    annotations: PodAnnotations,
    spec: &PodSpec,
    sources: &SourceObjects,
) -> Result<(), Error> {
    inline_template_files(attributes, annotations, spec, sources)?;
    set_file_owner(attributes, annotations, spec)?;
    if let Some(audience) = find_token_audience(annotations, spec)?
        && annotations.get(Keymount, "audience").is_none()
    {
        attributes.insert("keymount.dev/audience".into(), audience.clone());
    }
    Ok(())
}

fn inline_template_files(
    attributes: &mut BTreeMap<String, String>,
    annotations: PodAnnotations,
    spec: &PodSpec,
    sources: &SourceObjects,
) -> Result<(), Error> {
    let mut total_bytes = 0;
    for file in find_template_files(annotations, spec)? {
        let source = file.read_source(sources)?;
        total_bytes += source.len();
        check_patch_size(total_bytes)?;
        // Any pod can call the webhook, so the webhook must not disclose arbitrary ConfigMaps.
        let template = Template::parse(source, file.secret.build_template_options(false))
            .in_field(file.path.key)?;
        if !template.calls_vault() {
            return Err(Error::new(
                file.path.key,
                InjectionError::TemplateWithoutVaultCall,
            ));
        }
        let key = format!(
            "vault.hashicorp.com/agent-inject-template-{}",
            file.secret.name
        );
        attributes.insert(key, source.clone());
    }
    Ok(())
}

/// Sets the user and group if the agent would have inherited them from a security context.
fn set_file_owner(
    attributes: &mut BTreeMap<String, String>,
    annotations: PodAnnotations,
    spec: &PodSpec,
) -> Result<(), Error> {
    if annotations.get_bool(VaultAgent, "agent-set-security-context")? == Some(false) {
        let context = spec.security_context.as_ref();
        let user = context.and_then(|context| context.run_as_user);
        let group = context.and_then(|context| context.run_as_group);
        // A user that the agent's image does not define has the group 0.
        let default_group = if user.is_some() {
            0
        } else {
            DEFAULT_GROUP.into()
        };
        attributes.insert(
            USER_ANNOTATION.into(),
            user.unwrap_or(DEFAULT_USER.into()).to_string(),
        );
        attributes.insert(
            GROUP_ANNOTATION.into(),
            group.unwrap_or(default_group).to_string(),
        );
    } else if annotations.is_enabled(VaultAgent, "agent-run-as-same-user")? {
        let user = spec
            .containers
            .first()
            .and_then(|container| container.security_context.as_ref()?.run_as_user)
            .filter(|user| *user != 0)
            .ok_or(InjectionError::MissingRunAsUser)
            .in_field("vault.hashicorp.com/agent-run-as-same-user")?;
        attributes.insert(USER_ANNOTATION.into(), user.to_string());
    }
    Ok(())
}

/// Returns the audience of the token that the agent would have logged in with. Kubelet issues the
/// token that keymount uses, so no other property of the pod's token file matters.
fn find_token_audience<'a>(
    annotations: PodAnnotations,
    spec: &'a PodSpec,
) -> Result<Option<&'a String>, Error> {
    let volume_name = annotations.get(VaultAgent, "agent-service-account-token-volume-name");
    let token_path = annotations
        .get(VaultAgent, "auth-config-token-path")
        .or_else(|| annotations.get(VaultAgent, "auth-config-path"))
        .filter(|path| path.value() != DEFAULT_TOKEN_PATH);
    let (annotation, volume) = match (volume_name, token_path) {
        (Some(name), _) => (name, find_volume(spec, name.value())),
        (None, Some(path)) => (
            path,
            find_mounted_file(annotations, spec, path.value()).map(|file| file.volume),
        ),
        (None, None) => return Ok(None),
    };
    let projections = volume
        .and_then(|volume| volume.projected.as_ref()?.sources.as_deref())
        .unwrap_or_default();
    match projections
        .iter()
        .find_map(|projection| projection.service_account_token.as_ref())
    {
        Some(token) => Ok(token.audience.as_ref()),
        None => Err(Error::new(
            annotation.key,
            InjectionError::TokenNotProjected,
        )),
    }
}
