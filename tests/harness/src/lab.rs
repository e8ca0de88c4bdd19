//! The lab's addresses and files.

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, Ordering};

use serde_json::{Value, json};

use crate::assertions::wait_for_value;

/// The IP address of the lab's servers, inside its network namespace.
pub const HOST: &str = "10.200.0.1";
/// The name under which the chart registers the CSI driver.
pub const DRIVER_NAME: &str = "secrets-store.csi.k8s.io";
/// The namespace in which the chart is installed.
pub const SYSTEM_NAMESPACE: &str = "keymount-system";
/// The root directory of keymount's repository.
pub const REPOSITORY_ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// Returns the absolute path of `relative_path` in the lab's directory.
pub fn get_lab_path(relative_path: &str) -> PathBuf {
    let directory = std::env::var("LAB_DIR").expect("these tests need the lab: run `make test`");
    PathBuf::from(directory).join(relative_path)
}

/// Reads one of the lab's PEM certificates or keys, such as `ca.crt`.
pub fn read_pki_file(name: &str) -> String {
    fs::read_to_string(get_lab_path("pki").join(name)).unwrap()
}

/// Parses the lines of a JSON log that contain `needle`. A partially written line is skipped.
pub fn read_log_entries(log_path: &Path, needle: &str) -> Vec<Value> {
    let log = fs::read_to_string(log_path).unwrap();
    log.lines()
        .filter(|line| line.contains(needle))
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect()
}

/// Writes a kubeconfig into `directory` and returns its path.
///
/// It has one context, `lab`, and no current context.
pub fn write_kubeconfig(directory: &Path, server: &str, token: &str) -> String {
    let cluster = json!({"server": server, "certificate-authority": get_lab_path("pki/ca.crt")});
    let config = json!({
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
    });
    let path = directory.join("kubeconfig");
    fs::write(&path, config.to_string()).unwrap();
    path.display().to_string()
}

/// Returns 16 random hexadecimal digits.
pub fn generate_random_hex() -> String {
    format!("{:016x}", fastrand::u64(..))
}

/// Returns a port of [`HOST`] that has no listener, and that no earlier call has returned.
pub fn find_free_port() -> u16 {
    static NEXT_PORT: AtomicU16 = AtomicU16::new(20_000);
    wait_for_value("a port is free", || {
        let port = NEXT_PORT.fetch_add(1, Ordering::Relaxed);
        // The probe connects instead of binding: a child process that another test is spawning
        // could inherit a listener.
        TcpStream::connect((HOST, port)).is_err().then_some(port)
    })
}
