//! The state of one render, and the typed access to the arguments of a function call.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use crate::budget::RenderBudget;
use crate::error::ErrorKind;
use crate::output::WrittenFile;
use crate::regex_cache::RegexCache;
use crate::value::{GoMap, GoString, Value};
use crate::vault_call::{VaultCall, VaultResponses};

/// The inputs and the mutable state of one render.
pub(crate) struct RenderContext<'a> {
    pub(crate) env: &'a BTreeMap<String, String>,
    pub(crate) responses: &'a VaultResponses,
    /// The responses that the template has used. Each is converted to a value only once.
    pub(crate) converted_responses: RefCell<BTreeMap<&'a VaultCall, Value>>,
    pub(crate) written_files: RefCell<Vec<WrittenFile>>,
    pub(crate) scratch_map: OnceCell<Rc<GoMap>>,
    pub(crate) regex_cache: RegexCache,
    /// This field is last, so that it is dropped after the values above. See its `Drop`.
    pub(crate) budget: RenderBudget,
}

impl<'a> RenderContext<'a> {
    pub(crate) fn new(env: &'a BTreeMap<String, String>, responses: &'a VaultResponses) -> Self {
        Self {
            env,
            responses,
            converted_responses: RefCell::default(),
            written_files: RefCell::default(),
            scratch_map: OnceCell::new(),
            regex_cache: RegexCache::default(),
            budget: RenderBudget::default(),
        }
    }
}

/// The arguments of a function call. Their count is already checked against the function's arity.
pub(crate) struct CallArguments<'a, 'inputs> {
    pub(crate) values: &'a [Value],
    pub(crate) context: &'a RenderContext<'inputs>,
    pub(crate) budget: &'a RenderBudget,
}

impl<'a, 'inputs> CallArguments<'a, 'inputs> {
    pub(crate) fn new(values: &'a [Value], context: &'a RenderContext<'inputs>) -> Self {
        Self {
            values,
            context,
            budget: &context.budget,
        }
    }

    /// Returns the error for the argument at `index`, whose type is not `expected`.
    pub(crate) fn to_type_error(&self, index: usize, expected: &'static str) -> ErrorKind {
        ErrorKind::ArgumentType {
            position: index + 1,
            expected,
            actual: self.values[index].type_name(),
        }
    }

    pub(crate) fn last_index(&self) -> usize {
        self.values.len() - 1
    }

    /// Returns a string argument, and charges for the one pass over it that most functions make.
    pub(crate) fn get_bytes(&self, index: usize) -> Result<&'a GoString, ErrorKind> {
        let bytes = self.values[index]
            .as_bytes()
            .ok_or_else(|| self.to_type_error(index, "a string"))?;
        self.budget.charge_scan(bytes)?;
        Ok(bytes)
    }

    /// Like [`Self::get_bytes`], for a function that decodes each character of the argument.
    pub(crate) fn get_bytes_for_decoding(&self, index: usize) -> Result<&'a [u8], ErrorKind> {
        let bytes = self.get_bytes(index)?;
        self.budget.charge_decode(bytes)?;
        Ok(bytes)
    }

    pub(crate) fn get_str(&self, index: usize) -> Result<&'a str, ErrorKind> {
        str::from_utf8(self.get_bytes(index)?)
            .map_err(|_| ErrorKind::InvalidOperand("an argument is not UTF-8"))
    }

    pub(crate) fn get_int(&self, index: usize) -> Result<i64, ErrorKind> {
        self.values[index]
            .as_int()
            .ok_or_else(|| self.to_type_error(index, "an integer"))
    }

    pub(crate) fn get_usize(&self, index: usize) -> Result<usize, ErrorKind> {
        usize::try_from(self.get_int(index)?)
            .map_err(|_| ErrorKind::InvalidOperand("a count or position is negative"))
    }

    /// Returns an integer argument that is an upper bound. A negative one means no bound.
    pub(crate) fn get_limit(&self, index: usize) -> Result<usize, ErrorKind> {
        Ok(usize::try_from(self.get_int(index)?).unwrap_or(usize::MAX))
    }

    pub(crate) fn get_list(&self, index: usize) -> Result<&'a [Value], ErrorKind> {
        self.values[index]
            .as_list()
            .ok_or_else(|| self.to_type_error(index, "a list"))
    }

    pub(crate) fn get_map(&self, index: usize) -> Result<&'a Rc<GoMap>, ErrorKind> {
        self.values[index]
            .as_map()
            .ok_or_else(|| self.to_type_error(index, "a map"))
    }
}
