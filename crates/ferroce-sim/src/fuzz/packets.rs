//! Two live engines in conversation, with somebody on the path who changes their packets.
//!
//! Random bytes would hardly ever hit a queue pair's number, sequence number and key. So the input
//! is a script: it makes the programs act, and sends changed copies of what they sent.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferroce_engine::cm::{Channel, Id};
use ferroce_engine::{SendData, SendOperation, SendRequest, Target};
use ferroce_types::cm::{Address, ConnectionParameters, EventKind, PortSpace};
use ferroce_types::{Access, QpType, SendFlags, Tag};
use ferroce_wire::packet;

use crate::{Endpoint, Process, QKEY, Registered, Sim, Simulation, Tuning, lock};

const TYPES: [QpType; 3] = [QpType::Rc, QpType::Uc, QpType::Ud];
const SPACES: [PortSpace; 2] = [PortSpace::Tcp, PortSpace::Udp];
const PORT: u16 = 7471;
const MEMORY: u32 = 4096;
const MOST_STEPS: usize = 200;

struct Side {
    process: Process,
    channel: Arc<Channel<Sim>>,
    ids: Vec<Arc<Id<Sim>>>,
    /// For each type of queue pair: memory that the peer may use, and memory that it may not.
    endpoints: [(Endpoint, Registered, Registered); 3],
}

#[derive(Default)]
struct Tap {
    packets: Vec<Vec<u8>>,
    /// Whether the real packets are withheld, so that their changed copies come in sequence.
    withholds: bool,
}

/// Follows the script in `bytes`, and returns how many changed packets it sent.
pub fn packets(bytes: &[u8]) -> usize {
    let mut simulation = Simulation::new(1);
    let tap = Arc::new(Mutex::new(Tap::default()));
    let shared = Arc::clone(&tap);
    simulation.set_filter(move |header, payload| {
        let mut tap = lock(&shared);
        tap.packets.push(packet::emit(header, payload));
        !tap.withholds
    });
    let mut sides = [0; 2].map(|_| Side::new(&mut simulation));
    for (own, other) in [(&sides[0], &sides[1]), (&sides[1], &sides[0])] {
        for ((endpoint, ..), (peer, ..)) in own.endpoints.iter().zip(&other.endpoints) {
            endpoint.connect(other.process.address(false), peer.qp.number(), &Tuning::default());
        }
    }

    let (mut script, mut sent) = (bytes.iter().map(|byte| usize::from(*byte)), 0);
    for _ in 0..MOST_STEPS {
        let Some(step) = script.next() else { break };
        let mut next = || script.next().unwrap_or(0);
        let [own, other] = sides.get_disjoint_mut([step % 2, 1 - step % 2]).unwrap();
        match step / 2 % 12 {
            0..3 => own.post(other, next(), next()),
            3 => own.connect(other, SPACES[next() % 2]),
            4 => own.end_connection(next()),
            5 => lock(&tap).withholds = next() % 2 == 0,
            6 => simulation.run(Duration::from_micros(next().pow(2) as u64)),
            _ => {
                let mut copy = {
                    let packets = &lock(&tap).packets;
                    packets.iter().rev().nth(next() % 8).cloned().unwrap_or(vec![0; 32])
                };
                for _ in 0..next() % 4 {
                    // Half of the changes go to the transport headers.
                    let (place, length) = (next(), copy.len());
                    copy[if place % 2 == 0 { place / 2 % 40 } else { place + next() } % length] ^=
                        next() as u8;
                }
                if step > 200 {
                    copy.resize(4 * (next() + 1), 0);
                }
                simulation.inject(&own.process, other.process.address(false), copy);
                sent += 1;
            }
        }
        simulation.run(Duration::from_micros(30));
        sides.iter_mut().for_each(Side::react);
    }

    let engines = sides.map(Side::destroy);
    simulation.run(Duration::from_secs(3600));
    assert!(simulation.is_idle(), "a timer outlives all objects");
    drop(simulation);
    assert!(engines.iter().all(|engine| engine.strong_count() == 0), "an engine leaks");
    sent
}

impl Side {
    fn new(simulation: &mut Simulation) -> Self {
        let host = simulation.add_host(1500);
        let process = simulation.spawn(host);
        let engine = &process.engine;
        let channel = Channel::new(engine).unwrap();
        let listeners = SPACES.map(|space| {
            let id = Id::new(engine, &channel, space, QpType::Rc).unwrap();
            id.bind(Address::Ip((Ipv4Addr::UNSPECIFIED, PORT).into())).unwrap();
            id.listen(4).map(|()| id).unwrap()
        });
        let endpoints = TYPES.map(|qp_type| {
            let endpoint =
                Endpoint::new(engine.open(&engine.devices()[0]).unwrap(), qp_type, false);
            let rights = Access::LOCAL_WRITE | Tuning::default().access;
            let [open, closed] = [rights, Access::LOCAL_WRITE]
                .map(|it| endpoint.register(vec![0; MEMORY as usize], it));
            // Any access is now a panic.
            closed.buffer.free();
            (endpoint, open, closed)
        });
        Self { process, channel, ids: listeners.into(), endpoints }
    }

    /// Calls may fail here and below, since the changed packets break connections.
    fn post(&self, other: &Self, choice: usize, size: usize) {
        let (endpoint, memory, _) = &self.endpoints[choice % 3];
        let (peer, open, closed) = &other.endpoints[choice % 3];
        let remote = if choice >= 250 { closed } else { open }.remote(0);
        let operation = match choice / 3 % 7 {
            0 => SendOperation::Send(Tag::None),
            1 => SendOperation::Send(Tag::Immediate(1)),
            2 => SendOperation::Write(remote, None),
            3 => SendOperation::Write(remote, Some(1)),
            4 => SendOperation::Read(remote),
            5 => SendOperation::FetchAdd(remote, 1),
            _ => SendOperation::CompareSwap { remote, compare: 0, swap: 1 },
        };
        if size % 8 != 7 {
            _ = peer.post_receive(0, &[open.whole()]);
        }
        let address = endpoint.address_handle(other.process.address(false));
        let target = match endpoint.qp.qp_type() {
            QpType::Ud => {
                Target::Datagram { address: &address, qp_number: peer.qp.number(), qkey: QKEY }
            }
            _ => Target::Peer,
        };
        let data = SendData::Registered(&[memory.part(0, size as u32 * 13)]);
        let flags = SendFlags::SIGNALED;
        _ = endpoint.qp.post_send(&SendRequest { id: 0, operation, flags, data, target });
        address.destroy().unwrap();
    }

    fn parameters(&self) -> Option<ConnectionParameters> {
        Some(ConnectionParameters { qp_number: 100 + self.ids.len() as u32, ..Default::default() })
    }

    fn connect(&mut self, other: &Self, space: PortSpace) {
        let id = Id::new(&self.process.engine, &self.channel, space, QpType::Rc).unwrap();
        id.resolve_address(None, Address::Ip((other.process.address(false), PORT).into())).unwrap();
        id.resolve_route(Duration::from_secs(1)).unwrap();
        id.connect(self.parameters(), &[]).unwrap();
        self.ids.push(id);
    }

    fn end_connection(&self, choice: usize) {
        let id = &self.ids[self.ids.len() - 1 - choice / 4 % self.ids.len()];
        _ = match choice % 4 {
            0 => id.destroy(),
            1 => id.reject(&[]),
            _ => id.disconnect(),
        };
    }

    fn react(&mut self) {
        while let Some(event) = self.channel.try_next().unwrap() {
            match event.kind {
                EventKind::ConnectRequest => {
                    self.ids.push(Arc::clone(&event.id));
                    _ = event.id.accept(self.parameters(), &[]);
                }
                EventKind::ConnectResponse => _ = event.id.establish(),
                _ => {}
            }
        }
        for (endpoint, ..) in &self.endpoints {
            endpoint.async_events();
            assert!(endpoint.poll().iter().all(|completion| completion.length <= MEMORY));
        }
    }

    fn destroy(self) -> std::sync::Weak<ferroce_engine::Engine<Sim>> {
        self.ids.iter().for_each(|id| id.destroy().unwrap());
        for (endpoint, open, closed) in self.endpoints {
            [open, closed].iter().for_each(Registered::release);
            endpoint.destroy();
        }
        Arc::downgrade(&self.process.engine)
    }
}
