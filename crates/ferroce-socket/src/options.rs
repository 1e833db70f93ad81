//! How sockets are made.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use ferroce::Backend;

use crate::raw::{self, Settings};

/// What a new socket is to be like. A listener passes its options on to the streams it accepts.
///
/// ```no_run
/// use ferroce_socket::{Backend, Options, Stream};
///
/// let options = Options::new().backend(&Backend::software()?).receive_buffer_bytes(4 << 20);
/// let stream = Stream::connect_with("192.0.2.1:7471", &options)?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    backend: Option<Backend>,
    settings: Settings,
    pub(crate) connect_timeout: Option<Duration>,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        let settings =
            Settings { send_bytes: 1 << 19, receive_bytes: 1 << 19, ..Settings::DEFAULT };
        Self { backend: None, settings, connect_timeout: None }
    }

    /// The back end to use, in place of [`Backend::from_env`].
    pub fn backend(mut self, backend: &Backend) -> Self {
        self.backend = Some(backend.clone());
        self
    }

    /// How many bytes may be on their way to the peer. It is brought within 4 KiB to 512 MiB.
    pub fn send_buffer_bytes(mut self, bytes: usize) -> Self {
        self.settings.send_bytes = bytes.try_into().unwrap_or(u32::MAX);
        self
    }

    /// How many bytes may wait to be read. It is brought within 4 KiB to 512 MiB.
    ///
    /// A stream's writer can count on half of it: room comes back when a whole half has been read.
    pub fn receive_buffer_bytes(mut self, bytes: usize) -> Self {
        self.settings.receive_bytes = bytes.try_into().unwrap_or(u32::MAX);
        self
    }

    /// The longest that connecting to one address may take. By default the connection manager
    /// decides, which takes about a minute for a peer that does not answer.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = Some(timeout);
        self
    }

    pub(crate) fn listen(&self, address: SocketAddr) -> io::Result<raw::Listener> {
        let port = raw::Port::new(&self.chosen_backend()?)?;
        // Otherwise the streams of an earlier listener would keep the address taken.
        port.id().set_reuse_address(true)?;
        port.id().bind(address)?;
        Ok(raw::Listener::start(&port, self.settings)?)
    }

    pub(crate) fn start_connecting(&self, peer: SocketAddr) -> io::Result<raw::Connection> {
        let port = raw::Port::new(&self.chosen_backend()?)?;
        Ok(raw::Connection::start(&port, peer, None, self.settings)?)
    }

    pub(crate) fn bind_datagram(&self, address: SocketAddr) -> io::Result<raw::Datagram> {
        let socket = raw::Datagram::new(&self.chosen_backend()?, address.is_ipv6(), self.settings)?;
        socket.bind(address)?;
        Ok(socket)
    }

    fn chosen_backend(&self) -> ferroce::Result<Backend> {
        self.backend.clone().map_or_else(Backend::from_env, Ok)
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

/// The first success of `attempt`, or its last failure.
pub fn try_each<T>(
    mut addresses: impl Iterator<Item = SocketAddr>,
    mut attempt: impl FnMut(SocketAddr) -> io::Result<T>,
) -> io::Result<T> {
    let first = attempt(addresses.next().ok_or_else(no_address)?);
    addresses.fold(first, |outcome, address| outcome.or_else(|_| attempt(address)))
}

pub fn no_address() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, "the name has no address")
}
