//! Ephemeral ports, which a process takes from the host in blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use ferroce_types::cm::PortSpace;
use ferroce_types::{Instant, Result};

use crate::Environment;

/// How long the host is not asked again, by ids that can share a port, once it has no blocks.
const EXHAUSTED_FOR: Duration = Duration::from_secs(1);

#[derive(Debug)]
struct Block {
    ports: RangeInclusive<u16>,
    /// The leases that were drawn from it.
    leases: u32,
}

/// This process's blocks in one port space.
#[derive(Debug)]
pub(super) struct Pool {
    space: PortSpace,
    /// By first port.
    blocks: BTreeMap<u16, Block>,
    /// The blocks that may have an unused port.
    open: BTreeSet<u16>,
    exhausted_until: Instant,
}

impl Pool {
    pub(super) fn new(space: PortSpace) -> Self {
        Self { space, blocks: BTreeMap::new(), open: BTreeSet::new(), exhausted_until: Instant(0) }
    }

    /// Whether the host lately had no block to give, so that asking again is likely in vain.
    pub(super) fn is_exhausted(&self, now: Instant) -> bool {
        self.open.is_empty() && now < self.exhausted_until
    }

    /// Draws a port that is `unused` here and not claimed elsewhere, from a new block if need be.
    pub(super) fn draw(
        &mut self,
        environment: &mut dyn Environment,
        unused: impl Fn(u16) -> bool,
    ) -> Result<Option<u16>> {
        loop {
            while let Some(&first) = self.open.first() {
                let found = rotated(&self.blocks[&first].ports, environment.random())
                    .find(|&port| unused(port) && !environment.is_port_claimed(self.space, port));
                if let Some(port) = found {
                    return Ok(Some(self.count(port)));
                }
                self.open.remove(&first);
            }
            let Some(ports) = environment.claim_port_block(self.space)? else {
                self.exhausted_until = environment.now() + EXHAUSTED_FOR;
                return Ok(None);
            };
            self.open.insert(*ports.start());
            self.blocks.insert(*ports.start(), Block { ports, leases: 0 });
        }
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

    /// Notes that a lease has ended. A block with none left goes back, unless it is the only spare.
    pub(super) fn give_back(&mut self, environment: &mut dyn Environment, port: u16, drawn: bool) {
        let Some((first, block)) = self.block_of(port) else { return };
        block.leases -= u32::from(drawn);
        let idle = block.leases == 0;
        self.open.insert(first);
        if idle
            && self.open.len() > 1
            && let Some(block) = self.blocks.remove(&first)
        {
            self.open.remove(&first);
            self.exhausted_until = Instant(0);
            environment.release_port_block(self.space, block.ports);
        }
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
