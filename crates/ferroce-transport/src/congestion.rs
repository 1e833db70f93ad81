//! How much a path carries, and how long it takes.
//!
//! The window follows CUBIC (RFC 9438), so it takes from a link what a TCP flow would.

use std::time::Duration;

use ferroce_types::Instant;

const FIRST_WINDOW: f64 = (128 << 10) as f64;
const LEAST_WINDOW: f64 = (4 << 10) as f64;
/// The unit of the RFC's formulas: about a TCP segment.
const SEGMENT: f64 = 1400.0;
const C: f64 = 0.4 * SEGMENT;
const BETA: f64 = 0.7;
const ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);

const FIRST_PROBE: Duration = Duration::from_millis(20);
const EARLIEST_PROBE: Duration = Duration::from_micros(300);
const MOST_BACK_OFF: u32 = 6;
const LONGEST_BACK_OFF: Duration = Duration::from_millis(500);
const LONGEST_ROUND_TRIP: Duration = Duration::from_secs(10);

/// The bytes that may be in flight.
#[derive(Debug)]
pub(crate) struct Window {
    bytes: f64,
    largest: f64,
    /// `None` during slow start.
    curve: Option<Curve>,
}

/// The growth since the last congestion event.
#[derive(Debug)]
struct Curve {
    start: Instant,
    /// The window at which the curve is flat, and the seconds until then.
    plateau: f64,
    plateau_after: f64,
    /// The window that Reno would have.
    reno: f64,
}

impl Window {
    pub(crate) fn new(largest: u32) -> Self {
        let largest = f64::from(largest).max(LEAST_WINDOW);
        Self { bytes: FIRST_WINDOW.min(largest), largest, curve: None }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> u32 {
        self.bytes as u32
    }

    /// Grows for `delivered` bytes, which were sent while the window was in use.
    pub(crate) fn grow(&mut self, now: Instant, delivered: u32) {
        let share = f64::from(delivered) / self.bytes;
        let target = self.curve.as_mut().map_or(2.0 * self.bytes, |curve| {
            curve.reno += ALPHA * SEGMENT * share;
            let time = (now - curve.start).as_secs_f64() - curve.plateau_after;
            let cubic = curve.plateau + C * time * time * time;
            cubic.max(curve.reno).clamp(self.bytes, 1.5 * self.bytes)
        });
        self.bytes = (self.bytes + (target - self.bytes) * share).min(self.largest);
    }

    /// Shrinks for one congestion event.
    pub(crate) fn shrink(&mut self, now: Instant) {
        // A flow that lost ground aims lower, which makes room for a newcomer.
        let lost_ground = self.curve.as_ref().is_some_and(|curve| self.bytes < curve.plateau);
        let plateau = if lost_ground { self.bytes * (1.0 + BETA) / 2.0 } else { self.bytes };
        // Slow start has overshot by as much as it doubled.
        let factor = if self.curve.is_some() { BETA } else { 0.5 };
        self.bytes = (self.bytes * factor).max(LEAST_WINDOW);
        let plateau_after = ((plateau - self.bytes).max(0.0) / C).cbrt();
        self.curve = Some(Curve { start: now, plateau, plateau_after, reno: self.bytes });
    }
}

/// Why a packet was sent whose round trip is timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sending {
    First,
    AfterLoss,
    AfterSilence,
}

/// The round-trip time, as in RFC 6298.
#[derive(Debug, Default)]
pub(crate) struct RoundTrip {
    /// The smoothed time and its deviation.
    estimate: Option<(Duration, Duration)>,
    /// Doublings of the interval, which last until a packet is answered that was sent only once.
    back_off: u32,
}

impl RoundTrip {
    /// The answer to a repeated packet may be for an earlier copy, so its time is a lower bound.
    pub(crate) fn handle_sample(&mut self, time: Duration, sending: Sending) {
        let time = time.min(LONGEST_ROUND_TRIP);
        self.back_off = match sending {
            Sending::First => 0,
            Sending::AfterLoss => self.back_off,
            Sending::AfterSilence => MOST_BACK_OFF.min(self.back_off + 1),
        };
        self.estimate = Some(match self.estimate {
            None => (time, time / 2),
            Some((smoothed, _)) if sending != Sending::First && time <= smoothed => return,
            Some((smoothed, deviation)) => {
                ((7 * smoothed + time) / 8, (3 * deviation + smoothed.abs_diff(time)) / 4)
            }
        });
    }

    /// How long silence may last before a packet is sent again as a probe.
    pub(crate) fn probe_interval(&self) -> Duration {
        let usual = self.estimate.map_or(FIRST_PROBE, |(smoothed, deviation)| {
            EARLIEST_PROBE + 2 * smoothed + 4 * deviation
        });
        (usual * (1 << self.back_off)).min(LONGEST_BACK_OFF.max(usual))
    }
}
