//! Rings of records in one shared segment: one each way for every lane.
//!
//! A record starts on a cache line, and never wraps. Its first word is a stamp, written last: the
//! record's position mixed with the link's random salt. So the consumer polls the line that holds
//! the data, and old payload cannot pass for a record.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use ferroce_types::Result;

use super::segment::Segment;
use crate::descriptor::Descriptor;

pub const RING_BYTES: usize = 256 << 10;
pub const LINE: usize = 64;
pub const LANES: usize = 8;
const SIDE_BYTES: usize = 512;
pub const CONTROL_BYTES: usize = LANES * 2 * SIDE_BYTES;
pub type Shared = Segment<{ CONTROL_BYTES + LANES * 2 * RING_BYTES }>;

// Each side of each lane has these control words, apart enough not to share a prefetch.
/// How far a side has consumed its incoming ring.
const CONSUMED: usize = 0;
/// Set while a side pulls a loan, which takes long enough to look like sleep.
const PULLING: usize = 8;
/// The stamp of the record that a side writes next, then the acknowledgement that it will carry.
const PARKED: usize = 16;
/// How far a side had produced when it last sent a MAD on the first lane.
const BEFORE_MAD: usize = 40;
/// A side's [`Wake`].
const WAKE: usize = 128;
/// Set while a side waits for room in its outgoing ring.
const WANTS_ROOM: usize = 256;

// These are among the first lane's, and hold for the whole link.
/// Set while a side is able to pull what the other lends.
const BORROWS: usize = 384;
/// Where a side has mapped the segment.
const MAPPED_AT: usize = 392;
/// The identity of the capture that a side writes, or 0.
const CAPTURE: usize = 400;
/// How many lanes a side has opened.
const OPENED: usize = 408;
pub const SALT: usize = 416;

/// An acknowledgement, as it is parked and carried.
pub type Parked = [u64; 2];

/// For which records a side wants its doorbell rung, once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wake {
    /// For those that the program does not poll for: WRITEs, READs and atomics.
    OneSided = 1,
    Any = 2,
}

/// One side's view of one lane's rings.
#[derive(Debug)]
pub struct Rings {
    pub shared: Shared,
    pub salt: u64,
    /// The offsets of this side's and the peer's control words.
    own: usize,
    other: usize,
    /// The offsets of the rings.
    incoming: usize,
    outgoing: usize,
    /// Private copies of the positions, which count bytes and never wrap.
    consumed: AtomicU64,
    produced: AtomicU64,
    /// The stamp of the record whose acknowledgement was last handled.
    unparked: AtomicU64,
}

impl Rings {
    /// Makes the first lane, and the file that the other side opens.
    pub fn create(random: u64) -> Result<(Self, Descriptor)> {
        let (shared, file) = Shared::create()?;
        // With the top bit set, no stamp is the zero of fresh memory.
        shared.word(SALT).store(random | 1 << 63, Ordering::Relaxed);
        for side in (0..CONTROL_BYTES).step_by(SIDE_BYTES) {
            shared.word(side + WAKE).store(Wake::Any as u64, Ordering::Relaxed);
        }
        Ok((Self::new(shared, 0), file))
    }

    pub fn open(file: impl AsFd) -> Result<Self> {
        Ok(Self::new(Shared::open(file)?, 1))
    }

    fn new(shared: Shared, side: usize) -> Self {
        shared.word(side * SIDE_BYTES + MAPPED_AT).store(shared.address(), Ordering::Release);
        Self::numbered(shared.word(SALT).load(Ordering::Relaxed), shared, side)
    }

    /// The same side of another lane.
    pub fn lane(&self, lane: usize) -> Self {
        Self::numbered(self.salt, self.shared.clone(), 2 * lane + self.own / SIDE_BYTES % 2)
    }

    fn numbered(salt: u64, shared: Shared, own: usize) -> Self {
        Self {
            salt,
            own: own * SIDE_BYTES,
            other: (own ^ 1) * SIDE_BYTES,
            incoming: CONTROL_BYTES + own * RING_BYTES,
            outgoing: CONTROL_BYTES + (own ^ 1) * RING_BYTES,
            consumed: 0.into(),
            produced: 0.into(),
            unparked: 0.into(),
            shared,
        }
    }

    #[inline]
    pub fn consumed(&self) -> u64 {
        self.consumed.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn produced(&self) -> u64 {
        self.produced.load(Ordering::Relaxed)
    }

    /// The offset of the incoming record at `position`, if it has been published.
    #[inline]
    pub fn record_at(&self, position: u64) -> Option<usize> {
        let offset = self.incoming + position as usize % RING_BYTES;
        (self.shared.word(offset).load(Ordering::Acquire) == self.salt ^ position).then_some(offset)
    }

    #[inline]
    pub fn has_record(&self) -> bool {
        self.record_at(self.consumed()).is_some()
    }

    /// Gives the incoming ring back to the producer, up to `position`.
    #[inline]
    pub fn consume_to(&self, position: u64) {
        self.consumed.store(position, Ordering::Relaxed);
        self.shared.word(self.own + CONSUMED).store(position, Ordering::Release);
    }

    /// How far the peer says that it has consumed, brought within what is possible.
    #[inline]
    pub fn peer_consumed(&self) -> u64 {
        let claimed = self.shared.word(self.other + CONSUMED).load(Ordering::Acquire);
        let produced = self.produced();
        claimed.clamp(produced.saturating_sub(RING_BYTES as u64), produced)
    }

    pub fn is_half_free(&self) -> bool {
        self.produced().saturating_sub(self.peer_consumed()) <= RING_BYTES as u64 / 2
    }

    /// The offset of the outgoing record at `position`.
    #[inline]
    pub fn outgoing_offset(&self, position: u64) -> usize {
        self.outgoing + position as usize % RING_BYTES
    }

    /// Publishes the record of `size` bytes that has been written at the producer's position.
    #[inline]
    pub fn publish(&self, size: usize) {
        let position = self.produced();
        self.shared
            .word(self.outgoing_offset(position))
            .store(self.salt ^ position, Ordering::Release);
        self.produced.store(position + size as u64, Ordering::Relaxed);
    }

    /// Leaves an acknowledgement where the peer seldom looks, until the next record carries it.
    /// Returns false if the peer may be asleep, and so must be sent a record.
    #[inline]
    pub fn park(&self, [first, second]: Parked) -> bool {
        let put = |offset, word| self.shared.word(self.own + offset).store(word, Ordering::Release);
        put(PARKED + 8, first);
        put(PARKED + 16, second);
        put(PARKED, self.salt ^ self.produced());
        fence(Ordering::SeqCst);
        self.shared.word(self.other + WAKE).load(Ordering::Relaxed) < Wake::Any as u64
    }

    /// The acknowledgement that the peer has parked, if it is next in order.
    pub fn parked(&self) -> Option<Parked> {
        let get = |offset| self.shared.word(self.other + offset).load(Ordering::Acquire);
        let is_next = get(PARKED) == self.salt ^ self.consumed() && !self.has_unparked();
        // The words change only after the record that carries them has been published.
        is_next.then(|| [get(PARKED + 8), get(PARKED + 16)]).filter(|_| !self.has_record())
    }

    /// Notes that the acknowledgement which the next record carries has been handled.
    #[inline]
    pub fn unpark(&self) {
        self.unparked.store(self.salt ^ self.consumed(), Ordering::Relaxed);
    }

    #[inline]
    pub fn has_unparked(&self) -> bool {
        self.unparked.load(Ordering::Relaxed) == self.salt ^ self.consumed()
    }

    /// Pairs with [`take_wake`](Self::take_wake): one of the two sides sees the other's store.
    pub fn request_wake(&self, wake: Wake) {
        let word = self.shared.word(self.own + WAKE);
        if word.load(Ordering::SeqCst) < wake as u64 {
            word.store(wake as u64, Ordering::Relaxed);
        }
        fence(Ordering::SeqCst);
    }

    pub fn cancel_wake(&self) {
        self.shared.word(self.own + WAKE).store(0, Ordering::SeqCst);
    }

    /// Whether to ring the peer's doorbell for records just published.
    #[inline]
    pub fn take_wake(&self, one_sided: bool) -> bool {
        fence(Ordering::SeqCst);
        let word = self.shared.word(self.other + WAKE);
        let needed = if one_sided { Wake::OneSided } else { Wake::Any };
        word.load(Ordering::Relaxed) >= needed as u64 && word.swap(0, Ordering::Relaxed) != 0
    }

    /// Pairs with [`take_room_request`](Self::take_room_request), as the wakes do.
    pub fn request_room(&self) {
        self.shared.word(self.own + WANTS_ROOM).store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Whether the peer waits to hear of the room just made.
    #[inline]
    pub fn take_room_request(&self) -> bool {
        fence(Ordering::SeqCst);
        let word = self.shared.word(self.other + WANTS_ROOM);
        word.load(Ordering::Relaxed) != 0 && word.swap(0, Ordering::Relaxed) != 0
    }

    /// Says that what has been published so far comes before the MAD that is sent next.
    pub fn mark_before_mad(&self) {
        self.shared.word(self.own + BEFORE_MAD).fetch_max(self.produced(), Ordering::Relaxed);
    }

    /// Where the records end that came before the peer's last MAD, brought within what is possible.
    pub fn before_mad(&self) -> u64 {
        let claimed = self.shared.word(self.other + BEFORE_MAD).load(Ordering::Relaxed);
        claimed.min(self.consumed() + RING_BYTES as u64)
    }

    pub fn set_pulling(&self, pulling: bool) {
        self.shared.word(self.own + PULLING).store(pulling.into(), Ordering::Relaxed);
    }

    pub fn peer_is_pulling(&self) -> bool {
        self.shared.word(self.other + PULLING).load(Ordering::Relaxed) != 0
    }

    pub fn set_borrows(&self, borrows: bool) {
        self.link_word(self.own, BORROWS).store(borrows.into(), Ordering::Release);
    }

    pub fn set_capture(&self, identity: u64) {
        self.link_word(self.own, CAPTURE).store(identity, Ordering::Release);
    }

    /// The captures that this side and the peer write.
    pub fn captures(&self) -> [u64; 2] {
        [self.own, self.other].map(|side| self.link_word(side, CAPTURE).load(Ordering::Acquire))
    }

    #[inline]
    pub fn peer_borrows(&self) -> bool {
        self.link_word(self.other, BORROWS).load(Ordering::Acquire) != 0
    }

    /// Where the peer says that it has mapped the segment.
    pub fn peer_address(&self) -> u64 {
        self.link_word(self.other, MAPPED_AT).load(Ordering::Acquire)
    }

    /// The peer reads this when the first record on a lane rings its doorbell.
    pub fn announce_lanes(&self, count: usize) {
        self.link_word(self.own, OPENED).fetch_max(count as u64, Ordering::Release);
    }

    pub fn peer_lanes(&self) -> usize {
        self.link_word(self.other, OPENED).load(Ordering::Acquire).min(LANES as u64) as usize
    }

    #[inline]
    fn link_word(&self, side: usize, offset: usize) -> &AtomicU64 {
        self.shared.word(side % (2 * SIDE_BYTES) + offset)
    }
}
