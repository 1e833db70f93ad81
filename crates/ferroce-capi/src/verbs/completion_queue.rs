//! Completion queues and channels.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use ferroce_engine::{CompletionChannel, CompletionQueue, CompletionQueueSetup};
use ferroce_host::Host;
use ferroce_types::{Completion, Result, ensure};

use super::context::Context;
use super::object::{Object, handle};
use crate::abi::{ibv_comp_channel, ibv_cq_ex, ibv_wc};
use crate::call::{self, Required};

/// An `ibv_comp_channel`.
pub type Channel = Object<ibv_comp_channel, Arc<CompletionChannel<Host>>>;
/// An `ibv_cq_ex`, which starts with an `ibv_cq`.
pub type Cq = Object<ibv_cq_ex, Completions>;

pub struct Completions {
    pub queue: Arc<CompletionQueue<Host>>,
    /// The completion that an extended poll stands at, under the C struct's mutex.
    pub current: Cell<Completion>,
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_create_comp_channel(context: Option<&Context>) -> *mut Channel {
    call::pointer(|| {
        let context = context.required("context")?;
        let channel = context.context()?.create_channel()?;
        let fd = channel.events().signal().as_fd().as_raw_fd();
        Ok(Channel::publish(ibv_comp_channel { context: context.public(), fd, refcnt: 0 }, channel))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut Channel) -> c_int {
    // SAFETY: the program gives it up.
    call::code(|| unsafe {
        Channel::destroy(channel, "channel", |it| CompletionChannel::destroy(it))
    })
}

/// Makes a queue, filling in the common part of `public`.
pub fn create(
    context: &Context,
    setup: &CompletionQueueSetup<'_, Host>,
    channel: Option<&Channel>,
    vector: u32,
    public: ibv_cq_ex,
) -> Result<*mut Cq> {
    ensure!(vector < context.completion_vectors, EINVAL, "there is no completion vector {vector}");
    let setup = CompletionQueueSetup { channel: channel.map(|channel| &**channel), ..*setup };
    let queue = context.context()?.create_completion_queue(&setup)?;
    let public = ibv_cq_ex {
        context: context.public(),
        channel: handle(channel),
        cqe: queue.capacity() as c_int,
        ..public
    };
    let source = Arc::clone(queue.source());
    let cq = Cq::publish(public, Completions { queue, current: Cell::default() });
    source.set_token(cq as u64);
    Ok(cq)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_create_cq(
    context: Option<&Context>,
    entries: u32,
    cq_context: *mut c_void,
    channel: Option<&Channel>,
    vector: u32,
) -> *mut Cq {
    call::pointer(|| {
        let public = ibv_cq_ex { cq_context, ..Default::default() };
        create(
            context.required("context")?,
            &CompletionQueueSetup::new(entries),
            channel,
            vector,
            public,
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_resize_cq(cq: Option<&Cq>, entries: u32) -> c_int {
    call::code(|| {
        let cq = cq.required("cq")?;
        let entries = cq.queue.resize(entries)?;
        // SAFETY: the field is ours to write.
        unsafe { (*cq.public()).cqe = entries as c_int };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_cq(cq: *mut Cq) -> c_int {
    // SAFETY: the program gives it up.
    call::code(|| unsafe { Cq::destroy(cq, "cq", |cq| cq.queue.destroy()) })
}

pub unsafe extern "C" fn ibv_poll_cq(cq: Option<&Cq>, most: c_int, mut next: *mut ibv_wc) -> c_int {
    let count = call::fast(|| {
        ensure!(most <= 0 || !next.is_null(), EINVAL, "wc is null");
        // SAFETY: the program has room for `most` completions.
        cq.required("cq")?.queue.poll(most.max(0) as usize, |completion| unsafe {
            next.write(completion.into());
            next = next.add(1);
        })
    });
    count.map_or(-1, |count| count as c_int)
}

pub extern "C" fn ibv_req_notify_cq(cq: Option<&Cq>, solicited_only: c_int) -> c_int {
    call::fast_code(|| cq.required("cq")?.queue.arm(solicited_only != 0))
}
