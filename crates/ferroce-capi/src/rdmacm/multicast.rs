//! Multicast groups.

use std::ffi::{c_int, c_void};

use ferroce_types::cm::Address;
use ferroce_types::{Result, ensure};
use libc::sockaddr;

use super::abi::rdma_cm_join_mc_attr_ex;
use super::id::Id;
use super::sockaddr as address;
use crate::call::{self, Required};

/// `RDMA_CM_JOIN_MC_ATTR_ADDRESS` and `RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS`.
const ALL_ATTRIBUTES: u32 = 0b11;
const SEND_ONLY: u32 = 1;

fn join(id: Option<&Id>, group: Address, send_only: bool, context: *mut c_void) -> Result<()> {
    let token = context.expose_provenance() as u64;
    id.required("the id")?.request(|inner| inner.join(group, send_only, token))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_join_multicast(
    id: Option<&Id>,
    group: *const sockaddr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes an address.
    call::status(|| join(id, unsafe { address::read(group) }?, false, context))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_join_multicast_ex(
    id: Option<&Id>,
    attr: Option<&rdma_cm_join_mc_attr_ex>,
    context: *mut c_void,
) -> c_int {
    call::status(|| {
        let &rdma_cm_join_mc_attr_ex { comp_mask, join_flags, addr } = attr.required("attr")?;
        ensure!(comp_mask <= ALL_ATTRIBUTES, EOPNOTSUPP, "comp_mask {comp_mask:#x} is unknown");
        ensure!(comp_mask == ALL_ATTRIBUTES, EINVAL, "a join needs both its address and its flags");
        ensure!(join_flags <= SEND_ONLY, EINVAL, "join flag {join_flags} is unknown");
        // SAFETY: the program passes an address.
        join(id, unsafe { address::read(addr) }?, join_flags == SEND_ONLY, context)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_leave_multicast(id: Option<&Id>, group: *const sockaddr) -> c_int {
    call::status(|| {
        let id = id.required("the id")?;
        // SAFETY: the program passes an address.
        let membership = id.inner.start_leaving(unsafe { address::read(group) }?)?;
        // Nobody else would acknowledge the join that a synchronous id still holds.
        if id.is_synchronous() {
            id.acknowledge_event();
        }
        id.inner.finish_leaving(membership);
        Ok(())
    })
}
