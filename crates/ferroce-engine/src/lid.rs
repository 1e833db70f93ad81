//! LIDs on Ethernet, for programs that address their peers by nothing else.
//!
//! They are those of the default InfiniBand subnet: the host part of the IPv4 address.

use std::sync::Arc;

use ferroce_subnet::Subnet;
use ferroce_types::{Gid, Interface, Result, ensure};

use crate::Device;

/// For a port with no IPv4 address, which only its own host can reach by LID.
const THIS_HOST: u16 = 0xbfff;

/// The LID of the port on `interface`, whose first GID this is.
pub(crate) fn of(interface: &Interface, gid: Option<Gid>) -> u16 {
    gid.and_then(|gid| Subnet::default().lid(interface, gid.to_ip())).unwrap_or(THIS_HOST)
}

/// The port that `lid` means to `device`, or `None` for one of this host's `devices`.
pub(crate) fn locate(device: &Device, devices: &[Arc<Device>], lid: u16) -> Result<Option<Gid>> {
    ensure!(lid != 0, EINVAL, "the address has neither a GID (is_global) nor a LID");
    let neighbour = Subnet::default().address_at(&device.interface(), lid);
    let neighbour = neighbour.filter(|_| lid != device.port().lid);
    ensure!(
        neighbour.is_some() || devices.iter().any(|device| device.port().lid == lid),
        EINVAL,
        "LID {lid:#x} is not in the IPv4 subnet of {}: address the peer by GID",
        device.name()
    );
    Ok(neighbour.map(Gid::from))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn device(address: &str) -> Arc<Device> {
        let addresses = vec![(address.parse().unwrap(), 24)];
        Arc::new(Device::new(
            Interface { addresses, ..Interface::default() },
            None,
            crate::Adapter::SOFTWARE,
        ))
    }

    #[test]
    fn a_lid_leads_to_this_host_or_its_subnet_and_nowhere_else() {
        let own = [device("10.0.1.5"), device("fd00::1")];
        let find = |lid| locate(&own[0], &own, lid).ok();
        let neighbour = device("10.0.1.9").port();
        assert_eq!(find(neighbour.lid), Some(neighbour.gid(0)));
        for device in &own {
            assert_eq!(find(device.port().lid), Some(None));
        }
        assert_eq!((find(0), find(256)), (None, None));
    }
}
