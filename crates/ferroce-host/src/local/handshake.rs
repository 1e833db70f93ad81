//! Starts a link: the side that connects sends one message, with the shared memory attached.

use std::os::fd::AsFd;

use ferroce_types::{Error, Result, bail, ensure};
use rustix::io::Errno;
use rustix::thread::Timespec;

use super::connection::{self, Connection, Credentials};
use super::segment::Shared;
use crate::descriptor::Descriptor;

/// Names the layout of the rings and records. Change the number with either.
const HELLO: &[u8] = b"ferroce link 3";
/// Follows it if the caller will end the link, so that the other side must not count on it.
const PRIVATE: &[u8] = b", private";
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

/// Passes the file of the shared memory over a socket just connected. The peer need not be running.
pub fn greet(socket: impl AsFd, file: &Descriptor, is_private: bool) -> Result<()> {
    let hello = [HELLO, if is_private { PRIVATE } else { b"" }].concat();
    for _ in 0..PASSING_ATTEMPTS {
        match connection::send(&socket, &hello, file.as_fd()) {
            Err(Errno::TOOMANYREFS) => {
                _ = rustix::thread::nanosleep(&Timespec { tv_sec: 0, tv_nsec: 2_000_000 });
            }
            sent => return sent.map_err(|error| Error::system("greeting a local process", error)),
        }
    }
    bail!(EAGAIN, "too many of this user's descriptors are on their way to stopped processes")
}

/// Reads the greeting from a socket just accepted.
pub fn welcome(socket: Descriptor) -> Result<Greeting> {
    let mut hello = [0; 32];
    let (length, file) = match connection::receive(&socket, &mut hello, true) {
        Ok(received @ (1.., _)) => received,
        Err(Errno::AGAIN) => return Ok(Greeting::Silent(socket)),
        _ => return Ok(Greeting::Gone),
    };
    let credentials = Credentials::of(&socket)?;
    let (process, rest) = (credentials.process, hello[..length].strip_prefix(HELLO));
    let is_private = rest == Some(PRIVATE);
    ensure!(
        is_private || rest == Some(b""),
        EPROTO,
        "process {process} runs another release of ferroce"
    );
    let Some(file) = file else {
        bail!(EMFILE, "no descriptor is free for the shared memory of process {process}");
    };
    let (shared, connection) = (Shared::open(file)?, Connection::new(socket, credentials));
    Ok(Greeting::Link { shared, connection, is_private })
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
