//! The connection manager's objects, one to one.
//!
//! Calls on an [`Id`] start something and return; an [`Event`] on its [`EventChannel`] tells how it
//! went. Events need no acknowledgement, so dropping an id never waits for one.
//!
//! ```no_run
//! use std::net::SocketAddr;
//! use std::time::Duration;
//!
//! use ferroce::Backend;
//! use ferroce::cm::{EventChannel, EventKind, Offer, PortSpace};
//! use ferroce::verbs::{Access, QpOptions, QpType};
//!
//! let channel = EventChannel::new(&Backend::from_env()?)?;
//! let (id, timeout) = (channel.create_id(PortSpace::Tcp)?, Duration::from_secs(2));
//! id.resolve_address(None, SocketAddr::from(([192, 0, 2, 1], 7471)), timeout)?;
//! channel.wait(None)?.into_result()?;
//! id.resolve_route(timeout)?;
//! channel.wait(None)?.into_result()?;
//!
//! let context = id.context()?;
//! let completions = context.create_completion_queue(32)?;
//! let options = QpOptions::new(QpType::Rc, &completions);
//! let queue_pair = context.create_domain()?.create_queue_pair(&options)?;
//! id.attach_queue_pair(&queue_pair, Access::REMOTE_WRITE)?;
//!
//! id.connect(&Offer::new().private_data(b"hello"))?;
//! if let EventKind::Established(reply) = channel.wait(None)?.into_result()? {
//!     println!("the peer says {:?}", reply.private_data());
//! }
//! # Ok::<(), ferroce::Error>(())
//! ```

mod channel;
mod event;
mod handshake;
mod id;
mod offer;

pub use channel::EventChannel;
pub use event::{Event, EventKind};
pub use ferroce_types::cm::{
    ConnectionParameters, DatagramParameters, Ece, IbAddress, PathRecord, PortSpace,
};
pub use id::{Id, Membership};
pub use offer::{Offer, PeerOffer};
