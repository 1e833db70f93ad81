//! Lets a kernel say whether one of its processes lives, even while that is stopped.
//!
//! A process listens on the TCP port that has the number of its own UDP port. Its kernel then
//! completes a handshake for it, and refuses one once it has ended. Nothing is ever sent. ICMP
//! would not do: it never says yes, and a host sends about one error a second to each other host.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use ferroce_engine::Flow;
use ferroce_types::{Error, Result};
use rustix::io::Errno;
use rustix::net::{SocketFlags, SocketType, sockopt};

use super::sockets::{Family, both_families};
use super::system::set_number;
use crate::descriptor::Descriptor;
use crate::namespace::Namespace;

const BACKLOG: i32 = 4096;
const DEFERRAL_SECONDS: i32 = 30;
const KNOCK_MILLISECONDS: u32 = 2000;

/// Listens on `port`. A knock sends no data, so it never reaches the queue that would fill up.
pub fn open(namespace: &Namespace, port: u16) -> Result<Descriptor> {
    let (socket, family) = both_families(namespace, SocketType::STREAM)?;
    set_number(&socket, libc::SOL_TCP, libc::TCP_DEFER_ACCEPT, DEFERRAL_SECONDS)
        .and_then(|()| sockopt::set_socket_reuseaddr(&socket, true))
        .and_then(|()| rustix::net::bind(&socket, &family.wildcard(port)))
        .and_then(|()| rustix::net::listen(&socket, BACKLOG))
        .map_err(|error| Error::system(format_args!("listening on TCP port {port}"), error))?;
    Ok(socket)
}

/// Hangs up on whoever has connected and spoken.
pub fn dismiss_callers(witness: &Descriptor) {
    while Descriptor::open(|| rustix::net::accept_with(witness, SocketFlags::CLOEXEC)).is_ok() {}
}

/// Starts a handshake with `port` at the end of `flow`. The socket is writable once that is over.
pub fn knock(namespace: &Namespace, flow: &Flow, port: u16) -> Result<Descriptor> {
    let scoped = |address: IpAddr, port| match address.to_canonical() {
        IpAddr::V6(address) => SocketAddrV6::new(address, port, 0, flow.interface).into(),
        address => SocketAddr::new(address, port),
    };
    let (source, destination) = (scoped(flow.source, 0), scoped(flow.destination, port));
    let socket = namespace.socket(Family::of(source.ip()).raw(), SocketType::STREAM, None)?;
    // Closing then resets, and leaves nothing behind at either end.
    let started = sockopt::set_socket_linger(&socket, Some(Duration::ZERO))
        .and_then(|()| sockopt::set_tcp_user_timeout(&socket, KNOCK_MILLISECONDS))
        .and_then(|()| rustix::net::bind(&socket, &source))
        .and_then(|()| rustix::net::connect(&socket, &destination));
    match started {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(Error::system(format_args!("knocking at {destination}"), error)),
    }
}

/// Whether the port is open, if the knock has shown that.
pub fn outcome(knock: &Descriptor) -> Option<bool> {
    match sockopt::socket_error(knock).ok()? {
        Ok(()) => Some(true),
        Err(error) => (error == Errno::CONNREFUSED).then_some(false),
    }
}
