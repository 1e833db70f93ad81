//! `ferroce status`, whose JSON must stay as it is here.

use ferroce_tests::{Host, Signal, stage};
use serde_json::{Value, json};

use super::run;

fn processes(host: &Host) -> Value {
    let text = host.ferroce("status --json").succeeds().stdout;
    serde_json::from_str::<Value>(&text).unwrap()["processes"].take()
}

#[test]
fn a_listener_is_shown_to_its_own_user_only() {
    let host = Host::new();
    assert_eq!(host.ferroce("status --json").succeeds().stdout, "{\"processes\":[]}\n");
    let program = stage("/usr/bin/rping");
    let disguised = program.replace("rping", "a\x1b[2J\"b");
    std::fs::rename(program, &disguised).unwrap();
    let server = host.rdma(format!("{disguised} -s -a {} -p 7001", host.ipv4())).serve();
    let expected = json!([{
        "pid": server.id(), "name": "a\\u{1b}[2J\"b", "error": null, "faults_allowed": false,
        "ids": [{
            "state": "listening", "port_space": "tcp", "device": "fe_eth0",
            "local": "198.18.0.1:7001", "peer": null, "qp": null,
        }],
        "queue_pairs": [], "drops": {},
    }]);
    assert_eq!(processes(&host), expected);
    let table = host.ferroce("status").succeeds().stdout;
    assert!(table.contains("198.18.0.1:7001") && !table.contains('\x1b'), "{table}");
    for user in [0, 1234] {
        assert_eq!(host.ferroce("status").as_user(user).succeeds().stdout.lines().count(), 1);
    }
}

#[test]
fn a_connection_shows_its_traffic_and_its_losses() {
    let host = Host::new();
    let _server = host.rdma(format!("rping -s -a {}", host.ipv4())).serve();
    let line = format!("rping -c -a {}", host.ipv4());
    let mut client = run(&host, "--drop 5% --delay 1ms", &line).spawn();
    let (pid, mut found) = (client.id(), Value::Null);
    client.wait_until("it has sent a packet again", |_| {
        let all = processes(&host);
        found = json!(all.as_array().unwrap().iter().find(|process| process["pid"] == pid));
        let has_resent = found["queue_pairs"][0]["retransmitted_packets"].as_u64() > Some(0);
        has_resent && found["drops"]["injected"].as_u64() > Some(0)
    });
    let (id, qp) = (&found["ids"][0], &found["queue_pairs"][0]);
    assert_eq!([&id["state"], &id["peer"]], ["established", "198.18.0.1:7174"]);
    let texts = ["type", "state", "device", "peer"].map(|name| &qp[name]);
    assert_eq!(texts, ["RC", "RTS", "fe_eth0", "198.18.0.1"]);
    assert_eq!(id["qp"], qp["number"]);
    assert!(["number", "peer_qp", "sent_bytes", "received_bytes"].iter().all(|it| qp[it].is_u64()));

    host.ferroce("status --watch").spawn().wait_for_output("B/s)");
    host.ferroce("status --watch --json").spawn().wait_for_output("\"sent_bytes_per_second\":");
}

#[test]
fn a_stopped_process_hangs_nothing_and_misses_its_fault() {
    let host = Host::new();
    let mut stopped = run(&host, "--allow-faults", "rping -s -a 198.18.0.1 -p 1111").serve();
    let _running = host.rdma("rping -s -a 198.18.0.1 -p 2222").serve();
    stopped.signal(Signal::STOP);
    let state = format!("/proc/{}/status", stopped.id());
    stopped
        .wait_until("it stops", |_| std::fs::read_to_string(&state).unwrap().contains("(stopped)"));
    let inject = host.ferroce(format!("inject {} remove-device fe_eth0", stopped.id())).spawn();
    let table = host.ferroce("status").succeeds().stdout;
    assert!(table.contains(":2222") && table.contains("(rping): it does not answer"), "{table}");
    assert!(inject.wait().stderr.contains("does not answer"));

    stopped.signal(Signal::CONT);
    let table = host.ferroce("status").succeeds().stdout;
    assert_eq!(table.matches("listening").count(), 2, "{table}");
}
