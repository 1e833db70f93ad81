//! Capture, faults, checks and status on Linux: their settings, files and sockets.

pub mod capture;
pub mod check;
pub(crate) mod console;
pub mod counters;
pub mod failures;
pub mod remote;
pub mod report;
pub(crate) mod resources;
pub mod settings;

use std::sync::Arc;

use ferroce_engine::{Engine, Platform};
use ferroce_types::Result;

use self::capture::Capture;
pub(crate) use self::console::Console;
use self::settings::Settings;

/// What the environment asks for, made ready before an engine starts.
pub(crate) struct Prepared {
    settings: Settings,
    capture: Option<Capture>,
}

impl Prepared {
    pub(crate) fn from_env() -> Result<Self> {
        failures::plan_from_env();
        let settings = Settings::from_env()?;
        let capture = settings.capture.as_deref().map(Capture::open).transpose()?;
        Ok(Self { settings, capture })
    }

    /// What tells the capture file from others; 0 if there is none.
    pub(crate) fn capture_identity(&self) -> u64 {
        self.capture.as_ref().map_or(0, Capture::identity)
    }

    pub(crate) fn install(self, engine: &Arc<Engine<impl Platform<Memory = crate::Region>>>) {
        if let Some(capture) = self.capture {
            engine.record_with(Box::new(capture));
        }
        if let Some(faults) = self.settings.faults {
            engine.set_faults(faults);
        }
        if let Some(checks) = self.settings.checks {
            checks.install(engine);
        }
    }
}
