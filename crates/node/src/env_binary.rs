//! The single copy of `keymount-env` that all pods share, on a tmpfs that outlives this process.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::filesystem::tmpfs::{self, ExecPolicy};

const BINARY_NAME: &str = "keymount-env";

/// Copies the `keymount-env` that is next to this executable into `directory`.
///
/// Running containers use the new copy from their next start.
pub(crate) fn install_binary(directory: &Path) -> io::Result<()> {
    let binary = fs::read(std::env::current_exe()?.with_file_name(BINARY_NAME))?;
    fs::create_dir_all(directory)?;
    if !tmpfs::is_mounted(directory)? {
        tmpfs::mount_tmpfs(directory, "size=256m,mode=755", ExecPolicy::Allow)?;
    }
    let installed_path = directory.join(BINARY_NAME);
    if !fs::read(&installed_path).is_ok_and(|installed| installed == binary) {
        tmpfs::remount_writable(directory)?;
        let temporary_path = directory.join("draft");
        fs::write(&temporary_path, binary)?;
        fs::set_permissions(&temporary_path, Permissions::from_mode(0o555))?;
        fs::rename(temporary_path, installed_path)?;
    }
    // This fails while a container still runs the replaced copy. Pods mount it read-only
    // regardless.
    let _ = tmpfs::remount_read_only(directory);
    Ok(())
}
