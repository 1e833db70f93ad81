//! Bad input and bad peers: each gives a typed error that says what to do.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ferroce::verbs::CompletionStatus;
use ferroce::{Access, BackendKind, Connection, ErrorKind, Listener, Options, SharedMemory};

use super::{MOMENT, PATIENCE, fails, on_device, pair, plain_pair};

#[test]
fn bad_names_and_sizes() {
    on_device(|ip| {
        fails("verbs".parse::<BackendKind>(), ErrorKind::UnknownBackend, "software or kernel");
        fails(Connection::connect("no port"), ErrorKind::InvalidInput, "HOST:PORT");
        let nothing: &[SocketAddr] = &[];
        fails(Connection::connect(nothing), ErrorKind::AddressUnavailable, "no address");
        let bind = |options: Options| Listener::bind_with((ip, 0), &options);
        fails(bind(Options::new().max_message(0)), ErrorKind::InvalidInput, "max_message");
        fails(bind(Options::new().queue_depth(0)), ErrorKind::InvalidInput, "queue_depth");
        fails(bind(Options::new().private_data([0; 197])), ErrorKind::InvalidInput, "196 fit");
        for length in [57, 300] {
            let wordy = Options::new().private_data(vec![0; length]);
            fails(Connection::connect_with((ip, 9), &wordy), ErrorKind::InvalidInput, "56 fit");
        }
        fails(SharedMemory::new(0), ErrorKind::InvalidInput, "empty");
        fails(SharedMemory::new(usize::MAX), ErrorKind::OutOfResources, "cannot allocate");
        Ok(())
    });
}

#[test]
fn addresses_that_cannot_be_bound_or_reached() {
    on_device(|ip| {
        let (listener, elsewhere) = (Listener::bind((ip, 0))?, IpAddr::from([203, 0, 113, 1]));
        let address = listener.local_address();
        fails(Listener::bind(address), ErrorKind::AddressInUse, "another port");
        fails(Listener::bind((elsewhere, 0)), ErrorKind::AddressUnavailable, "this host's");
        // The test's host has no default route.
        fails(Connection::connect((elsewhere, 7471)), ErrorKind::Unreachable, "routing table");
        drop(listener);
        let error = fails(Connection::connect(address), ErrorKind::Refused, "start the server");
        assert!(error.rejection().is_some_and(|it| it.reason() == 8 && !it.is_by_application()));
        Ok(())
    });
}

#[test]
fn a_client_that_gave_up_does_not_stop_the_server() {
    on_device(|ip| {
        let listener = Listener::bind((ip, 0))?;
        listener.set_accept_timeout(Some(MOMENT));
        fails(listener.accept(), ErrorKind::TimedOut, "a client");
        let (address, hasty) =
            (listener.local_address(), Options::new().connect_timeout(10 * MOMENT));
        fails(Connection::connect_with(address, &hasty), ErrorKind::TimedOut, "is running");

        let client = std::thread::spawn(move || Connection::connect(address)?.send(b"second"));
        listener.set_accept_timeout(PATIENCE);
        // If the first client's farewell is still on its way, its connection is accepted and fails.
        let heard =
            |server: Connection| server.receive().is_ok_and(|it| it.as_deref() == Some(b"second"));
        assert!(heard(listener.accept()?) || heard(listener.accept()?));
        client.join().unwrap()
    });
}

#[test]
fn a_timeout_leaves_the_connection_usable() {
    on_device(|ip| {
        let shallow = Options::new().queue_depth(1).registered_memory(usize::MAX);
        let (client, server) = pair(ip, &shallow, &shallow)?;
        for timeout in [Duration::ZERO, MOMENT] {
            server.set_receive_timeout(Some(timeout));
            fails(server.receive(), ErrorKind::TimedOut, "a message");
        }
        client.send(b"fills the buffer")?;
        client.send(b"and the other")?;
        client.set_send_timeout(Some(MOMENT));
        fails(client.send(b"never sent"), ErrorKind::TimedOut, "the peer");

        server.set_receive_timeout(PATIENCE);
        assert_eq!(&server.receive()?.unwrap()[..], b"fills the buffer");
        assert_eq!(&server.receive()?.unwrap()[..], b"and the other");
        client.close()?;
        assert!(server.receive()?.is_none());
        Ok(())
    });
}

#[test]
fn closing_gives_up_on_a_plain_peer_that_takes_nothing() {
    on_device(|ip| {
        let shallow = Options::new().queue_depth(1).registered_memory(usize::MAX);
        let (client, _server) = pair(ip, &Options::new().linger(MOMENT).plain(true), &shallow)?;
        client.send(b"one")?;
        client.send(b"two")?;
        fails(client.close(), ErrorKind::TimedOut, "the peer");
        Ok(())
    });
}

#[test]
fn a_message_that_is_too_large_for_a_ferroce_peer_fails_alone() {
    on_device(|ip| {
        let (large, small) = (Options::new().max_message(1000), Options::new().max_message(100));
        let (reversed, ends) = (pair(ip, &small, &large)?, pair(ip, &large, &small)?);
        for (sender, receiver) in [(reversed.1, reversed.0), ends] {
            assert_eq!((sender.max_message(), receiver.max_message()), (100, 100));
            fails(sender.send(&[0; 101]), ErrorKind::MessageTooLarge, "max_message at the peer");
            sender.send(&[1; 100])?;
            assert_eq!(receiver.receive()?.unwrap()[..], [1; 100]);
        }
        Ok(())
    });
}

#[test]
fn a_message_that_is_too_large_for_a_plain_peer_ends_the_connection() {
    on_device(|ip| {
        let large = Options::new().max_message(1000).plain(true);
        let (client, server) = pair(ip, &large, &Options::new().max_message(100))?;
        fails(client.send(&[0; 1001]), ErrorKind::MessageTooLarge, "raise Options::max_message");
        client.send(&[1; 100])?;
        client.send(&[2; 101])?;
        fails(client.flush(), ErrorKind::MessageTooLarge, "its receive buffers");
        assert_eq!(server.receive()?.unwrap()[..], [1; 100]);
        fails(server.receive(), ErrorKind::MessageTooLarge, "max_message is 100");
        Ok(())
    });
}

#[test]
fn memory_that_the_peer_does_not_offer() {
    on_device(|ip| {
        let memory = SharedMemory::new(64)?;
        for revoke in [false, true] {
            let (client, server) = plain_pair(ip)?;
            let region = server
                .expose(&memory, if revoke { Access::REMOTE_WRITE } else { Access::REMOTE_READ })?;
            let (remote, _kept) = (region.remote(), (!revoke).then_some(region));
            // What can be checked here costs no connection.
            fails(
                client.write(remote, client.create_buffer(65)?),
                ErrorKind::MessageTooLarge,
                "64",
            );
            if super::has_atomics(&client) {
                fails(
                    client.fetch_add(remote.slice(1..)?, 1),
                    ErrorKind::InvalidInput,
                    "8 divides",
                );
            }
            fails(
                client.write(remote, server.create_buffer(8)?),
                ErrorKind::InvalidInput,
                "domain",
            );

            let mut buffer = client.create_buffer(64)?;
            buffer.fill(1);
            let written = client.write(remote, buffer);
            if client.domain().context().device().is_iwarp() {
                // There a WRITE ends once TCP has it, and the peer then ends the connection.
                assert!(client.closed().is_err());
            } else {
                let error = fails(written, ErrorKind::RemoteAccess, "rights");
                assert_eq!(error.completion_status(), Some(CompletionStatus::RemoteAccess));
                fails(client.send(b"later"), ErrorKind::RemoteAccess, "rights");
            }
            fails(server.receive(), ErrorKind::Disconnected, "without closing");
        }
        let mut bytes = [1; 64];
        memory.read(0, &mut bytes)?;
        assert_eq!(bytes, [0; 64]);
        Ok(())
    });
}
