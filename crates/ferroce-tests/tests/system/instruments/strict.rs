//! `ferroce run --strict`: each finding, and none where there is no bug.

use ferroce_tests::Host;

use super::{provoke, run};

#[test]
fn each_bug_is_one_line_and_only_when_asked_for() {
    let host = Host::new();
    let leaks = "2 queue pairs, 1 completion queue, 1 memory key, 1 protection domain\n";
    for (mode, finding) in [
        ("leak", format!("leak: never destroyed before exit: {leaks}").as_str()),
        ("overrun", "overrun: a completion queue of 1 entries"),
        ("changed", "changed buffer: the data of send request 0x77"),
    ] {
        assert_eq!(provoke(&host, "", mode).succeeds().stderr, "");
        let output = provoke(&host, "--strict", mode).succeeds();
        assert_eq!(output.stderr.lines().count(), 1, "{output}");
        assert!(output.stderr.contains(&format!("] strict: {finding}")), "{output}");
    }
    assert_eq!(provoke(&host, "--strict", "message").succeeds().stderr, "");
}

#[test]
fn a_destroy_that_waits_for_an_acknowledgement_says_so() {
    let host = Host::new();
    let start = |mode| provoke(&host, "", mode).env("FERROCE_STRICT", "1").spawn();
    let (mut queue, mut id) =
        (start("unacknowledged_completion"), start("unacknowledged_cm_event"));
    queue.wait_for_output("destroying a completion queue waits for ibv_ack_cq_events");
    id.wait_for_output("waits for rdma_ack_cm_event");
}

#[test]
fn what_adapters_refuse_is_refused() {
    let host = Host::new();
    provoke(&host, "", "lid").succeeds();
    let output = provoke(&host, "--strict", "lid").output();
    assert!(!output.status.success() && output.stderr.contains("needs a GID"), "{output}");

    let output = run(&host, "--strict", "rping -c -a 127.0.0.1 -C 1").output();
    assert!(!output.status.success() && output.stderr.contains("loopback address"), "{output}");
}

#[test]
fn debians_programs_draw_no_finding() {
    let (one, two) = Host::pair(1500);
    let address = one.ipv4();
    for client in [&one, &two] {
        for (serving, connecting) in [
            ("rping -V -C 200 -S 5000 -s -a", "rping -V -C 200 -S 5000 -c -a"),
            ("ucmatose -c 4 -b", "ucmatose -c 4 -s"),
        ] {
            let server = run(&one, "--strict", &format!("{serving} {address}")).serve();
            let client = run(client, "--strict", &format!("{connecting} {address}"));
            for output in [client.succeeds(), server.succeeds()] {
                assert!(!output.stderr.contains("strict"), "{output}");
            }
        }
    }
}
