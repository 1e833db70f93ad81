//! Starts a link: the side that connects sends one message, with the shared memory attached.

use std::os::fd::AsFd;

use ferroce_types::{Error, Result, bail};
use rustix::io::Errno;
use rustix::net::SendFlags;
use rustix::thread::Timespec;

use super::connection::{self, Connection, Credentials};
use super::segment::{Key, Shared};
use super::system_v::Name;
use crate::descriptor::Descriptor;

/// Names the layout of the rings and records. Change the number with either.
const HELLO: &[u8] = b"ferroce link 4";
/// Follows it if the caller will end the link, so that the other side must not count on it.
const PRIVATE: &[u8] = b", private";
/// Follows those, with an id and a nonce, if no file is attached.
const SYSTEM_V: &[u8] = b", System V ";
/// The kernel limits the descriptors that one user has in flight.
const PASSING_ATTEMPTS: u32 = 50;

/// What a connection to one of this process's names turned out to be.
pub enum Greeting {
    /// It has said nothing yet.
    Silent(Descriptor),
    /// It only wanted to know whether the name is taken.
    Gone,
    Link {
        shared: Shared,
        connection: Connection,
        is_private: bool,
    },
}

/// Passes the key of the shared memory over a socket just connected. The peer need not be running.
pub fn greet(socket: impl AsFd, key: &Key, is_private: bool) -> Result<()> {
    let hello = [HELLO, if is_private { PRIVATE } else { b"" }].concat();
    let failed = |error| Error::system("greeting a local process", error);
    let file = match key {
        Key::File(file) => file,
        Key::SystemV(Name { id, nonce }) => {
            let hello = [&hello, SYSTEM_V, &id.to_ne_bytes(), &nonce.to_ne_bytes()].concat();
            return rustix::net::send(socket, &hello, SendFlags::NOSIGNAL)
                .map(drop)
                .map_err(failed);
        }
    };
    for _ in 0..PASSING_ATTEMPTS {
        match connection::send(&socket, &hello, file.as_fd()) {
            Err(Errno::TOOMANYREFS) => {
                _ = rustix::thread::nanosleep(&Timespec { tv_sec: 0, tv_nsec: 2_000_000 });
            }
            sent => return sent.map_err(failed),
        }
    }
    bail!(EAGAIN, "too many of this user's descriptors are on their way to stopped processes")
}

/// Reads the greeting from a socket just accepted.
pub fn welcome(socket: Descriptor) -> Result<Greeting> {
    let mut hello = [0; 64];
    let (length, file) = match connection::receive(&socket, &mut hello, true) {
        Ok(received @ (1.., _)) => received,
        Err(Errno::AGAIN) => return Ok(Greeting::Silent(socket)),
        _ => return Ok(Greeting::Gone),
    };
    let credentials = Credentials::of(&socket)?;
    let (process, rest) = (credentials.process, hello[..length].strip_prefix(HELLO));
    let is_private = rest.is_some_and(|rest| rest.starts_with(PRIVATE));
    let key = match (rest.map(|rest| rest.strip_prefix(PRIVATE).unwrap_or(rest)), file) {
        (Some([]), Some(file)) => Key::File(file),
        (Some([]), None) => {
            bail!(EMFILE, "no descriptor is free for the shared memory of process {process}")
        }
        (Some(rest), None) if let Some(name) = system_v_name(rest) => Key::SystemV(name),
        _ => bail!(EPROTO, "process {process} runs another release of ferroce"),
    };
    let (shared, connection) = (Shared::open(key)?, Connection::new(socket, credentials));
    Ok(Greeting::Link { shared, connection, is_private })
}

fn system_v_name(bytes: &[u8]) -> Option<Name> {
    let (id, nonce) = bytes.strip_prefix(SYSTEM_V)?.split_first_chunk()?;
    Some(Name { id: i32::from_ne_bytes(*id), nonce: u64::from_ne_bytes(nonce.try_into().ok()?) })
}

#[cfg(test)]
mod tests {
    use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

    use super::*;

    #[test]
    fn a_greeting_of_another_release_is_refused_by_name() {
        let (caller, callee) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
                .unwrap();
        let Ok(Greeting::Silent(callee)) = welcome(callee.into()) else {
            panic!("it has not spoken")
        };
        rustix::io::write(&caller, b"ferroce link 2").unwrap();
        let error = welcome(callee).err().unwrap();
        assert!(error.cause().contains("another release"), "{error}");
    }
}
