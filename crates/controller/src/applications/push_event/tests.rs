//! Tests of push event authentication and parsing.

use k8s_openapi::ByteString;
use serde_json::json;

use super::*;

const GITHUB_KEY: &str = "webhook.github.secret";
const SSH_URL: &str = "git@git.test:team/app.git";
const WEB_URL: &str = "https://git.test/team/app";
const CLONE_URL: &str = "https://git.test/team/app.git";
const EXPECTED_URLS: [&str; 3] = [SSH_URL, WEB_URL, CLONE_URL];

/// Returns one Secret for each key and value.
fn build_secrets(entries: &[(&str, &str)]) -> Vec<Arc<Secret>> {
    let build_secret = |&(key, value): &(&str, &str)| Secret {
        data: Some([(key.to_owned(), ByteString(value.into()))].into()),
        ..Secret::default()
    };
    entries.iter().map(build_secret).map(Arc::new).collect()
}

fn build_headers(entries: &[(&'static str, &str)]) -> HeaderMap {
    entries
        .iter()
        .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
        .collect()
}

fn sign_body(secret: &str, body: &str) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
    hex::encode(hmac::sign(&key, body.as_bytes()))
}

fn build_github_headers(event: &str, secret: &str, body: &str) -> HeaderMap {
    let signature = format!("sha256={}", sign_body(secret, body));
    build_headers(&[
        ("x-github-event", event),
        ("x-hub-signature-256", &signature),
    ])
}

/// Verifies a request when only the GitHub secret `correct` is configured.
fn verify_with_github_secret(
    headers: &HeaderMap,
    body: &str,
) -> Result<Option<PushEvent>, WebhookError> {
    verify_request(
        headers,
        body.as_bytes(),
        &build_secrets(&[(GITHUB_KEY, "correct")]),
    )
}

fn build_payload() -> String {
    let payload = json!({
        "ref": "refs/heads/main",
        "commits": [{"message": "50% & more + é"}],
        "repository": {
            "html_url": WEB_URL,
            "clone_url": CLONE_URL,
            "ssh_url": SSH_URL,
            "default_branch": "main",
        },
    });
    payload.to_string()
}

#[test]
fn github_payload_is_parsed_from_json_or_form() {
    let form = url::form_urlencoded::Serializer::new(String::new())
        .append_pair("payload", &build_payload())
        .finish();
    let form_type = "application/x-www-form-urlencoded";
    for (content_type, body) in [
        ("application/json", build_payload()),
        (form_type, form),
        (form_type, build_payload()),
    ] {
        let mut headers = build_github_headers("push", "correct", &body);
        headers.insert(CONTENT_TYPE, content_type.parse().unwrap());
        let event = verify_with_github_secret(&headers, &body).unwrap().unwrap();
        assert_eq!(event.urls, EXPECTED_URLS);
    }
}

#[test]
fn gitea_request_with_github_headers_is_verified_against_gitea_keys() {
    let body = build_payload();
    let mut headers = build_github_headers("push", "correct", &body);
    headers.extend(build_headers(&[
        ("x-gitea-event", "push"),
        ("x-gitea-signature", &sign_body("correct", &body)),
    ]));
    for key in ["webhook.gitea.secret", "webhook.gogs.secret"] {
        let secrets = build_secrets(&[(key, "correct")]);
        assert!(
            verify_request(&headers, body.as_bytes(), &secrets)
                .unwrap()
                .is_some()
        );
    }
    let error = verify_with_github_secret(&headers, &body).unwrap_err();
    assert!(error.to_string().contains("webhook.gitea.secret"));
}

#[test]
fn gitlab_token_is_verified_before_body_is_read() {
    let secrets = build_secrets(&[("webhook.gitlab.secret", "correct")]);
    let build_gitlab_headers = |token| {
        build_headers(&[
            ("x-gitlab-event", "Tag Push Hook"),
            ("x-gitlab-token", token),
        ])
    };
    for wrong_token in ["", "correc", "correct2"] {
        let result = validate_headers(&build_gitlab_headers(wrong_token), &secrets);
        assert_eq!(result, Err(WebhookError::Unauthenticated));
    }

    let payload = json!({
        "ref": "refs/tags/v1",
        "project": {
            "web_url": WEB_URL,
            "git_http_url": CLONE_URL,
            "http_url": CLONE_URL,
            "git_ssh_url": SSH_URL,
            "ssh_url": SSH_URL,
            "default_branch": null,
        },
        "repository": {"homepage": WEB_URL, "git_http_url": CLONE_URL, "git_ssh_url": SSH_URL},
    });
    let body = payload.to_string();
    let event = verify_request(&build_gitlab_headers("correct"), body.as_bytes(), &secrets);
    assert_eq!(event.unwrap().unwrap().urls, EXPECTED_URLS);
}

#[test]
fn any_configured_secret_matches_ignoring_trailing_newline() {
    let body = build_payload();
    let headers = build_github_headers("push", "correct", &body);
    for value in ["correct", "correct\n", "correct\r\n"] {
        let secrets = build_secrets(&[(GITHUB_KEY, "old"), (GITHUB_KEY, value)]);
        assert!(
            verify_request(&headers, body.as_bytes(), &secrets)
                .unwrap()
                .is_some()
        );
    }
}

#[test]
fn missing_or_empty_secret_rejects_every_request() {
    let headers = build_github_headers("push", "", "{}");
    for entries in [
        &[][..],
        &[(GITHUB_KEY, "")],
        &[(GITHUB_KEY, "\n")],
        &[("webhook.gitlab.secret", "x")],
    ] {
        let error = validate_headers(&headers, &build_secrets(entries)).unwrap_err();
        assert_eq!(error.status_code(), StatusCode::FORBIDDEN);
        assert!(error.to_string().contains(GITHUB_KEY));
    }
}

#[test]
fn signature_is_verified_before_body_is_parsed() {
    let build_headers_with_signature = |signature| {
        build_headers(&[
            ("x-github-event", "push"),
            ("x-hub-signature-256", signature),
        ])
    };
    for headers in [
        build_github_headers("push", "wrong", "{"),
        build_github_headers("ping", "wrong", "{"),
        build_github_headers("push", "correct", "{ "),
        build_headers_with_signature("sha256="),
        build_headers_with_signature(&sign_body("correct", "{")),
        build_headers(&[("x-github-event", "push")]),
    ] {
        let error = verify_with_github_secret(&headers, "{").unwrap_err();
        assert_eq!(error, WebhookError::Unauthenticated);
    }
    let error = verify_with_github_secret(&HeaderMap::new(), "{").unwrap_err();
    assert_eq!(error, WebhookError::UnknownProvider);
}

#[test]
fn events_other_than_push_are_accepted_and_ignored() {
    for event in ["ping", "pull_request"] {
        let headers = build_github_headers(event, "correct", "{}");
        assert!(verify_with_github_secret(&headers, "{}").unwrap().is_none());
    }
}

#[test]
fn authentic_body_is_rejected_if_malformed_or_too_large() {
    let deeply_nested = format!("{{\"commits\": {}", "[".repeat(100_000));
    let without_url = r#"{"ref": "refs/heads/main", "repository": {"html_url": ""}}"#;
    for body in ["", "{", "[]", without_url, &deeply_nested] {
        let headers = build_github_headers("push", "correct", body);
        let error = verify_with_github_secret(&headers, body).unwrap_err();
        assert_eq!(error, WebhookError::MalformedBody);
    }

    let mut headers = build_github_headers("push", "correct", "");
    let error = verify_with_github_secret(&headers, &" ".repeat(MAX_BODY_BYTES + 1)).unwrap_err();
    assert_eq!(error, WebhookError::BodyTooLarge);

    headers.insert(CONTENT_LENGTH, (MAX_BODY_BYTES + 1).into());
    let result = validate_headers(&headers, &build_secrets(&[(GITHUB_KEY, "correct")]));
    assert_eq!(result, Err(WebhookError::BodyTooLarge));
}

#[test]
fn push_affects_only_revisions_that_can_resolve_to_its_ref() {
    let names = [
        "",
        "HEAD",
        "main",
        "refs/heads/main",
        "heads/main",
        "dev",
        "latest",
        "refs/tags/latest",
    ];
    let ranges = ["1.2.*", ">=1 <2", "*", "1.x", "x"];
    let always_affected = ["0123abc", "refs/pull/1/head"];
    let revisions = [&names[..], &ranges, &always_affected].concat();
    for (git_ref, default_branch, expected) in [
        ("refs/heads/main", Some("main"), names[..5].to_vec()),
        ("refs/heads/dev", Some("main"), vec!["dev"]),
        ("refs/heads/dev", None, vec!["", "HEAD", "dev"]),
        (
            "refs/tags/latest",
            Some("main"),
            [&names[6..], &ranges].concat(),
        ),
        (
            "refs/notes/commits",
            Some("main"),
            [&names[..], &ranges].concat(),
        ),
    ] {
        let event = PushEvent {
            urls: Vec::new(),
            git_ref: git_ref.into(),
            default_branch: default_branch.map(String::from),
        };
        let mut affected = revisions.clone();
        affected.retain(|revision| event.may_affect_revision(revision));
        assert_eq!(
            affected,
            [&expected[..], &always_affected].concat(),
            "{git_ref}"
        );
    }
}
