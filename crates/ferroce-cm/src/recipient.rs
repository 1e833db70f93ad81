//! Which of a host's processes a MAD is for.

use std::net::{IpAddr, Ipv6Addr};

use ferroce_types::cm::PortSpace;
use ferroce_types::{Result, error};
use ferroce_wire::mad::{CmMad, Message};
use ferroce_wire::private_data::{Endpoints, service_port};

/// Whom a MAD is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recipient {
    /// Whoever listens there. If nobody does, any manager will refuse it.
    Service {
        /// The port space.
        space: PortSpace,
        /// The port.
        port: u16,
        /// The destination in the request's private data. With no IP header there, as for `AF_IB`,
        /// it is unspecified, and the packet's own counts.
        destination: IpAddr,
        /// The sender's communication or request ID.
        sender: u32,
    },
    /// The process that has this communication or request ID: its block is the top 12 bits. If
    /// none does, any manager will give the answer that is due.
    Communication(u32),
    /// Whoever was given the request with this sender's ID, which is now withdrawn. The other
    /// managers ignore it.
    HolderOfRequest {
        /// The sender's communication ID.
        sender: u32,
    },
    /// Nobody: its service ID is unknown. Any manager will refuse it.
    Anyone,
}

/// Tells whom a MAD that has arrived is for. For a REQ or REP it also gives the sender's
/// communication ID and [mark](crate::RemotePeer::mark). Fails if it is malformed.
pub fn recipient(mad: &[u8]) -> Result<(Recipient, Option<(u32, u32)>)> {
    let message = &parse(mad)?.message;
    let introduction = match message {
        Message::Request(request) => Some((request.local_id, request.qkey)),
        Message::Reply(reply) => Some((reply.local_id, reply.qkey)),
        _ => None,
    };
    Ok((Recipient::of(message), introduction))
}

pub(crate) fn parse(mad: &[u8]) -> Result<CmMad> {
    CmMad::parse(mad).map_err(|reason| error!(EPROTO, "{reason}"))
}

impl Recipient {
    pub(crate) fn of(message: &Message) -> Self {
        match message {
            Message::Request(request) => {
                Self::service(request.service_id, &request.private_data, request.local_id)
            }
            Message::SidrRequest(request) => {
                Self::service(request.service_id, &request.private_data, request.request_id)
            }
            Message::Reject(reject) if reject.remote_id == 0 => {
                Self::HolderOfRequest { sender: reject.local_id }
            }
            Message::Reject(reject) => Self::Communication(reject.remote_id),
            Message::MessageReceipt(receipt) => Self::Communication(receipt.remote_id),
            Message::Reply(reply) => Self::Communication(reply.remote_id),
            Message::ReadyToUse(ready) => Self::Communication(ready.remote_id),
            Message::DisconnectRequest(request) => Self::Communication(request.remote_id),
            Message::DisconnectReply(reply) => Self::Communication(reply.remote_id),
            Message::SidrReply(reply) => Self::Communication(reply.request_id),
        }
    }

    fn service(service_id: u64, private_data: &[u8], sender: u32) -> Self {
        let Some((space, port)) = service_port(service_id) else { return Self::Anyone };
        let header = Endpoints::parse(space, private_data);
        let destination = header.map_or(Ipv6Addr::UNSPECIFIED.into(), |(ends, _)| ends.destination);
        Self::Service { space, port, destination, sender }
    }
}
