//! `keymount-env COMMAND…` runs in a container. It replaces the `vault:` references in the
//! environment and the arguments with their values, and then executes the command.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::{env, fs, io};

use keymount_env::{
    ResolvedValues, UnresolvedReference, VALUES_DIRECTORY, VALUES_FILE, split_inline_references,
    split_variable_value,
};

/// The exit code of a shell that cannot run a command.
const CANNOT_RUN_EXIT_CODE: u8 = 127;

const UNRESOLVED_MESSAGE: &str = "holds a vault: reference that has no value. Its secret is missing, \
    or the reference is newer than this pod; if so, replace the pod";

/// No variant contains a reference, because a reference may come from a Secret.
#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("cannot read {VALUES_DIRECTORY}/{VALUES_FILE}: {0}")]
    ReadValuesFile(io::Error),
    #[error("{VALUES_DIRECTORY}/{VALUES_FILE} is corrupt")]
    CorruptValuesFile,
    #[error("argument {index} {UNRESOLVED_MESSAGE}")]
    UnresolvedArgument { index: usize },
    #[error("{} {UNRESOLVED_MESSAGE}", .name.display())]
    UnresolvedVariable { name: OsString },
    #[error("usage: keymount-env COMMAND [ARGUMENT…]")]
    MissingCommand,
    #[error("cannot run {}: {source}", .program.display())]
    Exec {
        program: OsString,
        source: io::Error,
    },
}

fn main() -> ExitCode {
    let Err(error) = exec_command();
    eprintln!("keymount-env: {error}");
    ExitCode::from(CANNOT_RUN_EXIT_CODE)
}

fn exec_command() -> Result<!, Error> {
    let file =
        fs::read(format!("{VALUES_DIRECTORY}/{VALUES_FILE}")).map_err(Error::ReadValuesFile)?;
    let values = ResolvedValues::decode(&file).ok_or(Error::CorruptValuesFile)?;

    let command_line = resolve_arguments(&values)?;
    let (program, arguments) = command_line.split_first().ok_or(Error::MissingCommand)?;
    let mut command = Command::new(program);
    command.args(arguments);
    set_environment(&mut command, &values)?;

    let source = command.exec();
    // The message shows the original argument, because the resolved one may contain a secret.
    let program = env::args_os().nth(1).unwrap_or_default();
    Err(Error::Exec { program, source })
}

fn resolve_arguments(values: &ResolvedValues) -> Result<Vec<OsString>, Error> {
    let mut resolved = Vec::new();
    for (index, argument) in env::args_os().skip(1).enumerate() {
        let segments = split_inline_references(argument.as_bytes());
        let Ok(Some(bytes)) = values.substitute_references(&segments) else {
            return Err(Error::UnresolvedArgument { index });
        };
        resolved.push(OsString::from_vec(bytes));
    }
    Ok(resolved)
}

fn set_environment(command: &mut Command, values: &ResolvedValues) -> Result<(), Error> {
    for (name, value) in env::vars_os() {
        match values.substitute_references(&split_variable_value(value.as_bytes())) {
            Ok(Some(resolved)) if resolved == value.as_bytes() => continue,
            Ok(Some(resolved)) => command.env(name, OsString::from_vec(resolved)),
            Ok(None) => command.env_remove(name),
            Err(UnresolvedReference) => return Err(Error::UnresolvedVariable { name }),
        };
    }
    for (name, value) in &values.variables {
        command.env(OsStr::from_bytes(name), OsStr::from_bytes(value));
    }
    Ok(())
}
