//! Several processes and users on each of two hosts, of which some stop, come and go.

use std::time::Duration;

use ferroce_engine::{DropCause, Link, Platform, SendOperation, Target};
use ferroce_sim::{Endpoint, Process, QKEY, Random, Simulation, Tuning, Weather};
use ferroce_transport::Outlet;
use ferroce_types::CompletionStatus::{self, RetryExceeded, Success};
use ferroce_types::{Mtu, QpType, SendFlags};
use ferroce_wire::{Header, Psn};

use crate::pair::{MOMENT, OPEN, SEND, join, post, statuses};

const SECOND: Duration = Duration::from_secs(1);

fn two_hosts(seed: u64, weather: Weather) -> Simulation {
    let mut simulation = Simulation::new(seed);
    simulation.set_weather(weather);
    simulation.add_host(1500);
    simulation.add_host(1500);
    simulation
}

/// A process that receives from other hosts.
fn start(simulation: &mut Simulation, host: usize, user: u32) -> Process {
    let process = simulation.spawn_as(host, user);
    process.engine.first_block().unwrap();
    process.engine.platform().open_wire().unwrap();
    process
}

fn write([from, to]: &[Endpoint; 2]) {
    let [source, target] = [from, to].map(|end| end.register(vec![0; 3000], OPEN));
    let operation = SendOperation::Write(target.remote(0), None);
    post(from, operation, &[source.whole()], SendFlags::SIGNALED, Target::Peer).unwrap();
}

/// How a WRITE has ended after `time`.
fn outcome(
    simulation: &mut Simulation,
    ends: &[Endpoint; 2],
    time: Duration,
) -> Vec<CompletionStatus> {
    write(ends);
    simulation.run(time);
    statuses(&ends[0])
}

#[test]
fn nothing_that_siblings_do_delays_a_connection_old_or_new() {
    for seed in 0..40 {
        let (mut simulation, mut random) = (two_hosts(seed, Weather::default()), Random(seed));
        let mut siblings: Vec<_> =
            (0..random.below(4)).map(|_| start(&mut simulation, 1, 0)).collect();
        let (server, client) = (start(&mut simulation, 1, 0), start(&mut simulation, 0, 0));
        let old = join([&client, &server], QpType::Rc);
        for step in 0..30 {
            let chosen = random.below(siblings.len().max(1));
            match random.below(4) {
                _ if siblings.is_empty() => siblings.push(start(&mut simulation, 1, 0)),
                0 => siblings.push(start(&mut simulation, 1, random.below(2) as u32)),
                1 => simulation.kill(siblings.swap_remove(chosen).index),
                _ => simulation.set_stopped(siblings[chosen].index, random.chance(80)),
            }
            let new = join([&start(&mut simulation, 0, 0), &server], QpType::Rc);
            for ends in [&old, &new] {
                assert_eq!(
                    outcome(&mut simulation, ends, MOMENT / 10),
                    [Success],
                    "{seed}, {step}"
                );
            }
        }
    }
}

#[test]
fn behind_a_firewall_the_processes_of_one_user_share_the_standard_port() {
    let mut simulation = two_hosts(1, Weather { has_firewall: true, ..Weather::default() });
    let hosts = [0, 1].map(|host| [(); 3].map(|()| start(&mut simulation, host, 0)));
    let all: Vec<_> = (0..3).map(|at| join([&hosts[0][at], &hosts[1][at]], QpType::Rc)).collect();
    for ends in &all {
        assert_eq!(outcome(&mut simulation, ends, 2 * MOMENT), [Success]);
    }
    simulation.kill(hosts[1][1].index);
    assert_eq!(outcome(&mut simulation, &all[2], MOMENT), [Success]);
}

#[test]
fn no_users_data_reaches_another_users_process() {
    for (has_firewall, is_slow) in [(false, false), (false, true), (true, false)] {
        let mut simulation = two_hosts(1, Weather { has_firewall, ..Weather::default() });
        let holders = [0, 1].map(|host| start(&mut simulation, host, 0));
        let [client, server] = [0, 1].map(|host| start(&mut simulation, host, 1));
        let (reliable, datagrams) =
            (join([&client, &server], QpType::Rc), join([&client, &server], QpType::Ud));
        let [source, target] = datagrams.each_ref().map(|end| end.register(vec![0; 100], OPEN));
        datagrams[1].post_receive(0, &[target.whole()]).unwrap();
        let (address, qp_number) =
            (&datagrams[0].address_handle(server.address(false)), datagrams[1].qp.number());
        let to = Target::Datagram { address, qp_number, qkey: QKEY };
        post(&datagrams[0], SEND, &[source.part(0, 8)], SendFlags::SIGNALED, to).unwrap();
        write(&reliable);
        for is_stopped in [is_slow, false] {
            simulation.set_stopped(server.index, is_stopped);
            simulation.run(2 * SECOND);
        }
        assert_eq!(statuses(&reliable[0]), [if has_firewall { RetryExceeded } else { Success }]);
        assert_eq!(datagrams[1].poll().len(), usize::from(!has_firewall));
        for holder in holders {
            assert_eq!(holder.engine.drops().total(DropCause::UnknownQueuePair), 0);
        }
    }
}

#[test]
fn requests_wait_for_a_paused_peer_and_not_for_one_that_is_gone() {
    type Ending = fn(&mut Simulation, &Process, &Endpoint);
    let endings: [(Ending, _); 4] = [
        (|simulation, server, _| simulation.set_stopped(server.index, false), Success),
        (|simulation, server, _| simulation.kill(server.index), RetryExceeded),
        (|simulation, server, _| simulation.set_cut_off(server.host, true), RetryExceeded),
        (
            |simulation, server, end| {
                end.qp.destroy().unwrap();
                simulation.set_stopped(server.index, false);
            },
            RetryExceeded,
        ),
    ];
    for (ending, status) in endings {
        let mut simulation = two_hosts(1, Weather::default());
        let [client, server] = [0, 1].map(|host| start(&mut simulation, host, 0));
        let ends = join([&client, &server], QpType::Rc);
        assert_eq!(outcome(&mut simulation, &ends, MOMENT), [Success]);
        simulation.set_stopped(server.index, true);
        assert_eq!(outcome(&mut simulation, &ends, 300 * SECOND), []);
        ending(&mut simulation, &server, &ends[1]);
        simulation.run(4 * SECOND);
        assert_eq!(statuses(&ends[0]), [status]);
    }
}

#[test]
fn a_connection_moves_to_the_standard_port_when_a_firewall_closes_the_others() {
    let mut simulation = two_hosts(1, Weather::default());
    let [_, _, client, server] = [0, 1, 0, 1].map(|host| start(&mut simulation, host, 0));
    let ends = join([&client, &server], QpType::Rc);
    assert_eq!(outcome(&mut simulation, &ends, MOMENT), [Success]);
    simulation.set_weather(Weather { has_firewall: true, ..Weather::default() });
    assert_eq!(outcome(&mut simulation, &ends, SECOND), [Success]);
}

#[test]
fn another_user_cannot_send_in_the_name_of_a_local_peer() {
    let mut simulation = two_hosts(1, Weather::default());
    let [server, client, other] = [0, 1, 2].map(|user| simulation.spawn_as(0, user));
    let ends = join([&client, &server], QpType::Rc);
    let receive = ends[1].register(vec![0; 8], OPEN);
    ends[1].post_receive(0, &[receive.whole()]).unwrap();
    let header = Header {
        first: true,
        last: true,
        pkey: 0xffff,
        destination_qp: ends[1].qp.number(),
        source_qp: ends[0].qp.number(),
        psn: Psn::new(Tuning::default().psn),
        ..Header::default()
    };
    for (sender, arrivals) in [(other, 0), (client, 1)] {
        let link = sender.engine.block_link((header.destination_qp >> 12) as u16);
        let mut link = link.unwrap().unwrap();
        link.open(header.source_qp).transmit(&header, Mtu::Bytes1024, 0, [].as_slice()).unwrap();
        simulation.run(MOMENT);
        assert_eq!(ends[1].poll().len(), arrivals);
    }
}
