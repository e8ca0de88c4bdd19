//! Fetches the dashboard's pages without a browser.

use crate::RELEASE_BINARY;
use keymount_harness::browser::{DashboardProcess, build_anonymous_request};
use keymount_harness::*;

/// A running dashboard, and a session with it.
pub struct DashboardClient {
    dashboard: DashboardProcess,
    base: String,
    cookie: String,
}

impl DashboardClient {
    /// Starts `keymount dashboard` with `arguments`, and logs in.
    pub fn open(arguments: &[&str]) -> Self {
        let dashboard =
            DashboardProcess::start(RELEASE_BINARY, &get_lab_path("admin.kubeconfig"), arguments);
        let login_response = RUNTIME
            .block_on(async {
                build_anonymous_request("GET", &dashboard.login_url)
                    .send()
                    .await
            })
            .unwrap();
        let header = |name: &str| login_response.headers()[name].to_str().unwrap();
        let base = login_response
            .url()
            .join(header("refresh").split_once("url=").unwrap().1)
            .unwrap()
            .into();
        Self {
            base,
            cookie: header("set-cookie").split(';').next().unwrap().into(),
            dashboard,
        }
    }

    /// Returns the HTML at the relative path `page`.
    pub fn fetch_page(&self, page: &str) -> String {
        send_request(
            build_anonymous_request("GET", &format!("{}{page}", self.base))
                .header("Cookie", &self.cookie),
        )
        .body
    }

    /// Returns the dashboard's process id.
    pub fn get_pid(&self) -> String {
        self.dashboard.process.0.id().to_string()
    }
}
