//! Go's `fmt` package: the default format of a value, and `printf`.

use bstr::ByteSlice;

use crate::budget::{OutputBuffer, RenderBudget};
use crate::error::ErrorKind;
use crate::limits::{LimitExceeded, MAX_STRING_BYTES};
use crate::strconv::{format_general, format_scientific, write_quoted};
use crate::value::{GoString, Value};

/// No `f64` has more digits than this.
const MAX_FLOAT_PRECISION: usize = 1100;

/// Writes `value` with the verb `%v`.
pub(crate) fn print_value(output: &mut OutputBuffer, value: &Value) -> Result<(), ErrorKind> {
    let spec = FormatSpec {
        verb: 'v',
        ..FormatSpec::default()
    };
    spec.write_value(output, value)
}

/// Formats `value` with the verb `%v`. A string is returned without a copy.
pub(crate) fn format_value(value: &Value, budget: &RenderBudget) -> Result<GoString, ErrorKind> {
    if let Some(bytes) = value.as_bytes() {
        budget.charge_scan(bytes)?;
        return Ok(bytes.clone());
    }
    let mut output = OutputBuffer::new(budget);
    print_value(&mut output, value)?;
    Ok(output.into_bytes().into())
}

/// Implements `printf`. As in Go, a verb that does not match its operand is reported in the output,
/// and is not an error.
pub(crate) fn print_formatted(
    output: &mut OutputBuffer,
    format: &[u8],
    operands: &[Value],
) -> Result<(), ErrorKind> {
    let mut parser = FormatParser {
        rest: format,
        operands,
        next_index: 0,
        has_explicit_index: false,
    };
    while let Some((text, directive)) = parser.rest.split_once_str("%") {
        output.budget.charge_steps(1)?;
        output.push(text)?;
        parser.rest = directive;
        match parser.parse_spec()? {
            None => output.push("%!(NOVERB)")?,
            Some(FormatSpec { verb: '%', .. }) => output.push("%")?,
            Some(spec) => match parser.take_operand() {
                Some(operand) => spec.write_value(output, operand)?,
                None => output.push(format!("%!{}(MISSING)", spec.verb))?,
            },
        }
    }
    output.push(parser.rest)?;

    if !parser.has_explicit_index && parser.next_index < operands.len() {
        output.push("%!(EXTRA ")?;
        output.push_joined(", ", &operands[parser.next_index..], print_with_type)?;
        output.push(")")?;
    }
    Ok(())
}

/// Parses the directives of a format string, and tracks which operands they consume.
struct FormatParser<'a> {
    /// The part of the format string that has not been consumed.
    rest: &'a [u8],
    operands: &'a [Value],
    /// The index of the operand for the next verb or `*`.
    next_index: usize,
    /// Whether an index such as `[2]` has occurred, after which Go allows unused operands.
    has_explicit_index: bool,
}

impl<'a> FormatParser<'a> {
    /// Parses the directive after a `%`. Returns `None` if the format ends before the verb.
    fn parse_spec(&mut self) -> Result<Option<FormatSpec>, ErrorKind> {
        let flags = self.consume_while(|byte| b"-0+ #".contains(byte));
        let width = self.parse_size()?;
        let precision = if self.consume_byte(b'.') {
            Some(self.parse_size()?)
        } else {
            None
        };
        self.parse_operand_index()?;
        if width.unsigned_abs() > MAX_STRING_BYTES as u64
            || precision > Some(MAX_STRING_BYTES as i64)
        {
            return Err(LimitExceeded::String.into());
        }

        let Some((_, verb_length, verb)) = self.rest.char_indices().next() else {
            return Ok(None);
        };
        self.rest = &self.rest[verb_length..];
        if verb == 'v' && flags.contains(&b'#') {
            return Err(ErrorKind::InvalidOperand(
                "%#v is not supported; use toJSON",
            ));
        }
        let positive_sign = if flags.contains(&b'+') && verb != 'v' {
            "+"
        } else if flags.contains(&b' ') {
            " "
        } else {
            ""
        };
        Ok(Some(FormatSpec {
            verb,
            width: width.unsigned_abs() as usize,
            precision: precision.and_then(|precision| precision.try_into().ok()),
            positive_sign,
            left_align: flags.contains(&b'-') || width < 0,
            zero_pad: flags.contains(&b'0'),
            alternate_form: flags.contains(&b'#'),
        }))
    }

    /// Parses a width or a precision: either digits, or a `*` that takes it from the next operand.
    fn parse_size(&mut self) -> Result<i64, ErrorKind> {
        self.parse_operand_index()?;
        if self.consume_byte(b'*') {
            let size = self.take_operand().and_then(Value::as_int);
            return size.ok_or(ErrorKind::InvalidOperand(
                "a * in the format needs an integer",
            ));
        }
        Ok(self.parse_digits().try_into().unwrap_or(i64::MAX))
    }

    /// Parses an optional 1-based index such as `[2]`, which selects the next operand.
    fn parse_operand_index(&mut self) -> Result<(), ErrorKind> {
        if !self.consume_byte(b'[') {
            return Ok(());
        }
        let position = self.parse_digits();
        if !(1..=self.operands.len()).contains(&position) || !self.consume_byte(b']') {
            return Err(ErrorKind::InvalidOperand(
                "the format names an argument that is not there",
            ));
        }
        self.next_index = position - 1;
        self.has_explicit_index = true;
        Ok(())
    }

    /// Parses a decimal number, saturating on overflow. Returns 0 if there are no digits.
    fn parse_digits(&mut self) -> usize {
        let mut number = 0_usize;
        for digit in self.consume_while(u8::is_ascii_digit) {
            number = number
                .saturating_mul(10)
                .saturating_add(usize::from(digit - b'0'));
        }
        number
    }

    fn consume_byte(&mut self, expected: u8) -> bool {
        let Some(rest) = self.rest.strip_prefix(&[expected]) else {
            return false;
        };
        self.rest = rest;
        true
    }

    fn consume_while(&mut self, predicate: impl Fn(&u8) -> bool) -> &'a [u8] {
        let length = self.rest.iter().take_while(|byte| predicate(byte)).count();
        let (consumed, rest) = self.rest.split_at(length);
        self.rest = rest;
        consumed
    }

    fn take_operand(&mut self) -> Option<&'a Value> {
        let operand = self.operands.get(self.next_index)?;
        self.next_index += 1;
        Some(operand)
    }
}

/// One `%` directive.
#[derive(Clone, Copy, Default)]
struct FormatSpec {
    verb: char,
    width: usize,
    precision: Option<usize>,
    /// The prefix of a non-negative number, which the `+` and space flags select.
    positive_sign: &'static str,
    /// The `-` flag.
    left_align: bool,
    /// The `0` flag.
    zero_pad: bool,
    /// The `#` flag.
    alternate_form: bool,
}

impl FormatSpec {
    fn write_value(self, output: &mut OutputBuffer, value: &Value) -> Result<(), ErrorKind> {
        let _depth_guard = output.budget.enter_level()?;
        let write_element = |output: &mut OutputBuffer, element: &Value| match element {
            Value::Nil => output.push("<nil>"),
            _ => self.write_value(output, element),
        };
        match (value, self.verb) {
            (_, 'T') | (Value::Nil, 'v') => {
                self.write_padded(output, get_go_type(value).as_bytes())
            }
            (Value::Bool(value), 'v' | 't') => {
                self.write_padded(output, value.to_string().as_bytes())
            }
            (Value::Int(code_point), 'c') => self.write_character(output, *code_point),
            (Value::Int(value), 'v' | 'd' | 'b' | 'o' | 'x' | 'X') => {
                self.write_integer(output, *value)
            }
            (Value::Float(value), 'v' | 'e' | 'E' | 'f' | 'F' | 'g' | 'G') => {
                self.write_float(output, *value)
            }
            (Value::String(bytes) | Value::Number(bytes), 'v' | 's' | 'q' | 'x' | 'X') => {
                self.write_string(output, bytes)
            }
            (Value::List(_), _) => {
                output.push("[")?;
                output.push_joined(" ", value.as_list().unwrap_or_default(), write_element)?;
                output.push("]")
            }
            (Value::Map(map), _) => {
                output.push("map[")?;
                let entries = output.budget.copy_entries(map)?;
                output.push_joined(" ", entries, |output, (key, value)| {
                    self.write_value(output, &Value::String(key))?;
                    output.push(":")?;
                    write_element(output, &value)
                })?;
                output.push("]")
            }
            (Value::Struct(value), _) => {
                output.push("{")?;
                output.push_joined(
                    " ",
                    value.fields.iter().map(|(_, value)| value),
                    write_element,
                )?;
                output.push("}")
            }
            (Value::ScratchPad, _) => Err(value.to_type_error("print")),
            (_, verb) => {
                output.push(format!("%!{verb}("))?;
                print_with_type(output, value)?;
                output.push(")")
            }
        }
    }

    fn write_padded(self, output: &mut OutputBuffer, text: &[u8]) -> Result<(), ErrorKind> {
        if self.width == 0 {
            return output.push(text);
        }
        output.budget.charge_decode(text)?;
        let padding_width = self.width.saturating_sub(text.chars().count());
        if self.left_align {
            output.push(text)?;
            output.push_repeated(" ", padding_width)
        } else {
            output.push_repeated(if self.zero_pad { "0" } else { " " }, padding_width)?;
            output.push(text)
        }
    }

    fn write_string(self, output: &mut OutputBuffer, mut bytes: &[u8]) -> Result<(), ErrorKind> {
        if self.precision.is_some() || !matches!(self.verb, 'v' | 's') {
            output.budget.charge_decode(bytes)?;
        }
        // The precision counts bytes for `%x`, and characters for the other verbs.
        if matches!(self.verb, 'x' | 'X') {
            let length = bytes.len().min(self.precision.unwrap_or(usize::MAX));
            let digits = self.apply_verb_case(hex::encode(&bytes[..length]));
            return self.write_padded(output, digits.as_bytes());
        }
        if let Some(character_count) = self.precision
            && let Some((end, ..)) = bytes.char_indices().nth(character_count)
        {
            bytes = &bytes[..end];
        }
        if self.verb != 'q' {
            return self.write_padded(output, bytes);
        }
        let mut quoted = OutputBuffer::new(output.budget);
        write_quoted(&mut quoted, bytes)?;
        self.write_padded(output, &quoted.into_bytes())
    }

    fn write_character(self, output: &mut OutputBuffer, code_point: i64) -> Result<(), ErrorKind> {
        let character = u32::try_from(code_point)
            .ok()
            .and_then(char::from_u32)
            .unwrap_or(char::REPLACEMENT_CHARACTER);
        self.write_padded(output, character.to_string().as_bytes())
    }

    fn write_integer(self, output: &mut OutputBuffer, value: i64) -> Result<(), ErrorKind> {
        let magnitude = value.unsigned_abs();
        let (radix_prefix, digits) = match self.verb {
            'b' => ("0b", format!("{magnitude:b}")),
            'o' => ("0", format!("{magnitude:o}")),
            'x' | 'X' => ("0x", format!("{magnitude:x}")),
            _ => ("", magnitude.to_string()),
        };
        let prefix = if self.alternate_form {
            radix_prefix
        } else {
            ""
        };
        let sign = if value < 0 { "-" } else { self.positive_sign };
        let min_digit_count = self.precision.unwrap_or(self.get_zero_padded_width(sign));
        let zeros = "0".repeat(min_digit_count.saturating_sub(digits.len()));
        let text = self.apply_verb_case([sign, prefix, &zeros, &digits].concat());
        Self {
            zero_pad: false,
            ..self
        }
        .write_padded(output, text.as_bytes())
    }

    fn write_float(self, output: &mut OutputBuffer, value: f64) -> Result<(), ErrorKind> {
        let precision = self
            .precision
            .map(|precision| precision.min(MAX_FLOAT_PRECISION));
        // Computing exact digits requires arbitrary-precision arithmetic.
        let base_steps = if matches!(self.verb, 'f' | 'F') {
            50
        } else {
            2
        };
        output
            .budget
            .charge_steps(base_steps + precision.unwrap_or(0))?;

        let digits = self.format_magnitude(value.abs(), precision);
        let sign = if value == f64::INFINITY {
            "+"
        } else if value.is_sign_negative() && !value.is_nan() {
            "-"
        } else {
            self.positive_sign
        };
        let zeros = "0".repeat(
            self.get_zero_padded_width(sign)
                .saturating_sub(digits.len()),
        );
        self.write_padded(output, [sign, &zeros, &digits].concat().as_bytes())
    }

    fn format_magnitude(self, magnitude: f64, precision: Option<usize>) -> String {
        const DEFAULT_PRECISION: usize = 6;
        match self.verb {
            _ if magnitude.is_nan() => "NaN".to_owned(),
            _ if magnitude.is_infinite() => "Inf".to_owned(),
            'f' | 'F' => format!("{magnitude:.*}", precision.unwrap_or(DEFAULT_PRECISION)),
            'e' | 'E' => {
                let (text, _) = format_scientific(magnitude, precision.or(Some(DEFAULT_PRECISION)));
                self.apply_verb_case(text)
            }
            _ => self.apply_verb_case(format_general(magnitude, precision)),
        }
    }

    /// Returns the minimum digit count of a number, because zero padding goes after its `sign`.
    fn get_zero_padded_width(self, sign: &str) -> usize {
        if self.zero_pad && !self.left_align {
            self.width.saturating_sub(sign.len())
        } else {
            0
        }
    }

    fn apply_verb_case(self, text: String) -> String {
        if self.verb.is_ascii_uppercase() {
            text.to_uppercase()
        } else {
            text
        }
    }
}

/// Returns the type name that `%T` prints.
pub(crate) fn get_go_type(value: &Value) -> &'static str {
    match value {
        Value::Nil => "<nil>",
        Value::Bool(_) => "bool",
        Value::Int(_) => "int",
        Value::Float(_) => "float64",
        Value::Number(_) => "json.Number",
        Value::String(_) => "string",
        Value::List(_) => "[]interface {}",
        Value::Map(_) => "map[string]interface {}",
        Value::Struct(_) | Value::ScratchPad => "struct",
    }
}

/// Writes `type=value`, as Go does for a mismatched or an extra operand.
fn print_with_type(output: &mut OutputBuffer, value: &Value) -> Result<(), ErrorKind> {
    if !value.is_nil() {
        output.push(format!("{}=", get_go_type(value)))?;
    }
    print_value(output, value)
}
