//! The node's counters and histogram. Those that upstream also has keep upstream's names.

use std::io;
use std::time::{Duration, SystemTime};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::error::VolumeError;

pub(crate) type LabelSet = Vec<(&'static str, String)>;
type CounterFamily = Family<LabelSet, Counter>;

/// The metrics that are updated as operations complete.
pub(crate) struct NodeMetrics {
    publishes: CounterFamily,
    publish_errors: CounterFamily,
    publish_seconds: Histogram,
    unpublishes: Counter,
    unpublish_errors: Counter,
    rotations: CounterFamily,
    refresh_failures: CounterFamily,
}

/// The values that the gauges need from one volume.
pub(crate) struct VolumeMetrics {
    pub namespace: String,
    pub stale_since: Option<SystemTime>,
    pub nearest_expiry: Option<SystemTime>,
}

impl Default for NodeMetrics {
    fn default() -> Self {
        Self {
            publishes: CounterFamily::default(),
            publish_errors: CounterFamily::default(),
            publish_seconds: Histogram::new(exponential_buckets(0.002, 2.0, 14)),
            unpublishes: Counter::default(),
            unpublish_errors: Counter::default(),
            rotations: CounterFamily::default(),
            refresh_failures: CounterFamily::default(),
        }
    }
}

impl NodeMetrics {
    /// Registers the metrics that have upstream's names and labels.
    pub(crate) fn register_upstream_metrics(&self, registry: &mut Registry) {
        let registry = registry.sub_registry_with_label(("os_type".into(), "linux".into()));
        registry.register("node_publish", "Volumes mounted", self.publishes.clone());
        registry.register(
            "node_publish_error",
            "Mounts that failed",
            self.publish_errors.clone(),
        );
        registry.register(
            "node_unpublish",
            "Volumes removed",
            self.unpublishes.clone(),
        );
        registry.register(
            "node_unpublish_error",
            "Removals that failed",
            self.unpublish_errors.clone(),
        );
    }

    /// Registers the other metrics. `registry` must add the `keymount` prefix.
    pub(crate) fn register_keymount_metrics(&self, registry: &mut Registry) {
        registry.register(
            "publish_duration_seconds",
            "Time to mount a volume",
            self.publish_seconds.clone(),
        );
        registry.register(
            "rotations",
            "Changes to the files of running pods",
            self.rotations.clone(),
        );
        registry.register(
            "refresh_failures",
            "Failed polls, renewals and reissues",
            self.refresh_failures.clone(),
        );
    }

    pub(crate) fn record_publish(
        &self,
        provider: &str,
        duration: Duration,
        result: &Result<(), VolumeError>,
    ) {
        let mut labels = vec![("provider", provider.to_owned())];
        match result {
            Ok(()) => {
                self.publish_seconds.observe(duration.as_secs_f64());
                self.publishes.get_or_create(&labels).inc();
            }
            Err(error) => {
                labels.push(("error_type", error.metric_label().to_owned()));
                self.publish_errors.get_or_create(&labels).inc();
            }
        }
    }

    pub(crate) fn record_unpublish(&self, result: &io::Result<()>) {
        match result {
            Ok(()) => self.unpublishes.inc(),
            Err(_) => self.unpublish_errors.inc(),
        };
    }

    pub(crate) fn record_rotation(&self, provider: &str) {
        self.rotations
            .get_or_create(&vec![("provider", provider.to_owned())])
            .inc();
    }

    pub(crate) fn record_refresh_failure(&self, cause: &'static str) {
        self.refresh_failures
            .get_or_create(&vec![("cause", cause.to_owned())])
            .inc();
    }
}
