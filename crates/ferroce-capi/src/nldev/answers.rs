//! What the kernel would answer on RDMA netlink, for the devices that are offered.

use ferroce_engine::Device;
use ferroce_host::instruments::{counters, remote};
use ferroce_host::netlink::nldev::*;
use ferroce_types::{LinkLayer, Result, bail, ensure, error, limits};
use ferroce_wire::netlink::{Attributes, Message, attribute, attributes, word};

use crate::verbs::facts;

/// A message's type has this client above its ten bits of command.
const NLDEV: i32 = 5 << 10;
/// So many entries of any table fit the page that programs read with.
const ENTRIES_PER_MESSAGE: usize = 8;

/// A kind of resource: its name, the command that lists it, its table, and an entry's number.
const KINDS: [(&str, u16, u16, u16); 7] = [
    ("pd", CMD_RES_PD_GET, RES_PD, RES_PDN),
    ("cq", CMD_RES_CQ_GET, RES_CQ, RES_CQN),
    ("qp", CMD_RES_QP_GET, RES_QP, RES_LQPN),
    ("cm_id", CMD_RES_CM_ID_GET, RES_CM_ID, RES_CM_IDN),
    ("mr", CMD_RES_MR_GET, RES_MR, RES_MRN),
    ("ctx", CMD_RES_CTX_GET, RES_CTX, RES_CTXN),
    ("srq", CMD_RES_SRQ_GET, RES_SRQ, RES_SRQN),
];

/// The datagrams that answer `request`, which came from the socket with this port ID.
pub fn to(request: &Message<'_>, port: u32) -> Vec<Vec<u8>> {
    let is_dump = request.flags & libc::NLM_F_DUMP == libc::NLM_F_DUMP;
    let emit = |kind, flags, body: &[u8]| Message { kind, flags, body, ..*request }.emit(port);
    let status = |code: i32| {
        emit(libc::NLMSG_ERROR, 0, &[&code.to_ne_bytes(), &request.emit(port)[..]].concat())
    };
    let bodies = match perform(request, is_dump) {
        Ok(bodies) => bodies,
        Err(error) => {
            tracing::info!("RDMA netlink: {error}");
            return vec![status(-error.errno().0)];
        }
    };
    let flags = if is_dump { libc::NLM_F_MULTI } else { 0 };
    let last = match is_dump {
        true => Some(emit(libc::NLMSG_DONE, flags, &[0; 4])),
        false => (request.flags & libc::NLM_F_ACK != 0).then(|| status(0)),
    };
    bodies.iter().map(|body| emit(request.kind, flags, &body.0)).chain(last).collect()
}

fn perform(request: &Message<'_>, is_dump: bool) -> Result<Vec<Attributes>> {
    ensure!(request.kind & !0x3ff == NLDEV, EINVAL, "there is no client {}", request.kind >> 10);
    let command = (request.kind - NLDEV) as u16;
    let number = |kind| word(attribute(request.body, kind)?, 0);
    if command == CMD_SYS_GET {
        const EXCLUSIVE: u8 = 0;
        return Ok(vec![
            Attributes::default()
                .add(SYS_NETNS_MODE, [EXCLUSIVE])
                .add(SYS_COPY_ON_FORK, [1])
                .clone(),
        ]);
    }
    let answer: &dyn Fn(&Device) -> Result<Vec<Attributes>> = match command {
        CMD_GET => &|device| Ok(vec![describe_device(device)]),
        CMD_PORT_GET => &|device| Ok(vec![describe_port(device)]),
        CMD_RES_GET => &|device| Ok(vec![summarise(device)?]),
        // No counter can be bound to a queue pair or a region.
        CMD_STAT_GET if is_dump => &|_| Ok(Vec::new()),
        CMD_STAT_GET if number(STAT_RES).is_some() => {
            &|device| Ok(vec![of_port(device).add_word(STAT_MODE, 0).clone()])
        }
        CMD_STAT_GET => &|device| Ok(vec![statistics(device)?]),
        _ => match KINDS.into_iter().find(|kind| kind.1 == command) {
            Some((.., table, _)) if is_dump => &move |device| list(device, table),
            Some((.., table, key)) => &move |device| find(device, table, key, number(key)),
            None => bail!(EOPNOTSUPP, "the devices do not take command {command}"),
        },
    };
    let engine = ferroce_host::engine()?;
    ensure!(
        number(PORT_INDEX).is_none_or(|it| it == limits::PORT.into()),
        EINVAL,
        "there is no such port"
    );
    let devices = match number(DEV_INDEX) {
        None if is_dump => engine.devices(),
        index => vec![
            index
                .and_then(|it| engine.device_on(it))
                .ok_or_else(|| error!(EINVAL, "there is no such device"))?,
        ],
    };
    Ok(devices.iter().map(|device| answer(device)).collect::<Result<Vec<_>>>()?.concat())
}

fn of_device(device: &Device) -> Attributes {
    Attributes::default()
        .add_word(DEV_INDEX, device.index())
        .add_text(DEV_NAME, device.name())
        .clone()
}

fn of_port(device: &Device) -> Attributes {
    of_device(device).add_word(PORT_INDEX, limits::PORT.into()).clone()
}

fn describe_device(device: &Device) -> Attributes {
    const CHANNEL_ADAPTER: u8 = 1;
    let mut body = of_port(device);
    body.add_long(CAP_FLAGS, facts::extended_device(device).device_cap_flags_ex);
    body.add_text(FW_VERSION, facts::VERSION).add(DEV_NODE_TYPE, [CHANNEL_ADAPTER]);
    body.add_long(NODE_GUID, device.guid()).add_long(SYS_IMAGE_GUID, device.guid());
    body.add_text(DEV_PROTOCOL, if device.subnet().is_some() { "ib" } else { "roce" });
    body
}

fn describe_port(device: &Device) -> Attributes {
    let (mut body, facts, port) = (of_port(device), facts::port(device), device.port());
    if port.link_layer == LinkLayer::InfiniBand {
        let prefix = port.gid(0).map_or(0, |gid| (u128::from_be_bytes(gid.0) >> 64) as u64);
        body.add_long(CAP_FLAGS, facts.port_cap_flags.into()).add_long(SUBNET_PREFIX, prefix);
        body.add_word(LID, facts.lid.into()).add_word(SM_LID, facts.sm_lid.into()).add(LMC, [0]);
    }
    body.add(PORT_STATE, [facts.state as u8]).add(PORT_PHYS_STATE, [facts.phys_state]);
    body.add_word(NDEV_INDEX, device.index()).add_text(NDEV_NAME, &device.interface().name);
    body
}

fn statistics(device: &Device) -> Result<Attributes> {
    let mut table = Attributes::default();
    for (name, value) in counters::NAMES.into_iter().zip(counters::read(device)?) {
        let mut entry = Attributes::default();
        entry.add_text(STAT_HWCOUNTER_ENTRY_NAME, name).add_long(STAT_HWCOUNTER_ENTRY_VALUE, value);
        table.add(STAT_HWCOUNTER_ENTRY, entry);
    }
    Ok(of_port(device).add(STAT_HWCOUNTERS, table).clone())
}

/// The entries of this user's processes on `device`, each with its table.
fn resources(device: &Device) -> Result<Vec<(u16, Attributes)>> {
    let mut found = Vec::new();
    for (process, report) in remote::resources()? {
        for (table, entry) in attributes(&report) {
            if attribute(entry, DEV_INDEX) == Some(&device.index().to_ne_bytes()) {
                found.push((table, Attributes(entry.into()).add_word(RES_PID, process).clone()));
            }
        }
    }
    Ok(found)
}

fn summarise(device: &Device) -> Result<Attributes> {
    let (resources, mut summary) = (resources(device)?, Attributes::default());
    for (name, _, table, _) in KINDS {
        let count = resources.iter().filter(|(its, _)| *its == table).count();
        let mut entry = Attributes::default();
        entry.add_text(RES_SUMMARY_ENTRY_NAME, name).add_long(RES_SUMMARY_ENTRY_CURR, count as u64);
        summary.add(RES_SUMMARY_ENTRY, entry);
    }
    Ok(of_device(device).add(RES_SUMMARY, summary).clone())
}

fn list(device: &Device, table: u16) -> Result<Vec<Attributes>> {
    let mut resources = resources(device)?;
    resources.retain(|(its, _)| *its == table);
    let message = |part: &[(u16, Attributes)]| {
        let mut entries = Attributes::default();
        // The type of an entry follows that of its table.
        part.iter().for_each(|(_, entry)| _ = entries.add(table + 1, entry));
        of_device(device).add(table, entries).clone()
    };
    Ok(resources.chunks(ENTRIES_PER_MESSAGE).map(message).collect())
}

/// Each process numbers its own objects, so several may match.
fn find(device: &Device, table: u16, key: u16, wanted: Option<u32>) -> Result<Vec<Attributes>> {
    let mut resources = resources(device)?;
    resources.retain(|(its, entry)| {
        *its == table && attribute(&entry.0, key).and_then(|it| word(it, 0)) == wanted
    });
    ensure!(!resources.is_empty(), ENOENT, "there is no such resource");
    Ok(resources
        .into_iter()
        .map(|(_, entry)| Attributes([of_device(device).0, entry.0].concat()))
        .collect())
}
