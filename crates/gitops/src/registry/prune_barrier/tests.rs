//! Tests of event orders that a real cluster produces only by chance.

use std::sync::Arc;

use keymount_api::application::GROUP;
use keymount_api::application_status::ResourceKey;
use keymount_api::source::ApplicationSource;
use serde_json::json;

use self::DeclaredChild::{Changed, Original};
use super::*;
use crate::model::application_info::ApplicationInfo;
use crate::model::desired_resource::DesiredResource;
use crate::model::sync_annotations::SyncAnnotations;
use crate::model::sync_options::SyncOptions;
use crate::registry::RenderReport;
use crate::registry::claims::DeclaredResources;

/// A child in a parent's render, with one of two specs.
#[derive(Clone, Copy)]
enum DeclaredChild {
    Original(&'static str),
    Changed(&'static str),
}

/// A registry whose Applications are in the namespace `ns`, and are addressed by name.
struct RegistryFixture(ApplicationRegistry);

fn build_id(name: &str) -> ApplicationId {
    ApplicationId::new("ns", name)
}

fn build_info(repository: &str, parent: Option<&str>, generation: i64) -> ApplicationInfo {
    let source = ApplicationSource {
        repo_url: format!("https://git.test/{repository}"),
        ..ApplicationSource::default()
    };
    ApplicationInfo {
        generation,
        sources: vec![source],
        parent: parent.map(build_id),
        ..ApplicationInfo::default()
    }
}

/// Builds the report of a successful render, at the one commit that every Application resolves.
fn build_report(generation: i64, children: &[DeclaredChild]) -> RenderReport {
    let build_resource = |child: &DeclaredChild| {
        let (name, spec) = match *child {
            Original(name) => (name, "original"),
            Changed(name) => (name, "changed"),
        };
        let key = ResourceKey::new(GROUP, "Application", "ns", name);
        let annotations = SyncAnnotations::parse(&json!({}), &SyncOptions::default()).unwrap();
        DesiredResource::new(key, None, &json!({"spec": spec}), annotations)
    };
    let desired = DesiredState {
        resources: children.iter().map(build_resource).collect(),
        ..DesiredState::default()
    };
    RenderReport {
        generation,
        resolved_after: Instant::now(),
        revisions: vec!["commit".into()],
        declared: Some(DeclaredResources {
            server: "cluster".into(),
            desired: Arc::new(desired),
        }),
        failed_fingerprint: None,
        has_spec_changed: generation > 1,
    }
}

fn build_failed_report(generation: i64) -> RenderReport {
    RenderReport {
        declared: None,
        failed_fingerprint: Some("typo".into()),
        ..build_report(generation, &[])
    }
}

/// Builds the state of a parent that has applied `children`, each a name and a generation.
fn build_applied_state(children: &[(&str, i64)]) -> ChildSyncState {
    let existing = children.iter().map(|&(name, generation)| AppliedChild {
        id: build_id(name),
        generation,
    });
    ChildSyncState {
        existing: existing.collect(),
        ..ChildSyncState::default()
    }
}

fn build_unapplied_state() -> ChildSyncState {
    ChildSyncState {
        unapplied_fingerprint: Some("west".into()),
        ..ChildSyncState::default()
    }
}

impl RegistryFixture {
    /// `east` and `west` are children of `root`, and each reads its own repository. All have rendered
    /// once, `root` with `children`, but `root` has not diffed yet.
    fn after_restart(children: &[DeclaredChild]) -> Self {
        let fixture = Self(ApplicationRegistry::default());
        let started_at = Instant::now();
        fixture
            .0
            .register_application(&build_id("root"), build_info("root", None, 1), started_at);
        for name in ["east", "west"] {
            fixture.0.register_application(
                &build_id(name),
                build_info(name, Some("root"), 1),
                started_at,
            );
            fixture.publish_render(name, 1, &[]);
        }
        fixture.publish_render("root", 1, children);
        fixture
    }

    /// Like [`Self::after_restart`], once `root` has found both children applied.
    fn with_synced_children() -> Self {
        let fixture = Self::after_restart(&[Original("east"), Original("west")]);
        fixture.publish_root_children(build_applied_state(&[("east", 1), ("west", 1)]));
        fixture
    }

    fn register_child(&self, name: &str, generation: i64) {
        self.0.register_application(
            &build_id(name),
            build_info(name, Some("root"), generation),
            Instant::now(),
        );
    }

    fn publish_render(&self, name: &str, generation: i64, children: &[DeclaredChild]) {
        self.0
            .publish_render(&build_id(name), build_report(generation, children));
    }

    fn publish_failure(&self, name: &str, generation: i64) {
        self.0
            .publish_render(&build_id(name), build_failed_report(generation));
    }

    fn publish_root_children(&self, children: ChildSyncState) {
        self.0.publish_child_state(&build_id("root"), children);
    }

    fn remove_resource(&self, name: &str) -> RemovalWindow {
        self.0.get_removal_window(&build_id(name))
    }

    #[track_caller]
    fn assert_waits_for(&self, name: &str, expected: Option<&str>) {
        let barrier =
            self.0
                .compute_prune_barrier(&build_id(name), Instant::now(), BTreeSet::new());
        assert_eq!(barrier.stale_application, expected.map(build_id));
    }

    fn find_possible_move(&self, name: &str, window: RemovalWindow) -> Option<PossibleMove> {
        let barrier =
            self.0
                .compute_prune_barrier(&build_id(name), Instant::now(), [window].into());
        barrier.find_possible_move(window)
    }

    /// Returns where a resource that the latest render of `name` removed may be moving to.
    fn find_move_of_latest_removal(&self, name: &str) -> Option<PossibleMove> {
        self.find_possible_move(name, self.remove_resource(name))
    }
}

#[test]
fn prune_waits_for_new_child_from_parent_render_until_child_render() {
    let fixture = RegistryFixture::with_synced_children();
    fixture.assert_waits_for("root", None);
    fixture.assert_waits_for("east", None);

    fixture.publish_render("root", 1, &[Original("east"), Original("new")]);
    fixture.assert_waits_for("root", None);
    fixture.assert_waits_for("east", Some("root"));

    // The child is applied, but no watch has delivered it.
    fixture.publish_root_children(build_applied_state(&[("east", 1), ("new", 1)]));
    fixture.assert_waits_for("root", Some("new"));
    fixture.assert_waits_for("east", Some("new"));

    fixture.register_child("new", 1);
    fixture.assert_waits_for("root", Some("new"));
    fixture.assert_waits_for("east", Some("new"));

    fixture.publish_render("new", 1, &[]);
    fixture.assert_waits_for("root", None);
    fixture.assert_waits_for("east", None);
}

#[test]
fn prune_waits_for_changed_child_until_new_generation_is_rendered() {
    let fixture = RegistryFixture::with_synced_children();
    fixture.publish_root_children(build_applied_state(&[("east", 1), ("west", 2)]));
    fixture.assert_waits_for("east", Some("west"));

    // A render of the old generation was still running.
    fixture.register_child("west", 2);
    fixture.publish_render("west", 1, &[]);
    fixture.assert_waits_for("east", Some("west"));

    fixture.publish_render("west", 2, &[]);
    fixture.assert_waits_for("east", None);
}

#[test]
fn sibling_that_failed_before_own_spec_change_blocks_prune() {
    let changed = [Changed("east"), Changed("west")];
    let running = RegistryFixture::with_synced_children();
    running.publish_render("root", 1, &changed);
    for fixture in [running, RegistryFixture::after_restart(&changed)] {
        let outdated = ["east", "west"].map(build_id).into();
        fixture.publish_root_children(ChildSyncState {
            outdated,
            ..build_applied_state(&[("east", 1), ("west", 1)])
        });
        fixture.publish_failure("west", 2);
        fixture.publish_root_children(build_applied_state(&[("east", 2)]));
        fixture.register_child("east", 2);
        fixture.publish_render("east", 2, &[]);
        assert_eq!(
            fixture.find_move_of_latest_removal("east"),
            Some(PossibleMove::FailedApplication(build_id("west")))
        );

        // The parent did not make this spec change.
        fixture.publish_render("east", 3, &[]);
        assert_eq!(fixture.find_move_of_latest_removal("east"), None);
    }
}

#[test]
fn failure_between_label_change_and_spec_change_does_not_block_prune() {
    let fixture = RegistryFixture::with_synced_children();
    fixture.publish_render("root", 1, &[Changed("east"), Original("west")]);
    fixture.publish_root_children(build_applied_state(&[("east", 1)]));
    fixture.publish_failure("west", 1);
    fixture.publish_render("root", 1, &[Changed("east"), Original("west")]);
    fixture.publish_render("root", 1, &[Original("east"), Original("west")]);
    fixture.publish_root_children(build_applied_state(&[("east", 2)]));
    fixture.register_child("east", 2);
    fixture.publish_render("east", 2, &[]);
    assert_eq!(fixture.find_move_of_latest_removal("east"), None);
}

#[test]
fn child_spec_change_is_attributed_to_parent_only_during_parent_sync() {
    let unapplied_child = PossibleMove::UnappliedChildOf(build_id("root"));
    for (is_applying, expected) in [(false, None), (true, Some(unapplied_child))] {
        let fixture = RegistryFixture::after_restart(&[Original("east"), Original("west")]);
        fixture.publish_root_children(ChildSyncState {
            is_applying,
            ..build_unapplied_state()
        });
        fixture.publish_render("east", 2, &[]);
        assert_eq!(fixture.find_move_of_latest_removal("east"), expected);
    }
}

#[test]
fn prune_stays_blocked_through_failed_parent_manual_sync_and_failed_child() {
    let fixture = RegistryFixture::with_synced_children();
    let window = fixture.remove_resource("east");
    let assert_blocked_by =
        |expected| assert_eq!(fixture.find_possible_move("east", window), Some(expected));
    for _ in 0..2 {
        fixture.publish_failure("root", 1);
        fixture.publish_root_children(ChildSyncState::default());
        assert_blocked_by(PossibleMove::FailedApplication(build_id("root")));
    }
    fixture.publish_render("root", 1, &[Original("east"), Original("new")]);
    assert_blocked_by(PossibleMove::StaleApplication(build_id("root")));
    fixture.publish_root_children(build_unapplied_state());
    assert_blocked_by(PossibleMove::UnappliedChildOf(build_id("root")));
    fixture.publish_root_children(build_applied_state(&[("new", 1)]));
    assert_blocked_by(PossibleMove::StaleApplication(build_id("new")));
    fixture.register_child("new", 1);
    fixture.publish_failure("new", 1);
    assert_blocked_by(PossibleMove::FailedApplication(build_id("new")));
}

#[test]
fn render_of_old_child_spec_does_not_unblock_failure_of_new_spec() {
    let faults: [fn(&RegistryFixture); 2] = [
        |fixture| fixture.publish_failure("west", 2),
        |fixture| fixture.0.set_spec_rejected(&build_id("west"), true),
    ];
    let children = [Original("east"), Changed("west")];
    for inject_fault in faults {
        let running = RegistryFixture::with_synced_children();
        running.publish_render("root", 1, &children);
        for fixture in [running, RegistryFixture::after_restart(&children)] {
            let window = fixture.remove_resource("east");
            fixture.publish_render("west", 1, &[]);
            fixture.publish_root_children(build_applied_state(&[("west", 2)]));
            fixture.register_child("west", 2);
            inject_fault(&fixture);
            assert_eq!(
                fixture.find_possible_move("east", window),
                Some(PossibleMove::FailedApplication(build_id("west")))
            );
        }
    }
}

#[test]
fn failed_child_refreshes_readers_of_parent_repository() {
    let fixture = RegistryFixture::with_synced_children();
    fixture.0.register_application(
        &build_id("reader"),
        build_info("root", None, 1),
        Instant::now(),
    );
    fixture.publish_render("reader", 1, &[]);
    fixture.publish_failure("west", 2);
    fixture.publish_render("reader", 1, &[]);
    assert_eq!(
        fixture.find_move_of_latest_removal("reader"),
        Some(PossibleMove::FailedApplication(build_id("west")))
    );
}

#[test]
fn parent_that_becomes_blocked_after_removal_does_not_block_prune() {
    let fixture = RegistryFixture::with_synced_children();
    let window = fixture.remove_resource("east");
    fixture.publish_render("root", 1, &[Original("east"), Original("west")]);
    fixture.publish_root_children(ChildSyncState::default());
    fixture.publish_root_children(build_unapplied_state());
    assert_eq!(fixture.find_possible_move("east", window), None);
}

#[test]
fn unrelated_applications_and_other_tenants_do_not_block_prune() {
    let fixture = RegistryFixture::with_synced_children();
    let window = fixture.remove_resource("root");
    let unrelated = build_info("elsewhere", None, 1);
    let tenant = ApplicationInfo {
        tenant: Some("team".into()),
        ..build_info("root", Some("root"), 1)
    };
    for (id, info) in [
        (build_id("unrelated"), unrelated),
        (ApplicationId::new("team", "undeclared"), tenant),
    ] {
        fixture.0.register_application(&id, info, Instant::now());
        assert_eq!(fixture.find_possible_move("root", window), None);
        fixture.0.publish_render(&id, build_failed_report(1));
        assert_eq!(fixture.find_possible_move("root", window), None);
    }
}
