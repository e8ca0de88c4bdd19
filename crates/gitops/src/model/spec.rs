//! An Application's spec, parsed and validated.

use std::time::Duration;

use keymount_api::application::{ApplicationSpec, AutomatedSyncPolicy, FieldError, parse_field};
use keymount_api::application_status::ResourceKey;
use keymount_api::source::ApplicationSource;
use keymount_common::backoff::Backoff;
use serde_json::Value;
use wildmatch::WildMatch;

use super::app_of_apps::is_child_resource;
use super::application_info::ApplicationInfo;
use super::sync_options::{SyncOptions, UnsupportedOptionError};
use crate::ssa::ignore_differences::{IgnoreRule, IgnoreRuleError};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
const DEFAULT_INITIAL_RETRY_DELAY: Duration = Duration::from_secs(5);
const DEFAULT_MAX_RETRY_DELAY: Duration = Duration::from_secs(180);
const DEFAULT_RETRY_FACTOR: u16 = 2;
const MAX_DURATION_SECONDS: u64 = 30 * 86_400;

/// An Application's spec in which every field is supported and well formed.
pub struct ValidatedSpec {
    /// The spec as written, with the default project and without its sources.
    pub raw: ApplicationSpec,
    /// The sources, whether `spec.source` or `spec.sources` gave them.
    pub sources: Vec<ApplicationSource>,
    /// `spec.syncPolicy.automated`, unless it is disabled.
    pub automated: Option<AutomatedSyncPolicy>,
    pub(crate) options: SyncOptions,
    pub(crate) ignore_rules: Vec<IgnoreRule>,
    /// The timeout of each wait in a sync.
    pub(crate) timeout: Duration,
    retry_backoff: Backoff,
}

/// Why an Application's spec is invalid.
#[derive(Debug, thiserror::Error)]
pub enum SpecError {
    /// A field is unknown or has the wrong type.
    #[error(transparent)]
    Field(#[from] FieldError),
    /// The spec has neither `source` nor `sources`.
    #[error("spec.source is missing")]
    MissingSource,
    /// A sync option is not supported.
    #[error("spec.syncPolicy.syncOptions: {0}")]
    SyncOption(UnsupportedOptionError),
    /// A rule of `ignoreDifferences` is invalid.
    #[error("spec.ignoreDifferences[{index}]: {error}")]
    IgnoreRule {
        /// The index of the rule.
        index: usize,
        /// What is wrong with it.
        error: IgnoreRuleError,
    },
    /// A duration is malformed or out of range.
    #[error("spec.syncPolicy.{field}: {value:?} is not a duration from 1s to 30d")]
    Duration {
        /// The path of the field below `spec.syncPolicy`.
        field: &'static str,
        /// The value as written.
        value: String,
    },
}

impl ValidatedSpec {
    /// Parses the `spec` field of an Application.
    pub fn parse(spec: &Value) -> Result<Self, SpecError> {
        let mut raw: ApplicationSpec = parse_field("spec", spec)?;
        let single_source = raw.source.take();
        let mut sources = std::mem::take(&mut raw.sources);
        if sources.is_empty() {
            sources = vec![single_source.ok_or(SpecError::MissingSource)?];
        }
        if raw.project.is_empty() {
            raw.project = "default".into();
        }

        let policy = &raw.sync_policy;
        let mut options = SyncOptions {
            stop_on_conflict: raw.stop_on_conflict,
            ..SyncOptions::default()
        };
        for list in &policy.sync_options {
            options.set_options(list).map_err(SpecError::SyncOption)?;
        }
        let mut ignore_rules = Vec::new();
        for (index, rule) in raw.ignore_differences.iter().enumerate() {
            ignore_rules.push(
                IgnoreRule::parse(rule).map_err(|error| SpecError::IgnoreRule { index, error })?,
            );
        }
        let timeout = parse_duration("timeout", &policy.timeout, DEFAULT_TIMEOUT)?;
        let backoff = &policy.retry.backoff;
        let initial_delay = parse_duration(
            "retry.backoff.duration",
            &backoff.duration,
            DEFAULT_INITIAL_RETRY_DELAY,
        )?;
        let max_delay = parse_duration(
            "retry.backoff.maxDuration",
            &backoff.max_duration,
            DEFAULT_MAX_RETRY_DELAY,
        )?;
        let factor = backoff.factor.unwrap_or(DEFAULT_RETRY_FACTOR).max(1);
        Ok(Self {
            automated: policy
                .automated
                .clone()
                .filter(|automated| automated.enabled != Some(false)),
            retry_backoff: Backoff::new(initial_delay, max_delay).with_factor(factor.into()),
            raw,
            sources,
            options,
            ignore_rules,
            timeout,
        })
    }

    /// Returns the registry's view of this spec. The fields that come from metadata have their defaults.
    pub fn to_application_info(&self) -> ApplicationInfo {
        ApplicationInfo {
            sources: self.sources.clone(),
            priority: self.raw.priority,
            is_automated: self.applies_automatically(),
            ..ApplicationInfo::default()
        }
    }

    /// Returns whether syncs are automated and prune.
    pub fn is_auto_prune_enabled(&self) -> bool {
        self.automated
            .as_ref()
            .is_some_and(|automated| automated.prune)
    }

    pub(crate) fn is_self_heal_enabled(&self) -> bool {
        self.automated
            .as_ref()
            .is_some_and(|automated| automated.self_heal)
    }

    /// Returns whether syncs are automated and not limited by `compareOnly`.
    pub(crate) fn applies_automatically(&self) -> bool {
        self.automated.is_some() && !self.raw.compare_only
    }

    /// Returns whether `compareOnly` allows applying or deleting the resource `key`.
    pub(crate) fn allows_write(&self, key: &ResourceKey) -> bool {
        !self.raw.compare_only || is_child_resource(key)
    }

    /// Returns whether `key` is a child that `skipChildren` excludes.
    pub(crate) fn skips_child(&self, key: &ResourceKey) -> bool {
        is_child_resource(key)
            && self
                .raw
                .skip_children
                .iter()
                .any(|pattern| WildMatch::new(pattern).matches(&key.name))
    }

    /// Returns the delay before the next retry of a sync that has had `retry_count` retries, or `None`
    /// if it has reached its limit. `default_limit` applies if the spec sets none; `None` is unlimited.
    pub(crate) fn compute_retry_delay(
        &self,
        retry_count: u32,
        default_limit: Option<u32>,
    ) -> Option<Duration> {
        let limit = match self.raw.sync_policy.retry.limit {
            // A negative limit means no limit.
            Some(limit) => u32::try_from(limit).ok(),
            None => default_limit,
        };
        if limit.is_some_and(|limit| retry_count >= limit) {
            return None;
        }
        Some(
            self.retry_backoff
                .compute_delay(retry_count.saturating_add(1)),
        )
    }
}

/// Parses the duration `value` of `field`. A bare number is in seconds, as in Argo CD.
fn parse_duration(
    field: &'static str,
    value: &str,
    default: Duration,
) -> Result<Duration, SpecError> {
    if value.is_empty() {
        return Ok(default);
    }
    let parsed = match value.parse() {
        Ok(seconds) => Ok(Duration::from_secs(seconds)),
        Err(_) => humantime::parse_duration(value),
    };
    match parsed {
        Ok(duration) if (1..=MAX_DURATION_SECONDS).contains(&duration.as_secs()) => Ok(duration),
        _ => Err(SpecError::Duration {
            field,
            value: value.into(),
        }),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse_with_source(mut spec: Value) -> Result<ValidatedSpec, SpecError> {
        spec["source"] = json!({"repoURL": "https://git.test/a"});
        ValidatedSpec::parse(&spec)
    }

    #[test]
    fn unsupported_fields_are_rejected_by_name() {
        for (spec, expected) in [
            (
                json!({"sourceHydrator": {}}),
                "spec.sourceHydrator is not supported",
            ),
            (
                json!({"syncPolicy": {"automated": {"prunee": true}}}),
                "spec.syncPolicy.automated.prunee is not",
            ),
            (
                json!({"syncPolicy": {"syncOptions": ["Prune=maybe"]}}),
                "\"Prune=maybe\" is not supported",
            ),
            (
                json!({"syncPolicy": {"timeout": "soon"}}),
                "spec.syncPolicy.timeout",
            ),
            (
                json!({"ignoreDifferences": [{"kind": "A", "jqPathExpressions": [".a | keys"]}]}),
                "ignoreDifferences[0]",
            ),
        ] {
            let error = parse_with_source(spec).err().unwrap().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn automation_is_enabled_unless_block_is_null_or_disabled() {
        let is_automated = |block| {
            parse_with_source(json!({"syncPolicy": {"automated": block}}))
                .unwrap()
                .automated
                .is_some()
        };
        assert!(is_automated(json!({})));
        assert!(!is_automated(json!(null)));
        assert!(!is_automated(json!({"enabled": false})));
    }

    #[test]
    fn retry_delay_grows_to_maximum_and_stops_at_limit() {
        let compute_delays = |retry, default_limit| {
            let spec = parse_with_source(json!({"syncPolicy": {"retry": retry}})).unwrap();
            [0, 1, 2, 90].map(|count| {
                spec.compute_retry_delay(count, default_limit)
                    .map(|delay| delay.as_secs())
            })
        };
        assert_eq!(
            compute_delays(json!({}), None),
            [Some(5), Some(10), Some(20), Some(180)]
        );
        assert_eq!(compute_delays(json!({}), Some(0)), [None; 4]);
        assert_eq!(compute_delays(json!({"limit": -1}), Some(0))[3], Some(180));
        let custom = json!({"limit": 2, "backoff": {"duration": "2", "factor": 3}});
        assert_eq!(compute_delays(custom, None), [Some(2), Some(6), None, None]);
    }
}
