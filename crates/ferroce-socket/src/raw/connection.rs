//! A stream, from the first step of its handshake to its close.

use std::mem;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;

use ferroce::cm::{Event, EventKind, Id, Offer, PathRecord, PeerOffer};
use ferroce::verbs::{CompletionChannel, MemoryRegion, ProtectionDomain};

use super::port::ip_address;
use super::queues::Queues;
use super::service::{Enrolment, Handler, Line, Registry, Source};
use super::session::{Session, vanished};
use super::{Error, Port, Readiness, Reading, Result, Settings, Waiters, Watch, failure, lock};
use crate::protocol::Hello;

/// A close that waits goes on in the background once the peer has taken nothing for this long.
const PATIENCE: Duration = Duration::from_secs(2);
const RESOLUTION: Duration = Duration::from_secs(10);

/// One end of a stream. Dropping it closes both directions, and does not wait: the service thread
/// keeps the connection until the peer has all that was written.
pub struct Connection {
    // First, so that the service thread lets go before the rest is freed.
    enrolment: Option<Enrolment>,
    shared: Arc<Shared>,
    line: Arc<Line>,
}

/// The part that the service thread has too.
pub(super) struct Shared {
    pub id: Id,
    phase: Mutex<Phase>,
    waiters: Arc<Waiters>,
    ends_at_exit: AtomicBool,
    /// What keeps a dropped connection with the service thread.
    remains: Mutex<Option<Box<dyn Send>>>,
}

/// The completions of a connection that was dropped with bytes on their way.
struct Orphan {
    shared: Arc<Shared>,
    channel: CompletionChannel,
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
        Ok(Self { enrolment: Some(enrolment), shared, line: port.line.clone() })
    }

    pub(super) fn adopt(shared: Arc<Shared>, line: &Arc<Line>) -> Self {
        Self { enrolment: Some(line.adopt(&shared.id)), shared, line: line.clone() }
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

    /// A count that grows with each arrival. `watch` ends at the next change.
    pub fn arrivals(&self, watch: &mut Watch<'_>) -> u64 {
        match self.when_open(watch, |it, watch| Poll::Ready(Ok(it.arrivals(watch)))) {
            Poll::Ready(count) => count.unwrap_or(1),
            Poll::Pending => 0,
        }
    }

    /// Ends one direction or both.
    pub fn shutdown(&self, how: Shutdown) -> Result<()> {
        self.if_open(|session| session.shutdown(how))
    }

    /// Ends both directions, and gives the program's mapped buffers back.
    pub fn close(&self) -> Result<()> {
        self.if_open(Session::close)
    }

    /// Ends the connection at once. What is on its way may be lost, and the peer reads an error.
    pub fn abort(&self) {
        if self.if_open(Session::abort).is_ok() {
            self.shared.disconnect();
        }
    }

    /// Whether an exit ends the stream cleanly, as with TCP. Otherwise the peer reads an error after
    /// the last byte.
    pub fn set_ends_at_exit(&self, ends: bool) {
        self.shared.ends_at_exit.store(ends, Relaxed);
    }

    /// Finishes when the peer has all that was sent. Fails if some of it may never arrive, unless
    /// the peer has closed.
    pub fn settle(&self, watch: &mut Watch<'_>) -> Poll<Result<()>> {
        self.when_open(watch, Session::settle)
    }

    /// How much longer to wait for [`settle`](Self::settle): `None` if the peer has taken nothing
    /// since the last call. `owed` starts at its largest value, and is kept between calls.
    pub fn patience(&self, owed: &mut u32) -> Option<Duration> {
        let now = self.if_open(|session| session.owed()).ok()?;
        (now < mem::replace(owed, now)).then_some(PATIENCE)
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
        self.shared.when_open(watch, action)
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
        let is_open = self.close().is_ok();
        self.shared.waiters.wake_all();
        if !is_open {
            return;
        }
        if self.settle(&mut Watch::default()).is_ready() {
            return self.shared.disconnect();
        }
        let watched = self.channel().and_then(|(channel, _)| {
            self.line.watch(Arc::new(Orphan { shared: self.shared.clone(), channel }))
        });
        // Without a watch, it stays until the peer ends it.
        let remains = (watched.ok(), self.enrolment.take(), self.line.clone());
        *lock(&self.shared.remains) = Some(Box::new(remains));
        drop(self.shared.reap());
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
        let (waiters, ends_at_exit, remains) = Default::default();
        Arc::new(Self { id, phase: Mutex::new(phase), waiters, ends_at_exit, remains })
    }

    #[inline]
    fn when_open<T>(
        &self,
        watch: &mut Watch<'_>,
        action: impl FnOnce(&mut Session, &mut Watch<'_>) -> Poll<Result<T>>,
    ) -> Poll<Result<T>> {
        match &mut *lock(&self.phase) {
            Phase::Open(session) => action(session, watch),
            Phase::Failed(error) => Poll::Ready(Err(error.clone())),
            Phase::Resolving(..) | Phase::Greeting(..) => {
                watch.join(&self.waiters);
                Poll::Pending
            }
        }
    }

    fn disconnect(&self) {
        // It has ended already if this fails.
        let _ = self.id.disconnect();
    }

    /// Ends a dropped connection if it has settled, and else arms its channel.
    fn reap(&self) -> Option<Box<dyn Send>> {
        let Poll::Ready(outcome) = self.when_open(&mut Watch::task(Waker::noop()), Session::settle)
        else {
            return None;
        };
        let remains = lock(&self.remains).take()?;
        if let Err(error) = outcome {
            tracing::warn!("the last bytes of a closed stream may be lost: {error}");
        }
        self.disconnect();
        Some(remains)
    }

    fn next_phase(&self, phase: Phase, event: Event) -> Result<Phase> {
        let id = &self.id;
        Ok(match (phase, event.into_result()) {
            (Phase::Open(mut session), kind @ (Ok(EventKind::Disconnected) | Err(_))) => {
                self.disconnect();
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
    fn handle_event(self: Arc<Self>, event: Event, registry: &mut Registry) {
        if let Err(error) = self.advance(event) {
            tracing::info!("a socket cannot connect: {error}");
        }
        let is_dropped = lock(&self.remains).is_some();
        if is_dropped && let Some(remains) = self.reap() {
            registry.retire(remains);
        }
    }

    fn leave(&self) -> u32 {
        let Phase::Open(session) = &mut *lock(&self.phase) else { return 0 };
        session.leave(self.ends_at_exit.load(Relaxed));
        session.owed()
    }
}

impl AsFd for Orphan {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl Source for Orphan {
    fn handle_input(&self, registry: &mut Registry) {
        if let Some(remains) = self.shared.reap() {
            registry.retire(remains);
        }
    }
}

/// The protocol has no READs.
fn offer(hello: &[u8]) -> Offer<'_> {
    Offer::new().private_data(hello).responder_resources(0).initiator_depth(0)
}
