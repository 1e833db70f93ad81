//! The choice between the software device and the kernel's devices.

mod choice;
pub(crate) mod kernel;
mod link;
pub(crate) mod seam;
pub(crate) mod software;

use std::fmt;
use std::str::FromStr;

pub use link::Link;
pub(crate) use seam::{Addresses, Data, Either, Raw, Report, Work, on};

use crate::verbs::Device;
use crate::{Error, ErrorKind, Result};

/// What carries RDMA for the program: ferroce's software device, or the kernel's devices.
///
/// Endpoints that are given none use [`Backend::for_address`]. Objects of different back ends do not mix,
/// but one program may use both. A clone is another handle to the same back end.
#[derive(Clone)]
pub struct Backend(pub(crate) Raw!(Backend));

/// The names of the back ends. They parse from, and print as, `software` and `kernel`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BackendKind {
    /// A device in this process for each network interface. It needs no hardware or privilege.
    Software,
    /// The kernel's connection manager and the system's libibverbs, for real adapters.
    Kernel,
}

impl Backend {
    /// The software back end of the calling thread's network namespace.
    pub fn software() -> Result<Self> {
        crate::log::start();
        let backend = software::Backend::new()
            .map_err(|error| Error::from(error).during("cannot start the software back end"))?;
        Ok(Self::using(backend))
    }

    /// The kernel back end. Fails with [`ErrorKind::NoDevice`] if that has no device.
    pub fn kernel() -> Result<Self> {
        crate::log::start();
        let backend = kernel::Backend::new().map_err(|error| {
            let error = Error::from(error).during("the kernel back end has no device");
            error.advise("or choose the software back end").with_kind(ErrorKind::NoDevice)
        })?;
        Ok(Self(Either::Kernel(backend)))
    }

    /// The back end of that name.
    pub fn new(kind: BackendKind) -> Result<Self> {
        match kind {
            BackendKind::Software => Self::software(),
            BackendKind::Kernel => Self::kernel(),
        }
    }

    /// Which one this is.
    pub fn kind(&self) -> BackendKind {
        self.0.kind()
    }

    /// The devices that it has now.
    pub fn devices(&self) -> Result<Vec<Device>> {
        on!(&self.0, |backend, wrap| {
            Ok(backend.devices()?.into_iter().map(|raw| Device::new(self, wrap(raw))).collect())
        })
    }
}

impl<S, K> Either<S, K> {
    pub(crate) fn kind(&self) -> BackendKind {
        match self {
            Self::Software(_) => BackendKind::Software,
            Self::Kernel(_) => BackendKind::Kernel,
        }
    }
}

impl fmt::Debug for Backend {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Backend").field(&self.kind()).finish()
    }
}

impl fmt::Display for BackendKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Software => "software",
            Self::Kernel => "kernel",
        })
    }
}

impl FromStr for BackendKind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "software" => Ok(Self::Software),
            "kernel" => Ok(Self::Kernel),
            _ => {
                let message = format!("there is no back end {name:?}: choose software or kernel");
                Err(Error::new(ErrorKind::UnknownBackend, message))
            }
        }
    }
}
