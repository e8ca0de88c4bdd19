//! A directory of versioned JSON records, for state that must outlive the process.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// Increment this, and add a migration, for any change that a new `#[serde(default)]` field cannot
/// express.
const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct RecordEnvelope<T> {
    #[serde(rename = "format")]
    format_version: u32,
    #[serde(rename = "record")]
    record: T,
}

/// Why the records of a [`StateStore`] cannot be loaded.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// The directory or a record cannot be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The record at this path does not deserialize. serde's error is omitted: it quotes values.
    #[error("state record {} is damaged; remove it to start without it", .0.display())]
    Corrupt(PathBuf),
    /// The record at this path has another format version.
    #[error("state record {} was written by a newer keymount; run that version", .0.display())]
    UnsupportedFormat(PathBuf),
}

/// A directory that holds one JSON file for each named record.
pub struct StateStore {
    directory: PathBuf,
}

impl StateStore {
    /// Opens `directory`, and creates it with mode 0700 if it does not exist.
    pub fn open(directory: PathBuf) -> io::Result<Self> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&directory)?;
        Ok(Self { directory })
    }

    /// Replaces the record `name` atomically: a crash leaves either the old or the new record.
    pub fn save_record(&self, name: &str, record: &impl Serialize) -> io::Result<()> {
        let envelope = RecordEnvelope {
            format_version: FORMAT_VERSION,
            record,
        };
        let temporary_path = self.directory.join(format!("{name}.draft"));
        fs::write(&temporary_path, serde_json::to_vec(&envelope)?)?;
        fs::rename(temporary_path, self.build_record_path(name))
    }

    /// Removes the record `name` if it exists. A failure is logged.
    pub fn remove_record(&self, name: &str) {
        if let Err(error) = fs::remove_file(self.build_record_path(name))
            && error.kind() != io::ErrorKind::NotFound
        {
            tracing::warn!(name, %error, "cannot remove a state record");
        }
    }

    /// Loads every record, and removes the temporary files of interrupted writes.
    ///
    /// An unreadable record is an error, because skipping it would revoke the tokens that it uses.
    pub fn load_records<T: DeserializeOwned>(&self) -> Result<Vec<T>, LoadError> {
        let mut records = Vec::new();
        for entry in fs::read_dir(&self.directory)? {
            let path = entry?.path();
            if path
                .extension()
                .is_some_and(|extension| extension == "json")
            {
                records.push(read_record(&path)?);
            } else {
                fs::remove_file(path)?;
            }
        }
        Ok(records)
    }

    fn build_record_path(&self, name: &str) -> PathBuf {
        self.directory.join(format!("{name}.json"))
    }
}

fn read_record<T: DeserializeOwned>(path: &Path) -> Result<T, LoadError> {
    let bytes = fs::read(path)?;
    let envelope: RecordEnvelope<&RawValue> =
        serde_json::from_slice(&bytes).map_err(|_| LoadError::Corrupt(path.to_owned()))?;
    if envelope.format_version != FORMAT_VERSION {
        return Err(LoadError::UnsupportedFormat(path.to_owned()));
    }
    serde_json::from_str(envelope.record.get()).map_err(|_| LoadError::Corrupt(path.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn load_rejects_newer_format_and_does_not_quote_corrupt_record() {
        let directory = tempfile::tempdir().unwrap();
        let store = StateStore::open(directory.path().into()).unwrap();
        store.save_record("a", &7).unwrap();
        assert_eq!(store.load_records::<u32>().unwrap(), [7]);

        store.save_record("a", &"canary").unwrap();
        let error = store.load_records::<u32>().unwrap_err().to_string();
        assert!(
            error.contains("damaged") && !error.contains("canary"),
            "{error}"
        );

        fs::write(store.build_record_path("a"), r#"{"format":2,"record":7}"#).unwrap();
        let error = store.load_records::<u32>().unwrap_err().to_string();
        assert!(error.contains("newer keymount"), "{error}");
    }
}
