//! The git working tree that contains a path.

use std::path::{Path, PathBuf};
use std::process::Command;

/// A git working tree on disk.
pub struct Checkout {
    /// The directory that contains `.git`, or `/` for a path outside any working tree.
    pub root: PathBuf,
}

impl Checkout {
    /// Returns the working tree that contains the absolute `path`.
    pub fn from_path(path: &Path) -> Self {
        let root = path
            .ancestors()
            .find(|directory| directory.join(".git").exists());
        Self {
            root: root.unwrap_or(Path::new("/")).into(),
        }
    }

    /// Returns the files below `directory` that git tracks although `.gitignore` matches them.
    pub fn list_tracked_ignored_files(&self, directory: &Path) -> Vec<PathBuf> {
        if !self.root.join(".git").exists() {
            return Vec::new();
        }
        run_git(
            directory,
            &[
                "ls-files",
                "-z",
                "--cached",
                "--ignored",
                "--exclude-standard",
            ],
        )
        .split_terminator('\0')
        .map(|name| directory.join(name))
        .filter(|file| file.is_file())
        .collect()
    }

    /// Returns the URLs of the remotes, with that of `origin` first.
    pub fn list_remote_urls(&self) -> Vec<String> {
        let output = run_git(
            &self.root,
            &["config", "--local", "--get-regexp", r"^remote\..*\.url$"],
        );
        let mut remotes: Vec<_> = output
            .lines()
            .filter_map(|line| line.split_once(' '))
            .collect();
        remotes.sort_by_key(|(key, _)| *key != "remote.origin.url");
        remotes.into_iter().map(|(_, url)| url.into()).collect()
    }
}

/// Runs git in `directory` and returns its stdout, which is empty if git fails.
fn run_git(directory: &Path, arguments: &[&str]) -> String {
    let output = Command::new("git")
        .arg("-C")
        .arg(directory)
        .args(["-c", "core.fsmonitor="])
        .args(arguments)
        .output();
    String::from_utf8_lossy_owned(output.map_or_default(|output| output.stdout))
}
