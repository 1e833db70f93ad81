//! One process's end of a link, and its lanes.
//!
//! Each polling thread has a lane, so that threads share no lock. Datagrams take the first.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock};

use ferroce_engine::{BriefLock, Identity, Poller};

use crate::backlog::Backlog;
use crate::invitation::Slots;
use crate::outlet::Outbound;
use crate::ring::{Control, Rings, SALT};
use crate::round::Inbound;
use crate::{Segment, Socket, System, Words};

/// The process at the other end of a link.
pub struct Peer<S: System> {
    pub(crate) lanes: Box<[Lane<S>]>,
    control: Control<S::Segment>,
    socket: S::Socket,
    pub(crate) backlog: Backlog,
    /// Where the last MAD ends.
    pub(crate) last_mad: AtomicU64,
    pub(crate) slots: Mutex<Slots>,
    /// Whether the peer's memory can be read; unknown until it has been heard from.
    borrows: OnceLock<bool>,
    /// How many handles it has, if it ends with the last of them.
    pub(crate) handles: Option<AtomicUsize>,
    dead: AtomicBool,
}

/// A ring each way, with the state of both ends.
#[repr(align(128))]
pub struct Lane<S: System> {
    pub rings: Rings<S::Segment>,
    pub inbound: BriefLock<Inbound<S>>,
    pub outbound: BriefLock<Outbound>,
    /// The peer's consumed position, as its records or the last round gave it.
    pub heard: AtomicU64,
    /// How much of that the rounds have acted on.
    pub settled: AtomicU64,
    /// The position of the ledger's oldest entry, or all ones, and its queue pair.
    pub oldest: (AtomicU64, AtomicU32),
    /// Whether a queue pair waits for room in the outgoing ring.
    pub blocked: AtomicBool,
    /// For so many more polls the peer's next record is expected to bring its position along.
    /// Reading the word itself would cost each side a cache miss.
    pub patience: AtomicU32,
    /// Where the last one-sided request ends.
    pub one_sided_end: AtomicU64,
    /// The peer's position when it was last thought to be stuck, plus 1 once it was nudged.
    stuck_at: AtomicU64,
    reader: Reader,
}

/// The thread that what arrives has lately been for. The others look only at this cache line.
#[repr(align(128))]
struct Reader(AtomicU8);

impl<S: System> Peer<S> {
    /// Starts a link in fresh memory. `capture` names the capture that this process writes, or is
    /// 0. A link that `is_private` ends with its last handle.
    pub fn create(
        shared: S::Segment,
        socket: S::Socket,
        random: u64,
        capture: u64,
        is_private: bool,
    ) -> Self {
        let handles = is_private.then(AtomicUsize::default);
        Self { handles, ..Self::new(Control::create(shared, random), socket, capture) }
    }

    /// Joins a link that the peer has started.
    pub fn open(shared: S::Segment, socket: S::Socket, capture: u64) -> Self {
        Self::new(Control::open(shared), socket, capture)
    }

    fn new(control: Control<S::Segment>, socket: S::Socket, capture: u64) -> Self {
        control.introduce(control.shared.address(), capture);
        let lane = |lane| Lane::new(Rings::new(control.clone(), lane));
        Self {
            lanes: (0..control.shared.lanes()).map(lane).collect(),
            control,
            socket,
            backlog: Backlog::default(),
            last_mad: 0.into(),
            slots: Mutex::default(),
            borrows: OnceLock::new(),
            handles: None,
            dead: false.into(),
        }
    }

    pub(crate) fn identity(&self) -> Identity {
        let socket = &self.socket;
        Identity { user: socket.user(), process: socket.process(), is_trusted: socket.is_trusted() }
    }

    /// The connection to it.
    #[inline]
    pub fn socket(&self) -> &S::Socket {
        &self.socket
    }

    #[inline(always)]
    pub(crate) fn control(&self) -> &Control<S::Segment> {
        &self.control
    }

    /// The lanes in use.
    #[inline(always)]
    pub(crate) fn lanes(&self) -> &[Lane<S>] {
        &self.lanes[..self.control.lanes().min(self.lanes.len())]
    }

    /// Whether its end has been handled.
    #[inline]
    pub fn is_dead(&self) -> bool {
        self.dead.load(Acquire)
    }

    /// Notes that it has gone, and lets go of the queue pairs that it sent to.
    pub fn mark_dead(&self) {
        self.dead.store(true, Release);
        for lane in &self.lanes {
            let _last = std::mem::take(&mut *lane.inbound.lock());
        }
    }

    /// A number that grows with all traffic.
    pub(crate) fn activity(&self) -> u64 {
        let of = |lane: &Lane<S>| lane.rings.consumed().position() + lane.rings.produced();
        self.lanes().iter().map(of).sum()
    }

    /// Whether this process pulls what the peer lends. The first call finds out, and tells it.
    #[inline(always)]
    pub(crate) fn borrows(&self) -> bool {
        *self.borrows.get_or_init(|| {
            let (control, process) = (&self.control, self.socket.process());
            // A payload that is to be recorded must be in the ring.
            if control.captures()[0] != 0 {
                return false;
            }
            let salt = control.peer_address().wrapping_add(SALT as u64);
            let borrows =
                self.socket.is_trusted() && self.socket.read_word(salt) == Some(control.salt);
            if !borrows {
                tracing::info!(
                    "the memory of process {process} cannot be read, so its data is copied twice"
                );
            }
            control.set_borrows(borrows);
            borrows
        })
    }

    /// Ends a private link that has no handle left, and nothing more to send.
    pub(crate) fn end_if_unused(&self) {
        let is_unused = self.handles.as_ref().is_some_and(|handles| handles.load(SeqCst) == 0);
        if is_unused && self.backlog.is_empty() {
            self.socket.sever();
        }
    }

    /// Wakes a peer that seemed to be polling, but leaves records unread. Unless `impatient`, only
    /// for one-sided requests, which its program may never poll for.
    pub(crate) fn nudge(&self, impatient: bool) {
        for lane in self.lanes() {
            let rings = &lane.rings;
            let awaited =
                if impatient { rings.produced() } else { lane.one_sided_end.load(Relaxed) };
            if lane.settled.load(Relaxed) >= awaited {
                continue;
            }
            let position = rings.peer_consumed().position();
            let stuck_at = lane.stuck_at.load(Relaxed);
            if position < awaited && !lane.is_being_pulled() && stuck_at != position + 1 {
                let is_due = stuck_at == position || !impatient;
                lane.stuck_at.store(position + u64::from(is_due), Relaxed);
                if is_due {
                    self.socket.ring();
                }
            }
        }
    }
}

impl<S: System> Lane<S> {
    fn new(rings: Rings<S::Segment>) -> Self {
        Self {
            rings,
            inbound: BriefLock::default(),
            outbound: BriefLock::default(),
            heard: 0.into(),
            settled: 0.into(),
            oldest: (u64::MAX.into(), 0.into()),
            blocked: false.into(),
            patience: 0.into(),
            one_sided_end: 0.into(),
            stuck_at: 0.into(),
            reader: Reader(Poller::ANY.0.into()),
        }
    }

    /// Whether `poller` finds a record here, or news that it awaits. [`Poller::ANY`] is thorough.
    #[inline(always)]
    pub fn has_work(&self, poller: Poller) -> bool {
        let (rings, reader) = (&self.rings, Poller(self.reader.0.load(Relaxed)));
        if poller != reader && poller != Poller::ANY && reader != Poller::ANY {
            return false;
        }
        if rings.has_record() {
            return true;
        }
        let (settled, patience) = (self.settled.load(Relaxed), self.patience.load(Relaxed));
        if rings.awaited() <= settled {
            return false;
        }
        if patience > 0 && poller != Poller::ANY {
            self.patience.store(patience - 1, Relaxed);
            return false;
        }
        rings.peer_consumed().position().min(rings.produced()) > settled
    }

    /// Whether the peer is pulling a loan.
    pub fn is_being_pulled(&self) -> bool {
        self.rings.shared().word(self.rings.pulling()[1]).load(Relaxed) != 0
    }

    #[inline(always)]
    pub fn set_reader(&self, reader: Poller) {
        if self.reader.0.load(Relaxed) != reader.0 {
            self.reader.0.store(reader.0, Relaxed);
        }
    }
}
