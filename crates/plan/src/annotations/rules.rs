//! The annotations of each dialect that keymount accepts or rejects.
//!
//! The first rule that matches a name applies.

pub(super) struct AnnotationRule {
    /// Annotation names without their prefix. A trailing `*` matches any suffix.
    patterns: &'static [&'static str],
    /// If set, a value that is neither blank nor false is rejected with this advice.
    pub(super) rejection: Option<&'static str>,
}

impl AnnotationRule {
    const fn accept_names(patterns: &'static [&'static str]) -> Self {
        Self {
            patterns,
            rejection: None,
        }
    }

    const fn reject_names(patterns: &'static [&'static str], advice: &'static str) -> Self {
        Self {
            patterns,
            rejection: Some(advice),
        }
    }

    pub(super) fn iter_patterns(&self) -> impl Iterator<Item = &'static str> {
        self.patterns.iter().copied()
    }

    pub(super) fn matches_name(&self, name: &str) -> bool {
        self.iter_patterns()
            .any(|pattern| match pattern.strip_suffix('*') {
                Some(prefix) => name.starts_with(prefix),
                None => name == pattern,
            })
    }
}

pub(super) const KEYMOUNT_RULES: &[AnnotationRule] = &[
    AnnotationRule::accept_names(&[
        "inject",
        "role",
        "class",
        "mount-path",
        "env-from",
        "auth-mount",
        "vault-namespace",
        "audience",
        "on-change",
        "restarted-at",
        "waive",
    ]),
    // The webhook sets these on the volumes that it adds.
    AnnotationRule::accept_names(&["volume", "folder", "variables"]),
];

pub(super) const VAULT_AGENT_RULES: &[AnnotationRule] = &[
    AnnotationRule::reject_names(
        &["agent-inject-command-*"],
        "no command is run for a pod. To set a mode use agent-inject-perms-NAME; to act on a \
         change use keymount.dev/on-change: restart",
    ),
    AnnotationRule::reject_names(
        &["agent-configmap"],
        "there is no agent to configure. Give each template in agent-inject-template-NAME or \
         agent-inject-template-file-NAME",
    ),
    AnnotationRule::reject_names(
        &["agent-cache-enable"],
        "there is no proxy in the pod. Leases are kept without it, so remove it; if the \
         program calls Vault, use agent-inject-token",
    ),
    AnnotationRule::reject_names(
        &["agent-enable-quit"],
        "there is no sidecar to stop. Remove it, and the call to it: a Job ends by itself",
    ),
    AnnotationRule::reject_names(
        &["agent-json-patch", "agent-init-json-patch"],
        "there is no agent container to patch. Remove it; templates see NAMESPACE, POD_NAME \
         and HOST_IP",
    ),
    AnnotationRule::accept_names(&[
        "agent-inject",
        "agent-inject-status",
        "agent-inject-secret-*",
        "agent-inject-template-*",
        "agent-inject-default-template",
        "preserve-secret-case",
        "preserve-secret-case-*",
        "agent-inject-file-*",
        "secret-volume-path",
        "secret-volume-path-*",
        "agent-inject-perms-*",
        "agent-run-as-user",
        "agent-run-as-group",
        "agent-set-security-context",
        "agent-run-as-same-user",
        "agent-inject-containers",
        "agent-inject-token",
        "agent-template-left-delim-*",
        "agent-template-right-delim-*",
        "error-on-missing-key-*",
        "agent-pre-populate",
        "agent-pre-populate-only",
        "template-static-secret-render-interval",
        "template-lease-renewal-threshold",
        "agent-revoke-on-shutdown",
        "agent-revoke-grace",
        "agent-share-process-namespace",
        "role",
        "auth-type",
        "auth-path",
        "auth-config-role",
        "auth-config-path",
        "auth-config-token-path",
        "agent-service-account-token-volume-name",
        "namespace",
        "service",
        "proxy-address",
        "tls-server-name",
        "tls-skip-verify",
        "ca-cert",
        "ca-key",
        "client-cert",
        "client-key",
        "tls-secret",
        "agent-extra-secret",
        "client-timeout",
        "client-max-retries",
        "auth-min-backoff",
        "auth-max-backoff",
        "agent-copy-volume-mounts",
    ]),
    // These have no effect without a sidecar.
    AnnotationRule::accept_names(&[
        "agent-limits-*",
        "agent-requests-*",
        "go-max-procs",
        "agent-image",
        "agent-init-first",
        "log-level",
        "log-format",
        "agent-telemetry-*",
        "agent-disable-idle-connections",
        "agent-disable-keep-alives",
        "template-max-connections-per-host",
        "template-config-exit-on-retry-failure",
        "agent-auto-auth-exit-on-err",
        "agent-cache-exit-on-err",
        "agent-request-namespace",
        "agent-cache-listener-port",
        "agent-cache-use-auto-auth-token",
        "auth-config-remove-jwt-after-reading",
        "auth-config-remove-jwt-follows-symlinks",
        "auth-config-jwt-read-period",
    ]),
    AnnotationRule::reject_names(
        &["auth-config-*"],
        "a pod logs in with its service account token and a role, and nothing else. Remove it",
    ),
];

pub(super) const BANK_VAULTS_RULES: &[AnnotationRule] = &[
    AnnotationRule::accept_names(&[
        "vault-role",
        "vault-addr",
        "vault-skip-verify",
        "vault-path",
        "vault-auth-method",
        "vault-namespace",
        "vault-tls-secret",
        "vault-client-timeout",
        "vault-ignore-missing-secrets",
        "vault-env-from-path",
        "vault-from-path",
        "mutate",
        "provider",
    ]),
    // These have no effect without the bank-vaults containers.
    AnnotationRule::accept_names(&[
        "vault-serviceaccount",
        "mutate-probes",
        "inline-mutation",
        "vault-env-daemon",
        "secret-init-daemon",
        "vault-env-passthrough",
        "vault-passthrough",
        "log-level",
        "vault-log-level",
        "enable-json-log",
        "secret-init-json-log",
        "vault-env-image*",
        "secret-init-image*",
        "vault-image*",
        "run-as-*",
        "readonly-root-fs",
        "psp-allow-privilege-escalation",
    ]),
    AnnotationRule::reject_names(
        &["vault-agent*", "vault-ct-*"],
        "no container is added. Use the vault.hashicorp.com annotations or a \
         SecretProviderClass for files",
    ),
    AnnotationRule::reject_names(
        &["token-auth-mount"],
        "a pod logs in with its service account token. Remove it, and bind the account to a \
         role",
    ),
    AnnotationRule::reject_names(
        &["transit-*"],
        "decrypt with a reference instead: \
         >>vault:transit/decrypt/KEY#plaintext#{\"ciphertext\":\"…\"} gives the value in \
         base64",
    ),
    AnnotationRule::reject_names(
        &["vault-env-delay", "secret-init-delay"],
        "the values are there before the container starts. Remove it",
    ),
    AnnotationRule::reject_names(
        &["registry-skip-verify"],
        "put the registry's CA in the chart value injector.registry.caCert, or set the \
         container's command",
    ),
];
