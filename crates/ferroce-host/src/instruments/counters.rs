//! A port's counters, which add up the traffic of all of a user's processes.
//!
//! Whoever first reads them makes a file for the totals. Where there is one, each process adds its
//! news when a reader asks, and when it ends. So nothing is written while nobody looks.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use ferroce_engine::{Device, Engine, Platform};
use ferroce_transport::Traffic;
use ferroce_types::{Error, Result};
use rustc_hash::FxHashMap;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::remote;
use crate::{lock, scratch};

/// The counters, in the order of their values.
pub const NAMES: [&str; 3] = ["sent_bytes", "rcvd_bytes", "retransmitted_packets"];
/// A value for each of the [`NAMES`].
pub type Values = [u64; NAMES.len()];

/// What a process has added so far, by the GUID of the device.
#[derive(Default)]
pub(crate) struct Added(Mutex<FxHashMap<u64, Values>>);

/// The counters of `device`, up to this moment.
pub fn read(device: &Device) -> Result<Values> {
    let failed = |error| Error::system("reading the port's counters", error);
    let file = open(&scratch::make_folder().map_err(failed)?, device, true).map_err(failed)?;
    file.set_len(size_of::<Values>() as u64).map_err(failed)?;
    file.set_modified(SystemTime::now()).map_err(failed)?;
    remote::call_for_counts()?;
    add(&file, Values::default()).map_err(failed)
}

impl Added {
    /// Adds what this process has carried since the last time, to the counters that are read.
    pub(crate) fn add_news(&self, engine: &Engine<impl Platform>) {
        let Some(folder) = scratch::find_folder() else { return };
        let mut added = lock(&self.0);
        for device in engine.all_devices() {
            let Ok(file) = open(&folder, &device, false) else { continue };
            let Traffic { sent_bytes, received_bytes, retransmitted_packets, .. } =
                engine.traffic_on(&device);
            let now = [sent_bytes, received_bytes, retransmitted_packets];
            let before = added.entry(device.guid()).or_default();
            let news = std::array::from_fn(|at| now[at].saturating_sub(before[at]));
            if add(&file, news).is_ok() {
                before.iter_mut().zip(news).for_each(|(sum, more)| *sum += more);
            }
        }
    }
}

fn open(folder: &Path, device: &Device, create: bool) -> io::Result<File> {
    let path = folder.join(format!("counters-{:016x}", device.guid()));
    OpenOptions::new().read(true).write(true).create(create).mode(0o600).open(path)
}

/// Adds to the totals and returns them. There is no lock, which a stopped process could hold.
fn add(file: &File, news: Values) -> io::Result<Values> {
    const SIZE: usize = size_of::<Values>();
    if file.metadata()?.len() < SIZE as u64 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    // SAFETY: the new mapping is aligned, lies within a file that only grows, and is used only
    // through atomics until it is unmapped.
    unsafe {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        let place = mmap(std::ptr::null_mut(), SIZE, rights, MapFlags::SHARED, file, 0)?;
        let totals = &*place.cast::<[AtomicU64; NAMES.len()]>();
        let sum =
            |at: usize| totals[at].fetch_add(news[at], Ordering::Relaxed).wrapping_add(news[at]);
        let sums = std::array::from_fn(sum);
        munmap(place, SIZE)?;
        Ok(sums)
    }
}
