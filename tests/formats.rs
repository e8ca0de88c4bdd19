//! Stored and wire formats keep their names, so that an upgrade and a rollback can both read them.
//!
//! The first release wrote every fixture. Add fixtures; never edit one.

use keymount_api::application_status::ApplicationStatus;
use keymount_api::secret_sync::SecretSyncRequest;
use keymount_secrets::ErrorKind;
use keymount_vault::VaultError;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// Deserializes `fixture`, and asserts that serializing the result gives the same JSON.
fn assert_round_trip<T: Serialize + DeserializeOwned>(fixture: &str) -> T {
    let expected: Value = serde_json::from_str(fixture).unwrap();
    let parsed: T = serde_json::from_str(fixture).unwrap();
    assert_eq!(json!(parsed), expected);
    parsed
}

#[test]
fn secret_sync_request_round_trips() {
    assert_round_trip::<SecretSyncRequest>(include_str!("secret-sync-request-1.json"));
}

#[test]
fn every_stored_vault_error_round_trips() {
    assert_round_trip::<Vec<VaultError>>(include_str!("state-1/vault-errors.json"));
}

#[test]
fn every_application_status_variant_round_trips() {
    assert_round_trip::<Vec<ApplicationStatus>>(include_str!("status-variants-1.json"));
}

#[test]
fn sync_and_health_labels_equal_stored_names() {
    let statuses: Vec<ApplicationStatus> =
        serde_json::from_str(include_str!("status-variants-1.json")).unwrap();
    let resources = &statuses[0].resources;
    assert_eq!(
        resources.len(),
        6,
        "the fixture has one resource for each health status"
    );
    for resource in resources {
        let health = resource.health.as_ref().unwrap().status;
        assert_eq!(json!(health), health.as_str());
        assert_eq!(json!(resource.status), resource.status.as_str());
    }
}

#[test]
fn error_kinds_keep_metric_labels() {
    let expected_labels = [
        (ErrorKind::Unreachable, "Unreachable"),
        (ErrorKind::Sealed, "Sealed"),
        (ErrorKind::RateLimited, "RateLimited"),
        (ErrorKind::Certificate, "Certificate"),
        (ErrorKind::AddressNotAllowed, "AddressNotAllowed"),
        (ErrorKind::UnknownRole, "UnknownRole"),
        (ErrorKind::UnboundServiceAccount, "UnboundAccount"),
        (ErrorKind::WrongAudience, "WrongAudience"),
        (ErrorKind::LoginRejected, "LoginRefused"),
        (ErrorKind::Denied, "Denied"),
        (ErrorKind::MissingPath, "MissingPath"),
        (ErrorKind::MissingKey, "MissingKey"),
        (ErrorKind::Rejected, "Refused"),
        (ErrorKind::Content, "Content"),
    ];
    for (kind, expected_label) in expected_labels {
        assert_eq!(kind.as_str(), expected_label);
    }
}
