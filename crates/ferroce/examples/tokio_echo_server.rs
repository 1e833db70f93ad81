//! The echo server, with a task for each client: `tokio_echo_server 0.0.0.0:7471`.

use ferroce::Result;
use ferroce::tokio::{Connection, Listener};

#[tokio::main]
async fn main() -> Result<()> {
    let address = std::env::args().nth(1).unwrap_or("0.0.0.0:7471".into());
    let listener = Listener::bind(address).await?;
    println!("listening at {}", listener.local_address());
    loop {
        let connection = listener.accept().await?;
        tokio::spawn(
            async move { echo(&connection).await.inspect_err(|error| eprintln!("{error}")) },
        );
    }
}

async fn echo(connection: &Connection) -> Result<()> {
    while let Some(message) = connection.receive().await? {
        connection.send(&message).await?;
    }
    Ok(())
}
