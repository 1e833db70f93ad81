//! The engine's verbs objects.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use ferroce_engine::{
    self as engine, CompletionQueueSetup, QueuePairSetup, SendBatch, SendData, SendRequest,
    SharedQueueAttributes, Target, WindowKind,
};
use ferroce_host::Host;
use ferroce_host::instruments::failures;
use ferroce_types::{
    Access, AddressVector, Completion, Gid, QpAttributes, QpCapacity, QpMask, QpType, Result, Sge,
};

use super::{Context, owner};
use crate::backend::{Data, Work};

owner! {
    Domain(engine::ProtectionDomain<Host>);
    Window(engine::MemoryWindow<Host>);
    AddressHandle(engine::AddressHandle<Host>);
    Channel(engine::CompletionChannel<Host>);
    CompletionQueue(engine::CompletionQueue<Host>);
    SharedQueue(engine::SharedQueue<Host>);
    QueuePair(engine::QueuePair<Host>);
    XrcDomain(engine::XrcDomain<Host>);
}

pub struct Region(Arc<engine::MemoryRegion<Host>>);

impl Drop for Region {
    fn drop(&mut self) {
        if self.0.is_registered()
            && let Err(error) = self.0.destroy()
        {
            tracing::warn!("{error}");
        }
    }
}

impl Context {
    pub fn create_domain(&self) -> Result<Domain> {
        failures::check("ibv_alloc_pd")?;
        self.0.allocate_domain().map(Domain)
    }

    pub fn create_xrc_domain(&self) -> Result<XrcDomain> {
        self.0.open_xrc_domain(None, true, false).map(XrcDomain)
    }

    pub fn create_channel(&self) -> Result<Channel> {
        failures::check("ibv_create_comp_channel")?;
        self.0.create_channel().map(Channel)
    }
}

impl Domain {
    /// # Safety
    ///
    /// The device may use the memory, as `access` allows, until the region is deregistered.
    pub unsafe fn register(&self, start: *mut u8, length: usize, access: Access) -> Result<Region> {
        failures::check("ibv_reg_mr")?;
        // SAFETY: the caller promises the same.
        let memory = unsafe { ferroce_host::Region::borrow(start, length, access)? };
        self.0.register(Arc::new(memory), start.addr() as u64, access).map(Region)
    }

    pub fn create_window(&self, kind: WindowKind) -> Result<Window> {
        self.0.allocate_window(kind).map(Window)
    }

    pub fn create_address_handle(&self, address: &AddressVector) -> Result<AddressHandle> {
        failures::check("ibv_create_ah")?;
        self.0.create_address_handle(address).map(AddressHandle)
    }

    pub fn create_shared_queue(
        &self,
        (requests, sges): (u32, u32),
        xrc: Option<(&XrcDomain, &CompletionQueue)>,
        token: usize,
    ) -> Result<SharedQueue> {
        failures::check("ibv_create_srq")?;
        let attributes = SharedQueueAttributes { requests, sges, limit: 0 };
        let queue = match xrc {
            Some((domain, queue)) => self.0.create_xrc_queue(&attributes, &domain.0, &queue.0),
            None => self.0.create_shared_queue(&attributes),
        }?;
        queue.source().set_token(token as u64);
        Ok(SharedQueue(queue))
    }

    pub fn create_queue_pair(
        &self,
        qp_type: QpType,
        (send, receive): (&CompletionQueue, &CompletionQueue),
        (shared, xrc): (Option<&SharedQueue>, Option<&XrcDomain>),
        capacity: QpCapacity,
        token: usize,
    ) -> Result<(QueuePair, QpCapacity)> {
        failures::check("ibv_create_qp")?;
        let queue_pair = self.0.context().create_queue_pair(&QueuePairSetup {
            qp_type,
            domain: Some(&self.0),
            xrc_domain: xrc.map(|domain| &domain.0),
            send_completions: Some(&send.0),
            receive_completions: Some(&receive.0),
            shared_queue: shared.map(|shared| &shared.0),
            capacity,
            signal_all: false,
        })?;
        queue_pair.source().set_token(token as u64);
        let granted = queue_pair.capacity();
        Ok((QueuePair(queue_pair), granted))
    }
}

impl Region {
    /// The local key and the remote key.
    pub fn keys(&self) -> (u32, u32) {
        (self.0.key(), self.0.key())
    }

    pub fn deregister(self) -> Result<()> {
        self.0.destroy()
    }
}

impl Window {
    pub fn key(&self) -> u32 {
        self.0.key()
    }
}

impl Channel {
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.events().signal().as_fd()
    }

    pub fn create_queue(
        &self,
        capacity: u32,
        token: usize,
        timestamps: bool,
    ) -> Result<CompletionQueue> {
        failures::check("ibv_create_cq")?;
        let setup = CompletionQueueSetup {
            channel: Some(&self.0),
            timestamps,
            ..CompletionQueueSetup::new(capacity)
        };
        let queue = self.0.context().create_completion_queue(&setup)?;
        queue.source().set_token(token as u64);
        Ok(CompletionQueue(queue))
    }

    pub fn poll(&self, is_waiting: bool) -> Result<Option<usize>> {
        self.0.context().engine().check_process()?;
        Ok(self.0.events().try_pop().map(|source| {
            self.0.note_event(&source, is_waiting);
            source.acknowledge(1);
            source.token() as usize
        }))
    }
}

impl CompletionQueue {
    pub fn capacity(&self) -> u32 {
        self.0.capacity()
    }

    pub fn resize(&self, capacity: u32) -> Result<()> {
        self.0.resize(capacity).map(drop)
    }

    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        self.0.arm(solicited_only)
    }

    #[inline(always)]
    pub fn poll(&self, most: usize, mut each: impl FnMut(Completion)) -> Result<()> {
        self.0.poll(most, |completion| each(*completion)).map(drop)
    }
}

impl SharedQueue {
    pub fn number(&self) -> Result<u32> {
        Ok(self.0.number())
    }

    pub fn set_limit(&self, limit: u32) -> Result<()> {
        self.0.modify(None, Some(limit))
    }

    /// # Safety
    ///
    /// The device may write the listed memory until the request completes.
    #[inline]
    pub unsafe fn post_receive(&self, id: u64, list: &[Sge]) -> Result<()> {
        self.0.post(id, list)
    }
}

impl QueuePair {
    pub fn number(&self) -> u32 {
        self.0.number()
    }

    pub fn modify(&self, attributes: &QpAttributes, mask: QpMask) -> Result<()> {
        failures::check("ibv_modify_qp")?;
        self.0.modify(attributes, mask)
    }

    pub fn query(&self) -> Result<QpAttributes> {
        self.0.query()
    }

    pub fn set_faults(&self, faults: engine::Faults) -> Result<()> {
        self.0.set_faults(faults)
    }

    pub fn attach(&self, group: Gid, _lid: u16) -> Result<()> {
        self.0.attach(group)
    }

    pub fn detach(&self, group: Gid, _lid: u16) -> Result<()> {
        self.0.detach(group)
    }

    /// # Safety
    ///
    /// The device may write the listed memory until the request completes.
    #[inline(always)]
    pub unsafe fn post_receive(&self, id: u64, list: &[Sge]) -> Result<()> {
        self.0.post_receive(id, list)
    }

    /// # Safety
    ///
    /// The device may use the listed memory until the request completes.
    #[inline(always)]
    pub unsafe fn post_send(
        &self,
        work: &Work<'_>,
        destination: Option<(&AddressHandle, u32, u32)>,
        _binding: Option<(&Window, &Region)>,
    ) -> Result<()> {
        let connected = work.shared_queue.map_or(Target::Peer, Target::SharedQueue);
        let target = destination.map_or(connected, |(handle, qp_number, qkey)| Target::Datagram {
            address: &handle.0,
            qp_number,
            qkey,
        });
        self.0.post_send(&describe(work, target))
    }

    /// Has `post` post requests for the peer under one hold of the lock.
    #[inline(always)]
    pub fn post_list(&self, post: impl FnOnce(List<'_, '_, '_>) -> Result<()>) -> Result<()> {
        self.0.sends(
            #[inline(always)]
            |batch| post(List(batch)),
        )
    }
}

pub struct List<'a, 'b, 'c>(&'a mut SendBatch<'b, 'c, Host>);

impl List<'_, '_, '_> {
    /// # Safety
    ///
    /// As for [`QueuePair::post_send`].
    #[inline(always)]
    pub unsafe fn post(&mut self, work: &Work<'_>) -> Result<()> {
        self.0.post(&describe(work, Target::Peer))
    }
}

#[inline(always)]
fn describe<'a>(
    work: &'a Work<'a>,
    target: Target<&'a Arc<engine::AddressHandle<Host>>>,
) -> SendRequest<'a, Host> {
    let data = match &work.data {
        Data::Inline(bytes) => SendData::Inline(std::slice::from_ref(bytes)),
        Data::Listed(list) => SendData::Registered(list),
    };
    SendRequest { id: work.id, operation: work.operation, flags: work.flags, data, target }
}
