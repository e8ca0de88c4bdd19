//! Properties of the parsers for repository contents and push events.

use std::path::Path;
use std::sync::Arc;

use http::HeaderMap;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use keymount_guard as guard;
use keymount_guard::LocatedManifest;
use keymount_source as source;
use keymount_source::spans;
use ring::hmac;

use crate::{CANARY, plans};
use keymount_controller::push_event;
use keymount_source::repository_url::{self as address, RepositoryUrl};
use keymount_source::version::{self, VersionRange};

/// Only a signed body is parsed, and a push affects the branch or tag that it updated.
pub(crate) fn check_push_events(body: &str) {
    let data = [(
        "webhook.github.secret".into(),
        ByteString(CANARY.clone().into()),
    )];
    let secrets = [Arc::new(Secret {
        data: Some(data.into()),
        ..Default::default()
    })];
    let verify = |key: &str| {
        let signature = hmac::sign(
            &hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()),
            body.as_bytes(),
        );
        let headers = [
            ("x-github-event", "push"),
            (
                "x-hub-signature-256",
                &format!("sha256={}", hex::encode(signature)),
            ),
            ("content-type", "application/x-www-form-urlencoded"),
        ];
        let headers = HeaderMap::from_iter(
            headers.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())),
        );
        push_event::verify_request(&headers, body.as_bytes(), &secrets)
    };
    assert!(verify("another").is_err());
    let Ok(Some(push)) = verify(&CANARY) else {
        return;
    };
    push.urls.iter().for_each(|url| check_sources(url));
    let sent: serde_json::Value = serde_json::from_str(body).unwrap_or_default();
    if let Some(moved) = sent["ref"].as_str() {
        let name = moved
            .splitn(3, '/')
            .last()
            .filter(|name| !matches!(*name, "" | "HEAD") && !name.starts_with("refs/"));
        assert!(
            push.may_affect_revision(moved)
                && name.is_none_or(|name| push.may_affect_revision(name))
        );
    }
}

/// The output of `render` parses back to the same objects, and the guard can scan, locate and
/// redact every parsed object.
pub(crate) fn check_manifests(text: &str) {
    let Ok(manifests) = source::parse_manifests_leniently(text.as_bytes()) else {
        return;
    };
    let (documents, mut entries) = (spans::parse_documents(text), Vec::new());
    for source::Manifest { object, line, .. } in manifests {
        let printed = serde_saphyr::to_string(&object).unwrap();
        assert_eq!(
            source::parse_manifests("", printed.as_bytes()).expect(&printed)[0].object,
            object,
            "{printed}"
        );
        for leak in guard::find_leaks(&object) {
            assert!(object.pointer(&leak.pointer).is_some(), "{}", leak.pointer);
            assert!(documents.iter().all(|document| {
                text.get(document.find_nearest(&leak.pointer).1.range.clone())
                    .is_some()
            }));
        }
        guard::redact_leaks(&mut object.clone());
        entries.push(LocatedManifest {
            object,
            file: Path::new("/a.yaml").into(),
            line,
            origin: Arc::default(),
        });
    }
    guard::check_manifests(&entries, &plans::VAULT_CONFIG);
}

/// Parses `text` as a repository URL, and as a version range followed by `;` and versions.
pub(crate) fn check_sources(text: &str) {
    for address in [
        RepositoryUrl::parse_git(text),
        RepositoryUrl::parse_chart_repository(text),
    ]
    .into_iter()
    .flatten()
    {
        let url = &address.url;
        assert!(
            url.password().is_none()
                && !address.original.starts_with('-')
                && !address.host().starts_with('-')
        );
        assert!(url.scheme() == "file" || address.is_prefix_of(url), "{url}");
    }
    assert_eq!(
        address::compute_repository_key(text),
        source::compute_repository_key(text)
    );

    let (range, tags) = text
        .split_once(';')
        .unwrap_or((text, "0.0.1;1.2.3;v2.0.0-rc.1"));
    if version::is_exact_version(range) {
        assert_eq!(
            VersionRange::parse(range)
                .unwrap()
                .find_highest([range], |tag| tag),
            Some(range)
        );
    }
    let Some(range) = VersionRange::parse(range) else {
        return;
    };
    let admitted = tags
        .split(';')
        .filter(|tag| range.find_highest([*tag], |tag| tag).is_some());
    assert_eq!(
        range.find_highest(admitted, |tag| tag),
        range.find_highest(tags.split(';'), |tag| tag)
    );
}
