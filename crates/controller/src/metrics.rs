//! The controller's Prometheus metrics.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

/// The `N` labels of one series, as name and value.
type LabelSet<V, const N: usize> = [(&'static str, V); N];

/// Every metric that the controller exports.
#[derive(Default)]
pub(crate) struct ControllerMetrics {
    pub(crate) leader: Gauge,
    pub(crate) secret_writes: Counter,
    pub(crate) secret_failures: Counter,
    pub(crate) restarts: Counter,
    /// Labelled by `outcome`.
    pub(crate) admissions: Family<LabelSet<&'static str, 1>, Counter>,
    /// Labelled by `namespace`.
    pub(crate) failing_account_syncs: Family<LabelSet<String, 1>, Gauge>,
    /// Labelled by `sync` and `health`.
    pub(crate) applications: Family<LabelSet<&'static str, 2>, Gauge>,
}

impl ControllerMetrics {
    /// Returns a registry that exports these metrics.
    pub(crate) fn build_registry(&self) -> Registry {
        let mut registry = Registry::with_prefix("keymount");
        registry.register(
            "leader",
            "Whether this replica is the leader",
            self.leader.clone(),
        );
        registry.register(
            "secret_writes",
            "Writes of synced Secrets",
            self.secret_writes.clone(),
        );
        registry.register(
            "secret_failures",
            "Failed attempts to sync the Secrets of a SecretProviderClass",
            self.secret_failures.clone(),
        );
        registry.register(
            "restarts",
            "Workloads restarted for a changed secret",
            self.restarts.clone(),
        );
        registry.register(
            "failing_account_mirrors",
            "SecretProviderClasses that cannot be synced for a ServiceAccount",
            self.failing_account_syncs.clone(),
        );
        registry.register(
            "admissions",
            "Pods reviewed by the injector",
            self.admissions.clone(),
        );
        registry.register(
            "applications",
            "Applications, as observed by the leader",
            self.applications.clone(),
        );
        registry
    }
}

/// Adds one to a gauge until it is dropped.
pub(crate) struct GaugeGuard(Gauge);

impl GaugeGuard {
    pub(crate) fn new(gauge: Gauge) -> Self {
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for GaugeGuard {
    fn drop(&mut self) {
        self.0.dec();
    }
}
