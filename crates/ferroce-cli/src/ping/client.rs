//! The side that connects. It uses the object level, so that it can show each step.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ferroce::cm::{EventChannel, EventKind, Id, Offer, PortSpace};
use ferroce::verbs::{Completion, CompletionQueue, QpOptions, QpType, QueuePair, SendRequest};
use ferroce::{Backend, Buffer, ErrorKind};
use ferroce_host::Spinner;

use super::{GREETING, peer_backend};
use crate::backend::Outcome;

/// Longer than most round trips, so that their times include no sleep.
const SPIN: Duration = Duration::from_micros(500);
const RECEIVE: u64 = 1;

pub struct Client {
    pub backend: Backend,
    pub count: u32,
    pub size: usize,
    pub timeout: Duration,
}

struct Link {
    id: Id,
    queue_pair: QueuePair,
    completions: CompletionQueue,
}

impl Client {
    pub fn ping(&self, addresses: &[SocketAddr]) -> Outcome {
        let mut link = Err("the name has no address".into());
        for &address in addresses {
            link = self.connect(address).map_err(|error| self.explain(address, error));
            if link.is_ok() {
                break;
            }
        }
        let mut link = link?;
        let mut times = self.exchange(&mut link)?;
        link.id.disconnect()?;

        let out = &mut io::stdout().lock();
        for (index, time) in times.iter().enumerate() {
            writeln!(
                out,
                "  round trip {:<6}{}  {} bytes, verified",
                index + 1,
                cell(*time),
                self.size
            )?;
        }
        times.sort();
        let [least, median, most] = [0, times.len() / 2, times.len() - 1].map(|at| text(times[at]));
        let count = self.count;
        Ok(writeln!(
            out,
            "{count} of {count} verified: least {least}, median {median}, most {most}."
        )?)
    }

    fn connect(&self, address: SocketAddr) -> Outcome<Link> {
        let kind = self.backend.kind();
        writeln!(io::stdout(), "Pinging {address} on the {kind} back end.")?;
        let channel = EventChannel::new(&self.backend)?;
        let id = channel.create_id(PortSpace::Tcp)?;
        let step = |start: &dyn Fn() -> ferroce::Result<()>| -> ferroce::Result<_> {
            let began = Instant::now();
            start()?;
            Ok((channel.wait(Some(self.timeout))?.into_result()?, cell(began.elapsed())))
        };
        let resolution = self.timeout / 2;

        let (_, time) = step(&|| id.resolve_address(None, address, resolution))?;
        let (context, source) = (id.context()?, id.local_address()?);
        let device = context.device().name();
        writeln!(io::stdout(), "  address resolved {time}  device {device}, from {source}")?;

        let (_, time) = step(&|| id.resolve_route(resolution))?;
        let mtu = id.paths()?.first().map_or(0, |path| path.mtu.bytes());
        writeln!(io::stdout(), "  route resolved   {time}  MTU {mtu}")?;

        let completions = context.create_completion_queue(32)?;
        let options = QpOptions::new(QpType::Rc, &completions);
        let queue_pair = id.create_queue_pair(&context.create_domain()?, &options)?;
        let greeting = format!("{GREETING}{kind}");
        let (event, time) = step(&|| id.connect(&Offer::new().private_data(greeting.as_bytes())))?;
        let EventKind::Established(reply) = event else {
            return Err(format!("the handshake ended with {event:?}").into());
        };
        let server = peer_backend(reply.private_data());
        let server = server.ok_or("what listens there is not `ferroce ping --listen`")?;
        let (ours, theirs) = (queue_pair.number(), reply.connection().qp_number);
        let pairs = format!("queue pair {ours:#x} to {theirs:#x}");
        writeln!(
            io::stdout(),
            "  established      {time}  {pairs}, server on the {server} back end"
        )?;
        Ok(Link { id, queue_pair, completions })
    }

    /// Prints nothing, since the server would fall asleep meanwhile.
    fn exchange(&self, link: &mut Link) -> Outcome<Vec<Duration>> {
        let mut buffers = link.queue_pair.domain().create_buffers(2, self.size)?;
        let mut times = Vec::new();
        for round in 1..=self.count {
            let time = self.round_trip(link, round, &mut buffers);
            times.push(time.map_err(|error| format!("round trip {round} failed: {error}"))?);
        }
        Ok(times)
    }

    fn round_trip(
        &self,
        link: &mut Link,
        round: u32,
        buffers: &mut Vec<Buffer>,
    ) -> Outcome<Duration> {
        let (Some(mut message), Some(room)) = (buffers.pop(), buffers.pop()) else {
            return Err("a buffer did not come back".into());
        };
        for (index, byte) in message.iter_mut().enumerate() {
            *byte = (index as u32).wrapping_mul(31).wrapping_add(round).wrapping_rem(251) as u8;
        }
        link.queue_pair.post_receive(RECEIVE, room)?;
        let (began, mut time) = (Instant::now(), Duration::ZERO);
        link.queue_pair.post_send(SendRequest::send(message))?;
        for _ in 0..2 {
            let completion = self.next(&mut link.completions)?;
            if completion.id() == RECEIVE {
                time = began.elapsed();
            }
            completion.result()?;
            buffers.extend(completion.into_buffer());
        }
        match &buffers[..] {
            [one, other] if one[..] == other[..] => Ok(time),
            _ => Err("the echo differs from what was sent".into()),
        }
    }

    fn next(&self, completions: &mut CompletionQueue) -> ferroce::Result<Completion> {
        let polled = Spinner::new().start(SPIN).until(|| completions.poll().transpose());
        polled.unwrap_or_else(|| completions.wait(Some(self.timeout)))
    }

    fn explain(
        &self,
        address: SocketAddr,
        error: Box<dyn std::error::Error>,
    ) -> Box<dyn std::error::Error> {
        if error.is::<io::Error>() {
            return error;
        }
        let cause = error.downcast_ref::<ferroce::Error>();
        let nobody = cause.and_then(|it| it.rejection()).is_some_and(|it| !it.is_by_application());
        let text = match cause.map(ferroce::Error::kind) {
            Some(ErrorKind::Refused) if nobody => {
                "nothing listens on that port: run `ferroce ping --listen` there".into()
            }
            Some(ErrorKind::TimedOut) => format!(
                "no answer in {:?}: run `ferroce ping --listen` there, and let UDP port 4791 through, \
                 and 61000 to 65535 if another user has that",
                self.timeout
            ),
            _ => error.to_string(),
        };
        format!("cannot connect to {address}: {text}").into()
    }
}

fn text(time: Duration) -> String {
    match time.as_secs_f64() * 1e6 {
        microseconds if microseconds < 1e3 => format!("{microseconds:.1} µs"),
        microseconds => format!("{:.1} ms", microseconds / 1e3),
    }
}

fn cell(time: Duration) -> String {
    format!("{:>9}", text(time))
}
