//! Finds the tokens, leases, mounts and objects that remain after all pods are deleted.

use std::collections::HashSet;
use std::fs;
use std::time::{Duration, UNIX_EPOCH};

use crate::canaries::list_state_records;
use crate::context::{SoakContext, get_name};
use crate::credentials::list_database_users;
use crate::raft::AUDIT_LOG;
use crate::results::Invariant;
use keymount_harness::*;

/// Returns the violations of each leak invariant. `users` are the database users that pods
/// received. Other users are ignored, because Vault orphans a user that it was creating when it was
/// killed.
pub(crate) fn find_leaks(
    context: &SoakContext,
    users: HashSet<String>,
) -> Vec<(Invariant, Vec<String>)> {
    let SoakContext {
        fixture, postgres, ..
    } = context;
    let tokens = list_login_tokens(context)
        .into_iter()
        .filter(|token| !is_login_response_lost(context, token))
        .map(|token| {
            format!(
                "the token {} of {} is left, from {}",
                token["accessor"], token["meta"]["role"], token["issue_time"]
            )
        });

    let mut leases = Vec::new();
    for role in ["app", "long"] {
        let prefix = format!("{}/creds/{role}", postgres.mount);
        let ids = fixture.vault.list(&format!("sys/leases/lookup/{prefix}"));
        leases.extend(
            ids.iter()
                .map(|id| format!("the lease {prefix}/{id} is left")),
        );
    }
    leases.extend(
        list_database_users(context, "true")
            .intersection(&users)
            .map(|user| format!("the user {user} is left")),
    );

    let mounts = fs::read_to_string("/proc/mounts").unwrap();
    let mounts = mounts
        .lines()
        .filter(|line| line.contains("kubernetes.io~csi"))
        .map(String::from);
    let records = [list_state_records("pods"), list_state_records("tokens")]
        .concat()
        .into_iter()
        .map(|file| file.display().to_string());
    let objects = ["pods", "secretproviderclasspodstatuses", "secrets"]
        .into_iter()
        .flat_map(|resource| {
            let list = fixture.get_object(resource);
            get_array(&list["items"])
                .iter()
                .map(|object| format!("{resource}/{}", get_name(object)))
                .collect::<Vec<_>>()
        });
    let leaked_items = mounts
        .chain(records)
        .chain(objects)
        .map(|description| format!("{description} is left"));
    vec![
        (Invariant::NoLeakedToken, tokens.collect()),
        (Invariant::NoLeakedLease, leases),
        (Invariant::NoLeakedMount, leaked_items.collect()),
    ]
}

pub(crate) fn count_lost_login_responses(context: &SoakContext) {
    for _ in list_login_tokens(context)
        .iter()
        .filter(|token| is_login_response_lost(context, token))
    {
        context
            .results
            .increment("tokens whose login response was lost in a fault");
    }
}

fn list_login_tokens(context: &SoakContext) -> Vec<Value> {
    let vault = &context.fixture.vault;
    let look_up = |accessor| {
        let token = wait_for_value("Vault responds to the token lookup", || {
            match vault.try_call(
                "POST",
                "auth/token/lookup-accessor",
                json!({"accessor": accessor}),
            ) {
                Err(error) if !(400..410).contains(&error.status) => None,
                response => Some(response),
            }
        });
        // If Vault loses leadership during a revocation, it rejects the token from then on but
        // still lists it.
        let is_valid_login =
            |token: &Value| token["path"] == "auth/kubernetes/login" && token["num_uses"] != -1;
        Some(token.ok()?["data"].take()).filter(is_valid_login)
    };
    let accessors = vault.list("auth/token/accessors");
    assert!(!accessors.is_empty(), "not even the root token is listed");
    accessors.into_iter().filter_map(look_up).collect()
}

/// Returns whether `token` was issued during a fault and never used. keymount cannot revoke a token
/// whose login response was lost.
fn is_login_response_lost(context: &SoakContext, token: &Value) -> bool {
    let issued = UNIX_EPOCH + Duration::from_secs(token["creation_time"].as_u64().unwrap());
    let entries = || read_log_entries(&get_lab_path(AUDIT_LOG), &get_string(&token["accessor"]));
    let is_use = |entry: &Value| {
        entry["type"] == "request" && entry["auth"]["accessor"] == token["accessor"]
    };
    context.timeline.could_lose_response_at(issued) && !entries().iter().any(is_use)
}
