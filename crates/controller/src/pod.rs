//! Predicates on Pods that several reconcilers share.

use k8s_openapi::api::core::v1::Pod;

/// Returns whether `pod` is being deleted or has reached a terminal phase.
pub(crate) fn is_terminated(pod: &Pod) -> bool {
    let phase = pod
        .status
        .as_ref()
        .and_then(|status| status.phase.as_deref());
    pod.metadata.deletion_timestamp.is_some() || matches!(phase, Some("Succeeded" | "Failed"))
}

/// Returns whether `pod` has `uid`, which distinguishes it from a later pod with the same name.
pub(crate) fn has_uid(pod: &Pod, uid: &str) -> bool {
    pod.metadata.uid.as_deref() == Some(uid)
}
