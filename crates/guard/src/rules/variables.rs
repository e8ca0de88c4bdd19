//! Reports variables and references that will not be expanded, and Secret keys that do not exist.

use k8s_openapi::api::core::v1::Container;
use keymount_common::text::format_quoted_list;
use keymount_env::has_reference;
use keymount_plan::inject::references;
use keymount_plan::{AnnotationDialect, PodAnnotations};
use kube::ResourceExt;

use super::checker::{RuleChecker, SecretRead};
use crate::detect::is_secret_name;
use crate::finding::{FindingLocation, Rule, Severity};
use crate::object_index::ObjectKind;
use crate::workload::Workload;

/// A container under check, with the strings of it that may need expansion.
struct ContainerContext<'a> {
    workload: &'a Workload,
    pointer: String,
    container: &'a Container,
    strings: Vec<ExpandableString<'a>>,
}

impl ContainerContext<'_> {
    /// Returns the location of a field. `relative_pointer` is relative to the container.
    fn locate_field(&self, relative_pointer: &str, key: &str) -> FindingLocation {
        FindingLocation::new(
            self.workload.manifest_index,
            format!("{}{relative_pointer}", self.pointer),
            key,
        )
    }

    fn declares_variable(&self, name: &str) -> bool {
        self.container
            .env
            .iter()
            .flatten()
            .any(|variable| variable.name == name)
    }
}

/// The value of an environment variable, or an argument, that contains `$` or `vault:`.
struct ExpandableString<'a> {
    /// The JSON pointer to the string, relative to the container.
    pointer: String,
    /// The name of the variable, or `command` or `args`.
    key: &'a str,
    is_variable: bool,
    text: &'a str,
}

impl ExpandableString<'_> {
    /// Returns whether `expression` may be a part of a password, which a message must not quote.
    fn may_be_password_with(&self, expression: &str) -> bool {
        self.is_variable && is_secret_name(self.key) && self.text != expression
    }
}

impl RuleChecker<'_> {
    /// Checks the environment variables and the commands of each container of `workload`.
    pub(super) fn check_variables(&mut self, workload: &Workload) {
        for (pointer, container) in workload.iter_containers() {
            self.check_variable_types(workload.manifest_index, &pointer);
            let context = ContainerContext {
                workload,
                pointer,
                container,
                strings: list_expandable_strings(container),
            };
            self.check_secret_references(&context);
            self.check_undefined_variables(&context);
            self.check_image_variables(&context);
            self.check_shell_variables(&context);
            self.check_opt_in(&context);
        }
    }

    /// Checks each `secretRef` and `secretKeyRef` that is not optional.
    fn check_secret_references(&mut self, context: &ContainerContext) {
        for (index, source) in context.container.env_from.iter().flatten().enumerate() {
            if let Some(secret) = &source.secret_ref
                && secret.optional != Some(true)
            {
                let location = context.locate_field(&format!("/envFrom/{index}"), &secret.name);
                self.check_secret_reference(location, &secret.name, None);
            }
        }
        for (index, variable) in context.container.env.iter().flatten().enumerate() {
            if let Some(source) = &variable.value_from
                && let Some(secret) = &source.secret_key_ref
                && secret.optional != Some(true)
            {
                let location =
                    context.locate_field(&format!("/env/{index}/valueFrom"), &variable.name);
                self.check_secret_reference(location, &secret.name, Some(&secret.key));
            }
        }
    }

    fn check_secret_reference(
        &mut self,
        location: FindingLocation,
        secret_name: &str,
        key: Option<&str>,
    ) {
        let Some(provider_index) = self.objects.resolve_reference(
            ObjectKind::Secret,
            secret_name,
            location.manifest_index,
        ) else {
            let message = format!(
                "needs the Secret {secret_name}, which these manifests do not provide. Unless it \
                 comes from elsewhere, add it to the secretObjects of a SecretProviderClass"
            );
            self.report_warning(&location, Rule::MissingSecret, message);
            return;
        };
        if let Some(key) = key
            && let Some(known_keys) = self.objects.list_keys(provider_index, secret_name)
            && !known_keys.contains(key)
        {
            let message = format!(
                "needs the key {key:?} of the Secret {secret_name}, whose keys are {}",
                format_quoted_list(known_keys)
            );
            self.report_error(&location, Rule::MissingSecret, message);
        }
        self.secret_reads.push(SecretRead {
            provider_index,
            location,
            secret_name: secret_name.to_owned(),
        });
    }

    /// Reports each `$(NAME)` that kubelet will leave unexpanded.
    fn check_undefined_variables(&mut self, context: &ContainerContext) {
        let ContainerContext {
            workload,
            container,
            strings,
            ..
        } = context;
        if !strings.iter().any(|string| string.text.contains("$(")) {
            return;
        }
        let Ok(scan) =
            references::scan_container(container, &workload.sources, &workload.get_pod_info())
        else {
            return;
        };
        let unknown_source = self.describe_unknown_env_source(context);
        let has_script = has_script(container);

        for name in scan
            .undefined_names
            .iter()
            .filter(|name| !is_service_link(name))
        {
            let expression = format!("$({name})");
            let Some(string) = strings
                .iter()
                .find(|string| string.text.contains(&expression))
            else {
                continue;
            };
            if string.may_be_password_with(&expression) {
                let location = context.locate_field(&string.pointer, string.key);
                let message = "has a $(…) that nothing defines. If that is part of the value, \
                    move the value to Vault";
                self.report_warning(&location, Rule::UndefinedVariable, message);
                continue;
            }
            // In a script, `$(hostname)` is a command substitution.
            let is_word = name
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
            if !is_uppercase_identifier(name) && (has_script || string.is_variable || !is_word) {
                continue;
            }
            // An argument sees every variable, so a declared one must be an absent optional key.
            let is_declared = context.declares_variable(name);
            if is_declared && !string.is_variable {
                continue;
            }

            let (severity, reason) = match &unknown_source {
                Some(source) => (
                    Severity::Warning,
                    &*format!("these manifests do not define it, unless {source} does"),
                ),
                None if !is_declared => (
                    Severity::Error,
                    "nothing in env or envFrom defines it. Define it there",
                ),
                None if string.key == name => (
                    Severity::Error,
                    "a variable cannot refer to itself, or to one of the image. Set it in a script",
                ),
                None => (Severity::Error, "it is defined later in env. Move it up"),
            };
            let location = context.locate_field(&string.pointer, name);
            let message = format!("{expression} is not expanded: {reason}");
            self.findings
                .push(location.create_finding(Rule::UndefinedVariable, severity, message));
        }
    }

    /// Describes the first `envFrom` source whose keys the manifests do not determine.
    fn describe_unknown_env_source(&self, context: &ContainerContext) -> Option<String> {
        for source in context.container.env_from.iter().flatten() {
            let (kind, kind_name, name) = match (&source.config_map_ref, &source.secret_ref) {
                (Some(config_map), _) => (ObjectKind::ConfigMap, "ConfigMap", &config_map.name),
                (None, Some(secret)) => (ObjectKind::Secret, "Secret", &secret.name),
                (None, None) => continue,
            };
            let provider_index =
                self.objects
                    .resolve_reference(kind, name, context.workload.manifest_index);
            if provider_index
                .and_then(|index| self.objects.list_keys(index, name))
                .is_none()
            {
                return Some(format!("the {kind_name} {name}"));
            }
        }
        None
    }

    fn check_image_variables(&mut self, context: &ContainerContext) {
        let image = context.container.image.as_deref().unwrap_or_default();
        if let Some((_, rest)) = image.split_once("${").or(image.split_once("$(")) {
            let name = rest.split(['}', ')', ':']).next().unwrap_or_default();
            let message = "is in an image's name, where nothing expands it. Set the image with \
                Kustomize or Helm";
            self.report_error(
                &context.locate_field("/image", name),
                Rule::UnexpandedVariable,
                message,
            );
        }
    }

    /// Reports each `${NAME}` that no shell will expand.
    fn check_shell_variables(&mut self, context: &ContainerContext) {
        let has_script = has_script(context.container);
        for string in &context.strings {
            if has_script && !string.is_variable {
                continue;
            }
            for name in iter_braced_names(string.text) {
                let expression = format!("${{{name}}}");
                if string.may_be_password_with(&expression) {
                    let location = context.locate_field(&string.pointer, string.key);
                    let message = "has a ${…} that no shell reads. If that is part of the value, \
                        move the value to Vault";
                    self.report_warning(&location, Rule::UnexpandedVariable, message);
                    break;
                }
                // Some programs and some image entrypoints expand the expression themselves.
                let is_certain = !string.is_variable
                    && context.container.command.is_some()
                    && context.declares_variable(name);
                let severity = if is_certain {
                    Severity::Error
                } else {
                    Severity::Warning
                };
                let location = context.locate_field(&string.pointer, name);
                let message = format!(
                    "{expression} is not expanded, because no shell reads it. Kubernetes expands \
                     $({name})"
                );
                self.findings.push(location.create_finding(
                    Rule::UnexpandedVariable,
                    severity,
                    message,
                ));
            }
        }
    }

    /// Reports each `vault:` reference in a pod that does not request injection.
    fn check_opt_in(&mut self, context: &ContainerContext) {
        const MESSAGE: &str = "holds a vault: reference that will not be resolved. Add the \
            annotation keymount.dev/inject: \"true\" to the pod";

        let annotations = PodAnnotations(context.workload.pod.annotations());
        // An invalid opt-in annotation is reported by `check_pod`.
        let may_be_injected = [AnnotationDialect::Keymount, AnnotationDialect::BankVaults]
            .into_iter()
            .any(|dialect| !matches!(annotations.requests_injection(dialect), Ok(false)));
        if may_be_injected {
            return;
        }
        for string in &context.strings {
            if has_reference(string.text) && (string.is_variable || string.text.contains("${")) {
                let location = context.locate_field(&string.pointer, string.key);
                self.report_error(&location, Rule::NotOptedIn, MESSAGE);
            }
        }
        for (name, value) in
            references::iter_sourced_variables(context.container, &context.workload.sources)
        {
            if has_reference(value) {
                self.report_error(&context.locate_field("", &name), Rule::NotOptedIn, MESSAGE);
            }
        }
    }
}

fn list_expandable_strings(container: &Container) -> Vec<ExpandableString<'_>> {
    let is_expandable = |text: &str| text.contains('$') || text.contains("vault:");
    let mut strings = Vec::new();
    for (index, variable) in container.env.iter().flatten().enumerate() {
        if let Some(text) = &variable.value
            && is_expandable(text)
        {
            strings.push(ExpandableString {
                pointer: format!("/env/{index}/value"),
                key: &variable.name,
                is_variable: true,
                text,
            });
        }
    }
    for (field, arguments) in [("command", &container.command), ("args", &container.args)] {
        for (index, text) in arguments.iter().flatten().enumerate() {
            if is_expandable(text) {
                strings.push(ExpandableString {
                    pointer: format!("/{field}/{index}"),
                    key: field,
                    is_variable: false,
                    text,
                });
            }
        }
    }
    strings
}

/// Returns whether the command of `container` passes a script to a shell or another interpreter.
fn has_script(container: &Container) -> bool {
    const SHELLS: &[&str] = &[
        "sh",
        "bash",
        "ash",
        "dash",
        "zsh",
        "ksh",
        "pwsh",
        "powershell",
        "envsubst",
    ];
    const COMMAND_SEPARATORS: &[&str] = &["\n", " && ", " | ", "; "];

    let mut arguments = container.command.iter().chain(&container.args).flatten();
    arguments.any(|argument| {
        let program = argument.rsplit('/').next().unwrap_or_default();
        let is_entrypoint_shell_flag = argument == "-c" && container.command.is_none();
        SHELLS.contains(&program)
            || is_entrypoint_shell_flag
            || argument.starts_with("exec ")
            || COMMAND_SEPARATORS
                .iter()
                .any(|separator| argument.trim().contains(separator))
    })
}

/// Returns whether `name` follows the naming convention of variables, and not that of commands.
fn is_uppercase_identifier(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_uppercase() || first == '_')
        && name
            .bytes()
            .all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b'_')
}

/// Returns whether `name` is one of the variables that kubelet defines for each Service.
fn is_service_link(name: &str) -> bool {
    name.ends_with("_SERVICE_HOST")
        || name.contains("_SERVICE_PORT")
        || (name.contains("_PORT_") && (name.contains("_TCP") || name.contains("_UDP")))
}

/// Iterates over the uppercase names in the `${NAME}` expressions of `text`.
fn iter_braced_names(text: &str) -> impl Iterator<Item = &str> {
    text.split("${")
        .skip(1)
        .filter_map(|rest| rest.split_once('}'))
        .map(|(name, _)| name)
        .filter(|name| is_uppercase_identifier(name))
}
