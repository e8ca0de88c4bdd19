//! The Landlock sandbox in which Helm and Kustomize run.

use std::path::{Path, PathBuf};

use tokio::process::Command;

use crate::error::{Error, ToolError};
use crate::process::ChildProcess;

/// The paths that a renderer can access, besides system libraries. It has no network access.
pub(crate) struct RendererSandbox<'a> {
    pub(crate) executables: &'a [PathBuf],
    /// Read-only.
    pub(crate) input_directory: &'a Path,
    /// Writable, but not executable.
    pub(crate) scratch_directory: &'a Path,
    /// Whether spawning fails on a kernel without Landlock.
    pub(crate) is_required: bool,
}

impl RendererSandbox<'_> {
    /// Spawns `command` from a new thread, since Landlock permanently restricts the calling thread
    /// and its children.
    pub(crate) fn spawn_process(
        &self,
        tool: &'static str,
        command: &mut Command,
    ) -> Result<ChildProcess, Error> {
        let runtime = tokio::runtime::Handle::current();
        let restrict_and_spawn = || {
            let is_enforced = self
                .restrict_current_thread()
                .map_err(|reason| Error::Tool { tool, reason })?;
            if self.is_required && !is_enforced {
                return Err(Error::Tool {
                    tool,
                    reason: ToolError::SandboxUnavailable,
                });
            }
            let _runtime_guard = runtime.enter();
            ChildProcess::spawn(tool, command)
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, restrict_and_spawn)?;
            thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// Returns whether the kernel enforces any of the rules.
    #[cfg(target_os = "linux")]
    fn restrict_current_thread(&self) -> Result<bool, ToolError> {
        use landlock::{
            ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetCreatedAttr,
            RulesetStatus, Scope, path_beneath_rules,
        };
        const SYSTEM_PATHS: [&str; 6] = [
            "/lib",
            "/lib64",
            "/usr/lib",
            "/usr/lib64",
            "/etc/ld.so.cache",
            "/usr/share/zoneinfo",
        ];

        // An older kernel enforces the subset that it supports.
        let abi = ABI::V10;
        let read_and_execute = AccessFs::from_read(abi);
        let read_only = AccessFs::ReadFile | AccessFs::ReadDir;
        let read_and_write = AccessFs::from_all(abi) & !AccessFs::Execute;
        let apply_rules = || {
            Ruleset::default()
                .handle_access(AccessFs::from_all(abi))?
                .handle_access(AccessNet::from_all(abi))?
                .scope(Scope::from_all(abi))?
                .create()?
                .add_rules(path_beneath_rules(SYSTEM_PATHS, read_and_execute))?
                .add_rules(path_beneath_rules(self.executables, read_and_execute))?
                .add_rules(path_beneath_rules([self.input_directory], read_only))?
                .add_rules(path_beneath_rules(
                    [self.scratch_directory, Path::new("/dev/null")],
                    read_and_write,
                ))?
                .restrict_self()
        };
        let status = apply_rules().map_err(|error| ToolError::SandboxSetup(error.to_string()))?;
        Ok(status.ruleset != RulesetStatus::NotEnforced)
    }

    #[cfg(not(target_os = "linux"))]
    fn restrict_current_thread(&self) -> Result<bool, ToolError> {
        let _ = (
            self.executables,
            self.input_directory,
            self.scratch_directory,
        );
        Ok(false)
    }
}
