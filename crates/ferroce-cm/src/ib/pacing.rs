//! Keeps a burst of requests to one host within what its socket holds.
//!
//! A MAD that finds the socket full is lost, and is not repeated for four seconds. So only a window
//! of requests is unanswered at a time. The peer's program may be in no hurry to answer, so the
//! window also opens again after a short silence.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use ferroce_types::Instant;

/// A socket of the default size holds about 300 MADs, and each request is followed by an RTU.
const WINDOW: u32 = 128;
const PATIENCE: Duration = Duration::from_millis(20);
const LEAST_SWEPT: usize = 64;

/// The requests on their way to other hosts, by communication ID.
#[derive(Debug, Default)]
pub(super) struct Pacer {
    hosts: BTreeMap<IpAddr, Window>,
    /// The hosts that requests wait for.
    crowded: BTreeSet<IpAddr>,
    /// With this many hosts, the quiet ones are forgotten.
    sweep_at: usize,
}

#[derive(Debug, Default)]
struct Window {
    unanswered: u32,
    /// When the unanswered requests stop counting.
    reopens: Instant,
    waiting: VecDeque<u32>,
}

impl Window {
    fn take_slot(&mut self, now: Instant) -> bool {
        if now >= self.reopens {
            self.unanswered = 0;
        }
        let free = self.unanswered < WINDOW;
        if free {
            self.unanswered += 1;
            self.reopens = now + PATIENCE;
        }
        free
    }
}

impl Pacer {
    /// Whether a request may leave now. If not, [`release`](Self::release) gives it later.
    pub(super) fn admit(&mut self, host: IpAddr, id: u32, now: Instant) -> bool {
        if self.hosts.len() >= self.sweep_at {
            self.hosts.retain(|_, window| now < window.reopens || !window.waiting.is_empty());
            self.sweep_at = LEAST_SWEPT.max(2 * self.hosts.len());
        }
        let window = self.hosts.entry(host).or_default();
        let admitted = window.waiting.is_empty() && window.take_slot(now);
        if !admitted {
            window.waiting.push_back(id);
            self.crowded.insert(host);
        }
        admitted
    }

    /// Frees the place of a request that was answered, or that no longer needed to leave.
    pub(super) fn settle(&mut self, host: IpAddr) {
        if let Some(window) = self.hosts.get_mut(&host) {
            window.unanswered = window.unanswered.saturating_sub(1);
        }
    }

    /// A request that has waited, and may leave now.
    pub(super) fn release(&mut self, now: Instant) -> Option<(IpAddr, u32)> {
        let has_slot =
            |host: &&IpAddr| self.hosts.get_mut(host).is_some_and(|it| it.take_slot(now));
        let host = *self.crowded.iter().find(has_slot)?;
        let waiting = &mut self.hosts.get_mut(&host)?.waiting;
        let id = waiting.pop_front()?;
        if waiting.is_empty() {
            *waiting = VecDeque::new();
            self.crowded.remove(&host);
        }
        Some((host, id))
    }

    /// When [`release`](Self::release) gives more without any answer.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.crowded.iter().map(|host| self.hosts[host].reopens).min()
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const HOST: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
    const OTHER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));

    #[test]
    fn requests_leave_in_order_as_answers_come_or_patience_ends() {
        let (mut pacer, start) = (Pacer::default(), Instant(1));
        let admitted = (0..3 * WINDOW).filter(|&id| pacer.admit(HOST, id, start)).count();
        assert_eq!(admitted, WINDOW as usize);
        assert!(pacer.admit(OTHER, 1000, start));
        assert_eq!(pacer.release(start), None);

        pacer.settle(HOST);
        assert_eq!([pacer.release(start), pacer.release(start)], [Some((HOST, WINDOW)), None]);

        let mut released = Vec::new();
        while let Some(deadline) = pacer.deadline() {
            let before = released.len();
            released.extend(std::iter::from_fn(|| pacer.release(deadline)).map(|(_, id)| id));
            assert!((1..=WINDOW as usize).contains(&(released.len() - before)));
        }
        assert_eq!(released, Vec::from_iter(WINDOW + 1..3 * WINDOW));
    }
}
