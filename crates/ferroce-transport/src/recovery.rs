//! A requester's clocks: when to probe, when to spend a retry, and how long to wait after an RNR.
//!
//! On a lossless link nothing is timed, and the clock is never read, until the peer reports that it
//! dropped something. So a peer that is stopped in a debugger breaks no connection.

use std::sync::Arc;
use std::time::Duration;

use ferroce_types::{Instant, Mtu};

use crate::Congestion;

const LOSSLESS_PROBE: Duration = Duration::from_millis(2);
const LATEST_PROBE: Duration = Duration::from_secs(1);
/// Timers on a busy host fire late, so a shorter timeout would fail healthy connections.
const LEAST_TIMEOUT: Duration = Duration::from_millis(16);

/// What a timer asks the requester to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Expiry {
    /// Send the oldest packet again, free of charge.
    Probe,
    /// The same, at the cost of one retry.
    Timeout,
}

#[derive(Clone, Copy, Debug)]
struct Silence {
    probe_at: Instant,
    timeout_at: Option<Instant>,
    probes: u32,
}

/// Loss recovery for one requester. Sequence numbers are widened to 64 bits.
#[derive(Debug, Default)]
pub(crate) struct Recovery {
    /// The path, if it can lose packets.
    path: Option<Arc<Congestion>>,
    counted_busy: bool,
    /// On a lossless link, packets before this one may have been dropped.
    suspect_until: u64,
    /// Losses before this packet belong to an episode that has already shrunk the window.
    episode_end: u64,
    sample: Option<(u64, Instant)>,
    silence: Option<Silence>,
    /// Only one packet goes out until the peer answers.
    probing: bool,
    pub(crate) not_ready_until: Option<Instant>,
    pub(crate) timeouts: u8,
    pub(crate) not_ready_answers: u8,
}

impl Recovery {
    pub(crate) fn set_path(&mut self, path: Option<Arc<Congestion>>) {
        self.set_busy(false);
        self.path = path;
    }

    #[inline]
    pub(crate) fn is_lossy(&self) -> bool {
        self.path.is_some()
    }

    /// Whether silence about the packet `oldest` means anything.
    #[inline]
    pub(crate) fn is_timed(&self, oldest: u64) -> bool {
        self.is_lossy() || oldest < self.suspect_until
    }

    /// Whether no window, timer or wait has any say in what is sent.
    #[inline]
    pub(crate) fn is_calm(&self, oldest: u64) -> bool {
        !self.is_timed(oldest) && !self.probing && self.not_ready_until.is_none()
    }

    pub(crate) fn suspect(&mut self, until: u64) {
        self.suspect_until = until;
    }

    /// The packets that may be in flight.
    #[inline]
    pub(crate) fn window(&self, mtu: Mtu) -> u64 {
        match &self.path {
            _ if self.probing => 1,
            Some(path) => path.share(mtu),
            // A quarter of the sequence space keeps "ahead" and "behind" apart.
            None => 1 << 22,
        }
    }

    /// Notes that packets up to `end` are in flight; `fresh` if they were never sent before.
    pub(crate) fn handle_sent(&mut self, now: Instant, timeout: u8, end: u64, fresh: bool) {
        self.set_busy(true);
        if fresh && self.sample.is_none() {
            self.sample = Some((end, now));
        }
        if self.silence.is_none() {
            self.silence = Some(self.silence_from(now, timeout));
        }
    }

    /// Notes that the peer has answered for new packets.
    #[inline]
    pub(crate) fn handle_progress(&mut self) {
        self.timeouts = 0;
        self.not_ready_answers = 0;
        self.probing = false;
        self.silence = None;
    }

    /// Notes that `bytes` more, and all packets before `acknowledged`, arrived.
    pub(crate) fn handle_delivery(&mut self, now: Instant, acknowledged: u64, bytes: u64) {
        let Some(path) = &self.path else { return };
        path.handle_delivery(bytes);
        if let Some((_, sent_at)) = self.sample.take_if(|(end, _)| acknowledged >= *end) {
            path.handle_round_trip(now - sent_at);
        }
    }

    /// Notes that packets before `highest` go out again, with the one that is known to be `lost`.
    pub(crate) fn handle_resend(&mut self, lost: Option<u64>, highest: u64) {
        self.sample = None;
        if let Some(path) = self.path.as_ref().filter(|_| lost >= Some(self.episode_end)) {
            path.handle_loss();
            self.episode_end = highest;
        }
    }

    /// Stops sending until `now` plus the time that the RNR `code` stands for.
    pub(crate) fn handle_not_ready(&mut self, now: Instant, code: u8) {
        self.not_ready_until = Some(now + not_ready_delay(code));
        self.not_ready_answers = self.not_ready_answers.saturating_add(1);
        self.timeouts = 0;
        self.sample = None;
        self.silence = None;
        self.set_busy(false);
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.not_ready_until.or_else(|| {
            let Silence { probe_at, timeout_at, .. } = self.silence?;
            Some(timeout_at.map_or(probe_at, |timeout_at| timeout_at.min(probe_at)))
        })
    }

    /// Advances the timers, and says what is due. Returns the probes sent before, too.
    pub(crate) fn expire(&mut self, now: Instant, timeout: u8) -> Option<(Expiry, u32)> {
        self.not_ready_until.take_if(|until| *until <= now);
        if self.not_ready_until.is_some() || self.deadline()? > now {
            return None;
        }
        let interval = self.probe_interval();
        let silence = self.silence.as_mut()?;
        let probes = silence.probes;
        silence.probes = probes.saturating_add(1);
        silence.probe_at = now + (interval * (2 << probes.min(12))).min(LATEST_PROBE);
        self.probing = true;
        if silence.timeout_at.is_none_or(|timeout_at| timeout_at > now) {
            return Some((Expiry::Probe, probes));
        }
        silence.timeout_at = timeout_duration(timeout).map(|timeout| now + timeout);
        self.timeouts += 1;
        Some((Expiry::Timeout, probes))
    }

    /// Stops all timers, and leaves the window to others.
    pub(crate) fn stop(&mut self) {
        self.silence = None;
        self.not_ready_until = None;
        self.set_busy(false);
    }

    #[inline]
    pub(crate) fn set_busy(&mut self, busy: bool) {
        if let Some(path) = self.path.as_ref().filter(|_| busy != self.counted_busy) {
            if busy {
                path.enter()
            } else {
                path.leave()
            }
            self.counted_busy = busy;
        }
    }

    fn probe_interval(&self) -> Duration {
        self.path.as_ref().map_or(LOSSLESS_PROBE, |path| path.probe_interval())
    }

    fn silence_from(&self, now: Instant, timeout: u8) -> Silence {
        let timeout_at = timeout_duration(timeout).map(|timeout| now + timeout);
        Silence { probe_at: now + self.probe_interval(), timeout_at, probes: 0 }
    }
}

impl Drop for Recovery {
    fn drop(&mut self) {
        self.set_busy(false);
    }
}

fn timeout_duration(exponent: u8) -> Option<Duration> {
    (exponent != 0).then(|| Duration::from_nanos(4096 << exponent).max(LEAST_TIMEOUT))
}

/// Code 1 is 10 µs and code 2 is 20 µs. From there the times go up by turns to 1.5 times and to
/// twice an even code's, and code 0 stands for 32.
fn not_ready_delay(code: u8) -> Duration {
    let code = if code == 0 { 32 } else { code };
    let even = 10 << (code / 2);
    Duration::from_micros(if code % 2 == 1 && code > 1 { even * 3 / 2 } else { even })
}

#[cfg(test)]
mod tests {
    use super::not_ready_delay;

    #[test]
    fn not_ready_codes_have_the_standard_times() {
        let times = [0, 1, 2, 3, 4, 5, 12, 13, 31].map(|code| not_ready_delay(code).as_micros());
        assert_eq!(times, [655_360, 10, 20, 30, 40, 60, 640, 960, 491_520]);
    }
}
