//! Socket addresses, between C and Rust.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};
use std::{mem, ptr};

use ferroce_types::cm::{Address, IbAddress};
use ferroce_types::{Gid, Result, bail, ensure};
use libc::{AF_INET, AF_INET6, c_int, sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};

use super::abi::{AF_IB, sockaddr_ib};

/// The size of an address of `family`.
pub fn size(family: c_int) -> Result<usize> {
    Ok(match family {
        AF_INET => size_of::<sockaddr_in>(),
        AF_INET6 => size_of::<sockaddr_in6>(),
        AF_IB => size_of::<sockaddr_ib>(),
        _ => bail!(EINVAL, "address family {family} is not AF_INET, AF_INET6 or AF_IB"),
    })
}

/// Reads an address.
///
/// # Safety
/// `address` is null, or points to a whole address of the family that it names.
pub unsafe fn read(address: *const sockaddr) -> Result<Address> {
    ensure!(!address.is_null(), EINVAL, "the address is null");
    // SAFETY: every address starts with its family.
    let family = c_int::from(unsafe { address.cast::<libc::sa_family_t>().read_unaligned() });
    size(family)?;
    // SAFETY: the family says which structure the caller has there.
    Ok(unsafe {
        match family {
            AF_INET => from_ipv4(&address.cast::<sockaddr_in>().read_unaligned()),
            AF_INET6 => from_ipv6(&address.cast::<sockaddr_in6>().read_unaligned()),
            _ => from_ib(&address.cast::<sockaddr_ib>().read_unaligned()),
        }
    })
}

/// Reads an address whose size the caller states. No bytes are no address.
///
/// # Safety
/// `address` is null, or points to `length` bytes.
pub unsafe fn read_sized(address: *const sockaddr, length: u32) -> Result<Option<Address>> {
    if length == 0 {
        return Ok(None);
    }
    let length = length as usize;
    ensure!(!address.is_null(), EINVAL, "the address of {length} bytes is null");
    ensure!(length >= size_of::<sockaddr_in>(), EINVAL, "no address has only {length} bytes");
    // SAFETY: there are bytes enough for the family.
    let family = c_int::from(unsafe { address.cast::<libc::sa_family_t>().read_unaligned() });
    let size = size(family)?;
    ensure!(length == size, EINVAL, "an address of family {family} has {size} bytes, not {length}");
    // SAFETY: the whole address is there.
    unsafe { read(address) }.map(Some)
}

/// The C form of an address: zeros for none.
pub fn store(address: Option<Address>) -> sockaddr_storage {
    match address {
        None => storage(()),
        Some(Address::Ip(SocketAddr::V4(address))) => storage(sockaddr_in {
            sin_family: AF_INET as _,
            sin_port: address.port().to_be(),
            sin_addr: libc::in_addr { s_addr: address.ip().to_bits().to_be() },
            sin_zero: [0; 8],
        }),
        Some(Address::Ip(SocketAddr::V6(address))) => storage(sockaddr_in6 {
            sin6_family: AF_INET6 as _,
            sin6_port: address.port().to_be(),
            sin6_flowinfo: address.flowinfo().to_be(),
            sin6_addr: libc::in6_addr { s6_addr: address.ip().octets() },
            sin6_scope_id: address.scope_id(),
        }),
        Some(Address::Ib(address)) => storage(sockaddr_ib {
            sib_family: AF_IB as _,
            sib_pkey: address.pkey.to_be(),
            sib_flowinfo: address.flow_info.to_be(),
            sib_addr: address.gid.0,
            sib_sid: address.service_id.to_be(),
            sib_sid_mask: address.service_mask.to_be(),
            sib_scope_id: address.scope_id,
        }),
    }
}

/// A stored address's port, in network order; 0 if it has none.
pub fn port(address: &sockaddr_storage) -> u16 {
    // SAFETY: the storage is large enough for every family.
    match unsafe { read(ptr::from_ref(address).cast()) } {
        Ok(Address::Ip(address)) => address.port().to_be(),
        Ok(Address::Ib(address)) => (address.service_id as u16).to_be(),
        Err(_) => 0,
    }
}

fn storage<T: Copy>(address: T) -> sockaddr_storage {
    const { assert!(size_of::<T>() <= size_of::<sockaddr_storage>()) };
    // SAFETY: any bytes are a valid storage, and the address fits.
    unsafe {
        let mut storage: sockaddr_storage = mem::zeroed();
        (&raw mut storage).cast::<T>().write_unaligned(address);
        storage
    }
}

fn from_ipv4(address: &sockaddr_in) -> Address {
    let ip = Ipv4Addr::from_bits(u32::from_be(address.sin_addr.s_addr));
    Address::Ip(SocketAddrV4::new(ip, u16::from_be(address.sin_port)).into())
}

fn from_ipv6(address: &sockaddr_in6) -> Address {
    Address::Ip(SocketAddr::V6(SocketAddrV6::new(
        Ipv6Addr::from(address.sin6_addr.s6_addr),
        u16::from_be(address.sin6_port),
        u32::from_be(address.sin6_flowinfo),
        address.sin6_scope_id,
    )))
}

fn from_ib(address: &sockaddr_ib) -> Address {
    Address::Ib(IbAddress {
        gid: Gid(address.sib_addr),
        pkey: u16::from_be(address.sib_pkey),
        flow_info: u32::from_be(address.sib_flowinfo),
        service_id: u64::from_be(address.sib_sid),
        service_mask: u64::from_be(address.sib_sid_mask),
        scope_id: address.sib_scope_id,
    })
}

#[cfg(test)]
mod tests {
    use ferroce_types::Errno;

    use super::*;

    fn read_back(storage: &sockaddr_storage, length: u32) -> Result<Option<Address>> {
        // SAFETY: no length in these tests exceeds the storage's.
        unsafe { read_sized(ptr::from_ref(storage).cast(), length) }
    }

    #[test]
    fn every_family_comes_back_with_its_port() {
        let ib = IbAddress { pkey: 0x8001, service_id: 0x0106_1d2f, ..IbAddress::default() };
        for (address, length) in [
            (Address::Ip("192.0.2.1:7471".parse().unwrap()), 16),
            (Address::Ip("[fe80::1%3]:7471".parse().unwrap()), 28),
            (Address::Ib(ib), 48),
        ] {
            let storage = store(Some(address));
            assert_eq!(read_back(&storage, length), Ok(Some(address)));
            assert_eq!(port(&storage).to_ne_bytes(), [0x1d, 0x2f]);
        }
    }

    #[test]
    fn a_size_must_agree_with_the_family() {
        let storage = store(Some(Address::Ip("[::1]:1".parse().unwrap())));
        for length in [1, 16, 48, 128] {
            assert_eq!(read_back(&storage, length).unwrap_err().errno(), Errno::EINVAL);
        }
        assert_eq!(read_back(&storage, 0), Ok(None));
        assert_eq!(read_back(&store(None), 16).unwrap_err().errno(), Errno::EINVAL);
    }
}
