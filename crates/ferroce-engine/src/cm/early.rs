//! Requests that come just before their listener.
//!
//! A server may bind an ephemeral port, tell its client the number, and only then listen. On Linux
//! it wins that race, because the client's calls are slow. Here a request for an ephemeral port that
//! nobody listens on waits a moment before it is refused.

use std::time::Duration;

use ferroce_types::Instant;
use ferroce_wire::Header;

use crate::{Flow, Origin, Parcel};

const PATIENCE: Duration = Duration::from_millis(200);
const INTERVAL: Duration = Duration::from_millis(2);
/// Any more are refused at once.
const MOST: usize = 16;

#[derive(Default)]
pub struct EarlyRequests {
    waiting: Vec<EarlyRequest>,
    next_try: Option<Instant>,
}

pub struct EarlyRequest {
    header: Header,
    flow: Flow,
    payload: Vec<u8>,
    origin: Origin,
    pub arrival: Instant,
}

impl EarlyRequest {
    pub fn parcel(&self) -> Parcel<'_> {
        Parcel {
            header: &self.header,
            flow: &self.flow,
            payload: &self.payload,
            origin: self.origin,
        }
    }
}

impl EarlyRequests {
    /// Keeps a request for another try, unless it has waited enough.
    pub fn keep(&mut self, parcel: &Parcel<'_>, arrival: Instant, now: Instant) -> bool {
        let kept = self.waiting.len() < MOST && now < arrival + PATIENCE;
        if kept {
            let Parcel { header, flow, payload, origin } = *parcel;
            let (header, flow, payload) = (*header, *flow, payload.to_vec());
            self.waiting.push(EarlyRequest { header, flow, payload, origin, arrival });
            self.next_try.get_or_insert(now + INTERVAL);
        }
        kept
    }

    /// When to call [`Self::take_due`].
    pub fn deadline(&self) -> Option<Instant> {
        self.next_try
    }

    /// The requests to try again now.
    pub fn take_due(&mut self, now: Instant) -> Vec<EarlyRequest> {
        let due = self.next_try.take_if(|next| *next <= now);
        due.map_or_else(Vec::new, |_| std::mem::take(&mut self.waiting))
    }
}
