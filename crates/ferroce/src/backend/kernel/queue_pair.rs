//! Queue pairs, shared receive queues and XRC domains.

use std::ffi::c_int;
use std::mem::offset_of;
use std::ptr::{null_mut, without_provenance_mut};

use ferroce_abi::*;
use ferroce_engine::WindowKind;
use ferroce_transport::SendOperation;
use ferroce_types::{Gid, QpAttributes, QpCapacity, QpMask, QpType, Result, Sge, Tag, bail};

use super::library::{Handle, Parent, check, provided};
use super::verbs::Object;
use super::{AddressHandle, CompletionQueue, Context, Domain, Region, Window};
use crate::backend::{Data, Work};

const SEND_INLINE: u32 = 1 << 3;
const SHARED_QUEUE_LIMIT: c_int = 1 << 1;

pub type QueuePair = Object<ibv_qp>;
pub type SharedQueue = Object<ibv_srq>;
pub type XrcDomain = Object<ibv_xrcd>;

impl Context {
    pub fn create_xrc_domain(&self) -> Result<XrcDomain> {
        let open = self.extension(offset_of!(verbs_context, open_xrcd));
        let close = self.extension(offset_of!(verbs_context, close_xrcd));
        let mut shape = ibv_xrcd_init_attr { comp_mask: 0b11, fd: -1, oflags: libc::O_CREAT };
        // SAFETY: the context is alive, and is all that the domain needs.
        let handle = unsafe {
            let open = provided!(
                open,
                fn(*mut ibv_context, *mut ibv_xrcd_init_attr) -> *mut ibv_xrcd,
                "XRC"
            );
            let close = provided!(close, fn(*mut ibv_xrcd) -> c_int, "XRC");
            let (domain, parents) =
                (open(self.handle.pointer(), &mut shape), [self.handle.clone() as Parent]);
            Handle::new(domain, close, &parents, "create an XRC domain")?
        };
        Ok(Object::new(handle, self))
    }
}

impl Domain {
    /// What `xrc` names must be of this domain's context.
    pub fn create_shared_queue(
        &self,
        (max_wr, max_sge): (u32, u32),
        xrc: Option<(&XrcDomain, &CompletionQueue)>,
        token: usize,
    ) -> Result<SharedQueue> {
        let (library, mut parents) = (self.context.library, vec![self.parent()]);
        let (srq_context, attr) =
            (without_provenance_mut(token), ibv_srq_attr { max_wr, max_sge, srq_limit: 0 });
        // SAFETY: everything that the queue is made from is alive, and is among the parents.
        let handle = unsafe {
            let queue = if let Some((domain, queue)) = xrc {
                parents.extend([domain.parent(), queue.object.parent()]);
                let slot = self.context.extension(offset_of!(verbs_context, create_srq_ex));
                let create = provided!(
                    slot,
                    fn(*mut ibv_context, *mut ibv_srq_init_attr_ex) -> *mut ibv_srq,
                    "XRC"
                );
                let (pd, xrcd, cq) = (self.pointer(), domain.pointer(), queue.object.pointer());
                let mut shape =
                    ibv_srq_init_attr_ex { srq_context, attr, pd, xrcd, cq, ..Default::default() };
                (shape.comp_mask, shape.srq_type) = (0b1111, 1);
                create(self.context.handle.pointer(), &mut shape)
            } else {
                (library.ibv_create_srq)(
                    self.pointer(),
                    &mut ibv_srq_init_attr { srq_context, attr },
                )
            };
            Handle::new(queue, library.ibv_destroy_srq, &parents, "create a shared receive queue")?
        };
        Ok(Object::new(handle, &self.context))
    }

    /// The objects must be of this domain's context. Also gives the capacity that was granted.
    pub fn create_queue_pair(
        &self,
        qp_type: QpType,
        (send, receive): (&CompletionQueue, &CompletionQueue),
        (shared, xrc): (Option<&SharedQueue>, Option<&XrcDomain>),
        capacity: QpCapacity,
        token: usize,
    ) -> Result<(QueuePair, QpCapacity)> {
        let library = self.context.library;
        let mut parents = vec![self.parent(), send.object.parent(), receive.object.parent()];
        parents.extend(shared.map(Object::parent).into_iter().chain(xrc.map(Object::parent)));
        let mut shape = ibv_qp_init_attr_ex {
            qp_context: without_provenance_mut(token),
            send_cq: send.object.pointer(),
            recv_cq: if qp_type == QpType::XrcSend { null_mut() } else { receive.object.pointer() },
            srq: shared.map_or(null_mut(), Object::pointer),
            cap: capacity.into(),
            qp_type: qp_type.raw(),
            ..Default::default()
        };
        // SAFETY: everything in `shape` is alive, and is among the parents. The extended struct
        // starts with the plain one.
        let handle = unsafe {
            let made = if let Some(domain) = xrc {
                let slot = self.context.extension(offset_of!(verbs_context, create_qp_ex));
                let create = provided!(
                    slot,
                    fn(*mut ibv_context, *mut ibv_qp_init_attr_ex) -> *mut ibv_qp,
                    "XRC"
                );
                (shape.send_cq, shape.recv_cq, shape.cap) = Default::default();
                (shape.comp_mask, shape.xrcd) = (0b10, domain.pointer());
                create(self.context.handle.pointer(), &mut shape)
            } else {
                (library.ibv_create_qp)(self.pointer(), (&raw mut shape).cast())
            };
            Handle::new(made, library.ibv_destroy_qp, &parents, "create a queue pair")?
        };
        Ok((Object::new(handle, &self.context), shape.cap.into()))
    }
}

impl SharedQueue {
    /// For an XRC queue only.
    pub fn number(&self) -> Result<u32> {
        let (slot, mut number) =
            (self.context.extension(offset_of!(verbs_context, get_srq_num)), 0);
        // SAFETY: the queue is alive.
        let status = unsafe {
            provided!(slot, fn(*mut ibv_srq, *mut u32) -> c_int, "XRC")(self.pointer(), &mut number)
        };
        check(status, "query a shared receive queue's number").map(|()| number)
    }

    pub fn set_limit(&self, srq_limit: u32) -> Result<()> {
        let modify = self.context.library.ibv_modify_srq;
        let mut attributes = ibv_srq_attr { srq_limit, ..Default::default() };
        // SAFETY: the queue is alive.
        let status = unsafe { modify(self.pointer(), &mut attributes, SHARED_QUEUE_LIMIT) };
        check(status, "set a shared receive queue's limit")
    }

    /// # Safety
    ///
    /// The device may write the listed memory until the request completes.
    #[inline]
    pub unsafe fn post_receive(&self, id: u64, list: &[Sge]) -> Result<()> {
        // SAFETY: the queue is alive, and the caller answers for the memory.
        unsafe { post_receive(self.context.table().post_srq_recv, self.pointer(), id, list) }
    }
}

impl QueuePair {
    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive, and its number never changes.
        unsafe { (*self.pointer()).qp_num }
    }

    pub fn modify(&self, attributes: &QpAttributes, mask: QpMask) -> Result<()> {
        let mut change = ibv_qp_attr::from(*attributes);
        let what = match mask.contains(QpMask::STATE) {
            true => format!("take a queue pair to {} with {mask:?}", attributes.state),
            false => format!("set a queue pair's {mask:?}"),
        };
        let modify = self.context.library.ibv_modify_qp;
        // SAFETY: the queue pair is alive.
        check(unsafe { modify(self.pointer(), &mut change, mask.bits()) }, &what)
    }

    pub fn query(&self) -> Result<QpAttributes> {
        let (mut found, mut shape) = (ibv_qp_attr::default(), ibv_qp_init_attr::default());
        let (query, mask) = (self.context.library.ibv_query_qp, !QpMask::RATE_LIMIT);
        // SAFETY: the queue pair is alive, and both results are writable.
        let status = unsafe { query(self.pointer(), &mut found, mask.bits(), &mut shape) };
        check(status, "query a queue pair")?;
        // Before they are set, these may hold anything.
        let choices = [QpMask::PATH_MTU, QpMask::PATH_MIG_STATE].into_iter();
        let valid: QpMask = choices.filter(|&it| found.to_attributes(it).is_ok()).collect();
        let attributes = found.to_attributes(valid | QpMask::STATE)?;
        Ok(QpAttributes { current_state: attributes.state, ..attributes })
    }

    pub fn set_faults(&self, _: ferroce_engine::Faults) -> Result<()> {
        bail!(EOPNOTSUPP, "faults have no effect on the kernel back end: choose the software one");
    }

    pub fn attach(&self, group: Gid, lid: u16) -> Result<()> {
        let attach = self.context.library.ibv_attach_mcast;
        // SAFETY: the queue pair is alive.
        check(unsafe { attach(self.pointer(), &group.into(), lid) }, "attach to a group")
    }

    pub fn detach(&self, group: Gid, lid: u16) -> Result<()> {
        let detach = self.context.library.ibv_detach_mcast;
        // SAFETY: the queue pair is alive.
        check(unsafe { detach(self.pointer(), &group.into(), lid) }, "detach from a group")
    }

    /// # Safety
    ///
    /// The device may write the listed memory until the request completes.
    #[inline]
    pub unsafe fn post_receive(&self, id: u64, list: &[Sge]) -> Result<()> {
        // SAFETY: the queue pair is alive, and the caller answers for the memory.
        unsafe { post_receive(self.context.table().post_recv, self.pointer(), id, list) }
    }

    /// Has `post` post requests for the peer.
    pub fn post_list(&self, post: impl FnOnce(List<'_>) -> Result<()>) -> Result<()> {
        post(List(self))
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
                request.send_flags |= SEND_INLINE;
                &inline
            }
        };
        (request.sg_list, request.num_sge) = (list.as_ptr().cast_mut(), list.len() as c_int);
        if let Some((handle, remote_qpn, remote_qkey)) = destination {
            request.wr.ud = DatagramTarget { ah: handle.pointer(), remote_qpn, remote_qkey };
        }
        if let Some((window, region)) = binding {
            (request.mw, request.bind_info.mr) = (window.handle.pointer(), region.0.pointer());
            if window.kind == WindowKind::Type1 {
                // SAFETY: the caller promises the same.
                return unsafe { self.bind(window, &request) };
            }
        }
        // SAFETY: the queue pair is alive, and the caller answers for the rest.
        let status = unsafe {
            let slot = self.context.table().post_send;
            let post = provided!(
                slot,
                fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
                "sends"
            );
            post(self.pointer(), &mut request, &mut null_mut())
        };
        check(status, "post a send")
    }

    /// Binds a type 1 window as `request` would bind one of type 2.
    unsafe fn bind(&self, window: &Window, request: &ibv_send_wr) -> Result<()> {
        let &ibv_send_wr { wr_id, send_flags, bind_info, mw, mw_rkey, .. } = request;
        let _turn = crate::sync::lock(&window.binding);
        // SAFETY: the objects are alive, and the window's key is ours while we have the turn.
        let status = unsafe {
            let slot = self.context.table().bind_mw;
            let bind = provided!(
                slot,
                fn(*mut ibv_qp, *mut ibv_mw, *mut ibv_mw_bind) -> c_int,
                "memory windows"
            );
            // The provider takes the key after this one.
            (*mw).rkey = mw_rkey & !0xff | mw_rkey.wrapping_sub(1) & 0xff;
            bind(self.pointer(), mw, &mut ibv_mw_bind { wr_id, send_flags, bind_info })
        };
        check(status, "bind a memory window")
    }
}

/// `slot` is the function that posts receives to `queue`, which is alive.
#[inline]
unsafe fn post_receive<Queue>(
    slot: Slot,
    queue: *mut Queue,
    wr_id: u64,
    list: &[Sge],
) -> Result<()> {
    let (sg_list, num_sge) = (list.as_ptr().cast_mut(), list.len() as c_int);
    let mut request = ibv_recv_wr { wr_id, next: null_mut(), sg_list, num_sge };
    // SAFETY: the caller's promise.
    let status = unsafe {
        let post = provided!(
            slot,
            fn(*mut Queue, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
            "such queues"
        );
        post(queue, &mut request, &mut null_mut())
    };
    check(status, "post a receive")
}

pub struct List<'a>(&'a QueuePair);

impl List<'_> {
    /// # Safety
    ///
    /// As for [`QueuePair::post_send`].
    pub unsafe fn post(&mut self, work: &Work<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.post_send(work, None, None) }
    }
}

/// The request without its pointers. The numbers are those of `ibv_wr_opcode`.
#[inline]
fn describe(work: &Work<'_>) -> ibv_send_wr {
    let mut request =
        ibv_send_wr { wr_id: work.id, send_flags: work.flags.bits(), ..Default::default() };
    request.remote_srqn = work.shared_queue.unwrap_or_default();
    (request.opcode, request.imm_data) = match work.operation {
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
    let atomic = |remote: ferroce_types::RemoteAddress, compare_add, swap| AtomicTarget {
        remote_addr: remote.address,
        compare_add,
        swap,
        rkey: remote.key,
    };
    match work.operation {
        SendOperation::Write(remote, _)
        | SendOperation::Read(remote)
        | SendOperation::Flush(remote, _)
        | SendOperation::AtomicWrite(remote, _) => {
            request.wr.rdma = RdmaTarget { remote_addr: remote.address, rkey: remote.key };
        }
        SendOperation::CompareSwap { remote, compare, swap } => {
            request.wr.atomic = atomic(remote, compare, swap);
        }
        SendOperation::FetchAdd(remote, add) => request.wr.atomic = atomic(remote, add, 0),
        SendOperation::BindWindow(binding) => {
            let (addr, length, mw_access_flags) =
                (binding.address, binding.length, binding.access.bits());
            request.mw_rkey = binding.key;
            request.bind_info = ibv_mw_bind_info { mr: null_mut(), addr, length, mw_access_flags };
        }
        SendOperation::Send(_) | SendOperation::LocalInvalidate(_) => {}
    }
    request
}
