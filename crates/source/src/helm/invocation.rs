//! The command line of `helm template`. Text values reach Helm on stdin or on a tmpfs, and never
//! on the disk or in an argument.

use std::fs;
use std::path::Path;

use keymount_api::source::{HelmOptions, HelmParameter};
use keymount_common::text;
use serde_json::Value;

use super::{HelmRelease, ValueFile, ValueFileLocation};
use crate::error::{Error, FileError, SpecError};
use crate::files;
use crate::input_files::ByteBudget;
use crate::process::ToolInvocation;
use crate::target::RenderTarget;
use crate::values::ClusterValues;
use crate::yaml;

impl HelmRelease {
    /// Writes the values to `tmpfs_directory`, and returns the command that renders the chart
    /// below `input_directory`.
    pub(crate) fn prepare_invocation(
        &self,
        options: &HelmOptions,
        target: &RenderTarget,
        cluster_values: ClusterValues,
        input_directory: &Path,
        tmpfs_directory: &Path,
        budget: &mut ByteBudget,
    ) -> Result<ToolInvocation, Error> {
        let chart_path = input_directory.join(&self.chart_directory);
        let mut writer = ValueFileWriter {
            directory: tmpfs_directory,
            budget,
            file_count: 0,
        };
        let mut arguments = build_option_flags(options, target);

        // Later flags take precedence: value files, inline values, `valuesFrom`, parameters, and
        // last the file parameters.
        let mut file_parameter_flags = Vec::new();
        for file in &self.value_files {
            let Some(content) =
                file.read_content(&chart_path, options.ignore_missing_value_files)?
            else {
                continue;
            };
            if let Some(name) = &file.parameter {
                validate_parameter_name(name)?;
                file_parameter_flags.push(format!(
                    "--set-file={name}={}",
                    writer.write_file(&content)?
                ));
            } else {
                validate_values(file.path(), &content)?;
                arguments.push(format!("--values={}", writer.write_file(&content)?));
            }
        }
        let stdin = select_inline_values(options, cluster_values.expanded_values)?;
        arguments.push("--values=-".into());
        for document in &cluster_values.documents {
            arguments.push(format!("--values={}", writer.write_file(document)?));
        }
        for (index, parameter) in options.parameters.iter().enumerate() {
            let is_overridden = options.parameters[index + 1..]
                .iter()
                .any(|later| later.name == parameter.name);
            if !is_overridden {
                arguments.extend(build_parameter_flags(parameter, &mut writer)?);
            }
        }
        arguments.extend(file_parameter_flags);

        let release_name = default_if_empty(&options.release_name, &target.name);
        arguments.extend([
            "--".into(),
            release_name.into(),
            chart_path.display().to_string(),
        ]);
        Ok(ToolInvocation {
            tool: "helm",
            arguments,
            stdin,
        })
    }
}

impl ValueFile {
    fn path(&self) -> &str {
        match &self.location {
            ValueFileLocation::Repository { node, .. } => &node.path,
            ValueFileLocation::PackagedChart(path) => path,
        }
    }

    /// Returns `None` for a values file that a packaged chart lacks, if `ignore_missing` is set.
    fn read_content(
        &self,
        chart_path: &Path,
        ignore_missing: bool,
    ) -> Result<Option<Vec<u8>>, Error> {
        match &self.location {
            ValueFileLocation::Repository { tree, node } => tree.read_content(node).map(Some),
            ValueFileLocation::PackagedChart(path) => match fs::read(chart_path.join(path)) {
                Ok(content) => Ok(Some(content)),
                Err(_) if ignore_missing && self.parameter.is_none() => Ok(None),
                Err(_) => Err(Error::in_file(path, FileError::NotFoundInChart)),
            },
        }
    }
}

/// Writes values to numbered files on a tmpfs.
struct ValueFileWriter<'a> {
    directory: &'a Path,
    budget: &'a mut ByteBudget,
    file_count: usize,
}

impl ValueFileWriter<'_> {
    /// Returns the path of the new file.
    fn write_file(&mut self, content: &[u8]) -> Result<String, Error> {
        self.file_count += 1;
        let path = self.directory.join(self.file_count.to_string());
        self.budget.consume_bytes("Helm's values", content.len())?;
        files::write_file(&path, content)?;
        Ok(path.display().to_string())
    }
}

/// Returns the subcommand, and the flags that do not set values.
fn build_option_flags(options: &HelmOptions, target: &RenderTarget) -> Vec<String> {
    let namespace = default_if_empty(
        &options.namespace,
        default_if_empty(&target.namespace, "default"),
    );
    let mut flags = vec!["template".to_owned(), format!("--namespace={namespace}")];
    flags.extend(target.build_capability_flags("--", &options.kube_version, &options.api_versions));
    if !options.skip_crds {
        flags.push("--include-crds".into());
    }
    if options.skip_tests {
        flags.push("--skip-tests".into());
    }
    if options.skip_schema_validation {
        flags.push("--skip-schema-validation".into());
    }
    flags
}

fn default_if_empty<'a>(value: &'a str, default: &'a str) -> &'a str {
    if value.is_empty() { default } else { value }
}

/// Returns `helm.valuesObject` if it is set, and otherwise `helm.values` or its expansion.
fn select_inline_values(
    options: &HelmOptions,
    expanded_values: Option<Vec<u8>>,
) -> Result<Vec<u8>, Error> {
    if !options.values_object.is_empty() {
        return Ok(Value::Object(options.values_object.clone())
            .to_string()
            .into_bytes());
    }
    if let Some(expanded_values) = expanded_values {
        return Ok(expanded_values);
    }
    validate_values("helm.values", options.values.as_bytes())?;
    Ok(options.values.as_bytes().to_vec())
}

/// Helm would also reject these values, but only this error can name `file` without quoting it.
fn validate_values(file: &str, content: &[u8]) -> Result<(), Error> {
    for document in yaml::parse_documents(file, content)? {
        if !document.value.is_object() {
            return Err(Error::at_line(
                file,
                document.line,
                FileError::ValuesNotMapping,
            ));
        }
    }
    Ok(())
}

fn validate_parameter_name(name: &str) -> Result<(), SpecError> {
    let without_escapes = name
        .replace("\\\\", "")
        .replace("\\,", "")
        .replace("\\=", "");
    if name.is_empty() || without_escapes.contains([',', '=']) || without_escapes.ends_with('\\') {
        return Err(SpecError::InvalidHelmParameterName(
            text::truncate_bytes(name, 100).into(),
        ));
    }
    Ok(())
}

/// Returns flags that are equivalent to `--set name=value`. Only numbers, booleans and null appear
/// in them. A string is first set to "", and then replaced through `--set-file`.
fn build_parameter_flags(
    parameter: &HelmParameter,
    writer: &mut ValueFileWriter,
) -> Result<Vec<String>, Error> {
    let name = &parameter.name;
    validate_parameter_name(name)?;
    let list_content = parameter.value.strip_circumfix('{', '}');
    let is_list = list_content.is_some();
    let items = split_parameter_value(list_content.unwrap_or(&parameter.value), is_list);

    let mut inline_items = Vec::new();
    let mut file_flags = Vec::new();
    for (index, item) in items.iter().enumerate() {
        if item.is_empty() || (!parameter.force_string && is_typed_literal(item)) {
            inline_items.push(item.as_str());
            continue;
        }
        inline_items.push("");
        let subscript = if is_list {
            format!("[{index}]")
        } else {
            String::new()
        };
        file_flags.push(format!(
            "--set-file={name}{subscript}={}",
            writer.write_file(item.as_bytes())?
        ));
    }

    let inline_value = inline_items.join(",");
    let set_flag = if is_list {
        format!("--set={name}={{{inline_value}}}")
    } else {
        format!("--set={name}={inline_value}")
    };
    Ok(std::iter::once(set_flag).chain(file_flags).collect())
}

/// Removes backslash escapes, and splits a list at its unescaped commas.
fn split_parameter_value(value: &str, is_list: bool) -> Vec<String> {
    let mut items = Vec::new();
    let mut current_item = String::new();
    let mut characters = value.chars();
    while let Some(character) = characters.next() {
        match character {
            ',' if is_list => items.push(std::mem::take(&mut current_item)),
            '\\' => current_item.extend(characters.next()),
            other => current_item.push(other),
        }
    }
    items.push(current_item);
    items
}

/// Returns whether `--set` parses `item` as an integer, a boolean or null.
fn is_typed_literal(item: &str) -> bool {
    let is_integer = item == "0" || (!item.starts_with('0') && item.parse::<i64>().is_ok());
    is_integer || matches!(item.to_lowercase().as_str(), "true" | "false" | "null")
}
