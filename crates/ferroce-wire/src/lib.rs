//! The bytes that ferroce sends and receives.
//!
//! Internal to ferroce, with no stable interface.
#![forbid(unsafe_code)]

pub mod grh;
mod header;
pub mod icrc;
pub mod mad;
pub mod netlink;
pub mod packet;
pub mod private_data;
mod psn;
pub mod ucma;

pub use header::{
    Acknowledgement, Header, MANAGEMENT_QKEY, MANAGEMENT_QP, MULTICAST_QP, Nak, Operation, Service,
};
pub use psn::Psn;
