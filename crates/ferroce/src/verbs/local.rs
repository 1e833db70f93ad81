//! The local memory of a request.

use super::{Buffer, ProtectionDomain, RegionSlice, Sge};
use crate::Result;
use crate::backend::Data;
use crate::error::require;
use crate::macros::debug_by;

/// What a send or a WRITE takes its bytes from. It is made, usually implicitly, from one of these:
///
/// - a [`Buffer`], which comes back in the completion;
/// - a [`RegionSlice`];
/// - a byte slice, which is copied *inline* while the request is posted, and so must be within the
///   queue pair's [`inline_bytes`](super::QpOptions::inline_bytes).
pub struct Source<'a>(pub(super) Local<'a>);

/// What a receive, a READ or an atomic puts its bytes into: a [`Buffer`] or a [`RegionSlice`].
pub struct Sink<'a>(pub(super) Local<'a>);

pub(crate) enum Local<'a> {
    Owned(Owned),
    Inline(&'a [u8]),
    Raw(&'a [Sge]),
}

/// Memory that a request keeps until it completes.
pub(crate) enum Owned {
    Buffer(Buffer),
    Slice(RegionSlice),
}

impl<'a> Source<'a> {
    /// A gather list, with keys from [`MemoryRegion::local_key`](super::MemoryRegion::local_key).
    ///
    /// # Safety
    ///
    /// Until the request is known to have ended, or its queue pair is gone, the listed memory must
    /// stay registered, and no `&mut` to it may be live. For a datagram, the address handle must
    /// live that long too. The list itself is copied when the request is posted.
    #[inline]
    pub unsafe fn raw(list: &'a [Sge]) -> Self {
        Self(Local::Raw(list))
    }
}

impl<'a> Sink<'a> {
    /// A scatter list, with keys from [`MemoryRegion::local_key`](super::MemoryRegion::local_key).
    ///
    /// # Safety
    ///
    /// Until the request is known to have ended, or its queue is gone, the listed memory must stay
    /// registered, and no reference to it may be live other than to atomics. The list itself is
    /// copied when the request is posted.
    #[inline]
    pub unsafe fn raw(list: &'a [Sge]) -> Self {
        Self(Local::Raw(list))
    }

    /// No memory, for a receive that only a WRITE with immediate or an empty message will use.
    #[inline]
    pub fn empty() -> Self {
        Self(Local::Raw(&[]))
    }
}

macro_rules! conversions {
    ($($from:ty => $to:ident, |$value:ident| $local:expr;)+) => {
        $(impl<'a> From<$from> for $to<'a> {
            #[inline]
            fn from($value: $from) -> Self {
                Self($local)
            }
        })+
    };
}

conversions! {
    Buffer => Source, |buffer| Local::Owned(Owned::Buffer(buffer));
    Buffer => Sink, |buffer| Local::Owned(Owned::Buffer(buffer));
    RegionSlice => Source, |slice| Local::Owned(Owned::Slice(slice));
    RegionSlice => Sink, |slice| Local::Owned(Owned::Slice(slice));
    &'a [u8] => Source, |bytes| Local::Inline(bytes);
}

impl<'a, const N: usize> From<&'a [u8; N]> for Source<'a> {
    #[inline]
    fn from(bytes: &'a [u8; N]) -> Self {
        Self(Local::Inline(bytes))
    }
}

debug_by!(Source<'_>);
debug_by!(Sink<'_>);

impl<'a> Local<'a> {
    #[inline]
    pub fn length(&self) -> u64 {
        match self {
            Self::Owned(owned) => owned.entry().length.into(),
            Self::Inline(bytes) => bytes.len() as u64,
            Self::Raw(list) => list.iter().map(|entry| u64::from(entry.length)).sum(),
        }
    }

    /// Checks what a device would not, or only by breaking the connection.
    #[inline(always)]
    pub fn check(&self, domain: &ProtectionDomain, sges: u32, inline_bytes: u32) -> Result<()> {
        match self {
            Self::Owned(owned) => {
                require!(owned.domain() == domain, "the memory is of another protection domain");
            }
            Self::Inline(bytes) => require!(
                bytes.len() <= inline_bytes as usize,
                MessageTooLarge,
                "{} bytes exceed the queue pair's {inline_bytes} inline bytes: send a Buffer",
                bytes.len()
            ),
            Self::Raw(list) => {
                require!(list.len() <= sges as usize, "the queue takes lists of {sges} entries");
            }
        }
        Ok(())
    }

    /// Parts what the device is told from what must be kept. `room` holds a list of one.
    #[inline(always)]
    pub fn split(self, room: &'a mut [Sge; 1]) -> (Data<'a>, Option<Owned>) {
        (self.data(room), self.into_owned())
    }

    #[inline(always)]
    pub fn data(&self, room: &'a mut [Sge; 1]) -> Data<'a> {
        match self {
            Self::Owned(owned) => {
                room[0] = owned.entry();
                // Some devices read a length of 0 as 2 GiB.
                Data::Listed(&room[..usize::from(room[0].length > 0)])
            }
            Self::Inline(bytes) => Data::Inline(bytes),
            Self::Raw(list) => Data::Listed(list),
        }
    }

    #[inline(always)]
    pub fn into_owned(self) -> Option<Owned> {
        if let Self::Owned(owned) = self { Some(owned) } else { None }
    }

    #[inline(always)]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.into_owned()?.into_buffer()
    }
}

impl Owned {
    #[inline]
    fn entry(&self) -> Sge {
        match self {
            Self::Buffer(buffer) => buffer.entry(),
            Self::Slice(slice) => slice.entry,
        }
    }

    #[inline]
    fn domain(&self) -> &ProtectionDomain {
        match self {
            Self::Buffer(buffer) => &buffer.registration.domain,
            Self::Slice(slice) => &slice.registration.domain,
        }
    }

    #[inline(always)]
    pub fn into_buffer(self) -> Option<Buffer> {
        match self {
            Self::Buffer(buffer) => Some(buffer),
            Self::Slice(_) => None,
        }
    }
}
