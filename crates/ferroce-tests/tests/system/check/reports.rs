//! The command's flags, statuses and forms of output.

use std::fs;

use ferroce_tests::Host;
use serde_json::Value;

use super::{check, example, findings};

#[test]
fn childrens_findings_are_folded_and_fail_a_program_that_succeeds() {
    let host = Host::new();
    let leak = example(&host, "wrong-leak");
    let output = check(&host, "", "sh -c").arg(format!("{leak}; cd /; {leak}; echo own")).output();
    assert_eq!((output.status.code(), &*output.stdout), (Some(1), "own\n"), "{output}");
    assert_eq!(output.stderr.matches("[leak]").count(), 1, "{output}");
    for part in [
        "wrong_leak at ",
        "An adapter: ",
        "1 error in 2 processes",
        "2x  wrong_leak",
        "check --seed ",
    ] {
        assert!(output.stderr.contains(part), "{part}: {output}");
    }
}

#[test]
fn the_status_follows_the_program_and_the_threshold() {
    let host = Host::new();
    let status = |flags, line: &str| check(&host, flags, line).output().status.code();
    let (warning, note) = (example(&host, "wrong-gid-index"), example(&host, "wrong-left-at-exit"));
    assert_eq!([status("", &warning), status("--fail-on error", &warning)], [Some(1), Some(0)]);
    assert_eq!([status("", &note), status("--fail-on note", &note)], [Some(0), Some(1)]);
    assert_eq!([status("", "ls /absent"), status("", "absent")], [Some(2), Some(127)]);
    assert_eq!(status("--timeout 0.1", "sleep 50"), Some(143));
    assert!(check(&host, "", "true").succeeds().stderr.contains("nothing was checked"));
}

#[test]
fn a_timeout_ends_the_children_of_a_script() {
    let host = Host::new();
    fs::write(host.home().join("script"), "(trap '' TERM; sleep 30; echo left) &\nwait\n").unwrap();
    // The pipe's reader waits for every process that could write.
    let line = format!("{} check --timeout 3 -- sh script | cat", ferroce_tests::ferroce_binary());
    fs::write(host.home().join("job"), line).unwrap();
    let output = host.rdma("sh job").succeeds();
    assert!(output.stdout.is_empty() && output.stderr.contains("at the timeout"), "{output}");
}

#[test]
fn files_read_the_same_however_they_were_saved() {
    let host = Host::new();
    let forms = |text: &str| -> [Vec<u8>; 3] {
        [
            format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            [b"# caf\xe9\n", text.as_bytes()].concat(),
            text.replace('\n', "\r").into(),
        ]
    };
    let device = check(&host, "--adapter connectx", "ibv_devinfo -v").succeeds().stdout;
    for (adapter, known) in forms(&device).into_iter().zip(forms("# old\nleak\n")) {
        fs::write(host.home().join("saved"), adapter).unwrap();
        fs::write(host.home().join("known"), known).unwrap();
        assert_eq!(check(&host, "--adapter saved", "ibv_devinfo -v").succeeds().stdout, device);
        check(&host, "--suppressions known", &example(&host, "wrong-leak")).succeeds();
    }
}

#[test]
fn strict_is_the_same_with_the_programs_status() {
    let host = Host::new();
    let (wrong, right) = (example(&host, "wrong-leak"), example(&host, "right-leak"));
    let output = host.ferroce(format!("run --strict -- {wrong}")).succeeds();
    assert!(output.stderr.contains("] strict: error: a memory region is never"), "{output}");
    assert!(output.stderr.contains("rules.md:"), "{output}");
    assert_eq!(host.ferroce(format!("run --strict -- {right}")).succeeds().stderr, "");
    assert_eq!(host.rdma(&wrong).succeeds().stderr, "");

    let by_variable = host.rdma(&wrong).env("FERROCE_STRICT", "1").succeeds().stderr;
    assert!(
        by_variable.contains("] strict: error: ") && by_variable.lines().count() == 1,
        "{by_variable}"
    );
}

#[test]
fn a_gentle_device_keeps_the_rules_and_drops_the_tricks() {
    let host = Host::new();
    check(&host, "--gentle", &example(&host, "wrong-undefined-field")).succeeds();
    check(&host, "--gentle", &example(&host, "wrong-over-capacity")).succeeds();
    let output = check(&host, "--gentle --json", &example(&host, "wrong-missing-fence")).output();
    assert_eq!(findings(&output)[0]["rule"], "missing-fence");
}

#[test]
fn suppressions_match_rules_functions_and_lines() {
    let host = Host::new();
    let run = |text: &str| {
        fs::write(host.home().join("known"), text).unwrap();
        check(&host, "--suppressions known", &example(&host, "wrong-leak")).output()
    };
    let line = super::examples().1.iter().find(|it| it.rule == "leak").unwrap().line;
    for text in
        ["leak", "\u{feff}# old\r\n\r\n leak: wrong_leak # why\r\n", &format!("*:rules.md:{line}")]
    {
        let output = run(text);
        assert!(
            output.status.success() && output.stderr.contains("1 suppressed"),
            "{text}: {output}"
        );
    }
    for text in ["loopback", "leak:elsewhere", &format!("leak:rules.md:{}", line / 10)] {
        assert_eq!(run(text).status.code(), Some(1), "{text}");
    }
    let output = run("leak\nleek");
    assert!(output.status.code() == Some(125) && output.stderr.contains("known:2"), "{output}");
}

#[test]
fn sarif_has_the_rule_and_the_line() {
    let host = Host::new();
    check(&host, "--sarif found.sarif", &example(&host, "wrong-leak")).output();
    let sarif: Value =
        serde_json::from_slice(&fs::read(host.home().join("found.sarif")).unwrap()).unwrap();
    let (run, line) =
        (&sarif["runs"][0], super::examples().1.iter().find(|it| it.rule == "leak").unwrap().line);
    let result = &run["results"][0];
    assert_eq!(
        (&sarif["version"], &result["ruleId"], &result["level"]),
        (&"2.1.0".into(), &"leak".into(), &"error".into())
    );
    assert_eq!(result["locations"][0]["physicalLocation"]["region"]["startLine"], line);
    assert!(run["tool"]["driver"]["rules"].as_array().unwrap().iter().any(|it| it["id"] == "leak"));
}

#[test]
fn an_adapter_is_named_or_read_from_what_devinfo_printed() {
    let host = Host::new();
    let describe = |adapter: &str| check(&host, &format!("--adapter {adapter}"), "ibv_devinfo -v");
    let words = |text: String| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let connectx = describe("connectx").succeeds().stdout;
    let routed = format!("GID[ 3]: ::ffff:{}, RoCE v2", host.ipv4());
    for part in ["max_sge: 30 ", "max_qp_rd_atom: 16 ", "RoCE v1", &routed] {
        assert!(words(connectx.clone()).contains(part), "{part}: {connectx}");
    }
    let saved = connectx.replace("1024 (3)", "512 (2)");
    fs::write(host.home().join("saved"), saved.replace('\n', "\r\n")).unwrap();
    assert_eq!(describe("saved").succeeds().stdout, saved);

    fs::write(host.home().join("brief"), host.rdma("ibv_devinfo").succeeds().stdout).unwrap();
    for (adapter, cause) in [("brief", "without -v"), ("absent", "connectx, e810")] {
        let output = describe(adapter).output();
        assert!(output.status.code() == Some(125) && output.stderr.contains(cause), "{output}");
    }
    check(&host, "--adapter ferroce", &example(&host, "wrong-loopback")).succeeds();
    check(&host, "--locked-memory 2M", &example(&host, "wrong-locked-memory")).succeeds();
}
