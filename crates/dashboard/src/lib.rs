//! The web UI of `keymount dashboard`. It is served on loopback, and has only the permissions of
//! the user's kubeconfig.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `auth` | The login link, the session cookie, and the Host and Origin checks |
//! | `routes` | The request handlers |
//! | `watch_cache` | Watched Applications and pod statuses |
//! | `access_report` | The Vault paths that each workload requests |
//! | `diff` | The changes that a sync would make |
//! | `pages` | HTML rendering, with no I/O |

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::panic))]

mod access_report;
mod auth;
mod diff;
mod pages;
mod routes;
mod watch_cache;

use std::net::SocketAddr;

use tower::BoxError;

use crate::access_report::AccessReportCache;
use crate::auth::SessionAuth;
use crate::pages::PageLayout;
use crate::routes::DashboardState;
use crate::watch_cache::WatchCache;

/// A dashboard that is ready to be served.
pub struct Dashboard {
    /// The single-use URL that starts a browser session.
    pub login_url: String,
    /// The routes of all pages.
    pub router: axum::Router,
}

impl Dashboard {
    /// Starts the watches of a dashboard that will be served at `address`.
    ///
    /// Without `namespace`, it shows all namespaces, or the default namespace of `config` if the
    /// user may not list them all.
    pub fn start(
        config: kube::Config,
        namespace: Option<String>,
        address: SocketAddr,
    ) -> Result<Self, BoxError> {
        let auth = SessionAuth::new(address)?;
        let layout = PageLayout {
            base_path: format!("{}/", auth.path_prefix()),
            cluster_host: config.cluster_url.host().unwrap_or_default().into(),
        };
        let client = kube::Client::try_from(config)?;
        let state = DashboardState {
            layout,
            applications: WatchCache::start(client.clone(), namespace.clone()),
            volumes: WatchCache::start(client.clone(), namespace.clone()),
            access_report: AccessReportCache::new(client.clone(), namespace),
            client,
        };
        Ok(Self {
            login_url: auth.format_login_url(),
            router: auth.protect_router(routes::build_router(state)),
        })
    }
}
