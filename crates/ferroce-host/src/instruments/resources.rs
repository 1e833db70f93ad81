//! A process's objects as RDMA netlink lists them.
//!
//! Each is an attribute, with the type of its table. Its value is an entry of that table, with the
//! device's index added.

use std::net::SocketAddr;

use ferroce_engine::{ConnectionStatus, Engine, Platform, QueuePairStatus, Resource};
use ferroce_types::cm::Address;
use ferroce_types::{QpState, limits};
use ferroce_wire::netlink::Attributes;

use crate::netlink::nldev::*;

pub(crate) fn describe(engine: &Engine<impl Platform>) -> Vec<u8> {
    let mut all = Attributes::default();
    for status in engine.queue_pair_statuses() {
        all.add(RES_QP, queue_pair(&status).add_word(DEV_INDEX, status.device.index()));
    }
    let offered = engine.devices();
    for status in engine.connection_statuses() {
        let own = engine.device_for_id(&status.0.addresses, status.0.qp_type);
        // A wildcard listener is on every device.
        let is_everywhere = own.is_none() && status.0.state == "listening";
        for device in own.iter().chain(offered.iter().filter(|_| is_everywhere)) {
            all.add(RES_CM_ID, id(&status).add_word(DEV_INDEX, device.index()));
        }
    }
    for (device, number, resource) in engine.resources() {
        let mut entry = Attributes::default();
        entry.add_word(DEV_INDEX, device.index());
        match resource {
            Resource::Context => all.add(RES_CTX, entry.add_word(RES_CTXN, number)),
            Resource::Domain { handle, users } => {
                all.add(RES_PD, entry.add_word(RES_PDN, handle).add_long(RES_USECNT, users.into()))
            }
            Resource::Completions { capacity, users } => {
                entry.add_word(RES_CQN, number).add_word(RES_CQE, capacity);
                all.add(RES_CQ, entry.add_long(RES_USECNT, users.into()))
            }
            Resource::Region { domain, length } => {
                entry.add_word(RES_MRN, number).add_word(RES_PDN, domain);
                all.add(RES_MR, entry.add_long(RES_MRLEN, length))
            }
            Resource::SharedQueue { domain, is_xrc } => {
                entry.add_word(RES_SRQN, number).add_word(RES_PDN, domain);
                all.add(RES_SRQ, entry.add(RES_TYPE, [is_xrc.into()]))
            }
        };
    }
    all.0
}

fn queue_pair(status: &QueuePairStatus) -> Attributes {
    let mut entry = Attributes::default();
    entry.add_word(RES_LQPN, status.number).add_word(RES_SQ_PSN, status.psns.0);
    entry.add(RES_TYPE, [status.qp_type.raw() as u8]).add(RES_STATE, [status.state.raw() as u8]);
    if status.state != QpState::Reset {
        entry.add_word(PORT_INDEX, limits::PORT.into());
    }
    if let Some((_, peer)) = status.peer {
        entry.add_word(RES_RQPN, peer).add_word(RES_RQ_PSN, status.psns.1);
    }
    if let Some(domain) = status.domain {
        entry.add_word(RES_PDN, domain);
    }
    entry
}

fn id((status, qp_number): &ConnectionStatus) -> Attributes {
    // Linux's `enum rdma_cm_state`.
    let state = match status.state {
        "idle" => 0,
        "resolving" => 2,
        "resolved" => 4,
        "connecting" | "established" => 5,
        "bound" => 7,
        "listening" => 8,
        "removed" => 9,
        _ => 6,
    };
    let mut entry = Attributes::default();
    entry.add_word(RES_CM_IDN, status.id.0 as u32).add_word(PORT_INDEX, limits::PORT.into());
    entry.add(RES_STATE, [state]).add_word(RES_PS, status.space.raw().into());
    if let Some(number) = qp_number {
        entry.add_word(RES_LQPN, *number).add(RES_TYPE, [status.qp_type.raw() as u8]);
    }
    let addresses = status.addresses;
    for (kind, address) in [(RES_SRC_ADDR, addresses.source), (RES_DST_ADDR, addresses.destination)]
    {
        if let Some(Address::Ip(address)) = address {
            entry.add(kind, storage(address));
        }
    }
    entry
}

/// A `sockaddr_storage`.
fn storage(address: SocketAddr) -> Vec<u8> {
    let (family, rest) = match address {
        SocketAddr::V4(address) => (libc::AF_INET, address.ip().octets().to_vec()),
        SocketAddr::V6(address) => (libc::AF_INET6, [&[0; 4], &address.ip().octets()[..]].concat()),
    };
    let mut bytes =
        [&(family as u16).to_ne_bytes(), &address.port().to_be_bytes(), &rest[..]].concat();
    bytes.resize(size_of::<libc::sockaddr_storage>(), 0);
    bytes
}
