//! A connection's alternate path, and the move to it.
//!
//! The side whose retries run out, or whose program says so, moves first. The other follows when
//! a packet arrives along the alternate path.

use ferroce_types::{QpAttributes, Result, error};

use super::QueuePair;
use super::session::Session;
use crate::address::{Destination, Reach};
use crate::{Flow, Platform};

/// An alternate path, ready for use.
pub(super) struct Alternate<P: Platform> {
    destination: Destination,
    link: Option<P::Link>,
    pkey: u16,
}

impl<P: Platform> QueuePair<P> {
    /// Finds the way along the alternate path in `new` to the queue pair `peer`.
    pub(super) fn load_alternate(
        &self,
        new: &QpAttributes,
        peer: u32,
    ) -> Result<Box<Alternate<P>>> {
        let (device, index) = (self.context.device(), new.alternate_pkey_index);
        let pkey = device.port().pkeys.get(usize::from(index)).copied().ok_or_else(|| {
            error!(EINVAL, "{} has no P_Key index {index} for the alternate path", device.name())
        })?;
        let (destination, link) = self.route(&new.alternate_path, peer)?;
        Ok(Box::new(Alternate { destination, link, pkey }))
    }
}

impl<P: Platform> Session<'_, P> {
    /// Takes the alternate link if the transport has moved, or else tells it that there is one.
    pub(super) fn settle_migration(&mut self) {
        if self.state.transport.take_migration()
            && let Some(alternate) = self.state.alternate.take()
        {
            self.state.transport.set_pkey(alternate.pkey);
            self.state.destination = Some(alternate.destination);
            self.set_link(alternate.link);
        }
        if self.state.alternate.is_some() {
            self.state.transport.arm();
        }
    }

    /// Moves to the alternate path if a packet from another host came along it. Returns whether.
    #[cold]
    pub(super) fn follow_peer(&mut self, flow: &Flow) -> bool {
        let along = self.state.alternate.as_ref().is_some_and(|alternate| {
            let Destination { flow: own, reach } = alternate.destination;
            reach == Reach::OtherHost
                && (flow.source, flow.destination) == (own.destination, own.source)
        });
        let moved = along && self.state.transport.migrate(&mut self.surroundings);
        self.settle_migration();
        moved
    }
}
