//! One C program traces the connection manager on ferroce and on Linux, and the traces must agree.
//!
//! `CM_TRACE_CASES="bind_ sidr_ipv4"` picks cases by the start of their names.

use std::collections::BTreeMap;
use std::env;
use std::fmt::Write;

use ferroce_tests::{Host, Linux, c_program};

const DIFFERENCES: &str = include_str!("../../c/cm_trace/differences.txt");

#[test]
fn the_connection_manager_behaves_as_linux_does() {
    let chosen = env::var("CM_TRACE_CASES").unwrap_or_default();
    let program = c_program("cm_trace");
    let linux = Linux::shared();
    // This host has the guest's interface name, addresses and MTU.
    let (_neighbour, host) = Host::pair(4200);
    let line = format!("{program} eth0 {} {} {chosen}", host.ipv4(), host.ipv6());
    let theirs = linux.guest.user(&line).limit_seconds(600).spawn();
    let ours = host.rdma(&line).limit_seconds(600).succeeds();
    let theirs = theirs.succeeds();
    assert_eq!(ours.stderr, "", "stray output");

    let (ours, theirs, known) = (cases(&ours.stdout), cases(&theirs.stdout), cases(DIFFERENCES));
    assert!(ours.keys().eq(theirs.keys()) && !ours.is_empty());
    if chosen.is_empty() {
        assert!(ours.len() >= 80 && known.keys().all(|name| ours.contains_key(name)));
    }
    let mut report = String::new();
    for (name, our_lines) in &ours {
        let stopped = our_lines.iter().any(|line| line.starts_with("STOPPED"));
        let all = compare(&theirs[name], our_lines);
        let changed = all.iter().filter(|line| !line.starts_with(' '));
        if stopped || !changed.eq(known.get(name).into_iter().flatten()) {
            writeln!(report, "== {name}\n{}", all.join("\n")).unwrap();
        }
    }
    assert!(report.is_empty(), "not as differences.txt says (- Linux, + ferroce):\n{report}");
}

#[test]
fn a_comparison_marks_only_the_lines_that_differ() {
    let marked = compare(&["a", "b", "c", "e"], &["a", "x", "c", "d", "e"]);
    assert_eq!(marked, ["  a", "- b", "+ x", "  c", "+ d", "  e"]);
}

/// The lines under each `== name`.
fn cases(trace: &str) -> BTreeMap<&str, Vec<&str>> {
    let mut cases = BTreeMap::<_, Vec<_>>::new();
    let mut name = "";
    for line in trace.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        match line.strip_prefix("== ") {
            Some(next) => {
                name = next;
                cases.insert(name, Vec::new());
            }
            None => cases.entry(name).or_default().push(line),
        }
    }
    cases
}

/// The lines of both traces, marked as `diff` would.
fn compare(theirs: &[&str], ours: &[&str]) -> Vec<String> {
    // common[i][j] is the length of the longest common subsequence of theirs[i..] and ours[j..].
    let mut common = vec![vec![0; ours.len() + 1]; theirs.len() + 1];
    for i in (0..theirs.len()).rev() {
        for j in (0..ours.len()).rev() {
            let matched = common[i + 1][j + 1] + usize::from(theirs[i] == ours[j]);
            common[i][j] = matched.max(common[i + 1][j]).max(common[i][j + 1]);
        }
    }
    let (mut i, mut j, mut marked) = (0, 0, Vec::new());
    while i < theirs.len() || j < ours.len() {
        if theirs.get(i) == ours.get(j) {
            marked.push(format!("  {}", ours[j]));
            (i, j) = (i + 1, j + 1);
        } else if i < theirs.len() && common[i + 1][j] == common[i][j] {
            marked.push(format!("- {}", theirs[i]));
            i += 1;
        } else {
            marked.push(format!("+ {}", ours[j]));
            j += 1;
        }
    }
    marked
}
