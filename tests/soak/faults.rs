//! Selects and injects faults.

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::process::Signal;

use crate::SECOND;
use crate::context::{SoakContext, get_name, try_call_api};
use crate::fault_timeline::GRACE_PERIOD;
use crate::processes::{self, CONTROLLER_COMMAND, NODE_KILL_COUNTER, send_signal};
use crate::raft::{LOAD_BALANCER_PORT, MEMBER_PORTS};
use crate::results::log_progress;
use ClusterComponent::*;
use FailureMode::*;
use keymount_harness::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ClusterComponent {
    Node,
    Controller,
    Kubelet,
    ApiServer,
    Git,
    AllOfVault,
    VaultLeader,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FailureMode {
    Killed,
    /// The component's pod is deleted, as in an upgrade.
    Replaced,
    /// The process runs for 50 ms every one to two seconds.
    Slowed,
    Frozen,
    /// Packets to or from the component are dropped.
    Partitioned,
    /// Packets to the component are rejected with a TCP reset.
    Rejecting,
    Sealed,
    SteppedDown,
}

pub(crate) type Fault = (ClusterComponent, FailureMode);

const FAULTS: [(ClusterComponent, &[FailureMode]); 7] = [
    (Node, &[Killed, Killed, Replaced, Slowed, Partitioned]),
    (Controller, &[Killed, Killed, Frozen, Slowed, Partitioned]),
    (Kubelet, &[Killed, Slowed]),
    (ApiServer, &[Killed, Slowed, Partitioned]),
    (Git, &[Killed, Slowed, Partitioned]),
    (
        AllOfVault,
        &[Killed, Sealed, Slowed, Partitioned, Rejecting],
    ),
    (VaultLeader, &[Killed, Sealed, Frozen, SteppedDown]),
];

/// Longer than every short lease.
const LONG_FAULT_DURATION: Duration = Duration::from_secs(70);

fn iter_faults() -> impl Iterator<Item = Fault> {
    FAULTS
        .iter()
        .flat_map(|(component, modes)| modes.iter().map(|mode| (*component, *mode)))
}

fn format_fault_name((component, mode): Fault) -> String {
    format!("{component:?}{mode:?}")
}

pub(crate) fn parse_fault(text: &str) -> Result<Fault, clap::Error> {
    let list_known_names =
        || Vec::from_iter(BTreeSet::from_iter(iter_faults().map(format_fault_name))).join(", ");
    iter_faults()
        .find(|fault| format_fault_name(*fault) == text)
        .ok_or_else(|| {
            clap::Error::raw(
                clap::error::ErrorKind::InvalidValue,
                format!("the faults are: {}", list_known_names()),
            )
        })
}

/// Repeatedly injects the faults of `round` together, to reproduce a failure of an earlier run.
pub(crate) fn repeat_faults(context: &SoakContext, round: &[Fault], total_duration: Duration) {
    let start = Instant::now();
    while start.elapsed() < total_duration {
        inject_faults(context, round, LONG_FAULT_DURATION);
        thread::sleep(
            (GRACE_PERIOD + 15 * SECOND).min(total_duration.saturating_sub(start.elapsed())),
        );
    }
}

/// Injects faults from a shuffled queue, so that a full run covers every fault.
pub(crate) fn inject_random_faults(context: &SoakContext, mut rng: Rng, total_duration: Duration) {
    let start = Instant::now();
    let mut queue = Vec::new();
    while start.elapsed() < total_duration {
        // A leak is measurable only in a long-lived process, so the last third kills none of
        // keymount's.
        let keeps_keymount_running = start.elapsed() > total_duration * 2 / 3;
        let mut round: Vec<Fault> = Vec::new();
        for _ in 0..rng.usize(1..=2) {
            let is_eligible = |&(component, mode): &Fault| {
                let kills_keymount =
                    matches!((component, mode), (Node | Controller, Killed | Replaced));
                !(keeps_keymount_running && kills_keymount)
                    && round
                        .iter()
                        .all(|(other, _)| !is_overlapping(*other, component))
            };
            if !queue.iter().any(is_eligible) {
                queue.extend(iter_faults());
                rng.shuffle(&mut queue);
            }
            round.push(queue.remove(queue.iter().position(is_eligible).unwrap()));
        }
        let duration = if rng.u8(..8) == 0 {
            LONG_FAULT_DURATION
        } else {
            SECOND * rng.u32(4..25)
        };
        // Most invariants are checked only in a pause that exceeds the grace period.
        let pause = if rng.u8(..4) == 0 {
            GRACE_PERIOD + 15 * SECOND
        } else {
            SECOND * rng.u32(1..10)
        };
        inject_faults(context, &round, duration);
        thread::sleep(pause.min(total_duration.saturating_sub(start.elapsed())));
    }
}

fn is_overlapping(one: ClusterComponent, other: ClusterComponent) -> bool {
    one == other
        || [one, other]
            .iter()
            .all(|component| matches!(component, AllOfVault | VaultLeader))
}

fn inject_faults(context: &SoakContext, round: &[Fault], duration: Duration) {
    // Resolve all targets first, because one fault may prevent the lookup of another's target.
    let targets: Vec<_> = round
        .iter()
        .map(|(component, _)| FaultTarget::resolve(context, *component))
        .collect();
    thread::scope(|scope| {
        for (&(component, mode), target) in round.iter().zip(targets) {
            // The other Vault servers remain available, so the invariants are checked during this
            // fault.
            let duration = if (component, mode) == (VaultLeader, Sealed) {
                LONG_FAULT_DURATION
            } else {
                duration
            };
            log_progress(format!(
                "{}, {duration:?}",
                format_fault_name((component, mode))
            ));
            context
                .results
                .increment(format!("fault: {}", format_fault_name((component, mode))));
            let blocks_logins = matches!(
                (component, mode),
                (Node | AllOfVault, _) | (ApiServer, Killed | Slowed)
            );
            scope.spawn(move || {
                context.timeline.track_fault(
                    blocks_logins,
                    !matches!(component, Git | Kubelet),
                    || {
                        target.inject_fault(context, (component, mode), duration);
                        recover_component(context, component);
                    },
                );
                log_progress(format!("{component:?} has recovered"));
            });
        }
    });
}

struct FaultTarget {
    pids: Vec<u32>,
    /// The pod name, for a keymount component.
    pod: String,
    /// The iptables match for its traffic.
    traffic: String,
}

impl FaultTarget {
    fn resolve(context: &SoakContext, component: ClusterComponent) -> Self {
        let vault_ports = format!("{LOAD_BALANCER_PORT}:{}", MEMBER_PORTS[2]);
        let build_server_target = |pids, ports: &str| Self {
            pids,
            pod: String::new(),
            traffic: format!("--dport {ports}"),
        };
        let build_pod_target = |pid, pod: &Value| Self {
            pids: vec![pid],
            pod: get_name(pod),
            traffic: format!(
                "-s {} -m multiport --dports 3000,6443,{vault_ports}",
                get_string(&pod["status"]["podIP"])
            ),
        };
        match component {
            Node => build_pod_target(
                wait_for_value("the node process runs", processes::find_node_pid),
                &chart::list_pods("node")[0],
            ),
            Controller => wait_for_value("a controller leads", || {
                let name = processes::find_leader_pod()?;
                let is_leader =
                    |pid: &u32| processes::read_environment(*pid).get("POD_NAME") == Some(&name);
                let pid = processes::find_pids(CONTROLLER_COMMAND)
                    .into_iter()
                    .find(is_leader)?;
                Some(build_pod_target(
                    pid,
                    chart::list_pods("controller")
                        .iter()
                        .find(|pod| get_name(pod) == name)?,
                ))
            }),
            Kubelet => build_server_target(vec![processes::read_daemon_pid("kubelet")], "10250"),
            ApiServer => build_server_target(vec![processes::read_daemon_pid("apiserver")], "6443"),
            Git => build_server_target(vec![processes::read_daemon_pid("gitea")], "3000"),
            AllOfVault => build_server_target(
                MEMBER_PORTS
                    .map(|member| context.raft.get_pid(member))
                    .into(),
                &vault_ports,
            ),
            VaultLeader => build_server_target(
                vec![context.raft.get_pid(context.raft.wait_for_leader())],
                &vault_ports,
            ),
        }
    }

    fn inject_fault(&self, context: &SoakContext, fault: Fault, duration: Duration) {
        let raft = &context.raft;
        let end = Instant::now() + duration;
        let sleep_until_end = || thread::sleep(end.saturating_duration_since(Instant::now()));
        let send = |signal| self.pids.iter().for_each(|pid| send_signal(*pid, signal));
        if matches!(fault, (Node, Killed | Replaced)) {
            context.results.increment(NODE_KILL_COUNTER);
        }
        match fault {
            (_, Killed) => {
                send(Signal::KILL);
                sleep_until_end();
            }
            (_, Replaced) => {
                let pod = format!("/api/v1/namespaces/{SYSTEM_NAMESPACE}/pods/{}", self.pod);
                wait_for_value("the pod is deleted", || {
                    try_call_api("DELETE", &pod, Value::Null)
                });
                wait_until("its process ends", || {
                    processes::find_node_pid() != Some(self.pids[0])
                });
            }
            (_, Slowed) => {
                while Instant::now() < end {
                    send(Signal::STOP);
                    thread::sleep(SECOND.mul_f64(1.0 + fastrand::f64()));
                    send(Signal::CONT);
                    thread::sleep(SECOND / 20);
                }
            }
            (_, Frozen) => {
                send(Signal::STOP);
                sleep_until_end();
                send(Signal::CONT);
            }
            (_, mode @ (Partitioned | Rejecting)) => {
                let action = if mode == Partitioned {
                    "DROP"
                } else {
                    "REJECT --reject-with tcp-reset"
                };
                let rule = |change| {
                    let command = format!(
                        "iptables -w {change} INPUT -i cni0 -p tcp {} -j {action}",
                        self.traffic
                    );
                    keymount_harness::run_command(&command.split(' ').collect::<Vec<_>>());
                };
                rule("-I");
                sleep_until_end();
                rule("-D");
            }
            // The third server then has no quorum.
            (AllOfVault, Sealed) => {
                raft.seal_leader();
                raft.seal_leader();
                sleep_until_end();
            }
            // Connect the node to the leader first. By chance, that would happen in only one run
            // of three.
            (_, Sealed) => {
                raft.load_balancer
                    .pin_connections_to(raft.wait_for_leader());
                thread::sleep(5 * SECOND);
                raft.seal_leader();
                sleep_until_end();
            }
            (_, SteppedDown) => {
                wait_for_value("the leader steps down", || {
                    raft.try_call(raft.wait_for_leader(), "POST", "sys/step-down", json!({}))
                });
                sleep_until_end();
            }
        }
    }
}

fn recover_component(context: &SoakContext, component: ClusterComponent) {
    let start = |daemon| drop(keymount_harness::run_command(&["lab", "start", daemon]));
    match component {
        Node | Controller => wait_for_keymount_processes(),
        Kubelet => start("kubelet"),
        ApiServer => start("apiserver"),
        Git => start("gitea"),
        AllOfVault | VaultLeader => context.raft.recover(),
    }
}

/// Waits until kubelet has restarted keymount's processes. Its backoff doubles up to five minutes.
fn wait_for_keymount_processes() {
    let start = Instant::now();
    while processes::find_node_pid().is_none() || processes::find_pids(CONTROLLER_COMMAND).len() < 2
    {
        assert!(
            start.elapsed() < Duration::from_mins(7),
            "keymount's processes did not restart"
        );
        thread::sleep(SECOND);
    }
}
