//! The host's directory: names that one process at a time can hold.
//!
//! A name is an abstract Unix socket address. The kernel scopes those to the network namespace and
//! frees them with their last descriptor, so no daemon is needed and nothing is left behind.

use ferroce_types::{Errno, Error, Result, error};
use ferroce_wire::netlink::{Request, attributes};
use rustix::io::Errno as System;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketType, netlink};

use crate::descriptor::Descriptor;
use crate::namespace::Namespace;
use crate::netlink::socket::Socket;

const PREFIX: &str = "ferroce/";
const BACKLOG: i32 = 1024;

/// Takes `name` and returns its listening socket, or `None` if it is taken.
pub fn claim(namespace: &Namespace, name: &str) -> Result<Option<Descriptor>> {
    let (socket, address) = prepare(namespace, name)?;
    match rustix::net::bind(&socket, &address).and_then(|()| rustix::net::listen(&socket, BACKLOG))
    {
        Ok(()) => Ok(Some(socket)),
        Err(System::ADDRINUSE) => Ok(None),
        Err(error) => Err(Error::system(format_args!("claiming the name {name}"), error)),
    }
}

/// Connects to the holder of `name`, if any. Gives `EAGAIN` while the holder's backlog is full.
pub fn connect(namespace: &Namespace, name: &str) -> Result<Option<Descriptor>> {
    let (socket, address) = prepare(namespace, name)?;
    match rustix::net::connect(&socket, &address) {
        Ok(()) => Ok(Some(socket)),
        Err(System::CONNREFUSED) => Ok(None),
        Err(System::AGAIN) => Err(error!(EAGAIN, "the process that has {name} is not answering")),
        Err(error) => Err(Error::system(format_args!("connecting to the name {name}"), error)),
    }
}

/// Whether any process holds `name`. The holder need not run, and sees a connection that hung up.
pub fn is_claimed(namespace: &Namespace, name: &str) -> Result<bool> {
    match connect(namespace, name) {
        Err(error) if error.errno() == Errno::EAGAIN => Ok(true),
        result => result.map(|connection| connection.is_some()),
    }
}

/// The names that are held and start with `prefix`, in order. Walks all of the host's Unix sockets.
pub fn claimed_names(namespace: &Namespace, prefix: &str) -> Result<Vec<String>> {
    let mut names = names_from_diagnostics(namespace).or_else(|_| names_from_proc(namespace))?;
    names.retain(|name| name.starts_with(prefix));
    names.sort_unstable();
    names.dedup();
    Ok(names)
}

fn prepare(namespace: &Namespace, name: &str) -> Result<(Descriptor, SocketAddrUnix)> {
    let address = SocketAddrUnix::new_abstract_name([PREFIX, name].concat().as_bytes())
        .map_err(|_| error!(EINVAL, "the name {name} is too long"))?;
    Ok((namespace.socket(AddressFamily::UNIX, SocketType::SEQPACKET, None)?, address))
}

/// See `sock_diag(7)`.
fn names_from_diagnostics(namespace: &Namespace) -> Result<Vec<String>> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const LISTENING: u32 = 1 << 10;
    const SHOW_NAME: u32 = 1;
    const NAME: u16 = 0;
    const REPLY_LENGTH: usize = 16;

    let mut body = [0; 24];
    body[0] = libc::AF_UNIX as u8;
    body[4..8].copy_from_slice(&LISTENING.to_ne_bytes());
    body[12..16].copy_from_slice(&SHOW_NAME.to_ne_bytes());
    let mut socket = Socket::open(namespace, Some(netlink::SOCK_DIAG))?;
    let listing = socket.ask(&Request::dump(SOCK_DIAG_BY_FAMILY, &body), |reply| {
        let (fixed, rest) = reply.split_first_chunk::<REPLY_LENGTH>()?;
        let (_, address) = attributes(rest).find(|&(kind, _)| kind == NAME)?;
        let name = str::from_utf8(address).ok()?.strip_prefix('\0')?.strip_prefix(PREFIX)?;
        (i32::from(fixed[1]) == libc::SOCK_SEQPACKET).then(|| name.to_owned())
    });
    listing.map_err(|error| Error::system("listing Unix sockets", error))
}

fn names_from_proc(namespace: &Namespace) -> Result<Vec<String>> {
    const TABLE: &str = "/proc/thread-self/net/unix";
    let table = namespace.enter(|| std::fs::read(TABLE))?;
    let table = table.map_err(|error| Error::system(format_args!("reading {TABLE}"), error))?;
    let name = |line: &str| {
        let (columns, name) = line.split_once(" @")?;
        let listening_for_packets = columns.contains(" 00010000 0005 ");
        name.strip_prefix(PREFIX).filter(|_| listening_for_packets).map(str::to_owned)
    };
    Ok(String::from_utf8_lossy(&table).lines().filter_map(name).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Lab;

    #[test]
    fn a_name_has_one_holder_per_namespace_until_it_is_dropped() {
        let (here, there) = (Lab::new(), Lab::new());
        let held = claim(&here, "port/1").unwrap().unwrap();
        assert!(claim(&here, "port/1").unwrap().is_none());
        assert!(is_claimed(&here, "port/1").unwrap());
        assert!(!is_claimed(&there, "port/1").unwrap());
        drop(held);
        crate::testing::eventually(|| connect(&here, "port/1").unwrap().is_none());
        assert!(claim(&here, "port/1").unwrap().is_some());
        assert_eq!(claim(&here, &"x".repeat(200)).unwrap_err().errno(), Errno::EINVAL);
    }

    #[test]
    fn a_holder_with_a_full_backlog_still_has_its_name() {
        let lab = Lab::new();
        let _held = claim(&lab, "busy").unwrap();
        assert!((0..BACKLOG + 10).all(|_| is_claimed(&lab, "busy").unwrap()));
        assert_eq!(connect(&lab, "busy").unwrap_err().errno(), Errno::EAGAIN);
    }

    #[test]
    fn names_are_listed_by_prefix() {
        let lab = Lab::new();
        let _held = ["a/2", "a/1", "b/1"].map(|name| claim(&lab, name).unwrap());
        let _connection = connect(&lab, "a/1").unwrap();
        assert_eq!(claimed_names(&lab, "a/").unwrap(), ["a/1", "a/2"]);
        let mut from_proc = names_from_proc(&lab).unwrap();
        from_proc.sort();
        assert_eq!(from_proc, ["a/1", "a/2", "b/1"]);
    }
}
