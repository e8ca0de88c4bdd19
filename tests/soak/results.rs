//! The event counters of a run, and the violations of each invariant.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use crate::SECOND;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Invariant {
    Starts,
    StartsWithAllSecrets,
    KeepsFiles,
    ValidCredential,
    CurrentValue,
    NoWrongDeletion,
    Converges,
    NoLeakedToken,
    NoLeakedLease,
    NoLeakedMount,
    NoLeakedDescriptor,
    NoLeakedSecret,
    StableMemory,
    NoCrash,
}

const INVARIANTS: [(Invariant, &str); 14] = [
    (Invariant::Starts, "every pod eventually starts"),
    (
        Invariant::StartsWithAllSecrets,
        "a pod starts with all its secrets",
    ),
    (Invariant::KeepsFiles, "a running pod keeps its files"),
    (
        Invariant::ValidCredential,
        "no credential is invalid while Vault is reachable",
    ),
    (Invariant::CurrentValue, "files and Secrets follow Vault"),
    (
        Invariant::NoWrongDeletion,
        "what stays in git is never deleted",
    ),
    (Invariant::Converges, "the cluster follows git"),
    (Invariant::NoLeakedToken, "no token is left"),
    (
        Invariant::NoLeakedLease,
        "no lease or database user is left",
    ),
    (
        Invariant::NoLeakedMount,
        "no mount, record or status is left",
    ),
    (Invariant::NoLeakedDescriptor, "no file descriptor is left"),
    (Invariant::NoLeakedSecret, "no secret is leaked"),
    (Invariant::StableMemory, "memory is stable"),
    (Invariant::NoCrash, "no process crashes"),
];

/// Prints `line` with the time of day, for comparison with the lab's logs.
pub(crate) fn log_progress(line: impl Display) {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    println!("{} {:>5}s  {line}", &now[11..19], START.elapsed().as_secs());
}

#[derive(Default)]
pub(crate) struct SoakResults {
    counts: Mutex<BTreeMap<String, usize>>,
    invariant_results: Mutex<BTreeMap<Invariant, InvariantResult>>,
}

#[derive(Default)]
struct InvariantResult {
    check_count: usize,
    violations: BTreeSet<String>,
}

impl SoakResults {
    pub(crate) fn increment(&self, description: impl Display) {
        *self
            .counts
            .lock()
            .entry(description.to_string())
            .or_default() += 1;
    }

    pub(crate) fn get_count(&self, description: &str) -> usize {
        self.counts
            .lock()
            .get(description)
            .copied()
            .unwrap_or_default()
    }

    /// Records one check of `invariant`, and logs each new violation.
    pub(crate) fn record_check(
        &self,
        invariant: Invariant,
        violations: impl IntoIterator<Item = String>,
    ) {
        let mut invariant_results = self.invariant_results.lock();
        let result = invariant_results.entry(invariant).or_default();
        result.check_count += 1;
        for violation in violations {
            if result.violations.insert(violation.clone()) {
                log_progress(format!("VIOLATION: {violation}"));
            }
        }
    }

    /// Polls `find` until it reports no violations or `timeout` expires, and records its last
    /// result.
    pub(crate) fn wait_and_record(
        &self,
        timeout: Duration,
        find: impl Fn() -> Vec<(Invariant, Vec<String>)>,
    ) {
        let start = Instant::now();
        let mut found = find();
        while found.iter().any(|(_, violations)| !violations.is_empty())
            && start.elapsed() < timeout
        {
            thread::sleep(3 * SECOND);
            found = find();
        }
        found
            .into_iter()
            .for_each(|(invariant, violations)| self.record_check(invariant, violations));
    }

    /// Prints the counters and violations. Returns whether every invariant was checked and held, or
    /// in a self-test, was checked and violated.
    pub(crate) fn print_summary(&self, is_self_test: bool) -> bool {
        println!();
        self.counts
            .lock()
            .iter()
            .for_each(|(description, count)| println!("{count:>7}  {description}"));
        println!("\n{:>7} {:>7}", "checks", "failed");
        let mut passed = true;
        for (invariant, invariant_text) in INVARIANTS {
            let InvariantResult {
                check_count,
                violations,
            } = self
                .invariant_results
                .lock()
                .remove(&invariant)
                .unwrap_or_default();
            let is_expected = check_count > 0 && violations.is_empty() != is_self_test;
            println!(
                "{check_count:>7} {:>7}  {invariant_text}{}",
                violations.len(),
                if is_expected { "" } else { "  <- FAILED" }
            );
            passed &= is_expected;
        }
        passed
    }
}
