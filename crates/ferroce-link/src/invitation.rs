//! Lets a sender wake the receiver's program itself, past the receiver's progress thread.
//!
//! The receiver passes its completion channel's descriptor, the *bell*, to the peer of one queue
//! pair. While that queue pair's next message is sure to fire the armed completion queue, a shared
//! word says so. The sender claims the word before it publishes the message, and then rings.
//!
//! The kernel reads how many tokens a ring gives from a second shared word. So the receiver can call
//! off the ring of a sender that is held up, which would else make the descriptor readable for nothing.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use ferroce_engine::Readiness;

use crate::ring::{Control, MOST_INVITATIONS};
use crate::{Peer, Socket, System, lock};

// The word holds one of these under the receiver's queue pair number, or else 0.
const AWAKE: u64 = 1;
const ARMED: u64 = 2;
const CLAIMED: u64 = 3;

/// What travels with a bell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    /// The queue pair that may ring.
    pub sender: u32,
    /// The queue pair that it sends to.
    pub receiver: u32,
    /// Which word is theirs.
    pub slot: u16,
}

impl Ticket {
    #[inline]
    fn word(self, state: u64) -> u64 {
        u64::from(self.receiver) << 2 | state
    }
}

/// The words that one side has in use.
#[derive(Default)]
pub struct Slots {
    used: u16,
    free: Vec<u16>,
}

/// The receiver's hold on its word.
pub struct Invitation<S: System> {
    peer: Arc<Peer<S>>,
    ticket: Ticket,
}

impl<S: System> Invitation<S> {
    pub(crate) fn new(
        peer: &Arc<Peer<S>>,
        sender: u32,
        receiver: u32,
        signal: &S::Signal,
    ) -> Option<Self> {
        // Whoever has the descriptor can also drain it.
        if !peer.socket().is_trusted() {
            return None;
        }
        let mut slots = lock(&peer.slots);
        let slot = slots.free.pop().or_else(|| {
            let slot = Some(slots.used).filter(|slot| usize::from(*slot) < MOST_INVITATIONS)?;
            slots.used += 1;
            Some(slot)
        })?;
        drop(slots);
        let invitation = Self { peer: Arc::clone(peer), ticket: Ticket { sender, receiver, slot } };
        peer.socket().pass(invitation.ticket, signal).then_some(invitation)
    }
}

impl<S: System> ferroce_engine::Invitation for Invitation<S> {
    #[inline]
    fn set(&self, readiness: Readiness) -> bool {
        let word = match readiness {
            Readiness::Away => 0,
            Readiness::Awake => self.ticket.word(AWAKE),
            Readiness::Armed => self.ticket.word(ARMED),
        };
        let [state, _] = self.peer.control().invitation(true, self.ticket.slot);
        state.swap(word, SeqCst) == self.ticket.word(CLAIMED)
    }

    fn call_off(&self) {
        let [_, tokens] = self.peer.control().invitation(true, self.ticket.slot);
        tokens.store(0, SeqCst);
    }
}

impl<S: System> Drop for Invitation<S> {
    fn drop(&mut self) {
        ferroce_engine::Invitation::call_off(self);
        lock(&self.peer.slots).free.push(self.ticket.slot);
    }
}

/// The sender's side.
pub struct Guest<S: System> {
    /// That of the link that the receiver sends on, which need not be the sender's.
    pub control: Control<S::Segment>,
    pub ticket: Ticket,
    pub bell: S::Bell,
}

impl<S: System> Guest<S> {
    /// Whether it falls to this sender to ring for the message that it publishes next.
    pub fn claim(&self) -> bool {
        let [armed, claimed] = [ARMED, CLAIMED].map(|state| self.ticket.word(state));
        let [state, tokens] = self.control.invitation(false, self.ticket.slot);
        if state.load(SeqCst) != armed {
            return false;
        }
        tokens.store(1, Relaxed);
        state.compare_exchange(armed, claimed, SeqCst, Relaxed).is_ok()
    }

    /// Gives the token for a claim, unless that has been called off.
    pub fn ring(&self) {
        let [_, tokens] = self.control.invitation(false, self.ticket.slot);
        S::ring(&self.bell, tokens);
    }

    /// Whether the receiver's program is about to look at what has been published.
    pub fn is_expected(&self) -> bool {
        let word = self.control.invitation(false, self.ticket.slot)[0].load(Relaxed);
        word == self.ticket.word(AWAKE) || word == self.ticket.word(CLAIMED)
    }
}
