//! Loss, duplicates, slow programs, stale connections and corrupt messages.

use std::collections::BTreeMap;

use ferroce_types::Errno;
use ferroce_types::cm::EventKind::{
    ConnectRequest, ConnectResponse, Disconnected, Established, Rejected, TimewaitExit, Unreachable,
};
use ferroce_types::cm::PortSpace::{Tcp, Udp};
use ferroce_wire::mad::Message;

use crate::call;
use crate::host::random;
use crate::world::{ANY, SERVER, TIMED_OUT, World, errno, offer};

#[test]
fn unanswered_requests_are_sent_sixteen_times() {
    for (space, name, interval) in [(Tcp, "REQ", 4608), (Udp, "SIDR_REQ", 4096)] {
        let mut world = World { loss: 100, ..World::new() };
        world.client.connect(space, SERVER);
        world.settle();
        assert_eq!(world.log, (0..16).map(|count| (name, count * interval)).collect::<Vec<_>>());
        assert_eq!(world.milliseconds(), 16 * interval);
        world.client.expect(Unreachable, TIMED_OUT);
    }
}

#[test]
fn an_unanswered_reply_or_dreq_times_out() {
    let mut world = World::new().listening();
    let (client, _) = world.establish(SERVER);
    let (_, server) = world.respond(SERVER);
    world.loss = 100;
    world.settle();
    assert_eq!(
        (world.server.expect(Unreachable, TIMED_OUT).id, world.milliseconds()),
        (server, 65_536)
    );

    call!(world.client, disconnect(client)).unwrap();
    world.settle();
    assert_eq!(world.milliseconds(), 65_536 + 16 * 4608 + 512);
    world.client.expect(Disconnected, TIMED_OUT);
    world.client.expect(TimewaitExit, 0);
}

#[test]
fn slow_programs_earn_more_time_with_one_mra() {
    let mut world = World::new().listening();
    let (client, server) = world.request(Tcp, SERVER);
    assert_eq!(world.step(), ["REQ", "MRA"]);
    assert_eq!(world.step(), ["REQ", "MRA"]);
    assert_eq!(world.milliseconds(), 4608 + 66_048);
    world.server.expect_nothing();
    world.server.accept(server).unwrap();
    world.deliver();
    assert_eq!(world.step(), ["REP", "MRA"]);
    assert_eq!(world.deadline().unwrap().0 / 1_000_000, world.milliseconds() + 66_048);
    world.client.expect(ConnectResponse, 0);
    call!(world.client, establish(client)).unwrap();
    world.deliver();
    world.server.expect(Established, 0);
}

#[test]
fn a_stopped_process_of_this_host_gets_the_time_of_an_mra() {
    let mut world = World { loss: 100, ..World::on_one_host() };
    world.client.connect(Tcp, SERVER);
    world.settle();
    assert_eq!(world.milliseconds(), 16 * 4608 + 15 * 66_048);
    world.client.expect(Unreachable, TIMED_OUT);
}

#[test]
fn a_lost_rtu_or_drep_is_sent_again() {
    let mut world = World::new().listening();
    let (client, server) = world.respond(SERVER);
    call!(world.client, establish(client)).unwrap();
    world.client.sent();
    assert_eq!(world.step(), ["REP", "RTU"]);
    world.server.expect(Established, 0);

    call!(world.client, disconnect(client)).unwrap();
    world.deliver();
    call!(world.server, destroy_id(server)).unwrap();
    world.server.sent();
    assert_eq!(world.step(), ["DREQ", "DREP"]);
    world.client.expect(Disconnected, 0);
}

#[test]
fn a_repeated_request_is_ignored_after_the_reply_and_new_after_a_reject() {
    let mut world = World::new().listening();
    world.client.connect(Tcp, SERVER);
    let request = world.client.sent();
    world.server.receive(&request).unwrap();
    let first = world.server.request().id;
    call!(world.server, reject(first, 0, &[])).unwrap();
    world.server.sent();
    world.server.receive(&request).unwrap();
    let second = world.server.request().id;
    world.server.accept(second).unwrap();
    world.server.receive(&request).unwrap();
    assert_eq!(world.deliver(), ["REP"]);
    world.server.expect_nothing();
}

#[test]
fn a_stale_request_is_refused_and_ends_the_old_connection() {
    let mut world = World::new().listening();
    world.establish(SERVER);
    world.client = World::new().client;
    world.client.host.seed = 99;
    world.client.connect(Tcp, SERVER);
    assert_eq!(world.deliver(), ["REQ", "REJ", "DREQ", "DREP"]);
    world.client.expect(Rejected, 10);
    world.server.expect(Disconnected, 0);
    let again = world.client.resolved(Tcp, SERVER);
    call!(world.client, connect(again, &offer(3 << 20 | 1, &[]))).unwrap();
    world.deliver();
    world.server.request();
}

#[test]
fn a_stale_reply_is_refused_and_ends_the_old_connection() {
    let mut world = World::new().listening();
    let (_, old) = world.establish(SERVER);
    let (_, new) = world.request(Tcp, SERVER);
    call!(world.server, accept(new, &offer(2 << 20 | 1, &[]))).unwrap();
    assert_eq!(world.deliver(), ["REP", "REJ", "DREQ"]);
    assert_eq!(world.server.expect(Rejected, 10).id, new);
    assert_eq!(world.server.expect(Disconnected, 0).id, old);
}

#[test]
fn a_dreq_for_another_queue_pair_is_dropped() {
    let mut world = World::new().listening();
    let (client, _) = world.establish(SERVER);
    call!(world.client, disconnect(client)).unwrap();
    let request = world.client.sent().edit(|message| {
        let Message::DisconnectRequest(request) = message else { panic!() };
        request.remote_qp += 1;
    });
    assert_eq!(errno(world.server.receive(&request)), Errno::EPROTO);
    world.server.expect_nothing();
}

#[test]
fn connections_come_and_go_through_loss_and_duplication() {
    for seed in 0..20 {
        let mut world = World { loss: 20, duplication: 30, seed, ..World::new().listening() };
        for _ in 0..20 {
            world.client.connect(Tcp, SERVER);
        }
        let mut histories = BTreeMap::<_, Vec<_>>::new();
        world.deliver();
        loop {
            let client = world.client.manager.poll_event().map(|event| (true, event));
            let Some((active, event)) =
                client.or_else(|| Some((false, world.server.manager.poll_event()?)))
            else {
                if world.deliver().is_empty() && world.deadline().map(|_| world.step()).is_none() {
                    break;
                }
                continue;
            };
            histories.entry((active, event.id)).or_default().push((event.kind, event.status));
            let side = if active { &mut world.client } else { &mut world.server };
            match event.kind {
                ConnectRequest => side.accept(event.id),
                ConnectResponse => call!(side, establish(event.id)),
                Established | Disconnected => call!(side, disconnect(event.id)),
                _ => call!(side, destroy_id(event.id)).map(drop),
            }
            .unwrap();
        }
        assert_eq!(histories.len(), 40, "seed {seed}");
        for ((active, _), history) in histories {
            let start: &[_] =
                if active { &[ConnectResponse] } else { &[ConnectRequest, Established] };
            let expected = start.iter().chain(&[Disconnected, TimewaitExit]).map(|&kind| (kind, 0));
            assert_eq!(history, expected.collect::<Vec<_>>(), "seed {seed}");
        }
    }
}

#[test]
fn corrupt_and_replayed_messages_leave_nothing_behind() {
    for mut seed in 0..30 {
        let mut world = World::new().listening();
        world.server.listen(Udp, ANY, 2);
        let mut seen = Vec::new();
        let mut ids = [Vec::new(), Vec::new()];
        for _ in 0..600 {
            let mut pick = |limit: usize| random(&mut seed) as usize % limit;
            for (index, side) in [&mut world.client, &mut world.server].into_iter().enumerate() {
                ids[index]
                    .extend(std::iter::from_fn(|| side.manager.poll_event()).map(|event| event.id));
                seen.extend(side.host.outbox.iter().map(|packet| (1 - index, packet.clone())));
            }
            world.deliver();
            let index = pick(2);
            let action = pick(12);
            if action < 4 && !seen.is_empty() {
                let (index, mut packet) = seen[pick(seen.len())].clone();
                for _ in 0..action {
                    packet.mad[17 + pick(160)] ^= 1 << pick(8);
                }
                _ = if index == 0 { &mut world.client } else { &mut world.server }.receive(&packet);
                continue;
            }
            let side = if index == 0 { &mut world.client } else { &mut world.server };
            match (action, ids[index].iter().rev().nth(pick(3)).copied()) {
                (4, _) => {
                    while world.client.manager.poll_event().is_some() {}
                    world.client.connect([Tcp, Tcp, Udp][pick(3)], SERVER);
                }
                (5 | 6, Some(id)) if index == 0 => _ = call!(side, establish(id)),
                (5 | 6, Some(id)) => _ = side.accept(id),
                (7, Some(id)) => _ = call!(side, disconnect(id)),
                (8, Some(id)) => _ = call!(side, destroy_id(id)),
                (9, Some(id)) => side.manager.handle_request_read(id),
                (10, Some(id)) if pick(4) == 0 => call!(side, handle_peer_loss(id)),
                _ => _ = world.deadline().map(|_| world.step()),
            }
        }
        assert!(ids.iter().all(|ids| ids.len() > 10));
        call!(world.client, shutdown());
        call!(world.server, shutdown());
        assert_eq!((world.deadline(), &world.server.host.claims), (None, &vec![]));
    }
}
