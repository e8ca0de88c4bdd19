//! Derives the source of a volume from its class or annotations, and applies later updates.

use std::time::SystemTime;

use keymount_api::class_cache::CachedClass;
use keymount_api::event::EventReason;
use keymount_secrets::LeaseDisposal;

use super::{PodContext, Volume, VolumeSource, VolumeStep};
use crate::error::VolumeError;
use crate::pod_status::RefreshRequest;
use crate::provider::ProviderPlugin;
use crate::request::ProviderRequestData;

impl Volume {
    /// Loads the source of a new volume, and waits for its class if it has one.
    pub(crate) async fn load_initial_source(
        &mut self,
        context: &mut PodContext<'_>,
    ) -> Result<(), VolumeError> {
        let Some(watch) = &self.runtime.class_watch else {
            return self.load_annotations(context);
        };
        let class = watch.wait_for_class().await?;
        self.load_class(&class, context)?;
        // The mount reads current values, so it satisfies any earlier refresh request.
        self.handled_refresh_requests.class = class.refresh_request.clone();
        Ok(())
    }

    /// Builds the Plan of an injected volume. It never changes, because a pod's volumes are
    /// immutable.
    pub(crate) fn load_annotations(&mut self, context: &PodContext<'_>) -> Result<(), VolumeError> {
        let attributes = std::mem::take(&mut self.attributes);
        let secret_data = std::mem::take(&mut self.provider_data)
            .secrets
            .into_iter()
            .map(|(key, value)| (key, value.expose_secret().to_owned()))
            .collect();
        // The webhook has already shown these warnings at admission.
        let mut ignored_warnings = Vec::new();
        let plan = keymount_plan::from_injected(
            &attributes,
            Some(&secret_data),
            &context.build_pod_info(),
            &context.node.config.vault,
            &mut ignored_warnings,
        )
        .map_err(|error| self.build_class_error(error, None))?;
        self.source = Some(VolumeSource::Vault(plan));
        Ok(())
    }

    /// Applies a new class edit and new refresh requests, and returns when the latest was observed.
    pub(crate) async fn apply_updates(
        &mut self,
        context: &mut PodContext<'_>,
    ) -> Option<SystemTime> {
        let class = self
            .runtime
            .class_watch
            .as_ref()
            .and_then(|watch| watch.get_cached_class());
        let mut latest_update = None;
        let mut class_request = None;
        if let Some(class) = class {
            let is_edited = class.spec_version != self.spec_version;
            if is_edited {
                latest_update = Some(class.observed_at);
            }
            if is_edited || !self.runtime.has_loaded_class {
                self.runtime.render_due_at = Some(class.observed_at);
                let result = self.load_class(&class, context);
                self.record_step_result(VolumeStep::LoadSource, &result, context.node);
            }
            class_request = class.refresh_request.clone().map(|value| RefreshRequest {
                value,
                observed_at: class.observed_at,
            });
        }
        let status_request = context
            .node
            .statuses
            .get_refresh_request(context.pod, &self.class);

        let handled = &mut self.handled_refresh_requests;
        let class_request_time = accept_request(&mut handled.class, class_request);
        let status_request_time = accept_request(&mut handled.pod_status, status_request);
        for requested_at in class_request_time.into_iter().chain(status_request_time) {
            self.verify_login(context, requested_at).await;
            latest_update = latest_update.max(Some(requested_at));
        }

        if latest_update.is_some() {
            self.runtime.render_due_at = latest_update;
            self.secret_sync_due |= self.has_secret_objects();
        }
        latest_update
    }

    /// Records whether the pod can log in, by a login that is made at or after `not_before`.
    async fn verify_login(&mut self, context: &PodContext<'_>, not_before: SystemTime) {
        let Some(plan) = self.plan() else { return };
        let result = context
            .secrets
            .verify_login(&context.node.secret_manager, &plan.login, not_before)
            .await;
        self.login_error = result
            .err()
            .map(|error| error.describe(&plan.login, &context.secrets.identity));
    }

    /// Switches to this version of `class`. If it is invalid, the previous source stays in effect.
    fn load_class(
        &mut self,
        class: &CachedClass,
        context: &mut PodContext<'_>,
    ) -> Result<(), VolumeError> {
        self.spec_version = class.spec_version.clone();
        self.secret_objects = class.spec.secret_objects.clone();
        self.runtime.has_loaded_class = true;

        let mut warnings = Vec::new();
        let result = self.parse_class(class, context, &mut warnings);
        if !warnings.is_empty() {
            let message = format!(
                "SecretProviderClass {:?}: {}",
                self.class,
                warnings.join(" Also, ")
            );
            context.emit_event(EventReason::ClassWarning, &message);
        }
        let mut source =
            result.map_err(|error| self.build_class_error(error, warnings.into_iter().next()))?;

        match (&mut source, self.plan()) {
            (VolumeSource::Vault(plan), Some(previous_plan)) => {
                plan.retain_removed_outputs(previous_plan)
            }
            (VolumeSource::Vault(_), None) => self.provider_data = ProviderRequestData::default(),
            (VolumeSource::Plugin(_), _) => {
                context
                    .secrets
                    .release_volume(&self.compute_id(), LeaseDisposal::KeepUntilExpiry);
            }
        }
        self.source = Some(source);
        Ok(())
    }

    fn parse_class(
        &self,
        class: &CachedClass,
        context: &PodContext<'_>,
        warnings: &mut Vec<String>,
    ) -> Result<VolumeSource, keymount_plan::Error> {
        let spec = &class.spec;
        let vault_config = &context.node.config.vault;
        if keymount_plan::is_built_in_provider(spec) {
            let pod_info = context.build_pod_info();
            let plan = keymount_plan::from_class(
                spec,
                &self.attributes,
                &pod_info,
                vault_config,
                warnings,
            )?;
            return Ok(VolumeSource::Vault(plan));
        }
        Ok(VolumeSource::Plugin(ProviderPlugin {
            name: spec.provider.trim().to_owned(),
            parameters: spec.parameters.clone(),
            refresh_interval: keymount_plan::parse_refresh_interval(spec, vault_config)?,
        }))
    }

    fn build_class_error(
        &self,
        error: keymount_plan::Error,
        warning: Option<String>,
    ) -> VolumeError {
        VolumeError::InvalidClass {
            origin: self.describe_origin(),
            source: Box::new(error),
            warning,
        }
    }
}

/// Stores `request` in `handled_value` and returns when it was observed, unless it is already
/// there.
fn accept_request(
    handled_value: &mut Option<String>,
    request: Option<RefreshRequest>,
) -> Option<SystemTime> {
    let request = request?;
    if handled_value.as_ref() == Some(&request.value) {
        return None;
    }
    *handled_value = Some(request.value);
    Some(request.observed_at)
}
