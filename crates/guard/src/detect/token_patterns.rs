//! Detects secrets by their format, whatever name they are assigned to.

use std::sync::LazyLock;

use aho_corasick::AhoCorasick;
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;

use super::detection::{Detection, locate_substring};
use super::key_names::ValueRequirement;
use super::text::{
    CaseSensitivity, build_searcher, ends_with_any, get_first_line, get_line_prefix, is_in_comment,
    limit_lookahead, take_while,
};
use super::value_shape::is_random;
use super::values::{extract_secret, is_placeholder};

/// The syntax of a secret, around the marker that identifies it.
#[derive(Clone, Copy)]
enum SecretFormat {
    /// The marker is followed by random letters, digits and `punctuation`.
    Token {
        min_length: usize,
        punctuation: &'static str,
    },
    /// The marker is followed by exactly `length` uppercase letters and digits.
    Uppercase {
        length: usize,
    },
    Jwt,
    TelegramBotToken,
    Pem,
    Base64Pem,
    Uri,
    /// The `user:password@tcp(host)` of Go's MySQL driver.
    GoDsn,
    /// `user/password@host`.
    OracleDsn,
}

impl SecretFormat {
    const fn new_token(min_length: usize, punctuation: &'static str) -> Self {
        Self::Token {
            min_length,
            punctuation,
        }
    }
}

/// Each row has space-separated markers, their format and the description of the secret.
const SECRET_FORMATS: &[(&str, SecretFormat, &str)] = &[
    (
        "AKIA ASIA",
        SecretFormat::Uppercase { length: 16 },
        "an AWS access key",
    ),
    (
        "LTAI",
        SecretFormat::new_token(16, ""),
        "an Alibaba Cloud access key",
    ),
    (
        "AIza",
        SecretFormat::new_token(35, "_-"),
        "a Google API key",
    ),
    (
        "GOCSPX- ya29.",
        SecretFormat::new_token(24, "_-"),
        "a Google OAuth secret",
    ),
    (
        "ghp_ gho_ ghu_ ghs_ ghr_ github_pat_",
        SecretFormat::new_token(30, "_"),
        "a GitHub token",
    ),
    (
        "glpat- glrt- gldt- glptt- GR1348941",
        SecretFormat::new_token(20, "_-."),
        "a GitLab token",
    ),
    (
        "xoxb- xoxp- xoxa- xoxr- xoxs- xapp-",
        SecretFormat::new_token(20, "-"),
        "a Slack token",
    ),
    (
        "hooks.slack.com/services/ hooks.slack.com/workflows/",
        SecretFormat::new_token(36, "/"),
        "a Slack webhook",
    ),
    (
        "discord.com/api/webhooks/ discordapp.com/api/webhooks/",
        SecretFormat::new_token(60, "/_-"),
        "a Discord webhook",
    ),
    (
        "webhook.office.com/webhookb2/",
        SecretFormat::new_token(80, "/@-"),
        "a Teams webhook",
    ),
    (
        "sk_live_ sk_test_ rk_live_ rk_test_ whsec_",
        SecretFormat::new_token(20, ""),
        "a Stripe key",
    ),
    ("sk-", SecretFormat::new_token(32, "_-"), "an API key"),
    ("hf_ gsk_", SecretFormat::new_token(34, ""), "an API key"),
    (
        "hvs. hvb. hvr.",
        SecretFormat::new_token(24, "_-"),
        "a Vault token",
    ),
    ("npm_", SecretFormat::new_token(36, ""), "an npm token"),
    (
        "pypi-AgE",
        SecretFormat::new_token(50, "_-"),
        "a PyPI token",
    ),
    (
        "dckr_pat_",
        SecretFormat::new_token(24, "_-"),
        "a Docker token",
    ),
    (
        "dop_v1_ doo_v1_",
        SecretFormat::new_token(64, ""),
        "a DigitalOcean token",
    ),
    ("SG.", SecretFormat::new_token(60, "._-"), "a SendGrid key"),
    (
        "glsa_ glc_",
        SecretFormat::new_token(32, "_+/="),
        "a Grafana token",
    ),
    (
        "tskey-",
        SecretFormat::new_token(20, "-"),
        "a Tailscale key",
    ),
    (
        "shpat_ shpss_",
        SecretFormat::new_token(32, ""),
        "a Shopify token",
    ),
    (
        "dp.st. dp.pt.",
        SecretFormat::new_token(40, "._-"),
        "a Doppler token",
    ),
    (
        "AGE-SECRET-KEY-1",
        SecretFormat::Uppercase { length: 58 },
        "a private key",
    ),
    (
        "xprv tprv",
        SecretFormat::new_token(100, ""),
        "a wallet's private key",
    ),
    ("eyJ", SecretFormat::Jwt, "a JSON web token"),
    (
        ":AA",
        SecretFormat::TelegramBotToken,
        "a Telegram bot token",
    ),
    ("-----BEGIN", SecretFormat::Pem, "a private key"),
    ("LS0tLS1CRUdJTi", SecretFormat::Base64Pem, "a private key"),
    ("://", SecretFormat::Uri, "a credential in a URI"),
    (
        "@tcp( @unix( @(",
        SecretFormat::GoDsn,
        "a password in a connection string",
    ),
    (
        "oracle:thin:",
        SecretFormat::OracleDsn,
        "a password in a connection string",
    ),
];

/// A searcher for all markers of [`SECRET_FORMATS`].
struct MarkerSearcher {
    searcher: AhoCorasick,
    /// The format and the description of each marker, by pattern index.
    formats: Vec<(SecretFormat, &'static str)>,
}

static MARKERS: LazyLock<MarkerSearcher> = LazyLock::new(|| {
    let mut patterns = Vec::new();
    let mut formats = Vec::new();
    for &(markers, format, description) in SECRET_FORMATS {
        for marker in markers.split(' ') {
            patterns.push(marker);
            formats.push((format, description));
        }
    }
    MarkerSearcher {
        searcher: build_searcher(patterns, CaseSensitivity::Sensitive),
        formats,
    }
});

/// Appends a detection for each secret of a known format in `text`.
pub(super) fn scan_tokens(text: &str, detections: &mut Vec<Detection>) {
    let MarkerSearcher { searcher, formats } = &*MARKERS;
    // A Base64-encoded key has no length limit. Skipping the markers in it keeps the scan linear.
    let mut last_base64_key = 0..0;
    for matched in searcher.find_iter(text) {
        if last_base64_key.contains(&matched.start()) {
            continue;
        }
        let (format, description) = formats[matched.pattern().as_usize()];
        let marker = MarkerMatch {
            text,
            start: matched.start(),
            end: matched.end(),
        };
        let Some(secret) = marker.extract_secret(format) else {
            continue;
        };
        let detection = Detection::from_substring(text, secret, description);
        if matches!(format, SecretFormat::Base64Pem) {
            last_base64_key = detection.range.clone();
        }
        detections.push(detection);
    }
    scan_mnemonics(text, detections);
}

/// A marker at `start..end` of `text`.
struct MarkerMatch<'a> {
    text: &'a str,
    start: usize,
    end: usize,
}

impl<'a> MarkerMatch<'a> {
    fn extract_secret(&self, format: SecretFormat) -> Option<&'a str> {
        match format {
            SecretFormat::Token {
                min_length,
                punctuation,
            } => {
                let body = self.read_body(punctuation);
                if body.len() < min_length || !is_random(body) {
                    return None;
                }
                self.extract_token(body)
            }
            SecretFormat::Uppercase { length } => {
                let body = self.read_body("");
                if body.len() != length || body.contains(char::is_lowercase) {
                    return None;
                }
                self.extract_token(body)
            }
            SecretFormat::Jwt => self.extract_jwt(),
            SecretFormat::TelegramBotToken => self.extract_telegram_token(),
            SecretFormat::Pem => self.extract_pem_key(),
            SecretFormat::Base64Pem => self.extract_base64_pem_key(),
            SecretFormat::Uri => {
                let credential =
                    extract_uri_credential(&self.text[..self.start], self.get_lookahead())?;
                let is_sample = is_in_comment(get_line_prefix(self.text, self.start));
                (!is_sample).then_some(credential)
            }
            SecretFormat::GoDsn => self.extract_go_dsn_password(),
            SecretFormat::OracleDsn => {
                let (userinfo, _) = get_first_line(self.get_lookahead()).split_once('@')?;
                let (_, password) = userinfo.split_once('/')?;
                extract_secret(ValueRequirement::Any, password)
            }
        }
    }

    fn get_lookahead(&self) -> &'a str {
        limit_lookahead(&self.text[self.end..])
    }

    fn is_at_word_start(&self) -> bool {
        !self.text[..self.start]
            .ends_with(|last: char| last.is_ascii_alphanumeric() || "+_-".contains(last))
    }

    /// Returns the letters, digits and `punctuation` that follow the marker.
    fn read_body(&self, punctuation: &str) -> &'a str {
        take_while(self.get_lookahead(), |byte| {
            byte.is_ascii_alphanumeric() || punctuation.as_bytes().contains(&byte)
        })
    }

    /// Returns the marker and the `length` bytes that follow it.
    fn extend_marker(&self, length: usize) -> &'a str {
        &self.text[self.start..self.end + length]
    }

    fn extract_token(&self, body: &str) -> Option<&'a str> {
        let is_sample =
            body.contains("EXAMPLE") || is_placeholder(body, &body.to_ascii_lowercase());
        if is_sample || !self.is_at_word_start() {
            return None;
        }
        Some(self.extend_marker(body.len()))
    }

    fn extract_jwt(&self) -> Option<&'a str> {
        const MIN_SIGNATURE_LENGTH: usize = 20;
        if !self.is_at_word_start() {
            return None;
        }
        let body = self.read_body("._-").trim_end_matches('.');
        let segments: Vec<_> = body.split('.').collect();
        let [_header, claims, signature] = segments[..] else {
            return None;
        };
        if !claims.starts_with("ey") || signature.len() < MIN_SIGNATURE_LENGTH {
            return None;
        }
        Some(self.extend_marker(body.len()))
    }

    /// The token is a numeric bot ID, the marker and a body of fixed length.
    fn extract_telegram_token(&self) -> Option<&'a str> {
        const BODY_LENGTH: usize = 33;
        let preceding_bytes = self.text[..self.start].bytes().rev().take(11);
        let id_length = preceding_bytes.take_while(u8::is_ascii_digit).count();
        if !matches!(id_length, 8..=10) || self.read_body("_-").len() != BODY_LENGTH {
            return None;
        }
        Some(&self.text[self.start - id_length..self.end + BODY_LENGTH])
    }

    fn extract_pem_key(&self) -> Option<&'a str> {
        const DASHES: &str = "-----";
        let (label, rest) = self.get_lookahead().split_once(DASHES)?;
        if label.len() >= 40 || !label.contains("PRIVATE KEY") {
            return None;
        }
        let body = rest.split("-----END").next()?;
        let has_key_material = body
            .split(|character: char| !character.is_ascii() || !is_base64_byte(character as u8))
            .any(|line| line.len() >= 40);
        if !has_key_material {
            return None;
        }
        Some(self.extend_marker(label.len() + DASHES.len() + body.len()))
    }

    fn extract_base64_pem_key(&self) -> Option<&'a str> {
        let encoded_header = self.text.get(self.start..self.start + 120)?;
        let header = BASE64_STANDARD_NO_PAD.decode(encoded_header).ok()?;
        memchr::memmem::find(&header, b"PRIVATE KEY")?;
        Some(take_while(&self.text[self.start..], is_base64_byte))
    }

    fn extract_go_dsn_password(&self) -> Option<&'a str> {
        let line_prefix = get_line_prefix(self.text, self.start);
        if is_in_comment(line_prefix) {
            return None;
        }
        let userinfo = line_prefix.rsplit([' ', '"', '\'', '=']).next()?;
        let (_, password) = userinfo.split_once(':')?;
        extract_secret(ValueRequirement::Any, password)
    }
}

fn is_base64_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"+/=".contains(&byte)
}

/// Returns the password if all of `value` is a URI with no scheme: `user:password@host:port`.
pub(super) fn extract_address_password(value: &str) -> Option<&str> {
    let (userinfo, address) = value.split_once('@')?;
    if value.contains(char::is_whitespace) || userinfo.contains('/') {
        return None;
    }
    let (_, after_host) = address.split_once(':')?;
    let port = take_while(after_host, |byte| byte != b'/');
    if port.parse::<u16>().is_err() {
        return None;
    }
    extract_uri_credential("", value)
}

/// Returns the credential in a URI, given the text before and after its `://`.
fn extract_uri_credential<'a>(before: &str, after: &'a str) -> Option<&'a str> {
    let uri = take_while(after, |byte| {
        !byte.is_ascii_whitespace() && !b"\"'<>\\`".contains(&byte)
    });
    let (userinfo, host) = split_userinfo(uri)?;
    if host.starts_with("sha256:") {
        return None;
    }
    if userinfo.contains("${") || userinfo.contains("$(") {
        // A variable reference may contain a colon. There is a literal password only if the last
        // reference is the user name.
        let (_, after_reference) = userinfo.rsplit_once(['}', ')'])?;
        return extract_secret(ValueRequirement::Any, after_reference.strip_prefix(':')?);
    }
    match userinfo.split_once(':') {
        Some((token, "" | "x-oauth-basic")) => extract_secret(ValueRequirement::Random, token),
        Some((_, password)) => {
            let password = extract_secret(ValueRequirement::Any, password)?;
            let is_port = password.parse::<u16>().is_ok() && userinfo.contains('?');
            (!is_port).then_some(password)
        }
        // In other schemes, a user name with no password is a peer ID.
        None if ends_with_any(before, &["http", "https", "nats"]) => {
            extract_secret(ValueRequirement::Random, userinfo)
        }
        None => None,
    }
}

/// Splits a URI with no scheme at the `@` that ends its userinfo.
fn split_userinfo(uri: &str) -> Option<(&str, &str)> {
    let authority = take_while(uri, |byte| byte != b'/');
    if let Some(parts) = authority.rsplit_once('@') {
        return Some(parts);
    }
    // A password may contain an unescaped slash. A slash after a port starts the path instead.
    let parts = uri.split_once('@')?;
    let (_, after_colon) = authority.split_once(':')?;
    let port = take_while(after_colon, |byte| !b"?,;".contains(&byte));
    let is_port = port.bytes().all(|byte| byte.is_ascii_digit());
    (!is_port).then_some(parts)
}

const MIN_MNEMONIC_WORDS: usize = 12;

/// The length of [`MIN_MNEMONIC_WORDS`] three-letter words and the spaces between them.
const MIN_MNEMONIC_BYTES: usize = 47;

/// Appends a detection for each sequence of twelve or more words of the BIP 39 word list.
fn scan_mnemonics(text: &str, detections: &mut Vec<Detection>) {
    let bytes = text.as_bytes();
    let is_phrase_byte = |byte: &&u8| byte.is_ascii_lowercase() || **byte == b' ';
    let mut offset = 0;
    // Every mnemonic covers one of these probes, so most of the text is skipped.
    loop {
        let probe = offset + MIN_MNEMONIC_BYTES - 1;
        let Some(byte) = bytes.get(probe) else { return };
        if !is_phrase_byte(&byte) {
            offset = probe + 1;
            continue;
        }
        let start = probe
            - bytes[offset..probe]
                .iter()
                .rev()
                .take_while(is_phrase_byte)
                .count();
        let end = start + bytes[start..].iter().take_while(is_phrase_byte).count();
        if end - start >= MIN_MNEMONIC_BYTES {
            scan_phrase(text, &text[start..end], detections);
        }
        offset = end;
    }
}

/// Appends the mnemonics in `phrase`, a subslice of `text` with only lowercase letters and spaces.
fn scan_phrase(text: &str, phrase: &str, detections: &mut Vec<Detection>) {
    let word_list = bip39::Language::English.word_list();
    let words: Vec<_> = phrase.split(' ').collect();
    for sequence in words.split(|word| word_list.binary_search(word).is_err()) {
        if sequence.len() >= MIN_MNEMONIC_WORDS {
            let start = locate_substring(text, sequence[0]).start;
            let end = locate_substring(text, sequence[sequence.len() - 1]).end;
            detections.push(Detection {
                range: start..end,
                description: "a wallet's mnemonic".into(),
            });
        }
    }
}
