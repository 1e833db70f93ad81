//! Two connected queue pairs, in two processes.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferroce_engine::{SendData, SendOperation, SendRequest, Target};
use ferroce_sim::{Endpoint, Process, Random, Registered, Sim, Simulation, Tuning};
use ferroce_types::{Access, Completion, CompletionStatus, QpType, Result, SendFlags, Sge, Tag};
use ferroce_wire::Header;

pub const SEND: SendOperation = SendOperation::Send(Tag::None);
pub const OPEN: Access = Access::from_bits_truncate(0x1f);
/// Enough for a transfer, and less than any acknowledgement timeout.
pub const MOMENT: Duration = Duration::from_millis(10);
/// Enough for all retries.
pub const AGES: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Local,
    Wire,
}

pub const WAYS: [Way; 2] = [Way::Local, Way::Wire];

pub struct Pair {
    pub simulation: Simulation,
    pub processes: [Process; 2],
    pub client: Endpoint,
    pub server: Endpoint,
}

pub fn two_processes(way: Way) -> (Simulation, [Process; 2]) {
    let mut simulation = Simulation::new(1);
    let first = simulation.add_host(1500);
    let second = if way == Way::Wire { simulation.add_host(1500) } else { first };
    let processes = [first, second].map(|host| simulation.spawn(host));
    (simulation, processes)
}

pub fn endpoint(process: &Process, qp_type: QpType, shares_receives: bool) -> Endpoint {
    let context = process.engine.open(&process.engine.devices()[0]).unwrap();
    Endpoint::new(context, qp_type, shares_receives)
}

/// The two ends of a new connection between two processes.
pub fn join(processes: [&Process; 2], qp_type: QpType) -> [Endpoint; 2] {
    let ends = processes.map(|process| endpoint(process, qp_type, false));
    for (own, other) in [(0, 1), (1, 0)] {
        let (address, number) = (processes[other].address(false), ends[other].qp.number());
        ends[own].connect(address, number, &Tuning::default());
    }
    ends
}

impl Pair {
    pub fn reliable(way: Way) -> Self {
        Self::new(way, QpType::Rc, &Tuning::default())
    }

    pub fn new(way: Way, qp_type: QpType, tuning: &Tuning) -> Self {
        let mut pair = Self::unconnected(way, qp_type, false);
        pair.connect(tuning, tuning);
        pair.simulation.run(MOMENT);
        pair
    }

    pub fn unconnected(way: Way, qp_type: QpType, server_shares_receives: bool) -> Self {
        println!("{qp_type:?}, {way:?}");
        let (simulation, processes) = two_processes(way);
        let client = endpoint(&processes[0], qp_type, false);
        let server = endpoint(&processes[1], qp_type, server_shares_receives);
        Self { simulation, processes, client, server }
    }

    pub fn connect(&self, client: &Tuning, server: &Tuning) {
        self.client.connect(self.processes[1].address(false), self.server.qp.number(), client);
        self.server.connect(self.processes[0].address(false), self.client.qp.number(), server);
    }

    /// Posts a signalled request on the client.
    pub fn post(&self, operation: SendOperation, sges: &[Sge]) {
        post(&self.client, operation, sges, SendFlags::SIGNALED, Target::Peer).unwrap();
    }

    /// Posts a request on the client, and returns its one completion.
    pub fn carry_out(&mut self, operation: SendOperation, sges: &[Sge]) -> Completion {
        self.post(operation, sges);
        self.simulation.run(MOMENT);
        only(&self.client)
    }

    /// Posts a receive of `length` bytes on the server.
    pub fn expect(&self, length: usize) -> Registered {
        let memory = self.server.register(vec![0; length], Access::LOCAL_WRITE);
        self.server.post_receive(length as u64, &[memory.whole()]).unwrap();
        memory
    }

    /// Records the packets on the wire, and drops those whose places `lost` picks.
    pub fn tap(
        &mut self,
        lost: impl Fn(usize) -> bool + Send + 'static,
    ) -> Arc<Mutex<Vec<Header>>> {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let shared = Arc::clone(&seen);
        self.simulation.set_filter(move |header, _| {
            let mut seen = shared.lock().unwrap();
            seen.push(*header);
            !lost(seen.len() - 1)
        });
        seen
    }
}

pub fn post(
    endpoint: &Endpoint,
    operation: SendOperation,
    sges: &[Sge],
    flags: SendFlags,
    target: Target<&Arc<ferroce_engine::AddressHandle<Sim>>>,
) -> Result<()> {
    let data = SendData::Registered(sges);
    endpoint.qp.post_send(&SendRequest { id: 7, operation, flags, data, target })
}

#[track_caller]
pub fn only(endpoint: &Endpoint) -> Completion {
    let completions = endpoint.poll();
    assert_eq!(completions.len(), 1, "{completions:?}");
    completions[0]
}

pub fn statuses(endpoint: &Endpoint) -> Vec<CompletionStatus> {
    endpoint.poll().iter().map(|completion| completion.status).collect()
}

pub fn pattern(length: usize) -> Vec<u8> {
    Random(length as u64).bytes(length)
}
