//! Both forms of each example of `docs/rules.md`.

use ferroce_check::Rule;
use ferroce_tests::Host;
use serde_json::Value;

use super::{Example, check, example, examples, findings};

fn is_swept(example: &Example) -> bool {
    example.rule.starts_with("error-path-")
}

fn names_line(finding: &Value, line: u64) -> bool {
    let mut frames = finding["places"][0]["frames"].as_array().unwrap().iter();
    frames.any(|it| it["line"] == line && it["file"].as_str().unwrap().ends_with("rules.md"))
}

fn try_both_forms(host: &Host, flags: &str, Example { rule, level, line }: &Example) {
    let run =
        |form| check(host, &format!("--json {flags}"), &example(host, &format!("{form}-{rule}")));
    // A suspect shows only in a window of milliseconds, which a busy machine can sleep through.
    let mut runs = (0..5).map(|_| run("wrong").limit_seconds(180).output());
    let wrong = runs.find(|it| level != "suspect" || !it.status.success());
    let wrong = wrong.unwrap_or_else(|| panic!("the wrong form of {rule} never fails"));
    let is_it =
        |it: &Value| it["rule"] == **rule && it["level"] == **level && names_line(it, *line);
    assert!(findings(&wrong).iter().any(is_it), "no {level} {rule} at line {line}: {wrong}");
    assert_eq!(wrong.status.success(), level == "note", "{wrong}");

    let right = run("right").limit_seconds(180).succeeds();
    assert!(findings(&right).is_empty(), "{right}");
}

#[test]
fn the_page_has_every_rule() {
    let shown: Vec<_> = examples().1.iter().map(|it| (&*it.rule, &*it.level)).collect();
    let all: Vec<_> = Rule::ALL.iter().map(|rule| (rule.name(), rule.level().name())).collect();
    assert_eq!(shown, all);
}

#[test]
fn each_wrong_form_is_named_at_its_line_and_each_right_one_passes() {
    let host = Host::new();
    for example in &examples().1 {
        if !is_swept(example) && example.rule != "unacknowledged-event" {
            try_both_forms(&host, "", example);
        }
    }
}

#[test]
fn a_sweep_finds_the_error_paths_that_crash_hang_or_leak() {
    let host = Host::new();
    for example in examples().1.iter().filter(|it| is_swept(it)) {
        try_both_forms(&host, "--sweep", example);
    }
}

#[test]
fn a_destroy_that_waits_for_ever_is_reported_while_it_waits() {
    let host = Host::new();
    let Example { line, .. } =
        examples().1.iter().find(|it| it.rule == "unacknowledged-event").unwrap();
    let mut queue = check(&host, "", &example(&host, "wrong-unacknowledged-event")).spawn();
    let provoke = ferroce_tests::c_program("provoke");
    let mut id = check(&host, "", &format!("{provoke} unacknowledged_cm_event")).spawn();
    queue.wait_for_output("destroying a completion queue waits for an event");
    queue.wait_for_output(&format!("rules.md:{line}\n"));
    id.wait_for_output("waits for rdma_ack_cm_event");

    queue.signal(ferroce_tests::Signal::TERM);
    let output = queue.wait();
    assert!(
        output.stderr.contains("1 error in 1 process. The program was ended by signal 15"),
        "{output}"
    );
    check(&host, "", &example(&host, "right-unacknowledged-event")).succeeds();
}
