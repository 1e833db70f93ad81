//! Zero copy, batches and the other ways to use a connection.

use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ferroce::faults::Faults;
use ferroce::verbs::{CompletionStatus, SendRequest};
use ferroce::{Access, BackendKind, ErrorKind, Options, RemoteMemory, Result, SharedMemory};

use super::{MOMENT, asynchronous, fails, kinds, on_device, on_runtime, pair, pattern, plain_pair};

#[test]
fn the_programs_own_memory_is_used_where_it_lies() {
    on_device(|ip| {
        let (client, server) = plain_pair(ip)?;
        let (table, domain) = (Arc::<[u8]>::from(pattern(1, 4000)), server.domain());
        let region = domain.register_read_only(table.clone(), Access::REMOTE_READ)?;
        fails(
            domain.register_read_only(b"x", Access::REMOTE_WRITE),
            ErrorKind::InvalidInput,
            "read-only",
        );

        let own = vec![0; 4000];
        let place = own.as_ptr();
        let mut head = client.domain().create_buffer_from(own)?;
        let mut tail = head.split_off(1000)?;
        tail.select(500..2500)?;
        fails(head.select(..1001), ErrorKind::InvalidInput, "within 1000");
        let rest = region.remote().slice(1500..)?;
        let both = [SendRequest::read(head, region.remote()), SendRequest::read(tail, rest)];
        let mut buffers = client.start(both)?.wait()?;
        assert_eq!(buffers.pop().unwrap()[..], table[1500..3500]);
        let own: Vec<u8> = buffers.pop().unwrap().into_owner().unwrap();
        assert_eq!(own.as_ptr(), place);
        assert_eq!(own, [&table[..1000], &[0; 500], &table[1500..3500], &[0; 500]].concat());
        drop(region);
        assert_eq!(Arc::strong_count(&table), 1);

        let shared = SharedMemory::from_owner(vec![7; 64])?;
        let region = server.expose(&shared, Access::REMOTE_READ)?;
        assert_eq!(client.read(region.remote(), client.create_buffer(64)?)?[..], [7; 64]);
        fails(SharedMemory::from_owner(vec![0; 63]), ErrorKind::InvalidInput, "divide");
        Ok(())
    });
}

#[test]
fn messages_go_from_and_stay_in_registered_memory() {
    on_device(|ip| {
        let plain = (Options::new().plain(true), Options::new());
        for (ours, theirs) in kinds().into_iter().chain([plain]) {
            let (client, server) = pair(ip, &ours, &theirs)?;
            let region = client.domain().register_read_only(pattern(3, 9000), Access::empty())?;
            for length in [0, 100, 9000] {
                client.start([SendRequest::send(region.slice(..length)?)])?.wait()?;
                let landed = server.receive()?.unwrap().into_buffer()?;
                let back = server.start([SendRequest::send(landed)])?.wait()?;
                assert_eq!(back[0][..], pattern(3, length));
                assert_eq!(client.receive()?.unwrap()[..], pattern(3, length));
            }
            client.send_vectored(&[&b"in "[..], &[], &pattern(0, 5000)].map(IoSlice::new))?;
            assert_eq!(server.receive()?.unwrap()[..], [b"in ", &pattern(0, 5000)[..]].concat());
            let counts = client.statistics();
            assert_eq!((counts.messages_sent, counts.bytes_sent), (4, 14_103));
            assert_eq!((counts.messages_received, counts.bytes_received), (3, 9100));
        }
        Ok(())
    });
}

#[test]
fn batches_run_in_order_and_past_messages_that_are_not_received() {
    on_device(|ip| {
        for (ours, theirs) in kinds() {
            let (client, server) = pair(ip, &ours.queue_depth(2), &theirs.queue_depth(1))?;
            let memory = SharedMemory::new(8 * 360)?;
            let region = server.expose(&memory, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
            let words = Vec::from_iter((0..360).map(u64::to_ne_bytes));
            let write = |n: usize| {
                Ok(SendRequest::write(&words[n], region.remote().slice(8 * n as u64..)?))
            };
            let batch = |from| (from..from + 120).map(write).collect::<Result<Vec<_>>>();
            client.flush()?;
            client.set_send_timeout(Some(4 * MOMENT));
            let sent = std::iter::from_fn(|| client.send(&[1; 3000]).ok()).count();
            client.set_send_timeout(super::PATIENCE);

            let pending = [0, 120, 240].map(|from| client.start(batch(from)?));
            let all = client.read(region.remote(), client.create_buffer(8 * 360)?)?;
            assert_eq!(&all[..], words.as_flattened());
            for pending in pending {
                assert!(pending.as_ref().is_ok_and(ferroce::Pending::has_ended));
                assert!(pending?.wait()?.is_empty());
            }
            (0..sent).try_for_each(|_| server.receive().map(|it| assert!(it.is_some())))?;
            client.start([write(1)?, SendRequest::send(b"done")])?.wait()?;
            assert_eq!(&server.receive()?.unwrap()[..], b"done");

            let misordered = [SendRequest::send(b"first"), write(0)?];
            fails(client.start(misordered), ErrorKind::InvalidInput, "last request");
            fails(client.start([]), ErrorKind::InvalidInput, "1 to 120");
        }
        Ok(())
    });
}

#[test]
fn a_batch_is_refused_whole_and_its_failure_names_the_cause() {
    on_device(|ip| {
        let (client, server) = plain_pair(ip)?;
        let memory = SharedMemory::new(8)?;
        let region = server.expose(&memory, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        let (right, write) = (region.remote(), SendRequest::write);
        let too_long = [write(&[1; 8][..], right), write(&[1; 9], right), write(&[1; 8], right)];
        fails(client.start(too_long), ErrorKind::MessageTooLarge, "exceed");
        assert_eq!(client.read(right, client.create_buffer(8)?)?[..], [0; 8]);
        assert_eq!(client.statistics().writes, 0);

        let wrong = RemoteMemory::new(right.address(), 8, !right.key());
        let read = SendRequest::read(client.create_buffer(8)?, right);
        let batch = [write(&[2; 8], right), write(&[3; 8], wrong), write(&[4; 8], right), read];
        let error = client.start(batch).and_then(ferroce::Pending::wait).unwrap_err();
        // On iWARP a WRITE has succeeded once it is sent.
        if !client.domain().context().device().is_iwarp() {
            assert_eq!(error.completion_status(), Some(CompletionStatus::RemoteAccess), "{error}");
        }
        assert_eq!(memory.words()[0].load(Relaxed), u64::from_ne_bytes([2; 8]));
        Ok(())
    });
}

#[test]
fn a_batch_that_would_be_refused_does_not_wait_for_room() {
    on_device(|ip| {
        let options = Options::new().queue_depth(1);
        let (client, _server) = pair(ip, &options, &options)?;
        client.flush()?;
        client.set_send_timeout(Some(MOMENT));
        while client.send(&[1; 3000]).is_ok() {}
        let write = SendRequest::write(&[0; 9], RemoteMemory::new(0, 8, 0));
        fails(client.start([write, SendRequest::send(b"x")]), ErrorKind::MessageTooLarge, "exceed");
        Ok(())
    });
}

#[test]
fn a_batch_gives_its_buffers_back_in_order() {
    on_device(|ip| {
        for (ours, theirs) in kinds() {
            let (client, server) = pair(ip, &ours, &theirs)?;
            let region = server.expose(&SharedMemory::new(16)?, Access::REMOTE_WRITE)?;
            let write =
                |size| client.create_buffer(size).map(|it| SendRequest::write(it, region.remote()));
            let batch = [write(8)?, write(16)?, SendRequest::send(client.create_buffer(9000)?)];
            let buffers = client.start(batch)?.wait()?;
            assert_eq!(Vec::from_iter(buffers.iter().map(|it| it.len())), [8, 16, 9000]);
        }
        Ok(())
    });
}

#[test]
fn a_request_may_have_the_last_hold_on_a_message_of_its_connection() {
    on_device(|ip| {
        for (ours, theirs) in kinds() {
            let (client, server) = pair(ip, &ours.queue_depth(2), &theirs.queue_depth(2))?;
            let memory = SharedMemory::new(8)?;
            let region = client.expose(&memory, Access::REMOTE_WRITE)?;
            for round in 0..20_u64 {
                client.send(&round.to_ne_bytes())?;
                let message = server.receive()?.unwrap().into_owned();
                let slice =
                    server.domain().register_read_only(message, Access::empty())?.slice(..)?;
                let write = SendRequest::write(slice, region.remote());
                if round % 4 < 2 {
                    server.start([write, SendRequest::send(b"written")])?.wait()?;
                    client.receive()?;
                    assert_eq!(memory.words()[0].load(Relaxed), round);
                } else {
                    let too_long = SendRequest::write(&[0; 9], region.remote());
                    fails(server.start([write, too_long]), ErrorKind::MessageTooLarge, "exceed");
                }
            }
        }
        Ok(())
    });
}

#[test]
fn immediate_data_comes_with_messages_and_writes() {
    on_device(|ip| {
        for (ours, theirs) in kinds() {
            let (client, server) = pair(ip, &ours, &theirs)?;
            let region = server.expose(&SharedMemory::new(8)?, Access::REMOTE_WRITE)?;
            let long = pattern(1, 7000);
            let sent = client.start([SendRequest::send_with_immediate(&long[..], 7)]);
            if client.domain().context().device().is_iwarp() {
                fails(sent, ErrorKind::Unsupported, "iWARP");
                continue;
            }
            sent?;
            client
                .start([SendRequest::write_with_immediate(b"abc", region.remote(), 8)])?
                .wait()?;
            let [first, second] = [server.receive()?.unwrap(), server.receive()?.unwrap()];
            assert_eq!(
                (&first[..], first.immediate(), first.written()),
                (&long[..], Some(7), None)
            );
            assert_eq!((second.len(), second.immediate(), second.written()), (0, Some(8), Some(3)));
        }
        Ok(())
    });
}

#[test]
fn a_pool_gets_back_the_buffers_of_cancelled_and_failed_operations() {
    on_device(|ip| {
        let (client, server) = plain_pair(ip)?;
        let region = server.expose(&SharedMemory::new(64)?, Access::REMOTE_READ)?;
        let pool = client.domain().create_pool(2, 64)?;
        drop(client.start([SendRequest::read(pool.take()?, region.remote())])?);
        client.flush()?;
        assert_eq!(pool.available(), 2);

        let mut three = vec![pool.take()?, pool.take()?];
        assert!(pool.try_take().is_none());
        three.push(pool.take()?);
        fails(three[0].split_off(1), ErrorKind::InvalidInput, "pool");
        let wrong = RemoteMemory::new(region.remote().address(), 64, !region.remote().key());
        let reads = Vec::from_iter(three.into_iter().map(|it| SendRequest::read(it, wrong)));
        assert!(client.start(reads).and_then(ferroce::Pending::wait).is_err());
        // Software iWARP keeps what is posted as it fails until the queue pair is gone.
        let client = Some(client).filter(|it| !it.domain().context().device().is_iwarp());
        ferroce_tests::wait_until("all are back", || {
            client.iter().all(|client| client.flush().is_err()) && pool.available() == 4
        });
        Ok(())
    });
}

#[test]
fn an_owned_message_moves_to_a_task_and_outlives_its_connection() {
    on_runtime(|ip| async move {
        let (client, server) = asynchronous::pair(ip, &Options::new().queue_depth(1)).await?;
        for count in 0..20 {
            client.start([SendRequest::send(&[count])]).await?.wait().await?;
            let message = server.receive().await?.unwrap().into_owned();
            assert_eq!(tokio::spawn(async move { message[0] }).await.unwrap(), count);
        }
        client.send(b"kept").await?;
        let message = server.receive().await?.unwrap().into_owned();
        server.close().await?;
        assert_eq!(&message[..], b"kept");
        Ok(())
    });
}

#[test]
fn faults_hit_one_connection_and_no_other() {
    on_device(|ip| {
        let ((client, server), (other, its_server)) = (plain_pair(ip)?, plain_pair(ip)?);
        if client.backend().kind() == BackendKind::Kernel {
            fails(client.set_faults(&Faults::new()), ErrorKind::Unsupported, "no effect");
            fails(ferroce::faults::Injector::new(), ErrorKind::Unsupported, "no effect");
            return Ok(());
        }
        fails(client.set_faults(&Faults::new().drop_rate(2.0)), ErrorKind::InvalidInput, "0 to 1");
        client.set_faults(&Faults::new().drop_rate(0.1).duplicate_rate(0.1).reorder_rate(0.1))?;
        for count in 0..50 {
            client.send(&pattern(count, 3000))?;
            assert_eq!(server.receive()?.unwrap()[..], pattern(count, 3000));
        }
        let (delay, start) = (Duration::from_millis(30), Instant::now());
        client.set_faults(&Faults::new().delay(delay))?;
        client.send(b"late").and_then(|()| client.flush())?;
        assert!(start.elapsed() >= delay && server.receive()?.is_some());

        client.set_faults(&Faults::new().drop_rate(1.0))?;
        client.send(b"lost").and_then(|()| other.send(b"passes"))?;
        assert_eq!(&its_server.receive()?.unwrap()[..], b"passes");
        server.set_receive_timeout(Some(MOMENT));
        fails(server.receive(), ErrorKind::TimedOut, "a message");
        client.abort();
        Ok(())
    });
}
