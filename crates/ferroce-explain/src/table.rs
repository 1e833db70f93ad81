//! Finds the conversation that each packet belongs to.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::Ipv4Addr;

use ferroce_wire::mad::Message;
use ferroce_wire::{Operation, Service};

use crate::conversation::{Conversation, Side};
use crate::frame::Address;
use crate::handshake::Stage;
use crate::packet::{Management, Packet};

/// Beyond this many, the oldest is told early.
const MOST_CLOSED: usize = 4096;
const MOST_CONVERSATIONS: usize = 65536;
/// How many streams on each side of its PSN may own a response to an unknown queue pair.
const CANDIDATES: usize = 32;
const MOST_KEYS: usize = 16;

/// What identifies the sender of a packet, given its source and its destination.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Name {
    /// The sender's communication ID, which a later connection may have too.
    Communication(u32),
    /// The sender's communication ID and the receiver's.
    Connection(u32, u32),
    Lookup(u32),
    /// The destination's queue pair.
    Requests(u32),
    Responses(u32),
    /// The latest connection whose handshake, as captured, lacks the destination's queue pair.
    Nameless,
    /// Both queue pairs.
    Datagrams(u32, u32),
}

impl Name {
    /// The data of a connection over loopback may bear the address of the device that stands in.
    fn over_loopback(self) -> Option<Key> {
        let any = Address::Ip(Ipv4Addr::LOCALHOST.into());
        matches!(self, Self::Requests(_) | Self::Responses(_)).then_some((any, any, self))
    }
}

type Key = (Address, Address, Name);
/// A conversation's serial number, and one of its sides.
type Place = (u64, Side);
/// The source, destination and first PSN of requests whose queue pair is not known.
type Unpaired = (Address, Address, u32, Place);

struct Entry {
    conversation: Conversation,
    keys: Vec<Key>,
    unpaired: [Option<Unpaired>; 2],
}

#[derive(Default)]
pub struct Table {
    entries: BTreeMap<u64, Box<Entry>>,
    places: HashMap<Key, Place>,
    unpaired: BTreeSet<Unpaired>,
    closed: BTreeSet<u64>,
    last_serial: u64,
}

impl Table {
    pub fn add(&mut self, packet: &Packet) {
        if let Some(management) = &packet.management {
            return self.add_management(packet, management);
        }
        let header = &packet.header;
        let (serial, from) = if header.operation.is_response() {
            self.place_response(packet)
        } else if header.service == Service::Ud {
            let name = Name::Datagrams(header.source_qp, header.destination_qp);
            let back = Name::Datagrams(header.destination_qp, header.source_qp);
            let known = self.sender(packet, name).or_else(|| self.receiver(packet, back));
            self.settle(packet, name, known, Side::Left)
        } else {
            self.place_request(packet)
        };
        self.entry(serial).conversation.add_packet(packet, from);
    }

    /// The next conversation to tell: one that must make room, or any once the capture `has_ended`.
    pub fn take(&mut self, has_ended: bool) -> Option<Conversation> {
        let serial = if has_ended {
            *self.entries.keys().next()?
        } else if self.closed.len() > MOST_CLOSED || self.entries.len() > MOST_CONVERSATIONS {
            *self.closed.first().or(self.entries.keys().next())?
        } else {
            return None;
        };
        self.remove(serial)
    }

    fn place_request(&mut self, packet: &Packet) -> Place {
        let name = Name::Requests(packet.header.destination_qp);
        // A later queue pair may have the same number, and shows by its PSN.
        let known = self.sender(packet, name).filter(|&place| self.fits(place, packet));
        let is_open = |&(serial, _): &Place| !self.closed.contains(&serial);
        let known = known.filter(is_open).or_else(|| self.nameless(packet)).or(known);
        let place @ (serial, from) = self.settle(packet, name, known, Side::Left);
        let Entry { conversation, unpaired, .. } = self.entry(serial);
        let side = from as usize;
        if conversation.ends[side].qp.is_none() && !conversation.streams[side].has_requests() {
            let key = (packet.source, packet.destination, packet.header.psn.value(), place);
            unpaired[side] = Some(key);
            self.unpaired.insert(key);
        }
        let conversation = &self.entries[&serial].conversation;
        if conversation.handshake.stage != Stage::Unseen && conversation.ends[1 - side].qp.is_none()
        {
            self.name_queue_pair(place, packet.header.destination_qp);
        }
        place
    }

    fn place_response(&mut self, packet: &Packet) -> Place {
        let (qp, name) =
            (packet.header.destination_qp, Name::Responses(packet.header.destination_qp));
        let is_notification = packet.header.operation == Operation::CongestionNotification;
        let known = self.sender(packet, name);
        let known = known
            .filter(|&(serial, from)| is_notification || self.fits((serial, from.other()), packet));
        let is_open = |&(serial, _): &Place| {
            !self.closed.contains(&serial) && !self.entries[&serial].conversation.is_only_answers()
        };
        if let Some(place) = known.filter(is_open) {
            return place;
        }
        let Some((serial, to)) = self.awaiting(packet).filter(|_| !is_notification) else {
            return self.settle(packet, name, known, Side::Right);
        };
        if let Some(key) = self.entry(serial).unpaired[to as usize].take() {
            self.unpaired.remove(&key);
        }
        if let Some((earlier, _)) = known
            && self.entries[&earlier].conversation.is_only_answers()
            && let Some(earlier) = self.remove(earlier)
        {
            self.entry(serial).conversation.absorb(&earlier);
        }
        if self.entries[&serial].conversation.handshake.stage != Stage::Unseen {
            self.name_queue_pair((serial, to.other()), qp);
        }
        self.settle(packet, name, Some((serial, to.other())), Side::Right)
    }

    /// Whether the PSN of `packet` may be that of one of this side's requests.
    fn fits(&self, (serial, side): Place, packet: &Packet) -> bool {
        let stream = &self.entries[&serial].conversation.streams[side as usize];
        !stream.has_requests() || stream.distance(packet.header.psn).is_some()
    }

    fn nameless(&self, packet: &Packet) -> Option<Place> {
        let is_nameless = |&(serial, side): &Place| {
            self.entries[&serial].conversation.ends[side.other() as usize].qp.is_none()
                && !self.closed.contains(&serial)
        };
        self.sender(packet, Name::Nameless).filter(is_nameless)
    }

    /// With no handshake, only its PSN and its flow tie a response to the side that it answers.
    fn awaiting(&self, response: &Packet) -> Option<Place> {
        let key = |psn, serial| (response.destination, response.source, psn, (serial, Side::Left));
        let (psn, past) = (response.header.psn.value(), key(u32::MAX, 0));
        let before = || self.unpaired.range(key(0, 0)..key(psn + 1, 0)).rev();
        // Many streams may start at one PSN, and the oldest is answered first.
        let nearest = before().next().map_or(psn, |it| it.2);
        let after = self.unpaired.range(key(nearest, 0)..past);
        let wrapped = self.unpaired.range(key(0, 0)..past).next_back();
        let candidates = before().take(CANDIDATES).chain(after.take(CANDIDATES)).chain(wrapped);
        let ranked = candidates.filter_map(|&(.., place @ (serial, side))| {
            let conversation = &self.entries[&serial].conversation;
            let (outside, behind) =
                conversation.streams[side as usize].distance(response.header.psn)?;
            Some((outside, conversation.flow != response.flow, behind, place))
        });
        ranked.min().map(|(.., place)| place)
    }

    fn add_management(&mut self, packet: &Packet, management: &Management) {
        let place = match &management.mad.message {
            Message::Request(it) => {
                self.place_opening(packet, management, Name::Communication(it.local_id))
            }
            Message::SidrRequest(it) => {
                self.place_opening(packet, management, Name::Lookup(it.request_id))
            }
            Message::SidrReply(it) => {
                let known = self.receiver(packet, Name::Lookup(it.request_id));
                known.unwrap_or_else(|| self.open(packet, Side::Right))
            }
            Message::MessageReceipt(it) => {
                self.place_by_ids(packet, [it.local_id, it.remote_id], None, Side::Right)
            }
            Message::Reject(it) => {
                self.place_by_ids(packet, [it.local_id, it.remote_id], None, Side::Right)
            }
            Message::Reply(it) => {
                self.place_by_ids(packet, [it.local_id, it.remote_id], None, Side::Right)
            }
            Message::ReadyToUse(it) => {
                self.place_by_ids(packet, [it.local_id, it.remote_id], None, Side::Left)
            }
            Message::DisconnectRequest(it) => self.place_by_ids(
                packet,
                [it.local_id, it.remote_id],
                Some(it.remote_qp),
                Side::Left,
            ),
            Message::DisconnectReply(it) => {
                self.place_by_ids(packet, [it.local_id, it.remote_id], None, Side::Right)
            }
        };
        let (serial, from) = place;
        let conversation = &mut self.entry(serial).conversation;
        conversation.add_management(packet, from, management);
        let (stage, qps) =
            (conversation.handshake.stage, conversation.ends.each_ref().map(|it| it.qp));
        let message = &management.mad.message;
        if let (Message::Request(_) | Message::Reply(_), Some(qp)) = (message, qps[from as usize]) {
            self.name_queue_pair((serial, from.other()), qp);
        }
        for side in [Side::Left, Side::Right] {
            if matches!(stage, Stage::Accepted | Stage::Established) && qps[side as usize].is_none()
            {
                self.name((serial, side.other()), Name::Nameless);
            }
        }
        if stage == Stage::Closed {
            self.closed.insert(serial);
        } else {
            self.closed.remove(&serial);
        }
    }

    /// A REQ or SIDR_REQ starts a conversation, unless it is the same as the last with its ID.
    fn place_opening(&mut self, packet: &Packet, management: &Management, name: Name) -> Place {
        let is_repeat = |&(serial, side): &Place| {
            side == Side::Left
                && self.entries[&serial].conversation.handshake.began_with(management)
        };
        self.settle(packet, name, self.sender(packet, name).filter(is_repeat), Side::Left)
    }

    /// `qp` is the receiver's. A refusal has no ID of its own, and a withdrawal none of its peer's.
    fn place_by_ids(
        &mut self,
        packet: &Packet,
        [local, remote]: [u32; 2],
        qp: Option<u32>,
        side: Side,
    ) -> Place {
        let request = self.receiver(packet, Name::Communication(remote));
        let is_waiting = |&(serial, side): &Place| {
            side == Side::Right
                && self.entries[&serial].conversation.handshake.stage == Stage::Requested
        };
        let by_qp = || {
            let qp = qp?;
            self.sender(packet, Name::Requests(qp))
                .or_else(|| self.sender(packet, Name::Responses(qp)))
        };
        let known = (request.filter(|it| side == Side::Right && is_waiting(it)))
            .or_else(|| {
                self.sender(packet, Name::Connection(local, remote))
                    .filter(|_| local != 0 && remote != 0)
            })
            .or(request)
            .or_else(|| self.sender(packet, Name::Communication(local)))
            .or_else(by_qp);
        let (serial, from) = self.settle(packet, Name::Connection(local, remote), known, side);
        self.name((serial, from.other()), Name::Connection(remote, local));
        (serial, from)
    }

    /// The sender's place, if `name` is known.
    fn sender(&self, packet: &Packet, name: Name) -> Option<Place> {
        let on_one_host = || {
            let is_local = packet.source == packet.destination || packet.destination.is_loopback();
            self.places.get(&name.over_loopback().filter(|_| is_local)?)
        };
        self.places.get(&(packet.source, packet.destination, name)).or_else(on_one_host).copied()
    }

    /// The sender's place, if `name` is known as the receiver's.
    fn receiver(&self, packet: &Packet, name: Name) -> Option<Place> {
        let place = self.places.get(&(packet.destination, packet.source, name));
        place.map(|&(serial, side)| (serial, side.other()))
    }

    /// Gives `name` to the place that is `known`, or else to a `side` of a new conversation.
    fn settle(&mut self, packet: &Packet, name: Name, known: Option<Place>, side: Side) -> Place {
        let place = known.unwrap_or_else(|| self.open(packet, side));
        self.name(place, name);
        place
    }

    fn open(&mut self, packet: &Packet, from: Side) -> Place {
        let conversation = Conversation::new(packet, from);
        self.last_serial += 1;
        let entry = Entry { conversation, keys: Vec::new(), unpaired: [None; 2] };
        self.entries.insert(self.last_serial, Box::new(entry));
        (self.last_serial, from)
    }

    /// Notes that this side sends to `qp`.
    fn name_queue_pair(&mut self, place: Place, qp: u32) {
        self.name(place, Name::Requests(qp));
        self.name(place, Name::Responses(qp));
    }

    fn name(&mut self, place @ (serial, side): Place, name: Name) {
        let Some(entry) = self.entries.get_mut(&serial) else { return };
        let address = |side| entry.conversation.ends[side as usize].address;
        let key = name.over_loopback().filter(|_| address(side.other()).is_loopback());
        let key = key.unwrap_or((address(side), address(side.other()), name));
        if entry.keys.len() < MOST_KEYS && self.places.insert(key, place) != Some(place) {
            entry.keys.push(key);
        }
    }

    fn remove(&mut self, serial: u64) -> Option<Conversation> {
        let Entry { conversation, keys, unpaired } = *self.entries.remove(&serial)?;
        for key in keys {
            if self.places.get(&key).is_some_and(|place| place.0 == serial) {
                self.places.remove(&key);
            }
        }
        for key in unpaired.iter().flatten() {
            self.unpaired.remove(key);
        }
        self.closed.remove(&serial);
        Some(conversation)
    }

    fn entry(&mut self, serial: u64) -> &mut Entry {
        self.entries.get_mut(&serial).expect("keys go with their conversation")
    }
}
