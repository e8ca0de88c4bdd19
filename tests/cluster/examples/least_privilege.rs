//! Checks that every grant in a generated policy is necessary.

use std::collections::BTreeSet;

use regex::Regex;

use super::*;

/// One `path` block of a role's policy.
struct PolicyGrant {
    path: String,
    role: Value,
    policy_path: String,
    original_policy: String,
    policy_without_grant: String,
}

impl ExampleFixture {
    /// Asserts that the README in `directory` granted exactly `paths`. Then removes each grant in
    /// turn, and asserts that a new pod fails to mount and that both `policy audit` and `explain`
    /// name the path. Finally, waits until all pods have started again.
    pub(crate) fn assert_each_grant_is_required(&self, directory: &str, paths: &[impl AsRef<str>]) {
        let mut grants = self.list_grants();
        grants.retain(|grant| directory == "." || grant.path.ends_with(directory));
        let mut expected: Vec<_> = paths.iter().map(AsRef::as_ref).collect();
        expected.sort();
        assert_eq!(
            grants.iter().map(|grant| &grant.path).collect::<Vec<_>>(),
            expected
        );

        let pod_count = self.list_pods().len();
        assert_eq!(self.list_audit_errors(directory), BTreeSet::new());
        for grant in &grants {
            self.vault.write(
                &grant.policy_path,
                json!({"policy": grant.policy_without_grant}),
            );
            self.recreate_pods(&grant.role);
            let pod = self.wait_for_denied_pod(&grant.path);
            assert_eq!(
                self.list_audit_errors(directory),
                BTreeSet::from([format!("missing-grant {}", grant.path)])
            );

            let [namespace, name] =
                ["namespace", "name"].map(|field| get_string(&pod["metadata"][field]));
            let result = self.run_keymount(&[
                "explain",
                &format!("pod/{name}"),
                "-n",
                &namespace,
                "--format=json",
            ]);
            let report = result.parse_json();
            let output = result.assert_exit_code(1);
            let cause = &report["cause"];
            assert_eq!(cause["link"], "policy", "{output}");
            assert_contains_all(&get_string(&cause["message"]), &[&grant.path]);
            self.vault
                .write(&grant.policy_path, json!({"policy": grant.original_policy}));
        }
        self.wait_for_started_pods(pod_count);
    }

    /// Lists the grants of the example's roles, sorted by path.
    fn list_grants(&self) -> Vec<PolicyGrant> {
        let path_block = Regex::new(r#"path "([^"]+)" \{[^}]*\}"#).unwrap();
        let mut grants = Vec::new();
        for (_, role) in self.list_roles() {
            for name in get_array(&role["token_policies"]) {
                let policy_path = format!("sys/policies/acl/{}", get_string(name));
                let policy = get_string(&self.vault.read(&policy_path)["data"]["policy"]);
                grants.extend(
                    path_block
                        .captures_iter(&policy)
                        .map(|captures| PolicyGrant {
                            path: captures[1].into(),
                            role: role.clone(),
                            policy_path: policy_path.clone(),
                            original_policy: policy.clone(),
                            policy_without_grant: policy
                                .replace(&captures[0], "# Removed by the test."),
                        }),
                );
            }
        }
        grants.sort_by(|a, b| a.path.cmp(&b.path));
        grants
    }

    /// Runs `policy audit` with the README's arguments to `policy apply`, and returns each error as
    /// `<rule> <path>`.
    fn list_audit_errors(&self, directory: &str) -> BTreeSet<String> {
        let commands = self.read_readme_commands(directory);
        let arguments = commands
            .lines()
            .find_map(|line| line.strip_prefix("keymount policy apply "))
            .unwrap();
        let audit: Vec<_> = ["policy", "audit", "--format=json"]
            .into_iter()
            .chain(arguments.split(' '))
            .collect();
        let report = run_keymount(&self.repo.directory().join(directory), &audit).parse_json();
        let errors = get_array(&report["findings"])
            .iter()
            .filter(|finding| finding["severity"] == "error");
        errors
            .map(|finding| {
                format!(
                    "{} {}",
                    get_string(&finding["rule"]),
                    get_string(&finding["path"])
                )
            })
            .collect()
    }

    /// Recreates the pods that log in with `role`.
    fn recreate_pods(&self, role: &Value) {
        for pod in self.list_pods() {
            let metadata = &pod["metadata"];
            let account = &pod["spec"]["serviceAccountName"];
            if !get_array(&role["bound_service_account_namespaces"])
                .contains(&metadata["namespace"])
                || !get_array(&role["bound_service_account_names"]).contains(account)
            {
                continue;
            }
            let pods = format!(
                "/api/v1/namespaces/{}/pods",
                get_string(&metadata["namespace"])
            );
            call_api(
                "DELETE",
                &format!("{pods}/{}", get_string(&metadata["name"])),
                json!({"gracePeriodSeconds": 0}),
            );
            if metadata["ownerReferences"][0]["kind"] == "Job" {
                // A completed Job does not replace its pod, so this creates a copy of the Job.
                let jobs = format!(
                    "/apis/batch/v1/namespaces/{}/jobs",
                    get_string(&metadata["namespace"])
                );
                let mut job = call_api(
                    "GET",
                    &format!(
                        "{jobs}/{}",
                        get_string(&metadata["ownerReferences"][0]["name"])
                    ),
                    Value::Null,
                );
                let template = merge_json(
                    job["spec"]["template"].take(),
                    json!({"metadata": {"labels": null}}),
                );
                call_api(
                    "POST",
                    &jobs,
                    json!({"metadata": {"generateName": "again-"}, "spec": {"template": template}}),
                );
            }
        }
    }

    /// Waits for a pending pod whose mount error names `path`.
    fn wait_for_denied_pod(&self, path: &str) -> Value {
        let is_denied = |pod: &Value| {
            let [namespace, uid] =
                ["namespace", "uid"].map(|field| get_string(&pod["metadata"][field]));
            let query = format!("fieldSelector=involvedObject.uid={uid},reason=FailedMount");
            let events = call_api(
                "GET",
                &format!("/api/v1/namespaces/{namespace}/events?{query}"),
                Value::Null,
            );
            get_array(&events["items"])
                .iter()
                .any(|event| get_string(&event["message"]).contains(path))
        };
        wait_for_value(&format!("a pod is denied {path}"), || {
            self.list_pods()
                .into_iter()
                .filter(|pod| pod["status"]["phase"] == "Pending")
                .find(is_denied)
        })
    }
}
