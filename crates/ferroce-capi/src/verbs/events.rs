//! Completion events and asynchronous events.
//!
//! An event's token is the address of its object, which cannot be destroyed before the event is
//! acknowledged.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use ferroce_engine::{AsyncEvent, EventSource};
use ferroce_host::Host;
use ferroce_types::{AsyncEventKind, Result, limits};

use super::completion_queue::{Channel, Cq};
use super::context::Context;
use super::queue_pair::Qp;
use super::shared_queue::Srq;
use crate::abi::ibv_async_event;
use crate::call::{self, Required};
use crate::waiting::{self, Attempt};

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ibv_get_cq_event(
    channel: Option<&Channel>,
    cq: *mut *mut Cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    let outcome = waiting::until(|| {
        // SAFETY: the program passes places for the answers.
        let (cq, cq_context) = unsafe { (cq.as_mut(), cq_context.as_mut()) };
        let (cq, cq_context) = (cq.required("cq")?, cq_context.required("cq_context")?);
        let channel = channel.required("channel")?;
        Ok(waiting::look(channel.events())?.map(|source| {
            channel.note_event(&source, true);
            *cq = source.token() as *mut Cq;
            // SAFETY: the event keeps the queue alive.
            *cq_context = unsafe { (*(**cq).public()).cq_context };
        }))
    });
    outcome.map_or(-1, |()| 0)
}

fn acknowledge(
    context: &ferroce_engine::Context<Host>,
    source: &Arc<EventSource>,
    count: u32,
) -> Result<()> {
    context.engine().check_process()?;
    // Acknowledging may let another thread free the object.
    Arc::clone(source).acknowledge(count);
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_cq_events(cq: *mut Cq, count: u32) {
    let _ = call::fast(|| {
        // SAFETY: the program passes its own handle.
        let queue = &unsafe { Cq::of(cq) }.required("cq")?.queue;
        acknowledge(queue.context(), queue.source(), count)
    });
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ibv_get_async_event(
    context: Option<&Context>,
    event: *mut ibv_async_event,
) -> c_int {
    let outcome = waiting::until(|| {
        // SAFETY: the program passes a place for the answer.
        let event = unsafe { event.as_mut() }.required("event")?;
        loop {
            match waiting::look(context.required("context")?.context()?.events())? {
                // Its handle was closed, though the XRC target is still open.
                Attempt::Done(AsyncEvent { source: Some(source), .. }) if source.token() == 0 => {
                    source.acknowledge(1);
                }
                attempt => {
                    return Ok(attempt.map(|AsyncEvent { kind, source }| {
                        let element = source.map_or(limits::PORT.into(), |it| it.token() as usize);
                        *event = ibv_async_event { element, event_type: kind.raw() };
                    }));
                }
            }
        }
    });
    outcome.map_or(-1, |()| 0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_async_event(event: Option<&ibv_async_event>) {
    use AsyncEventKind::*;
    // SAFETY: the event is one that we gave, and its kind says what its element is.
    call::void(|| unsafe {
        let event = event.required("event")?;
        let element = event.element as *mut c_void;
        match AsyncEventKind::from_raw(event.event_type) {
            Some(CqError) => {
                let queue = &Cq::of(element).required("cq")?.queue;
                acknowledge(queue.context(), queue.source(), 1)
            }
            Some(SrqError | SrqLimitReached) => {
                let queue = &Srq::of(element).required("srq")?.queue;
                acknowledge(queue.domain().context(), queue.source(), 1)
            }
            Some(
                QpFatal
                | QpRequestError
                | QpAccessError
                | CommunicationEstablished
                | SendQueueDrained
                | PathMigrated
                | PathMigrationError
                | LastWqeReached,
            ) => {
                let pair = &Qp::of(element).required("qp")?.pair;
                acknowledge(pair.context(), pair.source(), 1)
            }
            _ => Ok(()),
        }
    });
}
