//! The side that measures.

use std::io::{self, IsTerminal};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ferroce::{Address, Backend, Connection, Options, RemoteMemory};

use super::plan::{GREETING, Plan, Test};
use crate::backend::Outcome;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(40);
const PROGRESS_STEPS: u32 = 20;
/// The times of this many operations are kept: of every second one after that, and so on.
const MOST_SAMPLES: usize = 1 << 20;
/// Reading the clock for each message of a stream would slow it.
const MESSAGES_PER_STEP: u64 = 64;

pub struct Client {
    control: Connection,
    duration: Duration,
}

pub struct Measurement {
    pub plan: Plan,
    pub operations: u64,
    pub elapsed: Duration,
    /// The times of single operations, sorted. A stream has none.
    pub times: Vec<Duration>,
}

impl Client {
    pub fn connect(
        backend: &Backend,
        addresses: &[SocketAddr],
        duration: Duration,
    ) -> Outcome<Self> {
        let options = Options::new().backend(backend.clone()).max_message(64);
        let control = Connection::connect_with(addresses, &options)
            .map_err(|error| format!("{error}; is `ferroce perf --listen` running there?"))?;
        if !control.private_data().starts_with(GREETING) {
            return Err("what listens there is not `ferroce perf --listen`".into());
        }
        control.set_receive_timeout(Some(ANSWER_TIMEOUT));
        Ok(Self { control, duration })
    }

    pub fn server(&self) -> Address {
        self.control.peer_address()
    }

    pub fn measure(&self, plan: Plan) -> Outcome<Measurement> {
        let measured = self.run(plan);
        show_progress(format_args!(""));
        measured.map_err(|error| format!("the {} test failed: {error}", plan.test.name()).into())
    }

    fn run(&self, plan: Plan) -> Outcome<Measurement> {
        let (address, options) = (self.arrange(plan)?, plan.options(self.control.backend()));
        let connect = || Connection::connect_with(address, &options);
        if plan.test == Test::Connect {
            let measured = self.repeat(plan, || Ok(connect()?.close()?))?;
            self.control.send(&[])?;
            return Ok(measured);
        }
        let connection = connect()?;
        connection.set_receive_timeout(Some(ANSWER_TIMEOUT));
        connection.set_send_timeout(Some(ANSWER_TIMEOUT));
        let message = vec![1; plan.size as usize];
        match plan.test {
            Test::Latency => {
                let mut measured = self.repeat(plan, || {
                    connection.send(&message)?;
                    connection.receive()?.map(drop).ok_or_else(gone)
                })?;
                measured.times.iter_mut().for_each(|time| *time /= 2);
                Ok(measured)
            }
            Test::Rate => {
                let step =
                    || (0..MESSAGES_PER_STEP).try_for_each(|_| Ok(connection.send(&message)?));
                let steps = self.repeat(plan, step)?;
                let flushing = Instant::now();
                connection.flush()?;
                let elapsed = steps.elapsed + flushing.elapsed();
                let operations = steps.operations * MESSAGES_PER_STEP;
                Ok(Measurement { plan, operations, elapsed, times: Vec::new() })
            }
            _ => self.transfer(plan, &connection, &message),
        }
    }

    /// Asks the server for a listener for this test.
    fn arrange(&self, plan: Plan) -> Outcome<SocketAddr> {
        self.control.send(&plan.to_bytes())?;
        let answer = self.control.receive()?.ok_or_else(gone)?;
        let (Address::Ip(mut address), Ok(port)) = (self.server(), (*answer).try_into()) else {
            return Err("the server's answer makes no sense".into());
        };
        address.set_port(u16::from_be_bytes(port));
        Ok(address)
    }

    fn transfer(
        &self,
        plan: Plan,
        connection: &Connection,
        message: &[u8],
    ) -> Outcome<Measurement> {
        let remote = RemoteMemory::from_bytes(&connection.receive()?.ok_or_else(gone)?)?;
        let mut buffer = connection.create_buffer(message.len())?;
        buffer.assign(message)?;
        let operate = if plan.test == Test::Write { Connection::write } else { Connection::read };
        let mut idle = Some(buffer);
        self.repeat(plan, || {
            idle = idle.take().map(|buffer| operate(connection, remote, buffer)).transpose()?;
            Ok(())
        })
    }

    /// Times `operation` over and over, after a warm-up of one step.
    fn repeat(&self, plan: Plan, mut operation: impl FnMut() -> Outcome) -> Outcome<Measurement> {
        let mut measured =
            Measurement { plan, operations: 0, elapsed: Duration::ZERO, times: Vec::new() };
        let mut stride = 1;
        for step in 0..=PROGRESS_STEPS {
            let (done, left) = (step as usize, (PROGRESS_STEPS - step) as usize);
            show_progress(format_args!("{:<8} [{:=<done$}{:<left$}]", plan.test.name(), "", ""));
            let start = Instant::now();
            let mut last = start;
            while last == start || last - start < self.duration / PROGRESS_STEPS {
                operation()?;
                let time = std::mem::replace(&mut last, Instant::now());
                if step == 0 {
                    continue;
                }
                measured.elapsed += last - time;
                measured.operations += 1;
                if measured.operations.is_multiple_of(stride) {
                    measured.times.push(last - time);
                }
            }
            while measured.times.len() > MOST_SAMPLES {
                measured.times = measured.times.into_iter().step_by(2).collect();
                stride *= 2;
            }
        }
        measured.times.sort_unstable();
        Ok(measured)
    }
}

fn gone() -> Box<dyn std::error::Error> {
    "the server ended the connection".into()
}

fn show_progress(line: std::fmt::Arguments<'_>) {
    if io::stderr().is_terminal() {
        eprint!("\r\x1b[K{line}");
    }
}
