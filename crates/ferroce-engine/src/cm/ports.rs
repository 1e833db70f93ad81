//! This process's claims on the host's ports.
//!
//! A process takes its name first and then reads the others', so of two that conflict at least one
//! sees the other. Nobody ever has to answer. An ephemeral port has only its block's name, so those
//! who want one occupy it too.

use std::cell::Cell;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use ferroce_cm::{Binding, BindingMode};
use ferroce_types::cm::PortSpace;
use ferroce_types::{Instant, Result, bail, ensure};
use rustc_hash::FxHashMap;

use super::names::{self, Announcement, Service};
use crate::Platform;

/// How often a claim is tried again after a tie with another process.
const ATTEMPTS: usize = 16;
/// Keeps a flood of hopeless requests from causing a survey each.
const SURVEY_LIFETIME: Duration = Duration::from_millis(10);
/// How long an answer from the system is used, so that a connection costs no system call.
const ANSWER_LIFETIME: Duration = Duration::from_millis(1);

pub struct Ports<P: Platform> {
    bindings: FxHashMap<Binding, (String, P::Claim)>,
    blocks: Vec<Block<P>>,
    surveys: FxHashMap<PortSpace, (Instant, Survey)>,
    ipv6_only: Cell<(Instant, bool)>,
}

struct Block<P: Platform> {
    space: PortSpace,
    ports: RangeInclusive<u16>,
    _claim: P::Claim,
    /// Its ports that other processes had bound by number before it was claimed.
    taken: Vec<u16>,
}

/// What the other processes hold in one port space.
#[derive(Default)]
struct Survey {
    bindings: Vec<Binding>,
    blocks: Vec<RangeInclusive<u16>>,
}

impl<P: Platform> Default for Ports<P> {
    fn default() -> Self {
        Self {
            bindings: FxHashMap::default(),
            blocks: Vec::new(),
            surveys: FxHashMap::default(),
            ipv6_only: Cell::default(),
        }
    }
}

impl<P: Platform> Ports<P> {
    pub fn claim(&mut self, platform: &P, binding: &Binding) -> Result<()> {
        let name = names::binding(binding, platform.random() as u32);
        for _ in 0..ATTEMPTS {
            let Some(claim) = platform.claim(&name)? else {
                binding.conflict(binding)?;
                bail!(EADDRINUSE, "another process has the name {name}");
            };
            let survey = self.survey(platform, binding.space, &name)?;
            if survey.admit(binding).is_ok() {
                let port = binding.address.port();
                if survey.blocks.iter().any(|ports| ports.contains(&port))
                    && !platform.occupy_port(binding.space, port)
                    && survey.bound_among(&(port..=port)).is_empty()
                {
                    platform.vacate_port(binding.space, port);
                    let cause = "another process has it as an ephemeral port";
                    ensure!(
                        !binding.address.ip().is_unspecified(),
                        EADDRNOTAVAIL,
                        "port {port}: {cause}"
                    );
                    bail!(EADDRINUSE, "port {port}: {cause}");
                }
                self.bindings.insert(*binding, (name, claim));
                return Ok(());
            }
            // In a tie both step back, and the later one then finds the way clear.
            drop(claim);
            self.survey(platform, binding.space, "")?.admit(binding)?;
        }
        bail!(EADDRINUSE, "other processes keep trying to bind {}", binding.address)
    }

    pub fn release(&mut self, binding: &Binding) {
        self.bindings.remove(binding);
    }

    pub fn claim_block(
        &mut self,
        platform: &P,
        space: PortSpace,
        size: u32,
    ) -> Result<Option<RangeInclusive<u16>>> {
        let own = self.blocks.iter().filter(|block| block.space == space);
        let own: Vec<_> = own.map(|block| block.ports.clone()).collect();
        let range = platform.port_policy().ephemeral;
        // The first attempt guesses, which nearly always saves a survey.
        let mut others = Survey::default();
        for _ in 0..ATTEMPTS {
            let used = own.iter().chain(&others.blocks).cloned().collect();
            let Some(ports) = free_block(&range, used, size, platform.random()) else { break };
            let name = names::block(space, &ports);
            let claim = platform.claim(&name)?;
            others = self.survey(platform, space, if claim.is_some() { &name } else { "" })?;
            if let Some(claim) = claim
                && !others.blocks.iter().any(|other| overlap(other, &ports))
            {
                let taken = others.bound_among(&ports);
                self.blocks.push(Block { space, ports: ports.clone(), _claim: claim, taken });
                return Ok(Some(ports));
            }
        }
        Ok(None)
    }

    pub fn release_block(&mut self, space: PortSpace, ports: &RangeInclusive<u16>) {
        self.blocks.retain(|block| block.space != space || block.ports != *ports);
    }

    /// Takes `port`, which is in one of this process's blocks, unless another process has bound it.
    pub fn occupy(&mut self, platform: &P, space: PortSpace, port: u16) -> bool {
        if self.blocks.iter().any(|block| block.space == space && block.taken.contains(&port))
            && !self.recent_survey(platform, space).bound_among(&(port..=port)).is_empty()
        {
            return false;
        }
        let is_alone = platform.occupy_port(space, port);
        if !is_alone {
            platform.vacate_port(space, port);
        }
        is_alone
    }

    /// Whether IPv6 bindings leave IPv4 alone unless told otherwise.
    pub fn ipv6_only(&self, platform: &P) -> bool {
        let now = platform.now();
        if self.ipv6_only.get().0 <= now {
            self.ipv6_only.set((now + ANSWER_LIFETIME, platform.port_policy().ipv6_only));
        }
        self.ipv6_only.get().1
    }

    /// Whether this process has a listener for `service`.
    pub fn serves(&self, service: Service) -> bool {
        service.listeners().iter().any(|listener| self.bindings.contains_key(listener))
    }

    /// Whether `port` is in a block that some process of the host gives out ephemeral ports from.
    pub fn is_ephemeral(&mut self, platform: &P, space: PortSpace, port: u16) -> bool {
        self.blocks.iter().any(|block| block.space == space && block.ports.contains(&port))
            || self.recent_survey(platform, space).blocks.iter().any(|ports| ports.contains(&port))
    }

    fn recent_survey(&mut self, platform: &P, space: PortSpace) -> &Survey {
        let now = platform.now();
        if self.surveys.get(&space).is_none_or(|(expiry, _)| *expiry <= now) {
            let survey = self.survey(platform, space, "").unwrap_or_default();
            self.surveys.insert(space, (now + SURVEY_LIFETIME, survey));
        }
        &self.surveys[&space].1
    }

    /// The addresses at which other processes listen on `port`.
    pub fn other_listeners(&mut self, platform: &P, space: PortSpace, port: u16) -> Vec<IpAddr> {
        let listens = |binding: &&Binding| {
            binding.mode == BindingMode::Listening && binding.address.port() == port
        };
        let listeners = self.recent_survey(platform, space).bindings.iter().filter(listens);
        listeners.map(|binding| binding.address.ip()).collect()
    }

    /// Reads every name in `space` but this process's, of which `pending` is not recorded yet.
    fn survey(&self, platform: &P, space: PortSpace, pending: &str) -> Result<Survey> {
        let mut survey = Survey::default();
        for name in platform.claimed_names(&names::prefix(space))? {
            match names::parse(space, &name).filter(|_| name != pending) {
                Some(Announcement::Binding(binding))
                    if self.bindings.get(&binding).is_none_or(|(own, _)| *own != name) =>
                {
                    survey.bindings.push(binding);
                }
                Some(Announcement::Block(ports))
                    if !self.blocks.iter().any(|own| own.space == space && own.ports == ports) =>
                {
                    survey.blocks.push(ports);
                }
                _ => {}
            }
        }
        Ok(survey)
    }
}

impl Survey {
    fn admit(&self, binding: &Binding) -> Result<()> {
        self.bindings.iter().try_for_each(|other| binding.conflict(other))
    }

    fn bound_among(&self, ports: &RangeInclusive<u16>) -> Vec<u16> {
        let bound = self.bindings.iter().map(|binding| binding.address.port());
        bound.filter(|port| ports.contains(port)).collect()
    }
}

fn overlap(one: &RangeInclusive<u16>, other: &RangeInclusive<u16>) -> bool {
    one.start() <= other.end() && other.start() <= one.end()
}

/// Picks `size` ports of `range` that are not `used`, or failing that the longest free run.
fn free_block(
    range: &RangeInclusive<u16>,
    mut used: Vec<RangeInclusive<u16>>,
    size: u32,
    random: u64,
) -> Option<RangeInclusive<u16>> {
    used.sort_by_key(|ports| *ports.start());
    let end = u32::from(*range.end()) + 1;
    let used = used.iter().map(|ports| (u32::from(*ports.start()), u32::from(*ports.end()) + 1));
    let (mut next, mut longest) = (u32::from(*range.start()).max(1), 0..0);
    for (first, after) in used.chain([(end, end)]) {
        let gap = next..first.min(end);
        if gap.len() > longest.len() {
            longest = gap;
        }
        next = next.max(after);
    }
    let length = longest.len() as u32;
    let size = size.min(length);
    let first = longest.start + size * (random as u32 % length.checked_div(size)?);
    Some(first as u16..=(first + size - 1) as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_fill_the_range_without_overlap() {
        let range = 65000..=65535;
        let mut used = vec![64000..=65009, 65100..=65100];
        let mut random = 1_u64;
        while let Some(block) = free_block(&range, used.clone(), 48, random >> 33) {
            assert!(range.contains(block.start()) && block.len() <= 48, "{block:?}");
            assert!(!used.iter().any(|other| overlap(other, &block)), "{block:?} in {used:?}");
            used.push(block);
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        }
        assert_eq!(used[2..].iter().map(|block| block.len()).sum::<usize>(), 536 - 11);
    }

    #[test]
    fn port_zero_is_never_handed_out() {
        assert_eq!(free_block(&(0..=3), Vec::new(), 16, 0), Some(1..=3));
        assert_eq!(free_block(&(0..=0), Vec::new(), 16, 0), None);
    }
}
