//! The pure step of a mount: from responses to files, or to the requests that are still needed.
//!
//! Nothing here performs I/O or modifies a secret set.

mod document;
mod file_mapping;
mod result;
mod variables;

use std::collections::{BTreeMap, HashMap};

use keymount_plan::{ContainerVariables, OutputSource, Plan, PlanOutput, SecretFile};
use keymount_template::{RenderOutcome, Template, VaultCall, VaultResponses};
use keymount_vault::{VaultRequest, VaultResponse};
use tokio::sync::Semaphore;

pub use self::result::{RenderFailure, RenderResult};
use crate::content_error::ContentError;
use crate::error::{Error, ErrorKind};

/// Bounds the memory and CPU time of templates, regardless of the number of pods.
const MAX_CONCURRENT_TEMPLATES: usize = 2;

/// The result of rendering one output.
pub(crate) enum RenderStep<'a> {
    Done(Vec<SecretFile>),
    /// The output must be rendered again with the responses to these requests.
    Needs(Vec<OutputDependency<'a>>),
}

/// A request whose response an output needs.
pub(crate) enum OutputDependency<'a> {
    /// A request that the Plan contains.
    Declared {
        request: &'a VaultRequest,
        allow_missing: bool,
    },
    /// A request that a template made while it ran.
    TemplateCall {
        call: VaultCall,
        request: VaultRequest,
        may_contain_secret: bool,
    },
}

impl OutputDependency<'_> {
    pub(crate) fn request(&self) -> &VaultRequest {
        match self {
            Self::Declared { request, .. } => request,
            Self::TemplateCall { request, .. } => request,
        }
    }

    /// Whether a template may have built the request from a secret, so that errors must omit it.
    pub(crate) fn may_contain_secret(&self) -> bool {
        matches!(
            self,
            Self::TemplateCall {
                may_contain_secret: true,
                ..
            }
        )
    }
}

/// The responses that one output has received.
#[derive(Default)]
pub(crate) struct ResponseMap<'a> {
    /// The value is `None` for a path that does not exist and is allowed to be missing.
    declared: HashMap<&'a VaultRequest, Option<VaultResponse>>,
    template_calls: VaultResponses,
}

impl<'a> ResponseMap<'a> {
    pub(crate) fn insert_response(
        &mut self,
        dependency: OutputDependency<'a>,
        response: VaultResponse,
    ) {
        match dependency {
            OutputDependency::Declared { request, .. } => {
                self.declared.insert(request, Some(response));
            }
            OutputDependency::TemplateCall { call, .. } => {
                self.template_calls.insert(call, response.0);
            }
        }
    }

    /// Records a missing path that `dependency` allows, and returns any other `error`.
    pub(crate) fn insert_error(
        &mut self,
        dependency: OutputDependency<'a>,
        error: Error,
    ) -> Result<(), Error> {
        match dependency {
            OutputDependency::Declared {
                request,
                allow_missing: true,
            } if error.kind() == ErrorKind::MissingPath => {
                self.declared.insert(request, None);
                Ok(())
            }
            _ => Err(error),
        }
    }

    fn get_response(&self, request: &VaultRequest) -> Option<&VaultResponse> {
        self.declared.get(request)?.as_ref()
    }
}

/// Renders outputs, and limits how many templates run at once.
pub(crate) struct OutputRenderer {
    template_permits: Semaphore,
}

impl Default for OutputRenderer {
    fn default() -> Self {
        Self {
            template_permits: Semaphore::new(MAX_CONCURRENT_TEMPLATES),
        }
    }
}

impl OutputRenderer {
    /// Renders one `output` of `plan` from `responses`.
    ///
    /// This is `async` only because templates run on the blocking thread pool.
    pub(crate) async fn render_output<'a>(
        &self,
        plan: &Plan,
        output: &'a PlanOutput,
        env: &BTreeMap<String, String>,
        responses: &ResponseMap<'a>,
    ) -> Result<RenderStep<'a>, Error> {
        match &output.source {
            OutputSource::Response { request, mapping } => match responses.get_response(request) {
                Some(response) => Ok(RenderStep::Done(file_mapping::map_response(
                    output, request, mapping, response,
                )?)),
                None => Ok(RenderStep::Needs(vec![OutputDependency::Declared {
                    request,
                    allow_missing: false,
                }])),
            },
            OutputSource::Variables(variables) => {
                render_variables(plan, output, variables, responses)
            }
            OutputSource::Template(template) => {
                match self
                    .run_template(template, env, &responses.template_calls)
                    .await?
                {
                    RenderOutcome::Done(rendered) => Ok(RenderStep::Done(
                        file_mapping::map_template_output(output, &plan.layout, rendered)?,
                    )),
                    RenderOutcome::NeedsResponse(call) => {
                        let dependency =
                            build_template_dependency(call, template, &responses.template_calls)?;
                        Ok(RenderStep::Needs(vec![dependency]))
                    }
                }
            }
        }
    }

    /// Runs `template` on the blocking thread pool, because it may use its whole CPU limit.
    async fn run_template(
        &self,
        template: &Template,
        env: &BTreeMap<String, String>,
        responses: &VaultResponses,
    ) -> Result<RenderOutcome, ContentError> {
        let template = template.clone();
        let env = env.clone();
        let responses = responses.clone();
        let _permit = self.template_permits.acquire().await;
        match tokio::task::spawn_blocking(move || template.render(&env, &responses)).await {
            Ok(result) => result.map_err(ContentError::Template),
            Err(_) => Err(ContentError::TemplatePanicked),
        }
    }
}

fn render_variables<'a>(
    plan: &Plan,
    output: &PlanOutput,
    variables: &'a ContainerVariables,
    responses: &ResponseMap<'a>,
) -> Result<RenderStep<'a>, Error> {
    let reference_requests = variables
        .references
        .iter()
        .map(|reference| &reference.request);
    let dependencies: Vec<_> = reference_requests
        .chain(&variables.env_from_requests)
        .filter(|request| !responses.declared.contains_key(request))
        .map(|request| OutputDependency::Declared {
            request,
            allow_missing: variables.ignore_missing,
        })
        .collect();
    if !dependencies.is_empty() {
        return Ok(RenderStep::Needs(dependencies));
    }
    let content =
        variables::encode_values_file(variables, &plan.login.endpoint.address, responses)?;
    Ok(RenderStep::Done(file_mapping::create_output_file(
        output, content,
    )))
}

fn build_template_dependency(
    call: VaultCall,
    template: &Template,
    responses: &VaultResponses,
) -> Result<OutputDependency<'static>, ContentError> {
    let request = VaultRequest::from_call(&call).map_err(ContentError::TemplateRequest)?;
    let has_read_secret = responses
        .keys()
        .any(|earlier| !matches!(earlier, VaultCall::List { .. }));
    let may_contain_secret = has_read_secret && has_computed_argument(&call, template);
    Ok(OutputDependency::TemplateCall {
        call,
        request,
        may_contain_secret,
    })
}

/// Whether the path or an argument of `call` does not appear literally in `template`.
fn has_computed_argument(call: &VaultCall, template: &Template) -> bool {
    let is_computed = |text: &str| !template.source().contains(text);
    match call {
        VaultCall::Read { path } | VaultCall::List { path } => is_computed(path),
        VaultCall::Write { path, args } | VaultCall::Certificate { path, args } => {
            is_computed(path)
                || args
                    .iter()
                    .any(|(name, value)| is_computed(name) || is_computed(value))
        }
    }
}
