//! The loop that turns a Plan into files: render, fetch what the render needs, and render again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::SystemTime;

use futures::future::join_all;
use keymount_common::clock;
use keymount_plan::{OutputPresence, OutputSource, Plan, PlanOutput, SecretFile};
use keymount_vault::VaultResponse;

use super::{LeaseDisposal, SecretIndex, SecretSet};
use crate::cached_secret::CachedSecret;
use crate::content_error::ContentError;
use crate::error::{Error, ErrorKind};
use crate::fetch::{FetchOutcome, FetchRoute, SecretFetcher};
use crate::identity::SessionKey;
use crate::manager::SecretManager;
use crate::refresh_strategy::RefreshStrategy;
use crate::render::{
    OutputDependency, OutputRenderer, RenderFailure, RenderResult, RenderStep, ResponseMap,
};

/// The limit on distinct requests of one pod, over all its volumes.
const MAX_REQUEST_COUNT: usize = 1024;
/// The limit on the total response size of one pod, over all its volumes.
const MAX_RESPONSE_BYTES: usize = 32 << 20;
/// The number of concurrent requests. It bounds how far a pod can exceed `MAX_RESPONSE_BYTES`.
const MAX_BATCH_SIZE: usize = 16;

/// The input of [`SecretSet::render_plan`].
pub struct RenderRequest<'a> {
    /// Identifies the volume within its secret set.
    pub volume_id: &'a str,
    /// The Plan of the volume.
    pub plan: &'a Plan,
    /// The environment variables that templates see.
    pub env: &'a BTreeMap<String, String>,
    /// Whether a pod is waiting for these files to start. The render then stops at the first
    /// failure.
    pub is_initial: bool,
    /// Returns whether a file is synced to a Kubernetes Secret, where other workloads may depend on
    /// its lease. It is `None` if the volume syncs no Secret.
    pub is_synced_file: Option<&'a (dyn Fn(&str) -> bool + Sync)>,
}

/// The state of one call of [`SecretSet::render_plan`].
struct RenderState<'a> {
    request: RenderRequest<'a>,
    result: RenderResult,
    /// The secrets that the volume keeps using.
    used_secrets: BTreeSet<SecretIndex>,
    /// The secrets that are synced to a Kubernetes Secret.
    synced_secrets: Vec<SecretIndex>,
    /// The responses that have been used so far, so that each is parsed only once.
    parsed_responses: HashMap<SecretIndex, VaultResponse>,
}

impl RenderState<'_> {
    /// A pod that has not started gets all of its files or none.
    fn is_aborted(&self) -> bool {
        self.request.is_initial && self.result.failure.is_some()
    }
}

/// An output that has not produced its files yet.
struct PendingOutput<'a> {
    output: &'a PlanOutput,
    responses: ResponseMap<'a>,
    used_secrets: Vec<SecretIndex>,
}

enum OutputStatus {
    Done(Vec<SecretFile>),
    /// The output needs these secrets, which have not been fetched.
    Blocked(Vec<SecretIndex>),
}

impl SecretSet {
    /// Renders the files of a Plan, and fetches the secrets that this set does not have yet.
    ///
    /// A plain key takes one fetch. A template may take several, because each of its calls can
    /// depend on the response to the previous one.
    pub async fn render_plan(
        &mut self,
        manager: &SecretManager,
        request: RenderRequest<'_>,
    ) -> RenderResult {
        let fetcher = SecretFetcher::new(manager, self.notifier.clone());
        let mut pending_outputs: Vec<_> = request
            .plan
            .outputs
            .iter()
            .map(PendingOutput::new)
            .collect();
        let mut state = RenderState {
            request,
            result: RenderResult::default(),
            used_secrets: BTreeSet::new(),
            synced_secrets: Vec::new(),
            parsed_responses: HashMap::new(),
        };

        while !pending_outputs.is_empty() {
            // Render each output as far as the cached responses allow.
            let mut needed_secrets = BTreeSet::new();
            for mut pending in std::mem::take(&mut pending_outputs) {
                match self
                    .render_from_cache(&manager.renderer, &mut state, &mut pending)
                    .await
                {
                    Ok(OutputStatus::Done(files)) => {
                        self.complete_output(&mut state, &pending, files)
                    }
                    Ok(OutputStatus::Blocked(secrets)) if self.is_any_deferred(&secrets) => {
                        defer_output(&mut state, &pending, &secrets);
                    }
                    Ok(OutputStatus::Blocked(secrets)) => {
                        state.used_secrets.extend(&pending.used_secrets);
                        needed_secrets.extend(secrets);
                        pending_outputs.push(pending);
                    }
                    Err(error) => self.fail_output(&mut state, &pending, &error),
                }
            }
            if state.is_aborted() {
                break;
            }

            // Fetch the next batch of needed secrets, and cache the outcomes.
            let batch = self.fetch_batch(&fetcher, needed_secrets).await;
            self.store_batch(manager, &mut state, batch).await;
        }

        if !state.is_aborted() {
            self.apply_refresh_policy(&state);
        }
        // A failed output keeps its previous files, which may depend on any secret that it used.
        if state.result.failure.is_none() {
            self.release_unrendered_secrets(&state);
        }
        self.secrets.shrink_to_fit();
        state.result
    }

    /// Renders `pending` until it is done or needs a secret that has not been fetched.
    async fn render_from_cache<'a>(
        &mut self,
        renderer: &OutputRenderer,
        state: &mut RenderState<'a>,
        pending: &mut PendingOutput<'a>,
    ) -> Result<OutputStatus, Error> {
        let RenderRequest { plan, env, .. } = state.request;
        loop {
            let dependencies = match renderer
                .render_output(plan, pending.output, env, &pending.responses)
                .await?
            {
                RenderStep::Done(files) => return Ok(OutputStatus::Done(files)),
                RenderStep::Needs(dependencies) => dependencies,
            };
            let mut unfetched_secrets = Vec::new();
            for dependency in dependencies {
                let index = self.register_dependency(&state.request, &dependency)?;
                pending.used_secrets.push(index);
                match self.get_cached_response(state, index) {
                    Ok(Some(response)) => pending.responses.insert_response(dependency, response),
                    Ok(None) => unfetched_secrets.push(index),
                    Err(error) => pending.responses.insert_error(dependency, error)?,
                }
            }
            if !unfetched_secrets.is_empty() {
                return Ok(OutputStatus::Blocked(unfetched_secrets));
            }
        }
    }

    /// Finds or creates the secret for `dependency`, and registers the volume as its consumer.
    fn register_dependency(
        &mut self,
        request: &RenderRequest<'_>,
        dependency: &OutputDependency<'_>,
    ) -> Result<SecretIndex, ContentError> {
        let Plan {
            login,
            refresh_policy,
            ..
        } = request.plan;
        // A secret that is fetched once is never refreshed, so a refreshed volume cannot share it.
        let is_shareable = |secret: &CachedSecret| {
            secret.is_used_by(request.volume_id)
                || secret
                    .iter_policies()
                    .all(|policy| policy.fetch_once == refresh_policy.fetch_once)
        };
        let existing_index = self.secrets.iter().position(|secret| {
            secret.request == *dependency.request()
                && secret.login == *login
                && is_shareable(secret)
        });
        let index = match existing_index {
            Some(index) => index,
            None if self.secrets.len() >= MAX_REQUEST_COUNT => {
                return Err(ContentError::TooManyRequests {
                    max_count: MAX_REQUEST_COUNT,
                });
            }
            None => {
                let vault_request = dependency.request().clone();
                self.secrets.push(CachedSecret::new(
                    login.clone(),
                    vault_request,
                    dependency.may_contain_secret(),
                ));
                self.secrets.len() - 1
            }
        };
        let secret = &mut self.secrets[index];
        secret.needs_dedicated_token |= request.is_synced_file.is_some();
        secret.set_consumer(request.volume_id, *refresh_policy);
        Ok(index)
    }

    /// Returns `None` if the secret has not been fetched, and its error if no fetch has succeeded.
    fn get_cached_response(
        &self,
        state: &mut RenderState<'_>,
        index: SecretIndex,
    ) -> Result<Option<VaultResponse>, Error> {
        let secret = &self.secrets[index];
        if let Some(serialized) = &secret.response {
            let response = state
                .parsed_responses
                .entry(index)
                .or_insert_with(|| serialized.to_response());
            return Ok(Some(response.clone()));
        }
        match &secret.retry_state {
            Some(retry) => Err(retry.error.clone()),
            None => Ok(None),
        }
    }

    /// Whether one of `secrets` would reissue a certificate of a previous process too early.
    fn is_any_deferred(&self, secrets: &[SecretIndex]) -> bool {
        let issue_not_before = self.stateless_mode.and_then(|mode| mode.issue_not_before);
        issue_not_before.is_some_and(|time| time > clock::now())
            && secrets
                .iter()
                .any(|&index| !self.secrets[index].request.is_read())
    }

    /// Adds the `files` of a finished output to the result.
    fn complete_output(
        &self,
        state: &mut RenderState<'_>,
        pending: &PendingOutput<'_>,
        mut files: Vec<SecretFile>,
    ) {
        state.used_secrets.extend(&pending.used_secrets);
        if let Some(is_synced_file) = state.request.is_synced_file
            && files.iter().any(|file| is_synced_file(file.name.as_str()))
        {
            state.synced_secrets.extend(&pending.used_secrets);
        }

        let is_per_pod = pending.output.per_pod
            || pending
                .used_secrets
                .iter()
                .any(|&index| !self.secrets[index].strategy.is_polled());
        let version = format_kv_version(state, pending);
        for file in &mut files {
            file.per_pod = is_per_pod;
            file.version = version.clone();
        }
        if let Err(error) = state.result.add_files(pending.output.presence, files) {
            self.fail_output(state, pending, &error.into());
        }
    }

    /// Records `error` as the failure of the render, unless the output may be absent.
    fn fail_output(&self, state: &mut RenderState<'_>, pending: &PendingOutput<'_>, error: &Error) {
        let output = pending.output;
        // A removed output that no longer renders stops using its secrets. Its files are unchanged.
        if output.presence == OutputPresence::Removed {
            return;
        }
        state.used_secrets.extend(&pending.used_secrets);

        let kind = error.kind();
        let is_missing = matches!(kind, ErrorKind::MissingPath | ErrorKind::MissingKey);
        if output.presence == OutputPresence::Optional && is_missing {
            return;
        }
        if state.result.failure.is_none() {
            let description = error.describe(&state.request.plan.login, &self.identity);
            let message = format!("file {:?}: {description}", output.display_name());
            state.result.failure = Some(RenderFailure { kind, message });
        }
    }

    /// Fetches up to `MAX_BATCH_SIZE` of `needed_secrets` concurrently.
    ///
    /// Nothing is issued until all static secrets have been read, so that a mistake in a static
    /// path does not waste a credential.
    async fn fetch_batch(
        &self,
        fetcher: &SecretFetcher<'_>,
        needed_secrets: BTreeSet<SecretIndex>,
    ) -> Vec<(SecretIndex, FetchOutcome)> {
        let mut reads = Vec::new();
        let mut issues = Vec::new();
        for index in needed_secrets {
            let route = fetcher
                .resolve_route(&self.build_fetch_request(index))
                .await;
            match route {
                Ok(FetchRoute::Issue(_)) => issues.push(index),
                Ok(FetchRoute::SharedRead(_)) | Err(_) => reads.push(index),
            }
            if reads.len() == MAX_BATCH_SIZE {
                break;
            }
        }
        let mut batch = if reads.is_empty() { issues } else { reads };
        batch.truncate(MAX_BATCH_SIZE);

        let fetches = batch.into_iter().map(|index| {
            Box::pin(async move {
                let outcome = fetcher.fetch_secret(self.build_fetch_request(index)).await;
                (index, outcome)
            })
        });
        join_all(fetches).await
    }

    async fn store_batch(
        &mut self,
        manager: &SecretManager,
        state: &mut RenderState<'_>,
        batch: Vec<(SecretIndex, FetchOutcome)>,
    ) {
        let mut fetched_secrets = Vec::with_capacity(batch.len());
        for (index, outcome) in batch {
            self.store_outcome(index, outcome);
            fetched_secrets.push(index);
        }
        if state.request.is_initial {
            for index in fetched_secrets {
                if let Some(read_at) = self.copy_from_peer(manager, index).await {
                    let oldest_read_at = state.result.peer_read_at.get_or_insert(read_at);
                    *oldest_read_at = read_at.min(*oldest_read_at);
                }
            }
        }
        self.enforce_size_limit();
    }

    /// Copies another pod's response if an outage prevented this pod from reading a static secret,
    /// and the admin allows that. Returns when the other pod read it.
    async fn copy_from_peer(
        &mut self,
        manager: &SecretManager,
        index: SecretIndex,
    ) -> Option<SystemTime> {
        let max_age = manager.outage_max_age?;
        let secret = &self.secrets[index];
        let is_outage = secret
            .retry_state
            .as_ref()
            .is_some_and(|retry| retry.error.is_outage());
        if !is_outage
            || secret.response.is_some()
            || manager.client.is_sealed(&secret.login.endpoint)
        {
            return None;
        }
        let key = SessionKey::new(&self.identity, &secret.login);
        let (reader, result) = manager
            .sessions
            .find_peer_response(&key, &secret.request, max_age)
            .await?;

        // The retry state is kept, so that the secret is reported as stale until Vault responds.
        let retry_state = self.secrets[index].retry_state.take();
        self.store_outcome(index, FetchOutcome::Read { reader, result });
        let secret = &mut self.secrets[index];
        secret.retry_state = retry_state;
        Some(secret.fetched_at)
    }

    /// Fails every unfetched secret permanently once the responses exceed `MAX_RESPONSE_BYTES`.
    fn enforce_size_limit(&mut self) {
        let responses = self
            .secrets
            .iter()
            .filter_map(|secret| secret.response.as_ref());
        let total_bytes: usize = responses.map(|response| response.size_bytes()).sum();
        if total_bytes <= MAX_RESPONSE_BYTES {
            return;
        }
        for secret in &mut self.secrets {
            if secret.response.is_none() && secret.retry_state.is_none() {
                secret.record_error(
                    ContentError::ResponsesTooLarge {
                        max_bytes: MAX_RESPONSE_BYTES,
                    }
                    .into(),
                );
                secret.strategy = RefreshStrategy::Fixed;
            }
        }
    }

    /// Applies the Plan's revocation delay and `fetch_once` to the secrets that the volume uses.
    fn apply_refresh_policy(&mut self, state: &RenderState<'_>) {
        for &index in &state.used_secrets {
            if let Some(token) = self.find_token(&self.secrets[index]) {
                if state.synced_secrets.contains(&index) {
                    token.defer_revocation(None);
                } else {
                    token.defer_revocation(state.request.plan.refresh_policy.revoke_after);
                }
            }
            let secret = &mut self.secrets[index];
            if secret.response.is_some() && secret.iter_policies().all(|policy| policy.fetch_once) {
                secret.stop_refreshing();
            }
        }
    }

    /// Removes the volume as a consumer of each secret that this render did not use.
    fn release_unrendered_secrets(&mut self, state: &RenderState<'_>) {
        for (index, secret) in self.secrets.iter_mut().enumerate() {
            if !state.used_secrets.contains(&index) {
                secret.remove_consumer(state.request.volume_id);
            }
        }
        let disposal = if state.request.is_initial {
            LeaseDisposal::Revoke
        } else {
            LeaseDisposal::KeepUntilExpiry
        };
        self.remove_unused_secrets(disposal);
    }
}

impl<'a> PendingOutput<'a> {
    fn new(output: &'a PlanOutput) -> Self {
        Self {
            output,
            responses: ResponseMap::default(),
            used_secrets: Vec::new(),
        }
    }
}

/// Skips `pending` without fetching `unfetched_secrets`, so that its previous files are kept.
fn defer_output(
    state: &mut RenderState<'_>,
    pending: &PendingOutput<'_>,
    unfetched_secrets: &[SecretIndex],
) {
    state.used_secrets.extend(&pending.used_secrets);
    state
        .used_secrets
        .retain(|index| !unfetched_secrets.contains(index));
    state.result.has_deferred_output = true;
}

/// Returns the KV v2 version of an output that is made from a single response.
fn format_kv_version(state: &RenderState<'_>, pending: &PendingOutput<'_>) -> Option<String> {
    if !matches!(pending.output.source, OutputSource::Response { .. }) {
        return None;
    }
    let response = state.parsed_responses.get(pending.used_secrets.last()?)?;
    Some(format!("v{}", response.kv_version()?))
}

#[cfg(test)]
mod tests;
