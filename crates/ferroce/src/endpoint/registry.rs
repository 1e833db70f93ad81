//! The process's open pipes, and the *pump*: a thread that serves those with a lean end.
//!
//! Their few receives must be emptied, and their waiting messages sent, while the program makes no
//! call. The pump keeps such a pipe's turn to sleep on its descriptors, and wakes its waiters.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak};

use ferroce_host::descriptor::Descriptor;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::Pipe;
use super::waiting::Side;
use crate::sync::{PerProcess, lock, spawn};
use crate::{Error, Result};

static REGISTRY: PerProcess<Mutex<Registry>> = PerProcess::new();

#[derive(Default)]
struct Registry {
    pipes: HashMap<u64, Weak<Pipe>>,
    /// What the pump sleeps on, once it runs.
    watched: Option<Arc<Descriptor>>,
}

fn key(pipe: &Pipe) -> u64 {
    pipe.this.as_ptr().addr() as u64
}

fn descriptors(pipe: &Pipe) -> impl Iterator<Item = std::os::fd::BorrowedFd<'_>> {
    pipe.events.iter().map(AsFd::as_fd).chain([pipe.channel().as_fd()])
}

pub(super) fn enter(pipe: &Arc<Pipe>) -> Result<()> {
    let mut registry = lock(REGISTRY.get_or_init(Default::default));
    registry.pipes.insert(key(pipe), Arc::downgrade(pipe));
    if pipe.is_pumped {
        let watched = registry.watch(pipe);
        drop(registry);
        watched.map_err(|error| Error::system("cannot watch a connection", error))?;
        serve(pipe);
    }
    Ok(())
}

pub(super) fn leave(pipe: &Pipe) {
    let mut registry = lock(REGISTRY.get_or_init(Default::default));
    registry.pipes.remove(&key(pipe));
    if let Some(watched) = registry.watched.as_ref().filter(|_| pipe.is_pumped) {
        // Closing would not do, if a child has a copy. It fails for what was never watched.
        descriptors(pipe).for_each(|descriptor| _ = epoll::delete(watched, descriptor));
    }
}

pub(super) fn all() -> Vec<Arc<Pipe>> {
    lock(REGISTRY.get_or_init(Default::default)).pipes.values().filter_map(Weak::upgrade).collect()
}

impl Registry {
    fn watch(&mut self, pipe: &Pipe) -> std::io::Result<()> {
        let watched = match &mut self.watched {
            Some(watched) => watched,
            none => {
                let watched = Arc::new(Descriptor::open(|| epoll::create(CreateFlags::CLOEXEC))?);
                let copy = watched.clone();
                spawn("ferroce-pump", move || pump(&copy))?;
                none.insert(watched)
            }
        };
        let data = EventData::new_u64(key(pipe));
        Ok(descriptors(pipe).try_for_each(|it| epoll::add(&*watched, it, data, EventFlags::IN))?)
    }
}

fn pump(watched: &Descriptor) {
    let mut room = [MaybeUninit::uninit(); 64];
    loop {
        let ready = match ferroce_host::system_call::epoll_wait(watched, &mut room, None) {
            Ok(ready) => ready,
            Err(rustix::io::Errno::INTR) => continue,
            Err(error) => return tracing::error!("lean connections have stopped: {error}"),
        };
        for event in ready {
            let pipe = lock(REGISTRY.get_or_init(Default::default))
                .pipes
                .get(&event.data.u64())
                .and_then(Weak::upgrade);
            pipe.as_deref().map(serve);
        }
    }
}

fn serve(pipe: &Pipe) {
    let served = pipe.absorb([true; 2]).and_then(|_| pipe.arm(Side::Both)).and_then(|()| {
        pipe.take_in(&mut pipe.receiving.lock())?;
        pipe.advance(&mut pipe.sending.lock())
    });
    if let Err(error) = served {
        pipe.fail(error);
        // The descriptors of a device that is gone stay readable.
        leave(pipe);
    }
    pipe.wake();
}
