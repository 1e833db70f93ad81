//! A datagram socket's lanes, the peers that it knows, and what came over UDP.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use ferroce::cm::{Event, EventChannel, EventKind, Id, PortSpace};
use ferroce::verbs::Destination;

use super::lane::{Lane, slots, without_port};
use super::udp::{Udp, canonical};
use crate::protocol::datagram::{Introduction, QKEY};
use crate::raw::port::ip_address;
use crate::raw::{Result, Settings};

/// Beyond this many, a peer is forgotten for each new one. It then takes an introduction again.
const MOST_PEERS: usize = 4096;
const RESOLUTION: Duration = Duration::from_secs(2);

pub struct State {
    pub settings: Settings,
    /// The only peer, once the socket is connected.
    pub connected: Option<SocketAddr>,
    pub lanes: Vec<Lane>,
    /// The token for the ids that find paths.
    pub token: usize,
    channel: EventChannel,
    peers: HashMap<SocketAddr, Peer>,
    over_udp: VecDeque<(SocketAddr, Vec<u8>)>,
    /// The lane that is read first.
    turn: usize,
}

struct Peer {
    lane: usize,
    way: Way,
}

enum Way {
    Unknown,
    /// With the number of the peer's queue pair.
    Resolving(Id, u32),
    /// With the largest payload that it carries.
    Known(Destination, usize),
}

/// What became of a datagram that was to be sent.
pub enum Sent {
    Gone,
    LaneIsFull,
    UdpIsFull,
}

impl State {
    pub fn new(channel: EventChannel, settings: Settings) -> Self {
        let (lanes, peers, over_udp) = Default::default();
        Self { settings, connected: None, lanes, token: 0, channel, peers, over_udp, turn: 0 }
    }

    /// Makes sure that there is a lane to `address`.
    pub fn meet(&mut self, udp: &Udp, address: SocketAddr) -> Result<()> {
        self.peer(udp, address).map(drop)
    }

    pub fn send(&mut self, udp: &Udp, payload: &[u8], address: SocketAddr) -> Result<Sent> {
        let (peer, lane) = self.peer(udp, address)?;
        if let Way::Known(destination, most) = &peer.way
            && payload.len() <= *most
        {
            return Ok(if lane.send(payload, destination)? {
                Sent::Gone
            } else {
                Sent::LaneIsFull
            });
        }
        let introduction = Introduction { qp_number: lane.qp_number(), is_answer: false };
        let packet = introduction.emit(lane.source.ip(), payload);
        Ok(if udp.send(&packet, address)? { Sent::Gone } else { Sent::UdpIsFull })
    }

    /// The next datagram's source and payload.
    pub fn front(&self) -> Option<(SocketAddr, &[u8])> {
        match self.over_udp.front() {
            Some((source, payload)) => Some((*source, payload)),
            None => {
                let lane = &self.lanes[self.next_lane()?];
                let (mut source, payload) = lane.front()?;
                // The header has no scope, and a link-local peer is on the lane's own link.
                if let (SocketAddr::V6(source), SocketAddr::V6(own)) = (&mut source, lane.source) {
                    source.set_scope_id(own.scope_id());
                }
                Some((canonical(source), payload))
            }
        }
    }

    pub fn pop_front(&mut self) -> Result<()> {
        if self.over_udp.pop_front().is_none()
            && let Some(index) = self.next_lane()
        {
            self.turn = index + 1;
            self.lanes[index].pop_front()?;
        }
        Ok(())
    }

    /// Acts on the lanes' completions, and says whether there were any.
    pub fn advance(&mut self) -> Result<bool> {
        let only = self.connected.map(|peer| (peer.ip(), peer.port()));
        let is_welcome = |from: SocketAddr| only.is_none_or(|it| it == (from.ip(), from.port()));
        self.lanes.iter_mut().try_fold(false, |any, lane| Ok(lane.advance(is_welcome)? | any))
    }

    pub fn handle_packet(&mut self, udp: &Udp, source: SocketAddr, packet: &[u8]) -> Result<()> {
        let Some((Introduction { qp_number, is_answer }, payload)) = Introduction::parse(packet)
        else {
            tracing::debug!("dropping a UDP packet from {source}, which is not an rsocket");
            return Ok(());
        };
        if !is_answer {
            let Settings { receive_bytes, receive_requests, .. } = self.settings.rounded();
            if self.over_udp.len() < slots(receive_bytes, receive_requests) as usize {
                self.over_udp.push_back((source, payload.to_vec()));
            } else {
                tracing::debug!("dropping a datagram from {source}: the socket is full");
            }
        }
        let (channel, token) = (self.channel.clone(), self.token);
        let (peer, lane) = self.peer(udp, source)?;
        if !is_answer {
            let answer = Introduction { qp_number: lane.qp_number(), is_answer: true };
            udp.send(&answer.emit(lane.source.ip(), &[]), source)?;
        }
        match &mut peer.way {
            Way::Known(destination, _) => destination.qp_number = qp_number,
            Way::Resolving(_, number) => *number = qp_number,
            Way::Unknown => {
                let id = channel.create_id(PortSpace::Udp)?;
                id.set_token(token);
                id.resolve_address(Some(without_port(lane.source).into()), source, RESOLUTION)?;
                peer.way = Way::Resolving(id, qp_number);
            }
        }
        Ok(())
    }

    /// Takes a step in finding a path. After a failure, the next introduction starts again.
    pub fn handle_event(&mut self, event: Event) -> Result<()> {
        let is_its =
            |peer: &&mut Peer| matches!(&peer.way, Way::Resolving(id, _) if *id == event.id);
        let by_address = ip_address(event.id.peer_address()).map(canonical).ok();
        let peer = match by_address.filter(|address| self.peers.contains_key(address)) {
            Some(address) => self.peers.get_mut(&address).filter(is_its),
            None => self.peers.values_mut().find(is_its),
        };
        let Some(peer) = peer else { return Ok(()) };
        let Way::Resolving(id, qp_number) = std::mem::replace(&mut peer.way, Way::Unknown) else {
            return Ok(());
        };
        match event.into_result()? {
            EventKind::RouteResolved if let Some(path) = id.paths()?.first() => {
                let (handle, most) = self.lanes[peer.lane].way(path)?;
                peer.way = Way::Known(Destination::new(handle, qp_number, QKEY), most);
                return Ok(());
            }
            EventKind::AddressResolved => id.resolve_route(RESOLUTION)?,
            _ => {}
        }
        peer.way = Way::Resolving(id, qp_number);
        Ok(())
    }

    fn peer(&mut self, udp: &Udp, address: SocketAddr) -> Result<(&mut Peer, &mut Lane)> {
        let mut lane = 0;
        if !self.peers.contains_key(&address) {
            let source = udp.source_for(address)?;
            lane = self.lanes.iter().take_while(|lane| lane.source != source).count();
            if lane == self.lanes.len() {
                self.lanes.push(Lane::new(&self.channel, source, self.settings)?);
            }
            if self.peers.len() >= MOST_PEERS {
                self.peers.extract_if(|_, _| true).next();
            }
        }
        let peer = self.peers.entry(address).or_insert(Peer { lane, way: Way::Unknown });
        let lane = &mut self.lanes[peer.lane];
        Ok((peer, lane))
    }

    fn next_lane(&self) -> Option<usize> {
        let count = self.lanes.len();
        let mut order = (0..count).map(|step| (self.turn + step) % count);
        order.find(|&index| self.lanes[index].front().is_some())
    }
}
