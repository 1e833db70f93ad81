//! The system's random bits, fetched in bulk.

use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;

use rustix::rand::GetRandomFlags;

use crate::lock;

/// The most that one call is sure to deliver whole.
const BATCH_BYTES: usize = 256;

#[derive(Debug, Default)]
pub struct Random(Mutex<Vec<u64>>);

impl Random {
    pub fn next(&self) -> u64 {
        let mut batch = lock(&self.0);
        if batch.is_empty() {
            let mut bytes = [0; BATCH_BYTES];
            let filled = rustix::rand::getrandom(&mut bytes, GetRandomFlags::NONBLOCK).unwrap_or(0);
            batch
                .extend(bytes[..filled].as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)));
        }
        // Where the call is forbidden, the hasher's keys still come from /dev/urandom.
        batch.pop().unwrap_or_else(|| RandomState::new().hash_one(std::time::Instant::now()))
    }
}
