//! The way to a queue pair of another host.

use std::sync::Arc;

use ferroce_engine::{Flow, Gate, Link, Parcel};
use ferroce_transport::{Fault, Gather, Outlet};
use ferroce_types::Mtu;
use ferroce_wire::{Header, packet};

use crate::world::Shared;
use crate::{Buffer, lock};

#[derive(Clone)]
pub struct WireLink {
    pub(crate) world: Shared,
    pub(crate) process: usize,
    pub(crate) flow: Flow,
    pub(crate) gate: Arc<Gate>,
}

impl Link<Buffer> for WireLink {
    type Outlet<'a> = &'a Self;

    fn open(&mut self, _: u32) -> &Self {
        self
    }

    fn send_packet(&self, parcel: &Parcel<'_>) -> bool {
        lock(&self.world).emit(
            self.process,
            &self.flow,
            self.gate.port(),
            parcel.header,
            parcel.payload,
        );
        true
    }
}

impl Outlet<Buffer> for &WireLink {
    fn room(&mut self, wanted: u32) -> Option<u32> {
        Some(wanted)
    }

    fn transmit(
        &mut self,
        header: &Header,
        mtu: Mtu,
        length: u32,
        payload: impl Gather<Buffer>,
    ) -> Result<(), Fault> {
        let mut bytes = vec![0; length as usize];
        payload.read(&mut bytes)?;
        let (mut world, count) = (lock(&self.world), mtu.packets(length));
        let mut parts = bytes.chunks(mtu.bytes() as usize);
        for index in 0..count {
            let part = parts.next().unwrap_or_default();
            world.emit(
                self.process,
                &self.flow,
                self.gate.port(),
                &packet::cut(header, index, count),
                part,
            );
        }
        Ok(())
    }
}
