//! What one round of receiving came upon.

use std::ops::BitOrAssign;

use ferroce_engine::{Arrival, Inbox, Origin};
use ferroce_types::Tag;
use ferroce_wire::{Header, MANAGEMENT_QP, Operation};

use crate::Region;

#[derive(Clone, Copy, Debug, Default)]
pub struct Round {
    pub worked: bool,
    /// It met a request of any kind.
    pub requested: bool,
    /// It met a one-sided request.
    pub one_sided: bool,
    /// It is in the middle of sending more than the link holds.
    pub serving: bool,
    /// It read a stream of small records as fast as they came.
    pub caught_up_with_stream: bool,
    /// It met a packet from another host that had first gone to another process.
    pub misdelivered: bool,
}

impl BitOrAssign for Round {
    #[inline]
    fn bitor_assign(&mut self, other: Self) {
        self.worked |= other.worked;
        self.requested |= other.requested;
        self.one_sided |= other.one_sided;
        self.serving |= other.serving;
        self.caught_up_with_stream |= other.caught_up_with_stream;
        self.misdelivered |= other.misdelivered;
    }
}

/// Whether this is a request that gives its receiver no completion to poll for.
#[inline]
pub fn is_one_sided(header: &Header) -> bool {
    header.operation != Operation::Send
        && !header.operation.is_response()
        && header.tag == Tag::None
}

/// An inbox that notes what passes through it.
pub struct Watched<'a, I> {
    inbox: &'a mut I,
    pub round: Round,
}

impl<'a, I> Watched<'a, I> {
    #[inline]
    pub fn new(inbox: &'a mut I) -> Self {
        Self { inbox, round: Round::default() }
    }
}

impl<I: Inbox<Region>> Inbox<Region> for Watched<'_, I> {
    type Payload<'b>
        = I::Payload<'b>
    where
        Self: 'b;

    #[inline(always)]
    fn peek(&mut self) -> Option<Arrival<'_, Self::Payload<'_>>> {
        let arrival = self.inbox.peek()?;
        self.round.requested |= !arrival.header.operation.is_response();
        self.round.one_sided |= is_one_sided(arrival.header);
        self.round.misdelivered |=
            arrival.origin == Origin::RelayedWire && arrival.header.destination_qp != MANAGEMENT_QP;
        Some(arrival)
    }

    #[inline]
    fn advance(&mut self) {
        self.inbox.advance();
    }

    fn bounce(&mut self, source_qp: u32) {
        self.inbox.bounce(source_qp);
    }

    fn is_recorded(&self) -> bool {
        self.inbox.is_recorded()
    }
}
