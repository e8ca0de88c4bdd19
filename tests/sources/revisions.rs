//! The resolution of revisions to commits, and its cache.

use std::process::Command;
use std::sync::Arc;
use std::time::Instant;

use keymount_source::RepositoryCredentials;
use serde_json::json;

use crate::repository::TestRepository;
use keymount_harness::source_fixture::{SourceFixture, list_names, render_prepared};

#[test]
fn every_revision_syntax_resolves_with_fresh_or_shared_cache() {
    let repository = TestRepository::new(&[]);
    let [untagged, one, two, candidate] =
        ["untagged", "one", "two", "candidate"].map(|name| repository.commit_config_map(name));
    repository.run_git(&["tag", "v1.0.0", &one]);
    repository.run_git(&["tag", "-m", "Annotated", "v1.1.0", &two]);
    repository.run_git(&["tag", "v2.0.0-rc.1"]);
    repository.run_git(&["branch", "team/next", &two]);
    repository.run_git(&["update-ref", "refs/pull/1/head", &one]);
    let head = repository.commit_config_map("head");
    let shared_fixture = SourceFixture::new();
    for (revision, expected_sha, expected_name) in [
        ("", &head, "head"),
        ("HEAD", &head, "head"),
        ("main", &head, "head"),
        ("refs/heads/team/next", &two, "two"),
        ("refs/pull/1/head", &one, "one"),
        ("v1.0.0", &one, "one"),
        ("v1.1.0", &two, "two"),
        ("1.*", &two, "two"),
        (">=1.0.0-0", &candidate, "candidate"),
        (&untagged, &untagged, "untagged"),
        (&untagged[..9], &untagged, "untagged"),
    ] {
        let mut user_fixture = SourceFixture::new();
        user_fixture.access.credentials = Arc::new(RepositoryCredentials::for_local_user());
        for fixture in [&shared_fixture, &SourceFixture::new(), &user_fixture] {
            let prepared = fixture
                .resolve_application(&repository.build_source_at(revision))
                .unwrap();
            let manifests = render_prepared(&prepared).unwrap();
            assert_eq!(&prepared.revisions()[0], expected_sha, "{revision}");
            assert_eq!(list_names(&manifests)[0], expected_name, "{revision}");
        }
    }
    for missing_revision in ["gone", "3.*", "abcdef12", &"a".repeat(40)] {
        shared_fixture.assert_rejected(
            &repository.build_source_at(missing_revision),
            &["has no branch, tag or commit", missing_revision],
        );
    }
    for invalid_revision in ["--upload-pack=false", "main:refs/heads/x", "main~1", "a\nb"] {
        shared_fixture.assert_rejected(
            &repository.build_source_at(invalid_revision),
            &["targetRevision"],
        );
    }
}

#[test]
fn cached_response_is_reused_unless_older_than_not_before() {
    let repository = TestRepository::new(&[]);
    let fixture = SourceFixture::new();
    let start = Instant::now();
    let first = repository.commit_config_map("first");
    let resolve_main = |not_before| {
        let source = repository.build_source_at("main");
        let result = fixture
            .resolve_applications(&[source], not_before)
            .remove(0);
        result.map(|prepared| prepared.revisions()[0].clone())
    };
    assert_eq!(resolve_main(start), Ok(first.clone()));
    let second = repository.commit_config_map("second");
    assert_eq!(resolve_main(start), Ok(first));
    assert_eq!(resolve_main(Instant::now()), Ok(second.clone()));

    // Resolving a second name lists the refs, which supersedes the cached response.
    let third = repository.commit_config_map("third");
    fixture
        .resolve_application(&repository.build_source_at("HEAD"))
        .unwrap();
    assert_eq!(resolve_main(start), Ok(third));

    // A cached SHA resolves without the remote, and a branch does not.
    std::fs::remove_dir_all(repository.path().join(".git")).unwrap();
    assert_eq!(
        fixture.render_names(&repository.build_source_at(&second)),
        ["second"]
    );
    fixture.assert_rejected(
        &repository.build_source_at("main"),
        &["cannot read file://"],
    );
}

#[test]
fn branch_resolves_after_force_push_and_fails_after_deletion() {
    let repository = TestRepository::new(&[]);
    let fixture = SourceFixture::new();
    repository.commit_config_map("old");
    repository.run_git(&["branch", "feature"]);
    let old = fixture
        .resolve_application(&repository.build_source_at("feature"))
        .unwrap();
    repository.run_git(&["switch", "-q", "--orphan", "other"]);
    repository.commit_config_map("new");
    repository.run_git(&["branch", "-f", "feature"]);
    assert_eq!(
        fixture.render_names(&repository.build_source_at("feature")),
        ["new"]
    );
    repository.run_git(&["branch", "-D", "feature"]);
    fixture.assert_rejected(&repository.build_source_at("feature"), &["has no branch"]);
    assert_eq!(list_names(&render_prepared(&old).unwrap()), ["old"]);
}

#[test]
fn repack_bounds_pack_count_and_keeps_referenced_commits() {
    let repository = TestRepository::new(&[]);
    let fixture = SourceFixture::new();
    repository.commit_config_map("referenced");
    let referenced = fixture
        .resolve_application(&repository.build_source_at("main"))
        .unwrap();
    for index in 0..40 {
        repository.commit_config_map(&format!("v{index}"));
        assert_eq!(
            fixture.render_names(&repository.build_source_at("main")),
            [format!("v{index}")]
        );
    }
    let find_output = Command::new("find")
        .arg(fixture.work_directory.path())
        .args(["-name", "*.pack"])
        .output()
        .unwrap();
    let pack_count = String::from_utf8(find_output.stdout)
        .unwrap()
        .lines()
        .count();
    assert!((1..12).contains(&pack_count), "{pack_count}");
    assert_eq!(
        list_names(&render_prepared(&referenced).unwrap()),
        ["referenced"]
    );
}

#[test]
fn access_is_checked_for_cached_commits() {
    let repository = TestRepository::new(&[]);
    let mut fixture = SourceFixture::new();
    let source = repository.build_source_at(&repository.commit_config_map("a"));
    assert_eq!(fixture.render_names(&source), ["a"]);
    fixture.set_credentials(
        &[json!({"url": source["repoURL"], "githubAppPrivateKey": "canary"})],
        &[],
    );
    fixture.assert_rejected(&source, &["githubAppPrivateKey in Secret", "not supported"]);
    fixture.access.allow_local_urls = false;
    fixture.assert_rejected(&source, &["local path"]);
    fixture.access.is_repository_allowed = Arc::new(|_| false);
    fixture.assert_rejected(&source, &["sourceRepos"]);
}
