//! Counts requests in the audit logs of Vault and the API server.

use std::collections::BTreeMap;
use std::ops::Range;

use super::*;

/// The node's service account.
pub(crate) const NODE_SERVICE_ACCOUNT: &str = "keymount-node";

pub(crate) type TimeWindow = Range<SystemTime>;

fn is_within(time: &Value, window: &TimeWindow) -> bool {
    window.contains(&humantime::parse_rfc3339(&get_string(time)).unwrap())
}

pub(crate) fn list_vault_requests(fixture: &TestFixture, window: &TimeWindow) -> Vec<Value> {
    fixture
        .vault
        .list_audited_responses("")
        .into_iter()
        .filter(|entry| is_within(&entry["time"], window))
        .collect()
}

pub(crate) fn classify_vault_request(entry: &Value) -> String {
    let path = get_string(&entry["request"]["path"]);
    match path.split('/').next() {
        Some("auth") => path.rsplit('/').next().unwrap().into(),
        Some("sys") => "mount lookup".into(),
        _ => "read".into(),
    }
}

fn read_api_audit_log() -> Vec<Value> {
    read_log_entries(&get_lab_path("log/kube-audit.log"), "")
}

/// Lists the requests of ServiceAccounts in `window`. A watch counts once, at its start.
pub(crate) fn list_api_requests(window: &TimeWindow) -> Vec<Value> {
    let counts =
        |entry: &Value| (entry["verb"] == "watch") == (entry["stage"] == "ResponseStarted");
    read_api_audit_log()
        .into_iter()
        .filter(|entry| counts(entry) && is_within(&entry["requestReceivedTimestamp"], window))
        .collect()
}

/// The watches that are open now.
pub(crate) fn list_open_watches() -> Vec<Value> {
    let last = BTreeMap::from_iter(
        read_api_audit_log()
            .into_iter()
            .map(|entry| (get_string(&entry["auditID"]), entry)),
    );
    last.into_values()
        .filter(|entry| entry["stage"] == "ResponseStarted")
        .collect()
}

pub(crate) fn get_service_account(entry: &Value) -> String {
    get_string(&entry["user"]["username"])
        .rsplit(':')
        .next()
        .unwrap()
        .into()
}

pub(crate) fn classify_api_request(entry: &Value) -> String {
    format!(
        "{} {}",
        get_string(&entry["verb"]),
        get_string(&entry["objectRef"]["resource"])
    )
}

/// Formats the count of each kind, such as `3: 1 login, 2 read`.
pub(crate) fn format_counts(kinds: impl Iterator<Item = String>) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    kinds.for_each(|kind| *counts.entry(kind).or_default() += 1);
    let parts = Vec::from_iter(counts.iter().map(|(kind, count)| format!("{count} {kind}")));
    if parts.is_empty() {
        "0".into()
    } else {
        format!("{}: {}", counts.values().sum::<usize>(), parts.join(", "))
    }
}
