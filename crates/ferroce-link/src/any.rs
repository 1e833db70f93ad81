//! Either kind of link, behind one type.

use std::sync::Arc;

use ferroce_engine::{Engine, Identity, Invitation, Link, Parcel, Poller};
use ferroce_transport::{Fault, Gather, Memory, Message, Outlet, Piece};
use ferroce_types::Mtu;
use ferroce_wire::{Header, Psn};

use crate::{LocalLink, LocalOutlet, Peer, System, Ticket};

/// A way to a process of this host, or through `W` to a queue pair of another.
pub enum AnyLink<S: System, W> {
    /// Through shared memory.
    Local(LocalLink<S>),
    /// Through the network.
    Wire(W),
}

/// The sending end of an [`AnyLink`].
pub enum AnyOutlet<L, W> {
    /// Through shared memory.
    Local(L),
    /// Through the network.
    Wire(W),
}

/// Calls the same method of whichever kind it is.
macro_rules! either {
    ($any:expr, $it:ident => $call:expr) => {
        match $any {
            Self::Local($it) => $call,
            Self::Wire($it) => $call,
        }
    };
}

impl<S: System<Link = Self>, W> AnyLink<S, W> {
    /// Does [`Platform::invite`](ferroce_engine::Platform::invite).
    pub fn invite(
        &self,
        sender: u32,
        receiver: u32,
        signal: &S::Signal,
    ) -> Option<Arc<dyn Invitation>> {
        let Self::Local(link) = self else { return None };
        Some(Arc::new(link.invite(sender, receiver, signal)?))
    }

    /// Gives a bell that `peer` has passed to the queue pair that it is for.
    pub fn take_bell(engine: &Engine<S>, peer: &Arc<Peer<S>>, ticket: Ticket, bell: S::Bell) {
        engine.with_link(ticket.sender, ticket.receiver, |link| {
            if let Self::Local(link) = link {
                link.take_bell(peer, ticket, bell);
            }
        });
    }
}

impl<S: System, W: Clone> Clone for AnyLink<S, W> {
    fn clone(&self) -> Self {
        match self {
            Self::Local(link) => Self::Local(link.clone()),
            Self::Wire(link) => Self::Wire(link.clone()),
        }
    }
}

impl<S: System, W: Link<S::Memory>> Link<S::Memory> for AnyLink<S, W> {
    type Outlet<'a>
        = AnyOutlet<LocalOutlet<'a, S>, W::Outlet<'a>>
    where
        W: 'a;

    #[inline(always)]
    fn open(&mut self, source_qp: u32) -> Self::Outlet<'_> {
        match self {
            Self::Local(link) => AnyOutlet::Local(link.open(source_qp)),
            Self::Wire(link) => AnyOutlet::Wire(link.open(source_qp)),
        }
    }

    #[inline(always)]
    fn open_local(&mut self, source_qp: u32) -> Option<Self::Outlet<'_>> {
        let Self::Local(link) = self else { return None };
        Some(AnyOutlet::Local(link.open(source_qp)))
    }

    #[inline]
    fn follow(&mut self, poller: Poller) -> bool {
        either!(self, link => link.follow(poller))
    }

    fn ask_for_acknowledgements(&mut self) {
        either!(self, link => link.ask_for_acknowledgements());
    }

    #[inline(always)]
    fn is_unsettled(&self) -> bool {
        either!(self, link => link.is_unsettled())
    }

    #[inline(always)]
    fn settle(&mut self, thoroughly: bool) -> Option<Psn> {
        either!(self, link => link.settle(thoroughly))
    }

    fn await_all(&self) {
        either!(self, link => link.await_all());
    }

    fn leads_to_same(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Local(one), Self::Local(other)) if one.leads_to_same(other))
    }

    fn send_packet(&self, parcel: &Parcel<'_>) -> bool {
        either!(self, link => link.send_packet(parcel))
    }

    fn bounce(&self, destination_qp: u32) {
        either!(self, link => link.bounce(destination_qp));
    }

    fn revoke(&mut self, key: Option<u32>) {
        either!(self, link => link.revoke(key));
    }

    fn is_local(&self) -> bool {
        either!(self, link => link.is_local())
    }

    fn identity(&self) -> Option<Identity> {
        either!(self, link => link.identity())
    }

    fn is_dead(&self) -> bool {
        either!(self, link => link.is_dead())
    }
}

impl<M: Memory, L: Outlet<M>, W: Outlet<M>> Outlet<M> for AnyOutlet<L, W> {
    #[inline(always)]
    fn room(&mut self, wanted: u32) -> Option<u32> {
        either!(self, outlet => outlet.room(wanted))
    }

    #[inline]
    fn room_to_lend(&mut self, wanted: u32) -> Option<u32> {
        either!(self, outlet => outlet.room_to_lend(wanted))
    }

    fn room_to_answer(&mut self, wanted: u32, may_lend: bool) -> Option<u32> {
        either!(self, outlet => outlet.room_to_answer(wanted, may_lend))
    }

    #[inline(always)]
    fn send_message(&mut self, message: &Message, payload: Piece<'_, M>) -> bool {
        either!(self, outlet => outlet.send_message(message, payload))
    }

    #[inline(always)]
    fn transmit(
        &mut self,
        header: &Header,
        mtu: Mtu,
        length: u32,
        payload: impl Gather<M>,
    ) -> Result<(), Fault> {
        either!(self, outlet => outlet.transmit(header, mtu, length, payload))
    }
}
