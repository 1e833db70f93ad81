//! `ferroce explain` on captures of runs whose truth is known, taken at either end and at both.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use etherparse::PacketBuilder;
use ferroce_engine::SendOperation;
use ferroce_sim::{Random, Tuning, Weather};
use ferroce_types::{CompletionStatus, QpType, RemoteAddress};
use ferroce_wire::{Header, Operation, packet};
use pcap_file::pcap::{PcapPacket, PcapWriter};

use crate::pair::{AGES, OPEN, Pair, SEND, Way, statuses};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mishap {
    None,
    Loss,
    LateReceive,
    NoReceive,
    WrongKey,
    Crash,
    UnreliableLoss,
}

struct Sent {
    time: Duration,
    header: Header,
    length: usize,
    arrives: bool,
}

struct Run {
    pair: Pair,
    /// The packets that have no time yet.
    fresh: Arc<Mutex<Vec<Sent>>>,
    packets: Vec<Sent>,
}

impl Run {
    fn pass(&mut self, duration: Duration) {
        let deadline = self.pair.simulation.now() + duration;
        loop {
            let time = Duration::from_nanos(self.pair.simulation.now().0);
            self.packets.extend(self.fresh.lock().unwrap().drain(..).map(|it| Sent { time, ..it }));
            if self.pair.simulation.step(deadline).is_none() {
                return;
            }
        }
    }

    /// The verdicts on what the client (0) or the server (1) saw, or on both captures merged.
    fn verdicts(&self, ends: &[usize], skew: Duration) -> (Vec<String>, String) {
        let mut frames = Vec::new();
        for (&end, sent) in ends.iter().flat_map(|end| self.packets.iter().map(move |it| (end, it)))
        {
            let from = usize::from(sent.header.operation.is_response());
            let delay = if from == end { Duration::ZERO } else { Weather::default().latency };
            if from == end || sent.arrives {
                let [source, destination] = [from, 1 - from].map(|host| [192, 0, 2, host as u8]);
                let builder =
                    PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4(source, destination, 64);
                let (payload, mut frame) =
                    (packet::emit(&sent.header, &vec![0; sent.length]), Vec::new());
                builder.udp(49152, packet::UDP_PORT).write(&mut frame, &payload).unwrap();
                frames.push((sent.time + delay + skew * end as u32, frame));
            }
        }
        frames.sort_by_key(|(time, _)| *time);
        let mut file = PcapWriter::new(Vec::new()).unwrap();
        for (time, frame) in frames {
            file.write_packet(&PcapPacket::new(time, frame.len() as u32, frame).unwrap()).unwrap();
        }
        let mut story = Vec::new();
        ferroce_explain::explain(&file.into_inner()[..], packet::UDP_PORT, &mut story).unwrap();
        let story = String::from_utf8(story).unwrap();
        (story.lines().filter_map(|it| Some(it.strip_prefix("verdict: ")?.into())).collect(), story)
    }
}

/// Returns the run, the first status that is no success, and the bytes that were posted.
fn simulate(random: &mut Random, mishap: Mishap) -> (Run, Option<CompletionStatus>, usize) {
    let is_reliable = mishap != Mishap::UnreliableLoss;
    let psn = random.pick(&[0, 1000, 0xff_fff0]);
    let rnr_retry = if mishap == Mishap::NoReceive { random.pick(&[0, 3]) } else { 7 };
    let tuning =
        Tuning { psn, rnr_retry, rnr_timer: random.pick(&[1, 12, 20]), ..Tuning::default() };
    let mut pair = Pair::new(Way::Wire, if is_reliable { QpType::Rc } else { QpType::Uc }, &tuning);
    let (fresh, mut dice) = (Arc::new(Mutex::new(Vec::new())), Random(random.bits()));
    let (tap, loses) =
        (Arc::clone(&fresh), matches!(mishap, Mishap::Loss | Mishap::UnreliableLoss));
    pair.simulation.set_filter(move |header, payload| {
        let arrives = !(loses && dice.chance(5));
        let sent = Sent { time: Duration::ZERO, header: *header, length: payload.len(), arrives };
        tap.lock().unwrap().push(sent);
        arrives
    });
    let local = pair.client.register(vec![0; 9000], OPEN);
    let target = pair.server.register(vec![0; 9000], OPEN);
    let mut run = Run { pair, fresh, packets: Vec::new() };
    let (count, mut bytes, mut receives) = (random.within(4..=20), 0, Vec::new());
    let turn = random.below(count);
    for index in 0..count {
        let (mut length, mut remote) =
            (random.pick(&[0, 8, 700, 1024, 3000, 9000]), target.remote(0));
        let kind = match mishap {
            Mishap::LateReceive | Mishap::NoReceive if index == turn => 0,
            Mishap::WrongKey if index == turn => {
                (length, remote) = (8, RemoteAddress { key: !remote.key, ..remote });
                random.within(1..=3)
            }
            _ => random.below(if is_reliable { 4 } else { 2 }),
        };
        if index == turn && mishap == Mishap::Crash {
            run.pair.simulation.kill(1);
        }
        let is_late = matches!(mishap, Mishap::LateReceive | Mishap::NoReceive) && index >= turn;
        if kind == 0 && !is_late {
            receives.push(run.pair.expect(9000));
        }
        let operation = [
            SEND,
            SendOperation::Write(remote, None),
            SendOperation::Read(remote),
            SendOperation::FetchAdd(remote, 1),
        ][kind];
        let length = if kind == 3 { 8 } else { length };
        run.pair.post(operation, &[local.part(0, length)]);
        bytes += length as usize;
        run.pass(Duration::from_micros(random.pick(&[0, 0, 10, 300])));
    }
    if mishap == Mishap::LateReceive {
        run.pass(Duration::from_millis(3));
        receives.extend((turn..count).map(|_| run.pair.expect(9000)));
    }
    run.pass(AGES);
    let statuses = statuses(&run.pair.client);
    assert_eq!(statuses.len(), count);
    (run, statuses.into_iter().find(|it| *it != CompletionStatus::Success), bytes)
}

#[test]
fn no_loss_is_invented_and_every_failure_is_named() {
    use Mishap::*;
    let mishaps = [None, Loss, LateReceive, NoReceive, WrongKey, Crash, UnreliableLoss];
    for (seed, mishap) in (0..420).zip(mishaps.into_iter().cycle()) {
        let mut random = Random(seed);
        let (run, failure, bytes) = simulate(&mut random, mishap);
        assert_eq!(failure.is_some(), matches!(mishap, NoReceive | WrongKey | Crash), "{seed}");
        let Run { packets, .. } = &run;
        let is_lost = packets.iter().any(|it| !it.arrives);
        let is_repeat = |(at, it): (usize, &Sent)| {
            let is_same = |other: &Sent| {
                (other.header.psn, other.header.operation) == (it.header.psn, it.header.operation)
            };
            it.header.operation != Operation::Acknowledge && packets[..at].iter().any(is_same)
        };
        let is_resent = packets.iter().enumerate().any(is_repeat);
        let has_gap = packets
            .iter()
            .skip_while(|it| !it.arrives)
            .skip_while(|it| it.arrives)
            .any(|it| it.arrives);

        for ends in [&[0][..], &[1], &[0, 1]] {
            let skew = Duration::from_micros(random.pick(&[0, 100, 30_000]));
            let (verdicts, story) = run.verdicts(ends, skew);
            let start = match mishap {
                Loss if is_resent && ends == [0] => "slow: ",
                // The server cannot see the loss of a last packet, nor a merged capture every repeat.
                Loss if is_lost => "",
                UnreliableLoss if has_gap && ends == [1] => "failed: packets were lost",
                None | Loss | UnreliableLoss => "ok: ",
                LateReceive => "slow: no receive was posted",
                NoReceive => "failed: no receive was posted",
                WrongKey => "failed: ",
                Crash => "failed: the peer stopped answering",
            };
            let context =
                format!("seed {seed}, {mishap:?}, seen at {ends:?}, {skew:?} apart:\n{story}");
            let [verdict] = &verdicts[..] else { panic!("{context}") };
            assert!(verdict.starts_with(start), "{context}");
            assert!(
                is_lost || !verdict.contains("lost") && !verdict.contains("missing"),
                "{context}"
            );
            assert!(mishap != WrongKey || verdict.contains("remote access error"), "{context}");
            if failure.is_none() && mishap != UnreliableLoss {
                assert!(verdict.ends_with(&format!(" of {bytes} bytes in all")), "{context}");
                assert!(verdict.starts_with("ok") || verdict.starts_with("slow"), "{context}");
            }
        }
    }
}
