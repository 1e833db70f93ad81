//! Memory that peers may change at any time.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use super::pages::Pages;
use crate::Result;
use crate::error::require;
use crate::macros::debug_by;

const WORD: usize = size_of::<u64>();

/// Zeroed memory that the program, its requests and its peers may all use at once.
///
/// Peers may write it at any time, so it is never lent out as a byte slice: copy bytes in and out,
/// or use it as atomic words. A copy that races with a write may see some old and some new bytes.
/// Such a race is never undefined: the software device, like an adapter, copies out of the
/// compiler's sight. A race detector may still report it.
///
/// It belongs to no device. Register it in any number of domains, with
/// [`ProtectionDomain::register`](super::ProtectionDomain::register) or
/// [`Connection::expose`](crate::Connection::expose). A clone is another handle to the same memory.
///
/// ```
/// let memory = ferroce::SharedMemory::new(4096)?;
/// memory.write(3, b"hello")?;
/// let mut word = [0; 4];
/// memory.read(4, &mut word)?;
/// assert_eq!(&word, b"ello");
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Clone)]
pub struct SharedMemory(pub(super) Arc<Pages>);

#[expect(clippy::len_without_is_empty, reason = "it is never empty")]
impl SharedMemory {
    /// Allocates `length` bytes, at least one, starting on a page boundary.
    pub fn new(length: usize) -> Result<Self> {
        Ok(Self(Arc::new(Pages::new(length)?)))
    }

    /// Shares the bytes of `owner`, with no copy: a file that is mapped for writing, say. They
    /// must be whole, aligned words. It is dropped with the last handle and registration.
    pub fn from_owner<T: AsMut<[u8]> + Send + 'static>(owner: T) -> Result<Self> {
        let pages = Pages::of(owner, |owner| owner.as_mut().into())?;
        let is_whole = (pages.start().addr() | pages.length()).is_multiple_of(WORD);
        require!(is_whole, "{WORD} must divide the address and the length of shared memory");
        Ok(Self(Arc::new(pages)))
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.0.length()
    }

    /// The memory as words. Word `n` is the one that a peer's atomic at offset `8 * n` works on.
    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the memory is aligned, initialized and a whole number of words, it lives as long
        // as `self`, and safe code reaches it only through these words.
        unsafe { std::slice::from_raw_parts(self.0.start().cast(), self.len().div_ceil(WORD)) }
    }

    /// Its first byte, for code that knows when nobody else uses a part of it.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.start()
    }

    /// Copies the bytes at `offset` into all of `into`.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let (head, first) = self.locate(offset, into.len())?;
        let (words, load) = (self.words(), |word: &AtomicU64| word.load(Relaxed).to_ne_bytes());
        let (start, rest) = into.split_at_mut(head);
        if head > 0 {
            start.copy_from_slice(&load(&words[first - 1])[offset % WORD..][..head]);
        }
        let (whole, end) = rest.as_chunks_mut::<WORD>();
        whole.iter_mut().zip(&words[first..]).for_each(|(bytes, word)| *bytes = load(word));
        if !end.is_empty() {
            end.copy_from_slice(&load(&words[first + whole.len()])[..end.len()]);
        }
        fence(Acquire);
        Ok(())
    }

    /// Copies all of `from` to `offset`.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        let (head, first) = self.locate(offset, from.len())?;
        let (words, (start, rest)) = (self.words(), from.split_at(head));
        fence(Release);
        if head > 0 {
            merge(&words[first - 1], offset % WORD, start);
        }
        let (whole, end) = rest.as_chunks::<WORD>();
        for (bytes, word) in whole.iter().zip(&words[first..]) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        if !end.is_empty() {
            merge(&words[first + whole.len()], 0, end);
        }
        Ok(())
    }

    /// How many bytes of a range come before a word boundary, and the word at that boundary.
    fn locate(&self, offset: usize, length: usize) -> Result<(usize, usize)> {
        let size = self.len();
        let fits = offset.checked_add(length).is_some_and(|end| end <= size);
        require!(fits, "{length} bytes at offset {offset} are outside the memory's {size}");
        Ok(((offset.next_multiple_of(WORD) - offset).min(length), offset.div_ceil(WORD)))
    }
}

debug_by!(SharedMemory: len);

/// Changes part of a word, and leaves the rest to whoever else is writing it.
fn merge(word: &AtomicU64, offset: usize, part: &[u8]) {
    word.update(Relaxed, Relaxed, |old| {
        let mut bytes = old.to_ne_bytes();
        bytes[offset..][..part.len()].copy_from_slice(part);
        u64::from_ne_bytes(bytes)
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_range_behaves_as_in_a_slice() {
        let (memory, mut model) = (SharedMemory::new(27).unwrap(), [0; 27]);
        for start in 0..=27 {
            for end in start..=27 {
                let bytes: Vec<u8> =
                    (start..end).map(|index| (index * end + start) as u8).collect();
                memory.write(start, &bytes).unwrap();
                model[start..end].copy_from_slice(&bytes);
                let (mut all, mut part) = ([0; 27], vec![0; end - start]);
                memory.read(0, &mut all).unwrap();
                memory.read(start, &mut part).unwrap();
                assert_eq!((all, part), (model, bytes));
            }
        }
        assert!(memory.write(27, &[0]).is_err() && memory.read(usize::MAX, &mut [0]).is_err());
    }
}
