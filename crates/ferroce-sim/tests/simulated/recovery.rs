//! Loss, corruption, stopped peers and fairness.

use std::time::Duration;

use ferroce_engine::{SendOperation, Target};
use ferroce_sim::{Endpoint, Tuning, Weather};
use ferroce_types::CompletionStatus::Success;
use ferroce_types::{QpType, SendFlags};
use ferroce_wire::Operation;

use crate::pair::{AGES, MOMENT, OPEN, Pair, SEND, WAYS, Way, join, pattern, post, statuses};

/// A SEND, a WRITE, a READ and an atomic, which must all be done within `time`.
fn exchange(pair: &mut Pair, length: usize, time: Duration) {
    let [source, fetched] =
        [pattern(length), vec![0; length]].map(|it| pair.client.register(it, OPEN));
    let [target, word] = [length, 8].map(|length| pair.server.register(vec![0; length], OPEN));
    let (receive, found) = (pair.expect(length), pair.client.register(vec![1; 8], OPEN));
    pair.post(SEND, &[source.whole()]);
    pair.post(SendOperation::Write(target.remote(0), None), &[source.whole()]);
    pair.post(SendOperation::Read(target.remote(0)), &[fetched.whole()]);
    pair.post(SendOperation::FetchAdd(word.remote(0), 1), &[found.whole()]);
    pair.simulation.run(time);
    assert_eq!(statuses(&pair.client), [Success; 4]);
    assert_eq!(statuses(&pair.server), [Success]);
    assert!([receive, target, fetched].iter().all(|it| it.buffer.to_vec() == pattern(length)));
    assert_eq!([found, word].map(|it| it.buffer.to_vec()), [0_u64, 1].map(u64::to_ne_bytes));
}

#[test]
fn any_two_lost_packets_are_made_good_long_before_the_timeout() {
    let slow = Tuning { timeout: 17, psn: 0xff_fff0, ..Tuning::default() };
    for (first, second) in (0..16).flat_map(|first| (first..24).map(move |second| (first, second)))
    {
        println!("losing packets {first} and {second}");
        let mut pair = Pair::new(Way::Wire, QpType::Rc, &slow);
        exchange(&mut pair, 3000, MOMENT);
        pair.tap(move |place| place == first || place == second);
        exchange(&mut pair, 3000, MOMENT);
    }
}

#[test]
fn long_transfers_survive_every_fault_at_once() {
    let mut pair = Pair::new(Way::Wire, QpType::Rc, &Tuning { timeout: 17, ..Tuning::default() });
    let weather =
        Weather { loss: 10, duplication: 10, reordering: 10, corruption: 5, ..Weather::default() };
    pair.simulation.set_weather(weather);
    exchange(&mut pair, 300_000, AGES);
}

#[test]
fn nothing_is_sent_twice_on_a_sound_network() {
    let mut pair = Pair::reliable(Way::Wire);
    let seen = pair.tap(|_| false);
    exchange(&mut pair, 1 << 20, AGES);
    let seen = seen.lock().unwrap();
    let count = |operation| seen.iter().filter(|header| header.operation == operation).count();
    assert_eq!([Operation::Send, Operation::Write, Operation::ReadResponse].map(count), [1024; 3]);
    assert!(pair.simulation.is_idle());
}

#[test]
fn an_unreliable_message_with_a_gap_is_dropped_whole() {
    for lost in 0..3 {
        let mut pair = Pair::new(Way::Wire, QpType::Uc, &Tuning::default());
        pair.tap(move |place| place == lost);
        let receive = pair.expect(3000);
        for length in [3000, 2500] {
            pair.carry_out(SEND, &[pair.client.register(pattern(length), OPEN).whole()]);
        }
        assert_eq!(pair.server.poll().iter().map(|it| it.length).collect::<Vec<_>>(), [2500]);
        assert!(receive.buffer.to_vec().starts_with(&pattern(2500)));
    }
}

#[test]
fn a_stopped_local_peer_breaks_no_connection_and_costs_no_timer() {
    let mut pair = Pair::reliable(Way::Local);
    let (source, receive) = (pair.client.register(pattern(15_000), OPEN), pair.expect(15_000));
    pair.simulation.set_stopped(1, true);
    pair.post(SEND, &[source.whole()]);
    pair.simulation.run(MOMENT);
    assert!(pair.simulation.is_idle());
    pair.simulation.run(AGES);
    pair.simulation.set_stopped(1, false);
    pair.simulation.run(MOMENT);
    assert_eq!(statuses(&pair.client), [Success]);
    assert!(receive.buffer.to_vec() == pattern(15_000));
}

#[test]
fn queue_pairs_between_hosts_share_the_path_evenly() {
    let mut pair = Pair::reliable(WAYS[1]);
    let connect = |_| {
        let [client, server] = join(pair.processes.each_ref(), QpType::Rc);
        let [source, target] = [&client, &server].map(|end| end.register(vec![0; 32 << 10], OPEN));
        for _ in 0..30 {
            let write = SendOperation::Write(target.remote(0), None);
            post(&client, write, &[source.whole()], SendFlags::SIGNALED, Target::Peer).unwrap();
        }
        client
    };
    let clients: Vec<Endpoint> = (0..8).map(connect).collect();
    let mut done = [0; 8];
    while !done.contains(&30) {
        pair.simulation.run(Duration::from_micros(20));
        clients.iter().zip(&mut done).for_each(|(client, done)| *done += client.poll().len());
    }
    assert!(done.iter().all(|done| *done >= 20), "{done:?}");
}
