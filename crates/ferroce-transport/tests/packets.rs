//! One RC queue pair: packets and requests in, packets and completions out.

use std::sync::{Arc, Mutex};

use ferroce_transport::{
    Atomic, Environment, Fault, Gather, KeyTable, Memory, Message, Outlet, Piece, QueuePair,
    Receive, SendData, SendOperation, SendRequest, Setup, Target,
};
use ferroce_types::CompletionStatus::{Flushed, RemoteAccess, Success};
use ferroce_types::{
    Access, AsyncEventKind, Completion, CompletionStatus, Instant, Mtu, QpAttributes, QpCapacity,
    QpMask, QpState, QpType, RemoteAddress, SendFlags, Sge, Tag,
};
use ferroce_wire::{Acknowledgement, Header, Nak, Operation, Psn};

const OWN: u32 = 0x11;
const PEER: u32 = 0x22;
const KEY: u32 = 0x1234;
/// Both directions start here, just before the numbers wrap.
const FIRST: u32 = 0xff_fffe;
const MTU: Mtu = Mtu::Bytes256;
const SEND: SendOperation = SendOperation::Send(Tag::None);
const REMOTE: RemoteAddress = RemoteAddress { address: 0, key: KEY };

struct Bytes(Mutex<Vec<u8>>);

impl Memory for Bytes {
    fn length(&self) -> u64 {
        self.0.lock().unwrap().len() as u64
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), Fault> {
        into.copy_from_slice(&self.0.lock().unwrap()[offset as usize..][..into.len()]);
        Ok(())
    }

    fn write(&self, offset: u64, from: &[u8]) -> Result<(), Fault> {
        self.0.lock().unwrap()[offset as usize..][..from.len()].copy_from_slice(from);
        Ok(())
    }

    fn atomic(&self, offset: u64, operation: Atomic) -> Result<u64, Fault> {
        let mut word = [0; 8];
        self.read(offset, &mut word)?;
        let found = u64::from_ne_bytes(word);
        let stored = match operation {
            Atomic::FetchAdd(add) => found.wrapping_add(add),
            Atomic::CompareSwap { compare, .. } if compare != found => found,
            Atomic::CompareSwap { swap, .. } | Atomic::Swap(swap) => swap,
        };
        self.write(offset, &stored.to_ne_bytes()).map(|()| found)
    }
}

#[derive(Default)]
struct World {
    keys: KeyTable<Bytes>,
    completions: Vec<Completion>,
    events: Vec<AsyncEventKind>,
}

impl Environment for World {
    type Memory = Bytes;
    type Address = ();

    fn now(&mut self) -> Instant {
        Instant(0)
    }

    fn keys(&self) -> &KeyTable<Bytes> {
        &self.keys
    }

    fn complete_send(&mut self, completion: Completion) {
        self.completions.push(completion);
    }

    fn complete_receive(&mut self, completion: Completion, _: bool, _: u32) {
        self.completions.push(completion);
    }

    fn take_shared_receive(&mut self, _: u32, _: &mut Receive) -> bool {
        false
    }

    fn shared_queue_domain(&mut self, _: u32) -> Option<u32> {
        None
    }

    fn raise(&mut self, event: AsyncEventKind) {
        self.events.push(event);
    }

    fn send_datagram(&mut self, (): &(), _: &Header, _: &[u8]) -> bool {
        unreachable!("an RC queue pair sends no datagrams");
    }
}

#[derive(Default)]
struct Sent(Vec<(Header, Vec<u8>)>);

impl Outlet<Bytes> for Sent {
    fn room(&mut self, wanted: u32) -> Option<u32> {
        Some(wanted)
    }

    fn transmit(
        &mut self,
        header: &Header,
        _: Mtu,
        length: u32,
        payload: impl Gather<Bytes>,
    ) -> Result<(), Fault> {
        let mut bytes = vec![0; length as usize];
        payload.read(&mut bytes).map(|()| self.0.push((*header, bytes)))
    }
}

struct Rig {
    qp: QueuePair<Bytes, ()>,
    world: World,
    memory: Arc<Bytes>,
    /// What has gone by the short cut.
    predicted: Vec<(Header, Vec<u8>)>,
}

fn psn(offset: u32) -> Psn {
    Psn::new(FIRST).after(offset)
}

fn sge(length: u32) -> [Sge; 1] {
    [Sge { address: 0, length, key: KEY }]
}

/// A packet from the peer that is a whole message.
fn packet(operation: Operation, offset: u32) -> Header {
    let (destination_qp, source_qp, psn) = (OWN, PEER, psn(offset));
    Header {
        operation,
        first: true,
        last: true,
        pkey: 0xffff,
        destination_qp,
        source_qp,
        psn,
        ..Header::default()
    }
}

/// What a message of `length` bytes stands for.
fn header(message: &Message, length: u32) -> Header {
    let Message {
        destination_qp,
        source_qp,
        pkey,
        psn,
        remote,
        immediate,
        solicited,
        ack_request,
        ..
    } = *message;
    Header {
        destination_qp,
        source_qp,
        pkey,
        psn,
        solicited,
        ack_request,
        migrated: true,
        remote: remote.unwrap_or_default(),
        dma_length: remote.map_or(0, |_| length),
        tag: immediate.map_or(Tag::None, Tag::Immediate),
        ..packet(if remote.is_some() { Operation::Write } else { Operation::Send }, 0)
    }
}

fn answer(acknowledgement: Acknowledgement, offset: u32) -> Header {
    Header { acknowledgement, ..packet(Operation::Acknowledge, offset) }
}

impl Rig {
    fn new(predicts: bool) -> Self {
        let capacity = QpCapacity {
            send_requests: 8,
            receive_requests: 8,
            send_sges: 1,
            receive_sges: 1,
            inline_bytes: 16,
        };
        let (qp_type, signal_all, shares_receives) = (QpType::Rc, false, false);
        let mut qp = QueuePair::new(Setup {
            number: OWN,
            qp_type,
            domain: 1,
            capacity,
            signal_all,
            shares_receives,
            predicts,
        });
        let (mut world, access) = (World::default(), Access::from_bits_truncate(0xf));
        let memory = Arc::new(Bytes(Mutex::new(vec![0; 1 << 15])));
        world.keys.register(1, Arc::clone(&memory), 0, access, || KEY.into()).unwrap();
        let attributes = QpAttributes {
            access,
            path_mtu: MTU,
            destination_qp: PEER,
            receive_psn: FIRST,
            send_psn: FIRST,
            min_rnr_timer: 12,
            initiator_depth: 4,
            responder_resources: 4,
            ..QpAttributes::default()
        };
        let path = QpMask::AV | QpMask::PATH_MTU | QpMask::DEST_QPN | QpMask::RQ_PSN;
        let retries = QpMask::TIMEOUT | QpMask::RETRY_CNT | QpMask::RNR_RETRY;
        for (state, mask) in [
            (QpState::Init, QpMask::ACCESS_FLAGS | QpMask::PKEY_INDEX | QpMask::PORT),
            (QpState::ReadyToReceive, path | QpMask::MAX_DEST_RD_ATOMIC | QpMask::MIN_RNR_TIMER),
            (QpState::ReadyToSend, retries | QpMask::MAX_QP_RD_ATOMIC | QpMask::SQ_PSN),
        ] {
            qp.modify(&mut world, &QpAttributes { state, ..attributes }, mask | QpMask::STATE)
                .unwrap();
        }
        Self { qp, world, memory, predicted: Vec::new() }
    }

    fn post(&mut self, id: u64, operation: SendOperation, length: u32) {
        let (data, flags) = (SendData::Registered(&sge(length)), SendFlags::SIGNALED);
        let request = SendRequest { id, operation, flags, data, target: Target::Peer };
        let send = |message: &Message, payload: Piece<'_, Bytes>| {
            let mut bytes = vec![0; payload.length()];
            payload.read_at(0, &mut bytes).unwrap();
            self.predicted.push((header(message, length), bytes));
            true
        };
        if !self.qp.post_message(&self.world.keys, &request, send) {
            self.qp.post_send(&mut self.world, &request).unwrap();
        }
    }

    fn handle(&mut self, header: Header, payload: &[u8]) {
        self.qp.handle_packet(&mut self.world, &header, Some(MTU), &payload).unwrap();
    }

    fn sent(&mut self) -> Vec<(Header, Vec<u8>)> {
        let mut sent = Sent(std::mem::take(&mut self.predicted));
        self.qp.transmit(&mut self.world, &mut sent);
        sent.0
    }

    fn requests(&mut self) -> Vec<(Operation, Psn)> {
        self.sent().iter().map(|(header, _)| (header.operation, header.psn)).collect()
    }

    fn answers(&mut self) -> Vec<(Acknowledgement, Psn)> {
        self.sent().iter().map(|(header, _)| (header.acknowledgement, header.psn)).collect()
    }

    fn completed(&mut self) -> Vec<(u64, CompletionStatus)> {
        self.world.completions.drain(..).map(|it| (it.id, it.status)).collect()
    }
}

#[test]
fn a_send_fills_a_receive_once_however_often_it_comes() {
    let mut rig = Rig::new(false);
    (1..=2).for_each(|id| rig.qp.post_receive(&mut rig.world, id, &sge(8)).unwrap());
    for completed in [&[(1, Success)][..], &[]] {
        rig.handle(packet(Operation::Send, 0), b"hello");
        assert_eq!(rig.answers(), [(Acknowledgement::PLAIN, psn(0))]);
        assert_eq!(rig.completed(), completed);
    }
    assert_eq!(&rig.memory.0.lock().unwrap()[..6], b"hello\0");
}

#[test]
fn a_gap_is_reported_once() {
    let mut rig = Rig::new(false);
    rig.handle(packet(Operation::Send, 1), b"");
    assert_eq!(rig.answers(), [(Acknowledgement::Nak(Nak::Sequence), psn(0))]);
    rig.handle(packet(Operation::Send, 2), b"");
    assert_eq!(rig.answers(), []);
}

#[test]
fn a_sender_that_found_no_receive_hears_of_the_next() {
    let mut rig = Rig::new(false);
    rig.handle(packet(Operation::Send, 0), b"");
    assert!(!rig.qp.take_acknowledgement(psn(0), 0));
    assert_eq!(rig.answers(), [(Acknowledgement::ReceiverNotReady(12), psn(0))]);
    rig.qp.post_receive(&mut rig.world, 1, &sge(8)).unwrap();
    assert_eq!(rig.answers(), [(Acknowledgement::Ack(1), psn(0).previous())]);
}

#[test]
fn a_repeated_atomic_gets_its_first_answer() {
    let mut rig = Rig::new(false);
    let add = |offset| Header { remote: REMOTE, operand: 5, ..packet(Operation::FetchAdd, offset) };
    let found = [0, 1, 0, 2].map(|offset| {
        rig.handle(add(offset), b"");
        rig.sent()[0].0.operand
    });
    assert_eq!(found, [0, 5, 0, 10]);
}

#[test]
fn a_write_beyond_its_region_changes_nothing_and_fails_the_queue_pair() {
    let mut rig = Rig::new(false);
    let remote = RemoteAddress { address: (1 << 15) - 1, key: KEY };
    rig.handle(Header { remote, dma_length: 2, ..packet(Operation::Write, 0) }, b"no");
    assert_eq!(rig.answers(), [(Acknowledgement::Nak(Nak::RemoteAccess), psn(0))]);
    assert_eq!(
        (rig.qp.state(), &*rig.world.events),
        (QpState::Error, &[AsyncEventKind::QpAccessError][..])
    );
    assert!(rig.memory.0.lock().unwrap().iter().all(|byte| *byte == 0));
}

#[test]
fn a_nak_completes_what_came_before_and_the_rest_goes_again_or_is_flushed() {
    let mut rig = Rig::new(true);
    (1..=3).for_each(|id| rig.post(id, SEND, 300));
    assert_eq!(rig.requests(), [0, 2, 4].map(|offset| (Operation::Send, psn(offset))));
    rig.handle(answer(Acknowledgement::Nak(Nak::Sequence), 3), b"");
    assert_eq!(rig.completed(), [(1, Success)]);
    let sizes: Vec<_> =
        rig.sent().iter().map(|(header, bytes)| (header.psn, bytes.len())).collect();
    assert_eq!(sizes, [(psn(3), 44), (psn(4), 300)]);
    rig.handle(answer(Acknowledgement::Nak(Nak::RemoteAccess), 3), b"");
    assert_eq!(rig.completed(), [(2, RemoteAccess), (3, Flushed)]);
}

#[test]
fn an_ack_that_skips_a_read_has_it_asked_for_again() {
    let mut rig = Rig::new(true);
    rig.post(1, SendOperation::Read(REMOTE), 8);
    rig.post(2, SEND, 8);
    let requests = rig.requests();
    rig.handle(answer(Acknowledgement::PLAIN, 1), b"");
    assert_eq!((rig.completed(), rig.requests()), (vec![], requests));
}

#[test]
fn a_local_acceptance_waits_behind_a_read() {
    let mut rig = Rig::new(true);
    rig.post(1, SendOperation::Read(REMOTE), 8);
    rig.post(2, SEND, 8);
    assert_eq!(rig.requests().len(), 2);
    rig.qp.handle_accepted(&mut rig.world, psn(2));
    assert_eq!((rig.completed(), rig.requests()), (vec![], vec![]));
    rig.handle(packet(Operation::ReadResponse, 0), &[1; 8]);
    assert_eq!(rig.completed(), [(1, Success), (2, Success)]);
}

#[test]
fn only_reads_follow_a_read_whose_data_may_be_taken_late() {
    let mut rig = Rig::new(true);
    rig.post(1, SendOperation::Read(REMOTE), 1 << 15);
    rig.post(2, SendOperation::Read(REMOTE), 8);
    rig.post(3, SendOperation::Write(REMOTE, None), 8);
    assert_eq!(rig.requests(), [0, 128].map(|offset| (Operation::ReadRequest, psn(offset))));
    rig.handle(packet(Operation::ReadResponse, 0), &[1; 1 << 15]);
    assert_eq!(rig.requests(), []);
    rig.handle(packet(Operation::ReadResponse, 128), &[1; 8]);
    assert_eq!(rig.requests(), [(Operation::Write, psn(129))]);
}

#[test]
fn prediction_sends_the_same_packets() {
    let [with, without] = [true, false].map(|predicts| {
        let mut rig = Rig::new(predicts);
        let operations =
            [SEND, SendOperation::Send(Tag::Immediate(7)), SendOperation::Write(REMOTE, Some(9))];
        for (operation, length) in operations.into_iter().flat_map(|it| [(it, 0), (it, 700)]) {
            rig.post(1, operation, length);
        }
        assert_eq!(rig.predicted.len(), if predicts { 6 } else { 0 });
        (rig.sent(), rig.qp.query(), rig.qp.traffic())
    });
    assert_eq!(with, without);
}

#[test]
fn prediction_gives_the_same_completions_and_leaves_the_unusual_alone() {
    let (mut with, mut without) = (Rig::new(true), Rig::new(false));
    let message = |offset, remote, immediate| Message {
        destination_qp: OWN,
        source_qp: PEER,
        pkey: 0xffff,
        psn: psn(offset),
        mtu: MTU,
        ack_request: true,
        remote,
        immediate,
        solicited: false,
    };
    let payload = [3; 300].as_slice();
    assert!(!with.qp.handle_message(&mut with.world, &message(0, None, None), &payload));
    for rig in [&mut with, &mut without] {
        (1..=3).for_each(|id| rig.qp.post_receive(&mut rig.world, id, &sge(300)).unwrap());
    }
    let usual = message(0, None, None);
    for unusual in [
        message(1, None, None),
        Message { source_qp: 1, ..usual },
        Message { pkey: 1, ..usual },
        Message { mtu: Mtu::Bytes4096, ..usual },
    ] {
        assert!(!with.qp.handle_message(&mut with.world, &unusual, &payload), "{unusual:?}");
    }
    for message in [usual, message(2, Some(REMOTE), None), message(4, Some(REMOTE), Some(9))] {
        assert!(with.qp.handle_message(&mut with.world, &message, &payload));
        without.handle(header(&message, 300), payload);
        assert!(without.qp.take_acknowledgement(message.psn, 300));
    }
    let [with, without] =
        [with, without].map(|mut rig| (rig.sent(), rig.qp.query(), rig.world.completions));
    assert_eq!((with.2.len(), &with), (2, &without));
}
