//! The Vault Agent's layout: regular files, each of which is replaced by a rename.
//!
//! The pod can also write to the volume, and this process is root. So this module opens nothing
//! below the root by path, follows no symbolic link, neither reads nor writes an existing file, and
//! changes the owner only of what it has just created.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::Path;

use keymount_plan::{FileName, SecretFile};
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, open, openat, renameat};
use nix::sys::stat::{Mode, fstatat, mkdirat};
use nix::unistd::{UnlinkatFlags, unlinkat};

const DIRECTORY_FLAGS: OFlag = OFlag::O_DIRECTORY
    .union(OFlag::O_NOFOLLOW)
    .union(OFlag::O_CLOEXEC);

/// The owner of new directories, and of files that do not specify one.
#[derive(Clone, Copy)]
pub(super) struct FileOwner {
    pub user: u32,
    pub group: u32,
}

/// A file with the temporary name under which it is written.
struct StagedFile<'a> {
    file: &'a SecretFile,
    temporary_name: String,
}

/// Replaces `files` below `root`. After a failure, no temporary file remains.
pub(super) fn write_files(root: &Path, files: &[&SecretFile], owner: FileOwner) -> io::Result<()> {
    let root = open(root, DIRECTORY_FLAGS, Mode::empty())?;
    let staged_files: Vec<_> = files
        .iter()
        .map(|file| StagedFile {
            file,
            temporary_name: format!("..draft{:x}", fastrand::u64(..)),
        })
        .collect();
    let result = replace_files(&root, &staged_files, owner);
    if result.is_err() {
        for staged in &staged_files {
            let _ = unlinkat(
                &root,
                staged.temporary_name.as_str(),
                UnlinkatFlags::NoRemoveDir,
            );
        }
    }
    result
}

/// Writes every file before the first rename, so that they change as simultaneously as possible.
fn replace_files(
    root: &OwnedFd,
    staged_files: &[StagedFile<'_>],
    owner: FileOwner,
) -> io::Result<()> {
    for staged in staged_files {
        staged
            .write_temporary_file(root, owner)
            .map_err(|error| staged.add_file_name(&error))?;
    }
    for staged in staged_files {
        staged
            .rename_to_destination(root, owner)
            .map_err(|error| staged.add_file_name(&error))?;
    }
    Ok(())
}

impl StagedFile<'_> {
    fn write_temporary_file(&self, root: &OwnedFd, owner: FileOwner) -> io::Result<()> {
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        let mut output = File::from(openat(
            root,
            self.temporary_name.as_str(),
            flags,
            Mode::empty(),
        )?);
        output.write_all(&self.file.content)?;
        let user = self.file.user.unwrap_or(owner.user);
        let group = self.file.group.unwrap_or(owner.group);
        fchown(&output, Some(user), Some(group))?;
        output.set_permissions(Permissions::from_mode(self.file.mode))
    }

    fn rename_to_destination(&self, root: &OwnedFd, owner: FileOwner) -> io::Result<()> {
        let mut components = self.file.name.as_str().split('/');
        let base_name = components.next_back().unwrap_or_default();
        let mut directory = root.try_clone()?;
        for component in components {
            directory = open_or_create_directory(&directory, component, owner)?;
        }
        Ok(renameat(
            root,
            self.temporary_name.as_str(),
            directory,
            base_name,
        )?)
    }

    fn add_file_name(&self, error: &io::Error) -> io::Error {
        io::Error::other(format!(
            "cannot write {:?}: {error}",
            self.file.name.as_str()
        ))
    }
}

/// Whether nothing exists at `name` below `root`. Any other error counts as an existing file.
pub(super) fn is_deleted(root: &Path, name: &FileName) -> bool {
    stat_file(root, name) == Err(Errno::ENOENT)
}

fn stat_file(root: &Path, name: &FileName) -> nix::Result<()> {
    let mut components = name.as_str().split('/');
    let base_name = components.next_back().unwrap_or_default();
    let mut directory = open(root, DIRECTORY_FLAGS, Mode::empty())?;
    for component in components {
        directory = openat(directory, component, DIRECTORY_FLAGS, Mode::empty())?;
    }
    fstatat(directory, base_name, AtFlags::AT_SYMLINK_NOFOLLOW)?;
    Ok(())
}

fn open_or_create_directory(parent: &OwnedFd, name: &str, owner: FileOwner) -> io::Result<OwnedFd> {
    let is_new = match mkdirat(parent, name, Mode::S_IRWXU) {
        Ok(()) => true,
        Err(Errno::EEXIST) => false,
        Err(error) => return Err(error.into()),
    };
    let directory = match openat(parent, name, DIRECTORY_FLAGS, Mode::empty()) {
        Ok(descriptor) => File::from(descriptor),
        Err(Errno::ENOTDIR | Errno::ELOOP) => {
            return Err(io::Error::other(
                "the pod has put a link or a file in place of its directory",
            ));
        }
        Err(error) => return Err(error.into()),
    };
    if is_new {
        fchown(&directory, Some(owner.user), Some(owner.group))?;
        directory.set_permissions(Permissions::from_mode(0o755))?;
    }
    Ok(directory.into())
}
