//! Lists the Vault requests that one Plan makes for one pod.

use keymount_plan::{FileMapping, OutputPresence, OutputSource, Plan, PlanOutput, PodInfo};
use keymount_template::Template;
use keymount_vault::VaultRequest;

/// The name of a pod whose real name will be generated. A path that contains it is a computed path.
pub(super) const GENERATED_POD_NAME: &str = "{pod.name}";

/// The requests of one Plan.
#[derive(Default)]
pub(crate) struct PlanRequests {
    pub(crate) resolved: Vec<PlannedRequest>,
    /// A description of each path that is known only when the pod runs.
    pub(crate) computed_paths: Vec<String>,
}

/// One request, and the key that an output reads from its response.
#[derive(Clone, Debug)]
pub(crate) struct PlannedRequest {
    pub(crate) output_label: String,
    pub(crate) request: VaultRequest,
    pub(crate) key: Option<String>,
    pub(crate) is_optional: bool,
}

impl PlanRequests {
    pub(crate) fn from_plan(plan: &Plan, pod: &PodInfo) -> Self {
        let mut requests = Self::default();
        for output in &plan.outputs {
            requests.add_output(output, pod);
        }
        requests
    }

    fn add_output(&mut self, output: &PlanOutput, pod: &PodInfo) {
        match &output.source {
            OutputSource::Response {
                request,
                mapping: FileMapping::Key { key, .. } | FileMapping::Pem { key },
            } => {
                self.add_request(output, request, Some(key), false);
            }
            OutputSource::Response { request, .. } => {
                self.add_request(output, request, None, false)
            }
            OutputSource::Variables(variables) => {
                for reference in &variables.references {
                    self.add_request(
                        output,
                        &reference.request,
                        Some(&reference.key),
                        variables.ignore_missing,
                    );
                }
                for request in &variables.env_from_requests {
                    self.add_request(output, request, None, variables.ignore_missing);
                }
            }
            OutputSource::Template(template) => self.add_template(output, template, pod),
        }
    }

    fn add_template(&mut self, output: &PlanOutput, template: &Template, pod: &PodInfo) {
        let mut unknown_variables = Vec::new();
        if pod.name.as_deref() == Some(GENERATED_POD_NAME) {
            unknown_variables.push("POD_NAME");
        }
        if pod.host_ip.is_none() {
            unknown_variables.push("HOST_IP");
        }
        let analysis =
            template.analyze_calls(&pod.build_template_environment(), &unknown_variables);
        for (call, usage) in &analysis.calls {
            // The node also rejects an invalid path, so no grant would help.
            let Ok(request) = VaultRequest::from_call(call) else {
                continue;
            };
            let is_optional = !usage.is_unconditional || request.is_list();
            if usage.printed_keys.is_empty() {
                self.add_request(output, &request, None, is_optional);
            }
            for key in &usage.printed_keys {
                self.add_request(output, &request, Some(key), is_optional);
            }
        }
        for line in &analysis.dynamic_call_lines {
            self.computed_paths.push(format!(
                "the template of {:?} computes a path on its line {line}",
                output.display_name()
            ));
        }
    }

    fn add_request(
        &mut self,
        output: &PlanOutput,
        request: &VaultRequest,
        key: Option<&String>,
        is_optional: bool,
    ) {
        if request.path.contains(GENERATED_POD_NAME) {
            self.computed_paths.push(format!(
                "{} contains the pod's name, which is generated",
                request.path
            ));
            return;
        }
        self.resolved.push(PlannedRequest {
            output_label: output.display_name().into(),
            request: request.clone(),
            key: key.cloned(),
            is_optional: is_optional || output.presence != OutputPresence::Required,
        });
    }
}
