//! How the transport reaches memory that it cannot hold references to.

/// Memory could not be read or written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Local memory is out of range or no longer there.
    Local,
    /// The sender took a payload back, or it could not be fetched. It counts as lost.
    Withdrawn,
}

/// An atomic operation on eight aligned bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    /// Stores `swap` if the value is `compare`.
    CompareSwap {
        /// The value expected.
        compare: u64,
        /// The value to store.
        swap: u64,
    },
    /// Adds, with wrap-around.
    FetchAdd(u64),
    /// Stores.
    Swap(u64),
}

/// A range of memory that the program and its peers may change at any time.
pub trait Memory: Send + Sync + 'static {
    /// Its size in bytes.
    fn length(&self) -> u64;
    /// Copies bytes out.
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), Fault>;
    /// Copies bytes in. Programs poll the last byte, so it lands last.
    fn write(&self, offset: u64, from: &[u8]) -> Result<(), Fault>;
    /// Runs an atomic, and returns the value that it found.
    fn atomic(&self, offset: u64, operation: Atomic) -> Result<u64, Fault>;
}

/// A received payload, which may lie in a buffer, in shared memory or in another process.
pub trait Payload<M: Memory> {
    /// Its size in bytes.
    fn length(&self) -> u32;
    /// Copies `length` bytes from `start` to `offset` in `memory`. The last byte lands last.
    fn copy_to(&self, start: u32, length: u32, memory: &M, offset: u64) -> Result<(), Fault>;
    /// Copies all of it to `into`, which has its size.
    fn read(&self, into: &mut [u8]) -> Result<(), Fault>;
}

impl<M: Memory> Payload<M> for &[u8] {
    #[inline]
    fn length(&self) -> u32 {
        self.len() as u32
    }

    #[inline]
    fn copy_to(&self, start: u32, length: u32, memory: &M, offset: u64) -> Result<(), Fault> {
        let bytes = self.get(start as usize..).and_then(|rest| rest.get(..length as usize));
        memory.write(offset, bytes.ok_or(Fault::Withdrawn)?)
    }

    fn read(&self, into: &mut [u8]) -> Result<(), Fault> {
        if into.len() != self.len() {
            return Err(Fault::Withdrawn);
        }
        into.copy_from_slice(self);
        Ok(())
    }
}
