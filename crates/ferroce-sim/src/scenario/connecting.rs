//! How ends come to be connected, and which events may follow which.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ferroce_engine::cm::{Event, Id};
use ferroce_engine::{Device, WindowKind};
use ferroce_types::cm::{Address, ConnectionParameters, EventKind, PortSpace};
use ferroce_types::{Access, Mtu, QpState, QpType, Result};

use super::Scenario;
use super::end::{End, Phase};
use crate::{Endpoint, Sim, Tuning};

/// The token of a listener. An end's is one more than its index.
const LISTENER: u64 = 0;

impl Scenario {
    pub(super) fn listen(&mut self, process: usize) {
        let backlog = self.random.pick(&[1, 16]);
        let program = self.program_mut(process);
        let id = Id::new(&program.process.engine, &program.channel, PortSpace::Tcp, QpType::Rc);
        let id = id.unwrap();
        id.bind(Address::Ip((Ipv6Addr::UNSPECIFIED, program.port).into())).unwrap();
        id.listen(backlog).unwrap();
        program.listener = Some(id);
    }

    /// Starts a connection through the connection manager.
    pub(super) fn connect(&mut self, process: usize) {
        let running: Vec<_> = self.programs.iter().flatten().collect();
        let (client, server) = (self.programs[process].as_ref(), self.random.pick(&running));
        let client = client.expect("the program is running");
        let is_local = client.process.host == server.process.host;
        let host = match is_local && self.random.chance(30) {
            true => Ipv4Addr::LOCALHOST.into(),
            false => server.process.address(self.random.chance(30)),
        };
        let address = SocketAddr::new(host, server.port);
        let id = Id::new(&client.process.engine, &client.channel, PortSpace::Tcp, QpType::Rc);
        let mut end = End::new(process, server.process.index, is_local, Phase::ResolvingAddress);
        // A request may still go to a listener whose death is not known yet.
        end.is_disturbed = server.listener.is_none() || self.simulation.now() < self.mourning_until;
        let id = Arc::clone(end.id.insert(id.unwrap()));
        let end = self.add_end(end);
        self.note("connections asked for", format_args!("end {end} of {process} to {address}"));
        let outcome = id.resolve_address(None, Address::Ip(address));
        self.advance(end, outcome, Phase::ResolvingAddress);
    }

    /// Connects two queue pairs by hand.
    pub(super) fn pair(&mut self, process: usize) {
        let Some(other) = self.pick_process() else { return };
        let processes = [process, other].map(|index| self.program(index).process.clone());
        let devices = processes.each_ref().map(|process| process.engine.devices().remove(0));
        if devices.iter().any(|device| device.interface().loopback) {
            return;
        }
        let tuning = Tuning {
            mtu: self.random.pick(&[Mtu::Bytes256, Mtu::Bytes1024, devices[0].port().active_mtu]),
            psn: match self.random.chance(50) {
                true => (1 << 24) - self.random.within(1..=200) as u32,
                false => self.random.below(1 << 24) as u32,
            },
            timeout: self.random.pick(&[15, 17]),
            rnr_retry: if self.random.chance(self.mischief) { 1 } else { 7 },
            depth: self.random.pick(&[1, 2, 16]),
            ..Tuning::default()
        };
        let qp_type =
            self.random.pick(&[QpType::Rc, QpType::Rc, QpType::Rc, QpType::Uc, QpType::Ud]);
        let (first, ipv6) = (self.ends.len(), self.random.chance(30));
        let is_local = processes[0].host == processes[1].host;
        for (side, device) in devices.iter().enumerate() {
            let [own, other] = [side, 1 - side].map(|side| processes[side].index);
            let end = self.add_end(End {
                qp_type,
                peer: Some(first + 1 - side),
                is_disturbed: tuning.rnr_retry != 7,
                ..End::new(own, other, is_local, Phase::Established)
            });
            self.equip(end, device);
        }
        for side in 0..2 {
            let peer_qp = self.endpoint(first + 1 - side).qp.number();
            let peer = processes[1 - side].address(ipv6);
            let endpoint = self.endpoint(first + side);
            endpoint.connect(peer, peer_qp, &tuning);
            self.ends[first + side].address =
                (qp_type == QpType::Ud).then(|| endpoint.address_handle(peer));
            self.post_first_receives(first + side);
        }
        let about = format_args!("{qp_type:?} ends from {first}, {process} to {other}, {tuning:?}");
        self.note("pairs connected by hand", about);
    }

    pub(super) fn handle_event(&mut self, process: usize, event: Event<Sim>) {
        use EventKind as Kind;
        use Phase::*;

        let Event { id, kind, status, private_data, unacknowledged, .. } = event;
        drop(unacknowledged);
        let sender = private_data.first_chunk().map(|bytes| u16::from_le_bytes(*bytes).into());
        if kind == Kind::ConnectRequest {
            return self.handle_request(process, id, sender.expect("a request has private data"));
        }
        assert_ne!(id.token(), LISTENER, "a listener on all devices got {kind:?}");
        let end = id.token() as usize - 1;
        let phase = self.ends[end].phase;
        self.note("events", format_args!("end {end} is {phase:?} and gets {kind:?}, {status}"));
        self.ends[end].phase = match (phase, kind) {
            (ResolvingAddress, Kind::AddressResolved) => {
                return self.advance(end, id.resolve_route(Duration::from_secs(2)), ResolvingRoute);
            }
            (ResolvingRoute, Kind::RouteResolved) => {
                let outcome = self.offer(end, &id, Id::connect);
                return self.advance(end, outcome, Connecting);
            }
            (Connecting, Kind::ConnectResponse) if self.ends[end].drives_queue_pair => {
                self.ends[end].peer = sender;
                let outcome = self.make_ready(end, &id).and_then(|()| id.establish());
                return self.advance(end, outcome, Established);
            }
            (Connecting, Kind::ConnectResponse) if self.ends[end].endpoint.is_none() => {
                return self.destroy(end);
            }
            (Connecting, Kind::Established) if !self.ends[end].drives_queue_pair => {
                self.ends[end].peer = sender;
                self.tally.count("connections made");
                Established
            }
            (Accepted, Kind::Established) => Established,
            (Disconnecting, Kind::Established) => Disconnecting,
            (Accepted | Established | Disconnecting, Kind::Disconnected) => {
                self.tally.count("disconnections");
                Disconnected
            }
            (Disconnected, Kind::TimewaitExit)
            | (ResolvingAddress, Kind::AddressError)
            | (ResolvingRoute, Kind::RouteError)
            | (Connecting, Kind::ConnectError)
            | (Connecting | Accepted, Kind::Unreachable)
            | (Connecting | Accepted | Established | Disconnecting, Kind::Rejected) => Over,
            (_, Kind::DeviceRemoval) if phase != Removed => Removed,
            _ => panic!("end {end} got {kind:?} while it was {phase:?}"),
        };
        if kind != Kind::Established {
            assert!(self.may_fail(end), "end {end} got {kind:?}, {status}, for no reason");
        } else if self.mischief > 0 && self.random.chance(15) {
            // While the peer may still be waiting for the RTU.
            self.disturb(end);
            self.advance(end, id.disconnect(), Disconnecting);
        }
        if status < 0 && !self.ends[end].was_cut_off {
            let peer = self.ends[end].peer.map(|peer| &self.ends[peer]);
            let peer = peer.filter(|peer| peer.id.is_some() && peer.peer == Some(end));
            // A peer that knows of a DREQ need not answer it, until its program disconnects too.
            let is_owed = peer.is_some_and(|peer| match kind {
                Kind::Disconnected => matches!(peer.phase, Accepted | Established),
                _ => peer.phase != Removed,
            });
            assert!(!is_owed, "end {end} timed out, though it could reach its peer");
        }
        if kind == Kind::Disconnected && self.random.chance(70) {
            let outcome = id.disconnect();
            self.advance(end, outcome, Disconnected);
        }
    }

    fn handle_request(&mut self, process: usize, id: Arc<Id<Sim>>, sender: usize) {
        let End { process: other, is_local, .. } = self.ends[sender];
        let repeated = self.ends.iter().any(|end| end.peer == Some(sender));
        assert!(!repeated || self.ends[sender].is_disturbed, "end {sender}'s request came twice");
        let end = End::new(process, other, is_local, Phase::Requested);
        let end = self.add_end(End { id: Some(id), peer: Some(sender), ..end });
        self.note("requests", format_args!("end {end} of {process}, from end {sender}"));
        if self.random.chance(90) {
            self.accept(end);
        }
    }

    pub(super) fn accept(&mut self, end: usize) {
        let id = self.ends[end].id.clone().expect("a request has an id");
        let outcome = self.offer(end, &id, Id::accept);
        self.advance(end, outcome, Phase::Accepted);
    }

    /// Makes the queue pair, and connects or accepts with it.
    fn offer(
        &mut self,
        end: usize,
        id: &Id<Sim>,
        call: impl Fn(&Id<Sim>, Option<ConnectionParameters>, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let device = id.location()?.device;
        self.equip(end, &device.ok_or(ferroce_types::error!(ENODEV, "the device is gone"))?);
        self.ends[end].drives_queue_pair = self.random.chance(25);
        let qp = Arc::clone(&self.endpoint(end).qp);
        if !self.ends[end].drives_queue_pair {
            id.bind_queue_pair(&qp)?;
        } else if self.ends[end].phase == Phase::Requested {
            self.make_ready(end, id)?;
        }
        self.post_first_receives(end);
        let parameters = ConnectionParameters {
            responder_resources: 2,
            initiator_depth: 2,
            retry_count: 7,
            rnr_retry_count: 7,
            qp_number: qp.number(),
            ..ConnectionParameters::default()
        };
        call(id, Some(parameters), &(end as u16).to_le_bytes())
    }

    fn make_ready(&self, end: usize, id: &Id<Sim>) -> Result<()> {
        let Some(endpoint) = &self.ends[end].endpoint else { return Ok(()) };
        [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend].into_iter().try_for_each(
            |state| {
                let (attributes, mask) = id.qp_attributes(state)?;
                endpoint.qp.modify(&attributes, mask)
            },
        )
    }

    /// Moves on after a call. If that failed, which needs a reason, the program may give up.
    pub(super) fn advance(&mut self, end: usize, outcome: Result<()>, phase: Phase) {
        match outcome {
            Ok(()) => self.ends[end].phase = phase,
            Err(error) => {
                self.note("calls refused", format_args!("end {end}: {error}"));
                assert!(self.may_fail(end), "a call on end {end} failed for no reason: {error}");
                self.destroy(end);
            }
        }
    }

    fn add_end(&mut self, mut end: End) -> usize {
        end.id.iter().for_each(|id| id.set_token(self.ends.len() as u64 + 1));
        end.was_cut_off = !end.is_local && self.is_stormy
            || self.outages.iter().any(|outage| outage.disturbs(&end));
        end.is_disturbed |= end.was_cut_off;
        self.ends.push(end);
        self.ends.len() - 1
    }

    fn equip(&mut self, end: usize, device: &Arc<Device>) {
        let context = self.program(self.ends[end].process).process.engine.open(device).unwrap();
        let end = &mut self.ends[end];
        let shares_receives = end.qp_type != QpType::Uc && self.random.chance(20);
        let endpoint = Endpoint::new(context, end.qp_type, shares_receives);
        endpoint.completions.arm(false).unwrap();
        end.counter =
            Some(endpoint.register(vec![0; 8], Access::LOCAL_WRITE | Access::REMOTE_ATOMIC));
        end.window = Some(endpoint.domain.allocate_window(WindowKind::Type1).unwrap());
        end.endpoint = Some(endpoint);
    }

    fn post_first_receives(&mut self, end: usize) {
        (0..self.random.pick(&[0, 2, 6])).for_each(|_| self.post_receive(end, false));
    }

    pub(super) fn endpoint(&self, end: usize) -> &Endpoint {
        self.ends[end].endpoint.as_ref().expect("the end has a queue pair")
    }
}
