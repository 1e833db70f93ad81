//! A datagram socket's lanes, the peers that it knows, and what came over UDP.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ferroce::cm::{Event, EventChannel, EventKind, Id, PortSpace};
use ferroce::verbs::Destination;

use super::lane::{Arrival, Lane, slots, without_port};
use super::udp::{Udp, canonical};
use crate::protocol::datagram::{Introduction, Purpose, QKEY, SLOT};
use crate::raw::port::ip_address;
use crate::raw::service::TURN;
use crate::raw::{Result, Settings};

/// Beyond this many, a peer is forgotten for each new one. It then takes an introduction again.
const MOST_PEERS: usize = 4096;
const RESOLUTION: Duration = Duration::from_secs(2);
/// How often a sender asks whether the peer still has its queue pair.
const ASKING: Duration = Duration::from_millis(250);
/// How long an introduction is believed. Datagrams then go over UDP until the next.
const BELIEF: Duration = Duration::from_secs(1);

pub struct State {
    pub settings: Settings,
    /// The only peer, once the socket is connected.
    pub connected: Option<SocketAddr>,
    pub lanes: Vec<Lane>,
    /// The token for the ids that find paths.
    pub token: usize,
    /// How many datagrams have been queued in all.
    pub arrivals: u64,
    channel: EventChannel,
    peers: HashMap<SocketAddr, Peer>,
    /// Whether a peer that is not known may have introduced itself.
    has_forgotten: bool,
    over_udp: VecDeque<(SocketAddr, Vec<u8>)>,
    /// The lane that is read first.
    turn: usize,
}

struct Peer {
    lane: usize,
    way: Way,
    /// Its queue pair, and when it last said so.
    introduced: Option<(u32, Instant)>,
    asked: Instant,
}

enum Way {
    Unknown,
    Resolving(Id),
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
        let (connected, lanes, token, arrivals) = Default::default();
        let (peers, has_forgotten, over_udp, turn) = Default::default();
        Self {
            settings,
            connected,
            lanes,
            token,
            arrivals,
            channel,
            peers,
            has_forgotten,
            over_udp,
            turn,
        }
    }

    /// Makes sure that there is a lane to `address`.
    pub fn meet(&mut self, udp: &Udp, address: SocketAddr) -> Result<()> {
        self.peer(udp, address).map(drop)
    }

    pub fn send(&mut self, udp: &Udp, payload: &[u8], address: SocketAddr) -> Result<Sent> {
        let ((peer, lane), now) = (self.peer(udp, address)?, Instant::now());
        if let (Way::Known(destination, most), Some((_, heard))) = (&peer.way, peer.introduced)
            && payload.len() <= *most
            && now - heard < BELIEF
        {
            if now - heard.max(peer.asked) >= ASKING {
                peer.asked = now;
                // If this is lost, the belief runs out.
                let _ = introduce(udp, lane, Purpose::Question, &[], address);
            }
            return Ok(if lane.send(payload, destination)? {
                Sent::Gone
            } else {
                Sent::LaneIsFull
            });
        }
        let has_gone = introduce(udp, lane, Purpose::Data, payload, address)?;
        Ok(if has_gone { Sent::Gone } else { Sent::UdpIsFull })
    }

    /// The next datagram's source and payload.
    pub fn front(&self) -> Option<(SocketAddr, &[u8])> {
        match self.over_udp.front() {
            Some((source, payload)) => Some((*source, payload)),
            None => self.lanes[self.next_lane()?].front(),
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
    pub fn advance(&mut self, udp: &Udp) -> Result<bool> {
        let mut any = false;
        for index in 0..self.lanes.len() {
            any |= self.lanes[index].advance()?;
            let arrivals = std::mem::take(&mut self.lanes[index].unchecked);
            // A peer's first datagram may overtake its introduction.
            if !arrivals.iter().all(|arrival| self.is_welcome(arrival)) {
                self.handle_udp(udp);
            }
            for arrival in arrivals {
                if self.is_welcome(&arrival) {
                    self.arrivals += 1;
                    self.lanes[index].admit(arrival);
                } else {
                    let Arrival { source, qp_number, .. } = arrival;
                    tracing::debug!(
                        "dropping a datagram: QP {qp_number:#x} may not send as {source}"
                    );
                    self.lanes[index].discard(arrival)?;
                }
            }
        }
        Ok(any)
    }

    /// Acts on what has come over UDP.
    pub fn handle_udp(&mut self, udp: &Udp) {
        let mut packet = [0; SLOT];
        for _ in 0..TURN {
            let Some((length, source)) = udp.receive(&mut packet) else { return };
            let packet = packet.get(..length).unwrap_or_default();
            if let Err(error) = self.handle_packet(udp, source, packet) {
                tracing::warn!("datagrams to {source} stay on UDP: {error}");
            }
        }
    }

    /// Only the queue pair that the owner of a UDP port has named may send in that port's name.
    fn is_welcome(&self, arrival: &Arrival) -> bool {
        let introduced = self.peers.get(&arrival.source).and_then(|peer| peer.introduced);
        self.connected.is_none_or(|peer| peer == arrival.source)
            && introduced.map_or(self.has_forgotten, |(number, _)| number == arrival.qp_number)
    }

    fn handle_packet(&mut self, udp: &Udp, source: SocketAddr, packet: &[u8]) -> Result<()> {
        let Some((Introduction { qp_number, purpose }, payload)) = Introduction::parse(packet)
        else {
            tracing::debug!("dropping a UDP packet from {source}, which is not an rsocket");
            return Ok(());
        };
        if purpose == Purpose::Data {
            let Settings { receive_bytes, receive_requests, .. } = self.settings.rounded();
            if self.over_udp.len() < slots(receive_bytes, receive_requests) as usize {
                self.over_udp.push_back((source, payload.to_vec()));
                self.arrivals += 1;
            } else {
                tracing::debug!("dropping a datagram from {source}: the socket is full");
            }
        }
        let (channel, token) = (self.channel.clone(), self.token);
        let (peer, lane) = self.peer(udp, source)?;
        peer.introduced = Some((qp_number, Instant::now()));
        if purpose != Purpose::Answer {
            introduce(udp, lane, Purpose::Answer, &[], source)?;
        }
        match &mut peer.way {
            Way::Known(destination, _) => destination.qp_number = qp_number,
            Way::Resolving(_) => {}
            Way::Unknown => {
                let id = channel.create_id(PortSpace::Udp)?;
                id.set_token(token);
                id.resolve_address(Some(without_port(lane.source).into()), source, RESOLUTION)?;
                peer.way = Way::Resolving(id);
            }
        }
        Ok(())
    }

    /// Takes a step in finding a path. After a failure, the next introduction starts again.
    pub fn handle_event(&mut self, event: Event) -> Result<()> {
        let is_its = |peer: &&mut Peer| matches!(&peer.way, Way::Resolving(id) if *id == event.id);
        let by_address = ip_address(event.id.peer_address()).map(canonical).ok();
        let peer = match by_address.filter(|address| self.peers.contains_key(address)) {
            Some(address) => self.peers.get_mut(&address).filter(is_its),
            None => self.peers.values_mut().find(is_its),
        };
        let Some(peer) = peer else { return Ok(()) };
        let (Way::Resolving(id), Some((qp_number, _))) =
            (std::mem::replace(&mut peer.way, Way::Unknown), peer.introduced)
        else {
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
        peer.way = Way::Resolving(id);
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
                self.has_forgotten = true;
            }
        }
        let new = || Peer { lane, way: Way::Unknown, introduced: None, asked: Instant::now() };
        let peer = self.peers.entry(address).or_insert_with(new);
        let lane = &mut self.lanes[peer.lane];
        Ok((peer, lane))
    }

    fn next_lane(&self) -> Option<usize> {
        let count = self.lanes.len();
        let mut order = (0..count).map(|step| (self.turn + step) % count);
        order.find(|&index| self.lanes[index].front().is_some())
    }
}

/// Returns false if the UDP socket has no room.
fn introduce(
    udp: &Udp,
    lane: &Lane,
    purpose: Purpose,
    payload: &[u8],
    to: SocketAddr,
) -> Result<bool> {
    let introduction = Introduction { qp_number: lane.qp_number(), purpose };
    udp.send(&introduction.emit(lane.source.ip(), payload), to)
}
