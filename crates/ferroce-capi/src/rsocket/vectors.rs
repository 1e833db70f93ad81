//! A caller's buffers, worked through from the front.

use std::slice;

use ferroce_types::{Result, ensure};
use libc::iovec;

const MOST_VECTORS: usize = libc::UIO_MAXIOV as usize;

#[derive(Clone, Copy)]
pub struct Vectors<'a> {
    rest: &'a [iovec],
    /// How much of the first is done.
    offset: usize,
    /// The bytes that are left in all.
    pub left: usize,
}

impl<'a> Vectors<'a> {
    /// # Safety
    /// `list` is null, or has `count` entries. Each is null, or names memory that can be read, and
    /// written if [`Self::front_mut`] is used, for as long as this lives.
    #[inline]
    pub unsafe fn new(list: *const iovec, count: usize) -> Result<Self> {
        ensure!(count <= MOST_VECTORS, EINVAL, "a call takes up to {MOST_VECTORS} buffers");
        ensure!(count == 0 || !list.is_null(), EFAULT, "the list of buffers is null");
        // SAFETY: the caller's promise.
        let rest = if count == 0 { &[] } else { unsafe { slice::from_raw_parts(list, count) } };
        let mut left: usize = 0;
        for vector in rest {
            ensure!(vector.iov_len == 0 || !vector.iov_base.is_null(), EFAULT, "a buffer is null");
            left = left.saturating_add(vector.iov_len);
        }
        ensure!(isize::try_from(left).is_ok(), EINVAL, "the buffers are larger than memory");
        let mut vectors = Self { rest, offset: 0, left };
        vectors.advance(0);
        Ok(vectors)
    }

    /// What is left of the first buffer. It is empty only at the end.
    #[inline]
    pub fn front(&self) -> &'a [u8] {
        // SAFETY: `new` has the promise, and `advance` has skipped the buffers that may be null.
        self.span().map_or(&[], |(start, length)| unsafe { slice::from_raw_parts(start, length) })
    }

    #[inline]
    pub fn front_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `front`.
        self.span()
            .map_or(&mut [], |(start, length)| unsafe { slice::from_raw_parts_mut(start, length) })
    }

    #[inline]
    pub fn advance(&mut self, length: usize) {
        (self.offset, self.left) = (self.offset + length, self.left - length);
        while let [first, rest @ ..] = self.rest
            && self.offset >= first.iov_len
        {
            (self.rest, self.offset) = (rest, self.offset - first.iov_len);
        }
    }

    /// Copies as much as fits into `room`, and gives that part.
    pub fn gather(mut self, room: &mut [u8]) -> &[u8] {
        let mut filled = 0;
        while self.left > 0 && filled < room.len() {
            let length = self.front().len().min(room.len() - filled);
            room[filled..][..length].copy_from_slice(&self.front()[..length]);
            self.advance(length);
            filled += length;
        }
        &room[..filled]
    }

    /// Copies as much of `bytes` as fits.
    pub fn scatter(mut self, mut bytes: &[u8]) {
        while self.left > 0 && !bytes.is_empty() {
            let front = self.front_mut();
            let length = front.len().min(bytes.len());
            front[..length].copy_from_slice(&bytes[..length]);
            self.advance(length);
            bytes = &bytes[length..];
        }
    }

    #[inline]
    fn span(&self) -> Option<(*mut u8, usize)> {
        let first = self.rest.first()?;
        Some((first.iov_base.cast::<u8>().wrapping_add(self.offset), first.iov_len - self.offset))
    }
}
