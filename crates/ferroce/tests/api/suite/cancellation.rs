//! Each future is dropped at each of its awaits in turn, and nothing may be lost by it.

use std::future::poll_fn;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::time::Duration;

use ferroce::cm::{EventKind, Membership, PortSpace};
use ferroce::tokio::{self as rdma, Connection, DatagramEndpoint, Listener};
use ferroce::verbs::{AsyncEventKind, QpAttributes, QpOptions, QpState, QpType, Sink};
use ferroce::{Access, Options, Result, SharedMemory};
use tokio::task::coop;

use super::asynchronous::pair;
use super::ids::End;
use super::{on_runtime, pattern};

/// Where a future is dropped: once it has been pending so often, before or after its wake-up.
#[derive(Clone, Copy)]
struct Cut {
    pendings: usize,
    woken: bool,
}

impl Cut {
    /// Runs `future` up to the cut. `None` if it was dropped there. This also proves it `Send`.
    async fn run<T>(self, future: impl Future<Output = T> + Send) -> Option<T> {
        // With the task's budget spent, even the await at a future's very start is pending.
        while coop::has_budget_remaining() {
            coop::consume_budget().await;
        }
        let (mut future, mut pendings) = (pin!(future), 0);
        poll_fn(|context| {
            if pendings == self.pendings {
                return Poll::Ready(None);
            }
            let outcome = future.as_mut().poll(context).map(Some);
            pendings += 1;
            let ends_here = outcome.is_pending() && pendings == self.pendings && !self.woken;
            if ends_here { Poll::Ready(None) } else { outcome }
        })
        .await
    }
}

/// Runs `trial` with ever later cuts, until it says that its future was done before the cut.
async fn at_every_await(mut trial: impl AsyncFnMut(Cut) -> Result<bool>) -> Result<()> {
    for pendings in 0.. {
        let early = trial(Cut { pendings, woken: false }).await?;
        if trial(Cut { pendings, woken: true }).await? && early {
            assert!(pendings > 1, "the future never waited");
            break;
        }
    }
    Ok(())
}

/// Runs `action` after the future beside it has had time to fall asleep.
async fn later<T>(action: impl Future<Output = T>) -> T {
    tokio::time::sleep(Duration::from_millis(3)).await;
    action.await
}

/// With and without the awaits of spinning.
fn both() -> [Options; 2] {
    let small = Options::new().queue_depth(1).max_message(1024).linger(Duration::from_secs(30));
    [small.clone().spin(Duration::ZERO), small]
}

#[test]
fn receive() {
    on_runtime(|ip| async move {
        for options in both() {
            let ((client, server), mut count) = (pair(ip, &options).await?, 0);
            at_every_await(async |cut| {
                count += 1;
                let message = [count];
                // A second receiver has to take over the sleeping when the first is dropped.
                let second = async { Result::<_>::Ok(later(server.receive()).await?.unwrap()[0]) };
                let first = cut.run(async { Result::<_>::Ok(server.receive().await?.unwrap()[0]) });
                let send =
                    async { later(client.send(&message)).await.and(client.send(&message).await) };
                let (first, second, sent) = tokio::join!(first, second, send);
                sent?;
                let done = first.is_some();
                let first = if let Some(first) = first {
                    first?
                } else {
                    server.receive().await?.unwrap()[0]
                };
                assert_eq!((first, second?), (count, count));
                Ok(done)
            })
            .await?;
        }
        Ok(())
    });
}

#[test]
fn send_and_flush() {
    on_runtime(|ip| async move {
        for (options, flush) in both().into_iter().flat_map(|it| [(it.clone(), false), (it, true)])
        {
            // Only a plain peer's program can hold a flush up.
            let (client, server) = pair(ip, &options.plain(flush)).await?;
            let next = async || Result::<_>::Ok(server.receive().await?.unwrap().to_vec());
            at_every_await(async |cut| {
                client.send(b"fills the buffer").await?;
                client.send(b"fills the queue").await?;
                let stuck = async {
                    if flush { client.flush().await } else { client.send(&[7; 500]).await }
                };
                let (outcome, first) = tokio::join!(cut.run(stuck), later(next()));
                assert_eq!(
                    (&first?[..], &next().await?[..]),
                    (&b"fills the buffer"[..], &b"fills the queue"[..])
                );
                let done = outcome.transpose()?.is_some();
                if done && !flush {
                    assert_eq!(next().await?, [7; 500]);
                }
                client.send(b"last").await?;
                assert_eq!(next().await?, b"last");
                Ok(done)
            })
            .await?;
        }
        Ok(())
    });
}

#[test]
fn operations_on_memory() {
    on_runtime(|ip| async move {
        let options = both()[0].clone().queue_depth(2).plain(true);
        let ((client, server), memory) = (pair(ip, &options).await?, SharedMemory::new(8192)?);
        let rights = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        let region = server.expose(&memory, rights)?;
        let (counter, data) = (region.remote(), region.remote().slice(8..)?);
        for operation in ["read", "write", "fetch_add", "compare_swap"] {
            at_every_await(async |cut| {
                memory.words()[0].store(0, SeqCst);
                memory.write(8, &pattern(1, 8000))?;
                let mut buffer = client.create_buffer(8000)?;
                buffer.assign(&pattern(2, 8000))?;
                // The third message finds no buffer, and holds up whatever comes after it.
                for _ in 0..3 {
                    client.send(b"in the way").await?;
                }
                let held = async {
                    match operation {
                        "read" => {
                            assert_eq!(client.read(data, buffer).await?[..], pattern(1, 8000))
                        }
                        "write" => {
                            assert_eq!(client.write(data, buffer).await?[..], pattern(2, 8000))
                        }
                        "fetch_add" => assert_eq!(client.fetch_add(counter, 1).await?, 0),
                        _ => assert_eq!(client.compare_swap(counter, 0, 1).await?, 0),
                    }
                    Result::<_>::Ok(())
                };
                let drain = async {
                    for _ in 0..3 {
                        server.receive().await?;
                    }
                    Result::<_>::Ok(())
                };
                let (outcome, drained) = tokio::join!(cut.run(held), later(drain));
                // Had the buffer been freed under the operation, this would fail.
                drained.and(client.flush().await)?;
                let (done, mut bytes) = (outcome.transpose()?.is_some(), vec![0; 8000]);
                memory.read(8, &mut bytes)?;
                let happened =
                    bytes == pattern(2, 8000) || client.fetch_add(counter, 0).await? == 1;
                assert!(happened || bytes == pattern(1, 8000));
                assert!(happened || !done || operation == "read");
                Ok(done)
            })
            .await?;
        }
        Ok(())
    });
}

#[test]
fn close() {
    on_runtime(|ip| async move {
        at_every_await(async |cut| {
            let (client, server) = pair(ip, &both()[0].clone().plain(true)).await?;
            client.send(b"one").await?;
            client.send(b"two").await?;
            let drain = async {
                let mut all = Vec::new();
                while let Some(message) = server.receive().await? {
                    all.extend_from_slice(&message);
                }
                Result::<_>::Ok(all)
            };
            let (closed, all) = tokio::join!(cut.run(client.close()), later(drain));
            assert_eq!(all?, b"onetwo");
            Ok(closed.transpose()?.is_some())
        })
        .await
    });
}

#[test]
fn accept_and_next_request() {
    on_runtime(|ip| async move {
        let options = &both()[0];
        let listener = Listener::bind_with((ip, 0), options).await?;
        for by_request in [false, true] {
            let accept = async || match by_request {
                true => listener.next_request().await?.accept(&[]),
                false => listener.accept().await,
            };
            at_every_await(async |cut| {
                let serve = async {
                    match cut.run(accept()).await {
                        Some(accepted) => Ok((accepted?, true)),
                        None => Ok((accept().await?, false)),
                    }
                };
                let connect = later(Connection::connect_with(listener.local_address(), options));
                let ((server, done), client) = tokio::try_join!(serve, connect)?;
                client.send(b"kept").await?;
                assert_eq!(&server.receive().await?.unwrap()[..], b"kept");
                Ok(done)
            })
            .await?;
        }
        Ok(())
    });
}

#[test]
fn connect() {
    on_runtime(|ip| async move {
        let options = &both()[0];
        let listener = Listener::bind_with((ip, 0), options).await?;
        let address = listener.local_address();
        let (ended, mut endings) = tokio::sync::watch::channel((0, 0));
        tokio::spawn(async move {
            while let Ok(server) = later(listener.accept()).await {
                ended.send_modify(|(accepted, _)| *accepted += 1);
                while let Ok(Some(message)) = server.receive().await {
                    server.send(&message).await.unwrap();
                }
                ended.send_modify(|(_, over)| *over += 1);
            }
        });
        at_every_await(async |cut| {
            let done =
                cut.run(Connection::connect_with(address, options)).await.transpose()?.is_some();
            // The server takes one client at a time, so a half-made connection would block this.
            let client = Connection::connect_with(address, options).await?;
            client.send(b"next").await?;
            assert_eq!(&client.receive().await?.unwrap()[..], b"next");
            Ok(done)
        })
        .await?;
        endings.wait_for(|(accepted, over)| accepted == over).await.unwrap();
        Ok(())
    });
}

#[test]
fn datagrams() {
    on_runtime(|ip| async move {
        let options = &both()[0].clone().queue_depth(4);
        let bind = || DatagramEndpoint::bind_with((ip, 0), options);
        let (alice, bob, group) = (bind().await?, bind().await?, IpAddr::from([239, 4, 4, 4]));
        let to_bob = alice.resolve(bob.local_address()).await?;
        at_every_await(async |cut| {
            let found = cut.run(alice.resolve(bob.local_address())).await.transpose()?;
            Ok(found.inspect(|found| assert_eq!(*found, to_bob)).is_some())
        })
        .await?;
        at_every_await(async |cut| {
            let done = cut.run(bob.join(group, Membership::Full)).await.transpose()?.is_some();
            assert_eq!(bob.leave(group).is_ok(), done);
            Ok(done)
        })
        .await?;
        at_every_await(async |cut| {
            let done = cut.run(alice.send_to(b"maybe", &to_bob)).await.transpose()?.is_some();
            alice.send_to(b"last", &to_bob).await?;
            assert!(!done || &bob.receive().await?[..] == b"maybe");
            assert_eq!(&bob.receive().await?[..], b"last");
            Ok(done)
        })
        .await?;
        at_every_await(async |cut| {
            let (first, sent) =
                tokio::join!(cut.run(bob.receive()), later(alice.send_to(b"kept", &to_bob)));
            let done = sent.map(|()| first.is_some())?;
            let datagram = if let Some(first) = first { first? } else { bob.receive().await? };
            assert_eq!(&datagram[..], b"kept");
            Ok(done)
        })
        .await
    });
}

/// Waits with `$wait`, first up to the cut and then again, for what `$cause` brings about.
macro_rules! finds {
    ($cut:expr, $wait:expr, $cause:expr) => {{
        let (first, caused) = tokio::join!($cut.run($wait), later(async { $cause }));
        caused?;
        match first {
            Some(found) => (found?, true),
            None => ($wait.await?, false),
        }
    }};
}

#[test]
fn the_object_levels_waits() {
    on_runtime(|ip| async move {
        at_every_await(async |cut| {
            let end = End::new(PortSpace::Tcp)?;
            let (events, peer) = (rdma::EventChannel::new(end.channel)?, SocketAddr::new(ip, 9));
            let (event, done) = finds!(
                cut,
                events.wait(),
                end.id.resolve_address(None, peer, Duration::from_secs(5))
            );
            assert!(matches!(event.kind, EventKind::AddressResolved));
            Ok(done)
        })
        .await?;

        let error = QpAttributes::new().with_state(QpState::Error);
        for source in ["queue", "channel", "device"] {
            at_every_await(async |cut| {
                let id = End::bound(ip, PortSpace::Udp)?.id;
                let context = id.device()?.open()?;
                let (domain, queue) =
                    (context.create_domain()?, context.create_completion_queue(4)?);
                let (shared, options) = (
                    domain.create_shared_receive_queue(1, 1, 0)?,
                    QpOptions::new(QpType::Ud, &queue),
                );
                if source == "device" {
                    // With a shared queue, the error state raises an event and flushes nothing.
                    let queue_pair =
                        id.create_queue_pair(&domain, &options.shared_receive_queue(&shared))?;
                    let events = rdma::AsyncEvents::new(context)?;
                    let (event, done) = finds!(cut, events.wait(), queue_pair.modify(&error));
                    assert_eq!(event.kind, AsyncEventKind::LastWqeReached);
                    return Ok(done);
                }
                let queue_pair = id.create_queue_pair(&domain, &options)?;
                queue_pair.post_receive(9, Sink::empty())?;
                if source == "channel" {
                    let channel =
                        queue.arm().and(rdma::CompletionChannel::new(queue.channel().clone()))?;
                    return Ok(finds!(cut, channel.wait(), queue_pair.modify(&error)).1);
                }
                let mut queue = rdma::CompletionQueue::new(queue)?;
                let (completion, done) = finds!(cut, queue.wait(), queue_pair.modify(&error));
                assert_eq!(completion.id(), 9);
                Ok(done)
            })
            .await?;
        }
        Ok(())
    });
}
