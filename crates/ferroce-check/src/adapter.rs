//! The limits and habits of real adapters. `docs/check.md` gives the source of each figure.

use std::net::{IpAddr, Ipv6Addr};

use ferroce_types::{Gid, GidEntry, Mtu, limits};

/// How a RoCE port lists its addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidLayout {
    /// As the software device does, with the best address first.
    BestFirst,
    /// The link-local address and then the others, as RoCE v2.
    Single,
    /// The same, each as RoCE v1 and then as RoCE v2.
    Paired,
}

/// What a device allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Adapter {
    /// Bytes of inline data in one request.
    pub inline_bytes: u32,
    /// `max_sge`.
    pub sges: u32,
    /// `max_qp_wr`.
    pub work_requests: u32,
    /// `max_cqe`.
    pub completions: u32,
    /// The lesser of `max_qp_rd_atom` and `max_qp_init_rd_atom`.
    pub read_depth: u8,
    /// The largest active MTU.
    pub mtu: Mtu,
    /// Its GID table.
    pub gids: GidLayout,
    /// Whether it pins memory, needs a GID on RoCE, and has no loopback address.
    pub is_real: bool,
}

const CONNECTX: Adapter = Adapter {
    inline_bytes: 988,
    sges: 30,
    read_depth: 16,
    gids: GidLayout::Paired,
    is_real: true,
    ..Adapter::SOFTWARE
};
const E810: Adapter = Adapter {
    inline_bytes: 101,
    sges: 6,
    work_requests: 8127,
    completions: 1_048_574,
    read_depth: 8,
    gids: GidLayout::Single,
    ..CONNECTX
};
const NETXTREME: Adapter =
    Adapter { inline_bytes: 96, sges: 6, completions: 0xf_ffff, read_depth: 126, ..CONNECTX };
const SOFT_ROCE: Adapter = Adapter {
    inline_bytes: 512,
    completions: 32_767,
    gids: GidLayout::Single,
    is_real: true,
    ..Adapter::SOFTWARE
};

/// The adapters that have names.
pub const PROFILES: [(&str, Adapter); 6] = [
    ("common", Adapter::COMMON),
    ("connectx", CONNECTX),
    ("e810", E810),
    ("netxtreme", NETXTREME),
    ("soft-roce", SOFT_ROCE),
    ("ferroce", Adapter::SOFTWARE),
];

impl Adapter {
    /// The software device as it is without checks.
    pub const SOFTWARE: Self = Self {
        inline_bytes: limits::INLINE_BYTES,
        sges: limits::SGES,
        work_requests: limits::WORK_REQUESTS,
        completions: limits::COMPLETIONS,
        read_depth: limits::READ_DEPTH,
        mtu: Mtu::Bytes4096,
        gids: GidLayout::BestFirst,
        is_real: false,
    };

    /// What NVIDIA's, Intel's and Broadcom's adapters all allow.
    pub const COMMON: Self =
        Self { inline_bytes: NETXTREME.inline_bytes, gids: GidLayout::Paired, ..E810 };

    /// The profile with this name.
    pub fn named(name: &str) -> Option<Self> {
        PROFILES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, it)| *it)
    }

    /// Reads the first device in the output of `ibv_devinfo -v`, and gives its name too.
    pub fn from_devinfo(text: &str) -> Result<(String, Self), String> {
        let device = text.split("hca_id:").nth(1).ok_or("no line starts with hca_id:")?;
        let field = |name: &str| {
            let values =
                device.split(['\r', '\n']).filter_map(|line| line.trim().strip_prefix(name));
            values.filter_map(|rest| rest.strip_prefix(':')?.split_whitespace().next()).next()
        };
        let limit = |name: &str, most: u32| -> Result<u32, String> {
            let value = field(name).ok_or(format!("{name} is missing, as it is without -v"))?;
            let number: u64 = value.parse().map_err(|_| format!("{name} is {value:?}"))?;
            Ok(number.min(most.into()) as u32)
        };
        // No query tells the inline size, so it is the maker's.
        let maker = match field("vendor_id") {
            Some("0x02c9" | "0x15b3") => CONNECTX,
            Some("0x8086") => E810,
            Some("0x14e4") => NETXTREME,
            Some("0xffffff") => SOFT_ROCE,
            _ => Self::COMMON,
        };
        let depth = |name| limit(name, limits::READ_DEPTH.into());
        let is_active = |mtu: &Mtu| field("active_mtu") == Some(&mtu.bytes().to_string());
        let adapter = Self {
            work_requests: limit("max_qp_wr", limits::WORK_REQUESTS)?,
            sges: limit("max_sge", limits::SGES)?,
            completions: limit("max_cqe", limits::COMPLETIONS)?,
            read_depth: depth("max_qp_rd_atom")?.min(depth("max_qp_init_rd_atom")?) as u8,
            mtu: (1..=5).filter_map(Mtu::from_raw).find(is_active).unwrap_or(maker.mtu),
            gids: match (device.contains("RoCE v1"), device.contains("RoCE v2")) {
                (true, true) => GidLayout::Paired,
                (false, true) => GidLayout::Single,
                _ => maker.gids,
            },
            ..maker
        };
        Ok((device.split_whitespace().next().unwrap_or_default().to_owned(), adapter))
    }

    /// Its GID table for a RoCE port with these addresses, unless that is the software device's.
    /// An address keeps the indexes that it had `before`.
    pub fn gid_table(
        &self,
        guid: u64,
        addresses: impl Iterator<Item = IpAddr>,
        before: &[GidEntry],
    ) -> Option<Vec<GidEntry>> {
        let width = match self.gids {
            GidLayout::BestFirst => return None,
            GidLayout::Single => 1,
            GidLayout::Paired => 2,
        };
        let mut addresses: Vec<_> = addresses.collect();
        addresses.sort_by_key(IpAddr::is_ipv6);
        // An adapter has a link-local GID even where its interface has no such address.
        let link_local = match addresses.iter().position(|address| is_link_local(*address)) {
            Some(place) => addresses.remove(place),
            None => Ipv6Addr::from(0xfe80 << 112 | u128::from(guid)).into(),
        };
        let gids: Vec<Gid> = [link_local].into_iter().chain(addresses).map(Gid::from).collect();
        let mut table: Vec<_> =
            before.iter().copied().filter(|entry| gids.contains(&entry.gid)).collect();
        for first in (0..=(limits::GID_TABLE - 1) as u8).step_by(width.into()) {
            let is_new = |gid: &&Gid| table.iter().all(|entry| entry.gid != **gid);
            if table.iter().all(|entry| entry.index != first)
                && let Some(&gid) = gids.iter().find(is_new)
            {
                let entry = |step| GidEntry { index: first + step, gid, roce_v1: step + 1 < width };
                table.extend((0..width).map(entry));
            }
        }
        table.sort_by_key(|entry| entry.index);
        Some(table)
    }
}

pub(crate) fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAVED: &str = "\u{feff}$ ibv_devinfo -v\r\nhca_id:\tirdma0\r\n  vendor_id: 0x8086\r\n\
        \tmax_qp_wr:\t\t\t1048576\r\n\tmax_sge_rd:\t1\r\n\tmax_sge:\t\t\t13\r\n\tmax_cqe: 4096\r\n\
        \tmax_qp_rd_atom: 127\r\n\tmax_qp_init_rd_atom: 255\r\n\t\tactive_mtu:\t\t1024 (3)\r\n\
        \t\tGID[  0]:\t\tfe80::1, RoCE v2\r\nhca_id:\tother\r\n\tGID[  0]: fe80::2, RoCE v1\r\n";

    #[test]
    fn saved_output_gives_the_first_devices_limits_within_our_own() {
        let expected = Adapter {
            work_requests: limits::WORK_REQUESTS,
            sges: 13,
            completions: 4096,
            read_depth: 127,
            mtu: Mtu::Bytes1024,
            ..E810
        };
        assert_eq!(Adapter::from_devinfo(SAVED), Ok(("irdma0".to_owned(), expected)));
        let error = |text: &str| Adapter::from_devinfo(text).unwrap_err();
        assert!(error("hca_id: a\n fw_ver: 1").contains("without -v"));
        assert!(error("No IB devices found").contains("hca_id"));
        assert_eq!(error(&SAVED.replace("4096", "many")), "max_cqe is \"many\"");
    }

    #[test]
    fn the_common_profile_is_the_least_of_the_three_makers() {
        let figures = |it: Adapter| {
            [it.inline_bytes, it.sges, it.work_requests, it.completions, it.read_depth.into()]
        };
        let least = |at| [CONNECTX, E810, NETXTREME].map(|it| figures(it)[at]).into_iter().min();
        assert_eq!(figures(Adapter::COMMON).map(Some), [0, 1, 2, 3, 4].map(least));
    }

    #[test]
    fn the_link_local_gid_comes_first_and_addresses_keep_their_indexes() {
        let table = |adapter: Adapter, addresses: &[&str], before: &[GidEntry]| {
            adapter.gid_table(9, addresses.iter().map(|it| it.parse().unwrap()), before).unwrap()
        };
        let shown = |table: &[GidEntry]| -> Vec<_> {
            let version = |entry: &GidEntry| 2 - u8::from(entry.roce_v1);
            table
                .iter()
                .map(|it| format!("{} {} v{}", it.index, it.gid.to_ip(), version(it)))
                .collect()
        };
        let paired = table(CONNECTX, &["10.0.0.1"], &[]);
        assert_eq!(
            shown(&paired),
            ["0 fe80::9 v1", "1 fe80::9 v2", "2 10.0.0.1 v1", "3 10.0.0.1 v2"]
        );
        let first = table(E810, &["fd00::1", "fe80::1", "10.0.0.1"], &[]);
        assert_eq!(shown(&first), ["0 fe80::1 v2", "1 10.0.0.1 v2", "2 fd00::1 v2"]);
        assert_eq!(shown(&table(E810, &["fd00::1"], &first)), ["0 fe80::9 v2", "2 fd00::1 v2"]);
    }
}
