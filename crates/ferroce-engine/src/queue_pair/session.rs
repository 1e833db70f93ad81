//! One hold of a queue pair's lock. When it ends, whatever is due is sent and scheduled.

use std::sync::Arc;

use ferroce_transport::{Congestion, Discard, Environment, KeyTable, Outlet, Receive};
use ferroce_types::{AsyncEventKind, Completion, Instant, QpState};
use ferroce_wire::Header;

use super::QueuePair;
use super::migration::Alternate;
use super::probe::Probe;
use crate::address::{Destination, Reach};
use crate::{AddressHandle, BriefGuard, Link, Platform};

pub(super) struct State<P: Platform> {
    pub(super) transport: ferroce_transport::QueuePair<P::Memory, Arc<AddressHandle<P>>>,
    pub(super) link: Option<P::Link>,
    pub(super) destination: Option<Destination>,
    pub(super) alternate: Option<Box<Alternate<P>>>,
    /// The deadline that the engine's timers hold for it.
    pub(super) scheduled: Option<Instant>,
    /// Whether the program has posted a send request since the last message came.
    pub(super) has_posted: bool,
    pub(super) probe: Option<Box<Probe>>,
}

pub(super) struct Session<'a, P: Platform> {
    pub(super) state: BriefGuard<'a, State<P>>,
    pub(super) surroundings: Surroundings<'a, P>,
    /// Whether the program is likely to answer the messages just received.
    pub(super) expects_answer: bool,
}

/// What the transport sees of the engine.
pub(super) struct Surroundings<'a, P: Platform> {
    pub(super) qp: &'a QueuePair<P>,
    now: Option<Instant>,
    pub(super) staged: Option<&'a mut Staged>,
}

/// Completions that reach their queues when the session ends: under one hold of each queue's lock,
/// and after the acknowledgement has gone out, since a program may end as soon as it sees one.
#[derive(Debug, Default)]
pub(crate) struct Staged {
    sends: Vec<(Completion, bool)>,
    pub(super) receives: Vec<(Completion, bool)>,
}

impl<P: Platform> QueuePair<P> {
    #[inline]
    pub(super) fn session(&self) -> Session<'_, P> {
        let surroundings = Surroundings { qp: self, now: None, staged: None };
        Session { state: self.state.lock(), surroundings, expects_answer: false }
    }

    /// For work that may fail requests: their memory is taken back from the link before their
    /// completions say that it is free.
    #[inline]
    pub(super) fn staged_session<'a>(&'a self, staged: &'a mut Staged) -> Session<'a, P> {
        let mut session = self.session();
        session.surroundings.staged = Some(staged);
        session
    }
}

impl<P: Platform> Session<'_, P> {
    /// Changes the link. With none, everything sent is lost, and the timers notice.
    pub(super) fn set_link(&mut self, link: Option<P::Link>) {
        let mut link = link.filter(|link| !link.is_dead());
        if let (Some(link), Some(earlier)) = (&mut link, &self.state.link) {
            link.succeed(earlier);
        }
        let impaired = self.state.probe.as_ref().is_some_and(|probe| probe.is_lossy());
        let path = match (&link, self.state.destination) {
            (Some(_), Some(Destination { flow, reach }))
                if reach == Reach::OtherHost || impaired =>
            {
                Some(self.surroundings.qp.engine.path_to(flow.destination))
            }
            (Some(_), _) => None,
            (None, _) => Some(Arc::new(Congestion::new(0))),
        };
        self.state.link = link;
        self.state.transport.set_path(&mut self.surroundings, path);
    }

    /// Sends what is waiting.
    #[inline]
    pub(super) fn transmit(&mut self) {
        if self.state.probe.is_some() {
            return self.transmit_probed();
        }
        let State { transport, link, .. } = &mut *self.state;
        if transport.has_output() {
            match link {
                Some(link) => {
                    link.follow(self.surroundings.qp.poller());
                    let mut outlet = link.open(self.surroundings.qp.number);
                    if self.expects_answer {
                        outlet.expect_answer();
                    }
                    transport.transmit(&mut self.surroundings, &mut outlet);
                }
                None => transport.transmit(&mut self.surroundings, &mut Discard),
            }
        }
    }

    /// Tells the link that the queue pair has stopped.
    #[cold]
    pub(super) fn withdraw(&mut self, peer: u32) {
        let State { transport, link, probe, .. } = &mut *self.state;
        if let Some(probe) = probe {
            probe.stop(link.as_ref(), self.surroundings.qp.number);
        }
        let abandoned = transport.take_abandoned_replies();
        if let Some(link) = link {
            link.revoke(self.surroundings.qp.number, None);
            if abandoned {
                link.bounce(peer);
            }
        }
    }
}

impl<P: Platform> Drop for Session<'_, P> {
    #[inline]
    fn drop(&mut self) {
        self.transmit();
        if self.state.transport.state() == QpState::Error {
            self.withdraw(self.state.transport.destination_qp());
        }
        let qp = self.surroundings.qp;
        if let Some(Staged { sends, receives }) = &mut self.surroundings.staged {
            for (staged, queue) in
                [(sends, &qp.send_completions), (receives, &qp.receive_completions)]
            {
                if let Some(queue) = queue.as_ref().filter(|_| !staged.is_empty()) {
                    queue.push(staged.drain(..));
                }
            }
        }
        if let Some(deadline) = self.state.transport.deadline()
            && self.state.scheduled.is_none_or(|scheduled| deadline < scheduled)
        {
            self.state.scheduled = Some(deadline);
            qp.engine.schedule_queue_pair(qp.number, deadline);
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
        match (&mut self.staged, &self.qp.send_completions) {
            (Some(staged), _) => staged.sends.push((completion, false)),
            (None, Some(queue)) => queue.push([(completion, false)]),
            (None, None) => {}
        }
    }

    #[inline(always)]
    fn complete_receive(&mut self, completion: Completion, solicited: bool, shared_queue: u32) {
        match (&self.qp.receive_completions, &mut self.staged, &self.qp.xrc_domain) {
            (Some(_), Some(staged), _) => staged.receives.push((completion, solicited)),
            (Some(queue), None, _) => queue.push([(completion, solicited)]),
            (None, _, domain) => {
                let queue = domain.as_ref().and_then(|domain| domain.queue(shared_queue));
                if let Some(xrc) = queue.as_ref().and_then(|queue| queue.xrc.as_ref()) {
                    xrc.completions.push([(completion, solicited)]);
                }
            }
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

    fn send_datagram(&mut self, address: &Self::Address, header: &Header, payload: &[u8]) {
        address.send(header, payload);
    }
}
