//! Multicast groups: who is attached here, and which other local processes are.
//!
//! A member process claims `group/<group>/<block>`, and a sender lists those names once. It also
//! claims `sender/<group>/<block>`, which each new member knocks on, so that it lists them again.

use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferroce_subnet::mgid;
use ferroce_types::{Gid, Instant, QpType, Result, bail, ensure, limits};
use ferroce_wire::{Header, Psn};
use rustc_hash::FxHashMap;

use crate::{DropCause, Engine, Flow, Link, Origin, Parcel, Platform, QueuePair, lock};

const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// A group's address and the interface that it is joined on.
type Key = (IpAddr, u32);

pub(crate) struct Groups<P: Platform> {
    joined: Mutex<FxHashMap<Key, Group<P>>>,
    audiences: Mutex<FxHashMap<Key, Audience<P>>>,
}

/// The members of an IP group. On InfiniBand several MGIDs may travel to one.
struct Group<P: Platform> {
    members: Vec<(Gid, Arc<QueuePair<P>>)>,
    _claims: [Option<P::Claim>; 2],
}

/// The local processes that a group's datagrams go to.
struct Audience<P: Platform> {
    claim: P::Claim,
    links: Vec<P::Link>,
    /// When to try again to reach those that could not be.
    retry: Option<Instant>,
}

impl<P: Platform> Default for Groups<P> {
    fn default() -> Self {
        Self { joined: Mutex::default(), audiences: Mutex::default() }
    }
}

fn prefix(role: &str, (group, interface): Key) -> String {
    format!("{role}/{interface}/{group}/")
}

/// `header`, marked for the InfiniBand group `gid`. Receivers of datagrams ignore both fields.
pub(crate) fn tagged(header: &Header, gid: Gid) -> Header {
    Header { psn: tag(gid), ack_request: true, ..*header }
}

fn tag(gid: Gid) -> Psn {
    Psn::new(mgid::tag(gid))
}

impl<P: Platform> QueuePair<P> {
    /// Makes it receive a group's datagrams. Attaching twice is the same as once.
    pub fn attach(self: &Arc<Self>, group: Gid) -> Result<()> {
        self.context().check_usable()?;
        ensure!(self.qp_type() == QpType::Ud, EINVAL, "only a UD queue pair can join a group");

        let engine = self.context().engine();
        let key = self.key_of(group)?;
        let mut joined = lock(&engine.groups.joined);
        let room = joined.len() < limits::MULTICAST_GROUPS as usize;
        let members = match joined.entry(key) {
            Entry::Occupied(entry) => &mut entry.into_mut().members,
            Entry::Vacant(entry) if room => &mut entry.insert(engine.join(key)?).members,
            Entry::Vacant(_) => bail!(ENOMEM, "all {} groups are in use", limits::MULTICAST_GROUPS),
        };
        if !members.iter().any(|(gid, member)| *gid == group && Arc::ptr_eq(member, self)) {
            let most = limits::MULTICAST_ATTACHMENTS;
            ensure!(
                members.len() < most as usize,
                ENOMEM,
                "{most} queue pairs are attached already"
            );
            self.lifetime.retain("queue pair")?.keep();
            members.push((group, Arc::clone(self)));
        }
        Ok(())
    }

    /// Undoes [`attach`](Self::attach).
    pub fn detach(&self, group: Gid) -> Result<()> {
        self.context().engine().check_process()?;
        self.key_of(group)?;
        let detached = self.detach_where(|attached| *attached == group);
        ensure!(detached, EINVAL, "the queue pair is not attached to {group}");
        Ok(())
    }

    /// Detaches it from every group.
    pub fn detach_all(&self) {
        if self.qp_type() == QpType::Ud && self.context().engine().check_process().is_ok() {
            self.detach_where(|_| true);
        }
    }

    fn key_of(&self, group: Gid) -> Result<Key> {
        let device = self.context().device();
        Ok((device.carrier(group)?, device.index()))
    }

    fn detach_where(&self, wanted: impl Fn(&Gid) -> bool) -> bool {
        let mut detached = false;
        lock(&self.context().engine().groups.joined).retain(|_, Group { members, .. }| {
            for _ in members.extract_if(.., |(gid, it)| it.number() == self.number() && wanted(gid))
            {
                self.lifetime.release();
                detached = true;
            }
            !members.is_empty()
        });
        detached
    }
}

impl<P: Platform> Engine<P> {
    pub(crate) fn send_to_group(&self, parcel: &Parcel<'_>) {
        let flow = parcel.flow;
        if let Err(error) = self.send_to_local_members(parcel) {
            tracing::warn!("cannot reach this host's members of {}: {error}", flow.destination);
            self.drops().count(DropCause::Unreachable);
        }
    }

    pub(crate) fn group_leads_off_host(&self, flow: &Flow) -> bool {
        self.leads_off_host(flow.interface) && flow.source.is_ipv4() == flow.destination.is_ipv4()
    }

    pub(crate) fn deliver_to_group(&self, parcel: &Parcel<'_>) {
        // A local sender reaches members directly, so a copy that the network loops back is spare.
        if parcel.origin == Origin::Wire && self.is_local(parcel.flow.source) {
            return;
        }
        let Parcel { header, flow, .. } = *parcel;
        let is_tagged = self.subnet().is_some() && header.ack_request;
        let joined = lock(&self.groups.joined);
        let members =
            joined.get(&(flow.destination, flow.interface)).map_or(&[][..], |it| &it.members);
        let mut members =
            members.iter().filter(|(gid, _)| !is_tagged || header.psn == tag(*gid)).peekable();
        if members.peek().is_none() {
            self.drops().count(DropCause::NotAttached);
        }
        members.for_each(|(gid, member)| member.receive_parcel(parcel, *gid));
    }

    fn join(&self, key: Key) -> Result<Group<P>> {
        let platform = self.platform();
        let local = platform.claim(&format!("{}{}", prefix("group", key), self.first_block()?))?;
        for sender in platform.claimed_names(&prefix("sender", key))? {
            platform.is_claimed(&sender)?;
        }
        let wire = self.leads_off_host(key.1).then(|| platform.join_group(key.0, key.1));
        Ok(Group { members: Vec::new(), _claims: [local, wire.transpose()?] })
    }

    fn send_to_local_members(&self, parcel: &Parcel<'_>) -> Result<()> {
        let key = (parcel.flow.destination, parcel.flow.interface);
        let mut audiences = lock(&self.groups.audiences);
        let (claim, links) = match audiences.remove(&key) {
            Some(Audience { claim, links, retry }) => {
                let fresh = !self.platform().was_sought(&claim)
                    && !links.iter().any(Link::is_dead)
                    && retry.is_none_or(|retry| self.platform().now() < retry);
                (claim, fresh.then_some((links, retry)))
            }
            None => {
                if audiences.len() >= limits::MULTICAST_GROUPS as usize {
                    audiences.clear();
                }
                let name = format!("{}{}", prefix("sender", key), self.first_block()?);
                let Some(claim) = self.platform().claim(&name)? else {
                    bail!(EADDRINUSE, "another process has the name {name}");
                };
                (claim, None)
            }
        };
        let (links, retry) = links.map_or_else(|| self.member_links(key), Ok)?;
        links.iter().for_each(|link| self.send_on(link, parcel));
        audiences.insert(key, Audience { claim, links, retry });
        Ok(())
    }

    /// A member that is stopped or dying may refuse a link, which must not cost the others theirs.
    fn member_links(&self, key: Key) -> Result<(Vec<P::Link>, Option<Instant>)> {
        let mut names = self.platform().claimed_names(&prefix("group", key))?;
        names.sort();
        names.dedup();
        let blocks = names.iter().filter_map(|name| name.rsplit('/').next()?.parse().ok());
        let (mut links, mut retry) = (Vec::new(), None);
        for block in blocks {
            match self.block_link(block) {
                Ok(link) => links.extend(link),
                Err(error) => {
                    tracing::warn!("a member of {} misses datagrams: {error}", key.0);
                    self.drops().count(DropCause::Unreachable);
                    retry = Some(self.platform().now() + RETRY_INTERVAL);
                }
            }
        }
        Ok((links, retry))
    }

    fn leads_off_host(&self, interface: u32) -> bool {
        self.device_on(interface).is_some_and(|device| !device.interface().loopback)
    }
}
