//! Byte streams and datagrams over RDMA, with the interface of [`std::net`].
//!
//! They speak the rsockets protocol, so the peer may be a C program that uses `rsocket(7)`, on
//! ferroce or on Linux. They run on either of [`ferroce`]'s back ends.
//!
//! ```no_run
//! use std::io::{Read, Write};
//! use std::net::Shutdown;
//!
//! use ferroce_socket::{Listener, Stream};
//!
//! let listener = Listener::bind("127.0.0.1:0")?;
//! let mut client = Stream::connect(listener.local_addr()?)?;
//! client.write_all(b"hello")?;
//! client.shutdown(Shutdown::Write)?;
//!
//! let (mut server, _peer) = listener.accept()?;
//! let mut text = String::new();
//! server.read_to_string(&mut text)?;
//! assert_eq!(text, "hello");
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! The `tokio` feature adds the module `tokio`, whose stream has `AsyncRead` and `AsyncWrite`.
//!
//! The first socket starts a thread, which completes handshakes and notices disconnects. A forked
//! child cannot use its parent's sockets, but may drop them and open its own.

mod datagram;
mod listener;
mod options;
mod protocol;
#[doc(hidden)]
pub mod raw;
mod stream;
mod timeout;
#[cfg(feature = "tokio")]
pub mod tokio;

pub use datagram::DatagramSocket;
#[doc(no_inline)]
pub use ferroce::Backend;
pub use listener::Listener;
pub use options::Options;
pub use stream::Stream;
