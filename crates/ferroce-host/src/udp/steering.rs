//! Makes the kernel hand each packet for the standard port to the process that it is for.
//!
//! The sockets that share a port form a list, and a [`program`] picks a place in it. The kernel
//! does not say which place a socket has, and moves the last one into the gap when one closes. So a
//! process sends a beacon to each place over loopback, sees which comes back, publishes that place
//! in the directory, and rebuilds the program from all that is published.
//!
//! The first process has place 0, where all that is not published goes, and never moves. The others
//! use the port only for peers that cannot reach their own ports. A packet that goes astray is
//! relayed by the engine, and its owner then starts again here.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferroce_engine::Flow;
use ferroce_types::{Error, Result};

use super::control::{Address, Control};
use super::program::{self, Beacon};
use super::sender::Sender;
use super::sockets::{Family, Inlet};
use super::system::Outgoing;
use super::{random, system};
use crate::descriptor::Descriptor;
use crate::directory;
use crate::namespace::Namespace;

/// The pause between rounds. It doubles while they find nothing new.
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(640);
/// Beacons for places of processes that are coming or going.
const SPARE_BEACONS: u32 = 4;

/// One process's part in steering.
#[derive(Debug)]
pub struct Steering {
    namespace: Arc<Namespace>,
    sender: Arc<Sender>,
    /// Lets the others count this process.
    _membership: Option<Descriptor>,
    is_first: bool,
    seats: Vec<Seat>,
    last_round: Option<Instant>,
    pause: Duration,
}

/// One socket's place.
#[derive(Debug)]
struct Seat {
    inlet: Arc<Inlet>,
    family: Family,
    /// The token of the beacons that have not come back yet.
    awaited: Option<u64>,
    place: u32,
    /// The process's own ports, which stand for its blocks and listeners, each with its name.
    names: BTreeMap<u16, Option<Descriptor>>,
}

/// What is published about a port.
struct Listing {
    prefix: String,
    names: Vec<String>,
    members: u32,
}

impl Steering {
    pub fn announce(namespace: &Namespace, port: u16) -> Result<Option<Descriptor>> {
        directory::claim(namespace, &format!("steer/{port}/member/{:x}", random()))
    }

    /// Starts to steer, once the process has been announced and its sockets are bound.
    pub fn join(
        namespace: &Arc<Namespace>,
        sender: &Arc<Sender>,
        membership: Option<Descriptor>,
        inlets: &[Result<Arc<Inlet>>; 2],
    ) -> Self {
        let seat = |(family, inlet): (Family, &Result<Arc<Inlet>>)| {
            let inlet = Arc::clone(inlet.as_ref().ok()?);
            Some(Seat { inlet, family, awaited: None, place: 0, names: BTreeMap::new() })
        };
        let mut steering = Self {
            namespace: Arc::clone(namespace),
            sender: Arc::clone(sender),
            _membership: membership,
            is_first: false,
            seats: Family::ALL.into_iter().zip(inlets).filter_map(seat).collect(),
            last_round: None,
            pause: SHORTEST_PAUSE,
        };
        let joined = steering.list().and_then(|listing| {
            steering.is_first = listing.members == 1;
            // A newcomer is at the end.
            steering.start_round(&listing, listing.members.saturating_sub(SPARE_BEACONS))
        });
        if let Err(error) = joined {
            tracing::info!("packets may take a detour through another process: {error}");
        }
        steering
    }

    pub fn is_first(&self) -> bool {
        self.is_first
    }

    /// Asks for the packets that the own port `port` stands for.
    pub fn adopt(&mut self, port: u16) -> Result<()> {
        self.seats.iter_mut().for_each(|seat| _ = seat.names.entry(port).or_default());
        self.publish()
    }

    pub fn release(&mut self, port: u16) -> Result<()> {
        let names = self.seats.iter_mut().filter_map(|seat| seat.names.remove(&port).flatten());
        if names.count() == 0 { Ok(()) } else { self.publish() }
    }

    pub fn handle_misdelivery(&mut self) -> Result<()> {
        if self.is_round_due() { self.start_round(&self.list()?, 0) } else { Ok(()) }
    }

    /// Starts again if so many have left that this process must have moved. The sibling that gets
    /// its packets meanwhile may be stopped, and relay none.
    pub fn check_place(&mut self) -> Result<()> {
        if self.seats.iter().all(|seat| seat.place == 0) || !self.is_round_due() {
            return Ok(());
        }
        let listing = self.list()?;
        let has_moved = self.seats.iter().any(|seat| seat.place >= listing.members);
        if has_moved { self.start_round(&listing, 0) } else { Ok(()) }
    }

    /// Beacons for places that do not exist may come back too, but after the true one.
    pub fn handle_beacon(&mut self, inlet: &Arc<Inlet>, beacon: Beacon) -> Result<()> {
        let awaits = |seat: &&mut Seat| {
            seat.awaited == Some(beacon.token) && Arc::ptr_eq(&seat.inlet, inlet)
        };
        let Some(seat) = self.seats.iter_mut().find(awaits) else { return Ok(()) };
        seat.awaited = None;
        if seat.place != beacon.place {
            tracing::debug!(family = ?seat.family, "this process has place {} at the UDP port", beacon.place);
            seat.place = beacon.place;
            seat.names.values_mut().for_each(|name| *name = None);
            self.pause = SHORTEST_PAUSE;
        }
        self.publish()
    }

    fn is_round_due(&mut self) -> bool {
        let is_due = self.last_round.is_none_or(|last| last.elapsed() >= self.pause);
        if is_due {
            self.last_round = Some(Instant::now());
            self.pause = LONGEST_PAUSE.min(self.pause * 2);
        }
        is_due
    }

    /// Sends beacons to the places from `first` on.
    fn start_round(&mut self, listing: &Listing, first: u32) -> Result<()> {
        for seat in &mut self.seats {
            // Beacons need a program to steer them. Without one, a newcomer would get anybody's packets.
            listing.install(seat)?;
            if !self.is_first {
                let token = *seat.awaited.insert(random());
                let mut places = first..listing.members + SPARE_BEACONS;
                let sent =
                    places.try_for_each(|place| send(&self.sender, seat, Beacon { place, token }));
                // Loopback may lack one family's address.
                sent.unwrap_or_else(|error| tracing::info!("packets may take a detour: {error}"));
            }
        }
        Ok(())
    }

    fn publish(&mut self) -> Result<()> {
        let prefix = self.prefix();
        for Seat { family, place, names, .. } in self.seats.iter_mut().filter(|it| it.place != 0) {
            for (port, name) in names.iter_mut().filter(|(_, name)| name.is_none()) {
                let text = format!("{prefix}{}/{place}/{port}", family.choose(4, 6));
                *name = directory::claim(&self.namespace, &text)?;
            }
        }
        let listing = self.list()?;
        self.seats.iter().try_for_each(|seat| listing.install(seat))
    }

    fn prefix(&self) -> String {
        format!("steer/{}/", self.sender.standard_port)
    }

    fn list(&self) -> Result<Listing> {
        let prefix = self.prefix();
        let (names, member) =
            (directory::claimed_names(&self.namespace, &prefix)?, format!("{prefix}member/"));
        let members = names.iter().filter(|name| name.starts_with(&member)).count() as u32;
        Ok(Listing { prefix, names, members })
    }
}

impl Listing {
    fn install(&self, seat: &Seat) -> Result<()> {
        let prefix = format!("{}{}/", self.prefix, seat.family.choose(4, 6));
        let places = self.names.iter().filter_map(|name| {
            let (place, port) = name.strip_prefix(&prefix)?.split_once('/')?;
            Some((port.parse().ok()?, place.parse().ok()?))
        });
        system::steer_with(&seat.inlet.socket, &program::build(places))
            .map_err(|error| Error::system("attaching the steering program", error))
    }
}

fn send(sender: &Sender, seat: &Seat, beacon: Beacon) -> Result<()> {
    // With this source, a beacon cannot leave by the default route if loopback is down.
    let (source, destination) = (seat.family.loopback(), seat.family.loopback());
    let flow =
        Flow { source, destination, interface: 0, flow_label: 0, hop_limit: 1, traffic_class: 0 };
    let (address, control) =
        (Address::of_destination(&flow, seat.inlet.port), Control::of_flow(&flow));
    let (address, control, bytes) = (address.as_slice(), control.as_slice(), &beacon.emit());
    let (socket, datagram) = (sender.source(seat.family, 0)?, Outgoing { address, control, bytes });
    system::send(&socket.socket, std::iter::once(datagram))
        .map(drop)
        .map_err(|error| Error::system(format_args!("sending to {destination}"), error))
}
