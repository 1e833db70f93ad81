//! All that lies outside the engines: the clock, the agenda, hosts and their directories.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferroce_types::{Instant, Interface};

use crate::local::Ring;
use crate::wire::{Datagram, Filter};
use crate::{Random, RingShape, Weather};

pub const LOOPBACK: u32 = 1;

pub type Shared = Arc<Mutex<World>>;

/// Hosts and processes are known by their indexes here.
pub struct World {
    pub now: Instant,
    pub random: Random,
    /// What is to happen to which process, by time and then by order of scheduling.
    pub agenda: BTreeMap<(Instant, u64), (usize, Event)>,
    scheduled: u64,
    pub hosts: Vec<Host>,
    pub processes: Vec<ProcessState>,
    /// The rings, by sender and receiver.
    pub rings: BTreeMap<(usize, usize), Ring>,
    pub ring_shape: RingShape,
    pub weather: Weather,
    pub filter: Option<Filter>,
}

pub enum Event {
    Alarm(Instant),
    Datagram(Datagram),
    /// The ring from this process has records.
    Records(usize),
    /// The ring to this process has room.
    Room(usize),
    /// This process has ended.
    HangUp(usize),
}

pub struct Host {
    /// The index of its Ethernet interface, which changes each time that comes back.
    pub interface: u32,
    pub interface_mtu: u32,
    pub is_up: bool,
    pub is_cut_off: bool,
    pub names: BTreeMap<String, Holder>,
}

pub struct Holder {
    pub process: usize,
    pub was_sought: bool,
}

#[derive(Default)]
pub struct ProcessState {
    pub host: usize,
    pub is_dead: bool,
    pub is_stopped: bool,
    /// What happened while it was stopped.
    pub postponed: Vec<Event>,
    pub alarm: Option<Instant>,
    pub has_wire: bool,
    pub blocks: Vec<u16>,
    pub groups: Vec<IpAddr>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        Self {
            now: Instant(1_000_000_000),
            random: Random(seed),
            agenda: BTreeMap::new(),
            scheduled: 0,
            hosts: Vec::new(),
            processes: Vec::new(),
            rings: BTreeMap::new(),
            ring_shape: RingShape::default(),
            weather: Weather::default(),
            filter: None,
        }
    }

    pub fn schedule(&mut self, delay: Duration, process: usize, event: Event) {
        self.scheduled += 1;
        self.agenda.insert((self.now + delay, self.scheduled), (process, event));
    }

    pub fn host_of(&mut self, process: usize) -> &mut Host {
        &mut self.hosts[self.processes[process].host]
    }

    pub fn interfaces(&self, host: usize) -> Vec<Interface> {
        let Host { interface, interface_mtu, is_up, .. } = self.hosts[host];
        let loopback = Interface {
            index: LOOPBACK,
            name: "lo".into(),
            mtu: 65536,
            running: true,
            loopback: true,
            role: ferroce_types::InterfaceRole::Anchor,
            addresses: vec![(Ipv4Addr::LOCALHOST.into(), 8), (Ipv6Addr::LOCALHOST.into(), 128)],
            ..Interface::default()
        };
        let ethernet = Interface {
            index: interface,
            name: "eth0".into(),
            hardware_address: [2, 0, 0, 0, 0, host as u8 + 1],
            mtu: interface_mtu,
            running: true,
            default_route: true,
            addresses: vec![(address(host, false), 24), (address(host, true), 64)],
            ..Interface::default()
        };
        [loopback].into_iter().chain(is_up.then_some(ethernet)).collect()
    }
}

pub fn address(host: usize, ipv6: bool) -> IpAddr {
    if ipv6 {
        Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host as u16 + 1).into()
    } else {
        Ipv4Addr::new(192, 0, 2, host as u8 + 1).into()
    }
}
