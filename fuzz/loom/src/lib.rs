//! The local link's `ring.rs`, unchanged, under every interleaving and reordering that loom knows.
//!
//! This crate poses as `std`, so that the file's atomics are loom's, and supplies its two neighbours.
#![cfg(test)]
#![no_std]

extern crate self as std;
extern crate std as real;

use loom::sync;
use real::os;

#[expect(dead_code, reason = "only the protocols are tested here")]
#[path = "../../../crates/ferroce-host/src/local/ring.rs"]
mod ring;

use loom::sync::atomic::Ordering::Relaxed;
use loom::thread;
use ring::{LINE, Rings, Wake};

mod descriptor {
    pub type Descriptor = real::io::Stdin;
}

mod segment {
    use core::cell::RefCell;

    use ferroce_types::Result;
    use loom::sync::atomic::AtomicU64;
    use real::collections::BTreeMap;
    use real::sync::Arc;

    use crate::descriptor::Descriptor;
    use crate::ring::{CONTROL_BYTES, RING_BYTES};

    type Words = Arc<BTreeMap<usize, AtomicU64>>;

    real::thread_local! {
        /// The segment that has been made and not yet opened.
        static MADE: RefCell<Option<Words>> = const { RefCell::new(None) };
    }

    /// The control words, and the first lines of the first lane.
    #[derive(Clone, Debug)]
    pub struct Segment<const SIZE: usize>(Words);

    impl<const SIZE: usize> Segment<SIZE> {
        pub fn create() -> Result<(Self, Descriptor)> {
            let rings = [CONTROL_BYTES, CONTROL_BYTES + RING_BYTES].map(|start| start..start + 256);
            let offsets = (0..CONTROL_BYTES).chain(rings.into_iter().flatten()).step_by(8);
            let words: Words =
                Arc::new(offsets.map(|offset| (offset, AtomicU64::new(0))).collect());
            MADE.set(Some(Arc::clone(&words)));
            Ok((Self(words), real::io::stdin()))
        }

        pub fn open<File>(_: File) -> Result<Self> {
            Ok(Self(MADE.take().unwrap()))
        }

        pub fn address(&self) -> u64 {
            0
        }

        pub fn word(&self, offset: usize) -> &AtomicU64 {
            &self.0[&offset]
        }
    }
}

/// A writer and a reader, with the first doorbell used up.
fn link() -> (Rings, Rings) {
    let (writer, file) = Rings::create(7).unwrap();
    let reader = Rings::open(file).unwrap();
    assert!(writer.take_wake(false));
    (writer, reader)
}

fn send(writer: &Rings, value: u64) {
    writer.shared.word(writer.outgoing_offset(writer.produced()) + 8).store(value, Relaxed);
    writer.publish(LINE);
}

fn receive(reader: &Rings) -> Option<u64> {
    let value = reader.shared.word(reader.record_at(reader.consumed())? + 8).load(Relaxed);
    reader.consume_to(reader.consumed() + LINE as u64);
    Some(value)
}

#[test]
fn a_record_is_whole_when_it_shows() {
    loom::model(|| {
        let (writer, reader) = link();
        let writing = thread::spawn(move || [1, 2].map(|value| send(&writer, value)));
        let seen = [receive(&reader), receive(&reader)];
        assert!(matches!(seen, [None, None | Some(1)] | [Some(1), None | Some(2)]), "{seen:?}");
        writing.join().unwrap();
    });
}

#[test]
fn a_reader_that_goes_to_sleep_sees_the_record_or_is_rung() {
    for (wake, one_sided) in [(Wake::Any, false), (Wake::Any, true), (Wake::OneSided, true)] {
        loom::model(move || {
            let (writer, reader) = link();
            let writing = thread::spawn(move || {
                send(&writer, 1);
                writer.take_wake(one_sided)
            });
            reader.request_wake(wake);
            let has_seen = reader.has_record();
            assert!(writing.join().unwrap() || has_seen);
        });
    }
}

#[test]
fn a_wish_that_is_still_standing_is_not_lost_to_an_earlier_record() {
    loom::model(|| {
        let (writer, reader) = link();
        reader.request_wake(Wake::OneSided);
        let writing = thread::spawn(move || {
            [true, false].map(|one_sided| {
                send(&writer, 1);
                writer.take_wake(one_sided)
            })
        });
        reader.request_wake(Wake::Any);
        let has_seen_both = receive(&reader).is_some() && receive(&reader).is_some();
        assert!(writing.join().unwrap().contains(&true) || has_seen_both);
    });
}

#[test]
fn a_writer_that_waits_for_room_sees_it_or_is_told() {
    loom::model(|| {
        let (writer, reader) = link();
        send(&writer, 1);
        let reading = thread::spawn(move || {
            assert_eq!(receive(&reader), Some(1));
            reader.take_room_request()
        });
        writer.request_room();
        let has_seen = writer.peer_consumed() == LINE as u64;
        assert!(reading.join().unwrap() || has_seen);
    });
}

#[test]
fn a_reader_that_goes_to_sleep_finds_a_parked_acknowledgement_or_is_sent_it() {
    loom::model(|| {
        let (writer, reader) = link();
        let writing = thread::spawn(move || writer.park([1, 2]));
        reader.request_wake(Wake::Any);
        let found = reader.parked();
        assert!(!writing.join().unwrap() || found == Some([1, 2]));
    });
}

#[test]
fn a_parked_acknowledgement_is_never_mixed_with_the_next() {
    loom::model(|| {
        let (writer, reader) = link();
        let writing = thread::spawn(move || {
            writer.park([1, 2]);
            send(&writer, 1);
            writer.park([3, 4]);
        });
        assert!(matches!(reader.parked(), None | Some([1, 2])));
        writing.join().unwrap();
    });
}
