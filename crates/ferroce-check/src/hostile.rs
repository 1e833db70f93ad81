//! The hostile device's decisions: how long work waits, what overtakes it, and what rubbish is.
//!
//! A bug shows at a place in the program, so the first calls from each place get the worst of it.
//! Waiting costs the program little if its next polls end the wait, so those places are tried
//! again and again. Places where only the clock ends it are tried ever more seldom and briefly.

use std::time::Duration;

use ferroce_types::{Completion, CompletionOpcode, CompletionStatus, Instant, Tag};
use rustc_hash::FxHashMap;

use crate::Site;

/// This many requests from each place are always held.
const ALWAYS: u64 = 8;
/// This many are held for [`LINGER`] however often the program polls.
const LINGERING: u64 = 3;
const LINGER: Duration = Duration::from_micros(500);
/// The longest that work waits for a program that polls, and for one that sleeps until an event.
const LONGEST: [Duration; 2] = [Duration::from_millis(200), Duration::from_millis(2)];
const BRIEFEST: Duration = Duration::from_micros(100);
/// How long the posting of a first receive takes.
const STALL: Duration = Duration::from_millis(3);

/// Until when something is kept back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Wait {
    /// How many more polls must come.
    pub polls: u32,
    /// Polls do not end it before this.
    pub earliest: Instant,
    /// It ends at this, with no poll.
    pub latest: Instant,
}

impl Wait {
    /// Counts a poll, and returns whether the wait is over.
    pub fn poll(&mut self, now: Instant) -> bool {
        self.polls = self.polls.saturating_sub(1);
        now >= self.latest || self.polls == 0 && now >= self.earliest
    }
}

/// What is to become of a request that is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Plan {
    pub wait: Wait,
    /// Whether a long WRITE lands its end first.
    pub splits: bool,
    /// Whether its completion comes late too.
    pub completes_late: bool,
}

struct Place {
    calls: u64,
    /// How often only the clock ended a wait.
    timeouts: u32,
    random: Random,
}

pub(crate) struct Hostile {
    places: FxHashMap<u64, Place>,
    /// Seeds each new place, so that what one place does leaves the others' decisions alone.
    seeds: Random,
    rubbish: Random,
}

impl Hostile {
    pub fn new(seed: u64) -> Self {
        Self { places: FxHashMap::default(), seeds: Random(seed), rubbish: Random(!seed) }
    }

    /// Counts a call, and returns whether it is among its place's first.
    pub fn count(&mut self, site: Site) -> bool {
        let place = self.place(site);
        place.calls += 1;
        place.calls <= ALWAYS
    }

    /// Whether to hold the request that was just counted. The program may be one that `sleeps`.
    pub fn plan(
        &mut self,
        site: Site,
        sleeps: bool,
        now: impl FnOnce() -> Instant,
    ) -> Option<Plan> {
        let Place { calls, timeouts, random } = self.place(site);
        let odds = if *timeouts == 0 { 16 } else { (*calls / ALWAYS).max(16) };
        if *calls > ALWAYS && !random.next().is_multiple_of(odds) {
            return None;
        }
        let (now, bits) = (now(), random.next());
        let longest = LONGEST[usize::from(sleeps)] / (1 << (3 * *timeouts).min(30));
        Some(Plan {
            wait: Wait {
                polls: 2 + (bits % 4) as u32,
                earliest: if *calls <= LINGERING { now + LINGER } else { Instant(0) },
                latest: now + longest.max(BRIEFEST),
            },
            splits: *calls <= LINGERING || bits & 0x10 != 0,
            completes_late: *calls <= LINGERING || bits & 0x20 != 0,
        })
    }

    /// A wait long enough for the peer to act on what has gone ahead.
    pub fn gap(&mut self, site: Site, now: Instant) -> Wait {
        let is_early = self.place(site).calls <= LINGERING;
        let earliest = if is_early { now + 4 * LINGER } else { Instant(0) };
        Wait { polls: 16, earliest, latest: earliest.max(now + BRIEFEST) }
    }

    pub fn note_timeout(&mut self, site: Site) {
        let place = self.place(site);
        place.timeouts = place.timeouts.saturating_add(1).min(10);
    }

    /// How long to keep a thread that is about to post a connected queue pair's only receive.
    pub fn stall(&mut self, site: Site) -> Option<Duration> {
        let place = self.place(site);
        place.calls += 1;
        (place.calls <= LINGERING).then_some(STALL)
    }

    /// Fills the fields that `ibv_poll_cq` leaves undefined.
    pub fn spoil(&mut self, completion: &mut Completion, is_datagram: bool) {
        use CompletionOpcode::{Read, Receive, ReceiveWrite, Send, Write};
        let bits = self.rubbish.next() | 0x0101_0101_0101_0101;
        let receives = matches!(completion.opcode, Receive | ReceiveWrite);
        let failed = completion.status != CompletionStatus::Success;
        if failed || matches!(completion.opcode, Send | Write) {
            completion.length = bits as u32;
        }
        if failed || !receives {
            completion.source_qp = (bits >> 32) as u32 & 0xff_ffff;
        }
        if failed || !receives || !is_datagram {
            (completion.source_lid, completion.service_level) = (bits as u16, bits as u8 & 0xf);
        }
        if failed {
            let others = if receives { [Send, Write, Read] } else { [Receive; 3] };
            completion.opcode = others[(bits >> 58) as usize % 3];
            completion.tag = Tag::Immediate((bits >> 16) as u32);
        }
    }

    fn place(&mut self, site: Site) -> &mut Place {
        let new = || Place { calls: 0, timeouts: 0, random: Random(self.seeds.next()) };
        self.places.entry(site.id).or_insert_with(new)
    }
}

/// SplitMix64.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Stack;

    /// The plans for requests from one place, whose address differs from run to run.
    fn plans(seed: u64, id: u64, count: usize, times_out: bool) -> Vec<Option<Plan>> {
        let site: Site = Box::leak(Box::new(Stack { id, frames: Box::default() }));
        let mut hostile = Hostile::new(seed);
        let plan = |_| {
            hostile.count(site);
            let plan = hostile.plan(site, false, || Instant(1));
            if times_out && plan.is_some() {
                hostile.note_timeout(site);
            }
            plan
        };
        (0..count).map(plan).collect()
    }

    #[test]
    fn the_seed_alone_decides() {
        assert_eq!(plans(5, 1, 1000, false), plans(5, 2, 1000, false));
        assert_ne!(plans(5, 1, 1000, false), plans(6, 1, 1000, false));
        assert!(plans(7, 1, ALWAYS as usize, true).iter().all(Option::is_some));
    }

    #[test]
    fn a_program_that_never_polls_loses_little_time() {
        let waits = plans(1, 1, 1_000_000, true).into_iter().flatten();
        let lost: Duration = waits.map(|plan| plan.wait.latest - Instant(1)).sum();
        assert!(lost < Duration::from_millis(300), "{lost:?}");
    }
}
