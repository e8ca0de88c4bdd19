//! Templates in Helm values, in the dialect of Sveltos: Sprig without a prefix, and `getResource`.

use std::collections::BTreeMap;
use std::sync::Arc;

use keymount_common::json::Json;

use crate::context::{CallArguments, RenderContext};
use crate::error::{Error, ErrorKind};
use crate::eval::evaluate_template;
use crate::functions::{TemplateFunction, define_function, find_function, is_vault_function};
use crate::json::convert_json;
use crate::options::TemplateOptions;
use crate::parser::parse_with_resolver;
use crate::value::Value;
use crate::vault_call::VaultCall;

static GET_RESOURCE: TemplateFunction = define_function("getResource", 1..=1, get_resource);

/// Renders the Helm values template `source`. A missing map key is an error.
///
/// `resources` maps each identifier that `getResource` accepts to its object, or to null if that
/// object does not exist.
pub fn render_helm_values(
    source: &str,
    resources: impl IntoIterator<Item = (String, Json)>,
) -> Result<Vec<u8>, Error> {
    // The render context holds each resource as the response to a read of its identifier.
    let responses = resources
        .into_iter()
        .map(|(path, object)| (VaultCall::Read { path }, Arc::new(object)))
        .collect();
    let env = BTreeMap::new();
    let error_on_missing_key = true;
    parse_with_resolver(source, &TemplateOptions::default(), find_helm_function)
        .and_then(|tree| {
            evaluate_template(
                &tree,
                &RenderContext::new(&env, &responses),
                error_on_missing_key,
            )
        })
        .map_err(|error| error.resolve_position(source))
}

fn find_helm_function(name: &str) -> Result<&'static TemplateFunction, ErrorKind> {
    match name {
        "getResource" => Ok(&GET_RESOURCE),
        "toYaml" => find_function("toYAML"),
        _ if is_vault_function(name) => Err(ErrorKind::ForbiddenFunction {
            name: name.into(),
            reason: "Helm values cannot read Vault or the environment; use a vault: reference in \
                     the pod",
        }),
        _ => match find_function(&format!("sprig_{name}")) {
            Err(ErrorKind::UnknownFunction { .. }) => find_function(name),
            result => result,
        },
    }
}

fn get_resource(args: &CallArguments) -> Result<Value, ErrorKind> {
    let key = VaultCall::Read {
        path: args.get_str(0)?.into(),
    };
    let Some(object) = args.context.responses.get(&key) else {
        return Err(ErrorKind::InvalidOperand(
            "no entry of templateResourceRefs has that identifier",
        ));
    };
    convert_json(object, args.budget, |text, budget| match text.parse() {
        Ok(integer) => Ok(Value::Int(integer)),
        Err(_) => budget.new_string(text),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forbidden_sprig_function_reports_its_reason() {
        let error = render_helm_values("{{ now }}", []).unwrap_err().to_string();
        assert!(error.contains("time"), "{error}");
    }
}
