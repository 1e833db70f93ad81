//! Send requests: their checks when they are posted, their wait, and their start.

use ferroce_transport::{Memory, SendData, SendOperation, SendRequest};
use ferroce_types::{Access, Error, QpType, Result, SendFlags, Sge, error};

use super::Work;
use crate::hostile::Plan;
use crate::regions::{Span, overlap};
use crate::send_queue::{Held, Hold};
use crate::{Level, Rule, Site};

/// With this many send queues standing still, no other is stopped.
const MOST_HOLDS: usize = 64;
/// A buffer this small is worth a digest whenever it waits.
const SMALL: u64 = 256;

fn fetches(operation: &SendOperation) -> bool {
    use SendOperation::{CompareSwap, FetchAdd, Read};
    matches!(operation, Read(_) | CompareSwap { .. } | FetchAdd(..))
}

fn name(operation: &SendOperation) -> &'static str {
    match operation {
        SendOperation::Send(_) => "SEND",
        SendOperation::Write(..) | SendOperation::AtomicWrite(..) => "WRITE",
        SendOperation::Flush(..) => "FLUSH",
        SendOperation::Read(_) => "READ",
        SendOperation::CompareSwap { .. } | SendOperation::FetchAdd(..) => "atomic",
        SendOperation::LocalInvalidate(_) | SendOperation::BindWindow(_) => "request",
    }
}

fn sges<'a>(data: SendData<'a>) -> &'a [Sge] {
    if let SendData::Registered(sges) = data { sges } else { &[] }
}

fn length(data: SendData<'_>) -> u64 {
    match data {
        SendData::Registered(sges) => sges.iter().map(|sge| u64::from(sge.length)).sum(),
        SendData::Inline(pieces) => pieces.iter().map(|piece| piece.len() as u64).sum(),
    }
}

impl<M: Memory, A: Clone> Work<M, A> {
    /// How many more requests a send queue takes.
    pub fn send_room(&self, number: u32) -> Option<u32> {
        let qp = self.queue_pairs.get(&number)?;
        Some(qp.facts.capacity.send_requests.saturating_sub(qp.sends.outstanding()))
    }

    /// Checks a request, of which the transport has given its `verdict`. Returns whether to post it
    /// now. If not, [`release`](Self::release) gives it back.
    pub fn post_send(
        &mut self,
        number: u32,
        request: &SendRequest<'_, A>,
        verdict: Result<()>,
    ) -> Result<bool> {
        self.follow_unmappings();
        let site = self.findings.site();
        let Some(qp) = self.queue_pairs.get_mut(&number) else { return verdict.map(|()| true) };
        let (capacity, made) = (qp.facts.capacity, qp.made);
        let too_large = match request.data {
            SendData::Registered(sges) => sges.len() > capacity.send_sges as usize,
            SendData::Inline(_) => length(request.data) > capacity.inline_bytes.into(),
        };
        let refusal = match verdict {
            Err(error) if !too_large => return Err(error),
            Err(error) => Some(error),
            Ok(()) if qp.sends.outstanding() >= capacity.send_requests && qp.is_live => {
                Some(full(capacity.send_requests, qp.sends.awaits_completion()))
            }
            Ok(()) => None,
        };
        if let Some(error) = refusal {
            let (places, detail) = ([("posted", site), ("made", made)], error.cause());
            let tally = self.findings.report(Rule::OverCapacity, &places, format_args!("{detail}"));
            qp.refused[0].add(tally);
            return Err(error);
        }
        qp.refused[0].withdraw();
        self.check_buffers(number, request, site);
        self.enqueue(number, request, site);
        Ok(!self.hold(number, request, site))
    }

    /// Checks a request's memory, and its order against the READs and atomics before it.
    fn check_buffers(&mut self, number: u32, request: &SendRequest<'_, A>, site: Site) {
        let Self { findings, regions, queue_pairs, holding, .. } = self;
        let Some(qp) = queue_pairs.get_mut(&number) else { return };
        let (operation, domain) = (&request.operation, qp.facts.domain);
        if request.flags.contains(SendFlags::FENCE) {
            qp.sends.fence();
        }
        let there = |start: u64| start..start.saturating_add(length(request.data));
        if fetches(operation) {
            for sge in sges(request.data) {
                let source = match operation {
                    SendOperation::Read(remote) => Some((remote.key, there(remote.address))),
                    _ => None,
                };
                if let Some(span) = regions.check(findings, site, domain, sge, Access::LOCAL_WRITE)
                {
                    qp.sends.add_fetch(site, span, source);
                }
            }
            return;
        }
        let sends = &queue_pairs[&number].sends;
        for sge in sges(request.data) {
            let Some(span) = regions.check(findings, site, domain, sge, Access::empty()) else {
                continue;
            };
            let others = holding.iter().filter(|other| **other != number);
            let elsewhere = others.filter_map(|other| queue_pairs[other].sends.held_fetch(&span));
            let here = sends.unfenced_fetches().filter(|fetch| overlap(&fetch.local, &span));
            if let Some(fetch) = here.chain(elsewhere).next() {
                findings.report(
                    Rule::MissingFence,
                    &[("posted", site), ("the buffer's filling was posted", fetch.site)],
                    format_args!(
                        "a {} takes its data from a buffer that a READ or an atomic has yet to fill",
                        name(operation)
                    ),
                );
            }
        }
        if let SendOperation::Write(remote, _) = operation
            && let Some(fetch) = sends.unfenced_fetches().find(|fetch| {
                let is_hit = |(key, source): &(u32, Span)| {
                    *key == remote.key && overlap(source, &there(remote.address))
                };
                fetch.remote.as_ref().is_some_and(is_hit)
            })
        {
            findings.report(
                Rule::ReadOvertaken,
                &[("posted", site), ("the READ was posted", fetch.site)],
                format_args!("a WRITE aims at {:#x}, which a READ has yet to read", remote.address),
            );
        }
    }

    /// Gives a request its slot, and checks the room for its completion.
    fn enqueue(&mut self, number: u32, request: &SendRequest<'_, A>, site: Site) {
        let Some(qp) = self.queue_pairs.get_mut(&number) else { return };
        let is_signalled = qp.facts.signal_all || request.flags.contains(SendFlags::SIGNALED);
        qp.sends.push(request.id, site, is_signalled);
        let queue = qp.facts.send_completions.and_then(|it| self.completion_queues.get_mut(&it));
        let (Some(queue), depth) = (queue, qp.facts.capacity.send_requests) else { return };
        if is_signalled {
            queue.note_signalled(&self.findings);
        }
        if !std::mem::replace(&mut qp.has_sent, true) {
            queue.add_demand(&mut self.findings, depth);
        }
        if depth > queue.capacity && qp.sends.signalled_run == queue.capacity + 1 {
            let work = format_args!("a send queue of {depth}, whose requests are all signalled");
            queue.report_too_small(&mut self.findings, site, work);
        }
    }

    /// Returns whether the request waits.
    fn hold(&mut self, number: u32, request: &SendRequest<'_, A>, site: Site) -> bool {
        let Some(hostile) = &mut self.hostile else { return false };
        let is_early = hostile.count(site);
        let is_behind = self.holding.contains(&number);
        if !is_behind
            && (self.overtake(number, request, site) || !self.begin_hold(number, request, site))
        {
            return false;
        }
        let is_watched = is_early || !is_behind || length(request.data) <= SMALL;
        let digest = is_watched.then(|| self.regions.digest(sges(request.data))).flatten();
        let held = Held::new(request, site, digest);
        self.queue_pairs.entry(number).and_modify(|qp| qp.sends.held.push_back(held));
        true
    }

    fn begin_hold(&mut self, number: u32, request: &SendRequest<'_, A>, site: Site) -> bool {
        let Self { findings, hostile: Some(hostile), queue_pairs, completion_queues, .. } = self
        else {
            return false;
        };
        let Some(qp) = queue_pairs.get_mut(&number).filter(|qp| qp.is_live) else { return false };
        let sleeps = self.sleeps || sges(request.data).is_empty();
        let plan = hostile.plan(site, sleeps, || findings.witness.now());
        let Some(Plan { wait, splits, completes_late }) =
            plan.filter(|_| self.holding.len() < MOST_HOLDS)
        else {
            return false;
        };
        let is_stubborn = fetches(&request.operation);
        let queue = qp.facts.send_completions.and_then(|it| completion_queues.get_mut(&it));
        // The end of a WRITE must give no completion unless it fails, and find room if it does.
        let splits = splits
            && matches!(qp.facts.qp_type, QpType::Rc | QpType::XrcSend)
            && !qp.facts.signal_all
            && queue.as_ref().is_some_and(|queue| queue.has_spare_entry());
        qp.sends.hold = Some(Hold { wait, site, is_stubborn, splits });
        if let Some(queue) = queue {
            if qp.sends.signalled_run > 0 {
                queue.awaited = Some(site);
                queue.delays_next = completes_late.then_some(site);
            }
            if is_stubborn {
                let what = name(&request.operation);
                let detail = format_args!("the program never polled for this {what}'s completion");
                queue.until_polled.add(findings.report(
                    Rule::EarlyRead,
                    &[("posted", site)],
                    detail,
                ));
            }
        }
        self.holding.push(number);
        self.wake_by(wait.latest);
        true
    }

    /// Lets a request pass the WRITEs that wait on other queue pairs to the same port. Returns
    /// whether there are any.
    fn overtake(&mut self, number: u32, request: &SendRequest<'_, A>, site: Site) -> bool {
        let Self { findings, hostile: Some(hostile), queue_pairs, holding, .. } = self else {
            return false;
        };
        if holding.is_empty() || fetches(&request.operation) {
            return false;
        }
        let (peer, mut any) = (queue_pairs[&number].peer, false);
        for other in holding.iter() {
            // Requests from one place are stripes, and none announces another.
            let is_data =
                |it: &&Held<A>| matches!(it.operation, SendOperation::Write(..)) && it.site != site;
            if let Some(qp) = queue_pairs.get_mut(other).filter(|qp| qp.peer == peer)
                && let Some(write) = qp.sends.held.iter().take(4).find(is_data)
                && let Some(hold) = &mut qp.sends.hold
            {
                if !std::mem::replace(&mut hold.is_stubborn, true) {
                    let gap = hostile.gap(hold.site, findings.witness.now());
                    (hold.wait.polls, hold.wait.earliest) = (gap.polls, gap.earliest);
                    hold.wait.latest = hold.wait.latest.max(gap.latest);
                }
                findings.report(
                    Rule::OrderAcrossQps,
                    &[("posted", site), ("the WRITE was posted", write.site)],
                    format_args!(
                        "this {} arrived before an earlier WRITE of another queue pair",
                        name(&request.operation)
                    ),
                );
                any = true;
            }
        }
        any
    }

    /// The queue pairs that have requests to [`release`](Self::release).
    pub fn holding(&self) -> Vec<u32> {
        self.holding.clone()
    }

    /// Notes that a queue pair is about to stop, whatever it has yet to send.
    pub fn note_stop(&mut self, number: u32) {
        if let Some(request) = self.queue_pairs.get(&number).and_then(|qp| qp.sends.held.back()) {
            self.findings.report(
                Rule::AbandonedWork,
                &[("stopped", self.findings.site()), ("posted", request.site)],
                format_args!(
                    "a queue pair is stopped before its {} is done",
                    name(&request.operation)
                ),
            );
        }
    }

    /// Ends a send queue's wait, and gives the requests to post, in order. Unless it must give
    /// `all`, it may give the end of a WRITE and keep the rest a little longer.
    pub fn release(&mut self, number: u32, all: bool) -> Vec<Held<A>> {
        self.follow_unmappings();
        let Some(qp) = self.queue_pairs.get_mut(&number) else { return Vec::new() };
        let Some(hold) = qp.sends.hold.take() else { return Vec::new() };
        let mut held = std::mem::take(&mut qp.sends.held);
        held.iter_mut().for_each(|request| self.check_unchanged(request));
        if hold.splits
            && !all
            && let Some(hostile) = &mut self.hostile
            && let Some(qp) = self.queue_pairs.get_mut(&number)
            && let Some(end) = held.front_mut().and_then(Held::split_end)
        {
            let detail = format_args!("the end of this WRITE landed before its start");
            self.findings.report(Rule::ByteOrder, &[("posted", end.site)], detail);
            let wait = hostile.gap(hold.site, self.findings.witness.now());
            (qp.sends.held, qp.sends.hold) = (held, Some(Hold { wait, splits: false, ..hold }));
            self.wake_by(wait.latest);
            return vec![end];
        }
        self.holding.retain(|other| *other != number);
        held.into()
    }

    /// The peer cannot have seen a request that was held, so nothing excuses a change.
    fn check_unchanged(&mut self, request: &mut Held<A>) {
        let Held { id, operation, sges, site, digest, .. } = request;
        sges.iter().for_each(|sge| self.regions.check_mapped(&mut self.findings, site, sge));
        let Some(before) = digest.take() else { return };
        if self.regions.digest(sges).is_none_or(|now| now == before) {
            return;
        }
        let spans = sges.iter().filter_map(|sge| self.regions.span_of(sge));
        let writers = spans.map(|span| self.writers(&span)).max().unwrap_or(0);
        let bytes = length(SendData::Registered(sges));
        let (level, remark) = match operation {
            // Benchmarks aim many results at one buffer, and look at none.
            _ if fetches(operation) && writers > 1 => return,
            _ if !fetches(operation) && writers > 0 => {
                (Level::Warning, ", and other work lands in them")
            }
            // A counter that is published as it stands may be meant.
            SendOperation::Write(..) if bytes <= 8 => (Level::Warning, ""),
            _ => (Level::Error, ""),
        };
        self.findings.report_as(
            level,
            Rule::BufferChanged,
            &[("posted", site)],
            format_args!(
                "the {bytes} bytes of {} {id:#x} changed before the device had started it{remark}",
                name(operation)
            ),
        );
    }
}

fn full(requests: u32, any_signalled: bool) -> Error {
    let remark = if any_signalled { "" } else { ", and none of them is signalled" };
    error!(ENOMEM, "the send queue is full, with {requests} requests{remark}")
}
