//! Connecting, accepting and disconnecting. The kernel leaves the queue pair's states to us.

use ferroce_types::cm::ConnectionParameters;
use ferroce_types::{Access, QpAttributes, QpMask, QpState, QpType, Result};
use ferroce_wire::ucma::{Command, Offer};

use super::id::State;
use super::{Id, QueuePair};

impl Id {
    /// Takes `queue_pair` to INIT, or on to RTS if it carries datagrams. `access` overrides the
    /// rights that the connection would give.
    pub fn attach(&self, queue_pair: &QueuePair, access: Option<Access>) -> Result<()> {
        let mut state = self.state();
        self.initialize(&state, queue_pair, access)?;
        if self.qp_type == QpType::Ud {
            queue_pair.modify(&only(QpState::ReadyToReceive), QpMask::STATE)?;
            queue_pair.modify(&only(QpState::ReadyToSend), QpMask::STATE | QpMask::SQ_PSN)?;
        }
        state.queue_pair = Some((queue_pair.clone(), access));
        Ok(())
    }

    pub fn connect(&self, offer: Offer<'_>) -> Result<()> {
        self.state().ucma.tell(Command::Connect { id: self.handle, offer })
    }

    pub fn accept(&self, offer: Offer<'_>) -> Result<()> {
        let (id, uid, state) = (self.handle, self.token, self.state());
        if self.qp_type != QpType::Ud {
            self.make_ready(&state, Some(offer.parameters))?;
        }
        let command = Command::Accept { id, uid, offer: Some(offer) };
        state.ucma.tell(command).inspect_err(|_| self.flush(&state))
    }

    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        self.state().ucma.tell(Command::Reject { id: self.handle, reason: 0, private_data })
    }

    pub fn establish(&self) -> Result<()> {
        self.confirm(&self.state())
    }

    pub fn disconnect(&self) -> Result<()> {
        let state = self.state();
        self.flush(&state);
        state.ucma.tell(Command::Disconnect { id: self.handle })
    }

    pub(super) fn confirm(&self, state: &State) -> Result<()> {
        state.ucma.tell(Command::Accept { id: self.handle, uid: self.token, offer: None })
    }

    /// Takes the queue pair, if there is one, to RTS. The passive side gives its own depths.
    pub(super) fn make_ready(
        &self,
        state: &State,
        depths: Option<ConnectionParameters>,
    ) -> Result<()> {
        let Some((queue_pair, access)) = &state.queue_pair else { return Ok(()) };
        self.initialize(state, queue_pair, *access)?;
        for target in [QpState::ReadyToReceive, QpState::ReadyToSend] {
            let (mut attributes, mask) = state.attributes(self.handle, target)?;
            if let Some(depths) = depths {
                attributes.responder_resources = depths.responder_resources;
                attributes.initiator_depth = depths.initiator_depth;
            }
            queue_pair.modify(&attributes, mask)?;
        }
        Ok(())
    }

    /// Puts a connected queue pair in the error state.
    pub(super) fn flush(&self, state: &State) {
        if self.qp_type != QpType::Ud
            && let Some((queue_pair, _)) = &state.queue_pair
            && let Err(error) = queue_pair.modify(&only(QpState::Error), QpMask::STATE)
        {
            tracing::debug!("{error}");
        }
    }

    fn initialize(
        &self,
        state: &State,
        queue_pair: &QueuePair,
        access: Option<Access>,
    ) -> Result<()> {
        let (mut attributes, mask) = state.attributes(self.handle, QpState::Init)?;
        attributes.access = access.unwrap_or(attributes.access);
        queue_pair.modify(&attributes, mask)
    }
}

fn only(state: QpState) -> QpAttributes {
    QpAttributes { state, ..QpAttributes::default() }
}
