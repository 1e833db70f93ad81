//! The flags for capture, faults and strict checks. Each stands for a variable of the library's.

use std::ffi::{OsStr, OsString};
use std::path::{self, Path, PathBuf};
use std::process::ExitCode;

use ferroce_host::instruments::capture::Capture;
use ferroce_host::instruments::settings::{self, Parsed, Settings};

use crate::backend::Outcome;

#[derive(clap::Args)]
#[command(next_help_heading = "Watching and breaking")]
pub struct Instruments {
    /// Write every packet to a pcapng file, those of child processes too [env: FERROCE_CAPTURE]
    #[arg(long, value_name = "FILE")]
    capture: Option<PathBuf>,
    /// Make the checks of `ferroce check`, and keep the program's status [env: FERROCE_STRICT]
    #[arg(long)]
    strict: bool,
    /// Lose this share of the packets sent, such as 1% [env: FERROCE_DROP]
    #[arg(long, value_name = "SHARE", value_parser = checked(settings::share))]
    drop: Option<String>,
    /// Send every packet this much later, such as 200us [env: FERROCE_DELAY]
    #[arg(long, value_name = "TIME", value_parser = checked(settings::delay))]
    delay: Option<String>,
    /// Let this share of the packets be overtaken; by default 1% [env: FERROCE_REORDER]
    #[arg(long, value_name = "SHARE", value_parser = checked(settings::share))]
    #[arg(num_args = 0..=1, default_missing_value = "1%")]
    reorder: Option<String>,
    /// Send this share of the packets twice; by default 1% [env: FERROCE_DUPLICATE]
    #[arg(long, value_name = "SHARE", value_parser = checked(settings::share))]
    #[arg(num_args = 0..=1, default_missing_value = "1%")]
    duplicate: Option<String>,
    /// Decides which packets are hit, and what a hostile device does [env: FERROCE_SEED]
    #[arg(long, value_name = "N", value_parser = checked(settings::seed))]
    seed: Option<String>,
    /// Fail the Nth call of a function, as in ibv_create_cq:2:ENOMEM [env: FERROCE_FAIL]
    #[arg(long, value_name = "FUNCTION:N:ERRNO", value_parser = checked(settings::failures))]
    fail: Vec<String>,
    /// Allow `ferroce inject`, as any other fault's flag does [env: FERROCE_ALLOW_FAULTS]
    #[arg(long)]
    allow_faults: bool,
}

/// Keeps the text of a value that `parse` takes.
pub fn checked<T>(parse: fn(&str) -> Parsed<T>) -> impl Fn(&str) -> Parsed<String> + Clone {
    move |text| parse(text).map(|_| text.to_owned())
}

impl Instruments {
    /// Whether `--strict` was given. With the variable alone, the library prints its own findings.
    pub fn is_strict(&self) -> bool {
        self.strict
    }

    /// Checks the variables that are set, readies the capture, and returns the variables to add.
    pub fn prepare(&self) -> Outcome<Vec<(&'static str, OsString)>> {
        let inherited = Settings::from_env()?;
        let switch = |on: bool| on.then(|| "1".to_owned());
        let values = [
            (settings::STRICT, switch(self.strict)),
            (settings::DROP, self.drop.clone()),
            (settings::DELAY, self.delay.clone()),
            (settings::REORDER, self.reorder.clone()),
            (settings::DUPLICATE, self.duplicate.clone()),
            (settings::SEED, self.seed.clone()),
            (settings::FAIL, (!self.fail.is_empty()).then(|| self.fail.join(","))),
            (settings::ALLOW_FAULTS, switch(self.allow_faults)),
        ];
        let mut variables: Vec<_> =
            values.into_iter().filter_map(|(name, value)| Some((name, value?.into()))).collect();
        if let Some(file) = self.capture.as_ref().or(inherited.capture.as_ref()) {
            // An inherited file is that of an outer `run`, or of a whole script.
            if self.capture.is_some() { Capture::create(file) } else { Capture::open(file) }?;
            // The program may change its directory before the library opens the file.
            variables.push((settings::CAPTURE, path::absolute(file)?.into()));
        }
        Ok(variables)
    }
}

/// Mends what a killed writer left. Returns whether all was recorded, and says so if not.
pub fn finish_capture(file: &OsStr) -> bool {
    // The program may have moved it, and it must not be made anew.
    let file = Path::new(file);
    !file.exists() || Capture::open(file).inspect_err(|error| eprintln!("ferroce: {error}")).is_ok()
}

/// The status of a command that sent packets itself, which it may have had to record.
pub fn after_recording(status: ExitCode) -> ExitCode {
    let file = std::env::var_os(settings::CAPTURE).filter(|_| status == ExitCode::SUCCESS);
    if file.is_none_or(|file| finish_capture(&file)) { status } else { ExitCode::FAILURE }
}
