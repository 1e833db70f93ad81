//! IP over InfiniBand: the GID and partition of an IP address, and the broadcast group's Q_Key.

use std::net::IpAddr;

use ferroce_subnet::{Subnet, may_communicate, mgid, same_partition};
use ferroce_types::cm::{EventKind, PortSpace};
use ferroce_types::{Result, bail, ensure, error};
use ferroce_wire::mad::sa::{Member, Record, SaMethod};

use super::{GROUP_TIMEOUT, IbEnds, Purpose, Waiter, port_address};
use crate::rdma::address::gid_of;
use crate::rdma::endpoint::{Endpoint, State};
use crate::rdma::resolve::failure;
use crate::rdma::{Id, Manager};
use crate::sa::Question;
use crate::{Environment, Event};

/// The Q_Key of the UDP and IB port spaces.
const DEFAULT_QKEY: u32 = 0x0123_4567;

/// Fails if the IPoIB interface that has `address` could not come up.
pub(in crate::rdma) fn check_partition(subnet: &Subnet, address: IpAddr) -> Result<()> {
    let pkey = subnet.ipoib_partition(address);
    let member = subnet.key(address, pkey).is_some();
    ensure!(member, ENODEV, "{address} is in partition {pkey:#06x}, and not one of its members");
    Ok(())
}

/// Fails unless a request with `pkey` arrives on the IPoIB interface that has `address`.
pub(in crate::rdma) fn check_request(subnet: &Subnet, address: IpAddr, pkey: u16) -> Result<()> {
    let own = subnet.ipoib_partition(address);
    ensure!(same_partition(own, pkey), ENODEV, "{address} has P_Key {own:#06x}, not {pkey:#06x}");
    Ok(())
}

/// Fails where a neighbour lookup from `source` would go unanswered.
fn check_neighbour(subnet: &Subnet, source: IpAddr, destination: IpAddr) -> Result<()> {
    let (own, theirs) = (subnet.ipoib_partition(source), subnet.ipoib_partition(destination));
    ensure!(subnet.gid(destination).is_some(), ETIMEDOUT, "link-local {destination} has no GID");
    ensure!(
        own == theirs,
        ETIMEDOUT,
        "{source} is in partition {own:#06x}, and {destination} in {theirs:#06x}"
    );
    let keys = subnet.key(source, own).zip(subnet.key(destination, own));
    ensure!(
        keys.is_some_and(|(own, theirs)| may_communicate(own, theirs)),
        ETIMEDOUT,
        "{source} and {destination} must both be members of partition {own:#06x}, one a full one"
    );
    Ok(())
}

impl Endpoint {
    /// Gives an id with a device and an IP address the GID and P_Key of its IPoIB interface.
    pub(in crate::rdma) fn attach_to_ipoib(&mut self, environment: &dyn Environment) {
        if let (Some(subnet), Some(source), Some(_)) =
            (environment.subnet(), self.source, self.interface)
        {
            let pkey = subnet.ipoib_partition(source.ip());
            let source = port_address(gid_of(environment, source.ip()), pkey);
            self.ib = Some(Box::new(IbEnds { source, ..IbEnds::default() }));
        }
    }

    fn find_neighbour(&mut self, environment: &dyn Environment, subnet: &Subnet) -> Result<()> {
        let (source, destination) = self.ends()?;
        self.attach_to_ipoib(environment);
        let (_, mut ends) = self.on_subnet()?;
        let (pkey, to) = (ends.source.pkey, destination.ip());
        let gid = if to.is_multicast() {
            mgid::of_address(to, pkey, false)
        } else {
            check_neighbour(subnet, source.ip(), to)?;
            gid_of(environment, to)
        };
        ends.destination = Some(port_address(gid, pkey));
        self.ib = Some(Box::new(ends));
        Ok(())
    }

    fn takes_broadcast_qkey(&self, environment: &dyn Environment) -> bool {
        let udp_too = || environment.subnet().is_some_and(Subnet::udp_uses_broadcast_qkey);
        self.space == PortSpace::Ipoib || (self.space == PortSpace::Udp && udp_too())
    }

    /// The id's Q_Key, given its partition's broadcast group.
    pub(super) fn qkey_beside(&mut self, environment: &dyn Environment, broadcast: &Member) -> u32 {
        let qkey =
            if self.takes_broadcast_qkey(environment) { broadcast.qkey } else { DEFAULT_QKEY };
        *self.qkey.get_or_insert(qkey)
    }
}

impl Manager {
    /// Goes on with the resolution of an address, once the id has its device and source.
    pub(in crate::rdma) fn resolve_on_subnet(&mut self, environment: &mut dyn Environment, id: Id) {
        let Ok(endpoint) = self.endpoints.live(id) else { return };
        if let Some(subnet) = environment.subnet().filter(|_| !endpoint.is_native())
            && let Err(error) = endpoint.find_neighbour(environment, subnet)
        {
            return self.end_address_query(id, Err(error));
        }
        if endpoint.qkey.is_some() || !endpoint.takes_broadcast_qkey(environment) {
            return self.end_address_query(id, Ok(()));
        }
        endpoint.state = State::Asking;
        self.find_broadcast(environment, id, Waiter::ResolveAddress(id));
    }

    fn end_address_query(&mut self, id: Id, outcome: Result<()>) {
        let Ok(endpoint) = self.endpoints.live(id) else { return };
        let (state, event) = match outcome {
            Ok(()) => (State::AddressResolved, Event::new(id, EventKind::AddressResolved)),
            Err(error) => (State::Bound, failure(id, EventKind::AddressError, &error)),
        };
        endpoint.state = state;
        self.emit(event);
    }

    /// The id's Q_Key, which is fixed when it is first needed.
    pub(in crate::rdma) fn fix_qkey(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
    ) -> Result<u32> {
        self.fix_broadcast_qkey(environment, id)?;
        Ok(*self.endpoints.live(id)?.qkey.get_or_insert(DEFAULT_QKEY))
    }

    /// Gives the id its broadcast group's Q_Key, if its port space takes that one.
    pub(in crate::rdma) fn fix_broadcast_qkey(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
    ) -> Result<()> {
        let endpoint = self.endpoints.live(id)?;
        if endpoint.qkey.is_some() || !endpoint.takes_broadcast_qkey(environment) {
            return Ok(());
        }
        let (interface, IbEnds { source, .. }) = endpoint.on_subnet()?;
        self.find_broadcast(environment, id, Waiter::Nothing);
        let Some(group) = self.administration.broadcasts.get(&(interface, source.pkey)) else {
            let group = mgid::broadcast(source.pkey);
            bail!(EADDRNOTAVAIL, "the subnet administrator has not given the Q_Key of {group}");
        };
        self.endpoints.live(id)?.qkey = Some(group.qkey);
        Ok(())
    }

    /// Looks up the broadcast group of the id's partition, unless it is known, and `then` goes on.
    pub(super) fn find_broadcast(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        then: Waiter,
    ) {
        let (interface, pkey) = match self.endpoints.any(id).and_then(Endpoint::on_subnet) {
            Ok((interface, ends)) => (interface, ends.source.pkey),
            Err(error) => return self.follow_broadcast(environment, then, Err(error)),
        };
        if let Some(group) = self.administration.broadcasts.get(&(interface, pkey)).cloned() {
            self.follow_broadcast(environment, then, Ok(group));
        } else {
            let record =
                Record::Member(Member { group: mgid::broadcast(pkey), ..Member::default() });
            let question =
                Question { interface, method: SaMethod::GET, components: Member::GROUP, record };
            let purpose = Purpose::Broadcast { interface, pkey, then };
            self.administration.client.ask(environment, question, GROUP_TIMEOUT, purpose);
        }
        self.take_answers(environment);
    }

    pub(super) fn follow_broadcast(
        &mut self,
        environment: &mut dyn Environment,
        then: Waiter,
        group: Result<Member>,
    ) {
        let group =
            group.map_err(|why| error!(EADDRNOTAVAIL, "no broadcast group: {}", why.cause()));
        match then {
            Waiter::Nothing => _ = group.inspect_err(|error| tracing::warn!("{error}")),
            Waiter::ResolveAddress(id) => {
                let Ok(endpoint) = self.endpoints.live(id) else { return };
                let outcome = group.map(|group| _ = endpoint.qkey_beside(environment, &group));
                self.end_address_query(id, outcome);
            }
            Waiter::Join(id, token) => {
                let asked = group.and_then(|group| self.ask_to_join(environment, id, token, group));
                if let Err(error) = asked {
                    self.fail_join(id, token, &error);
                }
            }
        }
    }
}
