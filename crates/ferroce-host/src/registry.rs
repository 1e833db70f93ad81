//! The process's engines, one for each network namespace that it has used.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use ferroce_engine::{Engine, Platform};
use ferroce_subnet::Subnet;
use ferroce_types::{Result, ensure};
use rustix::thread::CapabilitySet;

use crate::descriptor::fork_generation;
use crate::namespace::Namespace;
use crate::{Host, init_logging, lock, subnet_from_env};

type Engines = Mutex<Vec<&'static Arc<Engine<Host>>>>;

/// A forked child takes the next list, since a thread of its parent may have held this one's lock.
static ENGINES: [Engines; 64] = [const { Mutex::new(Vec::new()) }; 64];
static ANY_STARTED: AtomicBool = AtomicBool::new(false);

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
    let mut engines = lock(engines());
    let known = engines.iter().copied().find(|engine| {
        !engine.platform().is_inherited() && engine.platform().namespace().id() == namespace
    });
    let engine = match known {
        Some(engine) => engine,
        None => {
            let engine = Host::start(subnet()?)?;
            engines.push(engine);
            ANY_STARTED.store(true, Ordering::Release);
            engine
        }
    };
    drop(engines);
    // Only a new user namespace could grant the right, and a process with threads gets none.
    let sets = rustix::thread::capabilities(None);
    if sets.is_ok_and(|sets| !sets.permitted.contains(CapabilitySet::SYS_ADMIN)) {
        SETTLED.set(Some(engine));
    }
    Ok(engine)
}

fn engines() -> &'static Engines {
    &ENGINES[fork_generation() as usize % ENGINES.len()]
}

/// What the layers above have to do at exit, while their connections still stand.
static BEFORE_GOODBYE: [OnceLock<fn()>; 2] = [const { OnceLock::new() }; _];

/// A layer that holds data for the program.
#[derive(Clone, Copy, Debug)]
pub enum Layer {
    /// Streams.
    Sockets,
    /// Connections of the Rust API.
    Messages,
}

/// Has `finish` run at exit: after the program's own handlers, and before connections are ended.
/// It must bound its waits. A forked child runs it too.
pub fn before_goodbye(layer: Layer, finish: fn()) {
    let _ = BEFORE_GOODBYE[layer as usize].set(finish);
}

/// Runs after the program's own exit handlers, which may still use their connections.
#[used]
// SAFETY: the section holds pointers to functions that take no arguments.
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn say_goodbye() {
        BEFORE_GOODBYE.iter().filter_map(OnceLock::get).for_each(|finish| finish());
        if ANY_STARTED.load(Ordering::Acquire)
            && let Ok(engines) = engines().try_lock()
        {
            let hosts = engines.iter().map(|engine| engine.platform());
            hosts.filter(|host| !host.is_inherited()).for_each(Host::say_goodbye);
        }
    }
    say_goodbye
};
