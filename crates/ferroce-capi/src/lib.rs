//! ferroce as one shared object that answers to `libibverbs.so.1` and `librdmacm.so.1`.
//!
//! Each function converts its arguments, calls the engine and converts the answer. To add one:
//!
//! - Write it as `#[unsafe(no_mangle)] extern "C" fn`. `link/exports.map` gives it its version.
//! - Take pointers as `Option<&T>` or `Option<&mut T>`, and refuse null with [`call::Required`].
//! - Wrap the body in the function of [`call`] that has its error convention.
//! - Declare its structs with [`abi::c_structs`], which tests them against the system's headers.
//!
//! Every function's safety contract is that of its manual page.
#![allow(non_camel_case_types)]

use ferroce_abi as abi;

mod call;
mod launcher;
mod nldev;
mod private;
mod process;
mod rdmacm;
mod rsocket;
mod sysfs;
mod verbs;
mod waiting;
