//! One queue pair's way to a local process.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, SeqCst};

use ferroce_engine::{Identity, Link, Parcel, Poller};
use ferroce_wire::{Header, Psn};

use crate::invitation::{Guest, Invitation};
use crate::loan::Loan;
use crate::outlet::{Account, Producer};
use crate::peer::Lane;
use crate::record::{Kind, Record};
use crate::ring::Consumed;
use crate::{LocalOutlet, Peer, Socket, System, Ticket};

/// A handle of a link. A clone leads to the same peer, and has sent nothing.
pub struct LocalLink<S: System> {
    peer: Arc<Peer<S>>,
    lane: usize,
    account: Account,
    guest: Option<Box<Guest<S>>>,
}

impl<S: System> LocalLink<S> {
    /// A handle that has sent nothing.
    pub fn new(peer: Arc<Peer<S>>) -> Self {
        peer.handles.iter().for_each(|handles| _ = handles.fetch_add(1, SeqCst));
        Self { peer, lane: 0, account: Account::default(), guest: None }
    }

    /// Lets the peer's queue pair `sender` raise `signal` for its messages to `receiver`.
    pub(crate) fn invite(
        &self,
        sender: u32,
        receiver: u32,
        signal: &S::Signal,
    ) -> Option<Invitation<S>> {
        Invitation::new(&self.peer, sender, receiver, signal)
    }

    /// Takes the bell that came from `peer` for this handle's queue pair.
    pub(crate) fn take_bell(&mut self, peer: &Arc<Peer<S>>, ticket: Ticket, bell: S::Bell) {
        let process = self.peer.socket().process();
        let is_same = Arc::ptr_eq(peer, &self.peer) || peer.socket().process() == process;
        if is_same && peer.socket().is_trusted() && !self.account.is_explicit {
            self.guest = Some(Box::new(Guest { control: peer.control().clone(), ticket, bell }));
        }
    }

    #[inline(always)]
    fn lane(&self) -> &Lane<S> {
        &self.peer.lanes[self.lane]
    }

    /// Moves to another lane, once nothing that it must follow is still on the way.
    #[cold]
    fn change_lane(&mut self, wanted: usize) -> bool {
        let (peer, rings) = (&self.peer, &self.lane().rings);
        let is_read = peer.backlog.is_empty()
            && rings.peer_consumed().position() >= self.account.end.min(rings.produced())
            && peer.lanes[0].rings.peer_consumed().position() >= peer.last_mad.load(SeqCst);
        if is_read {
            peer.control().open_lanes(wanted + 1);
            (self.lane, self.account) = (wanted, Account::default());
        }
        is_read
    }
}

impl<S: System> Link<S::Memory> for LocalLink<S> {
    type Outlet<'a> = LocalOutlet<'a, S>;

    #[inline(always)]
    fn open(&mut self, source_qp: u32) -> LocalOutlet<'_, S> {
        let producer = Producer::new(&self.peer, self.lane);
        LocalOutlet::new(producer, &mut self.account, self.guest.as_deref(), source_qp)
    }

    #[inline]
    fn follow(&mut self, poller: Poller) -> bool {
        let wanted = usize::from(poller.0);
        wanted == self.lane
            || wanted >= self.peer.lanes.len()
            || self.account.chain.is_empty() && self.change_lane(wanted)
    }

    fn ask_for_acknowledgements(&mut self) {
        self.account.is_explicit = true;
    }

    #[inline(always)]
    fn is_unsettled(&self) -> bool {
        !self.account.chain.is_empty()
    }

    #[inline(always)]
    fn settle(&mut self, thoroughly: bool) -> Option<Psn> {
        let lane = &self.peer.lanes[self.lane];
        let outbound = &mut *lane.outbound.lock();
        outbound.see(&lane.rings, Consumed(lane.heard.load(Acquire)));
        if thoroughly || outbound.seen < self.account.awaited {
            outbound.see(&lane.rings, lane.rings.peer_consumed());
        }
        let end = outbound.ledger.take(&mut self.account.chain, outbound.seen);
        outbound.show_oldest(lane);
        end
    }

    fn await_all(&self) {
        let lane = self.lane();
        let _only_producer = lane.outbound.lock();
        lane.rings.await_all();
    }

    fn revoke(&mut self, key: Option<u32>) {
        if self.account.chain.is_empty() {
            return;
        }
        let lane = &self.peer.lanes[self.lane];
        let (rings, outbound) = (&lane.rings, &mut *lane.outbound.lock());
        outbound.see(rings, rings.peer_consumed());
        for entry in outbound.ledger.of(&self.account.chain) {
            if let Some(lent) = entry.loan.filter(|_| entry.position >= outbound.seen)
                && key.is_none_or(|key| lent.key == key || lent.key == 0)
            {
                let (position, offset) = (entry.position, lent.description as usize);
                Loan::<S> { rings, position, offset }.revoke(self.peer.socket());
            }
        }
        if key.is_none() {
            outbound.ledger.take(&mut self.account.chain, u64::MAX);
            outbound.show_oldest(lane);
        }
    }

    fn leads_to_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.peer, &other.peer)
    }

    fn send_packet(&self, parcel: &Parcel<'_>) -> bool {
        let Parcel { header, flow, payload, origin } = *parcel;
        let (length, flow) = (payload.len() as u32, Some(*flow));
        let record = Record { length, origin, flow, ..Record::notice(Kind::Copied) };
        !self.is_dead()
            && self.peer.backlog.send(&mut Producer::new(&self.peer, 0), &record, header, payload)
    }

    fn bounce(&self, destination_qp: u32) {
        bounce(&self.peer, destination_qp);
    }

    fn is_local(&self) -> bool {
        true
    }

    fn identity(&self) -> Option<Identity> {
        Some(self.peer.identity())
    }

    fn is_dead(&self) -> bool {
        self.peer.is_dead()
    }
}

/// Tells a peer that nothing answers its queue pair `destination_qp`.
pub fn bounce<S: System>(peer: &Peer<S>, destination_qp: u32) {
    let header = Header { destination_qp, ..Header::default() };
    peer.backlog.send(&mut Producer::new(peer, 0), &Record::notice(Kind::Bounce), &header, &[]);
}

impl<S: System> Clone for LocalLink<S> {
    fn clone(&self) -> Self {
        Self::new(Arc::clone(&self.peer))
    }
}

impl<S: System> Drop for LocalLink<S> {
    fn drop(&mut self) {
        self.revoke(None);
        if self.peer.handles.as_ref().is_some_and(|handles| handles.fetch_sub(1, SeqCst) == 1) {
            self.peer.end_if_unused();
        }
    }
}
