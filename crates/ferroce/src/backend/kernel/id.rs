//! An id in the kernel: its addresses, options and groups.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ferroce_cm::{Driving, IdOption as Setting};
use ferroce_types::cm::{Address, IbAddress, PathRecord};
use ferroce_types::{
    AsyncEventKind, Gid, QpAttributes, QpMask, QpState, QpType, Result, bail, error,
};
use ferroce_wire::ucma::{self, AddressReply, Command, IdOption, Query, RouteReply};

use super::ucma::{Ucma, malformed};
use super::{Backend, Device, EventChannel, QueuePair};
use crate::backend::Addresses;
use crate::sync::lock;

pub struct Id {
    pub(super) backend: Backend,
    pub(super) handle: u32,
    pub(super) token: u64,
    pub(super) qp_type: QpType,
    state: Mutex<State>,
}

/// Held during each command, so that an event is never handled ahead of what caused it.
pub(super) struct State {
    pub ucma: Arc<Ucma>,
    pub queue_pair: Option<(QueuePair, Driving)>,
    pub groups: Vec<Membership>,
    /// The handshake failed on this side, which hides the peer's answer to that.
    pub failed: bool,
}

pub(super) struct Membership {
    pub handle: u32,
    pub group: Address,
    pub send_only: bool,
    pub attached: Option<(QueuePair, Gid, u16)>,
}

impl Drop for Membership {
    fn drop(&mut self) {
        if let Some((queue_pair, gid, lid)) = &self.attached
            && let Err(error) = queue_pair.detach(*gid, *lid)
        {
            tracing::warn!("{error}");
        }
    }
}

impl Id {
    pub(super) fn new(channel: &EventChannel, handle: u32, token: u64, qp_type: QpType) -> Self {
        let ucma = channel.ucma.clone();
        let state = Mutex::new(State { ucma, queue_pair: None, groups: Vec::new(), failed: false });
        Self { backend: channel.backend, handle, token, qp_type, state }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn bind(&self, address: Address) -> Result<()> {
        let id = self.handle;
        self.state().ucma.tell(match self.backend.has_query {
            true => Command::Bind { id, address },
            false => Command::BindIp { id, address: ip_only(address)? },
        })
    }

    pub fn listen(&self, backlog: u32) -> Result<()> {
        self.state().ucma.tell(Command::Listen { id: self.handle, backlog })
    }

    pub fn resolve_address(
        &self,
        source: Option<Address>,
        destination: Address,
        timeout: Duration,
    ) -> Result<()> {
        let (id, timeout_ms) = (self.handle, milliseconds(timeout));
        self.state().ucma.tell(if self.backend.has_query {
            Command::ResolveAddress { id, source, destination, timeout_ms }
        } else {
            let (source, destination) = (source.map(ip_only).transpose()?, ip_only(destination)?);
            Command::ResolveIp { id, source, destination, timeout_ms }
        })
    }

    pub fn resolve_route(&self, timeout: Duration) -> Result<()> {
        let (id, timeout_ms) = (self.handle, milliseconds(timeout));
        self.state().ucma.tell(Command::ResolveRoute { id, timeout_ms })
    }

    pub fn set(&self, setting: Setting) -> Result<()> {
        let flag = |on: bool| i32::from(on).to_ne_bytes().to_vec();
        let (option, value) = match setting {
            Setting::TypeOfService(service) => (IdOption::TypeOfService, vec![service]),
            Setting::ReuseAddress(on) => (IdOption::ReuseAddress, flag(on)),
            Setting::FamilyOnly(on) => (IdOption::FamilyOnly, flag(on)),
            Setting::AckTimeout(exponent) => (IdOption::AckTimeout, vec![exponent]),
            Setting::Path(path) => (IdOption::Path, ucma::emit_path(&path)),
        };
        self.state().ucma.tell(Command::SetOption { id: self.handle, option, value: &value })
    }

    pub fn notify(&self, event: AsyncEventKind) -> Result<()> {
        self.state().ucma.tell(Command::Notify { id: self.handle, event })
    }

    pub fn migrate(&self, to: &EventChannel) -> Result<()> {
        let mut state = self.state();
        let old_descriptor = state.ucma.as_fd().as_raw_fd() as u32;
        to.ucma.ask(Command::MigrateId { id: self.handle, old_descriptor })?;
        state.ucma = to.ucma.clone();
        Ok(())
    }

    pub fn join(&self, group: Address, send_only: bool) -> Result<()> {
        let (id, uid, mut state) = (self.handle, self.token, self.state());
        let handle = state.ucma.ask(match (self.backend.has_query, send_only) {
            (true, _) => Command::JoinMulticast { id, uid, group, send_only },
            (false, false) => Command::JoinIpMulticast { id, uid, group: ip_only(group)? },
            (false, true) => bail!(EOPNOTSUPP, "this kernel is too old for send-only joins"),
        })?;
        state.groups.push(Membership { handle, group, send_only, attached: None });
        Ok(())
    }

    pub fn leave(&self, group: Address) -> Result<()> {
        let mut state = self.state();
        let Some(position) = state.groups.iter().position(|joined| joined.group == group) else {
            bail!(EADDRNOTAVAIL, "the id has not joined that group");
        };
        let membership = state.groups.swap_remove(position).handle;
        state.ucma.ask(Command::LeaveMulticast { membership }).map(drop)
    }

    pub fn addresses(&self) -> Result<Addresses> {
        let reply = self.query(Query::Address)?;
        let port = (reply.node_guid != 0).then_some(reply.port);
        Ok(Addresses { local: reply.source, peer: reply.destination, port })
    }

    /// The local GID and the peer's, once the id has a device.
    pub fn gids(&self) -> Result<Option<(Gid, Gid)>> {
        if !self.backend.has_query {
            let route = self.query_route()?;
            return Ok((route.addresses.node_guid != 0).then_some(route.gids));
        }
        let reply = self.query(Query::Gid)?;
        let gid = |address| match address {
            Some(Address::Ib(IbAddress { gid, .. })) => gid,
            _ => Gid::ZERO,
        };
        Ok((reply.node_guid != 0).then(|| (gid(reply.source), gid(reply.destination))))
    }

    pub fn paths(&self) -> Result<Vec<PathRecord>> {
        if !self.backend.has_query {
            return Ok(self.query_route()?.paths);
        }
        let (state, command) =
            (self.state(), Command::Query { id: self.handle, query: Query::Path });
        let mut reply = vec![0; ucma::PATH_HEADER];
        state.ucma.call(command, &mut reply)?;
        let count = ucma::path_count(&reply).map_err(malformed)?;
        if count > 0 {
            reply.resize(ucma::PATH_HEADER + count * ucma::PATH_ENTRY, 0);
            state.ucma.call(command, &mut reply)?;
        }
        ucma::parse_paths(&reply).map_err(malformed)
    }

    pub fn device(&self) -> Result<Option<Device>> {
        let AddressReply { node_guid, device_index, .. } = self.query(Query::Address)?;
        if node_guid == 0 {
            return Ok(None);
        }
        let matches = |device: &Device| match (device.index, device_index) {
            (Some(index), Some(wanted)) => index == wanted,
            _ => device.guid() == node_guid,
        };
        let device = self.backend.devices()?.into_iter().find(matches);
        device.map(Some).ok_or_else(|| {
            error!(ENODEV, "libibverbs lacks the device {node_guid:016x}: install its provider")
        })
    }

    pub fn queue_pair_attributes(&self, target: QpState) -> Result<(QpAttributes, QpMask)> {
        self.state().attributes(self.handle, target)
    }

    fn query(&self, query: Query) -> Result<AddressReply> {
        if !self.backend.has_query {
            return Ok(self.query_route()?.addresses);
        }
        let mut reply = AddressReply::BLANK;
        self.state().ucma.call(Command::Query { id: self.handle, query }, &mut reply)?;
        AddressReply::parse(&reply).map_err(malformed)
    }

    fn query_route(&self) -> Result<RouteReply> {
        let mut reply = RouteReply::BLANK;
        self.state().ucma.call(Command::QueryRoute { id: self.handle }, &mut reply)?;
        RouteReply::parse(&reply).map_err(malformed)
    }
}

impl State {
    pub fn attributes(&self, id: u32, state: QpState) -> Result<(QpAttributes, QpMask)> {
        let mut reply = [0; ucma::QP_ATTRIBUTES];
        self.ucma.call(Command::InitQpAttributes { id, state }, &mut reply)?;
        ucma::parse_qp_attributes(&reply).map_err(malformed)
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        if state.ucma.is_inherited() {
            // The parent's queue pair stays in its groups.
            std::mem::forget(std::mem::take(&mut state.groups));
        } else if let Err(error) = state.ucma.ask(Command::DestroyId { id: self.handle }) {
            tracing::warn!("{error}");
        }
    }
}

fn ip_only(address: Address) -> Result<SocketAddr> {
    match address {
        Address::Ip(address) => Ok(address),
        Address::Ib(_) => bail!(EAFNOSUPPORT, "this kernel is too old for InfiniBand addresses"),
    }
}

fn milliseconds(timeout: Duration) -> u32 {
    timeout.as_micros().div_ceil(1000).min(i32::MAX as u128) as u32
}
