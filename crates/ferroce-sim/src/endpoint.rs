//! A queue pair with all that it needs, as a program would set it up. Failures are panics.

use std::net::IpAddr;
use std::sync::Arc;

use ferroce_engine::{
    AddressHandle, CompletionChannel, CompletionQueue, CompletionQueueSetup, Context, Device,
    MemoryRegion, ProtectionDomain, QueuePair, QueuePairSetup, SharedQueue, SharedQueueAttributes,
};
use ferroce_types::{
    Access, AddressVector, AsyncEventKind, Completion, GlobalRoute, Mtu, QpAttributes, QpCapacity,
    QpMask, QpState, QpType, RemoteAddress, Sge, limits,
};

use crate::{Buffer, Sim};

/// The Q_Key of every datagram queue pair.
pub const QKEY: u32 = 0x1111_2222;
/// Where every region starts.
const BASE: u64 = 0x7f00_0000_0000;

/// A queue pair, and objects that only it uses.
pub struct Endpoint {
    /// The open device.
    pub context: Arc<Context<Sim>>,
    /// The protection domain.
    pub domain: Arc<ProtectionDomain<Sim>>,
    /// Where `completions` reports.
    pub channel: Arc<CompletionChannel<Sim>>,
    /// Where both sends and receives complete.
    pub completions: Arc<CompletionQueue<Sim>>,
    /// Where receives come from, if not from the queue pair's own queue.
    pub shared_queue: Option<Arc<SharedQueue<Sim>>>,
    /// The queue pair.
    pub qp: Arc<QueuePair<Sim>>,
}

/// The attributes that both ends of a connection get.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// The path MTU.
    pub mtu: Mtu,
    /// The first sequence number.
    pub psn: u32,
    /// What the peer may do.
    pub access: Access,
    /// The exponent of the acknowledgement timeout.
    pub timeout: u8,
    /// The timeouts that it survives.
    pub retry_count: u8,
    /// The RNR answers that it survives.
    pub rnr_retry: u8,
    /// The code of the wait after an RNR answer.
    pub rnr_timer: u8,
    /// The READs and atomics in flight.
    pub depth: u8,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            mtu: Mtu::Bytes1024,
            psn: 1000,
            access: Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC,
            timeout: 14,
            retry_count: 7,
            rnr_retry: 7,
            rnr_timer: 24,
            depth: 4,
        }
    }
}

impl Endpoint {
    /// The sizes of its queues.
    pub const CAPACITY: QpCapacity = QpCapacity {
        send_requests: 31,
        receive_requests: 31,
        send_sges: 4,
        receive_sges: 4,
        inline_bytes: 512,
    };

    /// Makes a queue pair in RESET.
    pub fn new(context: Arc<Context<Sim>>, qp_type: QpType, shares_receives: bool) -> Self {
        let domain = context.allocate_domain().unwrap();
        let channel = context.create_channel().unwrap();
        let setup =
            CompletionQueueSetup { channel: Some(&channel), ..CompletionQueueSetup::new(4095) };
        let completions = context.create_completion_queue(&setup).unwrap();
        let sizes = SharedQueueAttributes { requests: 31, sges: 4, limit: 0 };
        let shared_queue = shares_receives.then(|| domain.create_shared_queue(&sizes).unwrap());
        let qp = context.create_queue_pair(&QueuePairSetup {
            qp_type,
            domain: Some(&domain),
            xrc_domain: None,
            send_completions: Some(&completions),
            receive_completions: Some(&completions),
            shared_queue: shared_queue.as_ref(),
            capacity: Self::CAPACITY,
            signal_all: false,
        });
        Self { qp: qp.unwrap(), context, domain, channel, completions, shared_queue }
    }

    /// Takes it to RTS, towards the queue pair `peer_qp` at `peer`.
    pub fn connect(&self, peer: IpAddr, peer_qp: u32, tuning: &Tuning) {
        let attributes = QpAttributes {
            port: limits::PORT,
            qkey: QKEY,
            access: tuning.access,
            path: vector(self.context.device(), peer),
            path_mtu: tuning.mtu,
            destination_qp: peer_qp,
            receive_psn: tuning.psn,
            send_psn: tuning.psn,
            timeout: tuning.timeout,
            retry_count: tuning.retry_count,
            rnr_retry: tuning.rnr_retry,
            min_rnr_timer: tuning.rnr_timer,
            initiator_depth: tuning.depth,
            responder_resources: tuning.depth,
            ..QpAttributes::default()
        };
        let path = QpMask::AV | QpMask::PATH_MTU | QpMask::DEST_QPN | QpMask::RQ_PSN;
        let masks = match self.qp.qp_type() {
            QpType::Ud => [QpMask::QKEY, QpMask::empty(), QpMask::empty()],
            QpType::Uc => [QpMask::ACCESS_FLAGS, path, QpMask::empty()],
            _ => [
                QpMask::ACCESS_FLAGS,
                path | QpMask::MAX_DEST_RD_ATOMIC | QpMask::MIN_RNR_TIMER,
                QpMask::TIMEOUT | QpMask::RETRY_CNT | QpMask::RNR_RETRY | QpMask::MAX_QP_RD_ATOMIC,
            ],
        };
        for (state, mask) in [
            (QpState::Init, masks[0] | QpMask::PKEY_INDEX | QpMask::PORT),
            (QpState::ReadyToReceive, masks[1]),
            (QpState::ReadyToSend, masks[2] | QpMask::SQ_PSN),
        ] {
            self.qp.modify(&QpAttributes { state, ..attributes }, mask | QpMask::STATE).unwrap();
        }
    }

    /// Changes its state and nothing else.
    pub fn move_to(&self, state: QpState) -> ferroce_types::Result<()> {
        self.qp.modify(&QpAttributes { state, ..QpAttributes::default() }, QpMask::STATE)
    }

    /// The handle of another port, or of a group.
    pub fn address_handle(&self, peer: IpAddr) -> Arc<AddressHandle<Sim>> {
        self.domain.create_address_handle(&vector(self.context.device(), peer)).unwrap()
    }

    /// Registers new memory that holds `bytes`.
    pub fn register(&self, bytes: Vec<u8>, access: Access) -> Registered {
        Registered::new(&self.domain, bytes, access)
    }

    /// Posts a receive, on the shared queue if there is one.
    pub fn post_receive(&self, id: u64, sges: &[Sge]) -> ferroce_types::Result<()> {
        match &self.shared_queue {
            Some(queue) => queue.post(id, sges),
            None => self.qp.post_receive(id, sges),
        }
    }

    /// Takes all completions.
    pub fn poll(&self) -> Vec<Completion> {
        let mut found = Vec::new();
        self.completions.poll(usize::MAX, |completion| found.push(*completion)).unwrap();
        found
    }

    /// Takes and acknowledges all asynchronous events.
    pub fn async_events(&self) -> Vec<AsyncEventKind> {
        let events = std::iter::from_fn(|| self.context.events().try_pop());
        let events = events.inspect(|event| event.source.iter().for_each(|it| it.acknowledge(1)));
        events.map(|event| event.kind).collect()
    }

    /// Destroys all its objects, once its regions are gone.
    pub fn destroy(self) {
        self.qp.destroy().unwrap();
        self.shared_queue.iter().for_each(|queue| queue.destroy().unwrap());
        self.completions.destroy().unwrap();
        self.channel.destroy().unwrap();
        self.domain.destroy().unwrap();
        self.context.close();
    }
}

fn vector(device: &Device, peer: IpAddr) -> AddressVector {
    let port = device.port();
    let source = port.gids.iter().find(|entry| entry.gid.to_ip().is_ipv4() == peer.is_ipv4());
    let global = source.map(|source| GlobalRoute {
        destination: peer.into(),
        source_index: source.index,
        hop_limit: 64,
        ..GlobalRoute::default()
    });
    AddressVector { global, port: limits::PORT, ..AddressVector::default() }
}

/// A region, and its memory.
pub struct Registered {
    /// The region.
    pub region: Arc<MemoryRegion<Sim>>,
    /// Its memory.
    pub buffer: Buffer,
    length: u32,
}

impl Registered {
    /// Registers new memory that holds `bytes`.
    pub fn new(domain: &Arc<ProtectionDomain<Sim>>, bytes: Vec<u8>, access: Access) -> Self {
        let (length, buffer) = (bytes.len() as u32, Buffer::new(bytes));
        let region = domain.register(Arc::new(buffer.clone()), BASE, access).unwrap();
        Self { region, buffer, length }
    }

    /// All of it, for a local request.
    pub fn whole(&self) -> Sge {
        self.part(0, self.length)
    }

    /// Some of it, for a local request.
    pub fn part(&self, offset: u32, length: u32) -> Sge {
        Sge { address: self.region.address() + u64::from(offset), length, key: self.region.key() }
    }

    /// A place in it, for a peer's request.
    pub fn remote(&self, offset: u64) -> RemoteAddress {
        RemoteAddress { address: self.region.address() + offset, key: self.region.key() }
    }

    /// Deregisters it and frees the memory. Doing so again does nothing.
    pub fn release(&self) {
        self.region.destroy().unwrap();
        self.buffer.free();
        assert_eq!(
            Arc::strong_count(self.region.memory()),
            1,
            "a deregistered region is still held"
        );
    }
}
