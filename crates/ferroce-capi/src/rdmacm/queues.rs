//! The queue pair, shared receive queue and completion queues that are made for an id.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr;

use ferroce_types::{QpType, Result, ensure};

use super::id::{Id, Private};
use super::made;
use crate::abi::{
    ibv_comp_channel, ibv_cq, ibv_pd, ibv_qp_init_attr, ibv_qp_init_attr_ex, ibv_srq_init_attr,
    ibv_srq_init_attr_ex, ibv_xrcd,
};
use crate::call::{self, Required};
use crate::verbs;

const QP_HAS_DOMAIN: u32 = 1;
const QP_HAS_XRC_DOMAIN: u32 = 1 << 1;
const SRQ_HAS_TYPE: u32 = 1;
const SRQ_HAS_DOMAIN: u32 = 1 << 1;
const SRQ_HAS_XRC_DOMAIN: u32 = 1 << 2;
const SRQ_HAS_CQ: u32 = 1 << 3;
const SRQ_BASIC: u32 = 0;
const SRQ_XRC: u32 = 1;

/// The id's fields for one direction's completions.
type Completions<'a> = (&'a Cell<*mut ibv_cq>, &'a Cell<*mut ibv_comp_channel>);

impl Id {
    /// Tells the engine if the program has itself changed the `qp` field, as some do.
    pub fn follow_queue_pair(&self, private: &mut Private) {
        let qp = self.qp().get();
        if std::mem::replace(&mut private.queue_pair, qp) != qp {
            // SAFETY: the program has just put null or a live queue pair there.
            let queue_pair = unsafe { verbs::queue_pair(qp) };
            // An id that is gone has nothing to follow.
            let _ = self.inner.replace_queue_pair(queue_pair);
        }
    }

    /// Updates the `state` field of the id's queue pair.
    pub fn show_queue_pair_state(&self, private: &Private) {
        let qp = private.queue_pair;
        if let Some(queue_pair) = self.inner.queue_pair()
            && queue_pair.is_open()
            && !qp.is_null()
        {
            // SAFETY: the queue pair has not been destroyed.
            unsafe { (*qp).state = queue_pair.state().raw() };
        }
    }

    /// # Safety
    /// The objects that the arguments name are null or alive.
    pub unsafe fn create_plain_queue_pair(
        &self,
        pd: *mut ibv_pd,
        attr: &mut ibv_qp_init_attr,
    ) -> Result<()> {
        let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } =
            *attr;
        let mut extended = ibv_qp_init_attr_ex {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
            comp_mask: QP_HAS_DOMAIN,
            pd,
            ..Default::default()
        };
        // SAFETY: the caller's promise.
        unsafe { self.create_queue_pair(&mut extended) }?;
        let ibv_qp_init_attr_ex { send_cq, recv_cq, srq, cap, .. } = extended;
        *attr = ibv_qp_init_attr { send_cq, recv_cq, srq, cap, ..*attr };
        Ok(())
    }

    /// # Safety
    /// The objects that `attr` names are null or alive.
    unsafe fn create_queue_pair(&self, attr: &mut ibv_qp_init_attr_ex) -> Result<()> {
        ensure!(self.qp().get().is_null(), EINVAL, "the id has a queue pair");
        self.require_device()?;
        if attr.comp_mask & QP_HAS_DOMAIN == 0 || attr.pd.is_null() {
            attr.comp_mask |= QP_HAS_DOMAIN;
            attr.pd = self.pd().get();
        }
        // SAFETY: the caller's promise.
        let domain = unsafe { attr.pd.as_ref() }.required("the protection domain")?;
        let ours = domain.context == self.verbs().get();
        ensure!(ours, EINVAL, "the protection domain is not on the id's context");
        for (own, given) in [(self.send_cq(), attr.send_cq), (self.recv_cq(), attr.recv_cq)] {
            let agree = own.get().is_null() || given.is_null() || own.get() == given;
            ensure!(agree, EINVAL, "the id has another completion queue than the one given");
        }
        if self.inner.qp_type() == QpType::XrcReceive
            && (attr.comp_mask & QP_HAS_XRC_DOMAIN == 0 || attr.xrcd.is_null())
        {
            attr.xrcd = self.xrc_domain()?;
            attr.comp_mask |= QP_HAS_XRC_DOMAIN;
        }
        if attr.srq.is_null() {
            attr.srq = self.srq().get();
        }
        let before = (attr.send_cq, attr.recv_cq);
        // SAFETY: the caller's promise.
        unsafe { self.make_queue_pair(attr) }.inspect_err(|_| {
            self.destroy_completions();
            (attr.send_cq, attr.recv_cq) = before;
        })
    }

    /// # Safety
    /// The objects that `attr` names are null or alive.
    unsafe fn make_queue_pair(&self, attr: &mut ibv_qp_init_attr_ex) -> Result<()> {
        let [receives, sends] = self.completions();
        self.provide_completions(receives, &mut attr.recv_cq, attr.cap.max_recv_wr)?;
        self.provide_completions(sends, &mut attr.send_cq, attr.cap.max_send_wr)?;
        // SAFETY: the caller's promise. The new queue pair is ours until the id has it.
        unsafe {
            let qp = made("queue pair", verbs::create_qp_ex(self.verbs().get(), attr))?;
            let queue_pair = verbs::queue_pair(qp).required("the queue pair")?;
            let mut private = self.private();
            self.follow_queue_pair(&mut private);
            if let Err(error) = self.inner.bind_queue_pair(&queue_pair) {
                verbs::ibv_destroy_qp(qp);
                return Err(error);
            }
            (*qp).state = queue_pair.state().raw();
            private.queue_pair = qp;
            self.qp().set(qp);
        }
        self.pd().set(attr.pd);
        Ok(())
    }

    /// # Safety
    /// The id's queue pair is null or alive.
    pub unsafe fn destroy_queue_pair(&self) {
        let mut private = self.private();
        let qp = self.qp().replace(ptr::null_mut());
        self.follow_queue_pair(&mut private);
        drop(private);
        if !qp.is_null() {
            // SAFETY: the caller's promise.
            unsafe { verbs::ibv_destroy_qp(qp) };
            self.destroy_completions();
        }
    }

    /// # Safety
    /// The objects that `attr` names are null or alive.
    unsafe fn create_shared_queue(&self, attr: &mut ibv_srq_init_attr_ex) -> Result<()> {
        ensure!(attr.comp_mask & SRQ_HAS_TYPE != 0, EINVAL, "the queue's type is not given");
        self.require_device()?;
        if attr.comp_mask & SRQ_HAS_DOMAIN == 0 || attr.pd.is_null() {
            attr.comp_mask |= SRQ_HAS_DOMAIN;
            attr.pd = self.pd().get();
        }
        let had_completions = !self.recv_cq().get().is_null();
        if attr.srq_type == SRQ_XRC {
            if attr.comp_mask & SRQ_HAS_XRC_DOMAIN == 0 || attr.xrcd.is_null() {
                attr.xrcd = self.xrc_domain()?;
            }
            if attr.comp_mask & SRQ_HAS_CQ == 0 {
                attr.cq = ptr::null_mut();
            }
            self.provide_completions(self.completions()[0], &mut attr.cq, attr.attr.max_wr)?;
            attr.comp_mask |= SRQ_HAS_XRC_DOMAIN | SRQ_HAS_CQ;
        }
        // SAFETY: the caller's promise.
        let srq = unsafe { verbs::create_srq_ex(self.verbs().get(), attr) };
        let srq = made("shared receive queue", srq);
        if srq.is_err() && !had_completions {
            self.destroy_completions();
        }
        self.srq().set(srq?);
        Ok(())
    }

    /// # Safety
    /// The id's shared receive queue is null or alive.
    pub unsafe fn destroy_shared_queue(&self) {
        let srq = self.srq().replace(ptr::null_mut());
        if !srq.is_null() {
            // SAFETY: the caller's promise.
            unsafe { verbs::ibv_destroy_srq(srq) };
            self.destroy_completions();
        }
    }

    fn completions(&self) -> [Completions<'_>; 2] {
        [(self.recv_cq(), self.recv_cq_channel()), (self.send_cq(), self.send_cq_channel())]
    }

    /// Unless the program has `given` a queue, gives it the id's, made now if there is none.
    fn provide_completions(
        &self,
        (queue, channel): Completions<'_>,
        given: &mut *mut ibv_cq,
        size: u32,
    ) -> Result<()> {
        if !given.is_null() {
            return Ok(());
        }
        if queue.get().is_null() && size > 0 {
            let (context, id) = (self.verbs().get(), self.public().cast());
            // SAFETY: the id keeps its context open.
            unsafe {
                channel.set(made("completion channel", verbs::ibv_create_comp_channel(context))?);
                let new = verbs::ibv_create_cq(context, size as c_int, id, channel.get(), 0);
                queue.set(made("completion queue", new)?);
            }
        }
        *given = queue.get();
        Ok(())
    }

    /// Destroys the id's completion queues, unless its queue pair or XRC queue still needs them.
    fn destroy_completions(&self) {
        let xrc = self.inner.qp_type() == QpType::XrcReceive && !self.srq().get().is_null();
        if xrc || !self.qp().get().is_null() {
            return;
        }
        // The program may have made the fields of both directions equal.
        let [first, second] = self.completions().map(|(queue, _)| queue.take());
        for queue in [first, second].into_iter().take(1 + usize::from(first != second)) {
            if !queue.is_null() {
                // SAFETY: the fields own what they point to.
                unsafe { verbs::ibv_destroy_cq(queue) };
            }
        }
        let [first, second] = self.completions().map(|(_, channel)| channel.take());
        for channel in [first, second].into_iter().take(1 + usize::from(first != second)) {
            if !channel.is_null() {
                // SAFETY: as above.
                unsafe { verbs::ibv_destroy_comp_channel(channel) };
            }
        }
    }

    fn require_device(&self) -> Result<()> {
        let has_one = !self.verbs().get().is_null();
        ensure!(has_one, EINVAL, "the id has no device: bind it, or resolve an address");
        Ok(())
    }

    fn xrc_domain(&self) -> Result<*mut ibv_xrcd> {
        self.private().device.as_ref().required("the id's device")?.xrc_domain()
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_qp(
    id: Option<&Id>,
    pd: *mut ibv_pd,
    attr: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    call::status(|| {
        let (id, attr) = (id.required("the id")?, attr.required("qp_init_attr")?);
        // SAFETY: the program names live objects.
        unsafe { id.create_plain_queue_pair(pd, attr) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_qp_ex(
    id: Option<&Id>,
    attr: Option<&mut ibv_qp_init_attr_ex>,
) -> c_int {
    call::status(|| {
        let (id, attr) = (id.required("the id")?, attr.required("qp_init_attr")?);
        // SAFETY: the program names live objects.
        unsafe { id.create_queue_pair(attr) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_qp(id: Option<&Id>) {
    // SAFETY: the program gives the queue pair up.
    call::void(|| id.required("the id").map(|id| unsafe { id.destroy_queue_pair() }));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_srq(
    id: Option<&Id>,
    pd: *mut ibv_pd,
    attr: Option<&mut ibv_srq_init_attr>,
) -> c_int {
    call::status(|| {
        let (id, attr) = (id.required("the id")?, attr.required("attr")?);
        let mut extended = ibv_srq_init_attr_ex {
            srq_context: attr.srq_context,
            attr: attr.attr,
            comp_mask: SRQ_HAS_TYPE | SRQ_HAS_DOMAIN,
            srq_type: if id.inner.qp_type() == QpType::XrcReceive { SRQ_XRC } else { SRQ_BASIC },
            pd,
            ..Default::default()
        };
        // SAFETY: the program names live objects.
        unsafe { id.create_shared_queue(&mut extended) }?;
        attr.attr = extended.attr;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_srq_ex(
    id: Option<&Id>,
    attr: Option<&mut ibv_srq_init_attr_ex>,
) -> c_int {
    call::status(|| {
        let (id, attr) = (id.required("the id")?, attr.required("attr")?);
        // SAFETY: the program names live objects.
        unsafe { id.create_shared_queue(attr) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_srq(id: Option<&Id>) {
    // SAFETY: the program gives the queue up.
    call::void(|| id.required("the id").map(|id| unsafe { id.destroy_shared_queue() }));
}
