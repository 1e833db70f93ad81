//! Buffers that the peer's program writes directly, at offsets that their owner chose.

use std::collections::BTreeSet;

use super::span::field;
use super::{ByteOrder, Span};

/// One entry of the table. An empty one maps nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mapping {
    pub offset: u64,
    pub span: Span,
}

impl Mapping {
    pub const BYTES: usize = 8 + Span::BYTES;

    pub fn parse(bytes: &[u8; Self::BYTES], order: ByteOrder) -> Self {
        let offset = u64::from_be_bytes(order.arrange(field(bytes, 0)));
        Self { offset, span: Span::parse(&field(bytes, 8), order) }
    }

    pub fn emit(self, order: ByteOrder) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..8].copy_from_slice(&order.arrange(self.offset.to_be_bytes()));
        bytes[8..].copy_from_slice(&self.span.emit(order));
        bytes
    }
}

/// This end's buffers, each with a `T` that keeps it registered, by their entry at the peer.
#[derive(Debug)]
pub struct Exports<T> {
    entries: Vec<Option<(Mapping, T)>>,
    capacity: u16,
    changed: BTreeSet<u16>,
}

impl<T> Exports<T> {
    pub fn new(capacity: u16) -> Self {
        Self { entries: Vec::new(), capacity, changed: BTreeSet::new() }
    }

    /// Returns false if the peer's table is full.
    pub fn insert(&mut self, mapping: Mapping, keeper: T) -> bool {
        let index = self.entries.iter().position(Option::is_none).unwrap_or(self.entries.len());
        if index == self.capacity.into() {
            return false;
        }
        if index == self.entries.len() {
            self.entries.push(None);
        }
        self.entries[index] = Some((mapping, keeper));
        self.changed.insert(index as u16);
        true
    }

    pub fn remove(&mut self, address: u64, length: u64) -> Option<T> {
        let is_it = |span: Span| span.address == address && u64::from(span.length) == length;
        let index = (self.entries.iter())
            .position(|entry| entry.as_ref().is_some_and(|(mapping, _)| is_it(mapping.span)))?;
        self.changed.insert(index as u16);
        self.entries[index].take().map(|(_, keeper)| keeper)
    }

    pub fn has_changes(&self) -> bool {
        !self.changed.is_empty()
    }

    /// An entry that the peer has yet to be told of.
    pub fn poll_change(&mut self) -> Option<(u16, Mapping)> {
        let index = self.changed.pop_first()?;
        let entry = self.entries[usize::from(index)].as_ref();
        Some((index, entry.map_or_else(Mapping::default, |(mapping, _)| *mapping)))
    }
}

/// The peer's buffers, oldest first, each with its entry.
#[derive(Debug, Default)]
pub struct Imports(Vec<(u32, Mapping)>);

impl Imports {
    pub fn handle_change(&mut self, index: u32, mapping: Mapping) {
        self.0.retain(|(other, _)| *other != index);
        self.0.push((index, mapping));
    }

    /// The memory from `offset` to the end of its buffer. The newest buffer wins, because librdmacm
    /// leaves the entries of unmapped ones in place.
    pub fn find(&self, offset: u64) -> Option<Span> {
        self.0.iter().rev().find_map(|(_, Mapping { offset: start, span })| {
            let skipped = u32::try_from(offset.checked_sub(*start)?).ok()?;
            (skipped < span.length).then(|| span.part(skipped.into(), span.length - skipped))
        })
    }
}
