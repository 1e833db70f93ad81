//! Queue pair numbers, which are unique on a host because processes claim them in blocks.
//!
//! A block is the top 12 bits of a number, so any process can find the owner of any number.

use std::collections::VecDeque;
use std::sync::{Mutex, OnceLock, RwLock};

use ferroce_types::{Result, bail, ensure, limits};
use rustc_hash::FxHashMap;

use crate::{Engine, Link, Platform, lock, read, write};

const BLOCK_BITS: u32 = 12;
/// The first and last blocks hold the management and multicast numbers.
const USABLE_BLOCKS: u64 = (1 << 12) - 2;
/// A freed number waits behind this many others, so that stray packets find nobody.
const QUARANTINE: usize = 1024;

pub(crate) struct Blocks<P: Platform> {
    first: OnceLock<u16>,
    own: Mutex<Own<P>>,
    links: RwLock<FxHashMap<u16, P::Link>>,
}

struct Own<P: Platform> {
    claims: Vec<(u16, P::Claim)>,
    free: VecDeque<u32>,
    in_use: u32,
}

impl<P: Platform> Default for Blocks<P> {
    fn default() -> Self {
        let own = Own { claims: Vec::new(), free: VecDeque::new(), in_use: 0 };
        Self { first: OnceLock::new(), own: Mutex::new(own), links: RwLock::default() }
    }
}

impl<P: Platform> Blocks<P> {
    /// Forgets the blocks whose owners have ended, and returns them.
    pub(crate) fn take_dead(&self) -> Vec<u16> {
        write(&self.links).extract_if(|_, link| link.is_dead()).map(|(block, _)| block).collect()
    }
}

pub(crate) fn block_of(qp_number: u32) -> u16 {
    (qp_number >> BLOCK_BITS) as u16
}

/// A block's first number is no queue pair's. It is where other hosts ask if its owner lives.
pub(crate) fn process_qp_number(block: u16) -> u32 {
    u32::from(block) << BLOCK_BITS
}

fn name_of(block: u16) -> String {
    format!("block/{block}")
}

impl<P: Platform> Engine<P> {
    /// The block that identifies this process on its host.
    pub fn first_block(&self) -> Result<u16> {
        if let Some(block) = self.blocks.first.get() {
            return Ok(*block);
        }
        let mut own = lock(&self.blocks.own);
        match own.claims.first() {
            Some((block, _)) => Ok(*block),
            None => self.claim_block(&mut own),
        }
    }

    /// Whether this process has claimed `block`.
    pub fn owns_block(&self, block: u16) -> bool {
        self.blocks.first.get() == Some(&block)
            || lock(&self.blocks.own).claims.iter().any(|(own, _)| *own == block)
    }

    /// The link to the local process that has `block`, if any. It may be this one.
    pub fn block_link(&self, block: u16) -> Result<Option<P::Link>> {
        if let Some(link) = read(&self.blocks.links).get(&block) {
            return Ok(Some(link.clone()));
        }
        let Some(link) = self.platform().local_link(&name_of(block))? else { return Ok(None) };
        let mut links = write(&self.blocks.links);
        // A death that was handled before this point would leave the entry there for ever.
        Ok((!link.is_dead()).then(|| links.entry(block).or_insert(link).clone()))
    }

    pub(crate) fn allocate_qp_number(&self) -> Result<u32> {
        let mut own = lock(&self.blocks.own);
        let most = limits::QUEUE_PAIRS;
        ensure!(own.in_use < most, ENOMEM, "all {most} queue pairs of this process are in use");
        if own.free.len() <= QUARANTINE {
            self.claim_block(&mut own)?;
        }
        let Some(number) = own.free.pop_front() else { bail!(ENOMEM, "no QP number is free") };
        own.in_use += 1;
        Ok(number)
    }

    pub(crate) fn free_qp_number(&self, number: u32) {
        let mut own = lock(&self.blocks.own);
        own.in_use -= 1;
        own.free.push_back(number);
    }

    fn claim_block(&self, own: &mut Own<P>) -> Result<u16> {
        let start = self.platform().random() % USABLE_BLOCKS;
        for step in 0..USABLE_BLOCKS {
            let block = 1 + ((start + step) % USABLE_BLOCKS) as u16;
            if let Some(claim) = self.platform().claim(&name_of(block))? {
                let first = process_qp_number(block);
                own.free.extend(first + 1..first + (1 << BLOCK_BITS));
                own.claims.push((block, claim));
                self.blocks.first.get_or_init(|| block);
                self.platform().adopt_block(block);
                return Ok(block);
            }
        }
        bail!(ENOMEM, "other processes of this host have all {USABLE_BLOCKS} blocks of QP numbers")
    }
}
