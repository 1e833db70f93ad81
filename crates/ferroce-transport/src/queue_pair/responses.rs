//! What a responder owes the peer, sent in the order of the requests.

use std::time::Duration;

use ferroce_types::{Access, AsyncEventKind, RemoteAddress};
use ferroce_wire::{Acknowledgement, Header, Nak, Operation, Psn};

use super::QueuePair;
use super::responder::Responder;
use crate::{Environment, Fault, Memory, Outlet};

/// The least time between two CNPs for one queue pair, as in DCQCN.
const NOTIFICATION_INTERVAL: Duration = Duration::from_micros(50);

/// An answer that has not been sent, or not all of it.
#[derive(Clone, Copy, Debug)]
pub(super) enum Response {
    Plain {
        psn: Psn,
        acknowledgement: Acknowledgement,
    },
    Atomic {
        psn: Psn,
        found: u64,
    },
    Read {
        psn: Psn,
        domain: u32,
        remote: RemoteAddress,
        length: u32,
        first: bool,
    },
    /// A CNP. It has no number of its own, and keeps the place of the response behind it.
    Congestion {
        psn: Psn,
    },
}

impl Response {
    /// The answer to a FLUSH or an atomic WRITE.
    pub(super) fn placed(psn: Psn) -> Self {
        Self::Read { psn, domain: 0, remote: RemoteAddress::default(), length: 0, first: true }
    }

    pub(super) fn psn(&self) -> Psn {
        let (Self::Plain { psn, .. }
        | Self::Atomic { psn, .. }
        | Self::Read { psn, .. }
        | Self::Congestion { psn }) = self;
        *psn
    }
}

impl Responder {
    #[inline]
    pub(super) fn has_responses(&self) -> bool {
        !self.responses.is_empty()
    }

    /// Queues an ACK of the last packet or a NAK of the expected one. Either covers all before it,
    /// so it replaces a plain answer that still waits, unless that one says more.
    #[inline]
    pub(super) fn acknowledge(&mut self, acknowledgement: Acknowledgement) {
        let is_ack = matches!(acknowledgement, Acknowledgement::Ack(_));
        let psn = if is_ack { self.expected.previous() } else { self.expected };
        let response = Response::Plain { psn, acknowledgement };
        match self.responses.back_mut() {
            Some(Response::Plain { psn: waiting, .. }) if waiting.since(psn) > 0 => {}
            Some(waiting @ Response::Plain { .. }) => *waiting = response,
            _ => self.responses.push_back(response),
        }
    }

    /// Gives up the READs that are still to be served.
    pub(super) fn abandon_reads(&mut self) {
        let before = self.responses.len();
        self.responses.retain(|response| !matches!(response, Response::Read { length: 1.., .. }));
        self.abandoned |= self.responses.len() < before;
    }
}

impl<M: Memory, A: Clone> QueuePair<M, A> {
    /// Whether the burst of `length` bytes at `psn`, which was just handled, has earned a plain ACK
    /// of its own. If so that ACK is not sent: the caller tells the peer in its own way.
    pub fn take_acknowledgement(&mut self, psn: Psn, length: u32) -> bool {
        let last = psn.after(self.attributes.path_mtu.packets(length)).previous();
        let is_it = |response: &mut Response| matches!(*response, Response::Plain { psn, acknowledgement: Acknowledgement::PLAIN } if psn == last);
        self.responder.responses.pop_back_if(is_it).is_some()
    }

    /// Tells a peer that was refused for want of a receive that there is one now. It is an ACK with
    /// a credit, so the peer need not wait out its timer: 655 ms on the connection manager's QPs.
    #[cold]
    pub(super) fn announce_receive(&mut self) {
        let responder = &mut self.responder;
        responder.was_not_ready = false;
        let (psn, acknowledgement) = (responder.expected.previous(), Acknowledgement::Ack(1));
        responder.responses.push_back(Response::Plain { psn, acknowledgement });
    }

    /// Handles the congestion mark that a switch has put on a packet from the peer.
    #[cold]
    pub fn handle_mark(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        header: &Header,
    ) {
        if header.operation == Operation::ReadResponse {
            // Its pace is set here, by the requests.
            self.slow_down(environment);
        } else if header.operation.is_response() || !self.is_reliable() {
            return;
        }
        let (now, responder) = (environment.now(), &mut self.responder);
        let first = responder.responses.front();
        if now >= responder.next_notification && !matches!(first, Some(Response::Congestion { .. }))
        {
            responder.next_notification = now + NOTIFICATION_INTERVAL;
            let psn = first.map_or(responder.expected.previous(), Response::psn);
            responder.responses.push_front(Response::Congestion { psn });
        }
    }

    #[inline(never)]
    pub(super) fn transmit_responses(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        outlet: &mut impl Outlet<M>,
    ) {
        let mtu = self.attributes.path_mtu;
        while let Some(&response) = self.responder.responses.front() {
            let mut header = self.header(response.psn());
            header.msn = self.responder.msn & 0xff_ffff;
            match response {
                Response::Plain { acknowledgement, .. } => {
                    header.operation = Operation::Acknowledge;
                    header.acknowledgement = acknowledgement;
                }
                Response::Atomic { found, .. } => {
                    header.operation = Operation::AtomicAcknowledge;
                    header.operand = found;
                }
                Response::Congestion { .. } => {
                    header.operation = Operation::CongestionNotification;
                    (header.psn, header.migrated) = (Psn::default(), false);
                }
                Response::Read { length: 0, .. } => header.operation = Operation::ReadResponse,
                Response::Read { .. } => match self.transmit_read(environment, outlet, header) {
                    Ok(true) => continue,
                    Ok(false) => return,
                    Err(_) => {
                        self.abort_read(environment, response.psn());
                        continue;
                    }
                },
            }
            // With no payload there is nothing to fail.
            let _ = outlet.transmit(&header, mtu, 0, [].as_slice());
            self.responder.responses.pop_front();
        }
    }

    /// Sends the next burst of the READ at the front. Returns false if the outlet is full.
    fn transmit_read(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        outlet: &mut impl Outlet<M>,
        mut header: Header,
    ) -> Result<bool, Fault> {
        let Some(Response::Read { psn, domain, remote, length, first }) =
            self.responder.responses.front_mut()
        else {
            return Ok(false);
        };
        let mut keys = self.keys.within(environment.keys(), *domain);
        let mut span = keys.remote(*remote, *length, Access::REMOTE_READ).ok_or(Fault::Local)?;
        // Closing a window revokes no loan, so nothing is lent through one.
        let room = outlet.room_to_answer(*length, span.window.is_none());
        let Some(burst) = room else { return Ok(false) };
        span.length = burst;
        header.operation = Operation::ReadResponse;
        (header.first, header.last) = (*first, burst == *length);
        let mtu = self.attributes.path_mtu;
        outlet.transmit(&header, mtu, burst, span)?;
        self.traffic.sent_bytes += u64::from(burst);
        *psn = psn.after(mtu.packets(burst));
        remote.address += u64::from(burst);
        *length -= burst;
        *first = false;
        if header.last {
            self.responder.responses.pop_front();
        }
        Ok(true)
    }

    /// Ends a READ whose region has gone while it was being served.
    #[cold]
    fn abort_read(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        psn: Psn,
    ) {
        let acknowledgement = Acknowledgement::Nak(Nak::RemoteAccess);
        self.responder.responses.clear();
        self.responder.responses.push_back(Response::Plain { psn, acknowledgement });
        environment.raise(AsyncEventKind::QpAccessError);
        self.fail(environment);
    }
}
