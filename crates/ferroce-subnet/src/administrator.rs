//! A subnet administrator, which answers as OpenSM does: paths and multicast groups.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ferroce_types::{Gid, Interface};
use ferroce_wire::mad::sa::{EXACTLY, Member, Path, Record, SaMad, SaMethod, SaStatus};
use ferroce_wire::mad::{MadError, SIZE};

use crate::partition::FULL;
use crate::subnet::LAST_LID;
use crate::{Subnet, may_communicate, mgid, same_partition};

/// The hop limit of a path that LIDs alone do not describe.
const ROUTED_HOPS: u8 = 64;
const LAST_GROUP_LID: u16 = 0xfffe;
const MEMBERSHIP: u64 = Member::PORT | Member::ROLES;
const CREATION: u64 = Member::QKEY
    | Member::PKEY
    | Member::SERVICE_LEVEL
    | Member::FLOW_LABEL
    | Member::TRAFFIC_CLASS;

type Answer<T> = Result<T, SaStatus>;

/// A subnet's administrator.
#[derive(Debug)]
pub struct Administrator {
    subnet: Arc<Subnet>,
    groups: BTreeMap<Gid, Group>,
    /// Makes the next name that it gives a group.
    next_name: u64,
}

#[derive(Debug)]
struct Group {
    record: Member,
    /// The members' roles.
    members: BTreeMap<Gid, u8>,
    /// Whether it outlives its members.
    permanent: bool,
}

impl Administrator {
    /// Starts with a broadcast group for each partition. A random `seed` keeps the groups that it
    /// names apart from those of the subnet's other administrators.
    pub fn new(subnet: Arc<Subnet>, seed: u64) -> Self {
        let groups = subnet.partitions.iter().zip(LAST_LID + 1..).map(|(partition, lid)| {
            let group = mgid::broadcast(partition.pkey);
            let asked = Member { qkey: partition.qkey, pkey: partition.pkey, ..Member::default() };
            let record = group_record(&subnet, group, lid, &asked);
            (group, Group { record, members: BTreeMap::new(), permanent: true })
        });
        Self { groups: groups.collect(), subnet, next_name: seed }
    }

    /// Answers a request from the port on `asker`.
    pub fn answer(&mut self, asker: &Interface, request: &[u8]) -> Result<[u8; SIZE], MadError> {
        let mut mad = SaMad::parse(request)?;
        let components = mad.components;
        let answer = match (&mad.record, mad.method) {
            (Record::Path(asked), SaMethod::GET) => {
                self.path(asker, asked, components).map(Record::Path)
            }
            (Record::Member(asked), method) => match method {
                SaMethod::GET => self.describe(asked, components),
                SaMethod::SET => self.join(asker, asked, components),
                SaMethod::DELETE => self.leave(asked, components),
                _ => Err(SaStatus::UNSUPPORTED),
            }
            .map(|found| Record::Member(self.seen_from(asker, found))),
            _ => Err(SaStatus::UNSUPPORTED),
        };
        mad.method = mad.method.response();
        match answer {
            Ok(record) => mad.record = record,
            Err(status) => mad.status = status,
        }
        Ok(mad.emit())
    }

    fn path(&self, asker: &Interface, asked: &Path, components: u64) -> Answer<Path> {
        require(components, Path::SOURCE | Path::DESTINATION)?;
        let subnet = &self.subnet;
        let ends = subnet.address(asked.source).zip(subnet.address(asked.destination));
        let (source, destination) =
            ends.filter(|(from, to)| from.is_ipv4() == to.is_ipv4()).ok_or(SaStatus::NO_RECORDS)?;
        let shared = |pkey: &u16| {
            let keys = subnet.key(source, *pkey).zip(subnet.key(destination, *pkey));
            keys.is_some_and(|(own, theirs)| may_communicate(own, theirs))
        };
        let pkey = match components & Path::PKEY {
            0 => subnet.partitions.iter().map(|partition| partition.pkey).find(shared),
            _ => Some(asked.pkey).filter(shared),
        };
        let (source_lid, destination_lid) =
            (subnet.lid(asker, source), subnet.lid(asker, destination));
        let by_lid = source_lid.is_some() && destination_lid.is_some();
        Ok(Path {
            destination: asked.destination,
            source: asked.source,
            destination_lid: destination_lid.unwrap_or(0),
            source_lid: source_lid.unwrap_or(0),
            hop_limit: if by_lid { 0 } else { ROUTED_HOPS },
            reversible: true,
            pkey: pkey.ok_or(SaStatus::NO_RECORDS)?,
            mtu_selector: EXACTLY,
            mtu: subnet.mtu_on(asker).raw(),
            rate_selector: EXACTLY,
            rate: subnet.rate.code,
            lifetime_selector: EXACTLY,
            packet_lifetime: subnet.packet_lifetime,
            ..Path::default()
        })
    }

    fn describe(&self, asked: &Member, components: u64) -> Answer<Member> {
        require(components, Member::GROUP)?;
        Ok(self.groups.get(&asked.group).ok_or(SaStatus::NO_RECORDS)?.record.clone())
    }

    fn join(&mut self, asker: &Interface, asked: &Member, components: u64) -> Answer<Member> {
        require(components, MEMBERSHIP)?;
        let known = self.groups.get(&asked.group).map(|group| group.record.clone());
        let record = match known {
            Some(record) => record,
            None => self.design(asked, components)?,
        };
        let offered = self.seen_from(asker, record.clone());
        let agrees = [
            (Member::QKEY, asked.qkey == offered.qkey),
            (Member::PKEY, same_partition(asked.pkey, offered.pkey)),
            (Member::MTU, selects(asked.mtu_selector, asked.mtu, offered.mtu)),
            (Member::RATE, asked.rate_selector != EXACTLY || asked.rate == offered.rate),
            (Member::SERVICE_LEVEL, asked.service_level == offered.service_level),
            (Member::FLOW_LABEL, asked.flow_label == offered.flow_label),
            (Member::TRAFFIC_CLASS, asked.traffic_class == offered.traffic_class),
            (Member::HOP_LIMIT, asked.hop_limit == offered.hop_limit),
        ];
        let key =
            self.subnet.address(asked.port).and_then(|port| self.subnet.key(port, record.pkey));
        let differs = agrees.iter().any(|(field, same)| components & field != 0 && !same);
        if differs || key.is_none() || asked.roles == 0 {
            return Err(SaStatus::INVALID);
        }
        let new = Group { record, members: BTreeMap::new(), permanent: false };
        let group = self.groups.entry(offered.group).or_insert(new);
        let roles = group.members.entry(asked.port).or_default();
        *roles |= asked.roles;
        Ok(Member { port: asked.port, roles: *roles, ..offered })
    }

    /// The record of the group that a join would create.
    fn design(&mut self, asked: &Member, components: u64) -> Answer<Member> {
        require(components, CREATION)?;
        if asked.roles & (Member::FULL | Member::SEND_ONLY_FULL) == 0 {
            return Err(SaStatus::INVALID);
        }
        let mut group = asked.group;
        if group == Gid::ZERO {
            group = mgid::assigned(asked.pkey, self.next_name);
            self.next_name = self.next_name.wrapping_add(1);
        }
        if !mgid::is_group(group) {
            return Err(SaStatus::INVALID_GID);
        }
        let used: BTreeSet<_> = self.groups.values().map(|group| group.record.lid).collect();
        let lid = (LAST_LID + 1..=LAST_GROUP_LID).find(|lid| !used.contains(lid));
        Ok(group_record(&self.subnet, group, lid.ok_or(SaStatus::NO_RESOURCES)?, asked))
    }

    fn leave(&mut self, asked: &Member, components: u64) -> Answer<Member> {
        require(components, MEMBERSHIP | Member::GROUP)?;
        let group = self.groups.get_mut(&asked.group).ok_or(SaStatus::INVALID)?;
        let roles = group.members.get_mut(&asked.port).filter(|roles| **roles & asked.roles != 0);
        let roles = roles.ok_or(SaStatus::INVALID)?;
        *roles &= !asked.roles;
        let answer = Member { roles: *roles, ..asked.clone() };
        group.members.retain(|_, roles| *roles != 0);
        if group.members.is_empty() && !group.permanent {
            self.groups.remove(&asked.group);
        }
        Ok(answer)
    }

    /// No packet is larger than the asker's interface carries.
    fn seen_from(&self, asker: &Interface, record: Member) -> Member {
        Member { mtu: self.subnet.mtu_on(asker).raw(), ..record }
    }
}

fn require(components: u64, needed: u64) -> Answer<()> {
    if components & needed == needed { Ok(()) } else { Err(SaStatus::INCOMPLETE) }
}

/// Whether `offered` is greater than, less than or exactly what was `asked`, as `selector` wants.
fn selects(selector: u8, asked: u8, offered: u8) -> bool {
    match selector {
        0 => offered > asked,
        1 => offered < asked,
        EXACTLY => offered == asked,
        _ => true,
    }
}

fn group_record(subnet: &Subnet, group: Gid, lid: u16, asked: &Member) -> Member {
    Member {
        group,
        port: Gid::ZERO,
        lid,
        mtu_selector: EXACTLY,
        mtu: subnet.mtu.raw(),
        pkey: asked.pkey | FULL,
        rate_selector: EXACTLY,
        rate: subnet.rate.code,
        lifetime_selector: EXACTLY,
        packet_lifetime: subnet.packet_lifetime,
        scope: group.0[1] & 0xf,
        roles: 0,
        ..*asked
    }
}
