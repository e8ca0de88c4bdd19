//! Reads the objects of a cluster that are relevant to a migration.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use futures::{StreamExt, TryStreamExt, try_join};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use k8s_openapi::api::batch::v1::CronJob;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use k8s_openapi::api::storage::v1::CSIDriver;
use keymount_api::{
    DEFAULT_DRIVER_NAME, NON_TERMINAL_PODS, SecretProviderClass, is_valid_name, list_paginated,
    list_paginated_by_fields,
};
use keymount_plan::inject::references::SourceKind;
use keymount_plan::inject::{InjectionRequest, InstalledInjectors};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use super::pods::{PodFilter, strip_agent_injection};
use super::workload::Workload;

const MAX_CONCURRENT_READS: usize = 16;

type ConfigMapData = BTreeMap<String, String>;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct NamespacedName {
    namespace: String,
    name: String,
}

/// A snapshot of the cluster.
pub(super) struct ClusterInventory {
    pub(super) workloads: Vec<Workload>,
    /// The non-terminal pods that [`PodFilter`] accepts.
    pub(super) pods: Vec<Pod>,
    pub(super) classes: Vec<SecretProviderClass>,
    pub(super) csi_drivers: Vec<CSIDriver>,
    pub(super) webhook_configurations: Vec<MutatingWebhookConfiguration>,
    pub(super) argo_applications: Vec<DynamicObject>,
    pub(super) argo_projects: Vec<DynamicObject>,
    pub(super) argo_application_sets: Vec<DynamicObject>,
    /// The ConfigMaps that the Vault provider mounts, and those that the injector would read.
    config_maps: BTreeMap<NamespacedName, ConfigMapData>,
}

impl ClusterInventory {
    pub(super) async fn fetch(client: &Client) -> kube::Result<Self> {
        let workloads = list_workloads(client).await?;
        let pods = list_relevant_pods(client, &workloads).await?;
        Ok(Self {
            config_maps: fetch_config_maps(client, collect_config_map_names(&workloads, &pods))
                .await?,
            classes: list_objects(client, Some).await?,
            csi_drivers: list_objects(client, Some).await?,
            webhook_configurations: list_objects(client, Some).await?,
            argo_applications: list_argo_objects(client, "Application").await?,
            argo_projects: list_argo_objects(client, "AppProject").await?,
            argo_application_sets: list_argo_objects(client, "ApplicationSet").await?,
            workloads,
            pods,
        })
    }

    pub(super) fn get_config_map(&self, namespace: &str, name: &str) -> Option<&ConfigMapData> {
        self.config_maps.get(&NamespacedName {
            namespace: namespace.into(),
            name: name.into(),
        })
    }
}

/// Lists a kind in all namespaces, and keeps what `convert_object` returns.
async fn list_objects<K, T>(
    client: &Client,
    convert_object: impl FnMut(K) -> Option<T>,
) -> kube::Result<Vec<T>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug,
{
    list_paginated(Api::all(client.clone()), convert_object).await
}

async fn list_argo_objects(client: &Client, kind: &str) -> kube::Result<Vec<DynamicObject>> {
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("argoproj.io", "v1alpha1", kind));
    list_paginated(
        Api::<DynamicObject>::all_with(client.clone(), &resource),
        Some,
    )
    .await
}

async fn list_workloads(client: &Client) -> kube::Result<Vec<Workload>> {
    let daemon_sets = list_objects(client, |object: DaemonSet| {
        Some(Workload::new(
            "DaemonSet",
            object.metadata,
            object.spec?.template,
        ))
    });
    let deployments = list_objects(client, |object: Deployment| {
        Some(Workload::new(
            "Deployment",
            object.metadata,
            object.spec?.template,
        ))
    });
    let stateful_sets = list_objects(client, |object: StatefulSet| {
        Some(Workload::new(
            "StatefulSet",
            object.metadata,
            object.spec?.template,
        ))
    });
    let cron_jobs = list_objects(client, |object: CronJob| {
        let template = object.spec?.job_template.spec?.template;
        Some(Workload::new("CronJob", object.metadata, template))
    });
    let lists: [Vec<Workload>; 4] =
        try_join!(daemon_sets, deployments, stateful_sets, cron_jobs)?.into();
    Ok(lists.into_iter().flatten().collect())
}

async fn list_relevant_pods(client: &Client, workloads: &[Workload]) -> kube::Result<Vec<Pod>> {
    let mut filter = PodFilter::new(workloads);
    let select_pod = |mut pod: Pod| {
        pod.metadata.managed_fields = None;
        pod.status = None;
        filter.accept_pod(&pod).then_some(pod)
    };
    list_paginated_by_fields(Api::all(client.clone()), NON_TERMINAL_PODS, select_pod).await
}

fn collect_config_map_names(workloads: &[Workload], pods: &[Pod]) -> BTreeSet<NamespacedName> {
    let mut names = BTreeSet::new();
    for workload in workloads {
        if workload.is_vault_provider() {
            for source in workload
                .iter_volumes()
                .filter_map(|volume| volume.config_map.as_ref())
            {
                names.insert(NamespacedName {
                    namespace: workload.object.namespace.clone(),
                    name: source.name.clone(),
                });
            }
        }
        names.extend(list_injector_config_maps(&workload.pod));
    }
    for pod in pods {
        names.extend(list_injector_config_maps(&strip_agent_injection(pod)));
    }
    names.retain(|config_map| is_valid_name(&config_map.name));
    names
}

/// Returns the ConfigMaps that the injector would read for `pod`, or none if it would reject it.
fn list_injector_config_maps(pod: &Pod) -> Vec<NamespacedName> {
    let sources = InjectionRequest::from_pod(
        pod,
        DEFAULT_DRIVER_NAME,
        InstalledInjectors::default(),
        true,
    )
    .and_then(|request| request.list_required_sources(pod))
    .unwrap_or_default();
    sources
        .into_iter()
        .filter(|(kind, _)| *kind == SourceKind::ConfigMap)
        .map(|(_, name)| NamespacedName {
            namespace: pod.namespace().unwrap_or_default(),
            name,
        })
        .collect()
}

/// Omits the ConfigMaps that do not exist.
async fn fetch_config_maps(
    client: &Client,
    names: BTreeSet<NamespacedName>,
) -> kube::Result<BTreeMap<NamespacedName, ConfigMapData>> {
    let fetch_config_map = async |key: NamespacedName| -> kube::Result<_> {
        let api = Api::<ConfigMap>::namespaced(client.clone(), &key.namespace);
        let config_map = api.get_opt(&key.name).await?;
        Ok(config_map.map(|config_map| (key, config_map.data.unwrap_or_default())))
    };
    let entries: Vec<_> = futures::stream::iter(names)
        .map(fetch_config_map)
        .buffered(MAX_CONCURRENT_READS)
        .try_collect()
        .await?;
    Ok(entries.into_iter().flatten().collect())
}
