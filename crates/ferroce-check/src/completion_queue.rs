//! A completion queue as the program uses it: its size, its polls and its arming.

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

use ferroce_types::{Completion, Instant};

use crate::findings::{Findings, Provisional};
use crate::hostile::Wait;
use crate::{Level, Rule, Site};

/// A program that has not polled for this long after arming is likely to be asleep.
const ASLEEP: Duration = Duration::from_secs(2);

/// An arming that a completion could have come just before, with no poll since.
struct Arming {
    site: Site,
    thread: usize,
    /// `None` once that time has passed.
    asleep_at: Option<Instant>,
}

pub(crate) struct CompletionQueue {
    pub made: Site,
    pub capacity: u32,
    pub has_channel: bool,
    /// The numbers of the queue pairs that use it.
    pub users: Vec<u32>,
    /// The sizes of the work queues that have been posted to, together.
    demand: u64,
    was_polled: bool,
    /// Whether it has been armed since the program last took its event.
    is_armed: bool,
    arming: Option<Arming>,
    /// Where a request was posted that is held, and that no poll has looked for yet.
    pub awaited: Option<Site>,
    /// Suspicions that end when the program looks again, and when a request succeeds.
    pub until_polled: Provisional,
    pub until_success: Provisional,
    /// Where a request was posted whose completion is to come late.
    pub delays_next: Option<Site>,
    /// Completions of send requests that are kept back, and until when.
    pub late: VecDeque<Completion>,
    pub lateness: Option<Wait>,
}

impl CompletionQueue {
    pub fn new(made: Site, capacity: u32, has_channel: bool) -> Self {
        Self {
            made,
            capacity,
            has_channel,
            users: Vec::new(),
            demand: 0,
            was_polled: false,
            is_armed: false,
            arming: None,
            awaited: None,
            until_polled: Provisional::default(),
            until_success: Provisional::default(),
            delays_next: None,
            late: VecDeque::new(),
            lateness: None,
        }
    }

    /// Counts a work queue that has come into use. Many programs share a smaller queue on purpose.
    pub fn add_demand<M>(&mut self, findings: &mut Findings<M>, requests: u32) {
        let (before, capacity) = (self.demand, u64::from(self.capacity));
        self.demand += u64::from(requests);
        if before <= capacity && self.demand > capacity && requests <= self.capacity {
            findings.report_as(
                Level::Note,
                Rule::CqTooSmall,
                &[("made", self.made)],
                format_args!("a queue of {capacity} entries serves work queues of {}", self.demand),
            );
        }
    }

    pub fn has_spare_entry(&self) -> bool {
        self.demand < self.capacity.into()
    }

    pub fn remove_demand(&mut self, requests: u32) {
        self.demand = self.demand.saturating_sub(requests.into());
    }

    /// Reports that one work queue alone can overrun it.
    pub fn report_too_small<M>(&self, findings: &mut Findings<M>, at: Site, work: fmt::Arguments) {
        findings.report(
            Rule::CqTooSmall,
            &[("made", self.made), ("posted", at)],
            format_args!("a queue of {} entries serves {work}", self.capacity),
        );
    }

    #[inline]
    pub fn note_poll(&mut self) {
        (self.was_polled, self.arming) = (true, None);
        self.until_polled.withdraw();
    }

    /// Notes an arming, while a completion may be `due`. Returns when to look at it again.
    pub fn note_arming<M>(&mut self, findings: &Findings<M>, due: bool) -> Option<Instant> {
        self.awaited = None;
        self.until_polled.withdraw();
        let was_armed = std::mem::replace(&mut self.is_armed, true);
        if !std::mem::take(&mut self.was_polled) || was_armed || !due || !self.has_channel {
            return None;
        }
        let asleep_at = Some(findings.witness.now() + ASLEEP);
        let thread = findings.witness.thread();
        self.arming = Some(Arming { site: findings.site(), thread, asleep_at });
        asleep_at
    }

    /// Notes a signalled request. Its completion wakes the thread that has just armed the queue.
    #[inline]
    pub fn note_signalled<M>(&mut self, findings: &Findings<M>) {
        self.arming.take_if(|arming| arming.thread == findings.witness.thread());
    }

    /// Notes that the program has taken an event, which it may have been waiting for.
    pub fn note_event<M>(&mut self, findings: &mut Findings<M>, was_awaited: bool) {
        self.is_armed = false;
        // The thread that armed it may be about to poll while another takes the event.
        let slept = |arming: &mut Arming| was_awaited && arming.thread == findings.witness.thread();
        if let Some(Arming { site, .. }) = self.arming.take_if(slept) {
            self.report_sleep(findings, site, Level::Error, "waited for");
        }
    }

    /// Returns when to look again.
    pub fn note_time<M>(&mut self, findings: &mut Findings<M>, now: Instant) -> Option<Instant> {
        let Arming { site, asleep_at, .. } = self.arming.as_mut()?;
        if asleep_at.take_if(|time| *time <= now).is_none() {
            return *asleep_at;
        }
        // It may only be busy, and poll before it sleeps.
        let site = *site;
        self.report_sleep(findings, site, Level::Warning, "not polled for two seconds");
        None
    }

    fn report_sleep<M>(&self, findings: &mut Findings<M>, armed: Site, level: Level, then: &str) {
        findings.report_as(
            level,
            Rule::MissedWakeup,
            &[("armed", armed), ("made", self.made)],
            format_args!("a queue with work outstanding is polled, armed, and then {then}"),
        );
    }
}
