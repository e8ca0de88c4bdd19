//! What static analysis knows about a value.

use std::rc::Rc;

use crate::value::Value;
use crate::vault_call::VaultCall;

/// The maximum length of a tracked path or key, which exceeds that of any valid path with a query.
///
/// Abstract values copy paths and keys without charging the render budget.
pub(super) const MAX_NAME_BYTES: usize = 4200;

/// The length of the longest field path that names a key: `.Data.data.KEY`.
const MAX_FIELD_PATH_LENGTH: usize = 3;

#[derive(Clone, Default)]
pub(super) enum AbstractValue {
    /// A constant. The `Rc` gives it an identity, by which an assignment can be detected.
    Known(Rc<Value>),
    /// A part of a Vault response.
    Response(Rc<ResponseSelection>),
    #[default]
    Unknown,
}

/// The part of the response to `call` that `field_path` selects.
#[derive(PartialEq)]
pub(super) struct ResponseSelection {
    pub(super) call: VaultCall,
    field_path: Vec<String>,
}

impl ResponseSelection {
    /// Returns the selected key of the secret's data, in the layout of either KV version.
    pub(super) fn get_data_key(&self) -> Option<&str> {
        let names: Vec<_> = self.field_path.iter().map(String::as_str).collect();
        match names[..] {
            ["Data", "data" | "metadata"] => None,
            ["Data", "data", key] | ["Data", key] => Some(key),
            _ => None,
        }
    }
}

impl From<Value> for AbstractValue {
    fn from(value: Value) -> Self {
        Self::Known(Rc::new(value))
    }
}

impl AbstractValue {
    /// Returns the whole response to `call`.
    pub(super) fn from_call(call: VaultCall) -> Self {
        Self::Response(Rc::new(ResponseSelection {
            call,
            field_path: Vec::new(),
        }))
    }

    pub(super) fn as_known(&self) -> Option<&Value> {
        match self {
            Self::Known(value) => Some(value),
            _ => None,
        }
    }

    pub(super) fn as_str(&self) -> Option<&str> {
        match self.as_known()? {
            Value::String(bytes) => str::from_utf8(bytes).ok(),
            _ => None,
        }
    }

    /// Returns whether `if` treats the value as true, or `None` if that is not known.
    pub(super) fn to_condition(&self) -> Option<bool> {
        match self {
            Self::Known(value) => Some(value.is_true()),
            Self::Response(selection) => {
                // A whole secret is a struct, which is always true. A list may be empty.
                let is_struct = selection.field_path.is_empty()
                    && !matches!(selection.call, VaultCall::List { .. });
                is_struct.then_some(true)
            }
            Self::Unknown => None,
        }
    }

    pub(super) fn is_identical(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Known(left), Self::Known(right)) => Rc::ptr_eq(left, right),
            (Self::Response(left), Self::Response(right)) => left == right,
            (Self::Unknown, Self::Unknown) => true,
            _ => false,
        }
    }

    /// Returns whether a function can modify the value in place.
    pub(super) fn is_mutable(&self) -> bool {
        matches!(self.as_known(), Some(Value::Map(_) | Value::ScratchPad))
    }

    /// Evaluates `.name`.
    pub(super) fn get_field(&self, name: &str) -> Self {
        if let Some(Value::Map(map)) = self.as_known() {
            return map.get_or_zero(name.as_bytes()).into();
        }
        if let Self::Response(selection) = self
            && selection.field_path.len() < MAX_FIELD_PATH_LENGTH
            && name.len() <= MAX_NAME_BYTES
        {
            let mut field_path = selection.field_path.clone();
            field_path.push(name.into());
            return Self::Response(Rc::new(ResponseSelection {
                call: selection.call.clone(),
                field_path,
            }));
        }
        Self::Unknown
    }

    /// Evaluates `index` with string `keys`.
    pub(super) fn index_by_keys(&self, keys: &[Self]) -> Self {
        let mut value = self.clone();
        for key in keys {
            let Some(name) = key.as_str() else {
                return Self::Unknown;
            };
            value = value.get_field(name);
        }
        value
    }
}
