//! A CSI driver under measurement, keymount or upstream, with its pods.

use std::fmt;

use super::upstream::UpstreamProcesses;
use super::*;

pub(crate) struct MeasuredDriver<'a> {
    pub name: &'static str,
    pub calls: Vec<CsiCall>,
    fixture: &'a TestFixture,
    /// The node that its statuses name.
    node: String,
    upstream: Option<UpstreamProcesses>,
}

/// Memory in KiB. The volumes' files are excluded, because they are the same for every driver.
pub(crate) struct MemoryUsage {
    pub resident: f64,
    /// The anonymous part of `resident`.
    pub private: f64,
    /// keymount's records, on their tmpfs.
    pub state: f64,
}

impl NodeBenchmark<'_> {
    pub(crate) fn start_keymount(&self, population: PodPopulation) -> MeasuredDriver<'_> {
        let calls = self.pods.get_or_create_calls(
            self,
            &format!("keymount-{}", population.name()),
            population,
        );
        MeasuredDriver {
            name: "keymount",
            calls,
            fixture: self.fixture,
            node: "lab".into(),
            upstream: None,
        }
        .warm_up()
    }

    /// Starts new processes each time, because the provider caches the tokens of pods that it has
    /// seen.
    pub(crate) fn start_upstream(
        &self,
        setup: UpstreamSetup,
        population: PodPopulation,
        flags: &[&str],
    ) -> Option<MeasuredDriver<'_>> {
        let node = format!("{setup:?}-{}", population.name()).to_lowercase();
        let upstream = self.peers.start(setup, &node, flags)?;
        let mut calls = self.pods.get_or_create_calls(self, &node, population);
        calls
            .iter_mut()
            .for_each(|call| call.socket = upstream.get_socket_path());
        Some(
            MeasuredDriver {
                name: setup.name(),
                calls,
                fixture: self.fixture,
                node,
                upstream: Some(upstream),
            }
            .warm_up(),
        )
    }
}

impl MeasuredDriver<'_> {
    /// Mounts one unmeasured pod, so that the driver opens its connections and fills its caches.
    fn warm_up(self) -> Self {
        let call = CsiCall::new(
            self.fixture,
            &format!("warm-{}", generate_random_hex()),
            "app",
            "static",
        );
        let call = [CsiCall {
            socket: self.calls[0].socket.clone(),
            ..call
        }];
        wait_until("the driver serves", || {
            RUNTIME.block_on(call[0].publish()).is_ok()
        });
        self.wait_for_statuses(1);
        self.unmount(&call);
        self
    }

    fn format_status_query(&self) -> String {
        format!(
            "secretproviderclasspodstatuses?labelSelector={}",
            keymount_api::PodStatus::format_node_selector(&self.node)
        )
    }

    pub(crate) fn wait_for_statuses(&self, volumes: usize) {
        wait_until("every status is written", || {
            get_array(&self.fixture.get_object(&self.format_status_query())["items"]).len()
                == volumes
        });
    }

    /// Publishes all `calls` concurrently, and returns the time until the last response.
    pub(crate) fn mount(&self, calls: &[CsiCall]) -> Duration {
        let time = measure_duration(|| {
            RUNTIME
                .block_on(join_all(calls.iter().map(CsiCall::publish)))
                .into_iter()
                .for_each(Result::unwrap)
        });
        self.wait_for_statuses(calls.len());
        time
    }

    pub(crate) fn unmount(&self, calls: &[CsiCall]) -> Duration {
        let unpublish = async |call: &CsiCall| {
            let mut result = call.unpublish().await;
            // In a burst, upstream sometimes finds a target busy. Kubelet would call again.
            for _ in 0..5 {
                if result.is_err() && self.upstream.is_some() {
                    result = call.unpublish().await;
                }
            }
            result.unwrap();
        };
        let time = measure_duration(|| RUNTIME.block_on(join_all(calls.iter().map(unpublish))));
        // Upstream deletes a status only with its pod.
        if self.upstream.is_some() {
            self.fixture.delete_object(&self.format_status_query());
        }
        self.wait_for_statuses(0);
        wait_until("every token is revoked", || {
            chart::get_node_metric("keymount_pending_revocations") == 0.0
        });
        time
    }

    /// Reads the total memory of the driver's processes.
    pub(crate) fn read_memory(&self) -> MemoryUsage {
        let (pids, state) = match &self.upstream {
            Some(upstream) => (upstream.list_pids(), 0.0),
            None => {
                let usage = run_command(&[
                    "du",
                    "-sk",
                    &format!("/var/lib/kubelet/plugins/{DRIVER_NAME}/state"),
                ]);
                (
                    vec![chart::get_node_pid()],
                    usage.split('\t').next().unwrap().parse().unwrap(),
                )
            }
        };
        let [resident, private] = ["VmRSS", "RssAnon"]
            .map(|field| pids.iter().map(|pid| read_memory_kib(pid, field)).sum());
        MemoryUsage {
            resident,
            private,
            state,
        }
    }
}

impl MemoryUsage {
    pub(crate) fn total_kib(&self) -> f64 {
        self.resident + self.state
    }
}

impl fmt::Display for MemoryUsage {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [total, private, state] =
            [self.total_kib(), self.private, self.state].map(|size| size / 1024.0);
        write!(
            out,
            "{total:.1} MiB ({private:.1} private, {state:.1} state)"
        )
    }
}
