//! The namespace's settings for ports.

use std::ops::RangeInclusive;

use ferroce_engine::PortPolicy;
use rustix::fs::{Mode, OFlags};

use crate::descriptor::Descriptor;

const DEFAULT_EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

/// The files of the settings. Once open, they show their own namespace to any thread.
#[derive(Debug)]
pub struct Settings {
    port_range: Option<Descriptor>,
    ipv6_only: Option<Descriptor>,
}

impl Settings {
    /// Those of the calling thread's namespace.
    pub fn open() -> Self {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let open = |path| Descriptor::open(|| rustix::fs::open(path, flags, Mode::empty())).ok();
        Self {
            port_range: open("/proc/sys/net/ipv4/ip_local_port_range"),
            ipv6_only: open("/proc/sys/net/ipv6/bindv6only"),
        }
    }

    /// Their present values, or Linux's defaults where a file is missing.
    pub fn port_policy(&self) -> PortPolicy {
        let range = self.port_range.as_ref().and_then(numbers).map(|[low, high]| low..=high);
        PortPolicy {
            ephemeral: range.unwrap_or(DEFAULT_EPHEMERAL),
            ipv6_only: self.ipv6_only.as_ref().and_then(numbers) == Some([1]),
        }
    }
}

/// Whether sockets of the calling thread's namespace that are in no VRF hear all of them.
pub fn hears_vrfs() -> bool {
    let is_set = |protocol| std::fs::read(format!("/proc/sys/net/ipv4/{protocol}_l3mdev_accept"));
    ["udp", "tcp"]
        .map(is_set)
        .iter()
        .all(|value| value.as_ref().is_ok_and(|it| it.starts_with(b"1")))
}

fn numbers<const N: usize>(file: &Descriptor) -> Option<[u16; N]> {
    let mut text = [0; 32];
    let length = rustix::io::pread(file, &mut text, 0).ok()?;
    let mut words = str::from_utf8(&text[..length]).ok()?.split_whitespace();
    let mut numbers = [0; N];
    for number in &mut numbers {
        *number = words.next()?.parse().ok()?;
    }
    Some(numbers)
}
