//! Packets that are held back on purpose.

use std::collections::VecDeque;

use ferroce_types::Instant;

/// What a packet counts for besides its payload.
const OVERHEAD: usize = 128;

/// Payloads, each with what is needed to send it, in the order in which they are due.
pub(crate) struct DelayLine<T> {
    packets: VecDeque<(Instant, T, Box<[u8]>)>,
    bytes: usize,
}

impl<T> Default for DelayLine<T> {
    fn default() -> Self {
        Self { packets: VecDeque::new(), bytes: 0 }
    }
}

impl<T> DelayLine<T> {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn hold(&mut self, due: Instant, label: T, payload: &[u8]) {
        self.bytes += OVERHEAD + payload.len();
        let place = self.packets.partition_point(|(other, ..)| *other <= due);
        self.packets.insert(place, (due, label, payload.into()));
    }

    /// Offers `send` the packets that are due by `now`, until it declines one.
    /// Returns when the next is due, unless that one was declined.
    pub(crate) fn release(
        &mut self,
        now: Instant,
        mut send: impl FnMut(&T, &[u8]) -> bool,
    ) -> Option<Instant> {
        loop {
            let (due, label, payload) = self.packets.front()?;
            if *due > now {
                return Some(*due);
            }
            if !send(label, payload) {
                return None;
            }
            self.bytes -= OVERHEAD + payload.len();
            self.packets.pop_front();
        }
    }
}
