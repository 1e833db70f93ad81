//! Shared memory for a process that cannot have a memory file: `memfd_create` is denied, or
//! `RLIMIT_FSIZE` is too small. The peer must be in the same IPC namespace.

use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, mem};

use ferroce_types::{Error, Result, ensure};

/// In the mode of a segment that ends with its last user.
const SHM_DEST: u32 = 0o1000;
const WORD: usize = size_of::<u64>();

/// What a peer needs to attach a segment.
#[derive(Clone, Copy)]
pub struct Name {
    pub id: i32,
    /// It is also in the word after the segment. Another IPC namespace has other segments by this id.
    pub nonce: u64,
}

/// Attaches `size` new bytes, and a word for the nonce, which `peer_user` may attach too.
pub fn create(size: usize, peer_user: u32, nonce: u64) -> Result<(NonNull<u8>, Name)> {
    // SAFETY: the call takes no pointers.
    let id = unsafe { libc::shmget(libc::IPC_PRIVATE, size + WORD, 0o600) };
    let attached = status(id).and_then(|mut status| {
        // Its creator keeps the owner's rights.
        status.shm_perm.uid = peer_user;
        // SAFETY: the status is valid. If this fails, the peer says that it cannot attach.
        unsafe { libc::shmctl(id, libc::IPC_SET, &mut status) };
        attach(id)
    });
    // SAFETY: the call takes no pointer. Linux lets the peer attach a removed segment.
    unsafe { libc::shmctl(id, libc::IPC_RMID, ptr::null_mut()) };
    let base = attached?;
    // SAFETY: the word is within the new mapping.
    unsafe { AtomicU64::from_ptr(base.add(size).cast().as_ptr()) }.store(nonce, Relaxed);
    Ok((base, Name { id, nonce }))
}

/// Attaches a peer's segment of `size` bytes.
pub fn open(Name { id, nonce }: Name, size: usize) -> Result<NonNull<u8>> {
    let fits = |status: libc::shmid_ds| {
        status.shm_segsz == size + WORD && u32::from(status.shm_perm.mode) & SHM_DEST != 0
    };
    ensure!(status(id).is_ok_and(fits), EPROTO, "the peer's memory is in another IPC namespace");
    let base = attach(id)?;
    // Now that it is attached, the id cannot come to mean another.
    let is_meant = status(id).is_ok_and(fits)
        && super::segment::has_small_pages(base)
        // SAFETY: the word is within the mapping.
        && unsafe { AtomicU64::from_ptr(base.add(size).cast().as_ptr()) }.load(Relaxed) == nonce;
    if !is_meant {
        // SAFETY: nothing refers to it.
        unsafe { libc::shmdt(base.as_ptr().cast()) };
    }
    ensure!(is_meant, EPROTO, "the peer's memory is in another IPC namespace");
    Ok(base)
}

fn status(id: i32) -> Result<libc::shmid_ds> {
    // SAFETY: zeros are a valid status, and the kernel writes one.
    unsafe {
        let mut status = mem::zeroed();
        (id >= 0 && libc::shmctl(id, libc::IPC_STAT, &mut status) == 0).then_some(status)
    }
    .ok_or_else(failure)
}

fn attach(id: i32) -> Result<NonNull<u8>> {
    // SAFETY: the kernel picks an unused address.
    let base = unsafe { libc::shmat(id, ptr::null(), 0) };
    NonNull::new(base.cast()).filter(|_| base != libc::MAP_FAILED).ok_or_else(failure)
}

fn failure() -> Error {
    Error::system("using System V shared memory", io::Error::last_os_error())
}
