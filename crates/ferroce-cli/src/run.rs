//! `ferroce run`: becomes a program, with our library in place of rdma-core's.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use crate::instruments::Instruments;
use crate::library;

// The statuses of env(1) and of shells.
pub const OWN_FAILURE: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
pub struct Run {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    instruments: Instruments,
}

impl Run {
    /// Returns only if the program could not be started.
    pub fn execute(self) -> ExitCode {
        let variables = self
            .instruments
            .prepare()
            .and_then(|more| Ok(library::variables()?.into_iter().chain(more)));
        let variables = match variables {
            Ok(variables) => variables,
            Err(error) => {
                eprintln!("ferroce: {error}");
                return OWN_FAILURE.into();
            }
        };
        crate::offer::point_out_hidden(&self.command);
        let program = &self.command[0];
        let error = Command::new(program).args(&self.command[1..]).envs(variables).exec();
        if error.kind() == ErrorKind::NotFound {
            eprintln!("ferroce: {}: command not found", program.display());
            return NOT_FOUND.into();
        }
        eprintln!("ferroce: {}: {error}", program.display());
        NOT_EXECUTABLE.into()
    }
}
