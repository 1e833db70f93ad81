//! `ferroce devices`.

use std::io::{self, Write};
use std::process::ExitCode;

use ferroce::BackendKind;
use ferroce::verbs::{Device, GidEntry, GidKind, LinkLayer, PortAttributes, PortState};
use serde_json::{Value, json};

use crate::backend::{Choice, Outcome, conclude};

#[derive(clap::Args)]
pub struct Devices {
    #[command(flatten)]
    backend: Choice,
    /// Print JSON, with the whole GID tables
    #[arg(long)]
    json: bool,
}

type Ports = Vec<(u8, PortAttributes)>;

impl Devices {
    pub fn execute(self) -> ExitCode {
        conclude("devices", self.list())
    }

    fn list(self) -> Outcome {
        let backend = self.backend.open()?;
        let with_ports = |device: Device| Ok((ports(&device)?, device));
        let devices: Vec<_> =
            backend.devices()?.into_iter().map(with_ports).collect::<Outcome<_>>()?;
        let out = &mut io::stdout().lock();
        if self.json {
            let devices: Vec<_> = devices.iter().map(|(ports, it)| describe(it, ports)).collect();
            let all = json!({ "backend": backend.kind().to_string(), "devices": devices });
            return Ok(writeln!(out, "{all:#}")?);
        }
        print_table(out, backend.kind(), &devices)?;
        let hidden = crate::offer::hidden();
        if backend.kind() == BackendKind::Software && !hidden.is_empty() {
            writeln!(out, "\nOffered only with --devices: {}", hidden.join(", "))?;
        }
        Ok(())
    }
}

pub fn ports(device: &Device) -> ferroce::Result<Ports> {
    let context = device.open()?;
    (1..=context.attributes().ports).map(|number| Ok((number, context.port(number)?))).collect()
}

fn print_table(
    out: &mut impl Write,
    kind: BackendKind,
    devices: &[(Ports, Device)],
) -> io::Result<()> {
    if devices.is_empty() {
        let advice = "it has one for each network interface that is up (`ip link set lo up`)";
        return writeln!(out, "The {kind} back end has no device: {advice}.");
    }
    writeln!(out, "Devices of the {kind} back end:\n")?;
    let mut rows =
        vec![["DEVICE", "PORT", "STATE", "LINK", "MTU", "GUID", "ADDRESSES"].map(String::from)];
    for (ports, device) in devices {
        rows.extend(ports.iter().map(|(number, port)| {
            [
                device.name().into(),
                number.to_string(),
                state(port).into(),
                link_layer(port).into(),
                port.active_mtu.bytes().to_string(),
                guid(device),
                addresses(port).join(", "),
            ]
        }));
    }
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    for row in &rows {
        let cells =
            row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column)));
        writeln!(out, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
    }
    Ok(())
}

fn describe(device: &Device, ports: &Ports) -> Value {
    let gid = |entry: &GidEntry| {
        let kind = match entry.kind {
            GidKind::InfiniBand => "infiniband",
            GidKind::RoceV1 => "roce-v1",
            GidKind::RoceV2 => "roce-v2",
            _ => "unknown",
        };
        json!({ "index": entry.index, "gid": entry.gid.to_string(), "type": kind })
    };
    let port = |(number, port): &(u8, PortAttributes)| {
        json!({
            "port": number,
            "state": state(port),
            "link_layer": link_layer(port),
            "mtu": port.active_mtu.bytes(),
            "lid": port.lid,
            "addresses": addresses(port),
            "gids": port.gids.iter().map(gid).collect::<Vec<_>>(),
        })
    };
    let ports: Vec<_> = ports.iter().map(port).collect();
    json!({ "name": device.name(), "guid": guid(device), "ports": ports })
}

/// Each once, IPv4 first and link-local ones last.
fn addresses(port: &PortAttributes) -> Vec<String> {
    let mut gids: Vec<_> = port.gids.iter().map(|entry| entry.gid).collect();
    gids.sort_by_key(|gid| (gid.to_ip().is_ipv6(), *gid));
    gids.dedup();
    gids.into_iter().map(|gid| gid.to_ip().to_string()).collect()
}

fn guid(device: &Device) -> String {
    [48, 32, 16, 0].map(|shift| format!("{:04x}", (device.guid() >> shift) as u16)).join(":")
}

fn state(port: &PortAttributes) -> &'static str {
    match port.state {
        PortState::Down => "down",
        PortState::Init => "init",
        PortState::Armed => "armed",
        PortState::Active | PortState::ActiveDefer => "active",
    }
}

fn link_layer(port: &PortAttributes) -> &'static str {
    match port.link_layer {
        LinkLayer::InfiniBand => "infiniband",
        LinkLayer::Ethernet => "ethernet",
    }
}
