//! Compares keymount's evaluation of ACL policies with Vault's.

use keymount_policy::acl::{Acl, AclPolicy, EntityIdentity};

use keymount_harness::*;

#[test]
fn acl_evaluation_matches_vault_for_random_policies() {
    let fixture = TestFixture::new("precedence");
    let name = &fixture.name;
    let vault = &fixture.vault;
    let mut rng = fastrand::Rng::with_seed(7);
    let accessor = get_string(&vault.read("sys/auth")["data"]["kubernetes/"]["accessor"]);
    let [own_template, foreign_template] = [&*accessor, "other"].map(|mount_accessor| {
        format!("{{{{identity.entity.aliases.{mount_accessor}.metadata.service_account_name}}}}")
    });
    let names = [0, 1, 2].map(|index| format!("{name}-{index}"));
    fixture.write_role(
        name,
        json!({"token_policies": names, "token_no_default_policy": true}),
    );
    let jwt = run_command(&[
        "kubectl",
        "-n",
        name,
        "create",
        "token",
        "app",
        "--audience",
        "vault",
    ]);
    let login = vault.write(
        "auth/kubernetes/login",
        json!({"role": name, "jwt": jwt.trim()}),
    );
    let identity = EntityIdentity::for_service_account(&accessor, name, "app", false);

    let generate_path = |rng: &mut fastrand::Rng, elements: &[&str], endings: &[&str]| {
        let elements =
            Vec::from_iter((0..rng.usize(1..=3)).map(|_| *rng.choice(elements).unwrap()));
        (elements.join("/") + rng.choice(endings).unwrap()).replace("+*", "+")
    };
    let mut granted_count = 0;
    for round in 0..60 {
        let policies = names.each_ref().map(|name| {
            let rules = Vec::from_iter((0..5).map(|_| {
                let elements = [
                    "a",
                    "a",
                    "app",
                    "b",
                    "+",
                    "+",
                    "+a",
                    "*",
                    &own_template,
                    &foreign_template,
                ];
                let choices = [
                    "read", "read", "list", "list", "update", "create", "patch", "sudo", "deny",
                ];
                let capabilities =
                    Vec::from_iter((0..rng.usize(1..=2)).map(|_| rng.choice(choices).unwrap()));
                (
                    generate_path(&mut rng, &elements, &["", "", "", "*", "/*", "/"]),
                    json!({"capabilities": capabilities}),
                )
            }));
            let format_hcl = |(path, body): &(String, Value)| {
                format!(
                    "path {path:?} {{ capabilities = {}, }} ",
                    body["capabilities"]
                )
            };
            let text = match round % 3 {
                0 => json!({"path": Value::from_iter(rules)}).to_string(),
                _ => rules.iter().map(format_hcl).collect(),
            };
            vault.write(&format!("sys/policies/acl/{name}"), json!({"policy": text}));
            AclPolicy::parse(name, &text).unwrap()
        });
        let paths =
            Vec::from_iter((0..40).map(|_| {
                generate_path(&mut rng, &["a", "a", "app", "b", "c", "+a"], &["", "", "/"])
            }));
        let response = vault.write(
            "sys/capabilities",
            json!({"token": login["auth"]["client_token"], "paths": paths}),
        );
        let acl = Acl::new(&policies, &identity);
        for path in &paths {
            let mut actual = Vec::from_iter(acl.evaluate_path(path).capabilities.names());
            actual.sort_unstable();
            if actual.is_empty() {
                actual.push("deny");
            } else {
                granted_count += 1;
            }
            assert_eq!(
                json!(actual),
                response["data"][path],
                "{path} under {:#?}",
                policies.each_ref().map(|policy| &policy.text)
            );
        }
    }
    assert!(
        granted_count > 1000,
        "only {granted_count} paths matched a rule"
    );
}
