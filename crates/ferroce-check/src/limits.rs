//! Refuses what the adapter would: sizes, depths and addresses.

use std::fmt;
use std::net::IpAddr;

use ferroce_types::{
    AddressVector, Errno, Error, GidEntry, Port, QpAttributes, QpCapacity, QpMask, Result,
};
use rustc_hash::FxHashMap;

use crate::adapter::is_link_local;
use crate::findings::{Findings, Provisional};
use crate::{Adapter, Rule};

/// The refusals that stand, by what was asked for.
pub(crate) type Refusals = FxHashMap<&'static str, Provisional>;

/// Holds one call to the adapter's limits.
pub struct Limits<'a, M> {
    pub(crate) adapter: &'a Adapter,
    pub(crate) findings: &'a mut Findings<M>,
    pub(crate) refusals: &'a mut Refusals,
}

impl<M> Limits<'_, M> {
    /// The sizes that a queue pair asks for.
    pub fn queue_pair(&mut self, wanted: QpCapacity) -> Result<()> {
        let Adapter { work_requests, sges, inline_bytes, .. } = *self.adapter;
        self.within(
            "queue pair",
            &[
                ("max_send_wr", wanted.send_requests, work_requests),
                ("max_recv_wr", wanted.receive_requests, work_requests),
                ("max_send_sge", wanted.send_sges, sges),
                ("max_recv_sge", wanted.receive_sges, sges),
                ("max_inline_data", wanted.inline_bytes, inline_bytes),
            ],
        )
    }

    /// The size that a completion queue asks for.
    pub fn completion_queue(&mut self, entries: u32) -> Result<()> {
        self.within("completion queue", &[("cqe", entries, self.adapter.completions)])
    }

    /// The scatter entries that a shared receive queue asks for.
    pub fn shared_queue(&mut self, sges: u32) -> Result<()> {
        self.within("shared receive queue", &[("max_sge", sges, self.adapter.sges)])
    }

    /// The READ depths that a connection asks for.
    pub fn connection(&mut self, initiator_depth: u8, responder_resources: u8) -> Result<()> {
        let most = self.adapter.read_depth.into();
        self.within(
            "connection",
            &[
                ("initiator_depth", initiator_depth.into(), most),
                ("responder_resources", responder_resources.into(), most),
            ],
        )
    }

    /// The attributes that a queue pair on `port` is given.
    pub fn attributes(&mut self, new: &QpAttributes, mask: QpMask, port: &Port) -> Result<()> {
        for (flag, name, depth) in [
            (QpMask::MAX_QP_RD_ATOMIC, "max_rd_atomic", new.initiator_depth),
            (QpMask::MAX_DEST_RD_ATOMIC, "max_dest_rd_atomic", new.responder_resources),
        ] {
            if mask.contains(flag) {
                self.within(name, &[(name, depth.into(), self.adapter.read_depth.into())])?;
            }
        }
        if mask.contains(QpMask::PATH_MTU) && new.path_mtu > port.active_mtu {
            let (path, active) = (new.path_mtu.bytes(), port.active_mtu.bytes());
            self.findings.report(
                Rule::PathMtu,
                &[("set", self.findings.site())],
                format_args!("path_mtu is {path} bytes, and the port's active MTU {active}"),
            );
        }
        Ok(())
    }

    /// An address on a RoCE `port`.
    pub fn address(&mut self, vector: &AddressVector, port: &Port) -> Result<()> {
        if !self.adapter.is_real {
            return Ok(());
        }
        let Some(route) = vector.global else {
            let detail = format_args!("an address has only LID {}", vector.destination_lid);
            return Err(self.refuse("address", Rule::MissingGid, Errno::EINVAL, detail));
        };
        self.destination(route.destination.to_ip())?;
        let routes = |entry: &&GidEntry| !entry.roce_v1 && !is_link_local(entry.gid.to_ip());
        if let Some(used) = port.gids.iter().find(|entry| entry.index == route.source_index)
            && !routes(&used)
            && let Some(GidEntry { index, gid, .. }) = port.gids.iter().find(routes)
        {
            let version = if used.roce_v1 { 1 } else { 2 };
            self.findings.report(
                Rule::GidIndex,
                &[("used", self.findings.site())],
                format_args!(
                    "GID index {} is {} on RoCE v{version}, while index {index} is {} on RoCE v2",
                    used.index,
                    used.gid.to_ip(),
                    gid.to_ip()
                ),
            );
        }
        Ok(())
    }

    /// The peer of a RoCE port.
    pub fn destination(&mut self, address: IpAddr) -> Result<()> {
        if self.adapter.is_real && address.to_canonical().is_loopback() {
            let detail = format_args!("RoCE cannot reach loopback address {address}");
            return Err(self.refuse("address", Rule::Loopback, Errno::ENODEV, detail));
        }
        self.grant("address")
    }

    fn within(&mut self, topic: &'static str, sizes: &[(&str, u32, u32)]) -> Result<()> {
        let over = sizes.iter().filter(|(_, value, most)| value > most);
        let over: Vec<_> = over
            .map(|(name, value, most)| format!("{name} is {value}, and the adapter allows {most}"))
            .collect();
        if over.is_empty() {
            return self.grant(topic);
        }
        let detail = format_args!("{}", over.join("; "));
        Err(self.refuse(topic, Rule::AdapterLimit, Errno::EINVAL, detail))
    }

    fn refuse(
        &mut self,
        topic: &'static str,
        rule: Rule,
        errno: Errno,
        detail: fmt::Arguments,
    ) -> Error {
        let tally = self.findings.report(rule, &[("refused", self.findings.site())], detail);
        self.refusals.entry(topic).or_default().add(tally);
        Error::new(errno, detail.to_string())
    }

    fn grant(&mut self, topic: &str) -> Result<()> {
        self.refusals.get_mut(topic).into_iter().for_each(Provisional::withdraw);
        Ok(())
    }
}
