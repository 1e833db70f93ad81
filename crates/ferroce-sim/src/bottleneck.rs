//! A slow link into a host, with a queue in front of it.

use std::time::Duration;

use ferroce_types::Instant;

/// What Ethernet, IP and UDP add to a packet.
const OVERHEAD: usize = 66;

/// A slow link into a host.
#[derive(Clone, Copy, Debug)]
pub struct Bottleneck {
    /// How fast it is.
    pub megabits: u64,
    /// A packet that would wait longer than this is dropped.
    pub queue: Duration,
    /// One that waits longer than this is marked, if it is capable of ECN.
    pub marking: Option<Duration>,
}

/// A bottleneck at work.
#[derive(Debug)]
pub struct Queue {
    link: Bottleneck,
    busy_until: Instant,
    pub dropped: u64,
}

impl Queue {
    pub fn new(link: Bottleneck) -> Self {
        Self { link, busy_until: Instant::default(), dropped: 0 }
    }

    /// How long a packet takes, and whether it meets congestion. `None` if it is dropped.
    pub fn enter(&mut self, now: Instant, length: usize) -> Option<(Duration, bool)> {
        let wait = self.busy_until - now;
        if wait > self.link.queue {
            self.dropped += 1;
            return None;
        }
        let sending = Duration::from_nanos((length + OVERHEAD) as u64 * 8000 / self.link.megabits);
        self.busy_until = now + wait + sending;
        Some((wait + sending, self.link.marking.is_some_and(|marking| wait > marking)))
    }
}
