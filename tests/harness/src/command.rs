//! Child processes: commands that run to completion, and daemons.

use std::io::{Seek, Write};
use std::path::Path;
use std::process::{Child, Command};
use std::sync::LazyLock;

use serde_json::Value;

use crate::lab::REPOSITORY_ROOT;

/// The path of the `keymount` binary that Cargo built for the running test.
pub static KEYMOUNT_BINARY: LazyLock<String> = LazyLock::new(|| {
    std::env::var("CARGO_BIN_EXE_keymount")
        .expect("Cargo sets CARGO_BIN_EXE_keymount for integration tests")
});

/// A command exited with a non-zero status.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{output}")]
pub struct CommandError {
    /// The command's stdout, followed by its stderr.
    pub output: String,
}

/// The result of a `keymount` command, whether it succeeded or not.
#[derive(Debug, PartialEq, Eq)]
pub struct CommandResult {
    /// The exit code of the process.
    pub exit_code: i32,
    /// The command's stdout, followed by its stderr.
    pub output: String,
}

impl CommandResult {
    /// Runs `command` to completion.
    pub fn capture(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            exit_code: output.status.code().unwrap(),
            output: String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        }
    }

    /// Asserts that the exit code is `expected`, and returns the output.
    #[track_caller]
    pub fn assert_exit_code(self, expected: i32) -> String {
        assert_eq!(self.exit_code, expected, "{}", self.output);
        self.output
    }

    /// Asserts that the output does not contain `secret`.
    #[track_caller]
    pub fn assert_redacted(self, secret: &str) -> Self {
        assert!(
            !self.output.contains(secret),
            "{secret:?} is in: {}",
            self.output
        );
        self
    }

    /// Parses the output as JSON.
    #[track_caller]
    pub fn parse_json(&self) -> Value {
        serde_json::from_str(&self.output).expect(&self.output)
    }
}

/// A child process that is killed on drop, so that it does not outlive its test.
pub struct DaemonProcess(pub Child);

impl Drop for DaemonProcess {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Runs `command` in the repository root with `input` on stdin, and returns its stdout.
pub fn try_run_command(command: &[&str], input: &str) -> Result<Vec<u8>, CommandError> {
    let mut stdin = tempfile::tempfile().unwrap();
    stdin.write_all(input.as_bytes()).unwrap();
    stdin.rewind().unwrap();
    let output = Command::new(command[0])
        .args(&command[1..])
        .stdin(stdin)
        .current_dir(REPOSITORY_ROOT)
        .output()
        .unwrap();
    if output.status.success() {
        return Ok(output.stdout);
    }
    let combined = [output.stdout, output.stderr].concat();
    Err(CommandError {
        output: String::from_utf8_lossy_owned(combined),
    })
}

/// Runs `command` in the repository root, asserts that it succeeds, and returns its stdout.
#[track_caller]
pub fn run_command(command: &[&str]) -> String {
    match try_run_command(command, "") {
        Ok(stdout) => String::from_utf8(stdout).unwrap(),
        Err(error) => panic!("{command:?} failed: {error}"),
    }
}

/// Runs the `keymount` CLI in `directory`.
pub fn run_keymount(directory: &Path, arguments: &[&str]) -> CommandResult {
    CommandResult::capture(
        Command::new(&*KEYMOUNT_BINARY)
            .args(arguments)
            .current_dir(directory),
    )
}

/// Runs the `keymount` CLI with additional environment `variables`.
pub fn run_keymount_with_env(arguments: &[&str], variables: &[(&str, &str)]) -> CommandResult {
    CommandResult::capture(
        Command::new(&*KEYMOUNT_BINARY)
            .args(arguments)
            .envs(variables.iter().copied()),
    )
}

/// Creates or updates `object` with `kubectl apply`, in the namespace that its metadata names.
#[track_caller]
pub fn apply_manifest(object: &Value) {
    try_run_command(&["kubectl", "apply", "-f", "-"], &object.to_string()).unwrap();
}

/// Returns the paths, one per line, of the files on the node's disk that contain any of `needles`.
///
/// The search covers the data of kubelet, containerd and etcd, and all logs.
pub fn search_node_disk(needles: &[String]) -> String {
    // -xdev excludes tmpfs mounts.
    let script = "find \"$LAB_DIR\"/{etcd,log,containerd} /var/lib/kubelet /run -xdev -type f \
                  ! -name 'keymount*' ! -name 'vault*' -print0 \
                  | xargs -0 grep -slF -e \"$0\"; true";
    run_command(&["bash", "-c", script, &needles.join("\n")])
}
