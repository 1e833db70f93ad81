//! A set of descriptor numbers that takes no lock, so that a handler or a forked child can use it.

use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU64};

/// One bit for each number, in a list that only grows.
pub struct Numbers {
    words: [AtomicU64; Self::BITS / 64],
    next: AtomicPtr<Numbers>,
}

impl Numbers {
    const BITS: usize = 16384;

    /// An empty set.
    pub const fn new() -> Self {
        Self { words: [const { AtomicU64::new(0) }; _], next: AtomicPtr::new(ptr::null_mut()) }
    }

    fn next(&self) -> Option<&'static Self> {
        // SAFETY: the pointer is null, or comes from a box that is never freed.
        unsafe { self.next.load(Acquire).as_ref() }
    }

    fn all(&'static self) -> impl Iterator<Item = &'static Self> {
        std::iter::successors(Some(self), |chunk| chunk.next())
    }

    /// Whether it has `number`.
    pub fn has(&'static self, number: usize) -> bool {
        let word = |chunk: &Self| chunk.words[number % Self::BITS / 64].load(SeqCst);
        self.all()
            .nth(number / Self::BITS)
            .is_some_and(|chunk| word(chunk) >> (number % 64) & 1 == 1)
    }

    pub(crate) fn numbers(&'static self) -> impl Iterator<Item = RawFd> {
        self.all().flat_map(|chunk| &chunk.words).enumerate().flat_map(|(index, word)| {
            let sets = std::iter::successors(Some(word.load(SeqCst)), |bits| {
                Some(bits & bits.wrapping_sub(1))
            });
            sets.take_while(|bits| *bits != 0)
                .map(move |bits| index as RawFd * 64 + bits.trailing_zeros() as RawFd)
        })
    }

    /// Adds or removes `number`, which is not negative.
    pub fn set(&'static self, number: RawFd, value: bool) {
        let (word, bit) = self.locate(number as usize);
        match value {
            true => word.fetch_or(bit, SeqCst),
            false => word.fetch_and(!bit, SeqCst),
        };
    }

    fn locate(&'static self, mut number: usize) -> (&'static AtomicU64, u64) {
        let mut chunk = self;
        while number >= Self::BITS {
            match chunk.next() {
                Some(next) => (chunk, number) = (next, number - Self::BITS),
                None => chunk.grow(),
            }
        }
        (&chunk.words[number / 64], 1 << (number % 64))
    }

    fn grow(&self) {
        let fresh = Box::into_raw(Box::new(Self::new()));
        if self.next.compare_exchange(ptr::null_mut(), fresh, AcqRel, Acquire).is_err() {
            // SAFETY: it came from a box just above, and was not published.
            drop(unsafe { Box::from_raw(fresh) });
        }
    }
}

impl Default for Numbers {
    fn default() -> Self {
        Self::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bitmap_grows_for_high_numbers() {
        static BITMAP: Numbers = Numbers::new();
        let numbers = [0, 63, 64, 2 * Numbers::BITS as RawFd + 65];
        numbers.iter().for_each(|number| BITMAP.set(*number, true));
        assert!(BITMAP.numbers().eq(numbers));
        assert!(BITMAP.has(2 * Numbers::BITS + 65) && !BITMAP.has(65) && !BITMAP.has(usize::MAX));
    }
}
