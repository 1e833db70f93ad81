//! Protection domains.

use std::sync::Arc;

use ferroce_check::{Kind, Object};
use ferroce_types::{Result, limits};

use crate::lifetime::{Lifetime, Retained};
use crate::{Context, Engine, Platform};

const WHAT: &str = "protection domain";

/// A set of queue pairs and the memory that they may use.
pub struct ProtectionDomain<P: Platform> {
    context: Arc<Context<P>>,
    handle: u32,
    pub(crate) lifetime: Lifetime,
}

impl<P: Platform> Context<P> {
    /// Makes a protection domain.
    pub fn allocate_domain(self: &Arc<Self>) -> Result<Arc<ProtectionDomain<P>>> {
        self.check_usable()?;
        self.domains.take(limits::PROTECTION_DOMAINS, "protection domains")?.keep();
        let (context, handle) = (Arc::clone(self), self.engine().new_handle());
        let domain = self.list(ProtectionDomain { context, handle, lifetime: Lifetime::default() });
        self.engine().check(|it| it.add(Object::of(&*domain), Kind::Domain, [Object::of(&**self)]));
        Ok(domain)
    }
}

impl<P: Platform> ProtectionDomain<P> {
    /// The context that it is on.
    pub fn context(&self) -> &Arc<Context<P>> {
        &self.context
    }

    /// A number that no other object of the engine has.
    pub fn handle(&self) -> u32 {
        self.handle
    }

    /// Destroys it, unless something is still in it.
    pub fn destroy(&self) -> Result<()> {
        let engine = self.engine();
        if !engine.platform().is_inherited() && engine.ended(self, self.lifetime.end(WHAT))? {
            self.context.domains.release();
        }
        Ok(())
    }

    pub(crate) fn engine(&self) -> &Arc<Engine<P>> {
        self.context.engine()
    }

    /// Its context and itself, as the checker knows them.
    pub(crate) fn lineage(&self) -> [Object; 2] {
        [Object::of(&*self.context), Object::of(self)]
    }

    /// Counts a new object in it.
    pub(crate) fn retain(&self) -> Result<Retained<'_>> {
        self.context.check_usable()?;
        self.lifetime.retain(WHAT)
    }
}
