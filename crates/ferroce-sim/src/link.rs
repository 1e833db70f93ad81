//! Either kind of link, behind the engine's traits.

use ferroce_engine::{Flow, Link, Parcel};
use ferroce_transport::{Fault, Gather, Outlet};
use ferroce_types::Mtu;
use ferroce_wire::{Header, packet};

use crate::local::{Body, Record};
use crate::world::Shared;
use crate::{Buffer, lock};

#[derive(Clone)]
pub struct SimLink {
    pub(crate) world: Shared,
    pub(crate) process: usize,
    pub(crate) way: Way,
}

#[derive(Clone, Copy)]
pub(crate) enum Way {
    Local(usize),
    Wire(Flow),
}

pub struct SimOutlet<'a> {
    link: &'a SimLink,
    source_qp: u32,
    lending: bool,
}

impl Link<Buffer> for SimLink {
    type Outlet<'a> = SimOutlet<'a>;

    fn open(&self, source_qp: u32) -> SimOutlet<'_> {
        SimOutlet { link: self, source_qp, lending: false }
    }

    fn send_packet(&self, parcel: &Parcel<'_>) -> bool {
        let mut world = lock(&self.world);
        match self.way {
            Way::Local(peer) => world.write_record(self.process, peer, Record::parcel(parcel)),
            Way::Wire(flow) => world.emit(self.process, &flow, parcel.header, parcel.payload),
        }
        true
    }

    fn bounce(&self, destination_qp: u32) {
        if let Way::Local(peer) = self.way {
            lock(&self.world).write_record(self.process, peer, Record::bounce(destination_qp));
        }
    }

    fn revoke(&self, source_qp: u32, key: Option<u32>) {
        if let Way::Local(peer) = self.way {
            lock(&self.world).ring(self.process, peer).revoke(source_qp, key);
        }
    }

    fn is_local(&self) -> bool {
        matches!(self.way, Way::Local(_))
    }

    fn is_dead(&self) -> bool {
        matches!(self.way, Way::Local(peer) if lock(&self.world).ring(self.process, peer).is_dead)
    }
}

impl SimOutlet<'_> {
    fn find_room(&mut self, wanted: u32, may_lend: bool) -> Option<u32> {
        let Way::Local(peer) = self.link.way else { return Some(wanted) };
        let mut world = lock(&self.link.world);
        let shape = world.ring_shape;
        self.lending = may_lend && wanted >= shape.least_lent;
        let length = wanted.min(if self.lending { shape.most_lent } else { shape.most_copied });
        let copied = if self.lending { 0 } else { length };
        let fits = world.ring(self.link.process, peer).reserve(self.source_qp, copied, shape);
        self.lending &= fits;
        fits.then_some(length)
    }
}

impl Outlet<Buffer> for SimOutlet<'_> {
    fn room(&mut self, wanted: u32) -> Option<u32> {
        self.find_room(wanted, false)
    }

    fn room_to_lend(&mut self, wanted: u32) -> Option<u32> {
        self.find_room(wanted, true)
    }

    fn transmit(
        &mut self,
        header: &Header,
        mtu: Mtu,
        length: u32,
        payload: impl Gather<Buffer>,
    ) -> Result<(), Fault> {
        let SimLink { world, process, way } = self.link;
        let body = if std::mem::take(&mut self.lending) {
            Body::lend(payload)?
        } else {
            let mut bytes = vec![0; length as usize];
            payload.read(&mut bytes)?;
            Body::Copied(bytes)
        };
        let mut world = lock(world);
        match (way, body) {
            (Way::Local(peer), body) => {
                world.write_record(*process, *peer, Record::burst(header, mtu, body));
            }
            (Way::Wire(flow), Body::Copied(bytes)) => {
                let count = mtu.packets(length);
                let mut parts = bytes.chunks(mtu.bytes() as usize);
                for index in 0..count {
                    let part = parts.next().unwrap_or_default();
                    world.emit(*process, flow, &packet::cut(header, index, count), part);
                }
            }
            (Way::Wire(_), _) => unreachable!("nothing is lent on the wire"),
        }
        Ok(())
    }
}
