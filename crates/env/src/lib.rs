//! The protocol between the node and `keymount-env`: the syntax of `vault:` references, and the
//! format of the values file.
//!
//! The functions take bytes, because a process environment need not be UTF-8.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::panic))]

use std::collections::BTreeMap;

/// The mount path of the volume that contains `keymount-env`.
pub const WRAPPER_DIRECTORY: &str = "/.keymount/bin";
/// The path of `keymount-env` in a wrapped container.
pub const WRAPPER_PATH: &str = "/.keymount/bin/keymount-env";
/// The mount path of the directory that contains a container's values file.
pub const VALUES_DIRECTORY: &str = "/.keymount/env";
/// The name of the values file in [`VALUES_DIRECTORY`].
pub const VALUES_FILE: &str = "values";

// The record tags of the values file. Running pods read the file with newer versions of
// `keymount-env`, so the meaning of a tag must never change.
const REFERENCE_TAG: &[u8] = b"reference";
const MISSING_TAG: &[u8] = b"missing";
const VARIABLE_TAG: &[u8] = b"variable";

/// A part of a variable's value or of a command-line argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TextSegment<'a> {
    /// Text that is passed through unchanged.
    Literal(&'a [u8]),
    /// A reference, without the enclosing `${` and `}`.
    Reference(&'a [u8]),
}

fn has_reference_prefix(text: &[u8]) -> bool {
    text.starts_with(b"vault:") || text.starts_with(b">>vault:")
}

/// Returns whether all of `value` is one reference.
///
/// A reference other than `vault:login` requires a `#`, because `vault:8200` is an address.
pub fn is_reference(value: &[u8]) -> bool {
    has_reference_prefix(value) && (value.contains(&b'#') || value.trim_ascii() == b"vault:login")
}

/// Splits a variable's value, which is either one bare reference or text with inline references.
pub fn split_variable_value(value: &[u8]) -> Vec<TextSegment<'_>> {
    if is_reference(value) {
        vec![TextSegment::Reference(value)]
    } else {
        split_inline_references(value)
    }
}

/// Returns whether a variable's value is or contains a reference.
pub fn has_reference(value: &str) -> bool {
    value.contains("vault:")
        && split_variable_value(value.as_bytes())
            .iter()
            .any(|segment| matches!(segment, TextSegment::Reference(_)))
}

/// Splits `text` at each `${vault:…#…}`.
///
/// An unterminated reference keeps its `${` and extends to the end of `text`, so that it is
/// rejected instead of being passed through as a literal.
pub fn split_inline_references(mut text: &[u8]) -> Vec<TextSegment<'_>> {
    let mut segments = Vec::new();
    let mut offset = 0;
    while offset < text.len() {
        let after_brace = text[offset..].strip_prefix(b"${");
        let Some(after_brace) = after_brace.filter(|rest| has_reference_prefix(rest)) else {
            offset += 1;
            continue;
        };
        let (reference, rest) = match find_closing_brace(after_brace) {
            Some(end) if is_reference(&after_brace[..end]) => {
                (&after_brace[..end], &after_brace[end + 1..])
            }
            // Other syntax, such as the shell's `${vault:-default}`, is literal text.
            Some(end) => {
                offset += "${".len() + end + "}".len();
                continue;
            }
            None => (&text[offset..], &[][..]),
        };
        segments.push(TextSegment::Literal(&text[..offset]));
        segments.push(TextSegment::Reference(reference));
        text = rest;
        offset = 0;
    }
    segments.push(TextSegment::Literal(text));
    segments
}

/// Returns the index of the first unmatched `}`. Paths and request bodies contain nested braces.
fn find_closing_brace(text: &[u8]) -> Option<usize> {
    let mut depth = 0_usize;
    for (index, byte) in text.iter().enumerate() {
        match byte {
            b'{' => depth += 1,
            b'}' if depth == 0 => return Some(index),
            b'}' => depth -= 1,
            _ => {}
        }
    }
    None
}

/// The content of one container's values file.
#[derive(Default, PartialEq, Eq)]
pub struct ResolvedValues<'a> {
    /// The value of each reference. `None` is a missing secret that the pod has chosen to ignore.
    pub references: BTreeMap<&'a [u8], Option<&'a [u8]>>,
    /// Variables to add to the environment, by name.
    pub variables: BTreeMap<&'a [u8], &'a [u8]>,
}

impl<'a> ResolvedValues<'a> {
    /// Encodes the values file: records of a tag, a name and a value, each terminated by NUL.
    pub fn encode(&self) -> Vec<u8> {
        let mut file = Vec::new();
        let mut write_record = |tag: &[u8], name: &[u8], value: &[u8]| {
            for field in [tag, name, value] {
                file.extend_from_slice(field);
                file.push(0);
            }
        };
        for (reference, value) in &self.references {
            match value {
                Some(value) => write_record(REFERENCE_TAG, reference, value),
                None => write_record(MISSING_TAG, reference, b""),
            }
        }
        for (name, value) in &self.variables {
            write_record(VARIABLE_TAG, name, value);
        }
        file
    }

    /// Decodes a values file. Returns `None` if it is truncated or has an unknown tag.
    pub fn decode(file: &'a [u8]) -> Option<Self> {
        let mut values = Self::default();
        let mut fields = file.split(|byte| *byte == 0);
        loop {
            let tag = fields.next()?;
            let Some(name) = fields.next() else {
                // A complete file ends with NUL, which leaves one empty field.
                return tag.is_empty().then_some(values);
            };
            let value = fields.next()?;
            match tag {
                REFERENCE_TAG => {
                    values.references.insert(name, Some(value));
                }
                MISSING_TAG => {
                    values.references.insert(name, None);
                }
                VARIABLE_TAG => {
                    values.variables.insert(name, value);
                }
                _ => return None,
            }
        }
    }

    /// Concatenates `segments`, replacing each reference with its value. Values are not scanned
    /// for further references.
    ///
    /// Returns `Ok(None)` if the text consists only of an ignored missing secret, in which case
    /// the variable must be unset.
    pub fn substitute_references(
        &self,
        segments: &[TextSegment],
    ) -> Result<Option<Vec<u8>>, UnresolvedReference> {
        let mut output = Vec::new();
        for segment in segments {
            let bytes = match segment {
                TextSegment::Literal(text) => text,
                TextSegment::Reference(reference) => match self.references.get(reference) {
                    Some(Some(value)) => value,
                    Some(None) if consists_only_of(segments, segment) => return Ok(None),
                    _ => return Err(UnresolvedReference),
                },
            };
            output.extend_from_slice(bytes);
        }
        Ok(Some(output))
    }
}

fn consists_only_of(segments: &[TextSegment], expected: &TextSegment) -> bool {
    segments
        .iter()
        .all(|segment| segment == expected || *segment == TextSegment::Literal(b""))
}

/// The error for a reference that has no value in the values file.
#[derive(Debug, PartialEq, Eq)]
pub struct UnresolvedReference;

#[cfg(test)]
mod tests {
    use super::*;

    fn substitute_variable(value: &str) -> Result<Option<String>, UnresolvedReference> {
        let references: [(&[u8], Option<&[u8]>); 4] = [
            (b"vault:p#k", Some(b"${vault:p#k2} $(X)\n")),
            (b"vault:p#k2", Some(b"two")),
            (br#">>vault:p/{pod.name}#k#{"a":{}}"#, Some(b"issued")),
            (b"vault:missing#k", None),
        ];
        let file = ResolvedValues {
            references: references.into(),
            ..ResolvedValues::default()
        }
        .encode();
        let values = ResolvedValues::decode(&file).unwrap();
        let output = values.substitute_references(&split_variable_value(value.as_bytes()))?;
        Ok(output.map(|bytes| String::from_utf8(bytes).unwrap()))
    }

    #[test]
    fn substitution_replaces_references_once_and_preserves_literals() {
        for (value, expected) in [
            ("vault:p#k", "${vault:p#k2} $(X)\n"),
            ("a${vault:p#k2}2${vault:p#k2}", "atwo2two"),
            (r#"${>>vault:p/{pod.name}#k#{"a":{}}}!"#, "issued!"),
            ("vault:8200", "vault:8200"),
            ("see vault:p#k", "see vault:p#k"),
            (
                "${vault:-x} ${HOME} ${vault:p#k2}",
                "${vault:-x} ${HOME} two",
            ),
        ] {
            assert_eq!(substitute_variable(value), Ok(Some(expected.into())));
        }
        assert_eq!(substitute_variable("vault:missing#k"), Ok(None));
        assert_eq!(substitute_variable("${vault:missing#k}"), Ok(None));
    }

    #[test]
    fn substitution_rejects_unresolved_reference() {
        for value in [
            "vault:p#k3",
            "vault:p#k#2",
            "x${vault:q#k}",
            "x${vault:p#k",
            "x${vault:missing#k}",
        ] {
            assert_eq!(
                substitute_variable(value),
                Err(UnresolvedReference),
                "{value}"
            );
        }
    }

    #[test]
    fn split_inline_references_is_lossless() {
        let mut rng = fastrand::Rng::with_seed(9);
        let tokens = ["${", "vault:", ">>", "#", "}", "{", "$", "a", "é"];
        let restore_source = |segment: TextSegment| match segment {
            TextSegment::Reference(reference) if has_reference_prefix(reference) => {
                [b"${", reference, b"}"].concat()
            }
            TextSegment::Literal(bytes) | TextSegment::Reference(bytes) => bytes.to_vec(),
        };
        for _ in 0..20_000 {
            let text: String = (0..rng.usize(..10))
                .map(|_| tokens[rng.usize(..tokens.len())])
                .collect();
            let segments = split_inline_references(text.as_bytes());
            let restored: Vec<_> = segments.into_iter().flat_map(restore_source).collect();
            assert_eq!(restored, text.as_bytes());
        }
    }

    #[test]
    fn decode_rejects_truncated_file() {
        let variables = [(&b"A"[..], &b"bc"[..])].into();
        let file = ResolvedValues {
            variables,
            ..ResolvedValues::default()
        }
        .encode();
        for length in 1..file.len() {
            assert!(
                ResolvedValues::decode(&file[..length]).is_none(),
                "{length}"
            );
        }
    }
}
