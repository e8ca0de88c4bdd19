//! Errors in git delete nothing, and the cluster converges once they are fixed.

use super::*;

/// A Ready Application, and the UIDs of its two ConfigMaps.
struct DeployedApplication {
    fixture: GitOpsFixture,
    app: ApplicationHandle,
    uids: [String; 2],
}

impl DeployedApplication {
    /// Deploys the ConfigMaps `one` and `two` from the branch `release`. `write` puts them in the
    /// working tree.
    fn new(name: &str, write: impl Fn(&GitOpsFixture, &[Value])) -> Self {
        let fixture = GitOpsFixture::new(name);
        fixture.repo.commit();
        fixture.repo.switch_branch("release");
        write(
            &fixture,
            &[
                build_config_map("one", "old"),
                build_config_map("two", "old"),
            ],
        );
        fixture.repo.commit();
        let app = fixture
            .create_application("app", json!({"source": {"targetRevision": "release"}}))
            .wait_until_ready();
        Self {
            uids: Self::get_uids(&fixture),
            fixture,
            app,
        }
    }

    fn get_uids(fixture: &GitOpsFixture) -> [String; 2] {
        ["configmaps/one", "configmaps/two"].map(|resource| fixture.get_uid(resource))
    }

    /// Asserts that the error contains `cause`, and that self-heal still applies the last good
    /// revision.
    #[track_caller]
    fn assert_last_revision_is_kept(&self, cause: &str) {
        self.app
            .refresh()
            .wait_for_condition("ComparisonError", &[cause]);
        assert_eq!(self.app.get_condition_message("Ready"), None);
        self.fixture.set_config_map_value("one", "drift");
        self.fixture.wait_for_config_map_value("one", "old");
        assert_eq!(Self::get_uids(&self.fixture), self.uids);
    }

    /// Asserts that the cluster converges on a commit in which `one` is "new" and `two` is removed.
    #[track_caller]
    fn assert_converges(&self) {
        self.app.refresh_and_wait_until_ready();
        self.fixture.wait_until_deleted("configmaps/two");
        assert_eq!(self.fixture.get_config_map_value("one"), "new");
        assert_eq!(self.fixture.get_uid("configmaps/one"), self.uids[0]);
        assert_eq!(self.app.get_condition_message("ComparisonError"), None);
    }
}

fn write_plain_manifests(fixture: &GitOpsFixture, objects: &[Value]) {
    fixture.write_manifests("app", objects);
}

#[test]
fn force_push_is_synced() {
    let deployed = DeployedApplication::new("force-push", write_plain_manifests);
    deployed
        .fixture
        .write_manifests("app", &[build_config_map("one", "new")])
        .force_push();
    deployed.assert_converges();
}

#[test]
fn deleted_branch_prunes_nothing() {
    let deployed = DeployedApplication::new("no-branch", write_plain_manifests);
    deployed.fixture.repo.delete_branch("release");
    deployed.assert_last_revision_is_kept("release");
    deployed
        .fixture
        .write_manifests("app", &[build_config_map("one", "new")])
        .commit();
    deployed.assert_converges();
}

#[test]
fn renamed_directory_prunes_nothing() {
    let deployed = DeployedApplication::new("no-folder", write_plain_manifests);
    deployed.fixture.repo.remove_path("app");
    deployed
        .fixture
        .write_manifests("renamed", &[build_config_map("one", "new")])
        .commit();
    deployed.assert_last_revision_is_kept("app");
    deployed
        .app
        .patch_spec(json!({"source": {"path": "renamed"}}));
    deployed.assert_converges();
}

#[test]
fn truncated_file_prunes_nothing() {
    let deployed = DeployedApplication::new("truncated", write_plain_manifests);
    let first = join_documents(&[build_config_map("one", "new")]);
    for truncated in [
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: \"tw",
        "apiVersion: v1\nkind: ConfigMap\nmetadata:\n",
        "apiVersion: v1\nki",
    ] {
        for content in [format!("{first}---\n{truncated}"), truncated.to_owned()] {
            deployed
                .fixture
                .repo
                .write_file("app/objects.yaml", content)
                .write_file("app/other.yaml", build_config_map("other", "x"))
                .commit();
            deployed.assert_last_revision_is_kept("objects.yaml");
        }
    }
    assert_eq!(deployed.fixture.get_config_map_value("other"), "");
    deployed
        .fixture
        .write_manifests("app", &[build_config_map("one", "new")])
        .commit();
    deployed.assert_converges();
}

#[test]
fn invalid_chart_prunes_nothing() {
    let deployed = DeployedApplication::new("broken-chart", |fixture, objects| {
        fixture.write_chart("app", "1.0.0", &join_documents(objects));
    });
    deployed
        .fixture
        .write_chart(
            "app",
            "1.0.1",
            &build_config_map_template("one", "nonesuch"),
        )
        .commit();
    deployed.assert_last_revision_is_kept("all.yaml");
    deployed
        .fixture
        .write_chart("app", "1.0.2", &build_config_map_template("one", "\"new\""))
        .commit();
    deployed.assert_converges();
}

#[test]
fn unknown_field_is_rejected_by_name() {
    let deployed = DeployedApplication::new("misspelt", write_plain_manifests);
    let misspelt = build_config_map("one", "new").with_patch(json!({"imutable": true}));
    deployed
        .fixture
        .write_manifests("app", &[misspelt, build_config_map("two", "old")])
        .commit();
    deployed
        .app
        .refresh()
        .wait_for_condition("SyncError", &["imutable"]);
    assert_eq!(deployed.fixture.get_config_map_value("one"), "old");
    deployed
        .fixture
        .write_manifests("app", &[build_config_map("one", "new")])
        .commit();
    deployed.assert_converges();
}
