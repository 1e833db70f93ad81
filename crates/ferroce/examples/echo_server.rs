//! Sends every message back: `echo_server 0.0.0.0:7471`.

use ferroce::{Connection, Listener, Result};

fn main() -> Result<()> {
    let address = std::env::args().nth(1).unwrap_or("0.0.0.0:7471".into());
    let listener = Listener::bind(address)?;
    println!("listening at {}", listener.local_address());
    loop {
        let connection = listener.accept()?;
        std::thread::spawn(move || echo(&connection).inspect_err(|error| eprintln!("{error}")));
    }
}

fn echo(connection: &Connection) -> Result<()> {
    while let Some(message) = connection.receive()? {
        connection.send(&message)?;
    }
    Ok(())
}
