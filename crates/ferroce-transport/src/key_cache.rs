//! A queue pair's checked access to registered memory.

use std::sync::Arc;

use ferroce_types::{Access, RemoteAddress, Sge};

use crate::keys::Grant;
use crate::{BriefGuard, Fault, Gather, KeyTable, Memory, Payload, Piece};

/// Each deregistration looks through them all.
const MOST_GRANTS: usize = 4096;
const REMOTE: Access = Access::REMOTE_WRITE.union(Access::REMOTE_READ).union(Access::REMOTE_ATOMIC);

/// The grants that one queue pair has used. Keys are random, so each is its own hash.
pub(crate) struct KeyCache<M> {
    qp: u32,
    /// Empty, or a power of two long and at most half full. A grant is in the first free place from
    /// its own on.
    grants: Vec<Option<Arc<Grant<M>>>>,
    count: usize,
}

impl<M: Memory> KeyCache<M> {
    pub(crate) fn new(qp: u32) -> Self {
        Self { qp, grants: Vec::new(), count: 0 }
    }

    pub(crate) fn forget_withdrawn(&mut self) {
        let mut grants: Vec<_> = self.grants.drain(..).flatten().collect();
        grants.retain(|grant| grant.is_valid());
        grants.truncate(MOST_GRANTS / 2);
        self.grants.resize((3 * grants.len() + 3).next_power_of_two(), None);
        self.count = 0;
        grants.into_iter().for_each(|grant| _ = self.insert(grant));
    }

    pub(crate) fn clear(&mut self) {
        *self = Self::new(self.qp);
    }

    /// Access on behalf of the protection domain `domain`.
    #[inline]
    pub(crate) fn within<'a>(&'a mut self, table: &'a KeyTable<M>, domain: u32) -> Keys<'a, M> {
        Keys { cache: self, table, domain }
    }

    /// The memory of `range`, if it lies in a region that allows this. It logs nothing.
    #[inline(always)]
    pub(crate) fn region(
        &mut self,
        table: &KeyTable<M>,
        domain: u32,
        range: Sge,
        right: Access,
    ) -> Option<(&M, u64)> {
        let grant = self.grant(table, range.key)?;
        let allows = grant.domain == domain && !grant.is_window && grant.access.contains(right);
        Some((grant.memory(), grant.locate(range.address, range.length.into()).filter(|_| allows)?))
    }

    #[inline(always)]
    fn grant(&mut self, table: &KeyTable<M>, key: u32) -> Option<&Grant<M>> {
        let mut place = self.wrap(key as usize >> 8);
        loop {
            match self.grants.get(place) {
                Some(Some(grant)) if grant.key == key && grant.is_valid() => break,
                Some(Some(_)) => place = self.wrap(place + 1),
                _ => return self.load(table, key),
            }
        }
        self.grants[place].as_deref()
    }

    #[inline(always)]
    fn wrap(&self, place: usize) -> usize {
        place & self.grants.len().wrapping_sub(1)
    }

    #[cold]
    fn load(&mut self, table: &KeyTable<M>, key: u32) -> Option<&Grant<M>> {
        let grant = table.look_up(key, self.qp)?;
        if 2 * self.count >= self.grants.len() {
            self.forget_withdrawn();
        }
        Some(self.insert(grant))
    }

    fn insert(&mut self, grant: Arc<Grant<M>>) -> &Grant<M> {
        let mut place = self.wrap(grant.key as usize >> 8);
        while self.grants[place].is_some() {
            place = self.wrap(place + 1);
        }
        self.count += 1;
        self.grants[place].insert(grant)
    }
}

/// A checked range of registered memory.
pub(crate) struct Span<'a, M> {
    pub(crate) memory: &'a M,
    pub(crate) offset: u64,
    pub(crate) length: u32,
    /// Keeps the window open that it lies in.
    pub(crate) window: Option<BriefGuard<'a, ()>>,
    region_key: u32,
}

impl<M: Memory> Gather<M> for Span<'_, M> {
    #[inline]
    fn for_each(
        self,
        mut sink: impl FnMut(Piece<'_, M>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let Self { memory, offset, length, region_key: key, .. } = self;
        sink(Piece::Memory { memory, offset, length, key })
    }
}

/// The keys of one protection domain, as one queue pair sees them.
pub(crate) struct Keys<'a, M> {
    cache: &'a mut KeyCache<M>,
    table: &'a KeyTable<M>,
    domain: u32,
}

impl<M: Memory> Keys<'_, M> {
    /// Checks a peer's access, and logs a refusal.
    #[inline]
    pub(crate) fn remote(
        &mut self,
        remote: RemoteAddress,
        length: u32,
        right: Access,
    ) -> Option<Span<'_, M>> {
        self.check(Sge { address: remote.address, length, key: remote.key }, right)
    }

    /// The first address that `key` covers, or 0 if it is unknown.
    pub(crate) fn start(&mut self, key: u32) -> u64 {
        self.cache.grant(self.table, key).map_or(0, |grant| grant.start)
    }

    /// Checks access to `range`, and logs a refusal.
    pub(crate) fn check(&mut self, range: Sge, right: Access) -> Option<Span<'_, M>> {
        let qp = self.cache.qp;
        let cause = match self.cache.grant(self.table, range.key) {
            None => "the key is not registered",
            Some(grant) if grant.domain != self.domain => "the key is in another protection domain",
            Some(grant) if grant.is_window && !right.intersects(REMOTE) => {
                "a window's key is for peers only"
            }
            Some(grant) if !grant.access.contains(right) => "the key lacks that right",
            Some(grant) => match grant.locate(range.address, range.length.into()) {
                Some(offset) => {
                    let (memory, region_key) = (grant.memory(), grant.region_key());
                    let (length, window) =
                        (range.length, grant.is_window.then(|| grant.in_use.lock()));
                    if grant.is_valid() {
                        return Some(Span { memory, offset, length, window, region_key });
                    }
                    "the key has just been invalidated"
                }
                None => "the range is outside the region",
            },
        };
        log_refusal(qp, range, right, cause);
        None
    }

    /// Copies `payload`, less its first `skip` bytes, into `list` from the byte `position` on.
    #[inline]
    pub(crate) fn scatter(
        &mut self,
        list: impl Iterator<Item = Sge>,
        position: u32,
        payload: &impl Payload<M>,
        mut skip: u32,
    ) -> Result<(), Fault> {
        for range in narrow(list, position, payload.length() - skip) {
            let span = self.check(range, Access::LOCAL_WRITE).ok_or(Fault::Local)?;
            payload.copy_to(skip, range.length, span.memory, span.offset)?;
            skip += range.length;
        }
        Ok(())
    }
}

/// The `length` bytes of a scatter or gather list that start at its byte `position`.
#[inline]
pub(crate) fn narrow(
    list: impl Iterator<Item = Sge>,
    mut position: u32,
    mut length: u32,
) -> impl Iterator<Item = Sge> {
    list.filter_map(move |sge| {
        let skipped = position.min(sge.length);
        let taken = length.min(sge.length - skipped);
        position -= skipped;
        length -= taken;
        let address = sge.address.saturating_add(skipped.into());
        (taken > 0).then_some(Sge { address, length: taken, key: sge.key })
    })
}

#[cold]
fn log_refusal(qp: u32, range: Sge, right: Access, cause: &str) {
    let Sge { address, length, key } = range;
    let right = right.iter_names().next().map_or("local read", |(name, _)| name);
    tracing::warn!("QP {qp:#x}: {right} of {length} bytes at {address:#x}, key {key:#x}: {cause}");
}
