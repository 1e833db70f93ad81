//! However a connection ends, `None` means that nothing was lost.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use ferroce::{Connection, ErrorKind, Options, Result};

use super::{MOMENT, asynchronous, fails, kinds, on_device, on_runtime, pair, pattern, plain_pair};

/// The messages up to the end, which must be numbered from 0, and how that went.
fn drain(connection: &Connection, length: usize) -> (usize, Result<()>) {
    for count in 0.. {
        match connection.receive() {
            Ok(Some(message)) => assert!(message[..] == pattern(count, length)),
            end => return (count, end.map(drop)),
        }
    }
    unreachable!()
}

#[test]
fn an_idle_receiver_gets_all_that_a_dropped_sender_accepted() {
    on_device(|ip| {
        for (ours, theirs) in kinds() {
            let (client, server) = pair(ip, &ours.linger(Duration::from_secs(30)), &theirs)?;
            (0..32).try_for_each(|n| client.send(&pattern(n, 5000)))?;
            drop(client);
            let (count, end) = drain(&server, 5000);
            assert_eq!((count, end?), (32, ()));
        }
        Ok(())
    });
}

#[test]
fn so_does_that_of_a_task() {
    on_runtime(|ip| async move {
        let (client, server) = asynchronous::pair(ip, &Options::new()).await?;
        for count in 0..30 {
            client.send(&[count]).await?;
        }
        drop(client);
        server.closed().await?;
        for count in 0..30 {
            assert_eq!(server.receive().await?.unwrap()[..], [count]);
        }
        assert!(server.receive().await?.is_none());
        Ok(())
    });
}

#[test]
fn an_end_that_arrives_with_the_last_messages_does_not_overtake_them() {
    on_device(|ip| {
        // The receiver keeps polling, so that they arrive at any point of a call.
        let lean = Options::new().registered_memory(0).spin(Duration::from_secs(1));
        for _ in 0..60 {
            let (client, server) = pair(ip, &lean, &lean)?;
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    (0..3).try_for_each(|n| client.send(&pattern(n, 20_000))).unwrap();
                    client.finish().unwrap();
                });
                let (count, end) = drain(&server, 20_000);
                assert_eq!((count, end.unwrap()), (3, ()));
            });
        }
        Ok(())
    });
}

#[test]
fn a_sender_that_gives_up_on_accepted_messages_gives_no_clean_end() {
    on_device(|ip| {
        let lean = Options::new().registered_memory(0).queue_depth(2).linger(MOMENT);
        let (client, server) = pair(ip, &lean, &lean)?;
        // Four wait at the receiver, whose buffers then hold only part of the fifth.
        (0..5).try_for_each(|n| client.send(&pattern(n, 20_000)))?;
        fails(client.close(), ErrorKind::TimedOut, "the peer");
        fails(server.closed(), ErrorKind::Disconnected, "may be lost");
        let (count, end) = drain(&server, 20_000);
        assert!(count < 5);
        fails(end, ErrorKind::Disconnected, "Options::linger");
        Ok(())
    });
}

#[test]
fn an_abort_is_an_error_at_both_ends_and_a_disconnect_is_not() {
    on_device(|ip| {
        let (client, server) = plain_pair(ip)?;
        client.send(&pattern(0, 9)).and_then(|()| client.flush())?;
        client.abort();
        fails(client.receive(), ErrorKind::Disconnected, "aborted");
        let (count, end) = drain(&server, 9);
        assert_eq!(count, 1);
        fails(end, ErrorKind::Disconnected, "without closing");
        fails(server.receive(), ErrorKind::Disconnected, "without closing");

        let (client, server) = plain_pair(ip)?;
        client.disconnect();
        assert!(client.receive()?.is_none() && server.receive()?.is_none());
        Ok(())
    });
}

#[test]
fn an_end_that_has_finished_still_receives() {
    on_device(|ip| {
        for (ours, theirs) in kinds() {
            let (client, server) = pair(ip, &ours, &theirs)?;
            (0..3).try_for_each(|n| client.send(&pattern(n, 9000)))?;
            client.finish()?;
            fails(client.send(b"late"), ErrorKind::Disconnected, "finished");
            assert!(matches!(drain(&server, 9000), (3, Ok(()))));
            server.set_receive_timeout(Some(MOMENT));
            fails(server.closed(), ErrorKind::TimedOut, "to end");
            // More than the credits that it had when it finished.
            let answer = move || (0..100).try_for_each(|n| server.send(&pattern(n, 10)));
            let server = std::thread::spawn(answer);
            assert!(matches!(drain(&client, 10), (100, Ok(()))));
            client.closed().and(server.join().unwrap())?;
        }
        let (client, _server) = pair(ip, &Options::new().plain(true), &Options::new())?;
        fails(client.finish(), ErrorKind::Unsupported, "ferroce peer");
        Ok(())
    });
}

#[test]
fn a_future_that_is_polled_once_sees_the_end() {
    on_runtime(|ip| async move {
        for (is_plain, aborts) in [(false, false), (false, true), (true, false)] {
            let (client, server) = asynchronous::pair(ip, &Options::new().plain(is_plain)).await?;
            let now_or_never = || {
                let polled = pin!(server.receive()).poll(&mut Context::from_waker(Waker::noop()));
                polled.map_ok(|message| message.is_some())
            };
            // The runtime gets no turn from here on. This is more than a task's budget.
            (0..300).for_each(|_| assert!(now_or_never().is_pending()));
            if aborts {
                client.abort()
            } else {
                client.disconnect()
            }
            let mut end = Poll::Pending;
            ferroce_tests::wait_until("the end is seen", || {
                end = now_or_never();
                end.is_ready()
            });
            assert_eq!(end.map(Result::ok), Poll::Ready((!aborts).then_some(false)));
        }
        Ok(())
    });
}
