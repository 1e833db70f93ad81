//! A datagram endpoint's state: its queue pair, its groups and the senders that it knows.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;

use super::responder::Responder;
use super::terms::Role;
use super::{Datagram, Message, Open, Options, Peer, Pipe, Procedure};
use crate::address::try_each;
use crate::cm::{DatagramParameters, EventKind, Id, Membership, Offer};
use crate::error::require;
use crate::sync::{check_birth, lock};
use crate::verbs::{AddressHandle, Completion, Destination, Gid, PortAttributes, QpType};
use crate::{Address, Error, Result};

const MOST_REPLY_BYTES: usize = 136;
/// Strangers cannot make the endpoint keep more address handles than this.
const MOST_SENDERS: usize = 1024;

pub(crate) struct Station {
    _responder: Responder,
    /// Before `groups`, so that what was sent to a group is out before the group is left.
    pub pipe: Open,
    pub address: Address,
    options: Options,
    port: (u8, PortAttributes),
    own_gid: Gid,
    qkey: u32,
    groups: Mutex<Vec<Group>>,
    senders: Mutex<HashMap<(Option<Gid>, u16), AddressHandle>>,
}

struct Group {
    address: IpAddr,
    /// Holds the membership.
    _id: Id,
    attached: Option<(Gid, u16)>,
}

impl Station {
    pub fn bind_any(addresses: Vec<Address>, options: &Options) -> Result<Self> {
        let (options, length) = (options.settled()?, options.private_data.len());
        let most = MOST_REPLY_BYTES;
        require!(length <= most, "{length} bytes of private data are too many: {most} fit");
        try_each(addresses, |address| Self::bind(address, &options))
    }

    fn bind(address: Address, options: &Options) -> Result<Self> {
        require!(
            address.as_ip().is_none_or(|address| !address.ip().is_unspecified()),
            "a datagram endpoint is on one device: bind it to one of the host's addresses, not {address}"
        );
        let (events, id) = options.create_id(QpType::Ud, address)?;
        id.bind(address)?;
        let (domain, number) = (options.domain_for(&id)?, id.device_port()?);
        require!(!id.device()?.is_iwarp(), Unsupported, "iWARP has no datagrams");
        let port = domain.context().port(number)?;
        let options = options
            .clone()
            .backend(id.backend().clone())
            .max_message(port.active_mtu.bytes() as usize);
        let pipe = Pipe::new(&id, None, &domain, &options)?;
        pipe.start(None, &[])?;
        let pipe = pipe.open(Role::Client, None)?;
        let (address, own_gid) = (id.local_address()?, id.gids()?.0);
        let qkey = pipe.queue_pair.query()?.qkey().unwrap_or_default();
        id.listen(options.backlog)?;
        Ok(Self {
            _responder: Responder::start(
                events,
                pipe.queue_pair.number(),
                options.private_data.clone(),
            )?,
            pipe,
            address,
            options,
            port: (number, port),
            own_gid,
            qkey,
            groups: Mutex::default(),
            senders: Mutex::default(),
        })
    }

    /// Starts to ask an endpoint for its queue pair.
    pub fn look_up(&self, address: Address) -> Result<Procedure<'_, Peer>> {
        let (ids, source) =
            (self.options.create_id(QpType::Ud, self.address)?, self.address.with_port(0));
        Procedure::towards(ids, Some(source), address, &self.options, |id, event| match event {
            EventKind::RouteResolved => {
                id.connect(&Offer::new().qp_number(self.pipe.queue_pair.number())).map(|()| None)
            }
            EventKind::Established(offer) => {
                let found = offer.datagram().map(|parameters| self.peer(parameters)).transpose()?;
                Ok(found
                    .map(|peer| Peer { private_data: Some(offer.private_data().into()), ..peer }))
            }
            _ => Ok(None),
        })
    }

    /// Starts to join. Nothing changes until the last step, and that takes no waiting.
    pub fn join(&self, group: IpAddr, membership: Membership) -> Result<Procedure<'_, Peer>> {
        require!(group.is_multicast(), "that is not a multicast address");
        let (events, id) = self.options.create_id(QpType::Ud, self.address)?;
        id.bind(self.address.with_port(0))?;
        id.join_multicast(SocketAddr::new(group, 0), membership)?;
        Ok(Procedure::new(events, &self.options, move |event| {
            let EventKind::MulticastJoin(_, parameters) = event else { return Ok(None) };
            let (peer, mut groups) = (self.peer(&parameters)?, lock(&self.groups));
            let joined = groups.iter().any(|joined| joined.address == group);
            require!(!joined, AddressInUse, "the endpoint is a member already");
            let route = parameters.address.global.filter(|_| membership == Membership::Full);
            let attached =
                route.map(|route| (route.destination, parameters.address.destination_lid));
            if let Some((gid, lid)) = attached {
                self.pipe.queue_pair.attach_multicast(gid, lid)?;
            }
            groups.push(Group { address: group, _id: id.clone(), attached });
            Ok(Some(peer))
        }))
    }

    pub fn leave(&self, group: IpAddr) -> Result<()> {
        check_birth(self.pipe.birth)?;
        let left = lock(&self.groups).extract_if(.., |joined| joined.address == group).next();
        let left = left.ok_or_else(|| Error::invalid(format!("the endpoint is not in {group}")))?;
        left.attached.map_or(Ok(()), |(gid, lid)| self.pipe.queue_pair.detach_multicast(gid, lid))
    }

    #[inline]
    pub fn try_receive(&self) -> Result<Option<Datagram<'_>>> {
        match self.pipe.try_receive()? {
            Some(Some(message)) => Ok(Some(Datagram { station: self, message })),
            Some(None) => Err(self.pipe.ending()),
            None => Ok(None),
        }
    }

    pub(super) fn sender(&self, message: &Message<'_>) -> Result<Peer> {
        check_birth(self.pipe.birth)?;
        let raw = *message.completion().ok_or_else(|| self.pipe.ending())?;
        let completion = Completion { raw, buffer: None };
        let (number, port) = &self.port;
        let mut address = completion.reply_address(message, *number, port)?;
        // Only a group's datagram can have come to another address than the endpoint's own.
        if let Some(route) = &mut address.global
            && route.destination.to_ip().is_ipv4() == self.own_gid.to_ip().is_ipv4()
            && let Some(own) = port.gids.iter().rfind(|entry| entry.gid == self.own_gid)
        {
            route.source_index = own.index;
        }
        let key = (address.global.map(|route| route.destination), address.destination_lid);
        let mut senders = lock(&self.senders);
        let handle = match senders.get(&key) {
            Some(handle) => handle.clone(),
            None => {
                if senders.len() >= MOST_SENDERS {
                    senders.clear();
                }
                let handle = self.pipe.domain().create_address_handle(&address)?;
                senders.entry(key).or_insert(handle).clone()
            }
        };
        let destination = Destination::new(handle, completion.source_qp_number(), self.qkey);
        Ok(Peer { destination, private_data: None })
    }

    fn peer(&self, parameters: &DatagramParameters) -> Result<Peer> {
        let handle = self.pipe.domain().create_address_handle(&parameters.address)?;
        let destination = Destination::new(handle, parameters.qp_number, parameters.qkey);
        Ok(Peer { destination, private_data: None })
    }
}
