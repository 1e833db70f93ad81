//! Addresses, with the socket calls' rules about their lengths.

use std::net::SocketAddr;
use std::ptr;

use ferroce_types::cm::Address;
use ferroce_types::{Result, bail, ensure};
use libc::{sockaddr, sockaddr_in, sockaddr_in6, socklen_t};

use crate::rdmacm::sockaddr as convert;

/// # Safety
/// `address` is null, or points to `length` bytes.
pub unsafe fn read(address: *const sockaddr, length: socklen_t) -> Result<SocketAddr> {
    let length = length as usize;
    ensure!(!address.is_null(), EFAULT, "the address is null");
    ensure!(length >= size_of::<sockaddr_in>(), EINVAL, "no address has only {length} bytes");
    // SAFETY: there are bytes enough for the family.
    let family = unsafe { address.cast::<libc::sa_family_t>().read_unaligned() };
    match family.into() {
        libc::AF_INET => {}
        libc::AF_INET6 if length >= size_of::<sockaddr_in6>() => {}
        libc::AF_INET6 => bail!(EINVAL, "an IPv6 address has more than {length} bytes"),
        _ => bail!(EAFNOSUPPORT, "address family {family} is not AF_INET or AF_INET6"),
    }
    // SAFETY: the whole address is there.
    match unsafe { convert::read(address) }? {
        Address::Ip(address) => Ok(address),
        Address::Ib(_) => bail!(EAFNOSUPPORT, "rsockets have only IP addresses"),
    }
}

/// Stores as much of `address` as fits, and its whole length.
///
/// # Safety
/// `length` is null, or points to the number of bytes at `into`.
pub unsafe fn write(address: SocketAddr, into: *mut sockaddr, length: *mut socklen_t) {
    // SAFETY: the caller's promise.
    let Some(length) = (unsafe { length.as_mut() }) else { return };
    let size = if address.is_ipv4() { size_of::<sockaddr_in>() } else { size_of::<sockaddr_in6>() };
    if !into.is_null() {
        let (stored, count) =
            (convert::store(Some(Address::Ip(address))), size.min(*length as usize));
        // SAFETY: neither side has fewer bytes.
        unsafe { ptr::copy_nonoverlapping((&raw const stored).cast::<u8>(), into.cast(), count) };
    }
    *length = size as socklen_t;
}
