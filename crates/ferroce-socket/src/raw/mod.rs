//! Sockets whose calls never block, for the public types and for the C functions.
//!
//! Internal to ferroce, with no stable interface.
//!
//! A call does its own share of the data path, and takes a [`Watch`] that says how to wait if it
//! cannot finish. What must happen while the program makes no calls (handshakes, disconnects, the
//! UDP side of datagrams) is done by one service thread.
//!
//! Lock order: the service's registry, then a socket, then its waiters.

mod connection;
mod datagram;
mod error;
mod listener;
mod port;
mod queues;
mod ring;
mod service;
mod session;
mod settings;
mod wait;

pub use connection::Connection;
pub use datagram::{Datagram, Received};
pub(crate) use error::failure;
pub use error::{Error, Result};
pub use ferroce_types::sync::lock;
pub use listener::Listener;
pub use port::Port;
pub use session::Reading;
pub use settings::Settings;
pub use wait::{Deadline, Readiness, Sleeper, Step, Waiters, Watch, block_on, step};

pub use crate::protocol::datagram::MOST_PAYLOAD;
