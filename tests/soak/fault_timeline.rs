//! Tracks the time since the last fault. Invariants about recovery are checked against it.

use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use crate::context::{SoakContext, try_call_api};
use crate::processes::{self, NODE_EXIT_COUNTER};
use keymount_harness::Value;

/// The time that keymount has to recover after a fault. Its maximum backoff and its request timeout
/// are each 30 s. The remainder allows for the requests on a busy machine. After this period, no
/// credential may be invalid at any time.
pub(crate) const GRACE_PERIOD: Duration = Duration::from_secs(45);

pub(crate) struct FaultTimeline(Mutex<TimelineState>);

struct TimelineState {
    active_fault_count: usize,
    /// The number of active faults that block the node's logins, even if a probe from the host
    /// succeeds.
    login_blocker_count: usize,
    reachable_since: Instant,
    fault_free_since: Instant,
    node_pid: Option<u32>,
    lossy_intervals: Vec<(SystemTime, SystemTime)>,
}

impl Default for FaultTimeline {
    fn default() -> Self {
        Self(Mutex::new(TimelineState {
            active_fault_count: 0,
            login_blocker_count: 0,
            reachable_since: Instant::now(),
            fault_free_since: Instant::now(),
            node_pid: None,
            lossy_intervals: Vec::new(),
        }))
    }
}

impl FaultTimeline {
    /// Runs `fault`, which returns when its component has recovered, and records its duration.
    pub(crate) fn track_fault(
        &self,
        blocks_logins: bool,
        loses_responses: bool,
        fault: impl FnOnce(),
    ) {
        let start = SystemTime::now();
        let mut state = self.0.lock();
        state.active_fault_count += 1;
        state.login_blocker_count += usize::from(blocks_logins);
        drop(state);
        fault();
        let mut state = self.0.lock();
        state.active_fault_count -= 1;
        state.login_blocker_count -= usize::from(blocks_logins);
        state.fault_free_since = Instant::now();
        if blocks_logins {
            state.reachable_since = Instant::now();
        }
        if loses_responses {
            state.lossy_intervals.push((start, SystemTime::now()));
        }
    }

    /// Detects outages that no fault declares, such as a Raft election.
    pub(crate) fn probe(&self, context: &SoakContext) {
        let is_serving =
            context.raft.is_serving() && try_call_api("GET", "/readyz", Value::Null).is_some();
        let node_pid = processes::find_node_pid();
        let mut state = self.0.lock();
        if !is_serving || node_pid.is_none() || node_pid != state.node_pid {
            state.reachable_since = Instant::now();
            state.fault_free_since = Instant::now();
        }
        if std::mem::replace(&mut state.node_pid, node_pid)
            .is_some_and(|previous_pid| Some(previous_pid) != node_pid)
        {
            context.results.increment(NODE_EXIT_COUNTER);
        }
    }

    /// Returns how long the current node process has been able to log in to Vault.
    pub(crate) fn compute_time_since_outage(&self) -> Duration {
        let state = self.0.lock();
        if state.login_blocker_count == 0 {
            state.reachable_since.elapsed()
        } else {
            Duration::ZERO
        }
    }

    /// Returns how long no fault has been active.
    pub(crate) fn compute_time_since_fault(&self) -> Duration {
        let state = self.0.lock();
        if state.active_fault_count == 0 {
            state.fault_free_since.elapsed()
        } else {
            Duration::ZERO
        }
    }

    /// Returns whether a fault that can drop Vault's responses was active within two seconds of
    /// `time`.
    pub(crate) fn could_lose_response_at(&self, time: SystemTime) -> bool {
        let margin = Duration::from_secs(2);
        self.0
            .lock()
            .lossy_intervals
            .iter()
            .any(|(start, end)| (*start - margin..*end + margin).contains(&time))
    }
}
