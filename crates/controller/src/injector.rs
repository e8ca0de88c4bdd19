//! The mutating webhook, which turns a pod's annotations and references into CSI volumes.
//!
//! It adds no container, never calls Vault and grants no access. Users can write the same volumes
//! manually, and the node applies the same rules to those.

mod entrypoint;
mod image_reference;
mod legacy_injectors;
mod pull_secrets;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};
use futures::future::try_join_all;
use http::StatusCode;
use json_patch::Patch;
use k8s_openapi::api::core::v1::{ConfigMap, Container, Pod, Secret};
use keymount_api::{describe_error, is_valid_name};
use keymount_plan::inject::references::{SourceKind, SourceObjects};
use keymount_plan::inject::{self, ImageEntrypoint, InjectionRequest, PodMutation};
use keymount_plan::{Error, ErrorReason};
use serde_json::Value;
use tower::BoxError;

use self::entrypoint::EntrypointResolver;
use self::legacy_injectors::LegacyInjectorWatch;
use crate::admission::{self, AdmissionDecision, AdmissionRequest};
use crate::context::ControllerContext;

/// Half of the webhook's timeout, so that a rejection can still name the object that was slow.
const SOURCE_READ_TIMEOUT: Duration = Duration::from_secs(5);

/// The state of the mutating webhook.
pub(crate) struct Injector {
    context: Arc<ControllerContext>,
    entrypoints: EntrypointResolver,
    legacy_injectors: LegacyInjectorWatch,
}

/// The webhook of the chart's configuration that the API server called.
#[derive(Clone, Copy, PartialEq)]
enum WebhookMode {
    Inject,
    /// For a namespace in which keymount injects even though a legacy injector is installed.
    InjectClaimed,
    /// For a pod that has not opted in.
    Warn,
}

impl Injector {
    /// Creates the injector, and starts its watch for legacy injectors.
    pub(crate) fn start(context: Arc<ControllerContext>) -> Result<Arc<Self>, BoxError> {
        let entrypoints = EntrypointResolver::new(&context.config.registries)?;
        let legacy_injectors = LegacyInjectorWatch::start(context.client.clone());
        Ok(Arc::new(Self {
            context,
            entrypoints,
            legacy_injectors,
        }))
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.legacy_injectors.get_installed().is_some()
    }

    pub(crate) fn into_router(self: Arc<Self>) -> Router {
        let build_handler = |mode| {
            post(
                move |State(injector): State<Arc<Self>>, body: Bytes| async move {
                    injector.handle_review(mode, &body).await
                },
            )
        };
        Router::new()
            .route("/v1/inject", build_handler(WebhookMode::Inject))
            .route(
                "/v1/inject/claimed",
                build_handler(WebhookMode::InjectClaimed),
            )
            .route("/v1/warn", build_handler(WebhookMode::Warn))
            .layer(admission::BODY_LIMIT)
            .with_state(self)
    }

    async fn handle_review(
        &self,
        mode: WebhookMode,
        body: &[u8],
    ) -> Result<Json<Value>, StatusCode> {
        let AdmissionRequest::<Pod> {
            uid,
            namespace,
            object: mut pod,
            ..
        } = admission::parse_request(body)?;
        pod.metadata.namespace = Some(namespace);

        let mut warnings = Vec::new();
        let decision = match self.build_patch(mode, &pod, &mut warnings).await {
            Ok(patch) if patch.is_empty() => AdmissionDecision::Allow,
            Ok(patch) => AdmissionDecision::Mutate(patch),
            Err(error) => AdmissionDecision::Deny {
                message: error.to_string(),
            },
        };
        let outcome = match decision {
            AdmissionDecision::Allow => "unchanged",
            AdmissionDecision::Mutate(_) => "injected",
            AdmissionDecision::Deny { .. } => "refused",
        };
        self.context
            .metrics
            .admissions
            .get_or_create(&[("outcome", outcome)])
            .inc();
        Ok(admission::build_response(&uid, decision, warnings))
    }

    async fn build_patch(
        &self,
        mode: WebhookMode,
        pod: &Pod,
        warnings: &mut Vec<String>,
    ) -> Result<Patch, Error> {
        let config = &self.context.config;
        let installed = self.legacy_injectors.get_installed().unwrap_or_default();
        if mode == WebhookMode::Warn {
            warnings.extend(inject::check_unresolved_references(pod, installed));
            return Ok(Patch::default());
        }

        let is_claimed = mode == WebhookMode::InjectClaimed;
        let request = InjectionRequest::from_pod(pod, &config.driver_name, installed, is_claimed)?;
        let sources = self.fetch_sources(pod, &request).await?;
        let mutation = PodMutation::from_request(
            pod,
            &request,
            &sources,
            &config.driver_name,
            &config.vault,
            warnings,
        )?;
        let lookups = mutation
            .iter_containers_without_command()
            .map(async |container| {
                let entrypoint = self.resolve_entrypoint(pod, container).await?;
                Ok::<_, Error>((container.name.clone(), entrypoint))
            });
        let entrypoints = try_join_all(lookups).await?.into_iter().collect();
        mutation.into_patch(&entrypoints)
    }

    async fn resolve_entrypoint(
        &self,
        pod: &Pod,
        container: &Container,
    ) -> Result<Arc<ImageEntrypoint>, Error> {
        let result = self
            .entrypoints
            .resolve_entrypoint(&self.context.client, pod, container)
            .await;
        result.map_err(|error| {
            let reason = ErrorReason::EntrypointUnavailable {
                cause: error.to_string(),
            };
            Error::new(format!("container {:?}", container.name), reason)
        })
    }

    /// Concurrently reads the ConfigMaps and Secrets that `request` needs, omitting missing ones.
    async fn fetch_sources(
        &self,
        pod: &Pod,
        request: &InjectionRequest,
    ) -> Result<SourceObjects, Error> {
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        let mut required = request.list_required_sources(pod)?;
        required.retain(|(_, name)| is_valid_name(name));
        let reads = required
            .iter()
            .map(|(kind, name)| self.fetch_source(namespace, *kind, name));
        let contents = try_join_all(reads).await?;
        let sources = required.into_iter().zip(contents);
        Ok(sources
            .filter_map(|(key, data)| Some((key, data?)))
            .collect())
    }

    /// Returns the data of one ConfigMap or Secret, or `None` if it does not exist.
    async fn fetch_source(
        &self,
        namespace: &str,
        kind: SourceKind,
        name: &str,
    ) -> Result<Option<BTreeMap<String, String>>, Error> {
        let read = async {
            match kind {
                SourceKind::ConfigMap => {
                    let config_map = self
                        .context
                        .create_api::<ConfigMap>(namespace)
                        .get_opt(name)
                        .await?;
                    Ok(config_map.map(|config_map| config_map.data.unwrap_or_default()))
                }
                SourceKind::Secret => {
                    let secret = self
                        .context
                        .create_api::<Secret>(namespace)
                        .get_opt(name)
                        .await?;
                    Ok(secret.map(decode_secret_data))
                }
            }
        };
        let reason = match tokio::time::timeout(SOURCE_READ_TIMEOUT, read).await {
            Ok(Ok(data)) => return Ok(data),
            Ok(Err(error)) => ErrorReason::SourceReadFailed {
                message: describe_error(&error),
            },
            Err(_) => ErrorReason::SourceReadTimedOut,
        };
        Err(Error::new(format!("{kind:?} {name:?}"), reason))
    }
}

fn decode_secret_data(secret: Secret) -> BTreeMap<String, String> {
    let entries = secret.data.into_iter().flatten();
    entries
        .map(|(key, value)| (key, String::from_utf8_lossy_owned(value.0)))
        .collect()
}
