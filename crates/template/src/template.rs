//! A validated template, and the operations on it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::context::RenderContext;
use crate::error::{Error, ErrorKind, OffsetError};
use crate::eval::evaluate_template;
use crate::lexer::{Token, tokenize};
use crate::options::TemplateOptions;
use crate::output::{RenderOutcome, RenderedOutput};
use crate::parser::parse_template;
use crate::static_analysis::{StaticAnalysis, analyze_tree};
use crate::vault_call::VaultResponses;

/// A template whose source is known to parse.
///
/// A node holds hundreds of idle templates, so this stores the source and not the syntax tree.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Template {
    #[serde(rename = "source")]
    source: Arc<str>,
    #[serde(rename = "options")]
    options: TemplateOptions,
}

impl Template {
    /// Validates `source`. Rejects a syntax error, an unknown or forbidden function, and a source
    /// over the size limit.
    pub fn parse(source: &str, options: TemplateOptions) -> Result<Self, Error> {
        parse_template(source, &options).map_err(|error| error.resolve_position(source))?;
        Ok(Self {
            source: source.into(),
            options,
        })
    }

    /// Returns the source text.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// Returns whether the source names a function that makes a request to Vault.
    pub fn calls_vault(&self) -> bool {
        let tokens = tokenize(&self.source, &self.options).unwrap_or_default();
        tokens
            .iter()
            .any(|(_, token)| matches!(token, Token::Word("secret" | "secrets" | "pkiCert")))
    }

    /// Evaluates the template until it is complete, or makes a call that `responses` lacks.
    ///
    /// `env` contains the only variables that the `env` function can read.
    pub fn render(
        &self,
        env: &BTreeMap<String, String>,
        responses: &VaultResponses,
    ) -> Result<RenderOutcome, Error> {
        let context = RenderContext::new(env, responses);
        match self.evaluate_source(&context) {
            Ok(content) => Ok(RenderOutcome::Done(RenderedOutput {
                content,
                written_files: context.written_files.take(),
            })),
            Err(error) => match *error.kind {
                ErrorKind::MissingResponse(call) => Ok(RenderOutcome::NeedsResponse(call)),
                _ => Err(error.resolve_position(&self.source)),
            },
        }
    }

    fn evaluate_source(&self, context: &RenderContext) -> Result<Vec<u8>, OffsetError> {
        let tree = parse_template(&self.source, &self.options)?;
        evaluate_template(&tree, context, self.options.error_on_missing_key)
    }

    /// Determines the Vault calls that a render can make, without any response from Vault.
    ///
    /// `unknown_variables` names the variables that a pod will have, but whose values are not known
    /// yet.
    pub fn analyze_calls(
        &self,
        env: &BTreeMap<String, String>,
        unknown_variables: &[&str],
    ) -> StaticAnalysis {
        match parse_template(&self.source, &self.options) {
            Ok(tree) => analyze_tree(&self.source, &tree, env, unknown_variables),
            Err(_) => StaticAnalysis::default(),
        }
    }
}
