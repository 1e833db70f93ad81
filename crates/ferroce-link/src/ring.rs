//! Rings of records in shared memory, one each way for every lane, and the words that control them.
//!
//! A record starts on a cache line, and never wraps. Its first word is a stamp, written last: the
//! record's position mixed with the link's random salt. So the consumer polls the line that holds
//! the data, and old payload cannot pass for a record.
//!
//! The consumed position is the acknowledgement. A request that was not carried out is *voided*:
//! the consumer clears its stamp before the position passes it.
//!
//! Each side stores, fences, and then looks at what the other stores, so no wake-up is lost.
//! `tests/loom.rs` checks this very file.

use crate::atomic::{AtomicU64, Ordering, fence};

/// The size of a cache line.
pub const LINE: usize = 64;
/// The most lanes in a link.
pub const LANES: usize = 8;
/// The size of all that lies before the rings.
pub const CONTROL_BYTES: usize = INVITATIONS + 2 * MOST_INVITATIONS * 16;
pub const MOST_INVITATIONS: usize = 512;

// The words of the whole link, which seldom change. Those that each side has lie in pairs.
pub const SALT: usize = 0;
const LANES_OPENED: usize = 8;
/// Set while a side is able to pull what the other lends.
const BORROWS: usize = 16;
/// Where a side has mapped the segment.
const MAPPED_AT: usize = 32;
/// The identity of the capture that a side writes, or 0.
const CAPTURE: usize = 48;
/// A side's [`Wake`], each apart enough not to share a prefetch.
const WAKE: usize = 128;
const INVITATIONS: usize = 8192;

// The words of each side of each lane.
const LANE_WORDS: usize = 512;
const SIDE_BYTES: usize = 256;
/// How far a side has consumed its incoming ring.
const CONSUMED: usize = 0;
/// The record whose loan a side is pulling, or 0.
const PULLING: usize = 8;
/// A side waits to hear that its outgoing ring has been consumed up to here.
const AWAITED: usize = 128;
/// How far a side had produced when it last sent a MAD.
const BEFORE_MAD: usize = 136;

/// Set in a consumed position if a record has been voided within a ring's length before it.
const HAS_VOID: u64 = 1;

/// Memory that another process may change at any time.
pub trait Words: Clone {
    /// The size of each ring: a power of two.
    fn ring_bytes(&self) -> usize;
    /// How many lanes it has room for.
    fn lanes(&self) -> usize;
    /// The cache line that holds `offset`.
    fn line(&self, offset: usize) -> &[AtomicU64; LINE / 8];

    /// Hints that the cache line at `offset` will soon be written.
    fn prefetch(&self, _offset: usize) {}

    /// Hints that it will soon be read.
    fn prefetch_to_read(&self, _offset: usize) {}

    /// The word that holds `offset`.
    #[inline(always)]
    fn word(&self, offset: usize) -> &AtomicU64 {
        &self.line(offset)[offset % LINE / 8]
    }
}

/// When a side wants its doorbell rung, once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wake {
    /// Its program polls.
    Never = 0,
    /// Its progress thread ticks, so a message may go by way of an invitation.
    UnlessInvited = 1,
    Always = 2,
}

/// One side's view of the words of the whole link.
#[derive(Clone, Debug)]
pub struct Control<W> {
    pub shared: W,
    pub salt: u64,
    side: usize,
    /// The offset of the peer's [`Wake`].
    peer_wake: usize,
}

impl<W: Words> Control<W> {
    /// Prepares fresh memory, as the first side.
    pub fn create(shared: W, random: u64) -> Self {
        // With the top bit set, no stamp is zero.
        shared.word(SALT).store(random | 1 << 63, Ordering::Relaxed);
        for side in 0..2 {
            shared.word(WAKE << side).store(Wake::Always as u64, Ordering::Relaxed);
        }
        Self { side: 0, peer_wake: WAKE << 1, ..Self::open(shared) }
    }

    /// Joins as the second side.
    pub fn open(shared: W) -> Self {
        Self { salt: shared.word(SALT).load(Ordering::Relaxed), shared, side: 1, peer_wake: WAKE }
    }

    /// Look for work once more afterwards.
    #[inline]
    pub fn request_wake(&self, wake: Wake) {
        let word = self.shared.word(WAKE << self.side);
        word.fetch_max(wake as u64, Ordering::SeqCst);
        fence(Ordering::SeqCst);
    }

    pub fn cancel_wake(&self) {
        self.shared.word(WAKE << self.side).swap(Wake::Never as u64, Ordering::SeqCst);
        fence(Ordering::SeqCst);
    }

    /// What the peer asks for. To be sure of it, fence first.
    #[inline(always)]
    pub fn peer_wake(&self) -> Wake {
        match self.shared.line(self.peer_wake)[0].load(Ordering::Relaxed) {
            0 => Wake::Never,
            1 => Wake::UnlessInvited,
            _ => Wake::Always,
        }
    }

    /// Whether it falls to the caller to ring the peer's doorbell.
    pub fn take_wake(&self) -> bool {
        self.shared.line(self.peer_wake)[0].swap(0, Ordering::SeqCst) != 0
    }

    /// How many lanes either side has opened.
    #[inline(always)]
    pub fn lanes(&self) -> usize {
        (self.shared.word(LANES_OPENED).load(Ordering::Relaxed) as usize).max(1)
    }

    pub fn open_lanes(&self, count: usize) {
        self.shared.word(LANES_OPENED).fetch_max(count as u64, Ordering::Relaxed);
    }

    pub fn set_borrows(&self, borrows: bool) {
        self.pair(BORROWS)[0].store(borrows.into(), Ordering::Release);
    }

    #[inline]
    pub fn peer_borrows(&self) -> bool {
        self.pair(BORROWS)[1].load(Ordering::Acquire) != 0
    }

    /// Tells the peer where this side has the memory, and which capture has all that it sends.
    pub fn introduce(&self, address: u64, capture: u64) {
        self.pair(MAPPED_AT)[0].store(address, Ordering::Release);
        self.pair(CAPTURE)[0].store(capture, Ordering::Release);
    }

    pub fn peer_address(&self) -> u64 {
        self.pair(MAPPED_AT)[1].load(Ordering::Acquire)
    }

    /// The captures that this side and the peer write.
    pub fn captures(&self) -> [u64; 2] {
        self.pair(CAPTURE).map(|word| word.load(Ordering::Acquire))
    }

    /// The state of an invitation that this side, or else the peer, has made, and its tokens.
    #[inline]
    pub fn invitation(&self, is_own: bool, slot: u16) -> [&AtomicU64; 2] {
        let side = self.side ^ usize::from(!is_own);
        let index = side * MOST_INVITATIONS + usize::from(slot) % MOST_INVITATIONS;
        [0, 8].map(|word| self.shared.word(INVITATIONS + 16 * index + word))
    }

    /// This side's word of a pair, and the peer's.
    #[inline]
    fn pair(&self, offset: usize) -> [&AtomicU64; 2] {
        [self.side, self.side ^ 1].map(|side| self.shared.word(offset + 8 * side))
    }
}

/// How far a consumer says that it has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Consumed(pub u64);

impl Consumed {
    #[inline(always)]
    pub fn position(self) -> u64 {
        self.0 & !(LINE as u64 - 1)
    }

    /// Whether the producer must look at its records' stamps.
    #[inline(always)]
    pub fn has_void(self) -> bool {
        self.0 & HAS_VOID != 0
    }
}

/// One side's view of one lane's rings. Positions count bytes, and never wrap.
#[derive(Debug)]
pub struct Rings<W> {
    pub control: Control<W>,
    /// The offsets of this side's and the peer's words.
    own: usize,
    other: usize,
    /// The offsets of the rings.
    incoming: usize,
    outgoing: usize,
    /// Private copies of what this side has published.
    consumed: AtomicU64,
    produced: AtomicU64,
    awaited: AtomicU64,
    /// Until the consumed position gets here, it has [`HAS_VOID`].
    void_until: AtomicU64,
}

impl<W: Words> Rings<W> {
    pub fn new(control: Control<W>, lane: usize) -> Self {
        let (own, ring_bytes) = (2 * lane + control.side, control.shared.ring_bytes());
        Self {
            own: LANE_WORDS + own * SIDE_BYTES,
            other: LANE_WORDS + (own ^ 1) * SIDE_BYTES,
            incoming: CONTROL_BYTES + own * ring_bytes,
            outgoing: CONTROL_BYTES + (own ^ 1) * ring_bytes,
            consumed: AtomicU64::new(0),
            produced: AtomicU64::new(0),
            awaited: AtomicU64::new(0),
            void_until: AtomicU64::new(0),
            control,
        }
    }

    #[inline(always)]
    pub fn shared(&self) -> &W {
        &self.control.shared
    }

    /// The bytes from `position` to the end of its ring.
    #[inline(always)]
    pub fn before_end(&self, position: u64) -> usize {
        self.shared().ring_bytes() - self.within(position)
    }

    #[inline(always)]
    fn within(&self, position: u64) -> usize {
        position as usize & (self.shared().ring_bytes() - LINE)
    }

    #[inline(always)]
    pub fn consumed(&self) -> Consumed {
        Consumed(self.consumed.load(Ordering::Acquire))
    }

    /// The offset of the incoming record at `position`, if it has been published.
    #[inline(always)]
    pub fn record_at(&self, position: u64) -> Option<usize> {
        let offset = self.incoming + self.within(position);
        let stamp = self.shared().line(offset)[0].load(Ordering::Acquire);
        (stamp == self.control.salt ^ position).then_some(offset)
    }

    /// Fetches the incoming line at `position`. A round ends with a look at the line after its last
    /// record, which the producer has taken, and no completion shows before that.
    #[inline(always)]
    pub fn look_ahead(&self, position: u64) {
        self.shared().prefetch_to_read(self.incoming + self.within(position));
    }

    #[inline(always)]
    pub fn has_record(&self) -> bool {
        self.record_at(self.consumed().position()).is_some()
    }

    /// Says that the incoming request at `position` was not carried out.
    pub fn void(&self, position: u64) {
        self.shared().word(self.incoming + self.within(position)).store(0, Ordering::Relaxed);
        let until = position + 2 * self.shared().ring_bytes() as u64;
        self.void_until.store(until, Ordering::Relaxed);
    }

    /// Gives the incoming ring back, and acknowledges its requests, up to `position`.
    #[inline(always)]
    pub fn consume_to(&self, position: u64) {
        let has_void = position < self.void_until.load(Ordering::Relaxed);
        let word = position | if has_void { HAS_VOID } else { 0 };
        self.consumed.store(word, Ordering::Release);
        self.shared().line(self.own + CONSUMED)[0].store(word, Ordering::Release);
    }

    /// Whether to ring the peer's doorbell, now that records have been consumed from `start` on.
    #[inline(always)]
    pub fn take_awaiter(&self, start: u64) -> bool {
        fence(Ordering::SeqCst);
        self.control.peer_wake() != Wake::Never
            && self.shared().word(self.other + AWAITED).load(Ordering::Relaxed) > start
            && self.control.take_wake()
    }

    #[inline(always)]
    pub fn produced(&self) -> u64 {
        self.produced.load(Ordering::Relaxed)
    }

    /// The offset of the outgoing record at `position`.
    #[inline(always)]
    pub fn outgoing_offset(&self, position: u64) -> usize {
        self.outgoing + self.within(position)
    }

    /// Publishes the record that has been written from the producer's position to `end`.
    #[inline(always)]
    pub fn publish(&self, end: u64) {
        let position = self.produced();
        self.produced.store(end, Ordering::Relaxed);
        self.shared().line(self.outgoing_offset(position))[0]
            .store(self.control.salt ^ position, Ordering::Release);
    }

    /// What the peer asks for, now that records have been published.
    #[inline(always)]
    pub fn announce(&self) -> Wake {
        fence(Ordering::SeqCst);
        self.control.peer_wake()
    }

    /// Asks to hear when the peer consumes what lies before `position`: a record that is about to
    /// be published ends there.
    #[inline(always)]
    pub fn await_up_to(&self, position: u64) {
        self.awaited.store(position, Ordering::Relaxed);
        self.shared().line(self.own + AWAITED)[0].store(position, Ordering::Relaxed);
    }

    /// Asks to hear of all that has been published. Look at the peer's position afterwards.
    pub fn await_all(&self) {
        self.await_up_to(self.produced());
        fence(Ordering::SeqCst);
    }

    #[inline(always)]
    pub fn awaited(&self) -> u64 {
        self.awaited.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub fn peer_consumed(&self) -> Consumed {
        Consumed(self.shared().line(self.other + CONSUMED)[0].load(Ordering::Acquire))
    }

    /// Whether the outgoing record at `position`, which the peer has consumed, was voided.
    pub fn is_void(&self, position: u64) -> bool {
        self.shared().word(self.outgoing_offset(position)).load(Ordering::Relaxed) == 0
    }

    /// Says that what has been published so far comes before the MAD that is sent next.
    pub fn mark_before_mad(&self) {
        self.shared().word(self.own + BEFORE_MAD).fetch_max(self.produced(), Ordering::Relaxed);
    }

    /// Where the records end that came before the peer's last MAD, brought within what is possible.
    pub fn before_mad(&self) -> u64 {
        let claimed = self.shared().word(self.other + BEFORE_MAD).load(Ordering::Relaxed);
        claimed.min(self.consumed().position() + self.shared().ring_bytes() as u64)
    }

    /// The offsets of the words in which this side and the peer say what they are pulling.
    pub fn pulling(&self) -> [usize; 2] {
        [self.own + PULLING, self.other + PULLING]
    }
}
