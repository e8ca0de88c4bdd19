//! Inspects the lab's processes through /proc, which works while kubelet or the API server is down.

use std::collections::BTreeMap;
use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use crate::canaries::PRESERVED_LOG_DIRECTORY;
use crate::context::{SoakContext, try_call_api};
use keymount_harness::*;

pub(crate) const NODE_COMMAND: &str = "/usr/local/bin/keymount\0node\0";
pub(crate) const CONTROLLER_COMMAND: &str = "/usr/local/bin/keymount\0controller\0";
pub(crate) const NODE_EXIT_COUNTER: &str = "node process exits";
pub(crate) const NODE_KILL_COUNTER: &str = "node process exits caused by a fault";

/// Returns the ids of the processes whose command line begins with `command`, oldest first.
pub(crate) fn find_pids(command: &str) -> Vec<u32> {
    let pids = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|pid| is_running(*pid, command)).collect()
}

/// Returns whether `pid` still runs `command`. An exiting process loses its command line before its
/// mounts.
pub(crate) fn is_running(pid: u32, command: &str) -> bool {
    fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.starts_with(command.as_bytes()))
}

pub(crate) fn find_node_pid() -> Option<u32> {
    find_pids(NODE_COMMAND).first().copied()
}

/// Returns the name of the controller pod that holds the leader Lease.
pub(crate) fn find_leader_pod() -> Option<String> {
    let lease = format!(
        "/apis/coordination.k8s.io/v1/namespaces/{SYSTEM_NAMESPACE}/leases/keymount-controller"
    );
    Some(
        try_call_api("GET", &lease, Value::Null)?["spec"]["holderIdentity"]
            .as_str()?
            .to_owned(),
    )
}

pub(crate) fn read_daemon_pid(name: &str) -> u32 {
    fs::read_to_string(get_lab_path("pids").join(name))
        .unwrap()
        .trim()
        .parse()
        .unwrap()
}

pub(crate) fn read_environment(pid: u32) -> BTreeMap<String, String> {
    let environment = fs::read_to_string(format!("/proc/{pid}/environ")).unwrap_or_default();
    environment
        .split('\0')
        .filter_map(|pair| pair.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

/// Sends `signal`, and ignores an exited process: kubelet kills one that fails its probes during a
/// fault.
pub(crate) fn send_signal(pid: u32, signal: Signal) {
    let _ = kill_process(Pid::from_raw(pid.try_into().unwrap()).unwrap(), signal);
}

pub(crate) fn list_crashes(context: &SoakContext) -> Vec<String> {
    let logs = get_lab_path(PRESERVED_LOG_DIRECTORY).display().to_string();
    assert!(
        fs::read_dir(&logs).unwrap().count() >= 3,
        "the logs of the node and both controllers were not kept"
    );
    let crash_pattern = "panicked at|fatal runtime error|memory allocation of|stderr F keymount: ";
    let matches = try_run_command(&["grep", "-rhE", crash_pattern, &logs], "").unwrap_or_default();
    let mut crashes: Vec<_> = String::from_utf8_lossy(&matches)
        .lines()
        .map(String::from)
        .collect();
    let [exit_count, kill_count] = [NODE_EXIT_COUNTER, NODE_KILL_COUNTER]
        .map(|description| context.results.get_count(description));
    if exit_count > kill_count {
        crashes.push(format!(
            "the node process exited {exit_count} times, but faults killed it {kill_count} times"
        ));
    }
    crashes
}
