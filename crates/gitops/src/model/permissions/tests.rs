//! Tests of project and tenant restrictions.

use keymount_api::application::IN_CLUSTER_SERVER;
use serde_json::json;

use super::*;

/// Indexes projects in the trusted namespace `system`, from a map of names to specs.
fn build_index(specs: Value) -> Arc<ProjectIndex> {
    let mut projects: Vec<AppProject> = Vec::new();
    for (name, spec) in specs.as_object().unwrap() {
        let project = json!({"metadata": {"name": name, "namespace": "system"}, "spec": spec});
        projects.push(serde_json::from_value(project).unwrap());
    }
    Arc::new(ProjectIndex::new(vec!["system".into()], &projects))
}

fn resolve_permissions(
    index: &Arc<ProjectIndex>,
    namespace: &str,
    project: &str,
    parent: Option<&Permissions>,
) -> Result<Permissions, PermissionError> {
    let annotations = parent.map(|parent| {
        [(
            RESTRICTIONS_ANNOTATION.into(),
            parent.serialize_restrictions(),
        )]
        .into()
    });
    let metadata = ObjectMeta {
        namespace: Some(namespace.into()),
        annotations,
        ..ObjectMeta::default()
    };
    index.resolve_permissions(&metadata, project)
}

#[track_caller]
fn assert_denied(result: Result<Permissions, PermissionError>, expected: &str) {
    let message = result.err().unwrap().to_string();
    assert!(message.contains(expected), "{message}");
}

fn can_write(
    permissions: &Permissions,
    group: &str,
    kind: &str,
    namespace: &str,
    name: &str,
) -> bool {
    let id = ApplicationId::new("system", "app");
    let key = ResourceKey::new(group, kind, namespace, name);
    permissions
        .check_write(&id, &Cluster::new_unreachable(), &key)
        .is_ok()
}

fn build_team_spec() -> Value {
    json!({
        "sourceRepos": ["https://git.test/team/*", "!https://git.test/team/secret.git"],
        "destinations": [
            {"server": IN_CLUSTER_SERVER, "namespace": "team-*"},
            {"name": "in-cluster", "namespace": "system"},
        ],
        "namespaceResourceBlacklist": [{"group": "", "kind": "ResourceQuota"}],
        "sourceNamespaces": ["team-a"],
        "syncWindows": [],
    })
}

#[tokio::test]
async fn project_restricts_repositories_namespaces_and_kinds() {
    let index = build_index(json!({"team": build_team_spec()}));
    let team = resolve_permissions(&index, "system", "team", None).unwrap();
    let paths = [
        "team/a.git",
        "team/SECRET/",
        "other/a",
        "team/../other/a",
        "team/%2e%2e/other/a",
    ];
    let allowed = paths.map(|path| {
        team.check_repository(&format!("https://git.test/{path}"))
            .is_ok()
    });
    assert_eq!(allowed, [true, false, false, false, false]);
    assert!(can_write(&team, "apps", "Deployment", "team-a", "x"));
    assert!(!can_write(&team, "apps", "Deployment", "kube-system", "x"));
    assert!(!can_write(&team, "", "ResourceQuota", "team-a", "x"));
    assert!(!can_write(&team, "", "Namespace", "", "team-a"));
}

#[tokio::test]
async fn negated_destination_takes_precedence() {
    let all_kinds = json!([{"group": "*", "kind": "*"}]);
    let build_spec =
        |destinations| json!({"destinations": destinations, "clusterResourceWhitelist": all_kinds});
    let allow_all = json!({"server": "*", "namespace": "*"});
    let deny_system = json!({"server": "*", "namespace": "!kube-*"});
    let index = build_index(json!({
        "deny-namespace": build_spec(json!([allow_all, deny_system])),
        "deny-local": build_spec(json!([allow_all, {"server": "!https://kubernetes*", "namespace": "*"}])),
        "allow-other": build_spec(json!([{"server": "*", "namespace": "other"}, deny_system])),
        "deny-remote": build_spec(json!([{"server": "!https://prod*", "namespace": "*"}])),
    }));
    let check_resources = |project| {
        let permissions = resolve_permissions(&index, "system", project, None).unwrap();
        [
            ("ConfigMap", "shop", "x"),
            ("ConfigMap", "kube-system", "x"),
            ("Namespace", "", "kube-system"),
            ("Node", "", "x"),
        ]
        .map(|(kind, namespace, name)| can_write(&permissions, "", kind, namespace, name))
    };
    assert_eq!(
        check_resources("deny-namespace"),
        [true, false, false, true]
    );
    assert_eq!(check_resources("allow-other"), [false, false, false, true]);
    assert_eq!(check_resources("deny-local"), [false; 4]);
    assert_eq!(check_resources("deny-remote"), [true; 4]);
}

#[tokio::test]
async fn child_cannot_escalate_through_project_or_namespace() {
    let index = build_index(json!({"team": build_team_spec(), "other": build_team_spec()}));
    let parent = resolve_permissions(&index, "system", "team", None).unwrap();
    let child = resolve_permissions(&index, "system", "default", Some(&parent)).unwrap();
    let grandchild = resolve_permissions(&index, "system", "other", Some(&child)).unwrap();
    assert!(!can_write(&child, "", "Secret", "kube-system", "x"));
    assert!(!grandchild.is_only_bound_by("other"));
    assert_eq!(
        ["team", "default", "other", "new"].map(|name| can_write(
            &child,
            GROUP,
            "AppProject",
            "system",
            name
        )),
        [false, false, false, true]
    );

    let tenant = resolve_permissions(&index, "team-a", "team", None).unwrap();
    let tenant_child = resolve_permissions(&index, "system", "default", Some(&tenant)).unwrap();
    assert_eq!(tenant_child.tenant(), Some("team-a"));
    assert_denied(
        resolve_permissions(&index, "team-b", "default", Some(&tenant)),
        "cannot act as",
    );
    assert_denied(
        resolve_permissions(&index, "team-b", "team", None),
        "sourceNamespaces",
    );
}

#[test]
fn project_with_unsupported_restriction_is_rejected() {
    let index = build_index(json!({"signed": {"signatureKeys": [{"keyID": "A"}]}}));
    assert_denied(
        resolve_permissions(&index, "system", "signed", None),
        "spec.signatureKeys is not supported",
    );
    assert_denied(
        resolve_permissions(&index, "system", "absent", None),
        "no AppProject",
    );
    assert!(
        !resolve_permissions(&index, "system", "default", None)
            .unwrap()
            .is_restricted()
    );
}

#[test]
fn child_guard_mode_is_at_least_that_of_restricted_or_explicit_ancestor() {
    let build_open_spec = |guard: Value| {
        json!({
            "sourceRepos": ["*"],
            "destinations": [{"server": "*", "namespace": "*"}],
            "clusterResourceWhitelist": [{"group": "*", "kind": "*"}],
            "guard": guard,
        })
    };
    let index = build_index(json!({
        "team": build_team_spec(),
        "open": build_open_spec(Value::Null),
        "warn": build_open_spec(json!("warn")),
        "strict": build_open_spec(json!("strict")),
    }));
    for (parent_project, child_project, expected) in [
        ("default", "warn", GuardMode::Warn),
        ("open", "warn", GuardMode::Warn),
        ("team", "warn", GuardMode::Standard),
        ("strict", "warn", GuardMode::Strict),
        ("warn", "default", GuardMode::Standard),
        ("warn", "strict", GuardMode::Strict),
    ] {
        let parent = resolve_permissions(&index, "system", parent_project, None).unwrap();
        let child = resolve_permissions(&index, "system", child_project, Some(&parent)).unwrap();
        assert_eq!(
            child.guard, expected,
            "{child_project} under {parent_project}"
        );
    }
}

#[tokio::test]
async fn values_sources_are_limited_to_objects_readable_by_workloads() {
    let mut secrets_only = build_team_spec();
    secrets_only["namespaceResourceWhitelist"] = json!([{"group": "", "kind": "Secret"}]);
    let index = build_index(json!({"team": build_team_spec(), "secrets-only": secrets_only}));
    let id = ApplicationId::new("system", "app");
    let check_reads = |namespace, project, parent| {
        let permissions = resolve_permissions(&index, namespace, project, parent).unwrap();
        ["system", "team-a", "team-b", "other"].map(|secret_namespace| {
            let key = ResourceKey::new("", "Secret", secret_namespace, "db");
            permissions
                .check_values_source(&id, &Cluster::new_unreachable(), &key)
                .is_ok()
        })
    };
    let team = resolve_permissions(&index, "system", "team", None).unwrap();
    assert_eq!(check_reads("system", "default", None), [true; 4]);
    assert_eq!(
        check_reads("system", "team", None),
        [false, true, true, false]
    );
    assert_eq!(
        check_reads("system", "default", Some(&team)),
        [false, true, true, false]
    );
    assert_eq!(
        check_reads("team-a", "default", None),
        [false, true, false, false]
    );
    assert_eq!(check_reads("system", "secrets-only", None), [false; 4]);
}
