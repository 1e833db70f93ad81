//! The engine, as the connection manager's state machines see it.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use ferroce_cm::{Binding, BindingMode, Environment, Outgoing};
use ferroce_subnet::{Administrator, Subnet};
use ferroce_types::cm::PortSpace;
use ferroce_types::{Errno, Instant, Result, Route};

use super::ports::Ports;
use super::routing::Router;
use crate::{Engine, Flow, Platform};

pub struct World<'a, P: Platform> {
    pub engine: &'a Arc<Engine<P>>,
    pub ports: &'a mut Ports<P>,
    pub router: &'a mut Router<P>,
    pub administrator: &'a mut Option<Administrator>,
}

impl<P: Platform> Environment for World<'_, P> {
    fn now(&self) -> Instant {
        self.engine.platform().now()
    }

    fn random(&mut self) -> u64 {
        self.engine.platform().random()
    }

    fn communication_block(&mut self) -> Result<u16> {
        self.engine.first_block()
    }

    fn device(&self, interface: u32) -> Option<ferroce_cm::Device> {
        let device = self.engine.device_on(interface)?;
        Some(ferroce_cm::Device { guid: device.guid(), port: device.port() })
    }

    fn interface_of(&self, address: IpAddr, scope: u32) -> Option<u32> {
        let device = self.engine.owner_of(address, scope)?;
        device.admit(address);
        Some(device.index())
    }

    fn route(&mut self, source: Option<IpAddr>, destination: IpAddr, scope: u32) -> Result<Route> {
        let platform = self.engine.platform();
        let route = self.engine.route(source, destination, scope)?;
        // A group has members on this host too, so it is of use without the wire.
        if !route.local && !destination.is_multicast() {
            platform.open_wire()?;
        }
        Ok(route)
    }

    fn ipv6_only(&self) -> bool {
        self.ports.ipv6_only(self.engine.platform())
    }

    fn may_bind_privileged_ports(&self) -> bool {
        self.engine.platform().may_bind_privileged_ports()
    }

    fn claim_port(&mut self, binding: &Binding) -> Result<()> {
        let platform = self.engine.platform();
        // The port is open before anybody can learn that it listens.
        let is_public =
            binding.mode == BindingMode::Listening && !binding.address.ip().is_loopback();
        let service = is_public.then(|| platform.adopt_service(binding.address.port()));
        self.ports.claim(platform, binding)?;
        match service {
            Some(Ok(claim)) => drop(self.router.services.insert(*binding, claim)),
            Some(Err(error)) => {
                tracing::warn!(
                    "the listener on {} may serve only this host: {error}",
                    binding.address
                );
            }
            None => {}
        }
        Ok(())
    }

    fn release_port(&mut self, binding: &Binding) {
        self.ports.release(binding);
        self.router.services.remove(binding);
    }

    fn claim_port_block(
        &mut self,
        space: PortSpace,
        size: u32,
    ) -> Result<Option<RangeInclusive<u16>>> {
        self.ports.claim_block(self.engine.platform(), space, size)
    }

    fn release_port_block(&mut self, space: PortSpace, block: RangeInclusive<u16>) {
        self.ports.release_block(space, &block);
    }

    fn vacate_port(&mut self, space: PortSpace, port: u16) {
        self.engine.platform().vacate_port(space, port);
    }

    fn occupy_port(&mut self, space: PortSpace, port: u16) -> bool {
        self.ports.occupy(self.engine.platform(), space, port)
    }

    fn has_listener(&mut self, space: PortSpace, port: u16, interface: u32) -> bool {
        let addresses = self.ports.other_listeners(self.engine.platform(), space, port);
        let serves = |ip: IpAddr| ip.is_unspecified() || self.interface_of(ip, interface).is_some();
        addresses.into_iter().any(serves)
    }

    fn subnet(&self) -> Option<&Subnet> {
        self.engine.subnet().map(Arc::as_ref)
    }

    fn interfaces(&self) -> Vec<u32> {
        self.engine.all_devices().iter().map(|device| device.index()).collect()
    }

    fn ask_administrator(&mut self, interface: u32, mad: &[u8; 256]) -> Option<[u8; 256]> {
        let (subnet, device) = (self.engine.subnet()?, self.engine.device_on(interface)?);
        let start = || Administrator::new(Arc::clone(subnet), self.engine.platform().random());
        self.administrator.get_or_insert_with(start).answer(&device.interface(), mad).ok()
    }

    fn mark(&mut self) -> u32 {
        self.engine.mark()
    }

    fn send(&mut self, outgoing: &Outgoing<'_>) -> Option<u16> {
        self.router.shortage = None;
        self.router.send(self.engine, self.ports, outgoing).unwrap_or_else(|error| {
            tracing::warn!("lost a MAD to {}: {error}", outgoing.flow.destination);
            let is_shortage = matches!(error.errno(), Errno::EMFILE | Errno::ENOMEM);
            self.router.shortage = is_shortage.then_some(error);
            None
        })
    }

    fn record(&mut self, mad: &[u8; 256], flow: &Flow) {
        self.engine.record_management(flow, mad);
    }

    fn check_sent(&mut self) -> Result<()> {
        self.router.shortage.take().map_or(Ok(()), Err)
    }
}
