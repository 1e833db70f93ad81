//! Many conversations between two hosts.

use ferroce_wire::{Header, Operation};

use crate::faults::header;
use crate::support::{Frame, MILLISECOND, batch, frames, paced, story, verdicts};

const CLOSED: &str = "ok: 0 messages of 0 bytes in all, then the client disconnected";
/// Where a CM message starts in a frame.
const MESSAGE: usize = 86;

/// The five messages of a connection, whose client and server have these communication IDs.
fn connection(original: &[Frame], ids: [u32; 2]) -> Vec<Vec<u8>> {
    let change = |(index, (_, frame)): (usize, &Frame)| {
        let (mut frame, sender) = (frame.clone(), [0, 1, 0, 0, 1][index]);
        frame[MESSAGE..][..4].copy_from_slice(&ids[sender].to_be_bytes());
        if index > 0 {
            frame[MESSAGE + 4..][..4].copy_from_slice(&ids[1 - sender].to_be_bytes());
        }
        frame
    };
    original.iter().enumerate().map(change).collect()
}

fn assert_all(text: &str, count: usize, verdict: &str) {
    let found = verdicts(text);
    assert_eq!((found.iter().find(|it| **it != verdict), found.len()), (None, count));
}

#[test]
fn communication_ids_may_recur() {
    let original = frames("private-data");
    let all = (0..6000).flat_map(|index| connection(&original, [1 + index % 701, 1 + index % 307]));
    assert_all(&story(&paced(all)), 6000, CLOSED);
}

#[test]
fn ten_thousand_connections_may_be_open_at_once() {
    let original = frames("private-data");
    let all: Vec<_> = (1..=10_000).map(|id| connection(&original, [id, id])).collect();
    let steps = (0..5).flat_map(|step| all.iter().map(move |it| it[step].clone()));
    let frames: Vec<_> = steps.map(|frame| (MILLISECOND, frame)).collect();
    assert_all(&story(&frames), 10_000, CLOSED);
}

#[test]
fn queue_pairs_with_no_handshake_find_their_answers_though_all_start_at_one_psn() {
    let mut frames = Vec::new();
    for psn in 0..2 {
        for (host, operation) in [(1, Operation::Send), (2, Operation::Acknowledge)] {
            let packet = |destination_qp| Header { destination_qp, ..header(operation, psn) };
            frames.extend((10..1010).map(|qp| batch(host, &[(packet(qp), &[])])));
        }
    }
    assert_all(&story(&paced(frames)), 1000, "ok: 2 messages of 0 bytes in all");
}
