//! The network between hosts, which carries real RoCEv2 packets and mistreats them.

use std::net::IpAddr;
use std::time::Duration;

use ferroce_engine::{Arrival, Flow, Inbox, Origin};
use ferroce_wire::icrc::PseudoHeader;
use ferroce_wire::{Header, Service, packet};

use crate::Buffer;
use crate::world::{Event, World, address};

const SOURCE_PORT: u16 = 49152;

/// Sees each packet that is sent but for those by which processes ask after each other, and says whether it may pass.
pub type Filter = Box<dyn FnMut(&Header, &[u8]) -> bool + Send>;

/// What the network does to packets. Each chance is a percentage.
#[derive(Clone, Copy, Debug)]
pub struct Weather {
    /// The time that every packet takes.
    pub latency: Duration,
    /// The most that a delayed or duplicated packet takes besides.
    pub jitter: Duration,
    /// It vanishes.
    pub loss: usize,
    /// It arrives twice.
    pub duplication: usize,
    /// It is delayed, and so overtaken.
    pub reordering: usize,
    /// One of its bits flips.
    pub corruption: usize,
    /// The receiving kernel gives it to any process that shares the UDP port.
    pub misdelivery: usize,
    /// Nothing passes but UDP to the standard port: no other port, no TCP and no ICMP.
    pub has_firewall: bool,
}

impl Default for Weather {
    fn default() -> Self {
        Self {
            latency: Duration::from_micros(20),
            jitter: Duration::from_micros(200),
            loss: 0,
            duplication: 0,
            reordering: 0,
            corruption: 0,
            misdelivery: 0,
            has_firewall: false,
        }
    }
}

#[derive(Clone)]
pub struct Datagram {
    flow: Flow,
    bytes: Vec<u8>,
}

impl Datagram {
    /// Puts the right ICRC on `bytes`.
    pub fn seal(flow: Flow, mut bytes: Vec<u8>) -> Self {
        pseudo_header(&flow, bytes.len()).seal(0, &mut bytes);
        Self { flow, bytes }
    }

    /// The packet, unless it is malformed or damaged.
    pub fn open(&self) -> WireInbox<'_> {
        let is_whole =
            |_: &_| pseudo_header(&self.flow, self.bytes.len()).check(0, &self.bytes).is_some();
        WireInbox { flow: &self.flow, packet: packet::parse(&self.bytes).ok().filter(is_whole) }
    }
}

fn pseudo_header(flow: &Flow, length: usize) -> PseudoHeader {
    let source = (flow.source, SOURCE_PORT).into();
    PseudoHeader::new(source, (flow.destination, packet::UDP_PORT).into(), length)
}

impl World {
    /// Sends a packet to `port`, or to the standard port.
    pub fn emit(
        &mut self,
        process: usize,
        flow: &Flow,
        port: Option<u16>,
        header: &Header,
        payload: &[u8],
    ) {
        let is_enquiry = header.service == Service::Ud && header.destination_qp & 0xfff == 0;
        self.enquiries += u64::from(is_enquiry);
        if self.processes[process].is_dead
            || !is_enquiry && self.filter.as_mut().is_some_and(|passes| !passes(header, payload))
            || self.weather.has_firewall && port.is_some()
        {
            return;
        }
        tracing::trace!("wire from {process} to {} at {port:?}: {header:?}", flow.destination);
        for to in self.recipients(process, flow.destination, port, header, payload) {
            let (mut flow, now) =
                (Flow { interface: self.host_of(to).interface, ..*flow }, self.now);
            let bytes = packet::emit(header, payload);
            let queue = self.host_of(to).bottleneck.as_mut();
            let passage = queue.map_or(Some(Default::default()), |it| it.enter(now, bytes.len()));
            let Some((delay, is_congested)) = passage else { continue };
            if is_congested && flow.traffic_class & Flow::ECN != 0 {
                flow = flow.with_ecn(Flow::ECN);
            }
            self.carry(to, delay, Datagram::seal(flow, bytes));
        }
    }

    /// The host that has `destination`, if packets of `process` get there.
    pub fn host_at(&self, process: usize, destination: IpAddr) -> Option<usize> {
        let host =
            (0..self.hosts.len()).find(|&host| destination == address(host, destination.is_ipv6()));
        host.filter(|&host| {
            self.is_reachable(host) && self.is_reachable(self.processes[process].host)
        })
    }

    fn is_reachable(&self, host: usize) -> bool {
        self.hosts[host].is_up && !self.hosts[host].is_cut_off
    }

    fn recipients(
        &mut self,
        sender: usize,
        destination: IpAddr,
        port: Option<u16>,
        header: &Header,
        payload: &[u8],
    ) -> Vec<usize> {
        let from = self.processes[sender].host;
        if destination.is_multicast() && self.is_reachable(from) {
            let hears = |&index: &usize| {
                let process = &self.processes[index];
                let is_member = process.groups.contains(&destination) && !process.is_dead;
                is_member && process.host != from && self.is_reachable(process.host)
            };
            return (0..self.processes.len()).filter(hears).collect();
        }
        let Some(host) = self.host_at(sender, destination) else { return Vec::new() };
        let taker = self.taker(host, port, header, payload);
        if taker.is_none() && !self.weather.has_firewall {
            self.refuse(host, destination, port, sender);
        }
        Vec::from_iter(taker)
    }

    fn carry(&mut self, to: usize, queueing: Duration, mut datagram: Datagram) {
        let Weather { latency, jitter, loss, duplication, reordering, corruption, .. } =
            self.weather;
        let latency = latency + queueing;
        if self.random.chance(loss) {
            return tracing::trace!("that one is lost");
        }
        if self.random.chance(duplication) {
            let delay = latency + self.random.up_to(jitter);
            self.schedule(delay, to, Event::Datagram(datagram.clone()));
        }
        if self.random.chance(corruption) {
            let bit = self.random.below(8 * datagram.bytes.len());
            datagram.bytes[bit / 8] ^= 1 << (bit % 8);
            tracing::trace!("that one has bit {bit} flipped");
        }
        let late = if self.random.chance(reordering) { jitter } else { Duration::ZERO };
        let delay = latency + self.random.up_to(late);
        self.schedule(delay, to, Event::Datagram(datagram));
    }
}

pub struct WireInbox<'a> {
    flow: &'a Flow,
    packet: Option<(Header, &'a [u8])>,
}

impl Inbox<Buffer> for WireInbox<'_> {
    type Payload<'b>
        = &'b [u8]
    where
        Self: 'b;

    fn peek(&mut self) -> Option<Arrival<'_, &[u8]>> {
        let (header, payload) = self.packet.as_ref()?;
        Some(Arrival {
            header,
            flow: Some(self.flow),
            burst_mtu: None,
            origin: Origin::Wire,
            payload,
        })
    }

    fn advance(&mut self) {
        self.packet = None;
    }

    fn bounce(&mut self, _: u32) {}
}
