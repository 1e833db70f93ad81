//! Each way in which a request fails, and what both ends are told.

use ferroce_engine::{SendOperation, Target};
use ferroce_sim::Tuning;
use ferroce_types::CompletionStatus::*;
use ferroce_types::{Access, AsyncEventKind, Errno, Mtu, QpState, QpType, SendFlags, Sge};

use crate::pair::{AGES, MOMENT, OPEN, Pair, SEND, WAYS, Way, only, pattern, post, statuses};

#[test]
fn a_message_longer_than_its_receive_fails_at_both_ends_and_flushes_the_rest() {
    for way in WAYS {
        let mut pair = Pair::reliable(way);
        let source = pair.client.register(pattern(3000), OPEN);
        pair.expect(2999);
        pair.expect(3000);
        pair.post(SEND, &[source.whole()]);
        post(&pair.client, SEND, &[], SendFlags::empty(), Target::Peer).unwrap();
        pair.simulation.run(MOMENT);
        assert_eq!(statuses(&pair.client), [RemoteInvalidRequest, Flushed]);
        assert_eq!(statuses(&pair.server), [LocalLength, Flushed]);
        assert_eq!([pair.client.qp.state(), pair.server.qp.state()], [QpState::Error; 2]);
        assert_eq!(pair.carry_out(SEND, &[]).status, Flushed);
    }
}

#[test]
fn a_bad_local_key_fails_its_request_after_those_before_it() {
    for way in WAYS {
        let mut pair = Pair::reliable(way);
        let source = pair.client.register(pattern(100), OPEN);
        pair.expect(100);
        pair.expect(100);
        pair.post(SEND, &[source.whole()]);
        pair.post(SEND, &[Sge { key: source.whole().key ^ 1, ..source.whole() }]);
        pair.post(SEND, &[source.whole()]);
        pair.simulation.run(MOMENT);
        assert_eq!(statuses(&pair.client), [Success, LocalProtection, Flushed]);
        assert_eq!(statuses(&pair.server), [Success]);
    }
}

#[test]
fn memory_that_may_not_be_written_takes_no_message_and_no_read() {
    for way in WAYS {
        let mut pair = Pair::reliable(way);
        let closed = pair.server.register(vec![0; 8], Access::empty());
        pair.server.post_receive(1, &[closed.whole()]).unwrap();
        let source = pair.client.register(pattern(8), OPEN);
        assert_eq!(pair.carry_out(SEND, &[source.whole()]).status, RemoteOperation);
        assert_eq!(only(&pair.server).status, LocalProtection);
        assert_eq!(closed.buffer.to_vec(), [0; 8]);

        let mut pair = Pair::reliable(way);
        let closed = pair.client.register(vec![0; 8], Access::empty());
        let read = SendOperation::Read(pair.server.register(pattern(8), OPEN).remote(0));
        assert_eq!(pair.carry_out(read, &[closed.whole()]).status, LocalProtection);
        assert_eq!(closed.buffer.to_vec(), [0; 8]);
    }
}

#[test]
fn a_write_to_a_hole_is_an_error_completion() {
    for way in WAYS {
        let mut pair = Pair::reliable(way);
        let [source, target] =
            [&pair.client, &pair.server].map(|end| end.register(pattern(8), OPEN));
        target.buffer.unmap();
        let write = SendOperation::Write(target.remote(0), None);
        assert_eq!(pair.carry_out(write, &[source.whole()]).status, RemoteOperation);
        assert_eq!(pair.server.async_events(), [AsyncEventKind::QpFatal]);
    }
}

#[test]
fn an_atomic_must_be_aligned_and_have_eight_bytes() {
    for way in WAYS {
        for (offset, length, status) in [(4, 8, RemoteInvalidRequest), (0, 4, LocalLength)] {
            let mut pair = Pair::reliable(way);
            let word = pair.server.register(vec![0; 16], OPEN);
            let result = pair.client.register(vec![0; length], OPEN);
            let add = SendOperation::FetchAdd(word.remote(offset), 1);
            assert_eq!(pair.carry_out(add, &[result.whole()]).status, status);
            assert_eq!(word.buffer.to_vec(), [0; 16]);
        }
    }
}

#[test]
fn path_mtus_that_differ_give_an_error_and_no_wrong_data() {
    for way in WAYS {
        let mut pair = Pair::unconnected(way, QpType::Rc, false);
        pair.connect(&Tuning::default(), &Tuning { mtu: Mtu::Bytes512, ..Tuning::default() });
        let source = pair.client.register(pattern(3000), OPEN);
        pair.expect(3000);
        assert_eq!(pair.carry_out(SEND, &[source.whole()]).status, RemoteInvalidRequest);
        assert_eq!(statuses(&pair.server), [Flushed]);
    }
}

#[test]
fn another_host_says_that_it_has_destroyed_the_peer() {
    for way in WAYS {
        let mut pair = Pair::reliable(way);
        pair.simulation.run(MOMENT);
        pair.server.qp.destroy().unwrap();
        pair.post(SEND, &[]);
        // The retries take 540 ms.
        pair.simulation.run(if way == Way::Wire { 20 } else { 60 } * MOMENT);
        assert_eq!(statuses(&pair.client), [RetryExceeded]);
    }
}

#[test]
fn a_peer_that_is_in_error_reset_or_dead_exhausts_the_retries() {
    let endings: [fn(&mut Pair); 3] = [
        |pair| pair.server.move_to(QpState::Error).unwrap(),
        |pair| pair.server.move_to(QpState::Reset).unwrap(),
        |pair| pair.simulation.kill(1),
    ];
    for (way, end) in WAYS.into_iter().flat_map(|way| endings.map(|end| (way, end))) {
        let mut pair = Pair::reliable(way);
        end(&mut pair);
        pair.post(SEND, &[]);
        // Eight timeouts of 67 ms.
        pair.simulation.run(50 * MOMENT);
        assert_eq!(pair.client.poll(), []);
        pair.simulation.run(10 * MOMENT);
        assert_eq!(statuses(&pair.client), [RetryExceeded]);
    }
}

#[test]
fn sequence_numbers_that_do_not_agree_exhaust_the_retries() {
    for (way, psn) in WAYS.into_iter().flat_map(|way| [(way, 1000), (way, 3000)]) {
        for atomic in [false, true] {
            let mut pair = Pair::unconnected(way, QpType::Rc, false);
            let [client, server] = [2000, psn].map(|psn| Tuning { psn, ..Tuning::default() });
            pair.connect(&client, &server);
            let [local, remote] =
                [&pair.client, &pair.server].map(|end| end.register(pattern(8), OPEN));
            let add = SendOperation::FetchAdd(remote.remote(0), 1);
            pair.post(if atomic { add } else { SEND }, &[local.whole()]);
            pair.simulation.run(AGES);
            assert_eq!(statuses(&pair.client), [RetryExceeded]);
        }
    }
}

#[test]
fn a_missing_receive_is_waited_for_as_often_as_was_asked() {
    for way in WAYS {
        let mut pair = Pair::new(way, QpType::Rc, &Tuning { rnr_retry: 2, ..Tuning::default() });
        pair.post(SEND, &[]);
        // Two waits of 41 ms.
        pair.simulation.run(8 * MOMENT);
        assert_eq!(pair.client.poll(), []);
        pair.simulation.run(MOMENT);
        assert_eq!(statuses(&pair.client), [RnrRetryExceeded]);

        let mut pair = Pair::new(way, QpType::Rc, &Tuning { rnr_timer: 0, ..Tuning::default() });
        pair.post(SEND, &[]);
        pair.simulation.run(AGES);
        pair.expect(0);
        pair.simulation.run(MOMENT);
        assert_eq!([statuses(&pair.client), statuses(&pair.server)], [[Success]; 2]);
    }
}

#[test]
fn what_cannot_be_posted_is_refused_at_once() {
    let errno = |pair: &Pair, operation, sges: &[Sge]| {
        let outcome = post(&pair.client, operation, sges, SendFlags::empty(), Target::Peer);
        outcome.err().map(|error| error.errno())
    };
    let mut pair = Pair::unconnected(WAYS[0], QpType::Uc, false);
    assert_eq!(errno(&pair, SEND, &[]), Some(Errno::EINVAL));
    assert_eq!(pair.client.post_receive(1, &[]).unwrap_err().errno(), Errno::EINVAL);
    pair.connect(&Tuning::default(), &Tuning::default());
    assert_eq!(errno(&pair, SendOperation::Read(Default::default()), &[]), Some(Errno::EINVAL));
    assert_eq!(errno(&pair, SEND, &[Sge::default(); 33]), Some(Errno::EINVAL));
    let huge = Sge { length: (1 << 31) + 1, ..Sge::default() };
    assert_eq!(errno(&pair, SEND, &[huge]), Some(Errno::EINVAL));
    // Unsignalled requests keep their slots.
    (0..31).for_each(|_| assert_eq!(errno(&pair, SEND, &[]), None));
    pair.simulation.run(MOMENT);
    assert_eq!(errno(&pair, SEND, &[]), Some(Errno::ENOMEM));
}

#[test]
fn an_unreliable_sender_survives_a_local_error_and_never_hears_of_a_remote_one() {
    for way in WAYS {
        let mut pair = Pair::new(way, QpType::Uc, &Tuning::default());
        let source = pair.client.register(pattern(8), OPEN);
        let write = SendOperation::Write(Default::default(), None);
        assert_eq!(pair.carry_out(write, &[source.whole()]).status, Success);
        assert_eq!(pair.carry_out(SEND, &[source.part(1, 8)]).status, LocalProtection);
        assert_eq!(pair.client.qp.state(), QpState::SendQueueError);
        pair.client.move_to(QpState::ReadyToSend).unwrap();
        pair.expect(8);
        assert_eq!(pair.carry_out(SEND, &[source.whole()]).status, Success);
        assert_eq!(statuses(&pair.server), [Success]);
    }
}

#[test]
fn a_lost_device_flushes_its_work() {
    for way in WAYS {
        let mut pair = Pair::reliable(way);
        pair.expect(8);
        pair.simulation.set_up(pair.processes[1].host, false);
        assert_eq!(statuses(&pair.server), [Flushed]);
        assert_eq!(pair.server.async_events(), [AsyncEventKind::DeviceFatal]);
    }
}
