//! The checks of the way to another host.

use std::time::{Duration, Instant};

use ferroce::{Backend, Connection, ErrorKind, Options};
use ferroce_engine::Engine;
use ferroce_host::Host;

use super::Finding;
use crate::backend::Outcome;
use crate::peer::look_up;
use crate::ping;

const PATIENCE: Duration = Duration::from_secs(3);

pub(super) fn check(engine: &Engine<Host>, text: &str) -> Outcome<Vec<Finding>> {
    let address = *look_up(text, ping::PORT)?.first().ok_or("the name has no address")?;
    let ip = address.ip();
    let scope =
        if let std::net::SocketAddr::V6(address) = address { address.scope_id() } else { 0 };
    let route = match engine.route(None, ip, scope) {
        Ok(route) => route,
        Err(error) => {
            let remedy = format_args!("`ip route get {ip}` must find a route");
            return Ok(vec![Finding::broken("route", error.cause(), remedy)]);
        }
    };
    let way = match engine.device_on(route.interface) {
        _ if route.local => "this host, through shared memory".into(),
        Some(device) => format!("reached from {} on {}", route.source, device.name()),
        None => "reached through an interface that is down".into(),
    };
    let route = Finding::fine("route", format_args!("{ip} is {way}"));

    let options = Options::new().backend(Backend::software()?).connect_timeout(PATIENCE);
    let start = Instant::now();
    let outcome = Connection::connect_with(address, &options);
    let time = format!("{:.1} ms", start.elapsed().as_secs_f64() * 1e3);
    let answer = match outcome {
        Ok(_) => Finding::fine("peer", format_args!("{address} accepts a connection, in {time}")),
        Err(error) if error.kind() == ErrorKind::Refused => Finding::fine(
            "peer",
            format_args!("{ip} is in reach: it refuses port {}, in {time}", address.port()),
        ),
        Err(error) if error.kind() == ErrorKind::TimedOut => Finding::broken(
            "peer",
            format_args!("{ip} does not answer in {PATIENCE:?}"),
            "run `ferroce ping --listen` there, and let the UDP port through both ways, with no NAT",
        ),
        Err(error) => Finding::broken("peer", error, "`--log debug` shows each step"),
    };
    Ok(vec![route, answer])
}
