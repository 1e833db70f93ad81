//! The names under which processes announce their ports to the host.
//!
//! - A binding is `port/SPACE/PORT/ADDRESS/FAMILIES/MODE`. Several processes may share one, so a
//!   shared binding's mode carries a random number.
//! - A block of ephemeral ports is `port/SPACE/block/FIRST-LAST`.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::ops::RangeInclusive;

use ferroce_cm::{Binding, BindingMode};
use ferroce_types::cm::PortSpace;

/// What a name announces.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Announcement {
    Binding(Binding),
    Block(RangeInclusive<u16>),
}

/// What every name in `space` starts with.
pub fn prefix(space: PortSpace) -> String {
    format!("port/{:x}/", space.raw())
}

/// `salt` sets this process's shared bindings apart from the others'.
pub fn binding(binding: &Binding, salt: u32) -> String {
    let address = binding.address;
    let mut name = format!("{}{}/{}", prefix(binding.space), address.port(), address.ip());
    if let SocketAddr::V6(address) = address
        && address.scope_id() != 0
    {
        let _ = write!(name, "%{}", address.scope_id());
    }
    name.push_str(if binding.family_only { "/one/" } else { "/both/" });
    match binding.mode {
        BindingMode::Shared => name + &format!("{salt:x}"),
        BindingMode::Exclusive => name + "bound",
        BindingMode::Listening => name + "listen",
    }
}

pub fn block(space: PortSpace, ports: &RangeInclusive<u16>) -> String {
    format!("{}block/{}-{}", prefix(space), ports.start(), ports.end())
}

/// Reads a name in `space`. Any process can claim any name, so it may make no sense.
pub fn parse(space: PortSpace, name: &str) -> Option<Announcement> {
    match *name.split('/').skip(2).collect::<Vec<_>>() {
        ["block", ports] => {
            let (first, last) = ports.split_once('-')?;
            let ports = first.parse().ok()?..=last.parse().ok()?;
            (!ports.is_empty()).then_some(Announcement::Block(ports))
        }
        [port, address, families, mode] => {
            let (ip, scope) = address.split_once('%').unwrap_or((address, "0"));
            Some(Announcement::Binding(Binding {
                space,
                address: scoped(ip.parse().ok()?, port.parse().ok()?, scope.parse().ok()?),
                family_only: families == "one",
                mode: match mode {
                    "listen" => BindingMode::Listening,
                    "bound" => BindingMode::Exclusive,
                    _ => BindingMode::Shared,
                },
            }))
        }
        _ => None,
    }
}

/// What a request asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Service {
    pub space: PortSpace,
    pub port: u16,
    pub destination: IpAddr,
    /// Where the request arrives: the scope of a link-local destination.
    pub interface: u32,
}

impl Service {
    /// Every listener that would take the request, the usual ones first.
    pub fn listeners(self) -> [Binding; 5] {
        let ipv4 = self.destination.is_ipv4();
        let wildcards = (Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into());
        let (same, other) = if ipv4 { wildcards } else { (wildcards.1, wildcards.0) };
        let exact = self.destination;
        [(exact, ipv4), (same, ipv4), (other, false), (exact, !ipv4), (same, !ipv4)].map(
            |(ip, family_only)| Binding {
                space: self.space,
                address: scoped(ip, self.port, self.interface),
                family_only,
                mode: BindingMode::Listening,
            },
        )
    }
}

fn scoped(ip: IpAddr, port: u16, scope: u32) -> SocketAddr {
    match ip {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => {
            SocketAddrV6::new(ip, port, 0, scope).into()
        }
        _ => SocketAddr::new(ip, port),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPACE: PortSpace = PortSpace::Tcp;

    #[test]
    fn a_name_gives_its_binding_back() {
        for address in ["0.0.0.0:1", "192.0.2.1:7471", "[::]:80", "[fe80::1%3]:65535"] {
            for mode in [BindingMode::Shared, BindingMode::Exclusive, BindingMode::Listening] {
                for family_only in [false, true] {
                    let address = address.parse().unwrap();
                    let held = Binding { space: SPACE, address, family_only, mode };
                    let name = binding(&held, 0xabc);
                    assert_eq!(parse(SPACE, &name), Some(Announcement::Binding(held)), "{name}");
                }
            }
        }
        assert_eq!(parse(SPACE, &block(SPACE, &(5..=9))), Some(Announcement::Block(5..=9)));
    }

    #[test]
    fn nonsense_announces_nothing() {
        for name in ["", "port/106/", "port/106/block/9-5", "port/106/70000/::/one/bound"] {
            assert_eq!(parse(SPACE, name), None, "{name}");
        }
    }
}
