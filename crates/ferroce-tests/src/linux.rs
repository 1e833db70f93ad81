//! Real Linux with Soft-RoCE, in an emulated guest.

use std::process;
use std::sync::{MutexGuard, OnceLock};

use crate::janitor::Janitor;
use crate::{Host, repository, reserve_cores};

/// A turn at the guest that the tests of one binary share. It boots on first use and stops when
/// the binary ends, so leave its settings, and those of [`Self::host`], as they were found.
#[derive(Debug)]
pub struct Linux {
    /// The namespace at the other end of the guest's link, with MTU 4200.
    pub host: Host,
    /// The guest, whose `eth0` is the device `rxe0`. It sees this machine's files and shares `/tmp`.
    pub guest: Host,
    _turn: MutexGuard<'static, ()>,
}

impl Linux {
    /// Waits for the turn, which includes [`reserve_cores`].
    pub fn shared() -> Self {
        Self::with_processors(1)
    }

    /// As [`Self::shared`]; `count` matters only to the call that boots the guest.
    pub fn with_processors(count: u32) -> Self {
        static LAB: OnceLock<Janitor> = OnceLock::new();
        let turn = reserve_cores();
        let script = repository().join("scripts/linux-peer").display().to_string();
        let lab = format!("ferroce-tests-{}", process::id());
        LAB.get_or_init(|| {
            let (up, down) = (r#""$1" up "$2""#, r#""$1" down "$2""#);
            let settings = ["PEER_LIFETIME=5400", &format!("PEER_CPUS={count}")];
            Janitor::start(&settings, up, down, &[&script, &lab])
        });
        let (host, guest) = Host::in_lab(&script, &lab);
        Self { host, guest, _turn: turn }
    }
}
