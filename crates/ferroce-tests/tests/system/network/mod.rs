//! The networks that clusters have: their routes, addresses, bridges and groups.

mod multicast;
mod offer;
mod routing;

use std::fmt::Display;

use ferroce_tests::Host;

#[track_caller]
fn shell(host: &Host, script: impl Into<String>) -> String {
    host.root("bash -ec").arg(script).succeeds().stdout
}

/// Moves checked data in packets of the path's whole MTU, from `client` to `address` of `server`.
#[track_caller]
fn ping(server: &Host, client: &Host, address: impl Display, options: &str) {
    let rping = format!("rping -a {address} -C 2 -S 20000 -V");
    let listener = server.rdma(format!("{rping} -s")).serve();
    client.rdma(format!("{rping} -c {options}")).succeeds();
    listener.succeeds();
}
