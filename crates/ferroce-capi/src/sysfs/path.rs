//! Which paths are ours, however they are spelled.

use std::path::{Component, Path, PathBuf};

const DEVICES: [&str; 3] =
    ["/sys/class/infiniband", "/sys/class/infiniband_verbs", "/dev/infiniband"];
/// libpci ends a program on a machine that has no PCI bus, so such a machine gets an empty one.
pub const PCI_BUS: &str = "/sys/bus/pci";

/// Whether `path` may be one of ours. Every path that the program uses passes through here.
#[inline]
pub fn is_candidate(path: &[u8]) -> bool {
    path.starts_with(PCI_BUS.as_bytes())
        || path.split(|byte| *byte == b'/').any(|step| step.starts_with(b"infiniband"))
}

/// `path` with no `.`, `..` or doubled slash.
pub fn plain(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for step in path.components() {
        match step {
            Component::ParentDir => _ = plain.pop(),
            step => plain.push(step),
        }
    }
    plain
}

/// Whether a [`plain`] path lies in the folders that describe the devices.
pub fn is_of_devices(path: &Path) -> bool {
    let of_interface = |rest: &Path| {
        let rest: PathBuf = rest.iter().skip(1).collect();
        rest.starts_with("device/infiniband") || rest.starts_with("device/infiniband_verbs")
    };
    DEVICES.iter().any(|folder| path.starts_with(folder))
        || path.strip_prefix("/sys/class/net").is_ok_and(of_interface)
}
