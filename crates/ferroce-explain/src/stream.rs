//! The requests that go one way, and what became of them.

use std::time::Duration;

use ferroce_wire::{Acknowledgement, Header, Nak, Operation, Psn, Service};

use crate::packet::{Moment, Packet, SHORTEST};
use crate::sequence::{Sequence, Span};
use crate::words::{self, count, span};

/// Queue pairs that do not start at the PSN of their handshake start further from it than this.
const NEAR_THE_START: i32 = 1024;
/// A connection or a capture that ends may leave a request unanswered for this long, blamelessly.
const PARTING: Duration = Duration::from_millis(250);
/// A sender that repeats an answered request this often has spent all of its retries.
const MOST_RETRIES: u64 = 7;

/// How a stream's connection ended.
#[derive(Clone, Copy)]
pub enum Ending {
    /// The capture ended first.
    Open(Moment),
    Sender(Moment),
    Peer(Moment),
}

pub struct Unanswered {
    pub text: String,
    /// False if the capture was merely stopped amid traffic that flowed.
    pub is_overdue: bool,
}

#[derive(Default)]
pub struct Stream {
    messages: u64,
    pub bytes: u64,
    /// The first PSN, by the handshake.
    pub start: Option<Psn>,
    sequence: Option<Sequence>,
    /// The furthest packet that is known to have arrived.
    answered: Option<i64>,
    /// The first packet of the latest message.
    message: Option<Header>,
    /// The latest request that needs an answer, and when an answer to it could first come.
    awaited: Option<(Span, Header, Moment)>,
    /// The latest packet, if it may hide others.
    hider: Option<Header>,
    /// Messages that seem to have ended among hidden packets.
    hidden_messages: u64,
    /// [`Moment::hiding`] at the latest packet.
    hiding: u64,
    repeated: u64,
    /// Answers that came twice, since their requests had.
    repeated_answers: u64,
    /// Sequence NAKs, or on UC the gaps that draw none.
    gaps: u64,
    first_gap: Option<Psn>,
    /// Packets repeated since the last response.
    silence: Option<Retries>,
    /// Packets repeated though they were answered, since the last new one.
    unheard: Option<Retries>,
    /// RNR NAKs that still hold this packet up.
    not_ready: Option<(i64, Episode)>,
    /// Packets up to this one are repeated because of an RNR NAK.
    held_until: Option<i64>,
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

#[derive(Clone, Copy)]
struct Retries {
    packets: Episode,
    /// How often the sender went back.
    rounds: u64,
    latest: i64,
}

impl Retries {
    fn extend(before: Option<Self>, psn: i64, time: Duration) -> Self {
        let rounds = before.map_or(1, |it| it.rounds + u64::from(psn <= it.latest));
        Self { packets: Episode::extend(before.map(|it| it.packets), time), rounds, latest: psn }
    }
}

impl Stream {
    pub fn messages(&self) -> u64 {
        self.messages + self.hidden_messages
    }

    pub fn has_requests(&self) -> bool {
        self.sequence.is_some()
    }

    /// How well a packet fits it: see [`Sequence::distance`].
    pub fn distance(&self, psn: Psn) -> Option<(i64, i64)> {
        self.sequence.as_ref()?.distance(psn)
    }

    /// Returns whether the packet was seen before. Once a connection `is_ending`, no answer is due.
    pub fn add_request(&mut self, packet: &Packet, is_ending: bool) -> bool {
        let header = &packet.header;
        if header.service == Service::Ud {
            self.count(packet);
            return false;
        }
        let is_near = |start: &Psn| (0..NEAR_THE_START).contains(&header.psn.since(*start));
        let start = self.start.filter(is_near).unwrap_or(header.psn);
        let sequence = self.sequence.get_or_insert_with(|| Sequence::new(start));
        if !packet.may_hide {
            sequence.fit(packet.length);
        }
        let psn = sequence.widen(header.psn);
        if sequence.is_ahead(header) {
            self.advance(packet, is_ending);
        } else if !sequence.fill(header) {
            if !is_ending {
                self.add_repeat(psn, packet.at.time);
            }
            return true;
        }
        self.count(packet);
        false
    }

    fn advance(&mut self, packet: &Packet, is_ending: bool) {
        let header = &packet.header;
        let Some(span) = self.sequence.as_ref().map(|it| it.span(header)) else { return };
        self.uncover(span.psn);
        let Some(sequence) = &mut self.sequence else { return };
        let gap = sequence.gap_before(span.psn);
        if header.service == Service::Uc && gap > 0 && self.hiding == packet.at.hiding {
            self.gaps += 1;
            self.first_gap.get_or_insert(Psn::new((span.psn - gap as i64) as u32));
        }
        sequence.advance(header);
        let hidden = std::mem::take(&mut self.hidden_messages);
        self.messages += if header.first { hidden } else { hidden.saturating_sub(1) };
        (self.hider, self.hiding) = (packet.may_hide.then_some(*header), packet.at.hiding);
        self.unheard = None;
        if self.not_ready.is_some() {
            self.held_until = Some(span.psn);
        }
        if header.first {
            self.message = Some(*header);
        }
        if header.service != Service::Uc && (header.last || header.ack_request) && !is_ending {
            let hiding = packet.at.hiding + u64::from(packet.may_hide);
            let message = self.message.unwrap_or(*header);
            self.awaited = Some((span, message, Moment { hiding, ..packet.at }));
        }
    }

    /// Now that the packets before `end` are known to have been sent, finds them in the latest batch.
    fn uncover(&mut self, end: i64) {
        let Some(sequence) = &mut self.sequence else { return };
        let (hidden @ 1.., Some(hider)) = (sequence.gap_before(end), self.hider) else { return };
        sequence.skip_to(end, true);
        // The batch's bytes were all taken for payload.
        self.bytes = self.bytes.saturating_sub(hidden * SHORTEST as u64);
        let is_only = hider.first && hider.last;
        self.hidden_messages = if is_only { self.hidden_messages + hidden } else { 1 };
    }

    fn count(&mut self, packet: &Packet) {
        self.messages += u64::from(packet.header.last);
        self.bytes += u64::from(match packet.header.operation {
            Operation::ReadRequest => packet.header.dma_length,
            Operation::CompareSwap | Operation::FetchAdd | Operation::AtomicWrite => 8,
            _ => packet.length,
        });
    }

    fn add_repeat(&mut self, psn: i64, time: Duration) {
        self.repeated += u64::from(Some(psn) > self.held_until);
        let is_answered = Some(psn) <= self.answered;
        let retries = if is_answered { &mut self.unheard } else { &mut self.silence };
        *retries = Some(Retries::extend(*retries, psn, time));
    }

    pub fn add_response(&mut self, packet: &Packet) {
        let Header { psn, acknowledgement, operation, .. } = packet.header;
        let is_ack = matches!(acknowledgement, Acknowledgement::Ack(_));
        let wide = self.sequence.as_ref().map_or(psn.value().into(), |it| it.widen(psn));
        let answered = wide - i64::from(!is_ack);
        self.silence = None;
        self.uncover(answered + 1);
        if let Some(sequence) = &mut self.sequence {
            if !packet.may_hide {
                sequence.fit(packet.length);
            }
            if sequence.gap_before(answered + 1) > 0 {
                sequence.skip_to(answered + 1, operation == Operation::ReadResponse);
            }
            self.repeated_answers += u64::from(is_ack && Some(answered) <= self.answered);
            self.answered = self.answered.max(Some(answered));
        }
        if let Some((_, wait)) = self.not_ready.take_if(|(held, _)| answered >= *held) {
            let length = packet.at.time.saturating_sub(wait.start);
            if self.longest_wait.is_none_or(|longest| longest.length < length) {
                self.longest_wait = Some(Episode { length, ..wait });
            }
        }
        match acknowledgement {
            Acknowledgement::Ack(_) => {}
            // One that was overtaken by the ACK holds nothing up.
            Acknowledgement::ReceiverNotReady(_) if Some(wide) <= self.answered => {}
            Acknowledgement::ReceiverNotReady(_) => {
                let before = self.not_ready.map(|(_, wait)| wait);
                self.not_ready = Some((wide, Episode::extend(before, packet.at.time)));
                self.held_until = self.sequence.as_ref().map(|it| it.end_of(it.latest) - 1);
            }
            Acknowledgement::Nak(Nak::Sequence) => self.gaps += u64::from(self.not_ready.is_none()),
            Acknowledgement::Nak(nak) => self.refusal = Some(self.describe_refusal(nak, psn)),
        }
    }

    fn describe_refusal(&self, nak: Nak, psn: Psn) -> String {
        let request = self.message.filter(|message| psn.since(message.psn) >= 0);
        let request = request.map_or("a request".to_owned(), |message| match message.operation {
            Operation::Send => "a SEND".to_owned(),
            _ => describe(&message),
        });
        let cause = match nak {
            Nak::RemoteAccess => "its rkey, range or access rights are wrong",
            Nak::InvalidRequest => "it is too long for the receive, misaligned, or not allowed",
            _ => "the receive or the memory that it needs cannot be used",
        };
        format!("{request} was refused ({}): {cause}", words::nak(nak))
    }

    /// What stopped the stream, if anything did.
    pub fn failure(&self, ending: Ending) -> Option<String> {
        let waiting = || {
            let (_, Episode { length, count: tries, .. }) = self.not_ready?;
            let end = match ending {
                Ending::Sender(_) => "the sender gave up",
                Ending::Open(_) | Ending::Peer(_) => "none came",
            };
            let (time, tries) = (span(length), count(tries, "RNR NAK"));
            Some(format!("no receive was posted for {time} ({tries}), and {end}"))
        };
        let again = |Retries { packets, .. }| {
            let (time, packets) = (span(packets.length), count(packets.count, "packet"));
            format!("{packets} sent again in {time}, in vain")
        };
        let silent = || {
            let is_futile = |it: &Retries| match ending {
                Ending::Open(_) => it.rounds > 1,
                Ending::Sender(_) => true,
                Ending::Peer(_) => it.packets.length >= PARTING,
            };
            Some(format!("the peer stopped answering: {}", again(self.silence.filter(is_futile)?)))
        };
        let unheard = || {
            let retries =
                self.unheard.filter(|it| it.rounds.min(self.repeated_answers) >= MOST_RETRIES)?;
            Some(format!("the peer's answers do not reach the sender: {}", again(retries)))
        };
        let torn = || {
            let (gaps, psn) = (count(self.gaps, "gap"), self.first_gap?.value());
            Some(format!(
                "packets were lost or late ({gaps}, the first at PSN {psn}), and UC drops their \
                 messages"
            ))
        };
        self.refusal.clone().or_else(waiting).or_else(silent).or_else(unheard).or_else(torn)
    }

    /// The request that was left without an answer, unless a disconnection flushed it.
    pub fn unanswered(&self, ending: Ending) -> Option<Unanswered> {
        let (request, header, since) = self.awaited?;
        let (Ending::Open(end) | Ending::Sender(end) | Ending::Peer(end)) = ending;
        let wait = end.time.saturating_sub(since.time);
        if self.answered >= Some(self.sequence.as_ref()?.end_of(request) - 1)
            || end.hiding > since.hiding
        {
            return None;
        }
        let event = match ending {
            Ending::Open(_) => "the capture ended",
            Ending::Sender(_) => "its sender disconnected",
            Ending::Peer(_) if wait < PARTING => return None,
            Ending::Peer(_) => "the peer disconnected",
        };
        let (name, psn) = (words::operation(header.operation), header.psn.value());
        let text =
            format!("the {name} with PSN {psn} had no answer when {event}, {} later", span(wait));
        let was_flowing = self.answered.is_some() && self.silence.is_none() && wait < PARTING;
        Some(Unanswered { text, is_overdue: !was_flowing || matches!(ending, Ending::Sender(_)) })
    }

    /// What slowed the stream.
    pub fn remarks(&self) -> impl Iterator<Item = String> {
        let wait =
            self.longest_wait.map(|it| format!("no receive was posted for {}", span(it.length)));
        let (packets, gaps) = (count(self.repeated, "packet"), count(self.gaps, "gap"));
        let loss = match (self.repeated, self.gaps, self.repeated_answers) {
            (0, 0, _) => None,
            (_, 0, 1..) => Some(format!("answers were late or missing ({packets} sent again)")),
            _ => Some(format!("packets were lost or late ({packets} sent again, {gaps} reported)")),
        };
        wait.into_iter().chain(loss)
    }

    /// How many request packets were sent, and are not in the capture.
    pub fn missing(&self) -> u64 {
        self.sequence.as_ref().filter(|_| self.first_gap.is_none()).map_or(0, Sequence::missing)
    }
}

fn describe(message: &Header) -> String {
    let (name, details) = words::message(message, 0);
    format!("the {name} with {details}")
}
