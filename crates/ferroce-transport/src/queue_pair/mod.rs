//! One queue pair: its attributes, its queues, and the requester and responder over them.

mod completer;
mod datagram;
mod inspection;
mod migration;
mod posting;
mod prediction;
mod requester;
mod responder;
mod responses;

use std::sync::Arc;

use ferroce_types::{
    AsyncEventKind, Completion, CompletionOpcode, CompletionStatus, Instant, MigrationState, Mtu,
    QpAttributes, QpCapacity, QpMask, QpState, QpType, Result,
};
use ferroce_wire::{Header, Operation, Psn, Service};

pub use self::datagram::Datagram;
pub use self::inspection::Traffic;
pub use self::prediction::Message;
use self::requester::Requester;
use self::responder::Responder;
use crate::key_cache::KeyCache;
use crate::send_queue::SendQueue;
use crate::{Environment, Ignored, Memory, Outlet, Path, Payload, ReceiveQueue, transition};

/// What is fixed when a queue pair is made.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// Its number.
    pub number: u32,
    /// Its transport service.
    pub qp_type: QpType,
    /// The protection domain whose keys it may use.
    pub domain: u32,
    /// The sizes of its queues.
    pub capacity: QpCapacity,
    /// Whether every send request gives a completion.
    pub signal_all: bool,
    /// Whether its receives come from a shared queue.
    pub shares_receives: bool,
    /// Whether the usual packet takes a short cut, which no caller can tell but by its speed.
    pub predicts: bool,
}

/// A queue pair's state machine. `M` is registered memory and `A` a datagram's address.
///
/// Feed it with `post_*`, `handle_*` and [`modify`](Self::modify). After any of those, call
/// [`transmit`](Self::transmit) if it [has output](Self::has_output), then look at its
/// [`deadline`](Self::deadline).
pub struct QueuePair<M, A> {
    setup: Setup,
    attributes: QpAttributes,
    pkey: u16,
    /// Whether the driver has an alternate path ready, and whether it must now change to it.
    has_alternate: bool,
    has_migrated: bool,
    keys: KeyCache<M>,
    sends: SendQueue<A>,
    receives: ReceiveQueue,
    requester: Requester,
    responder: Responder,
    traffic: Traffic,
}

impl<M: Memory, A: Clone> QueuePair<M, A> {
    /// A queue pair in the RESET state.
    pub fn new(setup: Setup) -> Self {
        let QpCapacity { receive_requests, receive_sges, .. } = setup.capacity;
        Self {
            setup: Setup { predicts: setup.predicts && setup.qp_type == QpType::Rc, ..setup },
            attributes: QpAttributes { capacity: setup.capacity, ..QpAttributes::default() },
            pkey: 0xffff,
            has_alternate: false,
            has_migrated: false,
            keys: KeyCache::new(setup.number),
            sends: SendQueue::default(),
            receives: ReceiveQueue::new(setup.domain, receive_requests, receive_sges),
            requester: Requester::default(),
            responder: Responder::default(),
            traffic: Traffic::default(),
        }
    }

    /// Its state.
    #[inline]
    pub fn state(&self) -> QpState {
        self.attributes.state
    }

    /// Its attributes as they are now.
    pub fn query(&self) -> QpAttributes {
        QpAttributes {
            current_state: self.state(),
            send_psn: Psn::new(self.requester.highest as u32).value(),
            receive_psn: self.responder.expected.value(),
            ..self.attributes
        }
    }

    /// The number of the peer's queue pair.
    #[inline]
    pub fn destination_qp(&self) -> u32 {
        self.attributes.destination_qp
    }

    /// Checks a modification without making it, and returns the state that it leads to.
    pub fn check_modify(&self, new: &QpAttributes, mask: QpMask) -> Result<QpState> {
        transition::check(self.setup.qp_type, self.state(), new, mask)
    }

    /// Changes its attributes, and perhaps its state.
    pub fn modify(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        new: &QpAttributes,
        mask: QpMask,
    ) -> Result<()> {
        let (from, to) = (self.state(), self.check_modify(new, mask)?);
        if to == QpState::SendQueueDrained && from != to {
            self.attributes.draining = true;
            self.attributes.notify_drained = false;
        }
        if mask.contains(QpMask::PATH_MIG_STATE) && new.migration == MigrationState::Migrated {
            self.migrate(environment);
        }
        transition::apply(&mut self.attributes, new, mask);
        if mask.contains(QpMask::RQ_PSN) {
            self.responder.expected = Psn::new(new.receive_psn);
        }
        if mask.contains(QpMask::SQ_PSN) {
            self.requester.start_at(Psn::new(new.send_psn));
        }
        match to {
            QpState::Reset => self.reset(),
            QpState::Error => self.fail(environment),
            _ => self.attributes.state = to,
        }
        self.attributes.draining &= to == QpState::SendQueueDrained;
        self.report_drained(environment);
        Ok(())
    }

    /// Sets the partition key that its P_Key index stands for.
    pub fn set_pkey(&mut self, pkey: u16) {
        self.pkey = pkey;
    }

    /// Says which lossy path leads to the peer; `None` for a link that loses nothing.
    pub fn set_path(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        path: Option<Arc<Path>>,
    ) {
        self.requester.recovery.set_path(path);
        self.restart_timers(environment);
    }

    /// Lets go of memory whose key has been removed from the table.
    pub fn forget_key(&mut self) {
        self.keys.forget_withdrawn();
    }

    /// Whether [`transmit`](Self::transmit) may have something to do.
    #[inline]
    pub fn has_output(&self) -> bool {
        self.responder.has_responses() || self.requester.cursor < self.sends.works.len()
    }

    /// Whether it cannot go on until requests are acknowledged, signalled or not.
    #[inline]
    pub fn is_stalled(&self) -> bool {
        let next = self.sends.works.get(self.requester.cursor);
        next.is_some_and(|work| work.failure.is_some() || work.operation.is_local())
            || self.attributes.draining
    }

    /// Sends what it can. It stops when the outlet or the window is full.
    #[inline(always)]
    pub fn transmit(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        outlet: &mut impl Outlet<M>,
    ) {
        if self.responder.has_responses() {
            self.transmit_responses(environment, outlet);
        }
        self.transmit_requests(environment, outlet);
    }

    /// When [`handle_timer`](Self::handle_timer) is next due.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.requester.recovery.deadline()
    }

    /// Handles a packet, or a burst of packets of `burst_mtu`, from the connected peer.
    #[inline]
    pub fn handle_packet(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        header: &Header,
        burst_mtu: Option<Mtu>,
        payload: &impl Payload<M>,
    ) -> Result<(), Ignored> {
        self.admit(header)?;
        let mtu = self.attributes.path_mtu;
        let length = payload.length();
        self.traffic.received_bytes += u64::from(length);
        // Packets of another size than ours are what a peer with the wrong path MTU sends.
        let whole_packets = match burst_mtu {
            Some(theirs) if theirs != mtu => length <= theirs.min(mtu).bytes(),
            Some(_) => true,
            None => length <= mtu.bytes(),
        };
        if header.operation.is_response() {
            self.handle_response(environment, header, whole_packets, payload)
        } else {
            self.handle_request(environment, header, whole_packets, payload)
        }
    }

    /// Whether it has dropped responses that the peer waits for, since the last call.
    pub fn take_abandoned_responses(&mut self) -> bool {
        std::mem::take(&mut self.responder.abandoned)
    }

    /// Moves to the error state, and flushes both queues.
    #[cold]
    pub fn fail(&mut self, environment: &mut impl Environment<Memory = M, Address = A>) {
        let already = self.state() == QpState::Error;
        self.attributes.state = QpState::Error;
        self.responder.abandon_reads();
        self.flush_sends(environment);
        self.flush_receives(environment);
        if self.setup.shares_receives && !already {
            environment.raise(AsyncEventKind::LastWqeReached);
        }
    }

    fn reset(&mut self) {
        let abandoned = self.responder.abandoned || self.responder.has_responses();
        self.attributes = QpAttributes { capacity: self.setup.capacity, ..QpAttributes::default() };
        (self.has_alternate, self.has_migrated) = (false, false);
        self.keys.clear();
        self.sends = SendQueue::default();
        self.receives.clear();
        self.requester = Requester::default();
        self.responder = Responder::default();
        self.responder.abandoned = abandoned;
    }

    #[inline]
    fn admit(&self, header: &Header) -> Result<(), Ignored> {
        if matches!(self.state(), QpState::Reset | QpState::Init | QpState::Error) {
            return Err(Ignored::State);
        }
        if header.service != self.service() && header.operation != Operation::CongestionNotification
        {
            return Err(Ignored::Service);
        }
        // The same partition, and at least one full member.
        if (header.pkey ^ self.pkey) & 0x7fff != 0 || (header.pkey | self.pkey) & 0x8000 == 0 {
            return Err(Ignored::Partition);
        }
        Ok(())
    }

    #[inline]
    fn service(&self) -> Service {
        match self.setup.qp_type {
            QpType::Uc => Service::Uc,
            QpType::Ud => Service::Ud,
            QpType::XrcSend | QpType::XrcReceive => Service::Xrc,
            _ => Service::Rc,
        }
    }

    #[inline]
    fn is_reliable(&self) -> bool {
        !matches!(self.setup.qp_type, QpType::Uc | QpType::Ud)
    }

    /// The header of a packet to the peer that is a whole message.
    #[inline]
    fn header(&self, psn: Psn) -> Header {
        Header {
            service: self.service(),
            first: true,
            last: true,
            migrated: self.attributes.migration == MigrationState::Migrated,
            pkey: self.pkey,
            destination_qp: self.attributes.destination_qp,
            source_qp: self.setup.number,
            psn,
            ..Header::default()
        }
    }

    fn flush_receives(&mut self, environment: &mut impl Environment<Memory = M, Address = A>) {
        while self.responder.holds_receive || self.receives.take(&mut self.responder.receive) {
            self.fail_receive(environment, CompletionStatus::Flushed);
        }
    }

    /// Ends the receive that the responder holds with an error.
    fn fail_receive(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        status: CompletionStatus,
    ) {
        self.complete_receive(
            environment,
            Completion { status, ..self.receive_completion() },
            true,
        );
    }

    #[inline]
    fn receive_completion(&self) -> Completion {
        Completion {
            id: self.responder.receive.id,
            opcode: CompletionOpcode::Receive,
            qp_number: self.setup.number,
            source_qp: self.attributes.destination_qp,
            ..Completion::default()
        }
    }

    #[inline]
    fn complete_receive(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        completion: Completion,
        solicited: bool,
    ) {
        self.responder.holds_receive = false;
        environment.complete_receive(completion, solicited, self.responder.shared_queue);
    }

    /// Makes sure that the responder holds a receive, if any is posted.
    #[inline]
    fn hold_receive(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        shared_queue: u32,
    ) -> bool {
        let responder = &mut self.responder;
        if !responder.holds_receive {
            responder.shared_queue = shared_queue;
            responder.holds_receive = if self.setup.shares_receives {
                environment.take_shared_receive(shared_queue, &mut responder.receive)
            } else {
                self.receives.take(&mut responder.receive)
            };
        }
        responder.holds_receive
    }
}
