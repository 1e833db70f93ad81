//! `sockaddr_in`, `sockaddr_in6` and `sockaddr_ib`.

use std::net::{SocketAddr, SocketAddrV6};

use ferroce_types::Gid;
use ferroce_types::cm::{Address, IbAddress};

use super::Error;
use super::cursor::{Reader, Writer};

/// The size of `sockaddr_storage`.
pub(super) const STORAGE: usize = 128;
/// The size of `sockaddr_in6`, which is all that the oldest commands have room for.
pub(super) const IP_STORAGE: usize = 28;

const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
const AF_IB: u16 = 27;

/// The bytes of an address, as many as its family has. No address has none.
pub(super) fn emit(address: Option<Address>) -> Vec<u8> {
    let mut out = Writer::default();
    match address {
        None => &mut out,
        Some(Address::Ip(SocketAddr::V4(ip))) => {
            out.u16(AF_INET).bytes(&ip.port().to_be_bytes()).bytes(&ip.ip().octets()).zeros(8)
        }
        // Like the standard library, this takes `flowinfo` as the field's raw contents.
        Some(Address::Ip(SocketAddr::V6(ip))) => {
            out.u16(AF_INET6).bytes(&ip.port().to_be_bytes()).u32(ip.flowinfo());
            out.bytes(&ip.ip().octets()).u32(ip.scope_id())
        }
        Some(Address::Ib(ib)) => {
            out.u16(AF_IB).bytes(&ib.pkey.to_be_bytes()).bytes(&ib.flow_info.to_be_bytes());
            out.bytes(&ib.gid.0).bytes(&ib.service_id.to_be_bytes());
            out.bytes(&ib.service_mask.to_be_bytes()).u64(ib.scope_id)
        }
    };
    out.0
}

/// Reads the address in `field`. A `size` from the kernel must be that of the family.
pub(super) fn parse(field: &[u8], size: Option<u16>) -> Result<Option<Address>, Error> {
    let mut fields = Reader(field);
    let family = fields.u16();
    let expected = match family {
        0 => 0,
        AF_INET => 16,
        AF_INET6 => 28,
        AF_IB => 48,
        _ => return Err(Error::Value { field: "address family", value: family.into() }),
    };
    let size = size.map_or(expected, usize::from);
    if size != expected || size > field.len() {
        return Err(Error::AddressSize { family, size });
    }
    Ok(match family {
        AF_INET => {
            let port = fields.be16();
            Some(Address::Ip((fields.array::<4>(), port).into()))
        }
        AF_INET6 => {
            let (port, flow, ip) = (fields.be16(), fields.u32(), fields.array::<16>());
            Some(Address::Ip(SocketAddrV6::new(ip.into(), port, flow, fields.u32()).into()))
        }
        AF_IB => Some(Address::Ib(IbAddress {
            pkey: fields.be16(),
            flow_info: fields.be32(),
            gid: Gid(fields.array()),
            service_id: fields.be64(),
            service_mask: fields.be64(),
            scope_id: fields.u64(),
        })),
        _ => None,
    })
}
