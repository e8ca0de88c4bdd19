//! Child processes with limits on time, memory and output, which are killed when dropped.

use std::io;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

use crate::error::{Error, ToolError};

const TIMEOUT: Duration = Duration::from_secs(90);
const MAX_OUTPUT_BYTES: u64 = 32 << 20;
/// Only this many bytes at the end of stderr are returned.
const MAX_STDERR_BYTES: usize = 64 << 10;

/// The program, arguments and stdin of one renderer run.
pub(crate) struct ToolInvocation {
    pub(crate) tool: &'static str,
    pub(crate) arguments: Vec<String>,
    pub(crate) stdin: Vec<u8>,
}

/// Searches the absolute directories on `PATH` for `tool`.
pub(crate) fn find_executable(tool: &'static str) -> Result<PathBuf, Error> {
    let search_path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin".into());
    std::env::split_paths(&search_path)
        .filter(|directory| directory.is_absolute())
        .map(|directory| directory.join(tool))
        .find(|path| path.is_file())
        .ok_or(Error::Tool {
            tool,
            reason: ToolError::NotInstalled,
        })
}

/// Returns a command with an empty environment and a process group of its own.
pub(crate) fn build_isolated_command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().process_group(0);
    command
}

/// A running child process. Dropping it kills the process group that the child leads.
pub(crate) struct ChildProcess {
    child: Child,
    pid: Option<Pid>,
}

impl ChildProcess {
    pub(crate) fn spawn(tool: &'static str, command: &mut Command) -> Result<Self, Error> {
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        let child = command.spawn().map_err(|error| Error::Tool {
            tool,
            reason: ToolError::Spawn(error.to_string()),
        })?;
        let pid = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        #[cfg(target_os = "linux")]
        if let Some(pid) = pid {
            set_resource_limits(pid);
        }
        Ok(Self { child, pid })
    }

    /// Writes `input` to stdin, and waits for the process to exit.
    pub(crate) async fn wait_with_output(mut self, input: &[u8]) -> Result<Output, ToolError> {
        tokio::time::timeout(TIMEOUT, self.collect_output(input))
            .await
            .map_err(|_| ToolError::Timeout(TIMEOUT))?
    }

    async fn collect_output(&mut self, input: &[u8]) -> Result<Output, ToolError> {
        let stdin = self.child.stdin.take();
        let write_stdin = async {
            if let Some(mut stdin) = stdin {
                // If the child stops reading, its exit status reports the cause.
                let _ = stdin.write_all(input).await;
            }
            Ok(())
        };
        let read_stdout = read_pipe(self.child.stdout.take());
        let read_stderr = read_pipe(self.child.stderr.take());
        let ((), stdout, mut stderr) = tokio::try_join!(write_stdin, read_stdout, read_stderr)?;
        stderr.drain(..stderr.len().saturating_sub(MAX_STDERR_BYTES));
        let status = self.child.wait().await.map_err(convert_io_error)?;
        Ok(Output {
            status,
            stdout,
            stderr,
        })
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        let Some(process_group) = self.pid else {
            return;
        };
        // Once the child is reaped, its id may belong to another process.
        if self.child.id().is_some() {
            let _ = rustix::process::kill_process_group(process_group, Signal::KILL);
        }
        // The controller is PID 1 in its container, so it inherits the helpers of a failed git.
        let _ = std::thread::Builder::new().spawn(move || reap_process_group(process_group));
    }
}

fn reap_process_group(process_group: Pid) {
    while rustix::process::waitpgid(process_group, WaitOptions::empty()).is_ok() {}
}

/// With these limits, a template that exhausts memory or an endless pack terminates the child and
/// not the controller. The CPU limit terminates a child that still loops after we are killed.
#[cfg(target_os = "linux")]
fn set_resource_limits(pid: Pid) {
    use rustix::process::{Resource, Rlimit, prlimit};

    for (resource, limit) in [
        (Resource::Data, 1 << 30),
        (Resource::Fsize, 2 << 30),
        (Resource::Core, 0),
        (Resource::Cpu, 4 * TIMEOUT.as_secs()),
    ] {
        let _ = prlimit(
            Some(pid),
            resource,
            Rlimit {
                current: Some(limit),
                maximum: Some(limit),
            },
        );
    }
}

async fn read_pipe(pipe: Option<impl AsyncRead + Unpin>) -> Result<Vec<u8>, ToolError> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(MAX_OUTPUT_BYTES)
            .read_to_end(&mut bytes)
            .await
            .map_err(convert_io_error)?;
    }
    if bytes.len() as u64 == MAX_OUTPUT_BYTES {
        return Err(ToolError::OutputTooLarge(MAX_OUTPUT_BYTES));
    }
    Ok(bytes)
}

fn convert_io_error(error: io::Error) -> ToolError {
    ToolError::Io(error.to_string())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[tokio::test]
    async fn orphaned_grandchild_is_reaped() {
        rustix::process::set_child_subreaper(Some(rustix::process::getpid())).unwrap();
        let mut command = build_isolated_command(Path::new("/bin/sh"));
        command.args(["-c", "sleep 0.05 >/dev/null 2>&1 & echo $!"]);

        let child = ChildProcess::spawn("sh", &mut command).unwrap();
        let output = child.wait_with_output(b"").await.unwrap();

        let orphan_pid = String::from_utf8(output.stdout).unwrap();
        let proc_directory = Path::new("/proc").join(orphan_pid.trim());
        let wait_until_reaped = async {
            while proc_directory.exists() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::time::timeout(TIMEOUT, wait_until_reaped)
            .await
            .unwrap();
    }
}
