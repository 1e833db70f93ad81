//! The process's engines, one for each network namespace that it has used.

use std::cell::Cell;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, OnceLock};

use ferroce_engine::{Engine, Platform};
use ferroce_subnet::Subnet;
use ferroce_types::{Result, ensure};
use rustix::thread::CapabilitySet;

use crate::fork::PerProcess;
use crate::namespace::Namespace;
use crate::{Host, init_logging, lock, subnet_from_env, thread};

static ENGINES: PerProcess<Engines> = PerProcess::new();

#[derive(Default)]
struct Engines {
    first: Link,
    /// Held while one is looked for and started.
    starting: Mutex<()>,
}

/// A list that only grows.
#[derive(Default)]
struct Link {
    entry: OnceLock<(&'static Arc<Engine<Host>>, Box<Link>)>,
}

thread_local! {
    /// The engine of a thread that can never change its namespace.
    static SETTLED: Cell<Option<&'static Arc<Engine<Host>>>> = const { Cell::new(None) };
}

/// The engine of the calling thread's network namespace. The first call starts it, and it lasts
/// as long as the process.
pub fn engine() -> Result<Arc<Engine<Host>>> {
    find_or_start(subnet_from_env)
}

/// Like [`engine`], on `subnet` or with `None` on RoCE, whatever the settings say.
pub fn engine_on(subnet: Option<&Subnet>) -> Result<Arc<Engine<Host>>> {
    let engine = find_or_start(|| Ok(subnet.cloned()))?;
    let same = engine.subnet().map(Arc::as_ref) == subnet;
    ensure!(same, EBUSY, "this process already uses another link in this network namespace");
    Ok(engine)
}

fn find_or_start(subnet: impl FnOnce() -> Result<Option<Subnet>>) -> Result<Arc<Engine<Host>>> {
    let engine = match SETTLED.get().filter(|engine| !engine.platform().is_inherited()) {
        Some(engine) => engine,
        None => look_up(subnet)?,
    };
    engine.platform().follow_network();
    Ok(Arc::clone(engine))
}

fn look_up(subnet: impl FnOnce() -> Result<Option<Subnet>>) -> Result<&'static Arc<Engine<Host>>> {
    init_logging();
    let namespace = Namespace::current_id()?;
    let starting = lock(&ENGINES.get_or_init(Engines::default).starting);
    let known = started().find(|engine| engine.platform().namespace().id() == namespace);
    let engine = match known {
        Some(engine) => engine,
        None => {
            let engine = Host::start(subnet()?)?;
            thread::start(engine, reset_devices)?;
            links().last().inspect(|last| _ = last.entry.set((engine, Box::default())));
            engine
        }
    };
    drop(starting);
    // Only a new user namespace could grant the right, and a process with threads gets none.
    let sets = rustix::thread::capabilities(None);
    if sets.is_ok_and(|sets| !sets.permitted.contains(CapabilitySet::SYS_ADMIN)) {
        SETTLED.set(Some(engine));
    }
    Ok(engine)
}

/// Whether this process has an engine.
pub(crate) fn any_started() -> bool {
    started().next().is_some()
}

/// This process's engines. It takes no lock, since `exit` may come at any time.
pub(crate) fn started() -> impl Iterator<Item = &'static Arc<Engine<Host>>> {
    links().filter_map(|link| Some(link.entry.get()?.0))
}

fn links() -> impl Iterator<Item = &'static Link> {
    let first = ENGINES.get().map(|engines| &engines.first);
    std::iter::successors(first, |link| Some(&*link.entry.get()?.1))
}

/// After a panic, which may have left any object half changed. As when an adapter is reset after a
/// fatal error, each device goes away with all that is on it, and comes back new.
pub fn reset_devices() {
    tracing::error!("after a bug in ferroce, its devices are reset");
    for engine in started() {
        let _ = std::panic::catch_unwind(AssertUnwindSafe(|| engine.platform().reset()));
    }
}

#[cfg(test)]
mod tests {
    use ferroce_types::AsyncEventKind;

    use crate::testing::Lab;

    #[test]
    fn a_reset_ends_what_was_open_and_lets_the_device_be_opened_anew() {
        let engine = Lab::new().enter(crate::engine).unwrap().unwrap();
        let old = engine.open(&engine.devices()[0]).unwrap();
        engine.platform().reset();
        assert_eq!(old.events().try_pop().map(|it| it.kind), Some(AsyncEventKind::DeviceFatal));
        assert!(old.allocate_domain().is_err());
        assert!(engine.open(&engine.devices()[0]).unwrap().allocate_domain().is_ok());
    }
}
