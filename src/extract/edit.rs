//! Edits to an object, and their effect on its parsed value. `yaml_editor` makes them in its text.

use std::collections::BTreeSet;
use std::ops::Range;

use serde_json::{Value, json};

/// The replacement of a byte range in a string.
#[derive(Clone, PartialEq)]
pub(super) struct TextSplice {
    pub(super) range: Range<usize>,
    pub(super) replacement: String,
}

impl TextSplice {
    pub(super) fn new(range: Range<usize>, replacement: String) -> Self {
        Self { range, replacement }
    }

    pub(super) fn insert_at(offset: usize, text: String) -> Self {
        Self::new(offset..offset, text)
    }

    pub(super) fn delete_range(range: Range<usize>) -> Self {
        Self::new(range, String::new())
    }
}

/// Returns `text` with `splices` applied, or `None` if they overlap or are out of order.
pub(super) fn apply_splices(text: &str, splices: &[TextSplice]) -> Option<String> {
    let mut output = String::new();
    let mut offset = 0;
    for splice in splices {
        output += text.get(offset..splice.range.start)?;
        output += &splice.replacement;
        offset = splice.range.end;
    }
    Some(output + text.get(offset..)?)
}

/// An operation on the value at a JSON pointer.
pub(super) struct ObjectEdit {
    pub(super) pointer: String,
    pub(super) operation: EditOperation,
}

pub(super) enum EditOperation {
    /// Replaces parts of a string. The splices are in order.
    ReplaceSubstrings(Vec<TextSplice>),
    /// Removes fields from a mapping.
    RemoveFields(BTreeSet<String>),
    /// Replaces a variable's `valueFrom` with this `value`.
    ReplaceValueFrom(String),
    /// Sets a field that is absent or null.
    AddField { name: String, value: Value },
    /// Inserts items at the start of a list.
    PrependItems(Vec<Value>),
}

impl ObjectEdit {
    /// Returns the edit that sets `path` below `pointer` to `value`, and creates the mappings on
    /// the way that `object` lacks.
    pub(super) fn add_nested_field(
        object: &Value,
        pointer: &str,
        path: &[&str],
        value: Value,
    ) -> Self {
        let (name, nested_names) = path.split_first().unwrap_or((&"", &[]));
        let child_pointer = format!("{pointer}/{name}");
        if !path.is_empty() && object.pointer(&child_pointer).is_some_and(Value::is_object) {
            return Self::add_nested_field(object, &child_pointer, nested_names, value);
        }
        let value = nested_names
            .iter()
            .rev()
            .fold(value, |inner, name| json!({*name: inner}));
        Self {
            pointer: pointer.into(),
            operation: EditOperation::AddField {
                name: name.to_string(),
                value,
            },
        }
    }

    /// Applies the edit to `object`. Returns `None` if the target is absent or has another type.
    pub(super) fn apply_to(&self, object: &mut Value) -> Option<()> {
        let target = object.pointer_mut(&self.pointer)?;
        match &self.operation {
            EditOperation::ReplaceSubstrings(splices) => {
                *target = apply_splices(target.as_str()?, splices)?.into()
            }
            EditOperation::RemoveFields(names) => target
                .as_object_mut()?
                .retain(|name, _| !names.contains(name)),
            EditOperation::ReplaceValueFrom(value) => {
                target.as_object_mut()?.remove("valueFrom")?;
                target["value"] = value.as_str().into();
            }
            EditOperation::AddField { name, value } => {
                target.as_object_mut()?.insert(name.clone(), value.clone());
            }
            EditOperation::PrependItems(items) => {
                target.as_array_mut()?.splice(..0, items.iter().cloned());
            }
        }
        Some(())
    }
}
