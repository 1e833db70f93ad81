//! `ferroce run`: becomes a program, with our library in place of rdma-core's.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus};

use ferroce_host::instruments::capture::Capture;
use ferroce_host::instruments::settings;

use crate::instruments::Instruments;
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
        let variables = self
            .instruments
            .prepare()
            .and_then(|more| Ok(library::variables()?.into_iter().chain(more).collect()));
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
                Ok(status) => return finish_capture(file.as_ref(), status),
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

/// Mends what a killed writer left, and fails a run that succeeded but could not record.
fn finish_capture(file: &Path, status: ExitStatus) -> ExitCode {
    // The program may have moved it, and it must not be made anew.
    if file.exists()
        && let Err(error) = Capture::open(file)
    {
        eprintln!("ferroce: {error}");
        if status.success() {
            return OWN_FAILURE.into();
        }
    }
    child::end_as(status)
}
