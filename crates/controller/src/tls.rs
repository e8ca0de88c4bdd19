//! The controller's HTTPS server and serving certificate, and the distribution of its CA.
//!
//! The controller's own CA never expires, and is stored in a Secret. Each replica issues its own
//! short-lived certificates from it, so renewal needs no coordination. Deleting the Secret rotates
//! the CA.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Router;
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use k8s_openapi::api::core::v1::{ConfigMap, Secret, Service};
use keymount_api::FIELD_MANAGER;
use keymount_common::{clock, telemetry, text};
use kube::api::{ApiResource, DynamicObject, ObjectMeta, PostParams};
use kube::{Api, Resource};
use parking_lot::RwLock;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tower::BoxError;

use crate::context::ControllerContext;

const POLL_INTERVAL: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_secs(1);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Certificates are backdated by this much, for clients whose clocks are behind.
const CLOCK_SKEW_ALLOWANCE: Duration = Duration::from_hours(1);

/// The reason that the certificate's Secret is unusable.
#[derive(Debug, thiserror::Error)]
enum InvalidTlsSecret {
    #[error("the certificate's Secret has no {key}")]
    MissingKey { key: &'static str },
    #[error("tls.key is not a PEM private key")]
    MalformedPrivateKey,
}

/// The TLS configuration that new connections use.
#[derive(Default)]
pub(crate) struct CertificateStore {
    server_config: RwLock<Option<Arc<ServerConfig>>>,
}

impl CertificateStore {
    pub(crate) fn is_ready(&self) -> bool {
        self.server_config.read().is_some()
    }

    fn create_acceptor(&self) -> Option<TlsAcceptor> {
        self.server_config.read().clone().map(TlsAcceptor::from)
    }
}

/// Serves `router` indefinitely. Connections are closed until there is a certificate.
pub(crate) async fn serve_https(
    mut listener: TcpListener,
    router: Router,
    certificates: Arc<CertificateStore>,
) {
    loop {
        let (stream, _) = axum::serve::Listener::accept(&mut listener).await;
        let Some(acceptor) = certificates.create_acceptor() else {
            continue;
        };
        let _ = stream.set_nodelay(true);
        let router = router.clone();
        tokio::spawn(async move {
            if let Ok(Ok(stream)) = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await {
                telemetry::serve_connection(stream, router).await;
            }
        });
    }
}

/// Keeps a valid certificate in `store`, and keeps its CA trusted by nodes and the API server.
pub(crate) async fn maintain_certificate(
    context: Arc<ControllerContext>,
    store: Arc<CertificateStore>,
) {
    let mut reconciler = CertificateReconciler {
        context,
        store,
        serving: None,
    };
    loop {
        let delay = match reconciler.reconcile().await {
            Ok(()) => reconciler
                .get_renewal_time()
                .map_or(POLL_INTERVAL, clock::duration_until)
                .min(POLL_INTERVAL),
            Err(error) => {
                tracing::warn!(
                    error = text::format_root_cause(&*error),
                    "cannot set up the serving certificate yet"
                );
                RETRY_DELAY
            }
        };
        sleep(delay).await;
    }
}

struct CertificateReconciler {
    context: Arc<ControllerContext>,
    store: Arc<CertificateStore>,
    serving: Option<ServingCertificate>,
}

/// The origin of the certificate that is being served.
struct ServingCertificate {
    secret_version: Option<String>,
    ca_pem: String,
    /// `None` if the certificate is renewed externally.
    renew_at: Option<SystemTime>,
}

/// The CAs that clients of the controller must trust.
struct CaBundle {
    pem: String,
    /// Whether the current CA was added just now.
    is_updated: bool,
}

impl CertificateReconciler {
    fn get_renewal_time(&self) -> Option<SystemTime> {
        self.serving.as_ref()?.renew_at
    }

    async fn reconcile(&mut self) -> Result<(), BoxError> {
        let config = &self.context.config;
        let secret = self.fetch_or_create_secret().await?;
        let bundle = self.publish_ca(get_pem(&secret, "ca.crt")?).await?;
        if let Some(name) = &config.webhook {
            self.update_webhook_bundles::<MutatingWebhookConfiguration>(name, &bundle)
                .await?;
        }
        if let Some(name) = &config.guard_webhook {
            self.update_webhook_bundles::<ValidatingWebhookConfiguration>(name, &bundle)
                .await?;
        }

        if let Some(serving) = &self.serving {
            let is_due = serving.secret_version != secret.metadata.resource_version
                || serving
                    .renew_at
                    .is_some_and(|renew_at| renew_at <= clock::now());
            // Clients get one poll interval to load a new CA before a certificate from it is
            // served.
            if !is_due || bundle.is_updated {
                return Ok(());
            }
        }
        self.install_certificate(&secret)
    }

    /// Returns the Secret of `--tls-secret`, or else that of the controller's own CA.
    async fn fetch_or_create_secret(&self) -> Result<Secret, BoxError> {
        let ControllerContext { client, config, .. } = &*self.context;
        let secrets = Api::<Secret>::default_namespaced(client.clone());
        if let Some(name) = &config.tls_secret {
            return Ok(secrets.get(name).await?);
        }
        let name = format!("{}-ca", config.service);
        if let Some(secret) = secrets.get_opt(&name).await? {
            return Ok(secret);
        }

        let key = KeyPair::generate()?;
        let certificate = build_ca_params().self_signed(&key)?;
        let data = BTreeMap::from([
            ("ca.crt".to_owned(), ByteString(certificate.pem().into())),
            ("ca.key".to_owned(), ByteString(key.serialize_pem().into())),
        ]);
        let metadata = self.build_owned_metadata(name).await?;
        let secret = Secret {
            metadata,
            data: Some(data),
            ..Secret::default()
        };
        Ok(secrets.create(&PostParams::default(), &secret).await?)
    }

    /// Returns metadata with the Service as owner, so that uninstalling the chart deletes the
    /// object.
    async fn build_owned_metadata(&self, name: String) -> kube::Result<ObjectMeta> {
        let services = Api::<Service>::default_namespaced(self.context.client.clone());
        let service = services.get(&self.context.config.service).await?;
        Ok(ObjectMeta {
            name: Some(name),
            owner_references: Some(service.owner_ref(&()).into_iter().collect()),
            ..ObjectMeta::default()
        })
    }

    /// Writes `ca_pem` to the ConfigMap that nodes read, together with the previous CA, which
    /// another replica may still use.
    async fn publish_ca(&self, ca_pem: &str) -> kube::Result<CaBundle> {
        let name = &self.context.config.service;
        let config_maps = Api::<ConfigMap>::default_namespaced(self.context.client.clone());
        let existing = config_maps.get_opt(name).await?;
        let existing_data = existing
            .as_ref()
            .and_then(|config_map| config_map.data.as_ref());
        let get_value = |key| {
            existing_data
                .and_then(|data| data.get(key))
                .map_or_default(String::as_str)
        };
        if get_value("ca.crt").contains(ca_pem) {
            return Ok(CaBundle {
                pem: get_value("ca.crt").to_owned(),
                is_updated: false,
            });
        }

        let previous_ca_pem = match &self.serving {
            Some(serving) => &serving.ca_pem,
            None => get_value("latest.crt"),
        };
        let pem = format!("{ca_pem}\n{previous_ca_pem}");
        let data = Some(BTreeMap::from([
            ("ca.crt".to_owned(), pem.clone()),
            ("latest.crt".to_owned(), ca_pem.to_owned()),
        ]));
        let params = PostParams::default();
        if let Some(existing) = existing {
            config_maps
                .replace(name, &params, &ConfigMap { data, ..existing })
                .await?;
        } else {
            let metadata = self.build_owned_metadata(name.clone()).await?;
            config_maps
                .create(
                    &params,
                    &ConfigMap {
                        metadata,
                        data,
                        ..ConfigMap::default()
                    },
                )
                .await?;
        }
        Ok(CaBundle {
            pem,
            is_updated: true,
        })
    }

    /// Sets the `caBundle` of every webhook in the configuration named `name`, if any differs.
    async fn update_webhook_bundles<K>(&self, name: &str, bundle: &CaBundle) -> Result<(), BoxError>
    where
        K: Resource<DynamicType = ()>,
    {
        let api = Api::<DynamicObject>::all_with(
            self.context.client.clone(),
            &ApiResource::erase::<K>(&()),
        );
        let mut configuration = api.get(name).await?;
        let desired = serde_json::to_value(ByteString(bundle.pem.clone().into()))?;
        let mut is_changed = false;
        for webhook in configuration.data["webhooks"]
            .as_array_mut()
            .into_iter()
            .flatten()
        {
            let ca_bundle = &mut webhook["clientConfig"]["caBundle"];
            if *ca_bundle != desired {
                *ca_bundle = desired.clone();
                is_changed = true;
            }
        }
        if is_changed {
            let params = PostParams {
                field_manager: Some(FIELD_MANAGER.into()),
                ..PostParams::default()
            };
            api.replace(name, &params, &configuration).await?;
        }
        Ok(())
    }

    /// Starts serving the certificate in `secret`, or a new one that is issued from its CA.
    fn install_certificate(&mut self, secret: &Secret) -> Result<(), BoxError> {
        let ControllerContext { client, config, .. } = &*self.context;
        let mut renew_at = None;
        let server_config = if config.tls_secret.is_some() {
            build_server_config(get_pem(secret, "tls.crt")?, get_pem(secret, "tls.key")?)?
        } else {
            let dns_name = format!("{}.{}.svc", config.service, client.default_namespace());
            renew_at = Some(clock::now() + config.certificate_lifetime / 3);
            issue_certificate(
                get_pem(secret, "ca.key")?,
                dns_name,
                config.certificate_lifetime,
            )?
        };

        *self.store.server_config.write() = Some(Arc::new(server_config));
        self.serving = Some(ServingCertificate {
            secret_version: secret.metadata.resource_version.clone(),
            ca_pem: get_pem(secret, "ca.crt")?.to_owned(),
            renew_at,
        });
        tracing::debug!("serving a new certificate");
        Ok(())
    }
}

fn get_pem<'a>(secret: &'a Secret, key: &'static str) -> Result<&'a str, InvalidTlsSecret> {
    let value = secret.data.as_ref().and_then(|data| data.get(key));
    value
        .and_then(|value| str::from_utf8(&value.0).ok())
        .ok_or(InvalidTlsSecret::MissingKey { key })
}

fn build_ca_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params
        .distinguished_name
        .push(DnType::CommonName, "keymount controller CA");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

/// Issues a certificate for `dns_name`, and returns a TLS configuration that serves it.
fn issue_certificate(
    ca_key_pem: &str,
    dns_name: String,
    lifetime: Duration,
) -> Result<ServerConfig, BoxError> {
    let issuer = Issuer::new(build_ca_params(), KeyPair::from_pem(ca_key_pem)?);
    let key = KeyPair::generate()?;
    let now = time::OffsetDateTime::now_utc();
    let mut params = CertificateParams::new([dns_name])?;
    params.not_before = now - CLOCK_SKEW_ALLOWANCE;
    params.not_after = now + lifetime;
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params.use_authority_key_identifier_extension = true;
    let certificate = params.signed_by(&key, &issuer)?;
    build_server_config(&certificate.pem(), &key.serialize_pem())
}

fn build_server_config(chain_pem: &str, key_pem: &str) -> Result<ServerConfig, BoxError> {
    let chain = CertificateDer::pem_slice_iter(chain_pem.as_bytes()).collect::<Result<_, _>>()?;
    let key = PrivateKeyDer::from_pem_slice(key_pem.as_bytes())
        .map_err(|_| InvalidTlsSecret::MalformedPrivateKey)?;
    let server_config =
        ServerConfig::builder_with_provider(keymount_common::install_crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
    Ok(server_config)
}
