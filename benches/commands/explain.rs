//! `keymount explain` and `refresh`, on a running pod.

use super::*;

pub(crate) fn measure_explain(secrets: usize) {
    let fixture = create_fixture("explain");
    fixture.apply_class(
        "app",
        &String::from_iter(
            (0..secrets).map(|index| fixture.write_secret_entry(&format!("s{index}"), "value")),
        ),
    );
    fixture
        .create_pod("app", "app")
        .wait_until_running()
        .wait_for_class_status("app");
    for verb in ["explain", "refresh"] {
        print_median(&format!("{verb}, a pod with {secrets} secrets"), || {
            run_release_binary(".", &format!("{verb} pod/app -n {}", fixture.name), 0)
        });
    }
}
