//! `ferroce env`: prints the variables that make programs use our library.

use std::io::{self, Write};
use std::process::ExitCode;

use crate::library;
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Env {
    /// How to write them
    #[arg(long, value_enum, default_value = "shell")]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// export NAME='value', for eval "$(ferroce env)"
    Shell,
    /// NAME=value, for $GITHUB_ENV or an environment file
    Plain,
}

impl Env {
    pub fn execute(self, settings: &Settings) -> ExitCode {
        match self.print(settings) {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => {
                eprintln!("ferroce: {error}");
                ExitCode::FAILURE
            }
        }
    }

    fn print(self, settings: &Settings) -> io::Result<()> {
        let mut out = io::stdout().lock();
        for (name, value) in library::variables()?.into_iter().chain(settings.variables()) {
            let value = value.to_string_lossy();
            match self.format {
                Format::Shell => writeln!(out, "export {name}='{}'", value.replace('\'', r"'\''"))?,
                Format::Plain => writeln!(out, "{name}={value}")?,
            }
        }
        Ok(())
    }
}
