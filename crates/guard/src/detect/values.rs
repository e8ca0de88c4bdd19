//! Decides whether the value under a secret name is a secret, or evidently something else.
//!
//! A `lowercase` parameter is the start of the `value` parameter in ASCII lowercase, computed once.

use keymount_common::text::truncate_bytes;

use super::key_names::ValueRequirement;
use super::placeholders::is_reference;
use super::text::{contains_any, contains_digit, starts_with_any, take_while};
use super::value_shape::{is_random, is_readable_name};

/// The length of the prefix of a value that is compared case-insensitively.
const MAX_LOWERCASE_BYTES: usize = 256;

/// Returns the secret part of `value`, if `value` meets `requirement`.
pub(super) fn extract_secret(requirement: ValueRequirement, value: &str) -> Option<&str> {
    let unquoted = strip_quotes(value);
    let value = extract_default_value(unquoted).unwrap_or(unquoted);
    let meets_requirement = match requirement {
        ValueRequirement::Credential => return extract_credential(value),
        ValueRequirement::Any => true,
        ValueRequirement::Token => !is_quantity_or_symbol(value),
        ValueRequirement::NonIdentifier => {
            is_weak_password(value) || (!is_readable_name(value) && !is_quantity_or_symbol(value))
        }
        ValueRequirement::Random => is_random(value),
        ValueRequirement::Hex128 => is_hex_of_length(value, 32),
    };
    (meets_requirement && !is_non_secret(value)).then_some(value)
}

/// Returns whether `value` is actual data: not empty, a reference or a placeholder.
pub(crate) fn is_literal(value: &str) -> bool {
    let value = value.trim();
    if value.is_empty() || value.starts_with("{{") {
        return false;
    }
    let is_document = value.contains('\n') || value.starts_with(['{', '[']);
    if is_document {
        return true;
    }
    let lowercase = to_lowercase_prefix(value);
    !is_reference(value, &lowercase) && !is_placeholder(value, &lowercase)
}

/// Returns the key material in a small JSON key file, unless the key is encrypted or public.
pub(super) fn extract_json_key(content: &str) -> Option<&str> {
    let is_small_json = content.starts_with('{') && content.len() < 2048;
    if !is_small_json || contains_any(content, &["cipher", "nonce", "pub", "\"kty\""]) {
        return None;
    }
    content.split('"').find(|string| {
        string.len() >= 40 && extract_secret(ValueRequirement::Random, string).is_some()
    })
}

fn to_lowercase_prefix(value: &str) -> String {
    truncate_bytes(value, MAX_LOWERCASE_BYTES).to_ascii_lowercase()
}

fn strip_quotes(value: &str) -> &str {
    ['"', '\'']
        .iter()
        .find_map(|quote| value.strip_circumfix(*quote, *quote))
        .unwrap_or(value)
}

/// Returns the default in a shell's `${NAME:-default}` or Spring's `${NAME:default}`.
fn extract_default_value(value: &str) -> Option<&str> {
    let (name, default) = value.strip_circumfix("${", '}')?.split_once(':')?;
    let is_lookup_scheme =
        name.bytes().any(|byte| byte.is_ascii_lowercase()) || matches!(name, "ENV" | "FILE");
    if is_lookup_scheme || default.starts_with(['?', '+']) {
        return None;
    }
    Some(strip_quotes(default.trim_start_matches(['-', '='])))
}

/// Returns the secret part of `Bearer TOKEN`, `user:password`, `neo4j/password` or a bare token.
fn extract_credential(value: &str) -> Option<&str> {
    const AUTHORIZATION_SCHEMES: [&str; 4] = ["bearer", "basic", "token", "apikey"];
    if let Some((scheme, token)) = value.split_once(' ')
        && AUTHORIZATION_SCHEMES
            .iter()
            .any(|known| scheme.eq_ignore_ascii_case(known))
    {
        return extract_secret(ValueRequirement::Token, token).filter(|token| token.len() > 3);
    }

    let password = if let Some((user, password)) = value.split_once(':') {
        if !is_user_name(user) {
            return None;
        }
        password
    } else if let Some(password) = value.strip_prefix("neo4j/") {
        password
    } else {
        return extract_secret(ValueRequirement::Random, value);
    };
    let secret = extract_secret(ValueRequirement::Any, password)?;
    let is_port = password.parse::<u16>().is_ok() && !is_weak_password(password);
    if is_port || is_non_secret(value) {
        return None;
    }
    Some(secret)
}

fn is_user_name(name: &str) -> bool {
    !name.is_empty()
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"._@-".contains(&byte))
}

fn is_hex_of_length(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Returns whether `value` is evidently not a secret, whatever name it is assigned to.
fn is_non_secret(value: &str) -> bool {
    let lowercase = to_lowercase_prefix(value);
    !value.bytes().any(|byte| byte.is_ascii_alphanumeric())
        || is_option_keyword(&lowercase)
        || is_duration(value)
        || is_reference(value, &lowercase)
        || is_path_or_url(value, &lowercase)
        || is_hash_or_ciphertext(value, &lowercase)
        || is_public_or_pem_key(value)
        || is_placeholder(value, &lowercase)
        || is_prose(value)
}

/// Returns whether a value enables, disables or selects a feature.
fn is_option_keyword(lowercase: &str) -> bool {
    const KEYWORDS: &str = "true false yes no on off none null nil enabled disabled enable disable \
        required optional auto undefined unset empty n/a na ignore always never string str bool \
        boolean plain bearer basic file files compat env unused notset not-set not_set not-needed \
        not-used";
    lowercase.len() == 1
        || lowercase == "-1"
        || KEYWORDS.split(' ').any(|keyword| keyword == lowercase)
}

fn is_duration(value: &str) -> bool {
    value.len() < 8
        && value.starts_with(|first: char| first.is_ascii_digit())
        && humantime::parse_duration(value).is_ok()
}

fn is_quantity_or_symbol(value: &str) -> bool {
    let is_symbol =
        value.len() < 4 || (value.len() < 6 && value.bytes().all(|byte| byte.is_ascii_uppercase()));
    let is_quantity = value.len() < 12 && value.parse::<f64>().is_ok() && !is_weak_password(value);
    let is_blockchain_address = value.len() == 42 && value.starts_with("0x");
    is_symbol || is_quantity || is_blockchain_address
}

/// Returns whether `value` is a path, a file name or a URL.
///
/// `token_patterns` detects a credential inside a URL.
fn is_path_or_url(value: &str, lowercase: &str) -> bool {
    const FILE_EXTENSIONS: &[&str] = &[
        "pem",
        "key",
        "crt",
        "cer",
        "der",
        "pub",
        "p8",
        "p12",
        "pfx",
        "jks",
        "keystore",
        "txt",
        "json",
        "yaml",
        "yml",
        "toml",
        "conf",
        "cfg",
        "ini",
        "env",
        "properties",
        "xml",
        "sh",
        "keytab",
        "gpg",
        "asc",
        "hex",
        "file",
        "db",
        "html",
    ];
    let has_path_prefix =
        starts_with_any(value, &["/", "./", "../", "~/"]) || lowercase.get(1..3) == Some(":\\");
    (has_path_prefix && !is_likely_base64(value))
        || lowercase.contains("://")
        || starts_with_any(lowercase, &["classpath:", "projects/"])
        || lowercase
            .rsplit_once('.')
            .is_some_and(|(_, extension)| FILE_EXTENSIONS.contains(&extension))
}

/// Distinguishes Base64 text that starts with a slash from an absolute path.
fn is_likely_base64(value: &str) -> bool {
    value.contains(['+', '='])
        || value.split('/').any(|segment| {
            segment.len() > 20 && !segment.contains(['.', '-', '_']) && is_random(segment)
        })
}

/// Returns whether `value` is a password hash, a ciphertext or an SSH public key, optionally after
/// `user:`.
fn is_hash_or_ciphertext(value: &str, lowercase: &str) -> bool {
    const PREFIXES: &[&str] = &[
        "$2a$",
        "$2b$",
        "$2y$",
        "$1$",
        "$5$",
        "$6$",
        "$7$",
        "$y$",
        "$apr1$",
        "$argon2",
        "$pbkdf2",
        "$scrypt",
        "pbkdf2",
        "sha1:",
        "sha256:",
        "sha512:",
        "scram-sha-",
        "enc[",
        "ssh-",
        "ecdsa-sha2",
    ];
    let after_user = lowercase.split_once(':').map_or_default(|(_, hash)| hash);
    let is_postgres_hash = value
        .strip_prefix("md5")
        .is_some_and(|hash| is_hex_of_length(hash, 32));
    let is_mysql_hash = value
        .strip_prefix('*')
        .is_some_and(|hash| is_hex_of_length(hash, 40));
    starts_with_any(lowercase, PREFIXES)
        || starts_with_any(after_user, PREFIXES)
        || after_user.starts_with("{sha")
        || is_postgres_hash
        || is_mysql_hash
}

/// Returns whether `value` is a public key or a PEM block.
///
/// `token_patterns` detects a private key in PEM, also when it is Base64-encoded.
fn is_public_or_pem_key(value: &str) -> bool {
    const PREFIXES: &[&str] = &[
        "-----BEGIN",
        "LS0tLS1CRUdJTi",
        "12D3KooW",
        "EOS",
        "PUB_",
        "16Uiu2HA",
        "pk_live_",
        "pk_test_",
        "age1",
        "MIIBIjAN",
        "MFkwEwYH",
    ];
    starts_with_any(value, PREFIXES)
}

/// Returns whether `value` is an instruction to fill in a value.
///
/// `changeme` does not match, because it is often deployed unchanged.
pub(super) fn is_placeholder(value: &str, lowercase: &str) -> bool {
    const INSTRUCTION_WORDS: [&str; 10] = [
        "insert", "replace", "enter", "paste", "put", "add", "fill", "todo", "tbd", "fixme",
    ];

    let is_in_angle_brackets = value.starts_with('<') && (value.contains('>') || !is_random(value));
    let is_masked = contains_any(
        lowercase,
        &["xxxx", "****", "....", "placeholder", "redacted"],
    ) || lowercase == "xxx"
        || lowercase.ends_with("...");
    if is_in_angle_brackets || is_masked || value.ends_with("_HERE") {
        return true;
    }
    let first_word = take_while(lowercase, |byte| byte.is_ascii_alphabetic());
    let is_instruction =
        INSTRUCTION_WORDS.contains(&first_word) || lowercase.starts_with("replace");
    if is_instruction && !contains_digit(value) {
        return true;
    }
    lowercase.split(['-', '_', ' ']).any(|word| word == "your")
        && (lowercase.len() < 28 || lowercase.ends_with("here"))
}

/// Returns whether `value` is a label or a sentence, and not a password that contains spaces.
fn is_prose(value: &str) -> bool {
    let is_password = match value.split(' ').count() {
        1 => return false,
        // A short password has a digit and an uppercase letter, as in `My Dog 2019!`.
        2 | 3 => contains_digit(value) && value.contains(char::is_uppercase),
        // A passphrase has no uppercase letters and no punctuation.
        _ => value
            .bytes()
            .all(|byte| byte.is_ascii_lowercase() || byte == b' '),
    };
    !is_password && !value.split(' ').any(is_random)
}

fn is_weak_password(value: &str) -> bool {
    const WEAK_PASSWORDS: &str = "password passwd pass secret admin root changeme changeit letmein \
        qwerty welcome test guest supersecret topsecret verysecret notsecret notasecret s3cr3t \
        s3cret passw0rd p@ssw0rd";
    let normalized = value.to_ascii_lowercase().replace(['-', '_', '!'], "");
    let stem = normalized.trim_end_matches(|last: char| last.is_ascii_digit());
    WEAK_PASSWORDS
        .split_ascii_whitespace()
        .any(|password| password == stem)
        || value == "mysecret"
        || (normalized.len() > 3 && "1234567890".starts_with(&normalized))
}
