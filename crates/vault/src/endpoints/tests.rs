//! Pins the method, path and body of each typed operation, because users' policies grant those
//! paths.

use std::time::Duration;

use keymount_common::json::Json;
use serde_json::json;

use crate::test_server::{RecordingServer, create_cli_client, create_endpoint};
use crate::{EngineMount, EngineType, KvSecret, VaultClient};

#[tokio::test]
async fn token_and_lease_operations_send_expected_requests() {
    // The response omits most fields that the `vaultrs` response types require.
    let response =
        json!({"lease_duration": 7, "auth": {"client_token": "issued", "lease_duration": 9}});
    let server = RecordingServer::start(response).await;
    let endpoint = create_endpoint(&server.address);
    let client = VaultClient::without_allowlist();
    let increment = Duration::from_secs(60);

    let login = client
        .login(&endpoint, "team/k8s", "web", &"jwt".into())
        .await
        .unwrap();
    let token = &login.token;
    assert_eq!(token.expose_secret(), "issued");
    assert_eq!(
        client.renew_token(&endpoint, token, increment).await,
        Ok(Duration::from_secs(9))
    );
    assert_eq!(
        client
            .renew_lease(&endpoint, token, "db/1", increment)
            .await,
        Ok(Duration::from_secs(7))
    );
    client.lookup_lease(&endpoint, token, "db/1").await.unwrap();
    client.revoke_token(&endpoint, token).await.unwrap();

    let expected = [
        r#"POST /v1/auth/team/k8s/login {"role":"web","jwt":"jwt"}"#,
        r#"POST /v1/auth/token/renew-self {"increment":"60"}"#,
        r#"POST /v1/sys/leases/renew {"increment":60,"lease_id":"db/1"}"#,
        r#"POST /v1/sys/leases/lookup {"lease_id":"db/1"}"#,
        "POST /v1/auth/token/revoke-self {}",
    ];
    assert_eq!(server.take_requests(), expected);
}

#[tokio::test]
async fn admin_operations_send_expected_requests() {
    let server = RecordingServer::start(json!({"data": {}})).await;
    let client = create_cli_client(&server.address);

    client.list_secrets_engines().await.unwrap();
    client.list_auth_mounts().await.unwrap();
    client.list_roles("k8s").await.unwrap();
    client.read_role("k8s", "web").await.unwrap();
    client
        .write_role("k8s", "web", &json!({"audience": "vault"}))
        .await
        .unwrap();
    client.delete_role("k8s", "web").await.unwrap();
    client.list_acl_policies().await.unwrap();
    client.read_acl_policy("p").await.unwrap();
    client.write_acl_policy("p", "# rules").await.unwrap();
    client.delete_acl_policy("p").await.unwrap();
    client.lookup_entity("auth_k", "shop/web").await.unwrap();
    client.read_group("g").await.unwrap();

    let expected = [
        "GET /v1/sys/mounts",
        "GET /v1/sys/auth",
        "GET /v1/auth/k8s/role?list=true",
        "GET /v1/auth/k8s/role/web",
        r#"POST /v1/auth/k8s/role/web {"audience":"vault"}"#,
        "DELETE /v1/auth/k8s/role/web",
        "GET /v1/sys/policies/acl?list=true",
        "GET /v1/sys/policies/acl/p",
        r##"POST /v1/sys/policies/acl/p {"policy":"# rules"}"##,
        "DELETE /v1/sys/policies/acl/p",
        r#"POST /v1/identity/lookup/entity {"alias_mount_accessor":"auth_k","alias_name":"shop/web"}"#,
        "GET /v1/identity/group/id/g",
    ];
    assert_eq!(server.take_requests(), expected);
}

#[tokio::test]
async fn kv_operations_send_expected_requests_and_preserve_number_text() {
    let server = RecordingServer::start(json!({"data": {}})).await;
    let client = create_cli_client(&server.address);

    for engine in [EngineType::Kv1, EngineType::Kv2] {
        let mount = EngineMount {
            prefix: "team/kv/".into(),
            engine,
        };
        let data = [("rate".to_owned(), Json::Number("1.10".into()))].into();
        client.read_kv_secret(&mount, "team/kv/a b").await.unwrap();
        client
            .write_kv_secret(&mount, "team/kv/a b", KvSecret { data, version: 3 })
            .await
            .unwrap();
    }

    let expected = [
        "GET /v1/team/kv/a%20b",
        r#"POST /v1/team/kv/a%20b {"rate":1.10}"#,
        "GET /v1/team/kv/data/a%20b",
        r#"POST /v1/team/kv/data/a%20b {"data":{"rate":1.10},"options":{"cas":3}}"#,
    ];
    assert_eq!(server.take_requests(), expected);
}
