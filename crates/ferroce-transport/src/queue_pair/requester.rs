//! The sending half of the requester: turns queued work into bursts, and completes it in order.

use std::collections::VecDeque;

use ferroce_types::{
    AsyncEventKind, Completion, CompletionStatus, Mtu, QpState, RemoteAddress, SendFlags, Tag,
};
use ferroce_wire::{Header, Operation, Psn};

use super::QueuePair;
use crate::path::Burst;
use crate::recovery::Recovery;
use crate::{Environment, Fault, Memory, Outlet, SendOperation, Target};

/// On a lossy path, a READ is asked for in parts of this size at most, and a WRITE or SEND asks for
/// an acknowledgement this often.
const LOSSY_STRIDE: u32 = 64 << 10;
/// On a lossless link, only the sequence space limits a READ.
const LOSSLESS_STRIDE: u32 = 64 << 20;
/// A local link may lend the answer to a longer READ, whose data is then taken late.
const PROMPT_READ: u32 = 16 << 10;

/// Where the requester stands. Sequence numbers are widened to 64 bits, and
/// `acknowledged <= next <= highest <= posted`.
#[derive(Debug, Default)]
pub(super) struct Requester {
    /// The oldest packet that the peer has not answered for.
    pub(super) acknowledged: u64,
    /// The next packet to send, perhaps again.
    pub(super) next: u64,
    /// The first packet that was never sent.
    pub(super) highest: u64,
    /// The first packet of the next request to be posted.
    pub(super) posted: u64,
    /// A local peer has carried out the SENDs and WRITEs before this packet.
    pub(super) accepted: u64,
    /// Where the last READ ends whose data may be taken late. Only READs may follow it at once.
    late_read_end: u64,
    /// The index in the send queue of the request that `next` belongs to.
    pub(super) cursor: usize,
    /// Where each READ or atomic request in flight ends.
    pub(super) fetches: VecDeque<u64>,
    /// Where each unanswered part of a READ ends. A repeated request must keep that end: the
    /// responder may get both, in either order, and counts the packets of the first.
    pub(super) read_parts: VecDeque<u64>,
    /// The value of `acknowledged` when the requester last went back to it.
    pub(super) rewound_at: Option<u64>,
    /// Slots of the send queue in use, and those among them that completed unsignalled.
    pub(super) slots_used: u32,
    unsignalled: u32,
    pub(super) recovery: Recovery,
}

impl Requester {
    pub(super) fn start_at(&mut self, psn: Psn) {
        let psn = psn.value().into();
        (self.acknowledged, self.next, self.highest, self.posted) = (psn, psn, psn, psn);
        (self.accepted, self.late_read_end) = (0, 0);
    }

    /// Goes back to the oldest unanswered packet.
    pub(super) fn rewind(&mut self) {
        self.next = self.acknowledged;
        self.cursor = 0;
        self.fetches.clear();
        self.rewound_at = Some(self.acknowledged);
        self.recovery.handle_rewind();
    }

    /// How many of `length` bytes the path takes now.
    fn admit(&mut self, number: u32, length: u32, mtu: Mtu, is_divisible: bool) -> Option<u32> {
        let burst = Burst { first_packet: self.next, length, mtu, is_divisible };
        self.recovery.admit(number, burst, self.next - self.acknowledged)
    }
}

impl<M: Memory, A: Clone> QueuePair<M, A> {
    /// Fences and local requests wait as in `rxe_req.c: rxe_wqe_is_fenced`.
    pub(super) fn transmit_requests(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        outlet: &mut impl Outlet<M>,
    ) {
        while let Some(work) = self.sends.works.get(self.requester.cursor) {
            let started = work.first_psn < self.requester.highest;
            let running = match self.state() {
                QpState::ReadyToSend => true,
                QpState::SendQueueDrained => started,
                _ => false,
            };
            let fenced = work.flags.contains(SendFlags::FENCE)
                && self.requester.fetches.front().is_some_and(|end| *end <= work.first_psn)
                || !matches!(work.operation, SendOperation::Read(_))
                    && (self.requester.acknowledged + 1..=work.first_psn)
                        .contains(&self.requester.late_read_end);
            if !running || fenced || self.requester.recovery.not_ready_until.is_some() {
                return;
            }
            if work.failure.is_some() || work.operation.is_local() {
                // These take effect in order, so they wait to be the oldest.
                if self.requester.cursor > 0 {
                    return;
                }
                self.finish_locally(environment);
                continue;
            }
            match self.transmit_next(environment, outlet) {
                Ok(Some(packets)) => self.note_sent(environment, packets),
                Ok(None) => return,
                Err(_) => {
                    let work = &mut self.sends.works[self.requester.cursor];
                    work.failure = Some(CompletionStatus::LocalProtection);
                }
            }
        }
    }

    /// Sends the next burst of the request at the cursor, if there is room, and counts its packets.
    #[inline]
    fn transmit_next(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        outlet: &mut impl Outlet<M>,
    ) -> Result<Option<u32>, Fault> {
        let work = &self.sends.works[self.requester.cursor];
        let mtu = self.attributes.path_mtu;
        let position = (self.requester.next - work.first_psn) as u32 * mtu.bytes();
        let remaining = work.length - position;
        let mut header = self.header(Psn::new(self.requester.next as u32));
        header.ack_request = self.is_reliable();
        match work.target {
            Target::Peer => {}
            Target::SharedQueue(number) => header.shared_queue = number,
            Target::Datagram { .. } => {
                return self.transmit_datagram(environment).map(|is_sent| is_sent.then_some(1));
            }
        }
        let (operation, tag) = match work.operation {
            SendOperation::Send(tag) => (Operation::Send, tag),
            SendOperation::Write(remote, immediate) => {
                if position == 0 {
                    (header.remote, header.dma_length) = (remote, work.length);
                }
                (Operation::Write, immediate.map_or(Tag::None, Tag::Immediate))
            }
            _ => return self.transmit_fetch(outlet, header, position),
        };

        let room = self.allowance(remaining).and_then(|length| {
            if self.is_reliable() { outlet.room_to_lend(length) } else { outlet.room(length) }
        });
        let Some(mut length) = room else { return Ok(None) };
        if self.requester.recovery.is_lossy() {
            let (number, is_reliable) = (self.setup.number, self.is_reliable());
            let admitted = if is_reliable {
                self.requester.admit(number, length, mtu, true)
            } else {
                self.requester.recovery.admit_unreliable(number).then_some(length)
            };
            let Some(admitted) = admitted else { return Ok(None) };
            length = admitted;
        }
        header.operation = operation;
        header.first = position == 0;
        header.last = length == remaining;
        if header.last {
            // Where nothing is timed, a later ACK will do for an unsignalled request.
            header.ack_request &= work.flags.contains(SendFlags::SIGNALED)
                || self.requester.recovery.is_timed(self.requester.acknowledged);
            header.tag = tag;
            header.solicited = work.flags.contains(SendFlags::SOLICITED)
                && (operation == Operation::Send || tag != Tag::None);
        }
        let keys = self.keys.within(environment.keys(), self.setup.domain);
        let payload = self.sends.payload(work.data, position, length, keys);
        outlet.transmit(&header, mtu, length, payload)?;
        self.traffic.sent_bytes += u64::from(length);
        Ok(Some(mtu.packets(length)))
    }

    /// Asks for an atomic, or for the part of a READ that starts at its byte `position`.
    fn transmit_fetch(
        &mut self,
        outlet: &mut impl Outlet<M>,
        mut header: Header,
        position: u32,
    ) -> Result<Option<u32>, Fault> {
        let work = &self.sends.works[self.requester.cursor];
        let mtu = self.attributes.path_mtu;
        let mut is_new_part = false;
        match work.operation {
            SendOperation::Read(RemoteAddress { address, key }) => {
                let Requester { next, read_parts, .. } = &self.requester;
                let end = read_parts.get(read_parts.partition_point(|end| end <= next));
                is_new_part = end.is_none();
                let most = end.map_or(self.stride(), |end| (end - next) as u32 * mtu.bytes());
                header.operation = Operation::ReadRequest;
                header.remote =
                    RemoteAddress { address: address.wrapping_add(position.into()), key };
                header.dma_length = (work.length - position).min(most);
            }
            SendOperation::CompareSwap { remote, compare, swap } => {
                header.operation = Operation::CompareSwap;
                (header.remote, header.compare, header.operand) = (remote, compare, swap);
            }
            SendOperation::FetchAdd(remote, add) => {
                header.operation = Operation::FetchAdd;
                (header.remote, header.operand) = (remote, add);
            }
            SendOperation::AtomicWrite(remote, bytes) => {
                header.operation = Operation::AtomicWrite;
                (header.remote, header.operand) = (remote, u64::from_ne_bytes(bytes));
            }
            SendOperation::Flush(remote, flush) => {
                header.operation = Operation::Flush;
                (header.remote, header.operand) = (remote, flush.feth());
            }
            _ => return Err(Fault::Local),
        }
        let packets = mtu.packets(header.dma_length);
        let requester = &mut self.requester;
        let in_flight = requester.next - requester.acknowledged;
        let depth = self.attributes.initiator_depth.max(1).into();
        let full = requester.fetches.len() >= depth
            || in_flight > 0 && in_flight + u64::from(packets) > requester.recovery.window();
        if full || outlet.room(0).is_none() {
            return Ok(None);
        }
        let admitted = requester.admit(self.setup.number, header.dma_length, mtu, is_new_part);
        let Some(length) = admitted else { return Ok(None) };
        header.dma_length = length;
        let packets = mtu.packets(length);
        let dma_length = work.operation.placed_bytes().unwrap_or(header.dma_length);
        let sent = Header { dma_length, ..header };
        outlet.transmit(&sent, mtu, 0, [].as_slice())?;
        let end = requester.next + u64::from(packets);
        requester.fetches.push_back(end);
        if is_new_part {
            requester.read_parts.push_back(end);
        }
        let is_late =
            header.dma_length > PROMPT_READ || requester.acknowledged < requester.late_read_end;
        if is_late && !requester.recovery.is_lossy() {
            requester.late_read_end = requester.late_read_end.max(end);
        }
        Ok(Some(packets))
    }

    /// How many of `remaining` bytes the window lets out now, if enough to be worth a burst.
    #[inline]
    fn allowance(&self, remaining: u32) -> Option<u32> {
        if !self.is_reliable() {
            return Some(remaining.min(self.stride()));
        }
        let mtu = self.attributes.path_mtu;
        let window = self.requester.recovery.window();
        let free = window.saturating_sub(self.requester.next - self.requester.acknowledged);
        let most = (window * u64::from(mtu.bytes())).min(self.stride().into());
        let length = remaining.min(most as u32);
        (free >= mtu.packets(length).into()).then_some(length)
    }

    #[inline]
    fn stride(&self) -> u32 {
        if self.requester.recovery.is_lossy() { LOSSY_STRIDE } else { LOSSLESS_STRIDE }
    }

    #[inline]
    fn note_sent(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        packets: u32,
    ) {
        let reliable = self.is_reliable();
        let requester = &mut self.requester;
        let fresh = requester.next == requester.highest;
        self.traffic.retransmitted_packets += if fresh { 0 } else { packets.into() };
        requester.next += u64::from(packets);
        requester.highest = requester.highest.max(requester.next);
        let finished = requester.next == self.sends.works[requester.cursor].end_psn;
        requester.cursor += usize::from(finished);
        if !reliable {
            requester.acknowledged = requester.next;
            if finished {
                self.complete_oldest(environment, CompletionStatus::Success);
            }
        } else if requester.recovery.is_timed(requester.acknowledged) {
            let timeout = self.attributes.timeout;
            requester.recovery.handle_sent(environment.now(), timeout, requester.next, fresh);
        }
    }

    /// Ends the oldest request, which has failed already or sends no packet.
    fn finish_locally(&mut self, environment: &mut impl Environment<Memory = M, Address = A>) {
        let work = &self.sends.works[0];
        let (keys, domain, number) = (environment.keys(), self.setup.domain, self.setup.number);
        let outcome = match (work.failure, &work.operation) {
            (Some(status), _) => Err((status, "its local memory cannot be used")),
            (None, SendOperation::BindWindow(binding)) => keys
                .bind(binding, domain, number)
                .map_err(|why| (CompletionStatus::WindowBind, why)),
            (None, SendOperation::LocalInvalidate(key)) => {
                keys.invalidate(*key, domain).map_err(|why| (CompletionStatus::LocalOperation, why))
            }
            (None, _) => Ok(()),
        };
        match outcome {
            Ok(()) => self.complete_oldest(environment, CompletionStatus::Success),
            Err((status, cause)) => self.fail_oldest(environment, status, cause),
        }
    }

    /// Ends the oldest request with an error, which stops the send queue.
    #[cold]
    pub(super) fn fail_oldest(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        status: CompletionStatus,
        cause: &str,
    ) {
        if let Some(work) = self.sends.works.front() {
            let (number, opcode, id) =
                (self.setup.number, work.operation.completion_opcode(), work.id);
            tracing::warn!(
                "QP {number:#x}: {opcode:?} request {id:#x} ends in {status:?}: {cause}"
            );
        }
        self.complete_oldest(environment, status);
        if self.is_reliable() {
            self.fail(environment);
        } else {
            self.attributes.state = QpState::SendQueueError;
            self.flush_sends(environment);
        }
    }

    pub(super) fn flush_sends(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
    ) {
        self.attributes.draining = false;
        while !self.sends.works.is_empty() {
            self.complete_oldest(environment, CompletionStatus::Flushed);
        }
        let requester = &mut self.requester;
        requester.start_at(Psn::new(requester.highest as u32));
        requester.rewind();
        requester.read_parts.clear();
        requester.recovery.stop();
    }

    #[inline(always)]
    pub(super) fn complete_oldest(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        status: CompletionStatus,
    ) {
        let Some(work) = self.sends.works.front() else { return };
        let requester = &mut self.requester;
        requester.cursor = requester.cursor.saturating_sub(1);
        requester.unsignalled += 1;
        if status != CompletionStatus::Success || work.flags.contains(SendFlags::SIGNALED) {
            requester.slots_used -= std::mem::take(&mut requester.unsignalled);
            environment.complete_send(Completion {
                id: work.id,
                status,
                opcode: work.operation.completion_opcode(),
                length: work.length,
                qp_number: self.setup.number,
                ..Completion::default()
            });
        }
        self.sends.pop();
        self.report_drained(environment);
    }

    #[inline]
    pub(super) fn report_drained(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
    ) {
        if self.attributes.draining
            && self.sends.works.front().is_none_or(|work| work.first_psn >= self.requester.highest)
        {
            self.attributes.draining = false;
            if self.attributes.notify_drained {
                environment.raise(AsyncEventKind::SendQueueDrained);
            }
        }
    }
}
