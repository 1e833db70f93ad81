//! The network between hosts, which carries real RoCEv2 packets and mistreats them.

use std::time::Duration;

use ferroce_engine::{Arrival, Flow, Inbox, Origin};
use ferroce_wire::icrc::Envelope;
use ferroce_wire::{Header, packet};

use crate::Buffer;
use crate::world::{Event, World, address};

const SOURCE_PORT: u16 = 49152;

/// Sees each packet that is sent, and says whether it may pass.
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
        envelope(&flow, bytes.len()).seal(0, &mut bytes);
        Self { flow, bytes }
    }

    /// The packet, unless it is malformed or damaged.
    pub fn open(&self) -> WireInbox<'_> {
        let is_whole =
            |_: &_| envelope(&self.flow, self.bytes.len()).check(0, &self.bytes).is_some();
        WireInbox { flow: &self.flow, packet: packet::parse(&self.bytes).ok().filter(is_whole) }
    }
}

fn envelope(flow: &Flow, length: usize) -> Envelope {
    let source = (flow.source, SOURCE_PORT).into();
    Envelope::new(source, (flow.destination, packet::UDP_PORT).into(), length)
}

impl World {
    pub fn emit(&mut self, process: usize, flow: &Flow, header: &Header, payload: &[u8]) {
        let from = self.processes[process].host;
        if self.processes[process].is_dead
            || self.filter.as_mut().is_some_and(|passes| !passes(header, payload))
            || !self.is_reachable(from)
        {
            return;
        }
        tracing::trace!("wire from {process} to {}: {header:?}", flow.destination);
        for to in self.recipients(from, flow, header) {
            let flow = Flow { interface: self.host_of(to).interface, ..*flow };
            self.carry(to, Datagram::seal(flow, packet::emit(header, payload)));
        }
    }

    fn is_reachable(&self, host: usize) -> bool {
        self.hosts[host].is_up && !self.hosts[host].is_cut_off
    }

    fn recipients(&mut self, from: usize, flow: &Flow, header: &Header) -> Vec<usize> {
        let destination = flow.destination;
        let mut open: Vec<usize> = (0..self.processes.len()).collect();
        open.retain(|&index| {
            let process = &self.processes[index];
            let addressed = destination == address(process.host, destination.is_ipv6())
                || process.host != from && process.groups.contains(&destination);
            addressed && process.has_wire && !process.is_dead && self.is_reachable(process.host)
        });
        if destination.is_multicast() || open.is_empty() {
            return open;
        }
        let block = (header.destination_qp >> 12) as u16;
        let owner = open.iter().find(|&&index| self.processes[index].blocks.contains(&block));
        let steered = owner.copied().filter(|_| !self.random.chance(self.weather.misdelivery));
        vec![steered.unwrap_or_else(|| self.random.pick(&open))]
    }

    fn carry(&mut self, to: usize, mut datagram: Datagram) {
        let Weather { latency, jitter, loss, duplication, reordering, corruption, .. } =
            self.weather;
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
