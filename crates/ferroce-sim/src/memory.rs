//! A program's memory, which notices any access that would be a stray one on a real machine.

use std::sync::{Arc, Mutex};

use ferroce_transport::{Atomic, Fault, Memory};

use crate::lock;

/// Bytes of a simulated process. Clones are the same bytes.
#[derive(Clone, Debug)]
pub struct Buffer(Arc<Mutex<Contents>>);

#[derive(Debug)]
struct Contents {
    bytes: Vec<u8>,
    freed: bool,
    unmapped: bool,
}

impl Buffer {
    /// Memory that holds `bytes`.
    pub fn new(bytes: Vec<u8>) -> Self {
        Self(Arc::new(Mutex::new(Contents { bytes, freed: false, unmapped: false })))
    }

    /// Lets the program look at it or change it.
    pub fn with<T>(&self, work: impl FnOnce(&mut [u8]) -> T) -> T {
        work(&mut lock(&self.0).bytes)
    }

    /// A copy of what it holds.
    pub fn to_vec(&self) -> Vec<u8> {
        self.with(|bytes| bytes.to_vec())
    }

    /// From now on the device must not touch it.
    pub fn free(&self) {
        lock(&self.0).freed = true;
    }

    /// From now on the device's accesses fail, as in a hole of an on-demand region.
    pub fn unmap(&self) {
        lock(&self.0).unmapped = true;
    }

    fn touch<T>(
        &self,
        offset: u64,
        length: usize,
        work: impl FnOnce(&mut [u8]) -> T,
    ) -> Result<T, Fault> {
        let mut contents = lock(&self.0);
        assert!(!contents.freed, "the device touched memory that the program had taken back");
        if contents.unmapped {
            return Err(Fault::Local);
        }
        let range = contents.bytes.get_mut(offset as usize..offset as usize + length);
        Ok(work(range.expect("the device touched memory outside a region")))
    }
}

impl Memory for Buffer {
    fn length(&self) -> u64 {
        self.with(|bytes| bytes.len() as u64)
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), Fault> {
        self.touch(offset, into.len(), |bytes| into.copy_from_slice(bytes))
    }

    fn write(&self, offset: u64, from: &[u8]) -> Result<(), Fault> {
        self.touch(offset, from.len(), |bytes| bytes.copy_from_slice(from))
    }

    fn atomic(&self, offset: u64, operation: Atomic) -> Result<u64, Fault> {
        self.touch(offset, 8, |bytes| {
            let found = u64::from_ne_bytes(std::array::from_fn(|index| bytes[index]));
            let stored = match operation {
                Atomic::Swap(new) => new,
                Atomic::FetchAdd(add) => found.wrapping_add(add),
                Atomic::CompareSwap { compare, swap } if compare == found => swap,
                Atomic::CompareSwap { .. } => found,
            };
            bytes.copy_from_slice(&stored.to_ne_bytes());
            found
        })
    }
}
