//! One volume of a pod: its source, its current files and its ongoing failures.

mod files;
mod secret_sync;
mod source;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use keymount_api::class_cache::ClassWatch;
use keymount_api::event::EventReason;
use keymount_api::{PodRef, SecretObject};
use keymount_common::{clock, text};
use keymount_plan::injected_volume::VolumeKind;
use keymount_plan::{FileName, Plan, PodInfo, VolumeLayout};
use keymount_secrets::{SecretSet, Staleness};
use serde::{Deserialize, Serialize};

pub(crate) use self::files::RenderPhase;
use crate::context::NodeContext;
use crate::error::VolumeError;
use crate::filesystem::{FileDigests, TargetPath};
use crate::provider::ProviderPlugin;
use crate::request::{ProviderRequestData, PublishRequest};

/// A mounted volume, as it is stored in its pod's record. The serialized names are frozen: they are
/// node state format 1.
#[derive(Serialize, Deserialize)]
pub(crate) struct Volume {
    #[serde(rename = "target")]
    pub target: TargetPath,
    #[serde(rename = "kind")]
    pub kind: VolumeKind,
    #[serde(rename = "class")]
    pub class: String,
    #[serde(rename = "attributes")]
    attributes: BTreeMap<String, String>,
    #[serde(rename = "group")]
    pub fs_group: Option<u32>,
    /// Kept only while a provider plug-in may need it.
    #[serde(rename = "handed")]
    pub provider_data: ProviderRequestData,
    /// `None` until the class of an adopted volume has been loaded.
    #[serde(rename = "source")]
    source: Option<VolumeSource>,
    /// The version of the class that was loaded most recently, whether or not it was valid.
    #[serde(rename = "edition")]
    spec_version: String,
    #[serde(rename = "secret_objects")]
    secret_objects: Vec<SecretObject>,
    /// The version of each object, for the pod status.
    #[serde(rename = "versions")]
    pub versions: BTreeMap<String, String>,
    #[serde(rename = "digests")]
    digests: FileDigests,
    /// The files that the class produces, each with whether its content is specific to this pod.
    /// It is `None` until one render has produced all of them.
    #[serde(rename = "current")]
    current_files: Option<BTreeMap<FileName, bool>>,
    /// Whether kubelet has been told that the volume is ready.
    #[serde(rename = "started")]
    pub is_started: bool,
    /// When a file last changed while the pod was running.
    #[serde(rename = "changed_at")]
    pub changed_at: Option<SystemTime>,
    #[serde(rename = "answered")]
    pub handled_refresh_requests: HandledRefreshRequests,
    /// Why the login that the most recent refresh request triggered has failed.
    #[serde(rename = "login_problem")]
    pub login_error: Option<String>,
    /// Whether the controller has not received the current files yet.
    #[serde(rename = "offer_due")]
    pub secret_sync_due: bool,
    #[serde(skip)]
    pub runtime: RuntimeState,
}

/// What produces the files of a volume.
#[derive(Serialize, Deserialize)]
enum VolumeSource {
    #[serde(rename = "Vault")]
    Vault(Plan),
    #[serde(rename = "Plugin")]
    Plugin(ProviderPlugin),
}

/// The most recently handled value of the refresh annotation on each object that can have one. It
/// is stored as a two-element array.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "[Option<String>; 2]", into = "[Option<String>; 2]")]
pub(crate) struct HandledRefreshRequests {
    class: Option<String>,
    pod_status: Option<String>,
}

impl From<[Option<String>; 2]> for HandledRefreshRequests {
    fn from([class, pod_status]: [Option<String>; 2]) -> Self {
        Self { class, pod_status }
    }
}

impl From<HandledRefreshRequests> for [Option<String>; 2] {
    fn from(requests: HandledRefreshRequests) -> Self {
        [requests.class, requests.pod_status]
    }
}

impl HandledRefreshRequests {
    /// Returns the values separated by commas, or `None` if there are none.
    pub(crate) fn format_list(&self) -> Option<String> {
        match (&self.class, &self.pod_status) {
            (Some(class), Some(pod_status)) => Some(format!("{class},{pod_status}")),
            (Some(value), None) | (None, Some(value)) => Some(value.clone()),
            (None, None) => None,
        }
    }
}

/// The state of a volume that is not persisted. Each process derives it again.
#[derive(Default)]
pub(crate) struct RuntimeState {
    /// Set for a volume that has a class.
    pub class_watch: Option<Arc<ClassWatch>>,
    /// Whether this process has loaded the class. Its flags may differ from the previous process's.
    has_loaded_class: bool,
    /// When the files must be rendered again, unless a secret changes before then.
    pub render_due_at: Option<SystemTime>,
    /// The steps that are failing. Such a failure leaves the files unchanged.
    pub failed_steps: BTreeMap<VolumeStep, Staleness>,
    /// The error that the most recent Event about this volume reported.
    pub reported_error: Option<String>,
}

/// A step of a refresh that can fail independently of the others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum VolumeStep {
    LoadSource,
    WriteFiles,
    SyncSecrets,
}

/// The node and the pod that a volume belongs to.
pub(crate) struct PodContext<'a> {
    pub node: &'a NodeContext,
    pub pod: &'a PodRef,
    pub secrets: &'a mut SecretSet,
}

impl PodContext<'_> {
    fn build_pod_info(&self) -> PodInfo {
        PodInfo {
            namespace: self.pod.namespace.clone(),
            name: Some(self.pod.name.clone()),
            service_account: self.secrets.identity.service_account.clone(),
            host_ip: self.node.config.host_ip.clone(),
        }
    }

    fn emit_event(&self, reason: EventReason, message: &str) {
        self.node.emit_pod_event(self.pod, reason, message);
    }
}

impl Volume {
    /// Creates a volume that has no source yet, and starts watching its class if it has one.
    pub(crate) fn new(request: PublishRequest, node: &NodeContext) -> Self {
        let mut runtime = RuntimeState::default();
        if request.kind == VolumeKind::Class {
            runtime.class_watch = Some(
                node.classes
                    .watch_class(&request.pod.namespace, &request.class),
            );
        }
        Self {
            target: request.target,
            kind: request.kind,
            class: request.class,
            attributes: request.attributes,
            fs_group: request.fs_group,
            provider_data: request.provider_data,
            source: None,
            spec_version: String::new(),
            secret_objects: Vec::new(),
            versions: BTreeMap::new(),
            digests: FileDigests::default(),
            current_files: None,
            is_started: false,
            changed_at: None,
            handled_refresh_requests: HandledRefreshRequests::default(),
            login_error: None,
            secret_sync_due: false,
            runtime,
        }
    }

    /// Returns the ID of the volume in its pod's secret set. Node state stores this value.
    pub(crate) fn compute_id(&self) -> String {
        text::compute_stable_digest(&self.target.path().to_string_lossy())
    }

    /// Names the class or the injected volume, for messages.
    pub(crate) fn describe_origin(&self) -> String {
        match self.kind {
            VolumeKind::Class => format!("SecretProviderClass {:?}", self.class),
            VolumeKind::Injected | VolumeKind::Wrapper => {
                format!("injected volume {:?}", self.target.volume_name())
            }
        }
    }

    /// Returns the Plan of a volume that uses the built-in provider.
    pub(crate) fn plan(&self) -> Option<&Plan> {
        match &self.source {
            Some(VolumeSource::Vault(plan)) => Some(plan),
            Some(VolumeSource::Plugin(_)) | None => None,
        }
    }

    pub(crate) fn uses_plugin(&self) -> bool {
        matches!(self.source, Some(VolumeSource::Plugin(_)))
    }

    pub(crate) fn layout(&self) -> VolumeLayout {
        self.plan()
            .map_or(VolumeLayout::Atomic, |plan| plan.layout.clone())
    }

    /// Returns the `provider` metric label. It names only installed providers, so that classes
    /// cannot increase its cardinality.
    pub(crate) fn get_provider_label(&self, node: &NodeContext) -> &str {
        match &self.source {
            Some(VolumeSource::Vault(_)) => "vault",
            Some(VolumeSource::Plugin(plugin))
                if plugin.find_socket(&node.config.provider_dirs).is_some() =>
            {
                &plugin.name
            }
            Some(VolumeSource::Plugin(_)) | None => "unknown",
        }
    }

    /// Whether the latest version of the class requires files that the volume does not have.
    pub(crate) fn has_missing_files(&self) -> bool {
        self.runtime
            .failed_steps
            .keys()
            .any(|step| *step != VolumeStep::SyncSecrets)
    }

    /// Records the `result` of `step`. Consecutive failures keep the time of the first one.
    pub(crate) fn record_step_result(
        &mut self,
        step: VolumeStep,
        result: &Result<(), VolumeError>,
        node: &NodeContext,
    ) {
        let previous_failure = self.runtime.failed_steps.remove(&step);
        if let Err(error) = result {
            node.metrics.record_refresh_failure(error.metric_label());
            let since = previous_failure.map_or_else(clock::now, |failure| failure.since);
            self.runtime.failed_steps.insert(
                step,
                Staleness {
                    since,
                    message: error.to_string(),
                },
            );
        }
    }
}
