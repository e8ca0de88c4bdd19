//! Determines which consumers keymount would reject, and which workloads need a restart.

use std::collections::BTreeSet;

use keymount_plan::{LoginConfig, OutputSource, PlanOutput, VaultConfig};

use super::cluster_inventory::ClusterInventory;
use super::consumers::{RejectionReason, SecretConsumer};
use super::installed_components::{DeliveryMechanism, InstalledComponents};
use super::object::ObjectMessage;
use super::proposal::is_same_server;

/// The effect of the proposed chart values on the cluster's objects.
#[derive(Default)]
pub(super) struct MigrationAssessment {
    pub(super) rejections: BTreeSet<ObjectMessage>,
    /// The workloads that get new credentials when keymount adopts their volumes.
    pub(super) reissued_workloads: BTreeSet<ObjectMessage>,
    /// The workloads whose pods keep the legacy injector's containers until they are replaced.
    pub(super) injected_workloads: BTreeSet<ObjectMessage>,
}

pub(super) fn assess_consumers(
    consumers: &[SecretConsumer],
    inventory: &ClusterInventory,
    components: &InstalledComponents,
    proposed_config: &VaultConfig,
) -> MigrationAssessment {
    let mut assessment = MigrationAssessment::default();
    for consumer in consumers {
        if let Err(reason) = check_consumer(consumer, inventory, components, proposed_config) {
            assessment
                .rejections
                .insert(consumer.object.with_message(reason));
        }
        assessment.record_restart(consumer, components);
    }
    assessment
}

impl MigrationAssessment {
    fn record_restart(&mut self, consumer: &SecretConsumer, components: &InstalledComponents) {
        let Some(workload) = &consumer.workload else {
            return;
        };
        // Each run of a CronJob has a new pod.
        if workload.kind == "CronJob" {
            return;
        }
        let mut outputs = consumer.current_plans.iter().flat_map(|plan| &plan.outputs);
        match consumer.mechanism {
            DeliveryMechanism::CsiProvider
                if components.csi_driver.is_some() && outputs.any(issues_credentials) =>
            {
                let class = &consumer.object.name;
                let message =
                    format!("class {class} gets new credentials, and the old ones are not renewed");
                self.reissued_workloads
                    .insert(workload.with_message(message));
            }
            DeliveryMechanism::AgentInjector if components.agent_injector.is_some() => {
                self.injected_workloads
                    .insert(workload.with_message("it keeps the Agent until it is replaced"));
            }
            DeliveryMechanism::BankVaults if components.bank_vaults.is_some() => {
                let message = "it keeps bank-vaults' wrapper until it is replaced";
                self.injected_workloads
                    .insert(workload.with_message(message));
            }
            _ => {}
        }
    }
}

fn issues_credentials(output: &PlanOutput) -> bool {
    output.is_likely_leased()
        || matches!(&output.source, OutputSource::Response { request, .. } if !request.is_read())
}

fn check_consumer(
    consumer: &SecretConsumer,
    inventory: &ClusterInventory,
    components: &InstalledComponents,
    proposed_config: &VaultConfig,
) -> Result<(), RejectionReason> {
    let proposed_plans =
        consumer.build_plans(inventory, components.get_driver_name(), proposed_config)?;
    // Without the component, there are no current defaults to compare with.
    if components.get_workload(consumer.mechanism).is_none() {
        return Ok(());
    }
    for (current, proposed) in consumer.current_plans.iter().zip(&proposed_plans) {
        check_login_unchanged(&current.login, &proposed.login)?;
    }
    Ok(())
}

/// A login can change because the chart has one default where each component had its own.
fn check_login_unchanged(
    current: &LoginConfig,
    proposed: &LoginConfig,
) -> Result<(), RejectionReason> {
    let current_address = &current.endpoint.address;
    let proposed_address = &proposed.endpoint.address;
    let is_server_address = !current_address.is_placeholder() && !current_address.is_socket();
    if is_server_address && !is_same_server(current_address, proposed_address) {
        return Err(RejectionReason::DefaultChanged {
            setting: "address",
            current: current_address.to_string(),
            proposed: proposed_address.to_string(),
        });
    }
    if current.mount != proposed.mount {
        return Err(RejectionReason::DefaultChanged {
            setting: "auth mount",
            current: current.mount.clone(),
            proposed: proposed.mount.clone(),
        });
    }
    if current.endpoint.namespace != proposed.endpoint.namespace {
        let format_namespace = |login: &LoginConfig| {
            login
                .endpoint
                .namespace
                .as_deref()
                .unwrap_or("root")
                .to_owned()
        };
        return Err(RejectionReason::DefaultChanged {
            setting: "Vault namespace",
            current: format_namespace(current),
            proposed: format_namespace(proposed),
        });
    }
    Ok(())
}
