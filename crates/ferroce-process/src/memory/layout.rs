//! Where a region's bytes are once the program has changed its mappings, and how to reach them.

use std::ptr;
use std::sync::Arc;

use ferroce_transport::Fault;

use super::kept::Kept;
use super::{Span, common, dma, pages};

/// How bytes are reached.
#[derive(Clone, Debug)]
pub enum Way {
    /// The program has them mapped, with the rights that the region needs.
    Direct,
    /// They may vanish unseen, so only the kernel can copy them safely.
    Guarded,
    /// The program has taken rights away.
    Forced,
    /// They are no longer the program's.
    Kept(#[allow(dead_code, reason = "it keeps them mapped")] Arc<Kept>),
    /// There are none: they read as zeros, and what is written is discarded.
    Null,
    /// They could not be kept.
    Lost,
}

impl Way {
    /// Whether the bytes lie in the program's mappings.
    pub fn is_programs(&self) -> bool {
        matches!(self, Self::Direct | Self::Guarded | Self::Forced)
    }
}

/// Bytes of a region that lie together, and are reached in one way.
#[derive(Clone, Debug)]
pub struct Extent {
    offset: usize,
    pub span: Span,
    pub way: Way,
}

impl Extent {
    fn part(&self, span: Span) -> Self {
        Self { offset: self.offset + (span.start - self.span.start), span, way: self.way.clone() }
    }

    /// Has the same bytes start at `address`.
    pub fn move_to(&mut self, address: usize) {
        self.span = address..address + self.span.len();
    }
}

/// A region's extents, in order.
#[derive(Debug)]
pub struct Layout(Vec<Extent>);

impl Layout {
    pub fn new(span: Span, way: Way) -> Self {
        Self(vec![Extent { offset: 0, span, way }])
    }

    /// Whether it is just `span`, and a plain copy reaches it.
    pub fn is_plainly(&self, span: &Span) -> bool {
        matches!(&self.0[..], [Extent { span: only, way: Way::Direct, .. }] if only == span)
    }

    /// Whether it has no bytes behind it.
    pub fn is_null(&self) -> bool {
        matches!(&self.0[..], [Extent { way: Way::Null, .. }])
    }

    /// The parts of `span` where it has bytes whose way is `wanted`.
    pub fn within(&self, span: &Span, wanted: fn(&Way) -> bool) -> impl Iterator<Item = Span> {
        self.0.iter().filter(move |it| wanted(&it.way)).filter_map(move |it| common(&it.span, span))
    }

    /// Applies `change` to what [`within`](Self::within) finds.
    pub fn change(&mut self, span: &Span, wanted: fn(&Way) -> bool, change: impl Fn(&mut Extent)) {
        for extent in std::mem::take(&mut self.0) {
            let Some(inside) = common(&extent.span, span).filter(|_| wanted(&extent.way)) else {
                self.push(extent);
                continue;
            };
            let mut changed = extent.part(inside.clone());
            change(&mut changed);
            self.push(extent.part(extent.span.start..inside.start));
            self.push(changed);
            self.push(extent.part(inside.end..extent.span.end));
        }
    }

    fn push(&mut self, extent: Extent) {
        match self.0.last_mut() {
            _ if extent.span.is_empty() => {}
            Some(last)
                if last.span.end == extent.span.start
                    && extent.way.is_programs()
                    && std::mem::discriminant(&last.way) == std::mem::discriminant(&extent.way) =>
            {
                last.span.end = extent.span.end;
            }
            _ => self.0.push(extent),
        }
    }

    /// For each part of a range: how far into the range it is, where it lies, and its way.
    fn parts(&self, offset: usize, length: usize) -> impl Iterator<Item = (usize, Span, &Way)> {
        let first = self.0.partition_point(|it| it.offset + it.span.len() <= offset);
        self.0[first..].iter().map_while(move |it| {
            let part = common(&(it.offset..it.offset + it.span.len()), &(offset..offset + length))?;
            let start = it.span.start + (part.start - it.offset);
            Some((part.start - offset, start..start + part.len(), &it.way))
        })
    }

    /// Where a range starts, if one system call can reach all of it; and whether that may fail.
    pub fn in_one_piece(&self, offset: usize, length: usize) -> Option<(usize, bool)> {
        let (mut start, mut guarded) = (None, false);
        for (done, span, way) in self.parts(offset, length) {
            if *start.get_or_insert(span.start) + done != span.start
                || matches!(way, Way::Forced | Way::Null | Way::Lost)
            {
                return None;
            }
            guarded |= matches!(way, Way::Guarded);
        }
        Some((start?, guarded))
    }

    /// # Safety
    /// `into` must be writable for `length` bytes, and lie outside the region.
    pub unsafe fn read(&self, offset: usize, into: *mut u8, length: usize) -> Result<(), Fault> {
        self.parts(offset, length).try_for_each(|(done, span, way)| {
            let (from, into) = (ptr::with_exposed_provenance(span.start), into.wrapping_add(done));
            // SAFETY: the caller vouches for `into`, and the way for `from`.
            unsafe {
                match way {
                    Way::Direct | Way::Kept(_) => dma::copy(from, into, span.len()),
                    Way::Guarded => pages::guarded_copy(from, into, span.len())?,
                    Way::Forced => pages::forced_copy(span.start, into, span.len(), false)?,
                    Way::Null => into.write_bytes(0, span.len()),
                    Way::Lost => return Err(Fault::Local),
                }
            }
            Ok(())
        })
    }

    /// # Safety
    /// `from` must be readable for `length` bytes, and lie outside the region, which is writable.
    pub unsafe fn write(&self, offset: usize, from: *const u8, length: usize) -> Result<(), Fault> {
        self.parts(offset, length).try_for_each(|(done, span, way)| {
            let (from, into) =
                (from.wrapping_add(done), ptr::with_exposed_provenance_mut(span.start));
            let tail = dma::tail_length(span.start, span.len());
            let mut steps = [(0, span.len() - tail), (span.len() - tail, tail)].into_iter();
            // SAFETY: the caller vouches for `from`, and the way for `into`.
            unsafe {
                match way {
                    Way::Direct | Way::Kept(_) => dma::deliver(from, into, span.len()),
                    Way::Guarded => steps.try_for_each(|(at, length)| {
                        pages::guarded_copy(from.add(at), into.wrapping_add(at), length)
                    })?,
                    Way::Forced => steps.try_for_each(|(at, length)| {
                        pages::forced_copy(span.start + at, from.add(at).cast_mut(), length, true)
                    })?,
                    Way::Null => {}
                    Way::Lost => return Err(Fault::Local),
                }
            }
            Ok(())
        })
    }
}
