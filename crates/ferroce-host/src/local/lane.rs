//! The lanes of a link. Each polling thread has its own, so that threads share no lock.
//!
//! A queue pair moves to the lane of the thread that polls it, once all that it sent on the last
//! one has been read. Datagrams stay on the first lane.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};

use ferroce_engine::{BriefLock, Poller};

use super::inbound::Inbound;
use super::outbound::Outbound;
use super::ring::{LANES, Rings};
use super::{LocalOutlet, Peer};

/// A ring each way, with the state of both ends.
#[repr(align(128))]
pub struct Lane {
    pub(super) rings: Rings,
    pub(super) inbound: BriefLock<Inbound>,
    pub(super) outbound: BriefLock<Outbound>,
    /// Whether something waits for room in the outgoing ring.
    pub(super) blocked: AtomicBool,
    /// Where the last loan ends, until it is seen to have been pulled; then 0.
    pub(super) lent_until: AtomicU64,
    reader: Reader,
}

/// The thread that what arrives has lately been for. The others look only at this cache line.
#[repr(align(128))]
struct Reader(AtomicU8);

impl Lane {
    pub(super) fn new(rings: Rings) -> Self {
        Self {
            rings,
            inbound: BriefLock::default(),
            outbound: BriefLock::default(),
            blocked: false.into(),
            lent_until: 0.into(),
            reader: Reader(Poller::ANY.0.into()),
        }
    }

    /// Whether `poller` finds a record here, or room for something that waited.
    ///
    /// [`Poller::ANY`] is thorough: it looks at every lane, and for a parked acknowledgement.
    #[inline]
    pub fn has_work(&self, poller: Poller) -> bool {
        let (rings, reader) = (&self.rings, Poller(self.reader.0.load(Ordering::Relaxed)));
        (poller == reader || poller == Poller::ANY || reader == Poller::ANY)
            && (rings.has_record()
                || self.blocked.load(Ordering::Relaxed) && rings.is_half_free()
                || poller == Poller::ANY && rings.parked().is_some())
    }

    /// Whether the peer is pulling a loan, for which it can use this core too.
    #[inline]
    pub fn is_being_pulled(&self) -> bool {
        let end = self.lent_until.load(Ordering::Relaxed);
        if end != 0 && self.rings.peer_consumed() >= end {
            let _ = self.lent_until.compare_exchange(end, 0, Ordering::Relaxed, Ordering::Relaxed);
        }
        end != 0 && self.rings.peer_is_pulling()
    }

    #[inline]
    pub(super) fn set_reader(&self, reader: Poller) {
        if self.reader.0.load(Ordering::Relaxed) != reader.0 {
            self.reader.0.store(reader.0, Ordering::Relaxed);
        }
    }
}

/// One queue pair's way to a local process.
pub struct LocalLink {
    pub(crate) peer: Arc<Peer>,
    lane: usize,
    /// Where its last record on that lane ends.
    end: AtomicU64,
}

impl LocalLink {
    pub(crate) fn new(peer: Arc<Peer>) -> Self {
        Self { peer, lane: 0, end: 0.into() }
    }

    #[inline]
    pub(crate) fn open(&self, source_qp: u32) -> LocalOutlet<'_> {
        self.peer.open(self.lane(), source_qp).noting_end(&self.end)
    }

    pub(crate) fn revoke(&self, source_qp: u32, key: Option<u32>) {
        self.lane().revoke(source_qp, key);
    }

    #[inline]
    pub(crate) fn follow(&mut self, poller: Poller) {
        let wanted = usize::from(poller.0);
        if wanted != self.lane && wanted < LANES {
            self.change_lane(wanted);
        }
    }

    #[cold]
    fn change_lane(&mut self, wanted: usize) {
        if self.lane().rings.peer_consumed() >= self.end.load(Ordering::Relaxed) {
            self.peer.open_lanes(wanted + 1);
            (self.lane, self.end) = (wanted, 0.into());
        }
    }

    #[inline]
    fn lane(&self) -> &Lane {
        &self.peer.lanes[self.lane % LANES]
    }
}

impl Clone for LocalLink {
    fn clone(&self) -> Self {
        let end = self.end.load(Ordering::Relaxed).into();
        Self { peer: Arc::clone(&self.peer), lane: self.lane, end }
    }
}
