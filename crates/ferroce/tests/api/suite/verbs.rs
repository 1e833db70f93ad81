//! The verbs objects, on queue pairs that are connected by hand.

use std::any::Any;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ferroce::cm::PortSpace;
use ferroce::verbs::*;
use ferroce::{BackendKind, ErrorKind, Result};
use tracing::span;

use super::ids::End;
use super::{MOMENT, PATIENCE, fails, on_device};

fn domain(ip: IpAddr) -> Result<ProtectionDomain> {
    End::bound(ip, PortSpace::Tcp)?.id.device()?.open()?.create_domain()
}

fn connect(ip: IpAddr, one: &QueuePair, other: &QueuePair) -> Result<()> {
    let (gids, destination) = (one.domain().context().port(1)?.gids, Gid::from(ip));
    let source_index = gids.iter().find(|entry| entry.gid == destination).unwrap().index;
    let route = GlobalRoute { destination, source_index, hop_limit: 64, ..Default::default() };
    let path = AddressVector { global: Some(route), port: 1, ..Default::default() };
    let to = |state| QpAttributes::new().with_state(state);
    for (local, remote) in [(one, other), (other, one)] {
        let rights = Access::REMOTE_READ | Access::REMOTE_WRITE;
        local.modify(&to(QpState::Init).with_port(1).with_pkey_index(0).with_access(rights))?;
        let mut receive = to(QpState::ReadyToReceive).with_path(path).with_path_mtu(Mtu::Bytes1024);
        receive = receive.with_destination_qp(remote.number()).with_receive_psn(9);
        let mut send = to(QpState::ReadyToSend).with_send_psn(9);
        if matches!(local.qp_type(), QpType::Rc | QpType::XrcReceive) {
            receive = receive.with_responder_resources(1).with_min_rnr_timer(12);
        }
        if matches!(local.qp_type(), QpType::Rc | QpType::XrcSend) {
            send =
                send.with_timeout(17).with_retry_count(7).with_rnr_retry(7).with_initiator_depth(1);
        }
        local.modify(&receive)?;
        if local.qp_type() != QpType::XrcReceive {
            local.modify(&send)?;
        }
    }
    Ok(())
}

/// Two connected queue pairs in one domain, each with a completion queue.
fn linked(ip: IpAddr, qp_type: QpType) -> Result<[(QueuePair, CompletionQueue); 2]> {
    let domain = domain(ip)?;
    let end = || {
        let queue = domain.context().create_completion_queue(256)?;
        let options = QpOptions::new(qp_type, &queue).inline_bytes(32).send_sges(2).receive_sges(2);
        Result::<_>::Ok((domain.create_queue_pair(&options)?, queue))
    };
    let ends = [end()?, end()?];
    connect(ip, &ends[0].0, &ends[1].0).map(|()| ends)
}

fn success(queue: &mut CompletionQueue) -> Result<Completion> {
    queue.wait(PATIENCE).and_then(|completion| completion.result().map(|()| completion))
}

#[test]
fn buffers_come_back_in_their_completions() {
    on_device(|ip| {
        for qp_type in [QpType::Rc, QpType::Uc] {
            let [(sender, mut sent), (receiver, mut received)] = linked(ip, qp_type)?;
            let [mut message, mut room] =
                sender.domain().create_buffers(2, 3000)?.try_into().unwrap();
            message.assign(&[7; 2500])?;
            room.resize(1)?;
            receiver.post_receive(u64::MAX, room)?;
            sender.post_send(SendRequest::send_with_immediate(message, 0x0102_0304).id(3))?;

            let done = success(&mut sent)?;
            assert_eq!(
                (done.id(), done.opcode(), done.qp_number()),
                (3, CompletionOpcode::Send, sender.number())
            );
            assert_eq!(done.into_buffer().unwrap()[..], [7; 2500]);
            let done = success(&mut received)?;
            assert_eq!(
                (done.id(), done.len(), done.immediate()),
                (u64::MAX, 2500, Some(0x0102_0304))
            );
            assert_eq!(done.into_buffer().unwrap()[..], [7; 2500]);
        }
        Ok(())
    });
}

#[test]
fn a_ring_is_written_with_immediates_from_slices_and_inline_bytes() {
    on_device(|ip| {
        let [(writer, mut sent), (reader, mut received)] = linked(ip, QpType::Rc)?;
        let (ring, source) = (SharedMemory::new(8)?, SharedMemory::new(8)?);
        let target = reader.domain().register(&ring, Access::REMOTE_WRITE)?;
        source.write(0, b"....tail")?;
        // The slice alone keeps its region registered.
        let tail = writer.domain().register(&source, Access::empty())?.slice(4..)?;
        reader.post_receive(1, Sink::empty())?;
        writer.post_send(SendRequest::write(b"head", target.remote()).id(1).unsignaled())?;
        writer.post_send(
            SendRequest::write_with_immediate(tail, target.remote().slice(4..)?, 8).id(2),
        )?;

        assert_eq!(success(&mut sent)?.id(), 2);
        let told = success(&mut received)?;
        assert_eq!((told.opcode(), told.immediate()), (CompletionOpcode::ReceiveWrite, Some(8)));
        let mut bytes = [0; 8];
        ring.read(0, &mut bytes)?;
        assert_eq!(&bytes, b"headtail");
        Ok(())
    });
}

#[test]
fn raw_lists_gather_and_scatter() {
    on_device(|ip| {
        let [(sender, mut sent), (receiver, mut received)] = linked(ip, QpType::Rc)?;
        let mut bytes = *b"abcdef......";
        let start = bytes.as_mut_ptr();
        // SAFETY: `bytes` is not touched again until the region is dropped.
        let region = unsafe { sender.domain().register_raw(start, 12, Access::LOCAL_WRITE)? };
        let entry = |offset, length| Sge {
            address: start as u64 + offset,
            length,
            key: region.local_key(),
        };
        let (gather, scatter) = ([entry(4, 2), entry(0, 4)], [entry(9, 3), entry(6, 3)]);
        // SAFETY: both requests complete before the region is dropped.
        let (source, sink) = unsafe { (Source::raw(&gather), Sink::raw(&scatter)) };
        receiver.post_receive(1, sink)?;
        sender.post_send(SendRequest::send(source).id(2))?;
        assert_eq!((success(&mut sent)?.id(), success(&mut received)?.len()), (2, 6));
        drop(region);
        assert_eq!(&bytes, b"abcdefbcdefa");
        Ok(())
    });
}

#[test]
fn a_refused_request_gives_its_buffer_back() {
    on_device(|ip| {
        let [(queue_pair, queue), _peer] = linked(ip, QpType::Rc)?;
        let (inline, buffer) =
            (queue_pair.capacity().inline_bytes as usize, || queue_pair.domain().create_buffer(8));
        fails(
            queue_pair.post_send(SendRequest::send(&vec![0; inline + 1][..])),
            ErrorKind::MessageTooLarge,
            "Buffer",
        );
        let (error, kept) = queue_pair
            .post_send(SendRequest::send(buffer()?).unsignaled())
            .unwrap_err()
            .into_parts();
        assert!(error.kind() == ErrorKind::InvalidInput && kept.is_some());

        let room = queue_pair.capacity().receive_requests as usize;
        let mut outcomes = queue_pair
            .domain()
            .create_buffers(4 * room, 8)?
            .into_iter()
            .map(|it| queue_pair.post_receive(0, it));
        let posted = outcomes.position(|outcome| outcome.is_err()).unwrap();
        let (error, kept) = outcomes.next().unwrap().unwrap_err().into_parts();
        assert!(
            posted >= room && error.kind() == ErrorKind::QueueFull && kept.is_some(),
            "{error:?}"
        );

        queue_pair.modify(&QpAttributes::new().with_state(QpState::Error))?;
        let mut flushed = Vec::new();
        ferroce_tests::wait_until("all are flushed", || {
            queue.poll_many(&mut flushed, 10).unwrap() <= 10 && flushed.len() == posted
        });
        assert!(
            flushed
                .iter()
                .all(|it| it.status() == CompletionStatus::Flushed && it.buffer().is_some())
        );
        Ok(())
    });
}

#[test]
fn a_request_whose_completion_might_not_fit_is_refused() {
    on_device(|ip| {
        let domain = domain(ip)?;
        let mut queue = domain.context().create_completion_queue(3)?;
        let create =
            || domain.create_queue_pair(&QpOptions::new(QpType::Rc, &queue).send_requests(32));
        let (reader, owner, room) = (create()?, create()?, queue.capacity());
        connect(ip, &reader, &owner)?;
        let region = domain.register(&SharedMemory::new(8)?, Access::REMOTE_READ)?;
        let pool = domain.create_pool(32, 8)?;
        for count in 0..32 {
            match reader.post_send(SendRequest::read(pool.take()?, region.remote())) {
                posted if count < room => posted?,
                refused => _ = fails(refused, ErrorKind::QueueFull, "completion queue has room"),
            }
        }
        (0..room).try_for_each(|_| success(&mut queue).map(drop))?;
        assert_eq!(pool.available(), 32);
        reader.post_send(SendRequest::read(pool.take()?, region.remote()))?;
        success(&mut queue).map(drop)
    });
}

#[test]
fn completions_of_a_queue_pair_that_was_reset_are_discarded() {
    on_device(|ip| {
        let [(sender, mut sent), (receiver, received)] = linked(ip, QpType::Rc)?;
        receiver.post_receive(1, receiver.domain().create_buffer(8)?)?;
        receiver.post_receive(2, receiver.domain().create_buffer(8)?)?;
        sender.post_send(SendRequest::send(b"old"))?;
        success(&mut sent)?;
        [&sender, &receiver]
            .iter()
            .try_for_each(|it| it.modify(&QpAttributes::new().with_state(QpState::Reset)))?;
        connect(ip, &sender, &receiver)?;

        // These take the old ones' places, and must not be handed out for the old completion.
        receiver.post_receive(3, receiver.domain().create_buffer(8)?)?;
        receiver.post_receive(4, receiver.domain().create_buffer(8)?)?;
        assert!(received.poll()?.is_none());
        Ok(())
    });
}

#[test]
fn a_shared_queue_and_a_shared_channel_serve_several_queue_pairs() {
    on_device(|ip| {
        let domain = domain(ip)?;
        let (context, shared) = (domain.context(), domain.create_shared_receive_queue(4, 1, 77)?);
        let channel = context.create_completion_channel()?;
        let mut queues =
            [channel.create_completion_queue(8, 0)?, channel.create_completion_queue(8, 1)?];
        fails(queues[0].wait(PATIENCE), ErrorKind::InvalidInput, "shares its channel");
        queues[0].resize(100)?;
        assert!(queues[0].capacity() >= 100);
        let sent = context.create_completion_queue(8)?;
        let end = |queue| {
            let options =
                QpOptions::new(QpType::Rc, &sent).receive_completions(queue).inline_bytes(8);
            domain.create_queue_pair(&options.shared_receive_queue(&shared))
        };
        let ends = [end(&queues[0])?, end(&queues[1])?];
        connect(ip, &ends[0], &ends[1])?;
        fails(ends[0].post_receive(0, Sink::empty()), ErrorKind::InvalidInput, "shared");
        for (id, buffer) in (0..).zip(domain.create_buffers(3, 8)?) {
            shared.post_receive(id, buffer)?;
        }
        shared.set_limit(2)?;

        for to in [0, 1] {
            queues[to].arm_solicited()?;
            ends[1 - to].post_send(SendRequest::send(&[to as u8]).solicited())?;
            assert_eq!(channel.wait(PATIENCE)?, to);
            let arrival = queues[to].poll()?.unwrap();
            assert_eq!(
                (arrival.id(), &arrival.buffer().unwrap()[..]),
                (to as u64, &[to as u8][..])
            );
        }
        let low = std::iter::repeat_with(|| context.wait_event(PATIENCE).unwrap())
            .find(|event| event.kind == AsyncEventKind::SrqLimitReached);
        assert_eq!(low.unwrap().subject, Subject::SharedReceiveQueue(77));
        fails(channel.wait(Some(MOMENT)), ErrorKind::TimedOut, "completion");
        Ok(())
    });
}

#[test]
fn a_window_lends_part_of_a_region_until_it_is_invalidated() {
    on_device(|ip| {
        let [(owner, mut owned), (guest, mut done)] = linked(ip, QpType::Rc)?;
        let (memory, window) = (SharedMemory::new(8)?, owner.domain().create_window()?);
        memory.write(0, b"minelent")?;
        let slice = owner.domain().register(&memory, Access::WINDOW_BIND)?.slice(4..)?;
        let (bind, lent) = SendRequest::bind(&window, slice, Access::REMOTE_READ);
        owner.post_send(bind)?;
        success(&mut owned)?;

        guest.post_send(SendRequest::read(guest.domain().create_buffer(4)?, lent))?;
        let buffer = success(&mut done)?.into_buffer().unwrap();
        assert_eq!(&buffer[..], b"lent");
        owner.post_receive(0, Sink::empty())?;
        guest.post_send(SendRequest::send_with_invalidate(&[], lent.key()))?;
        let key = success(&mut owned)?.invalidated_key();
        // Soft-RoCE invalidates the key, but its completion does not say so.
        let backend = owner.domain().context().device().backend().kind();
        assert!(key == Some(lent.key()) || (key, backend) == (None, BackendKind::Kernel));
        success(&mut done)?;
        guest.post_send(SendRequest::read(buffer, lent))?;
        fails(done.wait(PATIENCE)?.result(), ErrorKind::RemoteAccess, "key");
        Ok(())
    });
}

#[test]
fn each_binding_of_a_type_1_window_replaces_the_last() {
    on_device(|ip| {
        let [(owner, mut owned), (guest, mut done)] = linked(ip, QpType::Rc)?;
        let (memory, window) = (SharedMemory::new(8)?, owner.domain().create_type_1_window()?);
        memory.write(0, b"headtail")?;
        let (region, mut lent) = (owner.domain().register(&memory, Access::WINDOW_BIND)?, vec![]);
        for (range, bytes) in [(0..4, b"head"), (4..8, b"tail")] {
            let (bind, remote) =
                SendRequest::bind(&window, region.slice(range)?, Access::REMOTE_READ);
            owner.post_send(bind)?;
            success(&mut owned)?;
            guest.post_send(SendRequest::read(guest.domain().create_buffer(4)?, remote))?;
            assert_eq!(&success(&mut done)?.into_buffer().unwrap()[..], bytes);
            lent.push(remote);
        }
        guest.post_send(SendRequest::read(guest.domain().create_buffer(4)?, lent[0]))?;
        fails(done.wait(PATIENCE)?.result(), ErrorKind::RemoteAccess, "key");
        Ok(())
    });
}

#[test]
fn one_xrc_connection_reaches_several_queues_whose_completions_have_the_time() {
    on_device(|ip| {
        let domain = domain(ip)?;
        let (xrc, timed) =
            (domain.context().create_xrc_domain(), domain.context().create_timestamped_queue(8));
        if domain.context().device().backend().kind() == BackendKind::Kernel {
            // Soft-RoCE has neither.
            fails(xrc, ErrorKind::Unsupported, "");
            fails(timed, ErrorKind::Unsupported, "");
            return Ok(());
        }
        let (xrc, mut received, mut sent) =
            (xrc?, timed?, domain.context().create_completion_queue(8)?);
        let options = QpOptions::new(QpType::XrcReceive, &sent);
        fails(domain.create_queue_pair(&options), ErrorKind::InvalidInput, "XRC domain");
        let target = domain.create_queue_pair(&options.xrc_domain(&xrc))?;
        let sender =
            domain.create_queue_pair(&QpOptions::new(QpType::XrcSend, &sent).inline_bytes(8))?;
        connect(ip, &sender, &target)?;
        fails(
            sender.post_send(SendRequest::send(b"x")),
            ErrorKind::InvalidInput,
            "to_shared_queue",
        );
        fails(sender.post_receive(0, Sink::empty()), ErrorKind::InvalidInput, "shared");
        let mut times = Vec::new();
        for id in 0..2 {
            let queue = domain.create_xrc_queue(&xrc, &received, 1, 1, 0)?;
            queue.post_receive(id, domain.create_buffer(8)?)?;
            sender.post_send(SendRequest::send(b"hello").to_shared_queue(queue.number()?))?;
            let arrival = success(&mut received)?;
            assert_eq!((arrival.id(), &arrival.buffer().unwrap()[..]), (id, &b"hello"[..]));
            assert_eq!(success(&mut sent)?.timestamp(), None);
            times.push(arrival.timestamp().unwrap());
        }
        assert!(times[0] < times[1]);
        Ok(())
    });
}

/// Counts warnings, which is how a failure to destroy something is reported.
struct Warnings(Arc<AtomicUsize>);

impl tracing::Subscriber for Warnings {
    fn enabled(&self, metadata: &tracing::Metadata<'_>) -> bool {
        *metadata.level() <= tracing::Level::WARN
    }
    fn event(&self, _: &tracing::Event<'_>) {
        self.0.fetch_add(1, Relaxed);
    }
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn objects_are_dropped_in_any_order_with_requests_in_flight() {
    on_device(|ip| {
        // Every rotation, forwards and backwards, has each object go before and after each other.
        for turn in 0..16 {
            let end = End::bound(ip, PortSpace::Udp)?;
            let context = end.id.context()?;
            let (domain, channel) =
                (context.create_domain()?, context.create_completion_channel()?);
            let queue = channel.create_completion_queue(8, 0)?;
            let queue_pair =
                end.id.create_queue_pair(&domain, &QpOptions::new(QpType::Ud, &queue))?;
            let region = domain.register(&SharedMemory::new(64)?, Access::empty())?;
            queue_pair.post_receive(0, domain.create_buffer(64)?)?;
            queue_pair.post_receive(1, region.slice(..)?)?;
            queue_pair.attach_multicast(IpAddr::from([239, 9, 9, 9]).into(), 0)?;

            let mut objects: Vec<Box<dyn Any>> = vec![
                Box::new(end.channel),
                Box::new(end.id),
                Box::new(context),
                Box::new(domain),
                Box::new(channel),
                Box::new(queue),
                Box::new(region),
                Box::new(queue_pair),
            ];
            objects.rotate_left(turn % 8);
            if turn >= 8 {
                objects.reverse();
            }
            let warnings = Arc::new(AtomicUsize::new(0));
            tracing::subscriber::with_default(Warnings(warnings.clone()), || drop(objects));
            // An event keeps its subscriber until it has been emitted.
            while Arc::strong_count(&warnings) > 1 {
                std::thread::yield_now();
            }
            assert_eq!(warnings.load(Relaxed), 0);
        }
        Ok(())
    });
}
