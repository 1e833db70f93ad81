//! What ferroce processes on different hosts say to each other about themselves.
//!
//! Each message is a UD SEND to the first number of a block, which is no queue pair's. Anything but
//! ferroce drops it.

use ferroce_types::Instant;
use ferroce_wire::{Header, Service};

use super::ports::{NOBODY, Standing, port_of_block, port_of_service};
use crate::blocks::{block_of, process_qp_number};

/// Names this layout.
const QKEY: u32 = 0x02fe_0c02;
const LENGTH: usize = 24;

/// Whom on a host packets are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Addressee {
    /// Whatever has the standard port. Nothing is asked.
    Host,
    /// The process that has this block of queue pair numbers.
    Block(u16),
    /// The process that listens on this port.
    Service(u16),
}

impl Addressee {
    /// Whoever has the queue pair `number`, or the communication IDs of its block.
    pub(crate) fn of_queue_pair(number: u32) -> Self {
        match block_of(number) {
            0 | NOBODY.. => Self::Host,
            block => Self::Block(block),
        }
    }

    pub(super) fn own_port(self) -> u16 {
        match self {
            Self::Host => port_of_block(NOBODY),
            Self::Block(block) => port_of_block(block),
            Self::Service(port) => port_of_service(port),
        }
    }
}

/// Which port of its recipient a packet goes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PortChoice {
    Standard,
    Own,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// "Who is there?"
    Question,
    /// "I am."
    Here,
    /// From another process of the host: nobody has that block.
    Absent,
    /// The same: it is another user's, and has no share of the standard port.
    Private,
    /// "Is my queue pair's peer still there?" The token has both numbers, the asker's first.
    PairQuestion,
    /// "It has been destroyed."
    PairGone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Message {
    pub kind: Kind,
    /// The sender's first block, its mark, and how it can be reached.
    pub block: u16,
    pub mark: u32,
    pub standing: Standing,
    pub question: Question,
}

/// What an answer repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Question {
    pub subject: Addressee,
    pub way: PortChoice,
    /// Keeps those who have not seen the question from answering it.
    pub token: u64,
    pub asked_at: Instant,
}

impl Message {
    /// The packet that takes it to `recipient`.
    pub fn emit(&self, recipient: Addressee) -> (Header, [u8; LENGTH]) {
        let header = Header {
            service: Service::Ud,
            first: true,
            last: true,
            pkey: 0xffff,
            destination_qp: process_qp_number(match recipient {
                Addressee::Block(block) => block,
                _ => NOBODY,
            }),
            source_qp: process_qp_number(self.block),
            qkey: QKEY,
            ..Header::default()
        };
        let Question { subject, way, token, asked_at } = self.question;
        let (is_service, number) = match subject {
            Addressee::Host => (false, NOBODY),
            Addressee::Block(block) => (false, block),
            Addressee::Service(port) => (true, port),
        };
        let Standing { has_standard_port, is_first, has_witness } = self.standing;
        let flags = [has_standard_port, is_first, has_witness, way == PortChoice::Own, is_service];
        let mut bytes = [0; LENGTH];
        bytes[0] = self.kind as u8;
        bytes[1] = flags.iter().rfold(0, |bits, &flag| bits << 1 | u8::from(flag));
        bytes[2..4].copy_from_slice(&number.to_be_bytes());
        bytes[4..8].copy_from_slice(&self.mark.to_be_bytes());
        bytes[8..16].copy_from_slice(&token.to_be_bytes());
        bytes[16..].copy_from_slice(&asked_at.0.to_be_bytes());
        (header, bytes)
    }

    pub fn parse(header: &Header, payload: &[u8]) -> Option<Self> {
        let (&[kind, flags, high, low], rest) = payload.split_first_chunk()?;
        let (&mark, rest) = rest.split_first_chunk()?;
        let (&token, rest) = rest.split_first_chunk()?;
        let [has_standard_port, is_first, has_witness, is_own, is_service] =
            std::array::from_fn(|bit| flags >> bit & 1 == 1);
        let number = u16::from_be_bytes([high, low]);
        let block = block_of(header.source_qp);
        let is_sound = header.qkey == QKEY && (is_service || number < NOBODY) && block < NOBODY;
        is_sound.then_some(Self {
            kind: *[
                Kind::Question,
                Kind::Here,
                Kind::Absent,
                Kind::Private,
                Kind::PairQuestion,
                Kind::PairGone,
            ]
            .get(kind as usize)?,
            block,
            mark: u32::from_be_bytes(mark),
            standing: Standing { has_standard_port, is_first, has_witness },
            question: Question {
                subject: if is_service {
                    Addressee::Service(number)
                } else {
                    Addressee::Block(number)
                },
                way: if is_own { PortChoice::Own } else { PortChoice::Standard },
                token: u64::from_be_bytes(token),
                asked_at: Instant(u64::from_be_bytes(*rest.first_chunk()?)),
            },
        })
    }
}
