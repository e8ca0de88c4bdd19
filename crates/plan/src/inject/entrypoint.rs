//! The default command of a container image.

use serde::Deserialize;

/// The `Entrypoint` and `Cmd` of an image's configuration.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ImageEntrypoint {
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
}

impl ImageEntrypoint {
    /// Returns the command of a container that sets none. If the container `has_args`, they
    /// replace the image's `Cmd`.
    pub fn resolve_command(&self, has_args: bool) -> impl Iterator<Item = &String> {
        let entrypoint = match self.entrypoint.as_deref().unwrap_or_default() {
            // `ENTRYPOINT [""]` clears an inherited entrypoint.
            [only] if only.is_empty() => &[],
            entrypoint => entrypoint,
        };
        let default_args = if has_args {
            &[]
        } else {
            self.cmd.as_deref().unwrap_or_default()
        };
        entrypoint.iter().chain(default_args)
    }
}
