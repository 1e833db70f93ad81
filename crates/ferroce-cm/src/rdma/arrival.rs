//! Whether a request's paths and addresses belong on the interface that received it.

use std::net::IpAddr;

use ferroce_types::cm::PathRecord;
use ferroce_types::{Mtu, QpType, Result, ensure, error};

use super::Id;
use super::address::{device_with, gid_of, interface_with, ip_of};
use super::infiniband::check_request;
use super::request::Match;
use crate::ib::{Proposal, QpPath, ResolvedPath};
use crate::{Device, Environment, Incoming};

/// The port that a request has arrived at.
pub(super) struct Arrival {
    pub(super) interface: u32,
    pub(super) is_infiniband: bool,
    device: Device,
    local: bool,
}

impl Arrival {
    pub(super) fn of(environment: &dyn Environment, incoming: &Incoming<'_>) -> Result<Self> {
        let address = incoming.flow.destination;
        let interface = interface_with(environment, address, incoming.flow.interface);
        let found = interface.and_then(|index| Some((index, environment.device(index)?)));
        let (interface, device) = found.ok_or_else(|| error!(ENODEV, "no device has {address}"))?;
        let is_infiniband = environment.subnet().is_some();
        Ok(Self { interface, is_infiniband, device, local: incoming.local })
    }

    /// Checks a path that the peer proposes, and on RoCE gives it this host's hop limit. Also returns
    /// the largest MTU that the way back carries.
    pub(super) fn adopt(
        &self,
        environment: &mut dyn Environment,
        mut path: PathRecord,
    ) -> Result<(ResolvedPath, Mtu)> {
        QpPath::on(&self.device.port, &path)?;
        let (own, peer) = (ip_of(environment, path.source)?, ip_of(environment, path.destination)?);
        ensure!(own.is_ipv4() == peer.is_ipv4(), EINVAL, "{own} has no path to {peer}");
        self.check_address(peer)?;
        let mut mtu = Mtu::Bytes4096;
        if !self.local {
            let route = environment.route(Some(own), peer, self.interface)?;
            mtu = route.mtu.map_or(mtu, Mtu::for_interface);
            if environment.subnet().is_none() {
                path.hop_limit = route.hop_limit;
            }
        }
        Ok((
            ResolvedPath::new(environment, &self.device.port, path, self.interface, self.local)?,
            mtu,
        ))
    }

    /// Checks that the addresses in a request's private data belong where it arrived.
    pub(super) fn check_ends(
        &self,
        environment: &mut dyn Environment,
        found: &Match<'_>,
        path: &PathRecord,
    ) -> Result<()> {
        if found.native {
            return Ok(());
        }
        let (own, peer) = (found.source.ip(), found.destination.ip());
        self.check_address(own)?;
        self.check_address(peer)?;
        device_with(environment, self.interface, own, found.space)?;
        if let Some(subnet) = environment.subnet() {
            check_request(subnet, own, path.pkey)?;
        }
        let gids = (gid_of(environment, own), gid_of(environment, peer));
        if !self.local && gids != (path.source, path.destination) {
            environment.route(Some(own), peer, self.interface)?;
        }
        Ok(())
    }

    fn check_address(&self, address: IpAddr) -> Result<()> {
        let broadcast = matches!(address, IpAddr::V4(address) if address.is_broadcast());
        let unicast = !(address.is_unspecified() || address.is_multicast() || broadcast);
        ensure!(unicast && address == address.to_canonical(), EINVAL, "{address} names no host");
        ensure!(self.local || !address.is_loopback(), EINVAL, "another host gave {address}");
        Ok(())
    }

    pub(super) fn proposal(&self, owner: Id, qp_type: QpType, primary: ResolvedPath) -> Proposal {
        Proposal { owner, qp_type, guid: self.device.guid, psn: 0, primary, alternate: None }
    }
}
