//! Measures many leases, many files, and templates that do not terminate.

use keymount_harness::postgres::PostgresServer;

use super::*;

pub(crate) fn measure_leases(bench: &NodeBenchmark) {
    let (fixture, driver) = (bench.fixture, bench.start_keymount(PodPopulation::Replicas));
    let postgres = PostgresServer::start(fixture, "1h", "2h");
    fixture.apply_class("leased", &postgres.build_class_entries("creds/app"));
    let calls: Vec<_> = driver
        .calls
        .iter()
        .map(|call| clone_with_class(call, "leased"))
        .collect();
    driver.mount(&calls);
    wait_for_memory_trim();
    print_result(
        &format!("Memory with {POD_COUNT} leases"),
        driver.read_memory(),
    );

    let user = fs::read_to_string(calls[0].target_path().join("username")).unwrap();
    let revocation_time = measure_duration(|| {
        RUNTIME.block_on(calls[0].unpublish()).unwrap();
        wait_until("the user is gone", || !postgres.has_user(&user));
    });
    print_result(
        "  from unpublish until the database user is gone",
        format!("{revocation_time:.0?}"),
    );
    driver.unmount(&calls);
}

pub(crate) fn measure_limits(bench: &NodeBenchmark) {
    let (fixture, driver) = (bench.fixture, bench.start_keymount(PodPopulation::Replicas));
    let call = &driver.calls[0];
    let large = Value::from_iter(
        (0..1000).map(|index| (format!("key-{index}"), generate_random_hex().repeat(32))),
    );
    fixture.apply_class(
        "large",
        &format!(
            "- {{secretPath: {}, format: files}}",
            fixture.write_kv_secret("large", large)
        ),
    );
    let large = [clone_with_class(call, "large")];
    print_result(
        "One mount of 1,000 files of 512 bytes",
        format!("{:.0?}", driver.mount(&large)),
    );
    driver.unmount(&large);

    fs::write(format!("/proc/{}/clear_refs", chart::get_node_pid()), "5").unwrap();
    let peak = || format_memory_mib(&chart::get_node_pid(), "VmHWM");
    let before = peak();
    for (name, template) in RUNAWAY_TEMPLATES {
        fixture.apply_class(
            name,
            &json!([{"objectName": "out", "template": template}]).to_string(),
        );
        let rejection_time = measure_duration(|| {
            RUNTIME
                .block_on(clone_with_class(call, name).publish())
                .unwrap_err()
        });
        print_result(
            &format!("Rejecting a template that {name} without end"),
            format!("{rejection_time:.0?}"),
        );
    }
    print_result(
        "  peak resident before, after",
        format!("{before}, {}", peak()),
    );
}
