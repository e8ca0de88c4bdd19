//! Rotates the static secrets. Each value is a canary followed by its KV version.

use std::time::Instant;

use parking_lot::Mutex;

use crate::canaries::CanaryRegistry;
use crate::context::SoakContext;
use crate::fault_timeline::GRACE_PERIOD;
use crate::raft::LOAD_BALANCER_PORT;
use keymount_harness::*;

pub(crate) struct StaticSecrets {
    pub private: RotatingSecret,
    /// This secret is synced into a Kubernetes Secret.
    pub synced: RotatingSecret,
}

pub(crate) struct RotatingSecret {
    pub path: String,
    pub canary: String,
    /// When Vault was first seen to have each version.
    versions: Mutex<Vec<(u64, Instant)>>,
}

impl StaticSecrets {
    pub(crate) fn new(fixture: &TestFixture, canaries: &CanaryRegistry) -> Self {
        let create_secret = |name, canary: String| {
            let path = format!("secret/data/{}/{name}", fixture.name);
            let first = json!({"data": {"value": format!("{canary}.1.")}});
            wait_for_value("the KV engine accepts writes", || {
                fixture.vault.try_call("POST", &path, &first).ok()
            });
            RotatingSecret {
                path,
                canary,
                versions: Mutex::default(),
            }
        };
        // Containerd records the variables that kubelet takes from a Secret.
        let synced = canaries.generate_canary(&["/etcd/", "/containerd/"]);
        Self {
            private: create_secret("private", canaries.generate_canary(&[])),
            synced: create_secret("mirrored", synced),
        }
    }

    pub(crate) fn rotate(&self, context: &SoakContext) {
        for value in [&self.private, &self.synced] {
            if value.rotate(context).is_some() {
                context.results.increment("values rotated");
            }
        }
    }
}

impl RotatingSecret {
    /// Writes the next version. It uses check-and-set, because a write that timed out may still be
    /// applied.
    fn rotate(&self, context: &SoakContext) -> Option<()> {
        let current = context
            .raft
            .try_call(LOAD_BALANCER_PORT, "GET", &self.path, Value::Null)?;
        let next = current["data"]["metadata"]["version"].as_u64()? + 1;
        let write = json!({"options": {"cas": next - 1}, "data": {"value": format!("{}.{next}.", self.canary)}});
        context
            .raft
            .try_call(LOAD_BALANCER_PORT, "POST", &self.path, write)?;
        self.versions.lock().push((next, Instant::now()));
        Some(())
    }

    /// Returns the version in `value`, or `None` if `value` is not a complete value of this secret.
    pub(crate) fn parse_version(&self, value: &str) -> Option<u64> {
        value
            .strip_prefix(&self.canary)?
            .strip_circumfix('.', '.')?
            .parse()
            .ok()
    }

    /// Returns whether Vault has had a version later than `value` for longer than the grace period.
    pub(crate) fn is_outdated(&self, value: &str) -> bool {
        let actual_version = self.parse_version(value);
        self.versions.lock().iter().any(|(version, since)| {
            Some(*version) > actual_version && since.elapsed() > GRACE_PERIOD
        })
    }
}
