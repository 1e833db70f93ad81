//! Connecting, and the id's hold on its queue pair.

use std::sync::Arc;

use ferroce_cm::{Driving, Offer};
use ferroce_types::cm::{ConnectionParameters, Ece, PortSpace};
use ferroce_types::{AsyncEventKind, QpAttributes, QpMask, QpState, QpType, Result, ensure};

use super::Id;
use super::id::Entry;
use super::world::World;
use crate::{Platform, QueuePair};

const REJECT_BY_CONSUMER: u16 = 28;
const REJECT_VENDOR_OPTION: u16 = 35;

impl<P: Platform> Id<P> {
    /// Binds a new queue pair to the id, which must have a device, as `rdma_create_qp` does. A
    /// connected one goes to INIT, and gets its rights from the connection. UD goes on to RTS.
    pub fn bind_queue_pair(&self, queue_pair: &Arc<QueuePair<P>>) -> Result<()> {
        self.adopt_queue_pair(queue_pair, Driving::default())
    }

    /// Like [`bind_queue_pair`](Self::bind_queue_pair), for a queue pair in RESET or INIT that is
    /// to be driven in another way.
    pub fn adopt_queue_pair(&self, queue_pair: &Arc<QueuePair<P>>, driving: Driving) -> Result<()> {
        self.with(|machine, world, entry| {
            entry.take_queue_pair(machine, world, queue_pair, driving)
        })
    }

    /// Changes which queue pair the id drives, and does nothing to either.
    pub fn replace_queue_pair(&self, queue_pair: Option<Arc<QueuePair<P>>>) -> Result<()> {
        self.with(|_, _, entry| {
            (entry.queue_pair, entry.driving) = (queue_pair, Driving::default());
            Ok(())
        })
    }

    /// The queue pair that the id drives.
    pub fn queue_pair(&self) -> Option<Arc<QueuePair<P>>> {
        self.with(|_, _, entry| Ok(entry.queue_pair.clone())).ok()?
    }

    /// The attributes that take a queue pair that the program drives itself to `state`.
    pub fn qp_attributes(&self, state: QpState) -> Result<(QpAttributes, QpMask)> {
        self.with(|machine, world, _| machine.qp_attributes(world, self.key, state))
    }

    /// Asks for a connection, or for a datagram service's address. An event follows.
    ///
    /// `None`, or a depth of 0xFF, takes the defaults. The id's queue pair, if it has one, stands
    /// in for the one in `parameters`.
    pub fn connect(
        &self,
        parameters: Option<ConnectionParameters>,
        private_data: &[u8],
    ) -> Result<()> {
        self.with(|machine, world, entry| {
            let parameters = entry.complete(machine, parameters)?;
            let offer = Offer { parameters, private_data, ece: entry.local_ece };
            machine.connect(world, self.key, &offer)
        })
    }

    /// Accepts a request, with arguments as for [`connect`](Self::connect). The queue pair is in
    /// RTS before the peer hears of it. For a connection, an event follows.
    pub fn accept(
        &self,
        parameters: Option<ConnectionParameters>,
        private_data: &[u8],
    ) -> Result<()> {
        self.with(|machine, world, entry| {
            let parameters = entry.complete(machine, parameters)?;
            if self.qp_type() != QpType::Ud {
                entry.make_ready(machine, world, Some(&parameters))?;
            }
            let ece = Ece { vendor_id: entry.remote_ece.vendor_id, ..entry.local_ece };
            let offer = Offer { parameters, private_data, ece };
            machine.accept(world, self.key, &offer).inspect_err(|_| entry.abandon_queue_pair())
        })
    }

    /// Completes a connection after its response, for a queue pair that the program drives itself.
    pub fn establish(&self) -> Result<()> {
        self.with(|machine, world, entry| {
            entry.require_no_queue_pair()?;
            machine.establish(world, self.key)
        })
    }

    /// Refuses a request or a response.
    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        self.with(|machine, world, _| {
            machine.reject(world, self.key, REJECT_BY_CONSUMER, private_data)
        })
    }

    /// Refuses a request for its vendor options.
    pub fn reject_ece(&self, private_data: &[u8]) -> Result<()> {
        self.with(|machine, world, _| {
            machine.reject(world, self.key, REJECT_VENDOR_OPTION, private_data)
        })
    }

    /// Passes on an event of the queue pair: traffic before the handshake's end completes it.
    pub fn notify(&self, event: AsyncEventKind) -> Result<()> {
        self.with(|machine, world, _| machine.notify(world, self.key, event))
    }

    /// Puts the queue pair in error, which flushes it, and ends the connection.
    pub fn disconnect(&self) -> Result<()> {
        self.with(|machine, world, entry| {
            entry.abandon_queue_pair();
            machine.disconnect(world, self.key)
        })
    }

    /// Sets the vendor options to offer, for a queue pair that the program drives itself.
    pub fn set_local_ece(&self, ece: Ece) -> Result<()> {
        ensure!(ece.vendor_id != 0, EINVAL, "the ECE has no vendor");
        self.with(|_, _, entry| {
            entry.require_no_queue_pair()?;
            entry.local_ece = ece;
            Ok(())
        })
    }

    /// The peer's vendor options, for a queue pair that the program drives itself.
    pub fn remote_ece(&self) -> Result<Ece> {
        self.with(|_, _, entry| entry.require_no_queue_pair().map(|()| entry.remote_ece))
    }
}

impl<P: Platform> Entry<P> {
    /// Answers a response, once the queue pair can use the connection.
    pub(super) fn finish_connecting(
        &mut self,
        machine: &mut ferroce_cm::Manager,
        world: &mut World<'_, P>,
        ece: Ece,
    ) -> Result<()> {
        let result = (|| {
            Driving::check_reply(self.local_ece, ece)?;
            self.make_ready(machine, world, None)?;
            machine.establish(world, self.id.key)
        })();
        if result.is_err() {
            self.failed_to_connect = true;
            self.abandon_queue_pair();
        }
        result
    }

    pub(super) fn abandon_queue_pair(&self) {
        if let Some(queue_pair) = &self.queue_pair {
            Driving::stop(false, |attributes, mask| queue_pair.modify(attributes, mask));
        }
    }

    fn take_queue_pair(
        &mut self,
        machine: &mut ferroce_cm::Manager,
        world: &mut World<'_, P>,
        queue_pair: &Arc<QueuePair<P>>,
        driving: Driving,
    ) -> Result<()> {
        self.require_no_queue_pair()?;
        let initial = machine.qp_attributes(world, self.id.key, QpState::Init)?;
        let device =
            world.engine.device_for_id(&machine.addresses(self.id.key)?, self.id.qp_type());
        let same = device.is_some_and(|device| Arc::ptr_eq(&device, queue_pair.context().device()));
        ensure!(same, EINVAL, "the queue pair is not on the id's device");
        driving.begin(
            self.id.qp_type(),
            |_| Ok(initial),
            |to, mask| queue_pair.modify(to, mask),
        )?;
        self.local_ece = driving.ece;
        (self.queue_pair, self.driving) = (Some(Arc::clone(queue_pair)), driving);
        Ok(())
    }

    /// Takes the queue pair through INIT, RTR and RTS, with `depths` in place of the peer's.
    fn make_ready(
        &self,
        machine: &mut ferroce_cm::Manager,
        world: &mut World<'_, P>,
        depths: Option<&ConnectionParameters>,
    ) -> Result<()> {
        let Some(queue_pair) = &self.queue_pair else { return Ok(()) };
        let ask = |state| machine.qp_attributes(world, self.id.key, state);
        self.driving.make_ready(depths, ask, |to, mask| queue_pair.modify(to, mask))
    }

    fn complete(
        &self,
        machine: &ferroce_cm::Manager,
        given: Option<ConnectionParameters>,
    ) -> Result<ConnectionParameters> {
        let named = given.is_some() || self.queue_pair.is_some();
        ensure!(
            named || self.id.space() != PortSpace::Tcp,
            EINVAL,
            "the id has no queue pair, and no parameters name one"
        );
        let mut parameters = machine.complete_parameters(self.id.key, given)?;
        if self.id.qp_type() != QpType::Ud {
            // A depth of 0xFF asks for the device's own.
            let engine = self.id.engine();
            let most = engine.adapter().read_depth;
            if given.is_none_or(|given| given.initiator_depth == u8::MAX) {
                parameters.initiator_depth = parameters.initiator_depth.min(most);
            }
            if given.is_none_or(|given| given.responder_resources == u8::MAX) {
                parameters.responder_resources = parameters.responder_resources.min(most);
            }
            engine.admit(|it| {
                it.connection(parameters.initiator_depth, parameters.responder_resources)
            })?;
        }
        if let Some(queue_pair) = &self.queue_pair {
            parameters.qp_number = queue_pair.number();
            parameters.shared_receive_queue = queue_pair.shares_receives();
        }
        Ok(parameters)
    }

    fn require_no_queue_pair(&self) -> Result<()> {
        ensure!(self.queue_pair.is_none(), EINVAL, "the id has a queue pair");
        Ok(())
    }
}
