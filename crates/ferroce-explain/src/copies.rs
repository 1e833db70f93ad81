//! Tells the copies of a packet that was seen at several points from its retransmissions.
//!
//! Their bytes may be equal. Where the capture tells the points apart, a packet was sent as often
//! as any one point saw it. Where it does not, as in merged files, the other packets between the
//! same hosts show how many copies each has: answers and MADs are seldom repeated. To know that
//! from the first packet on, packets wait here for a while.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use ferroce_wire::{Acknowledgement, Operation, Service};

use crate::frame::Address;
use crate::packet::Packet;

/// How far apart two copies may lie. It allows for the clocks of two hosts.
const WINDOW: Duration = Duration::from_secs(1);
/// The same, in packets.
const WINDOW_PACKETS: usize = 30_000;
const MOST_POINTS: usize = 16;
const MOST_COPIES: usize = 8;
const MEMORY: u32 = 64;
/// No timer is as quick as this.
const AT_ONCE: Duration = Duration::from_micros(50);

/// For each number, how many packets one point saw that often.
#[derive(Default)]
struct Histogram {
    waiting: [u32; MOST_COPIES + 1],
    /// Those that have left, of which the latest count most.
    past: [u32; MOST_COPIES + 1],
}

impl Histogram {
    fn retire(&mut self, times: usize) {
        self.waiting[times] -= 1;
        self.past[times] += 1;
        if self.past[times] > MEMORY {
            self.past = self.past.map(|count| count / 2);
        }
    }

    /// How often more than half of them were seen, at least.
    fn usual(&self) -> Option<usize> {
        let (all, mut above) = (self.waiting.iter().chain(&self.past).sum::<u32>(), 0);
        (1..=MOST_COPIES).rev().find(|&times| {
            above += self.waiting[times] + self.past[times];
            2 * above > all
        })
    }
}

/// The packets between two hosts.
#[derive(Default)]
struct Hosts {
    waiting: usize,
    each_way: [Histogram; 2],
    seldom_repeated: Histogram,
    /// How long after a packet its first copy came, lately.
    lag: Duration,
    /// How many packets have come each way.
    arrivals: [u64; 2],
}

/// All the packets that have one digest.
#[derive(Default)]
struct Sightings {
    /// For each point, those that have come and those that have left.
    points: Vec<(u64, u32, u32)>,
    /// How often one point had seen it, once its copies had had time to come.
    times: Option<usize>,
    waiting: u32,
    /// Those that left before any copy was due.
    early: u32,
    /// The times of the first two.
    first: [Duration; 2],
    /// How many have been let through.
    sent: u32,
    /// The time of the latest, and how many packets had come the other way by then.
    latest: (Duration, u64),
    marked: bool,
}

struct Waiting {
    packet: Packet,
    /// Its place in [`Sightings::points`].
    point: usize,
    is_echo: bool,
}

#[derive(Default)]
pub struct Copies {
    /// Packets whose copies may still come.
    young: VecDeque<Waiting>,
    /// Packets that wait for those after them to grow as old.
    counted: VecDeque<Waiting>,
    sightings: HashMap<u64, Sightings>,
    hosts: HashMap<[Address; 2], Hosts>,
    /// How many were dropped.
    pub count: u64,
}

impl Copies {
    pub fn push(&mut self, packet: Packet) {
        let (pair, way) = pair(&packet);
        let (hosts, all) =
            (self.hosts.entry(pair).or_default(), self.sightings.entry(packet.digest).or_default());
        let known = all.points.iter().position(|(point, ..)| *point == packet.point);
        if known.is_none() && all.points.len() == MOST_POINTS {
            return self.count += 1;
        }
        let point = known.unwrap_or_else(|| {
            all.points.push((packet.point, 0, 0));
            all.points.len() - 1
        });
        all.points[point].1 += 1;

        let (time, answers) = (packet.at.time, hosts.arrivals[1 - way]);
        let is_echo = known.is_some()
            && answers == all.latest.1
            && time.abs_diff(all.latest.0) <= AT_ONCE
            && pair[0] != pair[1];
        if let (0, Some(first)) = (point, all.first.get_mut(all.points[point].1 as usize - 1)) {
            *first = time;
        }
        all.latest = (time, answers);
        all.marked |= packet.marked;
        all.waiting += 1;
        hosts.arrivals[way] += 1;
        hosts.waiting += 1;
        self.young.push_back(Waiting { packet, point, is_echo });
    }

    /// The next packet that is no copy, once it has waited long enough, or the capture `has_ended`.
    pub fn pop(&mut self, has_ended: bool) -> Option<Packet> {
        let now = self.young.back().map(|it| it.packet.at.time).unwrap_or_default();
        let take = |queue: &mut VecDeque<Waiting>, wait| {
            let is_full = queue.len() >= WINDOW_PACKETS;
            queue.pop_front_if(|it| {
                has_ended || is_full || now.saturating_sub(it.packet.at.time) > wait
            })
        };
        while let Some(waiting) = take(&mut self.young, WINDOW) {
            self.count_sightings(&waiting.packet);
            self.counted.push_back(waiting);
        }
        loop {
            let mut waiting = take(&mut self.counted, 2 * WINDOW)?;
            if self.is_original(&mut waiting) {
                return Some(waiting.packet);
            }
            self.count += 1;
        }
    }

    fn count_sightings(&mut self, packet: &Packet) {
        if let Some(all @ Sightings { times: None, .. }) = self.sightings.get_mut(&packet.digest)
            && let Some(hosts) = self.hosts.get_mut(&pair(packet).0)
        {
            let most = all.points.iter().map(|(_, come, _)| *come as usize).max();
            let times = *all.times.insert(most.unwrap_or(1).min(MOST_COPIES));
            hosts.histograms(packet).for_each(|it| it.waiting[times] += 1);
            if times > 1 && Some(times) == hosts.seldom_repeated.usual() {
                hosts.lag = all.first[1].saturating_sub(all.first[0]);
            }
        }
    }

    fn is_original(&mut self, Waiting { packet, point, is_echo }: &mut Waiting) -> bool {
        let (pair, way) = pair(packet);
        let hosts = self.hosts.get_mut(&pair).expect("its hosts wait with a packet");
        let all = self.sightings.get_mut(&packet.digest).expect("and so do its sightings");
        let copies = if is_never_repeated(packet) {
            u32::MAX
        } else {
            hosts.seldom_repeated.usual().min(hosts.each_way[way].usual()).unwrap_or(1) as u32
        };
        let (_, come, left) = &mut all.points[*point];
        *left += u32::from(copies > 1 || !*is_echo);
        // Where one clock is far behind, many retransmissions come before the first copy.
        if *point == 0 && packet.at.time.saturating_sub(all.first[0]) < hosts.lag * 9 / 10 {
            all.early = left.saturating_sub(1);
        }
        let early = if *point == 0 { all.early.min(*left) } else { 0 };
        let sent = (early + (*left - early).div_ceil(copies)).min(come.div_ceil(copies));
        let is_original = sent > all.sent;
        all.sent += u32::from(is_original);
        // The switch that marks it may lie between two points.
        packet.marked |= is_original && std::mem::take(&mut all.marked);

        all.waiting -= 1;
        if all.waiting == 0 {
            hosts.histograms(packet).for_each(|it| it.retire(all.times.unwrap_or_default()));
            self.sightings.remove(&packet.digest);
        }
        hosts.waiting -= 1;
        if hosts.waiting == 0 {
            self.hosts.remove(&pair);
        }
        is_original
    }
}

impl Hosts {
    /// Those that a packet counts in.
    fn histograms(&mut self, packet: &Packet) -> impl Iterator<Item = &mut Histogram> {
        let header = &packet.header;
        let count = match header.operation {
            // One notification is like the next.
            Operation::CongestionNotification => 0,
            _ if is_never_repeated(packet) => 0,
            _ if packet.management.is_some() => 2,
            operation => {
                let is_ack = matches!(header.acknowledgement, Acknowledgement::Ack(_));
                1 + usize::from(operation.is_response() && is_ack)
            }
        };
        [&mut self.each_way[pair(packet).1], &mut self.seldom_repeated].into_iter().take(count)
    }
}

fn is_never_repeated(packet: &Packet) -> bool {
    matches!(packet.header.service, Service::Uc | Service::Ud) && packet.management.is_none()
}

/// The two hosts, in order, and which of them sent the packet.
fn pair(&Packet { source, destination, .. }: &Packet) -> ([Address; 2], usize) {
    ([source.min(destination), source.max(destination)], usize::from(source > destination))
}
