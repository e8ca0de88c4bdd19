//! Tests of the settings, redirects and redaction of [`CliClient`].

use axum::Router;
use axum::response::Redirect;
use axum::routing::{any, get};
use http::{HeaderMap, StatusCode, Uri};
use serde_json::json;

use super::*;
use crate::test_server::{create_cli_client, start_server};
use crate::{EngineType, KvSecret};

/// Creates a client from `variables`. The first occurrence of a name is used.
fn create_client(
    variables: &[(&str, &str)],
    home_directory: Option<&Path>,
) -> Result<CliClient, CliClientError> {
    let read_variable = |requested: &str| {
        let (_, value) = variables.iter().find(|(name, _)| *name == requested)?;
        Some((*value).to_owned())
    };
    CliClient::from_variables(&read_variable, home_directory)
}

#[test]
fn token_variable_takes_precedence_over_token_file() {
    let home_directory = tempfile::tempdir().unwrap();
    let resolve_token = |variable: &str| {
        let variables = [
            ("VAULT_ADDR", "https://vault.test"),
            ("VAULT_TOKEN", variable),
        ];
        create_client(&variables, Some(home_directory.path()))
            .map(|client| client.token.expose_secret().to_owned())
    };
    assert!(matches!(
        resolve_token(""),
        Err(CliClientError::MissingToken)
    ));

    std::fs::write(
        home_directory.path().join(".vault-token"),
        "\u{feff}saved\r\n",
    )
    .unwrap();
    assert_eq!(resolve_token("").unwrap(), "saved");
    assert_eq!(resolve_token("set").unwrap(), "set");
}

#[test]
fn invalid_setting_error_names_variable_and_omits_value() {
    for (name, value) in [
        ("VAULT_ADDR", ""),
        ("VAULT_ADDR", "https://me:hidden@vault.test"),
        ("VAULT_TOKEN", "hidden\nline"),
        ("VAULT_SKIP_VERIFY", "hidden"),
        ("VAULT_CLIENT_KEY", "hidden"),
    ] {
        let variables = [
            (name, value),
            ("VAULT_ADDR", "https://vault.test"),
            ("VAULT_TOKEN", "token"),
        ];
        let message = create_client(&variables, None).err().unwrap().to_string();
        assert!(message.starts_with(name), "{message}");
        assert!(!message.contains("hidden"), "{message}");
    }
}

#[tokio::test]
async fn list_request_is_sent_as_get_with_query_parameter() {
    let echo_query = async |uri: Uri| json!({"data": {"query": uri.query()}}).to_string();
    let address = start_server(Router::new().route("/v1/kv", get(echo_query))).await;
    let request = VaultRequest::new("LIST", "kv?limit=1", None).unwrap();

    let response = create_cli_client(&address)
        .send_request(&request)
        .await
        .unwrap();

    assert_eq!(
        response.data().get("query").as_str(),
        Some("limit=1&list=true")
    );
}

#[tokio::test]
async fn redirect_preserves_request_and_kv_write_error_omits_echoed_body() {
    let echo_body = async |headers: HeaderMap, body: String| {
        let has_headers =
            headers["x-vault-token"] == "token" && headers["x-vault-namespace"] == "team";
        let status = if has_headers {
            StatusCode::BAD_REQUEST
        } else {
            StatusCode::FORBIDDEN
        };
        (status, json!({"errors": [body]}).to_string())
    };
    let active = start_server(Router::new().route("/v1/kv/a", any(echo_body))).await;
    let redirect = Redirect::temporary(&format!("{active}/v1/kv/a"));
    let standby = start_server(Router::new().fallback(any(redirect))).await;
    let variables = [
        ("VAULT_ADDR", &*standby),
        ("VAULT_TOKEN", "token"),
        ("VAULT_NAMESPACE", "team"),
    ];
    let client = create_client(&variables, None).unwrap();

    let request = VaultRequest::new("POST", "kv/a", Some(&"body".into())).unwrap();
    let error = client.send_request(&request).await.unwrap_err();
    assert_eq!(error.to_string(), r#"kv/a: Vault returned 400. "body""#);

    let mount = EngineMount {
        prefix: "kv/".into(),
        engine: EngineType::Kv1,
    };
    let secret = KvSecret {
        data: [("key".into(), "hidden".into())].into(),
        version: 0,
    };
    let error = client
        .write_kv_secret(&mount, "kv/a", secret)
        .await
        .unwrap_err();
    assert_eq!(error.to_string(), "kv/a: Vault returned 400.");
    assert!(!format!("{error:?}").contains("hidden"));
}
