//! Whole processes that are killed, stopped, forked or limited. Each runs a part of this binary.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use ferroce::{
    Access, Connection, ErrorKind, Listener, Options, RemoteMemory, Result, SharedMemory,
};
use ferroce_tests::{Host, Job, stage};
use rustix::process::{Pid, Signal, WaitOptions};
use tracing::span;

use crate::suite::{fails, pair, pattern, plain_pair};

pub static BINARY: LazyLock<String> = LazyLock::new(|| stage(std::env::current_exe().unwrap()));

/// Runs one of the parts below, whose tests are ignored since they need a host and an argument.
pub fn part<'a>(host: &'a Host, name: &str, argument: impl ToString) -> Job<'a> {
    let line = format!("{} --ignored --nocapture --exact processes::{name}", *BINARY);
    host.user(line).env("ARGUMENT", argument.to_string())
}

fn argument<T: std::str::FromStr>() -> T {
    std::env::var("ARGUMENT").unwrap().parse().ok().unwrap()
}

/// The choice called `what` of a seed, below `range`.
fn choice(seed: u64, what: impl std::hash::Hash, range: usize) -> usize {
    BuildHasherDefault::<DefaultHasher>::default().hash_one((seed, what)) as usize % range
}

fn options(seed: u64, end: &str) -> Options {
    let budget = if choice(seed, (end, "lean"), 3) == 0 { 0 } else { usize::MAX };
    let depth = 1 + choice(seed, (end, "depth"), 20) as u32;
    let linger = Duration::from_millis([1, 5000][choice(seed, (end, "linger"), 2)]);
    Options::new().registered_memory(budget).queue_depth(depth).linger(linger)
}

fn message(seed: u64, number: usize) -> Vec<u8> {
    pattern(number, choice(seed, number, [100, 5000, 65_537][number % 3]))
}

#[test]
#[ignore = "a part of another test"]
fn sender() -> Result<()> {
    let (seed, address) = (argument(), std::env::var("RECEIVER").unwrap());
    let connection = Connection::connect_with(address, &options(seed, "sender"))?;
    println!("\nconnected");
    let send = |&number: &usize| connection.send(&message(seed, number)).is_ok();
    println!("accepted {} in all", (0..choice(seed, "count", 200)).take_while(send).count());
    match choice(seed, "ending", 5) {
        0 => connection.disconnect(),
        1 => std::process::exit(0),
        2 => _ = connection.finish(),
        _ => {}
    }
    Ok(())
}

#[test]
#[ignore = "a part of another test"]
fn receiver() -> Result<()> {
    let seed = argument();
    let listener = Listener::bind_with("0.0.0.0:7471", &options(seed, "receiver"))?;
    println!("\nlistening");
    let connection = listener.accept()?;
    for number in 0..choice(seed, "patience", 1000) {
        match connection.receive() {
            Ok(Some(bytes)) => assert!(bytes[..] == message(seed, number), "message {number}"),
            Ok(None) => {
                println!("clean end after {number} messages");
                break;
            }
            Err(error) => {
                println!("error: {error}");
                break;
            }
        }
    }
    Ok(())
}

/// `FERROCE_TEST_SEEDS` sets how many seeds there are.
#[test]
fn whatever_happens_to_either_end_a_clean_end_has_every_message() {
    let seeds = std::env::var("FERROCE_TEST_SEEDS").map_or(30, |count| count.parse().unwrap());
    let ((near, far), mut clean, mut failed) = (Host::pair(9000), 0, 0);
    for seed in 0..seeds {
        let mut receiver = part(&near, "receiver", seed).spawn();
        receiver.wait_for_output("listening");
        let sender = part([&near, &far][choice(seed, "link", 2)], "sender", seed);
        let mut sender = sender.env("RECEIVER", format!("{}:7471", near.ipv4())).spawn();
        sender.wait_for_output("connected");

        let pause =
            |what| std::thread::sleep(Duration::from_micros(choice(seed, what, 8000) as u64));
        pause("before");
        let victim =
            [&mut sender, &mut receiver].into_iter().nth(choice(seed, "victim", 3) / 2).unwrap();
        let fates = [
            &[Signal::KILL][..],
            &[Signal::STOP, Signal::CONT],
            &[Signal::STOP, Signal::KILL],
            &[],
        ];
        for &signal in fates[choice(seed, "fate", 4)] {
            if victim.is_running() {
                victim.signal(signal);
            }
            pause("between");
        }

        let (sent, received) = (sender.wait(), receiver.wait());
        let both = format!("seed {seed}: {sent}\n{received}");
        assert!(!both.contains("panicked"), "{both}");
        if let Some((_, rest)) = received.stdout.split_once("clean end after ") {
            let count = rest.split(' ').next().unwrap();
            assert!(sent.stdout.contains(&format!("accepted {count} in all")), "{both}");
            clean += 1;
        }
        failed += u32::from(received.stdout.contains("error: "));
    }
    println!("{clean} clean ends and {failed} errors");
    assert!(clean > 0 && failed > 0, "{clean} clean ends and {failed} errors");
}

#[test]
#[ignore = "a part of another test"]
fn forker() -> Result<()> {
    let ((client, server), stop) = (plain_pair(argument())?, AtomicBool::new(false));
    let pool = client.domain().create_pool(1, 8)?;
    std::thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            while !stop.load(Relaxed) {
                client.send(&[1; 1000])?;
                assert_eq!(server.receive()?.unwrap()[..], [1; 1000]);
                drop(pool.take()?);
            }
            Ok(())
        });
        for _ in 0..20 {
            // SAFETY: the child runs only the code below.
            let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
                let is_refused =
                    |outcome: Result<()>| outcome.is_err_and(|it| it.errno() == Some(libc::EBADF));
                let refused =
                    [client.send(b"child"), server.receive().map(drop), pool.take().map(drop)];
                // SAFETY: the other thread does not exist here, and nothing uses the originals again.
                unsafe {
                    drop((std::ptr::read(&client), std::ptr::read(&server), std::ptr::read(&pool)));
                    libc::exit(i32::from(!refused.into_iter().all(is_refused)));
                }
            };
            let status = rustix::process::waitpid(Some(child), WaitOptions::empty());
            assert_eq!(status.unwrap().unwrap().1.exit_status(), Some(0));
        }
        stop.store(true, Relaxed);
        traffic.join().unwrap()
    })
}

#[test]
fn a_child_that_is_forked_during_a_send_gets_errors() {
    let host = Host::new();
    part(&host, "forker", host.ipv4()).succeeds();
}

/// Sends each event over a connection, under a lock as subscribers do.
struct Shipper(Mutex<Connection>);

impl tracing::Subscriber for Shipper {
    fn enabled(&self, metadata: &tracing::Metadata<'_>) -> bool {
        *metadata.level() <= tracing::Level::DEBUG
    }
    fn event(&self, event: &tracing::Event<'_>) {
        self.0.lock().unwrap().send(format!("{event:?}").as_bytes()).unwrap();
    }
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
#[ignore = "a part of another test"]
fn shipper() -> Result<()> {
    let (log, collector) = plain_pair(argument())?;
    tracing::subscriber::set_global_default(Shipper(Mutex::new(log))).unwrap();
    let (client, _server) = plain_pair(argument())?;
    let read = client.read(RemoteMemory::new(4096, 8, 7), client.create_buffer(8)?);
    fails(read, ErrorKind::RemoteAccess, "key");
    while !String::from_utf8_lossy(&collector.receive()?.unwrap()).contains("Warn") {}
    // Leaves the rest unread, as a process that ends with its log half shipped does.
    std::mem::forget(collector);
    Ok(())
}

#[test]
fn a_subscriber_may_ship_the_log_over_a_connection() {
    let host = Host::new();
    part(&host, "shipper", host.ipv4()).succeeds();
}

/// For the kernel back end, under a limit of 8 MiB.
#[test]
#[ignore = "a part of another test"]
fn hundred_connections() -> Result<()> {
    let (ip, large) = (argument(), pattern(1, 64 << 10));
    let pairs = (0..100).map(|_| plain_pair(ip)).collect::<Result<Vec<_>>>()?;
    for (number, (client, server)) in pairs.iter().enumerate() {
        let message = &large[..if number % 10 == 0 { large.len() } else { 1000 }];
        client.send(message)?;
        server.send(&server.receive()?.unwrap())?;
        assert!(client.receive()?.unwrap()[..] == *message);
    }
    let memory = SharedMemory::new(8 << 20)?;
    fails(
        pairs[0].0.expose(&memory, Access::empty()),
        ErrorKind::OutOfResources,
        "8192 KiB on locked",
    );

    let listener = Listener::bind_with((ip, 0), &Options::new().registered_memory(usize::MAX))?;
    let address = listener.local_address();
    let server = std::thread::spawn(move || listener.accept());
    fails(Connection::connect(address), ErrorKind::Refused, "raise `ulimit -l`");
    drop(pairs);
    Connection::connect(address)?.send(b"room again")?;
    assert_eq!(&server.join().unwrap()?.receive()?.unwrap()[..], b"room again");

    let (client, server) = pair(ip, &Options::new().plain(true), &Options::new())?;
    client.send(&large)?;
    assert!(server.receive()?.unwrap()[..] == large);
    Ok(())
}

/// Says which back end a wildcard listener has, and its client's at an address.
#[test]
#[ignore = "a part of another test"]
fn chooser() -> Result<()> {
    let (listener, ip) = (Listener::bind("0.0.0.0:0")?, argument::<std::net::IpAddr>());
    let (port, kind) = (listener.local_address().port(), listener.backend().kind());
    let server = std::thread::spawn(move || listener.accept());
    let client = Connection::connect((ip, port))?;
    client.send(b"hello")?;
    assert_eq!(&server.join().unwrap()?.receive()?.unwrap()[..], b"hello");
    println!("\n{kind} and {}", client.backend().kind());
    Ok(())
}
