//! Listeners, connections and datagram endpoints, on the safe half of the object level.
//!
//! The logic never waits: it is a [`Pipe`]'s `try_` methods and a [`Procedure`]'s steps. The
//! blocking types here and those of the `tokio` module differ only in how they wait for those.
#![forbid(unsafe_code)]

mod closing;
mod connection;
mod copying;
mod datagram;
mod listener;
mod message;
mod operations;
mod options;
mod pipe;
mod procedure;
mod receiving;
mod registry;
mod responder;
mod sending;
mod station;
mod statistics;
mod terms;
mod waiting;

pub(crate) use closing::{Open, close_all};
pub use connection::{Connection, Pending};
pub use datagram::{Datagram, DatagramEndpoint, Peer};
pub use listener::{Listener, Request};
pub use message::Message;
pub use options::Options;
pub(crate) use pipe::Pipe;
pub(crate) use procedure::Procedure;
pub use statistics::Statistics;
#[cfg(feature = "tokio")]
pub(crate) use {
    closing::report_loss,
    connection::{Ends, common_methods, dial},
    listener::Doors,
    operations::{Outcome, Ticket},
    station::Station,
    waiting::Side,
};
