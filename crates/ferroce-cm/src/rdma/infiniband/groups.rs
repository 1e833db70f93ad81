//! Multicast groups, which a port joins and leaves through the administrator.

use std::collections::BTreeMap;

use ferroce_subnet::mgid;
use ferroce_types::cm::{Address, DatagramParameters, EventKind, PortSpace};
use ferroce_types::{AddressVector, Error, Gid, GlobalRoute, Result, error, limits};
use ferroce_wire::MULTICAST_QP;
use ferroce_wire::mad::sa::{Member, Record, SaMethod};

use super::{GROUP_TIMEOUT, Purpose, Waiter};
use crate::rdma::resolve::failure;
use crate::rdma::{Id, Manager, Membership};
use crate::sa::Question;
use crate::{Environment, Event, EventDetail};

const LEAVE: u64 = Member::GROUP | Member::PORT | Member::ROLES;
const JOIN: u64 = LEAVE
    | Member::PKEY
    | Member::QKEY
    | Member::SERVICE_LEVEL
    | Member::FLOW_LABEL
    | Member::TRAFFIC_CLASS;
/// An IPoIB group must also be like the broadcast group in these.
const LIKE_BROADCAST: u64 = Member::MTU | Member::RATE | Member::HOP_LIMIT;

/// A port's role in a group. The administrator knows ports, so ids share these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Seat {
    interface: u32,
    port: Gid,
    group: Gid,
    role: u8,
}

#[derive(Debug, Default)]
pub(super) struct Seats {
    by_membership: BTreeMap<(Id, u64), Seat>,
    holders: BTreeMap<Seat, usize>,
}

impl Manager {
    pub(in crate::rdma) fn join_on_subnet(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        mut membership: Membership,
    ) -> Result<()> {
        let endpoint = self.endpoints.live(id)?;
        let pkey = endpoint.on_subnet()?.1.source.pkey;
        membership.gid = match membership.address {
            Address::Ip(group) => {
                mgid::of_address(group.ip(), pkey, endpoint.space == PortSpace::Udp)
            }
            Address::Ib(group) => group.gid,
        };
        endpoint.groups.push(membership);
        self.find_broadcast(environment, id, Waiter::Join(id, membership.token));
        Ok(())
    }

    pub(super) fn ask_to_join(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        token: u64,
        broadcast: Member,
    ) -> Result<()> {
        let Some(&mut membership) = self.membership(id, token) else { return Ok(()) };
        let endpoint = self.endpoints.live(id)?;
        let (interface, ends) = endpoint.on_subnet()?;
        let record = Record::Member(Member {
            group: membership.gid,
            port: ends.source.gid,
            qkey: endpoint.qkey_beside(environment, &broadcast),
            pkey: ends.source.pkey,
            roles: role(&membership),
            ..broadcast
        });
        let components = JOIN | if endpoint.space == PortSpace::Ipoib { LIKE_BROADCAST } else { 0 };
        let question = Question { interface, method: SaMethod::SET, components, record };
        let purpose = Purpose::Join { id, token, interface };
        self.administration.client.ask(environment, question, GROUP_TIMEOUT, purpose);
        Ok(())
    }

    pub(super) fn take_join(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        token: u64,
        interface: u32,
        answer: Result<Member>,
    ) {
        let record = match answer {
            Ok(record) => record,
            Err(error) => return self.fail_join(id, token, &error),
        };
        let seat = |role| Seat { interface, port: record.port, group: record.group, role };
        let Some(membership) = self.membership(id, token) else {
            // The id left while the answer was on its way.
            for role in [Member::FULL, Member::SEND_ONLY_FULL] {
                if record.roles & role != 0 {
                    self.vacate(environment, seat(role));
                }
            }
            return;
        };
        membership.gid = record.group;
        let seat = seat(role(membership));
        self.administration.seats.by_membership.insert((id, token), seat);
        *self.administration.seats.holders.entry(seat).or_default() += 1;

        let port = environment.device(interface).map(|device| device.port);
        let Some(source_index) = port.and_then(|port| port.gid_index(record.port)) else {
            let error = error!(EINVAL, "the port does not have GID {}", record.port);
            return self.fail_join(id, token, &error);
        };
        let address = AddressVector {
            global: Some(GlobalRoute {
                destination: record.group,
                source_index,
                flow_label: record.flow_label,
                hop_limit: record.hop_limit,
                traffic_class: record.traffic_class,
            }),
            destination_lid: record.lid,
            service_level: record.service_level,
            source_path_bits: 0,
            static_rate: record.rate,
            port: limits::PORT,
        };
        let parameters = DatagramParameters { address, qp_number: MULTICAST_QP, qkey: record.qkey };
        self.finish_join(id, token, parameters);
    }

    /// As on Linux, the program must still leave the group.
    pub(super) fn fail_join(&mut self, id: Id, token: u64, error: &Error) {
        if self.membership(id, token).is_some() {
            let detail =
                EventDetail::Multicast { token, parameters: DatagramParameters::default() };
            self.emit(Event { detail, ..failure(id, EventKind::MulticastError, error) });
        }
    }

    /// Tells the administrator of a membership's end, if it was the port's last in its role.
    pub(in crate::rdma) fn leave_on_subnet(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        token: u64,
    ) {
        let seats = &mut self.administration.seats;
        let Some(seat) = seats.by_membership.remove(&(id, token)) else { return };
        match seats.holders.get_mut(&seat) {
            Some(holders @ 2..) => *holders -= 1,
            _ => _ = seats.holders.remove(&seat),
        }
        self.vacate(environment, seat);
        self.take_answers(environment);
    }

    fn vacate(&mut self, environment: &mut dyn Environment, seat: Seat) {
        if !self.administration.seats.holders.contains_key(&seat) {
            let Seat { interface, port, group, role } = seat;
            let record = Record::Member(Member { group, port, roles: role, ..Member::default() });
            let question =
                Question { interface, method: SaMethod::DELETE, components: LEAVE, record };
            self.administration.client.ask(environment, question, GROUP_TIMEOUT, Purpose::Leave);
        }
    }

    fn membership(&mut self, id: Id, token: u64) -> Option<&mut Membership> {
        self.endpoints.live(id).ok()?.groups.iter_mut().find(|group| group.token == token)
    }
}

fn role(membership: &Membership) -> u8 {
    if membership.send_only { Member::SEND_ONLY_FULL } else { Member::FULL }
}
