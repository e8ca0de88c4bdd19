//! Records every secret of the run, and searches for leaked copies.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use aho_corasick::AhoCorasick;
use parking_lot::Mutex;

use crate::SECOND;
use crate::context::{try_call_api, try_list_objects};
use crate::results::{Invariant, SoakResults};
use keymount_harness::*;

/// Hard links to keymount's logs, because kubelet deletes a log with its container.
pub(crate) const PRESERVED_LOG_DIRECTORY: &str = "log/kept";

#[derive(Default)]
pub(crate) struct CanaryRegistry {
    secrets: Mutex<BTreeSet<String>>,
    /// Canaries that are allowed in some files, with substrings of those files' paths.
    exemptions: Mutex<Vec<(String, &'static [&'static str])>>,
}

/// Lists the files in the directory `kind` of the node's state.
pub(crate) fn list_state_records(kind: &str) -> Vec<PathBuf> {
    list_directory(format!("/var/lib/kubelet/plugins/{DRIVER_NAME}/state/{kind}").into())
}

fn list_directory(directory: PathBuf) -> Vec<PathBuf> {
    fs::read_dir(directory)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect()
}

impl CanaryRegistry {
    /// Generates a secret that may be on disk only in paths that contain one of `allowed_paths`.
    pub(crate) fn generate_canary(&self, allowed_paths: &'static [&'static str]) -> String {
        let canary = format!("Xq7{}Zk", generate_random_hex());
        self.add(&canary);
        if !allowed_paths.is_empty() {
            self.exemptions.lock().push((canary.clone(), allowed_paths));
        }
        canary
    }

    /// Records the suffix of `secret`, because keys and tokens share prefixes.
    pub(crate) fn add(&self, secret: &str) {
        if secret.len() >= 16 {
            self.secrets
                .lock()
                .insert(secret[secret.len().saturating_sub(24)..].into());
        }
    }

    /// Collects the node's tokens and the logs, which are deleted before the run ends.
    pub(crate) fn collect_tokens_and_logs(&self) {
        for file in [list_state_records("tokens"), list_state_records("pods")].concat() {
            let stored: Value =
                serde_json::from_slice(&fs::read(file).unwrap_or_default()).unwrap_or_default();
            let jwts = stored["record"]["holder"]["identity"]["jwts"]
                .as_object()
                .into_iter()
                .flatten();
            jwts.map(|(_, jwt)| jwt)
                .chain([&stored["record"]["secret"]])
                .for_each(|token| self.add(&get_string(token)));
        }
        fs::create_dir_all(get_lab_path(PRESERVED_LOG_DIRECTORY)).unwrap();
        let pod_directories = list_directory(get_lab_path("log/pods"))
            .into_iter()
            .filter(|pod| pod.to_string_lossy().contains(SYSTEM_NAMESPACE));
        for log in pod_directories
            .flat_map(list_directory)
            .flat_map(list_directory)
        {
            let container = log
                .parent()
                .unwrap()
                .file_name()
                .unwrap()
                .display()
                .to_string();
            // The link fails if it already exists, or if the log was just deleted.
            let _ = log.metadata().and_then(|file| {
                fs::hard_link(
                    &log,
                    get_lab_path(PRESERVED_LOG_DIRECTORY)
                        .join(format!("{container}-{}.log", file.ino())),
                )
            });
        }
    }

    /// Searches the metrics, and API objects other than Secrets.
    pub(crate) fn search_api(&self, results: &SoakResults) {
        let needles = AhoCorasick::new(self.secrets.lock().iter()).unwrap();
        let record_check = |location: &str, content: &str| {
            results.record_check(
                Invariant::NoLeakedSecret,
                needles
                    .is_match(content)
                    .then(|| format!("a secret is in {location}")),
            );
        };
        for collection in [
            "/api/v1/events",
            "/api/v1/configmaps",
            "/api/v1/pods",
            "/apis/secrets-store.csi.x-k8s.io/v1/secretproviderclasspodstatuses",
            "/apis/keymount.dev/v1alpha1/applications",
        ] {
            if let Some(objects) = try_call_api("GET", collection, Value::Null) {
                record_check(collection, &objects.to_string());
            }
        }
        for pod in try_list_objects(&format!("/api/v1/namespaces/{SYSTEM_NAMESPACE}/pods"))
            .unwrap_or_default()
        {
            let url = format!(
                "http://{}:8095/metrics",
                get_string(&pod["status"]["podIP"])
            );
            if let HttpResponse {
                status: 200,
                body: metrics,
            } = send_request(HTTP_CLIENT.get(&url).timeout(2 * SECOND))
            {
                record_check(&url, &metrics);
            }
        }
    }

    /// Searches all logs and the files of kubelet, containerd and etcd. etcd's log also has deleted
    /// objects.
    pub(crate) fn search_disk(&self, results: &SoakResults) {
        self.collect_tokens_and_logs();
        let mut unexempted = self.secrets.lock().clone();
        let mut found = Vec::new();
        for (canary, allowed_paths) in self.exemptions.lock().iter() {
            unexempted.remove(canary);
            let files = search_node_disk(std::slice::from_ref(canary));
            found.extend(
                files
                    .lines()
                    .filter(|file| {
                        !allowed_paths
                            .iter()
                            .any(|allowed_path| file.contains(allowed_path))
                    })
                    .map(String::from),
            );
        }
        // The secrets are passed to grep as one argument, whose length is limited.
        for batch in Vec::from_iter(unexempted).chunks(4000) {
            batch
                .iter()
                .for_each(|_| results.increment("secrets searched for"));
            found.extend(search_node_disk(batch).lines().map(String::from));
        }
        results.record_check(
            Invariant::NoLeakedSecret,
            found.iter().map(|file| format!("a secret is in {file}")),
        );
    }
}
