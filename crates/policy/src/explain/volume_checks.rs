//! Reads the objects that a volume refers to, and builds its Plan as the node would.

use std::collections::BTreeMap;

use futures::join;
use k8s_openapi::api::core::v1::{CSIVolumeSource, PodSpec};
use k8s_openapi::api::storage::v1::CSIDriver;
use keymount_api::{
    CLASS_ATTRIBUTE, DEFAULT_DRIVER_NAME, PodRef, PodStatus, SecretProviderClass, VolumeReport,
};
use keymount_common::text;
use keymount_plan::injected_volume::{VOLUME_ATTRIBUTE, VolumeKind, parse_volume_kind};
use keymount_plan::secret_objects::validate_secret_objects;
use keymount_plan::{Plan, PodInfo, VaultConfig, inject, is_built_in_provider};
use kube::{Api, Client};

use super::check::CheckKind::Class;
use super::check::{CheckResult, split_advice};
use super::driver_checks::DriverInstallations;
use super::lookup::{LookupResult, get_object};

const MAX_PROVIDER_NAME_BYTES: usize = 64;

/// A keymount volume as the pod's spec declares it.
pub(super) struct DeclaredVolume<'a> {
    name: &'a str,
    csi: &'a CSIVolumeSource,
    /// Kubelet skips a volume that no container mounts.
    has_volume_mount: bool,
}

/// A declared volume, with the objects that it refers to.
pub(super) struct VolumeInputs<'a> {
    volume: DeclaredVolume<'a>,
    class_name: Option<String>,
    class: LookupResult<Option<SecretProviderClass>>,
    csi_driver: LookupResult<Option<CSIDriver>>,
    report: Option<VolumeReport>,
}

/// A volume after the checks that need only Kubernetes.
pub(super) struct ObservedVolume {
    pub(super) name: String,
    pub(super) class_name: Option<String>,
    /// The admin's settings, if the user can read them.
    pub(super) config: Option<VaultConfig>,
    /// The audiences for which kubelet requests tokens, if the user can read them.
    pub(super) token_audiences: Option<Vec<String>>,
    /// `None` if the volume is invalid, or its class cannot be read.
    pub(super) plan: Option<Plan>,
    /// The node's report, if it has mounted the volume.
    pub(super) report: Option<VolumeReport>,
    pub(super) checks: Vec<CheckResult>,
}

/// The result of the class check, and the Plan if there is one.
struct ClassOutcome {
    check: CheckResult,
    plan: Option<Plan>,
}

/// Returns the CSI volumes that name keymount's driver, a class, or an injected volume.
pub(super) fn list_keymount_volumes(spec: &PodSpec) -> Vec<DeclaredVolume<'_>> {
    let mut volumes = Vec::new();
    for volume in spec.volumes.iter().flatten() {
        let Some(csi) = &volume.csi else { continue };
        let has_keymount_attribute = csi.volume_attributes.as_ref().is_some_and(|attributes| {
            attributes.contains_key(CLASS_ATTRIBUTE) || attributes.contains_key(VOLUME_ATTRIBUTE)
        });
        if csi.driver == DEFAULT_DRIVER_NAME || has_keymount_attribute {
            let has_volume_mount = inject::iter_containers(spec)
                .flat_map(|entry| entry.container.volume_mounts.iter().flatten())
                .any(|mount| mount.name == volume.name);
            volumes.push(DeclaredVolume {
                name: &volume.name,
                csi,
                has_volume_mount,
            });
        }
    }
    volumes
}

impl<'a> VolumeInputs<'a> {
    pub(super) async fn from_cluster(
        kube: &Client,
        pod: &PodRef,
        volume: DeclaredVolume<'a>,
    ) -> Self {
        let class_name = volume
            .csi
            .volume_attributes
            .as_ref()
            .and_then(|attributes| attributes.get(CLASS_ATTRIBUTE))
            .map(|name| name.trim().to_owned());
        let status_name = match &class_name {
            Some(class_name) => PodStatus::format_name(pod, class_name),
            None => PodStatus::format_name(pod, &format!("injected.{}", volume.name)),
        };
        let (class, csi_driver, status) = join!(
            get_object(
                Api::namespaced(kube.clone(), &pod.namespace),
                class_name.as_deref().unwrap_or_default()
            ),
            get_object(Api::all(kube.clone()), &volume.csi.driver),
            get_object(
                Api::<PodStatus>::namespaced(kube.clone(), &pod.namespace),
                &status_name
            ),
        );
        // The status may belong to an earlier StatefulSet pod with the same name.
        let report = status
            .ok()
            .flatten()
            .map(|status| status.to_report())
            .filter(|report| report.pod.uid == pod.uid);
        Self {
            volume,
            class_name,
            class,
            csi_driver,
            report,
        }
    }

    /// Runs the driver and class checks. It returns `None` for the `keymount-env` volume, which has
    /// no secret.
    pub(super) fn into_observed(
        self,
        installations: &DriverInstallations,
        pod: &PodInfo,
    ) -> Option<ObservedVolume> {
        let driver = &self.volume.csi.driver;
        let config = installations.find_vault_config(driver);
        let effective_config = config
            .clone()
            .unwrap_or_else(|| VaultConfig::default().or_unrestricted());
        let ClassOutcome { check, plan } = self.check_class(pod, &effective_config)?;
        let token_audiences = match &self.csi_driver {
            Ok(Some(csi_driver)) => Some(
                csi_driver
                    .spec
                    .token_requests
                    .iter()
                    .flatten()
                    .map(|request| request.audience.clone())
                    .collect(),
            ),
            _ => None,
        };
        Some(ObservedVolume {
            name: self.volume.name.into(),
            checks: vec![installations.check_driver(driver, &self.csi_driver), check],
            class_name: self.class_name,
            config,
            token_audiences,
            plan,
            report: self.report,
        })
    }

    fn check_class(&self, pod: &PodInfo, config: &VaultConfig) -> Option<ClassOutcome> {
        let DeclaredVolume {
            name,
            csi,
            has_volume_mount,
        } = self.volume;
        let attributes = csi.volume_attributes.clone().unwrap_or_default();
        let outcome = match parse_volume_kind(&attributes, csi.read_only == Some(true)) {
            Ok(VolumeKind::Wrapper) => return None,
            Err(error) => ClassOutcome::without_plan(CheckResult::new_failed(
                Class,
                format!("volume {name}: {error}"),
                "Correct it, and replace the pod",
            )),
            Ok(_) if !has_volume_mount => ClassOutcome::without_plan(CheckResult::new_failed(
                Class,
                format!("no container mounts the volume {name}"),
                "Add it to a container's volumeMounts",
            )),
            Ok(VolumeKind::Injected) => {
                let mut warnings = Vec::new();
                let result =
                    keymount_plan::from_injected(&attributes, None, pod, config, &mut warnings);
                ClassOutcome::from_plan_result(result, &format!("volume {name}"), &warnings, config)
            }
            Ok(_) => self.plan_class(attributes, pod, config),
        };
        Some(outcome)
    }

    fn plan_class(
        &self,
        mut attributes: BTreeMap<String, String>,
        pod: &PodInfo,
        config: &VaultConfig,
    ) -> ClassOutcome {
        let class_name = self.class_name.as_deref().unwrap_or_default();
        let spec = match &self.class {
            Ok(Some(class)) => &class.spec,
            Ok(None) => {
                return ClassOutcome::without_plan(CheckResult::new_failed(
                    Class,
                    format!(
                        "there is no SecretProviderClass {class_name:?} in {}",
                        pod.namespace
                    ),
                    "Create it in the pod's namespace, or correct its name in the pod",
                ));
            }
            Err(error) => {
                return ClassOutcome::without_plan(CheckResult::new_unchecked(Class, error));
            }
        };
        if !is_built_in_provider(spec) {
            let provider = text::truncate_bytes(&spec.provider, MAX_PROVIDER_NAME_BYTES);
            let reason =
                format!("class {class_name} is for the provider {provider:?}, not for Vault");
            return ClassOutcome::without_plan(CheckResult::new_unchecked(Class, reason));
        }
        attributes.remove(CLASS_ATTRIBUTE);
        let mut warnings = Vec::new();
        let result = keymount_plan::from_class(spec, &attributes, pod, config, &mut warnings)
            .and_then(|plan| validate_secret_objects(spec).map(|()| plan));
        ClassOutcome::from_plan_result(result, &format!("class {class_name}"), &warnings, config)
    }
}

impl ClassOutcome {
    fn without_plan(check: CheckResult) -> Self {
        Self { check, plan: None }
    }

    /// `subject` names the class or the volume in messages.
    fn from_plan_result(
        result: Result<Plan, keymount_plan::Error>,
        subject: &str,
        warnings: &[String],
        config: &VaultConfig,
    ) -> Self {
        let warnings: String = warnings
            .iter()
            .map(|warning| format!(". Also, {warning}"))
            .collect();
        let check = match &result {
            Ok(_) if config.is_unrestricted => CheckResult::new_unchecked(
                Class,
                format!(
                    "{subject} is valid, but the admin's settings are not visible to you{warnings}"
                ),
            ),
            Ok(_) => CheckResult::new_passed(Class, format!("{subject} is valid{warnings}")),
            Err(error) => {
                let message = format!("{subject}: {error}{warnings}");
                let default_fix = format!("Correct {} in {subject}", error.field);
                let (problem, fix) = split_advice(&message).unwrap_or((&message, &default_fix));
                CheckResult::new_failed(Class, problem, fix)
            }
        };
        Self {
            check,
            plan: result.ok(),
        }
    }
}
