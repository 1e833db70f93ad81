//! No peer reaches memory that it was not given.

use ferroce_engine::{Binding, DropCause, SendOperation, Target, WindowKind};
use ferroce_sim::{Registered, Tuning};
use ferroce_types::CompletionStatus::{self, *};
use ferroce_types::{Access, AsyncEventKind, Errno, QpType, RemoteAddress, SendFlags, Tag};
use ferroce_wire::{Header, Operation, Psn, packet};

use crate::pair::{AGES, MOMENT, OPEN, Pair, WAYS, Way, endpoint, only, pattern, post, statuses};

type Operate = fn(RemoteAddress) -> SendOperation;

const OPERATIONS: [(Operate, Access); 3] = [
    (|remote| SendOperation::Write(remote, None), Access::REMOTE_WRITE),
    (SendOperation::Read, Access::REMOTE_READ),
    (|remote| SendOperation::FetchAdd(remote, 1), Access::REMOTE_ATOMIC),
];

/// Tries an access of 8 bytes, and checks that a refused one moves no byte either way.
fn attempt(pair: &mut Pair, operation: SendOperation, target: &Registered) -> CompletionStatus {
    let (local, before) = (pair.client.register(vec![7; 8], OPEN), target.buffer.to_vec());
    let status = pair.carry_out(operation, &[local.whole()]).status;
    assert!(
        status == Success || target.buffer.to_vec() == before && local.buffer.to_vec() == [7; 8]
    );
    status
}

#[test]
fn a_key_opens_only_its_range_with_its_rights_in_its_domain_while_it_lasts() {
    for (way, (operate, right)) in WAYS.into_iter().flat_map(|way| OPERATIONS.map(|it| (way, it))) {
        for flaw in ["key", "slot", "before", "after", "wrap", "right", "domain", "deregistered"] {
            let mut pair = Pair::reliable(way);
            let mut target = pair.server.register(pattern(60), OPEN);
            assert_eq!(attempt(&mut pair, operate(target.remote(48)), &target), Success);
            match flaw {
                "right" => target = pair.server.register(pattern(60), OPEN - right),
                "domain" => {
                    let other = pair.server.context.allocate_domain().unwrap();
                    target = Registered::new(&other, pattern(60), OPEN);
                }
                "deregistered" => target.release(),
                _ => {}
            }
            let mut remote = target.remote(0);
            match flaw {
                "key" => remote.key ^= 1,
                "slot" => remote.key ^= 0x100,
                "before" => remote.address -= 8,
                "after" => remote.address += 56,
                "wrap" => remote.address = u64::MAX - 7,
                _ => {}
            }
            assert_eq!(attempt(&mut pair, operate(remote), &target), RemoteAccess, "{flaw}");
            assert_eq!(pair.server.async_events(), [AsyncEventKind::QpAccessError]);
        }
    }
}

#[test]
fn a_queue_pair_needs_the_right_too() {
    for (way, (operate, right)) in WAYS.into_iter().flat_map(|way| OPERATIONS.map(|it| (way, it))) {
        let tuning = Tuning { access: Tuning::default().access - right, ..Tuning::default() };
        let mut pair = Pair::new(way, QpType::Rc, &tuning);
        let target = pair.server.register(pattern(8), OPEN);
        assert_eq!(attempt(&mut pair, operate(target.remote(0)), &target), RemoteInvalidRequest);
    }
}

#[test]
fn deregistration_at_any_moment_of_a_transfer_ends_all_access() {
    for way in WAYS {
        for (reads, side, steps) in (0..240).map(|case| (case % 2 == 0, case / 2 % 2, case / 4)) {
            let mut pair = Pair::reliable(way);
            let memory =
                [&pair.client, &pair.server].map(|end| end.register(pattern(70_000), OPEN));
            let operate = OPERATIONS[usize::from(reads)].0;
            pair.post(operate(memory[1].remote(0)), &[memory[0].whole()]);
            let deadline = pair.simulation.now() + MOMENT;
            (0..steps).for_each(|_| _ = pair.simulation.step(deadline));
            // From here on any access is a panic.
            memory[side].release();
            pair.simulation.run(AGES);
            let status = only(&pair.client).status;
            // A revoked loan is a lost response, and its sender is then in error.
            let revoked = (way, reads, status) == (Way::Local, true, RetryExceeded);
            let expected = [Success, [LocalProtection, RemoteAccess][side]];
            assert!(expected.contains(&status) || revoked, "{status:?}");
        }
    }
}

#[test]
fn only_the_peers_address_may_write() {
    let mut pair = Pair::reliable(Way::Wire);
    let target = pair.server.register(vec![0; 4], OPEN);
    let header = Header {
        operation: Operation::Write,
        first: true,
        last: true,
        pkey: 0xffff,
        destination_qp: pair.server.qp.number(),
        psn: Psn::new(Tuning::default().psn),
        remote: target.remote(0),
        dma_length: 4,
        ..Header::default()
    };
    let [client, server] = &pair.processes;
    for (source, expected) in [([192, 0, 2, 9].into(), [0; 4]), (client.address(false), [1; 4])] {
        pair.simulation.inject(server, source, packet::emit(&header, &[1; 4]));
        pair.simulation.run(MOMENT);
        assert_eq!(target.buffer.to_vec(), expected);
        assert_eq!(server.engine.drops().total(DropCause::WrongAddress), 1);
    }
}

#[test]
fn only_the_peers_queue_pair_may_write_on_one_host() {
    let mut pair = Pair::reliable(Way::Local);
    let target = pair.server.register(vec![0; 4], OPEN);
    let stranger = endpoint(&pair.processes[0], QpType::Rc, false);
    stranger.connect(pair.processes[1].address(false), pair.server.qp.number(), &Tuning::default());
    let source = stranger.register(vec![1; 4], OPEN);
    let write = SendOperation::Write(target.remote(0), None);
    post(&stranger, write, &[source.whole()], SendFlags::SIGNALED, Target::Peer).unwrap();
    pair.simulation.run(AGES);
    assert_eq!((statuses(&stranger), target.buffer.to_vec()), (vec![RetryExceeded], vec![0; 4]));
}

/// Has the server carry out a request that sends no packet.
fn on_server(pair: &Pair, operation: SendOperation) -> CompletionStatus {
    post(&pair.server, operation, &[], SendFlags::SIGNALED, Target::Peer).unwrap();
    only(&pair.server).status
}

/// A writable window on the bytes 16 to 32.
fn binding(target: &Registered, key: u32) -> Binding {
    let RemoteAddress { address, key: region_key } = target.remote(16);
    Binding { key, region_key, address, length: 16, access: Access::REMOTE_WRITE }
}

#[test]
fn a_window_opens_only_its_part_until_it_is_closed() {
    for way in WAYS {
        for ending in ["outside", "rebound", "invalidated", "invalidated by the peer", "destroyed"]
        {
            let mut pair = Pair::reliable(way);
            let target =
                pair.server.register(vec![0; 64], Access::LOCAL_WRITE | Access::WINDOW_BIND);
            let kind = if ending == "rebound" { WindowKind::Type1 } else { WindowKind::Type2 };
            let window = pair.server.domain.allocate_window(kind).unwrap();
            let key = window.key() ^ 1;
            assert_eq!(on_server(&pair, SendOperation::BindWindow(binding(&target, key))), Success);
            assert_eq!(target.region.destroy().unwrap_err().errno(), Errno::EBUSY);
            let write = |at| SendOperation::Write(RemoteAddress { key, ..target.remote(at) }, None);
            assert_eq!(attempt(&mut pair, write(24), &target), Success);
            assert_eq!(target.buffer.to_vec()[23..33], [0, 7, 7, 7, 7, 7, 7, 7, 7, 0]);
            match ending {
                "rebound" => {
                    let again = SendOperation::BindWindow(binding(&target, key ^ 2));
                    assert_eq!(on_server(&pair, again), Success);
                }
                "invalidated" => {
                    assert_eq!(on_server(&pair, SendOperation::LocalInvalidate(key)), Success);
                }
                "invalidated by the peer" => {
                    pair.expect(0);
                    pair.carry_out(SendOperation::Send(Tag::Invalidate(key)), &[]);
                    assert_eq!(only(&pair.server).tag, Tag::Invalidate(key));
                }
                "destroyed" => window.destroy().unwrap(),
                _ => {}
            }
            let offset = if ending == "outside" { 25 } else { 16 };
            assert_eq!(attempt(&mut pair, write(offset), &target), RemoteAccess, "{ending}");
        }
    }
}

#[test]
fn a_read_never_sees_what_was_written_after_its_window_closed() {
    const LENGTH: usize = 70_000;
    for steps in 0..20 {
        let mut pair = Pair::reliable(Way::Local);
        let sink = pair.client.register(vec![0; LENGTH], OPEN);
        let source = pair.server.register(vec![1; LENGTH], OPEN);
        let window = pair.server.domain.allocate_window(WindowKind::Type2).unwrap();
        let (key, start) = (window.key() ^ 1, source.remote(0));
        let (address, length, access) = (start.address, LENGTH as u64, Access::REMOTE_READ);
        let binding = Binding { key, region_key: start.key, address, length, access };
        assert_eq!(on_server(&pair, SendOperation::BindWindow(binding)), Success);
        pair.post(SendOperation::Read(RemoteAddress { key, address }), &[sink.whole()]);
        let deadline = pair.simulation.now() + MOMENT;
        (0..steps).for_each(|_| _ = pair.simulation.step(deadline));
        assert_eq!(on_server(&pair, SendOperation::LocalInvalidate(key)), Success);
        source.buffer.with(|bytes| bytes.fill(2));
        pair.simulation.run(AGES);
        assert!(!sink.buffer.to_vec().contains(&2), "after {steps} steps");
    }
}

#[test]
fn a_window_cannot_give_more_than_its_region_allows() {
    for (access, length) in [(Access::LOCAL_WRITE, 64), (Access::WINDOW_BIND, 64), (OPEN, 31)] {
        let pair = Pair::reliable(Way::Local);
        let target = pair.server.register(vec![0; length], access);
        let key = pair.server.domain.allocate_window(WindowKind::Type2).unwrap().key();
        assert_eq!(on_server(&pair, SendOperation::BindWindow(binding(&target, key))), WindowBind);
    }
}
