//! One process's software devices: verbs objects, dispatch, and the connection manager's hold on
//! its queue pairs. It does no I/O: a [`Platform`] supplies that.
//!
//! Internal to ferroce, with no stable interface.
#![forbid(unsafe_code)]

mod platform;

pub use platform::{Arrival, Flow, Inbox, Link, Origin, Parcel, Platform, PortPolicy, Signal};
