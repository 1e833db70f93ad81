//! Connections whose peer on another host dies, and those whose peer only seems to.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use ferroce_engine::cm::{Channel, Id};
use ferroce_sim::{Process, Sim, Simulation, Weather};
use ferroce_types::QpType;
use ferroce_types::cm::{Address, ConnectionParameters, EventKind, PortSpace};
use ferroce_wire::mad::{CmMad, Message, Request};
use ferroce_wire::{Header, MANAGEMENT_QKEY, MANAGEMENT_QP, Service, packet};

use crate::pair::{MOMENT, Way, two_processes};

const SECOND: Duration = Duration::from_secs(1);

/// A client and a server. No queue pair stands behind their ids, so none can be what answers.
struct Connected {
    simulation: Simulation,
    processes: [Process; 2],
    channels: [Arc<Channel<Sim>>; 2],
    packets: Arc<AtomicUsize>,
}

fn parameters(qp_number: u32) -> Option<ConnectionParameters> {
    Some(ConnectionParameters { qp_number, ..ConnectionParameters::default() })
}

impl Connected {
    fn new(connections: u32) -> Self {
        let (mut simulation, processes) = two_processes(Way::Wire);
        let packets = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&packets);
        simulation.set_filter(move |_, _| counter.fetch_add(1, Relaxed) < usize::MAX);
        let channels = processes.each_ref().map(|process| Channel::new(&process.engine).unwrap());
        let mut this = Self { simulation, processes, channels, packets };
        let listener = this.id(1);
        listener.bind(Address::Ip((Ipv4Addr::UNSPECIFIED, 7471).into())).unwrap();
        listener.listen(1).unwrap();
        for number in 100..100 + connections {
            let (id, server) = (this.id(0), (this.processes[1].address(false), 7471));
            id.resolve_address(None, Address::Ip(server.into())).unwrap();
            id.resolve_route(SECOND).unwrap();
            id.connect(parameters(number), &[]).unwrap();
            this.accept(number);
            id.establish().unwrap();
        }
        this.simulation.run(MOMENT);
        assert_eq!(this.events(0).len(), 3 * connections as usize);
        this.events(1);
        this.packets.store(0, Relaxed);
        this
    }

    fn id(&self, side: usize) -> Arc<Id<Sim>> {
        let engine = &self.processes[side].engine;
        Id::new(engine, &self.channels[side], PortSpace::Tcp, QpType::Rc).unwrap()
    }

    fn accept(&mut self, qp_number: u32) {
        self.simulation.run(MOMENT / 100);
        let mut events = std::iter::from_fn(|| self.channels[1].try_next().unwrap());
        let request = events.find(|event| event.kind == EventKind::ConnectRequest).unwrap();
        request.id.accept(parameters(qp_number), &[]).unwrap();
        self.simulation.run(MOMENT / 100);
    }

    fn events(&self, side: usize) -> Vec<EventKind> {
        std::iter::from_fn(|| self.channels[side].try_next().unwrap()).map(|it| it.kind).collect()
    }
}

#[test]
fn a_killed_peer_is_found_out_within_five_seconds() {
    for (victim, age) in
        [0, 1].into_iter().flat_map(|side| [0, 999, 1001, 60_000].map(|age| (side, age)))
    {
        let mut pair = Connected::new(3);
        pair.simulation.run(Duration::from_millis(age));
        pair.simulation.kill(victim);
        // Another process of that host must not answer for it.
        let successor = pair.simulation.spawn(pair.processes[victim].host);
        ferroce_engine::Platform::open_wire(successor.engine.platform()).unwrap();
        pair.simulation.run(SECOND * 9 / 2);
        assert_eq!(pair.events(1 - victim), [EventKind::Disconnected; 3]);
        pair.simulation.run(10 * SECOND);
        assert!(pair.simulation.is_idle());
    }
}

#[test]
fn ten_thousand_idle_connections_cost_what_one_does() {
    let mut pair = Connected::new(10_000);
    pair.simulation.run(100 * SECOND);
    // A question and an answer each second, from one side or from both at once.
    assert!((190..=410).contains(&pair.packets.load(Relaxed)), "{:?}", pair.packets);
}

#[test]
fn heavy_loss_and_short_outages_end_no_connection() {
    let mut pair = Connected::new(1);
    pair.simulation.set_cut_off(0, true);
    pair.simulation.run(3 * SECOND);
    pair.simulation.set_cut_off(0, false);
    pair.simulation.run(SECOND);
    // Both stand still, as when a machine is suspended.
    for is_stopped in [true, false] {
        (0..2).for_each(|process| pair.simulation.set_stopped(process, is_stopped));
        pair.simulation.run(60 * SECOND);
    }
    pair.simulation.set_weather(Weather { loss: 30, ..Weather::default() });
    pair.simulation.run(3600 * SECOND);
    assert_eq!([pair.events(0), pair.events(1)], [[]; 2]);
}

#[test]
fn a_peer_that_was_given_up_disconnects_too_when_it_returns() {
    let mut pair = Connected::new(1);
    for (is_stopped, side) in [(true, 0), (false, 1)] {
        pair.simulation.set_stopped(1, is_stopped);
        pair.simulation.run(5 * SECOND);
        assert_eq!(pair.events(side), [EventKind::Disconnected]);
    }
}

#[test]
fn a_peer_that_is_not_ferroce_is_neither_probed_nor_given_up() {
    let mut pair = Connected::new(0);
    let [client, server] = pair.processes.clone();
    let (source, destination) = (client.address(false), server.address(false));
    let send = |pair: &mut Connected, message: Message| {
        let header = Header {
            service: Service::Ud,
            first: true,
            last: true,
            pkey: 0xffff,
            destination_qp: MANAGEMENT_QP,
            source_qp: MANAGEMENT_QP,
            qkey: MANAGEMENT_QKEY,
            ..Header::default()
        };
        let mad = CmMad { transaction: 1, modifier: 0, message };
        pair.simulation.inject(&server, source, packet::emit(&header, &mad.emit()));
    };
    let mut request = Request { local_id: 5, service_id: 0x0106_0000 + 7471, ..Request::default() };
    (request.pkey, request.mtu, request.qp_number, request.max_retries) = (0xffff, 3, 9, 15);
    (request.local_response_timeout, request.private_data[1]) = (20, 0x40);
    (request.primary.local_gid, request.primary.remote_gid) = (source.into(), destination.into());
    request.private_data[16..20].copy_from_slice(&[192, 0, 2, 1]);
    request.private_data[32..36].copy_from_slice(&[192, 0, 2, 2]);
    send(&mut pair, request.into());
    pair.simulation.run(MOMENT);
    let request = pair.channels[1].try_next().unwrap().unwrap();
    request.id.accept(parameters(10), &[]).unwrap();
    request.id.notify(ferroce_types::AsyncEventKind::CommunicationEstablished).unwrap();
    pair.simulation.run(3600 * SECOND);
    assert_eq!(pair.events(1), [EventKind::Established]);
    assert_eq!(pair.packets.load(Relaxed), 1, "only the REP was sent");
}
