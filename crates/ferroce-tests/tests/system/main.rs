//! Tests of the whole product. They are one binary so that it links, and the guest boots, once.

mod applications;
mod check;
mod command;
mod congestion;
mod connection_manager;
mod data_path;
mod differential;
mod ecosystem;
mod faults;
mod first_steps;
mod harness;
mod infiniband;
mod instruments;
mod layers;
mod manual;
mod network;
mod one_host;
mod packages;
mod process;
mod programs;
mod rsockets;
mod sandboxes;
mod sockets;
mod tools;
mod wire;
