//! What only InfiniBand ports have: a subnet administrator, IPoIB, and `AF_IB` addresses.
//!
//! Every GID stands for an IP address (see [`Subnet`](ferroce_subnet::Subnet)), so ports, routes
//! and MADs work as on RoCE. This module keeps each id's InfiniBand addresses beside those.

mod groups;
mod ipoib;
mod native;

pub(super) use native::is_wildcard;
mod paths;

use std::time::Duration;

use ferroce_types::cm::IbAddress;
use ferroce_types::{Gid, Result, error};
use ferroce_wire::mad::sa::{Member, Record};
use rustc_hash::FxHashMap;

pub(super) use self::ipoib::{check_partition, check_request};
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
    Broadcast { interface: u32, pkey: u16, then: Waiter },
    Join { id: Id, token: u64, interface: u32 },
    Leave,
}

/// What waits for a broadcast group's record.
#[derive(Clone, Copy, Debug)]
pub(super) enum Waiter {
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

fn port_address(gid: Gid, pkey: u16) -> IbAddress {
    IbAddress { gid, pkey, ..IbAddress::default() }
}

fn member(answer: Result<Record>) -> Result<Member> {
    match answer? {
        Record::Member(member) => Ok(member),
        Record::Path(_) => Err(error!(EPROTO, "the answer about a group is a path")),
    }
}
