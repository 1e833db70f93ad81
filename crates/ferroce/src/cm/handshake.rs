//! An id's queue pair and connection.

use ferroce_cm::Driving;
use ferroce_types::Errno;
use ferroce_types::cm::EventKind as Code;
use ferroce_wire::ucma;

use super::event::refusal;
use super::{ConnectionParameters, Id, Offer};
use crate::backend::{Report, on};
use crate::error::require;
use crate::sync::lock;
use crate::verbs::{
    Access, AsyncEventKind, ProtectionDomain, QpAttributes, QpOptions, QpState, QpType, QueuePair,
};
use crate::{Error, Result};

impl Id {
    /// Makes a queue pair that the id takes through its states (`rdma_create_qp`).
    ///
    /// The id must have a device. Once connected, the peer may WRITE through the queue pair and,
    /// if there are responder resources, READ and run atomics. One for datagrams is ready at once.
    pub fn create_queue_pair(
        &self,
        domain: &ProtectionDomain,
        options: &QpOptions<'_>,
    ) -> Result<QueuePair> {
        let queue_pair = domain.create_queue_pair(options)?;
        self.take(&queue_pair, Driving::default())?;
        Ok(queue_pair)
    }

    /// Hands the id a queue pair in RESET or INIT, once its route is resolved or it has come from
    /// a request. The peer gets exactly the rights in `access`.
    ///
    /// The queue pair goes to INIT on the path's port and partition, so receives may be posted.
    /// [`connect`](Self::connect) and [`accept`](Self::accept) then use it.
    pub fn attach_queue_pair(&self, queue_pair: &QueuePair, access: Access) -> Result<()> {
        let has_route = !self.paths()?.is_empty() || self.device().is_ok_and(|it| it.is_iwarp());
        require!(has_route, "resolve the id's route before giving it a queue pair");
        self.take(queue_pair, Driving { access: Some(access), ..Driving::default() })
    }

    /// The queue pair that it takes through its states.
    pub fn queue_pair(&self) -> Option<QueuePair> {
        self.raw().ok().and_then(|_| lock(&self.0.queue_pair).clone())
    }

    /// What takes a queue pair that the program drives itself to `state` (`rdma_init_qp_attr`).
    pub fn queue_pair_attributes(&self, state: QpState) -> Result<QpAttributes> {
        let (values, mask) = on!(self.raw()?, |id| id.queue_pair_attributes(state))?;
        Ok(QpAttributes { values, mask })
    }

    /// Asks for a connection, or looks a datagram service up. An event follows.
    pub fn connect(&self, offer: &Offer<'_>) -> Result<()> {
        let completed = self.complete(offer, None)?;
        let limit = if self.qp_type() == QpType::Ud { 180 } else { 56 };
        on!(self.raw()?, |id| id.connect(completed)).map_err(|error| match error.errno() {
            // Software iWARP makes its TCP connection within the call.
            Errno::ECONNREFUSED => refusal(Report::new(Code::Rejected, -error.errno().0)),
            _ => explain(error, offer.private_data, limit),
        })
    }

    /// Accepts the request that the id came from. For a connection, an event follows.
    pub fn accept(&self, offer: &Offer<'_>) -> Result<()> {
        let request = self.0.request.get();
        require!(request.is_some(), "the id did not come from a request");
        let completed = self.complete(offer, request)?;
        let limit = if self.qp_type() == QpType::Ud { 136 } else { 196 };
        on!(self.raw()?, |id| id.accept(completed))
            .map_err(|it| explain(it, offer.private_data, limit))
    }

    /// Refuses a request, or a peer's reply, with up to 148 bytes for the peer; 136 for datagrams.
    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        let limit = if self.qp_type() == QpType::Ud { 136 } else { 148 };
        on!(self.raw()?, |id| id.reject(private_data))
            .map_err(|it| explain(it, private_data, limit))
    }

    /// Completes the connection after [`ConnectResponse`](super::EventKind::ConnectResponse).
    pub fn establish(&self) -> Result<()> {
        require!(self.queue_pair().is_none(), "an id with a queue pair establishes by itself");
        Ok(on!(self.raw()?, |id| id.establish())?)
    }

    /// Passes on an event of the queue pair. Traffic that overtakes the handshake's last message,
    /// [`AsyncEventKind::CommunicationEstablished`], then completes the connection.
    pub fn notify(&self, event: AsyncEventKind) -> Result<()> {
        Ok(on!(self.raw()?, |id| id.notify(event))?)
    }

    /// Flushes the queue pair, and ends the connection or answers the peer's ending of it.
    pub fn disconnect(&self) -> Result<()> {
        Ok(on!(self.raw()?, |id| id.disconnect())?)
    }

    pub(super) fn note_request(&self, parameters: ConnectionParameters) {
        self.0.request.get_or_init(|| parameters);
    }

    pub(crate) fn take(&self, queue_pair: &QueuePair, driving: Driving) -> Result<()> {
        let (given, wanted) = (queue_pair.qp_type(), self.qp_type());
        require!(given == wanted, "the queue pair is {given:?}, and the id is for {wanted:?}");
        let (given, wanted) = (queue_pair.domain().context().device(), self.device()?);
        require!(
            *given == wanted,
            "the queue pair is on {}, the id on {}",
            given.name(),
            wanted.name()
        );
        let mut slot = lock(&self.0.queue_pair);
        require!(slot.is_none(), "the id has a queue pair already");
        on!(self.raw()?, |id, _wrap, peel| id.attach(peel(queue_pair.raw()?)?, driving))?;
        *slot = Some(queue_pair.clone());
        Ok(())
    }

    /// Fills in what `offer` leaves to the device, the request and the queue pair.
    fn complete<'a>(
        &self,
        offer: &Offer<'a>,
        request: Option<&ConnectionParameters>,
    ) -> Result<ucma::Offer<'a>> {
        self.raw()?;
        let (mut parameters, queue_pair) = (offer.parameters, self.queue_pair());
        if let Some(queue_pair) = &queue_pair {
            parameters.qp_number = queue_pair.number();
            parameters.shared_receive_queue = queue_pair.shared_receive_queue().is_some();
        }
        if self.qp_type() != QpType::Ud {
            require!(parameters.qp_number != 0, "give the id a queue pair, or the offer a number");
            let context = match &queue_pair {
                Some(queue_pair) => queue_pair.domain().context().clone(),
                None => self.context()?,
            };
            let limits = context.attributes();
            let depth = |chosen: Option<u8>, requested: Option<u8>, most: u8| {
                let depth = chosen.unwrap_or(requested.unwrap_or(most).min(most));
                require!(
                    depth <= most,
                    "the device has {most} READs in flight at most, not {depth}"
                );
                Ok(depth)
            };
            let (responder, initiator) =
                request.map(|it| (it.responder_resources, it.initiator_depth)).unzip();
            parameters.responder_resources =
                depth(offer.responder_resources, responder, limits.max_responder_resources)?;
            parameters.initiator_depth =
                depth(offer.initiator_depth, initiator, limits.max_initiator_depth)?;
        }
        Ok(ucma::Offer { parameters, private_data: offer.private_data, ece: offer.ece })
    }
}

/// The kernel says only EINVAL when private data is too long.
fn explain(error: ferroce_types::Error, private_data: &[u8], limit: usize) -> Error {
    match private_data.len() {
        length if length > limit && error.errno() == Errno::EINVAL => {
            let message = format!("{length} bytes of private data are too many: {limit} fit");
            Error::from_errno(Errno::EINVAL.0, message)
        }
        _ => error.into(),
    }
}
