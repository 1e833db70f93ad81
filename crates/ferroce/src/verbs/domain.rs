//! Protection domains and address handles.

use std::sync::Arc;

use super::{AddressVector, Context};
use crate::Result;
use crate::backend::{Raw, on};
use crate::macros::debug_by;

/// A set of objects that may be used together (`ibv_pd`).
///
/// A peer reaches only the memory that is registered in the domain of the queue pair it talks to.
#[derive(Clone)]
pub struct ProtectionDomain(Arc<(Raw!(Domain), Context)>);

impl ProtectionDomain {
    pub(super) fn new(context: &Context, raw: Raw!(Domain)) -> Self {
        Self(Arc::new((raw, context.clone())))
    }

    pub(super) fn raw(&self) -> &Raw!(Domain) {
        &self.0.0
    }

    /// The context that it was made on.
    pub fn context(&self) -> &Context {
        &self.0.1
    }

    /// Makes the handle through which datagrams reach a port or a multicast group.
    pub fn create_address_handle(&self, address: &AddressVector) -> Result<AddressHandle> {
        let raw = on!(self.raw(), |domain, wrap| wrap(domain.create_address_handle(address)?));
        Ok(AddressHandle(Arc::new(Handle { raw, domain: self.clone(), address: *address })))
    }
}

impl PartialEq for ProtectionDomain {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for ProtectionDomain {}

debug_by!(ProtectionDomain: context);

/// The way to a remote port or a multicast group (`ibv_ah`).
#[derive(Clone)]
pub struct AddressHandle(pub(super) Arc<Handle>);

pub(super) struct Handle {
    pub raw: Raw!(AddressHandle),
    pub domain: ProtectionDomain,
    address: AddressVector,
}

impl AddressHandle {
    /// What it was made from.
    pub fn address(&self) -> &AddressVector {
        &self.0.address
    }
}

debug_by!(AddressHandle: address);

/// All that a datagram needs to reach a queue pair or a multicast group.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Destination {
    /// The way to the port or group.
    pub handle: AddressHandle,
    /// The remote queue pair; `0xff_ffff` for a group.
    pub qp_number: u32,
    /// The key that the receiver demands.
    pub qkey: u32,
}

impl Destination {
    /// Puts the three together.
    pub fn new(handle: AddressHandle, qp_number: u32, qkey: u32) -> Self {
        Self { handle, qp_number, qkey }
    }
}
