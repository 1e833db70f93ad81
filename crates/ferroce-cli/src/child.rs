//! Runs a program as a child that stands in for this process, for commands with work to do after it.

use std::mem::MaybeUninit;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::{env, fs, io};

use rustix::process::{self, DumpableBehavior, Pid, Signal};

/// Runs `command` to its end. It gets the signals that are sent to this process, and dies with it.
/// There must be no other thread.
pub fn supervise(command: &mut Command) -> io::Result<ExitStatus> {
    watch(command, |_, _| ())
}

/// As [`supervise`], and calls `tick` with the child now and then, and at each signal.
pub fn watch(
    command: &mut Command,
    mut tick: impl FnMut(Pid, Option<i32>),
) -> io::Result<ExitStatus> {
    const PERIOD: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 50_000_000 };
    let (mut taken, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the calls fill both sets before they are read, and install no handler.
    let (taken, before, on_child) = unsafe {
        libc::sigfillset(taken.as_mut_ptr());
        // A shell's job control must still see this process stop.
        for signal in [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU] {
            libc::sigdelset(taken.as_mut_ptr(), signal);
        }
        libc::sigprocmask(libc::SIG_BLOCK, taken.as_ptr(), before.as_mut_ptr());
        (taken.assume_init(), before.assume_init(), libc::signal(libc::SIGCHLD, libc::SIG_DFL))
    };
    let parent = process::getpid();
    // SAFETY: the closure makes only async-signal-safe calls, which restore what was inherited.
    unsafe {
        command.pre_exec(move || {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            libc::signal(libc::SIGCHLD, on_child);
            libc::sigprocmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
            let is_awaited = process::getppid() == Some(parent);
            if is_awaited { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::ESRCH)) }
        })
    };
    let mut child = command.spawn()?;
    loop {
        if let Some(status) = child.try_wait()? {
            // SAFETY: it restores what was inherited, for the next child.
            unsafe { libc::sigprocmask(libc::SIG_SETMASK, &before, std::ptr::null_mut()) };
            return Ok(status);
        }
        let mut details = MaybeUninit::<libc::siginfo_t>::zeroed();
        // SAFETY: the pointers are valid, zeros are a valid siginfo, and the child is not yet reaped.
        let signal = unsafe {
            let signal = libc::sigtimedwait(&taken, details.as_mut_ptr(), &PERIOD);
            // A terminal's keys reach the child by themselves.
            let is_sent = details.assume_init().si_code <= 0 || signal == libc::SIGHUP;
            if signal > 0 && is_sent {
                libc::kill(child.id() as libc::pid_t, signal);
            }
            signal
        };
        tick(Pid::from_child(&child), (signal > 0).then_some(signal));
    }
}

/// Ends this process as the child ended: with its status, or by its signal.
pub fn end_as(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else { return (status.code().unwrap_or(1) as u8).into() };
    // Our core must not replace the child's.
    _ = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
    let mut only = MaybeUninit::uninit();
    // SAFETY: the set is filled before it is read, and no handler is installed.
    unsafe {
        libc::sigemptyset(only.as_mut_ptr());
        libc::sigaddset(only.as_mut_ptr(), signal);
        libc::signal(signal, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_UNBLOCK, only.as_ptr(), std::ptr::null_mut());
        libc::raise(signal);
    }
    (128 + signal as u8).into()
}

/// The program that `process` supervises, if it is one of ours that does, or else `process` itself.
pub fn program_of(process: u32) -> u32 {
    let child = || {
        let is_ours =
            fs::read_link(format!("/proc/{process}/exe")).ok()? == env::current_exe().ok()?;
        let children = fs::read_to_string(format!("/proc/{process}/task/{process}/children"));
        children.ok()?.trim().parse().ok().filter(|_| is_ours)
    };
    child().unwrap_or(process)
}

/// Whether a process has yet to end.
pub fn is_running(id: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{id}/stat")).unwrap_or_default();
    status.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with('Z'))
}

/// `process` and its descendants, parents first.
pub fn family(process: Pid) -> Vec<Pid> {
    let (mut family, mut next) = (vec![process], 0);
    while let Some(parent) = family.get(next) {
        let threads = fs::read_dir(format!("/proc/{}/task", parent.as_raw_pid()));
        for thread in threads.into_iter().flatten().flatten() {
            let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            let ids = children.split_whitespace();
            family.extend(ids.filter_map(|id| Pid::from_raw(id.parse().ok()?)));
        }
        next += 1;
    }
    family
}
