//! The settings that choose the devices, and between RoCE and an InfiniBand subnet.

use std::fs;
use std::path::Path;

use ferroce_engine::Offer;
use ferroce_subnet::Subnet;
use ferroce_types::{Error, Interface, Result, bail, ensure, error};

use crate::namespace::Namespace;
use crate::netlink::Network;

const LARGEST_FILE: u64 = 1 << 20;

/// The devices that `FERROCE_DEVICES` asks for.
pub fn offer_from_env() -> Offer {
    Offer::parse(&std::env::var_os("FERROCE_DEVICES").unwrap_or_default().to_string_lossy())
}

/// This host's interfaces, each with whether its device is offered. It starts no engine.
pub fn offered_interfaces() -> Result<Vec<(Interface, bool)>> {
    let interfaces = Network::open(&Namespace::current()?)?.interfaces()?;
    let chosen = offer_from_env().choose(&interfaces, &[]);
    let mark = |interface: Interface| {
        let offered = chosen.contains(&interface.index);
        (interface, offered)
    };
    Ok(interfaces.into_iter().map(mark).collect())
}

/// The subnet that `FERROCE_LINK` and `FERROCE_SUBNET` ask for, or `None` for RoCE.
pub fn subnet_from_env() -> Result<Option<Subnet>> {
    let setting = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let link = setting("FERROCE_LINK");
    match (link.as_ref().map(|link| link.to_string_lossy()).as_deref(), setting("FERROCE_SUBNET")) {
        (None | Some("roce"), None) => Ok(None),
        (Some("infiniband"), None) => Ok(Some(Subnet::default())),
        (None | Some("infiniband"), Some(path)) => read_subnet(path.as_ref()).map(Some),
        (Some("roce"), Some(_)) => {
            bail!(EINVAL, "a subnet file needs the link infiniband, not roce")
        }
        (Some(other), _) => bail!(EINVAL, "FERROCE_LINK is {other:?}, not roce or infiniband"),
    }
}

/// Reads a subnet file.
pub fn read_subnet(path: &Path) -> Result<Subnet> {
    let name = path.display();
    let unreadable = |error| Error::system(format_args!("cannot read subnet file {name}"), error);
    let facts = fs::metadata(path).map_err(unreadable)?;
    ensure!(facts.is_file(), EINVAL, "{name} must be a regular file, since each process reads it");
    ensure!(facts.len() <= LARGEST_FILE, EINVAL, "{name} is too large for a subnet file");
    let file = fs::read(path).map_err(unreadable)?;
    Subnet::parse(&file).map_err(|mistake| error!(EINVAL, "{name}, {mistake}"))
}
