//! A property test over random manifests in varied YAML styles.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use fastrand::Rng;
use keymount_common::object::{array_or_empty, str_or_empty};
use keymount_env::{ResolvedValues, TextSegment, split_inline_references, split_variable_value};
use keymount_guard::find_leaks;
use keymount_source::parse_manifests_leniently;
use regex::{Captures, Regex};
use serde_json::Value;

use super::ManifestDirectory;
use crate::extract::kv_writer::SecretsByPath;

/// Every generated secret contains this, so a line without it must be preserved.
const SECRET_MARKER: &str = "Zq7x";

const FILE_NAMES: [&str; 2] = ["a.yaml", "b.yaml"];

fn generate_secret(rng: &mut Rng) -> String {
    let special = rng
        .choice(["", "", "$$", "$", "é", "'", "\\", "#", "$$$"])
        .unwrap();
    format!("{SECRET_MARKER}{special}k{}", rng.u32(1000..))
}

/// Formats `value` as a plain, single-quoted or double-quoted scalar.
fn quote_randomly(rng: &mut Rng, value: &str) -> String {
    match rng.u8(..3) {
        0 => value.into(),
        1 => format!("'{}'", value.replace('\'', "''")),
        _ => Value::from(value).to_string(),
    }
}

fn generate_config_map(rng: &mut Rng, name: &str) -> String {
    let mut yaml = format!("kind: ConfigMap\nmetadata:\n  name: {name}\ndata:\n");
    let mut keys = ["PASSWORD", "API_TOKEN", "HOST"];
    rng.shuffle(&mut keys);
    for key in keys {
        let value = if key == "HOST" {
            "größe".into()
        } else {
            let uri = format!("mysql://me:{SECRET_MARKER}{}@$(HOST)/$$", rng.u32(..));
            let choices = [generate_secret(rng), generate_secret(rng), uri];
            choices[rng.usize(..choices.len())].clone()
        };
        yaml += &match rng.u8(..5) {
            0 => format!("  {key}: |-\n    {value}\n"),
            _ => format!("  {key}: {}\n", quote_randomly(rng, &value)),
        };
    }
    yaml
}

fn generate_container(rng: &mut Rng, name: &str) -> String {
    let mut config_maps = ["one", "two"];
    rng.shuffle(&mut config_maps);
    let indent = rng.choice(["", "  "]).unwrap();
    let mut env_from = "envFrom:\n".to_owned();
    for config_map in config_maps {
        env_from += &format!("{indent}- configMapRef: {{name: {config_map}}}\n");
        if !rng.bool() {
            env_from += &format!("{indent}  prefix: X_\n");
        }
    }
    let mut fields = vec![format!("name: {name}\n"), env_from];

    let password = generate_secret(rng);
    let mut variables = vec![
        format!(
            "name: DB_PASSWORD\n  value: {}",
            quote_randomly(rng, &password)
        ),
        format!(
            "name: URL\n  value: mysql://me:{SECRET_MARKER}{}$$@$(HOST)/db",
            rng.u32(..)
        ),
        "name: JOINED\n  value: a$(PASSWORD)b$(X_API_TOKEN)c$(COPY)".into(),
        "name: COPY\n  valueFrom:\n    configMapKeyRef: {name: two, key: PASSWORD}".into(),
        "name: API_TOKEN\n  value: ''".into(),
    ];
    rng.shuffle(&mut variables);
    variables.truncate(rng.usize(..=variables.len()));
    if !variables.is_empty() {
        let mut env = "env:\n".to_owned();
        for variable in variables {
            env += &format!(
                "{indent}- {}\n",
                variable.replace('\n', &format!("\n{indent}"))
            );
        }
        fields.push(env);
    }

    let argument = format!(
        "--password={SECRET_MARKER}{}",
        rng.choice(["k1", "$$k2", "ék3"]).unwrap()
    );
    if rng.bool() {
        fields.push(format!(
            "args:\n- $(PASSWORD)\n- {}\n",
            quote_randomly(rng, &argument)
        ));
    }
    rng.shuffle(&mut fields);
    format!(
        "      - {}\n",
        fields.concat().trim_end().replace('\n', "\n        ")
    )
}

fn generate_job(rng: &mut Rng) -> String {
    let metadata = rng
        .choice([
            "",
            "    metadata:\n      labels: {a: b}\n",
            "    metadata:\n      annotations:\n        a: b\n",
        ])
        .unwrap();
    let init_container = generate_container(rng, "first");
    let container = generate_container(rng, "main");
    let spec =
        format!("    spec:\n      initContainers:\n{init_container}      containers:\n{container}");
    format!("kind: Job\nmetadata:\n  name: web\nspec:\n  template:\n{metadata}{spec}")
}

/// Adds random comments, and varies the byte order mark, the line endings and the final newline.
fn vary_formatting(rng: &mut Rng, yaml: &str) -> String {
    let mut lines: Vec<&str> = Vec::new();
    for line in yaml.lines() {
        let is_in_block_scalar = lines
            .last()
            .is_some_and(|previous| previous.ends_with("|-"));
        if !is_in_block_scalar && !line.contains("KeyRef") && rng.u8(..8) == 0 {
            lines.push("#\tnaïve ✓\t: [x");
        }
        lines.push(line);
    }
    let newline = rng.choice(["\n", "\r\n"]).unwrap();
    let byte_order_mark = rng.choice(["", "\u{feff}"]).unwrap();
    let final_newline = rng.choice(["", newline]).unwrap();
    [byte_order_mark, &lines.join(newline), final_newline].concat()
}

/// Returns the content of each of [`FILE_NAMES`].
fn generate_files(rng: &mut Rng) -> [String; 2] {
    let mut documents = [
        generate_config_map(rng, "one"),
        generate_config_map(rng, "two"),
        generate_job(rng),
    ];
    rng.shuffle(&mut documents);
    [
        vary_formatting(rng, &documents[0]),
        vary_formatting(rng, &documents[1..].join("---\n")),
    ]
}

fn read_objects(directory: &ManifestDirectory) -> Vec<Value> {
    FILE_NAMES
        .iter()
        .flat_map(|name| parse_manifests_leniently(directory.read_file(name).as_bytes()).unwrap())
        .map(|manifest| manifest.object)
        .collect()
}

fn find_object<'a>(objects: &'a [Value], name: &Value) -> &'a Value {
    objects
        .iter()
        .find(|object| object["metadata"]["name"] == *name)
        .unwrap()
}

/// An independent implementation of kubelet's expansion.
fn expand_variables(text: &str, variables: &BTreeMap<String, String>) -> String {
    static EXPRESSION: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\$\$|\$\(([^)]*)\)").unwrap());
    let expand_match = |captures: &Captures| match captures.get(1) {
        Some(name) => variables
            .get(name.as_str())
            .cloned()
            .unwrap_or(captures[0].into()),
        None => "$".into(),
    };
    EXPRESSION.replace_all(text, expand_match).into()
}

/// Returns the environment that kubelet gives `container`.
fn build_environment(container: &Value, objects: &[Value]) -> BTreeMap<String, String> {
    let mut variables = BTreeMap::new();
    for import in array_or_empty(&container["envFrom"]) {
        let config_map = find_object(objects, &import["configMapRef"]["name"]);
        let prefix = str_or_empty(&import["prefix"]);
        for (key, value) in config_map["data"].as_object().unwrap() {
            variables.insert(format!("{prefix}{key}"), str_or_empty(value).to_owned());
        }
    }
    for variable in array_or_empty(&container["env"]) {
        let value = match &variable["valueFrom"]["configMapKeyRef"] {
            Value::Null => expand_variables(str_or_empty(&variable["value"]), &variables),
            selector => {
                let data = &find_object(objects, &selector["name"])["data"];
                str_or_empty(&data[str_or_empty(&selector["key"])]).to_owned()
            }
        };
        variables.insert(str_or_empty(&variable["name"]).to_owned(), value);
    }
    variables
}

/// Returns the variables and arguments that kubelet and `keymount-env` give the Job's processes.
fn simulate_process_inputs(directory: &ManifestDirectory, secrets: &SecretsByPath) -> Vec<String> {
    let mut references = Vec::new();
    for (path, entries) in secrets {
        for (key, value) in entries {
            references.push((format!("vault:{path}#{key}"), value));
        }
    }
    let values = ResolvedValues {
        references: references
            .iter()
            .map(|(reference, value)| (reference.as_bytes(), Some(value.as_bytes())))
            .collect(),
        ..ResolvedValues::default()
    };
    let substitute = |segments: &[TextSegment]| {
        String::from_utf8(values.substitute_references(segments).unwrap().unwrap()).unwrap()
    };

    let objects = read_objects(directory);
    let spec = &find_object(&objects, &"web".into())["spec"]["template"]["spec"];
    let mut inputs = Vec::new();
    for container in [&spec["initContainers"][0], &spec["containers"][0]] {
        let environment = build_environment(container, &objects);
        for (name, value) in &environment {
            inputs.push(format!(
                "{name}={}",
                substitute(&split_variable_value(value.as_bytes()))
            ));
        }
        for argument in array_or_empty(&container["args"]) {
            let argument = expand_variables(str_or_empty(argument), &environment);
            inputs.push(substitute(&split_inline_references(argument.as_bytes())));
        }
    }
    inputs
}

/// Asserts that `after` has the unrelated lines of `before` in order, only expected new lines, and
/// the same line endings.
fn assert_preserves_formatting(before: &str, after: &str) {
    let contains_any = |line: &str, substrings: &[&str]| {
        substrings.iter().any(|substring| line.contains(substring))
    };

    let mut remaining_lines = after.lines();
    for line in before.lines() {
        if !contains_any(line, &[SECRET_MARKER, "|-", "valueFrom", "KeyRef"]) {
            assert!(
                remaining_lines.any(|remaining| remaining == line),
                "{line:?} is missing from:\n{after}"
            );
        }
    }

    let expected_additions = [
        "${vault:",
        "- name: ",
        "env:",
        "annotations:",
        "metadata:",
        "keymount.dev/inject",
    ];
    for line in after.lines() {
        let is_original = before.lines().any(|original| original == line);
        assert!(
            is_original || contains_any(line, &expected_additions),
            "{line:?}"
        );
    }

    let has_bare_line_feed = |text: &str| text.replace("\r\n", "").contains('\n');
    assert_eq!(before.ends_with('\n'), after.ends_with('\n'));
    assert_eq!(before.contains('\r'), after.contains('\r'));
    assert_eq!(has_bare_line_feed(before), has_bare_line_feed(after));
}

#[tokio::test]
async fn every_rewrite_preserves_process_inputs_and_formatting() {
    for seed in 0..120 {
        let rng = &mut Rng::with_seed(seed);
        let originals = generate_files(rng);
        let directory = ManifestDirectory::new(&[
            (FILE_NAMES[0], &originals[0]),
            (FILE_NAMES[1], &originals[1]),
        ]);
        let expected_inputs = simulate_process_inputs(&directory, &SecretsByPath::new());

        let plan = directory.plan_extraction("").await;
        let report = serde_json::to_string(&plan.report).unwrap();
        assert!(
            plan.report.manual.is_empty(),
            "{seed}: {report}\n{}",
            originals.join("\n")
        );
        assert!(!report.contains(SECRET_MARKER), "{seed}: {report}");

        // The first run is interrupted after a random number of rewrites.
        for rewrite in &plan.rewrites[..rng.usize(..=plan.rewrites.len())] {
            rewrite.write_atomically().unwrap();
            assert_eq!(
                simulate_process_inputs(&directory, &plan.secrets),
                expected_inputs,
                "{seed}"
            );
        }

        let resumed = directory.rewrite_files().await;
        assert!(resumed.report.manual.is_empty(), "{seed}");
        for (path, entries) in &resumed.secrets {
            for (key, value) in entries {
                assert_eq!(&plan.secrets[path][key], value, "{seed}");
            }
        }
        assert_eq!(
            simulate_process_inputs(&directory, &plan.secrets),
            expected_inputs,
            "{seed}"
        );
        assert!(
            read_objects(&directory)
                .iter()
                .all(|object| find_leaks(object).is_empty()),
            "{seed}"
        );
        for (name, before) in FILE_NAMES.iter().zip(&originals) {
            let after = directory.read_file(name);
            assert!(!after.contains(SECRET_MARKER), "{seed}: {after}");
            assert_preserves_formatting(before, &after);
        }

        let repeated = directory.plan_extraction("").await;
        assert!(repeated.is_empty(), "{seed}");
        assert!(repeated.rewrites.is_empty(), "{seed}");
        assert!(repeated.report.manual.is_empty(), "{seed}");
    }
}
