//! Output formats and helpers that several commands share.

use std::io::{self, BufWriter, Write};

use serde::Serialize;
use serde_json::{Value, json};
use tower::BoxError;

/// The value of `--format`, for commands with no format of their own.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum OutputFormat {
    #[value(alias = "yaml")]
    Text,
    Json,
}

/// Prints `value` to stdout as indented JSON.
pub(super) fn print_json(value: &impl Serialize) -> Result<(), BoxError> {
    writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)?;
    Ok(())
}

/// Prints Kubernetes objects to stdout, as YAML documents or as one JSON `List`.
pub(super) fn print_objects(
    objects: impl IntoIterator<Item = Value>,
    format: OutputFormat,
) -> Result<(), BoxError> {
    let mut stdout = BufWriter::new(io::stdout().lock());
    match format {
        OutputFormat::Json => {
            let items: Vec<_> = objects.into_iter().collect();
            writeln!(
                stdout,
                "{:#}",
                json!({"apiVersion": "v1", "kind": "List", "items": items})
            )?;
        }
        OutputFormat::Text => {
            for object in objects {
                write!(stdout, "---\n{}", serde_saphyr::to_string(&object)?)?;
            }
        }
    }
    stdout.flush()?;
    Ok(())
}

/// Returns `count` and `noun`, which is made plural unless `count` is 1.
pub(super) fn format_count(count: usize, noun: &str) -> String {
    let suffix = if count == 1 { "" } else { "s" };
    format!("{count} {noun}{suffix}")
}

/// Returns the number of characters in the longest of `cells`.
pub(super) fn compute_column_width(cells: impl IntoIterator<Item = impl AsRef<str>>) -> usize {
    cells
        .into_iter()
        .map(|cell| cell.as_ref().chars().count())
        .max()
        .unwrap_or(0)
}
