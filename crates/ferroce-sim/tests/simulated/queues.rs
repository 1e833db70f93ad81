//! Shared receive queues, XRC, draining, and completion events.

use ferroce_engine::{
    CompletionQueueSetup, QueuePairSetup, SharedQueueAttributes, Target, WindowKind,
};
use ferroce_sim::{Endpoint, Tuning};
use ferroce_types::CompletionStatus::{RemoteInvalidRequest, Success};
use ferroce_types::{
    AsyncEventKind, Errno, QpAttributes, QpMask, QpState, QpType, SendFlags, limits,
};

use crate::pair::{AGES, MOMENT, OPEN, Pair, SEND, WAYS, Way, only, pattern, post, statuses};

fn setup(endpoint: &Endpoint, qp_type: QpType) -> QueuePairSetup<'_, ferroce_sim::Sim> {
    QueuePairSetup {
        qp_type,
        domain: Some(&endpoint.domain),
        xrc_domain: None,
        send_completions: Some(&endpoint.completions),
        receive_completions: Some(&endpoint.completions),
        shared_queue: endpoint.shared_queue.as_ref(),
        capacity: Endpoint::CAPACITY,
        signal_all: true,
    }
}

#[test]
fn queue_pairs_draw_on_one_shared_queue_which_outlives_their_errors() {
    for way in WAYS {
        let mut pair = Pair::unconnected(way, QpType::Rc, true);
        pair.connect(&Tuning::default(), &Tuning::default());
        let queue = pair.server.shared_queue.clone().unwrap();
        (1..=3).for_each(|length| _ = pair.expect(length));
        queue.modify(None, Some(2)).unwrap();
        pair.carry_out(SEND, &[]);
        assert_eq!((only(&pair.server).id, pair.server.async_events()), (1, vec![]));
        pair.server.move_to(QpState::Error).unwrap();
        assert_eq!(pair.server.async_events(), [AsyncEventKind::LastWqeReached]);

        for end in [&mut pair.client, &mut pair.server] {
            end.qp = end.context.create_queue_pair(&setup(end, QpType::Rc)).unwrap();
        }
        pair.connect(&Tuning::default(), &Tuning::default());
        pair.carry_out(SEND, &[]);
        let got = only(&pair.server);
        assert_eq!((got.id, got.qp_number), (2, pair.server.qp.number()));
        assert_eq!(pair.server.async_events(), [AsyncEventKind::SrqLimitReached]);
        assert_eq!(queue.query().unwrap().limit, 0);
    }
}

#[test]
fn an_xrc_request_picks_its_shared_queue() {
    for way in WAYS {
        let mut pair = Pair::unconnected(way, QpType::XrcSend, false);
        let server = &mut pair.server;
        let domain = server.context.open_xrc_domain(None, true, false).unwrap();
        let sizes = SharedQueueAttributes { requests: 4, sges: 1, limit: 0 };
        let queues = [0; 2]
            .map(|_| server.domain.create_xrc_queue(&sizes, &domain, &server.completions).unwrap());
        let target =
            QueuePairSetup { xrc_domain: Some(&domain), ..setup(server, QpType::XrcReceive) };
        server.qp = server.context.create_queue_pair(&target).unwrap();
        let memory = server.register(vec![0; 3000], OPEN);
        (0..2).for_each(|index| queues[index].post(index as u64, &[memory.whole()]).unwrap());
        pair.connect(&Tuning::default(), &Tuning::default());

        let source = pair.client.register(pattern(3000), OPEN);
        for number in [queues[1].number(), queues[0].number(), 0xabcdef] {
            let target = Target::SharedQueue(number);
            post(&pair.client, SEND, &[source.whole()], SendFlags::SIGNALED, target).unwrap();
        }
        pair.simulation.run(MOMENT);
        assert_eq!(statuses(&pair.client), [Success, Success, RemoteInvalidRequest]);
        assert_eq!(pair.server.poll().iter().map(|it| it.id).collect::<Vec<_>>(), [1, 0]);
        assert!(memory.buffer.to_vec() == pattern(3000));
    }
}

#[test]
fn draining_finishes_what_has_begun_and_holds_the_rest() {
    for way in WAYS {
        let mut pair = Pair::reliable(way);
        let source = pair.client.register(pattern(300_000), OPEN);
        (0..2).for_each(|_| _ = pair.expect(300_000));
        pair.post(SEND, &[source.whole()]);
        let state = QpState::SendQueueDrained;
        let drained = QpAttributes { state, notify_drained: true, ..QpAttributes::default() };
        pair.client.qp.modify(&drained, QpMask::STATE | QpMask::EN_SQD_ASYNC_NOTIFY).unwrap();
        pair.post(SEND, &[]);
        assert!(pair.client.qp.query().unwrap().draining && pair.client.async_events().is_empty());
        pair.simulation.run(AGES);
        assert_eq!(statuses(&pair.client), [Success]);
        assert_eq!(pair.client.async_events(), [AsyncEventKind::SendQueueDrained]);
        pair.client.move_to(QpState::ReadyToSend).unwrap();
        pair.simulation.run(MOMENT);
        assert_eq!(statuses(&pair.client), [Success]);
    }
}

#[test]
fn a_reset_queue_pair_forgets_its_work_and_connects_again() {
    for way in WAYS {
        let mut pair = Pair::reliable(way);
        pair.post(SEND, &[]);
        pair.simulation.run(MOMENT);
        [&pair.client, &pair.server].iter().for_each(|end| end.move_to(QpState::Reset).unwrap());
        let tuning = Tuning { psn: 77, ..Tuning::default() };
        pair.connect(&tuning, &tuning);
        pair.expect(0);
        assert_eq!(pair.carry_out(SEND, &[]).status, Success);
        pair.simulation.run(AGES);
        assert_eq!((pair.client.poll().len(), pair.server.poll().len()), (0, 1));
    }
}

#[test]
fn a_queue_armed_for_solicited_completions_fires_once_and_only_for_those() {
    for way in WAYS {
        let mut pair = Pair::reliable(way);
        pair.server.completions.arm(true).unwrap();
        let solicited = SendFlags::SOLICITED;
        for (flags, events) in [(SendFlags::empty(), 0), (solicited, 1), (solicited, 1)] {
            pair.expect(0);
            post(&pair.client, SEND, &[], flags, Target::Peer).unwrap();
            pair.simulation.run(MOMENT);
            assert_eq!(pair.server.channel.events().waiting(), events);
        }
    }
}

#[test]
fn a_completion_queue_that_overruns_says_so_once() {
    let mut pair = Pair::unconnected(Way::Local, QpType::Uc, false);
    let client = &mut pair.client;
    client.completions =
        client.context.create_completion_queue(&CompletionQueueSetup::new(3)).unwrap();
    client.qp = client.context.create_queue_pair(&setup(client, QpType::Uc)).unwrap();
    pair.connect(&Tuning::default(), &Tuning::default());
    (0..6).for_each(|_| pair.post(SEND, &[]));
    assert_eq!(pair.client.async_events(), [AsyncEventKind::CqError]);
    assert_eq!(statuses(&pair.client), [Success; 3]);
}

#[test]
fn past_the_stated_limits_comes_a_refusal_until_something_is_destroyed() {
    let end = Pair::unconnected(Way::Local, QpType::Rc, false).client;
    let create = || end.context.create_queue_pair(&setup(&end, QpType::Rc));
    (1..limits::QUEUE_PAIRS).for_each(|_| drop(create().unwrap()));
    assert_eq!(create().err().map(|error| error.errno()), Some(Errno::ENOMEM));
    end.qp.destroy().unwrap();
    assert!(create().is_ok());

    // Regions and windows share their keys.
    let region = end.register(Vec::new(), OPEN);
    let allocate = || end.domain.allocate_window(WindowKind::Type1);
    (1..limits::MEMORY_KEYS).for_each(|_| drop(allocate().unwrap()));
    assert_eq!(allocate().err().map(|error| error.errno()), Some(Errno::ENOMEM));
    region.release();
    assert!(allocate().is_ok());
}
