//! Slow links, shallow queues, long round trips and congestion marks, with perftest's timers.

use std::collections::BTreeSet;
use std::time::Duration;

use ferroce_engine::{SendOperation, Target};
use ferroce_sim::{Bottleneck, Endpoint, Registered, Simulation, Weather};
use ferroce_types::CompletionStatus::Success;
use ferroce_types::{QpType, SendFlags};

use crate::pair::{OPEN, Pair, SEND, Way, join, pattern, post, statuses};

const MEGABITS: u64 = 50;
const LENGTH: usize = 32 << 10;

/// A queue pair that always has one request outstanding.
struct Stream {
    client: Endpoint,
    local: Registered,
    operation: SendOperation,
    done: u64,
}

impl Stream {
    fn post(&self) {
        post(
            &self.client,
            self.operation,
            &[self.local.whole()],
            SendFlags::SIGNALED,
            Target::Peer,
        )
        .unwrap();
    }
}

/// Runs `queue_pairs` streams from each of `clients` processes through one bottleneck. Returns each
/// process's percentage of the link, and how many packets the queue dropped after the first second.
fn crowd(clients: usize, queue_pairs: usize, reads: bool, link: Bottleneck) -> (Vec<u64>, u64) {
    const MILLISECONDS: u64 = 3000;
    let mut simulation = Simulation::new(1);
    let [near, far] = [1500; 2].map(|mtu| simulation.add_host(mtu));
    let crowded = if reads { near } else { far };
    simulation.set_bottleneck(crowded, link);
    let (server, mut streams) = (simulation.spawn(far), Vec::new());
    for process in (0..clients).map(|_| simulation.spawn(near)).collect::<Vec<_>>() {
        for _ in 0..queue_pairs {
            let [client, server] = join([&process, &server], QpType::Rc);
            let [local, remote] = [&client, &server].map(|end| end.register(vec![0; LENGTH], OPEN));
            let remote = remote.remote(0);
            let operation = if reads {
                SendOperation::Read(remote)
            } else {
                SendOperation::Write(remote, None)
            };
            streams.push(Stream { client, local, operation, done: 0 });
        }
    }
    streams.iter().for_each(Stream::post);
    let mut dropped_at_first = 0;
    for step in 0..MILLISECONDS / 2 {
        if step == 500 {
            dropped_at_first = simulation.overflows(crowded);
        }
        simulation.run(Duration::from_millis(2));
        for stream in &mut streams {
            for status in statuses(&stream.client) {
                assert_eq!(status, Success);
                stream.done += 1;
                stream.post();
            }
        }
    }
    let bits = |own: &[Stream]| own.iter().map(|it| it.done).sum::<u64>() * 8 * LENGTH as u64;
    let shares = streams.chunks(queue_pairs).map(|own| bits(own) / (10 * MEGABITS * MILLISECONDS));
    (shares.collect(), simulation.overflows(crowded) - dropped_at_first)
}

fn link(queue_milliseconds: u64) -> Bottleneck {
    Bottleneck {
        megabits: MEGABITS,
        queue: Duration::from_millis(queue_milliseconds),
        marking: None,
    }
}

#[test]
fn many_queue_pairs_fill_a_slow_link_without_an_error() {
    for (reads, queue) in [(false, 3), (true, 3), (false, 100), (true, 100)] {
        let (shares, _) = crowd(1, 128, reads, link(queue));
        println!("{shares:?}");
        assert!(shares[0] >= 60, "{shares:?} % with reads {reads} and a queue of {queue} ms");
    }
}

#[test]
fn clients_share_a_link_evenly_however_many_queue_pairs_they_have() {
    for reads in [false, true] {
        let (shares, _) = crowd(4, 8, reads, link(20));
        assert!(shares.iter().all(|share| (10..=35).contains(share)), "{shares:?}, reads {reads}");
    }
}

#[test]
fn marks_slow_a_sender_before_anything_is_lost() {
    for reads in [false, true] {
        let marking = Some(Duration::from_millis(3));
        let (shares, dropped) = crowd(1, 32, reads, Bottleneck { marking, ..link(12) });
        assert!(shares[0] >= 80 && dropped == 0, "{shares:?}, {dropped} lost, reads {reads}");
        assert_ne!(crowd(1, 32, reads, link(12)).1, 0);
    }
}

#[test]
fn long_round_trips_cause_no_repeats() {
    for milliseconds in [20, 45, 70, 200] {
        // The path is learnt from first contact, or else it has become slow since.
        for (is_sudden, warm_up) in [(false, 0), (true, 6)] {
            let weather =
                Weather { latency: Duration::from_millis(milliseconds) / 2, ..Weather::default() };
            let mut pair = Pair::unconnected(Way::Wire, QpType::Rc, false);
            pair.simulation.set_weather(if is_sudden { Weather::default() } else { weather });
            pair.connect(&Default::default(), &Default::default());
            pair.simulation.run(weather.latency * 4);
            pair.simulation.set_weather(weather);
            let (source, mut seen) = (pair.client.register(pattern(8), OPEN), pair.tap(|_| false));
            for turn in 0..20 {
                if turn == warm_up {
                    seen = pair.tap(|_| false);
                }
                pair.expect(8);
                pair.post(SEND, &[source.whole()]);
                pair.simulation.run(weather.latency * 3);
                assert_eq!(statuses(&pair.client), [Success]);
            }
            let seen = seen.lock().unwrap();
            let kinds: BTreeSet<_> =
                seen.iter().map(|it| (it.psn.value(), it.destination_qp)).collect();
            assert_eq!(seen.len(), kinds.len(), "at {milliseconds} ms, sudden {is_sudden}");
        }
    }
}
