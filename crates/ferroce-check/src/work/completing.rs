//! Polling and arming, and the completions that the program is given.

use ferroce_transport::Memory;
use ferroce_types::{Completion, CompletionOpcode, CompletionStatus, QpType};

use super::Work;
use crate::{Object, Rule, Site};

fn is_receive(completion: &Completion) -> bool {
    matches!(completion.opcode, CompletionOpcode::Receive | CompletionOpcode::ReceiveWrite)
}

impl<M: Memory, A: Clone> Work<M, A> {
    /// Notes the start of a poll. Adds the queue pairs to [`release`](Self::release) to `due`, and
    /// gives how many late completions now come first. `None` if there is no such queue.
    #[inline]
    pub fn begin_poll(&mut self, queue: Object, due: &mut Vec<u32>) -> Option<usize> {
        let now = || self.findings.witness.now();
        let state = self.completion_queues.get_mut(&queue)?;
        state.note_poll();
        state.lateness.take_if(|wait| wait.poll(now()));
        for number in &self.holding {
            if let Some(qp) = self.queue_pairs.get_mut(number)
                && let Some(hold) = &mut qp.sends.hold
                && (!hold.is_stubborn || qp.facts.send_completions == Some(queue))
                && hold.wait.poll(now())
            {
                due.push(*number);
            }
        }
        Some(if state.lateness.is_none() { state.late.len() } else { 0 })
    }

    /// Turns the `completions` that the engine gave into up to `most` for the program.
    ///
    /// Only the order within one work queue is promised, so a send's completion may fall behind
    /// receives. A queue with a channel hides nothing, or the program could sleep for ever.
    #[inline]
    pub fn end_poll(&mut self, queue: Object, most: usize, completions: &mut Vec<Completion>) {
        let Self { findings, hostile, queue_pairs, completion_queues, .. } = self;
        let Some(state) = completion_queues.get_mut(&queue) else { return };
        let awaited = state.awaited.take();
        completions.retain_mut(|completion| {
            if is_receive(completion) {
                return true;
            }
            let qp = queue_pairs.get_mut(&completion.qp_number);
            if !qp.is_none_or(|qp| qp.sends.claim(completion)) {
                return false;
            }
            if state.late.is_empty() {
                let Some((site, hostile)) = state.delays_next.take().zip(hostile.as_mut()) else {
                    return true;
                };
                state.lateness = Some(hostile.gap(site, findings.witness.now()));
            }
            state.late.push_back(*completion);
            false
        });
        if state.lateness.is_none() || state.has_channel {
            let count = state.late.len().min(most - completions.len());
            completions.extend(state.late.drain(..count));
        }
        if completions.is_empty() {
            if let Some(posted) = awaited {
                state.until_polled.add(findings.report(
                    Rule::PollOnce,
                    &[("polled", findings.site()), ("posted", posted)],
                    format_args!("this poll found nothing yet, and the program never polled again"),
                ));
            }
            return;
        }
        if completions.iter().all(|completion| completion.status == CompletionStatus::Success) {
            state.until_success.withdraw();
        }
        self.follow_unmappings();
        completions.iter_mut().for_each(|completion| self.hand_over(queue, completion));
    }

    fn hand_over(&mut self, queue: Object, completion: &mut Completion) {
        let posted = if is_receive(completion) {
            self.retire_receive(completion)
        } else {
            let filled = |span| Self::note_filled(&mut self.filled, span);
            let qp = self.queue_pairs.get_mut(&completion.qp_number);
            qp.and_then(|qp| qp.sends.retire(completion, filled))
        };
        if completion.status != CompletionStatus::Success {
            self.handle_failure(queue, completion, posted);
        }
        if let Some(hostile) = &mut self.hostile {
            let qp = self.queue_pairs.get(&completion.qp_number);
            hostile.spoil(completion, qp.is_none_or(|qp| qp.facts.qp_type == QpType::Ud));
        }
    }

    #[cold]
    fn handle_failure(&mut self, queue: Object, completion: &Completion, posted: Option<Site>) {
        let Completion { id, status, qp_number, .. } = *completion;
        self.queue_pairs.entry(qp_number).and_modify(|qp| qp.is_live = false);
        let Some(posted) = posted.map(|site| ("posted", site)) else { return };
        let cause = match status {
            CompletionStatus::RnrRetryExceeded => Some((Rule::NoReceive, "found no receive")),
            CompletionStatus::RemoteAccess => {
                Some((Rule::RemoteRefusal, "has a remote key, range or right that is wrong"))
            }
            CompletionStatus::RemoteInvalidRequest => {
                Some((Rule::RemoteRefusal, "is too long for the peer's receive, or not allowed"))
            }
            CompletionStatus::LocalLength if is_receive(completion) => Some((
                Rule::BadBuffer,
                "is a receive too short for its message; on UD, 40 bytes of header come first",
            )),
            CompletionStatus::LocalLength => {
                Some((Rule::BadBuffer, "has a buffer of the wrong length for its operation"))
            }
            _ => None,
        };
        if let Some((rule, cause)) = cause {
            self.findings.report(rule, &[posted], format_args!("request {id:#x} {cause}"));
        }
        if self.hostile.is_some()
            && let Some(state) = self.completion_queues.get_mut(&queue)
        {
            state.until_success.add(self.findings.report(
                Rule::UndefinedField,
                &[("polled", self.findings.site()), posted],
                format_args!("a completion with status {status:?} had rubbish in its other fields"),
            ));
        }
    }

    /// Notes an arming, after which the program may sleep. Returns the queue pairs to
    /// [`release`](Self::release), or `None` if there is no such queue.
    pub fn arm(&mut self, queue: Object) -> Option<Vec<u32>> {
        let Self { findings, queue_pairs, completion_queues, holding, .. } = self;
        let state = completion_queues.get_mut(&queue)?;
        let is_due = state.users.iter().filter_map(|number| queue_pairs.get(number)).any(|qp| {
            let receives = qp.facts.shared_queue.is_some() || !qp.receives.posted.is_empty();
            qp.facts.send_completions == Some(queue) && qp.sends.awaits_completion()
                || qp.facts.receive_completions == Some(queue) && qp.is_live && receives
        });
        let alarm = state.note_arming(findings, is_due);
        // Until now, waits were planned for a program that polls, and may be long.
        let is_news = !std::mem::replace(&mut self.sleeps, true);
        let ends = |number: &u32| {
            is_news || queue_pairs[number].sends.hold.as_ref().is_some_and(|it| !it.is_stubborn)
        };
        let due = holding.iter().copied().filter(ends).collect();
        alarm.into_iter().for_each(|time| self.wake_by(time));
        Some(due)
    }

    /// Notes that the program has taken an event of a queue, which it may have been waiting for.
    pub fn note_event(&mut self, queue: Object, was_awaited: bool) {
        if let Some(queue) = self.completion_queues.get_mut(&queue) {
            queue.note_event(&mut self.findings, was_awaited);
        }
    }

    /// Reports that a queue has lost a completion.
    pub fn note_overrun(&mut self, queue: Object) {
        if let Some(queue) = self.completion_queues.get(&queue) {
            self.findings.report(
                Rule::CqOverrun,
                &[("made", queue.made)],
                format_args!(
                    "a queue of {} entries is full, and loses completions",
                    queue.capacity
                ),
            );
        }
    }
}
