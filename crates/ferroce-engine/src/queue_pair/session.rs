//! One hold of a queue pair's lock. When it ends, whatever is due is sent and scheduled.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use ferroce_transport::{Discard, Environment, KeyTable, Path, Receive};
use ferroce_types::{AsyncEventKind, Completion, CompletionStatus, Instant, QpState};
use ferroce_wire::Header;

use super::QueuePair;
use super::migration::Alternate;
use super::tap::Tap;
use crate::address::{Destination, Reach};
use crate::{AddressHandle, BriefGuard, CompletionQueue, Invitation, Link, Platform, Poller};

pub(super) type Transport<P> =
    ferroce_transport::QueuePair<<P as Platform>::Memory, Arc<AddressHandle<P>>>;

pub(super) struct State<P: Platform> {
    pub(super) transport: Transport<P>,
    pub(super) link: Option<P::Link>,
    pub(super) destination: Option<Destination>,
    pub(super) alternate: Option<Box<Alternate<P>>>,
    /// The deadline that the engine's timers hold for it.
    pub(super) scheduled: Option<Instant>,
    /// What lets its peer wake the program, and how often it was wanted on this link.
    pub(super) invitation: (Option<Arc<dyn Invitation>>, u8),
    /// The thread that polled its send completions when the link was last told.
    pub(super) followed: Poller,
    pub(super) tap: Option<Box<Tap>>,
}

pub(super) struct Session<'a, P: Platform> {
    pub(super) state: BriefGuard<'a, State<P>>,
    pub(super) surroundings: Surroundings<'a, P>,
}

/// What the transport sees of the engine.
pub(super) struct Surroundings<'a, P: Platform> {
    pub(super) qp: &'a QueuePair<P>,
    now: Option<Instant>,
    pub(super) staged: Option<&'a mut Staged>,
    /// Completions that come last. The memory of a failed request must first be taken back from the
    /// link. Those of an XRC target, which has no one queue, wait here for their acknowledgement.
    /// [`Session::finish`] takes them.
    late: ManuallyDrop<Option<Box<Late<P>>>>,
}

/// Completions of receives, each with whether it is solicited. They reach their queue after the
/// acknowledgement has gone out, since a program may end as soon as it sees one.
pub(crate) type Staged = Vec<(Completion, bool)>;

struct Late<P: Platform>(Vec<(Arc<CompletionQueue<P>>, Completion, bool)>);

impl<P: Platform> QueuePair<P> {
    #[inline(always)]
    pub(super) fn session(&self) -> Session<'_, P> {
        let surroundings =
            Surroundings { qp: self, now: None, staged: None, late: ManuallyDrop::new(None) };
        Session { state: self.state.lock(), surroundings }
    }

    /// For work that may flush requests: those that a local peer has carried out succeed first.
    pub(super) fn settled_session(&self) -> Session<'_, P> {
        let mut session = self.session();
        session.settle_thoroughly();
        session
    }
}

impl<P: Platform> Session<'_, P> {
    /// Changes the link. With none, everything sent is lost, and the timers notice.
    pub(super) fn set_link(&mut self, link: Option<P::Link>) {
        let link = link.filter(|link| !link.is_dead());
        let impaired = self.state.tap.as_ref().is_some_and(|tap| tap.is_lossy());
        let engine = &self.surroundings.qp.engine;
        let path = match (&link, self.state.destination) {
            (Some(_), Some(Destination { flow, reach: Reach::OtherHost })) => {
                Some(engine.path_to(&flow, self.state.transport.destination_qp()))
            }
            (Some(_), _) if !impaired => None,
            _ => Some(Path::private()),
        };
        // The one that it has knows what is still on the way.
        if !link.as_ref().zip(self.state.link.as_ref()).is_some_and(|(a, b)| a.leads_to_same(b)) {
            self.replace_link(link);
        }
        self.state.transport.set_path(&mut self.surroundings, path);
        engine.schedule_turns();
    }

    pub(super) fn replace_link(&mut self, mut link: Option<P::Link>) {
        self.dismiss_invitation();
        self.state.invitation = (None, 0);
        link.iter_mut()
            .filter(|_| self.state.tap.is_some())
            .for_each(Link::ask_for_acknowledgements);
        (self.state.link, self.state.followed) = (link, Poller::ANY);
    }

    /// For when the peer's next message may complete nothing. If it has rung already, the queue fires.
    pub(super) fn dismiss_invitation(&mut self) {
        self.complete_receives();
        let queue = &self.surroundings.qp.receive_completions;
        if let (Some(queue), (Some(invitation), _)) = (queue, &self.state.invitation) {
            queue.dismiss(invitation);
        }
    }

    /// Sends what is waiting.
    #[inline(always)]
    pub(super) fn transmit(&mut self) {
        if self.state.tap.is_some() {
            self.transmit_tapped();
        } else if self.state.transport.has_output() {
            self.transmit_output();
        }
    }

    #[inline(never)]
    fn transmit_output(&mut self) {
        let (State { transport, link, .. }, qp) = (&mut *self.state, self.surroundings.qp);
        match link {
            // What a bug has left half changed must not reach the peer.
            _ if std::thread::panicking() => {}
            Some(link) => {
                link.follow(qp.poller());
                transport.transmit(&mut self.surroundings, &mut link.open(qp.number));
            }
            None => self.transmit_nowhere(),
        }
    }

    #[cold]
    fn transmit_nowhere(&mut self) {
        self.state.transport.transmit(&mut self.surroundings, &mut Discard);
    }

    /// Completes the requests that a local peer has carried out. Returns whether it heard of any.
    #[inline(always)]
    pub(super) fn settle(&mut self, thoroughly: bool) -> bool {
        let State { transport, link, .. } = &mut *self.state;
        let end = link.as_mut().filter(|it| it.is_unsettled()).and_then(|it| it.settle(thoroughly));
        end.map(|end| transport.handle_accepted(&mut self.surroundings, end)).is_some()
    }

    #[inline(never)]
    pub(super) fn settle_promptly(&mut self) {
        self.settle(false);
    }

    #[inline(never)]
    pub(super) fn settle_thoroughly(&mut self) -> bool {
        self.settle(true)
    }

    /// Tells the link that the queue pair has stopped.
    #[cold]
    pub(super) fn withdraw(&mut self, peer: u32) {
        let State { transport, link, tap, .. } = &mut *self.state;
        if let Some(tap) = tap {
            tap.stop(link.as_mut(), self.surroundings.qp.number);
        }
        self.surroundings.qp.engine.schedule_turns();
        let abandoned = transport.take_abandoned_responses();
        if let Some(link) = link {
            link.revoke(None);
            if abandoned {
                link.bounce(peer);
            }
        }
    }

    #[inline(always)]
    pub(super) fn complete_receives(&mut self) {
        let qp = self.surroundings.qp;
        if let Some(staged) = self.surroundings.staged.as_mut().filter(|it| !it.is_empty()) {
            qp.receive_completions.iter().for_each(|queue| queue.push_receives(qp.number, staged));
            staged.clear();
        }
    }

    /// Sends and schedules whatever is due.
    #[inline(never)]
    pub(super) fn finish(&mut self) {
        self.transmit();
        self.complete_receives();
        while self.state.transport.is_stalled()
            && let Some(link) = self.state.link.as_ref().filter(|link| link.is_unsettled())
        {
            link.await_all();
            if !self.settle_thoroughly() {
                break;
            }
            self.transmit();
        }
        if self.state.transport.state() == QpState::Error {
            self.withdraw(self.state.transport.destination_qp());
        }
        for (queue, completion, solicited) in
            self.surroundings.late.take().into_iter().flat_map(|it| it.0)
        {
            queue.push(&completion, solicited);
        }
        if let Some(deadline) = self.state.transport.deadline()
            && self.state.scheduled.is_none_or(|scheduled| deadline < scheduled)
        {
            self.state.scheduled = Some(deadline);
            let qp = self.surroundings.qp;
            qp.engine.schedule_queue_pair(qp.number, deadline);
        }
    }
}

impl<P: Platform> Drop for Session<'_, P> {
    #[inline(always)]
    fn drop(&mut self) {
        let State { transport, tap, .. } = &*self.state;
        if transport.state() != QpState::ReadyToSend
            || transport.has_output()
            || transport.deadline().is_some()
            || tap.is_some()
            || self.surroundings.late.is_some()
        {
            self.finish();
        }
    }
}

impl<P: Platform> Surroundings<'_, P> {
    #[cold]
    fn complete_late(
        &mut self,
        queue: &Arc<CompletionQueue<P>>,
        completion: Completion,
        solicited: bool,
    ) {
        let late = self.late.get_or_insert_with(|| Box::new(Late(Vec::new())));
        late.0.push((Arc::clone(queue), completion, solicited));
    }

    #[inline(never)]
    fn complete_unstaged(&mut self, completion: Completion, solicited: bool, shared_queue: u32) {
        let shared = self.qp.xrc_domain.as_ref().and_then(|domain| domain.queue(shared_queue));
        let xrc = shared.as_ref().and_then(|queue| queue.xrc.as_ref());
        if let Some(queue) =
            xrc.map(|xrc| &xrc.completions).or(self.qp.receive_completions.as_ref())
        {
            self.complete_late(queue, completion, solicited);
        }
    }
}

impl<P: Platform> Environment for Surroundings<'_, P> {
    type Memory = P::Memory;
    type Address = Arc<AddressHandle<P>>;

    #[inline]
    fn now(&mut self) -> Instant {
        *self.now.get_or_insert_with(|| self.qp.engine.platform().now())
    }

    #[inline]
    fn keys(&self) -> &KeyTable<P::Memory> {
        &self.qp.engine.keys
    }

    #[inline(always)]
    fn complete_send(&mut self, completion: Completion) {
        match &self.qp.send_completions {
            Some(queue) if completion.status == CompletionStatus::Success => {
                queue.push(&completion, false);
            }
            Some(queue) => self.complete_late(queue, completion, false),
            None => {}
        }
    }

    #[inline(always)]
    fn complete_receive(&mut self, completion: Completion, solicited: bool, shared_queue: u32) {
        let is_plain =
            completion.status == CompletionStatus::Success && self.qp.xrc_domain.is_none();
        match self.staged.as_mut().filter(|_| is_plain) {
            Some(staged) => staged.push((completion, solicited)),
            None => self.complete_unstaged(completion, solicited, shared_queue),
        }
    }

    #[inline]
    fn take_shared_receive(&mut self, shared_queue: u32, into: &mut Receive) -> bool {
        match (&self.qp.shared_queue, &self.qp.xrc_domain) {
            (Some(queue), _) => queue.take(into),
            (None, Some(domain)) => {
                domain.queue(shared_queue).is_some_and(|queue| queue.take(into))
            }
            (None, None) => false,
        }
    }

    fn shared_queue_domain(&mut self, shared_queue: u32) -> Option<u32> {
        Some(self.qp.xrc_domain.as_ref()?.queue(shared_queue)?.domain().handle())
    }

    fn raise(&mut self, event: AsyncEventKind) {
        self.qp.context.raise(event, Some(&self.qp.source));
    }

    fn send_datagram(&mut self, address: &Self::Address, header: &Header, payload: &[u8]) -> bool {
        address.send(header, payload)
    }
}
