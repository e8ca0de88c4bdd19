//! Headless Chromium, driven over WebDriver, and the `keymount dashboard` process that it visits.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use crate::assertions::{contains_all, wait_for_value, wait_until};
use crate::command::DaemonProcess;
use crate::http_client::{HttpResponse, RUNTIME, send_request};
use crate::json_value::get_string;
use crate::lab::find_free_port;

static ANONYMOUS_CLIENT: LazyLock<reqwest::Client> = LazyLock::new(|| {
    let _runtime = RUNTIME.enter();
    reqwest::Client::builder()
        .no_proxy()
        .timeout(Duration::from_secs(120))
        .build()
        .unwrap()
});

/// Builds a request that has no cookie and no client certificate.
pub fn build_anonymous_request(method: &str, url: &str) -> reqwest::RequestBuilder {
    ANONYMOUS_CLIENT.request(method.parse().unwrap(), url)
}

/// A running `keymount dashboard`.
pub struct DashboardProcess {
    /// The single-use URL that the dashboard prints at startup.
    pub login_url: String,
    /// The process, which is killed on drop.
    pub process: DaemonProcess,
}

impl DashboardProcess {
    /// Runs `<binary> dashboard <arguments>`, and waits until it prints its login URL.
    pub fn start(binary: &str, kubeconfig: &Path, arguments: &[&str]) -> Self {
        let mut command = Command::new(binary);
        command
            .arg("dashboard")
            .args(arguments)
            .env("KUBECONFIG", kubeconfig);
        command.stdout(Stdio::piped()).stderr(Stdio::null());
        let mut process = DaemonProcess(command.spawn().unwrap());
        let stdout = BufReader::new(process.0.stdout.take().unwrap());
        let login_url = stdout.lines().next().unwrap().unwrap();
        Self { login_url, process }
    }
}

/// A WebDriver session with its own chromedriver and Chromium.
pub struct Browser {
    session_url: String,
    _driver: DaemonProcess,
}

impl Browser {
    /// Starts chromedriver and opens a session.
    pub fn start() -> Self {
        let port = find_free_port();
        let mut command = Command::new("chromedriver");
        command.arg(format!("--port={port}")).stdout(Stdio::null());
        let driver = DaemonProcess(command.spawn().unwrap());
        let driver_url = format!("http://127.0.0.1:{port}");
        wait_until("chromedriver is ready", || {
            send_request(build_anonymous_request(
                "GET",
                &format!("{driver_url}/status"),
            ))
            .status
                == 200
        });

        // The lab runs as root, and Chromium's sandbox does not support that.
        let flags = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--no-proxy-server",
            "--window-size=1280,900",
        ];
        let capabilities = json!({
            "goog:chromeOptions": {"args": flags},
            "goog:loggingPrefs": {"browser": "ALL"},
        });
        let mut browser = Self {
            session_url: format!("{driver_url}/session"),
            _driver: driver,
        };
        let request = json!({"capabilities": {"alwaysMatch": capabilities}});
        let session = browser.call_webdriver("POST", "", request).unwrap();
        browser.session_url += &format!("/{}", get_string(&session["sessionId"]));
        browser
    }

    /// Returns the `value` of a successful response, or the whole failed response.
    fn call_webdriver(&self, method: &str, path: &str, body: Value) -> Result<Value, HttpResponse> {
        let mut request = build_anonymous_request(method, &format!("{}{path}", self.session_url));
        if !body.is_null() {
            request = request.body(body.to_string());
        }
        let response = send_request(request);
        if response.status != 200 {
            return Err(response);
        }
        Ok(response.into_json()["value"].take())
    }

    /// Navigates to `url`.
    pub fn open_url(&self, url: &str) {
        self.call_webdriver("POST", "/url", json!({"url": url}))
            .unwrap();
    }

    /// Opens the dashboard's login URL, and returns the base URL of its pages.
    pub fn log_in(&self, dashboard: &DashboardProcess) -> String {
        self.open_url(&dashboard.login_url);
        wait_for_value("the login URL redirects to a page", || {
            let base_url = self.evaluate_script("document.querySelector('base').href");
            base_url.as_str().map(String::from)
        })
    }

    /// Evaluates a JavaScript `expression`. Returns `Null` if that fails, as it may during a page load.
    pub fn evaluate_script(&self, expression: &str) -> Value {
        let script = json!({"script": format!("return {expression}"), "args": []});
        self.call_webdriver("POST", "/execute/sync", script)
            .unwrap_or_default()
    }

    /// Waits until the text of the element at the CSS `selector` contains all `fragments`, and
    /// returns the text.
    #[track_caller]
    pub fn wait_for_text(&self, selector: &str, fragments: &[&str]) -> String {
        wait_for_value(&format!("{selector} contains {fragments:?}"), || {
            let result =
                self.evaluate_script(&format!("document.querySelector({selector:?}).innerText"));
            let text = result.as_str()?;
            contains_all(text, fragments).then(|| text.to_owned())
        })
    }

    /// Returns the HTML of the current page.
    pub fn get_page_source(&self) -> String {
        get_string(&self.call_webdriver("GET", "/source", Value::Null).unwrap())
    }

    /// Performs a WebDriver element `action`. It retries, because a live update may replace the
    /// element between the lookup and the action.
    #[track_caller]
    fn perform_action(&self, xpath: &str, action: &str, body: Value) {
        wait_for_value(&format!("{xpath} accepts the action {action}"), || {
            let query = json!({"using": "xpath", "value": xpath});
            let element = self.call_webdriver("POST", "/element", query).ok()?;
            let element_id = get_string(element.as_object()?.values().next()?);
            self.call_webdriver(
                "POST",
                &format!("/element/{element_id}/{action}"),
                body.clone(),
            )
            .ok()
        });
    }

    /// Clicks the link, button, option or label whose text is `label`.
    #[track_caller]
    pub fn click_label(&self, label: &str) {
        self.perform_action(
            &format!("(//a|//button|//option|//label)[.={label:?}]"),
            "click",
            json!({}),
        );
    }

    /// Types `query` into the search field.
    pub fn type_search_query(&self, query: &str) {
        self.perform_action("//input[@type='search']", "value", json!({"text": query}));
    }

    /// Returns the cookie `name` with its attributes.
    pub fn get_cookie(&self, name: &str) -> Value {
        self.call_webdriver("GET", &format!("/cookie/{name}"), Value::Null)
            .unwrap()
    }

    /// Returns and clears the console log: script errors, failed loads and Content Security Policy
    /// violations.
    pub fn take_console_log(&self) -> Value {
        self.call_webdriver("POST", "/se/log", json!({"type": "browser"}))
            .unwrap()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if thread::panicking() {
            let page_text = get_string(&self.evaluate_script("document.body.innerText"));
            eprintln!("text of the current page: {page_text}");
        }
        let _ = self.call_webdriver("DELETE", "", Value::Null);
    }
}
