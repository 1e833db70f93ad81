//! The side that answers. Each client has a thread, so one that is stopped keeps no other out.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::Duration;

use ferroce::{Access, Address, Backend, Connection, ErrorKind, Listener, Options, SharedMemory};

use super::plan::{GREETING, Plan, Test};
use crate::backend::Outcome;
use crate::peer::ORPHAN_LIFETIME;

/// A client that says nothing for this long between tests is given up.
const PATIENCE: Duration = Duration::from_secs(30);
const CONNECTIONS_END: Duration = Duration::from_millis(20);

pub fn serve(backend: &Backend, addresses: &[SocketAddr], spawned: bool) -> Outcome {
    let options = Options::new().backend(backend.clone()).private_data(GREETING).max_message(64);
    let listener = Listener::bind_with(addresses, &options)?;
    let address = listener.local_address();
    if spawned {
        writeln!(io::stdout(), "{address}")?;
        listener.set_accept_timeout(Some(ORPHAN_LIFETIME));
        return serve_client(&listener.accept()?);
    }
    let kind = backend.kind();
    writeln!(io::stdout(), "Listening at {address} on the {kind} back end. Ctrl-C stops it.")?;
    loop {
        match listener.accept() {
            Ok(control) => drop(std::thread::Builder::new().spawn(move || report(&control))?),
            Err(error) if error.kind() == ErrorKind::NoDevice => return Err(error.into()),
            Err(error) => eprintln!("ferroce perf: {error}"),
        }
    }
}

fn report(control: &Connection) -> io::Result<()> {
    let client = control.peer_address();
    match serve_client(control) {
        Ok(()) => writeln!(io::stdout(), "{client}: done"),
        Err(error) => writeln!(io::stderr(), "ferroce perf: {client}: {error}"),
    }
}

fn serve_client(control: &Connection) -> Outcome {
    let Address::Ip(mut address) = control.local_address() else {
        return Err("the client did not come by IP".into());
    };
    address.set_port(0);
    loop {
        control.set_receive_timeout(Some(PATIENCE));
        let Some(plan) = control.receive()?.map(|bytes| Plan::from_bytes(&bytes)) else {
            return Ok(());
        };
        let plan = plan.ok_or("the client asked for an unknown test")?;
        let listener = Listener::bind_with(address, &plan.options(control.backend()))?;
        listener.set_accept_timeout(Some(PATIENCE));
        control.send(&listener.local_address().port().to_be_bytes())?;
        match plan.test {
            Test::Connect => accept_all(&listener, control)?,
            _ => answer(plan, &listener.accept()?)?,
        }
    }
}

fn answer(plan: Plan, connection: &Connection) -> Outcome {
    let mut _region = None;
    if matches!(plan.test, Test::Write | Test::Read) {
        let memory = SharedMemory::new(plan.size as usize)?;
        // Untouched pages would all be the kernel's one page of zeros.
        memory.write(0, &vec![1; memory.len()])?;
        let region = connection.expose(&memory, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        connection.send(&_region.insert(region).remote().to_bytes())?;
    }
    while let Some(message) = connection.receive()? {
        if plan.test == Test::Latency {
            connection.send(&message)?;
        }
    }
    Ok(())
}

/// Accepts until the client says on `control` that it has finished.
fn accept_all(listener: &Listener, control: &Connection) -> Outcome {
    listener.set_accept_timeout(Some(CONNECTIONS_END));
    control.set_receive_timeout(Some(Duration::ZERO));
    loop {
        match listener.accept() {
            Ok(connection) => drop(connection.receive()?),
            Err(error) if error.kind() != ErrorKind::TimedOut => return Err(error.into()),
            Err(_) if control.receive().is_err_and(|it| it.kind() == ErrorKind::TimedOut) => {}
            Err(_) => return Ok(()),
        }
    }
}
