//! Verifies database logins and certificates with PostgreSQL and OpenSSL, independently of Vault
//! and keymount.

use std::collections::{HashMap, HashSet};
use std::time::SystemTime;

use crate::container_checks::SecretValues;
use crate::context::SoakContext;
use keymount_harness::*;

#[derive(Default)]
pub(crate) struct CredentialVerifier {
    /// The users that could log in at the last `load_valid_users`.
    valid_users: HashSet<String>,
    loaded_at: Option<SystemTime>,
    /// The verified password of each user. A login per pod and second would be too slow.
    verified_passwords: HashMap<String, String>,
    /// The expiry of each certificate and key, or `None` if they do not match.
    certificate_expiries: HashMap<(String, String), Option<SystemTime>>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum InvalidCredential {
    #[error("{user} cannot log in")]
    LoginRejected { user: String },
    #[error("the private key does not match the certificate")]
    KeyMismatch,
    #[error("the certificate expired at {}", humantime::format_rfc3339_seconds(*expiry))]
    CertificateExpired { expiry: SystemTime },
}
pub(crate) fn list_database_users(context: &SoakContext, condition: &str) -> HashSet<String> {
    let query = format!("select rolname from pg_roles where rolname like 'v-%' and {condition}");
    context
        .postgres
        .run_query("postgres", "", &query)
        .unwrap()
        .lines()
        .map(String::from)
        .collect()
}

impl CredentialVerifier {
    pub(crate) fn load_valid_users(&mut self, context: &SoakContext) {
        self.loaded_at = Some(SystemTime::now());
        self.valid_users = list_database_users(context, "rolvaliduntil > now()");
    }

    /// Returns every user that a pod has received.
    pub(crate) fn list_seen_users(&self) -> HashSet<String> {
        self.verified_passwords.keys().cloned().collect()
    }

    /// Verifies the login or certificate in `secrets`. Returns `None` if there is neither.
    pub(crate) fn verify_credential(
        &mut self,
        context: &SoakContext,
        secrets: &SecretValues,
    ) -> Option<Result<(), InvalidCredential>> {
        let get_pair = |one, other| secrets.get(one).zip(secrets.get(other));
        let login = get_pair("username", "password")
            .map(|(user, password)| self.verify_login(context, user, password));
        login.or_else(|| {
            get_pair("tls.crt", "tls.key")
                .map(|(certificate, key)| self.verify_certificate(context, certificate, key))
        })
    }

    fn verify_login(
        &mut self,
        context: &SoakContext,
        user: &str,
        password: &str,
    ) -> Result<(), InvalidCredential> {
        if self.valid_users.contains(user)
            && self
                .verified_passwords
                .get(user)
                .is_some_and(|verified_passwords| verified_passwords == password)
        {
            return Ok(());
        }
        context.canaries.add(password);
        if !context.postgres.accepts_login(user, password) {
            return Err(InvalidCredential::LoginRejected { user: user.into() });
        }
        if self
            .verified_passwords
            .insert(user.into(), password.into())
            .is_none()
        {
            context.results.increment("database users that logged in");
        }
        Ok(())
    }

    fn verify_certificate(
        &mut self,
        context: &SoakContext,
        certificate: &str,
        key: &str,
    ) -> Result<(), InvalidCredential> {
        let expiry = self
            .certificate_expiries
            .entry((certificate.into(), key.into()))
            .or_insert_with(|| {
                context.results.increment("certificates");
                context.canaries.add(key.lines().nth(1).unwrap());
                let run_openssl = |arguments: &[&str], input| {
                    String::from_utf8(
                        try_run_command(&[&["openssl"], arguments].concat(), input).unwrap(),
                    )
                    .unwrap()
                };
                let details = run_openssl(
                    &[
                        "x509", "-noout", "-dateopt", "iso_8601", "-enddate", "-pubkey",
                    ],
                    certificate,
                );
                let expiry = details
                    .lines()
                    .find_map(|line| line.strip_prefix("notAfter="))
                    .unwrap();
                let is_pair = details.contains(&run_openssl(&["pkey", "-pubout"], key));
                is_pair.then(|| humantime::parse_rfc3339_weak(expiry).unwrap())
            });
        match *expiry {
            None => Err(InvalidCredential::KeyMismatch),
            Some(expiry) if Some(expiry) < self.loaded_at => {
                Err(InvalidCredential::CertificateExpired { expiry })
            }
            Some(_) => Ok(()),
        }
    }
}
