//! Blocking connections, when all goes well.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use ferroce::cm::PortSpace;
use ferroce::{Access, Backend, BackendKind, Connection, ErrorKind, Listener, Options};
use ferroce::{RemoteMemory, Result, SharedMemory};

use super::{fails, has_atomics, on_device, pair, pattern, plain_pair};
use crate::allocation;

#[test]
fn messages_of_every_size_arrive_whole() {
    on_device(|ip| {
        let (client, server) = plain_pair(ip)?;
        assert_eq!(client.peer_address(), server.local_address());
        assert_eq!(client.local_address(), server.peer_address());
        for length in [0, 1, 220, 257, 1025, 4097, client.max_message()] {
            for (from, to) in [(&server, &client), (&client, &server)] {
                from.send(&pattern(length, length))?;
                assert_eq!(to.receive()?.unwrap()[..], pattern(length, length));
            }
        }
        client.close()?;
        assert!(server.receive()?.is_none() && server.receive()?.is_none());
        fails(server.send(b"late"), ErrorKind::Disconnected, "ended");
        Ok(())
    });
}

#[test]
fn a_slow_receiver_loses_nothing_when_the_sender_is_dropped() {
    on_device(|ip| {
        let shallow = Options::new().queue_depth(2).linger(Duration::from_secs(30));
        let (client, server) = pair(ip, &shallow.clone().queue_depth(16), &shallow)?;
        let sender =
            thread::spawn(move || (0..100).try_for_each(|n| client.send(&pattern(n, 5 * n))));
        for n in 0..100 {
            assert_eq!(server.receive()?.unwrap()[..], pattern(n, 5 * n));
        }
        assert!(server.receive()?.is_none());
        sender.join().unwrap()
    });
}

#[test]
fn many_threads_share_both_ends() {
    on_device(|ip| {
        // With no spinning, every wait goes through the descriptors.
        let options = Options::new().queue_depth(4).spin(Duration::ZERO);
        let (client, server) = pair(ip, &options, &options)?;
        let echo = || {
            while let Some(message) = server.receive()? {
                server.send(&message)?;
            }
            Result::<_>::Ok(())
        };
        let collect =
            || (0..120).map(|_| Ok(client.receive()?.unwrap()[0])).collect::<Result<Vec<_>>>();
        let mut all = thread::scope(|scope| {
            for range in [0..80, 80..160, 160..240] {
                scope.spawn(|| echo().unwrap());
                scope.spawn(|| range.into_iter().for_each(|n| client.send(&[n]).unwrap()));
            }
            let halves =
                [scope.spawn(collect), scope.spawn(collect)].map(|half| half.join().unwrap());
            client.disconnect();
            halves.into_iter().collect::<Result<Vec<_>>>().map(|halves| halves.concat())
        })?;
        all.sort();
        assert_eq!(all, Vec::from_iter(0..240));
        Ok(())
    });
}

#[test]
fn private_data_goes_both_ways_and_with_a_rejection() {
    on_device(|ip| {
        let listener = Listener::bind((ip, 0))?;
        let address = listener.local_address();
        let server = thread::spawn(move || {
            let request = listener.next_request()?;
            assert_eq!(request.private_data(), pattern(1, 56));
            request.reject(&pattern(2, 148))?;
            drop(listener.next_request()?);
            let connection = listener.next_request()?.accept(&pattern(3, 196))?;
            connection.receive().map(|end| assert!(end.is_none()))
        });
        let connect =
            || Connection::connect_with(address, &Options::new().private_data(pattern(1, 56)));
        let rejection =
            fails(connect(), ErrorKind::Refused, "refused").rejection().cloned().unwrap();
        assert!(rejection.is_by_application() && rejection.reason() == 28);
        assert_eq!(rejection.private_data(), pattern(2, 148));
        fails(connect(), ErrorKind::Refused, "reason 28");
        assert_eq!(connect()?.private_data(), pattern(3, 196));
        server.join().unwrap()
    });
}

#[test]
fn a_peer_reads_writes_and_runs_atomics_with_no_call_here() {
    on_device(|ip| {
        let (client, server) = plain_pair(ip)?;
        let memory = SharedMemory::new(100_008)?;
        let all = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        let region = server.expose(&memory, all)?;
        server.send(&region.remote().to_bytes())?;
        let remote = RemoteMemory::from_bytes(&client.receive()?.unwrap())?;

        let (mut buffer, mut seen) = (client.create_buffer(100_000)?, vec![0; 100_000]);
        buffer.assign(&pattern(1, 100_000))?;
        let buffer = client.write(remote.slice(8..)?, buffer)?;
        memory.read(8, &mut seen)?;
        assert_eq!(seen, pattern(1, 100_000));
        memory.write(8, &pattern(2, 100_000))?;
        assert_eq!(client.read(remote.slice(8..)?, buffer)?[..], pattern(2, 100_000));

        if !has_atomics(&client) {
            fails(client.fetch_add(remote, 2), ErrorKind::Unsupported, "no atomic");
            return Ok(());
        }
        memory.words()[0].store(40, SeqCst);
        assert_eq!(client.fetch_add(remote, 2)?, 40);
        assert_eq!(client.compare_swap(remote, 41, 0)?, 42);
        assert_eq!(client.compare_swap(remote, 42, 7)?, 42);
        assert_eq!(memory.words()[0].load(SeqCst), 7);
        Ok(())
    });
}

#[test]
fn connections_in_one_domain_share_buffers_and_regions() {
    on_device(|ip| {
        let domain = plain_pair(ip)?.0.domain().clone();
        let (options, memory) = (Options::new().domain(domain.clone()), SharedMemory::new(5)?);
        let (region, mut buffer) =
            (domain.register(&memory, Access::REMOTE_READ)?, domain.create_buffer(5)?);
        for word in [b"first", b"other"] {
            let (client, _server) = pair(ip, &options, &options)?;
            memory.write(0, word)?;
            buffer = client.read(region.remote(), buffer)?;
            assert_eq!(&buffer[..], word);
        }
        Ok(())
    });
}

#[test]
fn each_port_space_has_its_own_ports() {
    on_device(|ip| {
        let usual = Listener::bind((ip, 0))?;
        let mut hello = [0; 64];
        hello[16] = 0x22;
        for space in [PortSpace::Ib, PortSpace::Sctp, PortSpace::Sdp] {
            let options = Options::new().port_space(space);
            let options =
                if space == PortSpace::Sdp { options.private_data(hello) } else { options };
            let beside = Listener::bind_with(usual.local_address(), &options);
            // Linux has dropped these two.
            if space != PortSpace::Ib && Backend::from_env()?.kind() == BackendKind::Kernel {
                fails(beside, ErrorKind::Unsupported, "port space");
                continue;
            }
            assert_eq!(beside?.local_address(), usual.local_address());
            let (client, server) = pair(ip, &options, &options)?;
            client.send(b"hello")?;
            assert_eq!(&server.receive()?.unwrap()[..], b"hello");
        }
        let datagrams = Options::new().port_space(PortSpace::Udp);
        fails(Listener::bind_with((ip, 0), &datagrams), ErrorKind::InvalidInput, "does not carry");
        Ok(())
    });
}

#[test]
fn no_operation_allocates() {
    on_device(|ip| {
        let whole = Options::new().max_message(4096).registered_memory(usize::MAX);
        let ((client, server), memory) = (pair(ip, &whole, &whole)?, SharedMemory::new(4096)?);
        let region = server.expose(&memory, Access::REMOTE_READ | Access::REMOTE_ATOMIC)?;
        let mut buffer = client.create_buffer(4096)?;
        let mut counts = [0; 4];
        for count in &mut counts {
            let before = allocation::so_far();
            for length in [8, 4096].into_iter().cycle().take(40) {
                client.send(&buffer[..length])?;
                server.send(&server.receive()?.unwrap())?;
                drop(client.receive()?);
                buffer = client.read(region.remote(), buffer)?;
                if has_atomics(&client) {
                    client.fetch_add(region.remote(), 1)?;
                }
            }
            *count = allocation::so_far() - before;
        }
        // Queues still double now and then. Any one kind of operation would count 20 or more.
        assert!(counts.iter().any(|&count| count < 5), "{counts:?}");
        Ok(())
    });
}
