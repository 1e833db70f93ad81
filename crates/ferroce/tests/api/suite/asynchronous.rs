//! The forms for tokio.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ferroce::tokio::{Connection, Listener};
use ferroce::{ErrorKind, Options, Result};
use tokio::task::JoinSet;

use super::{MOMENT, fails, on_device, on_runtime, pattern};

/// A client and a server.
pub async fn pair(ip: IpAddr, options: &Options) -> Result<(Connection, Connection)> {
    let listener = Listener::bind_with((ip, 0), options).await?;
    tokio::try_join!(Connection::connect_with(listener.local_address(), options), listener.accept())
}

async fn echo(connection: Arc<Connection>) -> Result<()> {
    while let Some(message) = connection.receive().await? {
        connection.send(&message).await?;
    }
    Ok(())
}

#[test]
fn tasks_on_many_threads_share_listeners_and_connections() {
    on_device(|ip| {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(3).enable_all().build();
        runtime.unwrap().block_on(async {
            let options = Options::new().queue_depth(4).max_message(4096).spin(Duration::ZERO);
            let listener = Arc::new(Listener::bind_with((ip, 0), &options).await?);
            let mut tasks = JoinSet::new();
            for _ in 0..4 {
                let (listener, address, options) =
                    (listener.clone(), listener.local_address(), options.clone());
                tasks.spawn(async move {
                    let server = Arc::new(listener.accept().await?);
                    let helper = tokio::spawn(echo(server.clone()));
                    echo(server).await.and(helper.await.unwrap())
                });
                tasks.spawn(async move {
                    let client = Arc::new(Connection::connect_with(address, &options).await?);
                    let sender = client.clone();
                    let sending = tokio::spawn(async move {
                        for length in 0..60 {
                            sender.send(&pattern(1, 50 * length)).await?;
                        }
                        Result::<_>::Ok(())
                    });
                    let mut lengths = Vec::new();
                    while lengths.len() < 60 {
                        let message = client.receive().await?.unwrap();
                        assert_eq!(message[..], pattern(1, message.len()));
                        lengths.push(message.len() / 50);
                    }
                    lengths.sort();
                    assert_eq!(lengths, Vec::from_iter(0..60));
                    sending.await.unwrap()
                });
            }
            let all = tokio::time::timeout(Duration::from_secs(120), tasks.join_all());
            all.await.expect("a task hangs").into_iter().collect()
        })
    });
}

#[test]
fn a_future_that_is_kept_but_not_polled_holds_no_other_up() {
    on_runtime(|ip| async move {
        let (client, server) = pair(ip, &Options::new().spin(Duration::ZERO)).await?;
        let mut kept = std::pin::pin!(client.receive());
        assert!(tokio::time::timeout(MOMENT, &mut kept).await.is_err());
        let sending = tokio::spawn(async move {
            tokio::time::sleep(MOMENT).await;
            server.send(b"first").await?;
            server.send(b"second").await
        });
        assert_eq!(client.receive().await?.unwrap()[..], *b"first");
        assert_eq!(kept.await?.unwrap()[..], *b"second");
        sending.await.unwrap()
    });
}

#[test]
fn refusals_and_timeouts() {
    on_runtime(|ip| async move {
        let listener = Listener::bind(format!("{ip}:0")).await?;
        let reject = async { listener.next_request().await?.reject(b"full") };
        let (refused, rejected) =
            tokio::join!(Connection::connect(listener.local_address()), reject);
        rejected?;
        let error = fails(refused, ErrorKind::Refused, "cannot connect to");
        assert!(error.rejection().unwrap().private_data().starts_with(b"full"));
        let hasty = Options::new().connect_timeout(MOMENT);
        let ignored = Connection::connect_with(listener.local_address(), &hasty).await;
        fails(ignored, ErrorKind::TimedOut, "is running");
        Ok(())
    });
}

#[test]
fn what_was_sent_outlives_the_runtime() {
    on_device(|ip| {
        let listener = ferroce::Listener::bind_with((ip, 0), &Options::new().queue_depth(1))?;
        let address = listener.local_address();
        let client = std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(async {
                let patient = Options::new().linger(Duration::from_secs(30));
                let connection = Connection::connect_with(address, &patient).await?;
                for count in 0..10 {
                    connection.send(&[count]).await?;
                }
                Ok(())
            })
        });
        let server = listener.accept()?;
        for count in 0..10 {
            assert_eq!(server.receive()?.unwrap()[..], [count]);
        }
        assert!(server.receive()?.is_none());
        client.join().unwrap()
    });
}
