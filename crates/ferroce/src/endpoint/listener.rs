//! Listeners, blocking.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use ferroce_host::descriptor::Descriptor;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::connection::{Ends, check_private_data};
use super::procedure::REFUSAL;
use super::terms::{Role, Terms};
use super::{Connection, Open, Options, Pipe};
use crate::address::try_each;
use crate::cm::{EventChannel, EventKind, Id, Offer, PeerOffer};
use crate::macros::debug_by;
use crate::sync::{Deadline, Timeout, wait_for};
use crate::verbs::{ProtectionDomain, QpType};
use crate::{Address, Backend, BackendKind, Error, ErrorKind, Result, ToAddresses};

const MOST_REJECTION_BYTES: usize = 148;

/// Takes connections at an address. Those that it has given out outlive it.
pub struct Listener {
    pub(crate) doors: Doors,
    address: Address,
    options: Arc<Options>,
    timeout: Timeout,
}

/// A listener's ids. Its descriptor is readable while one of them has an event.
///
/// Where the kernel has been chosen for a wildcard address, the software back end serves loopback.
#[derive(Clone)]
pub(crate) struct Doors {
    ids: Vec<(EventChannel, Id)>,
    any: Option<Arc<Descriptor>>,
}

impl Doors {
    fn open(address: Address, options: &Options) -> Result<Self> {
        let open = |address, options: &Options| {
            let (events, id) = options.create_id(QpType::Rc, address)?;
            id.bind(address).and_then(|()| id.listen(options.backlog)).map(|()| (events, id))
        };
        let mut ids = vec![open(address, options)?];
        let is_kernels = !options.has_backend() && ids[0].1.backend().kind() == BackendKind::Kernel;
        let Some(wildcard) = address.as_ip().filter(|it| it.ip().is_unspecified() && is_kernels)
        else {
            return Ok(Self { ids, any: None });
        };
        let port = ids[0].1.local_address()?.port();
        let loopbacks = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        for &ip in &loopbacks[..1 + usize::from(wildcard.is_ipv6())] {
            match open(SocketAddr::new(ip, port).into(), options) {
                Ok(door) => ids.push(door),
                Err(error) => tracing::warn!("clients of {ip} will not be heard: {error}"),
            }
        }
        let any = Descriptor::open(|| epoll::create(CreateFlags::CLOEXEC)).and_then(|any| {
            let add =
                |(it, _): &(_, _)| epoll::add(&any, it, EventData::new_u64(0), EventFlags::IN);
            ids.iter().try_for_each(add).map(|()| any)
        });
        let any = any.map_err(|error| Error::system("cannot watch a listener", error))?;
        Ok(Self { ids, any: Some(Arc::new(any)) })
    }
}

impl AsFd for Doors {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.any.as_ref().map_or(self.ids[0].0.as_fd(), AsFd::as_fd)
    }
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
        check_private_data(Role::Server, &options.private_data)?;
        try_each(addresses, |address| {
            let doors = Doors::open(address, &options)?;
            let (address, options) = (doors.ids[0].1.local_address()?, options.clone());
            Ok(Self { doors, address, options, timeout: Timeout::none() })
        })
    }

    /// Waits for a client, and accepts it with the options' private data.
    ///
    /// A client that cannot be served, for lack of memory say, is refused. It and the log are told
    /// why, and the wait goes on.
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
        self.doors.ids[0].1.backend()
    }

    /// After `None`, the channels are empty.
    pub(crate) fn try_request(&self) -> Result<Option<Request>> {
        for (events, own) in &self.doors.ids {
            while let Some(event) = events.poll()? {
                let is_ours = event.id == *own;
                match event.into_result() {
                    Ok(EventKind::ConnectRequest(id, offer)) => {
                        match Request::new(id.clone(), offer, &self.options) {
                            Ok(request) => return Ok(Some(request)),
                            Err(error) => refuse(&id, &error),
                        }
                    }
                    Err(error) if is_ours => return Err(error),
                    _ => {}
                }
            }
        }
        Ok(None)
    }

    /// What goes wrong with one client is no reason to stop a server's loop.
    pub(crate) fn try_accept(&self) -> Result<Option<(Open, Ends)>> {
        while let Some(request) = self.try_request()? {
            if let Ok(accepted) = request.answer(&self.options.private_data) {
                return Ok(Some(accepted));
            }
        }
        Ok(None)
    }

    fn wait<T>(&self, attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        wait_for(self.doors.as_fd(), Deadline::after(self.timeout.get()), "a client", attempt)
    }
}

debug_by!(Listener: local_address, backend);

/// A client that waits for an answer. Dropping it rejects the client.
pub struct Request {
    id: Id,
    events: EventChannel,
    ends: Ends,
    terms: Option<Terms>,
    domain: ProtectionDomain,
    options: Arc<Options>,
}

impl Request {
    fn new(id: Id, mut offer: PeerOffer, options: &Arc<Options>) -> Result<Self> {
        let events = EventChannel::new(id.backend())?;
        id.migrate(&events)?;
        let terms = Terms::take(Role::Client, &mut offer).filter(|_| !options.plain);
        let (ends, domain) = (Ends::new(&id, offer)?, options.domain_for(&id)?);
        Ok(Self { id, events, ends, terms, domain, options: options.clone() })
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

    pub(crate) fn answer(self, private_data: &[u8]) -> Result<(Open, Ends)> {
        check_private_data(Role::Server, private_data)?;
        let open = || {
            let mut pipe = Pipe::new(&self.id, Some(&self.events), &self.domain, &self.options)?;
            let private_data =
                pipe.start(self.terms.map(|_| Role::Server), private_data).map_err(gave_up)?;
            pipe.post_receives(self.terms.is_some())?;
            self.id.accept(&Offer::new().private_data(&private_data)).map_err(gave_up)?;
            pipe.open(Role::Server, self.terms)
        };
        Ok((open().inspect_err(|error| refuse(&self.id, error))?, self.ends))
    }
}

debug_by!(Request: peer_address);

/// Tells a client, and the log, why it cannot be served.
fn refuse(id: &Id, error: &Error) {
    if error.kind() != ErrorKind::Disconnected {
        tracing::warn!("a client is refused: {error}");
        let words = format!("{REFUSAL}{error}").into_bytes();
        // If it has gone, there is nobody to tell.
        let _ = id.reject(&words[..words.len().min(MOST_REJECTION_BYTES)]);
    }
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
