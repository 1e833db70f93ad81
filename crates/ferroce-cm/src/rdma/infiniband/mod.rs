//! What only InfiniBand ports have: a subnet administrator, IPoIB, and `AF_IB` addresses.
//!
//! Every GID stands for an IP address (see [`Subnet`](ferroce_subnet::Subnet)), so ports, routes
//! and MADs work as on RoCE. This module keeps each id's InfiniBand addresses beside those.

mod groups;
mod ipoib;
mod native;
mod paths;

use std::time::Duration;

use ferroce_subnet::same_partition;
use ferroce_types::cm::IbAddress;
use ferroce_types::{Gid, Port, Result, error};
use ferroce_wire::mad::sa::{Member, Record};
use rustc_hash::FxHashMap;

pub(super) use self::ipoib::{check_partition, check_request};
use super::endpoint::Endpoint;
use super::{Id, Manager};
use crate::{Environment, sa};

/// How long Linux waits for the administrator to answer about a group.
const GROUP_TIMEOUT: Duration = Duration::from_secs(3);

/// An id's addresses on InfiniBand. With IP addresses, only the GIDs and the P_Key count.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct IbEnds {
    pub(super) source: IbAddress,
    pub(super) destination: Option<IbAddress>,
    /// Whether the program knows the id by these, as `AF_IB`.
    pub(super) native: bool,
}

/// A manager's dealings with the administrator.
#[derive(Debug, Default)]
pub(super) struct Administration {
    pub(super) client: sa::Client<Purpose>,
    /// The broadcast groups that have been looked up, by interface and partition.
    broadcasts: FxHashMap<(u32, u16), Member>,
    seats: groups::Seats,
}

/// Why the administrator was asked.
#[derive(Debug)]
pub(super) enum Purpose {
    PrimaryPath(Id, Duration),
    AlternatePath(Id),
    Broadcast { interface: u32, pkey: u16, then: Sequel },
    Join { id: Id, token: u64, interface: u32 },
    Leave,
}

/// What waits for a broadcast group's record.
#[derive(Clone, Copy, Debug)]
pub(super) enum Sequel {
    Nothing,
    ResolveAddress(Id),
    Join(Id, u64),
}

impl Manager {
    /// Takes an answer that [`ask_administrator`](Environment::ask_administrator) did not have at
    /// once. An error says why it was dropped.
    pub fn handle_administrator(
        &mut self,
        environment: &mut dyn Environment,
        mad: &[u8],
    ) -> Result<()> {
        self.administration.client.handle_answer(mad)?;
        self.take_answers(environment);
        Ok(())
    }

    pub(super) fn take_answers(&mut self, environment: &mut dyn Environment) {
        while let Some((purpose, answer)) = self.administration.client.poll_finished() {
            match purpose {
                Purpose::PrimaryPath(id, timeout) => {
                    self.take_primary_path(environment, id, timeout, answer);
                }
                Purpose::AlternatePath(id) => self.take_alternate_path(id, answer),
                Purpose::Broadcast { interface, pkey, then } => {
                    let group = member(answer);
                    if let Ok(group) = &group {
                        self.administration.broadcasts.insert((interface, pkey), group.clone());
                    }
                    self.follow_broadcast(environment, then, group);
                }
                Purpose::Join { id, token, interface } => {
                    self.take_join(environment, id, token, interface, member(answer));
                }
                Purpose::Leave => _ = answer.inspect_err(|error| tracing::warn!("{error}")),
            }
        }
    }
}

impl Endpoint {
    pub(super) fn is_native(&self) -> bool {
        self.ib.as_ref().is_some_and(|ends| ends.native)
    }

    /// The index of the id's P_Key on its port. A RoCE port has only one.
    pub(super) fn pkey_index(&self, port: &Port) -> Result<u16> {
        let Some(pkey) = self.ib.as_ref().map(|ends| ends.source.pkey) else { return Ok(0) };
        let index = port.pkeys.iter().position(|own| same_partition(*own, pkey));
        Ok(index.ok_or_else(|| error!(ENOENT, "the id's port lacks P_Key {pkey:#06x}"))? as u16)
    }

    /// Its interface and InfiniBand addresses.
    fn on_subnet(&self) -> Result<(u32, IbEnds)> {
        let found = self.interface.zip(self.ib.as_deref().copied());
        found.ok_or_else(|| error!(EINVAL, "the id has no InfiniBand port"))
    }
}

fn port_address(gid: Gid, pkey: u16) -> IbAddress {
    IbAddress { gid, pkey, ..IbAddress::default() }
}

fn member(answer: Result<Record>) -> Result<Member> {
    match answer? {
        Record::Member(member) => Ok(member),
        Record::Path(_) => Err(error!(EPROTO, "the answer about a group is a path")),
    }
}
