//! Getting each MAD to the process that it is for.
//!
//! Requests go by listener name, everything else by the block in its communication ID. A MAD that
//! reaches the wrong process is handed on. One that is nobody's stays, and is refused.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ferroce_cm::{Outgoing, Recipient};
use ferroce_types::{Instant, Result, error};
use rustc_hash::FxHashMap;

use super::names::{self, Service};
use super::ports::Ports;
use crate::{Engine, Flow, Link, Origin, Parcel, Platform};

/// A stale owner costs only a relay, since it looks the listener up afresh.
const OWNER_LIFETIME: Duration = Duration::from_secs(1);
const OWNERS: usize = 1024;
const RELAYED_REQUESTS: usize = 256;

pub struct Router<P: Platform> {
    /// The process that was last seen to listen for a service, and until when to believe it.
    owners: FxHashMap<Service, (P::Link, Instant)>,
    /// The latest requests that were handed on, newest last.
    relayed: VecDeque<Relayed<P>>,
}

struct Relayed<P: Platform> {
    source: IpAddr,
    sender: u32,
    link: P::Link,
}

impl<P: Platform> Default for Router<P> {
    fn default() -> Self {
        Self { owners: FxHashMap::default(), relayed: VecDeque::new() }
    }
}

impl<P: Platform> Router<P> {
    pub fn send(
        &mut self,
        engine: &Arc<Engine<P>>,
        ports: &Ports<P>,
        outgoing: &Outgoing<'_>,
    ) -> Result<()> {
        let envelope = &outgoing.envelope;
        let flow = Flow {
            source: envelope.source,
            destination: envelope.destination,
            interface: envelope.interface,
            flow_label: envelope.flow_label,
            hop_limit: envelope.hop_limit,
            traffic_class: envelope.traffic_class,
        };
        if !outgoing.local {
            return engine.send_management(&flow, outgoing.mad, None);
        }
        let link = match self.other_owner(engine, ports, outgoing.recipient, &flow, false)? {
            Some(link) => link,
            None => engine
                .block_link(engine.first_block()?)?
                .ok_or_else(|| error!(EIO, "this process has no link to itself"))?,
        };
        engine.send_management(&flow, outgoing.mad, Some(&link))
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
            Ok(Some(link)) => link,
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

    pub fn forget_dead_links(&mut self) {
        self.owners.retain(|_, (link, _)| !link.is_dead());
        self.relayed.retain(|relayed| !relayed.link.is_dead());
    }

    /// The link to the recipient, unless that is this process or nobody.
    fn other_owner(
        &mut self,
        engine: &Arc<Engine<P>>,
        ports: &Ports<P>,
        recipient: Recipient,
        flow: &Flow,
        afresh: bool,
    ) -> Result<Option<P::Link>> {
        match recipient {
            Recipient::Service { space, port, destination, .. } => {
                let service = Service { space, port, destination, interface: flow.interface };
                if ports.serves(service) {
                    return Ok(None);
                }
                self.listener(engine.platform(), service, afresh)
            }
            Recipient::Communication(id) => match (id >> 20) as u16 {
                block if engine.owns_block(block) => Ok(None),
                block => engine.block_link(block),
            },
            Recipient::HolderOfRequest { sender } => Ok(self.holder(flow.source, sender).cloned()),
            Recipient::Anyone => Ok(None),
        }
    }

    fn listener(
        &mut self,
        platform: &P,
        service: Service,
        afresh: bool,
    ) -> Result<Option<P::Link>> {
        let now = platform.now();
        if let Some((link, expiry)) = self.owners.get(&service)
            && !afresh
            && now < *expiry
            && !link.is_dead()
        {
            return Ok(Some(link.clone()));
        }
        self.owners.remove(&service);
        for listener in service.listeners() {
            if let Some(link) = platform.local_link(&names::binding(&listener, 0))? {
                if self.owners.len() == OWNERS {
                    self.owners.clear();
                }
                self.owners.insert(service, (link.clone(), now + OWNER_LIFETIME));
                return Ok(Some(link));
            }
        }
        Ok(None)
    }

    /// Where this process relayed a request.
    fn holder(&self, source: IpAddr, sender: u32) -> Option<&P::Link> {
        let matches = |relayed: &&Relayed<P>| relayed.sender == sender && relayed.source == source;
        self.relayed.iter().rfind(matches).map(|relayed| &relayed.link)
    }
}
