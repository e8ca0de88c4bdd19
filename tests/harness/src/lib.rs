//! The test harness shared by the cluster tests, the soak test and the benchmarks.
//!
//! It drives the lab (`tests/lab`) as a user would: with helm, kubectl, and the APIs of Kubernetes
//! and Vault. A test starts with a [`TestFixture`], or with a [`GitOpsFixture`] if it needs a git
//! repository.
//!
//! Functions panic on any failure unless they return a `Result`. Every `wait_*` function polls, and
//! panics after `LAB_TIMEOUT` seconds (150 by default).

mod application;
mod assertions;
pub mod browser;
pub mod chart;
mod command;
pub mod git_server;
pub mod gitops_fixture;
mod http_client;
mod json_value;
pub mod kubelet;
mod lab;
pub mod manifests;
mod pods;
pub mod postgres;
mod registry;
pub mod remote_cluster;
pub mod source_fixture;
pub mod test_fixture;
pub mod vault;

pub use application::{ApplicationHandle, KEYMOUNT_API_PATH};
pub use assertions::{assert_contains_all, wait_for_value, wait_until};
pub use command::{
    CommandError, CommandResult, DaemonProcess, KEYMOUNT_BINARY, apply_manifest, run_command,
    run_keymount, run_keymount_with_env, search_node_disk, try_run_command,
};
pub use git_server::GitRepository;
pub use gitops_fixture::GitOpsFixture;
pub use http_client::{HTTP_CLIENT, HttpResponse, RUNTIME, call_api, send_request};
pub use json_value::{get_array, get_string, merge_json};
pub use lab::{
    DRIVER_NAME, HOST, REPOSITORY_ROOT, SYSTEM_NAMESPACE, find_free_port, generate_random_hex,
    get_lab_path, read_log_entries, read_pki_file, write_kubeconfig,
};
pub use pods::{AdmissionError, AdmittedPod, PodHandle};
pub use registry::{start_private_registry, start_registry};
pub use serde_json::{Value, json};
pub use test_fixture::TestFixture;
pub use vault::{VaultRequestError, VaultServer};

/// The name and source of templates that exhaust CPU, stack or memory unless the renderer limits
/// them.
pub const RUNAWAY_TEMPLATES: [(&str, &str); 3] = [
    (
        "loops",
        "{{ range loop 9000 }}{{ range loop 9000 }}{{ range loop 9000 }}{{ end }}{{ end }}{{ end }}",
    ),
    (
        "recurses",
        r#"{{ define "a" }}{{ template "a" }}{{ template "a" }}{{ end }}{{ template "a" }}"#,
    ),
    (
        "doubles",
        r#"{{ $s := "x" }}{{ range loop 100 }}{{ $s = print $s $s }}{{ end }}"#,
    ),
];
