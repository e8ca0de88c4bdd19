//! Parses the `objects` parameter: a YAML list in which each entry declares one output.

use std::collections::BTreeMap;

use keymount_common::json::Json;
use keymount_common::text;
use keymount_template::{Template, TemplateOptions};
use keymount_vault::{InvalidRequest, VaultRequest};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use crate::error::{ClassError, Error, ErrorReason, FieldContext};
use crate::file_name::FileName;
use crate::model::{
    DEFAULT_FILE_MODE, DocumentFormat, FileMapping, MAX_REQUEST_BYTES, OutputPresence,
    OutputSource, PlanOutput, ValueEncoding,
};
use crate::pod_info::PodInfo;
use crate::warnings::warn_unknown_name;

const MAX_YAML_BYTES: usize = 512 << 10;
const MAX_ENTRY_COUNT: usize = 1024;

const FIELD_NAMES: [&str; 13] = [
    "objectName",
    "secretPath",
    "secretKey",
    "method",
    "secretArgs",
    "filePermission",
    "encoding",
    "format",
    "optional",
    "template",
    "leftDelimiter",
    "rightDelimiter",
    "errorOnMissingKey",
];

/// Scalars are deserialized as their source text, so that `0600` equals `"0600"` and
/// `secretKey: 007` keeps its zeros.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ObjectEntry {
    object_name: Option<String>,
    secret_path: Option<String>,
    secret_key: Option<String>,
    method: Option<String>,
    secret_args: Option<BTreeMap<String, Value>>,
    file_permission: Option<String>,
    encoding: Option<String>,
    format: Option<String>,
    optional: Option<String>,
    template: Option<String>,
    left_delimiter: Option<String>,
    right_delimiter: Option<String>,
    error_on_missing_key: Option<String>,
}

pub(super) fn parse_objects(
    yaml: &str,
    pod: &PodInfo,
    warnings: &mut Vec<String>,
) -> Result<Vec<PlanOutput>, Error> {
    if yaml.len() > MAX_YAML_BYTES {
        return Err(Error::new(
            "objects",
            ClassError::ObjectsTooLarge {
                max_bytes: MAX_YAML_BYTES,
            },
        ));
    }
    let entries: Vec<ObjectEntry> = deserialize_list(yaml)?;
    if !(1..=MAX_ENTRY_COUNT).contains(&entries.len()) {
        return Err(Error::new(
            "objects",
            ClassError::InvalidEntryCount {
                max_count: MAX_ENTRY_COUNT,
            },
        ));
    }
    warn_unknown_fields(yaml, warnings)?;

    let mut outputs = Vec::with_capacity(entries.len());
    let mut request_bytes = 0;
    for (index, entry) in entries.iter().enumerate() {
        let mut warn_file_mode = |warning| {
            warnings.push(format!(
                "{}: {warning}",
                entry.format_field_path(index, "filePermission")
            ));
        };
        let output = entry
            .build_output(&outputs, pod, &mut warn_file_mode)
            .map_err(|error| {
                Error::new(entry.format_field_path(index, &error.field), error.reason)
            })?;
        if let OutputSource::Response { request, .. } = &output.source {
            request_bytes += request.estimate_size_bytes();
        }
        if request_bytes > MAX_REQUEST_BYTES {
            return Err(Error::new(
                "objects",
                ClassError::RequestsTooLarge {
                    max_bytes: MAX_REQUEST_BYTES,
                },
            ));
        }
        outputs.push(output);
    }

    let file_names = outputs
        .iter()
        .filter(|output| !is_directory(&output.source))
        .filter_map(|output| output.name.as_ref());
    if let Some(name) = FileName::find_conflict(file_names) {
        return Err(Error::new(
            "objects",
            ClassError::ConflictingObjectName {
                name: name.to_owned(),
            },
        ));
    }
    Ok(outputs)
}

/// Deserializes a YAML list with bounded resources, and skips its null items.
fn deserialize_list<T: DeserializeOwned>(yaml: &str) -> Result<Vec<T>, Error> {
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        strict_booleans: true,
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_events: 100_000,
            max_depth: 32,
            max_total_scalar_bytes: MAX_REQUEST_BYTES,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: 50_000 },
    };
    let items: Option<Vec<Option<T>>> = serde_saphyr::from_str_with_options(yaml, options)
        .map_err(|error| {
            Error::new(
                "objects",
                ClassError::InvalidYaml {
                    message: error.to_string(),
                },
            )
        })?;
    Ok(items.unwrap_or_default().into_iter().flatten().collect())
}

fn warn_unknown_fields(yaml: &str, warnings: &mut Vec<String>) -> Result<(), Error> {
    let entries: Vec<BTreeMap<String, IgnoredAny>> = deserialize_list(yaml)?;
    for (index, fields) in entries.iter().enumerate() {
        for name in fields
            .keys()
            .filter(|name| !FIELD_NAMES.contains(&name.as_str()))
        {
            warn_unknown_name(
                warnings,
                &format!("objects[{index}] field"),
                name,
                &FIELD_NAMES,
            );
        }
    }
    Ok(())
}

/// Returns the trimmed value of a field, unless it is absent or blank.
fn get_nonblank_value(field: &Option<String>) -> Option<&str> {
    field
        .as_deref()
        .map(str::trim)
        .filter(|value| !value.is_empty())
}

fn parse_bool_field(field: &Option<String>, name: &str) -> Result<bool, Error> {
    match get_nonblank_value(field) {
        Some(value) => text::parse_bool(value)
            .ok_or(ClassError::InvalidBool)
            .in_field(name),
        None => Ok(false),
    }
}

fn is_directory(source: &OutputSource) -> bool {
    matches!(
        source,
        OutputSource::Response {
            mapping: FileMapping::FilePerKey { .. },
            ..
        }
    )
}

impl ObjectEntry {
    /// Formats `objects[index].field (objectName)`.
    fn format_field_path(&self, index: usize, field: &str) -> String {
        match get_nonblank_value(&self.object_name) {
            Some(name) => format!(
                "objects[{index}].{field} ({})",
                text::truncate_bytes(name, 64)
            ),
            None => format!("objects[{index}].{field}"),
        }
    }

    fn build_output(
        &self,
        previous_outputs: &[PlanOutput],
        pod: &PodInfo,
        warn_file_mode: &mut impl FnMut(String),
    ) -> Result<PlanOutput, Error> {
        let source = match &self.template {
            Some(template) => OutputSource::Template(self.parse_template(template)?),
            None => OutputSource::Response {
                request: self.build_request(previous_outputs, pod)?,
                mapping: self.parse_mapping()?,
            },
        };
        let name = match get_nonblank_value(&self.object_name) {
            None | Some(".") if is_directory(&source) => None,
            Some(directory) if is_directory(&source) => Some(directory.trim_end_matches('/')),
            Some(file) => Some(file),
            None => return Err(Error::new("objectName", ClassError::MissingObjectName)),
        };
        let mode = match get_nonblank_value(&self.file_permission) {
            Some(value) => parse_file_mode(value, warn_file_mode),
            None => Ok(DEFAULT_FILE_MODE),
        };
        let name = name.map(FileName::new).transpose().in_field("objectName")?;
        let mode = mode.in_field("filePermission")?;
        let presence = if parse_bool_field(&self.optional, "optional")? {
            OutputPresence::Optional
        } else {
            OutputPresence::Required
        };
        let per_pod = self.secret_path.as_deref().is_some_and(PodInfo::is_per_pod)
            || self.template.as_deref().is_some_and(PodInfo::is_per_pod);
        Ok(PlanOutput {
            name,
            mode,
            source,
            presence,
            per_pod,
        })
    }

    fn parse_template(&self, source: &str) -> Result<Template, Error> {
        for (field, is_set) in [
            (
                "secretPath",
                get_nonblank_value(&self.secret_path).is_some(),
            ),
            ("secretKey", get_nonblank_value(&self.secret_key).is_some()),
            ("secretArgs", self.secret_args.is_some()),
            ("method", get_nonblank_value(&self.method).is_some()),
            ("encoding", get_nonblank_value(&self.encoding).is_some()),
            ("format", get_nonblank_value(&self.format).is_some()),
        ] {
            if is_set {
                return Err(Error::new(field, ClassError::ConflictsWithTemplate));
            }
        }
        let options = TemplateOptions {
            left_delimiter: get_nonblank_value(&self.left_delimiter).map(str::to_owned),
            right_delimiter: get_nonblank_value(&self.right_delimiter).map(str::to_owned),
            error_on_missing_key: parse_bool_field(
                &self.error_on_missing_key,
                "errorOnMissingKey",
            )?,
        };
        Template::parse(source, options).in_field("template")
    }

    fn build_request(
        &self,
        previous_outputs: &[PlanOutput],
        pod: &PodInfo,
    ) -> Result<VaultRequest, Error> {
        let path = get_nonblank_value(&self.secret_path)
            .ok_or(ClassError::MissingSecretPath)
            .in_field("secretPath")?;
        let path = pod.expand_placeholders(path).in_field("secretPath")?;
        let body = match &self.secret_args {
            Some(arguments) => {
                let mut expander = ArgumentExpander {
                    pod,
                    expanded_bytes: 0,
                };
                Some(expander.expand_object(arguments).in_field("secretArgs")?)
            }
            None => None,
        };
        let method = get_nonblank_value(&self.method).unwrap_or_default();
        let mut request =
            VaultRequest::new(method, &path, body.as_ref()).map_err(|error| match error {
                InvalidRequest::UnsupportedMethod => Error::new("method", error),
                _ => Error::new("secretPath", error),
            })?;
        // A class gives a certificate's arguments once, and expects the key from the same response.
        if request.body.is_none() {
            request.body = find_previous_body(previous_outputs, &request).cloned();
        }
        Ok(request)
    }

    fn parse_mapping(&self) -> Result<FileMapping, Error> {
        // The key is not trimmed, because a Vault key can end in a space.
        let key = self.secret_key.clone().filter(|key| !key.trim().is_empty());
        let format = get_nonblank_value(&self.format).map(str::to_ascii_lowercase);
        let mapping = match (format.as_deref(), key) {
            (None, None) => return Ok(FileMapping::WholeResponse),
            (None, Some(key)) => {
                return Ok(FileMapping::Key {
                    key,
                    encoding: self.parse_encoding()?,
                });
            }
            (Some("files"), None) => {
                return Ok(FileMapping::FilePerKey {
                    encoding: self.parse_encoding()?,
                });
            }
            (Some("pem"), Some(key)) => FileMapping::Pem { key },
            (Some("dotenv"), None) => FileMapping::Document(DocumentFormat::Dotenv),
            (Some("json"), None) => FileMapping::Document(DocumentFormat::Json),
            (Some("yaml"), None) => FileMapping::Document(DocumentFormat::Yaml),
            (Some("properties"), None) => FileMapping::Document(DocumentFormat::Properties),
            _ => return Err(Error::new("format", ClassError::InvalidFormat)),
        };
        if self.parse_encoding()? != ValueEncoding::Utf8 {
            return Err(Error::new("encoding", ClassError::InapplicableEncoding));
        }
        Ok(mapping)
    }

    fn parse_encoding(&self) -> Result<ValueEncoding, Error> {
        match get_nonblank_value(&self.encoding)
            .map(str::to_ascii_lowercase)
            .as_deref()
        {
            None | Some("utf-8") => Ok(ValueEncoding::Utf8),
            Some("base64") => Ok(ValueEncoding::Base64),
            Some("hex") => Ok(ValueEncoding::Hex),
            Some(_) => Err(Error::new("encoding", ClassError::InvalidEncoding)),
        }
    }
}

/// Returns the most recent body in `outputs` of a request with the same method, path and query.
fn find_previous_body<'a>(outputs: &'a [PlanOutput], request: &VaultRequest) -> Option<&'a String> {
    outputs
        .iter()
        .rev()
        .find_map(|output| match &output.source {
            OutputSource::Response {
                request: previous, ..
            } if previous.method == request.method
                && previous.path == request.path
                && previous.query == request.query =>
            {
                previous.body.as_ref()
            }
            _ => None,
        })
}

/// Converts `secretArgs` to a request body, expanding the placeholders in its strings.
struct ArgumentExpander<'a> {
    pod: &'a PodInfo,
    expanded_bytes: usize,
}

impl ArgumentExpander<'_> {
    fn expand_object<'v>(
        &mut self,
        fields: impl IntoIterator<Item = (&'v String, &'v Value)>,
    ) -> Result<Json, ErrorReason> {
        let mut expanded = BTreeMap::new();
        for (name, value) in fields {
            expanded.insert(name.clone(), self.expand_value(value)?);
        }
        Ok(Json::Object(expanded))
    }

    fn expand_value(&mut self, value: &Value) -> Result<Json, ErrorReason> {
        Ok(match value {
            Value::Null => Json::Null,
            Value::Bool(value) => Json::Bool(*value),
            Value::Number(number) => Json::Number(number.to_string()),
            Value::String(value) => Json::String(self.expand_string(value)?),
            Value::Array(items) => Json::Array(
                items
                    .iter()
                    .map(|item| self.expand_value(item))
                    .collect::<Result<_, _>>()?,
            ),
            Value::Object(fields) => self.expand_object(fields)?,
        })
    }

    fn expand_string(&mut self, value: &str) -> Result<String, ErrorReason> {
        let expanded = self.pod.expand_placeholders(value)?;
        self.expanded_bytes += expanded.len();
        if self.expanded_bytes > MAX_REQUEST_BYTES {
            return Err(ClassError::ArgumentsTooLarge {
                max_bytes: MAX_REQUEST_BYTES,
            }
            .into());
        }
        Ok(expanded)
    }
}

/// Parses a mode as YAML 1.1 does: octal with a leading zero, and otherwise decimal.
fn parse_file_mode(value: &str, warn: &mut impl FnMut(String)) -> Result<u32, ClassError> {
    let parse_digits = |digits, radix| {
        u32::from_str_radix(digits, radix)
            .ok()
            .filter(|mode| *mode <= 0o777)
    };
    let mode = if let Some(digits) = value.strip_prefix("0x") {
        parse_digits(digits, 16)
    } else if value.starts_with('0') {
        parse_digits(value.trim_prefix("0o"), 8)
    } else if let Some(decimal) = parse_digits(value, 10) {
        if matches!(value, "400" | "440" | "444" | "500") {
            warn(format!(
                "{value} is decimal and gives mode {decimal:04o}; did you mean 0{value}?"
            ));
        }
        Some(decimal)
    } else if let Some(octal) = parse_digits(value, 8) {
        warn(format!(
            "{value} is not a valid decimal mode, so it is read as 0{value}"
        ));
        Some(octal)
    } else {
        None
    };
    match mode {
        Some(0) => Ok(DEFAULT_FILE_MODE),
        Some(mode) => Ok(mode),
        None => Err(ClassError::InvalidMode {
            value: text::truncate_bytes(value, 16).to_owned(),
        }),
    }
}
