//! A stream, from the first step of its handshake to its close.

use std::mem;
use std::net::{Shutdown, SocketAddr};
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use ferroce::cm::{Event, EventKind, Id, Offer, PathRecord, PeerOffer};
use ferroce::verbs::{CompletionChannel, MemoryRegion, ProtectionDomain};

use super::port::ip_address;
use super::queues::Queues;
use super::service::{Enrolment, Handler, Line, Registry};
use super::session::{Session, vanished};
use super::{
    Error, Port, Readiness, Reading, Result, Settings, Waiters, Watch, block_on, failure, lock,
};
use crate::protocol::Hello;

/// The longest that a close waits for the peer to take what is on its way.
pub const LINGER: Duration = Duration::from_secs(30);
const RESOLUTION: Duration = Duration::from_secs(10);

/// One end of a stream. Dropping it closes both directions, and waits for up to [`LINGER`].
pub struct Connection {
    // First, so that the service thread lets go before the rest is freed.
    _enrolment: Enrolment,
    shared: Arc<Shared>,
    line: Arc<Line>,
}

/// The part that the service thread has too.
pub(super) struct Shared {
    pub id: Id,
    phase: Mutex<Phase>,
    waiters: Arc<Waiters>,
}

#[expect(clippy::large_enum_variant, reason = "it is open nearly all of its life")]
enum Phase {
    Resolving(Settings, Option<PathRecord>),
    /// With the peer's greeting, on the passive side.
    Greeting(Queues, Option<Hello>),
    Open(Session),
    Failed(Error),
}

impl Connection {
    /// Starts to connect, by `path` if that is given.
    pub fn start(
        port: &Port,
        peer: SocketAddr,
        path: Option<PathRecord>,
        settings: Settings,
    ) -> Result<Self> {
        let shared = Shared::new(port.id.clone(), Phase::Resolving(settings, path));
        let enrolment = port.line.enrol(shared.clone());
        port.id.set_token(enrolment.token());
        port.id.resolve_address(None, peer, RESOLUTION)?;
        Ok(Self { _enrolment: enrolment, shared, line: port.line.clone() })
    }

    pub(super) fn adopt(shared: Arc<Shared>, line: &Arc<Line>) -> Self {
        Self { _enrolment: line.adopt(&shared.id), shared, line: line.clone() }
    }

    /// Its id.
    pub fn id(&self) -> &Id {
        &self.shared.id
    }

    /// This end's address.
    pub fn local_address(&self) -> Result<SocketAddr> {
        ip_address(self.id().local_address())
    }

    /// The peer's address.
    pub fn peer_address(&self) -> Result<SocketAddr> {
        ip_address(self.id().peer_address())
    }

    /// Finishes when the handshake has.
    pub fn opened(&self, watch: &mut Watch<'_>) -> Poll<Result<()>> {
        self.when_open(watch, |_, _| Poll::Ready(Ok(())))
    }

    /// Copies what has arrived. Gives 0 at the stream's end, and `ECONNRESET` if it was cut short.
    #[inline]
    pub fn read(
        &self,
        into: &mut [u8],
        how: Reading,
        watch: &mut Watch<'_>,
    ) -> Poll<Result<usize>> {
        self.when_open(watch, |session, watch| session.read(into, how, watch))
    }

    /// Sends as much as there is room for: into the stream, or to an `offset` that the peer mapped.
    /// Gives 0 if nothing is mapped there.
    #[inline]
    pub fn write(
        &self,
        from: &[u8],
        offset: Option<u64>,
        watch: &mut Watch<'_>,
    ) -> Poll<Result<usize>> {
        self.when_open(watch, |session, watch| session.write(from, offset, watch))
    }

    /// What it is ready for. If that is nothing of `interest`, `watch` ends at the next change.
    pub fn readiness(&self, interest: Readiness, watch: &mut Watch<'_>) -> Readiness {
        match self.when_open(watch, |it, watch| Poll::Ready(Ok(it.readiness(interest, watch)))) {
            Poll::Ready(readiness) => readiness.unwrap_or(Readiness::all().reported(interest)),
            Poll::Pending => Readiness::empty(),
        }
    }

    /// Ends one direction or both.
    pub fn shutdown(&self, how: Shutdown) -> Result<()> {
        self.if_open(|session| session.shutdown(how))
    }

    /// Finishes when the peer has all that was sent, or never will.
    pub fn settle(&self, watch: &mut Watch<'_>) -> Poll<Result<()>> {
        self.when_open(watch, |session, watch| session.settle(watch).map(Ok))
    }

    /// Why it failed, if it has. A peer that goes away is no failure.
    pub fn fault(&self) -> Option<Error> {
        match &*lock(&self.shared.phase) {
            Phase::Open(session) => session.fault().cloned(),
            Phase::Failed(error) => Some(error.clone()),
            _ => None,
        }
    }

    /// The sizes that it got.
    pub fn settings(&self) -> Result<Settings> {
        self.if_open(|session| session.queues.settings)
    }

    /// Where to register a buffer for [`map`](Self::map).
    pub fn domain(&self) -> Result<ProtectionDomain> {
        self.if_open(|session| session.queues.queue_pair.domain().clone())
    }

    /// Lets the peer write `region`, of less than 4 GiB, at `offset`. With none, only keeps it.
    pub fn map(&self, region: MemoryRegion, offset: Option<u64>) -> Result<()> {
        self.if_open(|session| session.map(region, offset))?
    }

    /// Undoes [`map`](Self::map).
    pub fn unmap(&self, address: u64, length: u64) -> Result<()> {
        self.if_open(|session| session.unmap(address, length))?
    }

    /// The channel that a task must watch, and whom to wake when it fires.
    pub fn channel(&self) -> Result<(CompletionChannel, Arc<Waiters>)> {
        let channel = self.if_open(|session| session.queues.completions.channel().clone())?;
        Ok((channel, self.shared.waiters.clone()))
    }

    /// Whether this is a forked child's copy, which can only be dropped.
    pub fn is_inherited(&self) -> bool {
        self.line.is_inherited()
    }

    #[inline]
    fn when_open<T>(
        &self,
        watch: &mut Watch<'_>,
        action: impl FnOnce(&mut Session, &mut Watch<'_>) -> Poll<Result<T>>,
    ) -> Poll<Result<T>> {
        if self.is_inherited() {
            return Poll::Ready(Err(failure!(EBADF, "the socket belongs to the parent process")));
        }
        match &mut *lock(&self.shared.phase) {
            Phase::Open(session) => action(session, watch),
            Phase::Failed(error) => Poll::Ready(Err(error.clone())),
            Phase::Resolving(..) | Phase::Greeting(..) => {
                watch.join(&self.shared.waiters);
                Poll::Pending
            }
        }
    }

    fn if_open<T>(&self, action: impl FnOnce(&mut Session) -> T) -> Result<T> {
        match self.when_open(&mut Watch::default(), |it, _| Poll::Ready(Ok(action(it)))) {
            Poll::Ready(Ok(value)) => Ok(value),
            Poll::Ready(Err(error)) => Err(failure!(ENOTCONN, "it is not connected: {error}")),
            Poll::Pending => Err(failure!(ENOTCONN, "the socket is still connecting")),
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        if self.shutdown(Shutdown::Both).is_ok() {
            let awaited = "the peer to take the last bytes";
            if let Err(error) = block_on(Some(LINGER), awaited, |watch| self.settle(watch)) {
                tracing::warn!("closing a stream: {error}");
            }
            // It has ended already if this fails.
            let _ = self.id().disconnect();
        }
        self.shared.waiters.wake_all();
    }
}

impl Shared {
    /// Accepts a request. A failure is the caller's to reject.
    pub fn answer(id: &Id, request: &PeerOffer, settings: Settings) -> Result<Arc<Self>> {
        let peer = Hello::parse(request.private_data())?;
        let queues = Queues::new(id, settings)?;
        id.accept(&offer(&queues.hello().emit()))?;
        Ok(Self::new(id.clone(), Phase::Greeting(queues, Some(peer))))
    }

    /// Takes the next step. Fails if the handshake has, and else says whether that is over.
    pub fn advance(&self, event: Event) -> Result<bool> {
        let mut phase = lock(&self.phase);
        let before = mem::replace(&mut *phase, Phase::Failed(vanished()));
        *phase = self.next_phase(before, event).unwrap_or_else(Phase::Failed);
        let outcome = match &*phase {
            Phase::Open(_) => Ok(true),
            Phase::Failed(error) => Err(error.clone()),
            _ => return Ok(false),
        };
        self.waiters.wake_all();
        outcome
    }

    fn new(id: Id, phase: Phase) -> Arc<Self> {
        Arc::new(Self { id, phase: Mutex::new(phase), waiters: Arc::default() })
    }

    fn next_phase(&self, phase: Phase, event: Event) -> Result<Phase> {
        let id = &self.id;
        Ok(match (phase, event.into_result()) {
            (Phase::Open(mut session), kind @ (Ok(EventKind::Disconnected) | Err(_))) => {
                let _ = id.disconnect();
                session.handle_end(kind.map_or_else(Error::from, |_| vanished()));
                Phase::Open(session)
            }
            (Phase::Failed(error), _) => Phase::Failed(error),
            (_, Err(error)) => return Err(error.into()),
            (_, Ok(EventKind::Disconnected)) => return Err(vanished()),
            (phase @ Phase::Resolving(_, path), Ok(EventKind::AddressResolved)) => {
                path.map_or_else(|| id.resolve_route(RESOLUTION), |path| id.set_path(&path))?;
                phase
            }
            (Phase::Resolving(settings, _), Ok(EventKind::RouteResolved)) => {
                let queues = Queues::new(id, settings)?;
                id.connect(&offer(&queues.hello().emit()))?;
                Phase::Greeting(queues, None)
            }
            (Phase::Greeting(queues, peer), Ok(EventKind::Established(reply))) => {
                let peer = peer.map_or_else(|| Hello::parse(reply.private_data()), Ok);
                let peer = peer.inspect_err(|_| drop(id.disconnect()))?;
                tracing::debug!("a stream is open, on queue pair {}", queues.queue_pair.number());
                Phase::Open(Session::new(queues, peer, self.waiters.clone()))
            }
            (phase, Ok(_)) => phase,
        })
    }
}

impl Handler for Shared {
    fn handle_event(self: Arc<Self>, event: Event, _: &mut Registry) {
        if let Err(error) = self.advance(event) {
            tracing::info!("a socket cannot connect: {error}");
        }
    }
}

/// The protocol has no READs.
fn offer(hello: &[u8]) -> Offer<'_> {
    Offer::new().private_data(hello).responder_resources(0).initiator_depth(0)
}
