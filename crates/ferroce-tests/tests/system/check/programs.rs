//! Correct programs pass on the hostile device, and draw nothing worse than a note.

use ferroce_tests::Host;

use super::check;

fn converse(server: &Host, client: &Host, serving: &str, connecting: &str) {
    let flags = "--locked-memory unlimited";
    let listener = check(server, flags, &format!("stdbuf -oL {serving}")).serve();
    let output = check(client, flags, &format!("{connecting} {}", server.ipv4())).succeeds();
    assert!(output.stderr.contains(" in 1 process"), "{output}");
    listener.succeeds();
}

#[test]
fn debians_programs_draw_no_finding() {
    let (one, two) = Host::pair(1500);
    for client in [&one, &two] {
        for (serving, connecting) in [
            ("rping -V -C 100 -S 5000 -s", "rping -V -C 100 -S 5000 -c -a"),
            ("ucmatose -c 4", "ucmatose -c 4 -s"),
            ("rdma_server", "rdma_client -s"),
            ("ibv_rc_pingpong -g 3 -n 100 -e", "ibv_rc_pingpong -g 3 -n 100 -e"),
        ] {
            converse(&one, client, serving, connecting);
        }
    }
}

#[test]
fn unusual_styles_draw_just_the_findings_that_they_deserve() {
    let (host, program) = (Host::new(), ferroce_tests::c_program("rules"));
    for (style, expected) in [
        ("arm_then_post", &[][..]),
        ("arm_twice", &[]),
        ("shared_receives_with_one_id", &[]),
        ("busy_after_arming", &["warning missed-wakeup"]),
        ("refused_while_another_registers", &["warning locked-memory"]),
        ("short_receive", &["error bad-buffer"]),
        ("receive_without_region", &["note destroyed-in-use", "error stale-key"]),
    ] {
        let output = check(
            &host,
            "--json --locked-memory 1M",
            &format!("{program} {style} {}", host.ipv4()),
        )
        .output();
        let name =
            |it: &serde_json::Value| format!("{} {}", it["level"], it["rule"]).replace('"', "");
        assert_eq!(Vec::from_iter(super::findings(&output).iter().map(name)), expected, "{output}");
        assert!(output.stderr.contains("The program succeeded"), "{output}");
    }
}

/// The command is itself a program on the `ferroce` crate.
#[test]
fn rust_programs_are_checked_too() {
    let (one, two) = Host::pair(1500);
    let ferroce = ferroce_tests::ferroce_binary();
    // The crate fits its buffers to the limit, as it does on an adapter.
    let server =
        check(&one, "--json --locked-memory 96K", &format!("{ferroce} ping --listen")).serve();
    for client in [&one, &two] {
        let output = check(client, "", &format!("{ferroce} ping {}", one.ipv4())).succeeds();
        assert!(output.stderr.contains(" in 1 process"), "{output}");
    }
    server.signal(ferroce_tests::Signal::TERM);
    let output = server.wait();
    assert!(super::findings(&output).iter().all(|it| it["level"] == "suspect"), "{output}");

    let output = check(&one, "--json", &format!("{ferroce} ping 127.0.0.1")).output();
    assert_eq!(super::findings(&output)[0]["rule"], "loopback", "{output}");
}
