//! Checks where a queue pair's packets come from, and hands them to the transport.

use ferroce_transport::{Datagram, Payload};
use ferroce_types::{Gid, QpType};
use ferroce_wire::{Header, Operation, Service, grh, packet};

use super::QueuePair;
use super::session::{Session, Staged};
use crate::address::Reach;
use crate::blocks::block_of;
use crate::infiniband::describe_datagram;
use crate::{Arrival, DropCause, Flow, Identity, Inbox, Link, Origin, Parcel, Platform};

impl<P: Platform> QueuePair<P> {
    /// Handles the packets at the front of `inbox` that are for it, and answers them together.
    /// Returns the queue pair that the next is for.
    #[inline(always)]
    pub(crate) fn receive(
        &self,
        inbox: &mut impl Inbox<P::Memory>,
        staged: &mut Staged,
    ) -> Option<u32> {
        let mut session = self.session();
        session.surroundings.staged = Some(staged);
        let stranger = inbox.stranger();
        let next = loop {
            if stranger.is_some_and(|sender| self.refuse_impostor(&session, inbox, sender)) {
                break inbox.destination();
            }
            let Session { state, surroundings } = &mut session;
            let is_plain = state.tap.is_none()
                && state.destination.as_ref().is_some_and(|peer| peer.reach == Reach::ThisHost);
            let is_handled = is_plain
                && inbox.message().is_some_and(
                    #[inline(always)]
                    |(message, payload)| {
                        state.transport.handle_message(surroundings, &message, &payload)
                    },
                );
            if is_handled {
                inbox.acknowledge();
            } else {
                self.receive_packet(&mut session, inbox);
            }
            match inbox.destination() {
                Some(number) if number == self.number => {}
                other => break other,
            }
        };
        inbox.publish();
        // A request completes before the answer to it does.
        if session.state.link.as_ref().is_some_and(Link::is_unsettled) {
            session.settle_promptly();
        }
        session.transmit();
        session.complete_receives();
        next
    }

    /// Drops the next packet if another user's process has sent it in a name that is not that user's.
    #[inline(never)]
    fn refuse_impostor(
        &self,
        session: &Session<'_, P>,
        inbox: &mut impl Inbox<P::Memory>,
        sender: Identity,
    ) -> bool {
        let is_peer = |link: &P::Link| link.identity().is_some_and(|it| sender.speaks_for(it));
        if session.state.link.as_ref().is_some_and(is_peer) {
            return false;
        }
        let Some(arrival) = inbox.peek() else { return true };
        if self.qp_type == QpType::Ud && arrival.origin == Origin::Local {
            // Nobody has the number of a sender that has just ended.
            let owner = self.engine.block_link(block_of(arrival.header.source_qp));
            if owner.ok().flatten().as_ref().is_none_or(is_peer) {
                return false;
            }
        }
        let bounce = arrival.bounce_target();
        drop(arrival);
        self.engine.drops().count(DropCause::WrongAddress);
        bounce.into_iter().for_each(|source_qp| inbox.bounce(source_qp));
        inbox.advance();
        true
    }

    #[inline(never)]
    fn receive_packet(&self, session: &mut Session<'_, P>, inbox: &mut impl Inbox<P::Memory>) {
        // It may fail the queue pair.
        session.settle_thoroughly();
        let tapped = session.state.tap.is_some().then(|| inbox.is_recorded());
        inbox.merge();
        let Some(arrival) = inbox.peek() else { return };
        let admitted = tapped.map_or(Ok(()), |recorded| session.inspect(&arrival, recorded));
        let outcome = admitted.and_then(|()| self.deliver(session, &arrival, None));
        let bounce = outcome.err().and_then(|cause| {
            self.engine.drops().count(cause);
            arrival.bounce_target()
        });
        let (Header { operation, psn, .. }, length) = (*arrival.header, arrival.payload.length());
        drop(arrival);
        if let Some(source_qp) = bounce {
            inbox.bounce(source_qp);
        }
        let is_plain = outcome.is_ok() && tapped.is_none() && inbox.can_acknowledge();
        if is_plain && session.state.transport.take_acknowledgement(psn, length) {
            inbox.acknowledge();
        } else {
            inbox.advance();
        }
        if session.state.transport.has_gap() {
            session.dismiss_invitation();
        }
        // A READ takes its data before a later request can change it, if the link has room.
        if operation == Operation::ReadRequest {
            session.transmit();
        }
    }

    /// Handles a multicast datagram.
    pub(crate) fn receive_parcel(&self, parcel: &Parcel<'_>, group: Gid) {
        let Parcel { header, flow, payload, origin } = *parcel;
        let arrival = Arrival { header, flow: Some(flow), burst_mtu: None, origin, payload };
        if let Err(cause) = self.deliver(&mut self.session(), &arrival, Some(group)) {
            self.engine.drops().count(cause);
        }
    }

    #[inline]
    fn deliver(
        &self,
        session: &mut Session<'_, P>,
        arrival: &Arrival<'_, impl Payload<P::Memory>>,
        group: Option<Gid>,
    ) -> Result<(), DropCause> {
        let Session { state, surroundings, .. } = session;
        let Arrival { header, burst_mtu, origin, .. } = *arrival;
        let from_wire = matches!(origin, Origin::Wire | Origin::RelayedWire);
        if self.qp_type == QpType::Ud {
            let flow = arrival.flow.filter(|_| header.service == Service::Ud);
            let flow = flow.ok_or(DropCause::WrongService)?;
            let for_device = flow.destination.is_multicast()
                || self.context.device().has_address(flow.destination);
            if from_wire && !for_device {
                return Err(DropCause::WrongAddress);
            }
            let length = arrival.payload.length() as usize;
            let datagram = if let Some(subnet) = self.engine.subnet() {
                describe_datagram(
                    subnet,
                    self.context.device(),
                    flow,
                    group,
                    packet::length(header, length),
                )
            } else {
                let route_header = grh::route_header(
                    flow.source,
                    flow.destination,
                    flow.traffic_class,
                    flow.flow_label,
                    flow.hop_limit,
                    header,
                    length,
                );
                // UCX reads the route header according to this, and drops the datagram otherwise.
                let service_level = if flow.source.is_ipv4() { 2 } else { 1 };
                Datagram { route_header: Some(route_header), source_lid: 0, service_level }
            };
            let transport = &mut state.transport;
            return Ok(transport.handle_datagram(
                surroundings,
                header,
                &datagram,
                &arrival.payload,
            )?);
        }

        let peer = state.destination.as_ref().ok_or(DropCause::WrongState)?;
        let from_peer = match arrival.flow {
            Some(flow) => {
                from_wire
                    && peer.reach == Reach::OtherHost
                    && (flow.source, flow.destination) == (peer.flow.destination, peer.flow.source)
            }
            // Numbers are unique on a host, so there they tell as much as addresses.
            None => {
                peer.reach == Reach::ThisHost
                    && header.source_qp == state.transport.destination_qp()
            }
        };
        if !from_peer && !arrival.flow.is_some_and(|flow| from_wire && session.follow_peer(flow)) {
            return Err(DropCause::WrongAddress);
        }
        let Session { state, surroundings, .. } = session;
        state.transport.handle_packet(surroundings, header, burst_mtu, &arrival.payload)?;
        if arrival.flow.is_some_and(|flow| flow.traffic_class & Flow::ECN == Flow::ECN) {
            state.transport.handle_mark(surroundings, header);
        }
        Ok(())
    }
}
