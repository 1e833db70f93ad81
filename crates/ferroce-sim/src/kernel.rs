//! What a host's kernel does with packets: its UDP ports, its refusals, and knocks.

use std::net::IpAddr;
use std::time::Duration;

use ferroce_cm::Recipient;
use ferroce_engine::{Flow, Standing, port_of_block, port_of_service};
use ferroce_types::Instant;
use ferroce_wire::{Header, MANAGEMENT_QP};

use crate::world::{Event, World};

/// Linux's ration of ICMP errors: a burst of six, and then one a second.
const REFUSAL_INTERVAL: Duration = Duration::from_secs(1);
const REFUSAL_BURST: u32 = 6;

/// The sockets of a host.
#[derive(Default)]
pub struct Kernel {
    /// The processes that share the standard port. When one goes, the last takes its place.
    members: Vec<usize>,
    /// When the ration of refusals would be whole again.
    rationed_until: Instant,
}

/// The sockets of a process.
#[derive(Default)]
pub struct Sockets {
    pub standing: Option<Standing>,
    pub blocks: Vec<u16>,
    pub services: Vec<u16>,
    /// The place among the members that its packets are steered to.
    place: usize,
}

impl Sockets {
    fn wants(&self, port: u16) -> bool {
        self.standing.is_some()
            && (self.blocks.iter().any(|&block| port_of_block(block) == port)
                || self.services.iter().any(|&service| port_of_service(service) == port))
    }
}

impl World {
    /// Opens a process's sockets, with the standard port unless another user has that.
    pub fn open_wire(&mut self, process: usize) -> Standing {
        let state = &self.processes[process];
        let members = &self.hosts[state.host].kernel.members;
        if let Some(standing) = state.sockets.standing.filter(|it| it.has_standard_port) {
            return standing;
        }
        let is_free = members.iter().all(|&member| self.processes[member].user == state.user);
        let has_standard_port = is_free && !state.is_dead;
        let standing =
            Standing { has_standard_port, is_first: members.is_empty(), has_witness: true };
        if has_standard_port {
            self.host_of(process).kernel.members.push(process);
            self.find_place(process);
        }
        *self.processes[process].sockets.standing.insert(standing)
    }

    pub fn close_sockets(&mut self, process: usize) {
        self.processes[process].sockets = Sockets::default();
        let members = &mut self.host_of(process).kernel.members;
        if let Some(place) = members.iter().position(|&member| member == process) {
            members.swap_remove(place);
        }
    }

    /// Steers a process's packets to where it is now.
    pub fn find_place(&mut self, process: usize) {
        let place = self.host_of(process).kernel.members.iter().position(|&it| it == process);
        self.processes[process].sockets.place = place.unwrap_or(0);
    }

    /// The process of `host` that gets a packet to `port`, or to the standard port.
    pub fn taker(
        &mut self,
        host: usize,
        port: Option<u16>,
        header: &Header,
        payload: &[u8],
    ) -> Option<usize> {
        if let Some(port) = port {
            return self.owner(host, port);
        }
        let own_port = match ferroce_cm::recipient(payload) {
            Ok((recipient, _)) if header.destination_qp == MANAGEMENT_QP => match recipient {
                Recipient::Service { port, .. } => port_of_service(port),
                Recipient::Communication(id) => port_of_block((id >> 20) as u16),
                _ => 0,
            },
            _ => port_of_block((header.destination_qp >> 12) as u16),
        };
        let members = self.hosts[host].kernel.members.clone();
        if !members.is_empty() && self.random.chance(self.weather.misdelivery) {
            return Some(self.random.pick(&members));
        }
        let Some(owner) = self.owner(host, own_port).filter(|owner| members.contains(owner)) else {
            return members.first().copied();
        };
        // For a place that does not exist, a hash chooses. A taker that runs tells the owner.
        let place = self.processes[owner].sockets.place;
        let taker = *members.get(place).unwrap_or(&members[0]);
        if !self.processes[taker].is_stopped {
            self.find_place(owner);
        }
        Some(taker)
    }

    /// Tells `sender` that nothing at `address` has `port`, if the ration of `host` allows.
    pub fn refuse(&mut self, host: usize, address: IpAddr, port: Option<u16>, sender: usize) {
        let until = &mut self.hosts[host].kernel.rationed_until;
        if *until - self.now < REFUSAL_INTERVAL * REFUSAL_BURST {
            *until = self.now.max(*until) + REFUSAL_INTERVAL;
            self.schedule(2 * self.weather.latency, sender, Event::Closed(address, port));
        }
    }

    pub fn knock(&mut self, process: usize, flow: &Flow, port: u16) {
        self.find_place(process);
        if let Some(host) =
            self.host_at(process, flow.destination).filter(|_| !self.weather.has_firewall)
        {
            let event = Event::Knock(flow.destination, port, self.owner(host, port).is_some());
            self.schedule(2 * self.weather.latency, process, event);
        }
    }

    fn owner(&self, host: usize, port: u16) -> Option<usize> {
        self.processes
            .iter()
            .position(|it| it.host == host && !it.is_dead && it.sockets.wants(port))
    }
}
