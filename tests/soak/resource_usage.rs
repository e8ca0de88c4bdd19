//! The memory and file descriptors of keymount's processes.

use std::collections::BTreeMap;
use std::fs;

use crate::processes::{self, CONTROLLER_COMMAND};
use crate::results::{Invariant, SoakResults, log_progress};
use keymount_harness::wait_for_value;

/// About one minute of samples. A process with fewer is still warming up.
const MIN_SAMPLES: usize = 18;
/// The growth in KiB that heap fragmentation may cause. A tenth is allowed if that is more.
const MEMORY_SLACK: usize = 1024;
/// The allowance for pooled connections to Vault, the API server and the controller.
const SOCKET_SLACK: usize = 4;

#[derive(Clone, Copy)]
struct UsageSample {
    kibibytes: usize,
    sockets: usize,
    files: usize,
}

impl UsageSample {
    fn read_from_process(pid: u32) -> Option<Self> {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let memory = status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:"))?;
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd"))
            .ok()?
            .flatten()
            .flat_map(|fd| fs::read_link(fd.path()));
        // Lock files are ignored. A leader holds two only while it reconciles, and the Lease may
        // name it for longer.
        let (sockets, files): (Vec<_>, Vec<_>) = descriptors
            .filter(|target| !target.ends_with("lock"))
            .partition(|target| target.to_string_lossy().starts_with("socket:"));
        Some(Self {
            kibibytes: memory.split_whitespace().next()?.parse().ok()?,
            sockets: sockets.len(),
            files: files.len(),
        })
    }

    /// Returns the minimum of each field. Load varies, but a leak raises the minimum.
    fn compute_minimum(samples: &[Self]) -> Self {
        let find_minimum =
            |get_field: fn(&Self) -> usize| samples.iter().map(get_field).min().unwrap();
        Self {
            kibibytes: find_minimum(|sample| sample.kibibytes),
            sockets: find_minimum(|sample| sample.sockets),
            files: find_minimum(|sample| sample.files),
        }
    }

    fn find_descriptor_leak(self, before: Self, process_name: &str) -> Option<String> {
        let Self { sockets, files, .. } = self;
        (sockets > before.sockets + SOCKET_SLACK || files > before.files).then(|| {
            format!("{process_name} has {sockets} sockets and {files} other descriptors, and had {} and {}", before.sockets, before.files)
        })
    }
}

/// The node's resource usage before its first pod.
pub(crate) struct IdleBaseline(UsageSample);

impl IdleBaseline {
    pub(crate) fn measure() -> Self {
        Self(wait_for_value("the node process runs", || {
            UsageSample::read_from_process(processes::find_node_pid()?)
        }))
    }

    pub(crate) fn find_descriptor_leaks(&self) -> Vec<String> {
        Vec::from_iter(
            Self::measure()
                .0
                .find_descriptor_leak(self.0, "the idle node"),
        )
    }
}

/// The samples of each process, grouped by each period in which it had one role.
#[derive(Default)]
pub(crate) struct ResourceUsageChecker(BTreeMap<u32, Vec<(&'static str, Vec<UsageSample>)>>);

impl ResourceUsageChecker {
    pub(crate) fn record_samples(&mut self) {
        let Some(leader) = processes::find_leader_pod() else {
            return;
        };
        let role = |pid| match processes::read_environment(pid).get("POD_NAME") == Some(&leader) {
            true => (pid, "leader"),
            false => (pid, "standby"),
        };
        let node = processes::find_node_pid().map(|pid| (pid, "node"));
        for (pid, role) in processes::find_pids(CONTROLLER_COMMAND)
            .into_iter()
            .map(role)
            .chain(node)
        {
            let periods = self.0.entry(pid).or_default();
            if periods.last().is_none_or(|(last, _)| *last != role) {
                periods.push((role, Vec::new()));
            }
            periods
                .last_mut()
                .unwrap()
                .1
                .extend(UsageSample::read_from_process(pid));
        }
    }

    /// Compares the last third of each period with its middle third.
    pub(crate) fn record_checks(&self, results: &SoakResults) {
        for (pid, periods) in &self.0 {
            for (role, samples) in periods
                .iter()
                .filter(|(_, samples)| samples.len() >= MIN_SAMPLES)
            {
                let third = samples.len() / 3;
                let [middle, last] = [&samples[third..2 * third], &samples[2 * third..]]
                    .map(UsageSample::compute_minimum);
                let process_name = format!("the {role} {pid}");
                let before = middle.kibibytes;
                let after = last.kibibytes;
                log_progress(format!(
                    "{process_name}, over {} samples: {before} KiB, then {after} KiB",
                    samples.len()
                ));
                let has_grown = after > before + MEMORY_SLACK.max(before / 10);
                results.record_check(
                    Invariant::StableMemory,
                    has_grown.then(|| format!("{process_name} has grown")),
                );
                results.record_check(
                    Invariant::NoLeakedDescriptor,
                    last.find_descriptor_leak(middle, &process_name),
                );
            }
        }
    }
}
