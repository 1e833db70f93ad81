//! The kernel's connection manager ABI, version 4: what is written to `/dev/infiniband/rdma_cm`.
//!
//! A [`Command`] names the address of a buffer, which the kernel fills with a reply. Replies are
//! parsed from arrays of their full size, and every length inside them is checked, so nothing
//! here panics. Fields are in host order unless they mirror the wire.

mod address;
mod command;
mod cursor;
mod path;
mod reply;
#[cfg(test)]
mod tests;

pub use command::{Command, IdOption, Offer, Query};
pub use path::{PATH_ENTRY, emit_path, parse_path_option};
pub use reply::{
    AddressReply, EventDetail, EventReply, PATH_HEADER, QP_ATTRIBUTES, RouteReply, parse_paths,
    parse_qp_attributes, path_count,
};

/// The version in `/sys/class/misc/rdma_cm/abi_version` that this module speaks.
pub const ABI_VERSION: u32 = 4;

/// What a reply's device index is set to before the call. Older kernels leave it so.
pub const NO_DEVICE_INDEX: u32 = u32::MAX;

/// A command cannot be encoded, or a reply makes no sense.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The length field of private data has eight bits.
    #[error("{0} bytes of private data are more than any message carries")]
    PrivateData(usize),
    /// An address is not as long as its family's.
    #[error("an address of family {family} cannot have {size} bytes")]
    AddressSize {
        /// The `AF_` number.
        family: u16,
        /// The size that the kernel gave.
        size: usize,
    },
    /// An id has a primary and an alternate path at most.
    #[error("{0} paths are more than the reply holds")]
    PathCount(u32),
    /// A list of paths has none that a connection can use.
    #[error("no path is flagged as primary, for management, and in both directions")]
    NoPrimaryPath,
    /// A field has a value that the ABI does not define.
    #[error("{value} is not a valid {field}")]
    Value {
        /// The field's name.
        field: &'static str,
        /// Its value.
        value: u32,
    },
}
