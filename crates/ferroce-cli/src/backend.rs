//! What the commands that use the Rust API share.

use std::error::Error;
use std::io;
use std::process::ExitCode;

use ferroce::{Backend, BackendKind};

pub type Outcome<T = ()> = Result<T, Box<dyn Error>>;

#[derive(clap::Args)]
pub struct Choice {
    /// `software` or `kernel`; by default the kernel if it has a device [env: FERROCE_BACKEND]
    #[arg(long, value_name = "NAME")]
    backend: Option<BackendKind>,
}

impl Choice {
    pub fn open(&self) -> ferroce::Result<Backend> {
        self.backend.map_or_else(Backend::from_env, Backend::new)
    }
}

/// Prints a failure on one line. A reader that has had enough is none.
pub fn conclude(command: &str, outcome: Outcome) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("ferroce {command}: {error}");
    ExitCode::FAILURE
}
