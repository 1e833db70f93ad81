//! Which devices a program is shown: those that an administrator would have made.
//!
//! Programs take every device for a way to other hosts. So loopback, and a bridge for containers,
//! which has the same address on every host, are shown only where there is nothing better.

use ferroce_types::{Interface, InterfaceRole};

/// The interfaces whose devices are listed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Offer {
    /// Those that lead to other hosts, or failing that the best of the rest.
    #[default]
    Usual,
    /// Every one that has an address.
    All,
    /// Those with these names, in this order.
    Named(Vec<String>),
}

impl Offer {
    /// Reads `all`, or a list of the names of interfaces or devices. An empty one is the default.
    pub fn parse(text: &str) -> Self {
        let names = text.split([',', ' ']).filter(|name| !name.is_empty());
        match *names.collect::<Vec<_>>() {
            [] => Self::Usual,
            ["all"] => Self::All,
            ref names => Self::Named(names.iter().map(|name| (*name).to_owned()).collect()),
        }
    }

    /// The indexes of the chosen `interfaces`, the best first. One that was `listed` stays so while
    /// it is down, though it may have lost its addresses and routes.
    pub fn choose(&self, interfaces: &[Interface], listed: &[u32]) -> Vec<u32> {
        let stays = |it: &Interface| !it.running && listed.contains(&it.index);
        let mut chosen: Vec<_> = match self {
            Self::Named(names) => {
                let place = |it| names.iter().position(|name| Self::names(name, it));
                let mut chosen: Vec<_> =
                    interfaces.iter().filter_map(|it| Some((place(it)?, it.index))).collect();
                chosen.sort_unstable();
                return chosen.into_iter().map(|(_, index)| index).collect();
            }
            Self::All => {
                interfaces.iter().filter(|it| !it.addresses.is_empty() || stays(it)).collect()
            }
            Self::Usual => {
                let best = interfaces.iter().filter(|it| it.running).filter_map(Use::of).min();
                let wanted = |it: &Interface| match Use::of(it) {
                    Some(Use::OtherHosts) => true,
                    found => found.is_some() && found == best && it.running,
                };
                interfaces.iter().filter(|it| wanted(it) || stays(it)).collect()
            }
        };
        chosen.sort_by_key(|it| {
            let is_source = it.default_route && it.role == InterfaceRole::Anchor;
            (
                !it.running,
                it.addresses.is_empty(),
                Use::of(it),
                !is_source,
                !it.default_route,
                it.index,
            )
        });
        chosen.into_iter().map(|it| it.index).collect()
    }

    /// Whether `name` is that of `interface`, or of its device.
    pub fn names(name: &str, interface: &Interface) -> bool {
        name == interface.name || name.strip_prefix("fe_") == Some(&interface.name)
    }
}

/// What an interface is good for, the best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Use {
    OtherHosts,
    /// The host's address, where its links have none.
    RoutedAddress,
    Containers,
    Neighbours,
    ThisHost,
}

impl Use {
    fn of(interface: &Interface) -> Option<Self> {
        Some(match (interface.role, interface.is_numbered()) {
            _ if interface.addresses.is_empty() => return None,
            (_, true) if interface.default_route => Self::OtherHosts,
            (InterfaceRole::Link, true) => Self::OtherHosts,
            (InterfaceRole::Anchor, true) => Self::RoutedAddress,
            (InterfaceRole::Inner, true) => Self::Containers,
            (InterfaceRole::Link, false) => Self::Neighbours,
            _ if interface.loopback => Self::ThisHost,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use InterfaceRole::{Anchor, Inner, Link};

    use super::*;

    fn interface(index: u32, name: &str, role: InterfaceRole, address: &str) -> Interface {
        let (name, addresses) = (name.to_owned(), vec![(address.parse().unwrap(), 24)]);
        let loopback = index == 1;
        Interface { index, name, role, addresses, loopback, running: true, ..Interface::default() }
    }

    fn host() -> [Interface; 4] {
        [
            interface(1, "lo", Anchor, "127.0.0.1"),
            interface(2, "cali1", Link, "fe80::1"),
            interface(3, "docker0", Inner, "172.17.0.1"),
            interface(4, "eth0", Link, "192.0.2.1"),
        ]
    }

    #[test]
    fn only_the_best_kind_is_offered() {
        for count in 1..=4 {
            assert_eq!(Offer::Usual.choose(&host()[..count], &[]), [count as u32]);
        }
    }

    #[test]
    fn a_link_that_is_down_stays_behind_one_that_works() {
        let [lo, _, _, mut eth0] = host();
        eth0.running = false;
        assert_eq!(Offer::Usual.choose(&[lo.clone(), eth0.clone()], &[]), [1, 4]);
        eth0.addresses.clear();
        assert_eq!(Offer::Usual.choose(&[lo.clone(), eth0.clone()], &[4]), [1, 4]);
        assert_eq!(Offer::Usual.choose(&[lo, eth0], &[]), [1]);
    }

    #[test]
    fn loopback_is_offered_where_it_has_the_routed_address() {
        let [_, unnumbered, _, eth0] = host();
        let lo = interface(1, "lo", Anchor, "10.0.0.1");
        assert_eq!(Offer::Usual.choose(&[lo.clone(), unnumbered], &[]), [1]);
        assert_eq!(Offer::Usual.choose(&[lo.clone(), eth0.clone()], &[]), [4]);
        let routed = [lo, eth0].map(|it| Interface { default_route: true, ..it });
        assert_eq!(Offer::Usual.choose(&routed, &[]), [1, 4]);
    }

    #[test]
    fn the_setting_chooses_otherwise() {
        let chosen = |text| Offer::parse(text).choose(&host(), &[]);
        assert_eq!(chosen("fe_docker0, lo,absent0,lo"), [3, 1]);
        assert_eq!((chosen("all"), chosen("")), (vec![4, 3, 2, 1], vec![4]));
    }
}
