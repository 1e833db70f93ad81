//! Either kind of link, behind one type.

use std::sync::Arc;

use ferroce_engine::{Link, Parcel, Poller};
use ferroce_transport::{Fault, Gather, Outlet};
use ferroce_types::Mtu;
use ferroce_wire::Header;

use crate::Region;
use crate::local::{LocalLink, LocalOutlet};
use crate::udp::{WireLink, WireOutlet};

/// A way to a process of this host, or to a queue pair of another.
#[derive(Clone)]
pub enum HostLink {
    /// Through shared memory.
    Local(LocalLink),
    /// Through UDP.
    Wire(WireLink),
}

/// The sending end of a [`HostLink`].
pub enum HostOutlet<'a> {
    /// Through shared memory.
    Local(LocalOutlet<'a>),
    /// Through UDP.
    Wire(WireOutlet<'a>),
}

impl Link<Region> for HostLink {
    type Outlet<'a> = HostOutlet<'a>;

    #[inline]
    fn open(&self, source_qp: u32) -> HostOutlet<'_> {
        match self {
            Self::Local(link) => HostOutlet::Local(link.open(source_qp)),
            Self::Wire(link) => HostOutlet::Wire(link.open()),
        }
    }

    #[inline]
    fn follow(&mut self, poller: Poller) {
        if let Self::Local(link) = self {
            link.follow(poller);
        }
    }

    fn succeed(&mut self, earlier: &Self) {
        if let (Self::Local(link), Self::Local(earlier)) = (self, earlier)
            && Arc::ptr_eq(&link.peer, &earlier.peer)
        {
            link.clone_from(earlier);
        }
    }

    fn send_packet(&self, parcel: &Parcel<'_>) -> bool {
        match self {
            Self::Local(link) => link.peer.send_packet(parcel),
            Self::Wire(link) => link.send_packet(parcel),
        }
    }

    fn bounce(&self, destination_qp: u32) {
        if let Self::Local(link) = self {
            link.peer.bounce(destination_qp);
        }
    }

    fn revoke(&self, source_qp: u32, key: Option<u32>) {
        if let Self::Local(link) = self {
            link.revoke(source_qp, key);
        }
    }

    fn is_local(&self) -> bool {
        matches!(self, Self::Local(_))
    }

    fn is_dead(&self) -> bool {
        matches!(self, Self::Local(link) if link.peer.is_dead())
    }
}

impl Outlet<Region> for HostOutlet<'_> {
    #[inline]
    fn room(&mut self, wanted: u32) -> Option<u32> {
        match self {
            Self::Local(outlet) => outlet.room(wanted),
            Self::Wire(outlet) => Outlet::<Region>::room(outlet, wanted),
        }
    }

    #[inline]
    fn room_to_lend(&mut self, wanted: u32) -> Option<u32> {
        match self {
            Self::Local(outlet) => outlet.room_to_lend(wanted),
            Self::Wire(_) => self.room(wanted),
        }
    }

    #[inline]
    fn expect_more(&mut self) {
        if let Self::Local(outlet) = self {
            outlet.expect_more();
        }
    }

    #[inline]
    fn expect_answer(&mut self) {
        if let Self::Local(outlet) = self {
            outlet.expect_answer();
        }
    }

    #[inline(always)]
    fn transmit(
        &mut self,
        header: &Header,
        mtu: Mtu,
        length: u32,
        payload: impl Gather<Region>,
    ) -> Result<(), Fault> {
        match self {
            Self::Local(outlet) => outlet.transmit(header, mtu, length, payload),
            Self::Wire(outlet) => outlet.transmit(header, mtu, length, payload),
        }
    }
}
