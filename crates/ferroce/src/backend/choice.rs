//! The choice of a back end, where the program makes none.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::{Backend, BackendKind, Either, software};
use crate::cm::{EventChannel, PortSpace};
use crate::error::require;
use crate::verbs::{Context, PortState};
use crate::{Address, Error, Result};

const VARIABLE: &str = "FERROCE_BACKEND";

static HAS_USED_SOFTWARE: AtomicBool = AtomicBool::new(false);

impl Backend {
    /// The back end that `FERROCE_BACKEND` names.
    ///
    /// If that is unset or empty, it is the kernel where that has a device with an active port,
    /// and otherwise the software back end. Adapters that cannot be used draw a warning in the log.
    /// Under `ferroce run` the kernel never has one.
    pub fn from_env() -> Result<Self> {
        Self::named()?.or_else(Self::usable_kernel).map_or_else(Self::software, Ok)
    }

    /// The back end for an address of this host or of a peer.
    ///
    /// It is that of [`from_env`](Self::from_env), except that with the variable unset, the kernel
    /// gets only the addresses that it reaches through an active port. Loopback is not among them.
    pub fn for_address(address: impl Into<Address>) -> Result<Self> {
        let address = address.into().as_ip().filter(|address| !address.ip().is_unspecified());
        let Some(address) = address else { return Self::from_env() };
        if let Some(named) = Self::named()? {
            return Ok(named);
        }
        let is_loopback = address.ip().to_canonical().is_loopback();
        let kernel = if is_loopback { None } else { Self::usable_kernel() };
        let Some(kernel) = kernel else { return Self::software() };
        // With no route neither back end will do, and the usual one says why.
        match source_for(address).map_or(Ok(()), |source| kernel.serves(source)) {
            Ok(()) => Ok(kernel),
            Err(error) => {
                tracing::warn!(
                    "using the software back end, not an adapter, for {address}: {error}"
                );
                Self::software()
            }
        }
    }

    pub(crate) fn named() -> Result<Option<Self>> {
        let name = std::env::var_os(VARIABLE).filter(|name| !name.is_empty());
        let kind = name.map(|name| name.to_string_lossy().parse()).transpose();
        kind.map_err(|error: Error| error.during(VARIABLE))?.map(Self::new).transpose()
    }

    /// Whether the program has asked for the software back end, or will get it by default.
    pub(crate) fn is_software_in_use() -> Result<bool> {
        Ok(HAS_USED_SOFTWARE.load(Relaxed) || Self::from_env()?.kind() == BackendKind::Software)
    }

    pub(super) fn using(software: software::Backend) -> Self {
        HAS_USED_SOFTWARE.store(true, Relaxed);
        Self(Either::Software(software))
    }

    fn usable_kernel() -> Option<Self> {
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        let error = match Self::kernel().and_then(Self::with_active_port) {
            Ok(kernel) => return Some(kernel),
            Err(error) => error,
        };
        let names = std::fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
        // Under `ferroce run`, the software devices are listed there.
        let mut names = names.map(|entry| entry.file_name().to_string_lossy().into_owned());
        if let Some(name) = names.find(|name| !name.starts_with("fe_"))
            && !HAS_WARNED.swap(true, Relaxed)
        {
            tracing::warn!("using the software back end, since {name} cannot be used: {error}");
        }
        None
    }

    fn with_active_port(self) -> Result<Self> {
        let mut outcome = Ok(());
        for device in self.devices()? {
            outcome = Context::for_ids(&device).and_then(|context| {
                let active = (1..=context.attributes().ports).any(|it| is_active(&context, it));
                require!(active, NoDevice, "{} has no active port", device.name());
                Ok(())
            });
            if outcome.is_ok() {
                break;
            }
        }
        outcome.map(|()| self)
    }

    fn serves(&self, local: SocketAddr) -> Result<()> {
        let id = EventChannel::new(self)?.create_id(PortSpace::Tcp)?;
        id.bind(Address::Ip(local).with_port(0))?;
        let (context, port) = (id.context()?, id.device_port()?);
        let name = context.device().name();
        require!(is_active(&context, port), NoDevice, "port {port} of {name} is down");
        Ok(())
    }
}

fn is_active(context: &Context, port: u8) -> bool {
    context.port(port).is_ok_and(|port| port.state == PortState::Active)
}

/// The local address that the routing table gives for `address`. No packet is sent.
fn source_for(mut address: SocketAddr) -> std::io::Result<SocketAddr> {
    let any = if address.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0; 16]) };
    let socket = UdpSocket::bind((any, 0))?;
    address.set_port(ferroce_wire::packet::UDP_PORT);
    socket.connect(address)?;
    socket.local_addr()
}
