//! Managers on a virtual clock and network, checked against what Linux does.

mod binding;
mod datagrams;
mod drafts;
mod faults;
mod handshake;
mod host;
mod infiniband;
mod listeners;
mod scale;
mod teardown;
mod world;
