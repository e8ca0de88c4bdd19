//! Computes and verifies the new content of a file, and replaces the file atomically.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use keymount_guard::LocatedManifest;
use keymount_source::{parse_manifests_leniently, read_file, spans};

use super::edit::{ObjectEdit, apply_splices};
use super::yaml_editor::YamlEditor;

/// The replacement of a file's content. It has no `Debug`, because the content has secret values.
pub(super) struct FileRewrite {
    pub(super) file: PathBuf,
    pub(super) before: Vec<u8>,
    pub(super) after: Vec<u8>,
}

/// The edits to one object in a file.
pub(super) struct ManifestEdits<'a> {
    pub(super) manifest: &'a LocatedManifest,
    pub(super) edits: Vec<ObjectEdit>,
}

/// Returns `content` with the edits of `objects`, or `None` unless the result parses to exactly
/// the objects that the edits should produce.
pub(super) fn apply_edits(content: &[u8], objects: &[&ManifestEdits]) -> Option<Vec<u8>> {
    // `decode_text` is not used: only UTF-8 is editable, and the byte order mark must be kept.
    let original = str::from_utf8(content).ok()?;
    let body = original.trim_start_matches('\u{feff}');
    let byte_order_mark = &original[..original.len() - body.len()];
    let newline = if body.split('\n').next()?.ends_with('\r') {
        "\r\n"
    } else {
        "\n"
    };
    let has_final_newline = body.ends_with('\n');
    let text = if has_final_newline {
        body.to_owned()
    } else {
        format!("{body}{newline}")
    };

    let documents = spans::parse_documents(&text);
    let mut expected = parse_manifests_leniently(content).ok()?;
    let mut splices = Vec::new();
    for ManifestEdits { manifest, edits } in objects {
        let document =
            documents.get(documents.partition_point(|document| document.line < manifest.line))?;
        let editor = YamlEditor {
            text: &text,
            newline,
            object: document.find_object(manifest.kind(), manifest.name())?,
        };
        let parsed = expected
            .iter_mut()
            .find(|parsed| parsed.line == manifest.line && parsed.object == manifest.object)?;
        for edit in edits {
            splices.extend(editor.compute_splices(edit)?);
            edit.apply_to(&mut parsed.object)?;
        }
    }
    // Edits to an anchor and to its alias give the same splice.
    splices.sort_by_key(|splice| (splice.range.start, splice.range.end));
    splices.dedup();

    let edited = apply_splices(&text, &splices)?;
    let edited = if has_final_newline {
        &edited
    } else {
        edited.trim_end_matches(['\r', '\n'])
    };
    let new_content = [byte_order_mark, edited].concat().into_bytes();
    let actual = parse_manifests_leniently(&new_content).ok()?;
    let is_expected = actual
        .iter()
        .map(|parsed| &parsed.object)
        .eq(expected.iter().map(|parsed| &parsed.object));
    is_expected.then_some(new_content)
}

impl FileRewrite {
    /// Replaces the file by a rename, unless it has changed since it was read.
    pub(super) fn write_atomically(&self) -> io::Result<()> {
        if read_file(&self.file)? != self.before {
            return Err(io::Error::other("it has changed since it was read"));
        }
        let directory = self.file.parent().unwrap_or(Path::new("."));
        let metadata = fs::metadata(&self.file)?;
        let mut temporary = tempfile::Builder::new()
            .prefix(".keymount-")
            .tempfile_in(directory)?;
        temporary.write_all(&self.after)?;
        #[cfg(unix)]
        {
            use std::os::unix::fs::{MetadataExt, fchown};
            // Only root can change the owner, so a failure is ignored.
            let _ = fchown(&temporary, Some(metadata.uid()), Some(metadata.gid()));
        }
        temporary
            .as_file()
            .set_permissions(metadata.permissions())?;
        temporary.as_file().sync_all()?;
        temporary.persist(&self.file)?;
        // A crash must not lose a workload's change but keep the later change to its ConfigMap.
        #[cfg(unix)]
        fs::File::open(directory)?.sync_all()?;
        Ok(())
    }
}
