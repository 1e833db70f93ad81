//! The software back end on the InfiniBand link layer.

use std::time::Duration;

use ferroce::cm::Membership;
use ferroce::verbs::LinkLayer;
use ferroce::{Backend, Connection, DatagramEndpoint, Link, Listener, Result};
use ferroce_tests::Host;

const SUBNET: &str = "[[port]]\naddress = '198.18.0.1'\nlid = 77";

#[test]
fn the_first_use_settles_the_link() -> Result<()> {
    Host::new().enter(|| {
        let link = Link::infiniband_from_text(SUBNET)?;
        Backend::software_on(&link)?;
        let port = Backend::software()?.devices()?[0].open()?.port(1)?;
        assert_eq!((port.link_layer, port.lid), (LinkLayer::InfiniBand, 77));
        let refusal = Backend::software_on(&Link::roce()).unwrap_err();
        assert!(refusal.to_string().contains("another link"), "{refusal}");
        Backend::software_on(&link).map(drop)
    })
}

#[test]
fn a_mistake_in_the_subnet_names_its_line() {
    let error = Link::infiniband_from_text("\nmtu = 1500").unwrap_err();
    let words = ["line 2: ", "must be one of", "mtu"];
    assert!(words.iter().all(|words| error.to_string().contains(words)), "{error}");
}

#[test]
fn connections_datagrams_and_groups_work() -> Result<()> {
    let host = Host::new();
    host.enter(|| {
        Backend::software_on(&Link::infiniband())?;
        let (any_port, patience) = ((host.ipv4(), 0), Some(Duration::from_secs(30)));
        let listener = Listener::bind(any_port)?;
        listener.set_accept_timeout(patience);
        std::thread::scope(|scope| {
            let server = scope.spawn(|| listener.accept());
            let client = Connection::connect(listener.local_address())?;
            let server = server.join().unwrap()?;
            client.send(b"hello")?;
            assert_eq!(server.receive()?.as_deref(), Some(&b"hello"[..]));
            Ok::<_, ferroce::Error>(())
        })?;

        let (one, two) = (DatagramEndpoint::bind(any_port)?, DatagramEndpoint::bind(any_port)?);
        one.set_receive_timeout(patience);
        two.set_receive_timeout(patience);
        let peer = one.resolve(two.local_address())?;
        assert_eq!(peer.gid(), None);
        one.send_to(b"by LID", &peer)?;
        let sender = two.receive()?.sender()?;
        two.send_to(b"and back", &sender)?;
        assert_eq!(&*one.receive()?, b"and back");

        two.join([239, 1, 2, 3], Membership::Full)?;
        one.send_to(b"to all", &one.join([239, 1, 2, 3], Membership::SendOnly)?)?;
        assert_eq!(&*two.receive()?, b"to all");
        Ok(())
    })
}
