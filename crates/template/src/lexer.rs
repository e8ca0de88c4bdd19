//! Converts source text to tokens. Comments and trim markers produce no tokens.

use crate::error::{OffsetError, SyntaxError, WithOffset};
use crate::options::TemplateOptions;
use crate::strconv::parse_integer;
use crate::value::Value;

const WHITESPACE: [char; 4] = [' ', '\t', '\r', '\n'];

/// The operators and punctuation. `:=` must precede `=`.
const SYMBOLS: [&str; 6] = [":=", "=", "|", ",", "(", ")"];

#[derive(Clone)]
pub(crate) enum Token<'src> {
    /// Literal text outside of actions.
    Text(&'src str),
    LeftDelimiter,
    RightDelimiter,
    /// A keyword or a function name.
    Word(&'src str),
    /// A variable name, including its `$`.
    Variable(&'src str),
    Dot,
    /// A field always follows its receiver: a leading `.a` is `Dot` and then `Field`.
    Field(&'src str),
    Literal(Value),
    Symbol(&'static str),
    EndOfInput,
}

/// Returns the tokens of `source`, each with its byte offset.
pub(crate) fn tokenize<'src>(
    source: &'src str,
    options: &TemplateOptions,
) -> Result<Vec<(usize, Token<'src>)>, OffsetError> {
    let left_delimiter = resolve_delimiter(options.left_delimiter.as_deref(), "{{");
    let mut lexer = Lexer {
        source_length: source.len(),
        rest: source,
        right_delimiter: resolve_delimiter(options.right_delimiter.as_deref(), "}}"),
        tokens: Vec::new(),
    };
    while let Some((mut text, mut action)) = lexer.rest.split_once(left_delimiter) {
        let text_offset = lexer.offset();
        let action_offset = text_offset + text.len();
        if let Some(after_trim_marker) = action
            .strip_prefix('-')
            .and_then(|rest| rest.strip_prefix(WHITESPACE))
        {
            text = text.trim_end_matches(WHITESPACE);
            action = after_trim_marker;
        }
        lexer.tokens.push((text_offset, Token::Text(text)));
        lexer.rest = action;
        lexer.lex_action(action_offset)?;
    }
    lexer.tokens.push((lexer.offset(), Token::Text(lexer.rest)));
    Ok(lexer.tokens)
}

fn resolve_delimiter<'a>(configured: Option<&'a str>, default: &'a str) -> &'a str {
    configured
        .filter(|delimiter| !delimiter.is_empty())
        .unwrap_or(default)
}

struct Lexer<'src, 'options> {
    source_length: usize,
    /// The source that has not been consumed.
    rest: &'src str,
    right_delimiter: &'options str,
    tokens: Vec<(usize, Token<'src>)>,
}

impl<'src> Lexer<'src, '_> {
    fn offset(&self) -> usize {
        self.source_length - self.rest.len()
    }

    /// Consumes `prefix` if the remaining source starts with it.
    fn consume_prefix(&mut self, prefix: &str) -> bool {
        let Some(rest) = self.rest.strip_prefix(prefix) else {
            return false;
        };
        self.rest = rest;
        true
    }

    fn consume_bytes(&mut self, length: usize) -> &'src str {
        let (consumed, rest) = self.rest.split_at(length);
        self.rest = rest;
        consumed
    }

    /// Consumes the right delimiter if it is next. After a trim marker, also consumes whitespace.
    fn consume_right_delimiter(&mut self) -> bool {
        if let Some(rest) = self.rest.strip_prefix(WHITESPACE)
            && let Some(rest) = rest.strip_prefix('-')
            && let Some(rest) = rest.strip_prefix(self.right_delimiter)
        {
            self.rest = rest.trim_start_matches(WHITESPACE);
            return true;
        }
        self.consume_prefix(self.right_delimiter)
    }

    /// Lexes a comment or an action, whose left delimiter at `action_offset` is already consumed.
    fn lex_action(&mut self, action_offset: usize) -> Result<(), OffsetError> {
        if self.consume_prefix("/*") {
            return self.skip_comment().with_offset(action_offset);
        }
        self.tokens.push((action_offset, Token::LeftDelimiter));
        let mut follows_receiver = false;
        loop {
            let offset = self.offset();
            if self.consume_right_delimiter() {
                self.tokens.push((offset, Token::RightDelimiter));
                return Ok(());
            }
            let Some(first) = self.rest.chars().next() else {
                return Err(OffsetError::new(action_offset, SyntaxError::UnclosedAction));
            };
            if WHITESPACE.contains(&first) {
                self.consume_bytes(1);
                follows_receiver = false;
                continue;
            }
            let token = self.lex_token(first).with_offset(offset)?;
            if matches!(token, Token::Field(_)) && !follows_receiver {
                self.tokens.push((offset, Token::Dot));
            }
            follows_receiver = matches!(
                token,
                Token::Word(_) | Token::Variable(_) | Token::Field(_) | Token::Symbol(")")
            );
            self.tokens.push((offset, token));
        }
    }

    fn skip_comment(&mut self) -> Result<(), SyntaxError> {
        self.rest = self.rest.split_once("*/").map_or_default(|(_, rest)| rest);
        self.consume_right_delimiter()
            .ok_or(SyntaxError::UnclosedComment)
    }

    /// Lexes one token inside an action. `first` is the next character, which is not yet consumed.
    fn lex_token(&mut self, first: char) -> Result<Token<'src>, SyntaxError> {
        for symbol in SYMBOLS {
            if self.consume_prefix(symbol) {
                return Ok(Token::Symbol(symbol));
            }
        }
        let after_first = &self.rest[first.len_utf8()..];
        let token = match first {
            '$' => Token::Variable(self.lex_identifier(first)),
            '.' if !after_first.starts_with(|next: char| next.is_ascii_digit()) => {
                match &self.lex_identifier(first)[1..] {
                    "" => Token::Dot,
                    name => Token::Field(name),
                }
            }
            '.' | '+' | '-' | '0'..='9' => Token::Literal(self.lex_number()?),
            '`' => Token::Literal(self.lex_raw_string()?),
            '"' => Token::Literal(Value::String(self.lex_quoted('"')?.into())),
            '\'' => Token::Literal(self.lex_character()?),
            _ if is_identifier_char(first) => match self.lex_identifier(first) {
                "true" => Token::Literal(Value::Bool(true)),
                "false" => Token::Literal(Value::Bool(false)),
                "nil" => Token::Literal(Value::Nil),
                word => Token::Word(word),
            },
            _ => return Err(SyntaxError::UnexpectedCharacter),
        };
        Ok(token)
    }

    /// Consumes the next character, `first`, and the identifier characters that follow it.
    fn lex_identifier(&mut self, first: char) -> &'src str {
        let after_identifier = self.rest[first.len_utf8()..].trim_start_matches(is_identifier_char);
        self.consume_bytes(self.rest.len() - after_identifier.len())
    }

    fn lex_number(&mut self) -> Result<Value, SyntaxError> {
        let text = self.consume_bytes(measure_number(self.rest));
        if let Some(integer) = parse_integer(text) {
            return Ok(Value::Int(integer));
        }
        match text.parse() {
            Ok(float) if text.contains(['.', 'e', 'E']) => Ok(Value::Float(float)),
            _ => Err(SyntaxError::InvalidNumber),
        }
    }

    fn lex_raw_string(&mut self) -> Result<Value, SyntaxError> {
        let (content, rest) = self.rest[1..]
            .split_once('`')
            .ok_or(SyntaxError::UnclosedString)?;
        self.rest = rest;
        Ok(Value::String(content.replace('\r', "").as_bytes().into()))
    }

    /// Lexes a character literal, whose value is its code point.
    fn lex_character(&mut self) -> Result<Value, SyntaxError> {
        let bytes = self.lex_quoted('\'')?;
        match str::from_utf8(&bytes).map(str::parse::<char>) {
            Ok(Ok(character)) => Ok(Value::Int(character as i64)),
            _ => Err(SyntaxError::InvalidCharacterLiteral),
        }
    }

    /// Lexes a literal that is delimited by `quote`, and returns its unescaped content.
    fn lex_quoted(&mut self, quote: char) -> Result<Vec<u8>, SyntaxError> {
        self.consume_bytes(1);
        let mut content = Vec::new();
        loop {
            let length = self
                .rest
                .find([quote, '\\', '\n'])
                .unwrap_or(self.rest.len());
            content.extend(self.consume_bytes(length).bytes());
            if self.rest.starts_with(quote) {
                self.consume_bytes(1);
                return Ok(content);
            }
            if !self.consume_prefix("\\") {
                return Err(SyntaxError::UnclosedString);
            }
            self.lex_escape(&mut content)
                .ok_or(SyntaxError::InvalidEscape)?;
        }
    }

    /// Lexes the escape sequence after a backslash, and appends its value to `content`.
    fn lex_escape(&mut self, content: &mut Vec<u8>) -> Option<()> {
        let letter = self.rest.bytes().next()?;
        if let Some(byte) = decode_simple_escape(letter) {
            self.consume_bytes(1);
            content.push(byte);
            return Some(());
        }
        let (digit_range, radix) = match letter {
            b'x' => (1..3, 16),
            b'u' => (1..5, 16),
            b'U' => (1..9, 16),
            _ => (0..3, 8),
        };
        let code = u32::from_str_radix(self.rest.get(digit_range.clone())?, radix).ok()?;
        self.consume_bytes(digit_range.end);
        match letter {
            b'u' | b'U' => content.extend(char::from_u32(code)?.to_string().bytes()),
            _ => content.push(code.try_into().ok()?),
        }
        Some(())
    }
}

fn is_identifier_char(character: char) -> bool {
    character == '_' || character.is_alphanumeric()
}

fn decode_simple_escape(letter: u8) -> Option<u8> {
    match letter {
        b'a' => Some(0x07),
        b'b' => Some(0x08),
        b'f' => Some(0x0c),
        b'n' => Some(b'\n'),
        b'r' => Some(b'\r'),
        b't' => Some(b'\t'),
        b'v' => Some(0x0b),
        b'\\' | b'"' | b'\'' => Some(letter),
        _ => None,
    }
}

/// Returns the length of the prefix of `text` that can be part of a number literal.
fn measure_number(text: &str) -> usize {
    // A sign is valid at the start and after the `e` of an exponent.
    let mut allows_sign = true;
    for (offset, character) in text.char_indices() {
        let is_sign = allows_sign && matches!(character, '+' | '-');
        if !is_sign && !is_identifier_char(character) && character != '.' {
            return offset;
        }
        allows_sign = matches!(character, 'e' | 'E');
    }
    text.len()
}
