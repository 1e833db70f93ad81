//! The files that describe the devices, in the kernel's formats.

use std::sync::Arc;

use ferroce_engine::Device;
use ferroce_host::instruments::counters;
use ferroce_types::{LinkLayer, limits};

use crate::verbs::{facts, names};

/// Paths from the root, each with what is there.
pub type Tree = Vec<(String, Entry)>;

#[derive(Hash)]
pub enum Entry {
    Folder,
    Link(String),
    /// A file of one line.
    Line(String),
}

/// A file of a port that shows one of its counters.
pub struct Counter {
    folder: &'static str,
    name: &'static str,
    /// Its place among the values.
    pub index: usize,
    /// How many make one.
    pub unit: u64,
}

fn all_counters() -> impl Iterator<Item = Counter> {
    let own = |(index, name)| Counter { folder: "hw_counters", name, index, unit: 1 };
    let in_words = |(index, name)| Counter { folder: "counters", name, index, unit: 4 };
    let standard = ["port_xmit_data", "port_rcv_data"].into_iter().enumerate().map(in_words);
    counters::NAMES.into_iter().enumerate().map(own).chain(standard)
}

/// The counter whose name ends `path`.
#[inline]
pub fn counter_at(path: &[u8]) -> Option<Counter> {
    let name = path.rsplit(|byte| *byte == b'/').next()?;
    all_counters().find(|counter| counter.name.as_bytes() == name)
}

pub fn empty_pci_bus() -> Tree {
    vec![("sys/bus/pci/devices".into(), Entry::Folder)]
}

pub fn devices(devices: &[Arc<Device>]) -> Tree {
    let mut tree = vec![
        ("sys/class/infiniband".into(), Entry::Folder),
        ("sys/class/infiniband_verbs/abi_version".into(), Entry::Line("6".into())),
        ("dev/infiniband".into(), Entry::Folder),
    ];
    for device in devices {
        add_device(&mut tree, device);
        add_port(&mut tree, device);
    }
    tree
}

fn add_device(tree: &mut Tree, device: &Device) {
    let (name, node) = (device.name(), facts::node_name(device));
    let interface = &device.interface().name;
    let folder = format!("sys/class/infiniband/{name}");
    let guid = in_groups(&device.guid().to_be_bytes());
    add_lines(
        tree,
        &folder,
        [
            ("board_id", "ferroce"),
            ("device/numa_node", "-1"),
            ("fw_ver", facts::VERSION),
            ("node_desc", "ferroce"),
            ("node_guid", &guid),
            ("node_type", "1: CA"),
            ("parent", interface),
            ("sys_image_guid", &guid),
        ],
    );
    let net = Entry::Link(format!("/sys/class/net/{interface}"));
    tree.push((format!("{folder}/device/net/{interface}"), net));
    tree.push((format!("{folder}/device/infiniband_verbs/{node}"), Entry::Folder));
    add_lines(tree, &format!("sys/class/infiniband_verbs/{node}"), [("ibdev", name)]);
    for (kind, own) in [("infiniband", name), ("infiniband_verbs", &node)] {
        let link = Entry::Link(format!("../../../../{kind}/{own}"));
        tree.push((format!("sys/class/net/{interface}/device/{kind}/{own}"), link));
    }
    tree.push((format!("{folder}/device/infiniband/{name}"), Entry::Folder));
    // Programs check for a character device that they may read and write.
    tree.push((format!("dev/infiniband/{node}"), Entry::Link("/dev/null".into())));
}

fn add_port(tree: &mut Tree, device: &Device) {
    let (port, interface) = (device.port(), device.interface());
    let (attributes, rate) = (facts::port(device), facts::rate(device));
    let folder = format!("sys/class/infiniband/{}/ports/{}", device.name(), limits::PORT);
    let ethernet = port.link_layer == LinkLayer::Ethernet;
    let state = names::kernel_port_state(port.state);
    add_lines(
        tree,
        &folder,
        [
            ("cap_mask", &format!("{:#010x}", attributes.port_cap_flags)),
            ("lid", &format!("{:#x}", attributes.lid)),
            ("lid_mask_count", "0"),
            ("link_layer", if ethernet { "Ethernet" } else { "InfiniBand" }),
            ("phys_state", if attributes.phys_state == 5 { "5: LinkUp" } else { "3: Disabled" }),
            ("rate", &format!("{} Gb/sec (4X {})", rate.gigabits, rate.name)),
            ("sm_lid", &format!("{:#x}", attributes.sm_lid)),
            ("sm_sl", "0"),
            ("state", &format!("{}: {state}", attributes.state)),
        ],
    );
    for Counter { folder: kind, name, .. } in all_counters() {
        tree.push((format!("{folder}/{kind}/{name}"), Entry::Line("0".into())));
    }
    let mut add = |kind: &str, index: usize, text: String| {
        tree.push((format!("{folder}/{kind}/{index}"), Entry::Line(text)));
    };
    for entry in &port.gids {
        let index = entry.index.into();
        add("gids", index, in_groups(&entry.gid.0));
        add(
            "gid_attrs/types",
            index,
            if ethernet && !entry.roce_v1 { "RoCE v2" } else { "IB/RoCE v1" }.into(),
        );
        if ethernet {
            add("gid_attrs/ndevs", index, interface.name.clone());
        }
    }
    for (index, pkey) in port.pkeys.iter().enumerate() {
        add("pkeys", index, format!("{pkey:#06x}"));
    }
}

fn add_lines<const N: usize>(tree: &mut Tree, folder: &str, lines: [(&str, &str); N]) {
    tree.extend(lines.map(|(name, text)| (format!("{folder}/{name}"), Entry::Line(text.into()))));
}

/// Hexadecimal, with a colon after every two bytes.
fn in_groups(bytes: &[u8]) -> String {
    let groups = bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    groups.collect::<Vec<_>>().join(":")
}
