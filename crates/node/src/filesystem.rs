//! The tmpfs of a volume, and the files in it.

mod atomic;
mod flat;
pub(crate) mod tmpfs;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use keymount_plan::{FileName, SecretFile, VolumeLayout};
use serde::{Deserialize, Serialize};

use self::flat::FileOwner;
use self::tmpfs::ExecPolicy;

/// Fits two sets of files at their limits, because the old set is removed only after the swap.
const TMPFS_SIZE_BYTES: usize = 2 * (SecretFile::MAX_TOTAL_BYTES + SecretFile::MAX_COUNT * 4096);

/// Exists from the mount until the first files are complete and their leases are recorded.
const PENDING_MARKER: &str = "..pending";

/// Runs file system work on the blocking thread pool, because an unmount can take milliseconds.
pub(crate) async fn run_blocking<T: Send + 'static>(
    operation: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(operation).await?
}

/// The SHA-256 digest of each file as last written, for volumes whose files the pod may modify.
/// The digests are as sensitive as the files.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct FileDigests(BTreeMap<FileName, String>);

/// The directory that kubelet mounts into the pod.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct TargetPath(PathBuf);

impl TargetPath {
    /// Accepts only a `path` of the form `<pods_directory>/<pod UID>/…`, and also returns that UID.
    pub(crate) fn parse(path: &str, pods_directory: &Path) -> Option<(Self, String)> {
        let relative_path = path
            .strip_prefix(pods_directory.to_str()?)?
            .strip_prefix('/')?;
        let relative_path = FileName::new(relative_path).ok()?;
        let pod_uid = relative_path.iter_parent_directories().next()?;
        Some((Self(path.into()), pod_uid.to_owned()))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    /// Returns the name of the volume in its pod's spec.
    pub(crate) fn volume_name(&self) -> &str {
        self.0
            .parent()
            .and_then(Path::file_name)
            .and_then(|name| name.to_str())
            .unwrap_or_default()
    }

    pub(crate) fn is_mounted(&self) -> io::Result<bool> {
        tmpfs::is_mounted(&self.0)
    }

    /// Whether a pod may be running on these files, whether this or the upstream driver wrote them.
    pub(crate) fn is_complete(&self) -> io::Result<bool> {
        Ok(self.is_mounted()?
            && fs::read_dir(&self.0)?.next().is_some()
            && !fs::exists(self.0.join(PENDING_MARKER))?)
    }

    pub(crate) fn mark_complete(&self) -> io::Result<()> {
        fs::remove_file(self.0.join(PENDING_MARKER))
    }

    pub(crate) fn is_from_another_driver(&self) -> bool {
        atomic::is_from_another_driver(&self.0)
    }

    /// Mounts an empty tmpfs, replacing whatever an interrupted attempt has left.
    pub(crate) fn create_tmpfs(
        &self,
        layout: &VolumeLayout,
        fs_group: Option<u32>,
    ) -> io::Result<()> {
        self.remove_mount()?;
        fs::create_dir(&self.0)?;
        // A writable volume behaves like an emptyDir, from which pods run the scripts that they
        // render.
        let (mode, exec_policy) = match layout {
            VolumeLayout::Writable { .. } if fs_group.is_some() => ("3777", ExecPolicy::Allow),
            VolumeLayout::Writable { .. } => ("1777", ExecPolicy::Allow),
            VolumeLayout::Atomic | VolumeLayout::Variables => ("755", ExecPolicy::Deny),
        };
        let gid = fs_group.unwrap_or(0);
        let options = format!("size={TMPFS_SIZE_BYTES},nr_inodes=65536,mode={mode},gid={gid}");
        tmpfs::mount_tmpfs(&self.0, &options, exec_policy)?;
        fs::write(self.0.join(PENDING_MARKER), [])
    }

    /// Bind-mounts a `directory` that many pods share, unless the target is already mounted.
    pub(crate) fn bind_directory(&self, directory: &Path) -> io::Result<()> {
        if self.is_mounted()? {
            return Ok(());
        }
        self.remove_mount()?;
        fs::create_dir(&self.0)?;
        tmpfs::bind_mount(directory, &self.0)
    }

    /// Unmounts the target and removes its directory. It is not an error if neither exists.
    pub(crate) fn remove_mount(&self) -> io::Result<()> {
        // A symbolic link could redirect a mount out of kubelet's directory.
        if let Some(parent) = self.0.parent()
            && (parent
                .canonicalize()
                .is_ok_and(|canonical| canonical != parent)
                || self.0.is_symlink())
        {
            return Err(io::Error::other("its path holds a symbolic link"));
        }
        while self.is_mounted()? {
            tmpfs::unmount_path(&self.0)?;
        }
        match fs::remove_dir(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    /// Writes `files`, and returns the sorted names of those that changed. Other files are kept.
    pub(crate) fn write_files(
        &self,
        files: &[SecretFile],
        layout: &VolumeLayout,
        fs_group: Option<u32>,
        digests: &mut FileDigests,
    ) -> io::Result<Vec<FileName>> {
        if !self.is_mounted()? {
            return Err(io::Error::other("it is no longer mounted"));
        }
        let owner = match *layout {
            VolumeLayout::Atomic => return atomic::write_files(&self.0, files, fs_group),
            VolumeLayout::Writable { user, group, .. } => FileOwner {
                user,
                group: fs_group.unwrap_or(group),
            },
            VolumeLayout::Variables => FileOwner {
                user: 0,
                group: fs_group.unwrap_or(0),
            },
        };
        let restores_deleted = matches!(
            layout,
            VolumeLayout::Writable {
                restore_deleted: true,
                ..
            }
        );

        let mut changed_digests = BTreeMap::new();
        let mut files_to_write = Vec::new();
        for file in files {
            let digest = hex::encode(ring::digest::digest(&ring::digest::SHA256, &file.content));
            if digests.0.get(&file.name) != Some(&digest) {
                changed_digests.insert(file.name.clone(), digest);
                files_to_write.push(file);
            } else if restores_deleted && flat::is_deleted(&self.0, &file.name) {
                files_to_write.push(file);
            }
        }
        flat::write_files(&self.0, &files_to_write, owner)?;

        let changed_names = changed_digests.keys().cloned().collect();
        digests.0.extend(changed_digests);
        Ok(changed_names)
    }

    /// Returns the names of the files, as the pod sees them.
    pub(crate) fn list_files(&self) -> io::Result<Vec<FileName>> {
        atomic::list_files(&self.0)
    }

    pub(crate) fn read_file(&self, name: &FileName) -> io::Result<Vec<u8>> {
        fs::read(self.0.join(name.as_str()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_rejects_target_outside_pod_directory() {
        let parse_pod_uid =
            |path| TargetPath::parse(path, Path::new("/k/pods")).map(|(_, uid)| uid);
        assert_eq!(
            parse_pod_uid("/k/pods/u1/volumes/kubernetes.io~csi/v/mount").as_deref(),
            Some("u1")
        );
        for path in [
            "/etc",
            "/k/pods",
            "/k/pods/u1",
            "/k/pods2/u1/m",
            "/k/pods/u1/../../x",
            "k/pods/u1/m",
            "",
        ] {
            assert_eq!(parse_pod_uid(path), None, "{path}");
        }
    }
}
