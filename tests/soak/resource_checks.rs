//! Checks what the controller writes: the Applications' objects and the synced Secrets.

use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::*;

use crate::context::{SoakContext, get_name, try_call_api, try_list_objects};
use crate::fault_timeline::GRACE_PERIOD;
use crate::git_workload::{APPLICATION_NAMES, DesiredTree, RESOURCES, VERSION_ANNOTATION};
use crate::pods::SYNCED_SECRET_NAMES;
use crate::results::Invariant;
use keymount_harness::*;

/// Each object's metadata, by `resource/name`.
type LiveObjects = BTreeMap<String, Value>;

#[derive(Default)]
pub(crate) struct ResourceChecker {
    last: LiveObjects,
    deletions: BTreeMap<String, usize>,
}

impl ResourceChecker {
    pub(crate) fn run_checks(&mut self, context: &SoakContext) {
        let was_fault_free = context.timeline.compute_time_since_fault() > GRACE_PERIOD;
        let Some(live) = list_live_objects(context) else {
            return;
        };
        let commits = context.history.0.lock().clone();

        let count_removals = |key: &String| {
            commits
                .windows(2)
                .filter(|pair| pair[0].1.contains_key(key) && !pair[1].1.contains_key(key))
                .count()
        };

        // The controller may lag by several commits, so an object may be deleted once per removal
        // from git.
        for (key, before) in &self.last {
            let deletions = self.deletions.entry(key.clone()).or_default();
            if live.get(key).is_none_or(|now| now["uid"] != before["uid"]) {
                context.results.increment("objects deleted");
                *deletions += 1;
            }
            let violation = (*deletions > count_removals(key))
                .then(|| format!("{key} was deleted while it was in git"));
            context
                .results
                .record_check(Invariant::NoWrongDeletion, violation);
        }

        if was_fault_free && context.timeline.compute_time_since_fault() > GRACE_PERIOD {
            let oldest_index = commits
                .iter()
                .rposition(|(pushed, _)| pushed.elapsed() > GRACE_PERIOD)
                .unwrap_or_default();
            let recent: Vec<_> = commits[oldest_index..]
                .iter()
                .map(|(_, tree)| tree)
                .collect();
            context
                .results
                .record_check(Invariant::Converges, find_differences(&live, &recent));
            // A removal that the controller never observed does not justify a later deletion.
            for key in live
                .keys()
                .filter(|key| recent.iter().all(|tree| tree.contains_key(*key)))
            {
                self.deletions.insert(key.clone(), count_removals(key));
            }
            SYNCED_SECRET_NAMES
                .into_iter()
                .for_each(|name| check_synced_secret(context, name));
        }
        self.last = live;
    }
}

fn list_live_objects(context: &SoakContext) -> Option<LiveObjects> {
    let mut live = LiveObjects::new();
    for resource in RESOURCES {
        for mut object in try_list_objects(
            &context
                .fixture
                .get_api_path(&format!("{resource}?labelSelector=keymount.dev/managed")),
        )? {
            live.insert(
                format!("{resource}/{}", get_name(&object)),
                object["metadata"].take(),
            );
        }
    }
    Some(live)
}

/// Returns the objects whose live version matches none of `trees`.
fn find_differences(live: &LiveObjects, trees: &[&DesiredTree]) -> Vec<String> {
    let keys: BTreeSet<_> = trees
        .iter()
        .flat_map(|tree| tree.keys())
        .chain(live.keys())
        .collect();
    let describe_difference = |key: &String| {
        let found = live
            .get(key)
            .map(|metadata| get_string(&metadata["annotations"][VERSION_ANNOTATION]));
        let matches = trees
            .iter()
            .any(|tree| tree.get(key).map(|version| version.to_annotation()) == found);
        (!matches).then(|| format!("{key} is behind git, at {found:?}"))
    };
    keys.into_iter().filter_map(describe_difference).collect()
}

fn check_synced_secret(context: &SoakContext, name: &str) {
    let Some(secret) = try_call_api(
        "GET",
        &context.fixture.get_api_path(&format!("secrets/{name}")),
        Value::Null,
    ) else {
        return;
    };
    let value = String::from_utf8(
        BASE64_STANDARD
            .decode(get_string(&secret["data"]["shared"]))
            .unwrap(),
    )
    .unwrap();
    let violation = context
        .static_secrets
        .synced
        .is_outdated(&value)
        .then(|| format!("the Secret {name} is outdated or gone"));
    context
        .results
        .record_check(Invariant::CurrentValue, violation);
}

/// Returns each difference from the latest commit, including differences in ownership.
pub(crate) fn find_unsynced_resources(context: &SoakContext) -> Vec<String> {
    let (live, tree) = (
        wait_for_value("objects can be listed", || list_live_objects(context)),
        context.history.get_tree(0),
    );
    let mut found = find_differences(&live, &[&tree]);
    for directory in APPLICATION_NAMES {
        let app = context.fixture.get_application(directory);
        let status = app.get_status();
        let owned = get_array(&status["resources"])
            .iter()
            .filter(|entry| entry["owned"] == true);
        let declared = tree.iter().filter(|(_, version)| version.app == directory);
        let owned: BTreeSet<_> = owned.map(|entry| entry["uid"].as_str()).collect();
        if owned
            != declared
                .map(|(key, _)| live.get(key)?["uid"].as_str())
                .collect()
        {
            found.push(format!(
                "the inventory of {} is not what git declares",
                app.name
            ));
        }
        if app.get_condition_message("Ready").is_none() {
            found.push(format!(
                "{} is not Ready: {}",
                app.name, status["conditions"]
            ));
        }
    }
    found
}
