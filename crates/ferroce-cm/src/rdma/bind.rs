//! Binding an id, and its options.

use std::net::SocketAddr;

use ferroce_types::cm::{Address, PortSpace};
use ferroce_types::{QpType, Result, bail, ensure};

use super::address::{device_with, interface_with, ip_address, is_link_local, scope_of, scoped};
use super::endpoint::State;
use super::infiniband::is_wildcard;
use super::{Id, IdOption, Manager};
use crate::{Binding, BindingMode, Environment};

const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

impl Manager {
    /// Gives an id its address and port.
    pub fn bind(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        address: Address,
    ) -> Result<()> {
        self.endpoints.live(id)?.expect(&[State::Idle])?;
        match address {
            Address::Ib(address) if environment.subnet().is_some() || is_wildcard(address.gid) => {
                self.bind_native(environment, id, address)
            }
            _ => self.bind_idle(environment, id, ip_address(address)?, None),
        }
    }

    /// With a `destination`, an ephemeral port may be one that serves other destinations too.
    pub(super) fn bind_idle(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        address: SocketAddr,
        destination: Option<SocketAddr>,
    ) -> Result<()> {
        let endpoint = self.endpoints.live(id)?;
        let (ip, scope) = (address.ip(), scope_of(address));
        ensure!(scope != 0 || !is_link_local(ip), EINVAL, "link-local {ip} needs a scope ID");
        let mut interface = None;
        if !ip.is_unspecified() {
            let found = interface_with(environment, ip, scope).filter(|_| ip == ip.to_canonical());
            let Some(found) = found else {
                bail!(EADDRNOTAVAIL, "{ip} is not an address of this host");
            };
            device_with(environment, found, ip, endpoint.space)?;
            interface = Some(found);
        }
        let space = endpoint.space;
        let family_only =
            endpoint.family_only.unwrap_or_else(|| ip.is_ipv4() || environment.ipv6_only());
        self.take_port(environment, id, space, address, family_only, destination)?;
        let endpoint = self.endpoints.live(id)?;
        endpoint.interface = interface;
        endpoint.attach_to_ipoib(environment);
        Ok(())
    }

    /// Binds an id to an address that has been checked, and returns its port. As `cma_use_port`.
    pub(super) fn take_port(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        space: PortSpace,
        mut address: SocketAddr,
        family_only: bool,
        destination: Option<SocketAddr>,
    ) -> Result<u16> {
        let endpoint = self.endpoints.live(id)?;
        let port = address.port();
        ensure!(
            !(1..FIRST_UNPRIVILEGED_PORT).contains(&port)
                || environment.may_bind_privileged_ports(),
            EACCES,
            "port {port} needs CAP_NET_BIND_SERVICE"
        );

        let binding = Binding {
            space,
            address: scoped(address.ip(), port, scope_of(address)),
            family_only,
            mode: if endpoint.reuse_address { BindingMode::Shared } else { BindingMode::Exclusive },
        };
        let lease = match port {
            0 => self.ports.lease_ephemeral(environment, binding, destination)?,
            _ => self.ports.lease(environment, binding)?,
        };
        address.set_port(lease.binding.address.port());
        endpoint.lease = Some(lease);
        endpoint.source = Some(address);
        endpoint.state = State::Bound;
        Ok(address.port())
    }

    /// Changes a setting.
    /// When each may be set is as in `rdma_set_reuseaddr`, `rdma_set_afonly` and
    /// `rdma_set_ack_timeout`.
    pub fn set_option(
        &mut self,
        environment: &mut dyn Environment,
        id: Id,
        option: IdOption,
    ) -> Result<()> {
        let endpoint = self.endpoints.live(id)?;
        match option {
            IdOption::TypeOfService(class) => endpoint.type_of_service = class,
            IdOption::ReuseAddress(reuse) => {
                if !reuse || endpoint.state == State::Listening {
                    endpoint.expect(&[State::Idle])?;
                }
                if let Some(lease) = &mut endpoint.lease {
                    let binding = Binding { mode: BindingMode::Shared, ..lease.binding };
                    self.ports.amend(environment, lease, binding)?;
                }
                endpoint.reuse_address = reuse;
            }
            IdOption::FamilyOnly(family_only) => {
                endpoint.expect(&[State::Idle, State::Bound])?;
                if let Some(lease) = &mut endpoint.lease {
                    self.ports.amend(
                        environment,
                        lease,
                        Binding { family_only, ..lease.binding },
                    )?;
                }
                endpoint.family_only = Some(family_only);
            }
            IdOption::AckTimeout(timeout) => {
                let acknowledged = matches!(endpoint.qp_type, QpType::Rc | QpType::XrcSend);
                ensure!(acknowledged, EINVAL, "only RC and XRC initiators have an ACK timeout");
                endpoint.ack_timeout = Some(timeout);
            }
            IdOption::Path(path) => {
                endpoint.expect(&[State::AddressResolved])?;
                self.finish_route(id, Ok(path));
            }
        }
        Ok(())
    }
}
