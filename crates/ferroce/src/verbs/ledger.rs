//! What requests own while they are in flight.
//!
//! The device knows such a request by a ticket: a marker bit, a serial number and an index here.
//! Unsignaled requests bypass this, under the caller's own identifier.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use ferroce_engine::BriefLock;

use super::local::{Local, Owned};
use super::{AddressHandle, MemoryWindow, PostError, Sge};
use crate::backend::Data;
use crate::sync::{Birth, check_birth};
use crate::{Error, ErrorKind};

const TICKET: u64 = 1 << 63;
const SHARED: u64 = 1 << 62;
const INDEX_BITS: u32 = 24;
const INDEX: u64 = (1 << INDEX_BITS) - 1;

pub(super) struct Ledger {
    marker: u64,
    /// How many completions there is room for.
    capacity: AtomicU32,
    pub birth: Birth,
    book: BriefLock<Book>,
}

#[derive(Default)]
struct Book {
    slots: Vec<Option<Slot>>,
    vacant: Vec<u32>,
    serial: u64,
}

struct Slot {
    ticket: u64,
    serial: u64,
    entry: Entry,
}

/// One request.
pub(super) struct Entry {
    pub owner: Owner,
    pub id: u64,
    pub is_receive: bool,
    pub memory: Option<Owned>,
    pub handle: Option<AddressHandle>,
    pub window: Option<MemoryWindow>,
}

/// Names a queue pair or a shared receive queue, and is never used again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Owner(u64);

impl Owner {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

impl Entry {
    #[inline(always)]
    pub fn needs_ticket(&self) -> bool {
        self.memory.is_some()
            || self.handle.is_some()
            || self.window.is_some()
            || is_ticket(self.id)
    }

    #[cold]
    pub fn refuse(self, error: Error) -> PostError {
        PostError::new(error, self.memory.and_then(Owned::into_buffer))
    }
}

#[inline]
pub(super) fn is_ticket(id: u64) -> bool {
    id & TICKET != 0
}

#[inline]
pub(super) fn is_shared(ticket: u64) -> bool {
    ticket & SHARED != 0
}

impl Ledger {
    /// For one completion queue.
    pub fn new(capacity: u32) -> Self {
        let (capacity, birth) = (capacity.into(), Birth::now());
        Self { marker: TICKET, capacity, birth, book: BriefLock::default() }
    }

    /// For the shared receive queues of one context.
    pub fn shared() -> Self {
        Self { marker: TICKET | SHARED, ..Self::new(u32::MAX) }
    }

    /// How many requests are outstanding.
    pub fn len(&self) -> u32 {
        let book = self.book.lock();
        (book.slots.len() - book.vacant.len()) as u32
    }

    pub fn resize(&self, capacity: u32) {
        self.capacity.store(capacity, Relaxed);
    }

    /// Calls `post` with the identifier for the device, and keeps `entry` if that succeeds.
    ///
    /// The lock is held throughout, so a completion is never claimed before its entry is there.
    #[inline(always)]
    pub fn post(
        &self,
        entry: Entry,
        post: impl FnOnce(u64) -> ferroce_types::Result<()>,
    ) -> Result<(), PostError> {
        if let Err(error) = check_birth(self.birth) {
            return Err(entry.refuse(error));
        }
        let (mut book, most) = (self.book.lock(), self.capacity.load(Relaxed).min(INDEX as u32));
        if book.slots.len() - book.vacant.len() >= most as usize {
            drop(book);
            return Err(entry.refuse(overrun(most)));
        }
        let index = book.vacant.last().map_or(book.slots.len(), |&index| index as usize);
        let serial = book.serial;
        let ticket = self.marker | (serial << INDEX_BITS) & (SHARED - 1) | index as u64;
        if let Err(error) = post(ticket) {
            return Err(entry.refuse(classify(error)));
        }
        book.serial += 1;
        let slot = Some(Slot { ticket, serial, entry });
        match book.vacant.pop() {
            Some(_) => book.slots[index] = slot,
            None => book.slots.push(slot),
        }
        Ok(())
    }

    /// Takes a completed request's entry out, unless that has been released.
    #[inline(always)]
    pub fn claim(&self, ticket: u64) -> Option<Entry> {
        let (mut book, index) = (self.book.lock(), (ticket & INDEX) as u32);
        let slot = book.slots.get_mut(index as usize)?.take_if(|slot| slot.ticket == ticket)?;
        book.vacant.push(index);
        Some(slot.entry)
    }

    /// The moment that divides the requests posted so far from later ones.
    pub fn now(&self) -> u64 {
        self.book.lock().serial
    }

    /// Frees what `owner` posted `before` a moment. The device must be done with those requests.
    pub fn release(&self, owner: Owner, before: u64) {
        if self.birth.is_inherited() {
            return;
        }
        let mut released = Vec::new();
        let mut book = self.book.lock();
        let Book { slots, vacant, .. } = &mut *book;
        for (index, slot) in slots.iter_mut().enumerate() {
            if let Some(slot) = slot.take_if(|it| it.entry.owner == owner && it.serial < before) {
                released.push(slot);
                vacant.push(index as u32);
            }
        }
        drop(book);
    }

    /// Posts a receive into `sink`, which has been checked.
    #[inline(always)]
    pub fn post_receive(
        &self,
        owner: Owner,
        id: u64,
        mut sink: Local<'_>,
        post: impl FnOnce(u64, &[Sge]) -> ferroce_types::Result<()>,
    ) -> Result<(), PostError> {
        if let Local::Owned(Owned::Buffer(buffer)) = &mut sink {
            buffer.settle(u32::MAX);
        }
        let mut room = Default::default();
        let (data, memory) = sink.split(&mut room);
        let list = if let Data::Listed(list) = data { list } else { &[] };
        let entry = Entry { owner, id, is_receive: true, memory, handle: None, window: None };
        self.post(entry, |id| post(id, list))
    }
}

#[cold]
fn overrun(most: u32) -> Error {
    let message = format!("the completion queue has room for only {most} outstanding requests");
    Error::new(ErrorKind::QueueFull, message).advise("poll completions first, or make it larger")
}

#[cold]
pub(super) fn classify(error: ferroce_types::Error) -> Error {
    let is_full = error.errno() == ferroce_types::Errno::ENOMEM;
    let error = Error::from(error);
    if is_full {
        error.with_kind(ErrorKind::QueueFull).advise("poll completions first")
    } else {
        error
    }
}
