//! `ferroce perf`.
//!
//! The client opens a control connection and sends a [`Plan`] for each test. The server answers
//! with the port of a listener that has buffers to suit it.

mod client;
mod plan;
mod report;
mod server;

use std::process::ExitCode;
use std::time::Duration;

use clap::ValueEnum;

use self::plan::{MOST_BYTES, Plan, Test};
use crate::backend::{Choice, Outcome, conclude};
use crate::peer::{Spawned, everywhere, look_up};

const PORT: u16 = 7469;

#[derive(clap::Args)]
pub struct Perf {
    /// HOST or HOST:PORT; the port is 7469 unless given. With none, perf starts its own server
    address: Option<String>,
    /// Serve other hosts' tests until interrupted, at ADDRESS or else at all addresses
    #[arg(short, long)]
    listen: bool,
    #[command(flatten)]
    backend: Choice,
    /// The tests to run; by default all
    #[arg(short, long, value_enum, value_delimiter = ',', conflicts_with = "listen")]
    test: Vec<Test>,
    /// Bytes in each message; by default 8, and 1048576 for write and read
    #[arg(short, long, value_name = "BYTES", conflicts_with = "listen")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MOST_BYTES)))]
    size: Option<u32>,
    /// How long each test runs
    #[arg(short, long, value_name = "SECONDS", default_value = "1", conflicts_with = "listen")]
    #[arg(value_parser = seconds)]
    duration: Duration,
    /// Print JSON
    #[arg(long, conflicts_with = "listen")]
    json: bool,
    /// Print the address, and serve one client
    #[arg(long, hide = true, requires = "listen")]
    spawned: bool,
}

impl Perf {
    pub fn execute(self) -> ExitCode {
        conclude("perf", self.run())
    }

    fn run(self) -> Outcome {
        let backend = self.backend.open()?;
        let addresses = self.address.as_deref().map(|text| look_up(text, PORT)).transpose()?;
        if self.listen {
            let addresses = addresses.unwrap_or_else(|| everywhere(PORT));
            return server::serve(&backend, &addresses, self.spawned);
        }
        let own_server;
        let addresses = match addresses {
            Some(addresses) => addresses,
            None => {
                own_server = Spawned::start("perf", &backend)?;
                vec![own_server.address]
            }
        };
        let client = client::Client::connect(&backend, &addresses, self.duration)?;
        let tests = if self.test.is_empty() { Test::value_variants() } else { &self.test };
        let measure = |&test| client.measure(Plan::new(test, self.size));
        let results = tests.iter().map(measure).collect::<Outcome<Vec<_>>>()?;
        report::print(backend.kind(), client.server(), &results, self.json)
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number of seconds from 0.001 to 3600")
}
