//! What went wrong is named, and what only the capture missed is not blamed on the network.

use ferroce_wire::mad::{CmMad, Reject, RejectReason};
use ferroce_wire::{Acknowledgement, Header, MANAGEMENT_QP, Nak, Operation, Psn, Service, packet};

use crate::support::{
    ETHERNET, Frame, MILLISECOND, assemble, assert_verdict, batch, explain, frames, paced, story,
    verdicts,
};

const RPING: &str = "12 messages of 384 bytes in all, then the client disconnected";

pub fn header(operation: Operation, psn: u32) -> Header {
    let (psn, destination_qp) = (Psn::new(psn), if operation.is_response() { 7 } else { 8 });
    let header = Header { operation, psn, destination_qp, pkey: 0xffff, ..Header::default() };
    Header { first: true, last: true, ..header }
}

fn send(psn: u32) -> Vec<u8> {
    batch(1, &[(header(Operation::Send, psn), &[0; 100])])
}

fn answer(psn: u32, acknowledgement: Acknowledgement) -> Vec<u8> {
    batch(2, &[(Header { acknowledgement, ..header(Operation::Acknowledge, psn) }, &[])])
}

fn ack(psn: u32) -> Vec<u8> {
    answer(psn, Acknowledgement::PLAIN)
}

fn without(name: &str, lost: impl Fn(usize) -> bool) -> Vec<Frame> {
    frames(name).into_iter().enumerate().filter(|(at, _)| !lost(*at)).map(|it| it.1).collect()
}

#[test]
fn a_request_that_is_never_answered_is_named() {
    let told = |frames: Vec<Vec<u8>>| story(&paced(frames));
    let unanswered = "unanswered: the SEND with PSN 6 had no answer when the capture ended";
    assert_verdict(&told(vec![send(6)]), unanswered);
    assert!(told(vec![send(5), send(6)]).contains("note: nothing came from 198.18.0.2"));
    assert_verdict(&told(vec![send(5), ack(5), send(6), send(6)]), unanswered);
    assert_verdict(&told(vec![send(6); 3]), "failed: the peer stopped answering: 2 packets");
    let unheard = (0..8).flat_map(|_| [send(6), ack(6)]);
    let text = told((0..6).flat_map(|psn| [send(psn), ack(psn)]).chain(unheard).collect());
    assert_verdict(&text, "failed: the peer's answers do not reach the sender");

    // A capture that is stopped amid traffic, and one that goes on.
    let mut flowing = paced([send(5), ack(5), send(6), vec![0; 60]]);
    assert_verdict(&story(&flowing), "ok: 2 messages");
    assert!(story(&flowing).contains("note: the SEND with PSN 6 had no answer"));
    flowing[3].0 = 5000 * MILLISECOND;
    assert_verdict(&story(&flowing), unanswered);

    let text = story(&without("atomics", |at| at == 8));
    assert_verdict(&text, "unanswered: the COMPARE_SWAP with PSN");
    assert!(text.contains("when its sender disconnected"), "{text}");
    let mut read = frames("multi-packet-write-read");
    read.truncate(8);
    read.push((read[7].0 + 1000 * MILLISECOND, vec![0; 60]));
    assert_verdict(&story(&read), "unanswered: the READ");
}

#[test]
fn the_padding_of_a_cooked_header_does_not_make_a_retransmission_a_copy() {
    let frame = send(6);
    let cooked = |junk| [&[0, 4, 0, 1, 0, 6], &frame[6..12], &[junk; 2], &frame[12..]].concat();
    let text = explain(&assemble(113, &paced([1, 2, 3].map(cooked)), usize::MAX)).0;
    assert_verdict(&text, "failed: the peer stopped answering");
}

#[test]
fn a_gap_on_uc_is_named() {
    for lost in 1..4 {
        let packets = (0..6).filter(|&index| index != lost).map(|index| {
            let message = Header { service: Service::Uc, ..header(Operation::Send, index / 3 * 3) };
            batch(1, &[(packet::cut(&message, index % 3, 3), &[0; 256])])
        });
        let gap = format!("failed: packets were lost or late (1 gap, the first at PSN {lost})");
        assert_verdict(&story(&paced(packets)), &gap);
    }
}

#[test]
fn a_retransmission_whose_original_was_not_seen_counts_once() {
    let nak = answer(2, Acknowledgement::Nak(Nak::Sequence));
    let frames = paced([send(1), send(3), nak, send(2), send(3), ack(3)]);
    let verdict = "slow: packets were lost or late (1 packet sent again, 1 gap reported); 3 messages \
                   of 300 bytes";
    assert_verdict(&story(&frames), verdict);
}

#[test]
fn a_resumed_read_is_a_repeat_and_the_next_read_is_not() {
    let read = |psn, address, dma_length| {
        let mut header = Header { dma_length, ..header(Operation::ReadRequest, psn) };
        header.remote.address = address;
        batch(1, &[(header, &[])])
    };
    let response = |psn, last, size| {
        batch(2, &[(Header { last, ..header(Operation::ReadResponse, psn) }, &vec![0; size])])
    };
    let (start, rest) = ([read(10, 0, 3000), response(10, false, 1024)], read(12, 2048, 952));
    let end = [rest, response(12, true, 952), read(13, 0, 500), response(13, true, 500)];
    let text = story(&paced(start.into_iter().chain(end)));
    assert!(
        text.contains("(1 packet sent again") && text.contains("2 messages of 3500 "),
        "{text}"
    );
}

#[test]
fn a_packet_that_only_the_capture_missed_is_no_loss() {
    for (name, packets) in [("rping-ipv4", 27), ("immediate", 15)] {
        for lost in 0..packets {
            let text = story(&without(name, |at| at == lost));
            let is_fair = |it: &&str| it.starts_with("ok") || it.starts_with("unanswered");
            assert!(verdicts(&text).iter().all(is_fair), "without {lost}:\n{text}");
        }
    }
    let text = story(&paced([send(1), send(3), ack(4)]));
    assert_verdict(&text, "ok: 2 messages");
    assert!(text.contains("note: the capture lacks 2 packets"), "{text}");
}

#[test]
fn a_capture_may_begin_anywhere() {
    for first in 0..28 {
        let text = story(&without("rping-ipv6", |at| at < first));
        assert!(verdicts(&text).iter().all(|it| it.starts_with("ok")), "from {first}:\n{text}");
    }
    let text = story(&without("nak-remote-access", |at| at < 3));
    assert!(verdicts(&text).iter().any(|it| it.starts_with("failed: the WRITE")), "{text}");
}

#[test]
fn a_queue_pair_number_may_be_used_again() {
    let text = story(&paced([9_000_000, 5_000_000].into_iter().flat_map(|it| [send(it), ack(it)])));
    assert_eq!(verdicts(&text), ["ok: 1 message of 100 bytes in all"; 2]);
}

#[test]
fn a_refusal_that_a_later_request_overcomes_is_no_failure() {
    let mut frames = frames("private-data");
    let (time, mut refusal) = frames[1].clone();
    let (header, _) = packet::parse(&refusal[42..]).unwrap();
    assert_eq!(header.destination_qp, MANAGEMENT_QP);
    let remote_id = u32::from_be_bytes(*frames[0].1[86..].first_chunk().unwrap());
    let reject =
        Reject { remote_id, reason: RejectReason::INVALID_SERVICE_ID, ..Reject::default() };
    let mad = CmMad { transaction: 0, modifier: 0, message: reject.into() };
    refusal[62..318].copy_from_slice(&mad.emit());
    frames.splice(1..1, [(time, refusal), (time, frames[0].1.clone())]);
    assert_verdict(&story(&frames), "slow: nobody listened for the first");
}

#[test]
fn congestion_is_counted_and_named() {
    let original = frames("rping-ipv4");
    let told = |frame: Vec<u8>, replaces: usize| {
        let mut frames = original.clone();
        frames.splice(4..4 + replaces, [(original[4].0, frame)]);
        let (text, summary) = explain(&assemble(ETHERNET, &frames, usize::MAX));
        assert_eq!(summary.warnings(), [""; 0]);
        verdicts(&text).concat()
    };
    let congested = |sign| format!("slow: the network was congested (1 {sign}); {RPING}");

    let mut frame = original[4].1.clone();
    let (ack, _) = packet::parse(&frame[42..]).unwrap();
    frame[15] |= 3;
    assert_eq!(told(frame, 1), congested("ECN mark"));

    let notification = Header { operation: Operation::CongestionNotification, ..ack };
    let mut frame = batch(2, &[(notification, &[])]);
    frame[26..34].copy_from_slice(&original[4].1[26..34]);
    assert_eq!(told(frame, 0), congested("congestion notification"));

    let control = |body: &[u8]| [&[1; 12][..], &[0x88, 8], body, &[0; 40]].concat();
    assert_eq!(told(control(&[0, 1, 0xff, 0xff]), 0), congested("pause frame"));
    assert_eq!(told(control(&[1, 1, 0, 2, 0, 0, 0, 9]), 0), congested("pause frame"));
    assert_eq!(told(control(&[1, 1, 0, 2, 0, 9, 0, 0]), 0), format!("ok: {RPING}"));
}

#[test]
fn a_batch_is_counted_whole_at_any_snap_length() {
    let mut frames = Vec::new();
    for first in [0, 20, 40] {
        let (message, data) = (header(Operation::Send, first), [0xff; 20_000]);
        let cut = |(index, part)| (packet::cut(&message, index, 20), part);
        let packets: Vec<_> = (0..).zip(data.chunks(1024)).map(cut).collect();
        frames.extend([batch(1, &packets[..8]), batch(1, &packets[8..]), ack(first + 19)]);
    }
    let small: Vec<_> = (60..70).map(|psn| (header(Operation::Send, psn), &[0; 200][..])).collect();
    frames.extend([batch(1, &small), ack(69)]);
    for snap in (96..2400).step_by(13).chain([128, 1500, usize::MAX]) {
        let (text, summary) = explain(&assemble(ETHERNET, &paced(frames.clone()), snap));
        assert_eq!(verdicts(&text), ["ok: 13 messages of 62000 bytes in all"], "{snap}:\n{text}");
        assert_eq!(summary.warnings().concat().contains("batches"), snap != usize::MAX);
    }
}

#[test]
fn a_batch_and_its_packets_in_our_own_capture_are_copies() {
    let mut frames = Vec::new();
    for first in [0, 8, 16] {
        let sends = (first..first + 8).map(|psn| (header(Operation::Send, psn), &[0; 100][..]));
        frames.push(batch(1, &sends.collect::<Vec<_>>()));
        frames.extend((first..first + 8).map(send).chain([ack(first + 7), ack(first + 7)]));
    }
    let (text, _) = explain(&assemble(ETHERNET, &paced(frames), usize::MAX));
    assert_eq!(verdicts(&text), ["ok: 24 messages of 2400 bytes in all"], "{text}");
}
