//! Checks that the webhook injected what the pod requests.

use k8s_openapi::api::core::v1::Pod;
use keymount_api::DEFAULT_DRIVER_NAME;
use keymount_common::text;
use keymount_plan::inject::{self, InjectionRequest, InstalledInjectors, PodMutation};
use keymount_plan::{AnnotationDialect, VaultConfig};
use kube::ResourceExt;

use super::check::CheckKind::Injector;
use super::check::{CheckResult, split_advice};

/// Returns `None` for a pod that declares its own volumes and needs no injector.
pub(super) fn check_injection(pod: &Pod, has_keymount_volumes: bool) -> Option<CheckResult> {
    let volumes = pod.spec.as_ref()?.volumes.iter().flatten();
    let injected_volumes: Vec<_> = volumes
        .filter(|volume| inject::is_injected_volume(volume))
        .map(|volume| volume.name.as_str())
        .collect();
    if injected_volumes.is_empty()
        && let Some(container) = inject::find_legacy_injector_container(pod)
    {
        let reason = format!(
            "another injector added the container {container}. `keymount migrate` explains how \
             to migrate"
        );
        return Some(CheckResult::new_unchecked(Injector, reason));
    }
    if let Some(warning) = inject::check_unresolved_references(pod, InstalledInjectors::default()) {
        let (problem, fix) = split_advice(&warning).unwrap_or((&warning, ""));
        return Some(CheckResult::new_failed(
            Injector,
            problem,
            format!("{fix} to the pod's template"),
        ));
    }
    if !injected_volumes.is_empty() {
        return Some(CheckResult::new_passed(
            Injector,
            format!("added {}", injected_volumes.join(", ")),
        ));
    }
    match would_inject_volumes(pod) {
        Ok(true) => Some(CheckResult::new_failed(
            Injector,
            "the pod opts in, but was created without passing the webhook",
            "Check that the chart values controller.enabled and injector.enabled are true, and \
             that the pod is not labelled app.kubernetes.io/name=keymount. Then replace the pod",
        )),
        Err(error) => Some(CheckResult::new_failed(
            Injector,
            format!("the pod never passed the webhook, which would reject it: {error}"),
            "Correct that, and replace the pod",
        )),
        Ok(false) if has_keymount_volumes => None,
        Ok(false) => Some(report_no_secrets(pod)),
    }
}

fn report_no_secrets(pod: &Pod) -> CheckResult {
    let is_injector_annotation = |key: &&str| {
        AnnotationDialect::ALL
            .iter()
            .any(|dialect| dialect.strip_prefix(key).is_some())
    };
    let annotations = text::format_quoted_list(
        pod.annotations()
            .keys()
            .map(String::as_str)
            .filter(is_injector_annotation),
    );
    CheckResult::new_failed(
        Injector,
        format!("the pod requests no secrets. Its annotations for an injector: {annotations}"),
        "Mount a SecretProviderClass, or annotate the pod's template, not its workload, with \
         keymount.dev/inject: \"true\" and give it a vault: reference",
    )
}

/// Simulates the webhook. It does not read the pod's ConfigMaps and Secrets, and treats them as
/// empty.
fn would_inject_volumes(pod: &Pod) -> Result<bool, keymount_plan::Error> {
    let request = InjectionRequest::from_pod(
        pod,
        DEFAULT_DRIVER_NAME,
        InstalledInjectors::default(),
        true,
    )?;
    let empty_sources = request
        .list_required_sources(pod)?
        .into_iter()
        .map(|source| (source, Default::default()))
        .collect();
    let config = VaultConfig::default().or_unrestricted();
    match PodMutation::from_request(
        pod,
        &request,
        &empty_sources,
        DEFAULT_DRIVER_NAME,
        &config,
        &mut Vec::new(),
    ) {
        Ok(mutation) => Ok(!mutation.added_volumes.is_empty()),
        // A template file is missing only because its source is empty here.
        Err(error) if error.field.contains("template-file") => Ok(true),
        Err(error) => Err(error),
    }
}
