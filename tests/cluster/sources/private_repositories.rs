//! Private repositories in Gitea.

use std::time::Instant;

use super::*;

fn create_private_repository() -> (GitRepository, SourceFixture, Value) {
    let repo = GitRepository::new_private();
    let commit = repo
        .write_file("a.yaml", format_config_map("private"))
        .commit();
    let app = json!({"repoURL": repo.get_url(), "path": ".", "targetRevision": commit});
    (repo, SourceFixture::new(), app)
}

fn build_credentials(repo: &GitRepository, kind: &str, url: &str) -> Value {
    json!({
        "secret-type": kind,
        "url": url,
        "username": repo.owner.name,
        "password": format!("{}\n", repo.owner.password),
    })
}

#[test]
fn https_requires_trusted_server_and_credentials_even_for_cached_commit() {
    let (repo, mut fixture, app) = create_private_repository();
    let valid = build_credentials(&repo, "repository", repo.get_url().trim_end_matches(".git"));
    fixture.set_credentials(std::slice::from_ref(&valid), &[]);
    fixture.assert_rejected(&app, &["argocd-tls-certs-cm"]);
    let without_credentials = json!({"url": repo.get_url()});
    let unsupported = json!({"url": repo.get_url(), "githubAppPrivateKey": "canary"});
    for secrets in [
        vec![without_credentials.clone(), unsupported, valid],
        vec![
            without_credentials,
            build_credentials(&repo, "repo-creds", &repo.owner.get_url()),
        ],
    ] {
        set_repository_secrets(&mut fixture, &secrets);
        assert_eq!(fixture.render_names(&app), ["private"]);
    }
    let owner = repo.owner.get_url();
    for secrets in [
        vec![],
        vec![build_credentials(
            &repo,
            "repo-creds",
            &owner[..owner.len() - 1],
        )],
        vec![build_credentials(&repo, "repository", &owner)],
        vec![json!({"url": repo.get_url(), "username": repo.owner.name, "password": "canary"})],
    ] {
        set_repository_secrets(&mut fixture, &secrets);
        fixture.assert_rejected(&app, &["rejected the credentials"]);
    }
    let search = [
        "grep",
        "-rlF",
        "-e",
        &repo.owner.password,
        "-e",
        "Authorization",
        fixture.work_directory.path().to_str().unwrap(),
    ];
    assert_eq!(
        try_run_command(&search, ""),
        Err(CommandError {
            output: String::new()
        })
    );
}

#[test]
fn ssh_requires_private_key_and_known_host() {
    let (repo, mut fixture, mut app) = create_private_repository();
    app["repoURL"] = json!(repo.get_ssh_url());
    let key = repo.create_deploy_key();
    let known_hosts = git_server::read_known_hosts();
    let other_public_key = try_run_command(
        &[
            "bash",
            "-c",
            "f=$(mktemp); cat >$f; ssh-keygen -yf $f; rm $f",
        ],
        &key,
    );
    let changed_host_key = format!(
        "[{HOST}]:2222 {}",
        String::from_utf8(other_public_key.unwrap()).unwrap()
    );
    let mut render_with = |key: &str, hosts: &str| {
        let secret = json!({"url": repo.get_ssh_url(), "sshPrivateKey": key, "insecure": "true"});
        fixture.set_credentials(
            &[secret],
            &[["argocd-ssh-known-hosts-cm", "ssh_known_hosts", hosts]],
        );
        fixture
            .render_application(&app)
            .map(|manifests| list_names(&manifests))
            .map_err(|error| error.to_string())
    };
    assert_eq!(
        render_with(key.trim().replace('\n', "\r\n").as_str(), &known_hosts).unwrap(),
        ["private"]
    );
    assert_contains_all(&render_with(&key, "").unwrap_err(), &["host key"]);
    assert_contains_all(
        &render_with(&key, &changed_host_key).unwrap_err(),
        &["host key"],
    );
    assert_contains_all(
        &render_with("not a key", &known_hosts).unwrap_err(),
        &["sshPrivateKey is malformed"],
    );
    assert_contains_all(
        &render_with("", &known_hosts).unwrap_err(),
        &["no repository Secret"],
    );
}

#[test]
fn applications_of_one_repository_share_one_fetch() {
    let (repo, mut fixture, _) = create_private_repository();
    set_repository_secrets(
        &mut fixture,
        &[build_credentials(&repo, "repository", &repo.get_url())],
    );
    let assert_fetch_count = |revisions: &[&str], expected| {
        let apps: Vec<_> = revisions
            .iter()
            .cycle()
            .take(200)
            .map(|name| json!({"repoURL": repo.get_url(), "targetRevision": name}))
            .collect();
        assert!(
            fixture
                .resolve_applications(&apps, Instant::now())
                .iter()
                .all(Result::is_ok)
        );
        wait_until("Gitea has logged the fetch", || {
            repo.count_fetches() >= expected
        });
        assert_eq!(repo.count_fetches(), expected);
    };
    assert_fetch_count(&["main"], 1);
    repo.commit();
    assert_fetch_count(&["main"], 2);
    assert_fetch_count(&["HEAD", "main", "refs/heads/main"], 3);
}
