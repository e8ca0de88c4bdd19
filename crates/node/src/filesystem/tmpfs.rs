//! Mount system calls. None reads the mount table, whose size grows with the node's pods.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};

const BASE_FLAGS: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV);

/// Whether the files of a mount can be executed.
#[derive(Clone, Copy)]
pub(crate) enum ExecPolicy {
    Allow,
    Deny,
}

/// Mounts a new tmpfs at `path`, and keeps it out of swap if the kernel can.
pub(crate) fn mount_tmpfs(path: &Path, options: &str, exec_policy: ExecPolicy) -> io::Result<()> {
    let flags = match exec_policy {
        ExecPolicy::Allow => BASE_FLAGS,
        ExecPolicy::Deny => BASE_FLAGS | MsFlags::MS_NOEXEC,
    };
    let mount_with =
        |options: &str| mount(Some("tmpfs"), path, Some("tmpfs"), flags, Some(options));
    match mount_with(&format!("{options},noswap")) {
        // Linux before 6.4 does not have the `noswap` option.
        Err(Errno::EINVAL) => Ok(mount_with(options)?),
        result => Ok(result?),
    }
}

pub(crate) fn remount_read_only(path: &Path) -> io::Result<()> {
    remount_filesystem(path, MsFlags::MS_RDONLY)
}

pub(crate) fn remount_writable(path: &Path) -> io::Result<()> {
    remount_filesystem(path, MsFlags::empty())
}

/// Changes the flags of the whole file system, and so of every mount of it.
fn remount_filesystem(path: &Path, extra_flags: MsFlags) -> io::Result<()> {
    let flags = BASE_FLAGS | MsFlags::MS_REMOUNT | extra_flags;
    Ok(mount(
        None::<&str>,
        path,
        None::<&str>,
        flags,
        None::<&str>,
    )?)
}

pub(super) fn bind_mount(source: &Path, target: &Path) -> io::Result<()> {
    Ok(mount(
        Some(source),
        target,
        None::<&str>,
        MsFlags::MS_BIND,
        None::<&str>,
    )?)
}

pub(super) fn unmount_path(path: &Path) -> io::Result<()> {
    Ok(umount2(
        path,
        MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW,
    )?)
}

/// Compares the device of `path` with that of its parent. Each tmpfs has its own device number.
pub(crate) fn is_mounted(path: &Path) -> io::Result<bool> {
    match fs::symlink_metadata(path) {
        Ok(metadata) => Ok(metadata.dev() != fs::metadata(path.parent().unwrap_or(path))?.dev()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(error),
    }
}
