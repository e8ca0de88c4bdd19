//! Reads one SecretProviderClass from Vault as one ServiceAccount, and writes its Secrets.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::FutureExt;
use k8s_openapi::ByteString;
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
use keymount_api::class_cache::{CachedClass, ClassLookupError, ClassState, ClassWatch};
use keymount_api::event::{EventReason, emit_event};
use keymount_api::{SecretProviderClass, describe_error, is_valid_name};
use keymount_common::backoff::Backoff;
use keymount_common::clock;
use keymount_plan::secret_objects::SecretData;
use keymount_plan::{Plan, PodInfo};
use keymount_secrets::{
    LeaseDisposal, RefreshMode, RenderFailure, RenderRequest, RenderResult, RenewalNotifier,
    SecretSet, StatelessMode, TokenRequester, VaultIdentity,
};
use kube::api::{PartialObjectMeta, PostParams};
use kube::{Api, Resource, ResourceExt};
use tokio::sync::watch;

use super::ServiceAccountMetadata;
use crate::context::ControllerContext;
use crate::metrics::GaugeGuard;
use crate::secret_sync::provenance::{SecretProvenance, SecretSource, SecretUpdate};
use crate::secret_sync::writer::{self, WriteError};

const WRITE_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(120));
/// The minimum that Kubernetes allows.
const TOKEN_EXPIRATION_SECONDS: i64 = 600;

/// The reason that a class is not synced. The message is reported in an Event.
#[derive(Debug, thiserror::Error)]
enum ClassSyncError {
    #[error(transparent)]
    ClassLookup(#[from] ClassLookupError),
    #[error(
        "only a class with provider: vault or openbao, and with secretObjects, can be \
         synced without a pod"
    )]
    UnsupportedClass,
    #[error(transparent)]
    InvalidClass(#[from] keymount_plan::Error),
    #[error(transparent)]
    Render(#[from] RenderFailure),
    #[error("the class was just edited")]
    ClassChanged,
    #[error(transparent)]
    Write(#[from] WriteError),
    /// The Secrets are written, but Vault has failed to refresh a value.
    #[error("{message}")]
    StaleValue { message: String },
    #[error("{}", describe_error(.0))]
    Api(Box<kube::Error>),
}

impl From<kube::Error> for ClassSyncError {
    fn from(error: kube::Error) -> Self {
        Self::Api(Box::new(error))
    }
}

/// The state of syncing one class for one ServiceAccount.
pub(super) struct ClassSync {
    context: Arc<ControllerContext>,
    account: ServiceAccountMetadata,
    class_name: String,
    class_watch: Arc<ClassWatch>,
    secrets: SecretSet,
    /// The version of the class that the previous reconciliation used.
    observed_class: Option<Arc<CachedClass>>,
    /// Whether the Kubernetes Secrets may differ from the values in `secrets`.
    needs_write: bool,
    /// The number of consecutive reconciliations that have left `needs_write` set.
    failure_count: u32,
    /// Present while the last reconciliation has failed.
    failure_gauge: Option<GaugeGuard>,
    /// The time of the next retry or refresh, if there is one.
    pub(super) due_at: Option<SystemTime>,
}

impl ClassSync {
    pub(super) fn new(
        context: Arc<ControllerContext>,
        account: ServiceAccountMetadata,
        class_name: &str,
    ) -> Self {
        let namespace = account.namespace().unwrap_or_default();
        let class_watch = context.class_cache.watch_class(&namespace, class_name);
        let requester = build_token_requester(context.create_api(&namespace), account.name_any());
        let uid = account.uid().unwrap_or_default();
        let identity =
            VaultIdentity::from_service_account(namespace, account.name_any(), uid, requester);
        Self {
            context,
            account,
            class_name: class_name.to_owned(),
            class_watch,
            secrets: SecretSet::new(identity),
            observed_class: None,
            needs_write: true,
            failure_count: 0,
            failure_gauge: None,
            due_at: Some(clock::now()),
        }
    }

    /// Returns a receiver of the changes to the class from now on.
    pub(super) fn subscribe_to_class(&self) -> watch::Receiver<ClassState> {
        let mut receiver = self.class_watch.state.clone();
        receiver.mark_unchanged();
        receiver
    }

    pub(super) fn subscribe_to_renewals(&self) -> Arc<RenewalNotifier> {
        self.secrets.notifier.clone()
    }

    /// Makes the next reconciliation write every key, including a previous leader's certificates.
    pub(super) fn force_full_write(&mut self) {
        self.secrets.stateless_mode = Some(StatelessMode::default());
        self.needs_write = true;
    }

    /// Syncs the Secrets, reports the result, and updates `due_at`.
    pub(super) async fn reconcile(&mut self) {
        match self.sync_secrets().await {
            Ok(()) => self.failure_gauge = None,
            Err(error) => self.report_failure(&error),
        }

        let retry_at = if self.needs_write {
            self.failure_count += 1;
            Some(clock::now() + WRITE_BACKOFF.compute_jittered_delay(self.failure_count))
        } else {
            self.failure_count = 0;
            None
        };
        let due_times = [
            retry_at,
            self.secrets.compute_next_refresh_time(),
            self.get_deferred_issue_time(),
        ];
        self.due_at = due_times.into_iter().flatten().min();
    }

    /// Returns the time until which the certificates of a previous leader are kept.
    fn get_deferred_issue_time(&self) -> Option<SystemTime> {
        self.secrets.stateless_mode?.issue_not_before
    }

    fn report_failure(&mut self, error: &ClassSyncError) {
        let message = format!("cannot sync the Secrets of {:?}: {error}", self.class_name);
        self.emit_account_event(EventReason::SecretSyncFailed, &message);
        if self.failure_gauge.is_some() {
            return;
        }
        let namespace = self.secrets.identity.namespace.clone();
        tracing::warn!(
            namespace,
            account = self.account.name_any(),
            class = self.class_name,
            "cannot sync Secrets: {error}"
        );
        let gauge = self
            .context
            .metrics
            .failing_account_syncs
            .get_or_create_owned(&[("namespace", namespace)]);
        self.failure_gauge = Some(GaugeGuard::new(gauge));
    }

    fn emit_account_event(&self, reason: EventReason, message: &str) {
        emit_event(
            &self.context.client,
            self.account.object_ref(&()),
            reason,
            message,
        );
    }

    async fn sync_secrets(&mut self) -> Result<(), ClassSyncError> {
        if self
            .get_deferred_issue_time()
            .is_some_and(|time| time <= clock::now())
        {
            self.force_full_write();
        }
        let class = match self.class_watch.wait_for_class().await {
            Ok(class) => class,
            Err(error) => {
                // Nothing is renewed for a class that no longer exists.
                self.secrets
                    .release_volume(&self.class_name, LeaseDisposal::KeepUntilExpiry);
                return Err(error.into());
            }
        };

        let mode = self.observe_class(&class).await?;
        if self
            .secrets
            .refresh_due_secrets(&self.context.secret_manager, mode)
            .await
        {
            self.needs_write = true;
        }
        // Only nodes export these failures as metrics. They are discarded so that they do not
        // accumulate.
        self.secrets.notifier.take_failures();
        if self.needs_write {
            self.write_secrets(&class).await?;
            self.needs_write = false;
        }

        match self.secrets.compute_health(&self.class_name).stale {
            Some(staleness) => Err(ClassSyncError::StaleValue {
                message: staleness.message,
            }),
            None => Ok(()),
        }
    }

    /// Compares `class` with its previous version, and returns how its values must be refreshed.
    async fn observe_class(&mut self, class: &Arc<CachedClass>) -> kube::Result<RefreshMode> {
        let mode = match &self.observed_class {
            None => {
                let issue_not_before = self.fetch_reissue_time(class).await?;
                self.secrets.stateless_mode = Some(StatelessMode { issue_not_before });
                RefreshMode::Scheduled
            }
            Some(previous) if previous.spec_version != class.spec_version => {
                self.force_full_write();
                RefreshMode::Forced(class.observed_at)
            }
            Some(previous) if previous.refresh_request != class.refresh_request => {
                self.needs_write = true;
                RefreshMode::Forced(class.observed_at)
            }
            Some(_) => RefreshMode::Scheduled,
        };
        self.observed_class = Some(class.clone());
        Ok(mode)
    }

    /// Returns the time until which the certificates that a previous leader wrote need no reissue.
    async fn fetch_reissue_time(&self, class: &CachedClass) -> kube::Result<Option<SystemTime>> {
        let secrets = self
            .context
            .create_api::<PartialObjectMeta<Secret>>(&self.secrets.identity.namespace);
        let mut reissue_times = Vec::new();
        for secret_object in &class.spec.secret_objects {
            let name = secret_object.secret_name.trim();
            if !is_valid_name(name) {
                continue;
            }
            let Some(secret) = secrets.get_opt(name).await? else {
                return Ok(None);
            };
            let provenance = SecretProvenance::from_metadata(&secret.metadata);
            let is_outdated = provenance.spec_version.as_ref() != Some(&class.spec_version);
            if is_outdated || matches!(provenance.source, Some(SecretSource::Pod { .. })) {
                return Ok(None);
            }
            reissue_times.extend(provenance.reissue_at);
        }
        Ok(reissue_times.into_iter().min())
    }

    async fn write_secrets(&mut self, class: &CachedClass) -> Result<(), ClassSyncError> {
        let pod_info = PodInfo {
            namespace: self.secrets.identity.namespace.clone(),
            service_account: self.secrets.identity.service_account.clone(),
            ..PodInfo::default()
        };
        let plan = self.build_plan(class, &pod_info)?;
        let request = RenderRequest {
            volume_id: &self.class_name,
            plan: &plan,
            env: &pod_info.build_template_environment(),
            is_initial: false,
            is_synced_file: Some(&|_| true),
        };
        let mut rendered = self
            .secrets
            .render_plan(&self.context.secret_manager, request)
            .await;
        if let Some(failure) = rendered.failure.take() {
            return Err(failure.into());
        }
        let update = self.build_update(&plan, rendered);

        let classes = self
            .context
            .create_api::<SecretProviderClass>(&pod_info.namespace);
        let live_class = classes.get(&self.class_name).await?;
        if live_class.format_spec_version() != class.spec_version {
            return Err(ClassSyncError::ClassChanged);
        }
        if let Err(error) = writer::write_secrets(&self.context, &live_class, &update).await {
            // The stored certificate cannot be reused, so the retry must issue a new one.
            if update.is_partial && error.is_rejection() {
                self.force_full_write();
            }
            return Err(error.into());
        }
        Ok(())
    }

    /// Builds the Plan of `class`, and reports its warnings in an Event.
    fn build_plan(&self, class: &CachedClass, pod_info: &PodInfo) -> Result<Plan, ClassSyncError> {
        if !keymount_plan::is_built_in_provider(&class.spec) || class.spec.secret_objects.is_empty()
        {
            return Err(ClassSyncError::UnsupportedClass);
        }
        let mut warnings = Vec::new();
        let volume_attributes = Default::default();
        let vault_config = &self.context.config.vault;
        let plan = keymount_plan::from_class(
            &class.spec,
            &volume_attributes,
            pod_info,
            vault_config,
            &mut warnings,
        );
        if !warnings.is_empty() {
            self.emit_account_event(EventReason::ClassWarning, &warnings.join(" Also, "));
        }
        Ok(plan?)
    }

    fn build_update(&self, plan: &Plan, rendered: RenderResult) -> SecretUpdate {
        let mut files = SecretData::new();
        let mut per_source_files = Vec::new();
        for file in rendered.files {
            let name = file.name.as_str().to_owned();
            if file.per_pod {
                per_source_files.push(name.clone());
            }
            files.insert(name, ByteString(file.content));
        }

        // A later leader cannot renew this process's token, and a leased certificate can expire
        // with it.
        let health = self.secrets.compute_health(&self.class_name);
        let reissue_at = match (health.reissue_at, health.nearest_expiry) {
            (Some(reissue_at), Some(expires_at)) => {
                let safety_margin = clock::duration_until(expires_at) / 10;
                Some(reissue_at.min(expires_at - safety_margin))
            }
            _ => None,
        };

        SecretUpdate {
            source: SecretSource::ServiceAccount {
                name: self.secrets.identity.service_account.clone(),
            },
            owners: self.account.owner_ref(&()).into_iter().collect(),
            files,
            per_source_files,
            optional_files: plan.list_optional_files(),
            read_at: health.read_at.unwrap_or_else(clock::now),
            is_pod_starting: false,
            reissue_at,
            is_partial: rendered.has_deferred_output,
        }
    }
}

/// Returns a callback that requests a short-lived ServiceAccount token when a Vault login needs
/// one.
fn build_token_requester(accounts: Api<ServiceAccount>, account_name: String) -> TokenRequester {
    Arc::new(move |audience| {
        let spec = TokenRequestSpec {
            audiences: if audience.is_empty() {
                Vec::new()
            } else {
                vec![audience.to_owned()]
            },
            expiration_seconds: Some(TOKEN_EXPIRATION_SECONDS),
            bound_object_ref: None,
        };
        let accounts = accounts.clone();
        let account_name = account_name.clone();
        async move {
            let request = TokenRequest {
                spec,
                ..TokenRequest::default()
            };
            let response = accounts
                .create_token_request(&account_name, &PostParams::default(), &request)
                .await
                .map_err(|error| describe_error(&error))?;
            let status = response.status.ok_or("its response has no token")?;
            Ok(status.token.as_str().into())
        }
        .boxed()
    })
}
