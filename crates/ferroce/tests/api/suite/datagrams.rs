//! Blocking datagram endpoints.

use std::net::IpAddr;

use ferroce::cm::{Membership, PortSpace};
use ferroce::{DatagramEndpoint, ErrorKind, Options, Result};

use super::{MOMENT, PATIENCE, fails, on_device, pattern};

fn endpoint(ip: IpAddr, options: &Options) -> Result<DatagramEndpoint> {
    DatagramEndpoint::bind_with((ip, 0), options).inspect(|it| it.set_receive_timeout(PATIENCE))
}

#[test]
fn endpoints_find_and_answer_each_other() {
    on_device(|ip| {
        for space in [PortSpace::Udp, PortSpace::Ib] {
            let options = Options::new().port_space(space).private_data(b"bob");
            let (alice, bob) = (endpoint(ip, &options)?, endpoint(ip, &options)?);
            let to_bob = alice.resolve(bob.local_address())?;
            assert!(to_bob.private_data().starts_with(b"bob\0"));
            assert_eq!(to_bob.gid().unwrap().to_ip(), ip);
            for length in [0, 100, alice.max_message()].into_iter().cycle().take(40) {
                alice.send_to(&pattern(length, length), &to_bob)?;
                let datagram = bob.receive()?;
                bob.send_to(&datagram, &datagram.sender()?)?;
                let echo = alice.receive()?;
                assert_eq!((&echo[..], &echo.sender()?), (&pattern(length, length)[..], &to_bob));
            }
        }
        Ok(())
    });
}

#[test]
fn a_group_reaches_its_members_until_they_leave() {
    on_device(|ip| {
        let (group, options) = ([239, 1, 2, 3], Options::new());
        let (sender, members) =
            (endpoint(ip, &options)?, [endpoint(ip, &options)?, endpoint(ip, &options)?]);
        let everyone = sender.join(group, Membership::SendOnly)?;
        members.iter().try_for_each(|member| member.join(group, Membership::Full).map(drop))?;
        fails(members[0].join(group, Membership::Full), ErrorKind::AddressInUse, "already");

        sender.send_to(b"to all", &everyone)?;
        for member in &members {
            let datagram = member.receive()?;
            assert_eq!(&datagram[..], b"to all");
            member.send_to(b"heard", &datagram.sender()?)?;
            assert_eq!(&sender.receive()?[..], b"heard");
        }
        members[0].leave(group)?;
        fails(members[0].leave(group), ErrorKind::InvalidInput, "not in");
        sender.send_to(b"to one", &everyone)?;
        assert_eq!(&members[1].receive()?[..], b"to one");
        members[0].set_receive_timeout(Some(MOMENT));
        fails(members[0].receive(), ErrorKind::TimedOut, "a message");
        Ok(())
    });
}

#[test]
fn bad_input() {
    on_device(|ip| {
        fails(DatagramEndpoint::bind("0.0.0.0:0"), ErrorKind::InvalidInput, "one of the host's");
        let (alice, bob) = (endpoint(ip, &Options::new())?, endpoint(ip, &Options::new())?);
        let (address, to_bob) = (bob.local_address(), alice.resolve(bob.local_address())?);
        let large = vec![0; alice.max_message() + 1];
        fails(alice.send_to(&large, &to_bob), ErrorKind::MessageTooLarge, "split it");
        fails(bob.send_to(b"", &to_bob), ErrorKind::InvalidInput, "another protection domain");
        fails(alice.join(ip, Membership::Full), ErrorKind::InvalidInput, "not a multicast");
        drop(bob);
        fails(alice.resolve(address), ErrorKind::Refused, "nothing listens");
        Ok(())
    });
}
