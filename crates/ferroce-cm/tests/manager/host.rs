//! One process's environment: loopback, an Ethernet interface, and one that has no device.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use ferroce_cm::{Binding, BindingMode, Device, Environment, Outgoing, Recipient};
use ferroce_subnet::{Administrator, Subnet};
use ferroce_types::cm::PortSpace;
use ferroce_types::{
    Flow, GidEntry, Instant, Interface, LinkLayer, Mtu, Port, PortState, Result, Route, bail,
    ensure,
};

pub const LOOPBACK: u32 = 1;
pub const ETHERNET: u32 = 2;
const DEVICELESS: u32 = 3;
const BLOCK_SIZE: usize = 64;

#[derive(Clone, Debug)]
pub struct Packet {
    pub mad: [u8; 256],
    pub flow: Flow,
    pub local: bool,
    pub recipient: Recipient,
}

pub struct Host {
    pub now: Instant,
    pub seed: u64,
    pub block: u16,
    pub addresses: Vec<(IpAddr, u32)>,
    pub devices: Vec<(u32, Device)>,
    pub privileged: bool,
    pub ipv6_only: bool,
    pub ephemeral: RangeInclusive<u16>,
    pub claims: Vec<Binding>,
    /// What the host's other processes have claimed.
    pub foreign: Vec<Binding>,
    pub port_blocks: Vec<(PortSpace, u16)>,
    /// The block of the process that takes local requests.
    pub local_server: Option<u16>,
    pub outbox: Vec<Packet>,
    /// MADs that were recorded in place of being sent.
    pub recorded: Vec<[u8; 256]>,
    pub subnet: Option<Arc<Subnet>>,
    /// Without one, questions are not answered.
    pub administrator: Option<Administrator>,
    pub questions: Vec<[u8; 256]>,
}

impl Host {
    /// A process on the host whose addresses end in `number`.
    pub fn new(number: u8, block: u16) -> Self {
        let addresses = [
            ("127.0.0.1".into(), LOOPBACK),
            ("::1".into(), LOOPBACK),
            (format!("fe80::{number}"), ETHERNET),
            (format!("198.18.0.{number}"), ETHERNET),
            (format!("198.18.1.{number}"), ETHERNET),
            (format!("fd00:18::{number}"), ETHERNET),
            (format!("10.0.0.{number}"), DEVICELESS),
        ];
        let addresses: Vec<(IpAddr, u32)> = addresses
            .iter()
            .map(|(text, index): &(String, _)| (text.parse().unwrap(), *index))
            .collect();
        let device = |interface| {
            let own = addresses.iter().filter(|(_, index)| *index == interface);
            let gids = own.zip(0..).map(|(&(ip, _), index)| GidEntry {
                index,
                gid: ip.into(),
                roce_v1: false,
            });
            let port = Port {
                state: PortState::Active,
                link_layer: LinkLayer::Ethernet,
                active_mtu: Mtu::Bytes4096,
                lid: 0,
                gids: gids.collect(),
                pkeys: vec![0xffff],
            };
            let guid = u64::from(ETHERNET - interface) << 56 | 0xff_fe00_0000 | u64::from(number);
            (interface, Device { guid, port: Arc::new(port) })
        };
        Self {
            now: Instant(0),
            seed: u64::from(block),
            block,
            devices: vec![device(LOOPBACK), device(ETHERNET)],
            addresses,
            privileged: false,
            ipv6_only: false,
            ephemeral: 32768..=60999,
            claims: Vec::new(),
            foreign: Vec::new(),
            port_blocks: Vec::new(),
            local_server: None,
            outbox: Vec::new(),
            recorded: Vec::new(),
            subnet: None,
            administrator: None,
            questions: Vec::new(),
        }
    }

    pub fn interface(&self, index: u32) -> Interface {
        let own = self.addresses.iter().filter(|(_, interface)| *interface == index);
        let addresses = own.map(|&(address, _)| (address, 24)).collect();
        Interface { index, addresses, mtu: 9000, running: true, ..Interface::default() }
    }
}

/// SplitMix64.
pub fn random(seed: &mut u64) -> u64 {
    *seed = seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (*seed ^ *seed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}

impl Environment for Host {
    fn now(&self) -> Instant {
        self.now
    }

    fn random(&mut self) -> u64 {
        random(&mut self.seed)
    }

    fn communication_block(&mut self) -> Result<u16> {
        Ok(self.block)
    }

    fn device(&self, interface: u32) -> Option<Device> {
        self.devices.iter().find(|(index, _)| *index == interface).map(|(_, device)| device.clone())
    }

    fn interface_of(&self, address: IpAddr, scope: u32) -> Option<u32> {
        let has =
            |&&(own, index): &&(IpAddr, u32)| own == address && (scope == 0 || scope == index);
        self.addresses.iter().find(has).map(|&(_, index)| index)
    }

    fn route(&mut self, source: Option<IpAddr>, destination: IpAddr, _: u32) -> Result<Route> {
        let own =
            self.interface_of(destination, 0).or(destination.is_loopback().then_some(LOOPBACK));
        if let Some(interface) = own {
            let source = source.unwrap_or(destination);
            return Ok(Route { interface, source, hop_limit: 64, mtu: None, local: true });
        }
        let (preferred, interface) = self.addresses[match destination {
            IpAddr::V4(ip) if ip.octets()[0] == 198 || ip.is_multicast() => 3,
            IpAddr::V4(ip) if ip.octets()[0] == 10 => 6,
            IpAddr::V6(ip) if ip.is_unicast_link_local() => 2,
            IpAddr::V6(ip) if ip.is_unique_local() => 5,
            _ => bail!(ENETUNREACH, "no route to {destination}"),
        }];
        Ok(Route {
            interface,
            source: source.unwrap_or(preferred),
            hop_limit: 64,
            mtu: None,
            local: false,
        })
    }

    fn ipv6_only(&self) -> bool {
        self.ipv6_only
    }

    fn may_bind_privileged_ports(&self) -> bool {
        self.privileged
    }

    fn claim_port(&mut self, binding: &Binding) -> Result<()> {
        ensure!(!self.claims.contains(binding), EEXIST, "{binding:?} is claimed twice");
        self.foreign.iter().try_for_each(|other| binding.conflict(other))?;
        self.claims.push(*binding);
        Ok(())
    }

    fn release_port(&mut self, binding: &Binding) {
        let index = self.claims.iter().position(|claim| claim == binding);
        self.claims.remove(index.expect("only claims are released"));
    }

    fn claim_port_block(
        &mut self,
        space: PortSpace,
        _: u32,
    ) -> Result<Option<RangeInclusive<u16>>> {
        let mut firsts = self.ephemeral.clone().step_by(BLOCK_SIZE);
        let first = firsts.find(|&first| !self.port_blocks.contains(&(space, first)));
        self.port_blocks.extend(first.map(|first| (space, first)));
        Ok(first.map(|first| first..=(first + (BLOCK_SIZE as u16 - 1)).min(*self.ephemeral.end())))
    }

    fn release_port_block(&mut self, space: PortSpace, block: RangeInclusive<u16>) {
        let index = self.port_blocks.iter().position(|own| *own == (space, *block.start()));
        self.port_blocks.swap_remove(index.expect("only claimed blocks are released"));
    }

    fn vacate_port(&mut self, _: PortSpace, _: u16) {}

    fn occupy_port(&mut self, space: PortSpace, port: u16) -> bool {
        !self.foreign.iter().any(|other| (other.space, other.address.port()) == (space, port))
    }

    fn has_listener(&mut self, space: PortSpace, port: u16, _interface: u32) -> bool {
        let wanted = (space, port, BindingMode::Listening);
        self.foreign.iter().any(|other| (other.space, other.address.port(), other.mode) == wanted)
    }

    fn subnet(&self) -> Option<&Subnet> {
        self.subnet.as_deref()
    }

    fn interfaces(&self) -> Vec<u32> {
        vec![ETHERNET, LOOPBACK]
    }

    fn ask_administrator(&mut self, interface: u32, mad: &[u8; 256]) -> Option<[u8; 256]> {
        self.questions.push(*mad);
        let asker = self.interface(interface);
        Some(self.administrator.as_mut()?.answer(&asker, mad).unwrap())
    }

    fn send(&mut self, outgoing: &Outgoing<'_>) -> Option<u16> {
        let Outgoing { mad, flow, local, recipient } = *outgoing;
        self.outbox.push(Packet { mad: *mad, flow, local, recipient });
        self.local_server.filter(|_| local)
    }

    fn record(&mut self, mad: &[u8; 256], _: &Flow) {
        self.recorded.push(*mad);
    }
}
