//! Changes a queue pair's attributes, and finds the link for its path.

use ferroce_types::{
    AddressVector, Error, QpAttributes, QpMask, QpState, Result, bail, ensure, limits,
};

use super::QueuePair;
use super::session::Session;
use crate::Platform;
use crate::address::{Destination, Reach};
use crate::blocks::block_of;

impl<P: Platform> QueuePair<P> {
    /// Changes the attributes that `mask` names, and perhaps the state. On failure nothing changes.
    pub fn modify(&self, new: &QpAttributes, mask: QpMask) -> Result<()> {
        self.context.check_usable()?;
        ensure!(self.is_open(), EINVAL, "the queue pair was destroyed");
        if self.is_checked {
            self.admit_attributes(new, mask)?;
        }
        let (to, peer) = {
            let transport = &self.state.lock().transport;
            (transport.check_modify(new, mask)?, transport.destination_qp())
        };
        let explain = |error: Error| {
            Error::new(error.errno(), format!("modify_qp to {to}: {}", error.cause()))
        };
        let pkey = self.check_port(new, mask).map_err(explain)?;
        // Finding a link can take long, so no lock is held meanwhile.
        let new_peer = if mask.contains(QpMask::DEST_QPN) { new.destination_qp } else { peer };
        let route = mask.contains(QpMask::AV).then(|| self.route(&new.path, new_peer));
        let route = route.transpose().map_err(explain)?;
        let alternate = mask.contains(QpMask::ALT_PATH).then(|| self.load_alternate(new, new_peer));
        let alternate = alternate.transpose().map_err(explain)?;

        let mut session = self.settled_session();
        ensure!(self.is_open(), EINVAL, "the queue pair was destroyed");
        session.finish();
        let Session { state, surroundings } = &mut session;
        state.transport.modify(surroundings, new, mask)?;
        if let Some(pkey) = pkey {
            state.transport.set_pkey(pkey);
        }
        if let Some((destination, link)) = route {
            state.destination = Some(destination);
            session.set_link(link);
        }
        session.settle_migration();
        if alternate.is_some() || to == QpState::Reset {
            session.state.alternate = alternate;
            session.settle_migration();
        }
        if to == QpState::Reset {
            session.withdraw(peer);
            session.replace_link(None);
            session.state.destination = None;
            // As on adapters, its next life does not begin with old completions.
            let queues = self.send_completions.iter().chain(&self.receive_completions);
            queues.for_each(|queue| queue.discard(self.number));
        }
        self.engine.check(|checker| checker.modify(self.number, new, mask));
        tracing::debug!("QP {:#x} is in {to}", self.number);
        Ok(())
    }

    /// Checks the attributes that depend on the port, and returns the new partition key.
    fn check_port(&self, new: &QpAttributes, mask: QpMask) -> Result<Option<u16>> {
        let device = self.context.device();
        let name = device.name();
        if mask.contains(QpMask::PORT) {
            ensure!(new.port == limits::PORT, EINVAL, "{name} has no port {}", new.port);
        }
        if mask.contains(QpMask::ALT_PATH) {
            let port = new.alternate_port;
            ensure!(
                port == limits::PORT,
                EINVAL,
                "{name} has no port {port} for the alternate path"
            );
        }
        if !mask.contains(QpMask::PKEY_INDEX) {
            return Ok(None);
        }
        let Some(&pkey) = device.port().pkeys.get(usize::from(new.pkey_index)) else {
            bail!(EINVAL, "{name} has no P_Key index {}", new.pkey_index);
        };
        Ok(Some(pkey))
    }

    /// Finds the way to the queue pair `peer`. There is no link if no local process has it.
    pub(super) fn route(
        &self,
        path: &AddressVector,
        peer: u32,
    ) -> Result<(Destination, Option<P::Link>)> {
        let device = self.context.device();
        let mut destination = self.engine.resolve(device, path)?;
        let link = match destination.reach {
            Reach::Group => bail!(EINVAL, "a connection cannot lead to a multicast group"),
            Reach::Nowhere => return Ok((destination, None)),
            Reach::ThisHost => self.engine.block_link(block_of(peer))?,
            Reach::OtherHost => {
                let flow = &mut destination.flow;
                if flow.flow_label == 0 {
                    flow.flow_label =
                        ferroce_wire::grh::flow_label_of_queue_pairs(self.number, peer);
                }
                Some(self.engine.wire_link(flow, self.qp_type, peer)?)
            }
        };
        if link.is_none() {
            tracing::warn!("no process of this host has QP {peer:#x}");
        }
        Ok((destination, link))
    }
}
