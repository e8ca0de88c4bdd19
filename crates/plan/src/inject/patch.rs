//! Builds the JSON Patch of a pod.
//!
//! The operations are explicit rather than a diff of two `Pod`s, so that fields unknown to
//! `k8s-openapi` are preserved.

use std::collections::HashSet;

use json_patch::jsonptr::PointerBuf;
use json_patch::{AddOperation, Patch, PatchOperation, ReplaceOperation};
use serde::Serialize;
use serde_json::json;

use crate::error::{Error, InjectionError};

/// More than the API server would store. A patch can be much larger than its pod, because each
/// volume repeats the annotations and each container repeats the mounts.
const MAX_PATCH_BYTES: usize = 4 << 20;

pub(super) fn check_patch_size(size_bytes: usize) -> Result<(), Error> {
    if size_bytes > MAX_PATCH_BYTES {
        return Err(Error::new(
            "annotations",
            InjectionError::PatchTooLarge {
                max_bytes: MAX_PATCH_BYTES,
            },
        ));
    }
    Ok(())
}

/// A list in the pod.
pub(super) struct ListField<'a> {
    pub(super) pointer: &'a str,
    /// Whether the unpatched pod has the field.
    pub(super) exists: bool,
}

#[derive(Default)]
pub(super) struct PatchBuilder {
    operations: Vec<PatchOperation>,
    /// The size of `operations` as JSON.
    size_bytes: usize,
    /// The pointers of the lists that this patch creates.
    created_lists: HashSet<String>,
}

impl PatchBuilder {
    /// Sets the field at `pointer`, whether or not it exists.
    pub(super) fn set_field(&mut self, pointer: &str, value: impl Serialize) {
        self.push_add(parse_pointer(pointer), value);
    }

    /// Sets an annotation. `metadata.annotations` exists, because the pod has requested injection.
    pub(super) fn set_annotation(&mut self, key: &str, value: &str) {
        self.push_add(
            PointerBuf::from_tokens(["metadata", "annotations", key]),
            value,
        );
    }

    pub(super) fn replace_item(&mut self, pointer: &str, value: impl Serialize) {
        let operation = ReplaceOperation {
            path: parse_pointer(pointer),
            value: json!(value),
        };
        self.push_operation(PatchOperation::Replace(operation));
    }

    pub(super) fn prepend_item(&mut self, list: ListField, value: impl Serialize) {
        self.insert_item(list, "0", value);
    }

    pub(super) fn append_item(&mut self, list: ListField, value: impl Serialize) {
        self.insert_item(list, "-", value);
    }

    pub(super) fn check_size(&self) -> Result<(), Error> {
        check_patch_size(self.size_bytes)
    }

    pub(super) fn into_patch(self) -> Patch {
        Patch(self.operations)
    }

    fn insert_item(&mut self, list: ListField, index: &str, value: impl Serialize) {
        if !list.exists && self.created_lists.insert(list.pointer.to_owned()) {
            self.set_field(list.pointer, json!([]));
        }
        self.push_add(
            parse_pointer(list.pointer).with_trailing_token(index),
            value,
        );
    }

    fn push_add(&mut self, path: PointerBuf, value: impl Serialize) {
        self.push_operation(PatchOperation::Add(AddOperation {
            path,
            value: json!(value),
        }));
    }

    fn push_operation(&mut self, operation: PatchOperation) {
        self.size_bytes += operation.to_string().len();
        self.operations.push(operation);
    }
}

fn parse_pointer(pointer: &str) -> PointerBuf {
    PointerBuf::parse(pointer).expect("the pointer consists of fixed field names and indexes")
}
