//! Detects secrets in the decoded `binaryData` of a ConfigMap.

use std::borrow::Cow;
use std::io::Read;

use flate2::read::GzDecoder;

use super::key_names::{NameContext, ValueRequirement, classify_name};
use super::scan_value;

const MAX_DECOMPRESSED_BYTES: u64 = 16 << 20;

/// The common prefix of the PKCS #12 OIDs `keyBag` and `pkcs8ShroudedKeyBag`, which end in 1 and 2.
const KEY_BAG_OID_PREFIX: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x0a\x01";

/// Returns the description of the first secret in `bytes`, which may be compressed with gzip.
pub(crate) fn scan_binary(name: &str, bytes: &[u8]) -> Option<Cow<'static, str>> {
    let mut decompressed = Vec::new();
    let mut decoder = GzDecoder::new(bytes).take(MAX_DECOMPRESSED_BYTES);
    match decoder.read_to_end(&mut decompressed) {
        Ok(_) => scan_uncompressed(name.trim_end_matches(".gz"), &decompressed),
        Err(_) => scan_uncompressed(name, bytes),
    }
}

fn scan_uncompressed(name: &str, bytes: &[u8]) -> Option<Cow<'static, str>> {
    if contains_private_key(bytes) {
        return Some("a private key".into());
    }
    let text = String::from_utf8_lossy(bytes);
    let is_invalid_utf8 = matches!(text, Cow::Owned(_));
    if is_invalid_utf8
        && let Some(secret_name) = classify_name(name, NameContext::TopLevel)
        && matches!(
            secret_name.requirement,
            ValueRequirement::Any | ValueRequirement::Token
        )
    {
        return Some(secret_name.description.into());
    }
    let first = scan_value(name, &text).into_iter().next()?;
    Some(first.description)
}

fn contains_private_key(bytes: &[u8]) -> bool {
    match bytes {
        // A JKS or JCEKS key store whose first entry is a private key or a secret key.
        [0xfe, 0xed, 0xfe, 0xed, rest @ ..] | [0xce, 0xce, 0xce, 0xce, rest @ ..] => {
            matches!(rest.get(8..12), Some([0, 0, 0, 1 | 3]))
        }
        // A DER sequence that starts with the version field of PKCS #1, PKCS #8 or SEC 1.
        [0x30, 0x82, _, _, 2, 1, 0 | 1, ..]
        | [0x30, 0x81, _, 2, 1, 0 | 1, ..]
        | [0x30, _, 2, 1, 0 | 1, ..] => true,
        // A PKCS #12 archive with a key bag.
        [0x30, ..] => memchr::memmem::find_iter(bytes, KEY_BAG_OID_PREFIX)
            .any(|offset| matches!(bytes.get(offset + KEY_BAG_OID_PREFIX.len()), Some(1 | 2))),
        // A Kerberos keytab.
        [5, 2, 0, 0, ..] => true,
        _ => false,
    }
}
