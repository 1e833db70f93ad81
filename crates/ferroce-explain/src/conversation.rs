//! One connection, lookup or exchange of datagrams, and its verdict.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ferroce_wire::Service;
use ferroce_wire::mad::Message;

use crate::frame::Packet;
use crate::handshake::{Handshake, Stage};
use crate::ladder::Ladder;
use crate::stream::Stream;
use crate::words::count;

/// The left side began the conversation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Left,
    Right,
}

impl Side {
    pub fn other(self) -> Self {
        if self == Self::Left { Self::Right } else { Self::Left }
    }
}

pub struct End {
    pub address: IpAddr,
    pub port: Option<u16>,
    pub qp: Option<u32>,
}

pub struct Conversation {
    pub ends: [End; 2],
    pub handshake: Handshake,
    /// The requests of each side.
    pub streams: [Stream; 2],
    service: Option<Service>,
    ladder: Ladder,
}

impl Conversation {
    pub fn new(left: IpAddr, right: IpAddr) -> Self {
        Self {
            ends: [left, right].map(|address| End { address, port: None, qp: None }),
            handshake: Handshake::default(),
            streams: Default::default(),
            service: None,
            ladder: Ladder::default(),
        }
    }

    pub fn add_management(&mut self, packet: &Packet<'_>, from: Side, message: &Message) {
        let details = self.handshake.add(packet.time, from, message, &mut self.ends);
        self.ladder.add_management(packet.time, from, message.name(), details);
    }

    pub fn add_packet(&mut self, packet: &Packet<'_>, from: Side) {
        let header = &packet.header;
        self.service = Some(header.service);
        self.ends[from.other() as usize].qp = Some(header.destination_qp);
        if header.service == Service::Ud {
            self.ends[from as usize].qp = Some(header.source_qp);
        }
        let repeated = if header.operation.is_response() {
            self.streams[from.other() as usize].add_response(packet);
            false
        } else {
            self.streams[from as usize].add_request(packet)
        };
        self.ladder.add_packet(packet, from, repeated);
    }

    fn verdict(&self) -> String {
        let (handshake, [left, right]) = (&self.handshake, &self.streams);
        if let Some(verdict) = handshake.verdict(self.service.is_some()) {
            return verdict;
        }
        let mut failures = [Side::Left, Side::Right].into_iter().filter_map(|side| {
            self.streams[side as usize].failure(handshake.stage >= Stage::Disconnecting)
        });
        if let Some(failure) = failures.next() {
            return format!("failed: {failure}");
        }
        let noun = match self.service {
            Some(Service::Ud) if self.ends[1].address.is_multicast() => "multicast datagram",
            Some(Service::Ud) => "datagram",
            Some(Service::Uc) => "unreliable message",
            _ => "message",
        };
        let messages = count(left.messages + right.messages, noun);
        let bytes = count(left.bytes + right.bytes, "byte");
        let closer = handshake.closed_by.map(|side| match (handshake.is_whole(), side) {
            (true, Side::Left) => "the client".to_owned(),
            (true, Side::Right) => "the server".to_owned(),
            (false, side) => self.ends[side as usize].address.to_string(),
        });
        let end = match (handshake.stage, closer) {
            (Stage::Unseen, _) => String::new(),
            (Stage::Closed, None) => ", then closed".to_owned(),
            (Stage::Closed, Some(closer)) => format!(", then {closer} disconnected"),
            (_, Some(closer)) => format!(", then {closer} disconnected and had no reply"),
            (_, None) => ", and still connected at the end".to_owned(),
        };
        let remarks: Vec<_> =
            [handshake.remark(), left.remark(), right.remark()].into_iter().flatten().collect();
        if remarks.is_empty() {
            format!("ok: {messages} of {bytes} in all{end}")
        } else {
            format!("slow: {}; {messages} of {bytes} in all{end}", remarks.join("; "))
        }
    }
}

impl fmt::Display for Conversation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [left, right] = &self.ends;
        writeln!(out, "{left} -> {right}\n{}verdict: {}", self.ladder, self.verdict())
    }
}

impl fmt::Display for End {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) => SocketAddr::new(self.address, port).fmt(out)?,
            None => self.address.fmt(out)?,
        }
        self.qp.map_or(Ok(()), |qp| write!(out, " (QP {qp:#x})"))
    }
}
