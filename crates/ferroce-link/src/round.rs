//! One round on one lane: what has arrived, what the peer has acknowledged, and what waits for room.

use std::ops::BitOrAssign;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use ferroce_engine::{Dispatch, DropCause, Engine, Inbox, Poller};

use crate::inbox::{Halt, RingInbox, Scratch};
use crate::outlet::Producer;
use crate::peer::Lane;
use crate::ring::Consumed;
use crate::{LINE, Peer, Socket, System};

/// Once this many samples show one thread's queue pairs, the other threads leave a lane alone.
const SAMPLES_TO_SETTLE: u32 = 8;
/// Odd, so that two threads that take turns both show.
const ROUNDS_A_SAMPLE: u32 = 7;
/// The polls in which a peer that is in a conversation is expected to answer.
const PATIENCE: u32 = 24;

/// What a round came upon.
#[derive(Clone, Copy, Debug, Default)]
pub struct Round {
    /// It did anything at all.
    pub worked: bool,
    /// It met a request that gives the program no completion.
    pub one_sided: bool,
    /// It is in the middle of sending more than the link holds.
    pub serving: bool,
    /// It met a packet from another host that had first gone to another process.
    pub misdelivered: bool,
}

impl BitOrAssign for Round {
    #[inline(always)]
    fn bitor_assign(&mut self, other: Self) {
        self.worked |= other.worked;
        self.one_sided |= other.one_sided;
        self.serving |= other.serving;
        self.misdelivered |= other.misdelivered;
    }
}

/// What the thread that delivers can afford.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Caller {
    /// It is on the data path, and leaves MADs to the progress thread.
    Hurried,
    /// It has nothing else to do.
    Waiting,
    /// It also waits for another thread that is already delivering.
    Insistent,
}

pub struct Inbound<S: System> {
    dispatch: Dispatch<S>,
    scratch: Scratch,
    rounds: u32,
    /// The thread that the last samples showed, and how many of them.
    streak: (Poller, u32),
    /// Where the MAD lies that the progress thread was last woken for.
    kicked_at: Option<u64>,
    is_corrupt: bool,
}

impl<S: System> Default for Inbound<S> {
    fn default() -> Self {
        let (dispatch, scratch, streak) = Default::default();
        Self { dispatch, scratch, rounds: 0, streak, kicked_at: None, is_corrupt: false }
    }
}

/// Runs one round.
#[inline(always)]
pub fn run<S: System>(
    engine: &Arc<Engine<S>>,
    peer: &Peer<S>,
    lane: &Lane<S>,
    caller: Caller,
) -> Round {
    let mut guard = match lane.inbound.try_lock() {
        Some(inbound) => inbound,
        None if caller == Caller::Insistent => lane.inbound.lock(),
        None => return Round::default(),
    };
    let inbound = &mut *guard;
    let rings = &lane.rings;
    let mut round = Round::default();
    if rings.has_record() {
        round = receive(engine, peer, lane, inbound, caller);
    }

    let settled = lane.settled.load(Relaxed);
    let mut heard = Consumed(lane.heard.load(Relaxed));
    if heard.position() < rings.awaited() {
        heard = heard.max(rings.peer_consumed());
        lane.heard.store(heard.0, Release);
    }
    let position = heard.position().min(rings.produced());
    if position > settled {
        // The queue pair removes its entries. If it has gone, so have they.
        while lane.oldest.0.load(Relaxed) < position {
            engine.settle(&mut inbound.dispatch, lane.oldest.1.load(Relaxed));
        }
        lane.settled.store(position, Relaxed);
        round.worked = true;
        if lane.blocked.load(SeqCst) || !peer.backlog.is_empty() {
            round.serving = unblock(engine, peer, lane);
        }
    }

    inbound.rounds = inbound.rounds.wrapping_add(1);
    if inbound.rounds.is_multiple_of(ROUNDS_A_SAMPLE) {
        find_reader(lane, inbound);
    }
    round
}

/// Leaves a lane to the one thread that its queue pairs have lately been polled by, if any.
#[inline(never)]
fn find_reader<S: System>(lane: &Lane<S>, inbound: &mut Inbound<S>) {
    let (poller, streak) = (inbound.dispatch.poller(), &mut inbound.streak);
    *streak = (poller, if streak.0 == poller { streak.1.saturating_add(1) } else { 0 });
    lane.set_reader(if streak.1 >= SAMPLES_TO_SETTLE { poller } else { Poller::ANY });
}

#[inline(always)]
fn receive<S: System>(
    engine: &Arc<Engine<S>>,
    peer: &Peer<S>,
    lane: &Lane<S>,
    inbound: &mut Inbound<S>,
    caller: Caller,
) -> Round {
    let Inbound { dispatch, scratch, kicked_at, is_corrupt, .. } = inbound;
    if *is_corrupt {
        return Round::default();
    }
    peer.borrows();
    let start = lane.rings.consumed().position();
    let mut inbox = RingInbox::new(peer, lane, scratch);
    loop {
        engine.receive(dispatch, &mut inbox);
        inbox.publish();
        match inbox.halt {
            None => break,
            Some(Halt::Mad) if caller == Caller::Hurried => {
                let position = lane.rings.consumed().position();
                if kicked_at.replace(position) != Some(position) {
                    crate::progress::leave_mad(engine.platform());
                }
                break;
            }
            Some(Halt::Mad) if std::ptr::eq(lane, &peer.lanes[0]) => {
                inbox.round |= empty_other_lanes(engine, peer);
                inbox.admit_mad();
            }
            Some(Halt::Mad | Halt::Corrupt) => {
                *is_corrupt = true;
                end_corrupt_link(engine, peer);
                break;
            }
        }
    }
    let mut round = inbox.round;
    if lane.rings.consumed().position() != start {
        round.worked = true;
        lane.patience.store(PATIENCE, Relaxed);
        if lane.rings.take_awaiter(start) {
            peer.socket().ring();
        }
        // In a conversation of small messages, the next round will end there.
        if lane.rings.consumed().position() == start + LINE as u64 && !round.one_sided {
            lane.rings.look_ahead(start + 2 * LINE as u64);
        }
    }
    while let Some(qp_number) = scratch.bounced.pop() {
        engine.handle_bounce(qp_number);
    }
    if round.misdelivered {
        engine.platform().handle_misdelivery();
    }
    round
}

/// Delivers what was sent before a MAD, so that no disconnect overtakes a message.
#[cold]
#[inline(never)]
fn empty_other_lanes<S: System>(engine: &Arc<Engine<S>>, peer: &Peer<S>) -> Round {
    let mut total = Round::default();
    for lane in &peer.lanes()[1..] {
        let (end, mut position) = (lane.rings.before_mad(), None);
        while lane.rings.consumed().position() < end
            && position.replace(lane.rings.consumed()) != Some(lane.rings.consumed())
        {
            total |= run(engine, peer, lane, Caller::Insistent);
        }
    }
    total
}

#[cold]
fn end_corrupt_link<S: System>(engine: &Engine<S>, peer: &Peer<S>) {
    tracing::error!("process {} corrupted its ring, so its link ends", peer.socket().process());
    engine.drops().count(DropCause::Malformed);
    peer.socket().sever();
}

/// Sends what has waited for room. Returns whether some of that must wait again.
#[inline(never)]
fn unblock<S: System>(engine: &Engine<S>, peer: &Peer<S>, lane: &Lane<S>) -> bool {
    drop(lane.outbound.lock());
    let was_behind = !peer.backlog.is_empty();
    if was_behind && peer.backlog.flush(peer) {
        peer.end_if_unused();
    }
    for (index, each) in peer.lanes().iter().enumerate() {
        if (was_behind || std::ptr::eq(each, lane)) && peer.backlog.is_empty() {
            // Whoever waits again goes to the back, and has had its turn.
            let waiting = Producer::new(peer, index).waiting();
            let turns = (0..=waiting).map_while(|_| Producer::new(peer, index).next_waiting());
            turns.for_each(|qp_number| engine.resume(qp_number));
        }
    }
    lane.blocked.load(Relaxed) && lane.rings.awaited() > lane.settled.load(Relaxed)
}
