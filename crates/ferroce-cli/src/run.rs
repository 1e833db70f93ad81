//! `ferroce run`: becomes a program, with our library in place of rdma-core's.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use ferroce_host::instruments::settings;

use crate::instruments::{Instruments, finish_capture};
use crate::{check, child, library};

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
    /// Becomes the program, or with a capture or checks waits for it.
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
        let capture = capture_of(&variables);
        let mut command = Command::new(program);
        command.args(&self.command[1..]).envs(variables.clone());
        let ended = if self.instruments.is_strict() {
            check::strictly(&self.command, variables)
        } else if capture.is_some() {
            Ok(child::supervise(&mut command))
        } else {
            Ok(Err(command.exec()))
        };
        match ended {
            Ok(Ok(status))
                if !capture.as_ref().is_none_or(|file| finish_capture(file))
                    && status.success() =>
            {
                OWN_FAILURE.into()
            }
            Ok(Ok(status)) => child::end_as(status),
            Ok(Err(error)) => could_not_start(program, &error),
            Err(error) => {
                eprintln!("ferroce: {error}");
                OWN_FAILURE.into()
            }
        }
    }
}

pub fn could_not_start(program: &OsStr, error: &io::Error) -> ExitCode {
    if error.kind() == ErrorKind::NotFound {
        eprintln!("ferroce: {}: command not found", program.display());
        return NOT_FOUND.into();
    }
    eprintln!("ferroce: {}: {error}", program.display());
    NOT_EXECUTABLE.into()
}

/// The file that a program with these variables records to.
pub fn capture_of(variables: &[(String, OsString)]) -> Option<OsString> {
    variables.iter().find(|(name, _)| *name == settings::CAPTURE).map(|(_, file)| file.clone())
}
