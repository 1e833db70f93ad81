//! Test hosts and the links between them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::{panic, thread};

use rustix::thread::move_into_link_name_space;

use crate::janitor::Janitor;
use crate::{Job, ferroce_binary, scratch_directory, wait_until};

/// The user and group that programs run as: `nobody`.
pub const UNPRIVILEGED_USER: u32 = 65534;

/// A network namespace, or the Linux guest. Dropping it ends every process started in it.
#[derive(Debug)]
pub struct Host {
    /// Holds the namespaces, and leads the process group of every job.
    holder: Janitor,
    /// The words that run a command in the guest, if this is the guest.
    guest: Option<Vec<String>>,
    interface: &'static str,
    /// The last part of this host's addresses; the other end of the link has the other of 1 and 2.
    number: u8,
    home: PathBuf,
}

impl Host {
    /// A host with `lo` and an `eth0` that leads nowhere.
    #[expect(clippy::new_without_default, reason = "it makes namespaces")]
    pub fn new() -> Self {
        let host = Self::loopback_only();
        host.root("ip link add eth0 type veth peer name far").succeeds();
        // The far end must be up for eth0 to have a carrier, and must not be a device here.
        let set_up =
            r#"nsenter --net="/proc/$1/ns/net" ip link set far netns $$ && ip link set far up"#;
        let far = format!(
            "unshare --net sh -c '{set_up} && {{ sleep infinity & }}' far {}",
            host.holder.id()
        );
        host.root("sh -c").arg(far).succeeds();
        host.configure(1500);
        host.wait_for_link();
        host
    }

    /// A host with nothing but `lo`.
    pub fn loopback_only() -> Self {
        Self::numbered(1)
    }

    /// Two hosts whose `eth0` are the ends of a veth pair.
    pub fn pair(mtu: u32) -> (Self, Self) {
        let (one, two) = (Self::numbered(1), Self::numbered(2));
        one.root(format!("ip link add eth0 type veth peer name eth0 netns {}", two.id()))
            .succeeds();
        one.configure(mtu);
        two.configure(mtu);
        one.wait_for_link();
        two.wait_for_link();
        (one, two)
    }

    /// Both ends of the link of a lab that `script` has booted: the namespace, then the guest.
    pub(crate) fn in_lab(script: &str, lab: &str) -> (Self, Self) {
        let namespace = format!("linux-peer-{lab}");
        let hold = || Janitor::start(&["ip", "netns", "exec", &namespace], "true", KILL_GROUP, &[]);
        let guest = Some([script, "guest", lab, "--"].map(String::from).to_vec());
        let home = scratch_directory;
        (
            Self { holder: hold(), guest: None, interface: "tap0", number: 1, home: home() },
            Self { holder: hold(), guest, interface: "eth0", number: 2, home: home() },
        )
    }

    /// An RDMA program: on ferroce as an unprivileged user or, in the guest, on Linux's own stack.
    /// `line` is split at white space.
    pub fn rdma(&self, line: impl AsRef<str>) -> Job<'_> {
        match self.guest {
            Some(_) => self.root(line),
            None => self.ferroce(format!("run -- {}", line.as_ref())),
        }
    }

    /// The `ferroce` command with these arguments, as an unprivileged user.
    pub fn ferroce(&self, line: impl AsRef<str>) -> Job<'_> {
        self.user(format!("{} {}", ferroce_binary(), line.as_ref()))
    }

    /// Any command, as an unprivileged user.
    pub fn user(&self, line: impl AsRef<str>) -> Job<'_> {
        Job::new(self, line.as_ref())
    }

    /// Any command, as root.
    pub fn root(&self, line: impl AsRef<str>) -> Job<'_> {
        self.user(line).as_user(0)
    }

    /// Runs `work` on a thread in this host's network namespace. Threads that it starts stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        assert!(self.guest.is_none(), "a thread cannot enter the guest");
        let namespace = File::open(self.namespace_path()).unwrap();
        let inside = || {
            move_into_link_name_space(namespace.as_fd(), None).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|e| panic::resume_unwind(e))
    }

    /// Whether this is real Linux.
    pub fn is_guest(&self) -> bool {
        self.guest.is_some()
    }

    /// The IPv4 address of [`Self::interface`].
    pub fn ipv4(&self) -> Ipv4Addr {
        Ipv4Addr::new(198, 18, 0, self.number)
    }

    /// The global IPv6 address of [`Self::interface`].
    pub fn ipv6(&self) -> Ipv6Addr {
        Ipv6Addr::new(0xfd00, 0x18, 0, 0, 0, 0, 0, self.number.into())
    }

    /// The name of the host's Ethernet interface.
    pub fn interface(&self) -> &str {
        self.interface
    }

    /// A process in the host's namespaces, as `ip link set ... netns` and `nsenter` take it.
    pub fn id(&self) -> u32 {
        self.holder.id()
    }

    /// The file that stands for the network namespace, for `setns`.
    pub fn namespace_path(&self) -> String {
        format!("/proc/{}/ns/net", self.id())
    }

    /// The home and working directory of the host's jobs.
    pub fn home(&self) -> &Path {
        &self.home
    }

    /// Gives it the name, boot ID and `/dev/shm` by which UCX and MPI tell machines apart.
    pub fn become_a_machine(&self, name: &str) {
        let script = format!(
            "echo {name} >/proc/sys/kernel/hostname; mount -t tmpfs none /dev/shm
             cat /proc/sys/kernel/random/uuid >boot_id; mount --bind boot_id /proc/sys/kernel/random/boot_id"
        );
        self.root("sh -ec").arg(script).succeeds();
    }

    /// Makes packets leave one by one. Otherwise a GSO batch crosses a veth pair whole, and a
    /// capture or a filter sees it as one packet.
    pub fn disable_offloads(&self) {
        let features = "tx-udp-segmentation off gso off gro off";
        self.root(format!("ethtool -K {} {features}", self.interface)).succeeds();
    }

    /// Drops this share of arriving RoCEv2 packets at random, in place of any earlier share.
    /// Call [`Self::disable_offloads`] on the sender to lose packets rather than batches.
    pub fn lose_packets(&self, percent: u32) {
        let choice = match percent {
            100.. => String::new(),
            _ => format!("numgen random mod 100 < {percent}"),
        };
        let rules = format!(
            "add table inet loss; flush table inet loss; \
             add chain inet loss input {{ type filter hook input priority 0; }}; \
             add rule inet loss input udp dport {{ 4791, 61000-65535 }} {choice} counter drop"
        );
        self.root("nft").arg(rules).succeeds();
    }

    /// Lets nothing in but UDP to port 4791, and what finds neighbours.
    pub fn pass_only_roce(&self) {
        let rules = "add table inet wall; \
            add chain inet wall input { type filter hook input priority 0; policy drop; }; \
            add rule inet wall input iif lo accept; add rule inet wall input udp dport 4791 accept; \
            add rule inet wall input icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept";
        self.root("nft").arg(rules).succeeds();
    }

    /// How many packets the last [`Self::lose_packets`] has dropped.
    pub fn lost_packets(&self) -> u64 {
        let rules = self.root("nft list table inet loss").succeeds().stdout;
        let mut words = rules.split_whitespace().skip_while(|word| *word != "packets");
        words.nth(1).and_then(|count| count.parse().ok()).expect("the rule has a counter")
    }

    /// Something that identifies each RDMA and TCP listener of the host.
    pub(crate) fn listeners(&self) -> BTreeSet<String> {
        let tables = if self.guest.is_some() {
            let script =
                "cat /proc/net/unix /proc/net/tcp /proc/net/tcp6; rdma resource show cm_id";
            self.root("sh -c").arg(script).succeeds().stdout
        } else {
            let read = |table| fs::read(format!("/proc/{}/net/{table}", self.id())).unwrap();
            String::from_utf8_lossy(&["unix", "tcp", "tcp6"].map(read).concat()).into_owned()
        };
        let identify = |line: &str| match *line.split_whitespace().collect::<Vec<_>>() {
            // ferroce listens on the top 4096 TCP ports itself, for its peers' knocks.
            [_, own, ..] if own.rsplit_once(':').is_some_and(|(_, port)| port >= "F000") => None,
            [_, _, _, "0A", _, _, _, _, _, inode, ..] => Some(inode.to_owned()),
            [.., inode, name] if name.contains("ferroce/") && name.contains("listen") => {
                Some(inode.to_owned())
            }
            _ => line.contains("state LISTEN").then(|| line.to_owned()),
        };
        tables.lines().filter_map(identify).collect()
    }

    /// The words that run a command here as `user`.
    pub(crate) fn launcher(&self, user: u32) -> Vec<String> {
        let (id, home) = (self.id(), self.home.display());
        let (mut words, line) = match &self.guest {
            Some(words) if user == 0 => (words.clone(), String::new()),
            Some(words) => {
                (words.clone(), format!("setpriv --reuid {user} --regid {user} --clear-groups"))
            }
            None => (
                vec![],
                format!(
                    "nsenter -t {id} --net --mount --uts --ipc -S {user} -G {user} --wdns={home}"
                ),
            ),
        };
        words.extend(line.split_whitespace().map(String::from));
        words
    }

    /// The other end of the link.
    pub(crate) fn neighbour(&self) -> Ipv4Addr {
        Ipv4Addr::new(198, 18, 0, 3 - self.number)
    }

    fn numbered(number: u8) -> Self {
        let set_up = "mount -t sysfs sysfs /sys && ip link set lo up \
            && echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad";
        let holder = Janitor::start(
            &["unshare", "--net", "--mount", "--uts", "--ipc"],
            set_up,
            KILL_GROUP,
            &[],
        );
        Self { holder, guest: None, interface: "eth0", number, home: scratch_directory() }
    }

    fn configure(&self, mtu: u32) {
        let (ipv4, ipv6) = (self.ipv4(), self.ipv6());
        let script = format!(
            "ip link set eth0 mtu {mtu} up && ip address add {ipv4}/24 dev eth0 \
             && ip address add {ipv6}/64 dev eth0 nodad"
        );
        self.root("sh -c").arg(script).succeeds();
    }

    /// The link-local address comes last, once the kernel has seen the carrier.
    fn wait_for_link(&self) {
        wait_until("eth0 is up", || {
            let shown = self.root("ip address show eth0").succeeds().stdout;
            shown.contains("state UP") && shown.contains("fe80:") && !shown.contains("tentative")
        });
    }
}

/// Ends the holder's own process group: itself and the host's jobs.
const KILL_GROUP: &str = "kill -KILL 0";
