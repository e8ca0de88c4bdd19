//! Maps a response, or the output of a template, to files.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
use keymount_common::json::Json;
use keymount_common::text;
use keymount_plan::{
    FileMapping, FileName, PlanOutput, SecretFile, ValueEncoding, VolumeLayout, agent,
};
use keymount_template::RenderedOutput;
use keymount_vault::{VaultRequest, VaultResponse};

use super::document;
use crate::content_error::{ContentError, ResponseError};
use crate::error::Error;

/// Matches Go's standard decoder, which requires padding and ignores trailing bits.
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true),
);

/// The length to which error messages truncate a key.
pub(super) const MAX_QUOTED_KEY_BYTES: usize = 64;

/// Returns the files that `mapping` makes from the `response` to `request`.
pub(super) fn map_response(
    output: &PlanOutput,
    request: &VaultRequest,
    mapping: &FileMapping,
    response: &VaultResponse,
) -> Result<Vec<SecretFile>, Error> {
    let add_path = |error: ResponseError| Error::from(error.with_path(&request.path));
    let content = match mapping {
        FileMapping::WholeResponse => match response.raw_body() {
            Some(body) => body.into(),
            None => {
                // A response without data is an error, although the whole envelope is written.
                get_values(request, response)?;
                response.encode_json().into_bytes()
            }
        },
        FileMapping::Key { key, encoding } => {
            decode_value(key, get_value(request, response, key)?, *encoding).map_err(add_path)?
        }
        FileMapping::Pem { key } => join_pem_blocks(key, get_value(request, response, key)?)
            .map_err(add_path)?
            .into_bytes(),
        FileMapping::Document(format) => {
            document::format_document(*format, get_values(request, response)?)
                .map_err(add_path)?
                .into_bytes()
        }
        FileMapping::FilePerKey { encoding } => {
            return map_keys_to_files(output, get_values(request, response)?, *encoding)
                .map_err(add_path);
        }
    };
    Ok(create_output_file(output, content))
}

/// Returns the template's own file, followed by those that it wrote with `writeToFile`.
pub(super) fn map_template_output(
    output: &PlanOutput,
    layout: &VolumeLayout,
    rendered: RenderedOutput,
) -> Result<Vec<SecretFile>, ContentError> {
    let mount_path = match layout {
        VolumeLayout::Writable { mount_path, .. } => mount_path,
        VolumeLayout::Atomic | VolumeLayout::Variables => agent::DEFAULT_MOUNT_PATH,
    };
    let mut files = create_output_file(output, rendered.content);
    for written in rendered.written_files {
        let relative_path = written
            .path
            .strip_prefix(mount_path)
            .and_then(|suffix| suffix.strip_prefix('/'))
            .unwrap_or(&written.path);
        let name = FileName::new(relative_path).map_err(|cause| ContentError::WrittenFilePath {
            mount_path: mount_path.to_owned(),
            cause,
        })?;
        let mode = written.mode.map_or(output.mode, |mode| mode & 0o777);
        files.push(SecretFile {
            user: parse_owner_id(&written.user)?,
            group: parse_owner_id(&written.group)?,
            ..SecretFile::new(name, mode, written.content)
        });
    }
    Ok(files)
}

/// Returns the one file that `output` names, or no file if it has no name.
pub(super) fn create_output_file(output: &PlanOutput, content: Vec<u8>) -> Vec<SecretFile> {
    match &output.name {
        Some(name) => vec![SecretFile::new(name.clone(), output.mode, content)],
        None => Vec::new(),
    }
}

/// Returns the keys and values of `response`.
pub(super) fn get_values<'a>(
    request: &VaultRequest,
    response: &'a VaultResponse,
) -> Result<&'a BTreeMap<String, Json>, ContentError> {
    match response.secret_values() {
        Some(values) => Ok(values),
        None if response.raw_body().is_some() => {
            Err(ResponseError::RawBody.with_path(&request.path))
        }
        None => Err(ResponseError::NoData.with_path(&request.path)),
    }
}

/// Returns the value of `key`, or else of `key` without surrounding whitespace.
pub(super) fn get_value<'a>(
    request: &VaultRequest,
    response: &'a VaultResponse,
    key: &str,
) -> Result<&'a Json, Error> {
    let values = get_values(request, response)?;
    let value = values.get(key).or_else(|| values.get(key.trim()));
    value.ok_or_else(|| Error::MissingKey {
        path: request.path.clone(),
        key: text::truncate_bytes(key, MAX_QUOTED_KEY_BYTES).to_owned(),
        existing_keys: text::format_quoted_list(values.keys().map(String::as_str)),
    })
}

fn map_keys_to_files(
    output: &PlanOutput,
    values: &BTreeMap<String, Json>,
    encoding: ValueEncoding,
) -> Result<Vec<SecretFile>, ResponseError> {
    let mut files = Vec::with_capacity(values.len());
    for (key, value) in values {
        let mut name = FileName::new(key).map_err(ResponseError::InvalidFileName)?;
        if let Some(directory) = &output.name {
            let path = format!("{}/{key}", directory.as_str());
            name = FileName::new(&path).map_err(ResponseError::InvalidFileName)?;
        }
        files.push(SecretFile::new(
            name,
            output.mode,
            decode_value(key, value, encoding)?,
        ));
    }
    Ok(files)
}

fn decode_value(
    key: &str,
    value: &Json,
    encoding: ValueEncoding,
) -> Result<Vec<u8>, ResponseError> {
    let text = document::format_value(value);
    let build_error = |encoding| ResponseError::InvalidEncoding {
        key: key.to_owned(),
        encoding,
    };
    match encoding {
        ValueEncoding::Utf8 => Ok(text.into_bytes()),
        ValueEncoding::Base64 => BASE64
            .decode(text.replace(['\r', '\n'], ""))
            .map_err(|_| build_error("base64")),
        ValueEncoding::Hex => hex::decode(text).map_err(|_| build_error("hex")),
    }
}

/// Concatenates a `value` that is one PEM string or a list of them.
fn join_pem_blocks(key: &str, value: &Json) -> Result<String, ResponseError> {
    let blocks: Vec<_> = value
        .as_str()
        .into_iter()
        .chain(value.iter_strings())
        .map(str::trim)
        .collect();
    if blocks.is_empty() || !blocks.iter().all(|block| block.starts_with("-----BEGIN ")) {
        return Err(ResponseError::InvalidPem {
            key: key.to_owned(),
        });
    }
    Ok(blocks.join("\n") + "\n")
}

/// Parses a user or group argument of `writeToFile`. `None` selects the volume's default owner.
fn parse_owner_id(name: &str) -> Result<Option<u32>, ContentError> {
    match name {
        "" | "vault" => Ok(None),
        "root" => Ok(Some(0)),
        id => id
            .parse()
            .map(Some)
            .map_err(|_| ContentError::WrittenFileOwner),
    }
}
