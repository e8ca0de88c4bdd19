//! Tests of what a comparison with the Vault Agent cannot show: Vault calls, errors and limits.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use keymount_common::json::Json;

use crate::budget::RenderBudget;
use crate::functions::{SCRATCH_METHODS, iter_functions};
use crate::limits::{MAX_DEPTH, MAX_SOURCE_BYTES, MAX_STRING_BYTES, MAX_VAULT_CALLS};
use crate::value::Value;
use crate::{
    Error, RenderOutcome, RenderedOutput, Template, TemplateOptions, VaultCall, VaultResponses,
};

fn new_read_call(path: &str) -> VaultCall {
    VaultCall::Read { path: path.into() }
}

/// Returns a response to `secret "s"` that contains `data`.
fn new_responses(data: Json) -> VaultResponses {
    VaultResponses::from([(new_read_call("s"), Arc::new(Json::from([("data", data)])))])
}

fn render_with(
    source: &str,
    options: TemplateOptions,
    responses: &VaultResponses,
) -> Result<RenderOutcome, Error> {
    let env = BTreeMap::from([("NAMESPACE".into(), "shop".into())]);
    Template::parse(source, options)?.render(&env, responses)
}

fn expect_error(outcome: Result<RenderOutcome, Error>) -> String {
    outcome.unwrap_err().to_string()
}

fn expect_output(outcome: Result<RenderOutcome, Error>) -> RenderedOutput {
    let RenderOutcome::Done(rendered) = outcome.unwrap() else {
        panic!("a Vault call has no response")
    };
    rendered
}

fn render_default(source: &str) -> Result<RenderOutcome, Error> {
    render_with(
        source,
        TemplateOptions::default(),
        &new_responses([("user", "app".into())].into()),
    )
}

#[test]
fn render_returns_first_call_without_response() {
    let args = BTreeMap::from([("ttl".to_owned(), "a=b".to_owned())]);
    for (source, expected) in [
        (
            r#"{{ secret "a?version=3" }}{{ secret "b" }}"#,
            new_read_call("a?version=3"),
        ),
        (
            r#"{{ secret (print "a/" (secret "s").Data.user) }}"#,
            new_read_call("a/app"),
        ),
        (
            r#"{{ if false }}{{ secret "a" }}{{ end }}{{ secrets "b/" }}"#,
            VaultCall::List { path: "b/".into() },
        ),
        (
            r#"{{ secret "a" " ttl = a=b " }}"#,
            VaultCall::Write {
                path: "a".into(),
                args: args.clone(),
            },
        ),
        (
            r#"{{ secret "a" "" }}"#,
            VaultCall::Write {
                path: "a".into(),
                args: BTreeMap::new(),
            },
        ),
        (
            r#"{{ pkiCert "a" "ttl=a=b" }}"#,
            VaultCall::Certificate {
                path: "a".into(),
                args,
            },
        ),
        (
            r#"{{ define "t" }}{{ secret "a" }}{{ end }}{{ executeTemplate "t" }}"#,
            new_read_call("a"),
        ),
    ] {
        assert!(
            matches!(render_default(source), Ok(RenderOutcome::NeedsResponse(call)) if call == expected),
            "{source}"
        );
    }
}

#[test]
fn render_reads_only_given_environment() {
    let source = r#"{{ mustEnv "NAMESPACE" }},{{ env "PATH" }},{{ envOrDefault "PATH" "none" }}"#;
    assert_eq!(expect_output(render_default(source)).content, b"shop,,none");
}

#[test]
fn options_apply_and_survive_serialization() {
    let options = TemplateOptions {
        left_delimiter: Some("[[".into()),
        right_delimiter: Some("]]".into()),
        error_on_missing_key: true,
    };
    let responses = new_responses([("user", "app".into())].into());
    let source = r#"{{ x }} [[- (secret "s").Data.user -]] ."#;
    assert_eq!(
        expect_output(render_with(source, options.clone(), &responses)).content,
        b"{{ x }}app."
    );
    assert_eq!(
        expect_error(render_with(
            r#"[[ (secret "s").Data.usr ]]"#,
            options.clone(),
            &responses
        )),
        "line 1, column 4: there is no key .usr"
    );
    let template = Template::parse(source, options).unwrap();
    assert_eq!(
        serde_json::from_str::<Template>(&serde_json::to_string(&template).unwrap()).unwrap(),
        template
    );
}

#[test]
fn written_files_are_collected_and_omitted_from_debug() {
    let rendered = expect_output(render_default(
        r#"{{ "lost" | writeToFile "a" "" "" "" }}{{ "one" | writeToFile "a" "" "" "0600" "newline" }}
           {{- "two" | writeToFile "a" "100" "vault" "0640" "append" }}out"#,
    ));
    let [file] = &rendered.written_files[..] else {
        panic!("expected one file")
    };
    assert_eq!(
        (&*file.path, &*file.user, &*file.group, file.mode),
        ("a", "100", "vault", Some(0o640))
    );
    assert_eq!(
        (&*file.content, &*rendered.content),
        (&b"one\ntwo"[..], &b"out"[..])
    );
    assert_eq!(
        format!("{rendered:?} {file:?}"),
        "RenderedOutput { .. } WrittenFile { .. }"
    );
}

#[test]
fn parse_rejects_invalid_source_with_position() {
    for (source, expected) in [
        ("a\né {{ if 1 }}", "line 2, column 3: this block has no end"),
        (
            "a{{ end }}b",
            "line 1, column 5: this else or end has no block to close",
        ),
        ("{{ 1 ", "line 1, column 1: this action is not closed"),
        (
            "{{ .Data.ssl-mode }}",
            "to read a key that holds a dash, use index",
        ),
        (r#"{{ "\d" }}"#, "invalid escape"),
        (
            "{{ if 1 }}{{ $a := 1 }}{{ end }}{{ $a }}",
            "variable $a is not defined",
        ),
        ("{{ break }}", "belong inside a range"),
        ("{{ 1 | 2 }}", "only a function takes arguments"),
        (
            "{{ 1 | toJSON 2 }}",
            "line 1, column 8: toJSON: got 2 arguments, but takes 1",
        ),
        (
            "{{ secert 1 }}",
            "function secert is not available; the nearest name is secret",
        ),
        ("{{ quote 1 }}", "the nearest name is sprig_quote"),
        (
            r#"{{ if false }}{{ file "a" }}{{ end }}"#,
            "function file is not allowed: it would read the node's files",
        ),
        (
            r#"{{ define "a" }}{{ plugin "a" }}{{ end }}"#,
            "function plugin is not allowed",
        ),
        ("{{ timestamp }}", "it depends on the time"),
        ("{{ sprig_randInt 1 2 }}", "it is random"),
        (&"a".repeat(MAX_SOURCE_BYTES + 1), "longer than 64 KiB"),
    ] {
        let error = Template::parse(source, TemplateOptions::default())
            .unwrap_err()
            .to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn render_error_reports_position_and_cause() {
    for (action, expected) in [
        (
            ".Data.data.user",
            "cannot read .user, since .data is missing",
        ),
        (
            ".user",
            "a secret (its values are below .Data) has no field .user",
        ),
        (
            "toUpper .Data.usr",
            "toUpper: argument 1 must be a string, but is a missing value",
        ),
        (
            "base64Decode .Data.user",
            "base64Decode: the text is not Base64",
        ),
        (
            "eq .Data.user 1",
            "eq: cannot compare a string with an integer",
        ),
        ("divide 0 1", "divide: division by zero"),
        (
            r#"mustEnv "PATH""#,
            "mustEnv: the variable is empty or not set",
        ),
    ] {
        let error = expect_error(render_default(&format!(
            "{{{{ with secret `s` }}}}\n{{{{ {action} }}}}{{{{ end }}}}"
        )));
        assert_eq!(error, format!("line 2, column 4: {expected}"));
    }
}

/// Calls every function with arguments of every type, including secret values.
#[test]
fn functions_never_panic_or_include_values_in_errors() {
    let mut rng = fastrand::Rng::with_seed(1);
    let canary: String = std::iter::repeat_with(|| rng.lowercase())
        .take(12)
        .collect();
    let number = rng.u32(1 << 30..).to_string();
    let responses = new_responses(Json::from([
        ("text", format!("({canary}%[").as_str().into()),
        ("number", Json::Number(number.clone())),
        ("map", [(canary.as_str(), canary.as_str().into())].into()),
    ]));
    let operands: Vec<_> = r#"$s; $d.text; $d.text; $d.number; $d.map; (sprig_int $d.number);
        (sprig_keys $d.map); nil; ""; "é\xff"; "%*.*[1]v"; 0; 1; -1; 9223372036854775807;
        -9223372036854775808; 1e308; true; scratch; (sprig_list)"#
        .split(';')
        .collect();
    let methods = SCRATCH_METHODS.iter().map(|method| ("scratch.", method));
    let mut error_count = 0;
    for (receiver, function) in iter_functions()
        .map(|function| ("", function))
        .chain(methods)
    {
        for _ in 0..40 {
            let count = rng.usize(*function.arity.start()..=6.min(*function.arity.end()));
            let args: Vec<_> = (0..count)
                .map(|_| operands[rng.usize(..operands.len())])
                .collect();
            let call = format!("{receiver}{} {}", function.name, args.join(" "));
            let source =
                format!("{{{{ $s := secret `s` }}}}{{{{ $d := $s.Data }}}}{{{{ {call} }}}}");
            if let Err(error) = Template::parse(&source, TemplateOptions::default())
                .unwrap()
                .render(&BTreeMap::new(), &responses)
            {
                let message = format!("{error} {error:?}");
                assert!(
                    !message.contains(&canary) && !message.contains(&number),
                    "{call}: {message}"
                );
                error_count += 1;
            }
        }
    }
    assert!(error_count > 1000, "{error_count}");
}

#[test]
fn random_source_does_not_panic() {
    let fragments: Vec<_> =
        r#"{{ {{ {{- }} }} -}} /* */ if else end range with define template block break ( ) | , := =
        $ $a . .a "a" " ` ' \ \x \u é 🔑 0 0x 1e - + nil and index printf "%[ regexMatch "[ [: scratch.Get"#
            .split_whitespace()
            .collect();
    let mut rng = fastrand::Rng::with_seed(2);
    let mut success_count = 0;
    for _ in 0..10_000 {
        let mut source = "{{".to_owned();
        for _ in 0..rng.usize(1..8) {
            source += fragments[rng.usize(..fragments.len())];
            source += ["", " "][rng.usize(..2)];
        }
        source += ["", "}}", "}}{{end}}"][rng.usize(..3)];
        if render_default(&source).is_ok() {
            success_count += 1;
        }
    }
    assert!(success_count > 50, "{success_count}");
}

#[test]
fn limits_stop_unbounded_templates_quickly_on_small_stack() {
    let build_loop = |setup: &str, body: &str| {
        format!(
            "{{{{$x := {setup}}}}}{{{{range 9999}}}}{{{{range 999}}}}{{{{{body}}}}}{{{{end}}}}{{{{end}}}}"
        )
    };
    let with_exponential_list = |action: &str| {
        format!(
            "{{{{ $x := 1 }}}}{{{{ range 60 }}}}{{{{ $x = sprig_list $x $x }}}}{{{{ end }}}}{{{{ {action} }}}}"
        )
    };
    let with_cyclic_map = |action: &str| {
        format!("{{{{ $x := sprig_dict }}}}{{{{ $_ := sprig_set $x `a` $x }}}}{{{{ {action} }}}}")
    };
    let large_string = "sprig_repeat 200000 `é `";
    let cases = [
        (build_loop("1", "$x"), "steps"),
        (build_loop("`a`", "$x = print $x $x"), "longer than 1 MiB"),
        (build_loop("`\\`", "$x = toJSON $x"), "steps"),
        (
            build_loop("sprig_list 1", "$x = sprig_concat $x $x"),
            "steps",
        ),
        (build_loop("1", "$x = sprig_list $x"), "steps"),
        (build_loop("1", "$x = sprig_dict `a` $x"), "allocates"),
        (build_loop(large_string, "$x"), "longer than 1 MiB"),
        (build_loop(large_string, "$_ := print $x"), "allocates"),
        (build_loop(large_string, "$_ := sha256Hex $x"), "steps"),
        (build_loop(large_string, "$_ := toUpper $x"), "steps"),
        (build_loop(large_string, "$_ := toYAML $x"), "steps"),
        (
            build_loop(large_string, "$_ := replaceAll `` $x $x"),
            "longer than 1 MiB",
        ),
        (
            build_loop("sprig_until 9999", "$_ := sprig_uniq $x"),
            "steps",
        ),
        (
            build_loop("sprig_repeat 400000 `1,`", "parseJSON (print `[` $x `1]`)"),
            "allocates",
        ),
        (build_loop("1", "$_ := printf `%.999f` 1e308"), "steps"),
        (
            build_loop("1", "writeToFile (print .) `` `` `` ``"),
            "files",
        ),
        (
            build_loop("1", "regexMatch (print `(?i)\\p{Any}` .) ``"),
            "steps",
        ),
        (
            build_loop("sprig_repeat 9999 `a`", "regexMatch `(a|b?){40}c` $x"),
            "steps",
        ),
        (
            build_loop(
                "sprig_repeat 40000 `A`",
                "regexReplaceAll `[A-Z]*[^A-Z]|A` `` $x",
            ),
            "too slow",
        ),
        ("{{ regexMatch `(a{999}){999}` `` }}".into(), "too large"),
        (
            "{{ regexReplaceAll `a+` (sprig_repeat 9999 `$0`) (sprig_repeat 9999 `a`) }}".into(),
            "longer than 1 MiB",
        ),
        (with_exponential_list("$x"), "steps"),
        (with_exponential_list("toJSON $x"), "steps"),
        (with_exponential_list("sprig_deepEqual $x $x"), "steps"),
        (with_cyclic_map("$x"), "nested deeper"),
        (with_cyclic_map("toJSONPretty $x"), "nested deeper"),
        (with_cyclic_map("toYAML $x"), "nested deeper"),
        (with_cyclic_map("sprig_merge $x $x"), "nested deeper"),
        (
            "{{ define `a` }}{{ template `a` }}{{ end }}{{ template `a` }}".into(),
            "nested deeper",
        ),
        (
            "{{ define `a` }}{{ executeTemplate `a` }}{{ end }}{{ template `a` }}".into(),
            "nested deeper",
        ),
        (format!("{{{{ {} }}}}", "(".repeat(50_000)), "nested deeper"),
        ("{{ if 1 }}".repeat(5000), "nested deeper"),
        ("{{ block `a` 1 }}".repeat(3000), "nested deeper"),
        (
            format!("{{{{ if 0 }}}}{}", "{{ else if 0 }}".repeat(4000)),
            "nested deeper",
        ),
        ("{{$a:=1}}".repeat(5000), "variables"),
        ("{{ range 9223372036854775807 }}{{ end }}".into(), "steps"),
        ("{{ loop 9223372036854775807 }}".into(), "steps"),
        (
            "{{ sprig_repeat 9223372036854775807 `ab` }}".into(),
            "longer than 1 MiB",
        ),
        (
            "{{ indent 9223372036854775807 `a` }}".into(),
            "longer than 1 MiB",
        ),
        (
            "{{ printf `%99999999999999999999d` 1 }}".into(),
            "longer than 1 MiB",
        ),
    ];
    let run_cases = move || {
        for (source, expected) in cases {
            let start = Instant::now();
            let error = expect_error(render_default(&source));
            assert!(error.contains(expected), "{source:.200}: {error}");
            // The bound is far above the typical duration, to tolerate a loaded machine.
            assert!(start.elapsed() < Duration::from_secs(5), "{source:.200}");
        }
    };
    std::thread::Builder::new()
        .stack_size(2 << 20)
        .spawn(run_cases)
        .unwrap()
        .join()
        .unwrap();
}

#[test]
fn vault_call_count_is_limited() {
    let responses = (0..MAX_VAULT_CALLS)
        .map(|index| (new_read_call(&index.to_string()), Arc::default()))
        .collect();
    let build_reads = |count: usize| {
        format!("{{{{ range {count} }}}}{{{{ $_ := secret (print .) }}}}{{{{ end }}}}.")
    };
    assert_eq!(
        expect_output(render_with(
            &build_reads(MAX_VAULT_CALLS),
            TemplateOptions::default(),
            &responses
        ))
        .content,
        b"."
    );
    let error = expect_error(render_with(
        &build_reads(MAX_VAULT_CALLS + 1),
        TemplateOptions::default(),
        &responses,
    ));
    assert!(
        error.ends_with("more than 500 different Vault calls"),
        "{error}"
    );
}

#[test]
fn large_valid_templates_render_within_limits() {
    let keystore =
        new_responses([("store", "AAAA".repeat(MAX_STRING_BYTES / 4).as_str().into())].into());
    let decoded = expect_output(render_with(
        "{{ (secret `s`).Data.store | base64Decode }}",
        TemplateOptions::default(),
        &keystore,
    ));
    assert_eq!(decoded.content, vec![0; MAX_STRING_BYTES / 4 * 3]);

    let many_keys = new_responses(Json::Object(
        (0..2000)
            .map(|index| (format!("k-{index:04}"), "value".into()))
            .collect(),
    ));
    let source = "{{ range $k, $v := (secret `s`).Data }}\
        {{ regexReplaceAll `\\W` `_` $k }}={{ toJSON $v }}\n{{ end }}";
    let lines = expect_output(render_with(source, TemplateOptions::default(), &many_keys)).content;
    assert!(lines.len() == 2000 * 15 && lines.ends_with(b"k_1999=\"value\"\n"));

    let depth = MAX_DEPTH - 2;
    assert_eq!(
        expect_output(render_default(&format!(
            "{{{{ {}1{} }}}}",
            "(".repeat(depth),
            ")".repeat(depth)
        )))
        .content,
        b"1"
    );
}

#[test]
fn docs_list_every_function() {
    let words: Vec<_> = include_str!("../../../docs/reference/templates.md")
        .split(['`', ' ', '.'])
        .collect();
    for function in iter_functions().chain(SCRATCH_METHODS) {
        assert!(
            words.contains(&function.name.trim_start_matches("sprig_")),
            "{}",
            function.name
        );
    }
}

#[test]
fn budget_drop_frees_cyclic_map() {
    let budget = RenderBudget::default();
    let map = budget.new_map(Value::Nil).unwrap();
    budget
        .insert_entry(
            &map,
            budget.new_bytes("self").unwrap(),
            Value::Map(map.clone()),
        )
        .unwrap();
    let weak = Rc::downgrade(&map);
    drop((map, budget));
    assert!(weak.upgrade().is_none());
}
