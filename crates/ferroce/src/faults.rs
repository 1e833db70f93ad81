//! Failures on purpose, to test a program's error paths on the software back end.
//!
//! ```no_run
//! use ferroce::faults::{Faults, Injector};
//!
//! let injector = Injector::new()?;
//! injector.set(&Faults::new().drop_rate(0.01).seed(7))?;
//! injector.fail_call("ibv_create_cq", 2, 12)?;
//! // Connect, and then:
//! injector.take_port_down("fe_eth0")?;
//! # Ok::<(), ferroce::Error>(())
//! ```
//!
//! An [`Injector`]'s faults hit the whole process, so a test that uses one needs a process of its
//! own. [`Connection::set_faults`](crate::Connection::set_faults) and
//! [`abort`](crate::Connection::abort) hit one connection, so such tests can run in parallel.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferroce_engine::{Engine, Injection};
use ferroce_host::Host;
use ferroce_host::instruments::failures::Failure;

use crate::error::require;
use crate::{Backend, Error, Result};

/// What happens to the packets that a process or a connection sends. Rates are from 0 to 1.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Faults(ferroce_engine::Faults);

impl Faults {
    /// No faults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Loses this share of the packets.
    pub fn drop_rate(mut self, rate: f64) -> Self {
        self.0.drop = rate;
        self
    }

    /// Lets this share be overtaken, by sending it a millisecond late.
    pub fn reorder_rate(mut self, rate: f64) -> Self {
        self.0.reorder = rate;
        self
    }

    /// Sends this share twice.
    pub fn duplicate_rate(mut self, rate: f64) -> Self {
        self.0.duplicate = rate;
        self
    }

    /// Sends every packet this much later.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.0.delay = delay;
        self
    }

    /// Decides which packets are hit. It is 0 unless set.
    pub fn seed(mut self, seed: u64) -> Self {
        self.0.seed = seed;
        self
    }

    pub(crate) fn checked(&self) -> Result<ferroce_engine::Faults> {
        for rate in [self.0.drop, self.0.reorder, self.0.duplicate] {
            require!((0.0..=1.0).contains(&rate), "a rate of {rate} is not from 0 to 1");
        }
        Ok(self.0)
    }
}

/// Breaks the software back end of one network namespace, in this process only.
///
/// Make it first: the packets of queue pairs that exist already are not impaired. What it breaks
/// stays broken when it is dropped.
#[derive(Clone)]
pub struct Injector(Arc<Engine<Host>>);

impl Injector {
    /// Allows faults in the calling thread's network namespace, as `--allow-faults` does.
    ///
    /// Fails with [`Unsupported`](crate::ErrorKind::Unsupported) where they would have no effect:
    /// if the default back end is the kernel, and the program has not asked for the software one.
    pub fn new() -> Result<Self> {
        require!(
            Backend::is_software_in_use()?,
            Unsupported,
            "faults have no effect on the kernel back end: set FERROCE_BACKEND=software, or call \
             Backend::software first and use that"
        );
        let engine = ferroce_host::engine()?;
        if !engine.allows_faults() {
            engine.set_faults(Faults::new().0);
        }
        Ok(Self(engine))
    }

    /// Replaces the packets' faults, on open connections too. Fails if a rate is out of range.
    pub fn set(&self, faults: &Faults) -> Result<()> {
        self.0.check_process()?;
        self.0.set_faults(faults.checked()?);
        Ok(())
    }

    /// Fails the `nth` call from now (1 is the next) of what a C function does, with `errno`.
    /// Calls are counted in every network namespace.
    ///
    /// The functions are `ibv_alloc_pd`, `ibv_reg_mr`, `ibv_create_comp_channel`, `ibv_create_cq`,
    /// `ibv_create_qp`, `ibv_create_srq`, `ibv_create_ah`, `ibv_modify_qp`, `rdma_create_id`,
    /// `rdma_bind_addr`, `rdma_listen`, `rdma_resolve_addr`, `rdma_resolve_route`, `rdma_connect`
    /// and `rdma_accept`. Any other is refused.
    pub fn fail_call(&self, function: &str, nth: u64, errno: i32) -> Result<()> {
        const FUNCTIONS: &str = "ibv_alloc_pd ibv_reg_mr ibv_create_comp_channel ibv_create_cq \
            ibv_create_qp ibv_create_srq ibv_create_ah ibv_modify_qp rdma_create_id \
            rdma_bind_addr rdma_listen rdma_resolve_addr rdma_resolve_route rdma_connect \
            rdma_accept";
        if !FUNCTIONS.split(' ').any(|known| known == function) {
            return Err(Error::invalid(format!("{function:?} is not one of {FUNCTIONS}")));
        }
        Failure::new(function, nth, errno).map(Failure::plan).map_err(Error::invalid)
    }

    /// Takes away the device of that name, as if it were unplugged.
    pub fn remove_device(&self, device: &str) -> Result<()> {
        self.inject(Injection::RemoveDevice(device))
    }

    /// Takes a device's port down, so that no packet passes.
    pub fn take_port_down(&self, device: &str) -> Result<()> {
        self.inject(Injection::PortDown(device))
    }

    /// Brings a device back, or its port up again.
    pub fn restore(&self, device: &str) -> Result<()> {
        self.inject(Injection::Restore(device))
    }

    /// Puts the queue pair with that number in the error state, with a fatal event.
    pub fn fail_queue_pair(&self, number: u32) -> Result<()> {
        self.inject(Injection::QueuePairError(number))
    }

    fn inject(&self, injection: Injection<'_>) -> Result<()> {
        Ok(self.0.platform().inject(injection)?)
    }
}

impl fmt::Debug for Injector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Injector").finish_non_exhaustive()
    }
}
