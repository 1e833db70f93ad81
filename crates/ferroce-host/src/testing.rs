//! The product's test hosts, as the namespaces that this crate's types take. They need root.

use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;

use ferroce_tests::{Host, wait_until};

use crate::namespace::Namespace;

/// A new network namespace with loopback up. The test's thread stays outside it.
pub struct Lab(pub Arc<Namespace>, Host);

impl Lab {
    /// The index of `wire0`.
    pub const INTERFACE: u32 = 7;

    pub fn new() -> Self {
        let host = Host::loopback_only();
        // Some tests need addresses that are still tentative.
        host.root("sh -c").arg("echo 1 >/proc/sys/net/ipv6/conf/default/accept_dad").succeeds();
        Self(Arc::new(host.enter(|| Namespace::current().unwrap())), host)
    }

    /// Two hosts joined by `wire0`: 192.0.2.1 and fd00::1, 192.0.2.2 and fd00::2.
    pub fn pair(mtu: u32) -> (Self, Self) {
        let (one, two) = (Self::new(), Self::new());
        let end = format!("name wire0 index {} mtu {mtu}", Self::INTERFACE);
        one.run(&format!("ip link add {end} type veth peer {end} netns {}", two.1.id()));
        for (lab, host) in [(&one, 1), (&two, 2)] {
            lab.run(&format!(
                "ip address add 192.0.2.{host}/24 dev wire0
                 ip address add fd00::{host}/64 dev wire0 nodad
                 ip address add fe80::{host}/64 dev wire0 nodad
                 ip link set wire0 addrgenmode none up"
            ));
        }
        for lab in [&one, &two] {
            eventually(|| lab.run("ip link show wire0").contains("state UP"));
        }
        (one, two)
    }

    /// Runs a shell script in it, and returns the output.
    pub fn run(&self, script: &str) -> String {
        self.1.root("sh -ec").arg(script).succeeds().stdout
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
pub fn eventually(condition: impl FnMut() -> bool) {
    wait_until("the condition holds", condition);
}
