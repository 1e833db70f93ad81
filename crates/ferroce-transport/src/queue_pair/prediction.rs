//! Header prediction, as in TCP: a short cut for a small SEND or WRITE on a healthy RC connection.
//!
//! Each function first checks that nothing is unusual, and then changes the same variables as the
//! general code would. Whatever it leaves, that code handles.

use ferroce_types::{
    Access, Completion, CompletionOpcode, MigrationState, Mtu, QpState, QpType, RemoteAddress,
    SendFlags, Sge, Tag,
};
use ferroce_wire::{Header, Operation, Psn, Service};

use super::QueuePair;
use crate::send_queue::Stored;
use crate::{Environment, KeyTable, Memory, Outlet, Payload, Piece, SendOperation};

/// The header of an RC SEND or WRITE that is whole in one burst.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    /// The sender's queue pair.
    pub source_qp: u32,
    /// The sender's partition key.
    pub pkey: u16,
    /// The number of its first packet.
    pub psn: Psn,
    /// The size of its packets, as [`Mtu::raw`] gives it.
    pub mtu: u8,
    /// Where it goes, if it is a WRITE.
    pub remote: Option<RemoteAddress>,
    /// Its immediate data.
    pub immediate: Option<u32>,
    /// Whether it asks for a solicited event.
    pub solicited: bool,
}

impl<M: Memory, A: Clone> QueuePair<M, A> {
    #[inline(always)]
    fn predicts(&self) -> bool {
        self.setup.predicts
            && self.setup.qp_type == QpType::Rc
            && self.state() == QpState::ReadyToSend
    }

    /// Sends requests from the cursor on, for as long as each is a [`Message`] in one piece.
    #[inline(always)]
    pub(super) fn transmit_messages(&mut self, table: &KeyTable<M>, outlet: &mut impl Outlet<M>) {
        let requester = &self.requester;
        let is_calm =
            requester.fetches.is_empty() && requester.recovery.is_calm(requester.acknowledged);
        if is_calm && self.predicts() {
            while self.transmit_message(table, outlet).is_some() {}
        }
    }

    #[inline(always)]
    fn transmit_message(&mut self, table: &KeyTable<M>, outlet: &mut impl Outlet<M>) -> Option<()> {
        let requester = &mut self.requester;
        let work = self.sends.works.get(requester.cursor)?;
        let (length, mtu) = (work.length, self.attributes.path_mtu);
        let (operation, remote, remote_length, tag) = match work.operation {
            SendOperation::Send(tag) => (Operation::Send, RemoteAddress::default(), 0, tag),
            SendOperation::Write(remote, immediate) => {
                (Operation::Write, remote, length, immediate.map_or(Tag::None, Tag::Immediate))
            }
            _ => return None,
        };
        let is_fresh = work.first_psn == requester.highest && requester.next == requester.highest;
        if !is_fresh || work.failure.is_some() || outlet.room(length) != Some(length) {
            return None;
        }
        let payload = match work.data {
            Stored::One(sge) => {
                let (memory, offset) =
                    self.keys.region(table, self.setup.domain, sge, Access::empty())?;
                Piece::Memory { memory, offset, length, key: sge.key }
            }
            Stored::Inline { start, .. } => match self.sends.inline(start, length) {
                [whole, []] | [[], whole] => Piece::Bytes(whole),
                _ => return None,
            },
            Stored::List { .. } => return None,
        };
        let header = Header {
            service: Service::Rc,
            operation,
            first: true,
            last: true,
            solicited: work.flags.contains(SendFlags::SOLICITED)
                && (operation == Operation::Send || tag != Tag::None),
            ack_request: work.flags.contains(SendFlags::SIGNALED),
            migrated: self.attributes.migration == MigrationState::Migrated,
            pkey: self.pkey,
            destination_qp: self.attributes.destination_qp,
            source_qp: self.setup.number,
            psn: Psn::new(work.first_psn as u32),
            tag,
            remote,
            remote_length,
            ..Header::default()
        };
        outlet.transmit(&header, mtu, length, payload).ok()?;
        self.traffic.sent_bytes += u64::from(length);
        (requester.next, requester.highest) = (work.end_psn, work.end_psn);
        requester.cursor += 1;
        Some(())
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
        let (responder, mtu): (_, Mtu) = (&self.responder, self.attributes.path_mtu);
        let is_expected = self.predicts()
            && message.psn == responder.expected
            && message.source_qp == self.attributes.destination_qp
            && message.pkey == self.pkey | 0x8000
            && message.mtu == mtu.raw()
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
        responder.message_count = responder.message_count.wrapping_add(1);
        responder.heard_from_peer = true;
        if consumes_receive {
            let tag = message.immediate.map_or(Tag::None, Tag::Immediate);
            let completion = Completion { opcode, length, tag, ..self.receive_completion() };
            self.complete_receive(environment, completion, message.solicited);
        }
        true
    }
}
