//! The `rdma_*` functions of librdmacm.

mod abi;
mod addrinfo;
mod channel;
mod connection;
mod devices;
mod endpoint;
mod event;
mod id;
mod multicast;
mod queues;
pub mod sockaddr;
mod waits;

use std::io;

use ferroce_types::sync::lock;
use ferroce_types::{Error, Result};

/// The object that a verbs function made, or the error that it left in `errno`.
fn made<T>(what: &str, object: *mut T) -> Result<*mut T> {
    if object.is_null() {
        let error = io::Error::last_os_error();
        return Err(Error::system(format_args!("cannot make the {what}"), error));
    }
    Ok(object)
}
