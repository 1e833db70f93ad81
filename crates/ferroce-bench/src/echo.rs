//! The Rust API's echoes, READs and WRITEs, and echoes through tokio's TCP. Each end is this
//! program, started again.

use std::collections::VecDeque;
use std::env;
use std::error::Error;
use std::time::Instant;

use ferroce::verbs::SendRequest;
use ferroce::{Access, RemoteMemory, SharedMemory};
use ferroce_tests::{Host, stage};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// Holds `ROLE TRANSPORT PATTERN SIZE COUNT` in a process that is one end.
const VARIABLE: &str = "FERROCE_BENCH_ECHO";
const ADDRESS: &str = "127.0.0.1:7471";
const WARM_UP: u32 = 1000;
/// Requests in flight, as in perftest.
const DEPTH: u32 = 128;
/// WRITEs in a batch.
pub const BATCH: u32 = 32;

/// The mean one-way time of 8 bytes, in µs. `transport` is `blocking`, `tokio` or `tcp`.
pub fn latency(transport: &str, count: u32) -> f64 {
    seconds(&format!("{transport} turns 8 {count}")) / f64::from(2 * count) * 1e6
}

/// In GB/s each way, with the client sending and receiving at once.
pub fn throughput(transport: &str, size: u32, count: u32) -> f64 {
    f64::from(size) * f64::from(count)
        / seconds(&format!("{transport} stream {size} {count}"))
        / 1e9
}

/// Requests a second. `operation` is `read`, or `write` in batches.
pub fn one_sided(operation: &str, size: u32, count: u32) -> f64 {
    f64::from(count) / seconds(&format!("memory {operation} {size} {count}"))
}

fn seconds(work: &str) -> f64 {
    let (host, program) = (Host::loopback_only(), stage(env::current_exe().unwrap()));
    let end = |role| {
        host.user(&program)
            .env(VARIABLE, format!("{role} {work}"))
            .env("FERROCE_BACKEND", "software")
    };
    let server = end("server").serve();
    let printed = end("client").succeeds().stdout;
    server.succeeds();
    printed.trim().parse().unwrap()
}

/// Plays one end, if this process was started for that.
pub fn play() -> Option<Result> {
    env::var(VARIABLE).ok().map(|part| {
        let [role, transport, pattern, size, count] = part.split(' ').collect::<Vec<_>>()[..]
        else {
            return Err(format!("{VARIABLE} is {part:?}").into());
        };
        let work = Work {
            message: vec![7; size.parse()?],
            count: count.parse()?,
            streams: pattern == "stream",
        };
        let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
        match (role, transport) {
            ("server", "blocking") => blocking_server(),
            ("server", "memory") => memory_server(&work),
            (_, "memory") => memory_client(&work, pattern == "read"),
            ("server", "tokio") => runtime()?.block_on(tokio_server()),
            ("server", _) => runtime()?.block_on(tcp_server(&work)),
            (_, "blocking") => blocking_client(&work),
            (_, "tokio") => runtime()?.block_on(tokio_client(&work)),
            (_, _) => runtime()?.block_on(tcp_client(&work)),
        }
    })
}

struct Work {
    message: Vec<u8>,
    count: u32,
    streams: bool,
}

impl Work {
    /// Prints how many seconds the round trips take.
    async fn time(
        &self,
        mut send: impl AsyncFnMut() -> Result,
        mut receive: impl AsyncFnMut() -> Result,
    ) -> Result {
        let mut start = Instant::now();
        for count in [WARM_UP, self.count] {
            start = Instant::now();
            if self.streams {
                tokio::try_join!(repeat(count, &mut send), repeat(count, &mut receive))?;
            } else {
                repeat(count, &mut async || send().await.and(receive().await)).await?;
            }
        }
        println!("{}", start.elapsed().as_secs_f64());
        Ok(())
    }
}

async fn repeat(count: u32, step: &mut impl AsyncFnMut() -> Result) -> Result {
    for _ in 0..count {
        step().await?;
    }
    Ok(())
}

fn blocking_server() -> Result {
    let connection = ferroce::Listener::bind(ADDRESS)?.accept()?;
    while let Some(message) = connection.receive()? {
        connection.send(&message)?;
    }
    Ok(())
}

fn blocking_client(work: &Work) -> Result {
    let (connection, mut start) = (ferroce::Connection::connect(ADDRESS)?, Instant::now());
    for count in [WARM_UP, work.count] {
        start = Instant::now();
        for _ in 0..count {
            connection.send(&work.message)?;
            connection.receive()?.ok_or("the server hung up")?;
        }
    }
    println!("{}", start.elapsed().as_secs_f64());
    Ok(())
}

fn memory_server(work: &Work) -> Result {
    let connection = ferroce::Listener::bind(ADDRESS)?.accept()?;
    let memory = SharedMemory::new(work.message.len())?;
    memory.write(0, &work.message)?;
    let region = connection.expose(&memory, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    connection.send(&region.remote().to_bytes())?;
    Ok(connection.closed()?)
}

/// As in perftest, all requests use the same memory at each end.
fn memory_client(work: &Work, reads: bool) -> Result {
    let connection = ferroce::Connection::connect(ADDRESS)?;
    let remote = RemoteMemory::from_bytes(&connection.receive()?.ok_or("the server hung up")?)?;
    let local = connection.expose(&SharedMemory::new(work.message.len())?, Access::empty())?;
    let (local, batch) = (local.slice(..)?, if reads { 1 } else { BATCH });
    let request = |_| match reads {
        true => SendRequest::read(local.clone(), remote),
        false => SendRequest::write(&work.message[..], remote),
    };
    let (mut requests, mut pending, mut start) = (Vec::new(), VecDeque::new(), Instant::now());
    for count in [WARM_UP, work.count] {
        start = Instant::now();
        for _ in 0..count / batch {
            requests.extend((0..batch).map(request));
            pending.push_back(connection.start(requests.drain(..))?);
            if pending.len() as u32 * batch == DEPTH {
                pending.pop_front().map(ferroce::Pending::wait).transpose()?;
            }
        }
        pending.drain(..).try_for_each(|requests| requests.wait().map(drop))?;
    }
    println!("{}", start.elapsed().as_secs_f64());
    Ok(())
}

async fn tokio_server() -> Result {
    let connection = ferroce::tokio::Listener::bind(ADDRESS).await?.accept().await?;
    while let Some(message) = connection.receive().await? {
        connection.send(&message).await?;
    }
    Ok(())
}

async fn tokio_client(work: &Work) -> Result {
    let connection = ferroce::tokio::Connection::connect(ADDRESS).await?;
    let send = async || Ok(connection.send(&work.message).await?);
    work.time(send, async || {
        Ok(connection.receive().await?.map(drop).ok_or("the server hung up")?)
    })
    .await
}

async fn tcp_server(work: &Work) -> Result {
    let (mut stream, _) = TcpListener::bind(ADDRESS).await?.accept().await?;
    stream.set_nodelay(true)?;
    let mut message = work.message.clone();
    for _ in 0..WARM_UP + work.count {
        stream.read_exact(&mut message).await?;
        stream.write_all(&message).await?;
    }
    Ok(())
}

async fn tcp_client(work: &Work) -> Result {
    let mut stream = TcpStream::connect(ADDRESS).await?;
    stream.set_nodelay(true)?;
    let ((mut reader, mut writer), mut echo) = (stream.split(), work.message.clone());
    let send = async || Ok(writer.write_all(&work.message).await?);
    work.time(send, async || Ok(reader.read_exact(&mut echo).await.map(drop)?)).await
}
