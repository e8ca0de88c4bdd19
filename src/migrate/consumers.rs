//! The workloads, pods and classes that request secrets, parsed by the code of the node and the
//! injector.

use std::borrow::Cow;
use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use keymount_api::{CLASS_ATTRIBUTE, SecretProviderClass};
use keymount_plan::inject::references::SourceKind;
use keymount_plan::inject::{self, InjectionRequest, InstalledInjectors, PodMutation};
use keymount_plan::injected_volume::{InvalidVolume, VolumeKind, parse_volume_kind};
use keymount_plan::secret_objects::validate_secret_objects;
use keymount_plan::{
    AnnotationDialect, DEFAULT_ROLE_ATTRIBUTE, Plan, PodAnnotations, PodInfo, VaultConfig,
};
use kube::ResourceExt;

use super::cluster_inventory::ClusterInventory;
use super::installed_components::{DeliveryMechanism, InstalledComponents};
use super::object::ObjectRef;
use super::pods::{self, ClassVolume};

const CLASS_KIND: &str = "SecretProviderClass";

/// A SecretProviderClass as one workload mounts it, or a workload as the injector would mutate it.
pub(super) struct SecretConsumer<'a> {
    /// The object to edit if the request is rejected.
    pub(super) object: ObjectRef,
    /// The workload or the standalone pod, or `None` for a class that nothing mounts.
    pub(super) workload: Option<ObjectRef>,
    pub(super) mechanism: DeliveryMechanism,
    /// The plans under the defaults of the installed component.
    pub(super) current_plans: Vec<Plan>,
    request: SecretRequest<'a>,
    pod_info: PodInfo,
}

enum SecretRequest<'a> {
    Class {
        class: &'a SecretProviderClass,
        volume_attributes: BTreeMap<String, String>,
    },
    Injection(Box<Pod>),
    /// keymount would reject the request under any chart values.
    Rejected(RejectionReason),
}

/// The reason why keymount would not serve a [`SecretConsumer`] as it is served now.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum RejectionReason {
    #[error("volume {name}: {reason}")]
    InvalidVolume { name: String, reason: InvalidVolume },
    #[error("its class {0} does not exist")]
    MissingClass(String),
    #[error(
        "it relies on bank-vaults' default role, and would get its references as text. Add the annotation \
         vault.security.banzaicloud.io/vault-role: {0:?}"
    )]
    ImplicitBankVaultsRole(String),
    #[error(transparent)]
    InvalidPlan(#[from] keymount_plan::Error),
    #[error(
        "its default {setting} would change from {current} to {proposed}. Name {current} in its manifest"
    )]
    DefaultChanged {
        setting: &'static str,
        current: String,
        proposed: String,
    },
}

/// Returns every request for secrets in the cluster, with the plans that it currently results in.
pub(super) fn list_consumers<'a>(
    inventory: &'a ClusterInventory,
    components: &InstalledComponents,
) -> Vec<SecretConsumer<'a>> {
    let classes: ClassIndex = inventory
        .classes
        .iter()
        .map(|class| (ObjectRef::new(CLASS_KIND, &class.metadata), class))
        .collect();
    let mut collector = ConsumerCollector {
        unmounted_classes: classes.clone(),
        classes,
        consumers: Vec::new(),
    };
    for (workload, template) in collect_pod_templates(inventory) {
        collector.add_workload(&workload, template, components);
    }
    let mut consumers = collector.into_consumers();

    // An installed keymount already serves the classes.
    if components.keymount_node.is_some() {
        consumers.retain(|consumer| consumer.mechanism != DeliveryMechanism::CsiProvider);
    }
    let driver_name = components.get_driver_name();
    for mechanism in [
        DeliveryMechanism::CsiProvider,
        DeliveryMechanism::AgentInjector,
        DeliveryMechanism::BankVaults,
    ] {
        let defaults = components.read_vault_defaults(mechanism);
        for consumer in consumers
            .iter_mut()
            .filter(|consumer| consumer.mechanism == mechanism)
        {
            consumer.current_plans = consumer
                .build_plans(inventory, driver_name, &defaults)
                .unwrap_or_default();
        }
    }
    consumers
}

/// The pod of a workload or a standalone pod, before admission.
struct PodTemplate<'a> {
    pod: Cow<'a, Pod>,
    /// Whether `pod` or one of its running instances has `vault:` references.
    has_vault_references: bool,
}

fn collect_pod_templates(inventory: &ClusterInventory) -> BTreeMap<ObjectRef, PodTemplate<'_>> {
    let mut templates = BTreeMap::new();
    for workload in &inventory.workloads {
        let has_vault_references = pods::has_vault_references(&workload.pod);
        templates.insert(
            workload.object.clone(),
            PodTemplate {
                pod: Cow::Borrowed(&workload.pod),
                has_vault_references,
            },
        );
    }
    for pod in &inventory.pods {
        let object = match pods::infer_owning_workload(pod) {
            Some(owner) if templates.contains_key(&owner) => owner,
            _ => ObjectRef::new("Pod", &pod.metadata),
        };
        let template = templates.entry(object).or_insert_with(|| PodTemplate {
            pod: Cow::Owned(pods::strip_agent_injection(pod)),
            has_vault_references: false,
        });
        template.has_vault_references |= pods::has_vault_references(pod);
    }
    templates
}

type ClassIndex<'a> = BTreeMap<ObjectRef, &'a SecretProviderClass>;

struct ConsumerCollector<'a> {
    classes: ClassIndex<'a>,
    unmounted_classes: ClassIndex<'a>,
    consumers: Vec<SecretConsumer<'a>>,
}

impl<'a> ConsumerCollector<'a> {
    fn add_workload(
        &mut self,
        workload: &ObjectRef,
        template: PodTemplate,
        components: &InstalledComponents,
    ) {
        let PodTemplate {
            pod,
            has_vault_references,
        } = template;
        let pod_info = inject::build_pod_info(&pod);
        for volume in pods::iter_class_volumes(&pod) {
            self.add_class_volume(workload, &pod_info, &volume);
        }

        if let Some(bank_vaults) = components.bank_vaults
            && has_vault_references
            && lacks_bank_vaults_annotations(&pod)
        {
            let role = bank_vaults
                .get_variable("VAULT_ROLE")
                .unwrap_or(&pod_info.service_account);
            let request =
                SecretRequest::Rejected(RejectionReason::ImplicitBankVaultsRole(role.into()));
            self.consumers.push(SecretConsumer::for_workload(
                workload,
                &pod_info,
                DeliveryMechanism::BankVaults,
                request,
            ));
        }
        if let Some(injector) = find_requested_injector(&pod) {
            let request = SecretRequest::Injection(pod.into_owned().into());
            self.consumers.push(SecretConsumer::for_workload(
                workload, &pod_info, injector, request,
            ));
        }
    }

    fn add_class_volume(&mut self, workload: &ObjectRef, pod_info: &PodInfo, volume: &ClassVolume) {
        let build_consumer = |request| {
            SecretConsumer::for_workload(
                workload,
                pod_info,
                DeliveryMechanism::CsiProvider,
                request,
            )
        };
        if let Err(reason) = parse_volume_kind(volume.attributes, volume.is_read_only) {
            let rejection = RejectionReason::InvalidVolume {
                name: volume.name.into(),
                reason,
            };
            self.consumers
                .push(build_consumer(SecretRequest::Rejected(rejection)));
        }

        let mut volume_attributes = volume.attributes.clone();
        let class_ref = ObjectRef {
            namespace: workload.namespace.clone(),
            kind: CLASS_KIND.into(),
            name: volume_attributes
                .remove(CLASS_ATTRIBUTE)
                .unwrap_or_default()
                .trim()
                .to_owned(),
        };
        self.unmounted_classes.remove(&class_ref);
        let consumer = match self.classes.get(&class_ref) {
            Some(class) => SecretConsumer {
                object: class_ref,
                ..build_consumer(SecretRequest::Class {
                    class,
                    volume_attributes,
                })
            },
            None => build_consumer(SecretRequest::Rejected(RejectionReason::MissingClass(
                class_ref.name,
            ))),
        };
        self.consumers.push(consumer);
    }

    fn into_consumers(mut self) -> Vec<SecretConsumer<'a>> {
        for (class_ref, class) in self.unmounted_classes {
            self.consumers
                .push(SecretConsumer::for_unmounted_class(class_ref, class));
        }
        self.consumers
    }
}

/// Returns whether `pod` neither opts in to nor opts out of the resolution of its references.
fn lacks_bank_vaults_annotations(pod: &Pod) -> bool {
    let mutate = PodAnnotations(pod.annotations()).get(AnnotationDialect::BankVaults, "mutate");
    let opts_out = mutate.is_some_and(|annotation| annotation.value() == "skip");
    !opts_out
        && !pods::may_request_injection(pod, AnnotationDialect::Keymount)
        && !pods::may_request_injection(pod, AnnotationDialect::BankVaults)
}

fn find_requested_injector(pod: &Pod) -> Option<DeliveryMechanism> {
    if pods::may_request_injection(pod, AnnotationDialect::VaultAgent) {
        Some(DeliveryMechanism::AgentInjector)
    } else if pods::may_request_injection(pod, AnnotationDialect::BankVaults) {
        Some(DeliveryMechanism::BankVaults)
    } else {
        None
    }
}

impl<'a> SecretConsumer<'a> {
    fn for_workload(
        workload: &ObjectRef,
        pod_info: &PodInfo,
        mechanism: DeliveryMechanism,
        request: SecretRequest<'a>,
    ) -> Self {
        Self {
            object: workload.clone(),
            workload: Some(workload.clone()),
            mechanism,
            current_plans: Vec::new(),
            request,
            pod_info: pod_info.clone(),
        }
    }

    /// Validates `class` for a synthetic pod.
    fn for_unmounted_class(class_ref: ObjectRef, class: &'a SecretProviderClass) -> Self {
        let pod_info = PodInfo {
            namespace: class_ref.namespace.clone(),
            name: Some("any-0".into()),
            service_account: "default".into(),
            host_ip: None,
        };
        // A pod that mounts the class later may supply the role.
        let volume_attributes = BTreeMap::from([(DEFAULT_ROLE_ATTRIBUTE.into(), "any".into())]);
        Self {
            object: class_ref,
            workload: None,
            mechanism: DeliveryMechanism::CsiProvider,
            current_plans: Vec::new(),
            request: SecretRequest::Class {
                class,
                volume_attributes,
            },
            pod_info,
        }
    }

    /// Returns the plans that a node would execute under `config`.
    pub(super) fn build_plans(
        &self,
        inventory: &ClusterInventory,
        driver_name: &str,
        config: &VaultConfig,
    ) -> Result<Vec<Plan>, RejectionReason> {
        match &self.request {
            SecretRequest::Rejected(reason) => Err(reason.clone()),
            SecretRequest::Class {
                class,
                volume_attributes,
            } => {
                validate_secret_objects(&class.spec)?;
                if !keymount_plan::is_built_in_provider(&class.spec) {
                    return Ok(Vec::new());
                }
                let plan = keymount_plan::from_class(
                    &class.spec,
                    volume_attributes,
                    &self.pod_info,
                    config,
                    &mut Vec::new(),
                )?;
                Ok(vec![plan])
            }
            SecretRequest::Injection(pod) => {
                Ok(simulate_injection(pod, inventory, driver_name, config)?)
            }
        }
    }
}

/// Returns the plans of the volumes that the injector would add to `pod`.
fn simulate_injection(
    pod: &Pod,
    inventory: &ClusterInventory,
    driver_name: &str,
    config: &VaultConfig,
) -> Result<Vec<Plan>, keymount_plan::Error> {
    let request =
        InjectionRequest::from_pod(pod, driver_name, InstalledInjectors::default(), true)?;
    let pod_info = inject::build_pod_info(pod);

    // Secrets are not read. The injector assumes that an absent source may contain references.
    let mut sources = BTreeMap::new();
    for (kind, name) in request.list_required_sources(pod)? {
        if kind == SourceKind::ConfigMap
            && let Some(data) = inventory.get_config_map(&pod_info.namespace, &name)
        {
            sources.insert((kind, name), data.clone());
        }
    }

    let mutation = PodMutation::from_request(
        pod,
        &request,
        &sources,
        driver_name,
        config,
        &mut Vec::new(),
    )?;
    let mut plans = Vec::new();
    for attributes in mutation
        .added_volumes
        .into_iter()
        .filter_map(|volume| volume.csi?.volume_attributes)
    {
        if parse_volume_kind(&attributes, true) == Ok(VolumeKind::Injected) {
            plans.push(keymount_plan::from_injected(
                &attributes,
                None,
                &pod_info,
                config,
                &mut Vec::new(),
            )?);
        }
    }
    Ok(plans)
}
