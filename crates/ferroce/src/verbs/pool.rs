//! Buffers that find their own way back.

use std::sync::Arc;

use ferroce_engine::BriefLock;

use super::{Buffer, ProtectionDomain};
use crate::Result;
use crate::macros::debug_by;
use crate::sync::{Birth, check_birth};

/// Buffers of one size, each of which comes back to the pool when it is dropped.
///
/// So do those of operations that fail or are cancelled, once the device has let go of them. A
/// clone is another handle to the same pool.
#[derive(Clone)]
pub struct BufferPool(Arc<Shelf>);

pub(super) struct Shelf {
    free: BriefLock<Vec<Buffer>>,
    domain: ProtectionDomain,
    count: usize,
    capacity: usize,
    birth: Birth,
}

impl Shelf {
    pub fn put(&self, buffer: impl FnOnce() -> Buffer) {
        if !self.birth.is_inherited() {
            self.free.lock().push(buffer());
        }
    }
}

impl ProtectionDomain {
    /// Makes a pool of `count` buffers of `capacity` bytes, with one registration.
    pub fn create_pool(&self, count: usize, capacity: usize) -> Result<BufferPool> {
        let (free, domain, birth) = (BriefLock::default(), self.clone(), Birth::now());
        let pool = BufferPool(Arc::new(Shelf { free, domain, count, capacity, birth }));
        pool.grow().map(|()| pool)
    }
}

impl BufferPool {
    /// A free buffer, if there is one, with all of it in view. It holds what it held last.
    #[inline]
    pub fn try_take(&self) -> Option<Buffer> {
        if self.0.birth.is_inherited() { None } else { self.0.free.lock().pop() }
    }

    /// A buffer. If none is free, the pool first grows by as many as it began with.
    #[inline]
    pub fn take(&self) -> Result<Buffer> {
        loop {
            match self.try_take() {
                Some(buffer) => return Ok(buffer),
                None => self.grow()?,
            }
        }
    }

    /// How many buffers are free.
    pub fn available(&self) -> usize {
        if self.0.birth.is_inherited() { 0 } else { self.0.free.lock().len() }
    }

    fn grow(&self) -> Result<()> {
        let Shelf { free, domain, count, capacity, birth } = &*self.0;
        check_birth(*birth)?;
        let buffers = domain.create_buffers_on(Arc::downgrade(&self.0), *count, *capacity)?;
        free.lock().extend(buffers);
        Ok(())
    }
}

debug_by!(BufferPool: available);
