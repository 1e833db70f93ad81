//! All that lies outside the engines: the clock, the agenda, hosts and their directories.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferroce_link::Ticket;
use ferroce_types::{Instant, Interface};

use crate::bottleneck::Queue;
use crate::kernel::{Kernel, Sockets};
use crate::local::{Bell, LinkEnd};
use crate::platform::Flag;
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
    pub ends: Vec<LinkEnd>,
    /// The end that one process sends on to another.
    pub first_links: BTreeMap<(usize, usize), usize>,
    /// Whether processes may read each other's memory.
    pub may_pull: bool,
    /// Whether a process that should wake another directly is stopped just before.
    pub loses_tokens: bool,
    pub predicts: bool,
    pub counts: Counts,
    pub ring_shape: RingShape,
    pub weather: Weather,
    pub filter: Option<Filter>,
    pub enquiries: u64,
}

pub enum Event {
    Alarm(Instant),
    Datagram(Datagram),
    /// An ICMP error: nothing at this address has this port.
    Closed(IpAddr, Option<u16>),
    /// The outcome of a knock.
    Knock(IpAddr, u16, bool),
    /// The socket at this end of a link has something to read.
    Doorbell(usize),
    Bell(usize, Ticket, Bell),
    HangUp(usize),
    /// Another process raises a descriptor.
    Token(Flag),
    Kick,
    /// The progress thread's wait with this number has timed out.
    Timeout(u64),
}

/// How often the local link has taken some of its ways.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// Loans pulled whole.
    pub pulls: u64,
    /// Programs woken by a peer.
    pub direct_wake_ups: u64,
    /// Progress threads woken by a peer.
    pub doorbells: u64,
}

#[derive(Default)]
pub struct Host {
    /// The index of its Ethernet interface, which changes each time that comes back.
    pub interface: u32,
    pub interface_mtu: u32,
    pub is_up: bool,
    pub is_cut_off: bool,
    pub kernel: Kernel,
    pub bottleneck: Option<Queue>,
    pub names: BTreeMap<String, Holder>,
}

pub struct Holder {
    pub process: usize,
    pub was_sought: bool,
}

#[derive(Default)]
pub struct ProcessState {
    /// The ports that it occupies, with their spaces.
    pub ports: std::collections::BTreeSet<(u16, u16)>,
    pub host: usize,
    pub is_dead: bool,
    pub is_stopped: bool,
    /// What happened while it was stopped.
    pub postponed: Vec<Event>,
    pub alarm: Option<Instant>,
    pub user: u32,
    pub sockets: Sockets,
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
            ends: Vec::new(),
            first_links: BTreeMap::new(),
            may_pull: true,
            loses_tokens: false,
            predicts: true,
            counts: Counts::default(),
            ring_shape: RingShape::default(),
            weather: Weather::default(),
            filter: None,
            enquiries: 0,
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
