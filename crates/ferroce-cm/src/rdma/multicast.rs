//! Multicast groups. On RoCE a group's GID is its IP address, and no administrator is asked.

use ferroce_types::cm::{Address, DatagramParameters, EventKind, PathRecord};
use ferroce_types::{Errno, Error, Gid, QpType, Result, bail, ensure};
use ferroce_wire::MULTICAST_QP;

use super::address::{DEFAULT_PKEY, gid_of};
use super::endpoint::State;
use super::{Id, Manager, Membership};
use crate::ib::QpPath;
use crate::{Environment, Event, EventDetail};

/// The kernel's own "not supported", which Linux lets out here.
const ENOTSUPP: Errno = Errno(524);
const HOP_LIMIT: u8 = 64;

impl Manager {
    /// Joins a multicast group. An event with `token` follows; the driver attaches the queue pair.
    /// No two of an id's groups may have the same token. On RoCE, as `cma_iboe_join_multicast`.
    pub fn join(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        address: Address,
        send_only: bool,
        token: u64,
    ) -> Result<()> {
        let endpoint = self.endpoints.live(id)?;
        endpoint.expect(&[State::Bound, State::AddressResolved])?;
        let (_, device) = endpoint.device(environment)?;
        ensure!(endpoint.qp_type == QpType::Ud, EINVAL, "only a datagram id can join a group");
        if endpoint.ib.is_some() {
            return self.join_on_subnet(
                environment,
                id,
                Membership { address, gid: Gid::ZERO, send_only, token },
            );
        }
        let gid = group_gid(address)?;
        let source = endpoint.source.map(|source| source.ip()).filter(|source| source.is_ipv4());
        let Some(source) = source else { bail!(EINVAL, "an IPv4 group needs an IPv4 source") };
        let path = PathRecord {
            destination: gid,
            source: gid_of(environment, source),
            hop_limit: HOP_LIMIT,
            pkey: DEFAULT_PKEY,
            ..PathRecord::default()
        };
        let parameters = DatagramParameters {
            address: QpPath::on(&device.port, &path)?.address,
            qp_number: MULTICAST_QP,
            qkey: self.fix_qkey(environment, id)?,
        };
        self.endpoints.live(id)?.groups.push(Membership { address, gid, send_only, token });
        self.finish_join(id, token, parameters);
        Ok(())
    }

    pub(super) fn finish_join(&mut self, id: Id, token: u64, parameters: DatagramParameters) {
        let detail = EventDetail::Multicast { token, parameters };
        self.emit(Event { detail, ..Event::new(id, EventKind::MulticastJoin) });
    }

    /// Leaves the group last joined at `address`. The driver detaches, and discards its events.
    pub fn leave(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        address: Address,
    ) -> Result<Membership> {
        let groups = &mut self.endpoints.live(id)?.groups;
        match groups.iter().rposition(|group| group.address == address) {
            Some(index) => {
                let left = groups.remove(index);
                self.leave_on_subnet(environment, id, left.token);
                Ok(left)
            }
            None => bail!(EADDRNOTAVAIL, "the id has not joined that group"),
        }
    }
}

fn group_gid(address: Address) -> Result<Gid> {
    let group = match address {
        Address::Ip(address) => address.ip(),
        Address::Ib(address) => std::net::Ipv6Addr::from(address.gid.0).into(),
    };
    ensure!(!group.is_unspecified(), EINVAL, "on RoCE nothing assigns a group: name one");
    if !group.is_ipv4() {
        return Err(Error::new(ENOTSUPP, format!("RoCEv2 has only IPv4 groups, not {group}")));
    }
    ensure!(group.is_multicast(), EINVAL, "{group} is not a multicast address");
    Ok(group.into())
}
