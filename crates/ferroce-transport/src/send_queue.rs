//! Send requests from posting to completion, with their gather lists and inline data.

use std::collections::VecDeque;

use ferroce_types::{Access, CompletionStatus, SendFlags, Sge, Tag};

use crate::key_cache::{Keys, narrow};
use crate::{Fault, Fifo, Gather, Memory, Piece, SendData, SendOperation, Target};

/// A posted send request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Work {
    pub(crate) id: u64,
    pub(crate) operation: SendOperation,
    pub(crate) flags: SendFlags,
    pub(crate) target: Target<()>,
    pub(crate) length: u32,
    /// Its packets' sequence numbers, widened so that they never wrap.
    pub(crate) first_psn: u64,
    pub(crate) end_psn: u64,
    /// The error to report once everything before it has completed.
    pub(crate) failure: Option<CompletionStatus>,
    pub(crate) data: Stored,
}

impl Default for Work {
    fn default() -> Self {
        let (id, flags, length, first_psn, end_psn, failure) = Default::default();
        let (operation, data) = (SendOperation::Send(Tag::None), Stored::One(Sge::default()));
        Self {
            id,
            operation,
            flags,
            target: Target::Peer,
            length,
            first_psn,
            end_psn,
            failure,
            data,
        }
    }
}

/// A request's gather list or inline bytes, by the number of the first entry or byte.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Stored {
    One(Sge),
    List {
        start: u64,
        count: u32,
    },
    Inline {
        start: u64,
        count: u32,
    },
    /// Inline bytes that are few enough to lie here.
    Short([u8; SHORT]),
}

const SHORT: usize = 16;

/// Requests that have not completed, oldest first. It grows only as it is used.
#[derive(Debug)]
pub(crate) struct SendQueue<A> {
    pub(crate) works: Fifo<Work>,
    /// Those of the datagrams among them.
    pub(crate) addresses: VecDeque<A>,
    sges: Fifo<Sge>,
    inline: VecDeque<u8>,
    /// How many inline bytes have been discarded.
    discarded: u64,
}

impl<A> Default for SendQueue<A> {
    fn default() -> Self {
        let (works, addresses, sges, inline, discarded) = Default::default();
        Self { works, addresses, sges, inline, discarded }
    }
}

impl<A> SendQueue<A> {
    /// Adds the request that `work` makes of the place where `data` is kept.
    #[inline(always)]
    pub(crate) fn push(&mut self, data: SendData<'_>, work: impl FnOnce(Stored) -> Work) {
        let stored = match data {
            SendData::Registered(&[sge]) => Stored::One(sge),
            SendData::Inline(&[bytes]) if bytes.len() <= SHORT => Stored::Short([0; SHORT]),
            SendData::Registered(sges) => {
                let start = self.sges.end();
                sges.iter().for_each(|sge| _ = self.sges.push(*sge));
                Stored::List { start, count: sges.len() as u32 }
            }
            SendData::Inline(pieces) => {
                let before = self.inline.len();
                pieces.iter().for_each(|piece| self.inline.extend(*piece));
                let count = (self.inline.len() - before) as u32;
                Stored::Inline { start: self.discarded + before as u64, count }
            }
        };
        // Copied in place, since bytes that were just stored are slow to move.
        let place = &mut self.works.push(work(stored)).data;
        if let (Stored::Short(short), SendData::Inline(&[bytes])) = (place, data) {
            short[..bytes.len()].copy_from_slice(bytes);
        }
    }

    /// Discards the oldest request.
    #[inline(always)]
    pub(crate) fn pop(&mut self) {
        match self.works.pop() {
            Some(Work {
                data: Stored::One(_) | Stored::Short(_), target: Target::Peer, ..
            })
            | None => {}
            Some(&Work { data, target, .. }) => self.discard(data, target),
        }
    }

    #[inline(never)]
    fn discard(&mut self, data: Stored, target: Target<()>) {
        match data {
            Stored::One(_) | Stored::Short(_) => {}
            Stored::List { count, .. } => self.sges.discard(count as usize),
            Stored::Inline { count, .. } => {
                self.inline.drain(..count as usize);
                self.discarded += u64::from(count);
            }
        }
        self.addresses.pop_front_if(|_| matches!(target, Target::Datagram { .. }));
    }

    /// A request's scatter or gather list.
    #[inline]
    pub(crate) fn list(&self, data: Stored) -> impl Iterator<Item = Sge> {
        let (one, numbers) = match data {
            Stored::One(sge) => (Some(sge), 0..0),
            Stored::List { start, count } => (None, start..start + u64::from(count)),
            Stored::Inline { .. } | Stored::Short(_) => (None, 0..0),
        };
        one.into_iter().chain(numbers.map_while(|number| self.sges.numbered(number).copied()))
    }

    /// `length` inline bytes from the number `start` on, in two pieces.
    #[inline]
    fn inline(&self, start: u64, length: u32) -> [&[u8]; 2] {
        let start = (start - self.discarded) as usize;
        let end = start + length as usize;
        let (front, back) = self.inline.as_slices();
        let split = front.len();
        [
            &front[start.min(split)..end.min(split)],
            &back[start.saturating_sub(split)..end.saturating_sub(split)],
        ]
    }

    /// `length` bytes of a request's payload, from its byte `position` on.
    #[inline]
    pub(crate) fn payload<'a, M>(
        &'a self,
        data: Stored,
        position: u32,
        length: u32,
        keys: Keys<'a, M>,
    ) -> Outgoing<'a, M, A> {
        Outgoing { queue: self, data, position, length, keys }
    }
}

/// Part of a request's payload.
pub(crate) struct Outgoing<'a, M, A> {
    queue: &'a SendQueue<A>,
    data: Stored,
    position: u32,
    length: u32,
    keys: Keys<'a, M>,
}

impl<M: Memory, A> Gather<M> for Outgoing<'_, M, A> {
    #[inline]
    fn for_each(
        mut self,
        mut sink: impl FnMut(Piece<'_, M>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        if let Stored::Short(bytes) = &self.data {
            return bytes[self.position as usize..][..self.length as usize].for_each(sink);
        }
        if let Stored::Inline { start, .. } = self.data {
            let pieces = self.queue.inline(start + u64::from(self.position), self.length);
            return pieces.into_iter().try_for_each(|piece| piece.for_each(&mut sink));
        }
        for range in narrow(self.queue.list(self.data), self.position, self.length) {
            self.keys.check(range, Access::empty()).ok_or(Fault::Local)?.for_each(&mut sink)?;
        }
        Ok(())
    }
}
