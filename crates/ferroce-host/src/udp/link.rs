//! The way to one process of another host.

use std::sync::{Arc, MutexGuard};

use ferroce_engine::{Link, Parcel};
use ferroce_transport::{Fault, Gather, Memory, Outlet};
use ferroce_types::Mtu;
use ferroce_wire::{Header, MANAGEMENT_QP, packet};

use super::outbox::{Contents, MAX_BURST, Outbox};

/// The way to one process of another host, which all queue pairs with the same flow share.
#[derive(Clone, Debug)]
pub struct WireLink(pub(super) Arc<Outbox>);

impl WireLink {
    /// Starts to send bursts for the queue pair `source_qp`.
    #[inline]
    pub fn open(&self, source_qp: u32) -> WireOutlet<'_> {
        WireOutlet { outbox: &self.0, contents: self.0.lock(), source_qp, has_added: false }
    }

    /// Sends one packet along the link's own flow. Returns false if it is known to be lost.
    pub fn send_packet(&self, parcel: &Parcel<'_>) -> bool {
        let Parcel { header, payload, .. } = *parcel;
        // No disconnect may overtake a message. Nor does a poll follow the engine's own packets.
        let is_management = header.source_qp == MANAGEMENT_QP || header.source_qp & 0xfff == 0;
        if is_management {
            self.0.sender.flush();
        }
        let mut contents = self.0.lock();
        if payload.len() > packet::MAX_PAYLOAD {
            let length = payload.len();
            self.0
                .sender
                .counters
                .unsent
                .lose(1, format_args!("{length} bytes do not fit a packet"));
            return false;
        }
        if !self.0.make_room(&mut contents, payload.len()) {
            return false;
        }
        contents.batch.add_packet(header, payload);
        if is_management { self.0.send(&mut contents) } else { self.0.submit(&mut contents) }
    }
}

impl<M: Memory> Link<M> for WireLink {
    type Outlet<'a> = WireOutlet<'a>;

    #[inline]
    fn open(&mut self, source_qp: u32) -> WireOutlet<'_> {
        Self::open(self, source_qp)
    }

    fn send_packet(&self, parcel: &Parcel<'_>) -> bool {
        Self::send_packet(self, parcel)
    }
}

/// Adds a queue pair's bursts to its link's outbox.
#[derive(Debug)]
pub struct WireOutlet<'a> {
    outbox: &'a Arc<Outbox>,
    contents: MutexGuard<'a, Contents>,
    source_qp: u32,
    has_added: bool,
}

impl<M: Memory> Outlet<M> for WireOutlet<'_> {
    #[inline]
    fn room(&mut self, wanted: u32) -> Option<u32> {
        let length = wanted.min(MAX_BURST);
        self.outbox.make_room(&mut self.contents, length as usize);
        self.contents.admit(self.source_qp).then_some(length)
    }

    #[inline]
    fn transmit(
        &mut self,
        header: &Header,
        mtu: Mtu,
        length: u32,
        payload: impl Gather<M>,
    ) -> Result<(), Fault> {
        if length == 0 && !self.outbox.make_room(&mut self.contents, 0) {
            return Ok(());
        }
        if !std::mem::replace(&mut self.has_added, true)
            && !header.operation.is_response()
            && self.outbox.is_reliable()
        {
            self.contents.note_requests(self.source_qp);
        }
        self.contents.batch.add_burst(header, mtu.bytes() as usize, length as usize, payload)
    }
}

impl Drop for WireOutlet<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.has_added {
            self.outbox.submit(&mut self.contents);
        }
    }
}
