//! The checks of this host.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use ferroce::{Backend, Connection, Options};
use ferroce_engine::{Device, Engine, Platform};
use ferroce_host::Host;

use super::Finding;
use crate::backend::Outcome;
use crate::library;
use crate::peer::Spawned;

/// The socket buffer that a fast link needs, as the kernel reports it.
const FULL_BUFFER: u32 = 4 << 20;
const LARGEST_MTU: u32 = 4096;
const PATIENCE: Duration = Duration::from_secs(10);

pub(super) fn check(engine: &Engine<Host>) -> Vec<Finding> {
    let mut findings = vec![library(), loopback(), single_copy(), processors()];
    findings.extend(wire(engine.platform()));
    let devices = engine.devices();
    findings.extend(devices.iter().filter(|it| !it.interface().loopback).map(|it| device(it)));
    findings.push(kernel_devices());
    findings
}

fn library() -> Finding {
    match load_library() {
        Ok(folder) => Finding::fine("library", format_args!("loads from {}", folder.display())),
        Err(error) => {
            Finding::broken("library", error, "give it a folder of your own that may hold programs")
        }
    }
}

fn load_library() -> Outcome<PathBuf> {
    let mut command = Command::new(std::env::current_exe()?);
    let output = command.arg("--version").envs(library::variables()?).output()?;
    match String::from_utf8_lossy(&output.stderr).lines().next() {
        Some(complaint) => Err(complaint.into()),
        None => Ok(library::unpack()?),
    }
}

fn loopback() -> Finding {
    match echo_through_a_child() {
        Ok(()) => Finding::fine("loopback", "a second process answers at 127.0.0.1"),
        Err(error) => {
            Finding::broken("loopback", error, "`ferroce ping --log debug` shows each step")
        }
    }
}

fn echo_through_a_child() -> Outcome {
    let backend = Backend::software()?;
    let server = Spawned::start("ping", &backend)?;
    let options = Options::new().backend(backend).max_message(64);
    let connection = Connection::connect_with(server.address, &options)?;
    connection.set_receive_timeout(Some(PATIENCE));
    connection.send(b"doctor")?;
    match connection.receive()? {
        Some(echo) if *echo == *b"doctor" => Ok(()),
        _ => Err("a message to a second process did not come back".into()),
    }
}

fn single_copy() -> Finding {
    const SUBJECT: &str = "single copy";
    let Err(error) = read_from_a_child() else {
        return Finding::fine(SUBJECT, "large transfers between your processes are copied once");
    };
    let yama = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    let remedy = if yama.is_ok_and(|scope| scope.trim() != "0") {
        "sysctl kernel.yama.ptrace_scope=0, which lets each user's processes read one another"
    } else {
        "allow process_vm_readv in the sandbox; in Docker, --cap-add SYS_PTRACE"
    };
    Finding::slow(SUBJECT, format_args!("large transfers are copied twice: {error}"), remedy)
}

/// Has a child read this process. Yama treats that as it treats unrelated processes.
fn read_from_a_child() -> io::Result<()> {
    static WORD: u64 = 1;
    let read_parent = || {
        let mut word = 0_u64;
        let local = libc::iovec { iov_base: (&raw mut word).cast(), iov_len: 8 };
        let remote = libc::iovec { iov_base: (&raw const WORD).cast_mut().cast(), iov_len: 8 };
        // SAFETY: the kernel writes eight bytes to `word`.
        let read = unsafe { libc::process_vm_readv(libc::getppid(), &local, 1, &remote, 1, 0) };
        if read == 8 { Ok(()) } else { Err(io::Error::last_os_error()) }
    };
    let mut command = Command::new(std::env::current_exe()?);
    // SAFETY: the closure makes only system calls.
    unsafe { command.pre_exec(read_parent) };
    let status = command.arg("--version").stdout(Stdio::null()).status()?;
    status.success().then_some(()).ok_or_else(|| io::Error::other(status.to_string()))
}

fn processors() -> Finding {
    match std::thread::available_parallelism().map_or(1, usize::from) {
        1 => {
            Finding::slow("processors", "there is one, and RDMA programs spin", "allow two or more")
        }
        count => Finding::fine("processors", count),
    }
}

fn wire(host: &Host) -> Vec<Finding> {
    if let Err(error) = host.open_wire() {
        let remedy = "only this host can be reached; allow UDP sockets";
        return vec![Finding::broken("UDP port", error.cause(), remedy)];
    }
    let capacity = host.wire_capacity();
    let fact = format!("{} KiB", capacity >> 10);
    let buffer = if capacity >= FULL_BUFFER {
        Finding::fine("socket buffer", fact)
    } else {
        let remedy =
            format!("sysctl net.core.rmem_max={FULL_BUFFER} net.core.wmem_max={FULL_BUFFER}");
        Finding::slow("socket buffer", format_args!("{fact} limits the data in flight"), remedy)
    };
    let port = if host.standing().is_some_and(|standing| standing.has_standard_port) {
        Finding::fine("UDP port", "it can be opened, for other hosts")
    } else {
        let (first, last) = ferroce_engine::OWN_PORTS.into_inner();
        let fact = "another user or program has RoCE's, so only ferroce peers are in reach";
        let remedy =
            format_args!("let ports {first} to {last} through, or use --udp-port N on every host");
        Finding::slow("UDP port", fact, remedy)
    };
    vec![port, buffer]
}

fn device(device: &Device) -> Finding {
    let (name, interface, mtu) =
        (device.name(), device.interface(), device.port().active_mtu.bytes());
    let link = &interface.name;
    match interface.addresses.first() {
        _ if !interface.running => Finding::slow(
            "device",
            format_args!("{name} has no carrier"),
            format_args!("connect {link}, if it is needed"),
        ),
        None => Finding::slow(
            "device",
            format_args!("{name} has no address"),
            format_args!("give {link} one, if it is needed"),
        ),
        Some((address, _)) if mtu < LARGEST_MTU => Finding::slow(
            "device",
            format_args!("{name} at {address} sends packets of {mtu} bytes to other hosts"),
            format_args!("ip link set {link} mtu 4200, if the whole network carries that"),
        ),
        Some((address, _)) => {
            Finding::fine("device", format_args!("{name} at {address}, MTU {mtu}"))
        }
    }
}

fn kernel_devices() -> Finding {
    let devices = Backend::kernel().and_then(|kernel| kernel.devices()).unwrap_or_default();
    let names: Vec<_> = devices.iter().map(|device| device.name()).collect();
    let fact = match names.join(", ") {
        none if none.is_empty() => "none; everything uses the software device".into(),
        names => format!("{names}; Rust programs use these, and `ferroce run` does not"),
    };
    Finding::fine("kernel devices", fact)
}
