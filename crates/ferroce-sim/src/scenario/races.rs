//! Seeded races on one host, in which a second thread strikes while a loan is being pulled.

use std::sync::Arc;
use std::time::Duration;

use ferroce_engine::{
    Binding, CompletionQueueSetup, QueuePair, QueuePairSetup, SendData, SendOperation, SendRequest,
    Target, WindowKind,
};
use ferroce_types::{
    Access, CompletionStatus, QpState, QpType, RemoteAddress, SendFlags, Sge, Tag,
};

use super::Tally;
use crate::{Endpoint, Process, Random, RingShape, Sim, Simulation, Tuning, ambush};

const OPEN: Access = Access::from_bits_truncate(0x1f);
const MOMENT: Duration = Duration::from_millis(50);

/// Two connected processes of one host.
struct Race {
    simulation: Simulation,
    random: Random,
    processes: [Process; 2],
    client: Endpoint,
    server: Endpoint,
    tally: Tally,
}

/// Runs one of the races.
pub(super) fn run(seed: u64, predicts: bool) -> Tally {
    let mut race = Race::new(seed, predicts);
    match race.random.below(4) {
        0 => race.read_under_a_sequence_lock(),
        1 => race.close_a_window(),
        2 => race.deregister(),
        _ => race.disconnect_behind_a_full_ring(),
    }
    (0..2).for_each(|process| race.simulation.kill(process));
    [race.client, race.server].iter().for_each(|endpoint| endpoint.context.close());
    race.tally
}

fn post(qp: &QueuePair<Sim>, operation: SendOperation, sges: &[Sge], flags: SendFlags) {
    let data = SendData::Registered(sges);
    qp.post_send(&SendRequest { id: 0, operation, flags, data, target: Target::Peer }).unwrap();
}

impl Race {
    fn new(seed: u64, predicts: bool) -> Self {
        let mut random = Random(!seed);
        let mut simulation = Simulation::new(random.bits());
        simulation.set_predicts(predicts);
        simulation.set_may_pull(random.chance(85));
        simulation.set_ring_shape(RingShape {
            least_lent: random.pick(&[1024, 6000]),
            most_lent: random.pick(&[8192, 1 << 20]),
            ..RingShape::default()
        });
        let host = simulation.add_host(1500);
        let processes = [(); 2].map(|()| simulation.spawn(host));
        let [client, server] = processes.each_ref().map(|Process { engine, .. }| {
            engine.platform().switch_to(random.pick(&[0, 1]));
            Endpoint::new(engine.open(&engine.devices()[0]).unwrap(), QpType::Rc, false)
        });
        let (address, tuning) = (processes[0].address(false), Tuning::default());
        client.connect(address, server.qp.number(), &tuning);
        server.connect(address, client.qp.number(), &tuning);
        // Each side finds out whether it can pull, and takes its thread's lane.
        for endpoint in [&client, &server, &client, &server] {
            post(
                &endpoint.qp,
                SendOperation::Write(RemoteAddress::default(), None),
                &[],
                SendFlags::SIGNALED,
            );
            simulation.run(MOMENT);
            assert_eq!((endpoint.poll().len(), endpoint.poll().len()), (1, 0));
        }
        Self { simulation, random, processes, client, server, tally: Tally::default() }
    }

    /// Lets time pass, and runs `second` in the middle of a pull if there is one.
    fn run_with(&mut self, what: &'static str, second: impl FnOnce() + Send + 'static) {
        let step = self.random.below(12);
        if ambush(step, second, || self.simulation.run(MOMENT)) {
            self.tally.count(what);
        }
        self.simulation.run(MOMENT);
    }

    /// Each READ takes its data no sooner than the one before it.
    fn read_under_a_sequence_lock(&mut self) {
        let length = self.random.within(1..=30_000) as u32;
        let owned = self.server.register(vec![0; length as usize + 1], OPEN);
        let copy = self.client.register(vec![0xff; length as usize + 2], OPEN);
        for (from, to, length) in [(length, length, 1), (0, 0, length), (length, length + 1, 1)] {
            let read = SendOperation::Read(owned.remote(from.into()));
            post(&self.client.qp, read, &[copy.part(to, length)], SendFlags::SIGNALED);
        }
        let memory = owned.buffer.clone();
        self.run_with("changes during a READ", move || memory.with(|bytes| bytes.fill(1)));
        assert_eq!(self.statuses(), [CompletionStatus::Success; 3]);
        let bytes = copy.buffer.to_vec();
        let (data, versions) = bytes.split_at(length as usize);
        let in_order = [&versions[..1], data, &versions[1..]].concat();
        assert!(in_order.is_sorted(), "a later READ took older data than an earlier one");
    }

    /// Once a window's invalidation has completed, no byte lands.
    fn close_a_window(&mut self) {
        let length = self.random.within(1..=30_000);
        let (target, source) = (
            self.server.register(vec![0; length], OPEN),
            self.client.register(vec![1; length], OPEN),
        );
        let kind = self.random.pick(&[WindowKind::Type1, WindowKind::Type2]);
        let key = self.server.domain.allocate_window(kind).unwrap().key();
        let Sge { address, key: region_key, .. } = target.whole();
        let binding = Binding {
            key,
            region_key,
            address,
            length: length as u64,
            access: Access::REMOTE_WRITE,
        };
        post(&self.server.qp, SendOperation::BindWindow(binding), &[], SendFlags::empty());
        let write = SendOperation::Write(RemoteAddress { address, key }, None);
        (0..2).for_each(|_| post(&self.client.qp, write, &[source.whole()], SendFlags::SIGNALED));

        let (closer, memory) = (self.second_endpoint(), target.buffer.clone());
        let close = match kind {
            WindowKind::Type1 => SendOperation::BindWindow(Binding { length: 0, ..binding }),
            WindowKind::Type2 => SendOperation::LocalInvalidate(key),
        };
        self.run_with("windows closed during a WRITE", move || {
            post(&closer.qp, close, &[], SendFlags::SIGNALED);
            assert_eq!(closer.poll()[0].status, CompletionStatus::Success);
            memory.free();
        });
        assert_eq!(self.statuses().len(), 2);
    }

    /// Another queue pair in the server's protection domain, connected to itself.
    fn second_endpoint(&self) -> Endpoint {
        let Endpoint { context, domain, channel, .. } = &self.server;
        let completions = context.create_completion_queue(&CompletionQueueSetup::new(4)).unwrap();
        let qp = context.create_queue_pair(&QueuePairSetup {
            qp_type: QpType::Rc,
            domain: Some(domain),
            xrc_domain: None,
            send_completions: Some(&completions),
            receive_completions: Some(&completions),
            shared_queue: None,
            capacity: Endpoint::CAPACITY,
            signal_all: false,
        });
        let (context, domain, channel) =
            (Arc::clone(context), Arc::clone(domain), Arc::clone(channel));
        let endpoint =
            Endpoint { context, domain, channel, completions, shared_queue: None, qp: qp.unwrap() };
        endpoint.connect(
            self.processes[1].address(false),
            endpoint.qp.number(),
            &Tuning::default(),
        );
        endpoint
    }

    /// Once a region is deregistered, or its request flushed, nothing reads it.
    fn deregister(&mut self) {
        let length = self.random.within(1..=30_000);
        let [near, far] = [&self.client, &self.server].map(|it| it.register(vec![1; length], OPEN));
        let choice = self.random.below(3);
        let (operation, lent) = match choice {
            0 => (SendOperation::Read(far.remote(0)), &far),
            _ => (SendOperation::Write(far.remote(0), None), &near),
        };
        post(&self.client.qp, operation, &[near.whole()], SendFlags::SIGNALED);
        let (region, memory, qp) =
            (Arc::clone(&lent.region), lent.buffer.clone(), Arc::clone(&self.client.qp));
        self.run_with("regions taken back during a pull", move || {
            if choice == 2 { qp.destroy() } else { region.destroy() }.unwrap();
            memory.free();
        });
        assert!(self.statuses().len() == 1 || choice == 2, "the request never ends");
    }

    /// SENDs that were delivered succeed, though the receiver's ring was full and it has gone.
    fn disconnect_behind_a_full_ring(&mut self) {
        let count = self.random.within(1..=20);
        let [near, far] = [&self.client, &self.server].map(|it| it.register(vec![1; 4096], OPEN));
        (0..count).for_each(|_| self.server.post_receive(0, &[far.whole()]).unwrap());
        self.simulation.set_stopped(0, true);
        for _ in 0..self.random.below(30) {
            let part = far.part(0, self.random.pick(&[8, 1000]));
            post(
                &self.server.qp,
                SendOperation::Write(near.remote(0), None),
                &[part],
                SendFlags::empty(),
            );
        }
        for index in 1..=count {
            let is_signalled = index == count || self.random.chance(50);
            let flags = if is_signalled { SendFlags::SIGNALED } else { SendFlags::empty() };
            post(&self.client.qp, SendOperation::Send(Tag::None), &[near.part(0, 8)], flags);
        }
        self.simulation.run(MOMENT);
        assert_eq!(self.server.poll().len(), count);
        if self.random.chance(50) {
            self.simulation.kill(1);
        }
        // What a program does when it hears of the disconnection, before its next poll.
        self.client.move_to(QpState::Error).unwrap();
        let statuses = self.statuses();
        assert!(
            !statuses.is_empty() && statuses.iter().all(|it| *it == CompletionStatus::Success),
            "delivered SENDs ended in {statuses:?}"
        );
        self.tally.count("flushes after delivery");
    }

    fn statuses(&self) -> Vec<CompletionStatus> {
        self.client.poll().iter().map(|completion| completion.status).collect()
    }
}
