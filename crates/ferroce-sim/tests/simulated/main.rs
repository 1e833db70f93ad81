//! The engine under simulation: directed cases on both kinds of link, and random seeds.

mod congestion;
mod datagrams;
mod errors;
mod explained;
mod guards;
mod keepalive;
mod pair;
mod properties;
mod queues;
mod recovery;
mod seeds;
mod siblings;
mod transfers;
mod waking;
