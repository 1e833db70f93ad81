//! From IP addresses to GIDs and devices.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use ferroce_types::cm::{Address, PortSpace};
use ferroce_types::{Gid, Result, bail, ensure, error};

use super::infiniband::check_partition;
use crate::{Device, Environment};

/// The P_Key of every RoCE path.
pub(super) const DEFAULT_PKEY: u16 = 0xffff;

pub(super) fn ip_address(address: Address) -> Result<SocketAddr> {
    match address {
        Address::Ip(address) => Ok(address),
        Address::Ib(_) => bail!(ENODEV, "AF_IB needs an InfiniBand port, and an AF_IB peer"),
    }
}

/// All of 127/8 is the loopback interface's, though its GID table has only the first address.
pub(super) fn listed(address: IpAddr) -> IpAddr {
    if address.is_loopback() { loopback_like(address) } else { address.to_canonical() }
}

/// The GID of `address`, or zeros if it can have none.
pub(super) fn gid_of(environment: &dyn Environment, address: IpAddr) -> Gid {
    match environment.subnet() {
        Some(subnet) => subnet.gid(listed(address)).unwrap_or_default(),
        None => listed(address).into(),
    }
}

/// The address that packets for `gid` go to.
pub(crate) fn ip_of(environment: &dyn Environment, gid: Gid) -> Result<IpAddr> {
    let address = environment.subnet().map_or(Some(gid.to_ip()), |subnet| subnet.address(gid));
    address.ok_or_else(|| error!(EINVAL, "no port of the subnet has GID {gid}"))
}

pub(super) fn loopback_like(address: IpAddr) -> IpAddr {
    if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}

pub(super) fn wildcard_like(address: IpAddr) -> IpAddr {
    if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

pub(super) fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

/// The interface that a link-local address is on, or 0.
pub(super) fn scope_of(address: SocketAddr) -> u32 {
    match address {
        SocketAddr::V6(scoped) if is_link_local(address.ip()) => scoped.scope_id(),
        _ => 0,
    }
}

/// A socket address with no flow label, and with `interface` as its scope if it needs one.
pub(super) fn scoped(address: IpAddr, port: u16, interface: u32) -> SocketAddr {
    match address {
        IpAddr::V6(ip) if is_link_local(address) => {
            SocketAddrV6::new(ip, port, 0, interface).into()
        }
        _ => SocketAddr::new(address, port),
    }
}

/// The device on `interface`, if it has `address` and serves the port space.
pub(super) fn device_with(
    environment: &dyn Environment,
    interface: u32,
    address: IpAddr,
    space: PortSpace,
) -> Result<Device> {
    match environment.subnet() {
        Some(subnet) => check_partition(subnet, address)?,
        None => ensure!(
            space != PortSpace::Ipoib,
            EINVAL,
            "the IPOIB port space needs an InfiniBand port"
        ),
    }
    match environment.device(interface) {
        Some(device) if device.port.gid_index(gid_of(environment, address)).is_some() => Ok(device),
        Some(_) => bail!(ENODEV, "{address} is not a GID of the device on interface {interface}"),
        None => bail!(ENODEV, "interface {interface}, which has {address}, has no device"),
    }
}

/// The interface that has `address`: `likely` if it does, or else any that the address allows.
pub(super) fn interface_with(
    environment: &dyn Environment,
    address: IpAddr,
    likely: u32,
) -> Option<u32> {
    let address = listed(address);
    let elsewhere = || (!is_link_local(address)).then(|| environment.interface_of(address, 0))?;
    environment.interface_of(address, likely).or_else(elsewhere)
}
