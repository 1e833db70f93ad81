//! Getting each MAD to the process that it is for.
//!
//! Requests go by listener name, everything else by the block in its communication ID. A MAD that
//! reaches the wrong process is handed on. One that is nobody's stays, and is refused.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ferroce_cm::{Binding, Outgoing, Recipient};
use ferroce_types::{Error, Instant, Result, error};
use rustc_hash::{FxHashMap, FxHashSet};

use super::names::{self, Service};
use super::ports::Ports;
use crate::remote::Addressee;
use crate::{Engine, Flow, Link, Origin, Parcel, Platform};

/// A stale owner costs only a relay, since it looks the listener up afresh.
const OWNER_LIFETIME: Duration = Duration::from_secs(1);
const OWNERS: usize = 1024;
const RELAYED_REQUESTS: usize = 256;
/// Numbers from here up are no process's blocks.
const FIRST_ALIAS: u16 = 1 << 12;

pub struct Router<P: Platform> {
    owners: FxHashMap<Service, Owner<P>>,
    /// The latest owners' aliases, newest last.
    aliases: VecDeque<(u16, P::Link)>,
    next_alias: u16,
    has_new_alias: bool,
    /// The latest requests that were handed on, newest last.
    relayed: VecDeque<Relayed<P>>,
    /// Blocks that a MAD was for and that nobody has: their owners died before a link was made.
    absent: Vec<u16>,
    /// What brings other hosts' requests to this process's listeners.
    pub services: FxHashMap<Binding, P::Claim>,
    /// What the process lacked to send the last MAD.
    pub shortage: Option<Error>,
}

/// The process that was last seen to listen for a service.
struct Owner<P: Platform> {
    link: P::Link,
    expiry: Instant,
    /// Stands in for its block, which only its answer shows, so that its death ends the wait.
    alias: u16,
}

struct Relayed<P: Platform> {
    source: IpAddr,
    sender: u32,
    link: P::Link,
}

impl<P: Platform> Default for Router<P> {
    fn default() -> Self {
        Self {
            owners: FxHashMap::default(),
            aliases: VecDeque::new(),
            next_alias: FIRST_ALIAS,
            relayed: VecDeque::new(),
            has_new_alias: false,
            absent: Vec::new(),
            services: FxHashMap::default(),
            shortage: None,
        }
    }
}

impl<P: Platform> Router<P> {
    /// For a request to another local process, returns that one's alias.
    pub fn send(
        &mut self,
        engine: &Arc<Engine<P>>,
        ports: &Ports<P>,
        outgoing: &Outgoing<'_>,
    ) -> Result<Option<u16>> {
        let flow = outgoing.flow;
        let addressee = match outgoing.recipient {
            Recipient::Service { port, .. } => Addressee::Service(port),
            Recipient::Communication(id) => Addressee::of_queue_pair(id >> 8),
            Recipient::HolderOfRequest { .. } | Recipient::Anyone => Addressee::Host,
        };
        if !outgoing.local {
            return engine.send_management(&flow, outgoing.mad, None, addressee).map(|()| None);
        }
        let (link, alias) =
            match self.other_owner(engine, ports, outgoing.recipient, &flow, false)? {
                Some(owner) => owner,
                None => {
                    if let Recipient::Communication(id) = outgoing.recipient {
                        let block = (id >> 20) as u16;
                        self.absent.extend((!engine.owns_block(block)).then_some(block));
                    }
                    let own = engine.block_link(engine.first_block()?)?;
                    (own.ok_or_else(|| error!(EIO, "this process has no link to itself"))?, None)
                }
            };
        engine.send_management(&flow, outgoing.mad, Some(&link), addressee).map(|()| alias)
    }

    /// Relays a MAD that is for another process. Returns whether it was.
    pub fn hand_on(
        &mut self,
        engine: &Arc<Engine<P>>,
        ports: &Ports<P>,
        recipient: Recipient,
        parcel: &Parcel<'_>,
    ) -> bool {
        let source = parcel.flow.source;
        let request = match recipient {
            Recipient::Service { sender, .. } => Some(sender),
            _ => None,
        };
        let may_relay = match parcel.origin {
            Origin::Local | Origin::Wire => true,
            Origin::RelayedLocal => false,
            // The first process may have gone by a stale owner. Once through each, so no loop.
            Origin::RelayedWire => {
                request.is_some_and(|sender| self.holder(source, sender).is_none())
            }
        };
        if !may_relay {
            return false;
        }
        // Unless it comes straight from the wire, somebody's belief has just proved wrong.
        let afresh = parcel.origin != Origin::Wire;
        let link = match self.other_owner(engine, ports, recipient, parcel.flow, afresh) {
            Ok(Some((link, _))) => link,
            Ok(None) => return false,
            Err(error) => {
                // Refusing it here could end a connection that a retry would make.
                tracing::warn!("lost a MAD from {source} for another process: {error}");
                return true;
            }
        };
        engine.relay(&link, parcel);
        if let Some(sender) = request {
            if self.relayed.len() == RELAYED_REQUESTS {
                self.relayed.pop_front();
            }
            self.relayed.push_back(Relayed { source, sender, link });
        }
        true
    }

    /// The blocks that were found to have no owner since the last call.
    pub fn take_absent(&mut self) -> Vec<u16> {
        std::mem::take(&mut self.absent)
    }

    /// Lets go of the listeners' links that nothing waits on, once another has been looked up. The
    /// link to a process in another PID namespace is made anew for each look-up, and ends with that.
    pub fn forget_idle_links(&mut self, platform: &P, is_awaited: impl Fn(u16) -> bool) {
        if std::mem::take(&mut self.has_new_alias) {
            let now = platform.now();
            self.owners.retain(|_, owner| now < owner.expiry);
            let in_use: FxHashSet<_> = self.owners.values().map(|owner| owner.alias).collect();
            self.aliases.retain(|(alias, _)| in_use.contains(alias) || is_awaited(*alias));
        }
    }

    /// Returns the aliases of the processes that have ended.
    pub fn forget_dead_links(&mut self) -> Vec<u16> {
        self.owners.retain(|_, owner| !owner.link.is_dead());
        self.relayed.retain(|relayed| !relayed.link.is_dead());
        let mut ended = Vec::new();
        self.aliases.retain(|(alias, link)| {
            let dead = link.is_dead();
            ended.extend(dead.then_some(*alias));
            !dead
        });
        ended
    }

    /// The link to the recipient, and a listener's alias. `None` for this process or nobody.
    fn other_owner(
        &mut self,
        engine: &Arc<Engine<P>>,
        ports: &Ports<P>,
        recipient: Recipient,
        flow: &Flow,
        afresh: bool,
    ) -> Result<Option<(P::Link, Option<u16>)>> {
        let link = match recipient {
            Recipient::Service { space, port, destination, .. } => {
                let destination =
                    if destination.is_unspecified() { flow.destination } else { destination };
                let service = Service { space, port, destination, interface: flow.interface };
                if ports.serves(service) {
                    return Ok(None);
                }
                self.find_owner(engine.platform(), service, afresh)?;
                let owner = self.owners.get(&service);
                return Ok(owner.map(|owner| (owner.link.clone(), Some(owner.alias))));
            }
            Recipient::Communication(id) => match (id >> 20) as u16 {
                block if engine.owns_block(block) => None,
                block => engine.block_link(block)?,
            },
            Recipient::HolderOfRequest { sender } => self.holder(flow.source, sender).cloned(),
            Recipient::Anyone => None,
        };
        Ok(link.map(|link| (link, None)))
    }

    /// Brings the record of who listens for `service` up to date.
    fn find_owner(&mut self, platform: &P, service: Service, afresh: bool) -> Result<()> {
        let now = platform.now();
        let credible = |owner: &Owner<P>| now < owner.expiry && !owner.link.is_dead();
        if !afresh && self.owners.get(&service).is_some_and(credible) {
            return Ok(());
        }
        self.owners.remove(&service);
        for listener in service.listeners() {
            let Some(link) = platform.local_link(&names::binding(&listener, 0))? else { continue };
            if self.owners.len() == OWNERS {
                self.owners.clear();
            }
            if self.aliases.len() == OWNERS {
                self.aliases.pop_front();
            }
            let alias = self.next_alias;
            self.next_alias = alias.checked_add(1).unwrap_or(FIRST_ALIAS);
            self.aliases.push_back((alias, link.clone()));
            self.has_new_alias = true;
            self.owners.insert(service, Owner { link, expiry: now + OWNER_LIFETIME, alias });
            break;
        }
        Ok(())
    }

    /// Where this process relayed a request.
    fn holder(&self, source: IpAddr, sender: u32) -> Option<&P::Link> {
        let matches = |relayed: &&Relayed<P>| relayed.sender == sender && relayed.source == source;
        self.relayed.iter().rfind(matches).map(|relayed| &relayed.link)
    }
}
