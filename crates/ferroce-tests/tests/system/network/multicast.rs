//! Who hears a group's datagrams. `c/groups.c` prints the group of each.

use std::net::Ipv4Addr;

use ferroce_tests::{Host, Job, Process, Signal, c_program};

fn groups<'a>(host: &'a Host, link: &str, role: &str, groups: &str) -> Job<'a> {
    host.rdma(format!("{} {role} {} {groups}", c_program("groups"), host.ipv4()))
        .env("FERROCE_LINK", link)
}

fn member(host: &Host, link: &str, joined: &str) -> Process {
    let mut member = groups(host, link, "hear", joined).spawn();
    member.wait_for_output("joined\n");
    member
}

#[test]
fn every_group_up_to_the_limit_is_heard() {
    let (one, two) = Host::pair(1500);
    let all: Vec<_> = (0..=255).map(|last| Ipv4Addr::new(239, 1, 0, last).to_string()).collect();
    let mut member = member(&one, "roce", &all.join(" "));
    // In parts that fit the smallest socket buffer.
    for part in all.chunks(64) {
        groups(&two, "roce", "send", &part.join(" ")).succeeds();
        for group in part {
            member.wait_for_output(&format!("{group} as {group}\n"));
        }
    }
}

#[test]
fn infiniband_groups_with_one_carrier_stay_apart() {
    let (one, two) = Host::pair(1500);
    let (first, second) = ("239.1.37.160", "239.1.66.26");
    for sender in [&one, &two] {
        let mut of_one = member(&one, "infiniband", first);
        let mut of_both = member(&one, "infiniband", &format!("{first} {second}"));
        groups(sender, "infiniband", "send", &format!("{second} {first}")).succeeds();
        for member in [&mut of_one, &mut of_both] {
            member.wait_for_output(&format!("{first} as {first}\n"));
        }
        assert_eq!(of_one.stdout(), format!("joined\n{first} as {first}\n"));
        assert_eq!(of_both.stdout(), format!("joined\n{second} as {second}\n{first} as {first}\n"));
    }
}

#[test]
fn a_member_that_answers_nobody_costs_the_others_nothing() {
    let host = Host::new();
    let group = "239.1.0.1";
    let (mut healthy, stopped) = (member(&host, "roce", group), member(&host, "roce", group));
    stopped.signal(Signal::STOP);
    // What many short-lived senders would leave behind: full backlogs on all of its names.
    let knock = r#"
import os, socket, sys
links = {os.readlink(f"/proc/{sys.argv[1]}/fd/{fd}") for fd in os.listdir(f"/proc/{sys.argv[1]}/fd")}
for *_, inode, name in map(str.split, open("/proc/net/unix").readlines()):
    while name.startswith("@ferroce/") and f"socket:[{inode}]" in links:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as caller:
            if caller.connect_ex("\0" + name[1:]):
                print(name)
                break
"#;
    let full = host.root("python3 -c").arg(knock).arg(stopped.id().to_string()).succeeds().stdout;
    assert!(full.contains("group/"), "{full}");
    groups(&host, "roce", "send", group).succeeds();
    healthy.wait_for_output(&format!("{group} as {group}\n"));
}
