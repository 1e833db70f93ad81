//! gRPC over RDMA: tonic, with a `ferroce-socket` stream in place of TCP.
//!
//! ```sh
//! grpc serve 127.0.0.1:50051
//! grpc call 127.0.0.1:50051
//! ```
//!
//! It serves the standard health service, which needs no `protoc`. Any other works the same way.

use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;

use ferroce_socket::tokio::{Listener, Stream};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::JoinSet;
use tonic::transport::server::Connected;
use tonic::transport::{Endpoint, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

const CALLS: usize = 1000;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [verb, address] if verb == "serve" => serve(address).await,
        [verb, address] if verb == "call" => call(address.clone()).await,
        _ => Err("usage: grpc serve|call HOST:PORT".into()),
    }
}

async fn serve(address: &str) -> Result<(), Box<dyn Error>> {
    let listener = Listener::bind(address).await?;
    println!("listening at {}", listener.local_addr()?);
    let incoming = futures_util::stream::unfold(listener, |listener| async {
        let accepted = listener.accept().await.map(|(stream, peer)| Accepted { stream, peer });
        Some((accepted, listener))
    });
    let (_reporter, service) = tonic_health::server::health_reporter();
    Ok(Server::builder().serve_with_incoming(service, incoming).await?)
}

async fn call(address: String) -> Result<(), Box<dyn Error>> {
    let endpoint = Endpoint::from_shared(format!("http://{address}"))?;
    // The channel calls this again whenever it has lost its connection.
    let connector = tower::service_fn(move |_| {
        let address = address.clone();
        async { Stream::connect(address).await.map(TokioIo::new) }
    });
    let mut client = HealthClient::new(endpoint.connect_with_connector(connector).await?);

    let mut updates = client.watch(HealthCheckRequest::default()).await?.into_inner();
    println!("watch: {:?}", updates.message().await?.ok_or("no update came")?.status());

    let (start, mut calls, mut serving) = (Instant::now(), JoinSet::new(), 0);
    for mut client in std::iter::repeat_n(client, CALLS) {
        calls.spawn(async move { client.check(HealthCheckRequest::default()).await });
    }
    for answer in calls.join_all().await {
        serving += usize::from(answer?.get_ref().status() == ServingStatus::Serving);
    }
    println!("check: {serving} of {CALLS} Serving, in {:.1?}", start.elapsed());
    Ok(())
}

/// A stream that tells tonic its peer. A handler finds that in its request's extensions.
struct Accepted {
    stream: Stream,
    peer: SocketAddr,
}

impl Connected for Accepted {
    type ConnectInfo = SocketAddr;

    fn connect_info(&self) -> SocketAddr {
        self.peer
    }
}

impl AsyncRead for Accepted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(task, buffer)
    }
}

impl AsyncWrite for Accepted {
    fn poll_write(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(task, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(task)
    }
}
