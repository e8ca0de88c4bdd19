//! A temporary git repository.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use keymount_harness::source_fixture::{format_config_map, write_files};

pub(crate) struct TestRepository {
    directory: TempDir,
}

impl TestRepository {
    /// Creates a repository whose branch `main` has one commit with `files`.
    pub(crate) fn new(files: &[(&str, &str)]) -> Self {
        // The spaces test the escaping of local paths.
        let repository = Self {
            directory: TempDir::with_prefix("a repo ").unwrap(),
        };
        repository.run_git(&["init", "-q", "--template=", "-b", "main"]);
        repository.commit_files(files);
        repository
    }

    pub(crate) fn path(&self) -> &Path {
        self.directory.path()
    }

    /// Asserts that git succeeds, and returns its trimmed stdout.
    #[track_caller]
    pub(crate) fn run_git(&self, arguments: &[&str]) -> String {
        let output = Command::new("git")
            .current_dir(self.path())
            .env("GIT_CONFIG_GLOBAL", "/dev/null")
            .args(["-c", "user.name=Test", "-c", "user.email=test@lab.test"])
            .args(arguments)
            .output()
            .unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    /// Returns the SHA of the new commit.
    pub(crate) fn commit_files(&self, files: &[(&str, &str)]) -> String {
        write_files(self.path(), files);
        self.run_git(&["add", "-A"]);
        self.run_git(&["commit", "-q", "--allow-empty", "-m", "Change"]);
        self.run_git(&["rev-parse", "HEAD"])
    }

    /// Replaces `a.yaml` with a ConfigMap called `name`, and returns the SHA of the new commit.
    pub(crate) fn commit_config_map(&self, name: &str) -> String {
        self.commit_files(&[("a.yaml", &format_config_map(name))])
    }

    /// Returns `fields` as a source in this repository.
    pub(crate) fn build_source(&self, mut fields: Value) -> Value {
        fields["repoURL"] = json!(self.path());
        fields
    }

    /// Returns a source for the root directory at `revision`.
    pub(crate) fn build_source_at(&self, revision: &str) -> Value {
        self.build_source(json!({"path": ".", "targetRevision": revision}))
    }
}
