//! Runs the agenda, and does to hosts and processes what life does.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferroce_engine::{Dispatch, Engine, Flow, Signal};
use ferroce_link::{AnyLink, Attendant};
use ferroce_types::Instant;
use ferroce_wire::Header;

use crate::bottleneck::Queue;
use crate::segment::Mapping;
use crate::wire::Datagram;
use crate::world::{self, Event, Host, LOOPBACK, ProcessState, Shared, World};
use crate::{Bottleneck, Counts, RingShape, Sim, Weather, lock};

/// What a socket holds for a process that does not read.
const SOCKET_PACKETS: usize = 184;
/// More events than this at one stretch mean that the engines feed each other without end.
const MOST_EVENTS: u64 = 5_000_000;

/// Hosts on one network, and their processes.
pub struct Simulation {
    world: Shared,
    running: Vec<Option<Running>>,
    events: u64,
}

struct Running {
    engine: Arc<Engine<Sim>>,
    attendant: Attendant<Sim>,
    /// How often its progress thread has waited.
    waits: u64,
    wire_dispatch: Dispatch<Sim>,
}

/// A process of a simulation.
#[derive(Clone)]
pub struct Process {
    /// Its place among all that were ever started.
    pub index: usize,
    /// The place of its host.
    pub host: usize,
    /// Its engine.
    pub engine: Arc<Engine<Sim>>,
}

impl Process {
    /// An address of its host's Ethernet interface.
    pub fn address(&self, ipv6: bool) -> IpAddr {
        world::address(self.host, ipv6)
    }
}

impl Simulation {
    /// A world with no hosts and fair weather.
    pub fn new(seed: u64) -> Self {
        Self { world: Arc::new(Mutex::new(World::new(seed))), running: Vec::new(), events: 0 }
    }

    /// The virtual time.
    pub fn now(&self) -> Instant {
        lock(&self.world).now
    }

    /// How many things have happened.
    pub fn events(&self) -> u64 {
        self.events
    }

    /// Changes what the network does to packets.
    pub fn set_weather(&mut self, weather: Weather) {
        lock(&self.world).weather = weather;
    }

    /// Changes the sizes of the local link.
    pub fn set_ring_shape(&mut self, shape: RingShape) {
        lock(&self.world).ring_shape = shape;
    }

    /// Says whether processes may read each other's memory, so that payloads can be lent.
    pub fn set_may_pull(&mut self, may_pull: bool) {
        lock(&self.world).may_pull = may_pull;
    }

    /// Says whether a process that has claimed the right to wake another then fails to.
    pub fn set_loses_tokens(&mut self, loses_tokens: bool) {
        lock(&self.world).loses_tokens = loses_tokens;
    }

    /// Says whether new queue pairs use header prediction.
    pub fn set_predicts(&mut self, predicts: bool) {
        lock(&self.world).predicts = predicts;
    }

    /// What the local links have done.
    pub fn counts(&self) -> Counts {
        lock(&self.world).counts
    }

    /// The memory of each link that a process has.
    pub(crate) fn mappings(&self, process: usize) -> Vec<Mapping> {
        let world = lock(&self.world);
        world
            .ends
            .iter()
            .filter(|end| end.process == process)
            .map(|end| end.mapping.clone())
            .collect()
    }

    /// Shows each packet between hosts to `passes`, and drops it if that says no.
    pub fn set_filter(&mut self, passes: impl FnMut(&Header, &[u8]) -> bool + Send + 'static) {
        lock(&self.world).filter = Some(Box::new(passes));
    }

    /// Adds a host with one Ethernet interface, and returns its place.
    pub fn add_host(&mut self, interface_mtu: u32) -> usize {
        let hosts = &mut lock(&self.world).hosts;
        hosts.push(Host { interface: LOOPBACK + 1, interface_mtu, is_up: true, ..Host::default() });
        hosts.len() - 1
    }

    /// Puts a slow link in front of a host.
    pub fn set_bottleneck(&mut self, host: usize, link: Bottleneck) {
        lock(&self.world).hosts[host].bottleneck = Some(Queue::new(link));
    }

    /// How many packets the slow link in front of a host has dropped.
    pub fn overflows(&self, host: usize) -> u64 {
        lock(&self.world).hosts[host].bottleneck.as_ref().map_or(0, |queue| queue.dropped)
    }

    /// How many packets processes have sent to ask after each other, and to answer.
    pub fn enquiries(&self) -> u64 {
        lock(&self.world).enquiries
    }

    /// Cuts a host off from the others, unknown to it, or joins it again.
    pub fn set_cut_off(&mut self, host: usize, is_cut_off: bool) {
        lock(&self.world).hosts[host].is_cut_off = is_cut_off;
    }

    /// Removes a host's Ethernet interface, or adds a new one.
    pub fn set_up(&mut self, host: usize, is_up: bool) {
        let mut world = lock(&self.world);
        let state = &mut world.hosts[host];
        state.interface += u32::from(is_up && !state.is_up);
        state.is_up = is_up;
        let interfaces = world.interfaces(host);
        let hosts: Vec<_> = world.processes.iter().map(|process| process.host).collect();
        drop(world);
        for (running, _) in self.running.iter().zip(hosts).filter(|(_, own)| *own == host) {
            running.iter().for_each(|running| running.engine.set_interfaces(interfaces.clone()));
        }
    }

    /// The names that a host's processes hold.
    pub fn names(&self, host: usize) -> Vec<String> {
        lock(&self.world).hosts[host].names.keys().cloned().collect()
    }

    /// Starts a process.
    pub fn spawn(&mut self, host: usize) -> Process {
        self.spawn_as(host, 0)
    }

    /// Starts a process of `user`.
    pub fn spawn_as(&mut self, host: usize, user: u32) -> Process {
        let index = self.running.len();
        lock(&self.world).processes.push(ProcessState { host, user, ..ProcessState::default() });
        let engine = Arc::new(Engine::new(Sim::new(&self.world, index)));
        let interfaces = lock(&self.world).interfaces(host);
        engine.set_interfaces(interfaces);
        let (attendant, waits, wire_dispatch) = Default::default();
        self.running.push(Some(Running {
            engine: Arc::clone(&engine),
            attendant,
            waits,
            wire_dispatch,
        }));
        Process { index, host, engine }
    }

    /// Ends a process without a word. Its objects can still be destroyed, to no outward effect.
    pub fn kill(&mut self, process: usize) {
        let mut world = lock(&self.world);
        world.processes[process].is_dead = true;
        world.close_sockets(process);
        world.host_of(process).names.retain(|_, holder| holder.process != process);
        let mut peers = Vec::new();
        for end in 0..world.ends.len() {
            if world.ends[end].process == process {
                world.sever(end);
                world.ends[end].mapping.unmap();
                peers.extend(world.ends[end].peer.take());
            }
        }
        drop(world);
        peers.iter().for_each(|peer| peer.mark_dead());
        self.running[process] = None;
    }

    /// Stops a process, as a debugger does, or lets it go on.
    pub fn set_stopped(&mut self, process: usize, is_stopped: bool) {
        let mut world = lock(&self.world);
        world.processes[process].is_stopped = is_stopped;
        for event in std::mem::take(&mut world.processes[process].postponed) {
            world.schedule(Duration::ZERO, process, event);
        }
    }

    /// Gives a process a UDP payload from `source`, after putting the right ICRC on it.
    pub fn inject(&mut self, process: &Process, source: IpAddr, bytes: Vec<u8>) {
        let mut world = lock(&self.world);
        let flow = Flow {
            source,
            destination: process.address(source.is_ipv6()),
            interface: world.hosts[process.host].interface,
            flow_label: 0,
            hop_limit: 64,
            traffic_class: 0,
        };
        world.schedule(Duration::ZERO, process.index, Event::Datagram(Datagram::seal(flow, bytes)));
    }

    /// Whether nothing will ever happen again, unless a program makes a call.
    pub fn is_idle(&self) -> bool {
        lock(&self.world).agenda.is_empty()
    }

    /// Lets `duration` pass.
    pub fn run(&mut self, duration: Duration) {
        let deadline = self.now() + duration;
        while self.step(deadline).is_some() {}
    }

    /// Makes the next thing happen, and returns the process that it happened to. If nothing is due
    /// by `deadline`, the clock moves there.
    pub fn step(&mut self, deadline: Instant) -> Option<usize> {
        let mut world = lock(&self.world);
        let Some(entry) = world.agenda.first_entry().filter(|entry| entry.key().0 <= deadline)
        else {
            world.now = world.now.max(deadline);
            return None;
        };
        let ((time, _), (process, event)) = entry.remove_entry();
        world.now = time;
        self.events += 1;
        assert!(self.events < MOST_EVENTS, "the engines never come to rest");
        let state = &mut world.processes[process];
        if !state.is_stopped {
            drop(world);
            self.handle(process, event);
        } else if state.postponed.len() < SOCKET_PACKETS || !matches!(event, Event::Datagram(_)) {
            state.postponed.push(event);
        }
        Some(process)
    }

    fn handle(&mut self, process: usize, event: Event) {
        let Some(Running { engine, attendant, waits, wire_dispatch }) = &mut self.running[process]
        else {
            return;
        };
        let peer_at = |end: usize| lock(&self.world).ends[end].peer.clone();
        match event {
            Event::Doorbell(end) => {
                lock(&self.world).counts.doorbells += 1;
                peer_at(end).inspect(|peer| attendant.handle_doorbell(engine.platform(), peer));
            }
            Event::Bell(end, ticket, bell) => {
                peer_at(end).inspect(|peer| AnyLink::take_bell(engine, peer, ticket, bell));
            }
            Event::HangUp(end) => {
                let peer = lock(&self.world).ends[end].peer.take();
                attendant.handle_hang_ups(engine, peer.as_slice());
            }
            Event::Timeout(wait) if wait != *waits => return,
            Event::Kick | Event::Timeout(_) => {}
            Event::Token(flag) => return flag.raise(),
            Event::Datagram(datagram) => {
                engine.receive(wire_dispatch, &mut datagram.open());
                return engine.serve_turns();
            }
            Event::Closed(address, port) => return engine.handle_closed_port(address, port),
            Event::Knock(address, port, is_open) => {
                return engine.handle_knock(address, port, is_open);
            }
            Event::Alarm(deadline) => {
                let due = lock(&self.world).processes[process].alarm.take_if(|at| *at == deadline);
                return due.into_iter().for_each(|_| engine.handle_timers());
            }
        }
        *waits += 1;
        if let Some(timeout) = attendant.attend(engine) {
            lock(&self.world).schedule(timeout, process, Event::Timeout(*waits));
        }
    }
}
