//! The flags that every command takes. Each stands for a variable that the library reads.

use std::ffi::OsString;
use std::path::{self, PathBuf};

const LINK: &str = "FERROCE_LINK";
const SUBNET: &str = "FERROCE_SUBNET";
const DEVICES: &str = "FERROCE_DEVICES";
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
    pub udp_port: Option<u16>,
    /// The interfaces or devices to offer, with commas, or `all`; by default those that lead to
    /// other hosts [env: FERROCE_DEVICES]
    #[arg(long, global = true, value_name = "LIST")]
    devices: Option<String>,
    /// The link layer that the ports report; by default `roce` [env: FERROCE_LINK]
    #[arg(long, global = true, value_name = "LAYER", value_parser = ["roce", "infiniband"])]
    link: Option<String>,
    /// A TOML file with the InfiniBand subnet's partitions and LIDs [env: FERROCE_SUBNET]
    #[arg(long, global = true, value_name = "FILE")]
    subnet: Option<PathBuf>,
}

impl Settings {
    /// The variables that the flags stand for.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, OsString)> {
        // The program may change its directory before the library reads the file.
        let subnet = self.subnet.clone().map(|file| path::absolute(&file).unwrap_or(file));
        [
            (LOG, self.log.clone()),
            (UDP_PORT, self.udp_port.map(|port| port.to_string())),
            (DEVICES, self.devices.clone()),
            (LINK, self.link.clone()),
        ]
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?.into())))
        .chain(subnet.map(|file| (SUBNET, file.into())))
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
