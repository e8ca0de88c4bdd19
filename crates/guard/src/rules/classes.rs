//! Validates each SecretProviderClass for the pods that mount it, and the Secrets that it syncs.

use std::collections::{BTreeMap, HashMap};

use keymount_api::{ClassSpec, SecretObject};
use keymount_common::text::format_quoted_list;
use keymount_plan::secret_objects::{
    SYNC_ANNOTATION, parse_synced_classes, validate_secret_object,
};
use keymount_plan::{FileMapping, OutputSource, Plan, PlanOutput, PodInfo};

use super::checker::{ClassMount, RuleChecker, SecretRead};
use crate::finding::{FindingLocation, Rule};
use crate::json::join_pointer;
use crate::object_index::{InvalidClassSpec, ObjectKind};

/// The references to one SecretProviderClass, and to the Secrets that it syncs.
#[derive(Default)]
struct ClassUsage {
    mounts: Vec<ClassMount>,
    reads: Vec<SecretRead>,
}

impl RuleChecker<'_> {
    /// Records the classes that a ServiceAccount syncs without a pod.
    pub(super) fn check_service_account(&mut self, index: usize) {
        let manifest = &self.objects.manifests[index];
        if manifest.kind() != "ServiceAccount" || !manifest.is_complete() {
            return;
        }
        for class_name in parse_synced_classes(manifest.get_annotation(SYNC_ANNOTATION)) {
            let pointer = join_pointer("/metadata/annotations", SYNC_ANNOTATION);
            let location = FindingLocation::new(index, pointer, class_name);
            let Some(class_index) =
                self.objects
                    .resolve_reference(ObjectKind::SecretProviderClass, class_name, index)
            else {
                let message = "is a SecretProviderClass to sync, but is not in these manifests";
                self.report_warning(&location, Rule::MissingClass, message);
                continue;
            };
            let pod = PodInfo {
                namespace: manifest.namespace().into(),
                service_account: manifest.name().into(),
                ..PodInfo::default()
            };
            self.class_mounts.push(ClassMount {
                class_index,
                location,
                pod,
                attributes: BTreeMap::new(),
                pod_count: 1,
            });
        }
    }

    /// Checks every SecretProviderClass against the recorded mounts and Secret references.
    pub(super) fn check_classes(&mut self) {
        let mut usage_by_class = HashMap::<_, ClassUsage>::new();
        for mount in std::mem::take(&mut self.class_mounts) {
            usage_by_class
                .entry(mount.class_index)
                .or_default()
                .mounts
                .push(mount);
        }
        for read in std::mem::take(&mut self.secret_reads) {
            usage_by_class
                .entry(read.provider_index)
                .or_default()
                .reads
                .push(read);
        }

        for (index, manifest) in self.objects.manifests.iter().enumerate() {
            if manifest.kind() != "SecretProviderClass" || !manifest.is_complete() {
                continue;
            }
            match self.objects.parse_class_spec(index) {
                Ok(spec) => self.check_class(
                    index,
                    &spec,
                    &usage_by_class.remove(&index).unwrap_or_default(),
                ),
                Err(error) => self.report_invalid_spec(index, &error),
            }
        }
    }

    fn report_invalid_spec(&mut self, index: usize, error: &InvalidClassSpec) {
        let pointer = format!("/spec/{}", error.field.replace('.', "/"));
        let key = error.field.rsplit('.').next().unwrap_or_default();
        let message =
            format!("{error}. A parameter is a string: quote it, or put `|` after its key");
        self.report_error(
            &FindingLocation::new(index, pointer, key),
            Rule::Refused,
            message,
        );
    }

    fn check_class(&mut self, index: usize, spec: &ClassSpec, usage: &ClassUsage) {
        let mut plans = Vec::new();
        for mount in &usage.mounts {
            plans.extend(self.build_plan(index, spec, Some(mount)));
        }
        if usage.mounts.is_empty() {
            plans.extend(self.build_plan(index, spec, None));
        }
        let pod_count: u64 = usage.mounts.iter().map(|mount| mount.pod_count).sum();

        for (position, secret_object) in spec.secret_objects.iter().enumerate() {
            let pointer = format!("/spec/secretObjects/{position}");
            let location = FindingLocation::new(index, pointer, secret_object.secret_name.trim());
            if let Err(error) = validate_secret_object(secret_object) {
                self.report_error(&location, Rule::Refused, error.to_string());
            }
            self.check_synced_files(&location, secret_object, &plans);
            if pod_count > 1 && has_leased_data(secret_object, &plans) {
                let message = "syncs a leased secret for several pods. The Secret has the lease of \
                    only one pod, which is revoked when that pod ends. Read the files, or use \
                    vault: references";
                self.report_warning(&location, Rule::SharedLease, message);
            }
            if pod_count == 0 {
                self.report_unsynced_secret(&location, &usage.reads);
            }
        }
    }

    /// Reports each `objectName` of `secret_object` that none of `plans` produces.
    fn check_synced_files(
        &mut self,
        secret_location: &FindingLocation,
        secret_object: &SecretObject,
        plans: &[Plan],
    ) {
        let Some(first_plan) = plans.first() else {
            return;
        };
        for (position, mapping) in secret_object.data.iter().enumerate() {
            let file_name = mapping.object_name.trim();
            if iter_outputs(plans).any(|output| may_produce_file(output, file_name)) {
                continue;
            }
            let pointer = format!("{}/data/{position}/objectName", secret_location.pointer);
            let location = FindingLocation::new(secret_location.manifest_index, pointer, file_name);
            let known_names =
                format_quoted_list(first_plan.outputs.iter().map(PlanOutput::display_name));
            let message = format!("is not among the class's objects, which are {known_names}");
            self.report_error(&location, Rule::MissingFile, message);
        }
    }

    /// Reports an error for each reader of a Secret that is never synced, or else one warning.
    fn report_unsynced_secret(&mut self, secret_location: &FindingLocation, reads: &[SecretRead]) {
        let class_name = self.objects.manifests[secret_location.manifest_index].name();
        let reason = format!(
            "no pod in these manifests mounts the SecretProviderClass {class_name}. Mount it, or \
             name it in a ServiceAccount's {SYNC_ANNOTATION}"
        );
        let secret_name = &secret_location.key;
        let mut has_reader = false;
        for read in reads.iter().filter(|read| read.secret_name == *secret_name) {
            has_reader = true;
            let message =
                format!("needs the Secret {secret_name}, which will not be created: {reason}");
            self.report_error(&read.location, Rule::UnmountedClass, message);
        }
        if !has_reader {
            let message = format!("will not be created: {reason}");
            self.report_warning(secret_location, Rule::UnmountedClass, message);
        }
    }

    /// Builds the Plan of a class for `mount`, or for a placeholder pod, and reports its problems.
    ///
    /// Returns `None` if the class is rejected, or belongs to an external provider.
    fn build_plan(
        &mut self,
        index: usize,
        spec: &ClassSpec,
        mount: Option<&ClassMount>,
    ) -> Option<Plan> {
        if spec.provider.trim().is_empty() {
            let location = FindingLocation::new(index, "/spec", "provider");
            self.report_error(&location, Rule::Refused, "is required, such as vault");
        }
        if !keymount_plan::is_built_in_provider(spec) {
            return None;
        }
        let (attributes, pod) = match mount {
            Some(mount) => (&mount.attributes, &mount.pod),
            None => (&BTreeMap::new(), &build_placeholder_pod()),
        };
        let mut warnings = Vec::new();
        let result =
            keymount_plan::from_class(spec, attributes, pod, self.vault_config, &mut warnings);

        let location = FindingLocation::new(index, "/spec/parameters", "parameters");
        for warning in warnings {
            self.report_warning(&location, Rule::Doubtful, warning);
        }
        if let Err(error) = &result {
            self.report_plan_error(index, mount, error);
        }
        result.ok()
    }

    /// Reports `error` at `mount` if its volume or pod is the cause, and otherwise at the class.
    fn report_plan_error(
        &mut self,
        index: usize,
        mount: Option<&ClassMount>,
        error: &keymount_plan::Error,
    ) {
        let parameter = error
            .field
            .split(|character: char| !character.is_ascii_alphanumeric())
            .next()
            .unwrap_or_default();
        if let Some(mount) = mount
            && (parameter == "volume"
                || mount.attributes.contains_key(parameter)
                || error.reason.is_placeholder_error())
        {
            let message = format!("class {}: {error}", self.objects.manifests[index].name());
            self.report_error(&mount.location, Rule::Refused, message);
            return;
        }
        let location =
            FindingLocation::new(index, format!("/spec/parameters/{parameter}"), parameter);
        let message = if error.field == parameter {
            error.reason.to_string()
        } else {
            error.to_string()
        };
        self.report_error(&location, Rule::Refused, message);
    }
}

/// Returns a pod for which every `{pod.…}` placeholder can be expanded.
fn build_placeholder_pod() -> PodInfo {
    PodInfo {
        namespace: "any".into(),
        name: Some("any-0".into()),
        service_account: "any".into(),
        host_ip: None,
    }
}

fn iter_outputs(plans: &[Plan]) -> impl Iterator<Item = &PlanOutput> {
    plans.iter().flat_map(|plan| &plan.outputs)
}

/// Returns whether `output` produces the file `file_name`, or could for some Vault response.
fn may_produce_file(output: &PlanOutput, file_name: &str) -> bool {
    match &output.source {
        OutputSource::Response {
            mapping: FileMapping::FilePerKey { .. },
            ..
        } => {
            let Some(directory) = &output.name else {
                return true;
            };
            file_name
                .strip_prefix(directory.as_str())
                .is_some_and(|rest| rest.starts_with('/'))
        }
        OutputSource::Template(template) if template.source().contains("writeToFile") => true,
        _ => output.display_name() == file_name,
    }
}

/// Returns whether `secret_object` syncs a file that is likely to come from a leased secret.
fn has_leased_data(secret_object: &SecretObject, plans: &[Plan]) -> bool {
    let is_synced = |output: &&PlanOutput| {
        secret_object.data.is_empty()
            || secret_object
                .data
                .iter()
                .any(|mapping| may_produce_file(output, mapping.object_name.trim()))
    };
    iter_outputs(plans)
        .filter(is_synced)
        .any(PlanOutput::is_likely_leased)
}
