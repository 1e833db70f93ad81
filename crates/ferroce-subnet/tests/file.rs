//! The subnet file, and the addresses that follow from it.

use std::net::IpAddr;

use ferroce_subnet::{Subnet, mgid};
use ferroce_types::{Gid, Interface, Mtu, PortState};

const VERSION_1: &str = include_str!("data/version-1.toml");

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn interface(addresses: &[(&str, u8)]) -> Interface {
    let addresses = addresses.iter().map(|&(text, prefix)| (ip(text), prefix)).collect();
    Interface { addresses, mtu: 9000, running: true, ..Interface::default() }
}

#[test]
fn format_1_keeps_its_meaning() {
    let subnet = Subnet::parse(VERSION_1.as_bytes()).unwrap();
    let first = interface(&[("192.0.2.1", 24)]);
    let port = subnet.port(&first);
    assert_eq!((port.lid, port.active_mtu), (0x2f, Mtu::Bytes2048));
    assert_eq!(port.gid(0), Some(ip("fe80::2:c903:a:b0c").into()));
    assert_eq!(port.pkeys, [0xffff, 0x80ab]);
    assert_eq!(subnet.alternate(port.gid(0).unwrap()), Some(ip("fe80::2fe:c00:c000:265").into()));
    assert_eq!((subnet.rate().gigabits, subnet.udp_uses_broadcast_qkey()), (100, true));
    for (address, pkeys) in [
        ("192.0.2.2", &[0xffff][..]),
        ("192.0.2.3", &[0x7fff]),
        ("198.51.100.1", &[0xffff, 0x80ab]),
        ("198.51.100.2", &[0xffff, 0x00ab]),
        ("2001:db8::7", &[0xffff, 0x80ab]),
    ] {
        assert_eq!(subnet.port(&interface(&[(address, 24)])).pkeys, pkeys, "{address}");
    }
    assert_eq!(subnet.ipoib_partition(ip("198.51.100.9")), 0x80ab);
    assert_eq!(subnet.ipoib_partition(ip("192.0.2.1")), 0xffff);
    // A LID that the file gives is taken from the address that would have had it.
    assert_eq!(subnet.address_at(&first, 0x2f), Some(ip("192.0.2.1")));
    assert_eq!((subnet.address_at(&first, 1), subnet.lid(&first, ip("192.0.2.47"))), (None, None));
}

#[test]
fn the_way_a_file_was_saved_changes_nothing() {
    let clean = Subnet::parse(VERSION_1.as_bytes());
    let wide = |order: fn(u16) -> [u8; 2]| {
        Vec::from_iter(format!("\u{feff}{VERSION_1}").encode_utf16().flat_map(order))
    };
    for variant in [
        format!("\u{feff}{VERSION_1}").into_bytes(),
        VERSION_1.replace('\n', "\r\n").into(),
        VERSION_1.replace("0xabcdef", "0XABCDEF").replace("0x00ab", "0x80AB").into(),
        VERSION_1.replace("db8", "DB8").replace("0x2f", r#""0x2F""#).into(),
        VERSION_1.replace("version = 1", "").into(),
        VERSION_1.replace(" = ", "\u{a0}=\u{a0}").into(),
        VERSION_1.replace('\n', "\r").into(),
        VERSION_1.replace(r#"["192.0.2.3"]"#, r#"" 192.0.2.3 ""#).into(),
        [b"# caf\xe9\n", VERSION_1.as_bytes()].concat(),
        wide(u16::to_be_bytes),
        [wide(u16::to_le_bytes), b"\n".into()].concat(),
    ] {
        assert_eq!(Subnet::parse(&variant), clean);
    }
    assert_eq!(Subnet::parse(b""), Ok(Subnet::default()));
    let guid = |text| Subnet::parse(VERSION_1.replace("0x0002c903000a0b0c", text).as_bytes());
    assert_eq!(guid("0xf452140300000001").unwrap(), guid("'0xf452140300000001'").unwrap());
}

#[test]
fn a_mistake_is_reported_with_its_line_and_cause() {
    for (from, to, line, cause) in [
        ("version = 1", "version = 2\nnew = 1", 2, "upgrade ferroce"),
        ("mtu = 2048", "mut = 2048", 3, "unknown key `mut`"),
        ("mtu = 2048", "mtu = 1500", 3, "one of 256, 512, 1024, 2048, 4096"),
        ("rate = 100", "rate = 100\nrate = 40", 5, "duplicate"),
        ("= true", "= 1", 6, "expected a boolean, in `udp_uses_broadcast_qkey = 1`"),
        ("pkey = 0x7fff", "", 8, "missing key `pkey`, in `[[partition]]`"),
        ("pkey = 0x00ab", "pkey = 0x8000", 14, "partition 0"),
        ("pkey = 0x00ab", "pkey = 0xffff", 14, "a second time"),
        ("qkey = 0xabcdef", "qkey = -1", 15, "from 1 to 0xffffffff"),
        ("::/64", "::/129", 16, "2001:db8::/129"),
        ("limited = [\"192.0.2.3\"]", "ipoib = \"198.51.0.0/16\"", 18, "overlaps"),
        ("[[port]]", "[port]", 20, "[[double brackets]]"),
        ("lid = 0x2f", "lid = 0xc000", 22, "from 1 to 0xbfff"),
        ("lid = 0x2f", "mtu = 256", 22, "unknown key `mtu`, expected one of `address`"),
        ("101\"", "101\"\n[[port]]\naddress = \"192.0.2.2\"\nlid = 47", 27, "port at 192.0.2.1"),
        ("101\"", "1\"", 24, "own address"),
    ] {
        let text = VERSION_1.replacen(from, to, 1).replace('\n', "\r\n");
        let error = Subnet::parse(text.as_bytes()).unwrap_err();
        assert!(error.line == line && error.cause.contains(cause), "{to}: {error}");
    }
}

#[test]
fn with_no_file_addresses_give_lids_and_gids() {
    let subnet = Subnet::default();
    for (own, prefix, lid, peer, peer_lid) in [
        ("192.0.2.7", 24, 7, "192.0.2.200", Some(200)),
        ("192.0.2.7", 24, 7, "192.0.3.7", None),
        ("192.0.2.7", 32, 7, "192.0.2.9", Some(9)),
        ("172.17.1.2", 16, 0x102, "172.17.191.255", Some(0xbfff)),
        ("172.17.192.0", 16, 1, "172.17.192.9", Some(10)),
        ("172.17.192.0", 16, 1, "172.17.0.1", None),
        ("127.0.0.1", 8, 1, "127.0.0.1", Some(1)),
    ] {
        let interface = interface(&[("fe80::1", 64), ("fd00::1", 64), (own, prefix)]);
        let port = subnet.port(&interface);
        assert_eq!((port.lid, subnet.lid(&interface, ip(peer))), (lid, peer_lid), "{own} {peer}");
        let addresses: Vec<_> = port.gids.iter().map(|entry| subnet.address(entry.gid)).collect();
        assert_eq!(addresses, [Some(ip(own)), Some(ip("fd00::1"))]);
    }
    assert_eq!(subnet.address(ip("fe80::dead").into()), None);
    assert_eq!(subnet.port(&interface(&[("fe80::1", 64)])).state, PortState::Init);
}

#[test]
fn a_group_keeps_its_carrier() {
    let group = Gid::from(ip("ff12:401b:ffff::ffff:ffff"));
    assert_eq!((mgid::broadcast(0x7fff), mgid::carrier(group)), (group, ip("239.241.203.201")));
}
