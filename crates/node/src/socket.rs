//! The Unix sockets on which the node serves gRPC.

use std::path::Path;
use std::{fs, io};

use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;

/// Listens at `path`, and replaces any socket that a previous process left there.
pub(crate) fn bind_unix_socket(path: &Path) -> io::Result<UnixListenerStream> {
    let _ = fs::remove_file(path);
    match UnixListener::bind(path) {
        Ok(listener) => Ok(UnixListenerStream::new(listener)),
        Err(error) => Err(io::Error::other(format!(
            "cannot listen on {}: {error}",
            path.display()
        ))),
    }
}
