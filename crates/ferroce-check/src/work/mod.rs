//! Work from its posting until the program has polled its completion.

mod completing;
mod receiving;
mod sending;

use std::collections::VecDeque;

use ferroce_transport::{Memory, Target};
use ferroce_types::{Gid, Instant, QpAttributes, QpMask, QpState};
use rustc_hash::FxHashMap;

use crate::completion_queue::CompletionQueue;
use crate::findings::{Findings, Provisional};
use crate::hostile::Hostile;
use crate::receive_queue::ReceiveQueue;
use crate::regions::{Regions, Span, overlap};
use crate::send_queue::SendQueue;
use crate::{Level, Object, QueuePairFacts, Rule, Site, Witness};

/// How many of the buffers that the device filled last are remembered.
const FILLED: usize = 64;

struct QueuePair<A> {
    facts: QueuePairFacts,
    made: Site,
    sends: SendQueue<A>,
    has_sent: bool,
    receives: ReceiveQueue,
    /// The port that it is connected to.
    peer: Option<(Option<Gid>, u16)>,
    /// Whether messages can reach it, as far as the program knows.
    is_live: bool,
    refused: [Provisional; 2],
}

/// The queues of one engine.
pub struct Work<M, A> {
    pub(crate) findings: Findings<M>,
    pub(crate) regions: Regions<M>,
    hostile: Option<Hostile>,
    queue_pairs: FxHashMap<u32, QueuePair<A>>,
    shared_queues: FxHashMap<Object, (ReceiveQueue, Provisional)>,
    completion_queues: FxHashMap<Object, CompletionQueue>,
    /// The queue pairs whose send queues stand still.
    holding: Vec<u32>,
    filled: VecDeque<Span>,
    /// Whether the program has ever armed a queue.
    sleeps: bool,
    unmappings: u64,
    /// The unreliable messages that had found no receive when one was last posted.
    dropped: u64,
    /// When the checker next needs the time, and whether the engine has been told.
    alarm: Option<(Instant, bool)>,
}

impl<M: Memory, A: Clone> Work<M, A> {
    pub(crate) fn new(findings: Findings<M>, hostility: Option<u64>) -> Self {
        Self {
            findings,
            regions: Regions::default(),
            hostile: hostility.map(Hostile::new),
            queue_pairs: FxHashMap::default(),
            shared_queues: FxHashMap::default(),
            completion_queues: FxHashMap::default(),
            holding: Vec::new(),
            filled: VecDeque::new(),
            sleeps: false,
            unmappings: 0,
            dropped: 0,
            alarm: None,
        }
    }

    /// The process.
    pub fn witness(&self) -> &std::sync::Arc<dyn Witness<M>> {
        &self.findings.witness
    }

    pub(crate) fn add_completion_queue(&mut self, queue: Object, capacity: u32, has_channel: bool) {
        let new = CompletionQueue::new(self.findings.site(), capacity, has_channel);
        self.completion_queues.insert(queue, new);
    }

    /// Notes a completion queue's new size.
    pub fn resize(&mut self, queue: Object, capacity: u32) {
        self.completion_queues.entry(queue).and_modify(|queue| queue.capacity = capacity);
    }

    pub(crate) fn add_shared_queue(&mut self, queue: Object, domain: Object) {
        self.shared_queues.insert(queue, (ReceiveQueue::new(Some(domain)), Provisional::default()));
    }

    pub(crate) fn remove_queue(&mut self, queue: Object) {
        self.completion_queues.remove(&queue);
        self.shared_queues.remove(&queue);
    }

    pub(crate) fn add_queue_pair(&mut self, facts: QueuePairFacts) {
        for queue in [facts.send_completions, facts.receive_completions].into_iter().flatten() {
            self.completion_queues.entry(queue).and_modify(|queue| queue.users.push(facts.number));
        }
        let qp = QueuePair {
            facts,
            made: self.findings.site(),
            sends: SendQueue::default(),
            has_sent: false,
            receives: ReceiveQueue::new(facts.domain),
            peer: None,
            is_live: false,
            refused: Default::default(),
        };
        self.queue_pairs.insert(facts.number, qp);
    }

    /// Forgets a queue pair and its work. Its completions may still be polled.
    pub fn remove_queue_pair(&mut self, number: u32) {
        let Some(QueuePair { facts, has_sent, receives, .. }) = self.queue_pairs.remove(&number)
        else {
            return;
        };
        self.holding.retain(|held| *held != number);
        for (queue, was_used, requests) in [
            (facts.send_completions, has_sent, facts.capacity.send_requests),
            (facts.receive_completions, receives.was_used, facts.capacity.receive_requests),
        ] {
            if let Some(queue) = queue.and_then(|queue| self.completion_queues.get_mut(&queue)) {
                queue.users.retain(|user| *user != number);
                queue.remove_demand(if was_used { requests } else { 0 });
            }
        }
    }

    pub(crate) fn modify(&mut self, number: u32, new: &QpAttributes, mask: QpMask) {
        let Some(qp) = self.queue_pairs.get_mut(&number) else { return };
        if mask.contains(QpMask::AV) {
            let gid = new.path.global.map(|route| route.destination);
            qp.peer = Some((gid, if gid.is_some() { 0 } else { new.path.destination_lid }));
        }
        if !mask.contains(QpMask::STATE) {
            return;
        }
        qp.is_live = !matches!(new.state, QpState::Reset | QpState::Init | QpState::Error);
        if new.state == QpState::Reset {
            qp.sends = SendQueue::default();
            qp.receives.posted.clear();
            self.holding.retain(|held| *held != number);
            if let Some(queue) = qp.facts.send_completions {
                let is_kept = |it: &ferroce_types::Completion| it.qp_number != number;
                self.completion_queues.entry(queue).and_modify(|queue| queue.late.retain(is_kept));
            }
        }
    }

    /// Notes that a region is gone, and reports the work that still needs it.
    pub fn deregister(&mut self, key: u32) {
        self.follow_unmappings();
        let site = self.findings.site();
        let Some(made) = self.regions.remove(key, site) else { return };
        let places = |posted| [("deregistered", site), ("posted", posted), ("registered", made)];
        let held = self.holding.iter().flat_map(|number| &self.queue_pairs[number].sends.held);
        for request in held.filter(|request| request.sges.iter().any(|sge| sge.key == key)) {
            self.findings.report(
                Rule::DestroyedInUse,
                &places(request.site),
                format_args!("a region is deregistered under request {:#x}", request.id),
            );
        }
        // Searching every queue at each call would take quadratic time in a large program.
        let live = self.queue_pairs.values().take(64).filter(|qp| qp.is_live);
        let mut oldest = live.filter_map(|qp| qp.receives.posted.front());
        if let Some(receive) = oldest.find(|receive| receive.first.key == key) {
            self.findings.report_as(
                Level::Note,
                Rule::DestroyedInUse,
                &places(receive.site),
                format_args!(
                    "a region is deregistered under a receive that a peer can still reach"
                ),
            );
        }
    }

    /// Reports the datagrams that still need an address handle that is being destroyed.
    pub fn remove_address(&mut self, is_it: impl Fn(&A) -> bool) {
        for request in self.holding.iter().flat_map(|number| &self.queue_pairs[number].sends.held) {
            if matches!(&request.target, Target::Datagram { address, .. } if is_it(address)) {
                // Many adapters copy the address at the post, and so forgive this.
                self.findings.report_as(
                    Level::Warning,
                    Rule::DestroyedInUse,
                    &[("destroyed", self.findings.site()), ("posted", request.site)],
                    format_args!("an address handle is destroyed under request {:#x}", request.id),
                );
            }
        }
    }

    /// Catches up with the memory that the program has given up.
    #[inline]
    pub(crate) fn follow_unmappings(&mut self) {
        while let Some((span, site)) = self.findings.witness.next_unmapping(&mut self.unmappings) {
            self.regions.unmap(&span, site);
        }
    }

    /// When [`handle_time`](Self::handle_time) is due, if that is news.
    #[inline]
    pub fn take_alarm(&mut self) -> Option<Instant> {
        let (time, is_known) = self.alarm.as_mut()?;
        (!std::mem::replace(is_known, true)).then_some(*time)
    }

    fn wake_by(&mut self, time: Instant) {
        if self.alarm.is_none_or(|(set, _)| time < set) {
            self.alarm = Some((time, false));
        }
    }

    /// Looks at the clock. Returns the queue pairs to [`release`](Self::release).
    pub fn handle_time(&mut self) -> Vec<u32> {
        let now = self.findings.witness.now();
        if self.alarm.take_if(|(time, _)| *time <= now).is_none() {
            self.alarm = self.alarm.map(|(time, _)| (time, false));
            return Vec::new();
        }
        let queues = self.completion_queues.values_mut();
        let mut later: Vec<_> =
            queues.filter_map(|it| it.note_time(&mut self.findings, now)).collect();
        let mut due = Vec::new();
        for number in &self.holding {
            let Some(hold) = &self.queue_pairs[number].sends.hold else { continue };
            if hold.wait.latest > now {
                later.push(hold.wait.latest);
            } else if let Some(hostile) = &mut self.hostile {
                hostile.note_timeout(hold.site);
                due.push(*number);
            }
        }
        later.into_iter().for_each(|time| self.wake_by(time));
        due
    }

    fn note_filled(filled: &mut VecDeque<Span>, span: Span) {
        if filled.front() != Some(&span) {
            filled.truncate(FILLED);
            filled.push_front(span);
        }
    }

    /// How many requests, outstanding or lately completed, have the device write in `span`.
    fn writers(&self, span: &Span) -> usize {
        let fetches = self.queue_pairs.values().flat_map(|qp| &qp.sends.fetches);
        let own = self.queue_pairs.values().map(|qp| &qp.receives);
        let queues = own.chain(self.shared_queues.values().map(|(queue, _)| queue));
        let receives = queues.flat_map(|queue| &queue.posted).map(|receive| &receive.span);
        let spans = fetches.map(|fetch| &fetch.local).chain(receives).chain(&self.filled);
        spans.filter(|other| overlap(other, span)).take(2).count()
    }
}
