//! Functions for JSON, YAML, Base64 and hashes.

use base64::Engine;
use base64::alphabet::{self, Alphabet};
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
use bstr::ByteSlice;
use keymount_common::json::Json;
use ring::{digest, hmac};

use super::definition::{FunctionResult, TemplateFunction, define_function};
use crate::context::CallArguments;
use crate::error::ErrorKind;
use crate::json::{JsonStyle, convert_json};
use crate::value::Value;
use crate::yaml::encode_yaml;

const BASE64_STANDARD: GeneralPurpose = new_base64_engine(&alphabet::STANDARD);
const BASE64_URL_SAFE: GeneralPurpose = new_base64_engine(&alphabet::URL_SAFE);

/// The memory that `Json::parse` may allocate for each element, and for each object.
const PARSED_ELEMENT_BYTES: usize = 96;
const PARSED_OBJECT_BYTES: usize = 640;

/// The fixed cost of a hash, which processes one block even for an empty input.
const STEPS_PER_HASH: usize = 16;

const INVALID_JSON: ErrorKind =
    ErrorKind::InvalidOperand("the text is not JSON, or is nested too deeply");

pub(super) const FUNCTIONS: &[TemplateFunction] = &[
    define_function("toJSON", 1..=1, |args| {
        encode_json(args, JsonStyle::COMPACT)
    }),
    define_function("sprig_toJson", 1..=1, |args| {
        encode_json(args, JsonStyle::COMPACT)
    }),
    define_function("toJSONPretty", 1..=1, |args| {
        encode_json(args, JsonStyle::PRETTY)
    }),
    define_function("sprig_toPrettyJson", 1..=1, |args| {
        encode_json(args, JsonStyle::PRETTY)
    }),
    define_function("toUnescapedJSON", 1..=1, |args| {
        encode_json(args, JsonStyle::COMPACT.without_html_escaping())
    }),
    define_function("sprig_toRawJson", 1..=1, |args| {
        encode_json(args, JsonStyle::COMPACT.without_html_escaping())
    }),
    define_function("toUnescapedJSONPretty", 1..=1, |args| {
        encode_json(args, JsonStyle::PRETTY.without_html_escaping())
    }),
    define_function("toYAML", 1..=1, |args| {
        let yaml = encode_yaml(&args.values[0], args.budget)?;
        args.budget.new_string(yaml.trim())
    }),
    define_function("parseJSON", 1..=1, |args| {
        if args.get_bytes(0)?.is_empty() {
            return Ok(Value::Map(args.budget.new_map(Value::Nil)?));
        }
        parse_json(args)?.ok_or(INVALID_JSON)
    }),
    define_function("sprig_fromJson", 1..=1, |args| {
        Ok(parse_json(args)?.unwrap_or_default())
    }),
    define_function("sprig_mustFromJson", 1..=1, |args| {
        parse_json(args)?.ok_or(INVALID_JSON)
    }),
    define_function("base64Encode", 1..=1, |args| {
        encode_base64(args, &BASE64_STANDARD)
    }),
    define_function("sprig_b64enc", 1..=1, |args| {
        encode_base64(args, &BASE64_STANDARD)
    }),
    define_function("base64URLEncode", 1..=1, |args| {
        encode_base64(args, &BASE64_URL_SAFE)
    }),
    define_function("base64Decode", 1..=1, |args| {
        decode_base64(args, &BASE64_STANDARD)
    }),
    define_function("sprig_b64dec", 1..=1, |args| {
        decode_base64(args, &BASE64_STANDARD)
    }),
    define_function("base64URLDecode", 1..=1, |args| {
        decode_base64(args, &BASE64_URL_SAFE)
    }),
    define_function("md5sum", 1..=1, |args| {
        let digest = md5::compute(args.get_bytes(0)?);
        args.budget.new_string(hex::encode(*digest))
    }),
    define_function("sha256Hex", 1..=1, |args| {
        compute_hex_digest(args, &digest::SHA256)
    }),
    define_function("sprig_sha1sum", 1..=1, |args| {
        compute_hex_digest(args, &digest::SHA1_FOR_LEGACY_USE_ONLY)
    }),
    define_function("sprig_sha256sum", 1..=1, |args| {
        compute_hex_digest(args, &digest::SHA256)
    }),
    define_function("sprig_sha512sum", 1..=1, |args| {
        compute_hex_digest(args, &digest::SHA512)
    }),
    define_function("hmacSHA256Hex", 2..=2, compute_hmac),
];

fn encode_json(args: &CallArguments, style: JsonStyle) -> FunctionResult {
    args.budget
        .build_string(|output| style.write_value(output, &args.values[0]))
}

/// Parses the only argument, and returns `None` if it is not JSON.
///
/// As in the Vault Agent, its numbers become floats, unlike the numbers of a Vault response.
fn parse_json(args: &CallArguments) -> Result<Option<Value>, ErrorKind> {
    let text = args.get_bytes(0)?;
    let object_count = text.find_iter("{").count();
    let container_count = object_count + text.find_iter("[").count();
    let element_count = container_count + text.find_iter(",").count();
    args.budget
        .charge_memory(element_count * PARSED_ELEMENT_BYTES + object_count * PARSED_OBJECT_BYTES)?;
    // The parser scans the text again at each level of nesting.
    let max_depth = container_count.min(64);
    args.budget
        .charge_steps(element_count + text.len() * max_depth / 64)?;

    let Ok(json) = Json::parse(text) else {
        return Ok(None);
    };
    let value = convert_json(&json, args.budget, |number, _| {
        number.parse().map(Value::Float).map_err(|_| INVALID_JSON)
    })?;
    Ok(Some(value))
}

const fn new_base64_engine(alphabet: &Alphabet) -> GeneralPurpose {
    let config = GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true);
    GeneralPurpose::new(alphabet, config)
}

fn encode_base64(args: &CallArguments, engine: &GeneralPurpose) -> FunctionResult {
    args.budget.new_string(engine.encode(args.get_bytes(0)?))
}

/// Like Go, ignores line breaks, which the `base64` command inserts.
fn decode_base64(args: &CallArguments, engine: &GeneralPurpose) -> FunctionResult {
    let mut encoded = args.get_bytes(0)?.to_vec();
    encoded.retain(|byte| !matches!(byte, b'\r' | b'\n'));
    let decoded = engine
        .decode(encoded)
        .map_err(|_| ErrorKind::InvalidOperand("the text is not Base64"))?;
    args.budget.new_string(decoded)
}

fn compute_hex_digest(
    args: &CallArguments,
    algorithm: &'static digest::Algorithm,
) -> FunctionResult {
    args.budget.charge_steps(STEPS_PER_HASH)?;
    let digest = digest::digest(algorithm, args.get_bytes(0)?);
    args.budget.new_string(hex::encode(digest))
}

/// `hmacSHA256Hex MESSAGE KEY`
fn compute_hmac(args: &CallArguments) -> FunctionResult {
    args.budget.charge_steps(4 * STEPS_PER_HASH)?;
    let key = hmac::Key::new(hmac::HMAC_SHA256, args.get_bytes(1)?);
    let tag = hmac::sign(&key, args.get_bytes(0)?);
    args.budget.new_string(hex::encode(tag))
}
