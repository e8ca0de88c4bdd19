//! Plans the migration of a cluster to keymount from the tools that it runs.
//!
//! Only `cluster_inventory` accesses the cluster. It writes nothing, and reads no Secret.

mod argo;
mod assessment;
mod cluster_inventory;
mod consumers;
mod installed_components;
mod object;
mod pods;
mod proposal;
mod steps;
mod values;
mod workload;

use std::collections::BTreeSet;

use kube::Client;
use serde::Serialize;

use self::argo::ArgoInstallation;
use self::cluster_inventory::ClusterInventory;
use self::installed_components::InstalledComponents;
pub(crate) use self::object::ObjectMessage;
use self::proposal::ValuesProposal;
pub(crate) use self::steps::MigrationStep;
pub(crate) use self::values::ChartValues;

/// The report of `keymount migrate`.
#[derive(Serialize)]
pub(crate) struct MigrationPlan {
    /// The workloads of the tools that keymount replaces.
    #[serde(rename = "found")]
    pub components: Vec<ObjectMessage>,
    /// The chart values that preserve the behaviour of the existing manifests.
    pub values: ChartValues,
    /// The objects that would not work with `values`.
    #[serde(rename = "refusals")]
    pub rejections: BTreeSet<ObjectMessage>,
    /// The workloads that may need a restart.
    pub restarts: BTreeSet<ObjectMessage>,
    /// The points that an admin must review.
    pub notes: BTreeSet<String>,
    /// The steps of the migration, in order.
    pub steps: Vec<MigrationStep>,
}

/// The reason why no migration plan could be made.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    /// A request to the API server failed.
    #[error("{}", keymount_api::describe_error(.0))]
    Cluster(Box<kube::Error>),
    /// A node would reject the proposed chart values.
    #[error("{0}")]
    InvalidValues(clap::Error),
}

/// Reads the cluster, and plans an installation of keymount in `install_namespace`.
pub(crate) async fn plan_migration(
    client: &Client,
    install_namespace: &str,
) -> Result<MigrationPlan, Error> {
    let inventory = ClusterInventory::fetch(client)
        .await
        .map_err(|error| Error::Cluster(error.into()))?;
    let components = InstalledComponents::from_inventory(&inventory);
    let consumers = consumers::list_consumers(&inventory, &components);
    let argo = ArgoInstallation::from_inventory(&inventory, install_namespace);

    let ValuesProposal {
        mut values,
        tls_copies,
        mut notes,
    } = proposal::propose_values(&inventory, &components, &consumers);
    values.gitops.trusted_namespaces = argo.trusted_namespaces.clone();
    notes.extend(argo.list_notes(install_namespace));

    let vault_config = values
        .vault
        .to_vault_config()
        .map_err(Error::InvalidValues)?;
    let mut assessment =
        assessment::assess_consumers(&consumers, &inventory, &components, &vault_config);
    assessment
        .rejections
        .extend(argo.rejections.iter().cloned());

    Ok(MigrationPlan {
        components: components
            .describe_workloads()
            .chain(argo.describe_workloads())
            .collect(),
        steps: steps::plan_steps(
            install_namespace,
            &components,
            &argo,
            &tls_copies,
            &assessment,
        ),
        values,
        notes,
        rejections: assessment.rejections,
        restarts: assessment
            .reissued_workloads
            .into_iter()
            .chain(assessment.injected_workloads)
            .collect(),
    })
}
