//! Linux's own captures: as they are, in every form that they reach users in, and with faults added.

mod faults;
mod files;
mod forms;
mod linux;
mod scale;
mod support;
