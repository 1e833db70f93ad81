//! Every operation, when all goes well.

use ferroce_engine::{SendData, SendOperation, SendRequest, Target};
use ferroce_sim::Tuning;
use ferroce_types::CompletionStatus::Success;
use ferroce_types::{Access, CompletionOpcode, QpType, RemoteAddress, SendFlags, Tag};

use crate::pair::{MOMENT, OPEN, Pair, SEND, WAYS, only, pattern, post, statuses};

const LENGTHS: [usize; 9] = [0, 1, 1023, 1024, 1025, 4096, 20_001, 65_537, 300_000];

#[test]
fn sends_and_writes_of_every_size_arrive_across_the_wrap() {
    for (way, qp_type) in WAYS.into_iter().flat_map(|way| [(way, QpType::Rc), (way, QpType::Uc)]) {
        let mut pair = Pair::new(way, qp_type, &Tuning { psn: 0xff_ffd0, ..Tuning::default() });
        for length in LENGTHS {
            let source = pair.client.register(pattern(length), Access::empty());
            let receive = pair.expect(length);
            let sent = pair.carry_out(SendOperation::Send(Tag::Immediate(5)), &[source.whole()]);
            assert_eq!((sent.id, sent.status, sent.opcode), (7, Success, CompletionOpcode::Send));
            let got = only(&pair.server);
            assert_eq!(
                (got.status, got.length, got.tag),
                (Success, length as u32, Tag::Immediate(5))
            );
            assert!(receive.buffer.to_vec() == pattern(length));

            let target = pair.server.register(vec![0; length], OPEN);
            pair.expect(0);
            let write = SendOperation::Write(target.remote(0), Some(6));
            assert_eq!(pair.carry_out(write, &[source.whole()]).status, Success);
            let got = only(&pair.server);
            assert_eq!((got.opcode, got.length), (CompletionOpcode::ReceiveWrite, length as u32));
            assert!(target.buffer.to_vec() == pattern(length));
        }
    }
}

#[test]
fn reads_of_every_size_are_scattered_across_the_wrap() {
    for way in WAYS {
        let mut pair = Pair::new(way, QpType::Rc, &Tuning { psn: 0xff_ffd0, ..Tuning::default() });
        for length in LENGTHS {
            let source = pair.server.register(pattern(length), Access::REMOTE_READ);
            let parts = [length / 3, 0, length - length / 3]
                .map(|length| pair.client.register(vec![0; length], Access::LOCAL_WRITE));
            let sges = parts.each_ref().map(|part| part.whole());
            let done = pair.carry_out(SendOperation::Read(source.remote(0)), &sges);
            assert_eq!((done.status, done.length), (Success, length as u32));
            assert!(parts.map(|part| part.buffer.to_vec()).concat() == pattern(length));
        }
        assert_eq!(pair.server.poll(), []);
    }
}

#[test]
fn atomics_return_what_they_found() {
    for way in WAYS {
        let mut pair = Pair::reliable(way);
        let word = pair.server.register(u64::MAX.to_ne_bytes().into(), OPEN);
        let (result, remote) = (pair.client.register(vec![0; 8], OPEN), word.remote(0));
        for (operation, found) in [
            (SendOperation::FetchAdd(remote, 3), u64::MAX),
            (SendOperation::CompareSwap { remote, compare: 1, swap: 8 }, 2),
            (SendOperation::CompareSwap { remote, compare: 2, swap: 9 }, 2),
        ] {
            assert_eq!(pair.carry_out(operation, &[result.whole()]).status, Success);
            assert_eq!(result.buffer.to_vec(), found.to_ne_bytes());
        }
        assert_eq!(word.buffer.to_vec(), 9_u64.to_ne_bytes());
    }
}

#[test]
fn empty_reads_and_writes_need_no_key() {
    for way in WAYS {
        let mut pair = Pair::reliable(way);
        let nowhere = RemoteAddress::default();
        assert_eq!(pair.carry_out(SendOperation::Write(nowhere, None), &[]).status, Success);
        assert_eq!(pair.carry_out(SendOperation::Read(nowhere), &[]).status, Success);
    }
}

#[test]
fn inline_data_is_taken_at_once() {
    for way in WAYS {
        let mut pair = Pair::reliable(way);
        let data = SendData::Inline(&[b"in", b"", b"line"]);
        let (flags, target) = (SendFlags::SIGNALED, Target::Peer);
        let request = SendRequest { id: 1, operation: SEND, flags, data, target };
        pair.client.qp.post_send(&request).unwrap();
        pair.simulation.run(MOMENT);
        let receive = pair.expect(6);
        pair.simulation.run(MOMENT);
        assert_eq!(statuses(&pair.client), [Success]);
        assert_eq!(receive.buffer.to_vec(), b"inline");
    }
}

#[test]
fn a_fenced_send_carries_what_the_read_before_it_fetched() {
    for way in WAYS {
        let mut pair = Pair::reliable(way);
        let source = pair.server.register(pattern(9000), OPEN);
        let (relay, receive) = (pair.client.register(vec![0; 9000], OPEN), pair.expect(9000));
        pair.post(SendOperation::Read(source.remote(0)), &[relay.whole()]);
        post(&pair.client, SEND, &[relay.whole()], SendFlags::FENCE, Target::Peer).unwrap();
        pair.simulation.run(MOMENT);
        assert!(receive.buffer.to_vec() == pattern(9000));
    }
}

#[test]
fn a_read_is_served_before_the_write_behind_it() {
    for way in WAYS {
        let mut pair = Pair::reliable(way);
        let shared = pair.server.register(pattern(2000), OPEN);
        let [fetched, zeros] = [0; 2].map(|_| pair.client.register(vec![0; 2000], OPEN));
        pair.post(SendOperation::Read(shared.remote(0)), &[fetched.whole()]);
        pair.post(SendOperation::Write(shared.remote(0), None), &[zeros.whole()]);
        pair.simulation.run(MOMENT);
        assert_eq!(statuses(&pair.client), [Success; 2]);
        assert!(fetched.buffer.to_vec() == pattern(2000));
    }
}

#[test]
fn a_list_keeps_its_order_and_its_inline_bytes_though_the_receiver_is_late() {
    for way in WAYS {
        let mut pair = Pair::reliable(way);
        let shared = pair.server.register(vec![0; 17], OPEN);
        let fetched = pair.client.register(vec![0; 17], OPEN);
        let (flags, target, lengths) = (SendFlags::SIGNALED, Target::Peer, [0, 1, 16, 17]);
        let posted = pair.client.qp.sends(|list| {
            let mut post = |operation, data: SendData<'_>| {
                list.post(&SendRequest { id: 0, operation, flags, data, target })
            };
            lengths.iter().try_for_each(|&it| post(SEND, SendData::Inline(&[&pattern(it)])))?;
            post(SendOperation::Write(shared.remote(0), None), SendData::Inline(&[&[1; 17]]))?;
            post(SendOperation::Read(shared.remote(0)), SendData::Registered(&[fetched.whole()]))?;
            post(SEND, SendData::Inline(&[&pattern(5)]))
        });
        posted.unwrap();
        pair.simulation.run(MOMENT);
        let receives = [0, 1, 16, 17, 5].map(|length| (length, pair.expect(length)));
        pair.simulation.run(10 * MOMENT);
        assert_eq!(statuses(&pair.client), [Success; 7]);
        assert_eq!(fetched.buffer.to_vec(), [1; 17]);
        for (length, receive) in receives {
            assert_eq!(receive.buffer.to_vec(), pattern(length));
        }
    }
}
