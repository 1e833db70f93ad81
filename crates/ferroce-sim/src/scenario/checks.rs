//! What every completion must satisfy.

use ferroce_engine::SendOperation;
use ferroce_types::{
    AsyncEventKind, Completion, CompletionOpcode, CompletionStatus, QpState, QpType, Tag,
};

use super::Scenario;
use super::end::{BLANK, End, MARGIN, Request};
use super::posting::{RECEIVE, ROUTE_HEADER};

impl Scenario {
    /// Takes an end's events and completions, but only if its descriptors show some.
    pub(super) fn reap(&mut self, end: usize) {
        let Some(endpoint) = &self.ends[end].endpoint else { return };
        for kind in endpoint.async_events() {
            use AsyncEventKind::{CommunicationEstablished, SendQueueDrained};
            let harmless = matches!(kind, CommunicationEstablished | SendQueueDrained);
            assert!(harmless || self.may_fail(end), "end {end} got {kind:?} for no reason");
        }
        let events = endpoint.channel.events();
        if events.signal().is_raised() {
            events.pop().unwrap().acknowledge(1);
            endpoint.completions.arm(false).unwrap();
            let served = self.ends[end].served;
            self.poll(end);
            if self.ends[end].served > served && !self.is_settling && self.random.chance(40) {
                self.post_send(end, false);
            }
        }
    }

    /// Checks all of an end's completions, and counts them.
    pub(super) fn poll(&mut self, end: usize) -> usize {
        let completions = self.endpoint(end).poll();
        for completion in &completions {
            let Completion { id, status, length, .. } = *completion;
            let what = match status {
                CompletionStatus::Success => "completions",
                CompletionStatus::Flushed => "completions, flushed",
                CompletionStatus::RetryExceeded => "completions, timed out",
                _ => "completions, failed",
            };
            self.note(what, format_args!("end {end}, {id:#x}: {status:?}, {length} bytes"));
            assert_eq!(completion.qp_number, self.endpoint(end).qp.number());
            let is_fine = status == CompletionStatus::Success || self.may_fail(end);
            assert!(is_fine, "end {end} failed for no reason: {completion:?}");
            if id >= RECEIVE {
                self.check_receive(end, completion);
            } else {
                self.check_send(end, completion);
            }
        }
        completions.len()
    }

    fn check_send(&mut self, end: usize, completion: &Completion) {
        let End { requests, ended, has_failed, qp_type, .. } = &mut self.ends[end];
        let (index, status) = (completion.id as usize, completion.status);
        assert!(index >= *ended, "request {index} of end {end} completed twice, or out of order");
        let is_reliable = *qp_type == QpType::Rc;
        for request in &mut requests[*ended..index] {
            assert!(!request.is_signalled, "a signalled request of end {end} gave no completion");
            assert!(!*has_failed, "a flushed request of end {end} gave no completion");
            request.succeed(is_reliable);
        }
        let request = &mut requests[index];
        assert!(!*has_failed || status == CompletionStatus::Flushed, "{status:?} after an error");
        if status == CompletionStatus::Success {
            assert!(request.is_signalled, "an unsignalled request of end {end} gave a completion");
            request.succeed(is_reliable);
        } else {
            *has_failed = true;
            // Freed with no deregistration, which would hide a loan that was not taken back.
            request.local.iter().for_each(|local| local.memory.buffer.free());
        }
        *ended = index + 1;
    }

    fn check_receive(&mut self, end: usize, completion: &Completion) {
        let (id, memory) = self.ends[end].receives.pop_front().expect("no receive was posted");
        assert_eq!(completion.id, id, "end {end}'s receives completed twice, or out of order");
        memory.memory.release();
        if completion.status != CompletionStatus::Success {
            return;
        }
        let End { qp_type, served, .. } = self.ends[end];
        let received = memory.gather();
        let start = if qp_type == QpType::Ud { ROUTE_HEADER } else { 0 };
        let is_it = |request: &Request| {
            let (opcode, tag, is_whole) = match request.operation {
                SendOperation::Send(tag) => {
                    (CompletionOpcode::Receive, tag, received[start..].starts_with(&request.data))
                }
                SendOperation::Write(_, Some(value)) => {
                    (CompletionOpcode::ReceiveWrite, Tag::Immediate(value), request.has_landed())
                }
                _ => return false,
            };
            (completion.opcode, completion.tag) == (opcode, tag)
                && completion.length as usize == start + request.data.len()
                && is_whole
                && !request.is_forbidden
        };
        let peer = self.ends[end].peer.expect("a message came before the peer was known");
        let requests = &self.ends[peer].requests;
        if qp_type != QpType::Rc {
            assert!(requests.iter().any(is_it), "end {end} got what nobody sent: {completion:?}");
            return self.tally.count("unreliable messages");
        }
        let mut unserved = requests[served..].iter();
        let place = unserved.position(Request::consumes_receive).map(|place| served + place);
        let place = place.unwrap_or_else(|| panic!("end {end} got one too many: {completion:?}"));
        assert!(is_it(&requests[place]), "end {end} got {completion:?} for request {place}");
        let is_write = |request: &&Request| matches!(request.operation, SendOperation::Write(..));
        let mut earlier_writes = requests[served..place].iter().filter(is_write);
        assert!(earlier_writes.all(Request::has_landed), "end {end}: a message overtook a WRITE");
        self.ends[end].served = place + 1;
        self.tally.count("reliable messages");
    }

    /// Checks what can be known only once both ends are gone.
    pub(super) fn check_history(&self, index: usize) {
        let end = &self.ends[index];
        let Some(peer) = end.peer.map(|peer| &self.ends[peer]) else { return };
        for (number, request) in end.requests.iter().enumerate() {
            let is_owed = end.qp_type == QpType::Rc && request.has_succeeded;
            let is_lost = is_owed && request.consumes_receive() && number >= peer.served;
            assert!(!is_lost, "request {number} of end {index} succeeded and never arrived");
            let Some(target) = &request.target else { continue };
            let is_write = matches!(request.operation, SendOperation::Write(..));
            let is_intact = target.buffer.with(|bytes| {
                let (before, rest) = bytes.split_at(MARGIN);
                let (middle, after) = rest.split_at(request.data.len());
                let closed = if is_write && request.is_forbidden { middle } else { &[] };
                before.iter().chain(closed).chain(after).all(|byte| *byte == BLANK)
            });
            assert!(is_intact, "request {number} of end {index} wrote where it may not");
        }
        if let Some(counter) = &peer.counter {
            let count = counter.buffer.with(|bytes| u64::from_ne_bytes(bytes.try_into().unwrap()));
            let is_only_peer = peer.peer == Some(index);
            assert!(!is_only_peer || count <= end.atomics, "an atomic of end {index} ran twice");
        }
    }
}

impl Request {
    fn succeed(&mut self, is_reliable: bool) {
        let operation = self.operation;
        let is_local_flaw = matches!(operation, SendOperation::Send(_));
        assert!(
            !(self.is_forbidden && (is_reliable || is_local_flaw)),
            "a forbidden {operation:?} succeeded"
        );
        self.has_succeeded = true;
        if let Some(local) = self.local.take() {
            local.memory.release();
            assert!(local.gather() == self.data, "{operation:?} left the wrong data in its memory");
        }
        if let Some(target) = self.target.as_ref().filter(|_| is_reliable) {
            assert!(self.has_landed(), "{operation:?} succeeded, and its target has other data");
            target.release();
        }
    }
}

impl End {
    /// What it is still owed, if anything.
    pub(super) fn owed_completion(&self) -> Option<&'static str> {
        let endpoint = self.endpoint.as_ref()?;
        let is_flushed = self.state() == QpState::Error;
        if self.requests[self.ended..].iter().any(|request| request.is_signalled) {
            Some("a send request's completion")
        } else if is_flushed && endpoint.shared_queue.is_none() && !self.receives.is_empty() {
            Some("a flushed receive")
        } else {
            None
        }
    }
}
