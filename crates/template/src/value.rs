//! The Go values of a template. They do not implement `Debug`, because any of them may be secret.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use crate::error::ErrorKind;

/// A Go string, which is not necessarily UTF-8.
pub(crate) type GoString = Rc<[u8]>;

/// A dynamically typed Go value.
#[derive(Clone, Default)]
pub(crate) enum Value {
    #[default]
    Nil,
    Bool(bool),
    Int(i64),
    Float(f64),
    /// A number from Vault. Go's `json.Number` behaves as a string, except in JSON and YAML output.
    Number(GoString),
    String(GoString),
    /// `None` is Go's nil slice, which is empty, but is encoded as `null` in JSON.
    List(Option<Rc<[Value]>>),
    Map(Rc<GoMap>),
    Struct(Rc<GoStruct>),
    /// The result of consul-template's `scratch` function.
    ScratchPad,
}

/// A map with Go's reference semantics: a `sprig_set` is visible through every variable.
pub(crate) struct GoMap {
    pub(crate) entries: RefCell<BTreeMap<GoString, Value>>,
    /// Go's zero value for the element type, to which a missing key evaluates.
    pub(crate) zero_value: Value,
}

impl GoMap {
    pub(crate) fn get(&self, key: &[u8]) -> Option<Value> {
        self.entries.borrow().get(key).cloned()
    }

    /// Returns the value of `key`, or the zero value, as Go's `map[key]` does.
    pub(crate) fn get_or_zero(&self, key: &[u8]) -> Value {
        self.get(key).unwrap_or_else(|| self.zero_value.clone())
    }
}

/// An immutable struct, such as a Vault secret.
pub(crate) struct GoStruct {
    pub(crate) kind: StructKind,
    pub(crate) fields: Vec<(&'static str, Value)>,
}

impl GoStruct {
    pub(crate) fn get_field(&self, name: &str) -> Option<&Value> {
        let (_, value) = self.fields.iter().find(|(field, _)| *field == name)?;
        Some(value)
    }
}

/// The consul-template type that a [`GoStruct`] represents.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StructKind {
    Secret,
    SecretAuth,
    SecretWrapInfo,
    Certificate,
}

impl Value {
    pub(crate) fn empty_string() -> Self {
        Self::String(GoString::default())
    }

    /// Returns the name of the type, worded for an error message.
    pub(crate) fn type_name(&self) -> &'static str {
        match self {
            Self::Nil => "a missing value",
            Self::Bool(_) => "a boolean",
            Self::Int(_) => "an integer",
            Self::Float(_) => "a float",
            Self::Number(_) => "a number from Vault (text, until given to parseInt)",
            Self::String(_) => "a string",
            Self::List(_) => "a list",
            Self::Map(_) => "a map",
            Self::Struct(value) => match value.kind {
                StructKind::Secret => "a secret (its values are below .Data)",
                StructKind::SecretAuth => "a secret's .Auth",
                StructKind::SecretWrapInfo => "a secret's .WrapInfo",
                StructKind::Certificate => "a certificate (.Cert, .Key, .CA, .CAChain)",
            },
            Self::ScratchPad => "the scratch pad",
        }
    }

    /// Returns the error for an `operation`, such as "index", that this type does not support.
    pub(crate) fn to_type_error(&self, operation: &'static str) -> ErrorKind {
        ErrorKind::UnsupportedOperation {
            operation,
            type_name: self.type_name(),
        }
    }

    pub(crate) fn is_nil(&self) -> bool {
        matches!(self, Self::Nil)
    }

    /// Returns whether `if` treats the value as true: it is not nil, false, zero or empty.
    pub(crate) fn is_true(&self) -> bool {
        match self {
            Self::Nil => false,
            Self::Bool(value) => *value,
            Self::Int(value) => *value != 0,
            Self::Float(value) => *value != 0.0,
            _ => self.get_length() != Some(0),
        }
    }

    /// Returns the result of Go's `len`, or `None` if the type has no length.
    pub(crate) fn get_length(&self) -> Option<usize> {
        match self {
            Self::Map(map) => Some(map.entries.borrow().len()),
            Self::List(_) => self.as_list().map(<[_]>::len),
            _ => self.as_bytes().map(|bytes| bytes.len()),
        }
    }

    pub(crate) fn as_bytes(&self) -> Option<&GoString> {
        match self {
            Self::String(bytes) | Self::Number(bytes) => Some(bytes),
            _ => None,
        }
    }

    pub(crate) fn as_list(&self) -> Option<&[Self]> {
        match self {
            Self::List(items) => Some(items.as_deref().unwrap_or_default()),
            _ => None,
        }
    }

    pub(crate) fn as_map(&self) -> Option<&Rc<GoMap>> {
        match self {
            Self::Map(map) => Some(map),
            _ => None,
        }
    }

    pub(crate) fn as_int(&self) -> Option<i64> {
        match self {
            Self::Int(value) => Some(*value),
            _ => None,
        }
    }
}
