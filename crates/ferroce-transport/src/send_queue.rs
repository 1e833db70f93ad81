//! Send requests from posting to completion, with their gather lists and inline data.

use std::collections::VecDeque;

use ferroce_types::{Access, CompletionStatus, SendFlags, Sge};

use crate::key_cache::{Keys, narrow};
use crate::{Fault, Gather, Memory, Piece, SendData, SendOperation, Target};

/// A posted send request.
#[derive(Debug)]
pub(crate) struct Work<A> {
    pub(crate) id: u64,
    pub(crate) operation: SendOperation,
    pub(crate) flags: SendFlags,
    pub(crate) target: Target<A>,
    pub(crate) length: u32,
    /// Its packets' sequence numbers, widened so that they never wrap.
    pub(crate) first_psn: u64,
    pub(crate) end_psn: u64,
    /// The error to report once everything before it has completed.
    pub(crate) failure: Option<CompletionStatus>,
    pub(crate) data: Stored,
}

/// A request's gather list or inline bytes. Places count from the first item ever stored.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Stored {
    One(Sge),
    List { start: u32, count: u32 },
    Inline { start: u32, count: u32 },
}

/// A queue of items addressed by their place among all that were ever pushed.
#[derive(Debug, Default)]
struct Store<T> {
    items: VecDeque<T>,
    popped: u32,
}

impl<T> Store<T> {
    #[inline]
    fn end(&self) -> u32 {
        self.popped.wrapping_add(self.items.len() as u32)
    }

    #[inline]
    fn index(&self, place: u32) -> usize {
        place.wrapping_sub(self.popped) as usize
    }

    #[inline]
    fn pop(&mut self, count: u32) {
        if count as usize == self.items.len() {
            self.items.clear();
        } else {
            self.items.drain(..count as usize);
        }
        self.popped = self.popped.wrapping_add(count);
    }
}

/// Requests that have not completed, oldest first. It grows only as it is used.
#[derive(Debug)]
pub(crate) struct SendQueue<A> {
    pub(crate) works: VecDeque<Work<A>>,
    sges: Store<Sge>,
    inline: Store<u8>,
}

impl<A> Default for SendQueue<A> {
    fn default() -> Self {
        Self { works: VecDeque::new(), sges: Store::default(), inline: Store::default() }
    }
}

impl<A> SendQueue<A> {
    /// Keeps the data of the request that is pushed next.
    #[inline(always)]
    pub(crate) fn store(&mut self, data: SendData<'_>) -> Stored {
        match data {
            SendData::Registered(&[sge]) => Stored::One(sge),
            SendData::Registered(sges) => {
                let start = self.sges.end();
                self.sges.items.extend(sges);
                Stored::List { start, count: sges.len() as u32 }
            }
            SendData::Inline(pieces) => {
                let start = self.inline.end();
                for piece in pieces {
                    self.inline.items.extend(*piece);
                }
                Stored::Inline { start, count: self.inline.end().wrapping_sub(start) }
            }
        }
    }

    /// Discards the oldest request.
    #[inline(always)]
    pub(crate) fn pop(&mut self) {
        match self.works.pop_front().map(|work| work.data) {
            Some(Stored::List { count, .. }) => self.sges.pop(count),
            Some(Stored::Inline { count, .. }) => self.inline.pop(count),
            Some(Stored::One(_)) | None => {}
        }
    }

    /// A request's scatter or gather list.
    #[inline]
    pub(crate) fn list(&self, data: Stored) -> impl Iterator<Item = Sge> {
        let (one, start, count) = match data {
            Stored::One(sge) => (Some(sge), 0, 0),
            Stored::List { start, count } => (None, self.sges.index(start), count as usize),
            Stored::Inline { .. } => (None, 0, 0),
        };
        one.into_iter().chain((start..start + count).map(|index| self.sges.items[index]))
    }

    /// `length` inline bytes from the place `start` on, in two pieces.
    #[inline]
    pub(crate) fn inline(&self, start: u32, length: u32) -> [&[u8]; 2] {
        let start = self.inline.index(start);
        let end = start + length as usize;
        let (front, back) = self.inline.items.as_slices();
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
        if let Stored::Inline { start, .. } = self.data {
            let pieces = self.queue.inline(start.wrapping_add(self.position), self.length);
            return pieces.into_iter().try_for_each(|piece| piece.for_each(&mut sink));
        }
        for range in narrow(self.queue.list(self.data), self.position, self.length) {
            self.keys.check(range, Access::empty()).ok_or(Fault::Local)?.for_each(&mut sink)?;
        }
        Ok(())
    }
}
