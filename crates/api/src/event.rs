//! Emits Kubernetes Events.

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use keymount_common::text;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};

use crate::client::{describe_error, has_status_code};
use crate::names::{FIELD_MANAGER, MAX_NAME_BYTES};

const MAX_MESSAGE_BYTES: usize = 2048;

/// The `reason` of an Event.
#[derive(Clone, Copy)]
pub enum EventReason {
    /// A SecretProviderClass has an unknown or ambiguous setting.
    ClassWarning,
    /// A pod's secrets could not be refreshed.
    SecretsStale,
    /// Stale secrets were refreshed successfully.
    SecretsRecovered,
    /// A pod's secret files changed.
    SecretsRotated,
    /// A pod started with cached values while Vault was unavailable.
    StartedDuringOutage,
    /// A Secret of `secretObjects` could not be written.
    SecretSyncFailed,
    /// A workload was restarted because its secrets changed.
    Restarted,
    /// The restart of a workload was deferred.
    RestartDeferred,
    /// An Application finished a sync.
    Synced,
    /// An Application reverted drift.
    SelfHealed,
    /// An Application has the error or warning condition of this type.
    Condition(&'static str),
}

impl EventReason {
    fn as_str(self) -> &'static str {
        match self {
            Self::ClassWarning => "ClassWarning",
            Self::SecretsStale => "SecretsStale",
            Self::SecretsRecovered => "SecretsRecovered",
            Self::SecretsRotated => "SecretsRotated",
            Self::StartedDuringOutage => "StartedDuringOutage",
            // The upstream driver's reason, which existing alerts may match.
            Self::SecretSyncFailed => "FailedToCreateSecret",
            Self::Restarted => "Restarted",
            Self::RestartDeferred => "RestartHeld",
            Self::Synced => "Synced",
            Self::SelfHealed => "Healed",
            Self::Condition(condition_type) => condition_type,
        }
    }

    fn to_event_type(self) -> &'static str {
        match self {
            Self::SecretsRecovered
            | Self::SecretsRotated
            | Self::Restarted
            | Self::Synced
            | Self::SelfHealed => "Normal",
            Self::ClassWarning
            | Self::SecretsStale
            | Self::StartedDuringOutage
            | Self::SecretSyncFailed
            | Self::RestartDeferred
            | Self::Condition(_) => "Warning",
        }
    }
}

/// Creates an Event about `object` in a background task. A failure is only logged.
///
/// The Event's name is derived from `object`, `reason` and `message`, so a repeated Event is
/// stored once until the API server expires it.
pub fn emit_event(client: &Client, object: ObjectReference, reason: EventReason, message: &str) {
    let namespace = object.namespace.as_deref().unwrap_or_default();
    let api = Api::<Event>::namespaced(client.clone(), namespace);
    let event = build_event(object, reason, message);
    tokio::spawn(async move {
        if let Err(error) = api.create(&PostParams::default(), &event).await
            && !has_status_code(&error, 409)
        {
            let error = describe_error(&error);
            tracing::debug!(reason = reason.as_str(), error, "cannot post an Event");
        }
    });
}

fn build_event(object: ObjectReference, reason: EventReason, message: &str) -> Event {
    let object_name = object.name.as_deref().unwrap_or_default();
    let uid = object.uid.as_deref().unwrap_or_default();
    let digest = text::compute_stable_digest(&format!("{uid}{}{message}", reason.as_str()));
    let name = text::shorten_name(&format!("{object_name}.{digest}"), MAX_NAME_BYTES);
    let now = Some(Time(Timestamp::now()));
    Event {
        metadata: ObjectMeta {
            name: Some(name),
            ..Default::default()
        },
        involved_object: object,
        reason: Some(reason.as_str().into()),
        type_: Some(reason.to_event_type().into()),
        message: Some(text::truncate_bytes(message, MAX_MESSAGE_BYTES).into()),
        source: Some(EventSource {
            component: Some(FIELD_MANAGER.into()),
            host: None,
        }),
        count: Some(1),
        first_timestamp: now.clone(),
        last_timestamp: now,
        ..Default::default()
    }
}
