//! Carries out what the `ferroce` command asks of a process through its console.

use ferroce_engine::Injection;
use ferroce_types::{Result, bail, error};
use rustix::event::epoll::EventFlags;
use rustix::net::SendFlags;

use crate::Host;
use crate::descriptor::Descriptor;
use crate::instruments::console::{STARTING, store};
use crate::instruments::{report, resources};
use crate::wakers::CONSOLE;

pub(crate) fn serve(host: &Host) {
    let events = EventFlags::IN | EventFlags::ET;
    let watch = |caller: &Descriptor| host.wakers.switchboard.add(caller, CONSOLE, events).is_ok();
    host.console.serve(&|caller, request| perform(host, caller, request), watch);
}

fn perform(host: &Host, caller: &Descriptor, request: &str) -> Result<Option<Descriptor>> {
    let injection = match request.split_once(' ').unwrap_or((request, "")) {
        ("status", _) => {
            let wire = host.wire().map(|wire| wire.counters()).unwrap_or_default();
            let text = serde_json_wasm::to_vec(&report::describe(host.engine(), wire));
            return store(&text.map_err(|error| error!(EINVAL, "{error}"))?).map(Some);
        }
        ("resources", _) => return store(&resources::describe(host.engine())).map(Some),
        ("count", _) => {
            host.counts_added.add_news(host.engine());
            return Ok(None);
        }
        ("remove-device", name) => Injection::RemoveDevice(name),
        ("port-down", name) => Injection::PortDown(name),
        ("restore", name) => Injection::Restore(name),
        ("qp-error", number) if let Ok(number) = number.parse() => {
            Injection::QueuePairError(number)
        }
        _ => bail!(EOPNOTSUPP, "its release of ferroce does not know this request"),
    };
    let _ = rustix::net::send(caller, STARTING.as_bytes(), SendFlags::NOSIGNAL);
    host.inject(injection).map(|()| None)
}
