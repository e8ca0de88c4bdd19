//! Resources that one commit moves from one Application to another.

use super::*;

#[test]
fn moved_resource_keeps_uid_in_either_reconcile_order() {
    let fixture = GitOpsFixture::new("move");
    let moving = build_config_map("moving", "x");
    let east = fixture.deploy_manifests("east", &[build_config_map("east", "x"), moving.clone()]);
    let west = fixture.deploy_manifests("west", &[build_config_map("west", "x")]);
    let uid = fixture.get_uid("configmaps/moving");

    // `east` is refreshed first in both moves: once as the source, and once as the destination.
    for (source_name, source, destination_name, destination) in [
        ("east", &east, "west", &west),
        ("west", &west, "east", &east),
    ] {
        fixture.write_manifests(source_name, &[build_config_map(source_name, "x")]);
        fixture
            .write_manifests(
                destination_name,
                &[build_config_map(destination_name, "x"), moving.clone()],
            )
            .commit();
        east.refresh_and_wait_until_ready();
        wait_until("only the destination owns the ConfigMap", || {
            destination.get_resource_status("moving")["owned"] == true
                && source.get_resource_status("moving").is_null()
        });
        assert_eq!(fixture.get_uid("configmaps/moving"), uid);
    }
}

#[test]
fn prune_skips_resource_moved_to_paused_application() {
    let fixture = GitOpsFixture::new("move-paused");
    let [east, west, moving, removed] =
        ["east", "west", "moving", "dropped"].map(|name| build_config_map(name, "x"));
    let source = fixture.deploy_manifests("east", &[east.clone(), moving.clone(), removed]);
    let destination = fixture.deploy_manifests("west", std::slice::from_ref(&west));
    let uid = fixture.get_uid("configmaps/moving");

    destination.pause();
    fixture.write_manifests("east", &[east]);
    fixture.write_manifests("west", &[west, moving]).commit();
    source.refresh();
    fixture.wait_until_deleted("configmaps/dropped");
    wait_until("the source's status names the destination", || {
        get_string(&source.get_resource_status("moving")["message"]).contains(&destination.name)
    });
    assert!(destination.get_resource_status("moving").is_null());

    destination.resume();
    destination.wait_until_owns("moving");
    assert_eq!(fixture.get_uid("configmaps/moving"), uid);
}

#[test]
fn move_from_paused_to_failing_application_requires_confirmation_on_resume() {
    let fixture = GitOpsFixture::new("move-from-paused");
    let [east, west, moving] = ["east", "west", "moving"].map(|name| build_config_map(name, "x"));
    let source = fixture.deploy_manifests("east", &[east.clone(), moving.clone()]);
    let destination = fixture.deploy_manifests("west", std::slice::from_ref(&west));

    source.pause();
    fixture.write_manifests("east", &[east]);
    fixture
        .write_manifests("west", &[west, moving])
        .write_file("west/typo.yaml", "kind: [")
        .commit();
    destination
        .refresh()
        .wait_for_condition("ComparisonError", &["typo.yaml"]);
    source.patch(
        json!({})
            .with_argo_annotation("skip-reconcile", "false")
            .with_argo_annotation("refresh", "normal"),
    );
    source.wait_for_condition("ConfirmationRequired", &["moving", &destination.name]);
}

#[test]
fn resources_of_renamed_application_keep_uids() {
    let fixture = GitOpsFixture::new("rename");
    fixture.write_manifests("web", &[build_config_map("settings", "x")]);
    let build_child = |name| fixture.build_application(name, json!({"source": {"path": "web"}}));
    let root = fixture.deploy_manifests("root", &[build_child("old")]);
    let uid = fixture.get_uid("configmaps/settings");

    fixture
        .write_manifests(
            "root",
            &[fixture.build_application("new", json!({"source": {"path": "wbe"}}))],
        )
        .commit();
    root.refresh().wait_for_condition(
        "ConfirmationRequired",
        &[&fixture.prefix_name("old"), &fixture.prefix_name("new")],
    );

    fixture
        .write_manifests("root", &[build_child("new")])
        .commit();
    root.refresh_and_wait_until_ready();
    fixture.get_application("old").wait_until_deleted();
    assert_eq!(
        fixture
            .get_application("new")
            .wait_until_ready()
            .get_resource_status("settings")["uid"],
        uid
    );
    assert_eq!(fixture.get_uid("configmaps/settings"), uid);
}

#[test]
fn move_to_failing_application_deletes_nothing_and_older_failure_blocks_no_prune() {
    let fixture = GitOpsFixture::new("move-typo");
    let [unchanged, moving, removed_later] =
        ["stays", "moving", "later"].map(|name| build_config_map(name, "x"));
    let east = fixture.deploy_manifests(
        "east",
        &[unchanged.clone(), moving.clone(), removed_later.clone()],
    );
    let west = fixture.deploy_manifests("west", &[build_config_map("west", "x")]);
    let uid = fixture.get_uid("configmaps/moving");

    fixture.write_manifests("east", &[unchanged.clone(), removed_later]);
    fixture
        .write_manifests("west", &[build_config_map("west", "x"), moving])
        .write_file("west/typo.yaml", "kind: [")
        .commit();
    east.refresh()
        .wait_for_condition("ConfirmationRequired", &["moving", &west.name]);
    // The failure of `west` makes `east` fetch again. If that fetch saw the next commit, both
    // commits would count as one change.
    east.refresh();
    fixture.write_manifests("east", &[unchanged]).commit();
    east.refresh();
    fixture.wait_until_deleted("configmaps/later");

    fixture.repo.remove_path("west/typo.yaml").commit();
    west.refresh_and_wait_until_ready();
    east.refresh_and_wait_until_ready();
    assert_eq!(fixture.get_uid("configmaps/moving"), uid);
}

#[test]
fn resource_moved_by_parent_between_repositories_keeps_uid() {
    for (target, is_broken) in [("with", false), ("typo", true)] {
        let fixture = GitOpsFixture::new("move-by-spec");
        let repos = ["east", "west"].map(|name| {
            let repo = GitRepository::new_public();
            let own = build_config_map(name, "x");
            repo.write_file(
                "with/all.yaml",
                join_documents(&[own.clone(), build_config_map("moving", "x")]),
            );
            repo.write_file("without/all.yaml", own).commit();
            repo
        });
        let build_child = |name, repo: &GitRepository, path, wave| {
            let source = json!({"repoURL": repo.get_url(), "path": path});
            fixture
                .build_application(name, json!({"source": source}))
                .with_argo_annotation("sync-wave", wave)
        };
        let build_children = |east, west| {
            [
                build_child("east", &repos[0], east, "0"),
                build_child("west", &repos[1], west, "2"),
            ]
        };
        let root = fixture.deploy_manifests("root", &build_children("with", "without"));
        let east = fixture.get_application("east");
        let west = fixture.get_application("west");
        let uid = fixture.get_uid("configmaps/moving");

        let blocking_service = build_pending_service("gate").with_argo_annotation("sync-wave", "1");
        fixture
            .write_manifests(
                "root",
                &[&build_children("without", target)[..], &[blocking_service]].concat(),
            )
            .commit();
        root.refresh();
        wait_until("east waits for its parent", || {
            get_string(&east.get_status()["operationState"]["message"]).contains(&root.name)
        });
        fixture.mark_service_healthy("gate");
        if is_broken {
            east.wait_for_condition("ConfirmationRequired", &["moving", &west.name]);
            fixture
                .write_manifests("root", &build_children("without", "with"))
                .commit();
            root.refresh();
        }
        west.wait_until_owns("moving");
        assert_eq!(fixture.get_uid("configmaps/moving"), uid);
    }
}

#[test]
fn move_to_child_of_manual_or_paused_parent_requires_confirmation() {
    let build_manual_patch = |is_suspended: bool| {
        let automated = json!({"enabled": !is_suspended});
        json!({"spec": {"syncPolicy": {"automated": automated}}})
    };
    let build_pause_patch = |is_suspended: bool| {
        json!({}).with_argo_annotation("skip-reconcile", &is_suspended.to_string())
    };
    for build_suspend_patch in [
        &build_manual_patch as &dyn Fn(bool) -> Value,
        &build_pause_patch,
    ] {
        let fixture = GitOpsFixture::new("move-unborn");
        let [unchanged, moving, removed_later, own] =
            ["stays", "moving", "later", "own"].map(|name| build_config_map(name, "x"));
        let east = fixture.deploy_manifests(
            "east",
            &[unchanged.clone(), moving.clone(), removed_later.clone()],
        );
        let root = fixture.deploy_manifests("root", std::slice::from_ref(&own));
        let uid = fixture.get_uid("configmaps/moving");

        root.patch(build_suspend_patch(true));
        fixture.write_manifests("root", &[own, fixture.build_application("west", json!({}))]);
        fixture.write_manifests("east", &[unchanged.clone(), removed_later]);
        fixture.write_manifests("west", &[moving]).commit();
        east.refresh()
            .wait_for_condition("ConfirmationRequired", &["moving", &root.name]);
        // The parent makes `east` fetch again. If that fetch saw the next commit, both commits
        // would count as one change.
        east.refresh();
        fixture.write_manifests("east", &[unchanged]).commit();
        east.refresh();
        fixture.wait_until_deleted("configmaps/later");

        root.patch(build_suspend_patch(false));
        fixture.get_application("west").wait_until_owns("moving");
        assert_eq!(fixture.get_uid("configmaps/moving"), uid);
    }
}

#[test]
fn manual_promotion_moves_resource_from_first_pinned_child_to_last() {
    let fixture = GitOpsFixture::new("move-pinned");
    let names = Vec::from_iter((10..40).map(|index| index.to_string()));
    let first = &names[0];
    let last = &names[names.len() - 1];
    let build_own_config_map = |name: &str| build_config_map(&format!("own-{name}"), "x");
    for name in &names {
        fixture.write_manifests(name, &[build_own_config_map(name)]);
    }
    fixture.write_manifests(
        first,
        &[build_own_config_map(first), build_config_map("moving", "x")],
    );
    fixture
        .write_manifests(
            "root",
            &Vec::from_iter(
                names
                    .iter()
                    .map(|name| fixture.build_application(name, json!({}))),
            ),
        )
        .commit();
    let root = fixture
        .create_application("root", json!({"pinChildren": true}))
        .wait_until_ready();
    root.patch_spec(json!({"syncPolicy": {"automated": {"enabled": false}}}))
        .refresh();
    let uid = fixture.get_uid("configmaps/moving");

    fixture.write_manifests(first, &[build_own_config_map(first)]);
    fixture
        .write_manifests(
            last,
            &[build_own_config_map(last), build_config_map("moving", "x")],
        )
        .commit();
    root.run_sync(&[]).assert_exit_code(0);
    fixture.get_application(last).wait_until_owns("moving");
    assert_eq!(fixture.get_uid("configmaps/moving"), uid);
}

/// Nothing delays the parent here, so it prunes before the watch has delivered its new child.
#[test]
fn rename_with_invalid_path_requires_confirmation_across_repositories() {
    let fixture = GitOpsFixture::new("rename-apart");
    let other_repo = GitRepository::new_public();
    other_repo
        .write_file("web/all.yaml", build_config_map("settings", "x"))
        .commit();
    let build_child = |name: &str, path| {
        fixture.build_application(
            name,
            json!({"source": {"repoURL": other_repo.get_url(), "path": path}}),
        )
    };
    let root = fixture.deploy_manifests("root", &[build_child("old", "web")]);
    for attempt in 0..5 {
        let new = format!("new-{attempt}");
        fixture
            .write_manifests("root", &[build_child(&new, "wbe")])
            .commit();
        root.refresh().wait_for_condition(
            "ConfirmationRequired",
            &[&fixture.prefix_name("old"), &fixture.prefix_name(&new)],
        );
        fixture
            .write_manifests("root", &[build_child("old", "web")])
            .commit();
        root.refresh_and_wait_until_ready();
    }
}

#[test]
fn prune_timeout_requires_confirmation_instead_of_deleting() {
    let fixture = GitOpsFixture::new("move-slow");
    let [unchanged, moving, removed, own] =
        ["stays", "moving", "dropped", "own"].map(|name| build_config_map(name, "x"));
    let east = fixture.deploy_manifests("east", &[unchanged.clone(), moving.clone(), removed]);
    east.patch_spec(json!({"syncPolicy": {"timeout": "1s"}}))
        .refresh_and_wait_until_ready();
    let root = fixture.deploy_manifests("root", std::slice::from_ref(&own));
    let uid = fixture.get_uid("configmaps/moving");

    fixture.write_manifests(
        "root",
        &[
            own,
            build_pending_service("gate"),
            fixture
                .build_application("west", json!({}))
                .with_argo_annotation("sync-wave", "1"),
        ],
    );
    fixture.write_manifests("east", &[unchanged]);
    fixture.write_manifests("west", &[moving]).commit();
    east.refresh()
        .wait_for_condition("ConfirmationRequired", &["moving", "dropped", &root.name]);
    fixture.mark_service_healthy("gate");
    fixture.wait_until_deleted("configmaps/dropped");
    fixture.get_application("west").wait_until_owns("moving");
    assert_eq!(fixture.get_uid("configmaps/moving"), uid);
}

#[test]
fn paused_parent_does_not_block_child_deletion() {
    let fixture = GitOpsFixture::new("paused-parent");
    fixture.write_manifests("leaf", &[build_config_map("settings", "x")]);
    let root = fixture.deploy_manifests("root", &[fixture.build_application("leaf", json!({}))]);
    root.pause();
    fixture
        .get_application("leaf")
        .delete()
        .wait_until_deleted();
    assert_eq!(fixture.list_config_maps(), NO_NAMES);
}
