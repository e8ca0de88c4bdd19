//! Maps a volume's files to the data of the Secrets in `secretObjects`.

pub(crate) mod error;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use k8s_openapi::ByteString;
use keymount_api::{ClassSpec, MAX_NAME_BYTES, SecretObject, is_valid_name};
use keymount_common::json::Json;
use keymount_common::text;
use pem::{EncodeConfig, LineEnding, Pem};

pub use self::error::SecretObjectError;
use crate::error::{Error, FieldContext};

/// The data of a Secret by key, or the content of files by name.
pub type SecretData = BTreeMap<String, ByteString>;

/// An annotation on a ServiceAccount: the classes whose Secrets are synced without a pod.
pub const SYNC_ANNOTATION: &str = "keymount.dev/mirror";

const TLS_TYPE: &str = "kubernetes.io/tls";
const DOCKER_CONFIG_TYPE: &str = "kubernetes.io/dockerconfigjson";
const DOCKER_CONFIG_KEY: &str = ".dockerconfigjson";

/// Splits the value of [`SYNC_ANNOTATION`] into class names.
pub fn parse_synced_classes(annotation: &str) -> impl Iterator<Item = &str> {
    annotation
        .split(|character: char| character == ',' || character.is_whitespace())
        .filter(|name| !name.is_empty())
}

/// Validates the name and type of `secret`, and returns the type, which defaults to `Opaque`.
pub fn resolve_secret_type(secret: &SecretObject) -> Result<&str, SecretObjectError> {
    if !is_valid_name(secret.secret_name.trim()) {
        return Err(SecretObjectError::InvalidName);
    }
    match secret.r#type.trim() {
        "" => Ok("Opaque"),
        forbidden @ ("kubernetes.io/service-account-token" | "bootstrap.kubernetes.io/token") => {
            Err(SecretObjectError::ForbiddenType(forbidden.to_owned()))
        }
        secret_type => Ok(secret_type),
    }
}

/// Returns whether `key` is valid in the data of a Secret.
pub fn is_valid_key(key: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&key.len())
        && key
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

/// Checks `secret` for the errors that do not depend on the content of the files.
pub fn validate_secret_object(secret: &SecretObject) -> Result<(), SecretObjectError> {
    let mut data = SecretData::new();
    for entry in &secret.data {
        // The placeholder value is a valid Docker config.
        insert_key(&mut data, entry.key.trim().into(), ByteString(b"{}".into()))?;
    }
    match resolve_secret_type(secret)? {
        _ if data.is_empty() => Ok(()),
        TLS_TYPE => require_tls_keys(&data),
        DOCKER_CONFIG_TYPE => build_docker_config(data).map(drop),
        _ => Ok(()),
    }
}

/// Applies [`validate_secret_object`] to each entry of the class's `secretObjects`.
pub fn validate_secret_objects(spec: &ClassSpec) -> Result<(), Error> {
    for (index, secret) in spec.secret_objects.iter().enumerate() {
        validate_secret_object(secret).in_field(format!("secretObjects[{index}]"))?;
    }
    Ok(())
}

/// Returns each key of `secret`, with the name of the file that supplies its value.
pub fn map_keys_to_files<'a>(
    secret: &'a SecretObject,
    files: &'a SecretData,
) -> Vec<(String, &'a str)> {
    if secret.data.is_empty() {
        return files
            .keys()
            .map(|file_name| (file_name.replace('/', "_"), file_name.as_str()))
            .collect();
    }
    secret
        .data
        .iter()
        .map(|entry| (entry.key.trim().to_owned(), entry.object_name.trim()))
        .collect()
}

/// Builds the data of `secret` from `files`.
///
/// `existing_data` supplies the keys whose files were intentionally not rendered. A key whose file
/// is absent and in `optional_files` is omitted.
pub fn build_secret_data(
    secret: &SecretObject,
    files: &SecretData,
    optional_files: &[String],
    existing_data: Option<&SecretData>,
) -> Result<SecretData, SecretObjectError> {
    let mut data = SecretData::new();
    for (key, file_name) in map_keys_to_files(secret, files) {
        match files.get(file_name).or_else(|| existing_data?.get(&key)) {
            Some(value) => insert_key(&mut data, key, value.clone())?,
            None if optional_files.iter().any(|optional| optional == file_name) => {}
            None => {
                return Err(SecretObjectError::MissingFile(
                    text::truncate_bytes(file_name, 64).to_owned(),
                ));
            }
        }
    }
    if secret.data.is_empty()
        && let Some(existing_data) = existing_data
    {
        for (key, value) in existing_data {
            data.entry(key.clone()).or_insert_with(|| value.clone());
        }
    }
    match resolve_secret_type(secret)? {
        TLS_TYPE => split_tls_bundle(data),
        DOCKER_CONFIG_TYPE => build_docker_config(data),
        _ => Ok(data),
    }
}

fn insert_key(
    data: &mut SecretData,
    key: String,
    value: ByteString,
) -> Result<(), SecretObjectError> {
    if !is_valid_key(&key) {
        return Err(SecretObjectError::InvalidKey(
            text::truncate_bytes(&key, 64).to_owned(),
        ));
    }
    match data.entry(key) {
        Entry::Occupied(entry) => Err(SecretObjectError::DuplicateKey(entry.key().clone())),
        Entry::Vacant(entry) => {
            entry.insert(value);
            Ok(())
        }
    }
}

fn require_tls_keys(data: &SecretData) -> Result<(), SecretObjectError> {
    match ["tls.crt", "tls.key"]
        .into_iter()
        .find(|key| !data.contains_key(*key))
    {
        Some(key) => Err(SecretObjectError::MissingTlsKey(key)),
        None => Ok(()),
    }
}

/// Keeps only the PEM blocks that belong in each key, because one file can contain both the
/// certificate chain and the private key.
fn split_tls_bundle(mut data: SecretData) -> Result<SecretData, SecretObjectError> {
    require_tls_keys(&data)?;
    for key in ["tls.crt", "ca.crt"] {
        let Some(value) = data.get_mut(key) else {
            continue;
        };
        let mut certificates = pem::parse_many(&value.0).unwrap_or_default();
        certificates.retain(|block| block.tag() == "CERTIFICATE");
        if certificates.is_empty() {
            return Err(SecretObjectError::MissingPemBlock {
                key,
                block_type: "certificate",
            });
        }
        *value = encode_pem_blocks(&certificates);
    }
    if let Some(value) = data.get_mut("tls.key") {
        let blocks = pem::parse_many(&value.0).unwrap_or_default();
        let Some(private_key) = blocks
            .into_iter()
            .rfind(|block| block.tag().ends_with("PRIVATE KEY"))
        else {
            return Err(SecretObjectError::MissingPemBlock {
                key: "tls.key",
                block_type: "private key",
            });
        };
        *value = encode_pem_blocks(&[private_key]);
    }
    Ok(data)
}

fn encode_pem_blocks(blocks: &[Pem]) -> ByteString {
    let config = EncodeConfig::new().set_line_ending(LineEnding::LF);
    ByteString(
        blocks
            .iter()
            .flat_map(|block| pem::encode_config(block, config).into_bytes())
            .collect(),
    )
}

/// Validates `.dockerconfigjson`, or builds it from the keys `registry`, `username` and `password`.
fn build_docker_config(data: SecretData) -> Result<SecretData, SecretObjectError> {
    if let Some(config) = data.get(DOCKER_CONFIG_KEY) {
        return match Json::parse(&config.0) {
            Ok(Json::Object(_)) => Ok(data),
            _ => Err(SecretObjectError::InvalidDockerConfig),
        };
    }
    let get_text = |key: &str| {
        data.get(key)
            .and_then(|value| str::from_utf8(&value.0).ok())
            .ok_or(SecretObjectError::MissingRegistryCredentials)
    };
    let registry = get_text("registry")?;
    let username = get_text("username")?;
    let password = get_text("password")?;
    let auth = STANDARD.encode(format!("{username}:{password}"));
    let credentials = Json::from([
        ("username", username.into()),
        ("password", password.into()),
        ("auth", auth.as_str().into()),
    ]);
    let config = Json::from([("auths", Json::from([(registry.trim(), credentials)]))]);
    Ok(SecretData::from([(
        DOCKER_CONFIG_KEY.to_owned(),
        ByteString(config.encode().into()),
    )]))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the Secret's data as `key=value` strings.
    fn build_entries(
        secret_yaml: &str,
        files: &[(&str, &str)],
    ) -> Result<Vec<String>, SecretObjectError> {
        let files = files
            .iter()
            .map(|(name, content)| (name.to_string(), ByteString(content.as_bytes().into())))
            .collect();
        let secret = serde_saphyr::from_str(secret_yaml).unwrap();
        let data = build_secret_data(&secret, &files, &[], None)?;
        Ok(data
            .iter()
            .map(|(key, value)| format!("{key}={}", str::from_utf8(&value.0).unwrap()))
            .collect())
    }

    #[test]
    fn tls_bundle_is_split_into_chain_and_key() {
        let key_pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap();
        let certificate = rcgen::CertificateParams::default()
            .self_signed(&key_pair)
            .unwrap()
            .pem();
        let private_key = key_pair.serialize_pem();
        let bundle = format!("{certificate}{private_key}{certificate}").replace('\n', "\r\n");
        let secret = "{secretName: s, type: kubernetes.io/tls, \
                      data: [{objectName: b, key: tls.crt}, {objectName: b, key: tls.key}]}";
        assert_eq!(
            build_entries(secret, &[("b", &bundle)]).unwrap(),
            [
                format!("tls.crt={certificate}{certificate}"),
                format!("tls.key={private_key}")
            ]
        );
        let error = build_entries(secret, &[("b", &certificate)]).unwrap_err();
        assert!(error.to_string().contains("no PEM private key"));
    }

    #[test]
    fn registry_credentials_become_docker_config() {
        let files = [
            ("registry", "r.test\n"),
            ("username", "u"),
            ("password", "p\""),
        ];
        assert_eq!(
            build_entries(
                "{secretName: s, type: kubernetes.io/dockerconfigjson}",
                &files
            )
            .unwrap(),
            [
                r#".dockerconfigjson={"auths":{"r.test":{"auth":"dTpwIg==","password":"p\"","username":"u"}}}"#
            ]
        );
    }

    #[test]
    fn duplicate_key_is_rejected() {
        let entries = build_entries("{secretName: s}", &[("a/b", "1"), ("c", "2")]).unwrap();
        assert_eq!(entries, ["a_b=1", "c=2"]);
        let error = build_entries("{secretName: s}", &[("a/b", "1"), ("a_b", "2")]).unwrap_err();
        assert!(error.to_string().contains("twice"));
    }
}
