//! Unreliable datagrams, both ways.

use ferroce_types::{Completion, CompletionStatus, Mtu, SendFlags};
use ferroce_wire::{Header, Operation, Psn};

use super::QueuePair;
use crate::{Environment, Fault, Gather, Ignored, Memory, Payload, SendOperation, Target};

const ROUTE_HEADER: u32 = 40;
const LARGEST: usize = Mtu::Bytes4096.bytes() as usize;
const SMALL: usize = 256;

/// Where a received datagram came from.
#[derive(Clone, Copy, Debug)]
pub struct Datagram {
    /// What goes in the first 40 bytes of the receive.
    pub route_header: Option<[u8; ROUTE_HEADER as usize]>,
    /// The sender's LID, on InfiniBand.
    pub source_lid: u16,
    /// What its completion gives as the service level.
    pub service_level: u8,
}

impl<M: Memory, A: Clone> QueuePair<M, A> {
    /// Handles a datagram. Its Q_Key is checked as in `rxe_recv.c: check_keys`.
    pub fn handle_datagram(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        header: &Header,
        datagram: &Datagram,
        payload: &impl Payload<M>,
    ) -> Result<(), Ignored> {
        self.admit(header)?;
        self.traffic.received_bytes += u64::from(payload.length());
        if header.qkey != self.attributes.qkey {
            return Err(Ignored::Qkey);
        }
        if !self.hold_receive(environment, 0) {
            return Err(Ignored::NoReceive);
        }
        let mut filled = self.fill_receive(environment, ROUTE_HEADER, payload, 0);
        if let (Ok(()), Some(route_header)) = (filled, &datagram.route_header) {
            filled = self.fill_receive(environment, 0, &route_header.as_slice(), 0);
        }
        if let Err(status) = filled {
            self.fail_receive(environment, status.unwrap_or(CompletionStatus::General));
            self.fail(environment);
            return Ok(());
        }
        let completion = Completion {
            length: ROUTE_HEADER + payload.length(),
            tag: header.tag,
            source_qp: header.source_qp,
            has_route_header: datagram.route_header.is_some(),
            source_lid: datagram.source_lid,
            service_level: datagram.service_level,
            ..self.receive_completion()
        };
        self.complete_receive(environment, completion, header.solicited);
        Ok(())
    }

    /// Sends the datagram at the cursor. Returns false if the link is full.
    pub(super) fn transmit_datagram(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
    ) -> Result<bool, Fault> {
        match self.sends.works[self.requester.cursor].length as usize {
            length @ ..=SMALL => self.transmit_through(environment, &mut [0; SMALL][..length]),
            length @ ..=LARGEST => self.transmit_through(environment, &mut [0; LARGEST][..length]),
            // The specification wants no packet and no error.
            length => {
                let number = self.setup.number;
                tracing::warn!("QP {number:#x} drops a datagram of {length} bytes: over the MTU");
                Ok(true)
            }
        }
    }

    fn transmit_through(
        &mut self,
        environment: &mut impl Environment<Memory = M, Address = A>,
        buffer: &mut [u8],
    ) -> Result<bool, Fault> {
        let work = &self.sends.works[self.requester.cursor];
        let (SendOperation::Send(tag), Target::Datagram { qp_number, qkey, .. }, Some(address)) =
            (work.operation, &work.target, self.sends.addresses.front())
        else {
            return Err(Fault::Local);
        };
        let header = Header {
            operation: Operation::Send,
            solicited: work.flags.contains(SendFlags::SOLICITED),
            destination_qp: qp_number & 0xff_ffff,
            qkey: if qkey >> 31 == 1 { self.attributes.qkey } else { *qkey },
            tag,
            ..self.header(Psn::new(self.requester.next as u32))
        };
        let keys = self.keys.within(environment.keys(), self.setup.domain);
        self.sends.payload(work.data, 0, work.length, keys).read(buffer)?;
        let is_sent = environment.send_datagram(address, &header, buffer);
        self.traffic.sent_bytes += if is_sent { work.length.into() } else { 0 };
        Ok(is_sent)
    }
}
