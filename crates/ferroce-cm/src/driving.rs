//! What librdmacm does to an id's queue pair, whichever connection manager has the id.

use ferroce_types::cm::{ConnectionParameters, Ece};
use ferroce_types::{Access, QpAttributes, QpMask, QpState, QpType, Result, ensure};

/// How an id takes its queue pair through the states. The default is librdmacm's way.
///
/// In the methods, `ask` gives the connection manager's attributes for a state, and `modify`
/// changes the queue pair.
#[derive(Clone, Copy, Debug, Default)]
pub struct Driving {
    /// The peer's rights, in place of those that the connection's depths imply.
    pub access: Option<Access>,
    /// The code of the peer's pause when it finds no receive, in place of the longest.
    pub min_rnr_timer: Option<u8>,
    /// The vendor options to offer. None are by default.
    pub ece: Ece,
}

impl Driving {
    /// Takes a new queue pair to INIT, or on to RTS if it carries datagrams.
    pub fn begin(
        &self,
        qp_type: QpType,
        ask: impl FnOnce(QpState) -> Result<(QpAttributes, QpMask)>,
        modify: impl Fn(&QpAttributes, QpMask) -> Result<()>,
    ) -> Result<()> {
        let (attributes, mask) = ask(QpState::Init)?;
        modify(&self.adjust(attributes), mask)?;
        if qp_type == QpType::Ud {
            modify(&only(QpState::ReadyToReceive), QpMask::STATE)?;
            modify(&only(QpState::ReadyToSend), QpMask::STATE | QpMask::SQ_PSN)?;
        }
        Ok(())
    }

    /// Takes it through INIT, RTR and RTS. The passive side gives its own `depths`.
    pub fn make_ready(
        &self,
        depths: Option<&ConnectionParameters>,
        mut ask: impl FnMut(QpState) -> Result<(QpAttributes, QpMask)>,
        modify: impl Fn(&QpAttributes, QpMask) -> Result<()>,
    ) -> Result<()> {
        for state in [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend] {
            let (mut attributes, mask) = ask(state)?;
            if let Some(depths) = depths {
                attributes.responder_resources = depths.responder_resources;
                attributes.initiator_depth = depths.initiator_depth;
            }
            modify(&self.adjust(attributes), mask)?;
        }
        Ok(())
    }

    /// Checks the vendor options that a reply came with against those that were offered.
    pub fn check_reply(offered: Ece, answered: Ece) -> Result<()> {
        let vendor = answered.vendor_id;
        let known = vendor == 0 || vendor == offered.vendor_id;
        ensure!(known, EINVAL, "the peer answered with the ECE of vendor {vendor:#08x}");
        Ok(())
    }

    /// Flushes it. On iWARP that would reset the stream, so to `close` that it drains instead.
    pub fn stop(close: bool, modify: impl FnOnce(&QpAttributes, QpMask) -> Result<()>) {
        let state = if close { QpState::SendQueueDrained } else { QpState::Error };
        if let Err(error) = modify(&only(state), QpMask::STATE) {
            tracing::debug!("an id's queue pair did not go to {state}: {error}");
        }
    }

    fn adjust(&self, given: QpAttributes) -> QpAttributes {
        let access = self.access.unwrap_or(given.access);
        let min_rnr_timer = self.min_rnr_timer.unwrap_or(given.min_rnr_timer);
        QpAttributes { access, min_rnr_timer, ..given }
    }
}

fn only(state: QpState) -> QpAttributes {
    QpAttributes { state, ..QpAttributes::default() }
}
