//! Memberships of IP multicast groups.
//!
//! A socket may be in only 20 IPv4 groups, but the receiver hears every group that the host is in.
//! So sockets with no port hold those memberships, as many as it takes.

use std::net::IpAddr;
use std::sync::{Arc, Weak};

use ferroce_types::{Error, Result, ensure};
use rustc_hash::FxHashMap;
use rustix::io::{self, Errno};
use rustix::net::{AddressFamily, SocketType};

use super::sockets::Family;
use super::{Wire, lock, system};
use crate::descriptor::Descriptor;

/// A group, and the interface that it is joined on.
type Key = (IpAddr, u32);

/// The groups that a process is in.
#[derive(Debug, Default)]
pub struct Groups(FxHashMap<Key, Joined>);

#[derive(Debug)]
struct Joined {
    count: usize,
    /// The socket that is in an IPv4 group.
    holder: Option<Arc<Descriptor>>,
}

/// Keeps this process in an IP multicast group until it is dropped.
#[derive(Debug)]
pub struct Membership {
    wire: Weak<Wire>,
    key: Key,
}

impl Wire {
    /// Receives what other hosts send to `group` on `interface`. A group may be joined many times.
    /// The packets of an IPv4 group also reach this host's processes that have not joined it.
    pub fn join_group(self: &Arc<Self>, group: IpAddr, interface: u32) -> Result<Membership> {
        let group = group.to_canonical();
        ensure!(group.is_multicast(), EINVAL, "{group} is not a multicast address");
        let (mut groups, key) = (lock(&self.groups), (group, interface));
        if let Some(joined) = groups.0.get_mut(&key) {
            joined.count += 1;
        } else {
            let holder = self.join_anew(&groups, key)?;
            groups.0.insert(key, Joined { count: 1, holder });
        }
        Ok(Membership { wire: Arc::downgrade(self), key })
    }

    fn join_anew(&self, groups: &Groups, key: Key) -> Result<Option<Arc<Descriptor>>> {
        let failed = |error| Error::system(format_args!("joining group {}", key.0), error);
        let receiver = self.socket(Family::of(key.0))?;
        if key.0.is_ipv6() {
            return set_membership(receiver, key, true).map(|()| None).map_err(failed);
        }
        let mut holders: Vec<_> = groups.0.values().filter_map(|it| it.holder.as_ref()).collect();
        holders.sort_by_key(|holder| Arc::as_ptr(holder));
        holders.dedup_by_key(|holder| Arc::as_ptr(holder));
        for holder in holders {
            match set_membership(holder, key, true) {
                Ok(()) => return Ok(Some(Arc::clone(holder))),
                Err(Errno::NOBUFS) => {}
                Err(error) => return Err(failed(error)),
            }
        }
        let holder = self.namespace.socket(AddressFamily::INET, SocketType::DGRAM, None)?;
        set_membership(&holder, key, true).map_err(failed)?;
        Ok(Some(Arc::new(holder)))
    }
}

fn set_membership(socket: &Descriptor, (group, interface): Key, member: bool) -> io::Result<()> {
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
    system::set_option(socket, level, if member { join } else { leave }, &request)
}

impl Drop for Membership {
    fn drop(&mut self) {
        let Some(wire) = self.wire.upgrade().filter(|wire| !wire.watch_list.is_inherited()) else {
            return;
        };
        let mut groups = lock(&wire.groups);
        let Some(joined) = groups.0.get_mut(&self.key) else { return };
        joined.count -= 1;
        if joined.count == 0 {
            if let Some(socket) = joined.holder.as_deref().or(wire.socket(Family::V6).ok())
                && let Err(error) = set_membership(socket, self.key, false)
            {
                tracing::debug!("leaving group {}: {error}", self.key.0);
            }
            groups.0.remove(&self.key);
        }
    }
}
