//! Tests of the behaviour that all commands share.

use std::path::Path;
use std::process::Command;

const KEYMOUNT: &str = env!("CARGO_BIN_EXE_keymount");

/// Runs keymount, asserts that it succeeds, and returns its stdout.
fn run_keymount(arguments: &[&str]) -> String {
    let output = Command::new(KEYMOUNT).args(arguments).output().unwrap();
    assert!(output.status.success(), "{arguments:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

struct CommandHelp {
    /// The subcommands, separated by spaces.
    name: String,
    text: String,
}

/// Returns the help of each leaf command under `parent`, except for the servers.
fn collect_command_help(parent: &[&str]) -> Vec<CommandHelp> {
    let text = run_keymount(&[parent, &["--help"]].concat());
    let Some((_, subcommands)) = text.split_once("Commands:\n") else {
        return vec![CommandHelp {
            name: parent.join(" "),
            text,
        }];
    };
    subcommands
        .lines()
        .map_while(|line| line.split_whitespace().next())
        .filter(|name| !["help", "node", "controller"].contains(name))
        .flat_map(|name| collect_command_help(&[parent, &[name]].concat()))
        .collect()
}

/// Returns what bash offers for the last of `words`.
fn complete_in_bash(words: &str) -> String {
    let script = format!(
        r#"source <("$0" completions bash)
        COMP_WORDS=(keymount {words})
        COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _keymount keymount "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"
        echo "${{COMPREPLY[@]}}""#
    );
    let output = Command::new("bash")
        .args(["-c", &script, KEYMOUNT])
        .output()
        .unwrap();
    String::from_utf8(output.stdout).unwrap()
}

/// Runs keymount with a stdout pipe whose read end is already closed. Asserts that it writes
/// nothing to stderr, and returns its exit code.
fn run_with_closed_stdout(directory: &Path, arguments: &[&str]) -> i32 {
    let script = r#"exec > >(:); wait $!; exec "$0" "$@""#;
    let output = Command::new("bash")
        .args(["-c", script, KEYMOUNT])
        .args(arguments)
        .current_dir(directory)
        .output()
        .unwrap();
    assert!(output.stderr.is_empty(), "{arguments:?}: {output:?}");
    output.status.code().unwrap()
}

#[test]
fn every_command_has_examples_and_standard_flags() {
    let commands_without_report = [
        "refresh",
        "sync",
        "policy apply",
        "dashboard",
        "completions",
    ];
    let offline_commands = ["check", "extract", "crds", "completions"];
    let commands = collect_command_help(&[]);
    assert!(commands.len() >= 11);
    for CommandHelp { name, text } in commands {
        assert!(
            text.contains("Examples:") && text.contains(&format!("keymount {name}")),
            "{name} has no example"
        );
        if !commands_without_report.contains(&name.as_str()) {
            assert!(
                text.contains("--format") && text.contains("json"),
                "{name} has no JSON output"
            );
        }
        if !offline_commands.contains(&name.as_str()) {
            assert!(
                text.contains("--context") && text.contains("-n, --namespace"),
                "{name} lacks the cluster flags"
            );
        }
    }
}

#[test]
fn completions_include_commands_flags_and_values() {
    assert_eq!(complete_in_bash("expl"), "explain\n");
    assert_eq!(complete_in_bash("explain --con"), "--context\n");
    assert_eq!(complete_in_bash("migrate --format j"), "json\n");
    for shell in ["zsh", "fish", "powershell"] {
        assert!(run_keymount(&["completions", shell]).contains("same-vault"));
    }
}

#[test]
fn crds_prints_json_list() {
    let list: serde_json::Value =
        serde_json::from_str(&run_keymount(&["crds", "--format=json"])).unwrap();
    assert_eq!(list["items"][0]["kind"], "CustomResourceDefinition");
}

#[test]
fn no_color_overrides_clicolor_force() {
    let directory = tempfile::tempdir().unwrap();
    let malformed_manifest = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a\n";
    std::fs::write(directory.path().join("a.yaml"), malformed_manifest).unwrap();
    let has_escape_sequences = |no_color| {
        let mut command = Command::new(KEYMOUNT);
        command.arg("check").arg(directory.path());
        command.env("CLICOLOR_FORCE", "1").env("NO_COLOR", no_color);
        command.output().unwrap().stdout.contains(&0x1b)
    };
    assert!(has_escape_sequences(""));
    assert!(!has_escape_sequences("1"));
}

#[test]
fn broken_pipe_succeeds_only_for_output_only_commands() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("a.yaml"), "apiVersion: v1\nkind: [\n").unwrap();
    assert_eq!(run_with_closed_stdout(directory.path(), &["check", "."]), 2);
    assert_eq!(run_with_closed_stdout(directory.path(), &["crds"]), 0);
}
