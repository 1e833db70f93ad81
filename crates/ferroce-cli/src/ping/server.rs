//! The side that echoes.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use ferroce::verbs::{GidKind, PortState};
use ferroce::{Backend, BackendKind, Connection, ErrorKind, Listener, Options};

use super::{GREETING, MOST_BYTES, peer_backend};
use crate::backend::Outcome;
use crate::devices::ports;

/// A spawned server ends by itself if its parent is killed before it connects.
const ORPHAN_LIFETIME: Duration = Duration::from_secs(30);

pub fn serve(backend: Backend, addresses: &[SocketAddr], spawned: bool) -> Outcome {
    let kind = backend.kind();
    let options = Options::new().backend(backend).private_data(format!("{GREETING}{kind}"));
    let options = options.max_message(MOST_BYTES as usize).queue_depth(2);
    let listener = Listener::bind_with(addresses, &options)?;
    let address = listener.local_address();
    if spawned {
        writeln!(io::stdout(), "{address}")?;
        listener.set_accept_timeout(Some(ORPHAN_LIFETIME));
        return Ok(echo(&listener.accept()?).map(drop)?);
    }
    writeln!(io::stdout(), "Listening at {address} on the {kind} back end. Ctrl-C stops it.")?;
    loop {
        match listener.accept() {
            Ok(connection) => drop(std::thread::Builder::new().spawn(move || report(&connection))?),
            Err(error) if error.kind() == ErrorKind::NoDevice => return Err(error.into()),
            Err(error) => eprintln!("ferroce ping: {error}"),
        }
    }
}

fn report(connection: &Connection) -> io::Result<()> {
    let client = connection.peer_address();
    let backend = peer_backend(connection.private_data());
    let backend = backend.map_or(String::new(), |name| format!(" ({name} back end)"));
    match echo(connection) {
        Ok(count) => writeln!(io::stdout(), "{client}{backend}: echoed {count} messages"),
        Err(error) => writeln!(io::stderr(), "{client}{backend}: {error}"),
    }
}

fn echo(connection: &Connection) -> ferroce::Result<u64> {
    let mut count = 0;
    while let Some(message) = connection.receive()? {
        connection.send(&message)?;
        count += 1;
    }
    Ok(count)
}

/// A server in a second process, until this is dropped.
pub struct Spawned {
    child: Child,
    pub address: SocketAddr,
}

impl Spawned {
    pub fn start(backend: &Backend) -> Outcome<Self> {
        let address = SocketAddr::new(own_address(backend)?, 0);
        let child = Command::new(std::env::current_exe()?)
            .args(["ping", "--listen", "--spawned", "--backend", &backend.kind().to_string()])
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
        writeln!(io::stdout(), "Started a server in process {}.", server.child.id())?;
        Ok(server)
    }
}

impl Drop for Spawned {
    fn drop(&mut self) {
        drop(self.child.kill().and_then(|()| self.child.wait()));
    }
}

/// Loopback, except that the kernel connects only through a device's own address.
fn own_address(backend: &Backend) -> Outcome<IpAddr> {
    let mut addresses = Vec::new();
    for device in backend.devices()? {
        let active =
            ports(&device)?.into_iter().filter(|(_, port)| port.state == PortState::Active);
        let gids = active.flat_map(|(_, port)| port.gids).filter(|it| it.kind == GidKind::RoceV2);
        addresses.extend(gids.map(|entry| entry.gid.to_ip()));
    }
    if backend.kind() == BackendKind::Software {
        let loopback = Ipv4Addr::LOCALHOST.into();
        let advice = "the loopback interface is down: `ip link set lo up` brings it up";
        return if addresses.contains(&loopback) { Ok(loopback) } else { Err(advice.into()) };
    }
    addresses.retain(|address| !matches!(address, IpAddr::V6(it) if it.is_unicast_link_local()));
    let advice = "no active RoCE port has an address: run `ferroce ping --listen`, and then \
                  `ferroce ping ADDRESS` with the IP address of an RDMA interface";
    Ok(addresses.into_iter().min().ok_or(advice)?)
}
