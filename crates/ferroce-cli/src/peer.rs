//! Finds the other end of `ping` and `perf`: at an address, or in a second process.

use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use ferroce::verbs::{GidKind, PortState};
use ferroce::{Backend, BackendKind};

use crate::backend::Outcome;
use crate::devices::ports;

/// A spawned server ends by itself if its parent is killed before it connects.
pub const ORPHAN_LIFETIME: Duration = Duration::from_secs(30);

/// Takes an address or a name, with or without a port.
pub fn look_up(text: &str, port: u16) -> Outcome<Vec<SocketAddr>> {
    let host = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let has_port = text.contains("]:") || text.matches(':').count() == 1;
    let found = if has_port { text.to_socket_addrs() } else { (host, port).to_socket_addrs() };
    Ok(found.map_err(|error| format!("cannot use {text:?} as an address: {error}"))?.collect())
}

/// The wildcard addresses, best first: that of IPv6 takes IPv4 too.
pub fn everywhere(port: u16) -> Vec<SocketAddr> {
    [IpAddr::from([0; 16]), Ipv4Addr::UNSPECIFIED.into()].map(|ip| (ip, port).into()).to_vec()
}

/// A server in a second process, until this is dropped.
pub struct Spawned {
    child: Child,
    pub address: SocketAddr,
}

impl Spawned {
    /// Runs `ferroce COMMAND --listen`.
    pub fn start(command: &str, backend: &Backend) -> Outcome<Self> {
        let address = SocketAddr::new(own_address(backend)?, 0);
        let child = Command::new(std::env::current_exe()?)
            .args([command, "--listen", "--spawned", "--backend", &backend.kind().to_string()])
            .arg(address.to_string())
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()
            .map_err(|error| format!("cannot start a server: {error}"))?;
        let (mut server, mut line) = (Self { child, address }, String::new());
        if let Some(output) = server.child.stdout.take() {
            BufReader::new(output).read_line(&mut line)?;
        }
        server.address = line.trim().parse().map_err(|_| "the server did not start")?;
        Ok(server)
    }

    pub fn process(&self) -> u32 {
        self.child.id()
    }
}

impl Drop for Spawned {
    fn drop(&mut self) {
        drop(self.child.kill().and_then(|()| self.child.wait()));
    }
}

/// Loopback, except that the kernel connects only through a device's own address.
fn own_address(backend: &Backend) -> Outcome<IpAddr> {
    if backend.kind() == BackendKind::Software {
        let is_up = ferroce_host::engine()?.all_devices().iter().any(|device| device.is_loopback());
        let advice = "the loopback interface is down: `ip link set lo up` brings it up";
        return if is_up { Ok(Ipv4Addr::LOCALHOST.into()) } else { Err(advice.into()) };
    }
    let mut addresses = Vec::new();
    for device in backend.devices()? {
        let active =
            ports(&device)?.into_iter().filter(|(_, port)| port.state == PortState::Active);
        let gids = active.flat_map(|(_, port)| port.gids).filter(|it| it.kind == GidKind::RoceV2);
        addresses.extend(gids.map(|entry| entry.gid.to_ip()));
    }
    addresses.retain(|address| !matches!(address, IpAddr::V6(it) if it.is_unicast_link_local()));
    let advice = "no active RoCE port has an address: start a server with `--listen`, and give the \
                  client the IP address of an RDMA interface";
    Ok(addresses.into_iter().min().ok_or(advice)?)
}
