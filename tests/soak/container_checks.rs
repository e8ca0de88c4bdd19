//! Checks each running container's secrets, as the container reads them.

use std::collections::{BTreeMap, HashSet};
use std::fs;

use crate::context::SoakContext;
use crate::credentials::CredentialVerifier;
use crate::fault_timeline::GRACE_PERIOD;
use crate::pods::{CONTAINER_COMMAND, INITIAL_FILES_DIRECTORY, PodKind};
use crate::processes;
use crate::results::Invariant;

/// Values by name. A missing value is empty.
pub(crate) type SecretValues = BTreeMap<&'static str, String>;

#[derive(Default)]
pub(crate) struct ContainerChecker {
    pub credentials: CredentialVerifier,
    started: HashSet<String>,
}

pub(crate) struct RunningContainer {
    pub pid: u32,
    pub pod: String,
    variables: SecretValues,
}

impl RunningContainer {
    pub(crate) fn list_running_containers() -> Vec<Self> {
        let open = |pid| {
            let mut environment = processes::read_environment(pid);
            let pod = environment.remove("POD")?;
            let names = PodKind::from_pod_name(&pod).variables.iter();
            let variables = names
                .map(|name| (*name, environment.remove(*name).unwrap_or_default()))
                .collect();
            Some(Self {
                pid,
                pod,
                variables,
            })
        };
        processes::find_pids(CONTAINER_COMMAND)
            .into_iter()
            .filter_map(open)
            .collect()
    }

    /// Reads the files in `directory` until two consecutive reads are equal, so that the result
    /// does not span a rotation. Returns `None` if the container has exited.
    pub(crate) fn read_files(&self, directory: &str) -> Option<SecretValues> {
        let read = |name| fs::read_to_string(format!("/proc/{}/root{directory}/{name}", self.pid));
        let read_all = || -> SecretValues {
            PodKind::from_pod_name(&self.pod)
                .files
                .iter()
                .map(|name| (*name, read(name).unwrap_or_default()))
                .collect()
        };
        let files = std::iter::repeat_with(read_all).find(|files| *files == read_all())?;
        processes::is_running(self.pid, CONTAINER_COMMAND).then_some(files)
    }
}

impl ContainerChecker {
    pub(crate) fn run_checks(&mut self, context: &SoakContext) {
        let SoakContext {
            results,
            static_secrets,
            timeline,
            ..
        } = context;
        let was_reachable = timeline.compute_time_since_outage() > GRACE_PERIOD;
        // Load the valid users first. Any credential that is read afterwards was then either valid
        // or not yet issued.
        self.credentials.load_valid_users(context);
        for container in RunningContainer::list_running_containers() {
            let (Some(initial_files), Some(files)) = (
                container.read_files(INITIAL_FILES_DIRECTORY),
                container.read_files("/secrets"),
            ) else {
                continue;
            };
            let RunningContainer { pod, variables, .. } = container;
            if self.started.insert(pod.clone()) {
                results.increment(format!(
                    "pods started: {}",
                    PodKind::from_pod_name(&pod).name
                ));
                let invalid_names = find_invalid_values(context, &initial_files)
                    .chain(find_invalid_values(context, &variables));
                results.record_check(
                    Invariant::StartsWithAllSecrets,
                    invalid_names.map(|name| format!("{pod} started without its {name}")),
                );
            }
            let lost: Vec<_> = find_invalid_values(context, &files)
                .map(|name| format!("{pod} lacks its {name}"))
                .collect();
            let is_complete = lost.is_empty();
            results.record_check(Invariant::KeepsFiles, lost);
            if !is_complete {
                continue;
            }

            let verification = self
                .credentials
                .verify_credential(context, if files.is_empty() { &variables } else { &files });
            if context.force_deleted_pods.lock().contains(&pod) {
                continue;
            }
            if !(was_reachable && timeline.compute_time_since_outage() > GRACE_PERIOD) {
                verification
                    .into_iter()
                    .flat_map(Result::err)
                    .for_each(|_| results.increment("invalid credentials during outages"));
                continue;
            }
            if let Some(result) = verification {
                results.record_check(
                    Invariant::ValidCredential,
                    result.err().map(|reason| format!("{pod}: {reason}")),
                );
            }
            for (name, source) in [
                ("value", &static_secrets.private),
                ("shared", &static_secrets.synced),
            ] {
                if let Some(value) = files.get(name) {
                    let violation = source
                        .is_outdated(value)
                        .then(|| format!("{pod} has an outdated {name}"));
                    results.record_check(Invariant::CurrentValue, violation);
                }
            }
        }
    }
}

/// Returns the names of the values that are missing, truncated or otherwise invalid.
fn find_invalid_values<'a>(
    context: &'a SoakContext,
    secrets: &'a SecretValues,
) -> impl Iterator<Item = &'static str> + 'a {
    let is_complete = |name, content: &str| match name {
        "value" => context
            .static_secrets
            .private
            .parse_version(content)
            .is_some(),
        "shared" => context
            .static_secrets
            .synced
            .parse_version(content)
            .is_some(),
        "username" => content.starts_with("v-"),
        "password" => content.len() == 20,
        _ => pem::parse(content).is_ok(),
    };
    secrets
        .iter()
        .filter(move |(name, content)| !is_complete(**name, content))
        .map(|(name, _)| *name)
}
