//! The requests that go one way, and what became of them.

use std::time::Duration;

use ferroce_wire::{Acknowledgement, Header, Nak, Operation, Psn, Service};

use crate::frame::Packet;
use crate::words::{self, count, span};

/// A response is taken to be for a stream if it is this near to the latest request.
const NEAR: u32 = 1 << 16;

#[derive(Default)]
pub struct Stream {
    pub messages: u64,
    pub bytes: u64,
    /// The furthest PSN that a request is known to cover.
    highest: Option<Psn>,
    /// The furthest packet that is known to have arrived.
    answered: Option<Psn>,
    /// The first packet of the latest message.
    message: Option<Header>,
    repeated: u64,
    gaps: u64,
    /// Packets repeated since the last response.
    silence: Option<Episode>,
    /// RNR NAKs that still hold this packet up.
    not_ready: Option<(Psn, Episode)>,
    longest_wait: Option<Episode>,
    refusal: Option<String>,
}

#[derive(Clone, Copy)]
struct Episode {
    start: Duration,
    length: Duration,
    count: u64,
}

impl Episode {
    fn extend(before: Option<Self>, time: Duration) -> Self {
        let (start, count) = before.map_or((time, 0), |it| (it.start, it.count));
        Self { start, length: time.saturating_sub(start), count: count + 1 }
    }
}

impl Stream {
    /// Returns whether the packet was seen before.
    pub fn add_request(&mut self, packet: &Packet<'_>) -> bool {
        let header = &packet.header;
        let reliable = matches!(header.service, Service::Rc | Service::Xrc);
        if reliable && self.highest.is_some_and(|highest| header.psn.since(highest) <= 0) {
            self.repeated += 1;
            if self.answered.is_none_or(|answered| header.psn.since(answered) > 0) {
                self.silence = Some(Episode::extend(self.silence, packet.time));
            }
            return true;
        }
        self.highest = Some(header.psn);
        self.messages += u64::from(header.last);
        self.bytes += match header.operation {
            Operation::ReadRequest => header.remote_length.into(),
            Operation::CompareSwap | Operation::FetchAdd => 8,
            _ => packet.payload.len() as u64,
        };
        if header.first {
            self.message = Some(*header);
        }
        false
    }

    /// How far a response is from the latest request, if it may be an answer.
    pub fn distance(&self, response: Psn) -> Option<u32> {
        Some(response.since(self.highest?).unsigned_abs()).filter(|distance| *distance < NEAR)
    }

    pub fn add_response(&mut self, packet: &Packet<'_>) {
        let Header { psn, acknowledgement, .. } = packet.header;
        self.silence = None;
        // A READ covers the PSN of each of its responses, and may be resumed at any of them.
        if packet.header.operation == Operation::ReadResponse
            && !packet.header.last
            && self.message.is_some_and(|latest| latest.operation == Operation::ReadRequest)
            && self.highest.is_some_and(|highest| psn.since(highest) >= 0)
        {
            self.highest = Some(psn.after(1));
        }
        let is_ack = matches!(acknowledgement, Acknowledgement::Ack(_));
        let answered = if is_ack { psn } else { psn.previous() };
        if self.answered.is_none_or(|before| answered.since(before) > 0) {
            self.answered = Some(answered);
        }
        if let Some((_, wait)) = self.not_ready.take_if(|(held, _)| answered.since(*held) >= 0) {
            let length = packet.time.saturating_sub(wait.start);
            if self.longest_wait.is_none_or(|longest| longest.length < length) {
                self.longest_wait = Some(Episode { length, ..wait });
            }
        }
        match acknowledgement {
            Acknowledgement::Ack(_) => {}
            Acknowledgement::ReceiverNotReady(_) => {
                let before = self.not_ready.map(|(_, wait)| wait);
                self.not_ready = Some((psn, Episode::extend(before, packet.time)));
            }
            Acknowledgement::Nak(Nak::Sequence) => self.gaps += 1,
            Acknowledgement::Nak(nak) => self.refusal = Some(self.describe_refusal(nak, psn)),
        }
    }

    fn describe_refusal(&self, nak: Nak, psn: Psn) -> String {
        let request = self.message.filter(|message| psn.since(message.psn) >= 0);
        let request = request.map_or("a request".to_owned(), |message| {
            let (name, details) = words::message(&message, 0);
            match message.operation {
                Operation::Send => format!("a {name}"),
                _ => format!("the {name} with {details}"),
            }
        });
        let cause = match nak {
            Nak::RemoteAccess => "its rkey, range or access rights are wrong",
            Nak::InvalidRequest => "it is too long for the receive, misaligned, or not allowed",
            _ => "the receive or the memory that it needs cannot be used",
        };
        format!("{request} was refused ({}): {cause}", words::nak(nak))
    }

    /// What stopped the stream, if anything did.
    pub fn failure(&self, disconnected: bool) -> Option<String> {
        let waiting = || {
            let (_, Episode { length, count: tries, .. }) = self.not_ready?;
            let end = if disconnected { "the sender gave up" } else { "none came" };
            let (time, tries) = (span(length), count(tries, "RNR NAK"));
            Some(format!("no receive was posted for {time} ({tries}), and {end}"))
        };
        let silent = || {
            let Episode { length, count: tries, .. } = self.silence.filter(|it| it.count > 1)?;
            let (time, packets) = (span(length), count(tries, "packet"));
            Some(format!("the peer stopped answering: {packets} sent again in {time}, in vain"))
        };
        self.refusal.clone().or_else(waiting).or_else(silent)
    }

    /// What slowed the stream.
    pub fn remark(&self) -> Option<String> {
        match self.longest_wait {
            Some(wait) => Some(format!("no receive was posted for {}", span(wait.length))),
            None => (self.repeated > 0 || self.gaps > 0).then(|| {
                let (packets, gaps) = (count(self.repeated, "packet"), count(self.gaps, "gap"));
                format!("packets were lost or late ({packets} sent again, {gaps} reported)")
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packet(operation: Operation, psn: u32, last: bool, remote_length: u32) -> Packet<'static> {
        let (service, psn, first) = (Service::Rc, Psn::new(psn), !operation.is_response());
        let header =
            Header { service, operation, psn, first, last, remote_length, ..Header::default() };
        let host = [198, 18, 0, 1].into();
        Packet {
            time: Duration::ZERO,
            source: host,
            destination: host,
            header,
            payload: &[],
            whole: true,
        }
    }

    #[test]
    fn a_resumed_read_is_a_repeat_and_the_next_read_is_not() {
        let mut stream = Stream::default();
        assert!(!stream.add_request(&packet(Operation::ReadRequest, 10, true, 3000)));
        stream.add_response(&packet(Operation::ReadResponse, 10, false, 0));
        stream.add_response(&packet(Operation::ReadResponse, 11, false, 0));
        assert!(stream.add_request(&packet(Operation::ReadRequest, 12, true, 952)));
        stream.add_response(&packet(Operation::ReadResponse, 12, true, 0));
        assert!(!stream.add_request(&packet(Operation::ReadRequest, 13, true, 500)));
        assert_eq!((stream.messages, stream.bytes), (2, 3500));
    }
}
