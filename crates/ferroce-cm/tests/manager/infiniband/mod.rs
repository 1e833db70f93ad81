//! Managers whose ports are on an InfiniBand subnet.

mod groups;
mod ipoib;
mod native;
mod opensm;
mod paths;

use std::sync::Arc;

use ferroce_cm::{Event, EventDetail, Id};
use ferroce_subnet::{Administrator, Subnet};
use ferroce_types::Gid;
use ferroce_types::cm::{Address, DatagramParameters, PortSpace};

use crate::call;
use crate::world::{Process, World, address};

const SERVER_GID: &str = "fe80::2fe:c00:c612:2";
const CLIENT_GID: &str = "fe80::2fe:c00:c612:3";

fn gid(text: &str) -> Gid {
    Gid(text.parse::<std::net::Ipv6Addr>().unwrap().octets())
}

fn datagram(event: &Event) -> DatagramParameters {
    match event.detail {
        EventDetail::Datagram(parameters) | EventDetail::Multicast { parameters, .. } => parameters,
        other => panic!("{other:?} has no datagram parameters"),
    }
}

impl Process {
    fn use_subnet(&mut self, file: &str) {
        let subnet = Arc::new(Subnet::parse(file.as_bytes()).unwrap());
        for at in 0..self.host.devices.len() {
            let interface = self.host.interface(self.host.devices[at].0);
            self.host.devices[at].1.port = subnet.port(&interface).into();
        }
        self.host.administrator = Some(Administrator::new(Arc::clone(&subnet), 0x1122_3344_5566));
        self.host.subnet = Some(subnet);
    }

    fn bound(&mut self, space: PortSpace, at: &str) -> Id {
        let id = self.id(space);
        call!(self, bind(id, address(at))).unwrap();
        id
    }

    /// Joins a group with a new id.
    fn join(&mut self, space: PortSpace, at: &str, group: Address) -> Id {
        let id = self.bound(space, at);
        call!(self, join(id, group, false, 1)).unwrap();
        id
    }
}

impl World {
    fn on_subnet(file: &str) -> Self {
        let mut world = Self::new();
        world.client.use_subnet(file);
        world.server.use_subnet(file);
        world
    }
}
