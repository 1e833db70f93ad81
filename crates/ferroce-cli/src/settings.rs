//! The flags that every command takes. Each stands for a variable that the library reads.

use std::ffi::OsString;

const LOG: &str = "FERROCE_LOG";
const UDP_PORT: &str = "FERROCE_UDP_PORT";

#[derive(clap::Args)]
pub struct Settings {
    /// Log to standard error; `warn` says why each failed call failed [env: FERROCE_LOG]
    #[arg(long, global = true, value_name = "LEVEL")]
    #[arg(value_parser = ["off", "error", "warn", "info", "debug", "trace"])]
    log: Option<String>,
    /// Reach other hosts on this UDP port instead of RoCEv2's 4791; they must use it too
    #[arg(long, global = true, value_name = "N", env = UDP_PORT)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    udp_port: Option<u16>,
}

impl Settings {
    /// The variables that the flags stand for.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, OsString)> {
        [(LOG, self.log.clone()), (UDP_PORT, self.udp_port.map(|port| port.to_string()))]
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?.into())))
    }

    /// Puts them in the environment, for this process and its children.
    ///
    /// # Safety
    /// The process must have only one thread.
    pub unsafe fn export(&self) {
        for (name, value) in self.variables() {
            // SAFETY: the caller promises that nobody else reads the environment.
            unsafe { std::env::set_var(name, value) };
        }
    }
}
