//! Injected faults. They hit the whole process, so this is a binary with one test.

use std::time::{Duration, Instant};

use ferroce::faults::{Faults, Injector};
use ferroce::{Backend, Connection, Listener};
use ferroce_tests::Host;

const ENOMEM: i32 = 12;

#[test]
fn calls_packets_and_devices_fail_on_command() {
    let host = Host::new();
    host.enter(|| {
        let injector = Injector::new().unwrap();
        assert!(injector.set(&Faults::new().drop_rate(1.5)).is_err());
        assert!(injector.fail_call("ibv_poll_cq", 1, ENOMEM).is_err());
        assert!(injector.fail_queue_pair(5).is_err());

        injector.fail_call("rdma_listen", 1, ENOMEM).unwrap();
        let bind = || Listener::bind("198.18.0.1:7000");
        assert_eq!(bind().unwrap_err().errno(), Some(ENOMEM));
        let listener = bind().unwrap();
        let accepting = std::thread::spawn(move || listener.accept().unwrap());
        let client = Connection::connect("198.18.0.1:7000").unwrap();
        let server = accepting.join().unwrap();
        let pass = |message: &[u8]| {
            client.send(message).unwrap();
            assert_eq!(server.receive().unwrap().as_deref(), Some(message));
        };

        let faults = Faults::new().drop_rate(0.1).reorder_rate(0.1).duplicate_rate(0.1).seed(3);
        injector.set(&faults).unwrap();
        (0..50).for_each(|round| pass(&[round; 3000]));

        let (delay, start) = (Duration::from_millis(30), Instant::now());
        injector.set(&Faults::new().delay(delay)).unwrap();
        pass(b"late");
        assert!(start.elapsed() >= delay);

        let devices = || Backend::software().unwrap().devices().unwrap()[0].name().to_owned();
        injector.remove_device("fe_eth0").unwrap();
        assert_eq!(client.receive().unwrap_err().kind(), ferroce::ErrorKind::NoDevice);
        assert_eq!(devices(), "fe_lo");
        injector.restore("fe_eth0").unwrap();
        assert_eq!(devices(), "fe_eth0");
    });
}
