//! `ferroce run`: becomes a program, with our library in place of rdma-core's.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use ferroce_host::instruments::settings;

use crate::instruments::{Instruments, finish_capture};
use crate::{child, library};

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
    /// Becomes the program, or with a capture waits for it.
    pub fn execute(self) -> ExitCode {
        let variables = self.instruments.prepare().and_then(|more| Ok(library::environment(more)?));
        let variables: Vec<_> = match variables {
            Ok(variables) => variables,
            Err(error) => {
                eprintln!("ferroce: {error}");
                return OWN_FAILURE.into();
            }
        };
        crate::offer::point_out_hidden(&self.command);
        let program = &self.command[0];
        let capture = variables.iter().find(|(name, _)| *name == settings::CAPTURE).cloned();
        let mut command = Command::new(program);
        command.args(&self.command[1..]).envs(variables);
        let error = match capture {
            None => command.exec(),
            Some((_, file)) => match child::supervise(&mut command) {
                Ok(status) if !finish_capture(&file) && status.success() => {
                    return OWN_FAILURE.into();
                }
                Ok(status) => return child::end_as(status),
                Err(error) => error,
            },
        };
        if error.kind() == ErrorKind::NotFound {
            eprintln!("ferroce: {}: command not found", program.display());
            return NOT_FOUND.into();
        }
        eprintln!("ferroce: {}: {error}", program.display());
        NOT_EXECUTABLE.into()
    }
}
