//! Connecting, accepting and disconnecting. The kernel leaves the queue pair's states to us.

use ferroce_cm::Driving;
use ferroce_types::cm::ConnectionParameters;
use ferroce_types::{QpType, Result};
use ferroce_wire::ucma::{Command, Offer};

use super::id::State;
use super::{Id, QueuePair};

impl Id {
    pub fn attach(&self, queue_pair: &QueuePair, driving: Driving) -> Result<()> {
        let mut state = self.state();
        let ask = |target| state.attributes(self.handle, target);
        driving.begin(self.qp_type, ask, |to, mask| queue_pair.modify(to, mask))?;
        state.queue_pair = Some((queue_pair.clone(), driving));
        Ok(())
    }

    pub fn connect(&self, offer: Offer<'_>) -> Result<()> {
        let state = self.state();
        state.ucma.tell(Command::Connect { id: self.handle, offer: state.with_ece(offer) })
    }

    pub fn accept(&self, offer: Offer<'_>) -> Result<()> {
        let (id, uid, state) = (self.handle, self.token, self.state());
        if self.qp_type != QpType::Ud {
            self.make_ready(&state, Some(&offer.parameters))?;
        }
        let command = Command::Accept { id, uid, offer: Some(state.with_ece(offer)) };
        state.ucma.tell(command).inspect_err(|_| self.stop(&state, false))
    }

    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        self.state().ucma.tell(Command::Reject { id: self.handle, reason: 0, private_data })
    }

    pub fn establish(&self) -> Result<()> {
        self.confirm(&self.state())
    }

    pub fn disconnect(&self) -> Result<()> {
        let state = self.state();
        let queue_pair = state.queue_pair.as_ref();
        self.stop(&state, queue_pair.is_some_and(|(it, _)| it.context.is_iwarp));
        state.ucma.tell(Command::Disconnect { id: self.handle })
    }

    pub(super) fn confirm(&self, state: &State) -> Result<()> {
        state.ucma.tell(Command::Accept { id: self.handle, uid: self.token, offer: None })
    }

    /// Takes the queue pair, if there is one, to RTS. The passive side gives its own depths.
    pub(super) fn make_ready(
        &self,
        state: &State,
        depths: Option<&ConnectionParameters>,
    ) -> Result<()> {
        let Some((queue_pair, driving)) = &state.queue_pair else { return Ok(()) };
        let ask = |target| state.attributes(self.handle, target);
        driving.make_ready(depths, ask, |to, mask| queue_pair.modify(to, mask))
    }

    /// See [`Driving::stop`]. A datagram queue pair goes on.
    pub(super) fn stop(&self, state: &State, close: bool) {
        if self.qp_type != QpType::Ud
            && let Some((queue_pair, _)) = &state.queue_pair
        {
            Driving::stop(close, |to, mask| queue_pair.modify(to, mask));
        }
    }
}

impl State {
    fn with_ece<'a>(&self, offer: Offer<'a>) -> Offer<'a> {
        let driving = self.queue_pair.as_ref().filter(|_| offer.ece.vendor_id == 0);
        Offer { ece: driving.map_or(offer.ece, |(_, driving)| driving.ece), ..offer }
    }
}
