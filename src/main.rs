//! The `keymount` binary.

fn main() -> std::process::ExitCode {
    keymount::cli::main()
}
