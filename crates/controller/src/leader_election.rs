//! Verifies that this replica still holds the leader Lease.
//!
//! The election library reports nothing while the API server is unreachable. Without this check, a
//! partitioned leader would keep working concurrently with its successor.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::jiff::Timestamp;
use kube::{Api, Client};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

/// The time for which one renewal keeps the Lease valid.
pub(crate) const LEASE_DURATION: Duration = Duration::from_secs(15);
/// The election renews the Lease this long before it expires.
pub(crate) const RENEWAL_MARGIN: Duration = Duration::from_secs(5);
/// The time that a renewal is given to complete before the Lease is read.
const RENEWAL_READ_DELAY: Duration = Duration::from_millis(500);
const READ_RETRY_DELAY: Duration = Duration::from_secs(1);

/// The leader Lease, as seen by one replica.
pub(crate) struct LeaderLease<'a> {
    pub(crate) client: &'a Client,
    /// The name of the Lease, in the client's default namespace.
    pub(crate) name: &'a str,
    /// The `holderIdentity` of this replica.
    pub(crate) identity: &'a str,
}

impl LeaderLease<'_> {
    /// Waits until the API server confirms that this replica holds the Lease. Returns its expiry.
    pub(crate) async fn wait_until_held(&self) -> Instant {
        loop {
            if let Some(expires_at) = self.fetch_expiry().await {
                return expires_at;
            }
            sleep(READ_RETRY_DELAY).await;
        }
    }

    /// Waits until the Lease expires without an observed renewal.
    pub(crate) async fn wait_until_expired(&self, mut expires_at: Instant) {
        loop {
            let renewal = async {
                let renews_at = (expires_at - RENEWAL_MARGIN).max(Instant::now());
                sleep_until(renews_at + RENEWAL_READ_DELAY).await;
                self.wait_until_held().await
            };
            let Ok(next_expiry) = timeout_at(expires_at, renewal).await else {
                return;
            };
            expires_at = next_expiry;
        }
    }

    /// Returns the expiry, or `None` if the Lease is unreadable, expired or held by another
    /// replica.
    async fn fetch_expiry(&self) -> Option<Instant> {
        let leases = Api::<Lease>::default_namespaced(self.client.clone());
        let spec = leases.get(self.name).await.ok()?.spec?;
        if spec.holder_identity.as_deref() != Some(self.identity) {
            return None;
        }
        // This replica wrote `renewTime` from its own clock, so clock skew does not apply.
        let age = Timestamp::now().duration_since(spec.renew_time?.0);
        let age = Duration::try_from(age).unwrap_or_default();
        Some(Instant::now() + LEASE_DURATION.checked_sub(age)?)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
    use serde_json::json;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn partitioned_leader_stops_when_lease_expires() {
        let partitioned_at = Instant::now() + 4 * LEASE_DURATION;
        let api_server = tower::service_fn(move |_| async move {
            if Instant::now() >= partitioned_at {
                std::future::pending::<()>().await;
            }
            let spec = json!({"holderIdentity": "a", "renewTime": MicroTime(Timestamp::now())});
            let body = json!({"metadata": {}, "spec": spec})
                .to_string()
                .into_bytes();
            http::Response::builder().body(kube::client::Body::from(body))
        });
        let client = &Client::new(api_server, "system");
        let follower = LeaderLease {
            client,
            name: "leader",
            identity: "b",
        };
        assert!(follower.fetch_expiry().await.is_none());

        let leader = LeaderLease {
            client,
            name: "leader",
            identity: "a",
        };
        let expires_at = leader.wait_until_held().await;
        leader.wait_until_expired(expires_at).await;

        assert!((partitioned_at..=partitioned_at + LEASE_DURATION).contains(&Instant::now()));
    }
}
