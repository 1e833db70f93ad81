//! Finds the conversation that each packet belongs to.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use ferroce_wire::mad::{CmMad, Message};
use ferroce_wire::{MANAGEMENT_QP, Service};

use crate::conversation::{Conversation, Side};
use crate::frame::Packet;
use crate::handshake::Stage;

/// Beyond this many, one is told early: a closed one if possible, or else the oldest.
const MOST_CONVERSATIONS: usize = 8192;
/// How many of the latest conversations may own a response to an unknown queue pair.
const CANDIDATES: usize = 256;
const MOST_KEYS: usize = 16;

/// What identifies the sender of a packet within a conversation.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    /// The sender's communication ID.
    Communication(IpAddr, u32),
    Lookup(IpAddr, u32),
    /// The addresses of source and destination, and the destination's queue pair.
    Requests(IpAddr, IpAddr, u32),
    Responses(IpAddr, IpAddr, u32),
    Datagrams((IpAddr, u32), (IpAddr, u32)),
}

/// A conversation's serial number, and one of its sides.
type Place = (u64, Side);

#[derive(Default)]
pub struct Table {
    conversations: BTreeMap<u64, (Box<Conversation>, Vec<Key>)>,
    places: HashMap<Key, Place>,
    closed: BTreeSet<u64>,
    last_serial: u64,
}

impl Table {
    /// Returns whether the packet was understood.
    pub fn add(&mut self, packet: &Packet<'_>) -> bool {
        let Packet { source, destination, ref header, .. } = *packet;
        let qp = header.destination_qp;
        let (serial, from) = if qp == MANAGEMENT_QP {
            let mad = CmMad::parse(packet.payload).ok().filter(|_| packet.whole);
            return mad.map(|mad| self.add_management(packet, &mad.message)).is_some();
        } else if header.service == Service::Ud {
            let (sender, receiver) = ((source, header.source_qp), (destination, qp));
            let back = Key::Datagrams(receiver, sender);
            self.find(packet, Key::Datagrams(sender, receiver), Side::Left, |it| it.opposite(back))
        } else if header.operation.is_response() {
            let key = Key::Responses(source, destination, qp);
            self.find(packet, key, Side::Right, |table| table.awaiting(packet))
        } else {
            self.find(packet, Key::Requests(source, destination, qp), Side::Left, |_| None)
        };
        self.conversation(serial).add_packet(packet, from);
        true
    }

    /// A conversation that must make room for others.
    pub fn take_surplus(&mut self) -> Option<Box<Conversation>> {
        let crowded = self.conversations.len() > MOST_CONVERSATIONS;
        let oldest = *self.conversations.keys().next().filter(|_| crowded)?;
        let serial = self.closed.pop_first().unwrap_or(oldest);
        let (conversation, keys) = self.conversations.remove(&serial)?;
        for key in keys {
            if self.places.get(&key).is_some_and(|place| place.0 == serial) {
                self.places.remove(&key);
            }
        }
        Some(conversation)
    }

    pub fn into_conversations(self) -> impl Iterator<Item = Box<Conversation>> {
        self.conversations.into_values().map(|(conversation, _)| conversation)
    }

    fn add_management(&mut self, packet: &Packet<'_>, message: &Message) {
        let Packet { source, destination, .. } = *packet;
        let mut by_ids = |local, remote, side| {
            let peer = Key::Communication(destination, remote);
            // A refusal of a request has no ID of its own.
            let key = Key::Communication(source, local);
            self.opposite(peer)
                .filter(|_| remote != 0)
                .inspect(|&it| self.name(key, it))
                .unwrap_or_else(|| self.find(packet, key, side, |_| None))
        };
        let (serial, from) = match message {
            Message::Request(it) => by_ids(it.local_id, 0, Side::Left),
            Message::Receipt(it) => by_ids(it.local_id, it.remote_id, Side::Right),
            Message::Reject(it) => by_ids(it.local_id, it.remote_id, Side::Right),
            Message::Reply(it) => by_ids(it.local_id, it.remote_id, Side::Right),
            Message::ReadyToUse(it) => by_ids(it.local_id, it.remote_id, Side::Left),
            Message::DisconnectRequest(it) => {
                let data = Key::Requests(source, destination, it.remote_qp);
                let key = Key::Communication(source, it.local_id);
                let peer = Key::Communication(destination, it.remote_id);
                self.find(packet, key, Side::Left, |table| {
                    table.opposite(peer).or(table.places.get(&data).copied())
                })
            }
            Message::DisconnectReply(it) => by_ids(it.local_id, it.remote_id, Side::Right),
            Message::SidrRequest(it) => {
                self.find(packet, Key::Lookup(source, it.request_id), Side::Left, |_| None)
            }
            Message::SidrReply(it) => {
                let known = self.opposite(Key::Lookup(destination, it.request_id));
                known.unwrap_or_else(|| self.open(packet, Side::Right))
            }
        };
        let conversation = self.conversation(serial);
        conversation.add_management(packet, from, message);
        let (stage, qp) = (conversation.handshake.stage, conversation.ends[from as usize].qp);
        if let (Message::Request(_) | Message::Reply(_), Some(qp)) = (message, qp) {
            self.name(Key::Requests(destination, source, qp), (serial, from.other()));
            self.name(Key::Responses(destination, source, qp), (serial, from.other()));
        }
        if stage == Stage::Closed {
            self.closed.insert(serial);
        }
    }

    /// The place that `key` names. A new key names what `guess` gives, or else a new conversation.
    fn find(
        &mut self,
        packet: &Packet<'_>,
        key: Key,
        side: Side,
        guess: impl FnOnce(&Self) -> Option<Place>,
    ) -> Place {
        self.places.get(&key).copied().unwrap_or_else(|| {
            let place = guess(self).unwrap_or_else(|| self.open(packet, side));
            self.name(key, place);
            place
        })
    }

    fn opposite(&self, key: Key) -> Option<Place> {
        self.places.get(&key).map(|&(serial, side)| (serial, side.other()))
    }

    /// With no handshake, only its sequence number ties a response to its requests.
    fn awaiting(&self, response: &Packet<'_>) -> Option<Place> {
        let latest = self.conversations.iter().rev().take(CANDIDATES);
        let candidates = latest.filter_map(|(&serial, (conversation, _))| {
            let [left, right] = &conversation.ends;
            let distance = conversation.streams[0].distance(response.header.psn)?;
            let back = (right.address, left.address) == (response.source, response.destination);
            (back && left.qp.is_none()).then_some((distance, serial))
        });
        candidates.min().map(|(_, serial)| (serial, Side::Right))
    }

    fn open(&mut self, packet: &Packet<'_>, from: Side) -> Place {
        let conversation = match from {
            Side::Left => Conversation::new(packet.source, packet.destination),
            Side::Right => Conversation::new(packet.destination, packet.source),
        };
        self.last_serial += 1;
        self.conversations.insert(self.last_serial, (Box::new(conversation), Vec::new()));
        (self.last_serial, from)
    }

    fn name(&mut self, key: Key, place: Place) {
        if !matches!(key, Key::Communication(_, 0))
            && let Some((_, keys)) = self.conversations.get_mut(&place.0)
            && keys.len() < MOST_KEYS
            && self.places.insert(key, place) != Some(place)
        {
            keys.push(key);
        }
    }

    fn conversation(&mut self, serial: u64) -> &mut Conversation {
        &mut self.conversations.get_mut(&serial).expect("keys go with their conversation").0
    }
}
