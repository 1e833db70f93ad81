//! Which of this process's ids hold which ports, and the claims that tell the host.

use std::net::SocketAddr;

use ferroce_types::cm::PortSpace;
use ferroce_types::{Result, bail};
use rustc_hash::{FxHashMap, FxHashSet};

use super::ephemeral::Pool;
use crate::{Binding, BindingMode, Environment};

/// One id's hold on a port.
#[derive(Debug)]
pub(super) struct Lease {
    pub(super) binding: Binding,
    /// Whether the port was drawn from a block.
    ephemeral: bool,
    /// Set if ids with other addresses or destinations may be given the same port.
    destination: Option<SocketAddr>,
}

impl Lease {
    /// Whether the host knows of it by itself, rather than by its block.
    fn is_claimed(&self) -> bool {
        !self.ephemeral || self.binding.mode == BindingMode::Listening
    }

    fn tuple(&self) -> Option<Tuple> {
        Some((self.binding.space, self.binding.address, self.destination?))
    }
}

/// A source and a destination in a port space.
type Tuple = (PortSpace, SocketAddr, SocketAddr);

/// The leases of one port.
#[derive(Debug, Default)]
struct Holders {
    /// Equal bindings are counted, so this is no longer than the host's list of addresses.
    bindings: Vec<(Binding, u32)>,
    /// Leases with no destination.
    undirected: u32,
}

#[derive(Debug, Default)]
pub(super) struct Ports {
    holders: FxHashMap<(PortSpace, u16), Holders>,
    tuples: FxHashSet<Tuple>,
    claims: FxHashMap<Binding, u32>,
    pools: FxHashMap<PortSpace, Pool>,
}

impl Ports {
    /// Takes the port that `binding` names.
    pub(super) fn lease(
        &mut self,
        environment: &mut dyn Environment,
        binding: Binding,
    ) -> Result<Lease> {
        self.check(&binding, None)?;
        let lease = Lease { binding, ephemeral: false, destination: None };
        self.add(environment, &lease)?;
        Ok(lease)
    }

    /// Takes an unused port, or when there is none, one that no id uses for `destination`.
    /// Ports are shared as in `cma_port_is_unique`.
    pub(super) fn lease_ephemeral(
        &mut self,
        environment: &mut dyn Environment,
        mut binding: Binding,
        destination: Option<SocketAddr>,
    ) -> Result<Lease> {
        let Self { holders, tuples, pools, .. } = self;
        let Binding { space, mut address, .. } = binding;
        let destination = destination.filter(|_| !address.ip().is_unspecified());
        let pool = pools.entry(space).or_insert_with(|| Pool::new(space));
        let unused = |port| !holders.contains_key(&(space, port));
        let mut shareable = |port| {
            address.set_port(port);
            holders.get(&(space, port)).is_some_and(|holders| holders.undirected == 0)
                && destination.is_some_and(|to| !tuples.contains(&(space, address, to)))
        };
        let share_first = destination.is_some() && pool.is_exhausted(environment.now());
        let mut port = share_first.then(|| pool.draw_used(environment, &mut shareable)).flatten();
        if port.is_none() {
            port = pool.draw(environment, unused)?;
        }
        if port.is_none() && destination.is_some() && !share_first {
            port = pool.draw_used(environment, shareable);
        }
        let Some(port) = port else { bail!(EADDRNOTAVAIL, "no ephemeral port is left") };
        binding.address.set_port(port);
        let lease = Lease { binding, ephemeral: true, destination };
        self.add(environment, &lease)?;
        Ok(lease)
    }

    /// Changes the mode or the families of a lease, or leaves it as it was.
    pub(super) fn amend(
        &mut self,
        environment: &mut dyn Environment,
        lease: &mut Lease,
        binding: Binding,
    ) -> Result<()> {
        if binding.mode == BindingMode::Listening {
            self.check(&binding, Some(&lease.binding))?;
        }
        let amended = Lease { binding, ephemeral: lease.ephemeral, destination: None };
        self.add(environment, &amended)?;
        self.remove(environment, &std::mem::replace(lease, amended));
        Ok(())
    }

    pub(super) fn release(&mut self, environment: &mut dyn Environment, lease: Lease) {
        self.remove(environment, &lease);
        let (space, port) = key(&lease.binding);
        if let Some(pool) = self.pools.get_mut(&space) {
            pool.give_back(environment, port, lease.ephemeral);
        }
    }

    /// Checks `binding` against this process's leases, less one that is `own`.
    fn check(&self, binding: &Binding, own: Option<&Binding>) -> Result<()> {
        let Some(holders) = self.holders.get(&key(binding)) else { return Ok(()) };
        let mut others =
            holders.bindings.iter().filter(|(other, count)| Some(other) != own || *count > 1);
        others.try_for_each(|(other, _)| binding.conflict(other))
    }

    fn add(&mut self, environment: &mut dyn Environment, lease: &Lease) -> Result<()> {
        let binding = lease.binding;
        if lease.is_claimed() {
            if !self.claims.contains_key(&binding) {
                environment.claim_port(&binding)?;
            }
            *self.claims.entry(binding).or_default() += 1;
        }
        let holders = self.holders.entry(key(&binding)).or_default();
        match holders.bindings.iter_mut().find(|(other, _)| *other == binding) {
            Some((_, count)) => *count += 1,
            None => {
                holders.bindings.reserve_exact(1);
                holders.bindings.push((binding, 1));
            }
        }
        match lease.tuple() {
            Some(tuple) => _ = self.tuples.insert(tuple),
            None => holders.undirected += 1,
        }
        Ok(())
    }

    fn remove(&mut self, environment: &mut dyn Environment, lease: &Lease) {
        let binding = lease.binding;
        let Some(holders) = self.holders.get_mut(&key(&binding)) else { return };
        match lease.tuple() {
            Some(tuple) => _ = self.tuples.remove(&tuple),
            None => holders.undirected -= 1,
        }
        holders.bindings.retain_mut(|(other, count)| {
            *count -= u32::from(*other == binding);
            *count > 0
        });
        if holders.bindings.is_empty() {
            self.holders.remove(&key(&binding));
            environment.vacate_port(binding.space, binding.address.port());
        }
        if lease.is_claimed()
            && let Some(count) = self.claims.get_mut(&binding)
        {
            *count -= 1;
            if *count == 0 {
                self.claims.remove(&binding);
                environment.release_port(&binding);
            }
        }
    }
}

fn key(binding: &Binding) -> (PortSpace, u16) {
    (binding.space, binding.address.port())
}
