//! An id's multicast groups.

use std::sync::Arc;

use ferroce_cm::EventDetail;
use ferroce_types::cm::{Address, EventKind};
use ferroce_types::{Gid, Result};

use super::Id;
use super::id::Entry;
use crate::{Platform, QueuePair};

/// One call of [`Id::join`].
pub(super) struct Group<P: Platform> {
    /// Names the membership to the state machine, since callers' tokens need not differ.
    serial: u64,
    token: u64,
    send_only: bool,
    attached: Option<(Arc<QueuePair<P>>, Gid)>,
}

impl<P: Platform> Id<P> {
    /// Joins a group. An event with `token` follows; reading it attaches the id's queue pair,
    /// unless the id is to `send_only`.
    pub fn join(&self, address: Address, send_only: bool, token: u64) -> Result<()> {
        self.with(|machine, world, entry| {
            entry.joins += 1;
            machine.join(world, self.key, address, send_only, entry.joins)?;
            entry.groups.push(Group { serial: entry.joins, token, send_only, attached: None });
            Ok(())
        })
    }

    /// Leaves the group last joined at `address`, discards its unread events, and waits until
    /// those that have been read are acknowledged.
    pub fn leave(&self, address: Address) -> Result<()> {
        let serial = self.start_leaving(address)?;
        self.finish_leaving(serial);
        Ok(())
    }

    /// The half of [`leave`](Self::leave) that does not wait. Its result is for the other half.
    pub fn start_leaving(&self, address: Address) -> Result<u64> {
        self.with(|machine, world, entry| {
            let serial = machine.leave(world, self.key, address)?.token;
            entry.groups.extract_if(.., |group| group.serial == serial).for_each(Group::detach);
            entry.channel.extract(|queued| {
                Arc::ptr_eq(&queued.id, &entry.id)
                    && matches!(queued.event.detail, EventDetail::Multicast { token, .. } if token == serial)
            });
            Ok(serial)
        })
    }

    /// The waiting half of [`leave`](Self::leave).
    pub fn finish_leaving(&self, membership: u64) {
        self.await_acknowledgements("leaving a group", Some(membership));
    }
}

impl<P: Platform> Entry<P> {
    /// Acts on a group's event. Returns whether the id is still a member.
    pub(super) fn joined(&mut self, event: &mut ferroce_cm::Event) -> Result<bool> {
        let EventDetail::Multicast { token, parameters } = &mut event.detail else {
            return Ok(true);
        };
        let Some(group) = self.groups.iter_mut().find(|group| group.serial == *token) else {
            return Ok(false);
        };
        *token = group.token;
        if let (Some(queue_pair), Some(route)) = (&self.queue_pair, parameters.address.global)
            && event.kind == EventKind::MulticastJoin
            && !group.send_only
        {
            queue_pair.attach(route.destination)?;
            group.attached = Some((Arc::clone(queue_pair), route.destination));
        }
        Ok(true)
    }
}

impl<P: Platform> Group<P> {
    pub(super) fn detach(self) {
        if let Some((queue_pair, gid)) = self.attached
            && let Err(error) = queue_pair.detach(gid)
        {
            tracing::debug!("leaving group {gid}: {error}");
        }
    }
}
