//! `ferroce env`: prints the variables that make programs use our library.

use std::io::{self, Write};
use std::process::ExitCode;

use crate::backend::Outcome;
use crate::instruments::Instruments;
use crate::library;
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Env {
    /// How to write them
    #[arg(long, value_enum, default_value = "shell")]
    format: Format,
    #[command(flatten)]
    instruments: Instruments,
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

    fn print(self, settings: &Settings) -> Outcome {
        let mut out = io::stdout().lock();
        let own = settings.variables().chain(self.instruments.prepare()?);
        for (name, value) in library::environment(own.collect())? {
            let value = value.to_string_lossy();
            match self.format {
                Format::Shell => writeln!(out, "export {name}='{}'", value.replace('\'', r"'\''"))?,
                Format::Plain => writeln!(out, "{name}={value}")?,
            }
        }
        Ok(())
    }
}
