//! The kinds of pod, and their creation and deletion.

use fastrand::Rng;

use crate::context::{SoakContext, get_name, try_call_api, try_list_objects};
use keymount_harness::*;

/// The number of short-lived pods. One pod of each kind also runs for the whole test.
const SHORT_LIVED_POD_COUNT: usize = 6;
/// The command that each container executes after it copies its initial files to
/// `INITIAL_FILES_DIRECTORY`.
pub(crate) const CONTAINER_COMMAND: &str = "/bin/sleep\x001000000\0";
pub(crate) const INITIAL_FILES_DIRECTORY: &str = "/dev/shm";
/// The Secret that pods sync, and one that a ServiceAccount syncs.
pub(crate) const SYNCED_SECRET_NAMES: [&str; 2] = ["mirrored", "podless"];

pub(crate) struct PodKind {
    pub name: &'static str,
    pub files: &'static [&'static str],
    pub variables: &'static [&'static str],
}

const LOGIN_KEYS: &[&str] = &["value", "username", "password"];

/// The database user of `lease` has a TTL of 20 s and a max TTL of 60 s. The other users, and all
/// tokens except those of `brief`, are valid for hours, so a missed revocation is still visible at
/// the end.
pub(crate) const POD_KINDS: [PodKind; 8] = [
    PodKind {
        name: "static",
        files: &["value"],
        variables: &[],
    },
    PodKind {
        name: "lease",
        files: LOGIN_KEYS,
        variables: &[],
    },
    PodKind {
        name: "long",
        files: LOGIN_KEYS,
        variables: &[],
    },
    PodKind {
        name: "brief",
        files: LOGIN_KEYS,
        variables: &[],
    },
    PodKind {
        name: "certificate",
        files: &["value", "tls.crt", "tls.key"],
        variables: &[],
    },
    PodKind {
        name: "mirrored",
        files: &["shared"],
        variables: &["shared"],
    },
    PodKind {
        name: "files",
        files: LOGIN_KEYS,
        variables: &[],
    },
    PodKind {
        name: "variables",
        files: &[],
        variables: LOGIN_KEYS,
    },
];

impl PodKind {
    /// Returns the kind whose name is the prefix of `pod`.
    pub(crate) fn from_pod_name(pod: &str) -> &'static Self {
        POD_KINDS
            .iter()
            .find(|kind| pod.split('-').next() == Some(kind.name))
            .unwrap()
    }
}

pub(crate) fn build_class_entry(name: &str, path: &str) -> String {
    format!("- {{objectName: {name}, secretPath: {path}, secretKey: value}}\n")
}

pub(crate) fn apply_classes(
    SoakContext {
        fixture,
        postgres,
        static_secrets,
        ..
    }: &SoakContext,
) {
    postgres.write_role(fixture, "long", "24h", "24h");
    fixture.write_role("brief", json!({"token_ttl": "20s", "token_max_ttl": "50s"}));
    let (value, shared) = (
        build_class_entry("value", &static_secrets.private.path),
        build_class_entry("shared", &static_secrets.synced.path),
    );
    let long_lease_entries = postgres.build_class_entries("creds/long") + &value;
    fixture.apply_class("static", &value);
    fixture.apply_class(
        "lease",
        &(postgres.build_class_entries("creds/app") + &value),
    );
    fixture.apply_class("long", &long_lease_entries);
    fixture.apply_class_with(
        "brief",
        &long_lease_entries,
        json!({"parameters": {"roleName": "brief"}}),
    );
    fixture.apply_class(
        "certificate",
        &(fixture.build_certificate_entries(&fixture.enable_pki(), "40s") + &value),
    );

    // The controller persists no tokens, so the token of a killed controller must expire.
    fixture.write_role(
        "podless",
        json!({"bound_service_account_names": "podless", "token_ttl": "30s"}),
    );
    for (name, role) in SYNCED_SECRET_NAMES
        .into_iter()
        .zip([fixture.name.as_str(), "podless"])
    {
        let secret = json!({"secretName": name, "type": "Opaque", "data": [{"objectName": "shared", "key": "shared"}]});
        fixture.apply_class_with(
            name,
            &shared,
            json!({"parameters": {"roleName": role}, "secretObjects": [secret]}),
        );
    }
    let account =
        json!({"metadata": {"name": "podless", "annotations": {"keymount.dev/mirror": "podless"}}});
    call_api("POST", &fixture.get_api_path("serviceaccounts"), account);
}

pub(crate) fn build_pod(
    SoakContext {
        fixture,
        postgres,
        static_secrets,
        ..
    }: &SoakContext,
    name: &str,
) -> Value {
    let kind = PodKind::from_pod_name(name).name;
    let (value, database) = (&static_secrets.private.path, &postgres.mount);
    let mut annotations = json!({"keymount.dev/inject": "true", "keymount.dev/role": fixture.name});
    let mut variables = vec![json!({"name": "POD", "value": name})];
    let mut pod = fixture.build_pod(name, kind);
    match kind {
        "mirrored" => variables
            .push(json!({"name": "shared", "valueFrom": {"secretKeyRef": {"name": kind, "key": "shared"}}})),
        "files" => {
            let login = format!("{database}/creds/app");
            for (file, path, field) in [
                ("value", value, "data.value"),
                ("username", &login, "username"),
                ("password", &login, "password"),
            ] {
                annotations[format!("vault.hashicorp.com/agent-inject-secret-{file}")] = path.as_str().into();
                annotations[format!("vault.hashicorp.com/agent-inject-template-{file}")] =
                    format!("{{{{ with secret {path:?} }}}}{{{{ .Data.{field} }}}}{{{{ end }}}}").into();
            }
            annotations["vault.hashicorp.com/secret-volume-path"] = "/secrets".into();
            pod = fixture.build_annotated_pod(name, annotations, json!({}));
        }
        "variables" => {
            let login = format!("{database}/creds/long");
            for (key, path) in LOGIN_KEYS.iter().zip([value, &login, &login]) {
                variables.push(json!({"name": key, "value": format!("vault:{path}#{key}")}));
            }
            pod = fixture.build_annotated_pod(name, annotations, json!({}));
        }
        _ => {}
    }
    let script = format!(
        "cp /secrets/* {INITIAL_FILES_DIRECTORY}; exec {}",
        CONTAINER_COMMAND.replace('\0', " ")
    );
    let container = &mut pod["spec"]["containers"][0];
    container["command"] = json!(["sh", "-c", script]);
    container["env"] = variables.into();
    pod
}

pub(crate) fn start_long_running_pods(context: &SoakContext) {
    for kind in &POD_KINDS {
        let pod = build_pod(context, &format!("{}-permanent", kind.name));
        wait_for_value("the pod is admitted", || {
            try_call_api("POST", &context.fixture.get_api_path("pods"), pod.clone())
        });
    }
    wait_until("the first pods run", || {
        list_pending_pods(context).is_empty()
    });
}

pub(crate) struct PodChurn {
    rng: Rng,
    pod_names: Vec<String>,
    created_count: usize,
}

impl PodChurn {
    pub(crate) fn new(rng: Rng) -> Self {
        Self {
            rng,
            pod_names: Vec::new(),
            created_count: 0,
        }
    }

    /// Deletes a random pod, running or not and sometimes by force, and creates another.
    pub(crate) fn replace_random_pod(&mut self, context: &SoakContext) {
        let (index, is_forced) = (
            self.rng.usize(..SHORT_LIVED_POD_COUNT),
            self.rng.u8(..4) == 0,
        );
        let kind = self.rng.choice(&POD_KINDS).unwrap().name;
        if self.pod_names.len() == SHORT_LIVED_POD_COUNT {
            let pod = context
                .fixture
                .get_api_path(&format!("pods/{}", self.pod_names[index]));
            if is_forced {
                context
                    .force_deleted_pods
                    .lock()
                    .insert(self.pod_names[index].clone());
            }
            if try_call_api(
                "DELETE",
                &pod,
                json!({"gracePeriodSeconds": u8::from(!is_forced)}),
            )
            .is_none()
            {
                return;
            }
            self.pod_names.remove(index);
        }
        self.created_count += 1;
        let name = format!("{kind}-{}", self.created_count);
        let created = try_call_api(
            "POST",
            &context.fixture.get_api_path("pods"),
            build_pod(context, &name),
        );
        context.results.increment(if created.is_some() {
            "pods created"
        } else {
            "pods not admitted"
        });
        self.pod_names.push(name);
    }
}

pub(crate) fn list_pending_pods(context: &SoakContext) -> Vec<String> {
    let pods = wait_for_value("pods can be listed", || {
        try_list_objects(&context.fixture.get_api_path("pods"))
    });
    let is_waiting = |pod: &&Value| {
        pod["status"]["phase"] != "Running" && pod["metadata"]["deletionTimestamp"].is_null()
    };
    let describe_pending_pod = |pod| {
        let name = get_name(pod);
        format!(
            "{name} has not started: {:?}",
            context.fixture.list_events(&name, "FailedMount").last()
        )
    };
    pods.iter()
        .filter(is_waiting)
        .map(describe_pending_pod)
        .collect()
}

pub(crate) fn delete_all_pods(context: &SoakContext) {
    context.fixture.delete_object("pods");
    context.fixture.delete_object("serviceaccounts/podless");
}
