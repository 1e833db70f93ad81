//! The end of a work request.

use ferroce_types::Tag;
use ferroce_wire::grh;

use super::{
    AddressVector, Buffer, CompletionOpcode, CompletionStatus, Gid, GidEntry, GidKind, GlobalRoute,
    PortAttributes,
};
use crate::macros::debug_by;
use crate::{Error, ErrorKind, Result};

/// The bytes that come before the payload of every datagram received (the GRH).
pub const ROUTE_HEADER: usize = grh::LENGTH;

/// The end of a work request (`ibv_wc`), with the buffer that it owned.
///
/// After a failure only the identifier, the status, the queue pair and the buffer mean anything.
pub struct Completion {
    pub(crate) raw: ferroce_types::Completion,
    pub(crate) buffer: Option<Buffer>,
}

#[expect(clippy::len_without_is_empty, reason = "a completion is not a collection")]
impl Completion {
    /// The identifier that the request was posted with.
    #[inline]
    pub fn id(&self) -> u64 {
        self.raw.id
    }

    /// How the request ended.
    #[inline]
    pub fn status(&self) -> CompletionStatus {
        self.raw.status
    }

    /// The status as an error that explains it.
    #[inline]
    pub fn result(&self) -> Result<()> {
        match self.raw.status {
            CompletionStatus::Success => Ok(()),
            status => Err(Error::from_status(status)),
        }
    }

    /// What the request did.
    #[inline]
    pub fn opcode(&self) -> CompletionOpcode {
        self.raw.opcode
    }

    /// The bytes that were received or read. For a datagram they include the [`ROUTE_HEADER`].
    #[inline]
    pub fn len(&self) -> usize {
        self.raw.length as usize
    }

    /// The immediate data that came with a message or a WRITE.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        if let Tag::Immediate(immediate) = self.raw.tag { Some(immediate) } else { None }
    }

    /// The key of the window that a message invalidated.
    pub fn invalidated_key(&self) -> Option<u32> {
        if let Tag::Invalidate(key) = self.raw.tag { Some(key) } else { None }
    }

    /// When it succeeded, on a [queue with timestamps](super::Context::create_timestamped_queue),
    /// in ticks of the device's clock. The software device's are the monotonic clock's nanoseconds.
    pub fn timestamp(&self) -> Option<u64> {
        Some(self.raw.timestamp)
            .filter(|&ticks| ticks != 0 && self.status() == CompletionStatus::Success)
    }

    /// The number of the local queue pair.
    #[inline]
    pub fn qp_number(&self) -> u32 {
        self.raw.qp_number
    }

    /// The number of the queue pair that sent a datagram.
    #[inline]
    pub fn source_qp_number(&self) -> u32 {
        self.raw.source_qp
    }

    /// The request's buffer, if it had one.
    #[inline]
    pub fn buffer(&self) -> Option<&Buffer> {
        self.buffer.as_ref()
    }

    /// Takes the request's buffer back, if it had one.
    #[inline(always)]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.buffer
    }

    /// The way back to the sender of a datagram (`ibv_init_ah_from_wc`).
    ///
    /// `received` starts with the datagram's route header. It came in through the port `number`.
    pub fn reply_address(
        &self,
        received: &[u8],
        number: u8,
        port: &PortAttributes,
    ) -> Result<AddressVector> {
        let destination_lid = self.raw.source_lid;
        let mut address = AddressVector { destination_lid, port: number, ..Default::default() };
        if !self.raw.has_route_header {
            return Ok(address);
        }
        let header = received.first_chunk().and_then(grh::parse_route_header);
        let header = header.ok_or_else(|| Error::invalid("the bytes hold no route header"))?;
        let (sender, receiver) = (Gid::from(header.source), Gid::from(header.destination));
        // A group's datagram is answered from an address of the sender's kind.
        let fits = |entry: &&GidEntry| match receiver.is_multicast() {
            true => class(entry.gid) == class(sender),
            false => entry.gid == receiver,
        };
        let source = port.gids.iter().filter(fits).min_by_key(|it| it.kind == GidKind::RoceV1);
        let source = source.ok_or_else(|| {
            let message = format!("the port has no address from which to answer {}", header.source);
            Error::new(ErrorKind::AddressUnavailable, message)
        })?;
        address.global = Some(GlobalRoute {
            destination: sender,
            source_index: source.index,
            flow_label: header.flow_label,
            hop_limit: u8::MAX,
            traffic_class: header.traffic_class,
        });
        Ok(address)
    }
}

debug_by!(Completion: id, status, opcode, len, immediate);

/// Whether it is IPv4, and whether it is link-local.
fn class(gid: Gid) -> (bool, bool) {
    (gid.to_ip().is_ipv4(), gid.0[..2] == [0xfe, 0x80])
}
