//! The `ibv_wr_*` functions. They build a batch, which is checked as it grows, so that
//! `ibv_wr_complete` posts all of it or none.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::Arc;

use ferroce_engine::{
    AddressHandle, Flush, Platform, QueuePair, SendBatch, SendData, SendOperation, SendRequest,
    Target,
};
use ferroce_host::Host;
use ferroce_types::{
    Errno, QpType, RemoteAddress, Result, SendFlags, Sge, Tag, bail, ensure, error, limits,
};

use super::address::Ah;
use super::memory::Mw;
use super::object::array;
use super::posting::{bind, default_target};
use super::queue_pair::Qp;
use crate::abi::{Slot, ibv_data_buf, ibv_mw_bind_info, ibv_qp_ex};
use crate::call::{self, Required};

// The bits of `send_ops_flags`.
const WRITES: u64 = 0b11;
const SENDS: u64 = 0b11 << 2;
const FETCHES: u64 = 0b111 << 4;
const LOCAL: u64 = 0b11 << 7;
const SEND_WITH_INVALIDATE: u64 = 1 << 9;
const PLACEMENTS: u64 = 0b11 << 11;

/// Its vectors keep their room, so a queue pair in use stops allocating.
#[derive(Default)]
pub struct Batch {
    /// What the queue pair's type can do.
    operations: u64,
    requests: Vec<Staged>,
    sges: Vec<Sge>,
    bytes: Vec<u8>,
    failure: Option<Errno>,
}

struct Staged {
    id: u64,
    operation: SendOperation,
    flags: SendFlags,
    data: Data,
    target: Target<Arc<AddressHandle<Host>>>,
}

enum Data {
    Sges(Range<usize>),
    Bytes(Range<usize>),
}

impl Batch {
    pub fn new(qp_type: QpType, wanted: u64) -> Result<Self> {
        let operations = match qp_type {
            QpType::Rc => WRITES | SENDS | FETCHES | LOCAL | SEND_WITH_INVALIDATE | PLACEMENTS,
            QpType::XrcSend => WRITES | SENDS | FETCHES | LOCAL | SEND_WITH_INVALIDATE,
            QpType::Uc => WRITES | SENDS | LOCAL,
            QpType::Ud => SENDS,
            _ => 0,
        };
        let absent = wanted & !operations;
        ensure!(
            absent == 0,
            EOPNOTSUPP,
            "a {qp_type:?} queue pair lacks the operations {absent:#x}"
        );
        Ok(Self { operations, ..Self::default() })
    }

    fn last(&mut self) -> Result<&mut Staged> {
        self.requests.last_mut().ok_or_else(|| error!(EINVAL, "no request has been begun"))
    }

    fn set_sges(&mut self, pair: &QueuePair<Host>, sges: &[Sge]) -> Result<()> {
        let (count, most) = (sges.len(), pair.capacity().send_sges);
        ensure!(count <= most as usize, EINVAL, "{count} gather entries, where {most} are allowed");
        let length: u64 = sges.iter().map(|sge| u64::from(sge.length)).sum();
        ensure!(length <= limits::MESSAGE_BYTES.into(), EINVAL, "{length} bytes are too many");
        self.last()?.data = Data::Sges(self.sges.len()..self.sges.len() + count);
        self.sges.extend_from_slice(sges);
        Ok(())
    }

    /// # Safety
    /// The buffers can be read.
    unsafe fn set_bytes(&mut self, pair: &QueuePair<Host>, buffers: &[ibv_data_buf]) -> Result<()> {
        let sends =
            matches!(self.last()?.operation, SendOperation::Send(_) | SendOperation::Write(..));
        ensure!(sends, EINVAL, "only SENDs and WRITEs can be inline");
        let (start, most) = (self.bytes.len(), pair.capacity().inline_bytes as usize);
        for buffer in buffers {
            let fits = buffer.length <= most - (self.bytes.len() - start);
            ensure!(fits, EINVAL, "more than the {most} inline bytes that are allowed");
            // SAFETY: the caller's promise.
            self.bytes
                .extend_from_slice(unsafe { array(buffer.addr.cast(), buffer.length, "addr") }?);
        }
        self.last()?.data = Data::Bytes(start..self.bytes.len());
        Ok(())
    }

    fn post(&self, pair: &QueuePair<Host>) -> Result<()> {
        let addressed = |request: &Staged| matches!(request.target, Target::Datagram { .. });
        let complete = pair.qp_type() != QpType::Ud || self.requests.iter().all(addressed);
        ensure!(complete, EINVAL, "a datagram has no address");
        pair.sends(|queue| self.post_to(queue))
    }

    fn post_to(&self, queue: &mut SendBatch<'_, '_, Host>) -> Result<()> {
        let (count, room) = (self.requests.len(), queue.room());
        ensure!(
            count <= room as usize,
            ENOMEM,
            "{count} requests, and the send queue has room for {room}"
        );
        for Staged { id, operation, flags, data, target } in &self.requests {
            let pieces;
            let data = match data {
                Data::Sges(range) => SendData::Registered(&self.sges[range.clone()]),
                Data::Bytes(range) => {
                    pieces = [&self.bytes[range.clone()]];
                    SendData::Inline(&pieces)
                }
            };
            let target = match *target {
                Target::Peer => Target::Peer,
                Target::SharedQueue(number) => Target::SharedQueue(number),
                Target::Datagram { ref address, qp_number, qkey } => {
                    Target::Datagram { address, qp_number, qkey }
                }
            };
            queue.post(&SendRequest {
                id: *id,
                operation: *operation,
                flags: *flags,
                data,
                target,
            })?;
        }
        Ok(())
    }

    fn clear(&mut self) {
        self.requests.clear();
        self.sges.clear();
        self.bytes.clear();
        self.failure = None;
    }
}

/// The batch, unless this is a forked child, where another thread may have been changing it.
#[inline]
fn batch(qp: &Qp) -> Option<&RefCell<Batch>> {
    qp.batch.as_ref().filter(|_| !qp.pair.context().engine().platform().is_inherited())
}

/// Changes the batch, and keeps a failure for `ibv_wr_complete` to report.
#[inline]
fn ibv_wr(qp: &Qp, change: impl FnOnce(&mut Batch) -> Result<()>) {
    if let Some(Ok(mut batch)) = batch(qp).map(|batch| batch.try_borrow_mut())
        && batch.failure.is_none()
    {
        batch.failure = call::fast(|| change(&mut batch)).err();
    }
}

/// Starts a request of the class `kind`.
#[inline]
fn begin(qp: &Qp, kind: u64, operation: impl FnOnce() -> Result<SendOperation>) {
    ibv_wr(qp, |batch| {
        let qp_type = qp.pair.qp_type();
        ensure!(batch.operations & kind != 0, EINVAL, "a {qp_type:?} queue pair cannot do this");
        // SAFETY: the program has set these, and holds the mutex.
        let (id, flags) = unsafe { ((*qp.public()).wr_id, (*qp.public()).wr_flags) };
        batch.requests.push(Staged {
            id,
            operation: operation()?,
            flags: SendFlags::from_bits_truncate(flags),
            data: Data::Sges(0..0),
            target: default_target(qp_type),
        });
        Ok(())
    });
}

pub fn table() -> ibv_qp_ex {
    ibv_qp_ex {
        wr_atomic_cmp_swp: compare_swap as Slot,
        wr_atomic_fetch_add: fetch_add as Slot,
        wr_bind_mw: bind_window as Slot,
        wr_local_inv: invalidate as Slot,
        wr_rdma_read: read as Slot,
        wr_rdma_write: write as Slot,
        wr_rdma_write_imm: write_with_immediate as Slot,
        wr_send: send as Slot,
        wr_send_imm: send_with_immediate as Slot,
        wr_send_inv: send_with_invalidate as Slot,
        wr_send_tso: unsupported as Slot,
        wr_set_ud_addr: set_address as Slot,
        wr_set_xrc_srqn: set_shared_queue as Slot,
        wr_set_inline_data: set_inline as Slot,
        wr_set_inline_data_list: set_inline_list as Slot,
        wr_set_sge: set_sge as Slot,
        wr_set_sge_list: set_sge_list as Slot,
        wr_start: ibv_wr_start as Slot,
        wr_complete: ibv_wr_complete as Slot,
        wr_abort: ibv_wr_abort as Slot,
        wr_atomic_write: atomic_write as Slot,
        wr_flush: flush as Slot,
        ..Default::default()
    }
}

extern "C" fn ibv_wr_start(qp: &Qp) {
    if batch(qp).is_some() {
        // SAFETY: zeros are an unlocked mutex, and it does not move.
        unsafe { libc::pthread_mutex_lock(&raw mut (*qp.public()).qp_base.mutex) };
    }
}

extern "C" fn ibv_wr_complete(qp: &Qp) -> c_int {
    let outcome = call::fast(|| {
        qp.pair.context().engine().check_process()?;
        let batch = batch(qp).required("the extended queue pair")?.borrow();
        batch.failure.map_or_else(|| batch.post(&qp.pair).map(|()| 0), |errno| Ok(errno.0))
    });
    ibv_wr_abort(qp);
    outcome.unwrap_or_else(|errno| errno.0)
}

extern "C" fn ibv_wr_abort(qp: &Qp) {
    if let Some(batch) = batch(qp) {
        let _ = batch.try_borrow_mut().map(|mut batch| batch.clear());
        // SAFETY: `ibv_wr_start` locked it.
        unsafe { libc::pthread_mutex_unlock(&raw mut (*qp.public()).qp_base.mutex) };
    }
}

extern "C" fn compare_swap(qp: &Qp, key: u32, address: u64, compare: u64, swap: u64) {
    let remote = RemoteAddress { address, key };
    begin(qp, FETCHES, || Ok(SendOperation::CompareSwap { remote, compare, swap }));
}

extern "C" fn fetch_add(qp: &Qp, key: u32, address: u64, add: u64) {
    begin(qp, FETCHES, || Ok(SendOperation::FetchAdd(RemoteAddress { address, key }, add)));
}

unsafe extern "C" fn bind_window(
    qp: &Qp,
    mw: Option<&Mw>,
    key: u32,
    info: Option<&ibv_mw_bind_info>,
) {
    // SAFETY: the program passes its own region.
    begin(qp, LOCAL, || unsafe { bind(mw, key, info) });
}

extern "C" fn atomic_write(qp: &Qp, key: u32, address: u64, bytes: Option<&[u8; 8]>) {
    let remote = RemoteAddress { address, key };
    begin(qp, PLACEMENTS, || Ok(SendOperation::AtomicWrite(remote, *bytes.required("atomic_wr")?)));
}

extern "C" fn flush(qp: &Qp, key: u32, address: u64, length: usize, placement: u8, level: u8) {
    begin(qp, PLACEMENTS, || {
        let flush = Flush::new(placement, level, length as u32);
        let flush = flush.ok_or_else(|| {
            error!(EINVAL, "there is no FLUSH of type {placement} and level {level}")
        })?;
        ensure!(
            flush.length.is_none_or(|it| it as usize == length),
            EINVAL,
            "{length} bytes are too many"
        );
        Ok(SendOperation::Flush(RemoteAddress { address, key }, flush))
    });
}

extern "C" fn invalidate(qp: &Qp, key: u32) {
    begin(qp, LOCAL, || Ok(SendOperation::LocalInvalidate(key)));
}

extern "C" fn read(qp: &Qp, key: u32, address: u64) {
    begin(qp, FETCHES, || Ok(SendOperation::Read(RemoteAddress { address, key })));
}

extern "C" fn write(qp: &Qp, key: u32, address: u64) {
    begin(qp, WRITES, || Ok(SendOperation::Write(RemoteAddress { address, key }, None)));
}

extern "C" fn write_with_immediate(qp: &Qp, key: u32, address: u64, data: u32) {
    let remote = RemoteAddress { address, key };
    begin(qp, WRITES, || Ok(SendOperation::Write(remote, Some(u32::from_be(data)))));
}

extern "C" fn send(qp: &Qp) {
    begin(qp, SENDS, || Ok(SendOperation::Send(Tag::None)));
}

extern "C" fn send_with_immediate(qp: &Qp, data: u32) {
    begin(qp, SENDS, || Ok(SendOperation::Send(Tag::Immediate(u32::from_be(data)))));
}

extern "C" fn send_with_invalidate(qp: &Qp, key: u32) {
    begin(qp, SEND_WITH_INVALIDATE, || Ok(SendOperation::Send(Tag::Invalidate(key))));
}

extern "C" fn unsupported(qp: &Qp) {
    ibv_wr(qp, |_| bail!(EOPNOTSUPP, "TSO is not supported"));
}

extern "C" fn set_address(qp: &Qp, ah: Option<&Ah>, qp_number: u32, qkey: u32) {
    ibv_wr(qp, |batch| {
        ensure!(qp.pair.qp_type() == QpType::Ud, EINVAL, "only datagrams have an address");
        batch.last()?.target =
            Target::Datagram { address: Arc::clone(ah.required("ah")?), qp_number, qkey };
        Ok(())
    });
}

extern "C" fn set_shared_queue(qp: &Qp, number: u32) {
    ibv_wr(qp, |batch| {
        ensure!(qp.pair.qp_type() == QpType::XrcSend, EINVAL, "only XRC names a shared queue");
        batch.last()?.target = Target::SharedQueue(number);
        Ok(())
    });
}

unsafe extern "C" fn set_inline(qp: &Qp, addr: *const c_void, length: usize) {
    // SAFETY: the program passes that many bytes.
    ibv_wr(qp, |batch| unsafe { batch.set_bytes(&qp.pair, &[ibv_data_buf { addr, length }]) });
}

unsafe extern "C" fn set_inline_list(qp: &Qp, count: usize, list: *const ibv_data_buf) {
    // SAFETY: the program passes that many buffers.
    ibv_wr(qp, |batch| unsafe { batch.set_bytes(&qp.pair, array(list, count, "buf_list")?) });
}

extern "C" fn set_sge(qp: &Qp, key: u32, address: u64, length: u32) {
    ibv_wr(qp, |batch| batch.set_sges(&qp.pair, &[Sge { address, length, key }]));
}

unsafe extern "C" fn set_sge_list(qp: &Qp, count: usize, list: *const Sge) {
    // SAFETY: the program passes that many entries.
    ibv_wr(qp, |batch| batch.set_sges(&qp.pair, unsafe { array(list, count, "sg_list") }?));
}
