//! What the kernel does for the link between processes of one host: sockets, and pulls.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use ferroce_link::{Peer, Pull, Pulled, Socket, Ticket, Words};
use ferroce_transport::{Fault, Memory};

use crate::platform::Flag;
use crate::segment::{MAPPED_AT, Mapping};
use crate::world::{Event, Shared, World};
use crate::{Buffer, Sim, ambush, lock};

/// A pull copies this much at a time, and another thread may run in between.
const STEP: usize = 4096;

/// One side of a link. The other side's index differs in its lowest bit.
pub struct LinkEnd {
    pub process: usize,
    /// `None` once the process has let go of it.
    pub peer: Option<Arc<Peer<Sim>>>,
    pub mapping: Mapping,
    is_severed: bool,
    /// The memory that it has lent. The top half of an address is a place here, counted from 1.
    lent: Vec<Buffer>,
}

/// The socket of one side.
pub struct Connection {
    world: Weak<Mutex<World>>,
    end: usize,
    /// The users of the two sides, by the lowest bit of `end`.
    users: [u32; 2],
}

/// Another process's descriptor.
pub struct Bell {
    world: Weak<Mutex<World>>,
    end: usize,
    flag: Flag,
}

impl World {
    /// The link that `process` sends on to `other`, which it makes if there is none.
    pub fn link(&mut self, world: &Shared, process: usize, other: usize) -> Arc<Peer<Sim>> {
        let known = self.first_links.get(&(process, other));
        if let Some(peer) = known.and_then(|end| self.ends[*end].peer.clone()) {
            return peer;
        }
        let (first, mappings) = (self.ends.len(), Mapping::pair(self.ring_shape));
        let users = [process, other].map(|process| self.processes[process].user);
        let socket = |end| Connection { world: Arc::downgrade(world), end, users };
        let own = Arc::new(Peer::create(
            mappings[0].clone(),
            socket(first),
            self.random.bits(),
            0,
            false,
        ));
        let peers =
            [Arc::clone(&own), Arc::new(Peer::open(mappings[1].clone(), socket(first + 1), 0))];
        for ((process, peer), mapping) in [process, other].into_iter().zip(peers).zip(mappings) {
            let (peer, lent) = (Some(peer), Vec::new());
            self.ends.push(LinkEnd { process, peer, mapping, is_severed: false, lent });
        }
        // Two that call each other at once have two links.
        if self.random.chance(80) {
            self.first_links.entry((other, process)).or_insert(first + 1);
        }
        self.first_links.insert((process, other), first);
        own
    }

    /// Ends the link that `end` is a side of.
    pub fn sever(&mut self, end: usize) {
        for end in [end, end ^ 1] {
            if !std::mem::replace(&mut self.ends[end].is_severed, true) {
                self.wake(end, Event::HangUp(end));
            }
        }
    }

    /// Has the process at `end` handle an event in a moment.
    fn wake(&mut self, end: usize, event: Event) {
        let delay = self.random.up_to(self.ring_shape.latency);
        self.schedule(delay, self.ends[end].process, event);
    }

    fn is_alive(&self, end: usize) -> bool {
        !self.processes[self.ends[end].process].is_dead
    }
}

impl Connection {
    fn with<T: Default>(&self, work: impl FnOnce(&mut World) -> T) -> T {
        self.world.upgrade().map(|world| work(&mut lock(&world))).unwrap_or_default()
    }

    /// Sends a message to the other side, unless the link has ended.
    fn send(&self, event: Event) -> bool {
        self.with(|world| {
            let is_open = !world.ends[self.end].is_severed;
            is_open.then(|| world.wake(self.end ^ 1, event)).is_some()
        })
    }

    /// Fills `into` from an address of the other side.
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        self.with(|world| {
            let (other, is_alive) = (&world.ends[self.end ^ 1], world.is_alive(self.end ^ 1));
            if !is_alive || !world.may_pull {
                None
            } else if (address, into.len()) == (MAPPED_AT, 8) {
                into.copy_from_slice(&other.mapping.word(0).load(Relaxed).to_ne_bytes());
                Some(())
            } else {
                let memory = other.lent.get((address >> 32).checked_sub(1)? as usize)?;
                let offset = address & u64::from(u32::MAX);
                (offset + into.len() as u64 <= memory.length())
                    .then(|| memory.read(offset, into).ok())?
            }
        })
    }
}

impl Socket<Sim> for Connection {
    fn process(&self) -> i32 {
        self.with(|world| world.ends[self.end ^ 1].process as i32)
    }

    fn user(&self) -> u32 {
        self.users[!self.end & 1]
    }

    fn is_trusted(&self) -> bool {
        self.users[0] == self.users[1]
    }

    fn ring(&self) {
        self.send(Event::Doorbell(self.end ^ 1));
    }

    fn sever(&self) {
        self.with(|world| world.sever(self.end));
    }

    fn has_hung_up(&self) -> bool {
        self.with(|world| world.ends[self.end].is_severed)
    }

    fn pass(&self, ticket: Ticket, flag: &Flag) -> bool {
        let bell = Bell { world: self.world.clone(), end: self.end, flag: flag.clone() };
        self.send(Event::Bell(self.end ^ 1, ticket, bell))
    }

    fn lend(&self, memory: &Buffer, offset: u64, _: u32) -> Result<u64, Fault> {
        memory.read(offset, &mut [0])?;
        Ok(self.with(|world| {
            let lent = &mut world.ends[self.end].lent;
            lent.push(memory.clone());
            (lent.len() as u64) << 32 | offset
        }))
    }

    fn read_word(&self, address: u64) -> Option<u64> {
        let mut word = [0; 8];
        self.read(address, &mut word).map(|()| u64::from_ne_bytes(word))
    }

    fn pull(&self, mapping: &Mapping, pull: Pull<'_, Buffer>) -> Result<Pulled, Fault> {
        ambush::step();
        let word = |index: usize| mapping.word(pull.list + 8 * index).load(Relaxed);
        let ranges: Vec<_> = (0..pull.ranges).map(|it| (word(2 * it), word(2 * it + 1))).collect();
        let (body, whole) = (8..8 + pull.body as usize, 16 + pull.body as usize + pull.tail.len());
        let mut bytes = Vec::new();
        'ranges: for (mut address, mut left) in ranges {
            while left > 0 && bytes.len() < whole {
                ambush::step();
                let start = bytes.len();
                let length = (left as usize).min(STEP).min(whole - start);
                bytes.resize(start + length, 0);
                if self.read(address, &mut bytes[start..]).is_none() {
                    bytes.truncate(start);
                    break 'ranges;
                }
                let landed =
                    start.clamp(body.start, body.end)..bytes.len().clamp(body.start, body.end);
                if !landed.is_empty() {
                    pull.memory.write(pull.at + landed.start as u64 - 8, &bytes[landed])?;
                }
                (address, left) = (address.wrapping_add(length as u64), left - length as u64);
            }
        }
        let word = |start| bytes.get(start..)?.first_chunk().copied().map(u64::from_ne_bytes);
        if let Some(done) = word(whole - 8) {
            pull.tail.copy_from_slice(&bytes[body.end..whole - 8]);
            mapping.word(pull.done).store(done, Relaxed);
            self.with(|world| world.counts.pulls += 1);
        }
        ambush::step();
        Ok(Pulled { proof: word(0).unwrap_or(0), is_whole: bytes.len() == whole })
    }
}

impl Bell {
    /// Gives the token, in a moment: the ringer may lose its core after it has claimed.
    pub(crate) fn ring(&self) {
        let Some(world) = self.world.upgrade() else { return };
        let mut world = lock(&world);
        if world.is_alive(self.end ^ 1) && !world.loses_tokens {
            world.counts.direct_wake_ups += 1;
            world.wake(self.end, Event::Token(self.flag.clone()));
        }
    }
}
