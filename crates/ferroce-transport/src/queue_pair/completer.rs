//! The listening half of the requester, which Soft-RoCE calls the completer:
//! acknowledgements, fetched data, and silence.

use ferroce_types::CompletionStatus;
use ferroce_wire::{Acknowledgement, Header, Nak, Operation, Psn};

use super::QueuePair;
use super::requester::Requester;
use crate::recovery::Expiry;
use crate::{Environment, Fault, Ignored, Memory, Payload};

const RNR_FOR_EVER: u8 = 7;
const SEQUENCE_ERROR: Acknowledgement = Acknowledgement::Nak(Nak::Sequence);

impl<M: Memory, A: Clone> QueuePair<M, A> {
    /// Handles a local peer's report that it dropped requests, or the responses to them.
    pub fn handle_bounce(&mut self, environment: &mut impl Environment<Memory = M, Address = A>) {
        self.requester.recovery.suspect(self.requester.highest);
        self.restart_timers(environment);
    }

    /// Handles a local link's word that the peer has carried out the SENDs and WRITEs before the
    /// packet `end`. Unlike an ACK, this may overtake the answers to READs and atomics.
    #[inline(always)]
    pub fn handle_accepted(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        end: Psn,
    ) {
        let requester = &mut self.requester;
        let ahead = end.since(Psn::new(requester.acknowledged as u32)).max(0);
        requester.accepted = (requester.acknowledged + ahead as u64).min(requester.highest);
        self.complete_accepted(environment);
        self.restart_timers(environment);
    }

    #[inline(always)]
    fn complete_accepted(&mut self, environment: &mut impl Environment<Memory = M, Address = A>) {
        while self.requester.acknowledged < self.requester.accepted
            && let Some(work) = self.sends.works.front().filter(|work| !work.operation.fetches())
        {
            self.advance(environment, self.requester.accepted.min(work.end_psn));
        }
    }

    /// Handles the passing of the [`deadline`](Self::deadline).
    pub fn handle_timer(&mut self, environment: &mut impl Environment<Memory = M, Address = A>) {
        let requester = &mut self.requester;
        let expired = requester.recovery.expire(environment.now(), self.attributes.timeout);
        let Some(expiry) = expired else { return };
        if requester.recovery.timeouts > self.attributes.retry_count {
            if self.migrate(environment) {
                return;
            }
            let cause = "the peer's queue pair does not answer";
            return self.fail_oldest(environment, CompletionStatus::RetryExceeded, cause);
        }
        if expiry == Expiry::TailProbe && requester.next > requester.acknowledged {
            self.step_back();
        } else {
            self.resend(environment);
        }
    }

    /// Ends the wait for a peer that is known to be destroyed, as its retries would have.
    pub fn give_up(&mut self, environment: &mut impl Environment<Memory = M, Address = A>) {
        if self.is_unanswered() && self.requester.acknowledged != self.requester.highest {
            let cause = "the peer's queue pair has been destroyed";
            self.fail_oldest(environment, CompletionStatus::RetryExceeded, cause);
        }
    }

    /// Whether the peer has been silent for longer than one lost packet explains.
    pub fn is_unanswered(&self) -> bool {
        self.requester.recovery.is_unanswered()
    }

    /// Makes the newest packet in flight the next to send.
    fn step_back(&mut self) {
        let requester = &mut self.requester;
        requester.fetches.pop_back_if(|end| *end == requester.next);
        requester.next -= 1;
        requester.cursor = self.sends.works.partition_point(|work| work.end_psn <= requester.next);
        requester.rewound_at = None;
    }

    /// Starts the timers if packets are in flight whose loss would otherwise go unnoticed.
    #[inline]
    pub(super) fn restart_timers(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
    ) {
        let requester = &mut self.requester;
        let recovery = &mut requester.recovery;
        if requester.acknowledged != requester.highest
            && recovery.not_ready_until.is_none()
            && recovery.is_timed(requester.acknowledged)
        {
            recovery.await_answer(environment.now(), self.attributes.timeout);
        }
    }

    /// What each answer means is as in `rxe_comp.c: check_ack`.
    #[inline]
    pub(super) fn handle_response(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        header: &Header,
        whole_packets: bool,
        payload: &impl Payload<M>,
    ) -> Result<(), Ignored> {
        if !self.is_reliable() {
            return Err(Ignored::Service);
        }
        if header.operation == Operation::CongestionNotification {
            self.slow_down(environment);
            return Ok(());
        }
        let oldest = self.requester.acknowledged;
        let ahead = header.psn.since(Psn::new(oldest as u32));
        let psn = oldest.saturating_add_signed(ahead.into());
        let was_never_sent = ahead >= 0 && psn >= self.requester.highest;
        if was_never_sent || ahead < 0 && header.acknowledgement == SEQUENCE_ERROR {
            // The two ends may have been given different numbers. Only the timers would end that.
            self.handle_bounce(environment);
            return Ok(());
        }
        match (header.operation, header.acknowledgement) {
            (Operation::Acknowledge, Acknowledgement::Ack(credits)) => {
                if ahead >= 0 {
                    self.acknowledge(environment, psn + 1);
                }
                // News of a posted receive ends the wait that an RNR asked for.
                if ahead == -1 && (1..0x1f).contains(&credits) {
                    self.requester.recovery.not_ready_until = None;
                }
            }
            _ if ahead > 0 && !self.acknowledge(environment, psn) => {}
            (Operation::Acknowledge, refusal) if ahead >= 0 => {
                self.handle_refusal(environment, refusal);
            }
            (Operation::AtomicAcknowledge, _) if ahead >= 0 => {
                let found = header.operand.to_ne_bytes();
                self.handle_fetched(environment, false, true, &found.as_slice(), 0);
            }
            (Operation::ReadResponse, _) => {
                let repeated = ahead.min(0).unsigned_abs();
                let mtu = self.attributes.path_mtu;
                if repeated < mtu.packets(payload.length()) {
                    let skip = repeated * mtu.bytes();
                    self.handle_fetched(environment, true, whole_packets, payload, skip);
                }
            }
            _ => {}
        }
        let Requester { acknowledged, next, recovery, .. } = &mut self.requester;
        if recovery.is_lossy() && *acknowledged > oldest {
            recovery.handle_delivery(environment.now(), *acknowledged, *next);
        }
        self.complete_accepted(environment);
        self.restart_timers(environment);
        Ok(())
    }

    /// Completes what lies before the packet `end`. Only its own response answers for a READ or an
    /// atomic: if one is skipped it is asked for again, and this returns false.
    /// As `rxe_comp.c: check_psn`.
    #[inline]
    fn acknowledge(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        end: u64,
    ) -> bool {
        while self.requester.acknowledged < end {
            let Some(work) = self.sends.works.front() else { return false };
            if work.operation.fetches() {
                if self.requester.rewound_at != Some(self.requester.acknowledged) {
                    self.resend(environment);
                }
                return false;
            }
            self.advance(environment, end.min(work.end_psn));
        }
        true
    }

    /// Notes that the oldest request is answered up to the packet `end`.
    #[inline(always)]
    fn advance(&mut self, environment: &mut impl Environment<Memory = M, Address = A>, end: u64) {
        let requester = &mut self.requester;
        requester.acknowledged = end;
        requester.next = requester.next.max(end);
        requester.fetches.pop_front_if(|fetch_end| *fetch_end <= end);
        requester.read_parts.pop_front_if(|part_end| *part_end <= end);
        requester.recovery.handle_progress();
        if self.sends.works.front().is_some_and(|work| work.end_psn == end) {
            self.complete_oldest(environment, CompletionStatus::Success);
        }
    }

    /// Stores the data that the oldest request fetched, less its first `skip` bytes.
    fn handle_fetched(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        read: bool,
        whole_packets: bool,
        payload: &impl Payload<M>,
        skip: u32,
    ) {
        let Some(work) = self.sends.works.front() else { return };
        let mtu = self.attributes.path_mtu;
        let position = (self.requester.acknowledged - work.first_psn) as u32 * mtu.bytes();
        let (length, remaining) = (payload.length() - skip, work.length - position);
        let end = self.requester.acknowledged + u64::from(mtu.packets(length));
        let expected = work.operation.fetches()
            && work.operation.is_atomic() != read
            && whole_packets
            && end <= self.requester.highest
            && (length == remaining
                || (1..remaining).contains(&length) && length % mtu.bytes() == 0);
        if !expected {
            let cause = "the response does not fit it; do the path MTUs differ?";
            return self.fail_oldest(environment, CompletionStatus::BadResponse, cause);
        }
        let mut keys = self.keys.within(environment.keys(), self.setup.domain);
        match keys.scatter(self.sends.list(work.data), position, payload, skip) {
            Ok(()) => self.advance(environment, end),
            Err(Fault::Withdrawn) => {
                self.requester.recovery.suspect(self.requester.highest);
                self.resend(environment);
            }
            Err(Fault::Local) => {
                let cause = "its local memory cannot be written";
                self.fail_oldest(environment, CompletionStatus::LocalProtection, cause);
            }
        }
    }

    #[cold]
    fn handle_refusal(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        refusal: Acknowledgement,
    ) {
        let recovery = &mut self.requester.recovery;
        let (status, cause) = match refusal {
            Acknowledgement::Ack(_) => return,
            Acknowledgement::Nak(Nak::Sequence) => return self.resend(environment),
            Acknowledgement::ReceiverNotReady(_) if recovery.not_ready_until.is_some() => return,
            Acknowledgement::ReceiverNotReady(code) => {
                let allowed = self.attributes.rnr_retry;
                if allowed == RNR_FOR_EVER || recovery.not_ready_answers < allowed {
                    tracing::debug!("QP {:#x}: the peer has no receive posted", self.setup.number);
                    recovery.handle_not_ready(environment.now(), code);
                    return self.requester.rewind();
                }
                (CompletionStatus::RnrRetryExceeded, "the peer has no receive posted")
            }
            Acknowledgement::Nak(Nak::InvalidRequest) => (
                CompletionStatus::RemoteInvalidRequest,
                "the peer's receive is too small, or its queue pair does not allow this",
            ),
            Acknowledgement::Nak(Nak::RemoteAccess) => {
                (CompletionStatus::RemoteAccess, "the peer refused the key, range or right")
            }
            Acknowledgement::Nak(Nak::RemoteOperation) => {
                (CompletionStatus::RemoteOperation, "the peer could not store the message")
            }
        };
        self.fail_oldest(environment, status, cause);
    }

    /// Sends everything from the oldest unanswered packet again, since that one is lost.
    #[cold]
    fn resend(&mut self, environment: &mut impl Environment<Memory = M, Address = A>) {
        self.slow_down(environment);
        self.requester.rewind();
    }

    /// Handles a sign that the oldest unanswered packet met congestion.
    #[cold]
    pub(super) fn slow_down(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
    ) {
        let Requester { acknowledged, recovery, .. } = &mut self.requester;
        if recovery.is_lossy() {
            recovery.handle_congestion(environment.now(), *acknowledged);
        }
    }
}
