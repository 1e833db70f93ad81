//! `--sweep`: runs the program again for each of its calls, with that call failing.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use ferroce_check::record::{Frame, Record};
use ferroce_check::{Finding, Level, Proof, Rule};
use ferroce_host::instruments::check::sweep;
use ferroce_host::instruments::settings;
use rustix::process::{Signal, kill_process_group};

use super::journals::{Folder, Journal, Journals};
use super::report::standing;
use super::session::{Ending, Session};
use super::text;
use crate::child;

/// A run that takes this much longer than ten of the first has hung.
const PATIENCE: Duration = Duration::from_secs(5);
const CRASHES: [(i32, &str); 5] = [
    (libc::SIGSEGV, "SIGSEGV"),
    (libc::SIGBUS, "SIGBUS"),
    (libc::SIGABRT, "SIGABRT"),
    (libc::SIGILL, "SIGILL"),
    (libc::SIGFPE, "SIGFPE"),
];

struct Call<'a> {
    command: &'a str,
    function: &'a str,
    number: u64,
    stack: &'a [Frame],
}

/// Runs the program as it is, and then once for each call. Returns how the first run ended.
pub fn run(session: &mut Session) -> io::Result<Ending> {
    let began = Instant::now();
    let first = session.run_with(&[(settings::SWEEP, sweep::LIST)])?;
    let usual = began.elapsed();
    if first.timed_out || !first.status.success() {
        text::say("ferroce check: no sweep, since the program fails with no call failing\n");
        return Ok(first);
    }
    let (mut calls, mut listed) = (Vec::new(), BTreeSet::new());
    for Journal { command, records, .. } in first.journals.iter() {
        for record in records {
            if let Record::Call(function, number, stack) = record
                && listed.insert((command, function, number))
            {
                calls.push(Call { command, function, number: *number, stack });
            }
        }
    }
    text::say(&format!("ferroce check: failing {} calls in turn\n", calls.len()));
    let mut reached = 0;
    for call in &calls {
        let Some(ending) = fail(session, call, usual)? else {
            return Err(io::Error::new(io::ErrorKind::Interrupted, "the sweep was interrupted"));
        };
        reached += usize::from(judge(session, call, &ending));
    }
    text::say(&format!(
        "ferroce check: {reached} of those {} calls came again, and failed\n",
        calls.len()
    ));
    Ok(first)
}

fn victim(journals: &Journals) -> Option<&Journal> {
    journals.iter().find(|journal| journal.records.contains(&Record::Failed))
}

/// One run. It has timed out only if the process whose call failed is the one that hangs.
fn fail(session: &Session, call: &Call<'_>, usual: Duration) -> io::Result<Option<Ending>> {
    let (folder, mut journals) = (Folder::new()?, Journals::default());
    let mut command = session.command(&folder);
    command.env(settings::SWEEP, sweep::order(call.command, call.function, call.number));
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
    let mut deadline = Instant::now() + session.timeout.unwrap_or(10 * usual + PATIENCE);
    let (mut group, mut timed_out, mut is_interrupted) = (None, false, false);
    let status = child::watch(&mut command, |child, signal| {
        group = Some(child);
        journals.follow(&folder.path, |_, _| ());
        let is_alive = victim(&journals).map(|journal| child::is_running(journal.id));
        if is_alive == Some(false) {
            // Its peers may wait for ever, through no fault of theirs.
            deadline = deadline.min(Instant::now() + usual + PATIENCE / 10);
        }
        is_interrupted |= matches!(signal, Some(libc::SIGINT | libc::SIGTERM | libc::SIGHUP));
        if is_interrupted || Instant::now() >= deadline {
            timed_out |= is_alive == Some(true);
            _ = kill_process_group(child, Signal::KILL);
        }
    })?;
    // A server that is left would take the next run's port.
    group.into_iter().for_each(|group| _ = kill_process_group(group, Signal::KILL));
    journals.follow(&folder.path, |_, _| ());
    Ok((!is_interrupted).then_some(Ending { status, timed_out, journals }))
}

/// Reports what went wrong after the call failed. Returns whether it came at all.
fn judge(session: &mut Session, call: &Call<'_>, ending: &Ending) -> bool {
    let Some(journal) = victim(&ending.journals) else { return false };
    let (Call { function, number, stack, .. }, report) = (call, &mut session.report);
    let failed = ("made to fail".to_owned(), stack.to_vec());
    let after = format!("after {function} fails (--fail {function}:{number}:ENOMEM)");
    let of_the_path = |rule: Rule, what: &str, more: &[(String, Vec<Frame>)]| Finding {
        rule,
        level: rule.level(),
        detail: format!("{what} {after}"),
        places: [std::slice::from_ref(&failed), more].concat(),
    };
    let code = i32::from(super::code_of(ending.status));
    if ending.timed_out {
        report.add(journal.id, &of_the_path(Rule::ErrorPathHang, "the program hangs", &[]), 1);
    } else if let Some((_, name)) = CRASHES.iter().find(|(signal, _)| 128 + signal == code) {
        let what = format!("the program dies of {name}");
        report.add(journal.id, &of_the_path(Rule::ErrorPathCrash, &what, &[]), 1);
    }
    // A program that gives up at once leaves everything to the kernel, and that is no leak.
    let goes_on = journal.records.contains(&Record::Tidied) || ending.status.success();
    let mut leaks = Vec::new();
    for (finding, count) in standing(journal) {
        // The checker never sees a poll that was made to fail.
        let is_our_doing = finding.rule == Rule::MissedWakeup && *function == "ibv_poll_cq";
        if finding.rule.proof() != Proof::Seen || is_our_doing || report.has(finding) {
            continue;
        }
        if matches!(finding.rule, Rule::Leak | Rule::LeftAtExit | Rule::DestroyOrder) {
            leaks.extend(finding.places.iter().find(|(role, _)| role == "made").cloned());
        } else if finding.level >= Level::Warning && !sweep::tidies(function) {
            let mut finding = finding.clone();
            finding.detail += &format!(", {after}");
            finding.places.push(failed.clone());
            report.add(journal.id, &finding, count);
        }
    }
    if !leaks.is_empty() && goes_on && !sweep::tidies(function) {
        let what = if leaks.len() == 1 { "an object is left" } else { "objects are left" };
        leaks.truncate(3);
        report.add(journal.id, &of_the_path(Rule::ErrorPathLeak, what, &leaks), 1);
    }
    true
}
