//! `ferroce inject`: breaks something in a running process.

use std::num::ParseIntError;
use std::process::ExitCode;

use ferroce_engine::Injection;
use ferroce_host::instruments::remote;

use crate::backend::conclude;
use crate::child;
use crate::status::printable;

#[derive(clap::Args)]
pub struct Inject {
    /// One of your processes, started with --allow-faults or with any fault
    #[arg(value_name = "PID")]
    process: u32,
    #[command(subcommand)]
    fault: Fault,
}

#[derive(clap::Subcommand)]
enum Fault {
    /// Take a device away, as if it were unplugged
    RemoveDevice {
        /// Its name, such as fe_eth0
        device: String,
    },
    /// Take a device's port down
    PortDown {
        /// Its name, such as fe_eth0
        device: String,
    },
    /// Bring a device back, or its port up again
    Restore {
        /// Its name, such as fe_eth0
        device: String,
    },
    /// Put a queue pair in the error state
    QpError {
        /// Its number, as `ferroce status` shows it
        #[arg(value_parser = number)]
        qp: u32,
    },
}

fn number(text: &str) -> Result<u32, ParseIntError> {
    text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u32::from_str_radix(digits, 16))
}

impl Inject {
    pub fn execute(self) -> ExitCode {
        let injection = match &self.fault {
            Fault::RemoveDevice { device } => Injection::RemoveDevice(device),
            Fault::PortDown { device } => Injection::PortDown(device),
            Fault::Restore { device } => Injection::Restore(device),
            Fault::QpError { qp } => Injection::QueuePairError(*qp),
        };
        let outcome = remote::inject(child::program_of(self.process), injection).map_err(|error| {
            format!("process {}: {}", self.process, printable(error.cause())).into()
        });
        conclude("inject", outcome)
    }
}
