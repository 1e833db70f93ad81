//! Completion queues and their channels.

use std::ffi::c_int;
use std::mem::offset_of;
use std::os::fd::BorrowedFd;
use std::ptr::{null_mut, without_provenance_mut};

use ferroce_abi::*;
use ferroce_types::{Completion, Result, bail};

use super::Context;
use super::device::{has_event, never_block};
use super::library::{Handle, Parent, check, provided};
use super::verbs::Object;

/// The `wc_flags` of an extended queue: the length, the immediate data, the two queue pairs, the
/// source's LID, and the time.
const TIMED_FIELDS: u64 = 0b1001_1111;

pub type Channel = Object<ibv_comp_channel>;

pub struct CompletionQueue {
    pub(super) object: Object<ibv_cq>,
    /// Whether it is the start of an `ibv_cq_ex`, with timestamps.
    is_timed: bool,
}

impl Context {
    pub fn create_channel(&self) -> Result<Channel> {
        let (library, parents) = (self.library, [self.handle.clone() as Parent]);
        // SAFETY: the context is alive, and is all that the channel needs.
        let handle = unsafe {
            let channel = (library.ibv_create_comp_channel)(self.handle.pointer());
            Handle::new(channel, library.ibv_destroy_comp_channel, &parents, "create a channel")?
        };
        let channel = Object::new(handle, self);
        never_block(channel.descriptor())?;
        Ok(channel)
    }
}

impl Channel {
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open for as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.pointer()).fd) }
    }

    pub fn create_queue(
        &self,
        capacity: u32,
        token: usize,
        is_timed: bool,
    ) -> Result<CompletionQueue> {
        let (library, parents) = (self.context.library, [self.parent()]);
        let (context, channel) = (self.context.handle.pointer(), self.pointer());
        let cq_context = without_provenance_mut(token);
        // SAFETY: the channel is alive, and keeps the context.
        let handle = unsafe {
            let queue = if is_timed {
                let slot = self.context.extension(offset_of!(verbs_context, create_cq_ex));
                let create = provided!(
                    slot,
                    fn(*mut ibv_context, *mut ibv_cq_init_attr_ex) -> *mut ibv_cq,
                    "timestamps"
                );
                let (cqe, wc_flags) = (capacity, TIMED_FIELDS);
                create(
                    context,
                    &mut ibv_cq_init_attr_ex {
                        cqe,
                        cq_context,
                        channel,
                        wc_flags,
                        ..Default::default()
                    },
                )
            } else {
                (library.ibv_create_cq)(context, entries(capacity), cq_context, channel, 0)
            };
            Handle::new(queue, library.ibv_destroy_cq, &parents, "create a completion queue")?
        };
        let queue = CompletionQueue { object: Object::new(handle, &self.context), is_timed };
        // SAFETY: a timed queue is an extended one.
        if is_timed && unsafe { (*queue.extended()).read_completion_ts.is_null() } {
            bail!(EOPNOTSUPP, "the device has no timestamps");
        }
        Ok(queue)
    }

    pub fn poll(&self, _is_waiting: bool) -> Result<Option<usize>> {
        let (library, mut queue, mut token) = (self.context.library, null_mut(), null_mut());
        // SAFETY: the channel is alive, and both results are writable.
        let status = unsafe { (library.ibv_get_cq_event)(self.pointer(), &mut queue, &mut token) };
        if !has_event(status)? {
            return Ok(None);
        }
        // SAFETY: a queue cannot be destroyed before its events are acknowledged.
        unsafe { (library.ibv_ack_cq_events)(queue, 1) };
        Ok(Some(token.addr()))
    }
}

impl CompletionQueue {
    pub fn capacity(&self) -> u32 {
        // SAFETY: the queue is alive, and only `resize`, which is exclusive, changes the field.
        unsafe { (*self.object.pointer()).cqe as u32 }
    }

    pub fn resize(&self, capacity: u32) -> Result<()> {
        let (resize, queue) = (self.object.context.library.ibv_resize_cq, self.object.pointer());
        // SAFETY: the queue is alive.
        check(unsafe { resize(queue, entries(capacity)) }, "resize a completion queue")
    }

    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        let slot = self.object.context.table().req_notify_cq;
        // SAFETY: the queue is alive, and belongs to this context.
        let status = unsafe {
            provided!(slot, fn(*mut ibv_cq, c_int) -> c_int, "events")(
                self.object.pointer(),
                solicited_only.into(),
            )
        };
        check(status, "arm a completion queue")
    }

    #[inline]
    pub fn poll(&self, most: usize, mut each: impl FnMut(Completion)) -> Result<()> {
        if self.is_timed {
            for _ in 0..most {
                let Some(completion) = self.poll_timed()? else { break };
                each(completion);
            }
            return Ok(());
        }
        let (mut batch, mut left) = ([ibv_wc::default(); 8], most);
        while left > 0 {
            let (slot, room) = (self.object.context.table().poll_cq, left.min(batch.len()));
            // SAFETY: the queue is alive, and the batch has `room` entries.
            let count = unsafe {
                let poll = provided!(slot, fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int, "polling");
                poll(self.object.pointer(), room as c_int, batch.as_mut_ptr())
            };
            let Ok(count) = usize::try_from(count) else {
                bail!(EIO, "the provider failed to poll a completion queue, with status {count}");
            };
            batch.iter().take(count).map(Completion::from).for_each(&mut each);
            left = if count < room { 0 } else { left - room };
        }
        Ok(())
    }

    fn poll_timed(&self) -> Result<Option<Completion>> {
        let queue = self.extended();
        macro_rules! read {
            ($name:ident $(-> $result:ty)?) => {
                provided!((*queue).$name, fn(*mut ibv_cq_ex) $(-> $result)?, "extended polling")(queue)
            };
        }
        // SAFETY: the queue is alive and extended, and was made with these fields. From the start of
        // a poll to its end, the provider keeps other threads out.
        unsafe {
            let start = provided!(
                (*queue).start_poll,
                fn(*mut ibv_cq_ex, *mut u32) -> c_int,
                "extended polling"
            );
            match start(queue, &mut 0) {
                libc::ENOENT => return Ok(None),
                status => check(status, "poll a completion queue")?,
            }
            let describe = || -> Result<Completion> {
                let (wr_id, status, qp_num) =
                    ((*queue).wr_id, (*queue).status, read!(read_qp_num -> u32));
                let mut wc = ibv_wc { wr_id, status, qp_num, ..Default::default() };
                if status != 0 {
                    return Ok((&wc).into());
                }
                (wc.opcode, wc.wc_flags) = (read!(read_opcode -> u32), read!(read_wc_flags -> u32));
                (wc.byte_len, wc.imm_data) =
                    (read!(read_byte_len -> u32), read!(read_imm_data -> u32));
                (wc.src_qp, wc.slid) = (read!(read_src_qp -> u32), read!(read_slid -> u32) as u16);
                Ok(Completion { timestamp: read!(read_completion_ts -> u64), ..(&wc).into() })
            };
            let completion = describe();
            read!(end_poll);
            completion.map(Some)
        }
    }

    fn extended(&self) -> *mut ibv_cq_ex {
        self.object.pointer().cast()
    }
}

fn entries(capacity: u32) -> c_int {
    capacity.try_into().unwrap_or(c_int::MAX)
}
