//! Memberships of IP multicast groups.

use std::net::IpAddr;
use std::sync::{Arc, Weak};

use ferroce_types::{Error, Result, ensure, error};
use rustix::io::Errno;

use super::sockets::Family;
use super::{Wire, lock, system};

/// Keeps this process in an IP multicast group until it is dropped.
#[derive(Debug)]
pub struct Membership {
    wire: Weak<Wire>,
    group: IpAddr,
    interface: u32,
}

impl Wire {
    /// Receives what other hosts send to `group` on `interface`. A group may be joined many times.
    /// The packets of an IPv4 group also reach this host's processes that have not joined it.
    pub fn join_group(self: &Arc<Self>, group: IpAddr, interface: u32) -> Result<Membership> {
        let group = group.to_canonical();
        ensure!(group.is_multicast(), EINVAL, "{group} is not a multicast address");
        let mut groups = lock(&self.groups);
        if !groups.contains_key(&(group, interface)) {
            self.set_membership(group, interface, true)?;
        }
        *groups.entry((group, interface)).or_default() += 1;
        Ok(Membership { wire: Arc::downgrade(self), group, interface })
    }

    fn set_membership(&self, group: IpAddr, interface: u32, member: bool) -> Result<()> {
        let index = interface.to_ne_bytes();
        let (level, [leave, join], request) = match group {
            IpAddr::V4(group) => (
                libc::SOL_IP,
                [libc::IP_DROP_MEMBERSHIP, libc::IP_ADD_MEMBERSHIP],
                [group.octets(), [0; 4], index].concat(),
            ),
            IpAddr::V6(group) => (
                libc::SOL_IPV6,
                [libc::IPV6_DROP_MEMBERSHIP, libc::IPV6_ADD_MEMBERSHIP],
                [&group.octets()[..], &index].concat(),
            ),
        };
        let socket = self.socket(Family::of(group))?;
        match system::set_option(socket, level, if member { join } else { leave }, &request) {
            Ok(()) => Ok(()),
            Err(Errno::NOBUFS) => Err(error!(
                ENOBUFS,
                "too many groups to join {group}: raise net.ipv4.igmp_max_memberships"
            )),
            Err(error) => Err(Error::system(format_args!("changing membership of {group}"), error)),
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let Some(wire) = self.wire.upgrade().filter(|wire| !wire.ipv4.is_inherited()) else {
            return;
        };
        let (mut groups, key) = (lock(&wire.groups), (self.group, self.interface));
        match groups.get_mut(&key) {
            Some(count) if *count > 1 => *count -= 1,
            _ => {
                groups.remove(&key);
                if let Err(error) = wire.set_membership(self.group, self.interface, false) {
                    tracing::debug!("{error}");
                }
            }
        }
    }
}
