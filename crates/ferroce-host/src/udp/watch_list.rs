//! One epoll set for all of the wire's descriptors.

use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ferroce_types::{Error, Result};
use rustc_hash::FxHashMap;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::lock;
use super::sockets::{Inlet, Source};
use crate::descriptor::Descriptor;
use crate::system_call::epoll_wait;

/// What a descriptor is.
#[derive(Clone, Debug)]
pub enum Watched {
    Inlet(Weak<Inlet>),
    /// It is ready when an ICMP error has come.
    Source(Weak<Source>),
    Witness(Weak<Descriptor>),
    /// The list is its only owner.
    Knock(Arc<Descriptor>, IpAddr, u16),
    Timer,
}

/// A closed descriptor leaves the set by itself, and its entry goes when its number is used again.
#[derive(Debug)]
pub struct WatchList {
    epoll: Descriptor,
    entries: Mutex<FxHashMap<RawFd, Watched>>,
}

impl WatchList {
    pub fn new() -> Result<Self> {
        let epoll = Descriptor::open(|| epoll::create(CreateFlags::CLOEXEC));
        let epoll = epoll.map_err(|error| Error::system("making an epoll set", error))?;
        Ok(Self { epoll, entries: Mutex::default() })
    }

    pub fn is_inherited(&self) -> bool {
        self.epoll.is_inherited()
    }

    pub fn add(&self, descriptor: &Descriptor, flags: EventFlags, watched: Watched) -> Result<()> {
        let (mut entries, number) = (lock(&self.entries), descriptor.as_raw_fd());
        epoll::add(&self.epoll, descriptor, EventData::new_u64(number as u64), flags)
            .map_err(|error| Error::system("watching a socket", error))?;
        entries.insert(number, watched);
        Ok(())
    }

    /// Hands `handle` what is ready now. A knock is forgotten with that.
    pub fn poll(&self, mut handle: impl FnMut(Watched)) {
        let mut events = [MaybeUninit::uninit(); 32];
        let Ok(events) = epoll_wait(&self.epoll, &mut events, Some(Duration::ZERO)) else { return };
        for number in events.iter().map(|event| event.data.u64() as RawFd) {
            let mut entries = lock(&self.entries);
            let watched = match entries.get(&number) {
                Some(Watched::Knock(..)) => entries.remove(&number),
                other => other.cloned(),
            };
            drop(entries);
            watched.map(&mut handle);
        }
    }

    /// The sockets that packets arrive at.
    pub fn inlets(&self) -> Vec<Arc<Inlet>> {
        let inlet = |watched: &Watched| match watched {
            Watched::Inlet(inlet) => inlet.upgrade(),
            _ => None,
        };
        lock(&self.entries).values().filter_map(inlet).collect()
    }
}

impl AsFd for WatchList {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
