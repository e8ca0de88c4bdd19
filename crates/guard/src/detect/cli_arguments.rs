//! Detects passwords that well-known programs take as a short flag or a positional argument.

use std::sync::LazyLock;

use aho_corasick::AhoCorasick;

use super::detection::Detection;
use super::key_names::ValueRequirement;
use super::syntax::parse_shell_word;
use super::text::{
    CaseSensitivity, build_searcher, get_first_line, get_line_prefix, is_in_comment,
    limit_lookahead,
};
use super::values::extract_secret;

/// The number of arguments of one command that are searched for a password.
const MAX_ARGUMENTS: usize = 40;

/// How a program takes its password.
#[derive(Clone, Copy)]
enum PasswordSyntax {
    /// `-pPASSWORD`.
    AttachedFlag(&'static str),
    /// `-p PASSWORD`.
    SeparateFlag(&'static str),
    /// `-u USER:PASSWORD`, with any of these flags.
    CredentialFlag(&'static [&'static str]),
    /// The positional argument with this index.
    Positional(usize),
}

/// Each row has comma-separated commands, and how they take a password.
const PASSWORD_COMMANDS: &[(&str, PasswordSyntax)] = &[
    (
        "mysql,mysqladmin,mysqldump,mysqlsh,mariadb,mariadb-admin,mariadb-dump",
        PasswordSyntax::AttachedFlag("-p"),
    ),
    (
        "mongo,mongosh,mongodump,mongorestore,mongoimport,cqlsh,sshpass,cypher-shell,\
         docker login,helm registry login",
        PasswordSyntax::SeparateFlag("-p"),
    ),
    (
        "redis-cli,valkey-cli,keydb-cli",
        PasswordSyntax::SeparateFlag("-a"),
    ),
    (
        "sqlcmd,mosquitto_pub,mosquitto_sub",
        PasswordSyntax::SeparateFlag("-P"),
    ),
    (
        "ldapadd,ldapmodify,ldapsearch,ldapwhoami",
        PasswordSyntax::SeparateFlag("-w"),
    ),
    (
        "curl,etcdctl",
        PasswordSyntax::CredentialFlag(&["-u", "--user"]),
    ),
    (
        "identified by,vault login,vault operator unseal",
        PasswordSyntax::Positional(0),
    ),
    (
        "rabbitmqctl add_user,rabbitmqctl change_password",
        PasswordSyntax::Positional(1),
    ),
    ("alias set,config host add", PasswordSyntax::Positional(3)),
];

/// A searcher for all commands of [`PASSWORD_COMMANDS`].
struct CommandSearcher {
    searcher: AhoCorasick,
    /// The name and the syntax of each command, by pattern index.
    commands: Vec<(&'static str, PasswordSyntax)>,
}

static COMMANDS: LazyLock<CommandSearcher> = LazyLock::new(|| {
    let mut commands = Vec::new();
    for &(names, syntax) in PASSWORD_COMMANDS {
        commands.extend(names.split(',').map(|name| (name, syntax)));
    }
    let names = commands.iter().map(|(name, _)| *name);
    CommandSearcher {
        searcher: build_searcher(names, CaseSensitivity::Insensitive),
        commands,
    }
});

/// Appends a detection for each password in the command lines of `text`.
pub(super) fn scan_commands(text: &str, detections: &mut Vec<Detection>) {
    if !text.contains(' ') {
        return;
    }
    scan_mysql_flags(text, detections);

    let CommandSearcher { searcher, commands } = &*COMMANDS;
    for matched in searcher.find_iter(text) {
        let after_command = &text[matched.end()..];
        if !after_command.starts_with(' ') {
            continue;
        }
        let line_prefix = get_line_prefix(text, matched.start());
        let is_inside_word = line_prefix
            .ends_with(|last: char| last.is_ascii_alphanumeric() || "-_.".contains(last));
        if is_inside_word || is_in_comment(line_prefix) {
            continue;
        }
        let (command, syntax) = commands[matched.pattern().as_usize()];
        if let Some(password) = extract_password(iter_arguments(after_command), syntax) {
            let description = format!("a password after `{command}`");
            detections.push(Detection::from_substring(text, password, description));
        }
    }
}

/// Detects MySQL's `-uUSER -pPASSWORD` with no command name, which may be in a variable.
fn scan_mysql_flags(text: &str, detections: &mut Vec<Detection>) {
    for offset in memchr::memmem::find_iter(text.as_bytes(), " -u") {
        if is_in_comment(get_line_prefix(text, offset)) {
            continue;
        }
        let mut flags = iter_arguments(&text[offset..]).take(2);
        let has_user = flags.next().is_some_and(|flag| {
            flag["-u".len()..].starts_with(|first: char| first.is_ascii_lowercase())
        });
        if has_user
            && let Some(password) = extract_password(flags, PasswordSyntax::AttachedFlag("-p"))
        {
            detections.push(Detection::from_substring(
                text,
                password,
                "a password after `-p`",
            ));
        }
    }
}

/// Appends the passwords of a PgBouncer `userlist` or a `pgpass` file, whose fields have no names.
pub(super) fn scan_account_file(file_name: &str, text: &str, detections: &mut Vec<Detection>) {
    let get_password_field: fn(&str) -> Option<&str> = if file_name.contains("userlist") {
        |line| line.strip_prefix('"')?.split('"').nth(2)
    } else if file_name.ends_with("pgpass") {
        |line| line.splitn(5, ':').nth(4)
    } else {
        return;
    };
    for line in text.lines() {
        if !is_in_comment(line)
            && let Some(field) = get_password_field(line.trim())
            && let Some(password) = extract_secret(ValueRequirement::Any, field)
        {
            detections.push(Detection::from_substring(
                text,
                password,
                "a user's password",
            ));
        }
    }
}

/// Iterates over the arguments of the shell command at the start of `text`.
///
/// Each item extends from the start of an argument to the end of its line, because a quoted value
/// may contain spaces.
fn iter_arguments(text: &str) -> impl Iterator<Item = &str> {
    let mut rest = limit_lookahead(text);
    let next_argument = move || {
        rest = skip_argument_separator(rest);
        let line = get_first_line(rest);
        let word = &line[..find_word_end(line)];
        rest = if word.ends_with(';') {
            ""
        } else {
            &rest[word.len()..]
        };
        match word {
            "" | "|" | "||" | "&&" => None,
            _ => Some(line),
        }
    };
    std::iter::from_fn(next_argument).take(MAX_ARGUMENTS)
}

/// Skips leading spaces, tabs and line continuations.
fn skip_argument_separator(text: &str) -> &str {
    let mut rest = text.trim_start_matches([' ', '\t']);
    while let Some(next_line) = rest.strip_prefix("\\\n").or(rest.strip_prefix("\\\r\n")) {
        rest = next_line.trim_start_matches([' ', '\t']);
    }
    rest
}

/// Returns the offset of the first whitespace in `line` that is outside parentheses and braces.
fn find_word_end(line: &str) -> usize {
    let mut depth = 0_u32;
    for (offset, byte) in line.bytes().enumerate() {
        match byte {
            b'(' | b'{' => depth += 1,
            b')' | b'}' => depth = depth.saturating_sub(1),
            _ if depth == 0 && byte.is_ascii_whitespace() => return offset,
            _ => {}
        }
    }
    line.len()
}

/// Returns the password among `arguments`, which are items of [`iter_arguments`].
fn extract_password<'a>(
    mut arguments: impl Iterator<Item = &'a str>,
    syntax: PasswordSyntax,
) -> Option<&'a str> {
    let argument = match syntax {
        PasswordSyntax::AttachedFlag(flag) => {
            let value = arguments.find_map(|argument| argument.strip_prefix(flag))?;
            // `-p` alone prompts for the password, and `-passWord` is a different flag.
            if value.starts_with(' ') || value.starts_with("assWord") {
                return None;
            }
            value
        }
        PasswordSyntax::SeparateFlag(flag) => find_flag_value(arguments, &[flag])?,
        PasswordSyntax::CredentialFlag(flags) => find_flag_value(arguments, flags)?,
        PasswordSyntax::Positional(index) => arguments
            .filter(|argument| !argument.starts_with('-'))
            .nth(index)?,
    };
    let word = parse_shell_word(argument)?;
    if word.starts_with('-') {
        return None;
    }
    match syntax {
        PasswordSyntax::CredentialFlag(_) => extract_secret(ValueRequirement::Credential, word),
        // An unquoted first argument may be an ordinary word, or a `key=value` option.
        PasswordSyntax::Positional(0) if !argument.starts_with(['\'', '"', '\\']) => {
            extract_secret(ValueRequirement::Random, word).filter(|secret| !secret.contains('='))
        }
        _ => extract_secret(ValueRequirement::Any, word),
    }
}

/// Returns the argument that follows the first occurrence of any of `flags`.
fn find_flag_value<'a>(
    mut arguments: impl Iterator<Item = &'a str>,
    flags: &[&str],
) -> Option<&'a str> {
    arguments.find(|argument| {
        argument
            .split(' ')
            .next()
            .is_some_and(|word| flags.contains(&word))
    })?;
    arguments.next()
}
