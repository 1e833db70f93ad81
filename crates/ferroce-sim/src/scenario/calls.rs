//! Calls that a program may make at any time, whether or not they make sense then.

use std::net::Ipv4Addr;
use std::time::Duration;

use ferroce_types::cm::Address;
use ferroce_types::{AsyncEventKind, Errno, QpAttributes, QpMask, QpState};

use super::Scenario;
use super::end::Phase;

impl Scenario {
    /// Makes a call that must not break the connection.
    pub(super) fn make_harmless_call(&mut self, end: usize) {
        let choice = self.random.below(5);
        self.note("harmless calls", format_args!("end {end}, kind {choice}"));
        let endpoint = self.endpoint(end);
        let is_refused = |outcome: ferroce_types::Result<()>, errno| {
            outcome.is_err_and(|error| error.errno() == errno)
        };
        match (choice, endpoint.qp.state()) {
            (_, QpState::SendQueueDrained) => endpoint.move_to(QpState::ReadyToSend).unwrap(),
            // The call first sends what waits, and a request that breaks the rules may be among that.
            (0 | 1, QpState::ReadyToSend) => assert!(
                endpoint.move_to(QpState::SendQueueDrained).is_ok()
                    || matches!(endpoint.qp.state(), QpState::SendQueueError | QpState::Error)
            ),
            (2, _) => {
                assert!(is_refused(endpoint.domain.destroy(), Errno::EBUSY));
                assert!(is_refused(endpoint.completions.destroy(), Errno::EBUSY));
                assert!(is_refused(endpoint.channel.destroy(), Errno::EBUSY));
            }
            (3, _) => drop(endpoint.completions.resize(8000).unwrap()),
            _ => {
                let Some(id) = &self.ends[end].id else { return };
                let address = Address::Ip((Ipv4Addr::LOCALHOST, 9).into());
                assert!(id.bind(address).is_err() && id.listen(1).is_err());
                assert!(id.resolve_route(Duration::from_secs(1)).is_err());
                assert!(id.connect(None, &[]).is_err() && id.establish().is_err());
            }
        }
    }

    /// Makes a call that may end the connection.
    pub(super) fn make_any_call(&mut self, end: usize) {
        self.disturb(end);
        let choice = self.random.below(12);
        let phase = self.ends[end].phase;
        self.note("harmful calls", format_args!("end {end}, {phase:?}, kind {choice}"));
        let id = self.ends[end].id.clone();
        match (choice, id) {
            (0 | 1, _) => self.destroy(end),
            (2, _) => self.destroy_queue_pair(end),
            (3, Some(id)) => {
                id.destroy().unwrap();
                self.ends[end].id = None;
            }
            (4 | 5, Some(id)) => {
                if id.disconnect().is_ok() && phase == Phase::Established {
                    self.ends[end].phase = Phase::Disconnecting;
                }
            }
            (6, Some(id)) if phase == Phase::Requested => {
                self.advance(end, id.reject(b"no"), Phase::Over);
            }
            (6, Some(id)) if self.ends[end].served > 0 => {
                drop(id.notify(AsyncEventKind::CommunicationEstablished))
            }
            (7, _) => self.post_receive(end, true),
            (8 | 9, _) => self.deregister_in_use(end),
            _ => self.modify(end),
        }
    }

    fn deregister_in_use(&mut self, end: usize) {
        if self.random.chance(50) {
            // While its data is on the way, or lent to a local peer.
            self.post_send(end, false);
            let latest = self.ends[end].requests.last().and_then(|it| it.local.as_ref());
            return latest.iter().for_each(|local| local.memory.release());
        }
        let end = &self.ends[end];
        let requests = end.requests[end.ended..].iter().filter_map(|it| it.local.as_ref());
        let local = requests.chain(end.receives.iter().map(|(_, memory)| memory));
        let targets = end.targets.iter().rev().take(4).map(|target| &**target);
        let in_use: Vec<_> = local.map(|local| &local.memory).chain(targets).collect();
        if !in_use.is_empty() {
            self.random.pick(&in_use).release();
        }
    }

    fn modify(&mut self, end: usize) {
        if self.ends[end].usable().is_none() {
            return;
        }
        let choice = self.random.below(4);
        let mask = QpMask::from_bits_truncate(self.random.bits() as u32);
        let endpoint = self.endpoint(end);
        match choice {
            0 => {
                // Any call may send what is waiting.
                let query = || QpAttributes { send_psn: 0, ..endpoint.qp.query().unwrap() };
                let before = query();
                assert!(endpoint.qp.modify(&QpAttributes::default(), mask | QpMask::CAP).is_err());
                assert_eq!(query(), before, "a refused change had an effect");
            }
            1 if endpoint.shared_queue.is_none() => {
                // A reset discards the completions that have not been polled.
                self.poll(end);
                self.endpoint(end).move_to(QpState::Reset).unwrap();
                self.forget_work(end);
            }
            _ => endpoint.move_to(QpState::Error).unwrap(),
        }
    }
}
