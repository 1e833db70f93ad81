//! rsockets: the `r*` and `repoll_*` functions of librdmacm, over `ferroce_socket::raw`.

mod address;
mod blocking;
mod closing;
mod epoll;
mod mapping;
mod options;
mod poll;
mod setup;
mod socket;
mod table;
mod transfer;
mod turn;
mod vectors;
