//! The steps of a migration, in an order that keeps every pod supplied with its secrets.
//!
//! The commands contain only names that Kubernetes allows, so they need no shell quoting.

use std::collections::{BTreeMap, BTreeSet};

use keymount_plan::inject::references::SourceKind;
use serde::Serialize;
use serde_json::json;

use super::argo::ArgoInstallation;
use super::assessment::MigrationAssessment;
use super::installed_components::InstalledComponents;
use super::object::{ObjectMessage, ObjectRef};
use super::proposal::{KeySelection, TlsCopies, TlsSource};
use super::workload::Workload;

/// One step of a migration.
#[derive(Serialize)]
pub(crate) struct MigrationStep {
    /// The instruction, without a final period.
    #[serde(rename = "what")]
    pub description: String,
    /// The shell commands that perform the step. A manual step has none.
    pub commands: Vec<String>,
}

pub(super) fn plan_steps(
    install_namespace: &str,
    components: &InstalledComponents,
    argo: &ArgoInstallation,
    tls_copies: &TlsCopies,
    assessment: &MigrationAssessment,
) -> Vec<MigrationStep> {
    let mut steps = StepList::default();
    if !assessment.rejections.is_empty() {
        steps.add_step(
            "Change what would be rejected, and run the check again",
            ["keymount migrate".into()],
        );
    }
    steps.add_installation_steps(install_namespace, components, tls_copies);
    steps.add_csi_steps(components, &assessment.reissued_workloads);
    steps.add_injector_steps(components, &assessment.injected_workloads);
    if !argo.application_namespaces.is_empty() {
        steps.add_argo_comparison_steps(argo);
        steps.add_argo_cutover_steps(argo);
    }
    steps.0
}

#[derive(Default)]
struct StepList(Vec<MigrationStep>);

impl StepList {
    fn add_step(
        &mut self,
        description: impl Into<String>,
        commands: impl IntoIterator<Item = String>,
    ) {
        self.0.push(MigrationStep {
            description: description.into(),
            commands: commands.into_iter().collect(),
        });
    }

    /// Adds the removal of a component that Vault's chart enables with `chart_value`.
    fn add_removal_step(&mut self, product: &str, workload: &Workload, chart_value: &str) {
        let instruction = match workload.get_helm_release() {
            Some(release) => format!("set {chart_value}=false in the Helm release {release}"),
            None => "do so where it is deployed from".into(),
        };
        self.add_step(
            format!("Remove {product}, {}: {instruction}", workload.object),
            [],
        );
    }

    fn add_installation_steps(
        &mut self,
        namespace: &str,
        components: &InstalledComponents,
        tls_copies: &TlsCopies,
    ) {
        let helm_arguments =
            format!("keymount charts/keymount -n {namespace} -f keymount-values.yaml");
        let is_installed = components.keymount_node.is_some();
        if !is_installed {
            self.add_step(
                "Save the values, add node.image and controller.image, and check them",
                [
                    "keymount migrate --values >keymount-values.yaml".into(),
                    format!("helm template {helm_arguments} >/dev/null"),
                ],
            );
        }
        if !tls_copies.is_empty() {
            let mut commands = vec![format!("kubectl create namespace {namespace}")];
            for (source, keys) in tls_copies {
                commands.push(format_tls_copy_command(source, keys, namespace));
            }
            self.add_step("Copy the TLS files", commands);
        }

        let install_command = format!("helm install {helm_arguments} --create-namespace --wait");
        if is_installed {
            self.add_step(
                "keymount is installed: add the values to its own, and upgrade it",
                [],
            );
        } else if let Some(driver) = components.csi_driver {
            self.add_driver_replacement_step(driver, install_command);
        } else {
            self.add_step("Install keymount", [install_command]);
        }
    }

    fn add_driver_replacement_step(&mut self, driver: &Workload, install_command: String) {
        let Some(release) = driver.get_helm_release() else {
            let description = format!(
                "Remove {} and its CSIDriver where they are deployed from, but not their CRDs. \
                 Then install keymount",
                driver.object
            );
            self.add_step(description, [install_command]);
            return;
        };
        let namespace = &driver.object.namespace;
        self.add_step(
            "Swap the drivers. Running pods keep their files, and new ones wait",
            [
                format!("helm get values {release} -n {namespace} -o yaml >upstream-values.yaml"),
                format_uninstall_command(release, namespace),
                install_command,
            ],
        );
    }

    fn add_csi_steps(
        &mut self,
        components: &InstalledComponents,
        reissued_workloads: &BTreeSet<ObjectMessage>,
    ) {
        if components.csi_driver.is_some() {
            let description = "Wait two minutes, in which keymount takes over each pod. \
                               `keymount explain pod/NAME` shows one";
            self.add_step(description, []);
        }
        if !reissued_workloads.is_empty() {
            let commands: BTreeSet<_> = reissued_workloads
                .iter()
                .map(|workload| format_restart_command(&workload.object))
                .collect();
            self.add_step(
                "Restart those of these that read a credential only at their start",
                commands,
            );
        }
        if let Some(provider) = components.csi_provider {
            self.add_removal_step("the Vault provider", provider, "csi.enabled");
        }
    }

    fn add_injector_steps(
        &mut self,
        components: &InstalledComponents,
        injected_workloads: &BTreeSet<ObjectMessage>,
    ) {
        let mut restarts_by_namespace = BTreeMap::<_, BTreeSet<_>>::new();
        for ObjectMessage { object, .. } in injected_workloads {
            restarts_by_namespace
                .entry(&object.namespace)
                .or_default()
                .insert(format_restart_command(object));
        }
        let mut commands = Vec::new();
        for (namespace, restart_commands) in restarts_by_namespace {
            commands.push(format!(
                "kubectl label namespace {namespace} keymount.dev/inject=enabled"
            ));
            commands.extend(restart_commands);
        }
        if !commands.is_empty() {
            self.add_step("Move injected pods, one namespace at a time", commands);
        }

        if let Some(injector) = components.agent_injector {
            self.add_removal_step("the Agent's injector", injector, "injector.enabled");
        }
        if let Some(webhook) = components.bank_vaults {
            let command = webhook
                .get_helm_release()
                .map(|release| format_uninstall_command(release, &webhook.object.namespace));
            self.add_step(
                format!("Remove bank-vaults' webhook, {}", webhook.object),
                command,
            );
        }
    }

    /// Adds the steps that verify keymount's renders while Argo CD still deploys.
    fn add_argo_comparison_steps(&mut self, argo: &ArgoInstallation) {
        let mut commands = Vec::new();
        for namespace in &argo.trusted_namespaces {
            commands.push(format_argo_copy_command(
                namespace,
                "appprojects.argoproj.io",
                "spec",
            ));
        }
        let overrides =
            json!({"compareOnly": true, "skipChildren": argo.self_managing_applications});
        let spec_filter = format!("spec: (.spec + {overrides})");
        for ObjectRef {
            namespace, name, ..
        } in &argo.root_applications
        {
            let resource = format!("applications.argoproj.io/{name}");
            commands.push(format_argo_copy_command(namespace, &resource, &spec_filter));
        }
        self.add_step(
            "Copy the projects, and make a compare-only copy of each root Application",
            commands,
        );
        self.add_step(
            "Check that each Application is Synced. This is the first check of its repository's content",
            ["keymount status".into()],
        );
    }

    /// Adds the steps that transfer the deployed objects from Argo CD to keymount.
    fn add_argo_cutover_steps(&mut self, argo: &ArgoInstallation) {
        let mut commands = Vec::new();
        for ObjectRef {
            namespace,
            kind,
            name,
        } in &argo.controllers
        {
            commands.push(format!(
                "kubectl -n {namespace} scale {}/{name} --replicas 0",
                kind.to_lowercase()
            ));
        }
        commands
            .push("kubectl get applications.argoproj.io -A -o yaml >argo-applications.yaml".into());
        for namespace in &argo.application_namespaces {
            commands.push(format!(
                "kubectl -n {namespace} get applications.argoproj.io -o name | \
                 xargs kubectl -n {namespace} patch --type merge \
                 -p '{{\"metadata\": {{\"finalizers\": null}}}}'"
            ));
        }
        self.add_step(
            "Stop Argo CD, and remove its finalizers. With one left on, deleting an Application \
             deletes its workloads",
            commands,
        );

        let enable_sync_commands = argo.root_applications.iter().map(
            |ObjectRef {
                 namespace, name, ..
             }| {
                format!(
                    "kubectl -n {namespace} patch applications.keymount.dev/{name} --type merge \
                 -p '{{\"spec\": {{\"compareOnly\": false}}}}'"
                )
            },
        );
        self.add_step(
            "Let the copies sync. Each object is still left alone while its Argo CD Application \
             exists",
            enable_sync_commands,
        );

        let delete_commands = argo.application_namespaces.iter().map(|namespace| {
            format!("kubectl -n {namespace} delete applications.argoproj.io --all")
        });
        self.add_step(
            "Delete Argo CD's Applications. keymount takes over their objects in place",
            delete_commands,
        );
        self.add_step(
            "Point push webhooks at keymount, and uninstall Argo CD. Keep its namespace, Secrets \
             and ConfigMaps",
            [],
        );
    }
}

fn format_restart_command(
    ObjectRef {
        namespace,
        kind,
        name,
    }: &ObjectRef,
) -> String {
    if kind == "Pod" {
        format!("# replace pod/{name} in {namespace}")
    } else {
        format!(
            "kubectl -n {namespace} rollout restart {}/{name}",
            kind.to_lowercase()
        )
    }
}

fn format_uninstall_command(release: &str, namespace: &str) -> String {
    format!("helm uninstall {release} -n {namespace} --cascade foreground --wait")
}

fn format_tls_copy_command(
    source: &TlsSource,
    keys: &KeySelection,
    destination_namespace: &str,
) -> String {
    let TlsSource {
        kind,
        namespace,
        name,
    } = source;
    let resource = match kind {
        SourceKind::Secret => "secret",
        SourceKind::ConfigMap => "configmap",
    };
    let data_filter = match keys {
        KeySelection::All => "data".to_owned(),
        KeySelection::Only(keys) => {
            let quoted_keys: Vec<_> = keys.iter().map(|key| format!("{key:?}")).collect();
            format!("data: (.data | {{{}}})", quoted_keys.join(", "))
        }
    };
    format!(
        "kubectl -n {namespace} get {resource} {name} -o json | \
         jq '{{apiVersion, kind, metadata: (.metadata | {{name}}), {data_filter}}}' | \
         kubectl -n {destination_namespace} create -f -"
    )
}

/// Returns a command that copies Argo CD's `resource` to keymount's API group. `spec_filter` is the
/// jq expression for the `spec` field.
fn format_argo_copy_command(namespace: &str, resource: &str, spec_filter: &str) -> String {
    format!(
        "kubectl -n {namespace} get {resource} -o json | \
         jq '.items[]? // . | select(.spec) | {{apiVersion: \"keymount.dev/v1alpha1\", kind, \
         metadata: (.metadata | {{name, namespace}}), {spec_filter}}}' | \
         kubectl apply --server-side -f -"
    )
}
