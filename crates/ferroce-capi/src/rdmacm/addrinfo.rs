//! Address information: `getaddrinfo` with port spaces and queue pair types.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::net::SocketAddr;
use std::{mem, ptr};

use ferroce_types::cm::{Address, EventKind, IbAddress, PortSpace};
use ferroce_types::{Errno, Error, QpType, Result, bail, ensure, error};
use libc::{SOCK_DGRAM, SOCK_STREAM, sockaddr};

use super::abi::{AF_IB, RAI_DNS, RAI_FAMILY, RAI_NUMERICHOST, RAI_PASSIVE, RAI_SA, rdma_addrinfo};
use super::id::Id;
use super::sockaddr as address;
use crate::call::{self, Required};

/// The answer that `rdma_resolve_addrinfo` keeps for `rdma_query_addrinfo`.
pub type Lookup = Option<List>;

/// Entries whose parts all come from `malloc`, since programs replace some of them.
pub struct List(*mut rdma_addrinfo);

impl List {
    fn into_raw(self) -> *mut rdma_addrinfo {
        mem::ManuallyDrop::new(self).0
    }
}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: the list owns its entries, and they own their parts.
        unsafe {
            while let Some(&entry) = self.0.as_ref() {
                let addresses = [entry.ai_src_addr.cast(), entry.ai_dst_addr.cast()];
                let names = [entry.ai_src_canonname.cast(), entry.ai_dst_canonname.cast()];
                for part in [addresses, names, [entry.ai_route, entry.ai_connect]].as_flattened() {
                    libc::free(*part);
                }
                libc::free(mem::replace(&mut self.0, entry.ai_next).cast());
            }
        }
    }
}

/// Makes the one entry for these arguments, or gives `getaddrinfo`'s error code.
///
/// # Safety
/// The strings are null or valid, as are the addresses in `hints`.
unsafe fn look_up(
    node: *const c_char,
    service: *const c_char,
    hints: Option<&rdma_addrinfo>,
) -> Result<Result<List, c_int>> {
    let named = !node.is_null() || !service.is_null();
    ensure!(named || hints.is_some(), EINVAL, "there is no node, service or hint");
    let wanted = hints.copied().unwrap_or_default();
    if wanted.ai_flags & RAI_SA != 0 {
        let alone = node.is_null() && wanted.ai_flags & RAI_DNS == 0;
        ensure!(alone, EOPNOTSUPP, "RAI_SA goes with neither a node nor RAI_DNS");
        bail!(ENOENT, "no subnet administrator has service records");
    }

    let rdma_addrinfo { ai_flags, ai_family, ai_qp_type, ai_port_space, .. } = wanted;
    let start =
        rdma_addrinfo { ai_flags, ai_family, ai_qp_type, ai_port_space, ..Default::default() };
    // SAFETY: `start` has that size.
    let list = List(unsafe { duplicate((&raw const start).cast(), size_of_val(&start)) }?.cast());
    // SAFETY: the entry is new.
    let entry = unsafe { &mut *list.0 };
    if named {
        // SAFETY: the caller's promise.
        match unsafe { resolve(node, service, hints) }? {
            Ok((found, kind)) => fill(entry, found, kind)?,
            Err(code) => return Ok(Err(code)),
        }
    } else {
        // SAFETY: the caller's promise.
        (entry.ai_dst_addr, entry.ai_dst_len) =
            unsafe { copy(wanted.ai_dst_addr, wanted.ai_dst_len) }?;
    }
    if entry.ai_src_len == 0 {
        // SAFETY: the caller's promise.
        (entry.ai_src_addr, entry.ai_src_len) =
            unsafe { copy(wanted.ai_src_addr, wanted.ai_src_len) }?;
    }
    Ok(Ok(list))
}

/// The C library's first answer, with its socket type.
///
/// # Safety
/// The strings are null or valid.
unsafe fn resolve(
    node: *const c_char,
    service: *const c_char,
    hints: Option<&rdma_addrinfo>,
) -> Result<Result<(SocketAddr, c_int), c_int>> {
    let hints = hints.map(socket_hints);
    let hints = hints.as_ref().map_or(ptr::null(), ptr::from_ref);
    let mut found = ptr::null_mut();
    // SAFETY: the arguments are valid. A success leaves at least one entry, which is freed once.
    let (address, kind) = unsafe {
        let _open_to_signals = ferroce_host::shield::Shield::lower();
        let code = libc::getaddrinfo(node, service, hints, &raw mut found);
        if code != 0 {
            let cause = CStr::from_ptr(libc::gai_strerror(code)).to_string_lossy();
            tracing::warn!("getaddrinfo: {cause}");
            return Ok(Err(code));
        }
        let first = (address::read((*found).ai_addr), (*found).ai_socktype);
        libc::freeaddrinfo(found);
        first
    };
    match address? {
        Address::Ip(address) => Ok(Ok((address, kind))),
        Address::Ib(_) => bail!(EAFNOSUPPORT, "getaddrinfo gave no IP address"),
    }
}

fn socket_hints(wanted: &rdma_addrinfo) -> libc::addrinfo {
    // SAFETY: zeros are the empty hints.
    let mut hints: libc::addrinfo = unsafe { mem::zeroed() };
    for (ours, theirs) in [(RAI_PASSIVE, libc::AI_PASSIVE), (RAI_NUMERICHOST, libc::AI_NUMERICHOST)]
    {
        hints.ai_flags |= if wanted.ai_flags & ours == 0 { 0 } else { theirs };
    }
    hints.ai_family = if wanted.ai_family == AF_IB { libc::AF_UNSPEC } else { wanted.ai_family };
    hints.ai_socktype = match QpType::from_raw(wanted.ai_qp_type) {
        Some(QpType::Ud) => SOCK_DGRAM,
        Some(_) => SOCK_STREAM,
        None => 0,
    };
    hints.ai_protocol = match super::id::port_space(wanted.ai_port_space) {
        Ok(PortSpace::Udp | PortSpace::Ipoib) => libc::IPPROTO_UDP,
        Ok(PortSpace::Ib) | Err(_) => 0,
        Ok(_) => libc::IPPROTO_TCP,
    };
    hints
}

/// Completes an entry that holds the hints.
fn fill(entry: &mut rdma_addrinfo, found: SocketAddr, socket_type: c_int) -> Result<()> {
    let (qp_type, space) = match socket_type {
        SOCK_DGRAM => (QpType::Ud, PortSpace::Udp),
        _ => (QpType::Rc, PortSpace::Tcp),
    };
    if entry.ai_qp_type == 0 {
        entry.ai_qp_type = qp_type.raw();
    }
    if entry.ai_port_space == 0 {
        entry.ai_port_space = space.raw().into();
    }
    let as_gid = RAI_FAMILY | RAI_NUMERICHOST;
    let stored = address::store(Some(match entry.ai_family {
        AF_IB if entry.ai_flags & as_gid == as_gid => native(found, entry.ai_port_space),
        _ => Address::Ip(found),
    }));
    entry.ai_family = stored.ss_family.into();
    entry.ai_flags &= RAI_PASSIVE;
    // SAFETY: the storage holds an address of that size.
    let copy = unsafe { copy((&raw const stored).cast(), address::size(entry.ai_family)? as u32) }?;
    match entry.ai_flags {
        RAI_PASSIVE => (entry.ai_src_addr, entry.ai_src_len) = copy,
        _ => (entry.ai_dst_addr, entry.ai_dst_len) = copy,
    }
    Ok(())
}

/// The `AF_IB` address that is written as `address` is.
fn native(address: SocketAddr, space: u32) -> Address {
    let (flow_info, scope_id) = match address {
        SocketAddr::V4(_) => (0, 0),
        SocketAddr::V6(address) => (address.flowinfo(), address.scope_id().into()),
    };
    Address::Ib(IbAddress {
        gid: address.ip().into(),
        pkey: 0xffff,
        flow_info,
        service_id: u64::from(space) << 16 | u64::from(address.port()),
        service_mask: if address.port() == 0 { !0xffff } else { !0 },
        scope_id,
    })
}

/// # Safety
/// `address` is null, or points to `length` bytes.
unsafe fn copy(address: *const sockaddr, length: u32) -> Result<(*mut sockaddr, u32)> {
    if length == 0 {
        return Ok((ptr::null_mut(), 0));
    }
    ensure!(!address.is_null(), EINVAL, "the hint's address of {length} bytes is null");
    // SAFETY: the caller's promise.
    Ok((unsafe { duplicate(address.cast(), length as usize) }?.cast(), length))
}

/// # Safety
/// `source` points to `length` bytes.
unsafe fn duplicate(source: *const c_void, length: usize) -> Result<*mut c_void> {
    // SAFETY: the allocation is checked, and both have that length.
    unsafe {
        let copy = libc::malloc(length);
        ensure!(!copy.is_null(), ENOMEM, "no memory is left for an address");
        copy.copy_from_nonoverlapping(source, length);
        Ok(copy)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: Option<&rdma_addrinfo>,
    result: Option<&mut *mut rdma_addrinfo>,
) -> c_int {
    call::count(|| {
        let result = result.required("the place for the result")?;
        // SAFETY: the program passes valid strings and hints.
        let found = unsafe { look_up(node, service, hints) }?;
        Ok(found.map(|list| *result = list.into_raw()).err().unwrap_or(0))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_freeaddrinfo(list: *mut rdma_addrinfo) {
    drop(List(list));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_resolve_addrinfo(
    id: Option<&Id>,
    node: *const c_char,
    service: *const c_char,
    hints: Option<&rdma_addrinfo>,
) -> c_int {
    call::status(|| {
        let id = id.required("the id")?;
        ensure!(id.private().lookup.is_none(), EBUSY, "the last answer has not been queried");
        let by_name = hints.is_none_or(|hints| hints.ai_flags & RAI_SA == 0);
        ensure!(by_name, EOPNOTSUPP, "RAI_SA needs service records, which no port has");
        // SAFETY: the program passes valid strings and hints.
        let list = unsafe { look_up(node, service, hints) }?.map_err(|code| {
            let errno = if code == libc::EAI_NONAME { Errno::ENOENT } else { Errno::EINVAL };
            Error::new(errno, format!("getaddrinfo failed with code {code}"))
        })?;
        id.private().lookup = Some(list);
        id.request(|inner| inner.write_event(EventKind::AddressInfoResolved, 0, 0))
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_query_addrinfo(
    id: Option<&Id>,
    result: Option<&mut *mut rdma_addrinfo>,
) -> c_int {
    call::status(|| {
        let result = result.required("the place for the result")?;
        let list = id.required("the id")?.private().lookup.take();
        *result = list.ok_or_else(|| error!(ENOENT, "nothing has been resolved"))?.into_raw();
        Ok(())
    })
}
