//! A program that sleeps on a completion channel, and the local peer that wakes it.

use std::time::Duration;

use ferroce_engine::{SendData, SendRequest, Target};
use ferroce_sim::Registered;
use ferroce_types::{Access, CompletionStatus, QpState, SendFlags};

use crate::pair::{MOMENT, Pair, SEND, Way, post, statuses};

/// Less than a tick, and more than a wake-up takes.
const INSTANT: Duration = Duration::from_micros(50);

struct Talk {
    pair: Pair,
    memory: Registered,
}

impl Talk {
    /// The server has answered enough events for its peer to have its descriptor.
    fn new() -> Self {
        let pair = Pair::reliable(Way::Local);
        let memory = pair.server.register(vec![0; 8], Access::LOCAL_WRITE);
        let mut talk = Self { pair, memory };
        talk.prepare();
        (0..10).for_each(|_| talk.request());
        talk
    }

    fn prepare(&self) {
        self.pair.server.post_receive(1, &[self.memory.whole()]).unwrap();
        self.pair.server.completions.arm(false).unwrap();
    }

    fn send(&mut self) {
        post(&self.pair.client, SEND, &[], SendFlags::empty(), Target::Peer).unwrap();
        self.pair.simulation.run(INSTANT);
    }

    fn request(&mut self) {
        self.send();
        self.take_event();
        assert_eq!(statuses(&self.pair.server), [CompletionStatus::Success]);
        self.prepare();
    }

    fn is_readable(&self) -> bool {
        self.pair.server.channel.events().signal().is_raised()
    }

    #[track_caller]
    fn take_one_event(&self) {
        assert!(self.is_readable());
        self.pair.server.channel.events().pop().unwrap().acknowledge(1);
    }

    #[track_caller]
    fn take_event(&self) {
        self.take_one_event();
        assert!(!self.is_readable());
    }
}

#[test]
fn a_request_wakes_the_program_and_no_progress_thread() {
    let mut talk = Talk::new();
    let before = talk.pair.simulation.counts();
    (0..10).for_each(|_| talk.request());
    let after = talk.pair.simulation.counts();
    assert_eq!(
        (after.direct_wake_ups - before.direct_wake_ups, after.doorbells),
        (10, before.doorbells)
    );
}

#[test]
fn a_list_wakes_the_program_once() {
    let mut talk = Talk::new();
    (0..2).for_each(|_| talk.pair.server.post_receive(1, &[talk.memory.whole()]).unwrap());
    let (flags, data, target) = (SendFlags::empty(), SendData::Inline(&[b"x"]), Target::Peer);
    let request = SendRequest { id: 0, operation: SEND, flags, data, target };
    let before = talk.pair.simulation.counts();
    talk.pair.client.qp.sends(|list| (0..3).try_for_each(|_| list.post(&request))).unwrap();
    talk.pair.simulation.run(INSTANT);
    talk.take_event();
    assert_eq!(statuses(&talk.pair.server), [CompletionStatus::Success; 3]);
    let after = talk.pair.simulation.counts();
    assert_eq!(
        (after.direct_wake_ups - before.direct_wake_ups, after.doorbells),
        (1, before.doorbells)
    );
}

#[test]
fn every_event_has_its_token_though_the_program_arms_again_during_a_list() {
    let mut talk = Talk::new();
    let (flags, data, target) = (SendFlags::empty(), SendData::Inline(&[b"x"]), Target::Peer);
    let request = SendRequest { id: 0, operation: SEND, flags, data, target };
    let posted = talk.pair.client.qp.sends(|list| {
        for _ in 0..3 {
            list.post(&request)?;
            assert_eq!(talk.pair.server.completions.poll(1, |_| {})?, 1);
            talk.prepare();
        }
        Ok(())
    });
    posted.unwrap();
    talk.pair.simulation.run(INSTANT);
    (0..3).for_each(|_| talk.take_one_event());
    assert!(!talk.is_readable());
}

#[test]
fn a_program_that_ignores_its_event_still_acknowledges() {
    let mut talk = Talk::new();
    talk.pair.post(SEND, &[]);
    talk.pair.simulation.run(MOMENT);
    assert_eq!(statuses(&talk.pair.client), [CompletionStatus::Success]);
    talk.take_event();
}

#[test]
fn arming_before_reading_the_event_arms_for_the_next_message() {
    let mut talk = Talk::new();
    talk.send();
    talk.prepare();
    talk.take_event();
    assert_eq!(statuses(&talk.pair.server).len(), 1);
    talk.request();
}

#[test]
fn an_event_comes_though_the_peer_stops_before_it_gives_the_token() {
    let mut talk = Talk::new();
    talk.pair.simulation.set_loses_tokens(true);
    talk.send();
    assert!(!talk.is_readable());
    talk.pair.simulation.run(Duration::from_secs(1));
    talk.take_event();
    talk.pair.simulation.run(Duration::from_secs(1));
    assert!(talk.pair.simulation.is_idle());
}

#[test]
fn a_token_has_its_event_though_the_queue_pair_is_reset_first() {
    let mut talk = Talk::new();
    talk.send();
    talk.pair.server.move_to(QpState::Reset).unwrap();
    talk.take_event();
}

#[test]
fn arming_fires_for_what_came_since_an_empty_poll_and_not_for_what_has_had_its_event() {
    let mut talk = Talk::new();
    talk.pair.server.context.engine().platform().switch_to(0);
    (0..2).for_each(|_| talk.pair.server.post_receive(1, &[talk.memory.whole()]).unwrap());
    (0..2).for_each(|_| talk.send());
    talk.take_event();
    talk.pair.server.completions.arm(true).unwrap();
    assert_eq!((statuses(&talk.pair.server).len(), talk.pair.server.poll().len()), (2, 0));
    talk.send();
    talk.pair.simulation.run(MOMENT);
    talk.pair.server.completions.arm(true).unwrap();
    assert!(!talk.is_readable(), "the message is not solicited");
    talk.pair.server.completions.arm(false).unwrap();
    talk.take_event();
    talk.pair.server.completions.arm(false).unwrap();
    assert!(!talk.is_readable());
}
