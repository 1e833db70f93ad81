//! Listeners, blocking.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use super::connection::Ends;
use super::{Connection, Options, Pipe};
use crate::address::try_each;
use crate::cm::{EventChannel, EventKind, Id, Offer, PeerOffer};
use crate::error::require;
use crate::macros::debug_by;
use crate::sync::{Deadline, Timeout, wait_for};
use crate::verbs::{ProtectionDomain, QpType};
use crate::{Address, Backend, Error, ErrorKind, Result, ToAddresses};

const MOST_REPLY_BYTES: usize = 196;

/// Takes connections at an address. Those that it has given out outlive it.
pub struct Listener {
    id: Id,
    pub(crate) events: EventChannel,
    address: Address,
    options: Arc<Options>,
    timeout: Timeout,
}

impl Listener {
    /// Listens at an address. `0.0.0.0` is every device, and port 0 picks a free port.
    pub fn bind(address: impl ToAddresses) -> Result<Self> {
        Self::bind_with(address, &Options::new())
    }

    /// Listens at an address, with other settings than the defaults.
    pub fn bind_with(address: impl ToAddresses, options: &Options) -> Result<Self> {
        Self::bind_any(address.lookup()?, options)
    }

    pub(crate) fn bind_any(addresses: Vec<Address>, options: &Options) -> Result<Self> {
        let options = Arc::new(options.settled()?);
        check_reply(&options.private_data)?;
        try_each(addresses, |address| {
            let (events, id) = options.create_id(QpType::Rc)?;
            id.bind(address)?;
            id.listen(options.backlog)?;
            let (address, options) = (id.local_address()?, options.clone());
            Ok(Self { id, events, address, options, timeout: Timeout::none() })
        })
    }

    /// Waits for a client, and accepts it with the options' private data.
    pub fn accept(&self) -> Result<Connection> {
        self.wait(|| self.try_accept()).map(Connection::new)
    }

    /// Waits for a client, and leaves it to the caller to accept or reject it.
    pub fn next_request(&self) -> Result<Request> {
        self.wait(|| self.try_request())
    }

    /// Limits how long the calls above wait. With zero they do not wait at all.
    pub fn set_accept_timeout(&self, timeout: Option<Duration>) {
        self.timeout.set(timeout);
    }

    /// The address that it listens at, with the port that it got.
    pub fn local_address(&self) -> Address {
        self.address
    }

    /// Its back end.
    pub fn backend(&self) -> &Backend {
        self.id.backend()
    }

    /// After `None`, the channel is empty.
    pub(crate) fn try_request(&self) -> Result<Option<Request>> {
        while let Some(event) = self.events.poll()? {
            let is_ours = event.id == self.id;
            match event.into_result() {
                Ok(EventKind::ConnectRequest(id, offer)) => {
                    return Request::new(id, offer, &self.options).map(Some);
                }
                Err(error) if is_ours => return Err(error),
                _ => {}
            }
        }
        Ok(None)
    }

    /// A client that has given up is no reason to stop a server's loop.
    pub(crate) fn try_accept(&self) -> Result<Option<(Pipe, Ends)>> {
        while let Some(request) = self.try_request()? {
            match request.answer(&self.options.private_data) {
                Err(error) if error.kind() == ErrorKind::Disconnected => {}
                outcome => return outcome.map(Some),
            }
        }
        Ok(None)
    }

    fn wait<T>(&self, attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        wait_for(self.events.as_fd(), Deadline::after(self.timeout.get()), "a client", attempt)
    }
}

debug_by!(Listener: local_address, backend);

/// A client that waits for an answer. Dropping it rejects the client.
pub struct Request {
    id: Id,
    events: EventChannel,
    ends: Ends,
    domain: ProtectionDomain,
    options: Arc<Options>,
}

impl Request {
    fn new(id: Id, offer: PeerOffer, options: &Arc<Options>) -> Result<Self> {
        let events = EventChannel::new(id.backend())?;
        id.migrate(&events)?;
        let (ends, domain) = (Ends::new(&id, offer)?, options.domain_for(&id)?);
        Ok(Self { id, events, ends, domain, options: options.clone() })
    }

    /// The client's address.
    pub fn peer_address(&self) -> Address {
        self.ends.peer
    }

    /// The address that the client asked for.
    pub fn local_address(&self) -> Address {
        self.ends.local
    }

    /// The client's bytes. No length is sent, so they are padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        self.ends.offer.private_data()
    }

    /// The domain that the connection will have, for regions that the answer is to name.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.domain
    }

    /// Accepts, with up to 196 bytes for the client.
    ///
    /// This does not wait, so no client can hold a server up. The connection's first send waits for
    /// the end of the handshake instead.
    pub fn accept(self, private_data: &[u8]) -> Result<Connection> {
        self.answer(private_data).map(Connection::new)
    }

    /// Refuses, with up to 148 bytes that the client finds in [`Error::rejection`].
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.id.reject(private_data)
    }

    pub(crate) fn answer(self, private_data: &[u8]) -> Result<(Pipe, Ends)> {
        check_reply(private_data)?;
        let mut pipe = Pipe::new(&self.id, Some(&self.events), &self.domain, &self.options)?;
        let offer = Offer::new().private_data(private_data);
        pipe.start(&self.options).and_then(|()| self.id.accept(&offer)).map_err(gave_up)?;
        pipe.ready(&self.options, false);
        Ok((pipe, self.ends))
    }
}

debug_by!(Request: peer_address);

fn check_reply(private_data: &[u8]) -> Result<()> {
    let (length, most) = (private_data.len(), MOST_REPLY_BYTES);
    require!(length <= most, "{length} bytes of private data are too many: {most} fit");
    Ok(())
}

/// The arguments have been checked, so the id is in the wrong state, which only the peer can cause.
fn gave_up(error: Error) -> Error {
    match error.kind() {
        ErrorKind::InvalidInput => {
            error.during("the client gave up").with_kind(ErrorKind::Disconnected)
        }
        _ => error,
    }
}
