//! Builds the Plan for the files that Vault Agent Injector annotations declare.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use keymount_common::json;
use keymount_template::{Template, TemplateOptions};
use keymount_vault::VaultRequest;

use crate::annotations::AnnotationDialect::{Keymount, VaultAgent};
pub use crate::annotations::list_secret_names;
use crate::annotations::{Annotation, PodAnnotations};
use crate::context::VolumeContext;
use crate::error::{AnnotationError, Error, FieldContext};
use crate::file_name::{FileName, InvalidFileName};
use crate::model::{
    DEFAULT_FILE_MODE, FileMapping, LoginConfig, OutputPresence, OutputSource, Plan, PlanOutput,
    RefreshPolicy, ValueEncoding, VolumeLayout,
};
use crate::pod_info::PodInfo;
use crate::vault_config::{MAX_POLL_INTERVAL, MIN_POLL_INTERVAL};

/// A volume attribute: the mount path that identifies which of the pod's secrets the volume has.
pub const DIRECTORY_ATTRIBUTE: &str = "keymount.dev/folder";
/// The mount path of secrets whose annotations specify none.
pub const DEFAULT_MOUNT_PATH: &str = "/vault/secrets";

// The Vault Agent's defaults.
pub(crate) const DEFAULT_USER: u32 = 100;
pub(crate) const DEFAULT_GROUP: u32 = 1000;
const DEFAULT_POLL_INTERVAL: Duration = Duration::from_mins(5);
const DEFAULT_REVOKE_GRACE: Duration = Duration::from_secs(5);
const TOKEN_FILE_MODE: u32 = 0o640;

const MAX_SECRET_COUNT: usize = 1024;
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_mins(5);
const MAX_REVOKE_GRACE: Duration = Duration::from_hours(1);

/// Like [`list_secret_names`], but fails if there are too many.
pub(crate) fn list_secret_names_checked(
    annotations: PodAnnotations<'_>,
) -> Result<BTreeSet<&str>, Error> {
    let names = list_secret_names(annotations);
    if names.len() > MAX_SECRET_COUNT {
        let reason = AnnotationError::TooManySecrets {
            max_count: MAX_SECRET_COUNT,
        };
        return Err(Error::new("annotations", reason));
    }
    Ok(names)
}

/// Returns the mount path of the secret `secret_name`. With `None`, returns that of the token and
/// of the `vault-secrets` volume.
pub fn resolve_mount_path<'a>(
    annotations: PodAnnotations<'a>,
    secret_name: Option<&str>,
) -> Result<&'a str, Error> {
    secret_name
        .and_then(|name| annotations.get(VaultAgent, &format!("secret-volume-path-{name}")))
        .or_else(|| annotations.get(VaultAgent, "secret-volume-path"))
        .map_or(Ok(DEFAULT_MOUNT_PATH), parse_mount_path)
}

pub(crate) fn parse_mount_path(annotation: Annotation<'_>) -> Result<&str, Error> {
    let path = annotation.value().trim_end_matches('/');
    if path.is_empty() || path.split('/').any(|component| component == "..") {
        return Err(Error::new(
            annotation.key,
            AnnotationError::InvalidMountPath,
        ));
    }
    Ok(path)
}

pub(crate) fn build_plan(context: VolumeContext, login: Arc<LoginConfig>) -> Result<Plan, Error> {
    let annotations = context.annotations;
    let mount_path = annotations
        .0
        .get(DIRECTORY_ATTRIBUTE)
        .map_or(DEFAULT_MOUNT_PATH, String::as_str);
    let outputs = build_outputs(context, mount_path)?;
    let refresh_policy = parse_refresh_policy(context)?;
    let layout = VolumeLayout::Writable {
        user: parse_id(annotations, "agent-run-as-user")?.unwrap_or(DEFAULT_USER),
        group: parse_id(annotations, "agent-run-as-group")?.unwrap_or(DEFAULT_GROUP),
        mount_path: mount_path.to_owned(),
        restore_deleted: !refresh_policy.fetch_once,
    };
    let blocking = annotations
        .get_bool(VaultAgent, "agent-pre-populate")?
        .unwrap_or(true);
    Ok(Plan {
        login,
        outputs,
        refresh_policy,
        layout,
        blocking,
    })
}

/// Builds the outputs that belong to the volume at `mount_path`.
fn build_outputs(context: VolumeContext, mount_path: &str) -> Result<Vec<PlanOutput>, Error> {
    let annotations = context.annotations;
    let mut outputs = Vec::new();
    for name in list_secret_names_checked(annotations)? {
        if resolve_mount_path(annotations, Some(name))? == mount_path {
            outputs.push(AgentSecret { annotations, name }.build_output(context.pod)?);
        }
    }
    if annotations.is_enabled(VaultAgent, "agent-inject-token")?
        && resolve_mount_path(annotations, None)? == mount_path
    {
        outputs.push(build_token_output());
    }
    let file_names = outputs.iter().filter_map(|output| output.name.as_ref());
    if let Some(name) = FileName::find_conflict(file_names) {
        let path = format!("{mount_path}/{name}");
        return Err(Error::new(
            "annotations",
            AnnotationError::ConflictingFileName { path },
        ));
    }
    Ok(outputs)
}

fn build_token_output() -> PlanOutput {
    PlanOutput {
        name: FileName::new("token").ok(),
        mode: TOKEN_FILE_MODE,
        source: OutputSource::Response {
            request: VaultRequest::for_pod_token(),
            mapping: FileMapping::Key {
                key: "token".into(),
                encoding: ValueEncoding::Utf8,
            },
        },
        presence: OutputPresence::Required,
        per_pod: true,
    }
}

/// The annotations that end in `-NAME`, for one secret.
#[derive(Clone, Copy)]
pub(crate) struct AgentSecret<'a> {
    pub(crate) annotations: PodAnnotations<'a>,
    pub(crate) name: &'a str,
}

impl<'a> AgentSecret<'a> {
    pub(crate) fn get_annotation(self, prefix: &str) -> Option<Annotation<'a>> {
        self.annotations
            .get(VaultAgent, &format!("{prefix}-{}", self.name))
    }

    fn get_bool(self, prefix: &str) -> Result<Option<bool>, Error> {
        self.annotations
            .get_bool(VaultAgent, &format!("{prefix}-{}", self.name))
    }

    /// Returns template options with this secret's delimiters.
    pub(crate) fn build_template_options(self, error_on_missing_key: bool) -> TemplateOptions {
        let get_delimiter = |prefix| {
            self.get_annotation(prefix)
                .map(|delimiter| delimiter.value().to_owned())
        };
        TemplateOptions {
            left_delimiter: get_delimiter("agent-template-left-delim"),
            right_delimiter: get_delimiter("agent-template-right-delim"),
            error_on_missing_key,
        }
    }

    fn build_output(self, pod: &PodInfo) -> Result<PlanOutput, Error> {
        let (declaration, template) = self.parse_template(pod)?;
        Ok(PlanOutput {
            name: Some(self.parse_file_name(declaration)?),
            mode: self.parse_file_mode()?,
            source: OutputSource::Template(template),
            presence: OutputPresence::Required,
            per_pod: PodInfo::is_per_pod(declaration.raw_value),
        })
    }

    /// Returns the annotation that declares the secret, and the secret's template.
    fn parse_template(self, pod: &PodInfo) -> Result<(Annotation<'a>, Template), Error> {
        let error_on_missing_key = self.get_bool("error-on-missing-key")?.unwrap_or(false);
        if let Some(inline) = self.get_annotation("agent-inject-template") {
            let options = self.build_template_options(error_on_missing_key);
            return Ok((
                inline,
                Template::parse(inline.raw_value, options).in_field(inline.key)?,
            ));
        }
        // The webhook has already converted each resolvable template file to an inline template.
        if self.get_annotation("agent-inject-template-file").is_none()
            && let Some(path) = self.get_annotation("agent-inject-secret")
        {
            let source = build_default_template(self.annotations, path, pod)?;
            return Ok((
                path,
                Template::parse(&source, TemplateOptions::default()).in_field(path.key)?,
            ));
        }
        let field = format!(
            "vault.hashicorp.com/agent-inject-template-file-{}",
            self.name
        );
        Err(Error::new(field, AnnotationError::UnresolvedTemplateFile))
    }

    fn parse_file_name(self, declaration: Annotation) -> Result<FileName, Error> {
        let secret_setting = self.get_bool("preserve-secret-case")?;
        let pod_setting = self
            .annotations
            .get_bool(VaultAgent, "preserve-secret-case")?;
        if let Some(file) = self.get_annotation("agent-inject-file") {
            return file.parse_with(normalize_file_name);
        }
        let file_name = match secret_setting.or(pod_setting) {
            Some(true) => FileName::new(self.name),
            _ => FileName::new(&self.name.to_lowercase()),
        };
        file_name.in_field(declaration.key)
    }

    fn parse_file_mode(self) -> Result<u32, Error> {
        let Some(annotation) = self.get_annotation("agent-inject-perms") else {
            return Ok(DEFAULT_FILE_MODE);
        };
        match u32::from_str_radix(annotation.value(), 8) {
            Ok(0) => Ok(DEFAULT_FILE_MODE),
            Ok(mode @ ..=0o777) => Ok(mode),
            _ => Err(Error::new(annotation.key, AnnotationError::InvalidMode)),
        }
    }
}

/// The agent joins `path` to the mount path, even if `path` is absolute.
fn normalize_file_name(path: &str) -> Result<FileName, InvalidFileName> {
    let components: Vec<_> = path
        .split('/')
        .filter(|component| !matches!(*component, "" | "."))
        .collect();
    FileName::new(&components.join("/"))
}

/// Returns the source of the template that the agent uses for a secret with only a `path`.
fn build_default_template(
    annotations: PodAnnotations,
    path: Annotation,
    pod: &PodInfo,
) -> Result<String, Error> {
    let expanded_path = path.parse_with(|path| pod.expand_placeholders(path))?;
    VaultRequest::new("GET", &expanded_path, None).in_field(path.key)?;
    let body = match annotations.get(VaultAgent, "agent-inject-default-template") {
        Some(format) if format.value() == "json" => "{{ toJSON .Data }}\n",
        Some(format) if format.value() != "map" => {
            return Err(Error::new(
                format.key,
                AnnotationError::InvalidDefaultTemplate,
            ));
        }
        _ => "{{ range $key, $value := .Data }}{{ $key }}: {{ $value }}\n{{ end }}",
    };
    let mut quoted_path = String::new();
    json::encode_string(&expanded_path, &mut quoted_path);
    Ok(["{{ with secret ", &quoted_path, " }}", body, "{{ end }}"].concat())
}

/// Unset annotations have the agent's defaults, or keymount's if the pod has opted in to keymount.
fn parse_refresh_policy(context: VolumeContext) -> Result<RefreshPolicy, Error> {
    let annotations = context.annotations;
    let uses_keymount_defaults = annotations.requests_injection(Keymount)?;
    let poll_interval = match get_duration(annotations, "template-static-secret-render-interval")? {
        Some(interval) if !interval.is_zero() => {
            interval.clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)
        }
        _ if uses_keymount_defaults => context.config.refresh_interval,
        _ => DEFAULT_POLL_INTERVAL,
    };
    let mut policy = RefreshPolicy::from_poll_interval(poll_interval);

    if let Some(threshold) = annotations.get(VaultAgent, "template-lease-renewal-threshold") {
        policy.reissue_percent = threshold.parse_with(parse_reissue_percent)?;
    }

    let min_backoff = get_duration(annotations, "auth-min-backoff")?;
    let max_backoff = get_duration(annotations, "auth-max-backoff")?;
    if min_backoff.is_some() || max_backoff.is_some() {
        policy.backoff = Some((
            min_backoff
                .unwrap_or(MIN_BACKOFF)
                .clamp(MIN_BACKOFF, MAX_BACKOFF),
            max_backoff
                .unwrap_or(MAX_BACKOFF)
                .clamp(MIN_BACKOFF, MAX_BACKOFF),
        ));
    }

    policy.fetch_once = annotations.is_enabled(VaultAgent, "agent-pre-populate-only")?;
    if policy.fetch_once && annotations.get_bool(VaultAgent, "agent-pre-populate")? == Some(false) {
        let field = "vault.hashicorp.com/agent-pre-populate-only";
        return Err(Error::new(field, AnnotationError::RequiresPrePopulate));
    }

    let grace =
        get_duration(annotations, "agent-revoke-grace")?.map(|grace| grace.min(MAX_REVOKE_GRACE));
    policy.revoke_after = match annotations.get_bool(VaultAgent, "agent-revoke-on-shutdown")? {
        _ if policy.fetch_once => None,
        Some(true) => Some(grace.unwrap_or(DEFAULT_REVOKE_GRACE)),
        None if uses_keymount_defaults => Some(grace.unwrap_or_default()),
        _ => None,
    };
    Ok(policy)
}

fn parse_reissue_percent(threshold: &str) -> Result<u8, AnnotationError> {
    match threshold.parse::<f64>() {
        Ok(fraction) if fraction > 0.0 && fraction <= 1.0 => {
            Ok((fraction * 100.0).round().clamp(5.0, 98.0) as u8)
        }
        _ => Err(AnnotationError::InvalidThreshold),
    }
}

fn parse_id(annotations: PodAnnotations, name: &str) -> Result<Option<u32>, Error> {
    let Some(annotation) = annotations.get(VaultAgent, name) else {
        return Ok(None);
    };
    annotation
        .parse_with(|id| id.parse().map_err(|_| AnnotationError::InvalidId))
        .map(Some)
}

fn get_duration(annotations: PodAnnotations, name: &str) -> Result<Option<Duration>, Error> {
    annotations
        .get(VaultAgent, name)
        .map(|annotation| annotation.parse_with(parse_duration))
        .transpose()
}

/// Parses a duration as Vault does: a number without a unit is seconds.
pub(crate) fn parse_duration(value: &str) -> Result<Duration, AnnotationError> {
    match value.parse() {
        Ok(seconds) => Ok(Duration::from_secs(seconds)),
        Err(_) => humantime::parse_duration(value).map_err(|_| AnnotationError::InvalidDuration),
    }
}
