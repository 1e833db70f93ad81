//! `ferroce ping`.

mod client;
mod server;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use crate::backend::{Choice, Outcome, conclude};
use crate::peer::{Spawned, everywhere, look_up};

pub const PORT: u16 = 7470;
const MOST_BYTES: u32 = 64 << 10;
/// Starts each side's private data. The name of its back end follows.
const GREETING: &str = "ferroce ping ";

#[derive(clap::Args)]
pub struct Ping {
    /// HOST or HOST:PORT; the port is 7470 unless given. With none, ping starts its own server
    address: Option<String>,
    /// Answer other hosts' pings until interrupted, at ADDRESS or else at all addresses
    #[arg(short, long)]
    listen: bool,
    #[command(flatten)]
    backend: Choice,
    /// Round trips
    #[arg(short, long, value_name = "N", default_value_t = 5, conflicts_with = "listen")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    count: u32,
    /// Bytes in each message
    #[arg(short, long, value_name = "BYTES", default_value_t = 64, conflicts_with = "listen")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MOST_BYTES)))]
    size: u32,
    /// How long to wait for each answer
    #[arg(short, long, value_name = "SECONDS", default_value_t = 10, conflicts_with = "listen")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// Print the address, and serve one client
    #[arg(long, hide = true, requires = "listen")]
    spawned: bool,
}

impl Ping {
    pub fn execute(self) -> ExitCode {
        conclude("ping", self.run())
    }

    fn run(self) -> Outcome {
        let backend = self.backend.open()?;
        let addresses = self.address.as_deref().map(|text| look_up(text, PORT)).transpose()?;
        if self.listen {
            let addresses = addresses.unwrap_or_else(|| everywhere(PORT));
            return server::serve(backend, &addresses, self.spawned);
        }
        let timeout = Duration::from_secs(self.timeout.into());
        let client =
            client::Client { backend, count: self.count, size: self.size as usize, timeout };
        match addresses {
            Some(addresses) => client.ping(&addresses),
            None => {
                let server = Spawned::start("ping", &client.backend)?;
                writeln!(io::stdout(), "Started a server in process {}.", server.process())?;
                client.ping(&[server.address])
            }
        }
    }
}

/// The back end that the peer names in its private data, if it is a `ferroce ping`.
fn peer_backend(private_data: &[u8]) -> Option<String> {
    let name = private_data.strip_prefix(GREETING.as_bytes())?.iter();
    Some(
        name.take_while(|byte| byte.is_ascii_alphanumeric())
            .map(|&byte| char::from(byte))
            .collect(),
    )
}
