//! Turns received datagrams into checked packets.

use std::net::SocketAddr;

use ferroce_engine::{Arrival, Inbox, Origin};
use ferroce_transport::Memory;
use ferroce_wire::icrc::{PseudoHeader, Senders};
use ferroce_wire::{Header, packet};

use super::control::Facts;
use super::counters::Counters;
use super::payloads::Payloads;
use super::program::Beacon;
use super::system::{Ancillary, SLOT_SIZE};

/// The packets that one system call received. Each is checked when its turn comes.
pub struct WireInbox<'a> {
    counters: &'a Counters,
    senders: &'a mut Senders,
    port: u16,
    datagrams: std::iter::Zip<std::slice::Iter<'a, Ancillary>, std::slice::Chunks<'a, u8>>,
    datagram: Option<Datagram<'a>>,
    packet: Option<(Header, Payloads<'a>)>,
    received: u64,
    /// The steering beacons that were among them.
    pub(super) beacons: Vec<Beacon>,
}

/// The rest of a datagram, in which the kernel may have merged several packets of one flow.
struct Datagram<'a> {
    facts: Facts,
    rest: &'a [u8],
    pseudo_header: Option<PseudoHeader>,
    expected_id: u16,
}

impl<'a> WireInbox<'a> {
    pub(super) fn new(
        counters: &'a Counters,
        senders: &'a mut Senders,
        port: u16,
        ancillaries: &'a [Ancillary],
        buffer: &'a [u8],
    ) -> Self {
        let datagrams = ancillaries.iter().zip(buffer.chunks(SLOT_SIZE));
        Self {
            counters,
            senders,
            port,
            datagrams,
            datagram: None,
            packet: None,
            received: 0,
            beacons: vec![],
        }
    }

    /// Moves on to the next good packet, if there is one.
    fn find_packet(&mut self) -> Option<()> {
        while self.packet.is_none() {
            let Some(datagram) = self.datagram.as_mut().filter(|it| !it.rest.is_empty()) else {
                self.open_datagram()?;
                continue;
            };
            let bytes =
                datagram.rest.split_off(..datagram.facts.segment_size.min(datagram.rest.len()))?;
            let source = datagram.facts.flow.source;
            match packet::parse(bytes) {
                Ok(packet) if datagram.check(self.senders, self.port, &packet.0, bytes) => {
                    self.packet = Some((packet.0, Payloads::one(packet.1)))
                }
                Ok(_) => (self.counters.damaged)
                    .lose(1, format_args!("dropped a packet from {source}: its ICRC is wrong")),
                Err(cause) => match Beacon::parse(bytes) {
                    Some(beacon) => self.beacons.push(beacon),
                    None => (self.counters.malformed)
                        .lose(1, format_args!("dropped a packet from {source}: {cause}")),
                },
            }
        }
        self.received += 1;
        Some(())
    }

    fn open_datagram(&mut self) -> Option<()> {
        let (ancillary, slot) = self.datagrams.next()?;
        self.datagram = Facts::read(ancillary).map(|facts| Datagram {
            facts,
            rest: &slot[..ancillary.length.min(slot.len())],
            pseudo_header: None,
            expected_id: 0,
        });
        if self.datagram.is_none() {
            let cause = format_args!("dropped a datagram that was empty or had no addresses");
            self.counters.malformed.lose(1, cause);
        }
        Some(())
    }
}

impl<'a> Datagram<'a> {
    /// Adds the packets that continue `burst` with nothing but payload, and counts them.
    fn extend(&mut self, burst: &mut Header, payloads: &mut Payloads<'a>) -> u64 {
        let (start, size, mut count) = (self.rest, self.facts.segment_size, 0);
        let fits = |it: &PseudoHeader| {
            it.length() == size && size == payloads.length() as usize + Payloads::GAP
        };
        let (Some(pseudo_header), Some(mtu)) = (self.pseudo_header.filter(fits), payloads.as_mtu())
        else {
            return 0;
        };
        while let Some(bytes) = self.rest.get(..size).filter(|_| !burst.last) {
            let continues = |(next, payload): &(Header, &[u8])| {
                (next.destination_qp, next.service, next.operation, next.pkey)
                    == (burst.destination_qp, burst.service, burst.operation, burst.pkey)
                    && next.psn == burst.psn.after(count + 1)
                    && !next.first
                    && payload.len() == mtu.bytes() as usize
                    && pseudo_header.check(self.expected_id, bytes) == Some(self.expected_id)
            };
            let Some((next, _)) = packet::parse(bytes).ok().filter(continues) else { break };
            (burst.last, burst.solicited) = (next.last, next.solicited);
            burst.ack_request |= next.ack_request;
            (self.rest, self.expected_id) = (&self.rest[size..], self.expected_id.wrapping_add(1));
            count += 1;
        }
        payloads.follow_with(&start[..count as usize * size]);
        count.into()
    }

    /// Whether the ICRC of the next packet is right.
    #[inline]
    fn check(&mut self, senders: &mut Senders, port: u16, header: &Header, bytes: &[u8]) -> bool {
        let source = SocketAddr::new(self.facts.flow.source, self.facts.source_port);
        let is_first = self.pseudo_header.is_none();
        let known =
            self.pseudo_header.filter(|pseudo_header| pseudo_header.length() == bytes.len());
        let pseudo_header = self.pseudo_header.insert(known.unwrap_or_else(|| {
            PseudoHeader::new(
                source,
                SocketAddr::new(self.facts.flow.destination, port),
                bytes.len(),
            )
        }));
        let expected = self.expected_id;
        let id = pseudo_header.check(expected, bytes);
        let id = id.filter(|&id| id == expected && !is_first || senders.admit(source, header, id));
        self.expected_id = id.unwrap_or(expected).wrapping_add(1);
        id.is_some()
    }
}

impl<M: Memory> Inbox<M> for WireInbox<'_> {
    type Payload<'a>
        = Payloads<'a>
    where
        Self: 'a;

    #[inline]
    fn peek(&mut self) -> Option<Arrival<'_, Payloads<'_>>> {
        if self.packet.is_none() {
            self.find_packet()?;
        }
        let (header, payload) = self.packet.as_ref()?;
        let flow = self.datagram.as_ref().map(|datagram| &datagram.facts.flow);
        let (payload, burst_mtu) = (*payload, payload.mtu());
        Some(Arrival { header, flow, burst_mtu, origin: Origin::Wire, payload })
    }

    #[inline]
    fn destination(&mut self) -> Option<u32> {
        if self.packet.is_none() {
            self.find_packet()?;
        }
        self.packet.as_ref().map(|(header, _)| header.destination_qp)
    }

    #[inline]
    fn merge(&mut self) {
        if let (Some((burst, payloads)), Some(datagram)) = (&mut self.packet, &mut self.datagram)
            && !burst.last
        {
            self.received += datagram.extend(burst, payloads);
        }
    }

    #[inline]
    fn advance(&mut self) {
        self.packet = None;
    }

    /// Another host learns of a missing queue pair only by timing out.
    fn bounce(&mut self, _: u32) {}
}

impl Drop for WireInbox<'_> {
    fn drop(&mut self) {
        self.counters.received.add(self.received);
    }
}
