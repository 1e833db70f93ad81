//! The engine under simulation: directed cases on both kinds of link, and random seeds.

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
mod transfers;
mod waking;
