//! Builds the Plans of a workload's replicas, and collects their requests.

use std::ops::Range;
use std::sync::Arc;

use keymount_plan::{Plan, PodInfo};

use super::model::{
    AccessRequirement, AccessRequirements, UnresolvedKind, UnresolvedRequirement, WorkloadRef,
};
use super::plan_requests::PlanRequests;

/// The limit for a StatefulSet whose replicas request different paths.
const MAX_REPLICAS: u64 = 5000;

/// The pods of one pod template.
pub(super) struct PodSet {
    pub(super) workload: Arc<WorkloadRef>,
    pub(super) manifest_index: usize,
    pub(super) first_pod: PodInfo,
    /// The ordinals of a StatefulSet's other pods.
    pub(super) other_ordinals: Range<u64>,
}

/// The SecretProviderClass from which a Plan is built.
#[derive(Clone, Copy)]
pub(super) struct ClassRef<'a> {
    pub(super) name: &'a str,
    pub(super) manifest_index: usize,
}

impl PodSet {
    /// Builds a Plan for the first pod, and for every other pod if the Plan depends on the pod's
    /// name.
    pub(super) fn add_requirements(
        &self,
        requirements: &mut AccessRequirements,
        class: Option<ClassRef>,
        build_plan: impl Fn(&PodInfo) -> Result<Plan, keymount_plan::Error>,
    ) {
        let workload = &self.workload;
        if workload.namespace.is_empty() {
            let message = "has no namespace. Give it one, or pass --namespace";
            requirements.add_unresolved(
                UnresolvedKind::MissingNamespace,
                workload,
                self.manifest_index,
                message.into(),
            );
            return;
        }
        let manifest_index = class.map_or(self.manifest_index, |class| class.manifest_index);
        let message_prefix = class.map_or_default(|class| format!("class {}: ", class.name));
        for pod in self.iter_pods() {
            let plan = match build_plan(&pod) {
                Ok(plan) => plan,
                Err(error) => {
                    requirements.add_unresolved(
                        UnresolvedKind::Rejected,
                        workload,
                        manifest_index,
                        format!("{message_prefix}{error}"),
                    );
                    return;
                }
            };
            let requests = PlanRequests::from_plan(&plan, &pod);
            for planned in requests.resolved {
                requirements.resolved.push(AccessRequirement {
                    workload: workload.clone(),
                    login: plan.login.clone(),
                    request: planned.request,
                    key: planned.key,
                    is_optional: planned.is_optional,
                    class: class.map(|class| class.name.to_owned()),
                    manifest_index,
                });
            }
            for description in requests.computed_paths {
                requirements.unresolved.push(UnresolvedRequirement {
                    kind: UnresolvedKind::ComputedPath,
                    workload: workload.clone(),
                    login: Some(plan.login.clone()),
                    manifest_index,
                    message: format!("{message_prefix}{description}"),
                });
            }
            if !plan.outputs.iter().any(|output| output.per_pod) {
                return;
            }
            if self
                .other_ordinals
                .end
                .saturating_sub(self.other_ordinals.start)
                >= MAX_REPLICAS
            {
                let message =
                    format!("has more than {MAX_REPLICAS} replicas, each with paths of its own");
                requirements.add_unresolved(
                    UnresolvedKind::Rejected,
                    workload,
                    self.manifest_index,
                    message,
                );
                return;
            }
        }
    }

    fn iter_pods(&self) -> impl Iterator<Item = PodInfo> {
        let other_pods = self.other_ordinals.clone().map(|ordinal| PodInfo {
            name: Some(format!("{}-{ordinal}", self.workload.name)),
            ..self.first_pod.clone()
        });
        std::iter::once(self.first_pod.clone()).chain(other_pods)
    }
}
