//! The subnet administrator's client: sends each request again until it is answered.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use ferroce_types::{Instant, Result, bail, ensure, error};
use ferroce_wire::mad::sa::{Record, SaMad, SaMethod, SaStatus};

use crate::Environment;

const RETRIES: u32 = 10;

/// What is asked.
#[derive(Debug)]
pub(crate) struct Question {
    /// The port that asks.
    pub(crate) interface: u32,
    pub(crate) method: SaMethod,
    pub(crate) components: u64,
    pub(crate) record: Record,
}

#[derive(Debug)]
struct Query<T> {
    purpose: T,
    interface: u32,
    mad: SaMad,
    retries_left: u32,
    interval: Duration,
    deadline: Instant,
}

/// The open requests, each with the `T` that its answer is for.
#[derive(Debug)]
pub(crate) struct Client<T> {
    /// By the low half of the transaction: on the way the upper half names the sender.
    open: BTreeMap<u32, Query<T>>,
    deadlines: BTreeSet<(Instant, u32)>,
    finished: VecDeque<(T, Result<Record>)>,
    last: u32,
}

impl<T> Default for Client<T> {
    fn default() -> Self {
        let (open, deadlines, finished) = Default::default();
        Self { open, deadlines, finished, last: 0 }
    }
}

impl<T> Client<T> {
    /// As on Linux, the request is repeated ten times, a tenth of `timeout` apart.
    pub(crate) fn ask(
        &mut self,
        environment: &mut dyn Environment,
        Question { interface, method, components, record }: Question,
        timeout: Duration,
        purpose: T,
    ) {
        self.last = self.last.wrapping_add(1);
        let (status, transaction) = (SaStatus::SUCCESS, self.last.into());
        let query = Query {
            purpose,
            interface,
            mad: SaMad { method, status, transaction, components, record },
            retries_left: RETRIES,
            interval: (timeout / RETRIES).max(Duration::from_millis(1)),
            deadline: Instant(0),
        };
        self.send(environment, query);
    }

    /// Takes an answer. An error says why it was dropped.
    pub(crate) fn handle_answer(&mut self, bytes: &[u8]) -> Result<()> {
        let answer = SaMad::parse(bytes).map_err(|reason| error!(EPROTO, "{reason}"))?;
        let number = answer.transaction as u32;
        let Some(query) = self.open.get(&number) else {
            bail!(ENOENT, "no request has transaction {number:#x}");
        };
        query.check(&answer)?;
        if let Some(query) = self.open.remove(&number) {
            self.deadlines.remove(&(query.deadline, number));
            self.finish(query, answer);
        }
        Ok(())
    }

    pub(crate) fn handle_timeout(&mut self, environment: &mut dyn Environment) {
        while let Some(&(deadline, number)) = self.deadlines.first()
            && deadline <= environment.now()
        {
            self.deadlines.pop_first();
            let Some(query) = self.open.remove(&number) else { continue };
            match query.retries_left.checked_sub(1) {
                Some(retries_left) => self.send(environment, Query { retries_left, ..query }),
                None => {
                    let silence = error!(ETIMEDOUT, "the subnet administrator does not answer");
                    self.finished.push_back((query.purpose, Err(silence)));
                }
            }
        }
    }

    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    /// The oldest request that has ended.
    pub(crate) fn poll_finished(&mut self) -> Option<(T, Result<Record>)> {
        self.finished.pop_front()
    }

    fn send(&mut self, environment: &mut dyn Environment, mut query: Query<T>) {
        let at_once = environment.ask_administrator(query.interface, &query.mad.emit());
        let answer = at_once.and_then(|bytes| SaMad::parse(&bytes).ok());
        if let Some(answer) = answer.filter(|answer| query.check(answer).is_ok()) {
            return self.finish(query, answer);
        }
        let number = query.mad.transaction as u32;
        query.deadline = environment.now() + query.interval;
        self.deadlines.insert((query.deadline, number));
        self.open.insert(number, query);
    }

    fn finish(&mut self, query: Query<T>, answer: SaMad) {
        let outcome = match answer.status {
            SaStatus::SUCCESS => Ok(answer.record),
            status => {
                let subject = match &query.mad.record {
                    Record::Path(path) => {
                        format!("the path to {} with P_Key {:#06x}", path.destination, path.pkey)
                    }
                    Record::Member(member) => format!("group {}", member.group),
                };
                let method = query.mad.method;
                Err(error!(
                    EINVAL,
                    "the subnet administrator refused {method} of {subject}: {status}"
                ))
            }
        };
        self.finished.push_back((query.purpose, outcome));
    }
}

impl<T> Query<T> {
    /// Fails unless `answer` ends this request.
    fn check(&self, answer: &SaMad) -> Result<()> {
        let kind = std::mem::discriminant;
        let fits = answer.method == self.mad.method.response()
            && kind(&answer.record) == kind(&self.mad.record);
        ensure!(fits, EPROTO, "it does not answer {}", self.mad.method);
        ensure!(answer.status != SaStatus::BUSY, EBUSY, "the subnet administrator is busy");
        Ok(())
    }
}
