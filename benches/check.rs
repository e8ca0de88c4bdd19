//! `keymount check` on a large repository and on one file, beside other scanners. `make bench` runs it.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};
use std::time::Duration;

use keymount_benches::*;
use keymount_harness::manifests::*;
use keymount_harness::*;

const MANIFESTS: usize = 10_000;
const RUNS: usize = 3;
/// The timeout for another scanner.
const TIMEOUT_SECONDS: u64 = 60;
const WORDS: [&str; 12] = [
    "cache", "queue", "token", "retry", "auth", "pool", "log", "key", "shard", "http", "index",
    "region",
];
const SUFFIXES: [&str; 8] = [
    "timeout", "size", "enabled", "path", "url", "name", "level", "limit",
];

fn main() {
    if !is_selected("check") {
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path();
    let mut random = fastrand::Rng::with_seed(1);
    let mut bytes = 0;
    for index in 0..MANIFESTS / 2 {
        let app = root.join(format!("team-{}/app-{index}", index % 50));
        fs::create_dir_all(&app).unwrap();
        for (file, object) in [
            ("config.yaml", build_config(index, &mut random)),
            (
                "deployment.yaml",
                build_workload_manifest(index, &mut random),
            ),
        ] {
            let text = serde_saphyr::to_string(&object).unwrap();
            bytes += text.len();
            fs::write(app.join(file), text).unwrap();
        }
    }
    let report = Command::new(RELEASE_BINARY)
        .args(["check", ".", "--format=json"])
        .current_dir(root)
        .output()
        .unwrap();
    let found =
        get_array(&serde_json::from_slice::<Value>(&report.stdout).unwrap()["findings"]).len();
    print_result(
        "Manifests, their size, passwords planted and found",
        format!(
            "{MANIFESTS}, {} MB, {}, {found}",
            bytes / 1_000_000,
            MANIFESTS / 20
        ),
    );
    assert_eq!(found, MANIFESTS / 20);
    let one_file = || {
        measure_command(
            root,
            &[RELEASE_BINARY, "check", "team-0/app-0/deployment.yaml"],
        )
    };
    print_result(
        "keymount check, one file: median of 50",
        format!(
            "{:.1?}",
            compute_quantile(&[(); 50].map(|()| one_file()), 0.5)
        ),
    );
    compare_scanners(root);
}

/// Runs the scanners alternately. A scanner that timed out is not run again.
fn compare_scanners(root: &Path) {
    let mut scanners = vec![(
        "keymount check",
        RELEASE_BINARY.to_owned(),
        &["check", ".", "--format=json"][..],
        Vec::new(),
    )];
    for (variable, arguments) in [
        ("GITLEAKS", &["dir", "."][..]),
        (
            "DETECT_SECRETS",
            &["scan", "--all-files", "--no-verify", "."],
        ),
    ] {
        scanners.extend(
            find_peer_path(variable).map(|program| (variable, program, arguments, Vec::new())),
        );
    }
    let has_timed_out =
        |times: &[Duration]| times.iter().any(|time| time.as_secs() >= TIMEOUT_SECONDS);
    for _ in 0..RUNS {
        for (_, program, arguments, times) in scanners
            .iter_mut()
            .filter(|(.., times)| !has_timed_out(times))
        {
            times.push(measure_command(
                root,
                &[
                    &["timeout", &TIMEOUT_SECONDS.to_string(), program],
                    *arguments,
                ]
                .concat(),
            ));
        }
    }
    let keymount_result = compute_quantile(&scanners[0].3, 0.5);
    for (name, .., times) in &scanners {
        let median = compute_quantile(times, 0.5);
        let note = if has_timed_out(times) {
            ", and stopped there"
        } else {
            ""
        };
        print_result(
            &format!("{name}: median of {}, and against keymount", times.len()),
            format!(
                "{median:.2?}, {:.1}x{note}",
                median.div_duration_f64(keymount_result)
            ),
        );
    }
}

fn measure_command(directory: &Path, words: &[&str]) -> Duration {
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).current_dir(directory);
    measure_duration(|| {
        let Output {
            status,
            stdout,
            stderr,
        } = command.output().unwrap();
        let output_text = String::from_utf8_lossy_owned([stdout, stderr].concat());
        // Exit code 1 means either findings or a failure, so the output decides.
        let has_scanned = ["\"findings\"", "leaks found"]
            .iter()
            .any(|words| output_text.contains(words));
        assert!(
            matches!(status.code(), Some(0 | 124)) || has_scanned,
            "{words:?}: {output_text}"
        );
    })
}

/// Generates a harmless setting whose name resembles a secret's.
fn generate_setting(random: &mut fastrand::Rng, separator: &str) -> (String, String) {
    let [one, other] = [(); 2].map(|()| random.choice(WORDS).unwrap());
    let suffix = random.choice(SUFFIXES).unwrap();
    let value = match suffix {
        "timeout" => format!("{}s", random.u8(1..)),
        "enabled" => "true".into(),
        "path" => format!("/var/lib/{one}/{other}"),
        "url" => format!("https://{one}.{other}.svc.cluster.local:8443/v1"),
        "name" | "level" => format!("{other}-{one}"),
        _ => random.u16(..).to_string(),
    };
    ([one, other, suffix].join(separator), value)
}

fn build_config(index: usize, random: &mut fastrand::Rng) -> Value {
    let file: String = (0..170)
        .map(|_| generate_setting(random, "."))
        .map(|(name, value)| format!("{name}={value}\n"))
        .collect();
    let variables = (0..25)
        .map(|_| generate_setting(random, "_"))
        .map(|(name, value)| (name.to_uppercase(), value));
    let mut data: Value = variables
        .chain([("application.properties".into(), file)])
        .collect();
    if index.is_multiple_of(10) {
        data["DB_PASSWORD"] = String::from_iter((0..16).map(|_| random.alphanumeric())).into();
    }
    build_object(
        "v1",
        "ConfigMap",
        &format!("app-{index}"),
        json!({"data": data}),
    )
}

fn build_workload_manifest(index: usize, random: &mut fastrand::Rng) -> Value {
    let name = format!("app-{index}");
    let mut container = |role: &str| {
        let env = (0..12)
            .map(|_| generate_setting(random, "_"))
            .map(|(name, value)| json!({"name": name.to_uppercase(), "value": value}));
        let (env, probe) = (
            Vec::from_iter(env),
            json!({"httpGet": {"path": "/healthz", "port": 8080}, "periodSeconds": 10}),
        );
        json!({
            "name": role,
            "image": format!("registry.test/{name}:1.{index}"),
            "args": [format!("--role={role}"), format!("--first=$({})", get_string(&env[0]["name"])), "--config=/etc/app/application.properties"],
            "env": env,
            "envFrom": [{"configMapRef": {"name": name}}],
            "ports": [{"name": "http", "containerPort": 8080}],
            "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "256Mi"}},
            "livenessProbe": probe,
            "readinessProbe": probe,
            "volumeMounts": [{"name": "config", "mountPath": "/etc/app"}],
        })
    };
    let pod = json!({"containers": [container("web"), container("worker")], "volumes": [{"name": "config", "configMap": {"name": name}}]});
    build_deployment(&name, 2).with_patch(json!({"spec": {"template": {"spec": pod}}}))
}
