//! One connection, lookup or exchange of datagrams, and its verdict.

use std::fmt;
use std::io::{self, Write};
use std::net::SocketAddr;

use ferroce_wire::mad::Message;
use ferroce_wire::{Operation, Psn, Service};

use crate::frame::Address;
use crate::handshake::{Handshake, Stage};
use crate::ladder::Ladder;
use crate::packet::{Management, Moment, Packet};
use crate::stream::{Ending, Stream};
use crate::words::count;

/// The left side began the conversation.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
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
    pub address: Address,
    pub port: Option<u16>,
    pub qp: Option<u32>,
}

/// The signs of congestion.
#[derive(Default)]
struct Congestion {
    marks: u64,
    notifications: u64,
    /// The pause frames before the first packet, and before the last.
    pauses: [u64; 2],
}

impl Congestion {
    fn remark(&self) -> Option<String> {
        let signs = [
            (self.marks, "ECN mark"),
            (self.notifications, "congestion notification"),
            (self.pauses[1].saturating_sub(self.pauses[0]), "pause frame"),
        ];
        let signs: Vec<_> =
            signs.iter().filter(|it| it.0 > 0).map(|it| count(it.0, it.1)).collect();
        (!signs.is_empty()).then(|| format!("the network was congested ({})", signs.join(", ")))
    }
}

pub struct Conversation {
    pub ends: [End; 2],
    /// The UDP source port of its first packet.
    pub flow: Option<u16>,
    pub handshake: Handshake,
    /// The requests of each side.
    pub streams: [Stream; 2],
    service: Option<Service>,
    /// Whether each side has sent anything.
    was_heard: [bool; 2],
    congestion: Congestion,
    ladder: Ladder,
}

impl Conversation {
    /// One that starts with `packet`, which is still to be added.
    pub fn new(packet: &Packet, from: Side) -> Self {
        let Packet { source, destination, flow, at, .. } = *packet;
        let ends = if from == Side::Left { [source, destination] } else { [destination, source] };
        Self {
            ends: ends.map(|address| End { address, port: None, qp: None }),
            flow,
            handshake: Handshake::default(),
            streams: Default::default(),
            service: None,
            was_heard: [false; 2],
            congestion: Congestion { pauses: [at.pauses; 2], ..Congestion::default() },
            ladder: Ladder::default(),
        }
    }

    pub fn add_management(&mut self, packet: &Packet, from: Side, management: &Management) {
        self.hear(packet, from);
        let message = &management.mad.message;
        let details = self.handshake.add(packet.at, from, management, &mut self.ends);
        let psn = match message {
            Message::Request(request) => Some(request.starting_psn),
            Message::Reply(reply) => Some(reply.starting_psn),
            _ => None,
        };
        if let Some(psn) = psn.filter(|_| management.is_whole()) {
            self.streams[from.other() as usize].start = Some(Psn::new(psn));
        }
        self.ladder.add_management(packet.at.time, from, message.name(), details);
    }

    pub fn add_packet(&mut self, packet: &Packet, from: Side) {
        self.hear(packet, from);
        let header = &packet.header;
        self.ends[from.other() as usize].qp = Some(header.destination_qp);
        if header.operation == Operation::CongestionNotification {
            self.congestion.notifications += 1;
            return self.ladder.add_packet(packet, from, false);
        }
        self.service = Some(header.service);
        if header.service == Service::Ud {
            self.ends[from as usize].qp = Some(header.source_qp);
        }
        let repeated = if header.operation.is_response() {
            self.streams[from.other() as usize].add_response(packet);
            false
        } else {
            let is_ending = self.handshake.stage >= Stage::Disconnecting;
            self.streams[from as usize].add_request(packet, is_ending)
        };
        self.ladder.add_packet(packet, from, repeated);
    }

    fn hear(&mut self, packet: &Packet, from: Side) {
        self.was_heard[from as usize] = true;
        self.congestion.marks += u64::from(packet.marked);
        self.congestion.pauses[1] = packet.at.pauses;
    }

    /// Whether it holds only answers to requests that came before the capture began.
    pub fn is_only_answers(&self) -> bool {
        self.handshake.stage == Stage::Unseen && !self.streams.iter().any(Stream::has_requests)
    }

    /// Takes over what matters of such a conversation, which has turned out to be this one's start.
    pub fn absorb(&mut self, answers: &Self) {
        self.congestion.marks += answers.congestion.marks;
        self.congestion.notifications += answers.congestion.notifications;
    }

    /// Writes its story, as it stands at the `end` of what was read.
    pub fn tell(&self, end: Moment, out: &mut dyn Write) -> io::Result<()> {
        let [left, right] = &self.ends;
        write!(out, "{left} -> {right}\n{}", self.ladder)?;
        if let missing @ 1.. = self.streams.iter().map(Stream::missing).sum() {
            writeln!(out, "note: the capture lacks {} of its requests", count(missing, "packet"))?;
        }
        if let Some(silent) = self.was_heard.iter().position(|it| !it)
            && self.unanswered(end, true).next().is_some()
        {
            let address = self.ends[silent].address;
            writeln!(out, "note: nothing came from {address}, or the capture sees only one way")?;
        }
        self.unanswered(end, false).try_for_each(|text| writeln!(out, "note: {text}"))?;
        writeln!(out, "verdict: {}\n", self.verdict(end))
    }

    fn endings(&self, end: Moment) -> [(&Stream, Ending); 2] {
        [Side::Left, Side::Right].map(|side| {
            let ending = match self.handshake.closed_by {
                None => Ending::Open(end),
                Some((closer, at)) if closer == side => Ending::Sender(at),
                Some((_, at)) => Ending::Peer(at),
            };
            (&self.streams[side as usize], ending)
        })
    }

    fn unanswered(&self, end: Moment, is_overdue: bool) -> impl Iterator<Item = String> {
        let requests = self.endings(end).into_iter().filter_map(|(it, end)| it.unanswered(end));
        requests.filter(move |it| it.is_overdue == is_overdue).map(|it| it.text)
    }

    fn verdict(&self, end: Moment) -> String {
        let (handshake, [left, right]) = (&self.handshake, &self.streams);
        if let Some(verdict) = handshake.verdict(self.service.is_some()) {
            return verdict;
        }
        let streams = self.endings(end);
        if let Some(failure) = streams.iter().find_map(|(stream, end)| stream.failure(*end)) {
            return format!("failed: {failure}");
        }
        let mut remarks: Vec<_> = self.unanswered(end, true).collect();
        let word = if remarks.is_empty() { "slow" } else { "unanswered" };
        remarks.extend(handshake.remark().into_iter().chain(left.remarks()).chain(right.remarks()));
        remarks.extend(self.congestion.remark());
        if remarks.is_empty() {
            format!("ok: {}", self.totals())
        } else {
            format!("{word}: {}; {}", remarks.join("; "), self.totals())
        }
    }

    fn totals(&self) -> String {
        let (handshake, [left, right]) = (&self.handshake, &self.streams);
        let noun = match self.service {
            Some(Service::Ud) if self.ends[1].address.is_multicast() => "multicast datagram",
            Some(Service::Ud) => "datagram",
            Some(Service::Uc) => "unreliable message",
            _ => "message",
        };
        let messages = count(left.messages() + right.messages(), noun);
        let bytes = count(left.bytes + right.bytes, "byte");
        let closer = handshake.closed_by.map(|(side, _)| match (handshake.is_whole(), side) {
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
        format!("{messages} of {bytes} in all{end}")
    }
}

impl fmt::Display for End {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.address, self.port) {
            (Address::Ip(address), Some(port)) => SocketAddr::new(address, port).fmt(out)?,
            (address, Some(port)) => write!(out, "{address}:{port}")?,
            (address, None) => address.fmt(out)?,
        }
        self.qp.map_or(Ok(()), |qp| write!(out, " (QP {qp:#x})"))
    }
}
