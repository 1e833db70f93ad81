//! The side that echoes.

use std::io::{self, Write};
use std::net::SocketAddr;

use ferroce::{Backend, Connection, ErrorKind, Listener, Options};

use super::{GREETING, MOST_BYTES, peer_backend};
use crate::backend::Outcome;
use crate::peer::ORPHAN_LIFETIME;

pub fn serve(backend: Backend, addresses: &[SocketAddr], spawned: bool) -> Outcome {
    let kind = backend.kind();
    let options = Options::new().backend(backend).private_data(format!("{GREETING}{kind}"));
    let options = options.max_message(MOST_BYTES as usize).queue_depth(2);
    let listener = Listener::bind_with(addresses, &options)?;
    let address = listener.local_address();
    if spawned {
        writeln!(io::stdout(), "{address}")?;
        listener.set_accept_timeout(Some(ORPHAN_LIFETIME));
        return Ok(echo(&listener.accept()?).map(drop)?);
    }
    writeln!(io::stdout(), "Listening at {address} on the {kind} back end. Ctrl-C stops it.")?;
    loop {
        match listener.accept() {
            Ok(connection) => drop(std::thread::Builder::new().spawn(move || report(&connection))?),
            Err(error) if error.kind() == ErrorKind::NoDevice => return Err(error.into()),
            Err(error) => eprintln!("ferroce ping: {error}"),
        }
    }
}

fn report(connection: &Connection) -> io::Result<()> {
    let client = connection.peer_address();
    let backend = peer_backend(connection.private_data());
    let backend = backend.map_or(String::new(), |name| format!(" ({name} back end)"));
    match echo(connection) {
        Ok(count) => writeln!(io::stdout(), "{client}{backend}: echoed {count} messages"),
        Err(error) => writeln!(io::stderr(), "{client}{backend}: {error}"),
    }
}

fn echo(connection: &Connection) -> ferroce::Result<u64> {
    let mut count = 0;
    while let Some(message) = connection.receive()? {
        connection.send(&message)?;
        count += 1;
    }
    Ok(count)
}
