//! Multicast groups: their GIDs, and what the administrator is told.

use ferroce_types::Errno;
use ferroce_types::cm::{Address, EventKind, IbAddress, PortSpace};
use ferroce_wire::mad::sa::{SaMad, SaMethod};

use super::{datagram, gid};
use crate::call;
use crate::world::{World, address};

const OWN: &str = "198.18.0.3:0";

fn outright(text: &str) -> Address {
    Address::Ib(IbAddress { gid: gid(text), ..IbAddress::default() })
}

#[test]
fn each_form_of_mgid() {
    use PortSpace::{Ipoib, Udp};
    const IN_PARTITION: &str = "198.18.1.3:0";
    let ipv6 = address("[ff05:1:2:3:4:5:6:7]:0");
    for (space, from, group, expected) in [
        (Ipoib, OWN, address("239.1.2.3:0"), 0xff12_401b_ffff_0000_0000_0000_0f01_0203_u128),
        (Udp, OWN, address("239.1.2.3:0"), 0xff12_4001_ffff_0000_0000_0000_0f01_0203),
        (Ipoib, OWN, ipv6, 0xff12_601b_ffff_0003_0004_0005_0006_0007),
        (Udp, OWN, ipv6, 0xff12_6001_ffff_0003_0004_0005_0006_0007),
        (Ipoib, IN_PARTITION, address("224.0.0.9:0"), 0xff12_401b_80ab_0000_0000_0000_0000_0009),
        (Udp, OWN, outright("ff15:1:2:3:4:5:6:7"), 0xff15_0001_0002_0003_0004_0005_0006_0007),
        (Udp, OWN, address("[ff12:a01b:1::9]:0"), 0xff12_a01b_0001_0000_0000_0000_0000_0009),
        (Udp, OWN, address("0.0.0.0:0"), 0xff12_a01b_ffff_0000_0000_1122_3344_5566),
    ] {
        let client =
            &mut World::on_subnet("[[partition]]\npkey = 0xab\nipoib = '198.18.1.0/24'").client;
        client.join(space, from, group);
        let joined = datagram(&client.expect(EventKind::MulticastJoin, 0));
        assert_eq!(
            joined.address.global.unwrap().destination.0,
            expected.to_be_bytes(),
            "{group:?}"
        );
        let qkey = if space == Ipoib { 0x0b1b } else { 0x0123_4567 };
        assert_eq!(
            (joined.address.destination_lid, joined.qp_number, joined.qkey),
            (0xc002, 0xff_ffff, qkey)
        );
    }
}

#[test]
fn with_the_setting_the_port_space_decides_only_the_signature() {
    let client = &mut World::on_subnet("udp_uses_broadcast_qkey = true").client;
    for (space, mgid) in
        [(PortSpace::Udp, "ff12:4001:ffff::f01:203"), (PortSpace::Ipoib, "ff12:401b:ffff::f01:203")]
    {
        client.join(space, OWN, address("239.1.2.3:0"));
        let joined = datagram(&client.expect(EventKind::MulticastJoin, 0));
        assert_eq!((joined.address.global.unwrap().destination, joined.qkey), (gid(mgid), 0x0b1b));
    }
}

#[test]
fn a_join_with_the_wrong_qkey_or_no_groups_gid_fails() {
    let client = &mut World::on_subnet("").client;
    for group in [outright("ff12:401b:ffff::ffff:ffff"), outright("fe80::1")] {
        let id = client.join(PortSpace::Udp, OWN, group);
        client.expect(EventKind::MulticastError, -Errno::EINVAL.0);
        call!(client, leave(id, group)).unwrap();
    }
}

#[test]
fn the_port_leaves_with_its_last_id() {
    let client = &mut World::on_subnet("").client;
    let group = address("239.1.2.3:0");
    let [first, second] = [(); 2].map(|()| client.join(PortSpace::Ipoib, OWN, group));
    call!(client, leave(first, group)).unwrap();
    assert_eq!(client.host.questions.len(), 3);
    call!(client, destroy_id(second)).unwrap();
    let asked = client.host.questions.iter().map(|mad| SaMad::parse(mad).unwrap());
    let asked: Vec<_> = asked.map(|mad| (mad.method, mad.components)).collect();
    let join = (SaMethod::SET, 0x173f7);
    assert_eq!(asked, [(SaMethod::GET, 1), join, join, (SaMethod::DELETE, 0x10003)]);
}
