//! Decides whether a key name implies that its value is a secret.
//!
//! A name is read as an English compound noun: the last word is the head noun, and the preceding
//! words qualify it. `DB_PASSWORD` names a password, and `PASSWORD_FILE` names a file.

use std::sync::LazyLock;

use aho_corasick::AhoCorasick;

use super::text::{CaseSensitivity, build_searcher, ends_with_any};

/// The condition that a value must meet to be reported under a given name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ValueRequirement {
    /// Any value, unless it is evidently not a secret.
    Any,
    /// Like `Any`, except a number or a short symbol.
    Token,
    /// Like `Token`, except an identifier such as a Secret name. Common weak passwords still match.
    NonIdentifier,
    /// A value that appears to be randomly generated.
    Random,
    /// Exactly 32 hexadecimal digits, which is too short for a public key.
    Hex128,
    /// `user:password`, or the value of an HTTP `Authorization` header.
    Credential,
}

/// The classification of a name that implies a secret.
#[derive(Clone, Copy)]
pub(super) struct SecretName {
    /// The type of secret, such as "a password".
    pub(super) description: &'static str,
    pub(super) requirement: ValueRequirement,
}

/// Where a name occurs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum NameContext {
    /// The name of an environment variable or a ConfigMap key.
    TopLevel,
    /// A name inside a file or a command, where a single word such as `key` is weak evidence.
    Embedded,
}

/// The head noun of a name, if it can denote a secret.
struct HeadNoun {
    kind: SecretKind,
    /// `None` if the qualifiers rule out a secret, as in `max_token`.
    requirement: Option<ValueRequirement>,
}

#[derive(Clone, Copy, PartialEq)]
enum SecretKind {
    Password,
    Passphrase,
    Secret,
    Token,
    Key,
    Cookie,
    Credential,
}

impl SecretKind {
    fn with_requirement(self, requirement: ValueRequirement) -> SecretName {
        let description = match self {
            Self::Password => "a password",
            Self::Passphrase => "a passphrase",
            Self::Secret => "a secret",
            Self::Token => "a token",
            Self::Key => "a key",
            Self::Cookie => "a cookie",
            Self::Credential => "a credential",
        };
        SecretName {
            description,
            requirement,
        }
    }
}

/// The maximum length of a ConfigMap key.
const MAX_NAME_BYTES: usize = 253;

/// Finds the substrings of which every secret name contains at least one.
pub(super) static STEM_SEARCHER: LazyLock<AhoCorasick> = LazyLock::new(|| {
    let stems = [
        "pass", "pw", "psw", "secret", "token", "key", "auth", "cred", "mnemonic", "seed", "salt",
        "pepper", "cookie", "psk", "jwt", "pin", "phrase",
    ];
    build_searcher(stems, CaseSensitivity::Insensitive)
});

/// `matches!` for long word lists, which rustfmt would otherwise put one to a line.
macro_rules! is_one_of {
    ($word:expr, $($pattern:literal)+) => { matches!($word, $($pattern)|+) };
}

/// Returns whether a value stored under `name` is likely to be a secret.
pub fn is_secret_name(name: &str) -> bool {
    classify_name(name, NameContext::TopLevel).is_some()
}

/// Returns the type of secret that `name` implies, if any.
pub(super) fn classify_name(name: &str, context: NameContext) -> Option<SecretName> {
    if name.len() > MAX_NAME_BYTES || !STEM_SEARCHER.is_match(name) {
        return None;
    }
    let normalized = separate_words(name);
    let mut words: Vec<_> = normalized.split_ascii_whitespace().collect();
    if let [.., "pass", "word" | "wd"] = words[..] {
        words.pop();
    }
    while let [_, .., last] = words[..]
        && is_variant_suffix(last)
    {
        words.pop();
    }
    if words
        .iter()
        .any(|word| is_one_of!(*word, "existing" "hashed" "encrypted" "public" "publishable"))
    {
        return None;
    }
    if let [.., "root", "token", "id"] | [.., "secret", "id"] = words[..] {
        let requirement = if words.contains(&"root") {
            ValueRequirement::Token
        } else {
            ValueRequirement::Random
        };
        return Some(SecretKind::Token.with_requirement(requirement));
    }
    match classify_head_noun(&words, context) {
        Some(noun) => Some(noun.kind.with_requirement(noun.requirement?)),
        None => classify_with_trailing_qualifiers(&words),
    }
}

/// Classifies a name with up to two qualifiers after its noun, such as `API_KEY_BILLING`.
///
/// Such a name is weaker evidence, so the requirement on its value is stricter.
fn classify_with_trailing_qualifiers(words: &[&str]) -> Option<SecretName> {
    let noun = (1..words.len())
        .rev()
        .take(2)
        .take_while(|&index| !is_metadata_noun(words[index]))
        .find_map(|index| classify_head_noun(&words[..index], NameContext::Embedded))?;
    let requirement = match noun.requirement? {
        ValueRequirement::Any if noun.kind == SecretKind::Password => {
            ValueRequirement::NonIdentifier
        }
        ValueRequirement::Credential | ValueRequirement::Hex128 => return None,
        _ => ValueRequirement::Random,
    };
    Some(noun.kind.with_requirement(requirement))
}

/// Classifies the last of `words`. Returns `None` if it never denotes a secret.
fn classify_head_noun(words: &[&str], context: NameContext) -> Option<HeadNoun> {
    use ValueRequirement::{Any, Credential, Random};

    let (&last, qualifiers) = words.split_last()?;
    let singular = last.strip_suffix('s').unwrap_or(last);
    let (kind, requirement) = if is_password_noun(last) {
        (SecretKind::Password, Some(Any))
    } else if let Some(qualifier) = find_qualifier(qualifiers, last, "pass") {
        (
            SecretKind::Password,
            get_pass_requirement(qualifier, words, context),
        )
    } else if let Some(qualifier) = find_qualifier(qualifiers, last, "secret") {
        (
            SecretKind::Secret,
            get_secret_requirement(qualifier, context),
        )
    } else if let Some(qualifier) = find_qualifier(qualifiers, last, "token") {
        (SecretKind::Token, get_token_requirement(qualifier, words))
    } else if let Some(qualifier) = find_qualifier(qualifiers, singular, "key") {
        (
            SecretKind::Key,
            get_key_requirement(qualifier, words, context),
        )
    } else if last.ends_with("mnemonic")
        || (last == "phrase"
            && is_one_of!(*qualifiers.last()?, "seed" "pass" "secret" "recovery" "mnemonic"))
    {
        (SecretKind::Passphrase, Some(Any))
    } else if last == "cookie" {
        let is_erlang_cookie = qualifiers.iter().any(
            |word| is_one_of!(*word, "erlang" "erl" "release" "node" "distributed" "rabbitmq"),
        );
        (
            SecretKind::Cookie,
            Some(if is_erlang_cookie { Any } else { Random }),
        )
    } else if is_one_of!(last, "auth" "authorization" "basicauth" "credentials" "credential" "creds")
        || words.ends_with(&["user", "info"])
    {
        (SecretKind::Credential, Some(Credential))
    } else if is_one_of!(last, "psk" "pepper") {
        (SecretKind::Key, Some(Any))
    } else if last == "pin" {
        let is_hsm_pin = qualifiers
            .iter()
            .any(|word| is_one_of!(*word, "hsm" "pkcs" "user" "so" "token"));
        (SecretKind::Password, is_hsm_pin.then_some(Any))
    } else if is_one_of!(last, "secrets" "tokens") {
        (SecretKind::Secret, Some(Random))
    } else if is_one_of!(last, "seed" "salt" "jwt") {
        let is_specific = context == NameContext::TopLevel || !qualifiers.is_empty();
        (SecretKind::Secret, is_specific.then_some(Random))
    } else {
        return None;
    };
    Some(HeadNoun { kind, requirement })
}

/// If `word` ends in `noun`, returns the word before `noun`: "api" for both `apikey` and `api_key`.
fn find_qualifier<'a>(preceding_words: &[&'a str], word: &'a str, noun: &str) -> Option<&'a str> {
    match word.strip_suffix(noun)? {
        "" => Some(preceding_words.last().copied().unwrap_or_default()),
        prefix => Some(prefix),
    }
}

fn is_password_noun(word: &str) -> bool {
    ends_with_any(
        word,
        &[
            "password",
            "passwd",
            "passphrase",
            "passcode",
            "pwd",
            "pswd",
        ],
    ) || is_one_of!(word, "pw" "psw" "rootpw" "bindpw" "masterauth" "passwords" "setcookie")
}

/// Returns the requirement for the noun "pass", which also ends `bypass` and `proxy_pass`.
fn get_pass_requirement(
    qualifier: &str,
    words: &[&str],
    context: NameContext,
) -> Option<ValueRequirement> {
    // `SSH_PASS` is a password, and `sshpass` is a program.
    if qualifier == "ssh" {
        return (words.len() > 1).then_some(ValueRequirement::Any);
    }
    let is_unrelated = is_one_of!(qualifier, "by" "com" "sur" "over" "under" "tres" "encom" "multi"
        "one" "first" "second" "single" "fastcgi" "uwsgi" "scgi" "grpc" "memcached" "low" "high"
        "render" "must");
    let is_nginx_directive = words == ["proxy", "pass"] && context == NameContext::Embedded;
    if is_unrelated || is_nginx_directive {
        return None;
    }
    Some(ValueRequirement::Any)
}

/// Returns the requirement for the noun "secret", which often denotes the name of a Secret object.
fn get_secret_requirement(qualifier: &str, context: NameContext) -> Option<ValueRequirement> {
    if is_one_of!(qualifier, "tls" "ssl" "cert" "certs" "certificate" "ca" "pull" "kubeconfig"
        "from" "k" "s" "kubernetes" "kube" "mount" "volume" "image" "create" "use")
    {
        return None;
    }
    if is_one_of!(qualifier, "client" "jwt" "app" "application" "api" "session" "cookie" "oauth"
        "shared" "signing" "hmac" "consumer" "encryption" "key" "access" "refresh" "nextauth" "csrf"
        "otp" "totp" "turn" "radius" "oidc" "sso" "http" "rpc" "hash" "crypto" "jwtauth" "security")
    {
        return Some(ValueRequirement::Any);
    }
    if context == NameContext::TopLevel && is_one_of!(qualifier, "" "auth" "token") {
        return Some(ValueRequirement::Token);
    }
    Some(ValueRequirement::NonIdentifier)
}

/// Returns the requirement for the noun "token", which also occurs in pagination, language models
/// and blockchains.
fn get_token_requirement(qualifier: &str, words: &[&str]) -> Option<ValueRequirement> {
    let is_unrelated = is_one_of!(qualifier, "max" "min" "num" "per" "next" "page" "continuation"
        "bos" "eos" "pad" "unk" "stop" "native" "fee" "gas" "stake" "staking" "initial" "lock");
    if is_unrelated || words.ends_with(&["initial", "cluster", "token"]) {
        return None;
    }
    Some(ValueRequirement::Token)
}

/// Returns the requirement for the noun "key", which usually denotes the key of a map.
fn get_key_requirement(
    qualifier: &str,
    words: &[&str],
    context: NameContext,
) -> Option<ValueRequirement> {
    let has_word = |predicate: fn(&str) -> bool| words.iter().any(|word| predicate(word));

    // A name such as `PASSWORD_SECRET_KEY` selects a key of a Secret object.
    if qualifier == "secret"
        && has_word(
            |word| is_one_of!(word, "password" "username" "user" "name" "tls" "cert" "ca" "ref"),
        )
    {
        return Some(ValueRequirement::Random);
    }
    let is_secret_qualifier = is_one_of!(qualifier, "secret" "api" "private" "priv" "encryption"
        "encrypt" "crypt" "crypto" "signing" "master" "hmac" "jwt" "aes" "cipher" "preshared"
        "shared" "license" "licence" "subscription" "unseal" "fernet" "security" "auth" "root"
        "admin" "app");
    if is_secret_qualifier
        || (qualifier == "access" && has_word(|word| is_one_of!(word, "secret" "shared")))
        || qualifier.ends_with("secretaccess")
        || (words.contains(&"apikey") && words.last() != Some(&"apikey"))
    {
        return Some(ValueRequirement::Token);
    }
    let is_unrelated = is_one_of!(qualifier, "pub" "public" "site" "cache" "partition" "sort"
        "foreign" "row" "idempotency" "label" "annotation" "topology" "host" "gpg" "pgp" "kms"
        "verify" "verification" "verifying" "authorized" "project" "object" "bucket" "lock" "hot"
        "mon" "tur" "don" "ho" "joc" "whis" "s" "translation");
    if is_unrelated || has_word(|word| is_one_of!(word, "pub" "pubkey" "kms")) {
        return None;
    }
    if qualifier.is_empty() && context == NameContext::Embedded {
        return Some(ValueRequirement::Hex128);
    }
    Some(ValueRequirement::Random)
}

/// Returns whether a trailing `word` only selects a variant or an encoding of the preceding noun.
fn is_variant_suffix(word: &str) -> bool {
    is_one_of!(word, "value" "val" "b" "hex" "txt" "plain" "plaintext" "raw" "string" "str" "base"
        "prod" "production" "dev" "test" "staging" "old" "new" "current" "previous" "primary"
        "secondary" "ro" "rw" "v" "confirm" "confirmation")
}

/// Returns whether a name that ends in `word` holds metadata about a secret, not the secret.
fn is_metadata_noun(word: &str) -> bool {
    is_one_of!(word,
        "file" "files" "filename" "filepath" "path" "dir" "directory" "folder" "location" "mount"
        "volume" "name" "names" "namespace" "ref" "id" "ids" "uid" "arn" "url" "uri" "endpoint"
        "host" "hostname" "server" "address" "addr" "port" "user" "username" "login" "email" "type"
        "kind" "mode" "method" "mechanism" "provider" "backend" "class" "format" "encoding"
        "encoder" "algorithm" "algorithms" "alg" "algo" "cipher" "scheme" "encryption" "version"
        "policy" "pattern" "regex" "regexp" "template" "prefix" "suffix" "header" "field" "param"
        "parameter" "attribute" "claim" "label" "labels" "annotation" "selector" "env" "var"
        "variable" "command" "cmd" "script" "query" "hash" "hashed" "sha" "md" "digest" "checksum"
        "fingerprint" "thumbprint" "encrypted" "length" "len" "size" "bits" "count" "limit" "ttl"
        "timeout" "expiry" "expiration" "expires" "lifetime" "lifespan" "duration" "interval"
        "period" "age" "time" "seconds" "minutes" "hours" "days" "ms" "enabled" "enable" "disabled"
        "required" "issuer" "audience" "scope" "scopes" "realm" "role" "region" "alias" "domain"
        "image" "tag" "source" "store" "pub" "public" "cert" "certificate" "crt" "hint" "message"
        "text" "title" "description" "placeholder" "strategy" "plugin" "contract" "symbol" "pda"
        "account" "program" "owner" "mint" "level" "protocol" "serializer" "deserializer"
        "converter" "manager" "service" "config" "db")
}

/// Lowercases `name`, and puts a space for each non-letter and at each camel-case boundary.
fn separate_words(name: &str) -> String {
    let bytes = name.as_bytes();
    let mut words = String::with_capacity(name.len() + 8);
    for (index, byte) in bytes.iter().enumerate() {
        if byte.is_ascii_uppercase() {
            let follows_lowercase = index > 0 && bytes[index - 1].is_ascii_lowercase();
            let precedes_lowercase = bytes.get(index + 1).is_some_and(u8::is_ascii_lowercase);
            if follows_lowercase || precedes_lowercase {
                words.push(' ');
            }
        }
        if byte.is_ascii_alphabetic() {
            words.push(byte.to_ascii_lowercase().into());
        } else {
            words.push(' ');
        }
    }
    words
}
