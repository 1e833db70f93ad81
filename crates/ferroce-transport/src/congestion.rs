//! What the queue pairs that talk to one host know about the path to it.
//!
//! UDP has no lossless fabric under it, so there is a window per peer. Each busy queue pair gets
//! an equal share, and at least one packet: that is fair, and needs no queue of waiters.
//! Updates race harmlessly, since every figure is an estimate.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use ferroce_types::Mtu;

const FIRST_WINDOW: u32 = 128 << 10;
const LEAST_WINDOW: u32 = 32 << 10;
const GROWTH_PER_ROUND_TRIP: u64 = 16 << 10;
const FIRST_PROBE: Duration = Duration::from_millis(20);
const EARLIEST_PROBE: Duration = Duration::from_micros(300);

/// The window and round-trip time of one peer host.
#[derive(Debug)]
pub struct Congestion {
    largest_window: u32,
    window: AtomicU32,
    threshold: AtomicU32,
    busy: AtomicU32,
    smoothed_microseconds: AtomicU32,
    deviation_microseconds: AtomicU32,
}

impl Congestion {
    /// A fresh path, which never has more than `largest_window` bytes in flight.
    pub fn new(largest_window: u32) -> Self {
        let largest_window = largest_window.max(LEAST_WINDOW);
        Self {
            largest_window,
            window: FIRST_WINDOW.min(largest_window).into(),
            threshold: largest_window.into(),
            busy: 0.into(),
            smoothed_microseconds: 0.into(),
            deviation_microseconds: 0.into(),
        }
    }

    pub(crate) fn enter(&self) {
        self.busy.fetch_add(1, Relaxed);
    }

    pub(crate) fn leave(&self) {
        self.busy.fetch_sub(1, Relaxed);
    }

    /// The packets that one queue pair may have in flight.
    pub(crate) fn share(&self, mtu: Mtu) -> u64 {
        (self.window.load(Relaxed) / self.busy.load(Relaxed).max(1) / mtu.bytes()).max(1).into()
    }

    pub(crate) fn handle_delivery(&self, bytes: u64) {
        let window = u64::from(self.window.load(Relaxed));
        if window < self.largest_window.into() {
            let starting = window < self.threshold.load(Relaxed).into();
            let growth = if starting { bytes } else { bytes * GROWTH_PER_ROUND_TRIP / window };
            self.window.store((window + growth).min(self.largest_window.into()) as u32, Relaxed);
        }
    }

    pub(crate) fn handle_loss(&self) {
        let window = (self.window.load(Relaxed) / 2).max(LEAST_WINDOW);
        self.window.store(window, Relaxed);
        self.threshold.store(window, Relaxed);
    }

    /// Takes a sample, with the weights of RFC 6298.
    pub(crate) fn handle_round_trip(&self, time: Duration) {
        let sample = time.as_micros().clamp(1, 10_000_000) as u32;
        let (smoothed, deviation) = match self.smoothed_microseconds.load(Relaxed) {
            0 => (sample, sample / 2),
            smoothed => (
                (7 * smoothed + sample).div_ceil(8),
                (3 * self.deviation_microseconds.load(Relaxed) + smoothed.abs_diff(sample)) / 4,
            ),
        };
        self.smoothed_microseconds.store(smoothed, Relaxed);
        self.deviation_microseconds.store(deviation, Relaxed);
    }

    /// How long silence may last before a packet is sent again as a probe.
    pub(crate) fn probe_interval(&self) -> Duration {
        match self.smoothed_microseconds.load(Relaxed) {
            0 => FIRST_PROBE,
            smoothed => {
                let usual = 2 * smoothed + 4 * self.deviation_microseconds.load(Relaxed);
                EARLIEST_PROBE + Duration::from_micros(usual.into())
            }
        }
    }
}
