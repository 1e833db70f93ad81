//! Memory windows.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use ferroce_engine::WindowKind;

use super::ProtectionDomain;
use super::region::Registration;
use crate::Result;
use crate::backend::{Raw, on};
use crate::macros::debug_by;
use crate::sync::lock;

/// Gives peers access to part of a region, cheaply and revocably (`ibv_mw`).
///
/// It is bound with [`SendRequest::bind`](super::SendRequest::bind). Every region that it has been
/// bound to stays registered until it is dropped.
#[derive(Clone)]
pub struct MemoryWindow(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub raw: Raw!(Window),
    pub domain: ProtectionDomain,
    key: u32,
    bindings: AtomicU8,
    regions: Mutex<Vec<Arc<Registration>>>,
}

impl ProtectionDomain {
    /// Makes an unbound window of type 2, for the peer of the queue pair that binds it. It is
    /// unbound by [`invalidate`](super::SendRequest::invalidate), or by that peer.
    pub fn create_window(&self) -> Result<MemoryWindow> {
        self.allocate_window(WindowKind::Type2)
    }

    /// Makes an unbound window of type 1, for all peers of the domain. Each binding replaces the
    /// last, and one to an empty slice unbinds it.
    pub fn create_type_1_window(&self) -> Result<MemoryWindow> {
        self.allocate_window(WindowKind::Type1)
    }

    fn allocate_window(&self, kind: WindowKind) -> Result<MemoryWindow> {
        let raw = on!(self.raw(), |domain, wrap| wrap(domain.create_window(kind)?));
        let (key, domain) = (on!(&raw, |window| window.key()), self.clone());
        let (bindings, regions) = (AtomicU8::new((key as u8).wrapping_add(1)), Mutex::default());
        Ok(MemoryWindow(Arc::new(Inner { raw, domain, key, bindings, regions })))
    }
}

impl MemoryWindow {
    /// The top 24 bits name the window. The rest differs from one binding to the next.
    pub(super) fn next_key(&self) -> u32 {
        self.0.key & !0xff | u32::from(self.0.bindings.fetch_add(1, Relaxed))
    }

    pub(super) fn keep(&self, region: &Arc<Registration>) {
        let mut regions = lock(&self.0.regions);
        if !regions.iter().any(|kept| Arc::ptr_eq(kept, region)) {
            regions.push(region.clone());
        }
    }
}

debug_by!(MemoryWindow);
