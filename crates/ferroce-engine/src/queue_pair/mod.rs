//! Queue pairs: the transport's state machine under a lock, joined to its link and its queues.

mod checked;
mod creation;
mod migration;
mod modification;
mod posting;
mod receiving;
mod session;
mod tap;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use ferroce_types::{Instant, QpAttributes, QpCapacity, QpState, QpType, Result};

pub use self::creation::QueuePairSetup;
pub use self::posting::{ReceiveBatch, SendBatch};
pub(crate) use self::session::Staged;
use self::session::{Session, State};
use crate::lifetime::Lifetime;
use crate::{
    AddressHandle, BriefLock, CompletionChannel, CompletionQueue, Context, Engine, EventSource,
    Invitation, Link, Platform, Poller, ProtectionDomain, SharedQueue, XrcDomain,
};

/// A request for the send queue.
pub type SendRequest<'a, P> = ferroce_transport::SendRequest<'a, Arc<AddressHandle<P>>>;

/// A send queue and a receive queue, with a number that is unique on the host.
pub struct QueuePair<P: Platform> {
    engine: Arc<Engine<P>>,
    number: u32,
    qp_type: QpType,
    is_checked: bool,
    /// How many times it is open. Only an XRC target can be opened more than once.
    opens: AtomicU32,
    state: BriefLock<State<P>>,
    send_completions: Option<Arc<CompletionQueue<P>>>,
    receive_completions: Option<Arc<CompletionQueue<P>>>,
    shared_queue: Option<Arc<SharedQueue<P>>>,
    xrc_domain: Option<Arc<XrcDomain<P>>>,
    domain: Option<Arc<ProtectionDomain<P>>>,
    context: Arc<Context<P>>,
    capacity: QpCapacity,
    source: Arc<EventSource>,
    /// Counts its multicast groups.
    pub(crate) lifetime: Lifetime,
}

impl<P: Platform> QueuePair<P> {
    /// Its number.
    #[inline]
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Its transport service.
    #[inline]
    pub fn qp_type(&self) -> QpType {
        self.qp_type
    }

    /// The sizes of its queues, which may be more than was asked for.
    pub fn capacity(&self) -> QpCapacity {
        self.capacity
    }

    /// The context that it is on.
    pub fn context(&self) -> &Arc<Context<P>> {
        &self.context
    }

    /// The protection domain that it is in. An XRC target has none.
    pub fn domain(&self) -> Option<&Arc<ProtectionDomain<P>>> {
        self.domain.as_ref()
    }

    /// Whether its receives come from a shared queue.
    pub fn shares_receives(&self) -> bool {
        self.shared_queue.is_some() || self.xrc_domain.is_some()
    }

    /// What its asynchronous events name.
    pub fn source(&self) -> &Arc<EventSource> {
        &self.source
    }

    /// Its attributes as they are now.
    pub fn query(&self) -> Result<QpAttributes> {
        self.engine.check_process()?;
        Ok(QpAttributes { capacity: self.capacity, ..self.state.lock().transport.query() })
    }

    /// Its state. In a forked child that is the error state.
    pub fn state(&self) -> QpState {
        self.engine.check_process().map_or(QpState::Error, |()| self.state.lock().transport.state())
    }

    /// Whether it has not been destroyed.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.opens.load(Ordering::Acquire) > 0
    }

    /// The one thread that polls its completion queues, if there is just one.
    #[inline]
    pub(crate) fn poller(&self) -> Poller {
        let of = |queue: &Option<Arc<CompletionQueue<P>>>| {
            queue.as_ref().map_or(Poller::ANY, |it| it.poller())
        };
        match (of(&self.send_completions), of(&self.receive_completions)) {
            (Poller::ANY, poller) | (poller, Poller::ANY) => poller,
            (sends, receives) if sends == receives => sends,
            _ => Poller::ANY,
        }
    }

    /// Moves it to the error state.
    pub(crate) fn fail(&self) {
        let Session { state, surroundings } = &mut self.settled_session();
        state.transport.fail(surroundings);
    }

    /// Sends what is waiting.
    pub(crate) fn resume(&self) {
        drop(self.session());
    }

    /// Waits for any access under `key` to end, and takes back what was lent under it.
    pub(crate) fn forget_key(&self, key: u32) {
        let mut state = self.state.lock();
        state.transport.forget_key();
        state.link.iter_mut().for_each(|link| link.revoke(Some(key)));
    }

    /// Completes the requests that its local peer has carried out.
    #[inline(always)]
    pub(crate) fn settle(&self) {
        self.session().settle(false);
    }

    pub(crate) fn with_link(&self, peer: u32, use_it: impl FnOnce(&mut P::Link)) {
        let State { transport, link, .. } = &mut *self.state.lock();
        link.as_mut().filter(|_| transport.destination_qp() == peer).map(use_it);
    }

    /// Calls `arm` with its invitation, if its peer's next message is sure to complete on `queue`.
    pub(crate) fn with_invitation(
        &self,
        queue: &CompletionQueue<P>,
        channel: &CompletionChannel<P>,
        arm: impl FnOnce(Option<&Arc<dyn Invitation>>),
    ) {
        /// A descriptor is not worth passing for a connection that ends after a message or two.
        const INVITE_AT: u8 = 3;
        let State { transport, link, invitation: (invitation, wanted), tap, .. } =
            &mut *self.state.lock();
        let is_sure = transport.is_sure_to_receive()
            && tap.is_none()
            && self.receive_completions.as_ref().is_some_and(|own| std::ptr::eq(&**own, queue));
        if let Some(link) = link.as_ref().filter(|link| is_sure && link.is_local()) {
            *wanted = wanted.saturating_add(1);
            if *wanted == INVITE_AT {
                let (peer, signal) = (transport.destination_qp(), channel.events().share());
                *invitation = P::invite(link, peer, self.number, signal);
                invitation.iter().for_each(|it| channel.add_invitation(it));
            }
        }
        arm(invitation.as_ref().filter(|_| is_sure));
    }

    /// Waits for any delivery to an XRC shared queue to end, and lets go of its receive.
    pub(crate) fn forget_shared_queue(&self, number: u32) {
        if self.xrc_domain.is_some() {
            self.state.lock().transport.forget_shared_queue(number);
        }
    }

    pub(crate) fn handle_bounce(&self) {
        let Session { state, surroundings } = &mut self.settled_session();
        state.transport.handle_bounce(surroundings);
    }

    /// Handles the passing of a deadline that it scheduled.
    pub(crate) fn handle_timer(&self, scheduled: Instant) {
        let mut session = self.settled_session();
        let Session { state, surroundings, .. } = &mut session;
        if state.scheduled.take_if(|own| *own == scheduled).is_some() {
            state.transport.handle_timer(surroundings);
            if let Some(peer) = state.destination.filter(|_| state.transport.is_unanswered()) {
                self.engine.ask_after(&peer.flow, self.number, state.transport.destination_qp());
            }
            session.settle_migration();
        }
    }

    /// Handles the word of the process at `address` that it has destroyed the queue pair `peer`.
    pub(crate) fn handle_peer_gone(&self, address: std::net::IpAddr, peer: u32) {
        let Session { state, surroundings, .. } = &mut self.settled_session();
        let is_there = state.destination.is_some_and(|it| it.flow.destination == address);
        if is_there && state.transport.destination_qp() == peer {
            state.transport.give_up(surroundings);
        }
    }

    /// Lets go of a local peer that has ended, so that requests time out as on a real network.
    pub(crate) fn check_link(&self) {
        let mut session = self.settled_session();
        if session.state.link.as_ref().is_some_and(Link::is_dead) {
            session.set_link(None);
        }
    }
}
