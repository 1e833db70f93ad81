//! The responder of a connected queue pair: checks requests and carries them out.

use std::collections::VecDeque;
use std::sync::atomic;

use ferroce_types::{
    Access, AsyncEventKind, Completion, CompletionOpcode, CompletionStatus, Instant, QpState,
    QpType, RemoteAddress, Tag, limits,
};
use ferroce_wire::{Acknowledgement, Header, Nak, Operation, Psn};

use super::QueuePair;
use super::responses::Response;
use crate::{Atomic, Environment, Fault, Flush, Ignored, Memory, Payload, Receive};

/// Where the responder stands.
#[derive(Debug, Default)]
pub(super) struct Responder {
    pub(super) expected: Psn,
    pub(super) msn: u32,
    /// The message that has begun and not ended.
    pub(super) message: Option<Partial>,
    pub(super) receive: Receive,
    pub(super) holds_receive: bool,
    pub(super) shared_queue: u32,
    /// The last packet seen beyond a gap that has been reported.
    pub(super) beyond_gap: Option<Psn>,
    pub(super) was_not_ready: bool,
    pub(super) heard_from_peer: bool,
    /// What recent atomics found, for when they are repeated.
    atomics: VecDeque<(Psn, u64)>,
    pub(super) responses: VecDeque<Response>,
    pub(super) abandoned: bool,
    pub(super) next_notification: Instant,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Partial {
    operation: Operation,
    domain: u32,
    /// A WRITE's target and whole length.
    remote: RemoteAddress,
    length: u32,
    received: u32,
}

/// Why a request was not carried out.
#[derive(Clone, Copy, Debug)]
enum Refusal {
    /// Its payload never arrived.
    Lost,
    NotReady,
    Invalid(&'static str),
    Access,
    /// The receive that it was to fill fails with this status.
    Receive(CompletionStatus),
    Memory,
}

impl<M: Memory, A: Clone> QueuePair<M, A> {
    /// Gives up the receive that it has taken from an XRC shared queue that is being destroyed.
    pub fn forget_shared_queue(&mut self, number: u32) {
        let responder = &mut self.responder;
        responder.holds_receive &= responder.shared_queue != number;
        if responder.shared_queue == number {
            responder.message.take_if(|message| message.operation == Operation::Send);
        }
    }

    /// Whether the peer's next message is sure to complete a receive, well or badly.
    #[inline]
    pub fn is_sure_to_receive(&self) -> bool {
        self.state() == QpState::ReadyToSend
            && self.setup.qp_type == QpType::Rc
            && self.responder.heard_from_peer
            && !self.has_gap()
            && self.receives.waiting() > 0
    }

    /// Whether it ignores requests until one that it has missed comes again.
    #[inline]
    pub fn has_gap(&self) -> bool {
        self.responder.beyond_gap.is_some()
    }

    /// Its PSN is judged as in `rxe_resp.c: check_psn`.
    #[inline]
    pub(super) fn handle_request(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        header: &Header,
        whole_packets: bool,
        payload: &impl Payload<M>,
    ) -> Result<(), Ignored> {
        if self.setup.qp_type == QpType::XrcSend {
            return Err(Ignored::Service);
        }
        let mtu = self.attributes.path_mtu;
        let ahead = header.psn.since(self.responder.expected);
        let mut skip = 0;
        if !self.is_reliable() {
            // An unreliable connection gives up the broken message, and starts at any first packet.
            if ahead != 0 || header.first {
                self.responder.message = None;
            }
            self.responder.expected = header.psn;
        } else if ahead > 0 {
            self.handle_gap(header.psn);
            return Ok(());
        } else if ahead < 0 {
            if ahead.unsigned_abs() >= mtu.packets(payload.length()) {
                self.handle_repeat(environment, header);
                return Ok(());
            }
            skip = ahead.unsigned_abs() * mtu.bytes();
        }
        let is_first = !std::mem::replace(&mut self.responder.heard_from_peer, true);
        if is_first && self.state() == QpState::ReadyToReceive {
            environment.raise(AsyncEventKind::CommunicationEstablished);
        }

        let outcome = match header.operation {
            _ if !whole_packets => Err(Refusal::Invalid("a packet is larger than the path MTU")),
            Operation::Send | Operation::Write => self.store(environment, header, payload, skip),
            _ if !self.is_reliable() || self.responder.message.is_some() => {
                Err(Refusal::Invalid("a READ or atomic is out of place"))
            }
            _ if self.responder.responses.len() > 2 * usize::from(limits::READ_DEPTH) + 2 => {
                Err(Refusal::Invalid("too many READs and atomics are in flight"))
            }
            Operation::ReadRequest => self.accept_read(environment, header),
            Operation::Flush | Operation::AtomicWrite => self.place(environment, header),
            _ => self.run_atomic(environment, header),
        };
        match outcome {
            Ok(packets) => {
                let responder = &mut self.responder;
                responder.expected = responder.expected.after(packets);
                responder.msn = responder.msn.wrapping_add(header.last.into());
                responder.beyond_gap = None;
                let stored = matches!(header.operation, Operation::Send | Operation::Write);
                if stored && (header.ack_request || header.last) && self.is_reliable() {
                    self.responder.acknowledge(Acknowledgement::PLAIN);
                }
                Ok(())
            }
            Err(refusal) => self.refuse(environment, refusal),
        }
    }

    /// Stores part of a SEND or WRITE, less its first `skip` bytes, and counts its packets.
    /// Order and sizes are as in `rxe_resp.c: check_op_seq` and `rxe_resp_check_length`.
    #[inline]
    fn store(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        header: &Header,
        payload: &impl Payload<M>,
        skip: u32,
    ) -> Result<u32, Refusal> {
        let mtu = self.attributes.path_mtu;
        let (first, length) = (header.first && skip == 0, payload.length() - skip);
        let mut message = match self.responder.message {
            None if first => self.begin(environment, header)?,
            Some(message) if !first && message.operation == header.operation => message,
            _ => return Err(Refusal::Invalid("first, middle and last packets are out of order")),
        };
        let sound =
            if header.last { first || length > 0 } else { length > 0 && length % mtu.bytes() == 0 };
        let received = message.received.checked_add(length).filter(|_| sound);
        let received = received.ok_or(Refusal::Invalid("a packet does not fit the path MTU"))?;

        let is_send = header.operation == Operation::Send;
        let consumes_receive = is_send || header.tag != Tag::None;
        if consumes_receive && !self.hold_receive(environment, header.shared_queue) {
            return Err(Refusal::NotReady);
        }
        if is_send {
            self.fill_receive(environment, message.received, payload, skip)
                .map_err(|status| status.map_or(Refusal::Lost, Refusal::Receive))?;
        } else {
            if received > message.length || header.last && received < message.length {
                return Err(Refusal::Invalid("a WRITE's packets do not add up to its length"));
            }
            self.write(environment, &message, payload, skip)?;
        }

        message.received = received;
        self.responder.message = (!header.last).then_some(message);
        if header.last && consumes_receive {
            if let Tag::Invalidate(key) = header.tag {
                environment.keys().invalidate(key, message.domain).map_err(Refusal::Invalid)?;
            }
            let opcode =
                if is_send { CompletionOpcode::Receive } else { CompletionOpcode::ReceiveWrite };
            let completion = Completion {
                opcode,
                length: received,
                tag: header.tag,
                ..self.receive_completion()
            };
            self.complete_receive(environment, completion, header.solicited);
        }
        Ok(mtu.packets(length))
    }

    #[inline]
    fn begin(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        header: &Header,
    ) -> Result<Partial, Refusal> {
        let domain = self.request_domain(environment, header)?;
        if header.operation == Operation::Write {
            self.require(Access::REMOTE_WRITE, "the queue pair does not allow REMOTE_WRITE")?;
        }
        let (operation, remote, length) = (header.operation, header.remote, header.dma_length);
        Ok(Partial { operation, domain, remote, length, received: 0 })
    }

    /// Copies into the held receive. The error is its status, or `None` if the payload is lost.
    #[inline]
    pub(super) fn fill_receive(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        position: u32,
        payload: &impl Payload<M>,
        skip: u32,
    ) -> Result<(), Option<CompletionStatus>> {
        let receive = &self.responder.receive;
        let capacity: u64 = receive.list().map(|sge| u64::from(sge.length)).sum();
        if u64::from(position) + u64::from(payload.length() - skip) > capacity {
            let number = self.setup.number;
            tracing::warn!(
                "QP {number:#x}: a message is longer than its receive of {capacity} bytes"
            );
            return Err(Some(CompletionStatus::LocalLength));
        }
        let mut keys = self.keys.within(environment.keys(), receive.domain);
        let copied = keys.scatter(receive.list(), position, payload, skip);
        copied.map_err(|fault| (fault == Fault::Local).then_some(CompletionStatus::LocalProtection))
    }

    /// One of no bytes needs no key, as in `rxe_resp.c: check_rkey`.
    #[inline]
    fn write(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        message: &Partial,
        payload: &impl Payload<M>,
        skip: u32,
    ) -> Result<(), Refusal> {
        if message.length == 0 {
            return Ok(());
        }
        // The whole range is checked each time, so a WRITE that overruns it changes nothing.
        let mut keys = self.keys.within(environment.keys(), message.domain);
        let span = keys.remote(message.remote, message.length, Access::REMOTE_WRITE);
        let span = span.ok_or(Refusal::Access)?;
        let offset = span.offset + u64::from(message.received);
        payload
            .copy_to(skip, payload.length() - skip, span.memory, offset)
            .map_err(|fault| if fault == Fault::Local { Refusal::Memory } else { Refusal::Lost })
    }

    fn accept_read(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        header: &Header,
    ) -> Result<u32, Refusal> {
        let domain = self.request_domain(environment, header)?;
        self.require(Access::REMOTE_READ, "the queue pair does not allow REMOTE_READ")?;
        let (remote, length) = (header.remote, header.dma_length);
        if length > limits::MESSAGE_BYTES {
            return Err(Refusal::Invalid("a READ is longer than any message"));
        }
        let mut keys = self.keys.within(environment.keys(), domain);
        if length > 0 && keys.remote(remote, length, Access::REMOTE_READ).is_none() {
            return Err(Refusal::Access);
        }
        let read = Response::Read { psn: header.psn, domain, remote, length, first: true };
        self.responder.responses.push_back(read);
        Ok(self.attributes.path_mtu.packets(length))
    }

    fn run_atomic(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        header: &Header,
    ) -> Result<u32, Refusal> {
        let domain = self.request_domain(environment, header)?;
        self.require(Access::REMOTE_ATOMIC, "the queue pair does not allow REMOTE_ATOMIC")?;
        let misaligned = Refusal::Invalid("an atomic's address is not a multiple of 8");
        if !header.remote.address.is_multiple_of(8) {
            return Err(misaligned);
        }
        let operation = match header.operation {
            Operation::FetchAdd => Atomic::FetchAdd(header.operand),
            _ => Atomic::CompareSwap { compare: header.compare, swap: header.operand },
        };
        let mut keys = self.keys.within(environment.keys(), domain);
        let span = keys.remote(header.remote, 8, Access::REMOTE_ATOMIC).ok_or(Refusal::Access)?;
        let found = span.memory.atomic(span.offset, operation).map_err(|_| misaligned)?;
        let responder = &mut self.responder;
        if responder.atomics.len() == limits::READ_DEPTH.into() {
            responder.atomics.pop_front();
        }
        responder.atomics.push_back((header.psn, found));
        responder.responses.push_back(Response::Atomic { psn: header.psn, found });
        Ok(1)
    }

    /// Carries out a FLUSH or an atomic WRITE, with the checks of Linux's `rxe_resp.c`.
    #[cold]
    fn place(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        header: &Header,
    ) -> Result<u32, Refusal> {
        let (domain, remote) = (self.request_domain(environment, header)?, header.remote);
        if header.operation == Operation::Flush {
            let flush = Flush::from_header(header.operand, header.dma_length);
            let Flush { placement, length } =
                flush.ok_or(Refusal::Invalid("a FLUSH is of no known kind"))?;
            self.require(placement, "the queue pair does not allow this FLUSH")?;
            let mut keys = self.keys.within(environment.keys(), domain);
            let address = if length.is_some() { remote.address } else { keys.start(remote.key) };
            let range =
                keys.remote(RemoteAddress { address, ..remote }, length.unwrap_or(0), placement);
            range.ok_or(Refusal::Access)?;
            // Earlier writes have been stored, and no region is persistent.
            atomic::fence(atomic::Ordering::SeqCst);
        } else {
            self.require(Access::REMOTE_WRITE, "the queue pair does not allow REMOTE_WRITE")?;
            let misfit = Refusal::Invalid("an atomic WRITE is not of 8 aligned bytes");
            if header.dma_length != 8 || !remote.address.is_multiple_of(8) {
                return Err(misfit);
            }
            let mut keys = self.keys.within(environment.keys(), domain);
            let span = keys.remote(remote, 8, Access::REMOTE_WRITE).ok_or(Refusal::Access)?;
            span.memory.atomic(span.offset, Atomic::Swap(header.operand)).map_err(|_| misfit)?;
        }
        self.responder.responses.push_back(Response::placed(header.psn));
        Ok(1)
    }

    /// Reports a gap once, and again whenever the requester has gone back and still not filled it.
    #[cold]
    fn handle_gap(&mut self, psn: Psn) {
        let responder = &mut self.responder;
        if responder.beyond_gap.replace(psn).is_none_or(|last| psn.since(last) <= 0) {
            responder.acknowledge(Acknowledgement::Nak(Nak::Sequence));
        }
    }

    /// Answers a request that was carried out before. Only a READ is carried out again.
    /// As `rxe_resp.c: duplicate_request`.
    #[cold]
    fn handle_repeat(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        header: &Header,
    ) {
        let responder = &mut self.responder;
        if matches!(header.operation, Operation::Send | Operation::Write) {
            if header.ack_request || header.last {
                responder.acknowledge(Acknowledgement::PLAIN);
            }
            return;
        }
        // The requester has gone back, and asks again for all that follows.
        responder.responses.retain(|response| response.psn().since(header.psn) < 0);
        if responder.responses.len() > 2 * usize::from(limits::READ_DEPTH) {
            return;
        }
        if matches!(header.operation, Operation::Flush | Operation::AtomicWrite) {
            responder.responses.push_back(Response::placed(header.psn));
        } else if header.operation != Operation::ReadRequest {
            let known = responder.atomics.iter().rfind(|(psn, _)| *psn == header.psn);
            match known {
                Some(&(psn, found)) => {
                    responder.responses.push_back(Response::Atomic { psn, found })
                }
                // Silence would leave a local requester with the wrong numbers waiting for ever.
                None => responder.acknowledge(Acknowledgement::PLAIN),
            }
        } else if self.accept_read(environment, header).is_err() {
            // It may be a stray copy that outlived its region, so the queue pair stays well.
            let acknowledgement = Acknowledgement::Nak(Nak::RemoteAccess);
            self.responder
                .responses
                .push_back(Response::Plain { psn: header.psn, acknowledgement });
        }
    }

    #[cold]
    fn refuse(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        refusal: Refusal,
    ) -> Result<(), Ignored> {
        if let Refusal::Invalid(cause) = refusal {
            let log = format_args!("QP {:#x} refuses a request: {cause}", self.setup.number);
            if self.is_reliable() { tracing::warn!("{log}") } else { tracing::debug!("{log}") }
        }
        if !self.is_reliable() {
            self.responder.message = None;
            match refusal {
                Refusal::Receive(status) => {
                    self.fail_receive(environment, status);
                    self.fail(environment);
                    return Ok(());
                }
                Refusal::NotReady => return Err(Ignored::NoReceive),
                _ => return Err(Ignored::Broken),
            }
        }
        let (nak, event) = match refusal {
            Refusal::Lost | Refusal::NotReady => {
                let responder = &mut self.responder;
                responder.beyond_gap = Some(responder.expected);
                responder.was_not_ready = matches!(refusal, Refusal::NotReady);
                responder.acknowledge(if responder.was_not_ready {
                    Acknowledgement::ReceiverNotReady(self.attributes.min_rnr_timer)
                } else {
                    Acknowledgement::Nak(Nak::Sequence)
                });
                return Ok(());
            }
            Refusal::Invalid(_) => (Nak::InvalidRequest, Some(AsyncEventKind::QpRequestError)),
            Refusal::Access => (Nak::RemoteAccess, Some(AsyncEventKind::QpAccessError)),
            Refusal::Memory => (Nak::RemoteOperation, Some(AsyncEventKind::QpFatal)),
            Refusal::Receive(status) => {
                self.fail_receive(environment, status);
                let too_long = status == CompletionStatus::LocalLength;
                (if too_long { Nak::InvalidRequest } else { Nak::RemoteOperation }, None)
            }
        };
        self.responder.acknowledge(Acknowledgement::Nak(nak));
        if let Some(event) = event {
            environment.raise(event);
        }
        self.fail(environment);
        Ok(())
    }

    /// The protection domain whose keys a request may use. On XRC it is the shared queue's.
    #[inline]
    fn request_domain(
        &self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        header: &Header,
    ) -> Result<u32, Refusal> {
        if self.setup.qp_type != QpType::XrcReceive {
            return Ok(self.setup.domain);
        }
        let domain = environment.shared_queue_domain(header.shared_queue);
        domain.ok_or(Refusal::Invalid("the XRC domain has no such shared receive queue"))
    }

    /// The queue pair's own rights, as in `rxe_resp.c: check_op_valid`.
    #[inline]
    fn require(&self, right: Access, cause: &'static str) -> Result<(), Refusal> {
        if self.attributes.access.contains(right) { Ok(()) } else { Err(Refusal::Invalid(cause)) }
    }
}
