//! Ephemeral ports, which a process takes from the host in blocks.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use ferroce_types::cm::PortSpace;
use ferroce_types::{Instant, Result};

use crate::Environment;

/// How long the host is not asked again, by ids that can share a port, once it has no blocks.
const EXHAUSTED_FOR: Duration = Duration::from_secs(1);

/// The first block is small, so that many processes fit.
const SMALLEST_BLOCK: u32 = 16;
/// Blocks grow to this size in a process that keeps drawing, and a smaller one is not walked twice.
const USUAL_BLOCK: u32 = 128;
/// They grow to this size with the ports in use, so that many connections take few descriptors.
const LARGEST_BLOCK: u32 = 1024;

#[derive(Debug)]
struct Block {
    ports: RangeInclusive<u16>,
    /// The leases that were drawn from it.
    leases: u32,
}

/// This process's blocks in one port space. It walks through one block and then takes another, so
/// a port that was just given up is seldom drawn again.
#[derive(Debug)]
pub(super) struct Pool {
    space: PortSpace,
    /// By first port.
    blocks: BTreeMap<u16, Block>,
    /// The first port of the block that is being walked, and what is left of it.
    walk: Option<(u16, RangeInclusive<u16>)>,
    next_size: u32,
    exhausted_until: Instant,
}

impl Pool {
    pub(super) fn new(space: PortSpace) -> Self {
        Self {
            space,
            blocks: BTreeMap::new(),
            walk: None,
            next_size: SMALLEST_BLOCK,
            exhausted_until: Instant(0),
        }
    }

    /// Whether the host lately had no block to give, so that asking again is likely in vain.
    pub(super) fn is_exhausted(&self, now: Instant) -> bool {
        now < self.exhausted_until
    }

    /// Draws a port that is `unused` here and not claimed elsewhere, from a new block if need be.
    pub(super) fn draw(
        &mut self,
        environment: &mut dyn Environment,
        unused: impl Fn(u16) -> bool,
    ) -> Result<Option<u16>> {
        if let Some(port) = self.walk_on(environment, &unused) {
            return Ok(Some(port));
        }
        // A few lasting leases must not make it hold ever more blocks.
        let is_roomy =
            |block: &Block| block.ports.len() >= USUAL_BLOCK.max(2 * block.leases) as usize;
        let mut roomy = self.list(|block| block.leases > 0 && is_roomy(block));
        loop {
            let ports = match roomy.pop() {
                Some(ports) => ports,
                None => match self.claim(environment)? {
                    Some(ports) => ports,
                    None => break,
                },
            };
            if let Some(port) = self.walk_through(environment, ports, &unused) {
                return Ok(Some(port));
            }
        }
        let all = self.list(|_| true);
        let port = all.into_iter().find_map(|ports| self.walk_through(environment, ports, &unused));
        if port.is_none() {
            self.exhausted_until = environment.now() + EXHAUSTED_FOR;
        }
        self.release_idle(environment);
        Ok(port)
    }

    fn claim(&mut self, environment: &mut dyn Environment) -> Result<Option<RangeInclusive<u16>>> {
        let in_use: u32 = self.blocks.values().map(|block| block.leases).sum();
        let ports = environment
            .claim_port_block(self.space, in_use.clamp(self.next_size, LARGEST_BLOCK))?;
        self.next_size = USUAL_BLOCK.min(2 * self.next_size);
        Ok(ports.inspect(|ports| {
            _ = self.blocks.insert(*ports.start(), Block { ports: ports.clone(), leases: 0 })
        }))
    }

    fn list(&self, wanted: impl Fn(&Block) -> bool) -> Vec<RangeInclusive<u16>> {
        self.blocks
            .values()
            .filter(|block| wanted(block))
            .map(|block| block.ports.clone())
            .collect()
    }

    fn walk_through(
        &mut self,
        environment: &mut dyn Environment,
        ports: RangeInclusive<u16>,
        unused: &impl Fn(u16) -> bool,
    ) -> Option<u16> {
        self.walk = Some((*ports.start(), ports));
        self.walk_on(environment, unused).inspect(|_| self.release_idle(environment))
    }

    fn walk_on(
        &mut self,
        environment: &mut dyn Environment,
        unused: &impl Fn(u16) -> bool,
    ) -> Option<u16> {
        let (_, rest) = self.walk.as_mut()?;
        let port = rest.find(|&port| unused(port) && environment.occupy_port(self.space, port))?;
        Some(self.count(port))
    }

    /// Draws a port that is in use, and `suits` all the same.
    pub(super) fn draw_used(
        &mut self,
        environment: &mut dyn Environment,
        mut suits: impl FnMut(u16) -> bool,
    ) -> Option<u16> {
        const GUESSES: usize = 64;
        let all = *self.blocks.first_key_value()?.0..=*self.blocks.last_key_value()?.1.ports.end();
        // Guesses keep the used ports from clustering, which would make the search long.
        let start = environment.random();
        let guesses = (0..GUESSES).filter_map(|_| rotated(&all, environment.random()).next());
        let port = guesses
            .chain(rotated(&all, start))
            .find(|&port| suits(port) && self.block_of(port).is_some())?;
        Some(self.count(port))
    }

    /// Notes that a lease has ended.
    pub(super) fn give_back(&mut self, environment: &mut dyn Environment, port: u16, drawn: bool) {
        let Some((_, block)) = self.block_of(port) else { return };
        block.leases -= u32::from(drawn);
        if block.leases == 0 {
            self.exhausted_until = Instant(0);
            self.release_idle(environment);
        }
    }

    /// Gives back the blocks that have no lease, but for the one that is being walked.
    fn release_idle(&mut self, environment: &mut dyn Environment) {
        let walked = self.walk.as_ref().map(|(first, _)| *first);
        let idle =
            self.blocks.extract_if(.., |first, block| block.leases == 0 && Some(*first) != walked);
        idle.for_each(|(_, block)| environment.release_port_block(self.space, block.ports));
    }

    fn count(&mut self, port: u16) -> u16 {
        if let Some((_, block)) = self.block_of(port) {
            block.leases += 1;
        }
        port
    }

    fn block_of(&mut self, port: u16) -> Option<(u16, &mut Block)> {
        let (&first, block) = self.blocks.range_mut(..=port).next_back()?;
        block.ports.contains(&port).then_some((first, block))
    }
}

/// Every port of a range, from a random one round to the one before it.
fn rotated(ports: &RangeInclusive<u16>, random: u64) -> impl Iterator<Item = u16> + use<> {
    let (first, last) = (*ports.start(), *ports.end());
    let start = first + (random % ports.len().max(1) as u64) as u16;
    (start..=last).chain(first..start)
}
