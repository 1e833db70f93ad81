//! Queue pairs and shared receive queues.

use std::ffi::c_int;
use std::ptr::null_mut;

use ferroce_transport::SendOperation;
use ferroce_types::{Gid, QpAttributes, QpCapacity, QpMask, QpType, Result, Sge, Tag, bail};

use super::library::{Handle, check};
use super::verbs::Object;
use super::{AddressHandle, CompletionQueue, Domain, Region, Window, convert, ffi};
use crate::backend::{Data, Work};

pub type QueuePair = Object<ffi::QueuePair>;
pub type SharedQueue = Object<ffi::SharedQueue>;

impl Domain {
    pub fn create_shared_queue(
        &self,
        requests: u32,
        sges: u32,
        token: usize,
    ) -> Result<SharedQueue> {
        let (library, parents) = (self.context.library, [self.parent()]);
        let attributes = ffi::SharedQueueAttributes { requests, sges, limit: 0 };
        let mut shape = ffi::SharedQueueShape { token, attributes };
        // SAFETY: the domain is alive, and is all that the queue needs.
        let handle = unsafe {
            let queue = (library.ibv_create_srq)(self.pointer(), &mut shape);
            Handle::new(queue, library.ibv_destroy_srq, &parents, "create a shared receive queue")?
        };
        Ok(Object::new(handle, &self.context))
    }

    /// The queues must be of this domain's context. Also gives the capacity that was granted.
    pub fn create_queue_pair(
        &self,
        qp_type: QpType,
        (send, receive): (&CompletionQueue, &CompletionQueue),
        shared: Option<&SharedQueue>,
        capacity: QpCapacity,
        token: usize,
    ) -> Result<(QueuePair, QpCapacity)> {
        let library = self.context.library;
        let mut parents = vec![self.parent(), send.parent(), receive.parent()];
        parents.extend(shared.map(Object::parent));
        let mut shape = ffi::QpShape {
            token,
            send_queue: send.pointer(),
            receive_queue: receive.pointer(),
            shared_queue: shared.map_or(null_mut(), Object::pointer),
            capacity: convert::capacity_to_c(capacity),
            qp_type: qp_type.raw(),
            signal_all: 0,
        };
        // SAFETY: everything in `shape` is alive, and is among the parents.
        let handle = unsafe {
            let made = (library.ibv_create_qp)(self.pointer(), &mut shape);
            Handle::new(made, library.ibv_destroy_qp, &parents, "create a queue pair")?
        };
        Ok((Object::new(handle, &self.context), convert::capacity_from_c(shape.capacity)))
    }
}

impl SharedQueue {
    pub fn set_limit(&self, limit: u32) -> Result<()> {
        let modify = self.context.library.ibv_modify_srq;
        let mut attributes = ffi::SharedQueueAttributes { limit, ..Default::default() };
        // SAFETY: the queue is alive.
        let status = unsafe { modify(self.pointer(), &mut attributes, ffi::SHARED_QUEUE_LIMIT) };
        check(status, "set a shared receive queue's limit")
    }

    /// # Safety
    ///
    /// The device may write the listed memory until the request completes.
    #[inline]
    pub unsafe fn post_receive(&self, id: u64, list: &[Sge]) -> Result<()> {
        let Some(post) = self.context.table().post_shared else {
            bail!(EOPNOTSUPP, "the device has no shared receive queues");
        };
        // SAFETY: the queue is alive, and the caller answers for the memory.
        let status = unsafe { post(self.pointer(), &mut receive(id, list), &mut null_mut()) };
        check(status, "post a receive")
    }
}

impl QueuePair {
    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive, and its number never changes.
        unsafe { (*self.pointer()).number }
    }

    pub fn modify(&self, attributes: &QpAttributes, mask: QpMask) -> Result<()> {
        let mut change = convert::attributes_to_c(attributes);
        let what = match mask.contains(QpMask::STATE) {
            true => format!("take a queue pair to {} with {mask:?}", attributes.state),
            false => format!("set a queue pair's {mask:?}"),
        };
        let modify = self.context.library.ibv_modify_qp;
        // SAFETY: the queue pair is alive.
        check(unsafe { modify(self.pointer(), &mut change, mask.bits()) }, &what)
    }

    pub fn query(&self) -> Result<QpAttributes> {
        let (mut found, mut shape) = (ffi::QpAttributes::default(), ffi::QpShape::default());
        let (query, mask) = (self.context.library.ibv_query_qp, !QpMask::RATE_LIMIT);
        // SAFETY: the queue pair is alive, and both results are writable.
        let status = unsafe { query(self.pointer(), &mut found, mask.bits(), &mut shape) };
        check(status, "query a queue pair")?;
        Ok(convert::attributes_from_c(&found))
    }

    pub fn set_faults(&self, _: ferroce_engine::Faults) -> Result<()> {
        bail!(EOPNOTSUPP, "faults have no effect on the kernel back end: choose the software one");
    }

    pub fn attach(&self, group: Gid, lid: u16) -> Result<()> {
        let attach = self.context.library.ibv_attach_mcast;
        // SAFETY: the queue pair is alive.
        check(unsafe { attach(self.pointer(), &ffi::Gid(group.0), lid) }, "attach to a group")
    }

    pub fn detach(&self, group: Gid, lid: u16) -> Result<()> {
        let detach = self.context.library.ibv_detach_mcast;
        // SAFETY: the queue pair is alive.
        check(unsafe { detach(self.pointer(), &ffi::Gid(group.0), lid) }, "detach from a group")
    }

    /// # Safety
    ///
    /// The device may write the listed memory until the request completes.
    #[inline]
    pub unsafe fn post_receive(&self, id: u64, list: &[Sge]) -> Result<()> {
        let post = self.context.table().post_receive;
        // SAFETY: the queue pair is alive, and the caller answers for the memory.
        let status = unsafe { post(self.pointer(), &mut receive(id, list), &mut null_mut()) };
        check(status, "post a receive")
    }

    /// # Safety
    ///
    /// The device may use the listed memory and the given objects until the request completes.
    /// They are of this domain. A datagram queue pair, and only that, has a destination and only
    /// sends; a binding has its objects; inline data is only sent or written.
    #[inline]
    pub unsafe fn post_send(
        &self,
        work: &Work<'_>,
        destination: Option<(&AddressHandle, u32, u32)>,
        binding: Option<(&Window, &Region)>,
    ) -> Result<()> {
        let mut request = describe(work);
        let inline;
        let list = match work.data {
            Data::Listed(list) => list,
            Data::Inline([]) => &[],
            Data::Inline(bytes) => {
                let address = bytes.as_ptr().expose_provenance() as u64;
                inline = [Sge { address, length: bytes.len() as u32, key: 0 }];
                request.flags |= ffi::SEND_INLINE;
                &inline
            }
        };
        (request.list, request.entries) = (list.as_ptr(), list.len() as c_int);
        if let Some((handle, qp_number, qkey)) = destination {
            request.remote.datagram =
                ffi::RemoteDatagram { handle: handle.pointer(), qp_number, qkey };
        }
        if let Some((window, region)) = binding {
            request.binding.window = window.pointer();
            request.binding.range.region = region.0.pointer();
        }
        let post = self.context.table().post_send;
        // SAFETY: the queue pair is alive, and the caller answers for the rest.
        check(unsafe { post(self.pointer(), &mut request, &mut null_mut()) }, "post a send")
    }
}

#[inline]
fn receive(id: u64, list: &[Sge]) -> ffi::ReceiveRequest {
    ffi::ReceiveRequest { id, next: 0, list: list.as_ptr(), entries: list.len() as c_int }
}

/// The request without its pointers. The numbers are those of `ibv_wr_opcode`.
#[inline]
fn describe(work: &Work<'_>) -> ffi::SendRequest {
    let mut request =
        ffi::SendRequest { id: work.id, flags: work.flags.bits(), ..Default::default() };
    (request.opcode, request.tag) = match work.operation {
        SendOperation::Write(_, None) => (0, 0),
        SendOperation::Write(_, Some(immediate)) => (1, immediate.to_be()),
        SendOperation::Send(Tag::None) => (2, 0),
        SendOperation::Send(Tag::Immediate(immediate)) => (3, immediate.to_be()),
        SendOperation::Read(_) => (4, 0),
        SendOperation::CompareSwap { .. } => (5, 0),
        SendOperation::FetchAdd(..) => (6, 0),
        SendOperation::LocalInvalidate(key) => (7, key),
        SendOperation::BindWindow(_) => (8, 0),
        SendOperation::Send(Tag::Invalidate(key)) => (9, key),
        // No request of this crate is one of these.
        SendOperation::Flush(..) => (14, 0),
        SendOperation::AtomicWrite(..) => (15, 0),
    };
    let atomic = |remote: ferroce_types::RemoteAddress, operand, swap| ffi::RemoteAtomic {
        address: remote.address,
        operand,
        swap,
        key: remote.key,
    };
    match work.operation {
        SendOperation::Write(remote, _)
        | SendOperation::Read(remote)
        | SendOperation::Flush(remote, _)
        | SendOperation::AtomicWrite(remote, _) => {
            request.remote.memory = ffi::RemoteMemory { address: remote.address, key: remote.key };
        }
        SendOperation::CompareSwap { remote, compare, swap } => {
            request.remote.atomic = atomic(remote, compare, swap);
        }
        SendOperation::FetchAdd(remote, add) => request.remote.atomic = atomic(remote, add, 0),
        SendOperation::BindWindow(binding) => {
            let (address, length, access) =
                (binding.address, binding.length, binding.access.bits());
            request.binding.key = binding.key;
            request.binding.range =
                ffi::BindingRange { region: null_mut(), address, length, access };
        }
        SendOperation::Send(_) | SendOperation::LocalInvalidate(_) => {}
    }
    request
}
