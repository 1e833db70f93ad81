//! Checks work requests and puts them on their queues.

use ferroce_types::{
    CompletionStatus, QpState, QpType, Result, SendFlags, Sge, Tag, bail, ensure, limits,
};

use super::QueuePair;
use crate::send_queue::Work;
use crate::{Environment, Memory, SendData, SendOperation, SendRequest, Target};

impl<M: Memory, A: Clone> QueuePair<M, A> {
    /// Queues a send request. In an error state it is flushed at once.
    pub fn post_send(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        request: &SendRequest<'_, A>,
    ) -> Result<()> {
        let (state, length) = (self.state(), self.check_send(request)?);
        let most = self.setup.capacity.send_requests;
        ensure!(
            self.requester.slots_used < most,
            ENOMEM,
            "the send queue is full, with {most} requests; only a signalled completion frees slots"
        );
        self.requester.slots_used += 1;
        self.push(request, length);
        if matches!(state, QpState::Error | QpState::SendQueueError) {
            self.flush_sends(environment);
        }
        Ok(())
    }

    /// Whether a send request would be taken if there is room. Returns the length of its message.
    #[inline(always)]
    pub fn check_send(&self, request: &SendRequest<'_, A>) -> Result<u32> {
        let state = self.state();
        let ready = !matches!(state, QpState::Reset | QpState::Init | QpState::ReadyToReceive);
        ensure!(ready, EINVAL, "the queue pair is in {state}, and sending needs RTS");
        self.check_operation(request)?;
        self.check_data(request)
    }

    /// How many more requests the send queue takes.
    pub fn send_room(&self) -> u32 {
        self.setup.capacity.send_requests - self.requester.slots_used
    }

    /// Queues a receive. In the error state it is flushed at once.
    #[inline(always)]
    pub fn post_receive(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        id: u64,
        sges: &[Sge],
    ) -> Result<()> {
        let own_queue = !self.setup.shares_receives && self.setup.qp_type != QpType::XrcSend;
        ensure!(own_queue, EINVAL, "the queue pair has no receive queue of its own");
        let state = self.state();
        ensure!(state != QpState::Reset, EINVAL, "the queue pair is in RESET; receives need INIT");
        self.receives.post(id, sges)?;
        if state == QpState::Error {
            self.flush_receives(environment);
        } else if self.responder.was_not_ready {
            self.announce_receive();
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn push(&mut self, request: &SendRequest<'_, A>, length: u32) {
        let mut flags = request.flags;
        if self.setup.signal_all {
            flags |= SendFlags::SIGNALED;
        }
        let atomic = request.operation.is_atomic();
        let failure = (atomic && length < 8).then_some(CompletionStatus::LocalLength);
        let length = if atomic {
            8
        } else if request.operation.is_placement() {
            0
        } else {
            length
        };
        let packets = match request.target {
            _ if request.operation.is_local() => 0,
            Target::Datagram { .. } => 1,
            _ => self.attributes.path_mtu.packets(length),
        };
        let first_psn = self.requester.posted;
        self.requester.posted += u64::from(packets);
        let (target, address) = request.target.split();
        address.into_iter().for_each(|address| self.sends.addresses.push_back(address.clone()));
        self.sends.push(request.data, |data| Work {
            id: request.id,
            operation: request.operation,
            flags,
            target,
            length,
            first_psn,
            end_psn: self.requester.posted,
            failure,
            data,
        });
    }

    #[inline]
    fn check_operation(&self, request: &SendRequest<'_, A>) -> Result<()> {
        let (qp_type, operation) = (self.setup.qp_type, &request.operation);
        let invalidates = matches!(operation, SendOperation::Send(Tag::Invalidate(_)));
        let allowed = match (qp_type, &request.target) {
            (QpType::Rc, Target::Peer) => true,
            (QpType::XrcSend, Target::SharedQueue(_)) => !operation.is_placement(),
            (QpType::Uc, Target::Peer) => !operation.fetches() && !invalidates,
            (QpType::Ud, Target::Datagram { .. }) => {
                matches!(operation, SendOperation::Send(_)) && !invalidates
            }
            (QpType::XrcReceive, _) => bail!(EINVAL, "an XRC target has no send queue"),
            _ => bail!(EINVAL, "the request's destination does not suit a {qp_type:?} queue pair"),
        };
        let opcode = operation.completion_opcode();
        ensure!(allowed, EINVAL, "a {qp_type:?} queue pair cannot do this kind of {opcode:?}");
        Ok(())
    }

    /// Returns the length of the message.
    #[inline]
    fn check_data(&self, request: &SendRequest<'_, A>) -> Result<u32> {
        let length: u64 = match request.data {
            SendData::Registered(sges) => {
                let (count, most) = (sges.len(), self.setup.capacity.send_sges as usize);
                ensure!(count <= most, EINVAL, "{count} gather entries, where {most} are allowed");
                sges.iter().map(|sge| u64::from(sge.length)).sum()
            }
            SendData::Inline(pieces) => {
                ensure!(!request.operation.fetches(), EINVAL, "READs and atomics cannot be inline");
                let length = pieces.iter().map(|piece| piece.len() as u64).sum();
                let most = self.setup.capacity.inline_bytes.into();
                ensure!(length <= most, EINVAL, "{length} inline bytes, where {most} are allowed");
                length
            }
        };
        let most = limits::MESSAGE_BYTES.into();
        ensure!(length <= most, EINVAL, "a message of {length} bytes, where {most} are allowed");
        Ok(length as u32)
    }
}
