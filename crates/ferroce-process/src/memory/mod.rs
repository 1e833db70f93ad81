//! The process's memory, as the device reaches it.
//!
//! Linux pins the pages of a region. Nothing can be pinned from user space, so the C library tells
//! [`changes`] what the program is about to do to its mappings, and the region's pages are moved
//! out of the way or followed.

pub mod changes;
mod dma;
mod kept;
mod layout;
mod pages;
mod region;
mod watch;

pub use pages::page_size;
pub use region::Region;
pub use watch::Watch;

/// Addresses in this process.
pub type Span = std::ops::Range<usize>;

/// What two spans have in common, if anything.
fn common(one: &Span, other: &Span) -> Option<Span> {
    Some(one.start.max(other.start)..one.end.min(other.end)).filter(|span| !span.is_empty())
}
