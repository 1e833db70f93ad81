//! `ferroce-socket`: against itself, against rstream, and against a peer that breaks the rules.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::time::Duration;
use std::{env, thread};

use ferroce::cm::{EventChannel, EventKind, Id, Offer, PortSpace};
use ferroce::verbs::{
    Access, AddressVector, Destination, GlobalRoute, QpOptions, QpType, RemoteMemory, SendRequest,
};
use ferroce_socket::{Backend, DatagramSocket, Listener, Options, Stream};
use ferroce_tests::{Host, Linux, Process, Signal, example, reserve_cores, wait_until};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));
const MOMENT: Option<Duration> = Some(Duration::from_millis(20));
/// The size of the message with which rstream's ends wait for each other.
const RSTREAM_SYNC: usize = 16;

/// Options whose sockets are on `host`, whichever thread makes them.
fn on(host: &Host) -> Options {
    Options::new().backend(&host.enter(|| Backend::software().unwrap()))
}

fn listen(host: &Host, options: &Options) -> Listener {
    let listener = Listener::bind_with((host.ipv4(), 0), options).unwrap();
    listener.set_accept_timeout(PATIENCE).unwrap();
    listener
}

fn patient(stream: Stream) -> Stream {
    stream.set_read_timeout(PATIENCE).and(stream.set_write_timeout(PATIENCE)).unwrap();
    stream
}

/// The server's end and the client's.
fn connect(listener: &Listener, options: &Options) -> (Stream, Stream) {
    let client = Stream::connect_with(listener.local_addr().unwrap(), options).unwrap();
    let (server, peer) = listener.accept().unwrap();
    assert_eq!(peer, client.local_addr().unwrap());
    (patient(server), patient(client))
}

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

fn read_all(mut stream: &Stream) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    bytes
}

fn echo_while_writing(server: &Host, client: &Host) {
    let small = on(client).send_buffer_bytes(5001).receive_buffer_bytes(7001);
    let listener = listen(server, &on(server));
    for options in [on(client), small] {
        let ((far, near), bytes) = (connect(&listener, &options), pattern(3_000_000));
        thread::scope(|scope| {
            scope.spawn(move || std::io::copy(&mut &far, &mut &far).unwrap());
            scope.spawn(|| {
                let (small, large) = bytes.split_at(20_000);
                let mut pieces = small.chunks(7).chain(large.chunks(70_001));
                pieces.try_for_each(|piece| (&near).write_all(piece)).unwrap();
                near.shutdown(Shutdown::Write).unwrap();
            });
            assert!(read_all(&near) == bytes);
        });
    }
}

#[test]
fn threads_read_and_write_at_once_on_one_host() {
    let host = Host::new();
    echo_while_writing(&host, &host);
}

#[test]
fn threads_read_and_write_at_once_between_hosts() {
    let (server, client) = Host::pair(1500);
    echo_while_writing(&server, &client);
}

#[test]
fn a_stream_ends_as_a_tcp_stream_does() {
    let host = Host::new();
    let (options, mut byte) = (on(&host), [0]);
    let listener = listen(&host, &options);
    let (mut server, mut client) = connect(&listener, &options);
    server.set_read_timeout(MOMENT).unwrap();
    assert_eq!(server.read(&mut byte).unwrap_err().kind(), ErrorKind::TimedOut);
    server.set_read_timeout(PATIENCE).unwrap();

    client.write_all(b"question").and(client.shutdown(Shutdown::Write)).unwrap();
    assert_eq!(client.write(b"more").unwrap_err().kind(), ErrorKind::BrokenPipe);
    assert_eq!((server.peek(&mut byte).unwrap(), byte), (1, *b"q"));
    assert_eq!(read_all(&server), b"question");
    server.write_all(b"answer").unwrap();
    drop(server);
    assert_eq!(read_all(&client), b"answer");

    let (server, mut client) = connect(&listener, &options);
    drop(server);
    assert_eq!(read_all(&client), b"");
    assert_eq!(client.write(b"late").unwrap_err().kind(), ErrorKind::ConnectionReset);

    let (_server, mut client) = connect(&listener, &options);
    client.set_write_timeout(MOMENT).unwrap();
    assert_eq!(client.write_all(&pattern(4 << 20)).unwrap_err().kind(), ErrorKind::TimedOut);
}

#[test]
fn a_port_is_refused_while_it_is_closed_and_free_at_once() {
    let host = Host::new();
    let options = on(&host);
    let listener = listen(&host, &options);
    let address = listener.local_addr().unwrap();
    assert_eq!(Listener::bind_with(address, &options).unwrap_err().kind(), ErrorKind::AddrInUse);
    let (mut server, mut client) = connect(&listener, &options);
    let mut unaccepted = patient(Stream::connect_with(address, &options).unwrap());
    drop(listener);

    assert_eq!(unaccepted.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    let refusal = Stream::connect_with(address, &options).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused, "{refusal}");
    connect(&Listener::bind_with(address, &options).unwrap(), &options);
    client.write_all(b"x").and(server.read_exact(&mut [0])).unwrap();
}

#[test]
fn tasks_read_and_write_at_once() {
    use ferroce_socket::tokio::{Listener, Stream};
    let (server, client) = Host::pair(1500);
    let (far, near) = (on(&server), on(&client).receive_buffer_bytes(20_000));
    let exchange = async {
        let listener = Listener::bind_with((server.ipv4(), 0), &far).await?;
        let address = listener.local_addr()?;
        let echo = tokio::spawn(async move {
            let (mut reader, mut writer) = tokio::io::split(listener.accept().await?.0);
            tokio::io::copy(&mut reader, &mut writer).await
        });
        let (mut reader, mut writer) =
            tokio::io::split(Stream::connect_with(address, &near).await?);
        let writing = tokio::spawn(async move {
            writer.write_all(&pattern(3_000_000)).await?;
            writer.shutdown().await
        });
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).await?;
        assert!(bytes == pattern(3_000_000));
        writing.await?.and(echo.await?)
    };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let outcome =
        runtime.block_on(async { tokio::time::timeout(PATIENCE.unwrap(), exchange).await });
    assert_eq!(outcome.unwrap().unwrap(), 3_000_000);
}

#[test]
fn datagrams_keep_their_bounds_and_their_senders() {
    let (server, client) = Host::pair(1500);
    let bind = |host: &Host, any| {
        let options = Options::new().backend(&host.enter(|| Backend::software().unwrap()));
        let socket = host.enter(|| DatagramSocket::bind_with(any, &options).unwrap());
        socket.set_read_timeout(PATIENCE).unwrap();
        socket
    };
    let (far, near) = (bind(&server, "[::]:7174"), bind(&client, "0.0.0.0:7175"));
    assert_eq!(near.send(b"").unwrap_err().kind(), ErrorKind::NotConnected);
    near.connect((server.ipv4(), 7174)).unwrap();
    let mut buffer = [0; 4096];
    for length in (0..=DatagramSocket::MAX_DATAGRAM).step_by(4) {
        near.send(&pattern(length)).unwrap();
        let (received, source) = far.recv_from(&mut buffer).unwrap();
        assert_eq!(source, (client.ipv4().to_ipv6_mapped(), 7175).into());
        far.send_to(&buffer[..received], source).unwrap();
        let received = near.recv(&mut buffer[..2000]).unwrap();
        assert_eq!(buffer[..received], pattern(length.min(2000)));
    }
    assert_eq!(near.send(&buffer).unwrap_err().kind(), ErrorKind::InvalidInput);

    let plain = client.enter(|| std::net::UdpSocket::bind("0.0.0.0:0").unwrap());
    plain.send_to(b"not an rsocket's datagram", (server.ipv4(), 7174)).unwrap();
    far.set_read_timeout(MOMENT).unwrap();
    assert_eq!(far.recv(&mut buffer).unwrap_err().kind(), ErrorKind::TimedOut);
}

fn datagram_socket(host: &Host, port: u16) -> DatagramSocket {
    let options = on(host);
    let socket = host.enter(|| DatagramSocket::bind_with((host.ipv4(), port), &options).unwrap());
    socket.set_read_timeout(MOMENT).unwrap();
    socket
}

#[test]
fn datagrams_reach_a_peer_that_has_restarted() {
    let (server, client) = Host::pair(1500);
    let near = datagram_socket(&client, 0);
    for life in 0..3 {
        let (far, mut byte) = (datagram_socket(&server, 7174), [u8::MAX]);
        for _ in 0..50 {
            wait_until("a datagram arrives", || {
                near.send_to(&[life], (server.ipv4(), 7174)).unwrap();
                far.recv(&mut byte).is_ok() && byte == [life]
            });
        }
    }
}

#[test]
fn a_datagram_must_come_from_the_queue_pair_that_its_source_has_named() {
    let host = Host::new();
    let (socket, backend) =
        (datagram_socket(&host, 7174), host.enter(|| Backend::software().unwrap()));
    let id = EventChannel::new(&backend).unwrap().create_id(PortSpace::Udp).unwrap();
    id.bind(SocketAddr::from((host.ipv4(), 0))).unwrap();
    let context = id.context().unwrap();
    let (domain, queue) =
        (context.create_domain().unwrap(), context.create_completion_queue(32).unwrap());
    let options = QpOptions::new(QpType::Ud, &queue).inline_bytes(64);
    let queue_pair = id.create_queue_pair(&domain, &options).unwrap();

    // Introduces a queue pair from this UDP port, and gives the socket's own.
    let introduce = |port: u16, number: u32| {
        let udp = host.enter(|| std::net::UdpSocket::bind((host.ipv4(), port)).unwrap());
        let mut packet = [b"UUUU\x04\x07\x10\x01", &number.to_be_bytes()[..], &[0; 4]].concat();
        udp.set_read_timeout(PATIENCE).and(udp.send_to(&packet, (host.ipv4(), 7174))).unwrap();
        udp.recv(&mut packet).unwrap();
        u32::from_be_bytes(packet[8..12].try_into().unwrap())
    };
    introduce(2001, queue_pair.number() + 1);
    let number = introduce(2002, queue_pair.number());
    let route = GlobalRoute { destination: IpAddr::from(host.ipv4()).into(), ..Default::default() };
    let address = AddressVector { global: Some(route), port: 1, ..Default::default() };
    let to = Destination::new(domain.create_address_handle(&address).unwrap(), number, 0x0123_4567);
    let (own, other) = (host.ipv4().octets(), [198, 18, 0, 9]);
    for (ip, port) in [(other, 2002_u16), (own, 2000), (own, 2001), (own, 2002)] {
        let datagram = [&[4, 8], &port.to_be_bytes()[..], &ip].concat();
        queue_pair.post_send(SendRequest::send(&datagram[..]).to(&to)).unwrap();
    }
    socket.set_read_timeout(PATIENCE).unwrap();
    assert_eq!(socket.recv_from(&mut []).unwrap(), (0, (host.ipv4(), 2002).into()));
}

#[test]
fn grpc_runs_over_streams() {
    let (server, client) = Host::pair(1500);
    let (grpc, address) = (example("ferroce-socket", "grpc"), format!("{}:50051", server.ipv4()));
    let start = |host: &Host, verb| {
        host.user(format!("{grpc} {verb} {address}")).env("FERROCE_BACKEND", "software").spawn()
    };
    let mut listener = start(&server, "serve");
    listener.wait_for_output("listening");
    for host in [&client, &server] {
        let answers = start(host, "call").succeeds().stdout;
        assert!(answers.starts_with("watch: Serving\ncheck: 1000 of 1000 Serving"), "{answers}");
    }
    drop(listener);
    assert_eq!(start(&server, "call").wait().status.code(), Some(1));
}

/// rstream's client checks that it gets back the bytes that it sent.
fn start_rstream(host: &Host, server: SocketAddr) -> Process {
    let (address, port) = (server.ip(), server.port());
    host.rdma(format!("rstream -s {address} -p {port} -T v -T b -I 2 -C 3 -S 100001")).spawn()
}

fn serve_rstream(listener: &Listener) {
    let mut stream = patient(listener.accept().unwrap().0);
    for length in [RSTREAM_SYNC, 300_003, 300_003] {
        let mut bytes = vec![0; length];
        stream.read_exact(&mut bytes).and_then(|()| stream.write_all(&bytes)).unwrap();
    }
    assert_eq!(read_all(&stream), b"");
}

#[test]
fn rstream_is_served_on_one_host() {
    let (_cores, host) = (reserve_cores(), Host::new());
    let listener = listen(&host, &on(&host));
    let client = start_rstream(&host, listener.local_addr().unwrap());
    serve_rstream(&listener);
    assert!(client.succeeds().stdout.contains("\ncustom"));
}

/// An engine keeps the UDP port until its process ends, and other tests need it on the shared host.
/// So the server is this test again, in a process of its own.
#[test]
fn rstream_is_served_to_linux() {
    const SERVE_AT: &str = "RSTREAM_SERVER";
    if let Ok(address) = env::var(SERVE_AT) {
        let options = Options::new().backend(&Backend::software().unwrap());
        return serve_rstream(&Listener::bind_with(address, &options).unwrap());
    }
    let linux = Linux::shared();
    let address = SocketAddr::from((linux.host.ipv4(), 7471));
    let (binary, test) = (env::current_exe().unwrap(), "sockets::rstream_is_served_to_linux");
    let server = linux.host.root(format!("{} --exact {test}", binary.display()));
    let server = server.env(SERVE_AT, address.to_string()).serve();
    assert!(start_rstream(&linux.guest, address).succeeds().stdout.contains("\ncustom"));
    server.succeeds();
}

#[test]
fn a_killed_peer_resets_the_stream() {
    let host = Host::new();
    let server = host.rdma(format!("rstream -b {} -T b -I 1 -C 1 -S 10", host.ipv4())).serve();
    let mut stream = patient(Stream::connect_with((host.ipv4(), 7471), &on(&host)).unwrap());
    stream.write_all(&[0; RSTREAM_SYNC]).and(stream.read_exact(&mut [0; RSTREAM_SYNC])).unwrap();
    server.signal(Signal::KILL);
    assert_eq!(stream.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
}

/// Connects with this greeting, and gives the id and the listener's own greeting.
fn greet(
    backend: &Backend,
    address: SocketAddr,
    greeting: &[u8],
) -> ferroce::Result<(Id, Vec<u8>)> {
    let channel = EventChannel::new(backend)?;
    let (id, next) = (channel.create_id(PortSpace::Tcp)?, || channel.wait(PATIENCE)?.into_result());
    id.resolve_address(None, address, PATIENCE.unwrap()).and_then(|()| next())?;
    id.resolve_route(PATIENCE.unwrap()).and_then(|()| next())?;
    let completions = id.context()?.create_completion_queue(32)?;
    let options = QpOptions::new(QpType::Rc, &completions).inline_bytes(64);
    let queue_pair = id.context()?.create_domain()?.create_queue_pair(&options)?;
    id.attach_queue_pair(&queue_pair, Access::REMOTE_WRITE)?;
    id.connect(&Offer::new().private_data(greeting))?;
    let EventKind::Established(reply) = next()? else { panic!("it did not connect") };
    Ok((id, reply.private_data().to_vec()))
}

#[test]
fn a_peer_that_breaks_the_protocol_fails_only_its_own_stream() {
    let host = Host::new();
    let backend = host.enter(|| Backend::software().unwrap());
    let listener = listen(&host, &on(&host));
    let address = listener.local_addr().unwrap();
    let refusal = greet(&backend, address, b"not an rsocket").unwrap_err();
    assert_eq!(refusal.kind(), ferroce::ErrorKind::Refused);

    let mut greeting = [0; 40];
    (greeting[0], greeting[3], greeting[23], greeting[39]) = (1, 16, 2, 100);
    // More data than was written, a reserved kind, an empty target, a mapping beyond the table.
    for immediate in [1 << 28, 1 << 29, 4 << 29, 6 << 29 | 1000] {
        let (id, reply) = greet(&backend, address, &greeting).unwrap();
        let mut stream = patient(listener.accept().unwrap().0);
        let start = u64::from_be_bytes(reply[24..32].try_into().unwrap());
        let ring =
            RemoteMemory::new(start, 16, u32::from_be_bytes(reply[32..36].try_into().unwrap()));
        let request = SendRequest::write_with_immediate(&[0; 16], ring, immediate);
        id.queue_pair().unwrap().post_send(request).unwrap();
        let error = stream.read(&mut [0; 64]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidData, "{immediate:#x}: {error}");
    }
    connect(&listener, &on(&host));
}
