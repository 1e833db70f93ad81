//! A requester's clocks: when to probe, when to spend a retry, and how long to wait after an RNR.
//!
//! On a lossless link nothing is timed, and the clock is never read, until the peer reports that it
//! dropped something. So a peer that is stopped in a debugger breaks no connection.

use std::sync::Arc;
use std::time::Duration;

use ferroce_types::Instant;

use crate::Path;
use crate::congestion::Sending;
use crate::path::{Burst, Share};

const LOSSLESS_PROBE: Duration = Duration::from_millis(2);
const LATEST_PROBE: Duration = Duration::from_secs(1);
/// Timers on a busy host fire late, so a shorter timeout would fail healthy connections.
const LEAST_TIMEOUT: Duration = Duration::from_millis(16);
/// Silence is more often a peer that was not scheduled than a loss, so this many probes cost nothing
/// but a packet.
const TAIL_PROBES: u32 = 3;

/// What a timer asks the requester to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Expiry {
    /// Send the newest packet again. The answer shows whether any is missing.
    TailProbe,
    /// Go back to the oldest packet, which counts as lost.
    Repeat,
}

#[derive(Clone, Copy, Debug)]
struct Silence {
    probe_at: Instant,
    timeout_at: Option<Instant>,
    probes: u32,
}

/// A burst whose round trip is being timed.
#[derive(Clone, Copy, Debug)]
struct Sample {
    end: u64,
    sent_at: Instant,
    sending: Sending,
}

/// Loss recovery for one requester. Sequence numbers are widened to 64 bits.
#[derive(Debug, Default)]
pub(crate) struct Recovery {
    /// Its part of the path, if that can lose packets.
    share: Option<Share>,
    /// On a lossless link, packets before this one may have been dropped.
    suspect_until: u64,
    sample: Option<Sample>,
    silence: Option<Silence>,
    /// Only one packet goes out until the peer answers.
    probing: bool,
    /// The next packet is a probe, and waits for no window.
    owes_probe: bool,
    pub(crate) not_ready_until: Option<Instant>,
    pub(crate) timeouts: u8,
    pub(crate) not_ready_answers: u8,
}

impl Recovery {
    pub(crate) fn set_path(&mut self, path: Option<Arc<Path>>) {
        self.share = path.map(Share::new);
    }

    #[inline]
    pub(crate) fn is_lossy(&self) -> bool {
        self.share.is_some()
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

    /// Whether the peer has been silent for longer than one lost packet explains.
    pub(crate) fn is_unanswered(&self) -> bool {
        self.probing || self.silence.is_some_and(|silence| silence.probes >= TAIL_PROBES)
    }

    pub(crate) fn suspect(&mut self, until: u64) {
        self.suspect_until = until;
    }

    /// The packets that may be in flight, whatever the path allows.
    #[inline]
    pub(crate) fn window(&self) -> u64 {
        // A quarter of the sequence space keeps "ahead" and "behind" apart.
        if self.probing { 1 } else { 1 << 22 }
    }

    /// How many bytes of `burst` the path takes now, with `in_flight` packets ahead of it. With
    /// none, the queue pair `number` waits for its turn.
    pub(crate) fn admit(&mut self, number: u32, burst: Burst, in_flight: u64) -> Option<u32> {
        let is_probe = std::mem::take(&mut self.owes_probe);
        let Some(share) = self.share.as_mut().filter(|_| !is_probe) else {
            return Some(burst.length);
        };
        let length = share.admit(number, burst);
        if length.is_none() && in_flight == 0 {
            // The peer cannot answer what has not been sent.
            self.silence = None;
        }
        length
    }

    /// Whether the unreliable queue pair `number` may send. If not, it waits for its turn.
    pub(crate) fn admit_unreliable(&mut self, number: u32) -> bool {
        self.share.as_mut().is_none_or(|share| share.admit_unreliable(number))
    }

    /// Notes that packets up to `end` are in flight; `fresh` if they were never sent before.
    pub(crate) fn handle_sent(&mut self, now: Instant, timeout: u8, end: u64, is_fresh: bool) {
        if self.sample.is_none_or(|sample| sample.end == end) {
            let sending = match self.silence {
                _ if is_fresh => Sending::First,
                Some(Silence { probes: 1.., .. }) => Sending::AfterSilence,
                _ => Sending::AfterLoss,
            };
            self.sample = Some(Sample { end, sent_at: now, sending });
        }
        self.await_answer(now, timeout);
    }

    /// Starts the timers, unless they run.
    pub(crate) fn await_answer(&mut self, now: Instant, timeout: u8) {
        if self.silence.is_none() {
            let (probe_at, timeout_at) =
                (now + self.probe_interval(), self.timeout_from(now, timeout));
            self.silence = Some(Silence { probe_at, timeout_at, probes: 0 });
        }
    }

    /// Notes that the peer has answered for new packets.
    #[inline]
    pub(crate) fn handle_progress(&mut self) {
        self.timeouts = 0;
        self.not_ready_answers = 0;
        (self.probing, self.owes_probe) = (false, false);
        self.silence = None;
    }

    /// Notes that the packets before `acknowledged` have arrived, and those up to `next` may yet.
    pub(crate) fn handle_delivery(&mut self, now: Instant, acknowledged: u64, next: u64) {
        let Some(share) = &mut self.share else { return };
        share.release(next - acknowledged, Some(now));
        if let Some(sample) = self.sample.take_if(|sample| acknowledged >= sample.end) {
            share.path().handle_sample(now - sample.sent_at, sample.sending);
        }
    }

    /// Notes that `packet` was lost, or marked by a congested switch.
    pub(crate) fn handle_congestion(&mut self, now: Instant, packet: u64) {
        if let Some(share) = &mut self.share {
            share.handle_congestion(now, packet);
        }
    }

    /// Notes that whatever is in flight will be sent again, or never.
    pub(crate) fn handle_rewind(&mut self) {
        self.sample = None;
        if let Some(share) = &mut self.share {
            share.release(0, None);
        }
    }

    /// Stops sending until `now` plus the time that the RNR `code` stands for.
    pub(crate) fn handle_not_ready(&mut self, now: Instant, code: u8) {
        self.not_ready_until = Some(now + not_ready_delay(code));
        self.not_ready_answers = self.not_ready_answers.saturating_add(1);
        self.timeouts = 0;
        self.silence = None;
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.not_ready_until.or_else(|| {
            let Silence { probe_at, timeout_at, .. } = self.silence?;
            Some(timeout_at.map_or(probe_at, |timeout_at| timeout_at.min(probe_at)))
        })
    }

    /// Advances the timers, and says what is due.
    pub(crate) fn expire(&mut self, now: Instant, timeout: u8) -> Option<Expiry> {
        self.not_ready_until.take_if(|until| *until <= now);
        if self.not_ready_until.is_some() || self.deadline()? > now {
            return None;
        }
        let Silence { mut timeout_at, probes, .. } = self.silence?;
        let timed_out = timeout_at.is_some_and(|timeout_at| timeout_at <= now);
        if timed_out {
            timeout_at = self.timeout_from(now, timeout);
            // An adapter would answer for a process that is stopped.
            let is_paused = self.share.as_ref().is_some_and(|share| share.path().is_paused(now));
            self.timeouts = if is_paused { 0 } else { self.timeouts + 1 };
        }
        let interval = self.probe_interval();
        let probe_at = now + (interval * (2 << probes.min(12))).min(LATEST_PROBE.max(interval));
        self.silence = Some(Silence { probe_at, timeout_at, probes: probes.saturating_add(1) });
        self.owes_probe = true;
        self.probing |= timed_out || probes >= TAIL_PROBES || !self.is_lossy();
        Some(if self.probing { Expiry::Repeat } else { Expiry::TailProbe })
    }

    /// Stops all timers.
    pub(crate) fn stop(&mut self) {
        self.silence = None;
        self.not_ready_until = None;
    }

    fn probe_interval(&self) -> Duration {
        self.share.as_ref().map_or(LOSSLESS_PROBE, |share| share.path().probe_interval())
    }

    /// Programs choose timeouts for a fabric, so they are stretched to what the path needs.
    fn timeout_from(&self, now: Instant, exponent: u8) -> Option<Instant> {
        let least = LEAST_TIMEOUT.max(self.probe_interval());
        (exponent != 0).then(|| now + Duration::from_nanos(4096 << exponent).max(least))
    }
}

/// Code 1 is 10 µs and code 2 is 20 µs. From there the times go up by turns to 1.5 times and to
/// twice an even code's, and code 0 stands for 32. `rxe_comp.c: rnrnak_usec` lists them.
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
