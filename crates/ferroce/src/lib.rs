//! Safe RDMA that runs anywhere: on a software device in tests, and on real adapters in production.
//!
//! ```no_run
//! use ferroce::{Connection, Listener};
//!
//! let listener = Listener::bind("127.0.0.1:0")?;
//! let address = listener.local_address();
//! let server = std::thread::spawn(move || -> ferroce::Result<()> {
//!     let connection = listener.accept()?;
//!     while let Some(message) = connection.receive()? {
//!         connection.send(&message)?;
//!     }
//!     Ok(())
//! });
//!
//! let connection = Connection::connect(address)?;
//! connection.send(b"hello")?;
//! assert_eq!(connection.receive()?.as_deref(), Some(&b"hello"[..]));
//! connection.close()?;
//! server.join().unwrap()?;
//! # Ok::<(), ferroce::Error>(())
//! ```
//!
//! # Two levels
//!
//! - [`Listener`], [`Connection`] and [`DatagramEndpoint`] are about as simple as [`std::net`].
//!   With the feature `tokio`, the module of that name has their asynchronous forms.
//! - [`verbs`] and [`cm`] have the objects of libibverbs and librdmacm, one to one.
//!
//! Both speak the standard protocols, so the peer can be any RDMA program.
//!
//! # Two back ends
//!
//! The same program runs on either [`Backend`]. `FERROCE_BACKEND` (`software` or `kernel`) chooses;
//! unset, it is the kernel where that has a device. Building needs no C library.
//!
//! # Safety
//!
//! Safe code cannot touch memory that a device is using. A [`Buffer`] moves into the request that
//! uses it, and comes back when that completes. [`SharedMemory`], which peers may write, is never
//! lent out as a byte slice. Objects keep their parents alive, so they may be dropped in any order.
#![doc(test(attr(deny(unused_must_use))))]

mod address;
mod backend;
pub mod cm;
mod endpoint;
mod error;
pub mod faults;
mod log;
mod macros;
#[cfg(doctest)]
mod misuse;
mod sync;
#[cfg(feature = "tokio")]
pub mod tokio;
pub mod verbs;

pub use address::{Address, ToAddresses};
pub use backend::{Backend, BackendKind, Link};
pub use endpoint::{
    Connection, Datagram, DatagramEndpoint, Listener, Message, Options, Peer, Pending, Request,
    Statistics,
};
pub use error::{Error, ErrorKind, Rejection, Result};
#[doc(no_inline)]
pub use verbs::{Access, Batch, Buffer, BufferPool, MemoryRegion, RemoteMemory, SharedMemory};
