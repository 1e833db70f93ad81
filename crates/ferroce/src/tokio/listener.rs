//! Listeners.

use super::driver::Watched;
use super::{Connection, ToAddresses};
use crate::endpoint::Doors;
use crate::macros::debug_by;
use crate::verbs::ProtectionDomain;
use crate::{Address, Backend, Options, Result};

/// The asynchronous form of [`crate::Listener`].
pub struct Listener {
    events: Watched<Doors>,
    listener: crate::Listener,
}

impl Listener {
    /// Listens at an address. `0.0.0.0` is every device, and port 0 picks a free port.
    pub async fn bind(address: impl ToAddresses) -> Result<Self> {
        Self::bind_with(address, &Options::new()).await
    }

    /// Listens at an address, with other settings than the defaults.
    pub async fn bind_with(address: impl ToAddresses, options: &Options) -> Result<Self> {
        let listener = crate::Listener::bind_any(address.lookup().await?, options)?;
        Ok(Self { events: Watched::new(listener.doors.clone())?, listener })
    }

    /// Waits for a client, and accepts it with the options' private data. One that cannot be served
    /// is refused, and the wait goes on.
    pub async fn accept(&self) -> Result<Connection> {
        Connection::new(self.events.wait(|| self.listener.try_accept()).await?)
    }

    /// Waits for a client, and leaves it to the caller to accept or reject it.
    pub async fn next_request(&self) -> Result<Request> {
        self.events.wait(|| self.listener.try_request()).await.map(Request)
    }

    /// The address that it listens at, with the port that it got.
    pub fn local_address(&self) -> Address {
        self.listener.local_address()
    }

    /// Its back end.
    pub fn backend(&self) -> &Backend {
        self.listener.backend()
    }
}

debug_by!(Listener: local_address, backend);

/// A client that waits for an answer. Dropping it rejects the client.
#[derive(Debug)]
pub struct Request(crate::Request);

impl Request {
    /// The client's address.
    pub fn peer_address(&self) -> Address {
        self.0.peer_address()
    }

    /// The address that the client asked for.
    pub fn local_address(&self) -> Address {
        self.0.local_address()
    }

    /// The client's bytes. No length is sent, so they are padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        self.0.private_data()
    }

    /// The domain that the connection will have, for regions that the answer is to name.
    pub fn domain(&self) -> &ProtectionDomain {
        self.0.domain()
    }

    /// Accepts, with up to 196 bytes for the client. The first send waits for the handshake's end.
    pub fn accept(self, private_data: &[u8]) -> Result<Connection> {
        Connection::new(self.0.answer(private_data)?)
    }

    /// Refuses, with up to 148 bytes that the client finds in [`crate::Error::rejection`].
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.0.reject(private_data)
    }
}
