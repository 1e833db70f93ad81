//! Listeners, connections and datagram endpoints, on the safe half of the object level.
//!
//! The logic never waits: it is a [`Pipe`]'s `try_` methods and a [`Procedure`]'s steps. The
//! blocking types here and those of the `tokio` module differ only in how they wait for those.
#![forbid(unsafe_code)]

mod connection;
mod datagram;
mod listener;
mod options;
mod pipe;
mod procedure;
mod receiving;
mod responder;
mod sending;
mod spin;
mod station;
mod waiting;

pub use connection::Connection;
pub use datagram::{Datagram, DatagramEndpoint, Peer};
pub use listener::{Listener, Request};
pub use options::Options;
pub(crate) use pipe::Pipe;
pub(crate) use procedure::Procedure;
pub use receiving::Message;
#[cfg(feature = "tokio")]
pub(crate) use {
    connection::{Ends, common_methods, dial},
    sending::{Operation, Outcome},
    station::Station,
    waiting::Side,
};
