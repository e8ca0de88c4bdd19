//! `keymount policy`, on workloads that each have a role of their own.

use std::fs;

use rayon::prelude::*;

use super::*;
use keymount_harness::manifests::*;
use keymount_harness::*;

pub(crate) fn measure_policy_commands(workloads: usize) {
    // Each size uses the same directory. Otherwise the previous size's roles would belong to
    // another source.
    let (directory, vault) = (get_lab_path("workloads"), VaultServer::get_shared());
    fs::create_dir_all(&directory).unwrap();
    (0..workloads).into_par_iter().for_each(|index| {
        vault.write(
            &format!("secret/data/apps/{index}"),
            json!({"data": {"user": "u", "password": generate_random_hex()}}),
        );
        let yaml = build_manifests(index)
            .into_iter()
            .map(|item| format!("---\n{}", serde_saphyr::to_string(&item).unwrap()));
        fs::write(
            directory.join(format!("app-{index}.yaml")),
            String::from_iter(yaml),
        )
        .unwrap();
    });
    let step = |label: &str, arguments| {
        print_median(label, || run_release_binary(&directory, arguments, 0))
    };
    step(
        &format!("policy generate, {workloads} workloads"),
        "policy generate .",
    );
    print_result(
        "  apply, making the roles",
        format!(
            "{:.2?}",
            measure_duration(|| run_release_binary(&directory, "policy apply . --yes", 0))
        ),
    );
    step("  apply, with nothing to change", "policy apply .");
    step("  audit, of the roles and their secrets", "policy audit .");
    step("  who", "policy who secret/apps/7 .");
}

/// Builds one workload. Consecutive indexes use `env-from`, a Vault Agent template and a
/// SecretProviderClass.
pub(crate) fn build_manifests(index: usize) -> Vec<Value> {
    let (name, path) = (format!("app-{index}"), format!("secret/apps/{index}"));
    let (mut objects, mut annotations) = (
        Vec::new(),
        json!({"keymount.dev/inject": "true", "keymount.dev/role": name}),
    );
    match index % 3 {
        0 => annotations["keymount.dev/env-from"] = path.into(),
        1 => {
            let template = format!(
                "{{{{ with secret {path:?} }}}}{{{{ .Data.data.user }}}}:{{{{ .Data.data.password }}}}{{{{ end }}}}"
            );
            annotations["vault.hashicorp.com/agent-inject-template-login"] = template.into();
        }
        _ => {
            let entry =
                |key| format!("- {{objectName: {key}, secretPath: {path}, secretKey: {key}}}\n");
            let parameters =
                json!({"roleName": name, "objects": entry("user") + &entry("password")});
            let spec = json!({"spec": {"provider": "vault", "parameters": parameters}});
            objects.push(build_object(
                "secrets-store.csi.x-k8s.io/v1",
                "SecretProviderClass",
                &name,
                spec,
            ));
            annotations["keymount.dev/class"] = name.clone().into();
        }
    }
    let template =
        json!({"metadata": {"annotations": annotations}, "spec": {"serviceAccountName": name}});
    objects.push(build_deployment(&name, 2).with_patch(json!({"spec": {"template": template}})));
    objects
        .into_iter()
        .map(|object| object.with_namespace(&format!("team-{}", index % 50)))
        .collect()
}
