//! OCI registries, served by Debian's `docker-registry`.

use std::fs;
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::assertions::wait_until;
use crate::command::{DaemonProcess, run_command};
use crate::json_value::{get_string, merge_json};
use crate::lab::get_lab_path;

/// Starts a registry that stores its data in `directory`, and waits until it accepts connections.
///
/// `settings` is merged into its configuration, and must set `http.addr`.
pub fn start_registry(directory: &Path, settings: Value) -> DaemonProcess {
    let address = get_string(&settings["http"]["addr"]);
    let config_path = directory.join("config.yml");
    let defaults =
        json!({"version": "0.1", "storage": {"filesystem": {"rootdirectory": directory}}});
    fs::write(&config_path, merge_json(defaults, settings).to_string()).unwrap();

    let mut command = Command::new("docker-registry");
    command
        .arg("serve")
        .arg(config_path)
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let process = DaemonProcess(command.spawn().unwrap());
    wait_until("the registry accepts connections", || {
        TcpStream::connect(&address).is_ok()
    });
    process
}

/// Starts a registry with TLS that accepts only `user` and `password`.
pub fn start_private_registry(
    directory: &Path,
    address: &str,
    user: &str,
    password: &str,
) -> DaemonProcess {
    let password_hash = run_command(&[
        "perl",
        "-e",
        "print crypt($ARGV[0], '$2b$04$' . '.' x 22)",
        password,
    ]);
    let htpasswd_path = directory.join("users");
    fs::write(&htpasswd_path, format!("{user}:{password_hash}\n")).unwrap();
    let tls = json!({"certificate": get_lab_path("pki/server.crt"), "key": get_lab_path("pki/server.key")});
    let auth = json!({"htpasswd": {"realm": "lab", "path": htpasswd_path}});
    start_registry(
        directory,
        json!({"http": {"addr": address, "tls": tls}, "auth": auth}),
    )
}
