//! The annotations of Argo CD and Helm that set a resource's hook phases, wave and sync options.

use keymount_common::text::truncate_bytes;
use serde_json::Value;

use super::sync_options::{DeletionPolicy, SyncOptions, UnsupportedOptionError};
use super::tracking::get_annotation;

// In each pair, Argo CD's annotation takes precedence over Helm's.
const HOOK_ANNOTATIONS: [&str; 2] = ["argocd.argoproj.io/hook", "helm.sh/hook"];
const WAVE_ANNOTATIONS: [&str; 2] = ["argocd.argoproj.io/sync-wave", "helm.sh/hook-weight"];
const DELETE_POLICY_ANNOTATIONS: [&str; 2] = [
    "argocd.argoproj.io/hook-delete-policy",
    "helm.sh/hook-delete-policy",
];
const SYNC_OPTIONS_ANNOTATION: &str = "argocd.argoproj.io/sync-options";
const MAX_QUOTED_VALUE_BYTES: usize = 64;

/// A phase of a sync or of a cascading deletion, in execution order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum SyncPhase {
    PreSync,
    Sync,
    PostSync,
    SyncFail,
    PreDelete,
    PostDelete,
}

/// One wave of one phase. Stages are ordered by phase, then by wave.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SyncStage {
    pub(crate) phase: SyncPhase,
    pub(crate) wave: i32,
}

/// When the object of a hook is deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct HookDeletePolicy {
    pub(crate) before_creation: bool,
    pub(crate) on_success: bool,
    pub(crate) on_failure: bool,
}

/// The parsed annotations of one object.
pub(crate) struct SyncAnnotations {
    /// In execution order. Empty if the object is never applied.
    pub(crate) stages: Vec<SyncStage>,
    /// `None` unless the object is a hook.
    pub(crate) hook: Option<HookDeletePolicy>,
    pub(crate) options: SyncOptions,
}

/// Why an annotation is invalid.
#[derive(Debug, thiserror::Error)]
pub enum AnnotationError {
    /// The wave annotation of this name is not an integer.
    #[error("{0} must be an integer")]
    InvalidWave(&'static str),
    /// A hook phase or delete policy is unknown.
    #[error("{annotation}: {value:?} is not supported")]
    UnsupportedValue {
        /// The name of the annotation.
        annotation: &'static str,
        /// The start of the unknown list entry.
        value: String,
    },
    /// A sync option is not supported.
    #[error("{SYNC_OPTIONS_ANNOTATION}: {0}")]
    SyncOption(UnsupportedOptionError),
}

/// An annotation that is present and not empty.
struct NamedAnnotation<'a> {
    name: &'static str,
    value: &'a str,
}

impl SyncAnnotations {
    /// Parses the annotations of `object`. Its sync options override `default_options`.
    pub(crate) fn parse(
        object: &Value,
        default_options: &SyncOptions,
    ) -> Result<Self, AnnotationError> {
        let wave = match find_annotation(object, WAVE_ANNOTATIONS) {
            Some(wave) => wave
                .value
                .parse()
                .map_err(|_| AnnotationError::InvalidWave(wave.name))?,
            None => 0,
        };
        let mut options = default_options.clone();
        if get_annotation(object, "helm.sh/resource-policy") == Some("keep") {
            options.delete = DeletionPolicy::Never;
        }
        let option_list = get_annotation(object, SYNC_OPTIONS_ANNOTATION).unwrap_or_default();
        options
            .set_options(option_list)
            .map_err(AnnotationError::SyncOption)?;

        match find_annotation(object, HOOK_ANNOTATIONS) {
            Some(phases) if phases.value != "crd-install" => Ok(Self {
                stages: parse_hook_stages(&phases, wave)?,
                hook: Some(parse_delete_policy(object)?),
                options,
            }),
            _ => Ok(Self {
                stages: vec![SyncStage {
                    phase: SyncPhase::Sync,
                    wave,
                }],
                hook: None,
                options,
            }),
        }
    }
}

/// Returns whether `object` has a hook annotation of Argo CD or Helm.
pub(crate) fn has_hook_annotation(object: &Value) -> bool {
    HOOK_ANNOTATIONS
        .iter()
        .any(|name| get_annotation(object, name).is_some())
}

impl NamedAnnotation<'_> {
    fn iter_entries(&self) -> impl Iterator<Item = &str> {
        self.value.split(',').map(str::trim)
    }

    fn reject_entry(&self, entry: &str) -> AnnotationError {
        AnnotationError::UnsupportedValue {
            annotation: self.name,
            value: truncate_bytes(entry, MAX_QUOTED_VALUE_BYTES).into(),
        }
    }
}

/// Returns the first of `names` that `object` has, unless that one is empty.
fn find_annotation<'a>(object: &'a Value, names: [&'static str; 2]) -> Option<NamedAnnotation<'a>> {
    let annotation = names.into_iter().find_map(|name| {
        Some(NamedAnnotation {
            name,
            value: get_annotation(object, name)?,
        })
    });
    annotation.filter(|annotation| !annotation.value.is_empty())
}

fn parse_hook_stages(
    phases: &NamedAnnotation,
    wave: i32,
) -> Result<Vec<SyncStage>, AnnotationError> {
    let mut stages = Vec::new();
    for entry in phases.iter_entries() {
        let phase = match entry {
            "PreSync" | "pre-install" | "pre-upgrade" | "crd-install" => SyncPhase::PreSync,
            "Sync" => SyncPhase::Sync,
            "PostSync" | "post-install" | "post-upgrade" => SyncPhase::PostSync,
            "SyncFail" => SyncPhase::SyncFail,
            "PreDelete" | "pre-delete" => SyncPhase::PreDelete,
            "PostDelete" | "post-delete" => SyncPhase::PostDelete,
            "Skip" | "test" | "test-success" | "test-failure" | "pre-rollback"
            | "post-rollback" | "" => continue,
            _ => return Err(phases.reject_entry(entry)),
        };
        stages.push(SyncStage { phase, wave });
    }
    stages.sort();
    stages.dedup();
    Ok(stages)
}

fn parse_delete_policy(object: &Value) -> Result<HookDeletePolicy, AnnotationError> {
    let mut policy = HookDeletePolicy::default();
    let Some(annotation) = find_annotation(object, DELETE_POLICY_ANNOTATIONS) else {
        return Ok(HookDeletePolicy {
            before_creation: true,
            ..policy
        });
    };
    for entry in annotation.iter_entries() {
        match entry {
            "BeforeHookCreation" | "before-hook-creation" => policy.before_creation = true,
            "HookSucceeded" | "hook-succeeded" => policy.on_success = true,
            "HookFailed" | "hook-failed" => policy.on_failure = true,
            _ => return Err(annotation.reject_entry(entry)),
        }
    }
    Ok(policy)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse_annotations(annotations: Value) -> Result<SyncAnnotations, AnnotationError> {
        SyncAnnotations::parse(
            &json!({"metadata": {"annotations": annotations}}),
            &SyncOptions::default(),
        )
    }

    #[test]
    fn helm_hooks_map_to_phases_and_argo_annotations_take_precedence() {
        let helm = parse_annotations(json!({
            "helm.sh/hook": "post-install, pre-upgrade,pre-install,test",
            "helm.sh/hook-weight": "-5",
            "helm.sh/hook-delete-policy": "hook-succeeded",
        }))
        .unwrap();
        let expected_stages =
            [SyncPhase::PreSync, SyncPhase::PostSync].map(|phase| SyncStage { phase, wave: -5 });
        assert_eq!(helm.stages, expected_stages);
        assert_eq!(
            helm.hook,
            Some(HookDeletePolicy {
                before_creation: false,
                on_success: true,
                on_failure: false
            })
        );

        let both = parse_annotations(
            json!({"helm.sh/hook": "pre-install", "argocd.argoproj.io/hook": "Skip"}),
        );
        assert_eq!(both.unwrap().stages, []);
        assert_eq!(
            parse_annotations(json!({"helm.sh/hook": "crd-install"}))
                .unwrap()
                .hook,
            None
        );
        let misspelled = parse_annotations(json!({"argocd.argoproj.io/hook": "Presync"}));
        assert!(
            misspelled
                .err()
                .unwrap()
                .to_string()
                .contains("\"Presync\"")
        );

        let options = parse_annotations(json!({"helm.sh/resource-policy": "keep"}))
            .unwrap()
            .options;
        assert_eq!(
            (options.prune, options.delete),
            (DeletionPolicy::Allowed, DeletionPolicy::Never)
        );
    }
}
