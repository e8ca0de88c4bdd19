//! Kubelet's atomic writer layout. Each name is a symbolic link to `..data/<name>`, and `..data` is
//! a link to a timestamped snapshot directory, which one rename replaces.
//!
//! Pods mount these volumes read-only, so the paths in them can be trusted.

use std::collections::BTreeSet;
use std::fs::{self, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown, fchown, symlink};
use std::path::Path;

use keymount_common::clock;
use keymount_plan::{FileName, SecretFile};

const DATA_LINK: &str = "..data";
const TEMPORARY_DATA_LINK: &str = "..data_tmp";
/// Distinguishes this driver's snapshot directories from those of the upstream driver.
const SNAPSHOT_SUFFIX: &str = "k";

pub(super) fn is_from_another_driver(root: &Path) -> bool {
    fs::read_link(root.join(DATA_LINK))
        .is_ok_and(|snapshot| !snapshot.to_string_lossy().ends_with(SNAPSHOT_SUFFIX))
}

/// Swaps in a new snapshot if any of `files` has changed, and returns the sorted changed names.
pub(super) fn write_files(
    root: &Path,
    files: &[SecretFile],
    fs_group: Option<u32>,
) -> io::Result<Vec<FileName>> {
    let current_snapshot = root.join(DATA_LINK);
    let mut changed_files: Vec<_> = files
        .iter()
        .filter(|file| !is_up_to_date(&current_snapshot, file, fs_group))
        .collect();
    changed_files.sort_by_key(|file| &file.name);

    let kept_names = if !current_snapshot.exists() {
        Vec::new()
    } else if changed_files.is_empty() {
        return Ok(Vec::new());
    } else {
        list_kept_files(&current_snapshot, &changed_files)?
    };
    let result = publish_snapshot(root, &changed_files, &kept_names, fs_group);
    remove_stale_entries(root)?;
    result?;
    Ok(changed_files
        .into_iter()
        .map(|file| file.name.clone())
        .collect())
}

fn is_up_to_date(snapshot: &Path, file: &SecretFile, fs_group: Option<u32>) -> bool {
    let path = snapshot.join(file.name.as_str());
    let Ok(metadata) = fs::metadata(&path) else {
        return false;
    };
    metadata.mode() & 0o777 == file.mode
        && file
            .group
            .or(fs_group)
            .is_none_or(|gid| gid == metadata.gid())
        && file.user.is_none_or(|uid| uid == metadata.uid())
        && fs::read(path).is_ok_and(|content| content == file.content)
}

/// Lists the files of `snapshot` whose paths do not conflict with one of `changed_files`.
fn list_kept_files(snapshot: &Path, changed_files: &[&SecretFile]) -> io::Result<Vec<FileName>> {
    let new_names: BTreeSet<_> = changed_files
        .iter()
        .map(|file| file.name.as_str())
        .collect();
    let new_directories: BTreeSet<_> = changed_files
        .iter()
        .flat_map(|file| file.name.iter_parent_directories())
        .collect();
    let mut names = list_files(snapshot)?;
    names.retain(|name| {
        !new_names.contains(name.as_str())
            && !new_directories.contains(name.as_str())
            && !name
                .iter_parent_directories()
                .any(|directory| new_names.contains(directory))
    });
    Ok(names)
}

/// Builds a new snapshot directory, and points `..data` at it.
fn publish_snapshot(
    root: &Path,
    changed_files: &[&SecretFile],
    kept_names: &[FileName],
    fs_group: Option<u32>,
) -> io::Result<()> {
    let snapshot_name = generate_snapshot_name();
    let snapshot = root.join(&snapshot_name);
    let all_names = changed_files
        .iter()
        .map(|file| &file.name)
        .chain(kept_names);

    // The empty path is the snapshot itself. Sorting puts each directory after its parent.
    let directories: BTreeSet<_> = all_names
        .clone()
        .flat_map(FileName::iter_parent_directories)
        .chain([""])
        .collect();
    for directory in directories {
        create_directory(&snapshot.join(directory), fs_group)?;
    }
    for file in changed_files {
        create_file(&snapshot, file, fs_group)?;
    }
    // A hard link keeps the inode and the mtime, so that watchers see no change to these files.
    for name in kept_names {
        fs::hard_link(
            root.join(DATA_LINK).join(name.as_str()),
            snapshot.join(name.as_str()),
        )?;
    }
    // The visible links precede the swap, so that a crash never leaves current files without them.
    let top_level_names: BTreeSet<_> = all_names.map(FileName::first_component).collect();
    for name in top_level_names {
        let link = root.join(name);
        if !link.is_symlink() {
            symlink(Path::new(DATA_LINK).join(name), link)?;
        }
    }

    let temporary_link = root.join(TEMPORARY_DATA_LINK);
    if temporary_link.is_symlink() {
        fs::remove_file(&temporary_link)?;
    }
    symlink(snapshot_name, &temporary_link)?;
    fs::rename(temporary_link, root.join(DATA_LINK))
}

fn generate_snapshot_name() -> String {
    let now = clock::format_rfc3339(clock::now());
    let timestamp = now[.."YYYY-MM-DDThh:mm:ss".len()].replace(['-', 'T', ':'], "_");
    format!("..{timestamp}.{}{SNAPSHOT_SUFFIX}", fastrand::u32(..))
}

fn create_directory(path: &Path, fs_group: Option<u32>) -> io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))?;
    chown(path, None, fs_group)
}

fn create_file(snapshot: &Path, file: &SecretFile, fs_group: Option<u32>) -> io::Result<()> {
    let path = snapshot.join(file.name.as_str());
    let mut output = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)?;
    output.write_all(&file.content)?;
    fchown(&output, file.user, file.group.or(fs_group))?;
    output.set_permissions(Permissions::from_mode(file.mode))
}

/// Removes every snapshot directory except the current one, and every dangling link.
fn remove_stale_entries(root: &Path) -> io::Result<()> {
    let current_snapshot = fs::read_link(root.join(DATA_LINK)).unwrap_or_default();
    for entry in fs::read_dir(root)? {
        let entry = entry?;
        let name = entry.file_name();
        let file_type = entry.file_type()?;
        let is_snapshot = file_type.is_dir() && name.as_encoded_bytes().starts_with(b"..");
        if is_snapshot && name != current_snapshot.as_os_str() {
            fs::remove_dir_all(entry.path())?;
        } else if file_type.is_symlink() && !entry.path().exists() {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

/// Returns the sorted names of the files below `root`, except the layout's own entries.
pub(super) fn list_files(root: &Path) -> io::Result<Vec<FileName>> {
    let mut names = Vec::new();
    let mut unvisited_prefixes = vec![String::new()];
    while let Some(prefix) = unvisited_prefixes.pop() {
        for entry in fs::read_dir(root.join(&prefix))? {
            let entry = entry?;
            // The layout's own entries start with `..`, which is not valid in a `FileName`.
            let Ok(name) = FileName::new(&format!("{prefix}{}", entry.file_name().display()))
            else {
                continue;
            };
            if entry.path().is_dir() {
                unvisited_prefixes.push(format!("{}/", name.as_str()));
            } else {
                names.push(name);
            }
        }
    }
    names.sort();
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writes each pair of a name and its content, and returns the changed names.
    fn write_test_files(root: &Path, files: &[(&str, &str)]) -> Vec<String> {
        let files: Vec<_> = files
            .iter()
            .map(|(name, content)| {
                SecretFile::new(
                    FileName::new(name).unwrap(),
                    0o640,
                    content.as_bytes().into(),
                )
            })
            .collect();
        let changed_names = write_files(root, &files, None).unwrap();
        changed_names
            .iter()
            .map(|name| name.as_str().to_owned())
            .collect()
    }

    /// Returns `name=content` for each file.
    fn read_all_files(root: &Path) -> Vec<String> {
        let mut entries = Vec::new();
        for name in list_files(root).unwrap() {
            let content = fs::read_to_string(root.join(name.as_str())).unwrap();
            entries.push(format!("{}={content}", name.as_str()));
        }
        entries
    }

    #[test]
    fn write_swaps_snapshot_only_on_change_and_keeps_omitted_files() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path();
        assert_eq!(
            write_test_files(root, &[("a", "1"), ("d/b", "2")]),
            ["a", "d/b"]
        );
        let first_snapshot = fs::read_link(root.join(DATA_LINK)).unwrap();

        assert!(write_test_files(root, &[("a", "1")]).is_empty());
        assert_eq!(fs::read_link(root.join(DATA_LINK)).unwrap(), first_snapshot);

        assert_eq!(write_test_files(root, &[("a", "3")]), ["a"]);
        assert_eq!(read_all_files(root), ["a=3", "d/b=2"]);
        assert!(!root.join(first_snapshot).exists());
        assert_eq!(
            fs::metadata(root.join("d/b")).unwrap().mode() & 0o777,
            0o640
        );
    }

    #[test]
    fn write_replaces_file_with_directory_and_directory_with_file() {
        let directory = tempfile::tempdir().unwrap();
        write_test_files(directory.path(), &[("a", "1"), ("d/b", "2")]);
        write_test_files(directory.path(), &[("a/x", "3"), ("d", "4")]);
        assert_eq!(read_all_files(directory.path()), ["a/x=3", "d=4"]);
    }
}
