//! Receives: their checks when they are posted, and when they complete.

use std::time::Duration;

use ferroce_transport::Memory;
use ferroce_types::{
    Access, Completion, CompletionOpcode, CompletionStatus, Errno, QpType, Result, Sge, error,
};

use super::Work;
use crate::receive_queue::Receive;
use crate::{Level, Object, Rule, Site};

/// How much of a receive's buffer is watched.
const WATCHED: u32 = 4096;

impl<M: Memory, A: Clone> Work<M, A> {
    /// How long to keep a thread that is about to post receives, so that a send can win a race.
    pub fn stall(&mut self, number: u32) -> Option<Duration> {
        let qp = self.queue_pairs.get(&number)?;
        let is_exposed = qp.is_live && qp.receives.posted.is_empty();
        self.hostile.as_mut().filter(|_| is_exposed)?.stall(self.findings.site())
    }

    /// Checks a receive, of which the transport has given its `verdict`. So far, `dropped`
    /// unreliable messages have found none.
    pub fn post_receive(
        &mut self,
        number: u32,
        (id, sges): (u64, &[Sge]),
        dropped: u64,
        verdict: &Result<()>,
    ) {
        let site = self.findings.site();
        let Some(qp) = self.queue_pairs.get_mut(&number) else { return };
        let (facts, places) = (qp.facts, [("posted", site), ("made", qp.made)]);
        if let Err(error) = verdict {
            if error.errno() == Errno::ENOMEM || sges.len() > facts.capacity.receive_sges as usize {
                let detail = format_args!("{}", error.cause());
                qp.refused[1].add(self.findings.report(Rule::OverCapacity, &places, detail));
            }
            return;
        }
        qp.refused[1].withdraw();
        let posted = qp.receives.posted.len() as u32;
        if matches!(facts.qp_type, QpType::Ud | QpType::Uc)
            && std::mem::replace(&mut self.dropped, dropped) < dropped
            && posted == 0
        {
            let detail = format_args!("a message was dropped just before this receive was posted");
            self.findings.report_as(Level::Warning, Rule::NoReceive, &places, detail);
        }
        let queue = facts.receive_completions.and_then(|it| self.completion_queues.get_mut(&it));
        if let Some(queue) = queue {
            if !std::mem::replace(&mut qp.receives.was_used, true) {
                queue.add_demand(&mut self.findings, facts.capacity.receive_requests);
            }
            if posted == queue.capacity {
                let work = format_args!("a receive queue that holds more receives than that");
                queue.report_too_small(&mut self.findings, site, work);
            }
        }
        let receive = self.new_receive(site, facts.domain, id, sges);
        self.queue_pairs.entry(number).and_modify(|qp| qp.receives.posted.push_back(receive));
    }

    /// Refuses a receive for which only completions that have not been polled have made room.
    pub fn receive_room(&self, number: u32) -> Result<()> {
        let Some(qp) = self.queue_pairs.get(&number).filter(|qp| qp.is_live) else { return Ok(()) };
        let most = qp.facts.capacity.receive_requests;
        if most > 0 && qp.receives.posted.len() >= most as usize {
            return Err(error!(ENOMEM, "the receive queue is full, with {most} requests"));
        }
        Ok(())
    }

    pub(crate) fn post_shared(
        &mut self,
        queue: Object,
        id: u64,
        sges: &[Sge],
        verdict: &Result<()>,
    ) {
        let site = self.findings.site();
        let Some((receives, refused)) = self.shared_queues.get_mut(&queue) else { return };
        if let Err(error) = verdict {
            let detail = format_args!("{}", error.cause());
            return refused.add(self.findings.report(
                Rule::OverCapacity,
                &[("posted", site)],
                detail,
            ));
        }
        refused.withdraw();
        let domain = receives.domain;
        let receive = self.new_receive(site, domain, id, sges);
        self.shared_queues.entry(queue).and_modify(|(queue, _)| queue.posted.push_back(receive));
    }

    fn new_receive(
        &mut self,
        site: Site,
        domain: Option<Object>,
        id: u64,
        sges: &[Sge],
    ) -> Receive {
        self.follow_unmappings();
        let check =
            |sge| self.regions.check(&mut self.findings, site, domain, sge, Access::LOCAL_WRITE);
        let spans = sges.iter().filter_map(check);
        let span = spans.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end));
        let (span, first) = (span.unwrap_or_default(), sges.first().copied().unwrap_or_default());
        let is_watched = self.hostile.as_mut().is_some_and(|hostile| hostile.count(site))
            && self.regions.is_private(&first);
        let snapshot = (is_watched && self.writers(&span) == 0).then(|| self.snapshot(&first));
        Receive { id, site, first, span, snapshot: snapshot.flatten() }
    }

    fn snapshot(&self, sge: &Sge) -> Option<Box<[u8]>> {
        let mut bytes = vec![0; sge.length.min(WATCHED) as usize];
        self.regions.read(sge, 0, &mut bytes).map(|()| bytes.into())
    }

    /// Ends the receive that `completion` is for, and gives the place where it was posted.
    pub(super) fn retire_receive(&mut self, completion: &Completion) -> Option<Site> {
        let Completion { id, qp_number, status, opcode, length, .. } = *completion;
        let receive = match self.queue_pairs.get_mut(&qp_number) {
            Some(qp) if qp.facts.capacity.receive_requests > 0 => qp.receives.retire(id),
            Some(super::QueuePair { facts, .. }) if facts.shared_queue.is_some() => {
                self.shared_queues.get_mut(&facts.shared_queue?)?.0.retire_shared(id)
            }
            _ => self.shared_queues.values_mut().find_map(|(queue, _)| queue.retire_shared(id)),
        }?;
        if status == CompletionStatus::LocalProtection {
            self.regions.check_kept(&mut self.findings, receive.site, &receive.first);
        }
        if status != CompletionStatus::Success || opcode != CompletionOpcode::Receive {
            return Some(receive.site);
        }
        self.regions.check_mapped(&mut self.findings, receive.site, &receive.first);
        // Only what lies beyond the message can show that somebody else wrote.
        if let Some(before) = &receive.snapshot
            && let Some(now) = self.snapshot(&receive.first)
            && before.get(length as usize..) != now.get(length as usize..)
            && self.writers(&receive.span) == 0
        {
            self.findings.report(
                Rule::ReceiveBufferChanged,
                &[("posted", receive.site)],
                format_args!(
                    "the buffer of receive {id:#x} changed beyond its {length}-byte message"
                ),
            );
        }
        Self::note_filled(&mut self.filled, receive.span);
        Some(receive.site)
    }
}
