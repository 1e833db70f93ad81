//! The suite that passes unchanged on both back ends.
//!
//! Each test runs on a host of its own, and so on the software device. In the guest, the variable
//! [`ADDRESS`] names the address of Soft-RoCE's or software iWARP's device instead.

mod asynchronous;
mod cancellation;
mod connections;
mod datagrams;
mod endings;
mod failures;
mod ids;
mod requests;
mod verbs;

use std::fmt::Debug;
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::Duration;

use ferroce::{Backend, BackendKind, Connection, Error, ErrorKind, Listener, Options, Result};
use ferroce_tests::Host;

pub const ADDRESS: &str = "FERROCE_TEST_ADDRESS";

/// Longer than anything takes, so that a lost wake-up fails a test and does not hang it.
const PATIENCE: Option<Duration> = Some(Duration::from_secs(30));
const MOMENT: Duration = Duration::from_millis(50);

fn on_device(test: impl FnOnce(IpAddr) -> Result<()> + Send) {
    let run = |address, kind| {
        assert_eq!(Backend::from_env().unwrap().kind(), kind);
        test(address).unwrap();
    };
    match std::env::var(ADDRESS) {
        Ok(address) => run(address.parse().unwrap(), BackendKind::Kernel),
        Err(_) => {
            // Set-up is mostly programs starting, which many tests at once would only slow down.
            static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
            let host = ONE_AT_A_TIME.lock().map(|_turn| Host::new()).unwrap();
            host.enter(|| run(host.ipv4().into(), BackendKind::Software));
        }
    }
}

fn on_runtime<F: Future<Output = Result<()>>>(test: impl FnOnce(IpAddr) -> F + Send) {
    on_device(|ip| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let limited = async { tokio::time::timeout(4 * PATIENCE.unwrap(), test(ip)).await };
        runtime.block_on(limited).expect("the test hangs")
    });
}

/// A client and a server.
pub fn pair(ip: IpAddr, client: &Options, server: &Options) -> Result<(Connection, Connection)> {
    let listener = Listener::bind_with((ip, 0), server)?;
    listener.set_accept_timeout(PATIENCE);
    let ends = std::thread::scope(|scope| {
        let accepted = scope.spawn(|| listener.accept());
        Ok::<_, Error>([
            Connection::connect_with(listener.local_address(), client)?,
            accepted.join().unwrap()?,
        ])
    })?;
    for end in &ends {
        end.set_receive_timeout(PATIENCE);
        end.set_send_timeout(PATIENCE);
    }
    Ok(ends.into())
}

pub fn plain_pair(ip: IpAddr) -> Result<(Connection, Connection)> {
    pair(ip, &Options::new(), &Options::new())
}

/// A client's and a server's options: the defaults, and then each end lean in turn.
fn kinds() -> [(Options, Options); 3] {
    let (usual, lean) = (Options::new, || Options::new().registered_memory(0));
    [(usual(), usual()), (lean(), usual()), (usual(), lean())]
}

/// Software iWARP has none.
fn has_atomics(connection: &Connection) -> bool {
    connection.domain().context().attributes().has_atomics
}

pub fn pattern(seed: usize, length: usize) -> Vec<u8> {
    (0..length).map(|index| ((index * 7 + seed) % 251) as u8).collect()
}

/// Requires an error of this kind, whose text holds `words`.
#[track_caller]
pub fn fails<T: Debug>(
    outcome: Result<T, impl Into<Error> + Debug>,
    kind: ErrorKind,
    words: &str,
) -> Error {
    let error: Error = outcome.unwrap_err().into();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    error
}
