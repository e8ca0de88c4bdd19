//! Measures the commands that read repositories. Each service is a Deployment, a Service, a
//! ServiceAccount and a ConfigMap.

use std::fs;

use super::*;
use keymount_harness::manifests::*;
use keymount_harness::*;

fn format_service(index: usize, setting: (&str, &str)) -> String {
    let name = format!("app-{index}");
    let settings = (0..20)
        .map(|n| (format!("OPTION_{n}"), "on"))
        .chain([(setting.0.into(), setting.1)]);
    let mut workload = build_deployment(&name, 0)
        .with_patch(json!({"spec": {"template": {"spec": {"serviceAccountName": name}}}}));
    workload["spec"]["template"]["spec"]["containers"][0]["envFrom"] =
        json!([{"configMapRef": {"name": name}}]);
    let objects = [
        workload,
        build_object(
            "v1",
            "Service",
            &name,
            json!({"spec": {"clusterIP": "None", "selector": {"app": name}}}),
        ),
        build_object("v1", "ServiceAccount", &name, json!({})),
        build_object(
            "v1",
            "ConfigMap",
            &name,
            json!({"data": Value::from_iter(settings)}),
        ),
    ];
    objects
        .iter()
        .map(|item| format!("---\n{}", serde_saphyr::to_string(item).unwrap()))
        .collect()
}

fn write_file(file: std::path::PathBuf, text: impl ToString) {
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, text.to_string()).unwrap();
}

fn write_services(directory: &Path, services: usize, setting: (&str, &str)) {
    (0..services).for_each(|index| {
        write_file(
            directory.join(format!("{index}.yaml")),
            format_service(index, setting),
        )
    });
}

pub(crate) fn measure_offline_commands(services: usize) {
    let root = tempfile::tempdir().unwrap();
    let resolve_path = |name: &str| root.path().join(name);
    fs::create_dir(resolve_path(".git")).unwrap();
    for directory in ["folder", "base", "chart/templates"] {
        write_services(
            &resolve_path(directory),
            services,
            ("RELEASE", "{{ .Release.Name }}"),
        );
    }
    write_file(
        resolve_path("chart/Chart.yaml"),
        json!({"apiVersion": "v2", "name": "chart", "version": "1.0.0"}),
    );
    let files = Vec::from_iter((0..services).map(|index| format!("{index}.yaml")));
    write_file(
        resolve_path("base/kustomization.yaml"),
        json!({"resources": files}),
    );
    write_file(
        resolve_path("overlay/kustomization.yaml"),
        json!({"resources": ["../base"], "namespace": "prod"}),
    );
    for arguments in [
        "render folder",
        "render chart",
        "render overlay",
        "check folder",
        "check chart",
        "check overlay",
    ] {
        print_median(&format!("{arguments}, {} objects", services * 4), || {
            run_release_binary(&root, arguments, 0)
        });
    }
    for renderer_command in ["helm template chart", "kustomize build overlay"] {
        print_median(&format!("  {renderer_command}"), || {
            let (tool, arguments) = renderer_command.split_once(' ').unwrap();
            let output = Command::new(tool)
                .args(arguments.split(' '))
                .current_dir(&root)
                .output();
            assert!(output.unwrap().status.success());
        });
    }
    if services < 10 {
        ["crds", "completions bash"]
            .into_iter()
            .for_each(|item| print_median(item, || run_release_binary(&root, item, 0)));
    }
}

pub(crate) fn measure_sync(services: usize) {
    let (fixture, directory) = (create_fixture("sync"), tempfile::tempdir().unwrap());
    let step = |label: &str, verb: &str, code| {
        let title = format!("{verb}, {} objects, {label}", services * 4);
        let run_once =
            || run_release_binary(&directory, &format!("{verb} . -n {}", fixture.name), code);
        match verb == "diff" || label == "none changed" {
            true => print_median(&title, run_once),
            false => print_result(&title, format!("{:.2?}", measure_duration(run_once))),
        }
    };
    write_services(directory.path(), services, ("COLOUR", "blue"));
    step("all new", "diff", 1);
    step("all new", "sync", 0);
    step("none changed", "diff", 0);
    step("none changed", "sync", 0);
    write_services(directory.path(), services, ("COLOUR", "green"));
    step("a quarter changed", "diff", 1);
    step("a quarter changed", "sync", 0);
    (services / 2..services)
        .for_each(|index| fs::remove_file(directory.path().join(format!("{index}.yaml"))).unwrap());
    step("half removed", "diff", 1);
    step("half removed", "sync --confirm", 0);
}

pub(crate) fn measure_extract(services: usize) {
    let directory = tempfile::tempdir().unwrap();
    for index in 0..services {
        write_file(
            directory.path().join(format!("{index}.yaml")),
            format_service(
                index,
                ("DB_PASSWORD", &format!("Xq{}", generate_random_hex())),
            ),
        );
    }
    print_median(&format!("extract, {services} passwords"), || {
        run_release_binary(&directory, "extract .", 1)
    });
    let arguments = format!(
        "extract . --write --prefix secret/{}",
        generate_random_hex()
    );
    print_result(
        "  with --write",
        format!(
            "{:.2?}",
            measure_duration(|| run_release_binary(&directory, &arguments, 0))
        ),
    );
}
