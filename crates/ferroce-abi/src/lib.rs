//! The structs of `<infiniband/verbs.h>`, under their C names.
//!
//! Internal to ferroce, with no stable interface. The C library is called with these, and the Rust
//! API's kernel back end calls the system's library with them.
#![expect(missing_docs, reason = "the header names and describes them")]

mod attributes;
mod convert;
mod device;
pub mod layout;
mod objects;
mod tables;
mod work;

pub use attributes::*;
pub use device::*;
pub use objects::*;
pub use tables::*;
pub use work::*;
