//! Successful Vault responses, parsed leniently and stored compactly.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use keymount_common::json::{self, Json};
use serde::{Deserialize, Serialize};

use crate::VaultError;

/// Vault's largest TTLs are years. Longer durations could overflow time arithmetic.
const MAX_SECONDS: u64 = 100 * 365 * 86_400;

/// The prefixes of the non-JSON bodies that are accepted: PEM blocks and SSH public keys.
const RAW_BODY_PREFIXES: [&str; 3] = ["-----BEGIN ", "ssh-", "ecdsa-"];

/// A successful response, cheap to clone.
#[derive(Clone, Debug, Default)]
pub struct VaultResponse(
    /// An object is Vault's response envelope, a string is a raw PEM body, and null is an empty
    /// body.
    pub Arc<Json>,
);

/// A response stored as JSON text, in one allocation with a tenth of the memory of the parsed tree.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SerializedResponse(Arc<str>);

impl SerializedResponse {
    /// Parses the stored text.
    pub fn to_response(&self) -> VaultResponse {
        VaultResponse(Json::parse(self.0.as_bytes()).unwrap_or_default().into())
    }

    /// Returns the length of the stored text.
    pub fn size_bytes(&self) -> usize {
        self.0.len()
    }

    /// Returns whether both responses contain the same secret.
    pub fn has_same_data(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.to_response().has_same_data(&other.to_response())
    }
}

impl VaultResponse {
    /// Parses the body of a 2xx response. `is_json` is whether its `Content-Type` is JSON.
    pub(crate) fn parse(body: &[u8], is_json: bool) -> Result<Self, VaultError> {
        let value = match Json::parse(body) {
            Ok(object @ Json::Object(_)) if is_envelope(&object) => object,
            // Endpoints such as `.well-known` return no envelope, and Vault's Go client adds one.
            Ok(object @ Json::Object(_)) => Json::from([("data", object)]),
            _ if body.is_empty() => Json::Null,
            _ => match str::from_utf8(body) {
                Ok(text) if !is_json && is_key_material(text) => text.into(),
                // Any other body, such as a proxy's login page, must not be taken for a secret.
                _ => return Err(VaultError::MalformedResponse),
            },
        };
        Ok(Self(Arc::new(value)))
    }

    /// Encodes the response for storage.
    pub fn to_serialized(&self) -> SerializedResponse {
        SerializedResponse(self.0.encode().into())
    }

    /// Returns the envelope's `data` field, or null.
    pub fn data(&self) -> &Json {
        self.0.get("data")
    }

    /// Returns the secret's values by key: `data.data` if that is an object, as in KV v2, or else
    /// `data`.
    pub fn secret_values(&self) -> Option<&BTreeMap<String, Json>> {
        self.data()
            .get("data")
            .as_object()
            .or(self.data().as_object())
    }

    /// Returns the keys of a KV v2 `subkeys` response, whose values are null.
    pub fn subkeys(&self) -> Option<&BTreeMap<String, Json>> {
        self.data().get("subkeys").as_object()
    }

    /// Returns the body if it is a PEM block or an SSH key instead of JSON.
    pub fn raw_body(&self) -> Option<&str> {
        self.0.as_str()
    }

    /// Returns the version of a KV v2 secret.
    pub fn kv_version(&self) -> Option<u64> {
        self.data().get("metadata").get("version").as_u64()
    }

    /// Returns the lease ID, if the response has a lease.
    pub fn lease_id(&self) -> Option<&str> {
        self.0.get("lease_id").as_str().filter(|id| !id.is_empty())
    }

    /// Compares the secrets, ignoring the request ID and a static role's `ttl`, which change at
    /// every read.
    fn has_same_data(&self, other: &Self) -> bool {
        match (self.data().as_object(), other.data().as_object()) {
            (Some(left), Some(right)) if self.parse_rotation_ttl().is_some() => {
                let is_stable = |(key, _): &(&String, &Json)| *key != "ttl";
                left.iter()
                    .filter(is_stable)
                    .eq(right.iter().filter(is_stable))
            }
            (left, right) => left == right && self.raw_body() == other.raw_body(),
        }
    }

    /// Returns the time until Vault rotates the password, if the response is for a static role.
    pub fn parse_rotation_ttl(&self) -> Option<Duration> {
        self.data().get("last_vault_rotation").as_str()?;
        parse_seconds(self.data().get("ttl"))
    }

    /// Encodes the whole response as Vault's Go client does, with the same fields in the same
    /// order.
    pub fn encode_json(&self) -> String {
        let empty_string = Json::from("");
        let defaults = [
            ("request_id", &empty_string),
            ("lease_id", &empty_string),
            ("lease_duration", &Json::Number("0".into())),
            ("renewable", &Json::Bool(false)),
            ("data", &Json::Null),
            ("warnings", &Json::Null),
        ];
        let required_fields = defaults.map(|(name, default)| match self.0.get(name) {
            Json::Null => (name, default),
            value => (name, value),
        });
        let optional_fields = ["auth", "wrap_info", "mount_type"]
            .into_iter()
            .map(|name| (name, self.0.get(name)))
            .filter(|(_, value)| !value.is_null() && **value != empty_string);
        let mut output = String::new();
        json::encode_fields(
            required_fields.into_iter().chain(optional_fields),
            &mut output,
        );
        output
    }
}

fn is_envelope(object: &Json) -> bool {
    ["request_id", "data", "auth"]
        .iter()
        .any(|field| !object.get(field).is_null())
}

fn is_key_material(text: &str) -> bool {
    RAW_BODY_PREFIXES
        .iter()
        .any(|prefix| text.starts_with(prefix))
}

/// Reads a number of seconds, capped at 100 years.
pub fn parse_seconds(value: &Json) -> Option<Duration> {
    value
        .as_u64()
        .map(|seconds| Duration::from_secs(seconds.min(MAX_SECONDS)))
}
