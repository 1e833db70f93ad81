//! The link's `ring.rs`, unchanged, under every interleaving and reordering that loom knows.

#[expect(dead_code, reason = "only the protocols are tested here")]
#[path = "../src/ring.rs"]
mod ring;

use std::collections::BTreeMap;
use std::sync::Arc;

use loom::sync::atomic::{self, AtomicBool, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use loom::thread;
use ring::{CONTROL_BYTES, Consumed, Control, LINE, Rings, Wake, Words};

const RING_BYTES: usize = 4 * LINE;
const RECORD: u64 = LINE as u64;

/// The lines that one lane uses.
#[derive(Clone)]
struct Memory(Arc<BTreeMap<usize, [AtomicU64; 8]>>);

impl Words for Memory {
    fn ring_bytes(&self) -> usize {
        RING_BYTES
    }

    fn lanes(&self) -> usize {
        1
    }

    fn line(&self, offset: usize) -> &[AtomicU64; 8] {
        &self.0[&(offset / LINE * LINE)]
    }
}

/// Both sides of a link, with the first doorbells used up.
fn link() -> [Arc<Rings<Memory>>; 2] {
    let rings = (CONTROL_BYTES..CONTROL_BYTES + 2 * RING_BYTES).step_by(LINE);
    let line = |offset| (offset, std::array::from_fn(|_| AtomicU64::new(0)));
    let memory = Memory(Arc::new((0..1024).step_by(2 * LINE).chain(rings).map(line).collect()));
    [Control::create(memory.clone(), 7), Control::open(memory)].map(|control| {
        assert!(control.take_wake());
        Arc::new(Rings::new(control, 0))
    })
}

/// Publishes a record that holds `value`. Returns whether that rings the doorbell.
fn send(rings: &Rings<Memory>, value: u64, is_awaited: bool) -> bool {
    let position = rings.produced();
    rings.shared().word(rings.outgoing_offset(position) + 8).store(value, Relaxed);
    if is_awaited {
        rings.await_up_to(position + RECORD);
    }
    rings.publish(position + RECORD);
    rings.announce() != Wake::Never && rings.control.take_wake()
}

/// Takes a record. Returns its value, and whether that rings the doorbell.
fn receive(rings: &Rings<Memory>, is_carried_out: bool) -> Option<(u64, bool)> {
    let position = rings.consumed().position();
    let value = rings.shared().word(rings.record_at(position)? + 8).load(Relaxed);
    if !is_carried_out {
        rings.void(position);
    }
    rings.consume_to(position + RECORD);
    Some((value, rings.take_awaiter(position)))
}

/// Whether a sender that has heard `consumed` takes its first record for acknowledged.
fn is_acknowledged(rings: &Rings<Memory>, consumed: Consumed) -> bool {
    consumed.position() > 0 && !(consumed.has_void() && rings.is_void(0))
}

#[test]
fn a_record_is_whole_when_it_shows() {
    loom::model(|| {
        let [writer, reader] = link();
        let writing = thread::spawn(move || [1, 2].map(|value| send(&writer, value, false)));
        let seen = [(); 2].map(|()| receive(&reader, true).map(|(value, _)| value));
        assert!(matches!(seen, [None, None | Some(1)] | [Some(1), None | Some(2)]), "{seen:?}");
        writing.join().unwrap();
    });
}

#[test]
fn a_reader_that_goes_to_sleep_sees_the_record_or_is_rung() {
    for wake in [Wake::UnlessInvited, Wake::Always] {
        loom::model(move || {
            let [writer, reader] = link();
            let writing = thread::spawn(move || send(&writer, 1, false));
            reader.control.request_wake(wake);
            let has_seen = reader.has_record();
            assert!(writing.join().unwrap() || has_seen);
        });
    }
}

#[test]
fn a_sender_that_goes_to_sleep_sees_its_acknowledgement_or_is_rung() {
    loom::model(|| {
        let [sender, receiver] = link();
        let receiving = thread::spawn(move || receive(&receiver, true));
        send(&sender, 1, true);
        sender.control.request_wake(Wake::Always);
        let has_seen = sender.peer_consumed().position() == RECORD;
        assert!(receiving.join().unwrap().is_none_or(|(_, rings)| rings || has_seen));
    });
}

#[test]
fn a_sleeping_sender_that_runs_out_of_room_sees_it_or_is_rung() {
    loom::model(|| {
        let [sender, receiver] = link();
        sender.control.request_wake(Wake::Always);
        send(&sender, 1, false);
        let receiving = thread::spawn(move || receive(&receiver, true).unwrap().1);
        sender.await_all();
        let has_seen = sender.peer_consumed().position() == RECORD;
        assert!(receiving.join().unwrap() || has_seen);
    });
}

#[test]
fn a_request_that_was_not_carried_out_is_never_acknowledged() {
    loom::model(|| {
        let [sender, receiver] = link();
        (1..=2).for_each(|value| _ = send(&sender, value, true));
        let receiving = thread::spawn(move || [false, true].map(|it| receive(&receiver, it)));
        assert!(!is_acknowledged(&sender, sender.peer_consumed()));
        receiving.join().unwrap();
    });
}

#[test]
fn nor_by_the_position_that_another_thread_sends_along() {
    loom::model(|| {
        let [sender, receiver] = link();
        send(&sender, 1, true);
        let answerer = Arc::clone(&receiver);
        let answering = thread::spawn(move || send(&answerer, answerer.consumed().0, false));
        let receiving = thread::spawn(move || receive(&receiver, false));
        if let Some((carried, _)) = receive(&sender, true) {
            assert!(!is_acknowledged(&sender, Consumed(carried)));
        }
        _ = (answering.join().unwrap(), receiving.join().unwrap());
    });
}

#[test]
fn what_an_acknowledged_request_stored_is_there() {
    loom::model(|| {
        let [sender, receiver] = link();
        let target = Arc::new(AtomicBool::new(false));
        send(&sender, 1, true);
        let stored = Arc::clone(&target);
        let receiving = thread::spawn(move || {
            stored.store(true, Relaxed);
            receive(&receiver, true)
        });
        assert!(!is_acknowledged(&sender, sender.peer_consumed()) || target.load(Relaxed));
        receiving.join().unwrap();
    });
}

/// The progress thread stops ticking while one of the program's threads disarms the link to spin.
#[test]
fn a_link_ends_up_armed_once_nobody_ticks() {
    loom::model(|| {
        let [own, peer] = link();
        let is_ticking = Arc::new(AtomicBool::new(true));
        let (ticks, attended) = (Arc::clone(&is_ticking), Arc::clone(&own));
        let attending = thread::spawn(move || {
            ticks.store(false, SeqCst);
            attended.control.request_wake(Wake::Always);
        });
        if is_ticking.load(SeqCst) {
            own.control.cancel_wake();
            if !is_ticking.load(SeqCst) {
                own.control.request_wake(Wake::Always);
            }
        }
        attending.join().unwrap();
        assert_eq!(peer.announce(), Wake::Always);
    });
}
