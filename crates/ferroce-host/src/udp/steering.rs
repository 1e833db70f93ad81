//! Makes the kernel hand each packet to the process that it is for.
//!
//! The sockets that share a port form a list, and a [`program`] picks a place in it. The kernel
//! does not say which place a socket has, and moves the last one into the gap when one closes. So a
//! process sends a probe to each place over loopback, sees which comes back, publishes that place
//! for its blocks in the directory, and rebuilds the program from all that is published.
//!
//! None of this has to be right: the engine relays a misdelivered packet, and its owner then starts
//! again here. A process that is alone has place 0, where unpublished blocks go, and does nothing.

use std::time::{Duration, Instant};

use ferroce_engine::Flow;
use ferroce_types::{Error, Result};

use super::program::{self, Probe};
use super::sockets::Family;
use super::{Wire, random, system};
use crate::descriptor::Descriptor;
use crate::directory;

/// The pause between rounds. It doubles while they find nothing new.
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(640);
/// Probes for places of processes that have yet to announce themselves.
const SPARE_PROBES: u32 = 4;

/// One process's part in steering.
#[derive(Debug)]
pub struct Steering {
    /// What the names of this port start with.
    prefix: String,
    /// Lets the others count this process.
    _membership: Option<Descriptor>,
    blocks: Vec<u16>,
    seats: [Seat; 2],
    last_round: Option<Instant>,
    pause: Duration,
}

/// One socket's place.
#[derive(Debug, Default)]
struct Seat {
    /// The token of the probes that have not come back yet.
    awaited: Option<u64>,
    place: u32,
    names: Vec<Descriptor>,
}

impl Steering {
    pub fn join(namespace: &crate::namespace::Namespace, port: u16) -> Result<Self> {
        let prefix = format!("steer/{port}/");
        Ok(Self {
            _membership: directory::claim(namespace, &format!("{prefix}member/{:x}", random()))?,
            prefix,
            blocks: Vec::new(),
            seats: Default::default(),
            last_round: None,
            pause: SHORTEST_PAUSE,
        })
    }

    pub fn adopt_block(&mut self, wire: &Wire, block: u16) -> Result<()> {
        if self.blocks.contains(&block) {
            return Ok(());
        }
        self.blocks.push(block);
        self.start_round(wire)
    }

    pub fn handle_misdelivery(&mut self, wire: &Wire) -> Result<()> {
        if self.last_round.is_some_and(|last| last.elapsed() < self.pause) {
            return Ok(());
        }
        self.last_round = Some(Instant::now());
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
        self.start_round(wire)
    }

    /// Probes for places that do not exist may come back too, but after the true one.
    pub fn handle_probe(&mut self, wire: &Wire, family: Family, probe: Probe) -> Result<()> {
        let seat = &mut self.seats[family as usize];
        if seat.awaited.take_if(|token| *token == probe.token).is_none() {
            return Ok(());
        }
        if seat.place != probe.place {
            tracing::debug!(?family, "this process has place {} at the UDP port", probe.place);
            seat.place = probe.place;
            seat.names.clear();
            self.pause = SHORTEST_PAUSE;
        }
        for block in self.blocks.iter().skip(seat.names.len()).filter(|_| probe.place != 0) {
            let name = format!("{}{}/{}/{block}", self.prefix, family.choose(4, 6), probe.place);
            seat.names.extend(directory::claim(&wire.namespace, &name)?);
        }
        self.install(wire, family, &directory::claimed_names(&wire.namespace, &self.prefix)?)
    }

    fn start_round(&mut self, wire: &Wire) -> Result<()> {
        let names = directory::claimed_names(&wire.namespace, &self.prefix)?;
        if self.members(&names) <= 1 {
            self.seats = Default::default();
            return Ok(());
        }
        let families = Family::ALL.into_iter().filter(|&family| wire.socket(family).is_ok());
        families.map(|family| self.probe(wire, family, &names)).fold(Ok(()), Result::and)
    }

    fn probe(&mut self, wire: &Wire, family: Family, names: &[String]) -> Result<()> {
        // Probes need a program to steer them.
        self.install(wire, family, names)?;
        let token = random();
        self.seats[family as usize].awaited = Some(token);
        // With this source, a probe cannot leave by the default route if loopback is down.
        let (source, destination) = (family.loopback(), family.loopback());
        let flow = Flow {
            source,
            destination,
            interface: 0,
            flow_label: 0,
            hop_limit: 1,
            traffic_class: 0,
        };
        let link = wire.link(&flow, ferroce_wire::MANAGEMENT_QP)?;
        (0..self.members(names) + SPARE_PROBES)
            .try_for_each(|place| link.send_raw(&Probe { place, token }.emit()))
            .map_err(|error| Error::system(format_args!("sending to {destination}"), error))
    }

    fn install(&self, wire: &Wire, family: Family, names: &[String]) -> Result<()> {
        let prefix = format!("{}{}/", self.prefix, family.choose(4, 6));
        let places = names.iter().filter_map(|name| {
            let (place, block) = name.strip_prefix(&prefix)?.split_once('/')?;
            Some((block.parse().ok()?, place.parse().ok()?))
        });
        system::steer_with(wire.socket(family)?, &program::build(self.members(names), places))
            .map_err(|error| Error::system("attaching the steering program", error))
    }

    fn members(&self, names: &[String]) -> u32 {
        let prefix = format!("{}member/", self.prefix);
        names.iter().filter(|name| name.starts_with(&prefix)).count() as u32
    }
}
