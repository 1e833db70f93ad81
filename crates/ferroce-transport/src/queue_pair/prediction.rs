//! Header prediction, as in TCP: a short cut for a small SEND or WRITE on a healthy RC connection.
//!
//! Each function first checks that nothing is unusual, and then changes the same variables as the
//! general code would. Whatever it leaves, that code handles.

use ferroce_types::{
    Access, Completion, CompletionOpcode, MigrationState, Mtu, QpState, RemoteAddress, SendFlags,
    Sge, Tag,
};
use ferroce_wire::Psn;

use super::QueuePair;
use crate::{
    Environment, KeyTable, Memory, Payload, Piece, SendData, SendOperation, SendRequest, Target,
};

/// The header of an RC SEND or WRITE that is whole in one burst.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    /// The receiver's queue pair.
    pub destination_qp: u32,
    /// The sender's queue pair.
    pub source_qp: u32,
    /// The sender's partition key.
    pub pkey: u16,
    /// The number of its first packet.
    pub psn: Psn,
    /// The size of its packets.
    pub mtu: Mtu,
    /// Where it goes, if it is a WRITE.
    pub remote: Option<RemoteAddress>,
    /// Its immediate data.
    pub immediate: Option<u32>,
    /// Whether it asks for a solicited event.
    pub solicited: bool,
    /// Whether the sender wants an acknowledgement now.
    pub ack_request: bool,
}

impl<M: Memory, A: Clone> QueuePair<M, A> {
    #[inline(always)]
    fn predicts(&self) -> bool {
        self.setup.predicts && self.state() == QpState::ReadyToSend
    }

    /// Posts a request that `send` takes at once, as a [`Message`] in one piece. Returns false, with
    /// nothing changed, if it is a case for [`post_send`](Self::post_send).
    #[inline(always)]
    pub fn post_message(
        &mut self,
        table: &KeyTable<M>,
        request: &SendRequest<'_, A>,
        send: impl FnOnce(&Message, Piece<'_, M>) -> bool,
    ) -> bool {
        let (remote, immediate) = match (request.operation, request.target) {
            (SendOperation::Send(Tag::None), Target::Peer) => (None, None),
            (SendOperation::Send(Tag::Immediate(value)), Target::Peer) => (None, Some(value)),
            (SendOperation::Write(remote, immediate), Target::Peer) => (Some(remote), immediate),
            _ => return false,
        };
        let requester = &self.requester;
        let is_usual = self.predicts()
            && requester.cursor == self.sends.works.len()
            && requester.slots_used < self.setup.capacity.send_requests
            && requester.fetches.is_empty()
            && requester.recovery.is_calm(requester.acknowledged)
            && self.attributes.migration == MigrationState::Migrated;
        let (payload, length) = match request.data {
            _ if !is_usual => return false,
            SendData::Registered(&[sge @ Sge { length, key, .. }]) => {
                let found = self.keys.region(table, self.setup.domain, sge, Access::empty());
                let Some((memory, offset)) = found else { return false };
                (Piece::Memory { memory, offset, length, key }, length)
            }
            SendData::Inline(&[bytes])
                if bytes.len() <= self.setup.capacity.inline_bytes as usize =>
            {
                (Piece::Bytes(bytes), bytes.len() as u32)
            }
            _ => return false,
        };
        let message = Message {
            destination_qp: self.attributes.destination_qp,
            source_qp: self.setup.number,
            pkey: self.pkey,
            psn: Psn::new(requester.posted as u32),
            mtu: self.attributes.path_mtu,
            remote,
            immediate,
            solicited: request.flags.contains(SendFlags::SOLICITED)
                && (remote.is_none() || immediate.is_some()),
            ack_request: request.flags.contains(SendFlags::SIGNALED) || self.setup.signal_all,
        };
        if !send(&message, payload) {
            return false;
        }
        self.push(request, length);
        self.traffic.sent_bytes += u64::from(length);
        let requester = &mut self.requester;
        (requester.next, requester.highest) = (requester.posted, requester.posted);
        requester.cursor += 1;
        requester.slots_used += 1;
        true
    }

    /// Carries out a message from the connected peer, and leaves it to the caller to acknowledge.
    /// Returns false if it is a case for [`handle_packet`](Self::handle_packet).
    #[inline(always)]
    pub fn handle_message(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        message: &Message,
        payload: &impl Payload<M>,
    ) -> bool {
        let (responder, mtu) = (&self.responder, self.attributes.path_mtu);
        let is_expected = self.predicts()
            && message.psn == responder.expected
            && message.source_qp == self.attributes.destination_qp
            && message.pkey == self.pkey | 0x8000
            && message.mtu == mtu
            && responder.message.is_none()
            && responder.beyond_gap.is_none();
        let consumes_receive = message.remote.is_none() || message.immediate.is_some();
        if !is_expected || consumes_receive && !self.hold_receive(environment, 0) {
            return false;
        }
        let (length, receive) = (payload.length(), &self.responder.receive);
        let (domain, range, right, opcode) = match message.remote {
            None if length <= receive.first.length => {
                let range = Sge { length, ..receive.first };
                (receive.domain, range, Access::LOCAL_WRITE, CompletionOpcode::Receive)
            }
            Some(RemoteAddress { address, key })
                if self.attributes.access.contains(Access::REMOTE_WRITE) =>
            {
                let range = Sge { address, length, key };
                (self.setup.domain, range, Access::REMOTE_WRITE, CompletionOpcode::ReceiveWrite)
            }
            _ => return false,
        };
        let Some((memory, offset)) = self.keys.region(environment.keys(), domain, range, right)
        else {
            return false;
        };
        if payload.copy_to(0, length, memory, offset).is_err() {
            return false;
        }
        self.traffic.received_bytes += u64::from(length);
        let responder = &mut self.responder;
        responder.expected = responder.expected.after(mtu.packets(length));
        responder.msn = responder.msn.wrapping_add(1);
        responder.heard_from_peer = true;
        if consumes_receive {
            let tag = message.immediate.map_or(Tag::None, Tag::Immediate);
            let completion = Completion { opcode, length, tag, ..self.receive_completion() };
            self.complete_receive(environment, completion, message.solicited);
        }
        true
    }
}
