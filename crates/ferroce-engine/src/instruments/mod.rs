//! Ways to watch an engine and to break it on purpose: capture, faults and checks.
//!
//! All are off by default. A queue pair that is made while capture or faults are on gets a tap.

mod checks;
mod delay_line;
mod faults;
mod injection;
mod status;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};

use ferroce_types::Mtu;
use ferroce_wire::Header;

use self::checks::Checking;
pub(crate) use self::checks::Polled;
pub(crate) use self::delay_line::DelayLine;
pub use self::faults::Faults;
use self::faults::Impairment;
pub(crate) use self::faults::{Dice, Fate};
pub use self::injection::Injection;
use self::injection::Outages;
pub use self::status::{ConnectionStatus, QueuePairStatus};
use crate::{Engine, Flow, Origin, Parcel, Platform};

/// Keeps a copy of the traffic.
pub trait Recorder: Send + Sync {
    /// Takes a burst that stands for packets of `mtu`, or else one packet.
    fn record(&self, flow: &Flow, header: &Header, mtu: Option<Mtu>, payload: &[u8]);
}

pub(crate) struct Instruments<P: Platform> {
    recorder: OnceLock<Box<dyn Recorder>>,
    checking: OnceLock<Checking<P>>,
    faults_allowed: AtomicBool,
    impairment: Mutex<Impairment<P>>,
    outages: Mutex<Outages>,
}

impl<P: Platform> Default for Instruments<P> {
    fn default() -> Self {
        Self {
            recorder: OnceLock::new(),
            checking: OnceLock::new(),
            faults_allowed: false.into(),
            impairment: Mutex::default(),
            outages: Mutex::default(),
        }
    }
}

impl<P: Platform> Engine<P> {
    /// Hands `recorder` all that is sent, and what arrives from anybody who does not record it.
    /// Only the first call counts.
    pub fn record_with(&self, recorder: Box<dyn Recorder>) {
        self.instruments.recorder.get_or_init(|| recorder);
    }

    /// Whether faults may be injected.
    #[inline]
    pub fn allows_faults(&self) -> bool {
        self.instruments.faults_allowed.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn recorder(&self) -> Option<&dyn Recorder> {
        self.instruments.recorder.get().map(Box::as_ref)
    }

    pub(crate) fn is_instrumented(&self) -> bool {
        self.recorder().is_some() || self.allows_faults()
    }

    #[inline]
    pub(crate) fn record(&self, parcel: &Parcel<'_>) {
        if let Some(recorder) = self.recorder() {
            recorder.record(parcel.flow, parcel.header, None, parcel.payload);
        }
    }

    /// Records a packet that is for no queue pair here, unless it is an echo of a local multicast.
    pub(crate) fn record_stray(&self, parcel: &Parcel<'_>) {
        let Flow { source, destination, .. } = *parcel.flow;
        if self.recorder().is_some()
            && !(parcel.origin == Origin::Wire
                && destination.is_multicast()
                && self.is_local(source))
        {
            self.record(parcel);
        }
    }
}
