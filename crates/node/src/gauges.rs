//! The gauges that are computed at each scrape, on which alerts can fire before a credential
//! expires.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use keymount_common::clock;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::driver::CsiDriver;
use crate::metrics::{LabelSet, VolumeMetrics};

type GaugeSeries = BTreeMap<LabelSet, f64>;

/// Builds the registry of all the node's metrics.
pub(crate) fn build_registry(driver: &Arc<CsiDriver>) -> Registry {
    let mut registry = Registry::default();
    driver.node.metrics.register_upstream_metrics(&mut registry);
    let prefixed_registry = registry.sub_registry_with_prefix("keymount");
    driver
        .node
        .metrics
        .register_keymount_metrics(prefixed_registry);
    prefixed_registry.register_collector(Box::new(GaugeCollector(driver.clone())));
    registry
}

#[derive(Default)]
struct VolumeGauges {
    volume_counts: GaugeSeries,
    max_staleness_seconds: GaugeSeries,
    min_expiry_seconds: GaugeSeries,
}

impl VolumeGauges {
    fn add_volume(&mut self, volume: &VolumeMetrics) {
        let namespace_label = ("namespace", volume.namespace.clone());
        let labels = vec![
            namespace_label.clone(),
            ("stale", volume.stale_since.is_some().to_string()),
        ];
        *self.volume_counts.entry(labels.clone()).or_default() += 1.0;

        let staleness = volume
            .stale_since
            .map_or_default(clock::elapsed_since)
            .as_secs_f64();
        let max_staleness = self
            .max_staleness_seconds
            .entry(vec![namespace_label])
            .or_default();
        *max_staleness = max_staleness.max(staleness);

        if let Some(expires_at) = volume.nearest_expiry {
            let remaining = clock::duration_until(expires_at).as_secs_f64();
            let min_remaining = self.min_expiry_seconds.entry(labels).or_insert(remaining);
            *min_remaining = min_remaining.min(remaining);
        }
    }
}

struct GaugeCollector(Arc<CsiDriver>);

impl fmt::Debug for GaugeCollector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("GaugeCollector")
    }
}

impl Collector for GaugeCollector {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let driver = &self.0;
        let mut gauges = VolumeGauges::default();
        for worker in driver.pods.collect_live_values() {
            for volume in worker.volume_metrics.lock().iter() {
                gauges.add_volume(volume);
            }
        }
        let pending_count = driver.node.secret_manager.pending_revocation_count();
        let pending_revocations = GaugeSeries::from([(LabelSet::new(), pending_count as f64)]);

        encode_gauge(
            &mut encoder,
            "volumes",
            "Mounted volumes.",
            &gauges.volume_counts,
        )?;
        encode_gauge(
            &mut encoder,
            "staleness_seconds",
            "How long the worst volume has failed to refresh.",
            &gauges.max_staleness_seconds,
        )?;
        encode_gauge(
            &mut encoder,
            "nearest_expiry_seconds",
            "Time until the first credential expires, unless it is renewed.",
            &gauges.min_expiry_seconds,
        )?;
        encode_gauge(
            &mut encoder,
            "pending_revocations",
            "Tokens that wait to be revoked.",
            &pending_revocations,
        )
    }
}

fn encode_gauge(
    encoder: &mut DescriptorEncoder<'_>,
    name: &str,
    help: &str,
    series: &GaugeSeries,
) -> fmt::Result {
    let mut gauge = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
    for (labels, value) in series {
        gauge.encode_family(labels)?.encode_gauge(value)?;
    }
    Ok(())
}
