//! Refuses what adapters refuse, and reports likely bugs of the program.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use ferroce_types::{AddressVector, Error, Result, error};

use crate::lifetime::Quota;
use crate::{Context, Device, Engine, Platform, lock};

/// A destroy that waits this long is not just waiting for another thread's turn.
const SUSPICIOUS_WAIT: Duration = Duration::from_secs(1);

impl<P: Platform> Context<P> {
    /// Says that one of its protection domains is the library's own, and so no leak.
    pub fn expect_lasting_domain(&self) {
        self.lasting_domains.add();
    }
}

impl<P: Platform> Engine<P> {
    /// Turns the strict checks on. Each finding goes to `reporter`. Only the first call counts.
    pub fn be_strict(&self, reporter: fn(fmt::Arguments<'_>)) {
        self.instruments.reporter.get_or_init(|| reporter);
    }

    pub(crate) fn is_strict(&self) -> bool {
        self.instruments.reporter.get().is_some()
    }

    pub(crate) fn report(&self, finding: fmt::Arguments<'_>) {
        if let Some(reporter) = self.instruments.reporter.get() {
            reporter(finding);
        }
    }

    /// How long a destroy may wait for an acknowledgement before that is a finding.
    pub(crate) fn patience(&self) -> Option<Duration> {
        self.is_strict().then_some(SUSPICIOUS_WAIT)
    }

    /// Refuses, if strict, the addresses that a RoCE adapter does.
    pub(crate) fn check_roce_address(&self, device: &Device, vector: &AddressVector) -> Result<()> {
        match vector.global {
            Some(route) => self.check_not_loopback(route.destination.to_ip()),
            None => self.refuse(|| {
                let (name, lid) = (device.name(), vector.destination_lid);
                error!(
                    EINVAL,
                    "an address on {name} has only LID {lid}, and RoCE needs a GID: set is_global"
                )
            }),
        }
    }

    pub(crate) fn check_not_loopback(&self, destination: IpAddr) -> Result<()> {
        if !destination.to_canonical().is_loopback() || self.subnet().is_some() {
            return Ok(());
        }
        self.refuse(|| {
            error!(ENODEV, "RoCE cannot reach loopback address {destination}: use an interface's")
        })
    }

    fn refuse(&self, error: impl FnOnce() -> Error) -> Result<()> {
        let Some(error) = self.is_strict().then(error) else { return Ok(()) };
        self.report(format_args!("refused: {error}"));
        Err(error)
    }

    /// Reports the objects that the ending process has not destroyed.
    pub(crate) fn report_leaks(&self) {
        if !self.is_strict() {
            return;
        }
        let contexts: Vec<_> = lock(&self.contexts).iter().filter_map(|it| it.upgrade()).collect();
        let total = |quota: fn(&Context<P>) -> &Quota| {
            contexts.iter().map(|context| quota(context).count() as usize).sum()
        };
        let domains: usize = total(|it| &it.domains);
        let counts = [
            (self.cm.count_ids(), "CM id"),
            (self.all_queue_pairs().len(), "queue pair"),
            (total(|it| &it.shared_queues), "shared receive queue"),
            (total(|it| &it.completion_queues), "completion queue"),
            (total(|it| &it.keys), "memory key"),
            (total(|it| &it.address_handles), "address handle"),
            (domains.saturating_sub(total(|it| &it.lasting_domains)), "protection domain"),
        ];
        let leaks: Vec<_> = (counts.into_iter().filter(|(count, _)| *count > 0))
            .map(|(count, what)| format!("{count} {what}{}", if count == 1 { "" } else { "s" }))
            .collect();
        if !leaks.is_empty() {
            self.report(format_args!("leak: never destroyed before exit: {}", leaks.join(", ")));
        }
    }
}
