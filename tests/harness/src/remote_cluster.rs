//! A second real API server, started on first use. It has no nodes and no controllers.

use std::sync::LazyLock;

use serde_json::Value;

use crate::command::run_command;
use crate::http_client::call_api_url;
use crate::lab::HOST;

/// Returns the URL of the server. The first call starts it.
pub fn get_server_url() -> &'static str {
    static SERVER_URL: LazyLock<String> = LazyLock::new(|| {
        run_command(&["lab", "start", "remote-apiserver"]);
        format!("https://{HOST}:6444")
    });
    &SERVER_URL
}

/// Calls the server as its admin. Returns `Null` for a 404 response, and panics on any other error.
pub fn call_api(method: &str, path: &str, body: Value) -> Value {
    call_api_url(method, &format!("{}{path}", get_server_url()), body)
}
