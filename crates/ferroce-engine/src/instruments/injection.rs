//! Failures of devices, ports and queue pairs, in this process alone.

use std::sync::Arc;

use ferroce_types::{AsyncEventKind, Interface, QpState, Result, ensure, error};

use crate::{Engine, Platform, lock};

/// Something to break or to mend. Devices are given by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Injection<'a> {
    /// Takes a device away, as if it were unplugged.
    RemoveDevice(&'a str),
    /// Takes a device's port down. Nothing passes through it.
    PortDown(&'a str),
    /// Undoes either.
    Restore(&'a str),
    /// Puts the queue pair with this number in the error state.
    QueuePairError(u32),
}

#[derive(Default)]
pub(super) struct Outages {
    /// The interfaces as they really are.
    interfaces: Vec<Interface>,
    broken: Vec<Outage>,
}

struct Outage {
    device: String,
    interface: u32,
    removed: bool,
}

impl<P: Platform> Engine<P> {
    /// Breaks or mends something. It must not run beside [`set_interfaces`](Self::set_interfaces).
    pub fn inject(self: &Arc<Self>, injection: Injection<'_>) -> Result<()> {
        self.check_process()?;
        ensure!(self.allows_faults(), EPERM, "it was not started with --allow-faults");
        tracing::info!("injecting {injection:?}");
        let name = match injection {
            Injection::QueuePairError(number) => return self.inject_error(number),
            Injection::RemoveDevice(name)
            | Injection::PortDown(name)
            | Injection::Restore(name) => name,
        };
        let present = self.all_devices().into_iter().find(|device| device.name() == name);
        let mut outages = lock(&self.instruments.outages);
        let earlier = outages.broken.extract_if(.., |outage| outage.device == name).last();
        let interface = present.map(|it| it.index()).or(earlier.map(|it| it.interface));
        let interface = interface.ok_or_else(|| error!(ENODEV, "it has no device {name:?}"))?;
        if injection != Injection::Restore(name) {
            let removed = injection == Injection::RemoveDevice(name);
            outages.broken.push(Outage { device: name.to_owned(), interface, removed });
        }
        let interfaces = outages.interfaces.clone();
        drop(outages);
        self.set_interfaces(interfaces);
        Ok(())
    }

    fn inject_error(&self, number: u32) -> Result<()> {
        let qp = self.queue_pair(number);
        let qp = qp.ok_or_else(|| error!(ENOENT, "it has no queue pair {number:#x}"))?;
        if qp.state() != QpState::Error {
            qp.context().raise(AsyncEventKind::QpFatal, Some(qp.source()));
            qp.fail();
        }
        Ok(())
    }

    /// Notes the real interfaces, and makes them what the process is to see.
    pub(crate) fn apply_outages(&self, interfaces: &mut Vec<Interface>) {
        let mut outages = lock(&self.instruments.outages);
        outages.interfaces.clone_from(interfaces);
        interfaces.retain_mut(|interface| {
            let outage = outages.broken.iter().find(|it| it.interface == interface.index);
            interface.running &= outage.is_none();
            outage.is_none_or(|outage| !outage.removed)
        });
    }

    /// Whether an injected outage keeps packets from passing `interface`.
    pub(crate) fn is_cut_off(&self, interface: u32) -> bool {
        self.allows_faults()
            && lock(&self.instruments.outages).broken.iter().any(|it| it.interface == interface)
    }
}
