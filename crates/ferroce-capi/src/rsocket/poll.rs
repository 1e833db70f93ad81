//! `rpoll` and `rselect`, over rsockets and ordinary descriptors together.

use std::ffi::{c_int, c_ulong};
use std::task::Poll;
use std::time::Duration;
use std::{io, ptr, slice};

use ferroce_socket::raw::{Readiness, Watch};
use ferroce_types::{Error, Result, ensure, error};
use libc::{POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, pollfd};

use super::blocking;
use super::table::{self, Object};
use crate::call;

const WORD: usize = c_ulong::BITS as usize;
/// For each of `select`'s sets: what it asks for, and what counts as an answer.
const SETS: [(i16, i16); 3] =
    [(POLLIN, POLLIN | POLLHUP | POLLERR), (POLLOUT, POLLOUT | POLLERR), (POLLPRI, POLLPRI)];

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rpoll(
    entries: *mut pollfd,
    count: libc::nfds_t,
    timeout: c_int,
) -> c_int {
    let entries = call::run(|| {
        ensure!(count == 0 || !entries.is_null(), EFAULT, "the list is null");
        ensure!(c_int::try_from(count).is_ok(), EINVAL, "no process has {count} descriptors");
        Ok(if count == 0 {
            &mut []
        } else {
            // SAFETY: the caller's promise.
            unsafe { slice::from_raw_parts_mut(entries, count as _) }
        })
    });
    let Ok(entries) = entries else { return -1 };
    let ready = blocking::for_at_most(milliseconds(timeout), |watch| {
        scan(entries, watch)?;
        if_any(entries.iter().filter(|entry| entry.revents != 0).count())
    });
    ready.map_or(-1, Option::unwrap_or_default)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rselect(
    count: c_int,
    reading: *mut c_ulong,
    writing: *mut c_ulong,
    exceptional: *mut c_ulong,
    timeout: Option<&libc::timeval>,
) -> c_int {
    let arguments = call::run(|| {
        ensure!(count >= 0, EINVAL, "the count of descriptors is negative");
        Ok((
            Sets([reading, writing, exceptional], count as usize),
            timeout.map(duration).transpose()?,
        ))
    });
    let Ok((sets, timeout)) = arguments else { return -1 };
    let ready = blocking::for_at_most(timeout, |watch| {
        // SAFETY: the caller's promise.
        let mut entries = unsafe { sets.entries() };
        scan(&mut entries, watch)?;
        if let Some(closed) = entries.iter().find(|entry| entry.revents & POLLNVAL != 0) {
            Err(error!(EBADF, "descriptor {} is not open", closed.fd))?;
        }
        if entries.iter().all(|entry| answers(entry).next().is_none()) {
            return Poll::Pending;
        }
        // SAFETY: the caller's promise.
        if_any(unsafe { sets.answer(&entries) })
    });
    // SAFETY: the caller's promise.
    ready.map_or(-1, |ready| ready.unwrap_or_else(|| unsafe { sets.answer(&[]) } as c_int))
}

/// Fills in what each entry is ready for. `watch` ends when that may have changed.
pub fn scan(entries: &mut [pollfd], watch: &mut Watch<'_>) -> Result<()> {
    let (mut ordinary, mut places) = (Vec::new(), Vec::new());
    for (place, entry) in entries.iter_mut().enumerate() {
        let interest = Readiness::from_bits_truncate(entry.events);
        entry.revents = match table::find(entry.fd) {
            Some(Object::Socket(socket)) => socket.readiness(interest, watch).bits(),
            Some(Object::Epoll(epoll)) => (epoll.readiness(watch)? & interest).bits(),
            Some(Object::Inherited) => POLLNVAL,
            None if entry.fd < 0 => 0,
            None => {
                ordinary.push(*entry);
                places.push(place);
                continue;
            }
        };
    }
    if ordinary.is_empty() {
        return Ok(());
    }
    let now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the list and the timeout outlive the call.
    if unsafe { libc::ppoll(ordinary.as_mut_ptr(), ordinary.len() as _, &now, ptr::null()) } < 0 {
        return Err(Error::system("polling ordinary descriptors", io::Error::last_os_error()));
    }
    for (entry, place) in ordinary.into_iter().zip(places) {
        entries[place].revents = entry.revents;
        // One that has hung up, which `rselect` may not report, would end every sleep at once.
        if entry.revents == 0 {
            watch.add(entry);
        }
    }
    Ok(())
}

pub fn milliseconds(timeout: c_int) -> Option<Duration> {
    timeout.try_into().ok().map(Duration::from_millis)
}

pub fn duration(time: &libc::timeval) -> Result<Duration> {
    ensure!(time.tv_sec >= 0 && time.tv_usec >= 0, EINVAL, "the timeout is negative");
    Ok(Duration::from_secs(time.tv_sec as u64)
        .saturating_add(Duration::from_micros(time.tv_usec as u64)))
}

pub fn if_any(count: usize) -> Poll<Result<c_int>> {
    if count == 0 { Poll::Pending } else { Poll::Ready(Ok(count as c_int)) }
}

/// `select`'s three sets, which may be null or the same, and the count of bits in each.
struct Sets([*mut c_ulong; 3], usize);

impl Sets {
    /// # Safety
    /// Each set that is not null has that many bits.
    unsafe fn entries(&self) -> Vec<pollfd> {
        let entry = |number: usize| {
            // SAFETY: the caller's promise.
            let has =
                |set: *mut c_ulong| unsafe { *set.add(number / WORD) } >> (number % WORD) & 1 != 0;
            let asked = self.0.into_iter().zip(SETS).filter(|(set, _)| !set.is_null() && has(*set));
            let events = asked.fold(0, |events, (_, (question, _))| events | question);
            (events != 0).then_some(pollfd { fd: number as c_int, events, revents: 0 })
        };
        (0..self.1).filter_map(entry).collect()
    }

    /// Leaves only the bits of those that are ready, and counts them.
    ///
    /// # Safety
    /// As for [`Self::entries`], which gave `entries`.
    unsafe fn answer(&self, entries: &[pollfd]) -> usize {
        for set in self.0.into_iter().filter(|set| !set.is_null()) {
            // SAFETY: the caller's promise.
            unsafe { set.write_bytes(0, self.1.div_ceil(WORD)) };
        }
        let mut count = 0;
        for entry in entries {
            for set in answers(entry) {
                let number = entry.fd as usize;
                // SAFETY: the entry's question came from this bit.
                unsafe { *self.0[set].add(number / WORD) |= 1 << (number % WORD) };
                count += 1;
            }
        }
        count
    }
}

/// The sets in which an entry was asked for, and is ready.
fn answers(entry: &pollfd) -> impl Iterator<Item = usize> {
    (0..SETS.len())
        .filter(|&set| entry.events & SETS[set].0 != 0 && entry.revents & SETS[set].1 != 0)
}
