//! `status` and the dashboard's pages. The Applications are paused, so that nothing syncs.

use std::time::Duration;

use super::*;
use keymount_benches::dashboard_client::DashboardClient;
use keymount_harness::browser::{Browser, DashboardProcess};
use keymount_harness::manifests::*;
use keymount_harness::*;

/// `count` is the number of Applications, volumes and workloads, and of one Application's objects.
pub(crate) fn measure_dashboard(count: usize) {
    let fixture = create_fixture("dashboard");
    // The controller manager would act on the workloads, which are not deleted. This part
    // therefore runs last.
    run_command(&["lab", "stop", "controller-manager"]);
    let build_metadata = |index| json!({"namespace": fixture.name, "name": format!("app-{index}")});
    let (leader, parts) = (chart::get_leader_pid(), count.min(5000));
    let before = format_memory_mib(&leader, "VmRSS");
    let status =
        json!({"status": {"podName": "app", "secretProviderClassName": "app", "mounted": true}});
    let volume = build_object(
        "secrets-store.csi.x-k8s.io/v1",
        "SecretProviderClassPodStatus",
        "",
        status,
    );
    etcd::put_objects(
        "apis/secrets-store.csi.x-k8s.io/v1/secretproviderclasspodstatuses",
        &volume,
        0..count,
        build_metadata,
    );
    print_result(
        &format!("The leader, before and after {count} volumes"),
        format!("{before}, {}", format_memory_mib(&leader, "VmRSS")),
    );
    etcd::put_objects(
        "apis/keymount.dev/v1alpha1/applications",
        &build_paused_application(10),
        1..count,
        build_metadata,
    );
    etcd::put_objects(
        "apis/keymount.dev/v1alpha1/applications",
        &build_paused_application(parts),
        0..1,
        build_metadata,
    );
    etcd::put_objects(
        "apis/apps/v1/deployments",
        &policy::build_manifests(0)[0],
        0..count,
        build_metadata,
    );

    // An app that is paused is not Ready.
    let status =
        |arguments| run_release_binary(".", &format!("{arguments} -n {}", fixture.name), 1);
    print_median(&format!("status, {count} apps"), || status("status"));
    print_median(&format!("  of one, with {parts} objects"), || {
        status("status app-0")
    });
    endpoints::measure_metrics("controller");
    let pages = DashboardClient::open(&["-n", &fixture.name]);
    let access = measure_duration(|| {
        assert_contains_all(
            &pages.fetch_page("access"),
            &[&format!("{count} workloads")],
        )
    });
    print_result(
        "  the page /access, listing the workloads",
        format!("{access:.2?}"),
    );
    for (page, expected_text) in [
        ("access", format!("{count} workloads")),
        ("", format!("{count} Applications")),
        (
            &format!("apps/{}/app-0", fixture.name),
            format!("part-{}", parts - 1),
        ),
        ("volumes", format!("{count} volumes")),
    ] {
        wait_until("the page is complete", || {
            pages.fetch_page(page).contains(&expected_text)
        });
        print_median(
            &format!(
                "  the page /{page}, {} kB",
                pages.fetch_page(page).len() / 1000
            ),
            || pages.fetch_page(page),
        );
    }
    print_result(
        "  the dashboard, resident",
        format_memory_mib(&pages.get_pid(), "VmRSS"),
    );
    print_result(
        "  the page / in Chromium (median of 3)",
        format!("{:.0?}", measure_page_load(&fixture)),
    );
}

fn measure_page_load(fixture: &TestFixture) -> Duration {
    let browser = Browser::start();
    let dashboard = DashboardProcess::start(
        RELEASE_BINARY,
        &get_lab_path("admin.kubeconfig"),
        &["-n", &fixture.name],
    );
    let base = browser.log_in(&dashboard);
    let painted = "performance.getEntriesByName('first-contentful-paint')[0].startTime";
    let both =
        format!("Math.max({painted}, performance.getEntriesByType('navigation')[0].loadEventEnd)");
    let load = |_| {
        browser.open_url(&base);
        Duration::from_secs_f64(
            wait_for_value("it is painted", || browser.evaluate_script(&both).as_f64()) / 1000.0,
        )
    };
    compute_quantile(&[0, 1, 2].map(load), 0.5)
}

/// Builds a paused Application whose status lists `objects` resources and ten syncs.
fn build_paused_application(objects: usize) -> Value {
    let revision = "1".repeat(40);
    let part = |n| json!({"kind": "ConfigMap", "namespace": "shop", "name": format!("part-{n}"), "status": "Synced"});
    let sync = |n| json!({"id": n, "revision": revision, "deployedAt": "2025-01-01T00:00:00Z"});
    let rest = json!({
        "spec": {"source": {"repoURL": "https://git.test/apps", "path": "shop"}, "destination": {"server": IN_CLUSTER_SERVER, "namespace": "shop"}},
        "status": {
            "sync": {"status": "Synced", "revision": revision},
            "health": {"status": "Healthy"},
            "resources": Value::from_iter((0..objects).map(part)),
            "history": Value::from_iter((0..10).map(sync)),
        },
    });
    build_object("keymount.dev/v1alpha1", "Application", "", rest)
        .with_argo_annotation("skip-reconcile", "true")
}
