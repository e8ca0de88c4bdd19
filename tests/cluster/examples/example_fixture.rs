//! A fixture that copies an example into its own repository, and cleans up what the example
//! creates.

use super::*;
use keymount_harness::manifests::{ManifestExt, build_namespace};

pub(crate) struct ExampleFixture {
    gitops: GitOpsFixture,
    namespaces: &'static [&'static str],
    /// The standard input of a README's commands.
    pub(crate) stdin: String,
}

impl std::ops::Deref for ExampleFixture {
    type Target = GitOpsFixture;

    fn deref(&self) -> &GitOpsFixture {
        &self.gitops
    }
}

impl ExampleFixture {
    /// Creates `namespaces` with the Pod Security level `restricted`, and asserts that no Vault
    /// role is bound to them.
    pub(crate) fn new(name: &str, namespaces: &'static [&'static str]) -> Self {
        let example = Self {
            gitops: GitOpsFixture::new(name),
            namespaces,
            stdin: generate_random_hex(),
        };
        for name in namespaces {
            let url = format!("/api/v1/namespaces/{name}");
            wait_until("the previous example's namespace is deleted", || {
                call_api("GET", &url, Value::Null).is_null()
            });
            let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
            apply_manifest(
                &build_namespace(name).with_patch(json!({"metadata": {"labels": labels}})),
            );
        }
        assert_eq!(example.list_roles(), []);
        example
    }

    /// Commits the example `name`, and runs the commands in its README.
    pub(crate) fn deploy(name: &str, namespaces: &'static [&'static str]) -> Self {
        let example = Self::new(name, namespaces);
        example.copy_example(name, ".").repo.commit();
        example.run_readme_commands(".");
        example
    }

    /// Copies the example `name` to `directory` in the working tree, substituting the repository's
    /// URL.
    pub(crate) fn copy_example(&self, name: &str, directory: &str) -> &Self {
        let source = format!("{REPOSITORY_ROOT}/examples/{name}");
        for file in run_command(&["find", &source, "-type", "f", "-printf", "%P\n"]).lines() {
            let content = fs::read_to_string(format!("{source}/{file}")).unwrap();
            let content = content.replace(
                "https://git.example.com/team/deploy.git",
                &self.repo.get_url(),
            );
            self.repo
                .write_file(&format!("{directory}/{file}"), content);
        }
        self
    }

    fn read_file(&self, file: &str) -> String {
        fs::read_to_string(self.repo.directory().join(file)).unwrap()
    }

    pub(crate) fn replace_in_file(&self, file: &str, old: &str, new: &str) {
        let content = self.read_file(file);
        assert_contains_all(&content, &[old]);
        self.repo.write_file(file, content.replace(old, new));
    }

    /// Returns the first shell block of the README in `directory`.
    pub(crate) fn read_readme_commands(&self, directory: &str) -> String {
        let readme = self.read_file(&format!("{directory}/README.md"));
        let (_, remainder) = readme.split_once("```sh\n").unwrap();
        let (commands, _) = remainder.split_once("```").unwrap();
        commands.into()
    }

    /// Runs the first shell block of the README in `directory`, and returns its stdout.
    pub(crate) fn run_readme_commands(&self, directory: &str) -> String {
        let commands = self
            .read_readme_commands(directory)
            .replace("keymount policy apply", "keymount policy apply --yes")
            // A README runs `keymount check` only to show a finding, so it must fail.
            .replace("keymount check", "! keymount check");
        let script = format!("cd \"$0\"; PATH=$(dirname \"$1\"):$PATH\n{commands}");
        let directory = self.repo.directory().join(directory);
        let shell = ["timeout", "150", "bash", "-euo", "pipefail", "-c", &script];
        let arguments = [directory.to_str().unwrap(), KEYMOUNT_BINARY.as_str()];
        let output = try_run_command(&[&shell[..], &arguments].concat(), &self.stdin);
        String::from_utf8(output.unwrap_or_else(|error| panic!("{commands}\nfailed:\n{error}")))
            .unwrap()
    }

    /// Returns the value of `key` in the KV secret `secret/<path>`.
    pub(crate) fn read_kv_value(&self, path: &str, key: &str) -> String {
        let secret = self.vault.read(&format!("secret/data/{path}"));
        secret["data"]["data"][key].as_str().unwrap().trim().into()
    }

    pub(crate) fn list_pods(&self) -> Vec<Value> {
        let list_in_namespace = |name| {
            call_api(
                "GET",
                &format!("/api/v1/namespaces/{name}/pods"),
                Value::Null,
            )
        };
        let pods = self
            .namespaces
            .iter()
            .flat_map(|name| get_array(&list_in_namespace(name)["items"]).to_vec());
        pods.filter(|pod| pod["metadata"]["deletionTimestamp"].is_null())
            .collect()
    }

    /// Waits until there are exactly `count` pods, and all have started.
    #[track_caller]
    pub(crate) fn wait_for_started_pods(&self, count: usize) -> Vec<Value> {
        let has_started = |pod: &Value| {
            matches!(
                pod["status"]["phase"].as_str(),
                Some("Running" | "Succeeded")
            )
        };
        wait_for_value(&format!("{count} pods have started"), || {
            Some(self.list_pods())
                .filter(|pods| pods.len() == count && pods.iter().all(has_started))
        })
    }

    /// Returns the name and settings of each Vault role that is bound to one of the example's
    /// namespaces.
    pub(crate) fn list_roles(&self) -> Vec<(String, Value)> {
        let mut roles = Vec::new();
        for name in self.vault.list("auth/kubernetes/role") {
            // Another test may have deleted the role since the list.
            let Ok(role) = self
                .vault
                .try_call("GET", &format!("auth/kubernetes/role/{name}"), "")
            else {
                continue;
            };
            let bound_namespaces = get_array(&role["data"]["bound_service_account_namespaces"]);
            if self
                .namespaces
                .iter()
                .any(|namespace| bound_namespaces.contains(&json!(namespace)))
            {
                roles.push((name, role["data"].clone()));
            }
        }
        roles
    }

    /// Lists the Applications that deploy from the example's repository.
    fn list_applications(&self) -> Vec<ApplicationHandle> {
        let list = call_api(
            "GET",
            &format!("{KEYMOUNT_API_PATH}/applications"),
            Value::Null,
        );
        get_array(&list["items"])
            .iter()
            .filter(|app| app["spec"]["source"]["repoURL"] == self.repo.get_url())
            .map(|app| ApplicationHandle {
                namespace: SYSTEM_NAMESPACE.into(),
                name: get_string(&app["metadata"]["name"]),
            })
            .collect()
    }
}

impl Drop for ExampleFixture {
    fn drop(&mut self) {
        // The deletion repeats, because a parent may recreate a deleted child.
        wait_until("the example's Applications are deleted", || {
            let remaining = self.list_applications();
            for app in &remaining {
                app.delete_without_cascade();
            }
            remaining.is_empty()
        });
        for name in self.namespaces {
            if std::thread::panicking() {
                eprintln!(
                    "{}",
                    run_command(&[
                        "kubectl",
                        "-n",
                        name,
                        "get",
                        "events",
                        "--field-selector=type=Warning"
                    ])
                );
            }
            // Namespace deletion would give each pod, including a workload's replacements, a 30 s
            // grace period.
            call_api("DELETE", &format!("/api/v1/namespaces/{name}"), Value::Null);
            call_api(
                "DELETE",
                &format!("/api/v1/namespaces/{name}/pods"),
                json!({"gracePeriodSeconds": 0}),
            );
        }
        for (name, role) in self.list_roles() {
            for policy in get_array(&role["token_policies"]) {
                self.vault
                    .delete(&format!("sys/policies/acl/{}", get_string(policy)));
            }
            self.vault.delete(&format!("auth/kubernetes/role/{name}"));
        }
    }
}
