//! The wire between two network namespaces.

mod carrying;
mod sharing;

use std::sync::Arc;

use ferroce_engine::{Flow, Gate, Inbox, Origin, Parcel};
use ferroce_transport::{Atomic, Fault, Memory, Payload};
use ferroce_wire::{Header, Service};

use super::{News, Wire, WireLink};
use crate::testing::{Lab, eventually, ip};

/// The addresses of the two hosts of [`Lab::pair`].
const FAMILIES: [(&str, &str); 2] = [("192.0.2.1", "192.0.2.2"), ("fd00::1", "fd00::2")];

/// Memory that can only be read.
struct Constant(Vec<u8>);

impl Memory for Constant {
    fn length(&self) -> u64 {
        self.0.len() as u64
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), Fault> {
        let range = offset as usize..offset as usize + into.len();
        into.copy_from_slice(self.0.get(range).ok_or(Fault::Local)?);
        Ok(())
    }

    fn write(&self, _: u64, _: &[u8]) -> Result<(), Fault> {
        Err(Fault::Local)
    }

    fn atomic(&self, _: u64, _: Atomic) -> Result<u64, Fault> {
        Err(Fault::Local)
    }
}

#[derive(Debug)]
struct Received {
    header: Header,
    flow: Flow,
    payload: Vec<u8>,
}

fn open(lab: &Lab) -> Arc<Wire> {
    Wire::open(lab.0.clone()).unwrap()
}

fn flow((source, destination): (&str, &str)) -> Flow {
    let (source, destination, interface) = (ip(source), ip(destination), Lab::INTERFACE);
    Flow { source, destination, interface, flow_label: 0, hop_limit: 17, traffic_class: 0x28 }
}

fn datagram(destination_qp: u32) -> Header {
    Header { service: Service::Ud, first: true, last: true, destination_qp, ..Header::default() }
}

/// The way to the standard port.
fn link(wire: &Wire, flow: &Flow) -> ferroce_types::Result<WireLink> {
    wire.link(flow, &Arc::new(Gate::new(0xf005)))
}

fn send(wire: &Wire, flow: &Flow, destination_qp: u32, payload: &[u8]) -> bool {
    let parcel = Parcel { header: &datagram(destination_qp), flow, payload, origin: Origin::Local };
    link(wire, flow).unwrap().send_packet(&parcel)
}

/// What has arrived so far.
fn drain(wire: &Wire, thorough: bool) -> Vec<Received> {
    let mut packets = Vec::new();
    let mut deliver = |news: News<'_, '_>| {
        let News::Packets(inbox) = news else { return };
        while let Some(arrival) = Inbox::<Constant>::peek(inbox) {
            let (header, flow) = (*arrival.header, *arrival.flow.unwrap());
            let mut payload = vec![0; arrival.payload.length() as usize];
            Payload::<Constant>::read(&arrival.payload, &mut payload).unwrap();
            packets.push(Received { header, flow, payload });
            Inbox::<Constant>::advance(inbox);
        }
    };
    while wire.receive(thorough, &mut deliver) {}
    packets
}

fn expect(wire: &Wire, count: usize) -> Vec<Received> {
    let mut packets = Vec::new();
    eventually(|| {
        packets.extend(drain(wire, false));
        packets.len() >= count
    });
    assert_eq!(packets.len(), count);
    packets
}
