//! The asynchronous forms, for tokio. The runtime needs its I/O and time drivers (`enable_all`).
//!
//! ```no_run
//! use ferroce::tokio::{Connection, Listener};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> ferroce::Result<()> {
//! let listener = Listener::bind("127.0.0.1:0").await?;
//! let address = listener.local_address();
//! tokio::spawn(async move {
//!     let connection = listener.accept().await?;
//!     while let Some(message) = connection.receive().await? {
//!         connection.send(&message).await?;
//!     }
//!     Ok::<_, ferroce::Error>(())
//! });
//!
//! let connection = Connection::connect(address).await?;
//! connection.send(b"hello").await?;
//! assert_eq!(connection.receive().await?.as_deref(), Some(&b"hello"[..]));
//! connection.close().await
//! # }
//! ```
//!
//! # Cancellation
//!
//! Every future is `Send`, and may be dropped at any await, so `select!` and `timeout` are safe:
//!
//! | Dropped future | What has happened |
//! |---|---|
//! | `receive`, `accept`, `next_request`, `wait`, `flush`, `closed` | Nothing: the next call gets what this one would have |
//! | `send`, `send_vectored`, `send_to`, `start` | Nothing was sent |
//! | `read`, `write`, atomics, `Pending::wait` | It was not started, or it runs to its end; only then is its buffer dropped |
//! | `connect`, `resolve`, `join` | It is called off |
//! | `close` | The same as dropping the connection |

mod address;
mod connection;
mod datagram;
mod driver;
mod listener;
mod objects;

pub use address::ToAddresses;
pub use connection::{Connection, Pending};
pub use datagram::DatagramEndpoint;
pub use listener::{Listener, Request};
pub use objects::{AsyncEvents, CompletionChannel, CompletionQueue, EventChannel};
