//! Runs git against a remote without a shell. Credentials are passed in the environment or on a
//! tmpfs.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::TempDir;
use tokio::process::Command;

use crate::credentials::{ConnectionSettings, RemoteRepository};
use crate::error::{Error, GitError, RemoteError, ToolError, UnsupportedFeature};
use crate::process::{self, ChildProcess};
use crate::resources::RenderResources;

const INHERITED_VARIABLES: [&str; 10] = [
    "PATH",
    "GIT_EXEC_PATH",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "HTTPS_PROXY",
    "HTTP_PROXY",
    "NO_PROXY",
    "https_proxy",
    "http_proxy",
    "no_proxy",
];

/// These variables are set when keymount runs in a git hook, and refer to the hook's repository.
const HOOK_VARIABLES: [&str; 5] = [
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_COMMON_DIR",
    "GIT_QUARANTINE_PATH",
];

const CONFIG_OVERRIDES: [&str; 4] = [
    // A pack is written atomically, unlike a set of loose objects.
    "fetch.unpackLimit=1",
    "core.fsync=none",
    "core.hooksPath=/dev/null",
    "fetch.writeCommitGraph=false",
];

/// Makes git use `git_directory`, and ignore the system's and the user's configuration.
pub(super) fn isolate_environment(git: &mut std::process::Command, git_directory: &Path) {
    git.env_clear();
    for name in INHERITED_VARIABLES {
        if let Some(value) = std::env::var_os(name) {
            git.env(name, value);
        }
    }
    git.env("GIT_DIR", git_directory)
        .env("GIT_CONFIG_NOSYSTEM", "1")
        .env("GIT_CONFIG_GLOBAL", "/dev/null");
}

/// Merges all packs into one, and drops unreachable objects.
pub(super) async fn repack_objects(git_directory: &Path) -> Result<(), Error> {
    let mut git = process::build_isolated_command(&process::find_executable("git")?);
    isolate_environment(git.as_std_mut(), git_directory);
    git.args(["repack", "-adqn", "--no-write-bitmap-index", "--window=0"]);
    let reason = match ChildProcess::spawn("git", &mut git)?
        .wait_with_output(&[])
        .await
    {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => ToolError::Git(parse_git_error(
            &output.stderr,
            &ConnectionSettings::default(),
        )),
        Err(reason) => reason,
    };
    Err(Error::Tool {
        tool: "git",
        reason,
    })
}

/// Runs `git <subcommand> -- <url> <refspecs>` and returns its stdout.
pub(super) async fn run_remote_command(
    remote: &RemoteRepository,
    resources: &RenderResources,
    git_directory: &Path,
    subcommand: &[&str],
    refspecs: &[&str],
) -> Result<Vec<u8>, Error> {
    let _permit = resources.connection_permits.acquire().await;
    let mut git = Command::new(process::find_executable("git")?);
    let transport = configure_transport(&mut git, remote, resources, git_directory)?;
    git.env("GIT_TERMINAL_PROMPT", "0").env("LC_ALL", "C");
    for setting in CONFIG_OVERRIDES {
        git.args(["-c", setting]);
    }
    git.args(subcommand)
        .arg("--")
        .arg(&transport.url)
        .args(refspecs);

    let reason = match ChildProcess::spawn("git", &mut git)?
        .wait_with_output(&[])
        .await
    {
        Ok(output) if output.status.success() => return Ok(output.stdout),
        Ok(output) => RemoteError::Git(parse_git_error(&output.stderr, &remote.settings)),
        Err(reason) => RemoteError::GitProcess(reason),
    };
    Err(remote.build_error(reason))
}

/// The URL to pass to git, and the temporary files that must exist while git runs.
struct GitTransport {
    url: String,
    _directories: Vec<TempDir>,
}

impl GitTransport {
    fn from_url(url: String) -> Self {
        Self {
            url,
            _directories: Vec::new(),
        }
    }
}

fn configure_transport(
    git: &mut Command,
    remote: &RemoteRepository,
    resources: &RenderResources,
    git_directory: &Path,
) -> Result<GitTransport, Error> {
    if remote.uses_user_config {
        // git stays in our process group, so that ssh can prompt for a passphrase.
        for name in HOOK_VARIABLES {
            git.env_remove(name);
        }
        git.env("GIT_DIR", git_directory);
        return Ok(GitTransport::from_url(remote.location.original.clone()));
    }

    let scheme = remote.location.url.scheme();
    isolate_environment(git.process_group(0).as_std_mut(), git_directory);
    git.env("GIT_ALLOW_PROTOCOL", scheme);
    match scheme {
        "ssh" => configure_ssh(git, remote, resources),
        "file" => configure_local(git, remote),
        "git" => Ok(GitTransport::from_url(remote.location.original.clone())),
        _ => configure_http(git, remote, resources),
    }
}

fn configure_http(
    git: &mut Command,
    remote: &RemoteRepository,
    resources: &RenderResources,
) -> Result<GitTransport, Error> {
    let settings = &remote.settings;
    let tmpfs_directory = resources.tmpfs.create_subdirectory()?;

    let mut config = vec![
        ("http.lowSpeedLimit", "100".to_owned()),
        ("http.lowSpeedTime", "30".to_owned()),
    ];
    if settings.has_credentials() {
        config.push(("http.followRedirects", "false".into()));
    } else {
        // An anonymous request may be redirected to HTTPS.
        git.env(
            "GIT_ALLOW_PROTOCOL",
            format!("https:{}", remote.location.url.scheme()),
        );
    }
    if let Some(authorization) = settings.get_authorization() {
        config.push((
            "http.extraHeader",
            format!("Authorization: {authorization}"),
        ));
    }
    if settings.skip_tls_verification {
        config.push(("http.sslVerify", "false".into()));
    }
    if !settings.proxy.is_empty() {
        config.push(("http.proxy", settings.proxy.clone()));
        git.env("no_proxy", &settings.no_proxy)
            .env("NO_PROXY", &settings.no_proxy);
    }
    git.env("GIT_CONFIG_COUNT", config.len().to_string());
    for (index, (key, value)) in config.iter().enumerate() {
        git.env(format!("GIT_CONFIG_KEY_{index}"), key)
            .env(format!("GIT_CONFIG_VALUE_{index}"), value);
    }

    let ca_bundle = remote
        .ca_bundles
        .get(remote.location.host())
        .map_or_default(String::as_str);
    for (variable, pem) in [
        ("GIT_SSL_CAINFO", ca_bundle),
        ("GIT_SSL_CERT", &settings.client_cert),
        ("GIT_SSL_KEY", &settings.client_key),
    ] {
        if !pem.is_empty() {
            let path = tmpfs_directory.path().join(variable);
            fs::write(&path, pem)?;
            git.env(variable, path);
        }
    }

    let mut url = remote.location.url.clone();
    let _ = url.set_username("");
    Ok(GitTransport {
        url: url.into(),
        _directories: vec![tmpfs_directory],
    })
}

fn configure_ssh(
    git: &mut Command,
    remote: &RemoteRepository,
    resources: &RenderResources,
) -> Result<GitTransport, Error> {
    if remote.settings.ssh_key.is_empty() {
        return Err(remote.build_error(RemoteError::MissingSshKey));
    }
    if !remote.settings.proxy.is_empty() {
        return Err(UnsupportedFeature::SshProxy.into());
    }
    let tmpfs_directory = resources.tmpfs.create_subdirectory()?;
    let disk_directory = resources.disk.create_subdirectory()?;
    let key_path = tmpfs_directory.path().join("key");
    let known_hosts_path = disk_directory.path().join("hosts");
    let config_path = disk_directory.path().join("ssh");

    // Without a shell, git cannot pass options to ssh. So git executes the ssh configuration file,
    // whose shebang line makes the kernel run `ssh -F <this file>`.
    let config = format!(
        "#!{} -F\n\
         IdentityFile {key_path:?}\n\
         IdentitiesOnly yes\n\
         UserKnownHostsFile {known_hosts_path:?}\n\
         StrictHostKeyChecking yes\n\
         UpdateHostKeys no\n\
         CheckHostIP no\n\
         BatchMode yes\n\
         PreferredAuthentications publickey\n\
         ConnectTimeout 15\n\
         ServerAliveInterval 10\n\
         User git\n",
        process::find_executable("ssh")?.display(),
    );
    write_file_with_mode(&key_path, &remote.settings.ssh_key, 0o600)?;
    write_file_with_mode(&known_hosts_path, &remote.known_hosts, 0o600)?;
    write_file_with_mode(&config_path, &config, 0o700)?;
    git.env("GIT_SSH", config_path)
        .env("GIT_SSH_VARIANT", "ssh");
    Ok(GitTransport {
        url: remote.location.original.clone(),
        _directories: vec![tmpfs_directory, disk_directory],
    })
}

fn write_file_with_mode(path: &Path, content: &str, mode: u32) -> io::Result<()> {
    fs::write(path, content)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// Uses the `ext` transport, because git's local transport starts `upload-pack` through a shell.
fn configure_local(git: &mut Command, remote: &RemoteRepository) -> Result<GitTransport, Error> {
    let path = remote
        .location
        .url
        .to_file_path()
        .map_err(|()| remote.build_error(RemoteError::NotLocalPath))?;
    git.env("GIT_ALLOW_PROTOCOL", "ext");
    let escaped_path = path.to_string_lossy().replace('%', "%%").replace(' ', "% ");
    Ok(GitTransport::from_url(format!(
        "ext::git -c safe.directory=* -c uploadpack.allowAnySHA1InWant=true upload-pack {escaped_path}"
    )))
}

/// Classifies the stderr of a failed git, whose exit code does not distinguish the causes. The
/// secrets in `settings` are redacted.
fn parse_git_error(stderr: &[u8], settings: &ConnectionSettings) -> GitError {
    const KNOWN_ERRORS: [(&str, GitError); 7] = [
        ("Host key verification failed", GitError::UnknownHostKey),
        ("Load key", GitError::InvalidSshKey),
        ("Permission denied (", GitError::AuthenticationFailed),
        ("could not read Username", GitError::AuthenticationFailed),
        ("Authentication failed", GitError::AuthenticationFailed),
        ("returned error: 30", GitError::Redirected),
        ("certificate verif", GitError::UntrustedCertificate),
    ];

    let stderr = String::from_utf8_lossy(stderr);
    for (pattern, error) in KNOWN_ERRORS {
        if stderr.contains(pattern) {
            return error;
        }
    }
    let message = redact_secrets(extract_git_message(&stderr), settings);
    if message.contains("unadvertised object") {
        GitError::UnadvertisedObject(message)
    } else if message.contains("find remote ref") || message.contains("not our ref") {
        GitError::RefNotFound(message)
    } else {
        GitError::Other(message)
    }
}

/// Returns the first error of git or ssh without its URL, and skips the server's `remote:` lines.
fn extract_git_message(stderr: &str) -> &str {
    const ERROR_PREFIXES: [&str; 3] = ["fatal: ", "error: ", "ssh: "];

    let message = stderr
        .lines()
        .find_map(|line| {
            ERROR_PREFIXES
                .iter()
                .find_map(|prefix| line.strip_prefix(prefix))
        })
        .unwrap_or("git failed");
    if let Some(rest) = message.strip_prefix("unable to access '")
        && let Some((_url, cause)) = rest.split_once("': ")
    {
        return cause;
    }
    message
}

fn redact_secrets(message: &str, settings: &ConnectionSettings) -> String {
    let token = settings
        .authorization
        .rsplit(' ')
        .next()
        .unwrap_or_default();
    let mut message = message.to_owned();
    for secret in [token, &settings.proxy] {
        if !secret.is_empty() {
            message = message.replace(secret, "***");
        }
    }
    message
}
