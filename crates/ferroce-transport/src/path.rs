//! What the queue pairs that talk to one process share: a window, and a queue for room in it.
//!
//! UDP has no lossless fabric under it. Queue pairs that find the window full take turns, so their
//! number changes neither the bytes in flight nor the size of a burst.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ferroce_types::sync::lock;
use ferroce_types::{Instant, Mtu};

use crate::congestion::{RoundTrip, Sending, Window};

/// What a queue pair may send in one turn.
const TURN: u32 = 64 << 10;
/// What the smallest packet counts for, since it has headers and takes a place in queues.
const LEAST_COST: u32 = 256;

/// The way to one peer that can lose packets.
#[derive(Debug)]
pub struct Path {
    state: Mutex<State>,
    probe_nanoseconds: AtomicU64,
    paused_until: AtomicU64,
    turns: Arc<Turns>,
}

#[derive(Debug)]
struct State {
    window: Window,
    round_trip: RoundTrip,
    in_flight: u64,
    is_open: bool,
    /// How often the window has shrunk.
    epoch: u32,
    /// The numbers of the queue pairs that wait, each with the burst that it has, if that needs room.
    waiting: VecDeque<(u32, Option<Burst>)>,
    /// How many have ever left that queue.
    called: u64,
    is_listed: bool,
}

/// The paths on which a waiting queue pair may go on.
#[derive(Debug, Default)]
pub struct Turns {
    paths: Mutex<Vec<Weak<Path>>>,
    any: AtomicBool,
}

/// One queue pair's part of a path.
#[derive(Debug)]
pub(crate) struct Share {
    path: Arc<Path>,
    /// What it has in flight.
    bytes: u64,
    packets: u64,
    /// Its place among all that ever waited, while it does.
    ticket: Option<u64>,
    /// What is left of its turn.
    turn: u32,
    /// The path's epoch when it last sent, and its first packet in that one.
    epoch: (u32, u64),
}

impl Path {
    /// A path that never has more than `largest_window` bytes in flight. Nothing is sent on it until
    /// it is [opened](Self::open).
    pub fn new(largest_window: u32, turns: &Arc<Turns>) -> Arc<Self> {
        let round_trip = RoundTrip::default();
        Arc::new(Self {
            probe_nanoseconds: (round_trip.probe_interval().as_nanos() as u64).into(),
            paused_until: 0.into(),
            turns: Arc::clone(turns),
            state: Mutex::new(State {
                window: Window::new(largest_window),
                round_trip,
                in_flight: 0,
                is_open: false,
                epoch: 0,
                waiting: VecDeque::new(),
                called: 0,
                is_listed: false,
            }),
        })
    }

    /// An open path for a single queue pair, whose own acknowledgements let it go on.
    pub fn private() -> Arc<Self> {
        let path = Self::new(2 * TURN, &Arc::default());
        path.open();
        path
    }

    /// Lets queue pairs send.
    pub fn open(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        state.is_open = true;
        self.list(&mut state);
    }

    /// Takes the time of an exchange with the peer.
    pub fn handle_round_trip(&self, time: Duration) {
        self.handle_sample(time, Sending::First);
    }

    pub(crate) fn handle_sample(&self, time: Duration, sending: Sending) {
        let round_trip = &mut lock(&self.state).round_trip;
        round_trip.handle_sample(time, sending);
        self.probe_nanoseconds.store(round_trip.probe_interval().as_nanos() as u64, Relaxed);
    }

    /// Says that the peer lives and does not run. Until `until`, its silence spends no retry.
    pub fn set_paused(&self, until: Instant) {
        self.paused_until.store(until.0, Relaxed);
    }

    pub(crate) fn is_paused(&self, now: Instant) -> bool {
        now.0 < self.paused_until.load(Relaxed)
    }

    pub(crate) fn probe_interval(&self) -> Duration {
        Duration::from_nanos(self.probe_nanoseconds.load(Relaxed))
    }

    /// Makes it known if the first in the queue may go on.
    fn list(self: &Arc<Self>, state: &mut State) {
        if !state.is_listed && state.first_in_turn().is_some() {
            state.is_listed = true;
            let mut paths = lock(&self.turns.paths);
            paths.push(Arc::downgrade(self));
            self.turns.any.store(true, Relaxed);
        }
    }

    fn call(&self) -> Option<u32> {
        let mut state = lock(&self.state);
        let first = state.first_in_turn();
        state.is_listed = first.is_some();
        let number = first?;
        state.waiting.pop_front();
        state.called += 1;
        Some(number)
    }
}

impl State {
    /// How many bytes of `burst` may go now, if any.
    fn grant(&self, burst: Burst) -> Option<u32> {
        let (window, mtu) = (self.window.bytes(), burst.mtu.bytes());
        // Half a window at most, so that one burst travels while the other is acknowledged.
        let most = if burst.is_divisible { (window / 2 / mtu).max(1) * mtu } else { u32::MAX };
        let length = burst.length.min(most);
        let fits = self.in_flight + u64::from(length.max(LEAST_COST)) <= window.into();
        (self.is_open && (fits || self.in_flight == 0)).then_some(length)
    }

    /// The first queue pair that waits, if it may go on.
    fn first_in_turn(&self) -> Option<u32> {
        let &(number, burst) = self.waiting.front()?;
        burst.map_or(self.is_open, |burst| self.grant(burst).is_some()).then_some(number)
    }
}

impl Turns {
    /// Whether [`serve`](Self::serve) has something to do.
    #[inline]
    pub fn are_due(&self) -> bool {
        self.any.load(Relaxed)
    }

    /// Hands `resume` the number of each queue pair whose turn has come, to have it transmit.
    #[inline]
    pub fn serve(&self, mut resume: impl FnMut(u32)) {
        while self.are_due() {
            let mut paths = lock(&self.paths);
            let path = paths.pop();
            self.any.store(!paths.is_empty(), Relaxed);
            drop(paths);
            if let Some(path) = path.as_ref().and_then(Weak::upgrade) {
                std::iter::from_fn(|| path.call()).for_each(&mut resume);
            }
        }
    }
}

/// A burst that a queue pair would send.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Burst {
    pub(crate) first_packet: u64,
    pub(crate) length: u32,
    pub(crate) mtu: Mtu,
    /// Whether it may be cut short.
    pub(crate) is_divisible: bool,
}

impl Share {
    pub(crate) fn new(path: Arc<Path>) -> Self {
        Self { path, bytes: 0, packets: 0, ticket: None, turn: 0, epoch: (0, 0) }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Takes room for `burst`, and returns how many of its bytes may go. With none, the queue pair
    /// `number` waits for its turn.
    pub(crate) fn admit(&mut self, number: u32, burst: Burst) -> Option<u32> {
        let mut state = lock(&self.path.state);
        let granted = state.grant(burst);
        if self.ticket == Some(state.called) && granted.is_some() {
            state.waiting.pop_front();
            state.called += 1;
        }
        if self.ticket.take_if(|ticket| *ticket < state.called).is_some() {
            self.turn = TURN;
        }
        let is_next = self.turn > 0 || state.waiting.is_empty();
        let Some(length) = granted.filter(|_| is_next) else {
            if self.ticket.is_none() {
                (self.ticket, self.turn) = (Some(state.called + state.waiting.len() as u64), 0);
                state.waiting.push_back((number, Some(burst)));
            }
            return None;
        };
        let cost = length.max(LEAST_COST);
        self.turn = self.turn.saturating_sub(cost);
        if self.epoch.0 != state.epoch {
            self.epoch = (state.epoch, burst.first_packet);
        }
        state.in_flight += u64::from(cost);
        self.bytes += u64::from(cost);
        self.packets += u64::from(burst.mtu.packets(length));
        self.path.list(&mut state);
        Some(length)
    }

    /// Whether an unreliable queue pair may send. If not, it waits until the path is open.
    pub(crate) fn admit_unreliable(&mut self, number: u32) -> bool {
        let mut state = lock(&self.path.state);
        if !state.is_open && self.ticket.is_none() {
            self.ticket = Some(state.called + state.waiting.len() as u64);
            state.waiting.push_back((number, None));
        }
        state.is_open
    }

    /// Gives back the room of all but `in_flight` packets. The rest arrived by the time `delivered`,
    /// or else were given up.
    pub(crate) fn release(&mut self, in_flight: u64, delivered: Option<Instant>) {
        if in_flight >= self.packets {
            return;
        }
        let bytes = self.bytes - self.bytes * in_flight / self.packets;
        (self.bytes, self.packets) = (self.bytes - bytes, in_flight);
        let mut state = lock(&self.path.state);
        let was_in_use =
            2 * state.in_flight >= state.window.bytes().into() || !state.waiting.is_empty();
        state.in_flight -= bytes;
        if let Some(now) = delivered.filter(|_| was_in_use) {
            state.window.grow(now, bytes as u32);
        }
        self.path.list(&mut state);
    }

    /// Notes that `packet` was lost or marked. That shrinks the window only if it was sent since the
    /// window last shrank, so one event counts once however many queue pairs it hits.
    pub(crate) fn handle_congestion(&mut self, now: Instant, packet: u64) {
        let mut state = lock(&self.path.state);
        if self.epoch.0 == state.epoch && packet >= self.epoch.1 {
            state.window.shrink(now);
            state.epoch = state.epoch.wrapping_add(1);
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.release(0, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BURST: Burst =
        Burst { first_packet: 0, length: 16 << 10, mtu: Mtu::Bytes1024, is_divisible: true };

    fn shares<const N: usize>() -> (Arc<Turns>, [Share; N]) {
        let turns = Arc::default();
        let path = Path::new(1 << 20, &turns);
        path.open();
        (turns, std::array::from_fn(|_| Share::new(Arc::clone(&path))))
    }

    fn window(share: &Share) -> u32 {
        lock(&share.path.state).window.bytes()
    }

    #[test]
    fn one_congestion_event_shrinks_the_window_once() {
        let (_, mut shares) = shares::<8>();
        shares.iter_mut().for_each(|share| assert!(share.admit(0, BURST).is_some()));
        shares.iter_mut().for_each(|share| share.handle_congestion(Instant(1), 0));
        assert_eq!(window(&shares[0]), 64 << 10);

        shares.iter_mut().for_each(|share| share.release(0, None));
        shares[3].admit(3, BURST).unwrap();
        shares[3].handle_congestion(Instant(2), 0);
        assert!(window(&shares[0]) < 48 << 10);
    }

    #[test]
    fn a_window_that_is_not_used_does_not_grow() {
        let (_, [mut share]) = shares();
        for _ in 0..10_000 {
            share.admit(0, Burst { length: 8, ..BURST }).unwrap();
            share.release(0, Some(Instant(1)));
        }
        assert_eq!(window(&share), 128 << 10);
    }

    #[test]
    fn those_that_wait_go_first_and_in_order() {
        let (turns, [mut busy, mut first, mut second]) = shares();
        while busy.admit(0, BURST).is_some() {}
        assert_eq!([first.admit(1, BURST), second.admit(2, BURST)], [None; 2]);
        assert!(!turns.are_due());
        drop(busy);
        assert_eq!(second.admit(2, BURST), None);
        let mut called = Vec::new();
        turns.serve(|number| called.push(number));
        assert_eq!(called, [0, 1, 2]);
    }
}
