//! The connection manager's objects.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ferroce::cm::{
    EventChannel, EventKind, IbAddress, Id, Membership, Offer, PathRecord, PeerOffer, PortSpace,
};
use ferroce::verbs::{
    Access, AsyncEventKind, CompletionQueue, CompletionStatus, Destination, Gid, Mtu, QpOptions,
    QpState, QpType, QueuePair, ROUTE_HEADER, SendRequest,
};
use ferroce::{Address, Backend, ErrorKind, Result, SharedMemory};

use super::{MOMENT, PATIENCE, fails, on_device};

const TIMEOUT: Duration = Duration::from_secs(5);

/// An id on a channel of its own.
pub struct End {
    pub channel: EventChannel,
    pub id: Id,
}

impl End {
    pub fn new(space: PortSpace) -> Result<Self> {
        let channel = EventChannel::new(&Backend::from_env()?)?;
        Ok(Self { id: channel.create_id(space)?, channel })
    }

    pub fn bound(ip: IpAddr, space: PortSpace) -> Result<Self> {
        let end = Self::new(space)?;
        end.id.bind(SocketAddr::new(ip, 0)).map(|()| end)
    }

    /// A listener, and a client that has its route to it.
    pub fn routed(ip: IpAddr) -> Result<(Self, Self)> {
        let (listener, client) = (Self::bound(ip, PortSpace::Tcp)?, Self::new(PortSpace::Tcp)?);
        listener.id.listen(1)?;
        client.id.resolve_address(None, listener.id.local_address()?, TIMEOUT)?;
        assert!(matches!(client.next()?, EventKind::AddressResolved));
        assert_eq!(client.id.paths()?, []);
        client.id.resolve_route(TIMEOUT)?;
        assert!(matches!(client.next()?, EventKind::RouteResolved));
        Ok((listener, client))
    }

    pub fn next(&self) -> Result<EventKind> {
        let event = self.channel.wait(PATIENCE)?;
        assert_eq!(event.id, self.id);
        event.into_result()
    }

    /// The next request, moved to a channel of its own.
    pub fn request(&self) -> Result<(Self, PeerOffer)> {
        let EventKind::ConnectRequest(id, offer) = self.next()? else { panic!("not a request") };
        let channel = EventChannel::new(id.backend())?;
        id.migrate(&channel)?;
        Ok((Self { channel, id }, offer))
    }

    fn queue_pair(&self) -> Result<(QueuePair, CompletionQueue)> {
        let context = self.id.device()?.open()?;
        let queue = context.create_completion_queue(32)?;
        let options = QpOptions::new(self.id.qp_type(), &queue).inline_bytes(16);
        Ok((context.create_domain()?.create_queue_pair(&options)?, queue))
    }
}

#[test]
fn a_queue_pair_of_the_callers_gets_the_callers_rights() {
    on_device(|ip| {
        let (listener, client) = End::routed(ip)?;
        let (ours, mut completions) = client.queue_pair()?;
        fails(
            listener.id.attach_queue_pair(&ours, Access::empty()),
            ErrorKind::InvalidInput,
            "route",
        );
        client.id.attach_queue_pair(&ours, Access::empty())?;
        fails(
            client.id.attach_queue_pair(&ours, Access::empty()),
            ErrorKind::InvalidInput,
            "already",
        );
        let state = ours.query()?;
        assert_eq!((state.state(), state.pkey_index()), (Some(QpState::Init), Some(0)));
        assert_eq!(state.port(), Some(client.id.device_port()?));
        client.id.connect(&Offer::new().initiator_depth(3).responder_resources(2))?;

        let (server, offer) = listener.request()?;
        let asked = offer.connection();
        assert_eq!(
            (asked.qp_number, asked.responder_resources, asked.initiator_depth),
            (ours.number(), 3, 2)
        );
        let (theirs, _queue) = server.queue_pair()?;
        server.id.attach_queue_pair(&theirs, Access::REMOTE_READ)?;
        server.id.accept(&Offer::new())?;
        assert!(matches!(client.next()?, EventKind::Established(_)));
        assert!(matches!(server.next()?, EventKind::Established(_)));
        assert_eq!(theirs.query()?.access(), Some(Access::REMOTE_READ));
        assert_eq!(theirs.query()?.destination_qp(), Some(ours.number()));

        let region = theirs.domain().register(&SharedMemory::new(8)?, Access::REMOTE_READ)?;
        ours.post_send(SendRequest::read(ours.domain().create_buffer(8)?, region.remote()))?;
        completions.wait(PATIENCE)?.result()?;

        server.id.disconnect()?;
        assert!(matches!(client.next()?, EventKind::Disconnected));
        client.id.disconnect()?;
        assert!(matches!(server.next()?, EventKind::Disconnected));
        assert_eq!(ours.state()?, QpState::Error);
        Ok(())
    });
}

#[test]
fn a_program_drives_its_own_queue_pairs() {
    on_device(|ip| {
        let drive = |end: &End, queue_pair: &QueuePair| {
            let states = [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend];
            states
                .iter()
                .try_for_each(|&state| queue_pair.modify(&end.id.queue_pair_attributes(state)?))
        };
        let (listener, client) = End::routed(ip)?;
        let (ours, _queue) = client.queue_pair()?;
        fails(client.id.connect(&Offer::new()), ErrorKind::InvalidInput, "queue pair");
        let ece = ferroce::cm::Ece { vendor_id: 0x12_3456, options: 7 };
        client.id.connect(&Offer::new().qp_number(ours.number()).ece(ece))?;

        let (server, offer) = listener.request()?;
        assert_eq!(offer.ece(), ece);
        let (theirs, mut arrivals) = server.queue_pair()?;
        drive(&server, &theirs)?;
        theirs.post_receive(0, theirs.domain().create_buffer(16)?)?;
        server.id.accept(&Offer::new().qp_number(theirs.number()).private_data(b"yes"))?;

        let EventKind::ConnectResponse(reply) = client.next()? else { panic!("not a response") };
        assert!(reply.private_data().starts_with(b"yes\0"));
        drive(&client, &ours)?;
        // The message overtakes the handshake's last one, and so stands in for it.
        ours.post_send(SendRequest::send(b"driven"))?;
        assert_eq!(&arrivals.wait(PATIENCE)?.into_buffer().unwrap()[..], b"driven");
        server.id.notify(AsyncEventKind::CommunicationEstablished)?;
        assert!(matches!(server.next()?, EventKind::Established(_)));
        client.id.establish()?;
        Ok(())
    });
}

#[test]
fn an_id_tells_its_addresses_device_and_path() {
    on_device(|ip| {
        let idle = End::new(PortSpace::Tcp)?;
        fails(idle.id.local_address(), ErrorKind::InvalidInput, "bind or resolve");
        fails(idle.id.context(), ErrorKind::NoDevice, "specific address");
        fails(idle.id.resolve_route(TIMEOUT), ErrorKind::InvalidInput, "");
        fails(idle.id.accept(&Offer::new()), ErrorKind::InvalidInput, "request");
        fails(idle.channel.wait(Some(MOMENT)), ErrorKind::TimedOut, "event");

        let (listener, client) = End::routed(ip)?;
        assert_eq!(client.id.peer_address()?, listener.id.local_address()?);
        assert_eq!(client.id.local_address()?.as_ip().map(|address| address.ip()), Some(ip));
        assert_eq!(client.id.context()?, listener.id.context()?);
        assert!(client.id.backend().devices()?.contains(&client.id.device()?));
        let (port, gid) = (client.id.context()?.port(client.id.device_port()?)?, Gid::from(ip));
        assert!(port.gids.iter().any(|entry| entry.gid == gid));
        assert_eq!(client.id.gids()?, (gid, gid));
        let [path] = client.id.paths()?[..] else { panic!("not one path") };
        assert_eq!(
            (path.source, path.destination, path.pkey, path.mtu),
            (gid, gid, 0xffff, port.active_mtu)
        );
        Ok(())
    });
}

#[test]
fn options_reach_the_port_table_and_the_path() {
    on_device(|ip| {
        let (one, other) = (End::new(PortSpace::Tcp)?, End::new(PortSpace::Tcp)?);
        one.id.set_reuse_address(true)?;
        one.id.bind(SocketAddr::new(ip, 0))?;
        fails(other.id.bind(one.id.local_address()?), ErrorKind::AddressInUse, "");
        other.id.set_reuse_address(true)?;
        other.id.bind(one.id.local_address()?)?;

        one.id.set_family_only(true)?;
        one.id.set_type_of_service(0x20)?;
        one.id.set_ack_timeout(12)?;
        one.id.resolve_address(None, SocketAddr::new(ip, 9), TIMEOUT)?;
        one.next()?;
        one.id.resolve_route(TIMEOUT)?;
        one.next()?;
        let path = one.id.paths()?[0];
        assert_eq!((path.traffic_class, path.packet_lifetime), (0x20, 11));
        Ok(())
    });
}

#[test]
fn a_path_of_the_callers_stands_in_for_route_resolution() {
    on_device(|ip| {
        let ((listener, routed), end) = (End::routed(ip)?, End::new(PortSpace::Tcp)?);
        let path = PathRecord { mtu: Mtu::Bytes512, flow_label: 0x1_2345, ..routed.id.paths()?[0] };
        end.id.resolve_address(None, listener.id.local_address()?, TIMEOUT)?;
        end.next()?;
        end.id.set_path(&path)?;
        assert!(matches!(end.next()?, EventKind::RouteResolved));
        assert_eq!(end.id.paths()?, [path]);
        Ok(())
    });
}

#[test]
fn a_native_address_gets_a_port() {
    on_device(|_| {
        let (end, service_id) = (End::new(PortSpace::Ib)?, 0x013f_0000);
        let any =
            IbAddress { pkey: 0xffff, service_id, service_mask: !0xffff, ..Default::default() };
        end.id.bind(any)?;
        let Address::Ib(bound) = end.id.local_address()? else { panic!("another family") };
        assert_eq!((bound.service_id & !0xffff, bound.service_mask), (service_id, !0));
        assert_ne!(Address::Ib(bound).port(), 0);
        Ok(())
    });
}

#[test]
fn unread_events_move_with_their_id_and_vanish_with_it() {
    on_device(|ip| {
        let (End { channel, id }, other) = (End::new(PortSpace::Tcp)?, End::new(PortSpace::Tcp)?);
        id.set_token(7);
        id.resolve_address(None, SocketAddr::new(ip, 9), TIMEOUT)?;
        id.migrate(&other.channel)?;
        assert!(channel.poll()?.is_none());
        drop(channel);
        assert_eq!(other.channel.wait(PATIENCE)?.id.token(), 7);
        id.resolve_route(TIMEOUT)?;
        drop(id);
        fails(other.channel.wait(Some(MOMENT)), ErrorKind::TimedOut, "");
        Ok(())
    });
}

#[test]
fn a_rejection_flushes_the_queue_pair() {
    on_device(|ip| {
        let (listener, client) = End::routed(ip)?;
        let (ours, mut completions) = client.queue_pair()?;
        client.id.attach_queue_pair(&ours, Access::empty())?;
        ours.post_receive(5, ours.domain().create_buffer(8)?)?;
        client.id.connect(&Offer::new())?;
        listener.request()?.0.id.reject(b"busy")?;
        let EventKind::Rejected(error) = client.channel.wait(PATIENCE)?.kind else { panic!() };
        assert!(error.rejection().unwrap().private_data().starts_with(b"busy\0"));
        let flushed = completions.wait(PATIENCE)?;
        assert_eq!((flushed.id(), flushed.status()), (5, CompletionStatus::Flushed));
        assert_eq!(flushed.into_buffer().map(|it| (it.len(), it.capacity())), Some((0, 8)));
        Ok(())
    });
}

#[test]
fn joining_attaches_the_ids_queue_pair() {
    on_device(|ip| {
        let (end, group) = (End::bound(ip, PortSpace::Udp)?, SocketAddr::from(([239, 3, 2, 1], 0)));
        let (context, domain) =
            end.id.context().and_then(|it| Ok((it.clone(), it.create_domain()?)))?;
        let (sends, mut arrivals) =
            (context.create_completion_queue(4)?, context.create_completion_queue(4)?);
        let options =
            QpOptions::new(QpType::Ud, &sends).receive_completions(&arrivals).inline_bytes(8);
        let queue_pair = end.id.create_queue_pair(&domain, &options)?;
        queue_pair.post_receive(0, domain.create_buffer(ROUTE_HEADER + 8)?)?;
        end.id.join_multicast(group, Membership::Full)?;
        let EventKind::MulticastJoin(joined, found) = end.next()? else { panic!("not a join") };
        assert_eq!((joined, found.qp_number, found.qkey), (group.into(), 0xff_ffff, 0x0123_4567));

        let all = Destination::new(
            domain.create_address_handle(&found.address)?,
            found.qp_number,
            found.qkey,
        );
        fails(
            queue_pair.post_send(SendRequest::send(b"hi")),
            ErrorKind::InvalidInput,
            "destination",
        );
        queue_pair.post_send(SendRequest::send(b"hi").to(&all))?;
        let arrival = arrivals.wait(PATIENCE)?;
        assert_eq!(arrival.source_qp_number(), queue_pair.number());
        assert_eq!(&arrival.buffer().unwrap()[ROUTE_HEADER..], b"hi");
        end.id.leave_multicast(group)?;
        fails(end.id.leave_multicast(group), ErrorKind::AddressUnavailable, "");
        Ok(())
    });
}
