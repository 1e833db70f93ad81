//! Network namespaces for tests. They need `CAP_SYS_ADMIN`, which `unshare -Urn` also gives.

use std::net::IpAddr;
use std::ops::Deref;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::thread::UnshareFlags;

use crate::namespace::Namespace;

/// A new network namespace with loopback up. The test's thread stays outside it.
pub struct Lab(pub Arc<Namespace>);

impl Lab {
    /// The index of `wire0`.
    pub const INTERFACE: u32 = 7;

    pub fn new() -> Self {
        let made = std::thread::spawn(|| {
            // SAFETY: the descriptor table stays shared.
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }
                .expect("these tests make network namespaces: run them under `unshare -Urn`");
            Namespace::current().unwrap()
        });
        let lab = Self(Arc::new(made.join().unwrap()));
        lab.run("ip link set lo up");
        lab
    }

    /// Two hosts joined by `wire0`: 192.0.2.1 and fd00::1, 192.0.2.2 and fd00::2.
    pub fn pair(mtu: u32) -> (Self, Self) {
        let labs = (Self::new(), Self::new());
        let thread = || format!("/proc/{}/ns/net", rustix::thread::gettid().as_raw_nonzero());
        let end = format!("name wire0 index {} mtu {mtu}", Self::INTERFACE);
        // `ip` finds the second namespace through this thread, while it is there.
        let join = || {
            let command = format!("ip link add {end} type veth peer {end} netns {}", thread());
            std::thread::scope(|scope| scope.spawn(|| labs.0.run(&command)).join().unwrap());
        };
        labs.1.enter(join).unwrap();
        for (lab, host) in [(&labs.0, 1), (&labs.1, 2)] {
            lab.run(&format!(
                "ip address add 192.0.2.{host}/24 dev wire0
                 ip address add fd00::{host}/64 dev wire0 nodad
                 ip address add fe80::{host}/64 dev wire0 nodad
                 ip link set wire0 addrgenmode none up"
            ));
        }
        for lab in [&labs.0, &labs.1] {
            eventually(|| lab.run("ip link show wire0").contains("state UP"));
        }
        labs
    }

    /// Runs a shell script in it, and returns the output.
    pub fn run(&self, script: &str) -> String {
        let output = self.enter(|| Command::new("sh").args(["-ec", script]).output());
        let output = output.unwrap().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }
}

impl Deref for Lab {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.0
    }
}

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// Waits for `condition`, and fails if it never comes.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never held");
        std::thread::sleep(Duration::from_millis(2));
    }
}
