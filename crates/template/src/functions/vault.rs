//! The functions that access Vault, the pod's environment variables and additional files.
//!
//! None of them does I/O. They read the inputs of the render, or record a request for its caller.

use std::collections::BTreeMap;
use std::rc::Rc;

use keymount_common::json::Json;

use super::definition::{FunctionResult, TemplateFunction, VARIADIC, define_function};
use crate::budget::RenderBudget;
use crate::context::CallArguments;
use crate::error::ErrorKind;
use crate::json::convert_json;
use crate::limits::{LimitExceeded, MAX_STRING_BYTES, MAX_VAULT_CALLS, MAX_WRITTEN_FILES};
use crate::output::WrittenFile;
use crate::value::{GoStruct, StructKind, Value};
use crate::vault_call::VaultCall;

pub(super) const FUNCTIONS: &[TemplateFunction] = &[
    define_function("secret", 1..=VARIADIC, request_secret),
    define_function("secrets", 1..=1, list_secrets),
    define_function("pkiCert", 1..=VARIADIC, request_certificate),
    define_function("env", 1..=1, |args| {
        let value = get_env_variable(args)?;
        args.budget.new_string(value.unwrap_or_default())
    }),
    define_function("envOrDefault", 2..=2, |args| {
        let value = get_env_variable(args)?;
        let default = args.get_str(1)?;
        args.budget.new_string(value.unwrap_or(default))
    }),
    define_function("mustEnv", 1..=1, |args| match get_env_variable(args)? {
        None | Some("") => Err(ErrorKind::InvalidOperand(
            "the variable is empty or not set",
        )),
        Some(value) => args.budget.new_string(value),
    }),
    define_function("writeToFile", 5..=6, write_to_file),
];

fn get_env_variable<'a>(args: &CallArguments<'a, '_>) -> Result<Option<&'a str>, ErrorKind> {
    let name = args.get_str(0)?;
    Ok(args.context.env.get(name).map(String::as_str))
}

/// `secret PATH [KEY=VALUE…]`, which is a write if it has more arguments than the path.
fn request_secret(args: &CallArguments) -> FunctionResult {
    let path = get_path_argument(args)?;
    let call = if args.values.len() == 1 {
        VaultCall::Read { path }
    } else {
        VaultCall::Write {
            path,
            args: parse_write_arguments(args)?,
        }
    };
    resolve_call(args, call, convert_secret)
}

/// `secrets PATH`
fn list_secrets(args: &CallArguments) -> FunctionResult {
    match args.get_str(0)? {
        "" => Ok(Value::List(None)),
        path => resolve_call(
            args,
            VaultCall::List { path: path.into() },
            convert_key_list,
        ),
    }
}

/// `pkiCert PATH [KEY=VALUE…]`
fn request_certificate(args: &CallArguments) -> FunctionResult {
    let call = VaultCall::Certificate {
        path: get_path_argument(args)?,
        args: parse_write_arguments(args)?,
    };
    resolve_call(args, call, convert_certificate)
}

fn get_path_argument(args: &CallArguments) -> Result<String, ErrorKind> {
    let path = args.get_str(0)?;
    if path.trim().trim_matches('/').is_empty() {
        return Err(ErrorKind::InvalidOperand("the path is empty"));
    }
    Ok(path.into())
}

/// Parses the `key=value` arguments that follow the path.
fn parse_write_arguments(args: &CallArguments) -> Result<BTreeMap<String, String>, ErrorKind> {
    let mut fields = BTreeMap::new();
    for index in 1..args.values.len() {
        let pair = args.get_str(index)?;
        // A template requests a write with no fields by passing an empty argument.
        if pair.is_empty() {
            continue;
        }
        let (key, value) = pair
            .split_once('=')
            .ok_or_else(|| args.to_type_error(index, "key=value"))?;
        fields.insert(key.trim().into(), value.trim().into());
    }
    Ok(fields)
}

/// Returns the response to `call` as a value, or stops the render if the caller has not fetched it.
fn resolve_call(
    args: &CallArguments,
    call: VaultCall,
    convert_body: fn(&Json, &RenderBudget) -> FunctionResult,
) -> FunctionResult {
    let mut converted_responses = args.context.converted_responses.borrow_mut();
    if let Some(value) = converted_responses.get(&call) {
        return Ok(value.clone());
    }
    if converted_responses.len() == MAX_VAULT_CALLS {
        return Err(LimitExceeded::Calls.into());
    }
    let Some((call, body)) = args.context.responses.get_key_value(&call) else {
        return Err(ErrorKind::MissingResponse(call));
    };
    let value = convert_body(body, args.budget)?;
    converted_responses.insert(call, value.clone());
    Ok(value)
}

fn convert_key_list(body: &Json, budget: &RenderBudget) -> FunctionResult {
    let mut keys: Vec<_> = body.get("data").get("keys").iter_strings().collect();
    keys.sort_unstable();
    new_nullable_list(keys, budget)
}

/// Converts a response to the `Secret` struct of consul-template.
fn convert_secret(body: &Json, budget: &RenderBudget) -> FunctionResult {
    let auth = convert_auth(body.get("auth"), budget)?;
    let wrap_info = convert_wrap_info(body.get("wrap_info"), budget)?;
    let fields = vec![
        ("RequestID", convert_string(body.get("request_id"), budget)?),
        ("LeaseID", convert_string(body.get("lease_id"), budget)?),
        ("LeaseDuration", convert_seconds(body.get("lease_duration"))),
        ("Renewable", Value::Bool(body.get("renewable").is_true())),
        ("Data", convert_map(body.get("data"), Value::Nil, budget)?),
        (
            "Warnings",
            convert_string_list(body.get("warnings"), budget)?,
        ),
        ("Auth", auth),
        ("WrapInfo", wrap_info),
    ];
    Ok(new_struct(StructKind::Secret, fields))
}

fn convert_auth(auth: &Json, budget: &RenderBudget) -> FunctionResult {
    if matches!(auth, Json::Null) {
        return Ok(Value::Nil);
    }
    let fields = vec![
        (
            "ClientToken",
            convert_string(auth.get("client_token"), budget)?,
        ),
        ("Accessor", convert_string(auth.get("accessor"), budget)?),
        (
            "Policies",
            convert_string_list(auth.get("policies"), budget)?,
        ),
        (
            "Metadata",
            convert_map(auth.get("metadata"), Value::empty_string(), budget)?,
        ),
        ("LeaseDuration", convert_seconds(auth.get("lease_duration"))),
        ("Renewable", Value::Bool(auth.get("renewable").is_true())),
    ];
    Ok(new_struct(StructKind::SecretAuth, fields))
}

fn convert_wrap_info(wrap_info: &Json, budget: &RenderBudget) -> FunctionResult {
    if matches!(wrap_info, Json::Null) {
        return Ok(Value::Nil);
    }
    let fields = vec![
        ("Token", convert_string(wrap_info.get("token"), budget)?),
        ("TTL", convert_seconds(wrap_info.get("ttl"))),
        (
            "CreationTime",
            convert_string(wrap_info.get("creation_time"), budget)?,
        ),
        (
            "WrappedAccessor",
            convert_string(wrap_info.get("wrapped_accessor"), budget)?,
        ),
    ];
    Ok(new_struct(StructKind::SecretWrapInfo, fields))
}

/// Converts a response to the result of `pkiCert`.
fn convert_certificate(body: &Json, budget: &RenderBudget) -> FunctionResult {
    let data = body.get("data");
    // The Vault Agent re-encodes each PEM block, which adds the final newline that Vault omits.
    let normalize_pem = |pem: &str| format!("{}\n", pem.trim_end());
    let convert_pem =
        |field| budget.new_string(data.get(field).as_str().map_or_default(normalize_pem));

    let issuing_ca = data.get("issuing_ca").as_str();
    let ca_chain = data.get("ca_chain").iter_strings();
    let mut chain: Vec<_> = issuing_ca
        .into_iter()
        .chain(ca_chain)
        .map(normalize_pem)
        .collect();
    chain.dedup();

    let fields = vec![
        ("Cert", convert_pem("certificate")?),
        ("Key", convert_pem("private_key")?),
        ("CA", convert_pem("issuing_ca")?),
        ("CAChain", new_nullable_list(chain, budget)?),
    ];
    Ok(new_struct(StructKind::Certificate, fields))
}

fn convert_string(json: &Json, budget: &RenderBudget) -> FunctionResult {
    budget.new_string(json.as_str().unwrap_or_default())
}

fn convert_string_list(json: &Json, budget: &RenderBudget) -> FunctionResult {
    new_nullable_list(json.iter_strings().collect(), budget)
}

fn convert_seconds(json: &Json) -> Value {
    let seconds = json.as_u64().and_then(|seconds| seconds.try_into().ok());
    Value::Int(seconds.unwrap_or(0))
}

/// Converts an object, whose numbers keep their text. Any other JSON value gives an empty map.
fn convert_map(json: &Json, zero_value: Value, budget: &RenderBudget) -> FunctionResult {
    let map = budget.new_map(zero_value)?;
    for (key, value) in json.as_object().into_iter().flatten() {
        let value = convert_json(value, budget, |text, budget| {
            Ok(Value::Number(budget.new_bytes(text)?))
        })?;
        budget.insert_entry(&map, budget.new_bytes(key)?, value)?;
    }
    Ok(Value::Map(map))
}

fn new_struct(kind: StructKind, fields: Vec<(&'static str, Value)>) -> Value {
    Value::Struct(Rc::new(GoStruct { kind, fields }))
}

/// Creates a list of strings. As in the Vault Agent, an empty list is a nil slice.
fn new_nullable_list(items: Vec<impl AsRef<[u8]>>, budget: &RenderBudget) -> FunctionResult {
    if items.is_empty() {
        return Ok(Value::List(None));
    }
    budget.new_string_list(items)
}

/// `writeToFile PATH USER GROUP MODE [FLAGS] CONTENT`
fn write_to_file(args: &CallArguments) -> FunctionResult {
    let path = args.get_str(0)?;
    let user = args.get_str(1)?;
    let group = args.get_str(2)?;
    let mode = match args.get_str(3)? {
        "" => None,
        octal => Some(
            u32::from_str_radix(octal, 8).map_err(|_| args.to_type_error(3, "an octal mode"))?,
        ),
    };
    let flags = if args.values.len() == 6 {
        args.get_str(4)?
    } else {
        ""
    };
    let new_content = args.get_bytes(args.last_index())?;
    args.budget
        .charge_memory(path.len() + user.len() + group.len() + new_content.len())?;

    let mut files = args.context.written_files.borrow_mut();
    let mut content = Vec::new();
    if let Some(index) = files.iter().position(|file| file.path == path) {
        let previous = files.remove(index);
        if flags.contains("append") {
            content = previous.content;
        }
    }
    content.extend_from_slice(new_content);
    if flags.contains("newline") {
        content.push(b'\n');
    }

    if content.len() > MAX_STRING_BYTES {
        return Err(LimitExceeded::String.into());
    }
    if files.len() == MAX_WRITTEN_FILES {
        return Err(LimitExceeded::Files.into());
    }
    files.push(WrittenFile {
        path: path.into(),
        user: user.into(),
        group: group.into(),
        mode,
        content,
    });
    Ok(Value::empty_string())
}
