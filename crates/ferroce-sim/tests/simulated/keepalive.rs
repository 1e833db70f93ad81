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
        Self::under(Weather::default(), connections)
    }

    fn under(weather: Weather, connections: u32) -> Self {
        let (mut simulation, processes) = two_processes(Way::Wire);
        simulation.set_weather(weather);
        let packets = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&packets);
        simulation.set_filter(move |_, _| counter.fetch_add(1, Relaxed) < usize::MAX);
        let channels = processes.each_ref().map(|process| Channel::new(&process.engine).unwrap());
        let mut this = Self { simulation, processes, channels, packets };
        let listener = this.id(1);
        listener.bind(Address::Ip((Ipv4Addr::UNSPECIFIED, 7471).into())).unwrap();
        listener.listen(1).unwrap();
        for number in 100..100 + connections {
            let id = this.connect(number);
            this.simulation.run(if number == 100 { 5 * MOMENT } else { Duration::ZERO });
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

    fn connect(&self, qp_number: u32) -> Arc<Id<Sim>> {
        let (id, server) = (self.id(0), (self.processes[1].address(false), 7471));
        id.resolve_address(None, Address::Ip(server.into())).unwrap();
        id.resolve_route(SECOND).unwrap();
        id.connect(parameters(qp_number), &[]).unwrap();
        id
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
fn a_killed_peer_is_found_out_within_three_seconds() {
    for (victim, age) in
        [0, 1].into_iter().flat_map(|side| [0, 999, 1001, 60_000].map(|age| (side, age)))
    {
        // Behind a firewall, only another process of that host can tell.
        for (has_successor, has_firewall) in [(false, false), (true, false), (true, true)] {
            println!(
                "{victim} dies at {age} ms; successor {has_successor}, firewall {has_firewall}"
            );
            let mut pair = Connected::under(Weather { has_firewall, ..Weather::default() }, 3);
            pair.simulation.run(Duration::from_millis(age));
            pair.simulation.kill(victim);
            if has_successor {
                let successor = pair.simulation.spawn(pair.processes[victim].host);
                ferroce_engine::Platform::open_wire(successor.engine.platform()).unwrap();
            }
            pair.simulation.run(3 * SECOND);
            assert_eq!(pair.events(1 - victim), [EventKind::Disconnected; 3]);
            pair.simulation.run(10 * SECOND);
            assert!(pair.simulation.is_idle());
        }
    }
}

#[test]
fn all_clients_on_one_host_hear_of_a_death_though_icmp_is_rationed() {
    let mut pair = Connected::new(0);
    let mut channels = Vec::new();
    for number in 100..140 {
        pair.processes[0] = pair.simulation.spawn(pair.processes[0].host);
        pair.channels[0] = Channel::new(&pair.processes[0].engine).unwrap();
        let id = pair.connect(number);
        pair.accept(number);
        id.establish().unwrap();
        pair.events(0);
        channels.push(Arc::clone(&pair.channels[0]));
    }
    pair.simulation.kill(1);
    pair.simulation.run(3 * SECOND);
    for channel in channels {
        assert_eq!(channel.try_next().unwrap().map(|it| it.kind), Some(EventKind::Disconnected));
    }
}

#[test]
fn ten_thousand_idle_connections_cost_what_one_does() {
    let mut pair = Connected::new(10_000);
    let before = pair.simulation.enquiries();
    pair.simulation.run(100 * SECOND);
    // A question and an answer each second, from one side or from both at once.
    let packets = pair.simulation.enquiries() - before;
    assert!((190..=410).contains(&packets) && pair.packets.load(Relaxed) == 0, "{packets}");
}

#[test]
fn loss_outages_and_pauses_end_no_idle_connection() {
    for has_firewall in [false, true] {
        let mut pair = Connected::under(Weather { has_firewall, ..Weather::default() }, 1);
        for is_on in [true, false] {
            pair.simulation.set_cut_off(0, is_on);
            pair.simulation.run(600 * SECOND);
        }
        // Both stand still when a machine is suspended.
        for stopped in [&[0][..], &[1], &[0, 1]] {
            for is_on in [true, false] {
                stopped.iter().for_each(|&process| pair.simulation.set_stopped(process, is_on));
                pair.simulation.run(600 * SECOND);
            }
        }
        pair.simulation.set_weather(Weather { loss: 30, has_firewall, ..Weather::default() });
        pair.simulation.run(3600 * SECOND);
        assert_eq!([pair.events(0), pair.events(1)], [[]; 2]);
    }
}

#[test]
fn a_peer_that_is_killed_while_paused_or_cut_off_is_found_out() {
    let mut pair = Connected::new(1);
    pair.simulation.set_stopped(1, true);
    pair.simulation.run(100 * SECOND);
    pair.simulation.set_cut_off(1, true);
    pair.simulation.kill(1);
    pair.simulation.run(100 * SECOND);
    assert_eq!(pair.events(0), []);
    pair.simulation.set_cut_off(1, false);
    pair.simulation.run(4 * SECOND);
    assert_eq!(pair.events(0), [EventKind::Disconnected]);
}

#[test]
fn a_client_with_a_dead_ones_queue_pair_number_is_not_refused() {
    let mut pair = Connected::new(1);
    pair.simulation.kill(0);
    pair.processes[0] = pair.simulation.spawn(pair.processes[0].host);
    pair.channels[0] = Channel::new(&pair.processes[0].engine).unwrap();
    pair.connect(100);
    pair.simulation.run(MOMENT);
    assert_eq!(pair.events(1), [EventKind::ConnectRequest, EventKind::Disconnected]);
}

#[test]
fn a_host_with_no_rdma_program_refuses_at_once() {
    let mut pair = Connected::new(0);
    pair.simulation.kill(1);
    pair.connect(100);
    pair.simulation.run(MOMENT);
    assert_eq!(pair.events(0).last(), Some(&EventKind::Rejected));
}

#[test]
fn a_second_user_behind_a_firewall_is_told_which_ports_to_open() {
    let mut pair = Connected::under(Weather { has_firewall: true, ..Weather::default() }, 1);
    pair.processes[0] = pair.simulation.spawn_as(pair.processes[0].host, 1);
    pair.channels[0] = Channel::new(&pair.processes[0].engine).unwrap();
    pair.connect(200);
    pair.simulation.run(6 * SECOND);
    let events = std::iter::from_fn(|| pair.channels[0].try_next().unwrap());
    let last = events.last().unwrap();
    assert_eq!(last.kind, EventKind::Unreachable);
    assert!(last.cause.as_ref().unwrap().contains("61000 to 65535"), "{:?}", last.cause);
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
    assert_eq!(pair.simulation.enquiries(), 0);
}
