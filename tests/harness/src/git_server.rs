//! Users and repositories in the lab's Gitea, which is started on first use.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::command::run_command;
use crate::http_client::{HTTP_CLIENT, send_request};
use crate::lab::{HOST, generate_random_hex, get_lab_path};

static ADMIN: LazyLock<GiteaUser> = LazyLock::new(|| {
    run_command(&["lab", "start", "gitea"]);
    let password = fs::read_to_string(get_lab_path("gitea/password")).unwrap();
    GiteaUser {
        name: "lab".into(),
        password: password.trim().into(),
    }
});

/// Returns Gitea's line for a `known_hosts` file.
pub fn read_known_hosts() -> String {
    LazyLock::force(&ADMIN);
    fs::read_to_string(get_lab_path("gitea/known_hosts")).unwrap()
}

/// Returns the hexadecimal HMAC-SHA256 signature of a webhook's `body`.
pub fn sign_webhook(secret: &str, body: &str) -> String {
    let key = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, secret.as_bytes());
    hex::encode(ring::hmac::sign(&key, body.as_bytes()))
}

/// An account in Gitea.
#[derive(Clone)]
pub struct GiteaUser {
    /// The login name.
    pub name: String,
    /// The password for HTTP basic authentication.
    pub password: String,
}

impl GiteaUser {
    /// Creates an account with a random name and password.
    pub fn create() -> Self {
        let user = Self {
            name: format!("u{}", &generate_random_hex()[..8]),
            password: generate_random_hex(),
        };
        let account = json!({
            "username": user.name,
            "email": format!("{}@lab.test", user.name),
            "password": user.password,
            "must_change_password": false,
        });
        ADMIN.post_api("admin/users", account);
        user
    }

    /// Returns the prefix of the HTTPS URLs of this user's repositories.
    pub fn get_url(&self) -> String {
        format!("https://{HOST}:3000/{}", self.name)
    }

    /// Creates an empty repository that this user owns.
    pub fn create_repository(&self, name: &str, private: bool) -> GitRepository {
        self.post_api(
            "user/repos",
            json!({"name": name, "private": private, "default_branch": "main"}),
        );
        let repository = GitRepository {
            owner: self.clone(),
            name: name.into(),
            work_tree: tempfile::tempdir().unwrap(),
            has_webhook: AtomicBool::new(false),
        };
        repository.run_git(&["init", "-q", "--template=", "-b", "main"]);
        repository.run_git(&["remote", "add", "origin", &repository.get_url()]);
        // Each hook starts Gitea's large binary on every push, and only post-receive sends webhooks.
        for hook in ["pre-receive", "update"] {
            fs::remove_file(repository.get_bare_directory().join("hooks").join(hook)).unwrap();
        }
        repository
    }

    fn post_api(&self, resource: &str, body: Value) {
        let request = HTTP_CLIENT
            .post(format!("https://{HOST}:3000/api/v1/{resource}"))
            .basic_auth(&self.name, Some(&self.password))
            .header("Content-Type", "application/json")
            .body(body.to_string());
        let response = send_request(request);
        assert_eq!(response.status, 201, "POST {resource}: {}", response.body);
    }
}

/// A repository in Gitea, with a local working tree. The default branch is `main`.
pub struct GitRepository {
    /// The account that owns the repository.
    pub owner: GiteaUser,
    /// The repository's name, without `.git`.
    pub name: String,
    work_tree: TempDir,
    has_webhook: AtomicBool,
}

impl GitRepository {
    /// Creates a public repository, owned by a new user.
    pub fn new_public() -> Self {
        GiteaUser::create().create_repository("deploy", false)
    }

    /// Creates a private repository, owned by a new user.
    pub fn new_private() -> Self {
        GiteaUser::create().create_repository("deploy", true)
    }

    /// Returns the HTTPS clone URL.
    pub fn get_url(&self) -> String {
        format!("{}/{}.git", self.owner.get_url(), self.name)
    }

    /// Returns the SSH clone URL.
    pub fn get_ssh_url(&self) -> String {
        format!(
            "ssh://git@{HOST}:2222/{}/{}.git",
            self.owner.name, self.name
        )
    }

    /// The root of the working tree.
    pub fn directory(&self) -> &Path {
        self.work_tree.path()
    }

    fn get_bare_directory(&self) -> PathBuf {
        get_lab_path(&format!(
            "gitea/data/gitea-repositories/{}/{}.git",
            self.owner.name, self.name
        ))
    }

    /// Runs git in the working tree, and returns its trimmed stdout.
    #[track_caller]
    pub fn run_git(&self, arguments: &[&str]) -> String {
        let directory = self.directory().to_str().unwrap();
        let mut command = vec!["env", "GIT_CONFIG_GLOBAL=/dev/null", "git", "-C", directory];
        command.extend([
            "-c",
            "user.name=Test",
            "-c",
            "user.email=test@lab.test",
            "-c",
            "gc.auto=0",
        ]);
        command.extend(arguments);
        run_command(&command).trim().to_owned()
    }

    /// Writes a file in the working tree, creating its parent directories.
    pub fn write_file(&self, relative_path: &str, content: impl ToString) -> &Self {
        let path = self.directory().join(relative_path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content.to_string()).unwrap();
        self
    }

    /// Removes a file or directory from the working tree.
    pub fn remove_path(&self, relative_path: &str) -> &Self {
        self.run_git(&["rm", "-rqf", relative_path]);
        self
    }

    /// Commits all changes, pushes the current branch, and returns the commit id.
    pub fn commit(&self) -> String {
        self.run_git(&["add", "-A"]);
        self.run_git(&[
            "commit",
            "-q",
            "--allow-empty",
            "-m",
            &generate_random_hex(),
        ]);
        self.push_head()
    }

    /// Pushes a commit that reverts `commit`, and returns its id.
    pub fn revert_commit(&self, commit: &str) -> String {
        self.run_git(&["revert", "--no-edit", commit]);
        self.push_head()
    }

    /// Replaces the branch's history with one commit of the working tree, and returns its id.
    pub fn force_push(&self) -> String {
        self.run_git(&["add", "-A"]);
        let tree = self.run_git(&["write-tree"]);
        let root_commit = self.run_git(&["commit-tree", &tree, "-m", &generate_random_hex()]);
        self.run_git(&["reset", "-q", &root_commit]);
        self.push_head()
    }

    /// Switches to `branch`, creating it at the current commit if it does not exist.
    pub fn switch_branch(&self, branch: &str) -> &Self {
        if self.run_git(&["branch", "--list", branch]).is_empty() {
            self.run_git(&["switch", "-qc", branch]);
        } else {
            self.run_git(&["switch", "-q", branch]);
        }
        self
    }

    /// Deletes `branch` in Gitea, and keeps the local branch.
    pub fn delete_branch(&self, branch: &str) {
        self.push_refspec(&format!(":refs/heads/{branch}"));
    }

    /// Pushes an annotated tag of the current commit.
    pub fn push_tag(&self, name: &str) {
        self.run_git(&["tag", "-f", "-m", name, name]);
        self.push_refspec(&format!("+refs/tags/{name}"));
    }

    fn push_head(&self) -> String {
        self.push_refspec("+HEAD");
        self.run_git(&["rev-parse", "HEAD"])
    }

    fn push_refspec(&self, refspec: &str) {
        if self.has_webhook.load(Ordering::Relaxed) {
            let credentials = format!("https://{}:{}@", self.owner.name, self.owner.password);
            self.run_git(&[
                "push",
                "-q",
                &self.get_url().replace("https://", &credentials),
                refspec,
            ]);
        } else {
            // A push directly into the bare repository costs a tenth of a push through Gitea.
            let receive_pack = "--receive-pack=setpriv --reuid nobody --regid nogroup --clear-groups \
                                git -c core.hooksPath=/dev/null -c receive.autogc=false receive-pack";
            self.run_git(&[
                "push",
                "-q",
                receive_pack,
                self.get_bare_directory().to_str().unwrap(),
                refspec,
            ]);
        }
    }

    /// Registers a new read-only SSH key for this repository, and returns the private key.
    pub fn create_deploy_key(&self) -> String {
        let directory = tempfile::tempdir().unwrap();
        let key_path = directory.path().join("key");
        run_command(&[
            "ssh-keygen",
            "-q",
            "-t",
            "ed25519",
            "-N",
            "",
            "-f",
            key_path.to_str().unwrap(),
        ]);
        let public_key = fs::read_to_string(key_path.with_extension("pub")).unwrap();
        self.post_api(
            "keys",
            json!({"title": generate_random_hex(), "key": public_key, "read_only": true}),
        );
        fs::read_to_string(key_path).unwrap()
    }

    /// Makes Gitea send each later push event to `url`, signed with `secret`.
    pub fn add_webhook(&self, url: &str, secret: &str) {
        let config = json!({"url": url, "content_type": "json", "secret": secret});
        self.post_api(
            "hooks",
            json!({"type": "gitea", "active": true, "events": ["push"], "config": config}),
        );
        self.has_webhook.store(true, Ordering::Relaxed);
    }

    /// Counts the successful HTTPS requests for this repository's refs: one per fetch or `ls-remote`.
    pub fn count_fetches(&self) -> usize {
        let request = format!(
            "/{}/{}.git/info/refs?service=git-upload-pack",
            self.owner.name, self.name
        );
        let log = fs::read_to_string(get_lab_path("log/gitea.log")).unwrap();
        log.lines()
            .filter(|line| line.contains(&request) && line.contains("200 OK"))
            .count()
    }

    fn post_api(&self, resource: &str, body: Value) {
        self.owner.post_api(
            &format!("repos/{}/{}/{resource}", self.owner.name, self.name),
            body,
        );
    }
}
