//! The connection manager: the RDMA CM over the InfiniBand CM, with no I/O.
//!
//! A [`Manager`] holds the ids of one process in one network namespace. Its driver:
//!
//! 1. passes in the program's calls, and what happens (the `handle_*` methods);
//! 2. after each, drains [`Manager::poll_event`] and rearms from [`Manager::poll_timeout`].
//!
//! The manager never touches a queue pair. It says what the attributes of one must be
//! ([`Manager::qp_attributes`]), and the driver applies them, through [`Driving`].
//!
//! Functions such as `cm_rep_handler`, `cma_check_port` and `ucma_listen` are where Linux 6.12 has the
//! same rule, in `drivers/infiniband/core`.
//!
//! Internal to ferroce, with no stable interface.
#![forbid(unsafe_code)]

mod driving;
mod environment;
mod event;
mod ib;
mod rdma;
mod recipient;
mod sa;

pub use driving::Driving;
pub use environment::{Binding, BindingMode, Device, Environment, Incoming, Outgoing, RemotePeer};
pub use event::{Event, EventDetail};
use ferroce_types::Flow;
pub use rdma::{Addresses, Id, IdOption, IdStatus, Manager, Membership, Offer};
pub use recipient::{Recipient, recipient};
