//! Service ID resolution: one request and one reply that name a datagram service's queue pair.

use ferroce_types::{AddressVector, Result};
use ferroce_wire::mad::{CmMad, Message, SidrReply, SidrRequest, SidrStatus};

use super::connection::State;
use super::{Connections, Notice, Proposal, answer, padded};
use crate::{Environment, Incoming, Offer, Recipient};

impl Connections {
    /// Sends a SIDR_REQ, and returns its request ID.
    pub(crate) fn send_sidr_request(
        &mut self,
        environment: &mut dyn Environment,
        proposal: &Proposal,
        private_data: &[u8],
    ) -> Result<u32> {
        let private_data = padded(private_data, "SIDR_REQ")?;
        let request_id = self.unused_id(environment)?;
        let (pkey, service_id) = (proposal.primary.record.pkey, proposal.primary.record.service_id);
        let message = Message::from(SidrRequest { request_id, pkey, service_id, private_data });
        let mut connection = proposal.connection(request_id, State::SidrRequestSent);
        connection.service = Recipient::of(&message);
        self.all.insert(request_id, Box::new(connection));
        self.send_first(environment, request_id, message, 0)
    }

    /// The way to the service that was looked up.
    pub(crate) fn address(&self, local_id: u32) -> AddressVector {
        self.all[&local_id].queue_pair.primary.address
    }

    /// Whether a SIDR_REQ repeats one that the program has yet to answer.
    /// `cm_sidr_req_handler` drops those too.
    pub(crate) fn is_open_sidr_request(
        &self,
        incoming: &Incoming<'_>,
        request: &SidrRequest,
    ) -> bool {
        self.open_sidr_requests.contains(&(incoming.flow.source, request.request_id))
    }

    /// Records a new SIDR_REQ, and returns the local ID to answer it with.
    pub(crate) fn admit_sidr_request(
        &mut self,
        environment: &mut dyn Environment,
        proposal: &Proposal,
        transaction: u64,
        request: &SidrRequest,
    ) -> Result<u32> {
        let local_id = self.unused_id(environment)?;
        let mut connection = proposal.connection(local_id, State::SidrRequestReceived);
        connection.remote_id = request.request_id;
        connection.transaction = transaction;
        self.open_sidr_requests
            .insert((proposal.primary.mad_path.flow.destination, request.request_id));
        self.all.insert(local_id, Box::new(connection));
        Ok(local_id)
    }

    pub(crate) fn accept_sidr_request(
        &mut self,
        environment: &mut dyn Environment,
        local_id: u32,
        offer: &Offer<'_>,
        qkey: u32,
    ) -> Result<()> {
        let reply = SidrReply {
            status: SidrStatus::SUCCESS,
            vendor_high: (offer.ece.vendor_id >> 8) as u16,
            qp_number: offer.parameters.qp_number,
            vendor_low: offer.ece.vendor_id as u8,
            qkey,
            private_data: padded(offer.private_data, "SIDR_REP")?,
            ..SidrReply::default()
        };
        self.answer_sidr_request(environment, local_id, reply, offer.ece.options)
    }

    pub(super) fn reject_sidr_request(
        &mut self,
        environment: &mut dyn Environment,
        local_id: u32,
        private_data: &[u8],
    ) -> Result<()> {
        let private_data = padded(private_data, "SIDR_REP")?;
        let reply =
            SidrReply { status: SidrStatus::REJECTED, private_data, ..SidrReply::default() };
        self.answer_sidr_request(environment, local_id, reply, 0)
    }

    fn answer_sidr_request(
        &mut self,
        environment: &mut dyn Environment,
        local_id: u32,
        reply: SidrReply,
        modifier: u32,
    ) -> Result<()> {
        let connection = self.get(local_id);
        connection.expect(State::SidrRequestReceived)?;
        let (request_id, service_id) = (connection.remote_id, connection.service_id);
        let message = SidrReply { request_id, service_id, ..reply }.into();
        let mad = CmMad { transaction: connection.transaction, modifier, message };
        connection.send_mad(environment, &mad);
        self.close(local_id);
        Ok(())
    }

    pub(super) fn handle_sidr_reply(&mut self, reply: &SidrReply) -> Result<()> {
        self.find(reply.request_id, 0)?.expect(State::SidrRequestSent)?;
        self.close(reply.request_id);
        self.tell(reply.request_id, Notice::SidrReplied(Box::new(reply.clone())));
        Ok(())
    }
}

/// Refuses a SIDR_REQ that has not been admitted.
pub(crate) fn refuse_sidr_request(
    environment: &mut dyn Environment,
    incoming: &Incoming<'_>,
    transaction: u64,
    request: &SidrRequest,
    status: SidrStatus,
) {
    let SidrRequest { request_id, service_id, .. } = *request;
    let reply = SidrReply { request_id, status, service_id, ..SidrReply::default() };
    answer(environment, incoming, transaction, reply.into());
}
