//! The queue pair that a datagram socket has for one of its source addresses.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};

use ferroce::cm::{EventChannel, Id, PathRecord, PortSpace};
use ferroce::verbs::{
    AddressHandle, AddressVector, Buffer, CompletionQueue, Destination, GidKind, GlobalRoute,
    LinkLayer, QpOptions, QpType, QueuePair, ROUTE_HEADER, SendRequest,
};
use ferroce_wire::grh::parse_route_header;

use super::udp::canonical;
use crate::protocol::datagram::{SLOT, emit_source, parse_source};
use crate::raw::{Result, Settings, failure};

const SEND: u64 = 0;
const RECEIVE: u64 = 1;

pub struct Lane {
    pub source: SocketAddr,
    pub completions: CompletionQueue,
    queue_pair: QueuePair,
    id: Id,
    header: Vec<u8>,
    free: Vec<Buffer>,
    send_slots: usize,
    is_roce: bool,
    /// Datagrams whose sender has yet to be checked.
    pub unchecked: Vec<Arrival>,
    arrived: VecDeque<Arrival>,
}

/// A datagram that came between queue pairs.
pub struct Arrival {
    /// What its header claims. On RoCE, the packet's own source address agrees.
    pub source: SocketAddr,
    /// The queue pair that sent it.
    pub qp_number: u32,
    buffer: Buffer,
}

/// How many datagrams fit in `bytes`, and in a queue of `requests`.
pub fn slots(bytes: u32, requests: u32) -> u32 {
    (bytes / SLOT as u32).min(requests)
}

impl Lane {
    pub fn new(channel: &EventChannel, source: SocketAddr, settings: Settings) -> Result<Self> {
        let id = channel.create_id(PortSpace::Udp)?;
        id.bind(without_port(source))?;
        let (context, settings) = (id.context()?, settings.rounded());
        let most = context.attributes().max_work_requests;
        let sends = slots(settings.send_bytes, settings.send_requests).min(most);
        let receives = slots(settings.receive_bytes, settings.receive_requests).min(most);
        let domain = context.create_domain()?;
        let completions = context.create_completion_queue(sends + receives)?;
        let options = QpOptions::new(QpType::Ud, &completions)
            .send_requests(sends)
            .receive_requests(receives);
        let queue_pair = id.create_queue_pair(&domain, &options)?;
        for buffer in domain.create_buffers(receives as usize, ROUTE_HEADER + SLOT)? {
            queue_pair.post_receive(RECEIVE, buffer)?;
        }
        let free = domain.create_buffers(sends as usize, SLOT)?;
        Ok(Self {
            is_roce: context.port(id.device_port()?)?.link_layer == LinkLayer::Ethernet,
            header: emit_source(source),
            send_slots: free.len(),
            unchecked: Vec::new(),
            arrived: VecDeque::new(),
            source,
            completions,
            queue_pair,
            id,
            free,
        })
    }

    pub fn qp_number(&self) -> u32 {
        self.queue_pair.number()
    }

    /// The way along `path`, and the largest payload that it carries.
    pub fn way(&self, path: &PathRecord) -> Result<(AddressHandle, usize)> {
        let (domain, number) = (self.queue_pair.domain(), self.id.device_port()?);
        let port = domain.context().port(number)?;
        let entries = port.gids.iter().filter(|entry| entry.gid == path.source);
        let entry = entries.min_by_key(|entry| entry.kind == GidKind::RoceV1);
        let entry = entry.ok_or_else(|| failure!(EADDRNOTAVAIL, "{} is gone", path.source))?;
        let global = GlobalRoute {
            destination: path.destination,
            source_index: entry.index,
            flow_label: path.flow_label,
            hop_limit: path.hop_limit,
            traffic_class: path.traffic_class,
        };
        let is_routed = port.link_layer == LinkLayer::Ethernet || path.hop_limit > 1;
        let address = AddressVector {
            global: is_routed.then_some(global),
            destination_lid: path.destination_lid,
            service_level: path.service_level,
            static_rate: path.rate,
            port: number,
            ..AddressVector::default()
        };
        let packet = (path.mtu.bytes() as usize).min(SLOT);
        Ok((domain.create_address_handle(&address)?, packet - self.header.len()))
    }

    pub fn can_send(&self) -> bool {
        !self.free.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.free.len() == self.send_slots
    }

    /// Returns false if every slot is in use.
    pub fn send(&mut self, payload: &[u8], destination: &Destination) -> Result<bool> {
        let Some(mut buffer) = self.free.pop() else { return Ok(false) };
        buffer.resize(self.header.len() + payload.len())?;
        let (header, body) = buffer.split_at_mut(self.header.len());
        header.copy_from_slice(&self.header);
        body.copy_from_slice(payload);
        let posted = self.queue_pair.post_send(SendRequest::send(buffer).to(destination).id(SEND));
        posted.map(|()| true).map_err(|refused| {
            let (error, buffer) = refused.into_parts();
            self.free.extend(buffer);
            error.into()
        })
    }

    /// The oldest datagram's source and payload.
    pub fn front(&self) -> Option<(SocketAddr, &[u8])> {
        let Arrival { source, buffer, .. } = self.arrived.front()?;
        Some((*source, parse_source(buffer.get(ROUTE_HEADER..)?)?.1))
    }

    pub fn pop_front(&mut self) -> Result<()> {
        self.arrived.pop_front().map_or(Ok(()), |arrival| self.discard(arrival))
    }

    /// Lets the program read it.
    pub fn admit(&mut self, arrival: Arrival) {
        self.arrived.push_back(arrival);
    }

    pub fn discard(&self, arrival: Arrival) -> Result<()> {
        Ok(self.queue_pair.post_receive(RECEIVE, arrival.buffer)?)
    }

    /// Acts on the completions that are there, and says whether there were any.
    pub fn advance(&mut self) -> Result<bool> {
        let mut batch = Vec::new();
        let count = self.completions.poll_many(&mut batch, usize::MAX >> 1)?;
        for completion in batch {
            let (id, outcome) = (completion.id(), completion.result());
            let qp_number = completion.source_qp_number();
            let Some(buffer) = completion.into_buffer() else { continue };
            if id == SEND {
                self.free.push(buffer);
            } else if outcome.is_ok()
                && let Some(source) = self.source_of(&buffer)
            {
                self.unchecked.push(Arrival { source, qp_number, buffer });
            } else if outcome.is_ok() {
                tracing::debug!("dropping a datagram that is malformed, or names a false source");
                self.queue_pair.post_receive(RECEIVE, buffer)?;
            }
            if let Err(error) = outcome {
                tracing::info!("a datagram was lost: {error}");
            }
        }
        Ok(count > 0)
    }

    fn source_of(&self, received: &[u8]) -> Option<SocketAddr> {
        let (route, packet) = received.split_first_chunk()?;
        let mut source = parse_source(packet)?.0;
        // The header has no scope, and a link-local peer is on the lane's own link.
        if let (SocketAddr::V6(source), SocketAddr::V6(own)) = (&mut source, self.source) {
            source.set_scope_id(own.scope_id());
        }
        // All of 127.0.0.0/8 shares one GID.
        let agrees =
            |ip: IpAddr| ip == source.ip() || ip.is_loopback() && source.ip().is_loopback();
        (!self.is_roce || agrees(parse_route_header(route)?.source)).then(|| canonical(source))
    }
}

pub fn without_port(mut address: SocketAddr) -> SocketAddr {
    address.set_port(0);
    address
}
