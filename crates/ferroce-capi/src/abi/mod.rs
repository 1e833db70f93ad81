//! The structs of `<infiniband/verbs.h>`, under their C names.

mod attributes;
mod convert;
mod device;
mod objects;
mod tables;
mod work;

pub use attributes::*;
pub use device::*;
pub use objects::*;
pub use tables::*;
pub use work::*;
