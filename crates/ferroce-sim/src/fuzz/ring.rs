//! A local peer that writes what it likes into the shared memory.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ferroce_engine::{DropCause, SendData, SendOperation, SendRequest, Target};
use ferroce_link::{CONTROL_BYTES, LINE, Words};
use ferroce_types::{Access, QpType, SendFlags, Tag};

use crate::{Endpoint, RingShape, Simulation, Tuning};

/// Reads `bytes` as changes to a link's memory, made while SENDs and READs of all sizes are on
/// their way in both directions. Returns whether the link was found to be corrupt.
pub fn ring(bytes: &[u8]) -> bool {
    let mut simulation = Simulation::new(1);
    let shape = RingShape { lanes: 1, least_lent: 5000, ..RingShape::default() };
    simulation.set_ring_shape(shape);
    let host = simulation.add_host(1500);
    let processes = [(); 2].map(|()| simulation.spawn(host));
    let ends = processes.each_ref().map(|it| {
        let context = it.engine.open(&it.engine.devices()[0]).unwrap();
        let endpoint = Endpoint::new(context, QpType::Rc, false);
        let memory = endpoint.register(vec![0; 9000], Access::from_bits_truncate(0xf));
        (endpoint, memory)
    });
    for (own, other) in [(0, 1), (1, 0)] {
        let (address, peer) = (processes[0].address(false), ends[other].0.qp.number());
        ends[own].0.connect(address, peer, &Tuning::default());
    }
    for &[size, place, low, high, ref value @ ..] in bytes.as_chunks::<12>().0.iter().take(30) {
        let [(own, memory), (other, remote)] =
            [size & 1, !size & 1].map(|side| &ends[usize::from(side)]);
        let operation = match size & 2 {
            0 => SendOperation::Send(Tag::None),
            _ => SendOperation::Read(remote.remote(0)),
        };
        let data = SendData::Registered(&[memory.part(0, u32::from(size / 4).pow(2) * 2)]);
        let (flags, target) = (SendFlags::SIGNALED, Target::Peer);
        _ = other.post_receive(0, &[remote.whole()]);
        _ = own.qp.post_send(&SendRequest { id: 0, operation, flags, data, target });

        let (mapping, value) = (&simulation.mappings(0)[0], u64::from_le_bytes(*value));
        let is_stamp = |offset: &usize| {
            mapping.word(*offset).load(Relaxed) ^ mapping.word(0).load(Relaxed) < 1 << 32
        };
        let records = (CONTROL_BYTES..CONTROL_BYTES + 2 * shape.ring_bytes).step_by(LINE);
        let records: Vec<_> = records.filter(is_stamp).collect();
        let offset = match records.iter().cycle().nth(high.into()) {
            Some(record) if place & 3 != 0 => record + usize::from(low % 8) * 8,
            _ => usize::from(low % 128) * 8,
        };
        mapping
            .word(offset)
            .fetch_xor(if place & 4 == 0 { value } else { 1 << (value % 64) }, Relaxed);
        simulation.run(Duration::from_micros(u64::from(place / 8).pow(3)));
    }
    simulation.run(Duration::from_secs(1));
    (0..2).for_each(|process| simulation.kill(process));
    ends.iter().for_each(|(endpoint, _)| endpoint.context.close());
    processes.iter().any(|process| process.engine.drops().total(DropCause::Malformed) > 0)
}
