//! Generates commits in a repository with three Applications.

use std::collections::BTreeMap;
use std::time::Instant;

use fastrand::Rng;
use parking_lot::Mutex;

use crate::context::SoakContext;
use keymount_harness::manifests::*;
use keymount_harness::*;

/// The Applications' directories. The last contains a Helm chart.
pub(crate) const APPLICATION_NAMES: [&str; 3] = ["one", "two", "chart"];
pub(crate) const RESOURCES: [&str; 2] = ["configmaps", "deployments"];
/// The annotation that holds an object's `ObjectVersion`.
pub(crate) const VERSION_ANNOTATION: &str = "soak.test/version";
/// Bounds the work per commit, so that the controller's memory should stay constant.
const MAX_OBJECTS: usize = 30;

#[derive(Clone, PartialEq)]
pub(crate) struct ObjectVersion {
    pub app: &'static str,
    edit: usize,
}

impl ObjectVersion {
    pub(crate) fn to_annotation(&self) -> String {
        format!("{}/{}", self.app, self.edit)
    }
}

/// The objects that a commit declares, by `resource/name`.
pub(crate) type DesiredTree = BTreeMap<String, ObjectVersion>;

/// The tree of each commit, with the time just before it was pushed.
pub(crate) struct CommitHistory(pub Mutex<Vec<(Instant, DesiredTree)>>);

impl CommitHistory {
    /// Creates the Applications. Each has one object that is never removed, because an empty render
    /// requires confirmation.
    pub(crate) fn start(fixture: &GitOpsFixture) -> Self {
        let mut tree: DesiredTree = APPLICATION_NAMES
            .map(|app| {
                (
                    format!("configmaps/anchor-{app}"),
                    ObjectVersion { app, edit: 0 },
                )
            })
            .into();
        tree.extend((0..18).map(|index| {
            (
                format!("{}/first-{index}", RESOURCES[index % 2]),
                ObjectVersion {
                    app: APPLICATION_NAMES[index % 3],
                    edit: 0,
                },
            )
        }));
        APPLICATION_NAMES
            .iter()
            .for_each(|app| write_application_directory(fixture, &tree, app, ""));
        fixture.repo.commit();
        APPLICATION_NAMES
            .map(|app| fixture.create_application(app, json!({})))
            .into_iter()
            .for_each(|app| drop(app.wait_until_ready()));
        Self(Mutex::new(vec![(Instant::now(), tree)]))
    }

    /// Returns the tree `steps` commits before the latest one.
    pub(crate) fn get_tree(&self, steps: usize) -> DesiredTree {
        let commits = self.0.lock();
        commits[commits.len().saturating_sub(1 + steps)].1.clone()
    }
}

fn write_application_directory(
    fixture: &GitOpsFixture,
    tree: &DesiredTree,
    app: &str,
    extra_text: &str,
) {
    let build_manifest = |(key, version): (&String, &ObjectVersion)| {
        let object = match key.split_once('/').unwrap() {
            ("configmaps", name) => build_config_map(name, &version.edit.to_string()),
            (_, name) => build_deployment(name, 0),
        };
        object.with_patch(
            json!({"metadata": {"annotations": {VERSION_ANNOTATION: version.to_annotation()}}}),
        )
    };
    let objects: Vec<_> = tree
        .iter()
        .filter(|(_, version)| version.app == app)
        .map(build_manifest)
        .collect();
    let text = join_documents(&objects) + extra_text;
    match app {
        "chart" => fixture.write_chart(app, "1.0.0", &text),
        _ => fixture
            .repo
            .write_file(&format!("{app}/objects.yaml"), text),
    };
}

pub(crate) struct CommitGenerator {
    rng: Rng,
    edit_count: usize,
    password: Option<String>,
}

impl CommitGenerator {
    pub(crate) fn new(rng: Rng) -> Self {
        Self {
            rng,
            edit_count: 0,
            password: None,
        }
    }

    /// Commits one random change. Some commits also break one Application until the next commit.
    pub(crate) fn commit_random_change(&mut self, context: &SoakContext) {
        self.edit_count += 1;
        let mut tree = context.history.get_tree(0);
        let edit = self.edit_count;
        let app = self.rng.choice(APPLICATION_NAMES).unwrap();
        let movable: Vec<_> = tree
            .keys()
            .filter(|key| !key.contains("anchor"))
            .cloned()
            .collect();
        let change = match (self.rng.u8(..10), self.rng.choice(movable)) {
            (0..2, Some(key)) => {
                tree.get_mut(&key).unwrap().edit = edit;
                "change"
            }
            (2..5, Some(key)) => {
                let others: Vec<_> = APPLICATION_NAMES
                    .into_iter()
                    .filter(|app| *app != tree[&key].app)
                    .collect();
                tree.get_mut(&key).unwrap().app = self.rng.choice(others).unwrap();
                "move"
            }
            (5..7, _) => {
                tree = context.history.get_tree(1);
                "revert"
            }
            (roll, Some(key)) if roll == 7 || tree.len() >= MAX_OBJECTS => {
                tree.remove(&key);
                "remove"
            }
            _ => {
                tree.insert(
                    format!("{}/added-{edit}", self.rng.choice(RESOURCES).unwrap()),
                    ObjectVersion { app, edit },
                );
                "add"
            }
        };
        context.results.increment(format!("commits: {change}"));
        let invalid_manifest = match self.rng.u8(..12) {
            0 => {
                context.results.increment("commits that also break a file");
                "---\nkind: [unclosed\n".into()
            }
            1 => {
                context
                    .results
                    .increment("commits that also leak a password");
                // The controller's git cache may contain a committed password.
                let password = self
                    .password
                    .get_or_insert_with(|| context.canaries.generate_canary(&["empty-dir/cache/"]));
                join_documents(&[build_config_map("leak", "x")
                    .with_patch(json!({"data": {"DB_PASSWORD": password}}))])
            }
            _ => String::new(),
        };
        commit_tree(context, tree, app, &invalid_manifest);
    }

    pub(crate) fn commit_valid_tree(&self, context: &SoakContext) {
        commit_tree(context, context.history.get_tree(0), "", "");
    }
}

fn commit_tree(
    SoakContext {
        fixture, history, ..
    }: &SoakContext,
    tree: DesiredTree,
    broken_app: &str,
    invalid_manifest: &str,
) {
    APPLICATION_NAMES.iter().for_each(|app| {
        write_application_directory(
            fixture,
            &tree,
            app,
            if *app == broken_app {
                invalid_manifest
            } else {
                ""
            },
        )
    });
    history.0.lock().push((Instant::now(), tree));
    fixture.repo.commit();
}
